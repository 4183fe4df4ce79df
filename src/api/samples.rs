//! Samples in a caller's memory.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, cast_slice, pod_read_unaligned};

use crate::data::{Source, write_class};
use crate::layers::Loss;
use crate::model::{Model, Port};

/// One input or label of every sample, back to back, in the units of the training data's files.
/// A sample's values are in the order channels, rows, columns.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Values<'a> {
    /// Any values.
    Floats(&'a [f32]),
    /// Ids or counts, up to 2²⁴ in size.
    Integers(&'a [i32]),
    /// Values from 0 to 255.
    Bytes(&'a [u8]),
    /// The same with each pixel's channels side by side, as cameras give them.
    Pixels(&'a [u8]),
    /// 16-bit sound, which is divided by 32,768 as a WAV file's is.
    Sound(&'a [i16]),
    /// A class for each row of a label, from 0. With several classes, −1 leaves the row out.
    Classes(&'a [i32]),
}

/// Some samples, with values for each input and each label in the model's order.
#[derive(Clone, Copy, Debug)]
pub struct Samples<'a> {
    count: usize,
    inputs: &'a [Values<'a>],
    labels: &'a [Values<'a>],
}

impl<'a> Samples<'a> {
    /// To predict, `labels` may be empty.
    pub fn new(count: usize, inputs: &'a [Values<'a>], labels: &'a [Values<'a>]) -> Self {
        Self {
            count,
            inputs,
            labels,
        }
    }

    /// Of their copy.
    pub(super) fn bytes(&self, labelled: bool) -> u64 {
        let labels = self.labels.iter().filter(|_| labelled);
        let all = self.inputs.iter().chain(labels);
        all.map(|it| it.parts().1.len() as u64).sum()
    }

    /// Checks them against the model. The copy keeps each type as narrow as it came.
    pub(super) fn copied(&self, model: &Model, labelled: bool) -> Result<Arc<Copied>> {
        ensure!(self.count > 0, "there are no samples");
        let labels = Vec::from_iter(model.labels.iter().map(|label| label.port.clone()));
        let sides = [
            ("input", &model.inputs, self.inputs),
            ("label", &labels, self.labels),
        ];
        let mut columns = Vec::new();
        for (side, ports, given) in sides.into_iter().take(1 + usize::from(labelled)) {
            ensure!(
                given.len() == ports.len(),
                "the model takes {} {side}(s), and the samples have {}",
                ports.len(),
                given.len()
            );
            for (port, values) in ports.iter().zip(given) {
                columns.push(Column::new(side, port, *values, self.count)?);
            }
        }
        for (label, values) in model.labels.iter().zip(self.labels).filter(|_| labelled) {
            let is_no_share = match values {
                Values::Integers(it) => it.iter().any(|value| !(0..=1).contains(value)),
                Values::Bytes(it) | Values::Pixels(it) => it.iter().any(|&value| value > 1),
                _ => false,
            };
            ensure!(
                !is_no_share || !matches!(label.loss, Loss::CrossSigmoid | Loss::CrossSoftmax),
                "the label `{}` takes probabilities, so of whole numbers only 0 and 1",
                label.port.name
            );
        }
        Ok(Arc::new(Copied {
            count: self.count,
            columns,
        }))
    }
}

pub struct Copied {
    count: usize,
    columns: Vec<Column>,
}

/// Writes one sample's bytes as the values of a port of that shape.
type Decode = fn(&[u8], &mut [f32], [usize; 3]);

struct Column {
    shape: [usize; 3],
    bytes: Vec<u8>,
    decode: Decode,
}

fn numbers<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(pod_read_unaligned)
}

fn convert<T: Pod>(bytes: &[u8], out: &mut [f32], to_float: fn(T) -> f32) {
    out.iter_mut()
        .zip(numbers(bytes))
        .for_each(|(out, value)| *out = to_float(value));
}

fn pixels(bytes: &[u8], out: &mut [f32], [channels, height, width]: [usize; 3]) {
    for (channel, plane) in out.chunks_mut(height * width).enumerate() {
        plane
            .iter_mut()
            .zip(bytes.chunks(channels))
            .for_each(|(out, pixel)| *out = pixel[channel].into());
    }
}

fn classes(bytes: &[u8], out: &mut [f32], [_, _, width]: [usize; 3]) {
    for (row, class) in out.chunks_mut(width).zip(numbers::<i32>(bytes)) {
        match usize::try_from(class) {
            Ok(class) => write_class(class, row),
            Err(_) => row.fill(0.0),
        }
    }
}

impl<'a> Values<'a> {
    /// The number of values, their bytes, and how to read those.
    fn parts(self) -> (usize, &'a [u8], Decode) {
        match self {
            Values::Floats(it) => (it.len(), cast_slice(it), |from, to, _| {
                convert::<f32>(from, to, |x| x)
            }),
            Values::Integers(it) => (it.len(), cast_slice(it), |from, to, _| {
                convert::<i32>(from, to, |x| x as f32)
            }),
            Values::Bytes(it) => (it.len(), it, |from, to, _| {
                convert::<u8>(from, to, f32::from)
            }),
            Values::Pixels(it) => (it.len(), it, pixels),
            Values::Sound(it) => (it.len(), cast_slice(it), |from, to, _| {
                convert::<i16>(from, to, |x| f32::from(x) / 32768.0)
            }),
            Values::Classes(it) => (it.len(), cast_slice(it), classes),
        }
    }
}

impl Column {
    fn new(side: &str, port: &Port, values: Values, count: usize) -> Result<Self> {
        const EXACT: i32 = 1 << f32::MANTISSA_DIGITS;
        let (name, width) = (&port.name, port.shape[2]);
        let (length, bytes, decode) = values.parts();
        let (each, whole, allowed) = match values {
            Values::Classes(it) if width == 1 => (port.size(), it, 0..=1),
            Values::Classes(it) => (port.size() / width, it, -1..=width as i32 - 1),
            Values::Integers(it) => (port.size(), it, -EXACT..=EXACT),
            _ => (port.size(), &[][..], 0..=0),
        };
        ensure!(
            each.checked_mul(count) == Some(length),
            "the {side} `{name}` takes {each} value(s) for each of {count} sample(s), and is given {length}"
        );
        if let Some(at) = whole.iter().position(|value| !allowed.contains(value)) {
            bail!(
                "sample {}: the {side} `{name}` takes {} to {}, not {}",
                at / each + 1,
                allowed.start(),
                allowed.end(),
                whole[at]
            );
        }
        Ok(Self {
            shape: port.shape,
            bytes: bytes.to_vec(),
            decode,
        })
    }
}

impl Source for Copied {
    fn len(&self) -> usize {
        self.count
    }

    fn read(&self, index: usize, mut sample: &mut [f32], _: &mut Vec<f32>) -> Result<()> {
        for Column {
            shape,
            bytes,
            decode,
        } in &self.columns
        {
            let (out, each);
            ((out, sample), each) = (
                sample.split_at_mut(shape.iter().product()),
                bytes.len() / self.count,
            );
            decode(&bytes[index * each..][..each], out, *shape);
        }
        Ok(())
    }

    fn name(&self, index: usize) -> Result<String> {
        Ok(format!("sample {}", index + 1))
    }
}
