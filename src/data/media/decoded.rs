//! The samples of a listing. Each file is decoded once, at the start, into a spool at the model's
//! size. That finds damaged files early, and an epoch then costs no more than one over a `.dat`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::clip::Clip;
use super::decoding::{MOST_THREADS, decode_all, images_within};
use super::{Listing, Media, WIDENING, picture};
use crate::data::ports::{Ports, describe, write_class};
use crate::data::source::Source;
use crate::data::storage::{Spool, Storage};
use crate::data::stretch::{Scale, Stretch};

pub struct Decoded {
    media: Media,
    size: usize,
    listing: Listing,
    values: Storage,
    /// A `Record` per sample.
    records: Storage,
    /// The class of each of the listing's folders, if the model takes a label.
    classes: Vec<usize>,
}

/// The file's index and its identity; then, for a window of a longer clip, its first sample and
/// the one after its last, else two zeros.
type Record = [u64; 4];

impl Decoded {
    /// A sample per file.
    pub fn new(listing: Listing, media: Media, ports: &Ports, classes: Vec<usize>) -> Result<Self> {
        let shape = input_shape(media, ports)?;
        let size = shape.iter().product();
        let (mut values, mut records) = (Spool::new(), Spool::new());
        let mut keep = |file: usize, bytes: &[u8], identity| {
            values.push(bytes)?;
            records.push::<Record>(&[[file as u64, identity, 0, 0]])
        };
        match media {
            Media::Images(framing) => {
                let within = |limit| images_within(limit, &listing, shape[1]);
                let threads = ports.memory_limit.map_or(Ok(MOST_THREADS), within)?;
                let decode = |path: &Path| picture::decode(path, shape, framing);
                decode_all(&listing, size, threads, decode, |file, picture| {
                    keep(file, &picture.planes, picture.identity)
                })?;
            }
            Media::Clips { sample_rate } => {
                let decode = |path: &Path| {
                    let mut clip = Clip::open(path, sample_rate)?;
                    Ok((clip.next_window(size)?, clip.len(), clip.identity()?))
                };
                let mut cuts = Cuts::default();
                let keep = |file, (samples, len, identity): (Vec<f32>, u64, u64)| {
                    cuts.add(file, len, size as u64);
                    keep(file, bytemuck::cast_slice(&samples), identity)
                };
                decode_all(&listing, size, MOST_THREADS, decode, keep)?;
                cuts.report(&listing, size as u64, sample_rate)?;
            }
        }
        let decoded = Self::finish(listing, media, size, [values, records])?;
        Ok(Self { classes, ..decoded })
    }

    /// A sample for each stretch of each clip that has the model's length.
    pub fn of_windows(
        listing: Listing,
        sample_rate: u32,
        ports: &Ports,
        overlap: bool,
    ) -> Result<Self> {
        let media = Media::Clips { sample_rate };
        let size = input_shape(media, ports)?.iter().product();
        let (mut values, mut records) = (Spool::new(), Spool::new());
        for (file, path) in (0..).zip(listing.paths()) {
            let path = path?;
            let failure = || format!("cannot read {}", path.display());
            let mut clip = Clip::open(&path, sample_rate).with_context(failure)?;
            let (length, mut window) = (size as u64, vec![0.0; size]);
            let (hop, last_end) = (
                if overlap { length.div_ceil(4) } else { length },
                clip.len().max(length),
            );
            let mut from = 0;
            while from < last_end {
                // The last one ends with the clip, since a few samples among silence tell nothing.
                let end = (from + hop).clamp(length, last_end);
                let new = (end - std::mem::replace(&mut from, end)) as usize;
                window.drain(..new);
                window.extend(clip.next_window(new).with_context(failure)?);
                values.push(&window)?;
                let named_end = if clip.len() > length { end } else { 0 };
                records.push::<Record>(&[[file, 0, end - length, named_end]])?;
            }
        }
        Self::finish(listing, media, size, [values, records])
    }

    fn finish(
        listing: Listing,
        media: Media,
        size: usize,
        [values, records]: [Spool; 2],
    ) -> Result<Self> {
        Ok(Self {
            media,
            size,
            listing,
            values: values.finish()?,
            records: records.finish()?,
            classes: Vec::new(),
        })
    }
}

fn input_shape(media: Media, ports: &Ports) -> Result<[usize; 3]> {
    let [port] = &ports.inputs[..] else {
        bail!(
            "an image or clip is one input, and the model takes {}",
            ports.describe_inputs()
        );
    };
    match media {
        Media::Images { .. } => ensure!(
            matches!(port.shape[0], 1 | 3),
            "images have 1 or 3 channels, which does not fit the input {}; \
             write `input_shape = 3:HEIGHT:WIDTH`",
            describe(port)
        ),
        Media::Clips { sample_rate } => ensure!(
            port.shape.contains(&port.size()),
            "a clip is a row of samples, which does not fit the input {}; \
             for one second, write `input_shape = 1:1:{sample_rate}`",
            describe(port)
        ),
    }
    Ok(port.shape)
}

/// As `2.0` or `0.125`.
fn seconds(samples: u64, rate: u32) -> String {
    let seconds = samples as f64 / f64::from(rate);
    format!("{:?}", (seconds * 1e4).round() / 1e4)
}

/// The clips that are longer than the model's input. Lengths are in samples.
#[derive(Default)]
struct Cuts {
    count: usize,
    lost: u64,
    total: u64,
    /// The length and the index of the longest clip.
    longest: (u64, usize),
}

impl Cuts {
    fn add(&mut self, file: usize, len: u64, kept: u64) {
        self.count += usize::from(len > kept);
        self.lost += len.saturating_sub(kept);
        self.total += len;
        self.longest = self.longest.max((len, file));
    }

    fn report(&self, listing: &Listing, kept: u64, rate: u32) -> Result<()> {
        let (longest, file) = self.longest;
        if self.count > 0 {
            tracing::warn!(
                "{} of {} clips are longer than the model's input and are cut to its {} s, \
                 which leaves out {} s, or {:.1}% of all the sound; the longest is {}, with {} s\n\
                 split them, or write `input_shape = 1:1:{longest}`",
                self.count,
                listing.len(),
                seconds(kept, rate),
                seconds(self.lost, rate),
                100.0 * self.lost as f64 / self.total as f64,
                listing.path(file)?.display(),
                seconds(longest, rate),
            );
        }
        Ok(())
    }
}

impl Decoded {
    /// Reads whole numbers, and divides them by `unit`.
    fn read_pixels<T: bytemuck::Pod + Into<f32>>(
        &self,
        index: usize,
        unit: f32,
        input: &mut [f32],
        scratch: &mut Vec<f32>,
    ) -> Result<()> {
        let bytes = self.size * size_of::<T>();
        scratch.resize(bytes.div_ceil(4), 0.0);
        let stored: &mut [T] = &mut bytemuck::cast_slice_mut(scratch)[..self.size];
        self.values.read(index as u64 * bytes as u64, stored)?;
        for (value, stored) in input.iter_mut().zip(stored) {
            *value = (*stored).into() / unit;
        }
        Ok(())
    }
}

impl Source for Decoded {
    fn len(&self) -> usize {
        (self.records.len() / size_of::<Record>() as u64) as usize
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        let (input, label) = sample.split_at_mut(self.size);
        match self.media {
            Media::Clips { .. } => self.values.read(4 * index as u64 * self.size as u64, input),
            Media::Images(super::Framing { deep: false, .. }) => {
                self.read_pixels::<u8>(index, 1.0, input, scratch)
            }
            Media::Images(super::Framing { deep: true, .. }) => {
                self.read_pixels::<u16>(index, WIDENING.into(), input, scratch)
            }
        }?;
        let folders = &self.listing.folders;
        let folder = folders.partition_point(|&(_, end)| end <= index);
        if let Some(&class) = self.classes.get(folder) {
            write_class(class, label);
        }
        Ok(())
    }

    fn name(&self, index: usize) -> Result<String> {
        let [file, _, start, end]: Record = self.records.get(index)?;
        let path = self.listing.path(file as usize)?;
        Ok(match self.media {
            Media::Clips { sample_rate } if end > 0 => {
                let [start, end] = [start, end].map(|time| seconds(time, sample_rate));
                format!("{}:{start}-{end}s", path.display())
            }
            _ => path.display().to_string(),
        })
    }

    fn stretch(&self, index: usize) -> Result<Option<Stretch>> {
        let Media::Clips { sample_rate } = self.media else {
            return Ok(None);
        };
        let [file, _, start, _]: Record = self.records.get(index)?;
        let [start, end] =
            [start, start + self.size as u64].map(|it| it as f64 / f64::from(sample_rate));
        Ok(Some(Stretch {
            file: self.listing.path(file as usize)?.display().to_string(),
            recording: file,
            start,
            end,
            scale: Scale::Seconds,
        }))
    }

    fn identity(&self, index: usize) -> Result<Option<u64>> {
        let [_, identity, ..]: Record = self.records.get(index)?;
        Ok((identity != 0).then_some(identity))
    }
}
