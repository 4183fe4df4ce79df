//! NNTrainer's `.bin`: bare tensors, perhaps followed by Adam's moments and a trailer.
//!
//! It has no names or shapes, so only its size can show that it belongs to the model.

use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::floats::{self, Element, Floats, keeps_order, read_vec, seek};
use super::{Loaded, repack};
use crate::diagnostic::{Input, Opened, write_atomically};
use crate::weights::encoded::{Affine, Channels, Encoding};
use crate::weights::{Encoded, Role, Store, TensorType, Values, Weight, WeightSpec};

const ADAM_TAG: &[u8] = b"adam";
const ADAM_STATE: [&str; 2] = ["m", "v"];
const TRAILER_BYTES: u64 = 8;
const PER_TENSOR: u16 = 0;
const PER_CHANNEL: u16 = 1;
const Q4_K_SCHEME: u16 = 3;

/// The trailer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub epoch: u32,
    pub steps: u32,
}

/// Refuses a model that has a weight for which the format defines no layout.
pub fn check_bin<'a>(specs: impl IntoIterator<Item = &'a WeightSpec>) -> Result<()> {
    for spec in specs.into_iter().filter(|spec| spec.dtype.is_quantized()) {
        let interleave = repack::interleave(spec);
        let problem = if spec.dtype == TensorType::Qint4 {
            "NNTrainer has no reliable layout for its scales".to_owned()
        } else if spec.shape.len() > 2 || !keeps_order(&spec.shape, &spec.file.axes) {
            "NNTrainer has no layout for a quantized filter".to_owned()
        } else if spec.dtype == TensorType::Q4K && spec.role == Role::Table {
            "NNTrainer has no layout for such an embedding".to_owned()
        } else if spec.matrix_shape()[1] % interleave != 0 {
            format!("its count of units is not a multiple of {interleave}")
        } else {
            continue;
        };
        bail!(
            "a .bin cannot hold `{}` as {}: {problem}; use a .safetensors file",
            spec.name,
            spec.dtype
        );
    }
    Ok(())
}

/// With `progress` the file ends in a trailer. With `adam` too it has the tag, and the moments if
/// the store has them.
pub fn save_bin(path: &Path, store: &Store, progress: Option<Progress>, adam: bool) -> Result<()> {
    check_bin(store.weights.iter().map(|weight| &weight.spec))?;
    let mut weights: Vec<_> = store.weights.iter().collect();
    weights.sort_by_key(|weight| weight.spec.bin.position);
    write_atomically(path, |out| {
        for weight in &weights {
            write_weight(out, weight).with_context(|| format!("in `{}`", weight.spec.name))?;
            weight.release();
        }
        let Some(Progress { epoch, steps }) = progress else {
            return Ok(());
        };
        if adam {
            out.write_all(ADAM_TAG)?;
            if weights
                .iter()
                .any(|weight| weight.spec.trainable && !weight.state.is_empty())
            {
                write_moments(out, &weights)?;
            }
        }
        Ok(out.write_all(bytemuck::cast_slice(&[epoch, steps]))?)
    })
}

fn write_weight(out: &mut dyn Write, Weight { spec, values, .. }: &Weight) -> Result<()> {
    let encoding = match values {
        Values::Float(values) if spec.dtype == TensorType::Fp16 => {
            return floats::write_as_halves(out, spec, values);
        }
        Values::Float(values) => return floats::write(out, spec, values),
        Values::Encoded(encoded) => &encoded.encoding,
    };
    match encoding {
        Encoding::Half { values, .. } => floats::write(out, spec, values),
        Encoding::Affine(affine) => {
            let scheme = if affine.channels == Channels::Whole {
                PER_TENSOR
            } else {
                PER_CHANNEL
            };
            out.write_all(&scheme.to_le_bytes())?;
            out.write_all(&affine.codes)?;
            out.write_all(bytemuck::cast_slice(&affine.scales))?;
            if !affine.is_signed() {
                out.write_all(bytemuck::cast_slice(&affine.zeros))?;
            }
            Ok(())
        }
        Encoding::Blocks(blocks) => {
            if spec.dtype == TensorType::Q4K {
                out.write_all(&Q4_K_SCHEME.to_le_bytes())?;
            }
            repack::write(out, spec, blocks)
        }
    }
}

fn write_moments(out: &mut dyn Write, weights: &[&Weight]) -> Result<()> {
    for Weight { spec, state, .. } in weights.iter().filter(|weight| weight.spec.bin.moments) {
        match &state[..] {
            [m, v] => [m, v]
                .into_iter()
                .try_for_each(|moment| floats::write(out, spec, moment))?,
            // NNTrainer keeps moments for the frozen matrix under a LoRA pair.
            _ => drop(io::copy(&mut io::repeat(0).take(moment_bytes(spec)), out)?),
        }
    }
    Ok(())
}

fn moment_bytes(spec: &WeightSpec) -> u64 {
    8 * spec.size() as u64
}

/// How one weight is stored.
#[derive(Clone, Copy)]
enum Stored {
    Floats(Element),
    Affine(Channels),
    Blocks,
}

/// Where everything lies in a file whose size fits the model.
struct Layout {
    /// In file order.
    tensors: Vec<(u64, Stored)>,
    moments: Option<u64>,
    progress: Option<Progress>,
}

pub fn load(input: Input, specs: &[WeightSpec], state_names: &[&str]) -> Result<Loaded> {
    let file = input.open()?;
    let mut order: Vec<_> = (0..specs.len()).collect();
    order.sort_by_key(|&index| specs[index].bin.position);
    let ordered: Vec<_> = order.iter().map(|&index| &specs[index]).collect();
    // A file of the float model serves too, and is converted while it loads.
    let layout = Layout::find(&file, &ordered, false)
        .or_else(|error| Layout::find(&file, &ordered, true).or(Err(error)))?;

    let mut moments = layout.moments.filter(|_| state_names == ADAM_STATE);
    let has_state = moments.is_some() || state_names.is_empty();
    let mut weights = Vec::new();
    for (index, (offset, stored)) in order.into_iter().zip(layout.tensors) {
        let spec = &specs[index];
        let values = read_values(&file, spec, offset, stored)
            .with_context(|| format!("in `{}`", spec.name))?;
        let mut weight = Weight::new(spec, values).streamed()?;
        if let Some(offset) = moments.as_mut().filter(|_| spec.bin.moments) {
            if spec.trainable {
                weight.state = read_moments(&file, spec, *offset)
                    .with_context(|| format!("in the Adam state of `{}`", spec.name))?;
            }
            *offset += moment_bytes(spec);
        }
        weights.push((index, weight));
    }
    weights.sort_by_key(|&(index, _)| index);
    let mut store = Store {
        base: None,
        weights: weights.into_iter().map(|(_, weight)| weight).collect(),
    };
    if has_state {
        // The format has no moments for shared weights.
        store.allocate_state(state_names.len());
    }
    Ok(Loaded {
        store,
        progress: layout.progress,
        has_state,
        ..Loaded::default()
    })
}

fn read_values(
    mut file: &Opened,
    spec: &WeightSpec,
    offset: u64,
    stored: Stored,
) -> Result<Values> {
    seek(file, offset)?;
    let encoding = match stored {
        Stored::Floats(element) => {
            return Floats {
                file,
                offset,
                element,
                axes: &spec.file.axes,
            }
            .read_values(spec);
        }
        Stored::Affine(channels) => {
            let mut affine = Affine::zeros(spec, spec.dtype, channels);
            file.read_exact(&mut affine.codes)?;
            affine.scales = read_vec(file, affine.scales.len())?;
            if !affine.is_signed() {
                affine.zeros = read_vec(file, affine.zeros.len())?;
            }
            Encoding::Affine(affine)
        }
        Stored::Blocks => Encoding::Blocks(repack::read(file, spec)?),
    };
    Ok(Encoded { encoding }.into_values(spec))
}

fn read_moments(file: &Opened, spec: &WeightSpec, offset: u64) -> Result<Vec<Vec<f32>>> {
    let read = |offset| {
        let values = Floats {
            file,
            offset,
            element: Element::F32,
            axes: &spec.file.axes,
        }
        .read(&spec.shape)?;
        floats::check_finite(&values).map(|()| values)
    };
    Ok(vec![read(offset)?, read(offset + moment_bytes(spec) / 2)?])
}

impl Layout {
    fn find(file: &Opened, specs: &[&WeightSpec], all_float: bool) -> Result<Self> {
        if !all_float {
            check_bin(specs.iter().copied())?;
        }
        let size = file.size()?;
        let mut tensors = Vec::new();
        let mut end = 0;
        for spec in specs {
            let dtype = if all_float {
                TensorType::Fp32
            } else {
                spec.dtype
            };
            let (stored, bytes) = measure(file, spec, dtype, &mut end, size)?;
            tensors.push((end, stored));
            end += bytes;
        }
        let wrong_size = || {
            let is_zip = seek(file, 0)
                .and_then(|()| read_vec::<u8>(file, 4))
                .is_ok_and(|start| start == b"PK\x03\x04");
            let cause = if is_zip {
                "it looks like a PyTorch pickle, so use the model's .safetensors file"
            } else {
                "it is truncated, or these are the weights of another model"
            };
            format!("it has {size} bytes, and the model's weights take {end}; {cause}")
        };
        let (moments, progress) = read_tail(file, specs, end, size)?.with_context(wrong_size)?;
        Ok(Self {
            tensors,
            moments,
            progress,
        })
    }
}

/// Reads a weight's scheme code at `offset`, if its type has one, and moves `offset` past it.
/// Returns the size of the rest.
fn measure(
    file: &Opened,
    spec: &WeightSpec,
    dtype: TensorType,
    offset: &mut u64,
    file_size: u64,
) -> Result<(Stored, u64)> {
    let mut scheme = || {
        ensure!(
            *offset + 2 <= file_size,
            "it ends before `{}`; it is truncated, or these are the weights of another model",
            spec.name
        );
        seek(file, *offset)?;
        *offset += 2;
        Ok(read_vec::<u16>(file, 1)?[0])
    };
    let floats = |element: Element| {
        (
            Stored::Floats(element),
            (spec.size() * element.bytes()) as u64,
        )
    };
    let unknown = |scheme| {
        format!(
            "`{}` has the scheme code {scheme}, which {dtype} does not use; it is damaged, or these are the weights of another model",
            spec.name
        )
    };
    Ok(match dtype {
        TensorType::Fp32 => floats(Element::F32),
        TensorType::Fp16 => floats(Element::F16),
        TensorType::Q4_0 | TensorType::Q6K => (Stored::Blocks, spec.stored_bytes()),
        TensorType::Q4K => match scheme()? {
            Q4_K_SCHEME => (Stored::Blocks, spec.stored_bytes()),
            other => bail!(unknown(other)),
        },
        _ => match scheme()? {
            scheme @ (PER_TENSOR | PER_CHANNEL) => {
                let channels = Channels::of(dtype, scheme == PER_CHANNEL);
                (
                    Stored::Affine(channels),
                    Affine::bytes_for(spec, channels) as u64,
                )
            }
            other => bail!(unknown(other)),
        },
    })
}

/// Where the moments start, and the trailer.
type Tail = (Option<u64>, Option<Progress>);

/// `None` if what follows the weights, which stop at `end`, has none of the known forms.
fn read_tail(file: &Opened, specs: &[&WeightSpec], end: u64, size: u64) -> Result<Option<Tail>> {
    let Some(between) = size.checked_sub(end + TRAILER_BYTES) else {
        return Ok((size == end).then_some((None, None)));
    };
    seek(file, size - TRAILER_BYTES)?;
    let trailer = read_vec::<u32>(file, 2)?;
    let progress = Progress {
        epoch: trailer[0],
        steps: trailer[1],
    };
    // No run has had this many epochs, and any ordinary float reads as more.
    if progress.epoch >= 1 << 28 {
        return Ok(None);
    }
    if between == 0 {
        return Ok(Some((None, Some(progress))));
    }
    seek(file, end)?;
    let tag_bytes = ADAM_TAG.len() as u64;
    if between < tag_bytes || read_vec::<u8>(file, ADAM_TAG.len())? != ADAM_TAG {
        return Ok(None);
    }
    let found = between - tag_bytes;
    let expected: u64 = specs
        .iter()
        .filter(|spec| spec.bin.moments)
        .map(|spec| moment_bytes(spec))
        .sum();
    if found == expected {
        return Ok(Some((Some(end + tag_bytes), Some(progress))));
    }
    ensure!(
        found == 0 || fits_another_frozen_front(specs, found),
        "its Adam state has {found} bytes, and the model's takes {expected}; it is truncated, or was saved with other layers frozen"
    );
    Ok(Some((None, Some(progress))))
}

/// Whether the moments are those of the last few weights. Fine-tuning freezes more or fewer of the
/// first layers than the run that wrote the file did, and the weights still hold.
fn fits_another_frozen_front(specs: &[&WeightSpec], bytes: u64) -> bool {
    let mut total = 0;
    specs
        .iter()
        .rev()
        .filter(|spec| spec.role != Role::Statistic)
        .any(|spec| {
            total += moment_bytes(spec);
            total == bytes
        })
}
