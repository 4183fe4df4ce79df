//! `type = dir`: a folder per class, of images or of WAV clips.
//!
//! Each file is decoded once, at the start, into a spool at the model's size. That finds damaged
//! files early, and an epoch then costs no more than one over a `.dat`.

mod clip;
mod describe;
mod listing;
mod picture;

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};

pub use self::clip::clip_length;
pub use self::listing::{Listing, is_clip, is_media};
pub use self::picture::picture_shape;
use super::fitted::Fitted;
use super::ports::{Ports, describe, write_class};
use super::source::Source;
use super::storage::{Spool, Storage};
use super::{listed, quoted};
use crate::config::Properties;

pub const USUAL_SAMPLE_RATE: u32 = 16_000;

/// How a file becomes a sample.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Media {
    Images { crop: bool },
    Clips { sample_rate: u32 },
}

impl Media {
    /// For these files: what was fitted, else what the section says, else the defaults.
    fn choose(files: &[PathBuf], keys: Option<&Properties>, fitted: &Fitted) -> Result<Self> {
        let clips = is_clip(&files[0]);
        if let Some(other) = files.iter().find(|file| is_clip(file) != clips) {
            bail!(
                "{} and {} are not both images or both clips",
                files[0].display(),
                other.display()
            );
        }
        if let Some(media) = fitted.media {
            let trained = if clips { "images" } else { "sound" };
            let fits = clips == matches!(media, Media::Clips { .. });
            ensure!(
                fits,
                "the model was trained on {trained}, so it cannot take {}",
                files[0].display()
            );
            return Ok(media);
        }
        let (unused, kind) = if clips {
            ("resize", "clips")
        } else {
            ("sample_rate", "images")
        };
        if let Some(keys) = keys.filter(|keys| keys.is_set(unused)) {
            bail!(keys.error(
                unused,
                format!("`{unused}` does not apply to a folder of {kind}")
            ));
        }
        let rate = keys.and_then(|keys| keys.get::<Option<usize>>("sample_rate"));
        Ok(match clips {
            true => Media::Clips {
                sample_rate: rate.map_or(USUAL_SAMPLE_RATE, |rate| rate as u32),
            },
            false => Media::Images {
                crop: keys.and_then(|keys| keys.get("resize")) == Some("crop"),
            },
        })
    }

    /// Bytes for an image, floats for a clip.
    fn decode(self, path: &Path, shape: [usize; 3]) -> Result<Vec<u8>> {
        match self {
            Media::Images { crop } => picture::decode(path, shape, crop),
            Media::Clips { sample_rate } => {
                let samples = clip::decode(path, sample_rate, shape.iter().product())?;
                Ok(bytemuck::cast_slice(&samples).to_vec())
            }
        }
    }
}

pub struct Decoded {
    media: Media,
    input_size: usize,
    storage: Storage,
    /// The files' paths back to back, and where each starts and ends.
    names: Storage,
    name_bounds: Storage,
    len: usize,
    /// For each class folder, the index after its last sample, and its class.
    folders: Vec<(usize, usize)>,
}

/// A section's class folders.
pub fn open_classes(keys: &Properties, ports: &Ports, fitted: &mut Fitted) -> Result<Decoded> {
    let root: &Path = keys.get("path");
    let listing = Listing::of_classes(root)?;
    let media = Media::choose(&listing.files, Some(keys), fitted)?;
    fitted.media = Some(media);
    let names: Vec<_> = listing
        .classes
        .iter()
        .map(|(name, _)| name.clone())
        .collect();
    let mut folders = Vec::new();
    ensure!(
        ports.labels.len() <= 1,
        "class folders give one label, and the model takes {}",
        ports.describe_labels()
    );
    if let Some(port) = ports.label_ports().next() {
        let classes = fitted.output_mut(&port.name).classes.get_or_insert(names);
        ensure!(
            classes.len() == port.size().max(2),
            "{} has {count} classes ({}), which does not fit the output {}; \
             give the last layer `unit = {count}`",
            root.display(),
            listed(classes),
            describe(port),
            count = classes.len()
        );
        for (name, end) in &listing.classes {
            let exact = classes.iter().position(|class| class == name);
            let loose = || {
                classes
                    .iter()
                    .position(|class| class.to_lowercase() == name.to_lowercase())
            };
            let Some(class) = exact.or_else(loose) else {
                bail!(
                    "{} has the class {}, which training did not have; \
                     rename or remove that folder\nthe classes are {}",
                    root.display(),
                    quoted(name),
                    listed(classes)
                );
            };
            folders.push((*end, class));
        }
    }
    Ok(Decoded {
        folders,
        ..Decoded::new(&listing.files, media, ports)?
    })
}

/// Files, and all the files in folders, to predict from.
pub fn open_files(paths: &[PathBuf], ports: &Ports, fitted: &Fitted) -> Result<Decoded> {
    let files = Listing::of_paths(paths)?.files;
    Decoded::new(&files, Media::choose(&files, None, fitted)?, ports)
}

impl Decoded {
    fn new(files: &[PathBuf], media: Media, ports: &Ports) -> Result<Self> {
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
        let (mut names, mut name_bounds, mut start) = (Spool::new(), Spool::new(), 0);
        for file in files {
            let name = file.to_string_lossy();
            names.push(name.as_bytes())?;
            name_bounds.push(&[start, start + name.len()])?;
            start += name.len();
        }
        Ok(Self {
            media,
            input_size: port.size(),
            storage: decode_all(files, media, port.shape, ports.memory_limit)?,
            names: names.finish()?,
            name_bounds: name_bounds.finish()?,
            len: files.len(),
            folders: Vec::new(),
        })
    }
}

/// The decoded samples that a thread holds before they are spooled.
const BYTES_PER_THREAD: usize = 512 << 10;

/// How many of these images may be decoded at once. No weight is in memory yet.
fn images_within(limit: u64, files: &[PathBuf], height: usize) -> Result<usize> {
    const PROCESS_BYTES: u64 = 10 << 20;
    /// A limit too low for this much is refused with the model's own needs.
    const SMALL_BYTES: u64 = 1 << 20;
    // Damaged files are reported when they are decoded.
    let need = |file| Some((picture::decoding_bytes(file, height, limit).ok()?, file));
    let Some((bytes, largest)) = files.iter().map(PathBuf::as_path).filter_map(need).max() else {
        return Ok(1);
    };
    let room = limit.saturating_sub(PROCESS_BYTES);
    ensure!(
        bytes <= room.max(SMALL_BYTES),
        "the memory limit cannot be met: decoding {} needs at least {}MB; \
         raise the limit, or save the images smaller",
        largest.display(),
        (PROCESS_BYTES + bytes).div_ceil(1 << 20)
    );
    Ok((room / (bytes + BYTES_PER_THREAD as u64)).max(1) as usize)
}

/// Decodes on several cores, and names all the damaged files at once.
fn decode_all(
    files: &[PathBuf],
    media: Media,
    shape: [usize; 3],
    memory_limit: Option<u64>,
) -> Result<Storage> {
    /// Each may hold a whole photo.
    const MOST_THREADS: usize = 4;
    const MOST_FAILURES: usize = 20;
    let mut threads = thread::available_parallelism()
        .map_or(1, NonZero::get)
        .min(MOST_THREADS);
    if let (Some(limit), Media::Images { .. }) = (memory_limit, media) {
        threads = threads.min(images_within(limit, files, shape[1])?);
    }
    let share = (BYTES_PER_THREAD / shape.iter().product::<usize>()).clamp(1, 32);
    let decode =
        |files: &[PathBuf]| Vec::from_iter(files.iter().map(|file| media.decode(file, shape)));
    let (mut spool, mut failures) = (Spool::new(), Vec::new());
    for round in files.chunks(threads * share) {
        let results: Vec<_> = thread::scope(|scope| {
            let workers: Vec<_> = round
                .chunks(share)
                .map(|files| scope.spawn(|| decode(files)))
                .collect();
            let results = workers.into_iter().map(|worker| worker.join());
            results
                .flat_map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        for (file, result) in round.iter().zip(results) {
            match result {
                Ok(bytes) => spool.push(&bytes)?,
                Err(error) => failures.push(format!(
                    "cannot read {}: {}",
                    file.display(),
                    error.to_string().trim()
                )),
            }
        }
        if failures.len() >= MOST_FAILURES {
            failures.truncate(MOST_FAILURES);
            failures.push(format!("stopped after {MOST_FAILURES} files"));
            break;
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    spool.finish()
}

impl Source for Decoded {
    fn len(&self) -> usize {
        self.len
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        let (input, label) = sample.split_at_mut(self.input_size);
        let first = index as u64 * self.input_size as u64;
        match self.media {
            Media::Clips { .. } => self.storage.read(4 * first, input)?,
            Media::Images { .. } => {
                scratch.resize(input.len().div_ceil(4), 0.0);
                let bytes: &mut [u8] = &mut bytemuck::cast_slice_mut(scratch)[..input.len()];
                self.storage.read(first, bytes)?;
                input
                    .iter_mut()
                    .zip(bytes)
                    .for_each(|(value, byte)| *value = (*byte).into());
            }
        }
        let folder = self.folders.partition_point(|&(end, _)| end <= index);
        if let Some(&(_, class)) = self.folders.get(folder) {
            write_class(class, label);
        }
        Ok(())
    }

    fn name(&self, index: usize) -> Result<String> {
        let [start, end]: [usize; 2] = self.name_bounds.get(index)?;
        let mut name = vec![0; end - start];
        self.names.read(start as u64, &mut name)?;
        Ok(String::from_utf8(name)?)
    }
}
