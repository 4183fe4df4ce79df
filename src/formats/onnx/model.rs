//! An `.onnx` file with its external data, and the sizes of its inputs.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use half::{bf16, f16};
use prost::Message;
use prost::bytes::Bytes;

use super::proto::{self, Graph, Tensor, ValueInfo, type_name};
use crate::formats::{End, Size};
use crate::ir::element_count;

const OLDEST_OPSET: i64 = 7;
/// Of the metadata that `predict` needs in order to read data as training did.
pub const OWN_KEY: &str = "trainer";

/// Of the metadata that names an output's classes, as a JSON list.
pub fn labels_key(output: &str) -> String {
    format!("{output}.labels")
}

pub struct Model {
    pub(super) graph: Graph,
    pub opset: i64,
    pub inputs: Vec<End>,
    pub outputs: Vec<End>,
    pub metadata: BTreeMap<String, String>,
    /// The files of its external data.
    pub external: BTreeMap<PathBuf, Bytes>,
    /// With those files.
    pub(super) bytes: usize,
}

impl ValueInfo {
    pub(super) fn element(&self) -> i32 {
        self.tensor().map_or(0, |it| it.elem_type)
    }

    fn tensor(&self) -> Option<&proto::TensorType> {
        self.kind.as_ref()?.tensor_type.as_ref()
    }

    fn end(&self, metadata: &BTreeMap<String, String>) -> End {
        let labels = metadata
            .get(&labels_key(&self.name))
            .and_then(|it| serde_json::from_str(it).ok());
        let sizes = self
            .tensor()
            .into_iter()
            .flat_map(|it| &it.shape)
            .flat_map(|it| &it.dim);
        let size =
            |(axis, size): (usize, &proto::Dimension)| match (size.dim_value, size.dim_param()) {
                (Some(size @ 0..), _) => Size::Fixed(usize::try_from(size).unwrap_or(usize::MAX)),
                (_, "") => Size::Named(format!("{}_{axis}", self.name)),
                (_, name) => Size::Named(name.to_owned()),
            };
        End {
            name: self.name.clone(),
            labels: labels.unwrap_or_default(),
            description: self.doc_string.clone(),
            shape: sizes.enumerate().map(size).collect(),
            kind: type_name(self.element()),
        }
    }
}

impl Model {
    /// External data is looked for beside `path`, if the bytes are those of a file there.
    pub fn read(bytes: Bytes, path: Option<&Path>) -> Result<Self> {
        // The optimizer then leaves the importer out of a library.
        ensure!(
            cfg!(feature = "onnx"),
            "this build reads no ONNX; it needs the feature `onnx`"
        );
        ensure!(
            !bytes.starts_with(b"version https://git-lfs"),
            "it is a Git LFS pointer; fetch the model with `git lfs pull`"
        );
        let length = bytes.len();
        let file = proto::Model::decode(bytes).context("it is no ONNX model, or is cut short")?;
        let mut graph = file.graph.context("it is no ONNX model: it has no graph")?;
        let opset = file
            .opset_import
            .iter()
            .find(|it| matches!(&*it.domain, "" | "ai.onnx"));
        let opset = opset.map_or(i64::MAX, |it| it.version);
        ensure!(
            !file.opset_import.is_empty(),
            "it names no opset, so it may be cut short"
        );
        ensure!(
            opset >= OLDEST_OPSET,
            "its opset is {opset}; export it again with 13 or later"
        );
        let mut external = BTreeMap::new();
        attach_external(&mut graph, path, &mut external)?;
        // Older files list their weights among the inputs.
        let stored = HashSet::<_>::from_iter(graph.initializer.iter().map(|it| &it.name));
        graph.input.retain(|it| !stored.contains(&it.name));
        let metadata = file
            .metadata_props
            .into_iter()
            .map(|it| (it.key, it.value))
            .collect();
        Ok(Self {
            inputs: graph.input.iter().map(|it| it.end(&metadata)).collect(),
            outputs: graph.output.iter().map(|it| it.end(&metadata)).collect(),
            graph,
            opset,
            metadata,
            bytes: length + external.values().map(Bytes::len).sum::<usize>(),
            external,
        })
    }

    pub fn op_kinds(&self) -> impl Iterator<Item = &str> {
        BTreeSet::from_iter(self.graph.node.iter().map(|it| &*it.op_type)).into_iter()
    }

    /// The names of the tensors that its nodes give.
    pub fn tensors(&self) -> impl Iterator<Item = &str> + Clone {
        self.graph
            .node
            .iter()
            .flat_map(|node| &node.output)
            .map(String::as_str)
    }
}

fn attach_external(
    graph: &mut Graph,
    model: Option<&Path>,
    files: &mut BTreeMap<PathBuf, Bytes>,
) -> Result<()> {
    let mut tensors = Vec::from_iter(&mut graph.initializer);
    for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
        tensors.extend(attribute.t.as_deref_mut());
        if let Some(inner) = &mut attribute.g {
            attach_external(inner, model, files)?;
        }
    }
    for tensor in tensors.into_iter().filter(|it| it.data_location == 1) {
        let field = |key| {
            tensor
                .external_data
                .iter()
                .find(|it| it.key == key)
                .map(|it| &*it.value)
        };
        let location = field("location").unwrap_or_default();
        let path = within_folder(model, Path::new(location))
            .with_context(|| format!("its weights are in `{location}`"))?;
        if !files.contains_key(&path) {
            files.insert(path.clone(), fs::read(&path)?.into());
        }
        let (data, number) = (&files[&path], |key| {
            field(key).map(str::parse::<usize>).transpose()
        });
        let start = number("offset")?.unwrap_or(0);
        let end = number("length")?.map_or(data.len(), |length| start.saturating_add(length));
        ensure!(
            start <= end && end <= data.len(),
            "`{location}` ends before the tensor `{}`, so it is cut short or of another model",
            tensor.name
        );
        tensor.raw_data = data.slice(start..end);
    }
    Ok(())
}

/// A model must not make us read, and then export, any other file of the user's.
fn within_folder(model: Option<&Path>, location: &Path) -> Result<PathBuf> {
    const OUTSIDE: &str = "external data is read only from the model's own folder";
    let model = model.context("a model in memory has no folder; save it as one file")?;
    ensure!(
        location
            .components()
            .all(|it| matches!(it, Component::Normal(_) | Component::CurDir)),
        OUTSIDE
    );
    let folder = Path::new(".").join(model).with_file_name("");
    let path = folder
        .join(location)
        .canonicalize()
        .context("keep that file beside the model")?;
    // In Hugging Face's cache, both are links into one other folder.
    let is_beside = path.parent() == model.canonicalize()?.parent();
    ensure!(
        path.is_file() && (is_beside || path.starts_with(folder.canonicalize()?)),
        OUTSIDE
    );
    Ok(path)
}

/// Values, and their shape.
type Shaped = (Arc<[f32]>, Vec<usize>);

impl Tensor {
    /// `None` if it has no values.
    pub(super) fn floats(&self) -> Result<Option<Shaped>> {
        if self.dims.contains(&0) {
            return Ok(None);
        }
        let shape = Vec::from_iter(
            self.dims
                .iter()
                .map(|&it| usize::try_from(it).unwrap_or(usize::MAX)),
        );
        let half = |bits: u16| match self.data_type {
            proto::FLOAT16 => f16::from_bits(bits).to_f32(),
            _ => bf16::from_bits(bits).to_f32(),
        };
        let values = match (self.data_type, self.raw_data.is_empty()) {
            (proto::FLOAT, true) => self.float_data[..].into(),
            (proto::DOUBLE, true) => self.double_data.iter().map(|&it| it as f32).collect(),
            (proto::INT64, true) => self.int64_data.iter().map(|&it| it as f32).collect(),
            (proto::FLOAT16 | proto::BFLOAT16, true) => {
                self.int32_data.iter().map(|&it| half(it as u16)).collect()
            }
            (proto::UINT8..=proto::INT32 | proto::BOOL, true) => {
                self.int32_data.iter().map(|&it| it as f32).collect()
            }
            (proto::FLOAT, _) => self.raw(f32::from_le_bytes),
            (proto::DOUBLE, _) => self.raw(|it| f64::from_le_bytes(it) as f32),
            (proto::FLOAT16 | proto::BFLOAT16, _) => self.raw(|it| half(u16::from_le_bytes(it))),
            (proto::INT64, _) => self.raw(|it| i64::from_le_bytes(it) as f32),
            (proto::INT32, _) => self.raw(|it| i32::from_le_bytes(it) as f32),
            (proto::INT16, _) => self.raw(|it| i16::from_le_bytes(it).into()),
            (proto::UINT16, _) => self.raw(|it| u16::from_le_bytes(it).into()),
            (proto::INT8, _) => self.raw(|it| i8::from_le_bytes(it).into()),
            (proto::UINT8 | proto::BOOL, _) => self.raw(|[it]| it.into()),
            (other, _) => bail!("tensors of {} are not supported", type_name(other)),
        };
        ensure!(
            element_count(&shape)? == values.len(),
            "the {} values of `{}` do not fill its shape {shape:?}",
            values.len(),
            self.name
        );
        Ok(Some((values, shape)))
    }

    fn raw<const N: usize>(&self, convert: impl Fn([u8; N]) -> f32) -> Arc<[f32]> {
        self.raw_data
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(convert)
            .collect()
    }
}
