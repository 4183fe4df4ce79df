//! 3×3 convolutions by Winograd's method: 36 products per 4×4 tile in place of 144.
//!
//! A task transforms a block of tiles, multiplies and transforms back within its own scratch
//! memory, so neither a transformed image nor a transformed filter ever exists whole.
#![allow(unsafe_code)]

mod transforms;

use std::ops::Range;

use transforms::{CHANNEL_BLOCK, FiltersIn, FiltersOut, Image, Planes, TilesIn, TilesOut, Tiling};

use super::context::{Context, Scratch};
use super::offsets::{evenly, pieces, share};
use super::pack::{Block, pack};
use super::prefetch::{Lookahead, Region, Side};
use super::product::finish;
use super::simd::Isa;
use super::tile::{Finish, Strip, panel_width, tiles_in};
use crate::compile::{self, View};

/// Enough tiles to repay transforming the filters once more for them.
const TILE_BLOCK: usize = 48;

pub struct Winograd {
    step: compile::Winograd,
    tiling: Tiling,
    tiles: usize,
    channels: usize,
    filters: usize,
    panel: usize,
}

impl Winograd {
    pub fn new(step: compile::Winograd, isa: Isa) -> Self {
        let output = if step.filter_gradient {
            &step.other.shape[..]
        } else {
            &step.out.shape[1..]
        };
        let tiling = Tiling {
            down: output[1].div_ceil(4),
            across: output[2].div_ceil(4),
        };
        let (tiles, channels, filters) = (
            output[0] * tiling.down * tiling.across,
            step.image.shape[3],
            output[3],
        );
        Self {
            step,
            tiling,
            tiles,
            channels,
            filters,
            panel: panel_width(isa),
        }
    }

    /// Those of the direct method, so that rates can be compared.
    pub fn flops(&self) -> usize {
        let output = if self.step.filter_gradient {
            &self.step.other
        } else {
            &self.step.out
        };
        18 * output.size() * self.channels
    }

    /// The row strides of transformed inputs, and of whatever has a column per filter.
    fn strides(&self) -> [usize; 2] {
        let columns = if self.step.filter_gradient {
            CHANNEL_BLOCK
        } else {
            self.panel
        };
        [
            self.channels.next_multiple_of(16).min(CHANNEL_BLOCK),
            self.filters.next_multiple_of(16).min(columns),
        ]
    }

    /// The floats of transformed inputs, of planes with a row per tile, and of those with a row per channel.
    fn sizes(&self) -> [usize; 3] {
        let ([channels, filters], tiles) = (self.strides(), self.tiles.min(TILE_BLOCK));
        let blocks = if self.step.filter_gradient {
            1
        } else {
            self.channels.div_ceil(CHANNEL_BLOCK)
        };
        [
            blocks * Planes::size(tiles, channels),
            Planes::size(tiles, filters),
            Planes::size(channels, filters),
        ]
    }

    pub fn scratch(&self) -> Scratch {
        let [channels, filters] = self.strides();
        Scratch {
            per_thread: self.sizes().iter().sum::<usize>() + 2 * 9 * channels * filters,
            shared: 0,
        }
    }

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
        let threads = context.threads.count();
        let blocks = self.tiles.div_ceil(TILE_BLOCK);
        let column_parts = if blocks.is_multiple_of(threads) || blocks > 4 * threads {
            1
        } else {
            threads.min(self.filters.div_ceil(self.panel))
        };
        context.threads.run(blocks * column_parts, &|task, thread| {
            let tiles = share(self.tiles, 2, blocks, task / column_parts);
            let filters = share(self.filters, self.panel, column_parts, task % column_parts);
            unsafe { self.convolve(context, tiles, filters, context.thread_scratch(thread)) };
        });
    }

    fn transform_inputs(
        &self,
        context: &Context,
        tiles: &Range<usize>,
        channels: &Range<usize>,
        out: Planes,
    ) {
        let (image, pad_before) = (
            image(context, &self.step.image, channels.start),
            self.step.pad_before,
        );
        TilesIn::<6> {
            image,
            pad_before,
            tiling: self.tiling,
            tiles: tiles.clone(),
            channels: channels.len(),
            out,
        }
        .run_on(context.isa);
    }

    fn addend_strides(&self) -> [isize; 3] {
        self.step
            .epilogue
            .addend
            .as_ref()
            .map_or([0; 3], pixel_strides)
    }

    unsafe fn convolve(
        &self,
        context: &Context,
        tiles: Range<usize>,
        filters: Range<usize>,
        scratch: *mut f32,
    ) {
        let ([channel_stride, filter_stride], [inputs_size, sums_size, weights_size]) =
            (self.strides(), self.sizes());
        let inputs = |channels: &Range<usize>| {
            let start = scratch.wrapping_add(
                channels.start / CHANNEL_BLOCK * Planes::size(tiles.len(), channel_stride),
            );
            Planes::new(start, tiles.len(), channel_stride)
        };
        let sums = Planes::new(
            scratch.wrapping_add(inputs_size),
            tiles.len(),
            filter_stride,
        );
        let weights = Planes::new(
            sums.start.wrapping_add(sums_size),
            channel_stride,
            filter_stride,
        );
        let packed = weights.start.wrapping_add(weights_size);
        let staging = packed.wrapping_add(9 * channel_stride * filter_stride);
        let (filter, tables) = (
            &self.step.other,
            [channel_stride, 1, filter_stride].map(evenly::<CHANNEL_BLOCK>),
        );

        for channels in pieces(0..self.channels, CHANNEL_BLOCK) {
            self.transform_inputs(context, &tiles, &channels, inputs(&channels));
        }
        let mut taps = [0; 9 * CHANNEL_BLOCK];
        let lookahead = Lookahead::default();
        let turns = 36 * tiles_in(tiles.len()) * self.channels.div_ceil(CHANNEL_BLOCK);
        let following = tiles.end..self.tiles.min(tiles.end + tiles.len());
        lookahead.set(
            1,
            self.image_region(
                context,
                &self.step.image,
                &following,
                &(0..self.channels),
                turns * filters.len().div_ceil(self.panel),
            ),
        );
        for panel in pieces(filters.clone(), self.panel) {
            for (index, view) in (2..).zip(
                [&self.step.out]
                    .into_iter()
                    .chain(&self.step.epilogue.addend),
            ) {
                lookahead.set(
                    index,
                    self.image_region(context, view, &tiles, &panel, turns),
                );
            }
            let columns: [isize; CHANNEL_BLOCK] =
                std::array::from_fn(|column| (panel.start + column) as isize * filter.strides[3]);
            for channels in pieces(0..self.channels, CHANNEL_BLOCK) {
                let taps = &mut taps[..9 * channels.len()];
                for (tap, offsets) in (0..).zip(taps.chunks_mut(channels.len())) {
                    let start = tap / 3 * filter.strides[0] + tap % 3 * filter.strides[1];
                    offsets
                        .iter_mut()
                        .zip(channels.clone())
                        .for_each(|(offset, channel)| {
                            *offset = start + channel as isize * filter.strides[2]
                        });
                }
                let block = Block {
                    source: std::ptr::null(),
                    depth: taps,
                    columns: &columns[..panel.len()],
                    width: filter_stride,
                    out: packed,
                };
                unsafe { pack(context, filter.into(), block, staging) };
                FiltersIn {
                    packed,
                    channels: channels.len(),
                    columns: panel.len(),
                    out: weights,
                }
                .run_on(context.isa);
                let tables = [
                    &tables[0][..tiles.len()],
                    &tables[1][..channels.len()],
                    &tables[2][..],
                ];
                let coming = if channels.end < self.channels {
                    [channels.end, panel.start]
                } else {
                    [0, panel.end]
                };
                let fetch_taps = |plane: usize| {
                    if plane.is_multiple_of(4) && coming[1] < filters.end {
                        lookahead.set(
                            0,
                            self.filter_region(
                                context,
                                plane / 4,
                                coming,
                                4 * tiles_in(tiles.len()),
                            ),
                        );
                    }
                };
                self.multiply_planes(
                    context,
                    [inputs(&channels), weights, sums],
                    tables,
                    panel.len(),
                    channels.start > 0,
                    &lookahead,
                    fetch_taps,
                );
            }
            TilesOut {
                sums,
                tiling: self.tiling,
                tiles: tiles.clone(),
                channels: panel.len(),
                image: image(context, &self.step.out, panel.start),
                finish: unsafe { finish(context, &self.step.epilogue) }
                    .advanced(panel.start as isize),
                addend_strides: self.addend_strides(),
            }
            .run_on(context.isa);
        }
    }

    unsafe fn filter_gradient(
        &self,
        context: &Context,
        part: usize,
        channels: Range<usize>,
        filters: Range<usize>,
        scratch: *mut f32,
    ) {
        let ([channel_stride, filter_stride], [inputs_size, gradients_size, _]) =
            (self.strides(), self.sizes());
        let rows = self.tiles.min(TILE_BLOCK);
        let inputs = Planes::new(scratch, rows, channel_stride);
        let gradients = Planes::new(scratch.wrapping_add(inputs_size), rows, filter_stride);
        let sums = Planes::new(
            gradients.start.wrapping_add(gradients_size),
            channel_stride,
            filter_stride,
        );
        let tables = [1, channel_stride, filter_stride].map(evenly::<CHANNEL_BLOCK>);
        let out = &self.step.out;

        let own = share(self.tiles, 1, out.shape[0], part);
        for (round, tiles) in pieces(own.clone(), TILE_BLOCK).enumerate() {
            self.transform_inputs(context, &tiles, &channels, inputs);
            let image = image(context, &self.step.other, filters.start);
            TilesIn::<4> {
                image,
                pad_before: [0, 0],
                tiling: self.tiling,
                tiles: tiles.clone(),
                channels: filters.len(),
                out: gradients,
            }
            .run_on(context.isa);
            let tables = [
                &tables[0][..channels.len()],
                &tables[1][..tiles.len()],
                &tables[2][..],
            ];
            let (lookahead, turns) = (
                Lookahead::default(),
                36 * tiles_in(channels.len()) * filters.len().div_ceil(self.panel),
            );
            let following = tiles.end..self.tiles.min(tiles.end + TILE_BLOCK);
            lookahead.set(
                1,
                self.image_region(context, &self.step.image, &following, &channels, turns),
            );
            lookahead.set(
                2,
                self.image_region(context, &self.step.other, &following, &filters, turns),
            );
            let fetch_taps = |plane: usize| {
                if plane.is_multiple_of(4) && tiles.end == own.end {
                    let tap = (plane / 4 * self.channels + channels.start) as isize
                        * out.strides[3]
                        + part as isize * out.strides[0];
                    let sides = [
                        Side::even(tap, out.strides[3], channels.len()),
                        Side::even(filters.start as isize, 1, filters.len()),
                    ];
                    lookahead.set(0, Region::new(context.at(out), sides, turns / 9));
                }
            };
            self.multiply_planes(
                context,
                [inputs, gradients, sums],
                tables,
                filters.len(),
                round > 0,
                &lookahead,
                fetch_taps,
            );
        }
        let (strides, addend_strides) = (pixel_strides(out), self.addend_strides());
        let corner =
            |strides: [isize; 3]| channels.start as isize * strides[2] + filters.start as isize;
        FiltersOut {
            sums,
            channels: channels.len(),
            columns: filters.len(),
            out: context
                .at(out)
                .wrapping_offset(part as isize * out.strides[0] + corner(strides)),
            strides,
            finish: unsafe { finish(context, &self.step.epilogue) }
                .advanced(corner(addend_strides)),
            addend_strides,
        }
        .run_on(context.isa);
    }

    /// These channels of the rows of an image that these tiles lie on.
    fn image_region(
        &self,
        context: &Context,
        view: &View,
        tiles: &Range<usize>,
        channels: &Range<usize>,
        turns: usize,
    ) -> Region {
        if tiles.is_empty() {
            return Region::default();
        }
        let strides = pixel_strides(view);
        let [first, last] = [tiles.start, tiles.end - 1]
            .map(|tile| self.tiling.locate(tile))
            .map(|[sample, row, _]| sample as isize * strides[0] + row as isize * strides[1]);
        let pixels = (last + 4 * strides[1] - first)
            .checked_div(strides[2])
            .unwrap_or(0)
            .clamp(1, 32 * tiles.len() as isize);
        Region::new(
            context.at(view),
            [
                Side::even(first, strides[2], pixels as usize),
                Side::even(channels.start as isize, 1, channels.len()),
            ],
            turns,
        )
    }

    /// One tap of the block of filters that starts at this channel and filter.
    fn filter_region(
        &self,
        context: &Context,
        tap: usize,
        [channel, filter]: [usize; 2],
        turns: usize,
    ) -> Region {
        let (view, tap) = (&self.step.other, tap as isize);
        let start = context
            .at(view)
            .wrapping_offset(tap / 3 * view.strides[0] + tap % 3 * view.strides[1]);
        let side = |axis: usize, first: usize, most: usize| {
            Side::even(
                first as isize * view.strides[axis],
                view.strides[axis],
                most.min(view.shape[axis] - first),
            )
        };
        Region::new(
            start,
            [side(2, channel, CHANNEL_BLOCK), side(3, filter, self.panel)],
            turns,
        )
    }

    #[allow(clippy::too_many_arguments)]
    /// `sums = a · b` in every plane, over whole vectors: the transforms fill spare lanes with zeros.
    fn multiply_planes(
        &self,
        context: &Context,
        [a, b, sums]: [Planes; 3],
        [a_rows, a_depth, out_rows]: [&[isize]; 3],
        columns: usize,
        accumulate: bool,
        lookahead: &Lookahead,
        before_plane: impl Fn(usize),
    ) {
        let columns = columns.next_multiple_of(context.isa.lanes());
        for plane in 0..36 {
            before_plane(plane);
            for panel in pieces(0..columns, self.panel) {
                let out = sums.at(plane, 0, panel.start);
                Strip {
                    a: a.at(plane, 0, 0),
                    a_rows,
                    a_depth,
                    b: b.at(plane, 0, panel.start),
                    b_stride: b.row_stride as isize,

                    columns: panel.len(),
                    out,
                    out_rows,
                    addend_rows: out_rows,
                    finish: if accumulate {
                        Finish::onto(out)
                    } else {
                        Finish::PLAIN
                    },
                    lookahead,
                }
                .run_on(context.isa);
            }
        }
    }
}

/// The strides of the three axes before the last.
fn pixel_strides(view: &View) -> [isize; 3] {
    std::array::from_fn(|axis| view.strides[view.strides.len() - 4 + axis])
}

fn image(context: &Context, view: &View, first_channel: usize) -> Image {
    let size = [3, 2].map(|back| view.shape[view.shape.len() - back]);
    Image {
        start: context.at(view).wrapping_add(first_channel),
        size,
        strides: pixel_strides(view),
    }
}
