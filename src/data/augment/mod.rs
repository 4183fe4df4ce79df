//! Random flips, shifts and crops of a sample's first input, and of all that shares its places.

mod plan;
mod signal;

use crate::model::Grid;

pub use signal::{Disturbance, axes_of_sensors};

/// More whole numbers than this in one sample are shades, not classes.
const MOST_MASK_CLASSES: usize = 32;

/// Each pair is `[rows, columns]` of the first input.
#[derive(Clone, Debug)]
pub struct Augmentation {
    sides: [usize; 2],
    flip: [bool; 2],
    /// Shifts are whole cells of the coarsest mask: the most cells, and the pixels of one.
    shift: [usize; 2],
    grain: [usize; 2],
    least_crop: f32,
    crops: [bool; 2],
    /// By port; `None` for one that stays as it is.
    parts: Vec<Option<Part>>,
}

#[derive(Clone, Copy, Debug)]
struct Part {
    grid: Grid,
    /// Whether a value between two of its values means anything. `None` leaves it to the values.
    blends: Option<bool>,
}

/// The two positions that an output position blends, and the weight of the second.
pub type Tap = (usize, usize, f32);

/// What happens to one sample along one axis.
#[derive(Clone, Copy)]
pub struct Move {
    flipped: bool,
    origin: f64,
    zoom: f32,
}

/// The pixels from one cell to the next, where so many cells lie centred on a side. Strides make
/// whole ratios, and what they leave over is a border that convolutions trimmed.
fn pitch(side: usize, cells: usize) -> f64 {
    match side >= cells {
        true => (side as f64 / cells as f64).round(),
        false => 1.0 / (cells as f64 / side as f64).round(),
    }
}

impl Move {
    fn taps(self, side: usize, cells: usize, blends: bool) -> impl Iterator<Item = Tap> {
        let pitch = pitch(side, cells);
        let border = (side as f64 - cells as f64 * pitch) / 2.0;
        (0..cells).map(move |cell| {
            let cell = if self.flipped { cells - 1 - cell } else { cell };
            let centre = border + (cell as f64 + 0.5) * pitch;
            let source = (self.origin + centre * f64::from(self.zoom) - border) / pitch - 0.5;
            let source = source.clamp(0.0, (cells - 1) as f64);
            let low = if blends { source } else { source.round() } as usize;
            (low, (low + 1).min(cells - 1), (source - low as f64) as f32)
        })
    }
}

impl Augmentation {
    pub fn moves(&self, port: usize) -> bool {
        self.parts[port].is_some()
    }

    pub fn draw(&self, seed: u64) -> [Move; 2] {
        let mut random = fastrand::Rng::with_seed(seed);
        let zoom = 1.0 - random.f32() * (1.0 - self.least_crop);
        [0, 1].map(|axis| {
            let zoom = if self.crops[axis] { zoom } else { 1.0 };
            let flipped = self.flip[axis] && random.bool();
            let most = self.shift[axis] as i64;
            let shift = random.i64(-most..=most) * self.grain[axis] as i64;
            let margin = f64::from(1.0 - zoom) * self.sides[axis] as f64;
            Move {
                flipped,
                origin: shift as f64 + random.f64() * margin,
                zoom,
            }
        })
    }

    /// Writes one port's values. What moves in from outside repeats the edge, which suits any
    /// background.
    pub fn apply(
        &self,
        moves: [Move; 2],
        port: usize,
        from: &[f32],
        to: &mut [f32],
        taps: &mut Vec<Tap>,
    ) {
        let Some(Part { grid, blends }) = self.parts[port] else {
            return to.copy_from_slice(from);
        };
        let [_, height, width, depth] = grid.shape;
        let zooms = moves.iter().any(|each| each.zoom < 1.0);
        let blends = zooms && blends.unwrap_or_else(|| !is_mask(from));
        taps.clear();
        for (axis, cells) in grid.axes.into_iter().zip([height, width]) {
            match axis {
                Some(axis) => taps.extend(moves[axis].taps(self.sides[axis], cells, blends)),
                None => taps.extend((0..cells).map(|cell| (cell, cell, 0.0))),
            }
        }
        let (rows, columns) = taps.split_at(height);
        let line = width * depth;
        let planes = from.chunks(height * line).zip(to.chunks_mut(height * line));
        for (plane, out) in planes {
            for (&(above, below, down), out) in rows.iter().zip(out.chunks_mut(line)) {
                for part in 0..depth {
                    let [above, below] = [above, below].map(|row| &plane[row * line + part..]);
                    let out = out[part..].iter_mut().step_by(depth);
                    for (&(left, right, across), out) in columns.iter().zip(out) {
                        let (left, right) = (left * depth, right * depth);
                        let blend = |row: &[f32]| row[left] + across * (row[right] - row[left]);
                        *out = match blends {
                            true => blend(above) + down * (blend(below) - blend(above)),
                            false => above[left],
                        };
                    }
                }
            }
        }
    }
}

/// Whether these are a few whole numbers, among which −∞ counts.
fn is_mask(values: &[f32]) -> bool {
    let mut seen = Vec::with_capacity(MOST_MASK_CLASSES + 1);
    values.iter().all(|value| {
        if !seen.contains(value) {
            seen.push(*value);
        }
        value.trunc() == *value && seen.len() <= MOST_MASK_CLASSES
    })
}
