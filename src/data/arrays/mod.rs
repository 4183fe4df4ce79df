//! Files of numbers with one fixed-size record per sample: `.dat`, IDX and `.npy`.

mod element;
mod idx;
mod npy;
mod resolution;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use self::element::Element;
use super::ports::{Ports, Target};
use super::source::Source;
use super::storage::{Storage, first_bytes};

const LONGEST_HEADER: u64 = 16 << 10;

#[derive(Clone, Copy)]
pub enum Format {
    Idx,
    Npy,
}

/// What a file says about itself.
struct Header {
    /// Where the values start.
    start: u64,
    element: Element,
    shape: Vec<usize>,
    column_major: bool,
}

struct Array {
    path: PathBuf,
    storage: Storage,
    start: u64,
    element: Element,
    len: usize,
    /// The shape of one record.
    shape: Vec<usize>,
}

/// Of a `.npy` file.
pub fn array_shape(path: &Path) -> Result<Vec<usize>> {
    Ok(npy::header(&first_bytes(path, LONGEST_HEADER)?)?.shape)
}

impl Array {
    fn open(format: Format, path: &Path) -> Result<Self> {
        let name = path.display();
        let head = first_bytes(path, LONGEST_HEADER)?;
        let header = match format {
            Format::Idx => idx::header(&head).with_context(|| format!("cannot read {name} as IDX")),
            Format::Npy => {
                npy::header(&head).with_context(|| format!("cannot read {name} as .npy"))
            }
        }?;
        let Header {
            mut start,
            element,
            ref shape,
            column_major,
        } = header;
        ensure!(
            !shape.is_empty() && !shape.contains(&0),
            "{name} has the shape {shape:?}, so no samples"
        );
        let mut storage = Storage::unpacked(path)?;
        let found = u128::from(storage.len() - start);
        let needed = shape.iter().fold(element.bytes() as u128, |bytes, &side| {
            bytes.saturating_mul(side as u128)
        });
        let fault = if found < needed {
            "is truncated"
        } else {
            "has bytes to spare"
        };
        ensure!(
            found == needed,
            "{name} {fault}: its shape {shape:?} takes {needed} bytes, and it holds {found}"
        );
        if column_major {
            (storage, start) = (npy::to_row_major(&storage, &header)?, 0);
        }
        let (len, shape) = (shape[0], shape[1..].to_vec());
        Ok(Self {
            path: path.to_owned(),
            storage,
            start,
            element,
            len,
            shape,
        })
    }

    fn record_size(&self) -> usize {
        self.shape.iter().product()
    }

    fn read(&self, index: usize, values: &mut [f32]) -> Result<()> {
        const CHUNK_BYTES: usize = 8 << 10;
        let width = self.element.bytes();
        let offset = self.start + index as u64 * (values.len() * width) as u64;
        if self.element.is_native_f32() {
            return self.storage.read(offset, values);
        }
        let mut chunk = [0; CHUNK_BYTES];
        let offsets = (offset..).step_by(CHUNK_BYTES);
        for (values, offset) in values.chunks_mut(CHUNK_BYTES / width).zip(offsets) {
            let bytes = &mut chunk[..values.len() * width];
            self.storage.read(offset, bytes)?;
            self.element.decode(bytes, values);
        }
        Ok(())
    }
}

pub struct Arrays {
    /// In a `.dat`, it holds the labels too.
    inputs: Array,
    /// The channels of an image that is stored as `[H, W, C]`.
    channels_last: Option<usize>,
    labels: Option<Array>,
    /// Each label's size, and what its values mean.
    targets: Vec<(usize, Target)>,
}

impl Arrays {
    /// NNTrainer's headerless float32 samples. `ignore_trailing` is `None` where no key can set it.
    pub fn dat(path: &Path, ports: &Ports, ignore_trailing: Option<bool>) -> Result<Self> {
        let name = path.display();
        let storage = Storage::open(path)?;
        let mut head = vec![0; storage.len().min(256) as usize];
        storage.read(0, &mut head)?;
        if let Some(kind) = recognize(&head) {
            bail!("{name} does not hold raw float32 values; it looks like `type = {kind}`");
        }
        let (bytes, sample) = (storage.len(), 4 * ports.sample_size() as u64);
        let (len, spare) = (bytes / sample, bytes % sample);
        if len == 0 || spare > 0 && ignore_trailing != Some(true) {
            let labels = match ports.label_size() {
                0 => String::new(),
                _ => format!(", then labels for {}", ports.describe_labels()),
            };
            let allow = match ignore_trailing.filter(|_| len > 0) {
                Some(_) => "; `ignore_trailing_bytes = true` allows spare bytes",
                None => "",
            };
            bail!(
                "{name} has {bytes} bytes, which is {len} samples of {sample} bytes and \
                 {spare} left over\n\
                 a sample is float32 values for {}{labels}\n\
                 either the file is truncated or those shapes are not the data's{allow}",
                ports.describe_inputs()
            );
        }
        let inputs = Array {
            path: path.to_owned(),
            storage,
            start: 0,
            element: Element::LITTLE_F32,
            len: len.try_into()?,
            shape: vec![ports.sample_size()],
        };
        Ok(Self {
            inputs,
            channels_last: None,
            labels: None,
            targets: Vec::new(),
        })
    }

    pub fn open(
        format: Format,
        path: &Path,
        label_path: Option<&Path>,
        ports: &Ports,
    ) -> Result<Self> {
        let mut inputs = Array::open(format, path)?;
        let wanted = ports.input_size();
        // One sample to predict from needs no leading axis.
        if label_path.is_none() && inputs.len > 1 && inputs.len * inputs.record_size() == wanted {
            inputs
                .shape
                .insert(0, std::mem::replace(&mut inputs.len, 1));
        }
        let sides =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&side| side > 1));
        let (found, [c, h, w]) = (sides(&inputs.shape), ports.inputs[0].shape);
        let is_plain =
            found.len() < 2 || found == sides(&[c, h, w]) || sides(&[c, h, w]).len() != found.len();
        let channels_last = (!is_plain && found == sides(&[h, w, c])).then_some(c);
        if inputs.record_size() != wanted
            || !is_plain && channels_last.is_none() && ports.inputs.len() == 1
        {
            let shape = match inputs.shape[..] {
                [h, w, c @ 1..=4] if h > 4 => format!("{c}:{h}:{w}"),
                [c, h, w] => format!("{c}:{h}:{w}"),
                [h, w] => format!("1:{h}:{w}"),
                _ => format!("1:1:{}", inputs.record_size()),
            };
            bail!(
                "a sample of {} has the shape {:?}, which does not fit {}; \
                 write `input_shape = {shape}`",
                path.display(),
                inputs.shape,
                ports.describe_inputs()
            );
        }
        let labels = label_path
            .map(|path| open_labels(format, path, &inputs, ports))
            .transpose()?;
        Ok(Self {
            inputs,
            channels_last,
            labels,
            targets: Vec::from_iter(
                ports
                    .labels
                    .iter()
                    .map(|(port, target)| (port.size(), *target)),
            ),
        })
    }
}

/// The `type` of a file that starts like this, if it is plainly not floats.
fn recognize(head: &[u8]) -> Option<&'static str> {
    let is_text = |byte: &u8| byte.is_ascii_graphic() || byte.is_ascii_whitespace();
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head);
    if head.starts_with(npy::MAGIC) {
        return Some("npy");
    }
    let is_delimited =
        text.iter().filter(|byte| b",;\t\n".contains(byte)).count() > text.len() / 32 + 1;
    (is_delimited && text.len() >= 12 && text.iter().all(is_text)).then_some("csv")
}

fn open_labels(format: Format, path: &Path, inputs: &Array, ports: &Ports) -> Result<Array> {
    let labels = Array::open(format, path)?;
    let name = path.display();
    ensure!(
        labels.len == inputs.len,
        "{} has {} samples, but {name} has {} labels",
        inputs.path.display(),
        inputs.len,
        labels.len
    );
    let found = labels.record_size();
    let numbers_classes =
        matches!(&ports.labels[..], [(port, _)] if found * port.shape[2] == port.size());
    ensure!(
        found == ports.label_size() || numbers_classes,
        "a label in {name} has {found} values, which does not fit {}; \
         give the last layer `unit = {found}`",
        ports.describe_labels()
    );
    Ok(labels)
}

fn class_number(label: f32, classes: usize) -> Result<usize> {
    ensure!(
        label.fract() == 0.0,
        "it is {label}, and a class number is a whole number"
    );
    ensure!(
        label >= 0.0,
        "it is {label}, and class numbers cannot be negative: they count from 0\n\
         if it marks padding or a position to ignore, save the labels one-hot, \
         with a row of zeros there"
    );
    ensure!(
        label < classes as f32,
        "it is {label}, but the model has {classes} classes, numbered from 0; \
         the last layer's `unit` must be above the largest label"
    );
    Ok(label as usize)
}

/// With other labels, a cross entropy has no minimum.
fn check_probabilities(mut labels: &[f32], targets: &[(usize, Target)]) -> Result<()> {
    for &(size, target) in targets {
        let (own, rest) = labels.split_at(size);
        labels = rest;
        let (most, advice) = match target {
            Target::Class => (
                f32::INFINITY,
                "a negative share of a class; to ignore a position, give it a row of zeros",
            ),
            Target::Flags | Target::Anomaly => (
                1.0,
                "but a sigmoid's labels run from 0 to 1, and none means to ignore it",
            ),
            Target::Values => continue,
        };
        if let Some(value) = own.iter().find(|&&value| value < 0.0 || value > most) {
            bail!("it holds {value}, {advice}");
        }
    }
    Ok(())
}

impl Source for Arrays {
    fn len(&self) -> usize {
        self.inputs.len
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        let (inputs, labels) = sample.split_at_mut(self.inputs.record_size());
        self.inputs.read(index, inputs)?;
        if let Some(channels) = self.channels_last {
            inputs.clone_into(scratch);
            to_planes(scratch, channels, inputs);
        }
        let Some(array) = &self.labels else {
            return Ok(());
        };
        let place = || format!("{}: label {}", array.path.display(), index + 1);
        if array.record_size() == labels.len() {
            array.read(index, labels)?;
            return check_probabilities(labels, &self.targets).with_context(place);
        }
        scratch.resize(array.record_size(), 0.0);
        array.read(index, scratch)?;
        let classes = labels.len() / scratch.len();
        labels.fill(0.0);
        for (&class, row) in scratch.iter().zip(labels.chunks_mut(classes)) {
            row[class_number(class, classes).with_context(place)?] = 1.0;
        }
        Ok(())
    }

    fn drop_read_ahead(&self) {
        let arrays = self.labels.iter().chain([&self.inputs]);
        arrays.for_each(|array| array.storage.drop_read_ahead());
    }

    fn name(&self, index: usize) -> Result<String> {
        Ok(format!(
            "{} sample {}",
            self.inputs.path.display(),
            index + 1
        ))
    }
}

/// From `[H, W, C]` to `[C, H, W]`.
pub fn to_planes<T: Copy>(pixels: &[T], channels: usize, planes: &mut [T]) {
    for (channel, plane) in planes.chunks_mut(pixels.len() / channels).enumerate() {
        for (value, pixel) in plane.iter_mut().zip(pixels.chunks_exact(channels)) {
            *value = pixel[channel];
        }
    }
}
