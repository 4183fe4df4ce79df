//! Masks, which give each pixel of a picture its class: as a number, a palette's index, a colour, or black and white.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::decoding::{MOST_THREADS, decode_all};

use super::{Listing, picture};
use crate::config::Properties;
use crate::data::keys::DIR;
use crate::data::listed;
use crate::data::storage::{Spool, Storage};

/// In place of a class.
pub const IGNORED: u8 = 255;
const MOST_CLASSES: usize = IGNORED as usize;

/// Added to a colour's 24 bits. A value below it is a grey level or an index.
pub const COLOUR: u32 = 1 << 24;

pub struct MaskFile {
    pub sides: [usize; 2],
    pub values: Vec<u32>,
    /// If set, the values are indices.
    pub palette: Option<Vec<u8>>,
}

impl MaskFile {
    pub fn colour_of(&self, value: u32) -> u32 {
        let entry = |palette: &Vec<u8>| {
            palette
                .as_chunks()
                .0
                .get(value as usize)
                .map_or(0, |&it| colour(it))
        };
        self.palette.as_ref().map_or(value, entry)
    }
}

pub fn colour([red, green, blue]: [u8; 3]) -> u32 {
    if [red, green] == [green, blue] {
        red.into()
    } else {
        u32::from_be_bytes([1, red, green, blue])
    }
}

pub fn channels(colour: u32) -> [u8; 3] {
    let [is_colour, red, green, blue] = colour.to_be_bytes();
    if is_colour == 1 {
        [red, green, blue]
    } else {
        [blue; 3]
    }
}

pub fn grey(colour: u32) -> u8 {
    (channels(colour).into_iter().map(u16::from).sum::<u16>() / 3) as u8
}

/// How the training set's masks are written. Each class is named by its value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Masks {
    /// If set, a value is an index into it. Else it is a grey level, or a colour.
    pub(super) palette: Option<Vec<[u8; 3]>>,
    /// Whether the greys are only the soft edges of black and white.
    is_blurred: bool,
    ignored: Option<u32>,
}

pub fn spell(value: u32) -> String {
    if value < COLOUR {
        value.to_string()
    } else {
        format!("0x{:06x}", value - COLOUR)
    }
}

pub(super) fn value_of(name: &str) -> Option<u32> {
    match name.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16)
            .ok()
            .filter(|&it| it < COLOUR)
            .map(|it| colour([16, 8, 0].map(|shift| (it >> shift) as u8))),
        None => name.parse().ok(),
    }
}

impl Masks {
    /// Also gives each value's number of pixels.
    pub fn survey(files: &Listing) -> Result<(Self, BTreeMap<u32, u64>)> {
        let [mut by_index, mut by_colour]: [BTreeMap<u32, u64>; 2] = Default::default();
        let (mut palette, mut is_indexed, mut greys) = (BTreeMap::new(), true, [0u64; 256]);
        let count = |path: &Path| {
            let (file, mut counts) = (MaskFile::open(path)?, HashMap::<u32, u64>::new());
            file.values
                .chunk_by(|a, b| a == b)
                .for_each(|run| *counts.entry(run[0]).or_default() += run.len() as u64);
            Ok(Vec::from_iter(counts.into_iter().map(|(value, count)| {
                (
                    file.palette.is_some().then_some(value),
                    file.colour_of(value),
                    count,
                )
            })))
        };
        decode_all(files, 1 << 16, MOST_THREADS, count, |_, counts| {
            for (index, colour, count) in counts {
                // An optimizer gives each file a palette of its own, and then only the colours count.
                is_indexed &=
                    index.is_some_and(|index| *palette.entry(index).or_insert(colour) == colour);
                *by_index.entry(index.unwrap_or(0)).or_default() += count;
                if by_colour.len() <= 4 * MOST_CLASSES {
                    *by_colour.entry(colour).or_default() += count;
                }
                greys[usize::from(grey(colour))] += count;
            }
            Ok(())
        })?;
        let extremes: u64 = greys[..32].iter().chain(&greys[224..]).sum();
        let is_blurred = greys[224..255].iter().filter(|&&it| it > 0).count() >= 3
            && 5 * extremes >= 4 * greys.iter().sum::<u64>()
            && by_colour.len() > 24;
        let palette = (is_indexed && !is_blurred).then(|| {
            Vec::from_iter((0..256).map(|it| channels(palette.get(&it).copied().unwrap_or(0))))
        });
        let counts = match (is_blurred, &palette) {
            (true, _) => BTreeMap::from([
                (0, greys[..128].iter().sum()),
                (255, greys[128..].iter().sum()),
            ]),
            (_, Some(_)) => by_index,
            _ => by_colour,
        };
        ensure!(
            counts.len() <= MOST_CLASSES,
            "masks such as {} have more than {MOST_CLASSES} different values; save them as PNG, with no smoothing at the edges",
            files.path(0)?.display()
        );
        Ok((
            Self {
                palette,
                is_blurred,
                ignored: None,
            },
            counts,
        ))
    }

    /// With the names of its classes.
    pub fn fit(files: &Listing, keys: &Properties) -> Result<(Self, Vec<String>)> {
        let (mut masks, counts) = Self::survey(files)?;
        let ignored = keys.get(DIR.ignore_value).map(|it| {
            value_of(it).ok_or_else(|| {
                keys.error(
                    DIR.ignore_value,
                    "expected a number, or a colour such as 0xe0e0c0",
                )
            })
        });
        masks.ignored = ignored.transpose()?;
        let classes = counts
            .into_keys()
            .filter(|&it| Some(it) != masks.ignored)
            .map(spell)
            .collect();
        Ok((masks, classes))
    }

    /// A class for each pixel of each mask, at these sides.
    pub fn read_all(
        &self,
        [pictures, files]: [&Listing; 2],
        classes: &[String],
        [height, width]: [usize; 2],
    ) -> Result<Storage> {
        let mut known =
            HashMap::<_, _>::from_iter(classes.iter().filter_map(|it| value_of(it)).zip(0u8..));
        known.extend(self.ignored.map(|it| (it, IGNORED)));
        if let Some(palette) = &self.palette {
            // For a later file that was saved in colours.
            let by_colour = known
                .clone()
                .into_iter()
                .filter_map(|(index, class)| Some((colour(*palette.get(index as usize)?), class)));
            for (colour, class) in by_colour {
                known.entry(colour).or_insert(class);
            }
        }
        let read = |path: &Path| {
            let file = MaskFile::open(path)?;
            let [rows, columns] = file.sides;
            let class = |place: usize| {
                let (row, column) = (
                    (2 * (place / width) + 1) * rows / (2 * height),
                    (2 * (place % width) + 1) * columns / (2 * width),
                );
                let stored = file.values[row * columns + column];
                let value = match (self.is_blurred, &self.palette) {
                    (true, _) => 255 * u32::from(grey(file.colour_of(stored)) >= 128),
                    (_, Some(_)) => stored,
                    _ => file.colour_of(stored),
                };
                known.get(&value).copied().with_context(|| {
                    format!(
                        "it has the value {}, and training had only {}",
                        spell(value),
                        listed(classes)
                    )
                })
            };
            Ok((
                (0..height * width).map(class).collect::<Result<Vec<_>>>()?,
                file.sides,
            ))
        };
        let mut masks = Spool::new();
        decode_all(
            files,
            height * width,
            MOST_THREADS,
            read,
            |index, (classes, [rows, columns])| {
                let path = pictures.path(index)?;
                // A damaged picture is named when all are decoded.
                if let Ok([height, width]) = picture::sides(&path)
                    && (rows * width).abs_diff(columns * height)
                        > (rows * width / 50).max(width).max(height)
                {
                    bail!(
                        "{} is {width}x{height} when upright, but its mask {} is {columns}x{rows}",
                        path.display(),
                        files.path(index)?.display()
                    );
                }
                masks.push(&classes)
            },
        )?;
        masks.finish()
    }
}
