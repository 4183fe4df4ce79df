//! `type = dir`: images or clips, with a folder per class, a table of labels, or masks.

mod clip;
#[cfg(feature = "sound")]
mod compressed;
mod decoded;
mod decoding;
mod describe;
mod finder;
mod labelled;
mod left_out;
mod listing;
#[cfg(feature = "pictures")]
mod mask_file;
mod masks;
mod pairs;
#[cfg(feature = "pictures")]
mod picture;
#[cfg(feature = "pictures")]
mod pillow;
mod place;
#[cfg(feature = "sound")]
mod sound;
mod unread;
#[cfg(feature = "sound")]
mod wav;

#[cfg(not(feature = "pictures"))]
use left_out::picture;
#[cfg(not(feature = "sound"))]
use left_out::sound;

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use unicode_normalization::UnicodeNormalization;

use self::clip::Clip;
use self::decoded::Decoded;
use self::labelled::{Labelled, Labels};
use super::csv::List;
use super::fitted::Fitted;
use super::keys::{CSV, DIR, FILE, TRAINING_SET};
use super::ports::{Ports, describe};
use super::source::Source;
use super::storage::{Spool, Storage};
use super::{listed, quoted};
use crate::config::{Properties, Property};
use crate::model::Model;

pub use self::clip::clip_length;
pub use self::finder::Finder;
pub use self::listing::{Listing, MOST_DEPTH, is_hidden, is_media, name_of, sorted_entries};
pub use self::masks::{Masks, spell as spell_mask_value};
pub use self::pairs::pair;
pub use self::picture::picture_shape;
pub use self::place::{Place, folder_of_list};
pub use self::unread::check_extension;

pub const USUAL_SAMPLE_RATE: u32 = 16_000;

/// From 8 bits to 16: 255 times this is 65535.
const WIDENING: u16 = 257;
const RATES: RangeInclusive<u32> = 100..=768_000;
struct Picture {
    /// The bytes of `u16` values if it was decoded as `deep`, else of `u8` values.
    planes: Vec<u8>,
    /// A hash of its pixels at its own size.
    identity: u64,
}

/// How a file becomes a sample.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Media {
    Images(Framing),
    Clips { sample_rate: u32 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Framing {
    crop: bool,
    /// Whether 16 bits are kept, as fractions on the scale from 0 to 255.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    deep: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    crop_share: Option<f64>,
    /// Set where the section names an `interpolation`.
    #[serde(skip_serializing_if = "Option::is_none")]
    bicubic: Option<bool>,
    /// Whether a crop that cannot be centred starts at an even pixel, and not at the earlier one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    rounds_to_even: bool,
}

impl Framing {
    pub(super) fn of(keys: &Properties) -> Self {
        Self {
            crop: keys.get(DIR.resize) == Some("crop"),
            deep: false,
            rounds_to_even: keys.get(DIR.crop_rounding) == Some("even"),
            crop_share: keys.get(DIR.crop_share),
            bicubic: keys.get(DIR.interpolation).map(|it| it == "bicubic"),
        }
    }
}

impl Media {
    /// For these files: what was fitted, else what the section says, else the defaults.
    fn choose(
        listing: &Listing,
        keys: Option<&Properties>,
        ports: &Ports,
        fitted: &Fitted,
    ) -> Result<Self> {
        let clips = listing.are_clips;
        if let Some(media) = fitted.media {
            let trained = if clips { "images" } else { "sound" };
            ensure!(
                clips == matches!(media, Media::Clips { .. }),
                "the model was trained on {trained}, so it cannot take {}",
                listing.path(0)?.display()
            );
            return Ok(media);
        }
        let (unused, kind): (&Property, _) = if clips {
            (DIR.resize, "clips")
        } else {
            (DIR.sample_rate, "images")
        };
        if let Some(keys) = keys.filter(|keys| keys.is_set(unused)) {
            bail!(keys.error(
                unused,
                format!("`{unused}` does not apply to a folder of {kind}")
            ));
        }
        let is_deep = |path: Result<PathBuf>| path.is_ok_and(|path| picture::is_deep(&path));
        Ok(match clips {
            true => Media::Clips {
                sample_rate: sample_rate(keys, &ports.sample_rates)?,
            },
            false => Media::Images(Framing {
                deep: listing.paths().any(is_deep),
                ..keys.map(Framing::of).unwrap_or_default()
            }),
        })
    }
}

/// The section's rate, else that of the layers which hear the clips. All must agree.
fn sample_rate(keys: Option<&Properties>, layers: &[(String, u32)]) -> Result<u32> {
    let written = keys.and_then(|keys| keys.get(DIR.sample_rate));
    let rate = (written.map(|rate| rate as u32))
        .or(layers.first().map(|(_, rate)| *rate))
        .unwrap_or(USUAL_SAMPLE_RATE);
    let Some((layer, other)) = layers.iter().find(|(_, other)| *other != rate) else {
        return Ok(rate);
    };
    let message =
        format!("clips are resampled to {rate} Hz, but the `sample_rate` of [{layer}] is {other}");
    let help = format!("write `sample_rate = {rate}` in [{layer}]");
    match keys {
        Some(keys) => bail!(keys.error(DIR.sample_rate, message).help(help)),
        None => bail!("{message}; {help}"),
    }
}

impl Fitted {
    /// Weights that saw no clip still take them at the rate that the model's layers state.
    pub fn assume_sound(&mut self, model: &Model) {
        if let (None, None, Some(&(_, sample_rate))) =
            (self.media, &self.table, model.sample_rates().first())
        {
            self.media = Some(Media::Clips { sample_rate });
        }
    }
}

/// `groups` gets a hash for each sample, if a table gives them any.
pub fn open_section(
    keys: &Properties,
    ports: &Ports,
    fitted: &mut Fitted,
    earlier: &Fitted,
    groups: &mut Option<Storage>,
) -> Result<Arc<dyn Source>> {
    let path: &Path = keys.get(FILE.path);
    let (table, masks) = (keys.get(DIR.label_path), keys.get(DIR.mask_path));
    let has_pixels = ports
        .label_ports()
        .any(|port| port.shape[0].min(port.shape[1]) > 1);
    let place = match table.or(masks).is_none()
        && (has_pixels || fitted.list.is_some() || keys.is_set(CSV.label))
    {
        true => Place::of(path),
        false => Place {
            path: table.unwrap_or(path).to_owned(),
            masks: masks.map(Path::to_owned),
        },
    };
    let (listing, labels) = if let Some(masks) = &place.masks {
        open_masks(&place.path, masks, keys, ports, fitted)?
    } else if !place.path.is_dir() {
        let list = List::open(&place.path, table.map(|_| path), keys, ports, fitted)?;
        *groups = list.groups;
        (list.files, Labels::Floats(list.labels))
    } else {
        let unused = [&CSV.label.property, DIR.file, CSV.group, DIR.ignore_value]
            .into_iter()
            .find(|key| keys.is_set(key));
        if let Some(key) = unused {
            bail!(keys.error(key, format!("`{key}` needs `label_path` or `mask_path`; a folder's classes are the folders in it")));
        }
        ensure!(
            !has_pixels,
            "the model gives a mask, so [{}] needs `mask_path`",
            keys.name
        );
        return Ok(Arc::new(open_classes(keys, ports, fitted, earlier)?));
    };
    let media = *fitted
        .media
        .insert(Media::choose(&listing, Some(keys), ports, fitted)?);
    Ok(Arc::new(Labelled {
        files: Decoded::new(listing, media, ports, Vec::new())?,
        labels,
        size: ports.label_size(),
    }))
}

fn open_masks(
    pictures: &Path,
    masks: &Path,
    keys: &Properties,
    ports: &Ports,
    fitted: &mut Fitted,
) -> Result<(Listing, Labels)> {
    ensure!(
        keys.get(DIR.resize) != Some("crop"),
        keys.error(
            DIR.resize,
            "pictures with masks are stretched, so that every pixel gets its class"
        )
    );
    let [(port, _)] = &ports.labels[..] else {
        bail!(
            "masks are one label, and the model takes {}",
            ports.labels.len()
        );
    };
    let ([pictures, files], [height, width, count]) = (pair(pictures, masks)?, port.shape);
    let (masks, classes) = match fitted.masks.clone().zip(fitted.classes(&port.name)) {
        Some((masks, classes)) => (masks, classes.to_vec()),
        None => Masks::fit(&files, keys)?,
    };
    ensure!(
        classes.len() == count && count > 1,
        "the masks have {} classes ({}), which does not fit the output {}; it needs the shape height:width:classes, as `permute` with `direction = 2, 3, 1` gives it",
        classes.len(),
        listed(&classes),
        describe(port)
    );
    let labels = Labels::Masks(
        masks.read_all([&pictures, &files], &classes, [height, width])?,
        count,
    );
    (fitted.masks, fitted.output_mut(&port.name).classes) = (Some(masks), Some(classes));
    Ok((pictures, labels))
}

fn open_classes(
    keys: &Properties,
    ports: &Ports,
    fitted: &mut Fitted,
    earlier: &Fitted,
) -> Result<Decoded> {
    let root: &Path = keys.get(FILE.path);
    fitted.refuses_unread |= fitted.media.is_none();
    let is_flat = ports.labels.is_empty() && !sorted_entries(root)?.any(|it| it.is_dir());
    let listing = if is_flat {
        Listing::of_paths(&[root.to_owned()])
    } else {
        Listing::of_classes(root, fitted.refuses_unread)
    }?;
    let media = Media::choose(&listing, Some(keys), ports, fitted)?;
    fitted.media = Some(media);
    ensure!(
        ports.labels.len() <= 1,
        "class folders give one label, and the model takes {}",
        ports.describe_labels()
    );
    let Some(port) = ports.label_ports().next() else {
        return Decoded::new(listing, media, ports, Vec::new());
    };
    let names = || {
        let found = listing.classes();
        let mut found = Vec::from_iter(found.iter().map(|(name, _)| name.as_str()));
        if keys.is_set(TRAINING_SET.silence) && !found.iter().any(|name| is_silence(name)) {
            found.push("silence");
        }
        ports.order_classes(port, found, earlier)
    };
    let classes = &mut fitted.output_mut(&port.name).classes;
    let classes = classes.get_or_insert_with(names);
    ensure!(
        classes.len() == port.size().max(2),
        "{} has {count} classes ({}), which does not fit the output {}; \
         give the last layer `unit = {count}`",
        root.display(),
        listed(classes),
        describe(port),
        count = classes.len()
    );
    let mut by_folder = Vec::new();
    for (name, _) in &listing.folders {
        let Some(class) = find_class(classes, name) else {
            bail!(
                "{} has the class {}, which training did not have; \
                 rename or remove that folder\nthe classes are {}",
                root.display(),
                quoted(name),
                listed(classes)
            );
        };
        by_folder.push(class);
    }
    Decoded::new(listing, media, ports, by_folder)
}

/// Whether a class of this name is that of no sound in particular.
pub fn is_silence(class: &str) -> bool {
    let class = class.to_lowercase();
    let mut words = class.split(['_', '-', ' ']);
    words.all(|word| ["", "silence", "noise", "background"].contains(&word))
}

/// The samples of a clip, or of all in a folder, back to back. There are at least `length`.
pub fn read_backgrounds(path: &Path, rate: u32, length: usize) -> Result<Storage> {
    let mut samples = Spool::new();
    for path in Listing::of_paths(&[path.to_owned()])?.paths() {
        let path = path?;
        let failure = || format!("cannot read {}", path.display());
        let mut clip = Clip::open(&path, rate).with_context(failure)?;
        for start in (0..clip.len()).step_by(length) {
            let count = (clip.len() - start).min(length as u64);
            samples.push(&clip.next_window(count as usize).with_context(failure)?)?;
        }
    }
    let samples = samples.finish()?;
    ensure!(
        samples.len() >= 4 * length as u64,
        "{} has less sound than the model's input takes",
        path.display()
    );
    Ok(samples)
}

/// The class of this name, else of one that differs only in Unicode form, else also in case.
fn find_class(classes: &[String], name: &str) -> Option<usize> {
    let find = |same: &dyn Fn(&str) -> bool| classes.iter().position(|class| same(class));
    find(&|class| class == name)
        .or_else(|| find(&|class| class.nfc().eq(name.nfc())))
        .or_else(|| find(&|class| class.to_lowercase().nfc().eq(name.to_lowercase().nfc())))
}

/// Files, and all the files in folders, to predict from.
pub fn open_files(paths: &[PathBuf], ports: &Ports, fitted: &Fitted) -> Result<Decoded> {
    let listing = Listing::of_paths(paths)?;
    match Media::choose(&listing, None, ports, fitted)? {
        Media::Clips { sample_rate } => {
            Decoded::of_windows(listing, sample_rate, ports, fitted.overlaps_windows)
        }
        images => Decoded::new(listing, images, ports, Vec::new()),
    }
}
