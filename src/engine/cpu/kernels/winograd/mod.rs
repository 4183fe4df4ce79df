//! 3×3 convolutions by Winograd's method: 36 products per 4×4 tile in place of 144.
//!
//! A task transforms a block of tiles, multiplies and transforms back within its own scratch
//! memory, so a transformed image never exists whole, and a transformed filter only if it is small.
#![allow(unsafe_code)]

mod formulas;
mod plan;
mod transforms;

use std::ops::Range;
use std::ptr::null;

use super::context::{Context, Place, Scratch};
use super::offsets::{chunks, share};
use super::pack::pack_as;
use super::panels::Block;
use super::tile::Tile;
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::jit::Entry;
use crate::engine::cpu::rewrites;
use crate::engine::cpu::tuning::CHANNEL_BLOCK;
use crate::program::View;
use transforms::{Grid, Planes, TileTransform, outer_strides};

/// A call multiplies so many planes, and meanwhile fetches one tap of the filter.
const PLANES_PER_TAP: usize = 4;

pub struct Winograd {
    step: rewrites::Winograd,
    grid: Grid,
    tiles: usize,
    tile_block: usize,
    channels: usize,
    filters: usize,
    /// The filters that one product covers.
    panel: usize,
    /// After the frame come sets of transformed inputs; then planes with a row per tile and planes
    /// with a row per channel, which both have a column per filter; then any packed filters.
    inputs: Planes,
    by_tile: Planes,
    by_channel: Planes,
    packed_size: usize,
    /// Whether all the filters are transformed first, into the shared scratch memory.
    shares_filters: bool,
    input_transform: TileTransform,
    /// Of the result, or of its gradient.
    output_transform: TileTransform,
    /// By channels and filters.
    filter_transforms: ByShape<[usize; 2], Entry>,
    products: ByShape<ProductShape, Tile>,
    /// The floats of each of `images` that one call fetches.
    fetched: [usize; 2],
}

/// The rows, depth and columns of the product in each plane, and whether it adds to earlier sums.
type ProductShape = ([usize; 3], bool);

/// The few routines of one kind.
struct ByShape<Shape, Routine>(Vec<(Shape, Routine)>);

impl<Shape, Routine> Default for ByShape<Shape, Routine> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<Shape: PartialEq, Routine> ByShape<Shape, Routine> {
    fn plan(&mut self, shape: Shape, write: impl FnOnce() -> Routine) {
        if self.0.iter().all(|(known, _)| *known != shape) {
            self.0.push((shape, write()));
        }
    }

    fn get(&self, shape: Shape) -> &Routine {
        &self
            .0
            .iter()
            .find(|(known, _)| *known == shape)
            .expect("every shape is planned")
            .1
    }

    fn all(&self) -> impl Iterator<Item = &Routine> {
        self.0.iter().map(|(_, routine)| routine)
    }
}

/// What the products of one block of tiles fetch.
#[derive(Clone, Copy)]
struct Ahead {
    /// A tile in each of `Winograd::images`.
    tiles: [usize; 2],
    /// How many of the block's products came before.
    turn: usize,
    /// The corner of a block of the filter or its gradient.
    filter: Option<*const f32>,
}

impl Winograd {
    /// The image with a column per channel, and the one with a column per filter.
    fn images(&self) -> [&View; 2] {
        [
            &self.step.image,
            if self.step.filter_gradient {
                &self.step.other
            } else {
                &self.step.out
            },
        ]
    }

    /// Those of the direct method, so that rates can be compared.
    pub fn flops(&self) -> u64 {
        18 * self.images()[1].size() as u64 * self.channels as u64
    }

    fn filter_blocks(&self) -> usize {
        self.filters.div_ceil(self.panel) * self.channels.div_ceil(CHANNEL_BLOCK)
    }

    /// Where the transformed filters of these channels and this panel are.
    fn transformed(
        &self,
        context: &Context,
        scratch: *mut f32,
        [channel, filter]: [usize; 2],
    ) -> *mut f32 {
        if !self.shares_filters {
            return scratch.wrapping_add(self.by_channel.start);
        }
        let block =
            filter / self.panel * self.channels.div_ceil(CHANNEL_BLOCK) + channel / CHANNEL_BLOCK;
        context.scratch.wrapping_add(block * self.by_channel.size)
    }

    fn filter_corner(&self, [channel, filter]: [usize; 2]) -> Place {
        let strides = &self.step.other.strides;
        Place::from(&self.step.other)
            .plus(channel as isize * strides[2] + filter as isize * strides[3])
    }

    pub fn scratch(&self) -> Scratch {
        // Quantized filters are expanded before they are packed.
        Scratch {
            per_thread: self.by_channel.end() + 2 * self.packed_size,
            shared: if self.shares_filters {
                self.filter_blocks() * self.by_channel.size
            } else {
                0
            },
        }
    }

    /// Safety: `context` is that of the run which this step belongs to.
    pub unsafe fn run(&self, context: &Context) {
        if self.step.filter_gradient {
            let (parts, [down, across]) = (
                self.step.out.shape[0],
                [self.channels, self.filters].map(|size| size.div_ceil(CHANNEL_BLOCK)),
            );
            let block = |size: usize, index: usize| {
                index * CHANNEL_BLOCK..size.min((index + 1) * CHANNEL_BLOCK)
            };
            return context.threads.run(parts * down * across, &|task, thread| {
                let (channels, filters) = (
                    block(self.channels, task / across % down),
                    block(self.filters, task % across),
                );
                unsafe {
                    self.filter_gradient(
                        context,
                        task / (down * across),
                        channels,
                        filters,
                        context.thread_scratch(thread),
                    )
                };
            });
        }
        if self.shares_filters {
            let down = self.channels.div_ceil(CHANNEL_BLOCK);
            context
                .threads
                .run(self.filter_blocks(), &|block, thread| unsafe {
                    self.transform_filters(
                        context,
                        context.thread_scratch(thread),
                        [block % down * CHANNEL_BLOCK, block / down * self.panel],
                    )
                });
        }
        let threads = context.threads.count();
        let blocks = self.tiles.div_ceil(self.tile_block);
        let column_parts = if blocks.is_multiple_of(threads) || blocks > 4 * threads {
            1
        } else {
            threads.min(self.filters.div_ceil(self.panel))
        };
        context.threads.run(blocks * column_parts, &|task, thread| {
            let first = task / column_parts * self.tile_block;
            let filters = share(self.filters, self.panel, column_parts, task % column_parts);
            unsafe {
                self.convolve(
                    context,
                    first..self.tiles.min(first + self.tile_block),
                    filters,
                    context.thread_scratch(thread),
                )
            };
        });
    }

    /// The result, the addend and the factor, with `offset` giving the first element of a view.
    fn results(&self, context: &Context, offset: impl Fn(&View) -> isize) -> [*const f32; 3] {
        let (out, epilogue) = (&self.step.out, &self.step.epilogue);
        let start = |view: &View| context.at(view).wrapping_offset(offset(view)).cast_const();
        [
            start(out),
            epilogue.addend.as_ref().map_or(null(), start),
            epilogue
                .factor
                .as_ref()
                .map_or(null(), |factor| context.at(factor)),
        ]
    }

    /// Safety: as for `run`, and `scratch` is this thread's, and no other task has these tiles of these
    /// filters.
    unsafe fn convolve(
        &self,
        context: &Context,
        tiles: Range<usize>,
        filters: Range<usize>,
        scratch: *mut f32,
    ) {
        let inputs = |channels: &Range<usize>| {
            self.inputs
                .plus(channels.start / CHANNEL_BLOCK * self.inputs.size)
        };
        for channels in chunks(0..self.channels, CHANNEL_BLOCK) {
            let image = context.at(&self.step.image).wrapping_add(channels.start);
            unsafe {
                self.input_transform.run(
                    context,
                    scratch,
                    tiles.clone(),
                    channels.len(),
                    inputs(&channels),
                    [image, null(), null()],
                )
            };
        }
        let mut ahead = Ahead {
            tiles: [tiles.end, tiles.start],
            turn: 0,
            filter: None,
        };
        for panel in chunks(filters.clone(), self.panel) {
            for channels in chunks(0..self.channels, CHANNEL_BLOCK) {
                let [channel, column] = if channels.end < self.channels {
                    [channels.end, panel.start]
                } else {
                    [0, panel.end]
                };
                ahead.filter = (column < filters.end).then(|| {
                    context
                        .at(self.filter_corner([channel, column]))
                        .cast_const()
                });
                let shape = (
                    [tiles.len(), channels.len(), panel.len()],
                    channels.start > 0,
                );
                unsafe {
                    let first = [channels.start, panel.start];
                    if !self.shares_filters {
                        self.transform_filters(context, scratch, first);
                    }
                    let operands = [
                        inputs(&channels).within(scratch),
                        (
                            self.transformed(context, scratch, first),
                            self.by_channel.plane_stride,
                        ),
                        self.by_tile.within(scratch),
                    ];
                    self.multiply(context, scratch, shape, operands, ahead);
                }
                ahead.turn += 1;
            }
            let results = self.results(context, |_| panel.start as isize);
            unsafe {
                self.output_transform.run(
                    context,
                    scratch,
                    tiles.clone(),
                    panel.len(),
                    self.by_tile,
                    results,
                )
            };
        }
    }

    /// Safety: as for `run`, and `scratch` is this thread's, and no task reads this block meanwhile.
    unsafe fn transform_filters(&self, context: &Context, scratch: *mut f32, first: [usize; 2]) {
        let (corner, channels, columns) = (
            self.filter_corner(first),
            CHANNEL_BLOCK.min(self.channels - first[0]),
            self.panel.min(self.filters - first[1]),
        );
        let mut source = context.at(corner);
        if self.packed_size > 0 {
            source = scratch.wrapping_add(self.by_channel.end());
            let (strides, mut taps) = (&self.step.other.strides, [0; 9 * CHANNEL_BLOCK]);
            for (tap, offsets) in (0..9).zip(taps.chunks_mut(channels)) {
                for (channel, offset) in (0..).zip(offsets) {
                    *offset = tap / 3 * strides[0] + tap % 3 * strides[1] + channel * strides[2];
                }
            }
            let block = Block {
                source: null(),
                depth: &taps[..9 * channels],
                columns,
                column_stride: strides[3],
                width: self.panel,
                out: source,
            };
            unsafe {
                pack_as(
                    Dot::Floats,
                    context,
                    corner,
                    block,
                    source.wrapping_add(self.packed_size),
                )
            };
        }
        let pointers = [
            source.cast_const(),
            self.transformed(context, scratch, first),
            null(),
            null(),
        ];
        unsafe {
            context.call(
                self.filter_transforms.get([channels, columns]),
                scratch,
                pointers,
            )
        };
    }

    /// Safety: as for `run`, and `scratch` is this thread's, and no other task has this block of this part.
    unsafe fn filter_gradient(
        &self,
        context: &Context,
        part: usize,
        channels: Range<usize>,
        filters: Range<usize>,
        scratch: *mut f32,
    ) {
        let corner = |view: &View| {
            part as isize * view.strides[0]
                + channels.start as isize * view.strides[3]
                + filters.start as isize
        };
        let [out, addend, factor] = self.results(context, corner);
        let own = share(self.tiles, 1, self.step.out.shape[0], part);
        for tiles in chunks(own.clone(), self.tile_block) {
            let sides = [
                (&self.input_transform, &channels, self.inputs),
                (&self.output_transform, &filters, self.by_tile),
            ];
            for ((transform, columns, planes), image) in sides.into_iter().zip(self.images()) {
                let image = context.at(image).wrapping_add(columns.start);
                unsafe {
                    transform.run(
                        context,
                        scratch,
                        tiles.clone(),
                        columns.len(),
                        planes,
                        [image, null(), null()],
                    )
                };
            }
            for (turn, panel) in chunks(0..filters.len(), self.panel).enumerate() {
                let shape = (
                    [channels.len(), tiles.len(), panel.len()],
                    tiles.start > own.start,
                );
                let operands = [
                    self.inputs,
                    self.by_tile.plus(panel.start),
                    self.by_channel.plus(panel.start),
                ]
                .map(|planes| planes.within(scratch));
                let ahead = Ahead {
                    tiles: [tiles.end; 2],
                    turn,
                    filter: (turn == 0 && tiles.end == own.end).then_some(out),
                };
                unsafe { self.multiply(context, scratch, shape, operands, ahead) };
            }
        }
        let pointers = [
            out,
            scratch.wrapping_add(self.by_channel.start),
            addend,
            factor,
        ];
        unsafe {
            context.call(
                self.filter_transforms.get([channels.len(), filters.len()]),
                scratch,
                pointers,
            )
        };
    }

    /// `sums = a · b` in every plane, over whole vectors; nothing reads the spare lanes.
    /// Safety: each operand starts planes of that shape and stride, and the sums are this thread's.
    unsafe fn multiply(
        &self,
        context: &Context,
        scratch: *mut f32,
        shape: ProductShape,
        operands: [(*mut f32, usize); 3],
        ahead: Ahead,
    ) {
        let [down, across, _] = outer_strides(if self.step.filter_gradient {
            &self.step.out
        } else {
            &self.step.other
        });
        let pixels = [0, 1].map(|index| {
            let (image, [sample, row, column]) =
                (self.images()[index], self.grid.locate(ahead.tiles[index]));
            let strides = outer_strides(image);
            context
                .at(image)
                .wrapping_offset(
                    sample as isize * strides[0]
                        + 4 * row as isize * strides[1]
                        + 16 * column as isize * strides[2],
                )
                .cast_const()
        });
        let product = self.products.get(shape);
        for tap in 0..9 {
            let [a, b, sums] = operands.map(|(start, stride)| {
                start
                    .wrapping_add(tap * PLANES_PER_TAP * stride)
                    .cast_const()
            });
            let [first, second] = [0, 1].map(|index| {
                pixels[index].wrapping_add((9 * ahead.turn + tap) * self.fetched[index])
            });
            let taps = match ahead.filter {
                _ if self.shares_filters => {
                    b.wrapping_add(PLANES_PER_TAP * self.by_channel.plane_stride)
                }
                Some(corner) => {
                    corner.wrapping_offset(tap as isize / 3 * down + tap as isize % 3 * across)
                }
                None => a,
            };
            unsafe {
                product.run(
                    context,
                    scratch,
                    [a, b, sums, sums, null()],
                    [first, second, taps],
                )
            };
        }
    }
}
