//! Random flips, shifts, crops and turns of a sample's first input, and of all that shares its places.

mod colour;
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
    /// In radians.
    most_turn: f32,
    jitter: Option<colour::Jitter>,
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

/// What happens to one sample.
#[derive(Clone, Copy)]
pub struct Moves {
    axes: [Move; 2],
    turn: f32,
    seed: u64,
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
    /// How far the middle of a cell is from that of the side, in pixels.
    fn place(self, side: usize, cells: usize, cell: usize) -> f64 {
        let cell = if self.flipped { cells - 1 - cell } else { cell };
        (cell as f64 + 0.5 - cells as f64 / 2.0) * pitch(side, cells)
    }

    fn tap(self, side: usize, cells: usize, place: f64, blends: bool) -> Tap {
        let (pitch, centre) = (pitch(side, cells), side as f64 / 2.0 + place);
        let border = (side as f64 - cells as f64 * pitch) / 2.0;
        let source = (self.origin + centre * f64::from(self.zoom) - border) / pitch - 0.5;
        let source = source.clamp(0.0, (cells - 1) as f64);
        let low = if blends { source } else { source.round() } as usize;
        (low, (low + 1).min(cells - 1), (source - low as f64) as f32)
    }
}

impl Augmentation {
    pub fn moves(&self, port: usize) -> bool {
        self.parts[port].is_some()
    }

    pub fn draw(&self, seed: u64) -> Moves {
        let mut random = fastrand::Rng::with_seed(seed);
        let zoom = 1.0 - random.f32() * (1.0 - self.least_crop);
        let axes = [0, 1].map(|axis| {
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
        });
        Moves {
            axes,
            turn: self.most_turn * (2.0 * random.f32() - 1.0),
            seed: random.u64(..),
        }
    }

    /// Writes one port's values. What moves in from outside repeats the edge, which suits any
    /// background.
    pub fn apply(
        &self,
        Moves {
            axes: moves,
            turn,
            seed,
        }: Moves,
        port: usize,
        from: &[f32],
        to: &mut [f32],
        taps: &mut Vec<Tap>,
    ) {
        let Some(Part { grid, blends }) = self.parts[port] else {
            return to.copy_from_slice(from);
        };
        let [_, height, width, depth] = grid.shape;
        let zooms = turn != 0.0 || moves.iter().any(|each| each.zoom < 1.0);
        let blends = zooms && blends.unwrap_or_else(|| !is_mask(from));
        let cells = [height, width];
        let place = |own: usize, cell| {
            grid.axes[own].map_or(0.0, |axis| {
                moves[axis].place(self.sides[axis], cells[own], cell)
            })
        };
        let tap = |own: usize, cell, place| {
            grid.axes[own].map_or((cell, cell, 0.0), |axis| {
                moves[axis].tap(self.sides[axis], cells[own], place, blends)
            })
        };
        taps.clear();
        if turn == 0.0 {
            taps.extend(
                (0..2).flat_map(|own| {
                    (0..cells[own]).map(move |cell| tap(own, cell, place(own, cell)))
                }),
            );
        } else {
            // A grid whose rows are the picture's columns turns the other way.
            let (sine, cosine) =
                f64::from(if grid.axes[0] == Some(0) { turn } else { -turn }).sin_cos();
            let across = Vec::from_iter((0..width).map(|column| place(1, column)));
            for down in (0..height).map(|row| place(0, row)) {
                taps.extend(across.iter().flat_map(|across| {
                    [
                        tap(0, 0, cosine * down - sine * across),
                        tap(1, 0, sine * down + cosine * across),
                    ]
                }));
            }
        }
        let line = width * depth;
        for (plane, out) in from.chunks(height * line).zip(to.chunks_mut(height * line)) {
            for (row, out) in out.chunks_mut(line).enumerate() {
                for (column, out) in out.chunks_mut(depth).enumerate() {
                    let [first, second] = if turn == 0.0 {
                        [row, height + column]
                    } else {
                        [0, 1].map(|it| 2 * (row * width + column) + it)
                    };
                    let ((above, below, down), (left, right, across)) = (taps[first], taps[second]);
                    for (part, out) in out.iter_mut().enumerate() {
                        let value =
                            |row: usize, column: usize| plane[row * line + column * depth + part];
                        let blend = |row| {
                            value(row, left) + across * (value(row, right) - value(row, left))
                        };
                        *out = if blends {
                            blend(above) + down * (blend(below) - blend(above))
                        } else {
                            value(above, left)
                        };
                    }
                }
            }
        }
        self.jitter
            .iter()
            .filter(|_| port == 0)
            .for_each(|jitter| jitter.apply(seed, to));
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
