//! Dense layers, and convolutions in all three directions, as one kind of step.

use std::ops::{Add, Mul, Sub};

use crate::engine::gpu::tuning::Tile;
use crate::ir::Window;
use crate::program::{Epilogue, View};

/// `out[batch, row, column] = Σ a[batch, row, depth] · b[batch, depth, column]`, where each of those four
/// stands for any number of axes. Patches are read where they lie.
pub struct Product {
    pub axes: Axes,
    pub a: Factor,
    pub b: Factor,
    pub out: Factor,
    /// Its addend is placed as `out` is.
    pub epilogue: Epilogue,
    /// Without one, each thread takes one sum.
    pub tile: Option<Tile>,
}

/// A tensor, and its index on each axis. Where one is out of range, reading gives 0 and nothing is written.
pub struct Factor {
    pub view: View,
    pub indices: Vec<Linear>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Group {
    /// The pieces that the depth is cut into, each with a result of its own.
    Part,
    Batch,
    Rows,
    Columns,
    Depth,
}

/// A transposed convolution has the most: 13.
const MOST_AXES: usize = 14;

/// A constant, and so much for each step along each of a product's axes.
#[derive(Clone, Copy, Default)]
pub struct Linear {
    pub constant: isize,
    steps: [isize; MOST_AXES],
}

/// Each with its size. Within a group, the outer ones come first.
#[derive(Default)]
pub struct Axes(Vec<(Group, usize)>);

impl Axes {
    /// Gives the index along it.
    pub fn add(&mut self, group: Group, size: usize) -> Linear {
        let mut index = Linear::default();
        index.steps[self.0.len()] = 1;
        self.0.push((group, size));
        index
    }

    /// The size of each axis of the group, and what a step along it adds to `linear`.
    pub fn steps(&self, linear: Linear, group: Group) -> Vec<(usize, isize)> {
        let axes = self.0.iter().zip(linear.steps);
        axes.filter(|((own, _), _)| *own == group)
            .map(|(&(_, size), step)| (size, step))
            .collect()
    }

    pub fn size(&self, group: Group) -> usize {
        self.steps(Linear::default(), group)
            .iter()
            .map(|(size, _)| size)
            .product()
    }

    /// Whether `index` is below `size` everywhere, and never below 0.
    pub fn stays_within(&self, index: Linear, size: usize) -> bool {
        let reach = |side: fn(isize, isize) -> isize| {
            let each = self
                .0
                .iter()
                .zip(index.steps)
                .map(|(&(_, size), step)| side(0, (size as isize - 1) * step));
            index.constant + each.sum::<isize>()
        };
        reach(isize::min) >= 0 && reach(isize::max) < size as isize
    }
}

impl Product {
    fn new(axes: Axes, [a, b, out]: [(View, Vec<Linear>); 3]) -> Self {
        let [a, b, out] = [a, b, out].map(|(view, indices)| Factor { view, indices });
        Self {
            axes,
            a,
            b,
            out,
            epilogue: Epilogue::default(),
            tile: None,
        }
    }

    pub fn of_matrices(a: View, b: View, out: View) -> Self {
        let (mut axes, leading, batch_axes) =
            (Axes::default(), a.shape.len() - 1, b.shape.len() - 2);
        let group = |axis| {
            if axis < batch_axes {
                Group::Batch
            } else {
                Group::Rows
            }
        };
        let outer = Vec::from_iter((0..leading).map(|axis| axes.add(group(axis), a.shape[axis])));
        let depth = axes.add(Group::Depth, a.shape[leading]);
        let column = axes.add(Group::Columns, out.shape[leading]);
        let indices = |outer: &[Linear], inner: &[Linear]| [outer, inner].concat();
        Self::new(
            axes,
            [
                (a, indices(&outer, &[depth])),
                (b, indices(&outer[..batch_axes], &[depth, column])),
                (out, indices(&outer, &[column])),
            ],
        )
    }

    pub fn of_convolution([image, filter, out]: [View; 3], window: &Window, groups: usize) -> Self {
        let (axes, [at_image, at_filter, at_out]) =
            sliding(&filter, &out, window, groups, [Group::Rows, Group::Depth]);
        Self::new(
            axes,
            [(image, at_image), (filter, at_filter), (out, at_out)],
        )
    }

    pub fn of_filter_gradient(
        [image, gradient, out]: [View; 3],
        window: &Window,
        groups: usize,
    ) -> Self {
        let (axes, [at_image, at_out, at_gradient]) =
            sliding(&out, &gradient, window, groups, [Group::Depth, Group::Rows]);
        Self::new(
            axes,
            [(image, at_image), (gradient, at_gradient), (out, at_out)],
        )
    }

    /// Only every so many taps reach a pixel, so the pixels that the same ones reach are one product of the
    /// batch, and no time goes to the zeros between.
    pub fn of_transposed([small, filter, out]: [View; 3], window: &Window, groups: usize) -> Self {
        let (mut axes, channels, units) =
            (Axes::default(), filter.shape[2], filter.shape[3] / groups);
        let sample = axes.add(Group::Rows, out.shape[0]);
        let [(y, row, tap_y), (x, column, tap_x)] = [0, 1].map(|axis| {
            let (taps, stride, dilation, pad) = (
                window.size[axis],
                window.stride[axis],
                window.dilation[axis],
                window.pad_before[axis],
            );
            // Between the multiples of `common` lie pixels that no tap reaches.
            let common = greatest_common_divisor(stride, dilation);
            let period = stride / common;
            let (between, phase) = (
                axes.add(Group::Batch, common),
                axes.add(Group::Batch, period),
            );
            let furthest = common - 1 + (period - 1) * dilation;
            let first = -(furthest as isize - pad as isize).div_euclid(stride as isize);
            let last = ((pad + out.shape[axis + 1] - 1) / stride) as isize;
            let mut place = axes.add(Group::Rows, (last + 1 - first) as usize);
            place.constant = first;
            let turn = axes.add(Group::Depth, taps.div_ceil(period));
            (
                place * stride + phase * dilation + between - pad,
                place - turn * (dilation / common),
                phase + turn * period + between * taps,
            )
        });
        let group = axes.add(Group::Batch, groups);
        let (unit, channel) = (
            group * units + axes.add(Group::Depth, units),
            axes.add(Group::Columns, channels),
        );
        Self::new(
            axes,
            [
                (small, vec![sample, row, column, unit]),
                (filter, vec![tap_y, tap_x, channel, unit]),
                (out, vec![sample, y, x, group * channels + channel]),
            ],
        )
    }

    pub fn flops(&self) -> u64 {
        let groups = [Group::Batch, Group::Rows, Group::Columns, Group::Depth];
        groups.into_iter().fold(2, |flops: u64, group| {
            flops.saturating_mul(self.axes.size(group) as u64)
        })
    }
}

/// The indices of a convolution's image, filter and result, with the result's pixels in the group `pixels`,
/// and a patch's values in `patch`.
fn sliding(
    filter: &View,
    result: &View,
    window: &Window,
    groups: usize,
    [pixels, patch]: [Group; 2],
) -> (Axes, [Vec<Linear>; 3]) {
    let (mut axes, units) = (Axes::default(), filter.shape[3] / groups);
    let [sample, row, column] = [0, 1, 2].map(|axis| axes.add(pixels, result.shape[axis]));
    let [tap_y, tap_x, channel] = [0, 1, 2].map(|axis| axes.add(patch, filter.shape[axis]));
    let group = axes.add(Group::Batch, groups);
    let unit = group * units + axes.add(Group::Columns, units);
    let [y, x] = [(0, row, tap_y), (1, column, tap_x)].map(|(axis, place, tap)| {
        place * window.stride[axis] + tap * window.dilation[axis] - window.pad_before[axis]
    });
    let indices = [
        vec![sample, y, x, group * filter.shape[2] + channel],
        vec![tap_y, tap_x, channel, unit],
        vec![sample, row, column, unit],
    ];
    (axes, indices)
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 {
        a
    } else {
        greatest_common_divisor(b, a % b)
    }
}

impl Linear {
    /// The offset in `view` of the element at these indices.
    pub fn offset(view: &View, indices: &[Linear]) -> Self {
        let terms = indices.iter().zip(&view.strides);
        terms.fold(Self::default(), |sum, (index, &stride)| {
            sum + index.times(stride)
        })
    }

    fn times(self, factor: isize) -> Self {
        Self {
            constant: self.constant * factor,
            steps: self.steps.map(|step| step * factor),
        }
    }
}

impl Add for Linear {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            constant: self.constant + other.constant,
            steps: std::array::from_fn(|axis| self.steps[axis] + other.steps[axis]),
        }
    }
}

impl Sub for Linear {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.add(other.times(-1))
    }
}

impl Sub<usize> for Linear {
    type Output = Self;

    fn sub(self, amount: usize) -> Self {
        Self {
            constant: self.constant - amount as isize,
            ..self
        }
    }
}

impl Mul<usize> for Linear {
    type Output = Self;

    fn mul(self, factor: usize) -> Self {
        self.times(factor as isize)
    }
}
