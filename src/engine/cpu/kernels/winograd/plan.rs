//! Prepares a Winograd convolution: its blocks, its scratch memory and its routines.

use super::formulas::Transform;
use super::transforms::{Grid, Image, Planes, Square, TileTransform, outer_strides, routine};
use super::{ByShape, PLANES_PER_TAP, Winograd};
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::jit::{Processor, Region, Routines, panel_width};
use crate::engine::cpu::kernels::offsets::{chunks, share};
use crate::engine::cpu::kernels::tile::{Ending, Shape, Tile, axis};
use crate::engine::cpu::rewrites;
use crate::engine::cpu::tuning::{
    CHANNEL_BLOCK, FEWEST_SHARING_TILES, LONGEST_SINGLE_BLOCK, MOST_SHARED_FLOATS, TILE_BLOCK,
};
use crate::program::{Epilogue, Storage};

/// The different lengths among these chunks.
fn lengths(chunks: impl Iterator<Item = std::ops::Range<usize>>) -> Vec<usize> {
    let mut lengths: Vec<_> = chunks.map(|chunk| chunk.len()).collect();
    lengths.sort_unstable();
    lengths.dedup();
    lengths
}

impl Winograd {
    /// `storage` is that of the second operand.
    pub fn new(step: rewrites::Winograd, storage: &Storage, routines: &mut Routines) -> Self {
        let is_gradient = step.filter_gradient;
        let (pixels, filter) = if is_gradient {
            (&step.other, &step.out)
        } else {
            (&step.out, &step.other)
        };
        let [samples, height, width, filters] =
            [4, 3, 2, 1].map(|back| pixels.shape[pixels.shape.len() - back]);
        let grid = Grid {
            down: height.div_ceil(4),
            across: width.div_ceil(4),
        };
        let (tiles, channels, parts, lanes) = (
            samples * grid.down * grid.across,
            step.image.shape[3],
            step.out.shape[0],
            routines.isa.lanes(),
        );
        let each = tiles.div_ceil(parts);
        let shares_filters = !is_gradient
            && tiles >= FEWEST_SHARING_TILES
            && 36 * channels * filters <= MOST_SHARED_FLOATS;
        let blocks = if each <= LONGEST_SINGLE_BLOCK {
            1
        } else {
            each.div_ceil(TILE_BLOCK)
        };
        let tile_block = each.div_ceil(blocks).next_multiple_of(4).min(each);
        let processor = Processor::widest(routines.isa);
        let panel = panel_width(
            if is_gradient {
                filters.min(CHANNEL_BLOCK)
            } else {
                filters
            },
            processor,
        )
        .min(filters.next_multiple_of(lanes));
        // The filters that are transformed together.
        let (filter_block, input_sets) = if is_gradient {
            (CHANNEL_BLOCK, 1)
        } else {
            (panel, channels.div_ceil(CHANNEL_BLOCK))
        };

        let [channel_room, filter_room] = [channels.min(CHANNEL_BLOCK), filters.min(filter_block)]
            .map(|size| size.next_multiple_of(lanes));
        let inputs = Planes::new(0, tile_block, channel_room);
        let by_tile = Planes::new(input_sets * inputs.size, tile_block, filter_room);
        let by_channel = Planes::new(by_tile.end(), channel_room, filter_room);

        let (channel_widths, filter_widths) = (
            lengths(chunks(0..channels, CHANNEL_BLOCK)),
            lengths(chunks(0..filters, filter_block)),
        );
        let (plain, epilogue) = (&Epilogue::default(), &step.epilogue);
        let image = Image {
            view: &step.image,
            pad_before: step.pad_before,
            grid,
            widths: &channel_widths,
        };
        let input_transform = TileTransform::new(Transform::Input, image, inputs, plain, routines);
        let image = Image {
            view: pixels,
            pad_before: [0, 0],
            grid,
            widths: &filter_widths,
        };
        let output_transform = match is_gradient {
            true => TileTransform::new(Transform::OutputGradient, image, by_tile, plain, routines),
            false => TileTransform::new(Transform::Output, image, by_tile, epilogue, routines),
        };
        let packs_filter =
            !is_gradient && (filter.strides[3] != 1 || matches!(storage, Storage::Encoded(_)));
        let mut filter_transforms = ByShape::default();
        for shape @ [rows, columns] in channel_widths
            .iter()
            .flat_map(|&rows| filter_widths.iter().map(move |&columns| [rows, columns]))
        {
            let packed =
                [3 * rows, rows, 1].map(|rows| (rows * columns.next_multiple_of(lanes)) as isize);
            let (transform, strides, epilogue) = match is_gradient {
                true => (
                    Transform::FilterGradient,
                    [filter, epilogue.addend.as_ref().unwrap_or(filter)].map(outer_strides),
                    epilogue,
                ),
                false => (
                    Transform::Filter,
                    [if packs_filter {
                        packed
                    } else {
                        outer_strides(filter)
                    }; 2],
                    plain,
                ),
            };
            let square = Square {
                present: [0..3, 0..3],
                strides,
            };
            filter_transforms.plan(shape, || {
                routine(transform, &square, by_channel, shape, epilogue, routines)
            });
        }

        // Each call fetches a share of the images, if its task uses all their channels, and a tap of a large filter.
        let turns = if is_gradient {
            filters.min(CHANNEL_BLOCK).div_ceil(panel)
        } else {
            filters.div_ceil(panel) * input_sets
        };
        let fetched = [(&step.image, channels), (pixels, filters)].map(|(image, size)| {
            match is_gradient && size > CHANNEL_BLOCK {
                true => 0,
                false => (image.span().len() / tiles * tile_block).div_ceil(9 * turns),
            }
        });
        let mut sides = [
            (channels.min(CHANNEL_BLOCK), outer_strides(filter)[2]),
            (
                filters.min(filter_block),
                filter.strides[filter.strides.len() - 1],
            ),
        ];
        sides.sort_by_key(|&(_, stride)| stride);
        let runs = if channels * filters > CHANNEL_BLOCK * CHANNEL_BLOCK {
            sides[1].0
        } else {
            0
        };
        let regions = [
            Region::contiguous(fetched[0]),
            Region::contiguous(fetched[1]),
            if shares_filters {
                Region::contiguous(PLANES_PER_TAP * by_channel.plane_stride)
            } else {
                Region {
                    runs,
                    length: sides[0].0,
                    stride: sides[1].1,
                }
            },
        ];

        let (b, sums) = if is_gradient {
            (by_tile, by_channel)
        } else {
            (by_channel, by_tile)
        };
        let [a_row, a_depth] = if is_gradient {
            [1, inputs.row_stride as isize]
        } else {
            [inputs.row_stride as isize, 1]
        };
        let mut product = |([rows, depth, columns], addend): ([usize; 3], bool)| {
            let planes = axis(
                PLANES_PER_TAP,
                [inputs, b, sums, sums].map(|planes| planes.plane_stride as isize),
            );
            let rows = vec![
                planes,
                axis(1, [0; 4]),
                axis(
                    rows,
                    [a_row, 0, sums.row_stride as isize, sums.row_stride as isize],
                ),
            ];
            let depth = vec![axis(depth, [a_depth, b.row_stride as isize, 0, 0])];
            Tile::new(
                Shape {
                    rows,
                    depth,
                    columns: columns.next_multiple_of(lanes),
                    dot: Dot::Floats,
                },
                Ending {
                    addend,
                    ..Ending::default()
                },
                Some(regions),
                routines,
            )
        };
        let panel_widths =
            lengths(chunks(0..filters, filter_block).flat_map(|filters| chunks(filters, panel)));
        let mut products = ByShape::default();
        for own in (0..parts).map(|part| share(tiles, 1, parts, part)) {
            for (tiles, channels) in chunks(own.clone(), tile_block).flat_map(|tiles| {
                chunks(0..channels, CHANNEL_BLOCK).map(move |channels| (tiles.clone(), channels))
            }) {
                for &columns in &panel_widths {
                    let shape = match is_gradient {
                        true => (
                            [channels.len(), tiles.len(), columns],
                            tiles.start > own.start,
                        ),
                        false => ([tiles.len(), channels.len(), columns], channels.start > 0),
                    };
                    products.plan(shape, || product(shape));
                }
            }
        }

        let transforms = input_transform
            .entries()
            .chain(output_transform.entries())
            .chain(filter_transforms.all());
        let frames = transforms
            .map(|entry| entry.frame_size)
            .chain(products.all().map(Tile::frame_size));
        let frame_size = frames.max().unwrap_or(0);
        let [inputs, by_tile, by_channel] =
            [inputs, by_tile, by_channel].map(|planes| planes.plus(frame_size));
        Self {
            packed_size: if packs_filter {
                9 * channel_room * filter_room
            } else {
                0
            },
            shares_filters,
            step,
            grid,
            tiles,
            tile_block,
            channels,
            filters,
            panel,
            inputs,
            by_tile,
            by_channel,
            input_transform,
            output_transform,
            filter_transforms,
            products,
            fetched,
        }
    }
}
