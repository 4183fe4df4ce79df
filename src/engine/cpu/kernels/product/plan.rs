//! Prepares a product: blocks that fit the caches, and a routine for each shape of block.

use super::{Operand, Product, Right, Variant};
use crate::engine::cpu::jit::{Processor, Routines, panel_width};
use crate::engine::cpu::kernels::offsets::{Offsets, share};
use crate::engine::cpu::kernels::tile::{Ending, Shape, Tile, axis};
use crate::engine::cpu::kernels::tiling::{Tiling, join_axes};
use crate::engine::cpu::rewrites;
use crate::engine::cpu::tuning::{
    CLOSE_ROWS, FEW_ROWS, FEWEST_BLOCK_ROWS, MAX_DEPTH, MAX_SIDE, MOST_GROUP_BLOCKS, PACKED_BLOCK,
    ROW_BLOCK, ROW_GROUP,
};
use crate::program::{Storage, View};

/// `count` axes of a view, from `first`.
fn part(view: &View, first: usize, count: usize) -> View {
    view.with_axes(view.axes().skip(first).take(count))
}

/// A product's rows, depth and columns, and how they are cut.
struct Blocks {
    /// In `a`, the result and the addend.
    row_views: [View; 3],
    rows: Tiling,
    /// In `a` and `b`.
    depth_views: [View; 2],
    depth: Tiling,
    /// In `b`.
    column_view: View,
    columns: usize,
    width: usize,
    lanes: usize,
    block_panels: usize,
    group_rows: usize,
}

impl Blocks {
    fn new(step: &rewrites::Product, routines: &Routines) -> Self {
        let rewrites::Product {
            ref a,
            ref b,
            ref out,
            batch_axes,
            row_axes,
            ..
        } = *step;
        let addend = step.epilogue.addend.as_ref().unwrap_or(out);
        let depth_axes = b.shape.len() - batch_axes - 1;
        let column_view = part(b, batch_axes + depth_axes, 1);
        let columns = column_view.size();
        let width = panel_width(columns, Processor::widest(routines.isa));

        let mut depth_views = [
            part(a, batch_axes + row_axes, depth_axes),
            part(b, batch_axes, depth_axes),
        ];
        let each_part = depth_views[0].size().div_ceil(out.shape[0]);
        let depth = Tiling::new(
            join_axes(&mut depth_views),
            each_part.min(MAX_DEPTH),
            [8, 1],
        );
        let block_depth = depth.size(false);
        let block_panels =
            ((PACKED_BLOCK / block_depth).min(MAX_SIDE) / width).clamp(1, columns.div_ceil(width));

        let mut row_views = [
            part(a, batch_axes, row_axes),
            part(out, batch_axes + 1, row_axes),
            part(addend, batch_axes + 1, row_axes),
        ];
        let group_rows = ROW_GROUP / (block_depth + columns.min(block_panels * width));
        let block_rows = (ROW_BLOCK / block_depth)
            .min(group_rows)
            .max(FEWEST_BLOCK_ROWS);
        let rows = Tiling::new(join_axes(&mut row_views), block_rows, [12, 4]);
        Self {
            row_views,
            rows,
            depth_views,
            depth,
            column_view,
            columns,
            width,
            lanes: routines.isa.lanes(),
            block_panels,
            group_rows,
        }
    }

    fn right(&self, prepacked: bool, storage: &Storage) -> Right {
        let (columns, width, lanes, along) =
            (self.columns, self.width, self.lanes, &self.depth_views[1]);
        let quantized = matches!(storage, Storage::Encoded(_));
        // Reading a whole vector past the last column is safe in the arena.
        let is_readable = columns.is_multiple_of(lanes) || matches!(storage, Storage::Arena { .. });
        let is_as_good = along.strides[along.strides.len() - 1].unsigned_abs() <= CLOSE_ROWS
            || self.rows.total() <= FEW_ROWS;
        if prepacked {
            Right::Prepacked {
                narrower_by: columns.next_multiple_of(width) - columns.next_multiple_of(lanes),
            }
        } else if self.column_view.has_dense_rows() && is_readable && !quantized && is_as_good {
            Right::InPlace
        } else {
            let offsets = Offsets::new(self.depth.within(along, false).axes());
            Right::Packed {
                offsets: (0..offsets.count())
                    .map(|index| offsets.at(index))
                    .collect(),
                quantized,
            }
        }
    }

    /// With repeats.
    fn variants(&self, parts: usize) -> impl Iterator<Item = Variant> {
        let corners = [0, self.rows.count() - 1].map(|rows| {
            [self.width, self.columns.next_multiple_of(self.width)].map(|end| (rows, end))
        });
        let own_blocks = (0..parts).map(move |part| share(self.depth.count(), 1, parts, part));
        own_blocks
            .flat_map(|own| own.clone().map(move |block| (own.clone(), block)))
            .flat_map(move |(own, block)| {
                corners
                    .into_iter()
                    .flatten()
                    .map(move |(rows, panel_end)| Variant {
                        first: block == own.start,
                        last: block + 1 == own.end,
                        short_depth: self.depth.is_short(block),
                        short_rows: self.rows.is_short(rows),
                        narrow: panel_end > self.columns,
                    })
            })
    }

    /// Of one call.
    fn shape(&self, variant: Variant, right: &Right) -> Shape {
        let columns = if variant.narrow {
            self.columns % self.width
        } else {
            self.width
        };
        let [a, out, addend] = self
            .row_views
            .each_ref()
            .map(|view| self.rows.within(view, variant.short_rows));
        let addend = if variant.first { &addend } else { &out };
        let row_axis = |index: usize| {
            axis(
                a.shape[index],
                [
                    a.strides[index],
                    0,
                    out.strides[index],
                    addend.strides[index],
                ],
            )
        };
        let rows = (0..a.shape.len()).map(row_axis).collect();

        let [mut a, mut b] = self
            .depth_views
            .each_ref()
            .map(|view| self.depth.within(view, variant.short_depth));
        if !matches!(right, Right::InPlace) {
            let panel = View::whole(
                0,
                &[&b.shape[..], &[columns.next_multiple_of(self.lanes)]].concat(),
            );
            b = part(&panel, 0, b.shape.len());
        }
        join_axes([&mut a, &mut b]);
        let depth_axis =
            |index: usize| axis(a.shape[index], [a.strides[index], b.strides[index], 0, 0]);
        Shape {
            rows,
            depth: (0..a.shape.len()).map(depth_axis).collect(),
            columns,
        }
    }
}

impl Product {
    /// `storage` is that of `b`.
    pub fn new(step: rewrites::Product, storage: &Storage, routines: &mut Routines) -> Self {
        let blocks = Blocks::new(&step, routines);
        let right = blocks.right(step.prepacked, storage);
        let (a, b, out, batch_axes, epilogue) =
            (step.a, step.b, step.out, step.batch_axes, step.epilogue);

        let (mut tiles, mut tile_of) = (Vec::new(), [u8::MAX; Variant::COUNT]);
        for variant in blocks.variants(out.shape[0]) {
            if tile_of[variant.index()] == u8::MAX {
                let (shape, mut ending) = (blocks.shape(variant, &right), Ending::of(&epilogue));
                ending.addend |= !variant.first;
                ending.relu &= variant.last;
                tile_of[variant.index()] = tiles.len() as u8;
                tiles.push(Tile::new(shape, ending, None, routines));
            }
        }

        let Blocks {
            row_views,
            rows,
            depth_views,
            depth,
            column_view,
            columns,
            width,
            block_panels,
            group_rows,
            ..
        } = blocks;
        let operand = |view: &View, batch_axes: usize, blocks: Offsets| Operand {
            place: view.into(),
            items: Offsets::new(view.axes().take(batch_axes)),
            blocks,
        };
        Self {
            a: operand(&a, batch_axes, rows.starts(&row_views[0])),
            a_depth: depth.starts(&depth_views[0]),
            b: operand(&b, batch_axes, depth.starts(&depth_views[1])),
            out: operand(&out, batch_axes + 1, rows.starts(&row_views[1])),
            addend: operand(
                epilogue.addend.as_ref().unwrap_or(&out),
                batch_axes + 1,
                rows.starts(&row_views[2]),
            ),
            factor: epilogue.factor.as_ref().map(Into::into),
            frame_size: tiles.iter().map(Tile::frame_size).max().unwrap_or(0),
            group_blocks: (group_rows / rows.size(false)).clamp(1, MOST_GROUP_BLOCKS),
            column_stride: column_view.strides[0],
            tiles: tiles.into(),
            tile_of,

            right,
            rows,
            depth,
            columns,
            width,
            block_panels,
        }
    }
}
