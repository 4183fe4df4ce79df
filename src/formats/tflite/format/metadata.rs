//! Standard TFLite metadata: a FlatBuffer inside the model, and label files in a zip after it.

use std::collections::BTreeMap;
use std::io::{Cursor, Read, Seek, SeekFrom, Write};

use anyhow::{Result, ensure};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::Preparation;
use crate::formats::flatbuffer::{Offset, Table, Value, Writer, read_root};

const STANDARD_ENTRY: &str = "TFLITE_METADATA";
const OWN_ENTRY: &str = "trainer";
const PREPARATIONS_ENTRY: &str = "trainer_preparations";
/// The `AssociatedFileType` that names each index of an output's last axis.
const AXIS_LABELS: u8 = 2;
/// In the union of `ProcessUnitOptions`.
const NORMALIZATION: u8 = 1;
/// What comes before a file's name in a zip.
const ZIP_HEADER_BYTES: usize = 30;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Metadata {
    pub name: String,
    pub description: String,
    pub inputs: Vec<PortMetadata>,
    pub outputs: Vec<PortMetadata>,
    /// What `predict` needs in order to read data as training did.
    pub own: Option<String>,
    /// By the index of the input.
    pub preparations: BTreeMap<usize, Preparation>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PortMetadata {
    pub name: String,
    pub description: String,
    pub content: Content,
    pub labels: Vec<String>,
    /// For an image: the means and deviations that its channels must be standardized with.
    pub normalization: Option<[Vec<f32>; 2]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Content {
    #[default]
    Features,
    Image {
        colour: bool,
    },
}

impl Metadata {
    /// The entries of `Model.metadata`: a name and a buffer each.
    pub(super) fn entries(&self) -> Result<Vec<(&'static str, Vec<u8>)>> {
        let standard = (!self.inputs.is_empty()).then(|| (STANDARD_ENTRY, self.flatbuffer()));
        let own = self.own.clone().map(|own| (OWN_ENTRY, own.into_bytes()));
        let preparations = (PREPARATIONS_ENTRY, serde_json::to_vec(&self.preparations)?);
        let preparations = (!self.preparations.is_empty()).then_some(preparations);
        Ok([standard, own, preparations]
            .into_iter()
            .flatten()
            .collect())
    }

    fn flatbuffer(&self) -> Vec<u8> {
        let mut writer = Writer::default();
        let [inputs, outputs] = [&self.inputs, &self.outputs].map(|ports| {
            let ports = ports.iter().enumerate();
            let tables: Vec<_> = ports
                .map(|(index, port)| port.write(&mut writer, index))
                .collect();
            writer.vector(&tables)
        });
        let graph = writer.table([(2, inputs), (3, outputs)]);
        let fields = [
            (0, writer.text(&self.name)),
            (1, writer.text(&self.description)),
            (3, writer.vector(&[graph])),
            (7, writer.text("1.0.0")),
        ];
        let root = writer.table(fields);
        writer.finish(root, "M001")
    }

    pub(super) fn append_files(&self, model: Vec<u8>) -> Result<Vec<u8>> {
        if self.outputs.iter().all(|port| port.labels.is_empty()) {
            return Ok(model);
        }
        let mut file = Cursor::new(model);
        file.seek(SeekFrom::End(0))?;
        let mut zip = ZipWriter::new(file);
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        for (index, port) in self.outputs.iter().enumerate() {
            if !port.labels.is_empty() {
                zip.start_file(label_file(index), stored)?;
            }
            for label in &port.labels {
                writeln!(zip, "{}", label.replace(['\r', '\n'], " "))?;
            }
        }
        Ok(zip.finish()?.into_inner())
    }

    /// Reads names, descriptions and labels. `entry` finds a buffer of `Model.metadata` by name.
    pub(super) fn read<'a>(entry: impl Fn(&str) -> Option<&'a [u8]>, file: &[u8]) -> Result<Self> {
        let own = entry(OWN_ENTRY).map(|own| String::from_utf8_lossy(own).into_owned());
        let preparations = serde_json::from_slice(entry(PREPARATIONS_ENTRY).unwrap_or(b"{}"))?;
        let Some(standard) = entry(STANDARD_ENTRY) else {
            return Ok(Self {
                own,
                preparations,
                ..Self::default()
            });
        };
        let mut files = LabelFiles {
            zip: ZipArchive::new(Cursor::new(file)).ok(),
            bytes_left: file.len() as u64,
        };
        // Tools that rewrite a model drop the whole zip, which is harmless. A part of one is damage.
        ensure!(
            files.zip.is_some() || !file.windows(ZIP_HEADER_BYTES + 6).any(starts_label_file),
            "it ends inside its label files"
        );
        read_root(standard, |root| {
            let graph = root.first(3).ok();
            let mut ports = |field| match graph {
                Some(graph) => graph.each(field, |port| PortMetadata::read(port, &mut files)),
                None => Ok(Vec::new()),
            };
            Ok(Self {
                name: root.text(0)?,
                description: root.text(1)?,
                inputs: ports(2)?,
                outputs: ports(3)?,
                own,
                preparations,
            })
        })
    }
}

fn label_file(output: usize) -> String {
    match output {
        0 => "labels.txt".to_owned(),
        _ => format!("labels_{output}.txt"),
    }
}

fn starts_label_file(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") && bytes[ZIP_HEADER_BYTES..].starts_with(b"labels")
}

struct LabelFiles<'a> {
    zip: Option<ZipArchive<Cursor<&'a [u8]>>>,
    /// Keeps a file that is named again and again from filling the memory.
    bytes_left: u64,
}

impl LabelFiles<'_> {
    /// A model runs without its labels, so a file that is missing or unreadable gives none.
    fn lines(&mut self, name: &str) -> Option<Vec<String>> {
        let mut text = String::new();
        let file = self.zip.as_mut()?.by_name(name).ok()?;
        let mut limited = file.take(self.bytes_left);
        let read = limited.read_to_string(&mut text);
        self.bytes_left = limited.limit();
        read.ok()?;
        Some(text.lines().map(str::to_owned).collect())
    }
}

impl PortMetadata {
    fn write(&self, writer: &mut Writer, index: usize) -> Offset {
        let (kind, properties) = match self.content {
            Content::Features => (1, writer.table([])),
            Content::Image { colour } => {
                let colour_space = Value::Byte(if colour { 1 } else { 2 });
                (2, writer.table([(0, colour_space)]))
            }
        };
        let content = writer.table([(1, Value::Offset(properties)), (0, Value::Byte(kind))]);
        let mut fields = vec![
            (0, writer.text(&self.name)),
            (1, writer.text(&self.description)),
            (3, Value::Offset(content)),
        ];
        if let Some([means, deviations]) = &self.normalization {
            let options = [(0, writer.vector(means)), (1, writer.vector(deviations))];
            let options = Value::Offset(writer.table(options));
            let unit = writer.table([(1, options), (0, Value::Byte(NORMALIZATION))]);
            fields.push((4, writer.vector(&[unit])));
        }
        if !self.labels.is_empty() {
            let name = writer.text(&label_file(index));
            let file = writer.table([(0, name), (2, Value::Byte(AXIS_LABELS))]);
            fields.push((6, writer.vector(&[file])));
        }
        writer.table(fields)
    }

    fn read(table: Table, files: &mut LabelFiles) -> Result<Self> {
        let mut content = Content::Features;
        if let Some(union) = table.table(3)?
            && let (2, Some(image)) = (union.scalar::<u8>(0)?, union.table(1)?)
        {
            let colour = image.scalar::<u8>(0)? != 2;
            content = Content::Image { colour };
        }
        let units = table.each(4, |unit| match (unit.scalar::<u8>(0)?, unit.table(1)?) {
            (NORMALIZATION, Some(options)) => Ok(Some([options.vector(0)?, options.vector(1)?])),
            _ => Ok(None),
        })?;
        let listed = table.each(6, |file| Ok((file.scalar::<u8>(2)?, file.text(0)?)))?;
        let labels = listed.iter().find(|(kind, _)| *kind == AXIS_LABELS);
        Ok(Self {
            name: table.text(0)?,
            description: table.text(1)?,
            content,
            normalization: units.into_iter().flatten().next(),
            labels: labels
                .and_then(|(_, name)| files.lines(name))
                .unwrap_or_default(),
        })
    }
}
