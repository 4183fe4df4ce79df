//! Routines that move tiles and filters into and out of planes, a vector of channels at a time.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ops::Range;

use super::formulas::{Cell, Transform};
use crate::engine::cpu::jit::{Axis, Entry, Nest, Point, Routines, Term};
use crate::engine::cpu::kernels::context::Context;
use crate::engine::cpu::kernels::tile::Ending;
use crate::engine::cpu::tuning::LINE;
use crate::program::{Epilogue, View};

/// 36 matrices in a thread's scratch memory, one for each element of a transformed tile.
#[derive(Clone, Copy)]
pub struct Planes {
    pub start: usize,
    pub row_stride: usize,
    pub plane_stride: usize,
    pub size: usize,
}

impl Planes {
    /// Planes are an odd number of cache lines apart, so that a tile's 36 values use different sets.
    pub fn new(start: usize, rows: usize, columns: usize) -> Self {
        let plane_stride = ((rows * columns).div_ceil(LINE) | 1) * LINE;
        Self {
            start,
            row_stride: columns,
            plane_stride,
            size: 36 * plane_stride,
        }
    }

    /// The same shape, so many floats further on.
    pub fn plus(self, floats: usize) -> Self {
        Self {
            start: self.start + floats,
            ..self
        }
    }

    /// The first plane in that scratch memory, and the distance to the next.
    pub fn within(self, scratch: *mut f32) -> (*mut f32, usize) {
        (scratch.wrapping_add(self.start), self.plane_stride)
    }

    pub fn end(self) -> usize {
        self.start + self.size
    }
}

/// The strides of the three axes before the last.
pub fn outer_strides(view: &View) -> [isize; 3] {
    std::array::from_fn(|axis| view.strides[view.strides.len() - 4 + axis])
}

/// A square of an image or a filter, of which only some rows and columns exist.
pub struct Square {
    pub present: [Range<usize>; 2],
    /// Down, across, and from one square to the next; then the same of the addend.
    pub strides: [[isize; 3]; 2],
}

/// The routine for a transform between `count` squares and as many rows of the planes. Its pointers
/// are the square's corner, the planes, the addend and the factor.
pub fn routine(
    transform: Transform,
    square: &Square,
    planes: Planes,
    [count, columns]: [usize; 2],
    epilogue: &Epilogue,
    routines: &mut Routines,
) -> Entry {
    let (point, streams) = (Point::default(), RefCell::new(Vec::new()));
    let stream = |pointer: usize, offset: isize| {
        streams.borrow_mut().push((pointer, offset));
        streams.borrow().len() - 1
    };
    let read = |pointer, offset| {
        point.push(Term::Read {
            stream: stream(pointer, offset),
        })
    };
    let write = |pointer, offset, value| {
        _ = point.push(Term::Write {
            stream: stream(pointer, offset),
            value,
        })
    };
    let in_planes = |row: usize, column: usize| ((6 * row + column) * planes.plane_stride) as isize;
    let in_square = |which: usize, row: usize, column: usize| {
        row as isize * square.strides[which][0] + column as isize * square.strides[which][1]
    };
    let is_present =
        |row, column| square.present[0].contains(&row) && square.present[1].contains(&column);
    let zero = point.push(Term::Literal(0));
    if matches!(transform, Transform::Output | Transform::FilterGradient) {
        let factor = read(3, 0);
        transform.apply(
            |row, column| Cell(Some(read(1, in_planes(row, column)))),
            |row, column, sum| {
                if is_present(row, column) {
                    let value = Ending::of(epilogue).apply(
                        sum.0.unwrap_or(zero),
                        factor,
                        read(2, in_square(1, row, column)),
                    );
                    write(0, in_square(0, row, column), value.index);
                }
            },
        );
    } else {
        transform.apply(
            |row, column| Cell(is_present(row, column).then(|| read(0, in_square(0, row, column)))),
            |row, column, cell| write(1, in_planes(row, column), cell.0.unwrap_or(zero).index),
        );
    }
    let axes = vec![
        Axis::single(4),
        Axis {
            size: count,
            strides: vec![
                square.strides[0][2],
                planes.row_stride as isize,
                square.strides[1][2],
                0,
            ],
        },
        Axis {
            size: columns,
            strides: vec![1, 1, 1, 0],
        },
    ];
    routines.entry(Nest::of_points(
        point.into_terms(),
        axes,
        streams.into_inner(),
        false,
    ))
}

/// How 4×4 tiles cover a batch of output images.
#[derive(Clone, Copy)]
pub struct Grid {
    pub down: usize,
    pub across: usize,
}

impl Grid {
    /// The sample, and the tile's row and column.
    pub fn locate(self, tile: usize) -> [usize; 3] {
        let (row, column) = (tile / self.across, tile % self.across);
        [row / self.down, row % self.down, column]
    }
}

/// Transforms the tiles of one image, with a routine for each way that a tile can hang over its edges.
pub struct TileTransform {
    grid: Grid,
    /// Of the image and of the addend.
    strides: [[isize; 3]; 2],
    /// From the first pixel to the corner of the first tile.
    corner: isize,
    /// For each row and for each column of tiles, what it adds to the index of a routine.
    kinds: [Vec<usize>; 2],
    /// By the number of channels.
    entries: Vec<(usize, Vec<Entry>)>,
}

pub struct Image<'a> {
    pub view: &'a View,
    pub pad_before: [usize; 2],
    pub grid: Grid,
    /// The channels that a call can be given.
    pub widths: &'a [usize],
}

impl TileTransform {
    pub fn new(
        transform: Transform,
        image: Image,
        planes: Planes,
        epilogue: &Epilogue,
        routines: &mut Routines,
    ) -> Self {
        let Image {
            view,
            pad_before,
            grid,
            widths,
        } = image;
        let side = if transform == Transform::Input { 6 } else { 4 };
        let [(rows, row_kinds), (columns, column_kinds)] =
            [(0, grid.down), (1, grid.across)].map(|(axis, tiles)| {
                let (pad, size) = (pad_before[axis], view.shape[view.shape.len() - 3 + axis]);
                let mut ranges: Vec<Range<usize>> = Vec::new();
                let kind = |tile: usize| {
                    let present = pad.saturating_sub(4 * tile)
                        ..(size + pad).saturating_sub(4 * tile).min(side);
                    ranges.extend((ranges.last() != Some(&present)).then_some(present));
                    ranges.len() - 1
                };
                let kinds: Vec<_> = (0..tiles).map(kind).collect();
                (ranges, kinds)
            });
        let strides = [view, epilogue.addend.as_ref().unwrap_or(view)].map(outer_strides);
        let mut entries = Vec::new();
        for &width in widths {
            let squares = rows.iter().flat_map(|rows| {
                columns
                    .iter()
                    .map(|columns| [rows.clone(), columns.clone()])
            });
            let squares = squares.map(|present| Square {
                present,
                strides: strides.map(|[_, down, across]| [down, across, 0]),
            });
            entries.push((
                width,
                squares
                    .map(|square| {
                        routine(transform, &square, planes, [1, width], epilogue, routines)
                    })
                    .collect(),
            ));
        }
        Self {
            grid,
            strides,
            corner: -(pad_before[0] as isize * strides[0][1]
                + pad_before[1] as isize * strides[0][2]),
            kinds: [
                row_kinds
                    .into_iter()
                    .map(|kind| kind * columns.len())
                    .collect(),
                column_kinds,
            ],
            entries,
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().flat_map(|(_, entries)| entries)
    }

    /// `operands` are the image, the addend and the factor, from the first of `width` channels on.
    /// Safety: the scratch memory is this thread's and holds the planes, and the pointers lead to the image
    /// that it was made for.
    pub unsafe fn run(
        &self,
        context: &Context,
        scratch: *mut f32,
        tiles: Range<usize>,
        width: usize,
        planes: Planes,
        operands: [*const f32; 3],
    ) {
        let (_, entries) = self
            .entries
            .iter()
            .find(|(known, _)| *known == width)
            .expect("every width is planned");
        let ([image, addend, factor], [mut sample, mut row, mut column]) =
            (operands, self.grid.locate(tiles.start));
        for index in 0..tiles.len() {
            let [in_image, in_addend] = self.strides.map(|strides| {
                sample as isize * strides[0]
                    + 4 * (row as isize * strides[1] + column as isize * strides[2])
            });
            let in_planes = scratch.wrapping_add(planes.start + index * planes.row_stride);
            let pointers = [
                image.wrapping_offset(in_image + self.corner),
                in_planes,
                addend.wrapping_offset(in_addend),
                factor,
            ];
            unsafe {
                context.call(
                    &entries[self.kinds[0][row] + self.kinds[1][column]],
                    scratch,
                    pointers,
                )
            };
            column += 1;
            if column == self.grid.across {
                (row, column) = (row + 1, 0);
            }
            if row == self.grid.down {
                (sample, row) = (sample + 1, 0);
            }
        }
    }
}
