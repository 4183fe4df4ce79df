//! Our tensors in a `.safetensors` file; docs/weights.md describes them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use safetensors::Dtype;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::archive::{self, Archive, Entry};
use super::digest::Base;
use super::floats::{self, read_vec};
use crate::diagnostic::Input;
use crate::weights::encoded::{Affine, Blocks, Channels, Encoding};
use crate::weights::{Encoded, Store, TensorType, Values, Weight, WeightSpec, changing_weights};

const KIND_KEY: &str = "trainer.kind";
const METADATA_KEY: &str = "trainer.metadata";
const QUANTIZED_KEY: &str = "trainer.quantized";
const BASE_KEY: &str = "trainer.base";
const STANDS_ON_KEY: &str = "trainer.stands_on";
const ADAPTER: &str = "adapter";

/// What the bytes of a quantized tensor stand for.
#[derive(Serialize, Deserialize)]
struct Quantized {
    #[serde(rename = "type")]
    dtype: String,
    shape: Vec<usize>,
}

/// Writes every weight but those of a pretrained model, which it names by digest, and the optimizer state that `state_names` names.
pub fn save_checkpoint(
    path: &Path,
    store: &Store,
    state_names: &[&str],
    metadata: &impl Serialize,
) -> Result<()> {
    let mut texts = vec![(KIND_KEY, "checkpoint".to_owned())];
    let base = store
        .base
        .clone()
        .filter(|_| store.weights.iter().any(|weight| weight.is_of_base));
    texts.extend(base.map(|digest| (STANDS_ON_KEY, digest)));
    let own = store.weights.iter().filter(|weight| !weight.is_of_base);
    save(path, own, state_names, texts, metadata)
}

/// Writes only the weights that training changes, to be loaded over the same base. `base_file` is the
/// digest of the file that training started from.
pub fn save_adapter(
    path: &Path,
    store: &Store,
    base_file: Option<&str>,
    metadata: &impl Serialize,
) -> Result<()> {
    let changing = changing_weights(store.weights.iter().map(|weight| &weight.spec));
    ensure!(
        !changing.is_empty(),
        "the model has no trainable weights, so it has no adapter"
    );
    let weights = store
        .weights
        .iter()
        .filter(|weight| changing.contains(&*weight.spec.name));
    let base = Base::new(base_file, store, |name| changing.contains(name));
    let texts = vec![
        (KIND_KEY, ADAPTER.to_owned()),
        (BASE_KEY, serde_json::to_string(&base)?),
    ];
    save(path, weights, &[], texts, metadata)
}

/// The format version and the free metadata of one of our files; `None` for any other weight file.
pub fn read_metadata<T: DeserializeOwned>(
    input @ Input { path, .. }: Input,
) -> Result<Option<(u32, T)>> {
    if input.is_folder() {
        return Ok(None);
    }
    let read = || match super::Format::of(path)? {
        super::Format::Bin => Ok(None),
        super::Format::Safetensors => Checkpoint::open(input)?.metadata(),
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

fn save<'a>(
    path: &Path,
    weights: impl Iterator<Item = &'a Weight>,
    state_names: &[&str],
    mut texts: Vec<(&str, String)>,
    metadata: &impl Serialize,
) -> Result<()> {
    let mut entries = Vec::new();
    let mut quantized = BTreeMap::new();
    for weight @ Weight {
        spec,
        values,
        state,
        ..
    } in weights
    {
        let own = match values {
            Values::Float(values) => vec![float_entry(spec.name.clone(), spec, Dtype::F32, values)],
            Values::Encoded(encoded) => encoded_entries(spec, encoded),
        };
        entries.extend(own.into_iter().map(|entry| Entry {
            write: Box::new(move |out| (entry.write)(out).map(|()| weight.release())),
            ..entry
        }));
        if spec.is_encoded() && spec.dtype.is_quantized() {
            let (dtype, shape) = (spec.dtype.to_string(), spec.file.shape.clone());
            quantized.insert(&spec.name, Quantized { dtype, shape });
        }
        for (slot, values) in state_names.iter().zip(state).filter(|_| spec.trainable) {
            entries.push(float_entry(companion(spec, slot), spec, Dtype::F32, values));
        }
    }
    texts.push((QUANTIZED_KEY, serde_json::to_string(&quantized)?));
    texts.push((METADATA_KEY, serde_json::to_string(metadata)?));
    archive::write(path, entries, &texts)
}

/// The name of a tensor that goes with a weight. No layer's name has a colon.
fn companion(spec: &WeightSpec, suffix: &str) -> String {
    format!("{}:{suffix}", spec.name)
}

fn float_entry<'a, T: bytemuck::Pod>(
    name: String,
    spec: &'a WeightSpec,
    dtype: Dtype,
    values: &'a [T],
) -> Entry<'a> {
    let shape = spec.file.shape.clone();
    let write = Box::new(move |out: &mut dyn Write| floats::write(out, spec, values));
    Entry {
        name,
        dtype,
        shape,
        write,
    }
}

fn raw_entry<'a, T: bytemuck::Pod>(
    name: String,
    dtype: Dtype,
    shape: &[usize],
    values: &'a [T],
) -> Entry<'a> {
    let shape = shape.to_vec();
    let write =
        Box::new(move |out: &mut dyn Write| Ok(out.write_all(bytemuck::cast_slice(values))?));
    Entry {
        name,
        dtype,
        shape,
        write,
    }
}

fn encoded_entries<'a>(spec: &'a WeightSpec, encoded: &'a Encoded) -> Vec<Entry<'a>> {
    let name = spec.name.clone();
    match &encoded.encoding {
        Encoding::Half { values, .. } => vec![float_entry(name, spec, Dtype::F16, values)],
        Encoding::Affine(affine) => {
            let matrix = spec.matrix_shape();
            let (dtype, shape) = match affine.dtype {
                TensorType::Qint8 => (Dtype::I8, &matrix[..]),
                TensorType::Qint16 => (Dtype::I16, &matrix[..]),
                TensorType::Uint8 => (Dtype::U8, &matrix[..]),
                TensorType::Uint16 => (Dtype::U16, &matrix[..]),
                TensorType::Uint32 => (Dtype::U32, &matrix[..]),
                _ => (Dtype::U8, &[affine.codes.len()][..]),
            };
            let channels = affine.channels.shape(matrix);
            let mut entries = vec![
                raw_entry(name, dtype, shape, &affine.codes),
                raw_entry(
                    companion(spec, "scales"),
                    Dtype::F32,
                    &channels,
                    &affine.scales,
                ),
            ];
            if !affine.is_signed() {
                entries.push(raw_entry(
                    companion(spec, "zeros"),
                    Dtype::U32,
                    &channels,
                    &affine.zeros,
                ));
            }
            entries
        }
        Encoding::Blocks(blocks) => {
            let write = Box::new(move |out: &mut dyn Write| {
                (0..blocks.lines).try_for_each(|line| Ok(out.write_all(&blocks.line(line))?))
            });
            let shape = vec![blocks.lines, blocks.line_bytes];
            vec![Entry {
                name,
                dtype: Dtype::U8,
                shape,
                write,
            }]
        }
    }
}

/// Reads tensors that have our names.
pub struct Checkpoint<'f> {
    pub archive: Archive<'f>,
    quantized: BTreeMap<String, Quantized>,
}

impl<'f> Checkpoint<'f> {
    pub fn open(input: Input<'f>) -> Result<Self> {
        let archive = Archive::open(input)?;
        let quantized = serde_json::from_str(archive.text(QUANTIZED_KEY).unwrap_or("{}"))?;
        Ok(Self { archive, quantized })
    }

    pub fn is_adapter(&self) -> bool {
        self.archive.text(KIND_KEY) == Some(ADAPTER)
    }

    /// The digest of the pretrained model that has the weights which it lacks.
    pub fn stands_on(&self) -> Option<&str> {
        self.archive.text(STANDS_ON_KEY)
    }

    fn metadata<T: DeserializeOwned>(&self) -> Result<Option<(u32, T)>> {
        let text = self.archive.text(METADATA_KEY).unwrap_or("null");
        let metadata: Option<T> =
            serde_json::from_str(text).context("what it says about its run is damaged")?;
        // A file that was edited elsewhere has no version, and may be of any.
        Ok(metadata.map(|metadata| (self.archive.version().unwrap_or(1), metadata)))
    }

    /// What an adapter was trained over. One of version 1 does not say.
    pub fn base(&self) -> Result<Option<Base>> {
        Ok(serde_json::from_str(
            self.archive.text(BASE_KEY).unwrap_or("null"),
        )?)
    }

    /// The file shape of the weight with that name.
    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        match self.quantized.get(name) {
            Some(quantized) => Some(&quantized.shape),
            None => Some(&self.archive.info(name)?.shape),
        }
    }

    /// The caller has checked the shape. The file's type need not be the one that `spec` asks for.
    pub fn read_values(&self, spec: &WeightSpec) -> Result<Values> {
        let Some(Quantized { dtype, .. }) = self.quantized.get(&spec.name) else {
            return self
                .archive
                .floats(&spec.name, 0, &spec.file.axes)?
                .read_values(spec);
        };
        let possible =
            |dtype: &TensorType| dtype.is_quantized() && spec.possible_types().contains(dtype);
        let dtype = TensorType::from_name(dtype)
            .filter(possible)
            .with_context(|| format!("it cannot be {dtype}"))?;
        let encoding = if dtype.block_length() > 1 {
            Encoding::Blocks(self.read_blocks(spec, dtype)?)
        } else {
            Encoding::Affine(self.read_affine(spec, dtype)?)
        };
        Ok(Encoded { encoding }.into_values(spec))
    }

    fn read_blocks(&self, spec: &WeightSpec, dtype: TensorType) -> Result<Blocks> {
        let mut blocks = Blocks::zeros(spec, dtype);
        self.archive
            .seek_to(&spec.name, blocks.lines * blocks.line_bytes)?;
        for line in 0..blocks.lines {
            blocks.set_line(line, 0, &read_vec(&self.archive.file, blocks.line_bytes)?);
        }
        Ok(blocks)
    }

    fn read_affine(&self, spec: &WeightSpec, dtype: TensorType) -> Result<Affine> {
        let scales = companion(spec, "scales");
        let per_channel = self.shape(&scales) != Some(&[1, 1]);
        let mut affine = Affine::zeros(spec, dtype, Channels::of(dtype, per_channel));
        self.archive.read_exact(&spec.name, &mut affine.codes)?;
        self.archive.read_exact(&scales, &mut affine.scales)?;
        if !affine.is_signed() {
            self.archive
                .read_exact(&companion(spec, "zeros"), &mut affine.zeros)?;
        }
        Ok(affine)
    }

    /// `None` unless the file has every slot.
    pub fn read_state(&self, spec: &WeightSpec, slots: &[&str]) -> Result<Option<Vec<Vec<f32>>>> {
        let names: Vec<_> = slots.iter().map(|slot| companion(spec, slot)).collect();
        if names
            .iter()
            .any(|name| self.shape(name) != Some(&spec.file.shape))
        {
            return Ok(None);
        }
        let read = |name: &String| {
            self.archive
                .floats(name, 0, &spec.file.axes)?
                .read(&spec.shape)
        };
        names.iter().map(read).collect::<Result<_>>().map(Some)
    }
}
