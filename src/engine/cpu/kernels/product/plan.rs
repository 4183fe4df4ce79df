//! Prepares a product: blocks that fit the caches, and a routine for each shape of block.

use super::operands::{Left, Right};
use super::{Operand, Product, Variant};
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::jit::{Processor, Routines, panel_width};
use crate::engine::cpu::kernels::offsets::{Offsets, share};
use crate::engine::cpu::kernels::pack::staging_size;
use crate::engine::cpu::kernels::tile::{Ending, Shape, Tile, axis};
use crate::engine::cpu::kernels::tiling::{Tiling, join_axes};
use crate::engine::cpu::rewrites;
use crate::engine::cpu::tuning::{
    CLOSE_ROWS, FAR_DEPTH, FEW_ROWS, FEWEST_BLOCK_ROWS, FEWEST_COPYING_COLUMNS,
    FEWEST_PACKING_ROWS, FEWEST_SLAB_COLUMNS, MAX_DEPTH, MAX_SIDE, MOST_GROUP_BLOCKS,
    MOST_SLAB_ROWS, NARROWED_COLUMNS, PACKED_BLOCK, ROW_BLOCK, ROW_GROUP, SCALED_DEPTH, SLAB,
};
use crate::program::{Storage, View};
use crate::weights::WeightSpec;

/// `count` axes of a view, from `first`.
fn part(view: &View, first: usize, count: usize) -> View {
    view.with_axes(view.axes().skip(first).take(count))
}

/// Of the elements of a whole tile.
fn offsets_in(tiling: &Tiling, view: &View) -> Box<[isize]> {
    let offsets = Offsets::new(tiling.within(view, false).axes());
    (0..offsets.count())
        .map(|index| offsets.at(index))
        .collect()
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
    dot: Dot,
}

impl Blocks {
    fn new(step: &rewrites::Product, encoded: Option<&WeightSpec>, routines: &Routines) -> Self {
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

        let mut depth_views = [
            part(a, batch_axes + row_axes, depth_axes),
            part(b, batch_axes, depth_axes),
        ];
        let sizes = [
            part(a, batch_axes, row_axes).size(),
            depth_views[0].size(),
            columns,
        ];
        let dot = match step.prepacked {
            true => routines.dots.for_packed(sizes[1], columns),
            false => routines.dots.for_product(sizes, encoded),
        };
        let width = panel_width(columns, Processor::widest(routines.isa).for_dot(dot));
        // Quantized weights have a scale for each 32 in depth.
        let (deepest, unit, widest) = match dot.is_integer() {
            true => (SCALED_DEPTH, 32, NARROWED_COLUMNS),
            false => (MAX_DEPTH * dot.per_word(), 8, MAX_SIDE),
        };
        let each_part = sizes[1].div_ceil(out.shape[0]);
        let depth = Tiling::new(
            join_axes(&mut depth_views),
            each_part.min(deepest),
            [unit, 1],
        );
        let block_depth = dot.words(depth.size(false));
        let block_panels =
            ((PACKED_BLOCK / block_depth).min(widest) / width).clamp(1, columns.div_ceil(width));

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
            dot,
        }
    }

    fn left(&self, is_single: bool) -> Option<Box<Left>> {
        let (rows, depth) = (&self.row_views[0], &self.depth_views[0]);
        // Lines that far apart compete for a few sets of each cache.
        let is_scattered = rows.has_dense_rows()
            && rows.size() >= self.lanes
            && depth.strides[depth.strides.len() - 1].unsigned_abs() >= FAR_DEPTH
            && self.columns >= FEWEST_COPYING_COLUMNS;
        (is_scattered || self.dot != Dot::Floats).then(|| {
            let offsets = [offsets_in(&self.rows, rows), offsets_in(&self.depth, depth)];
            let mut left = Left::new(self.dot, offsets);
            let (all, each) = (self.rows.count(), self.rows.size(false));
            let in_slab = (SLAB / (left.block_size * self.depth.count()))
                .min(MOST_SLAB_ROWS / each)
                .min(all);
            left.is_shared = self.dot != Dot::Floats
                && is_single
                && self.columns >= FEWEST_SLAB_COLUMNS
                && in_slab * each >= FEWEST_PACKING_ROWS;
            left.blocks = if left.is_shared {
                in_slab
            } else {
                left.blocks.min(all)
            };
            left.into()
        })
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
        } else if self.column_view.has_dense_rows()
            && is_readable
            && !quantized
            && is_as_good
            && self.dot == Dot::Floats
        {
            Right::InPlace
        } else {
            let block = [self.depth.size(false), self.block_panels * width];
            Right::Packed {
                offsets: offsets_in(&self.depth, along),
                staging: staging_size(self.dot, block, width, quantized),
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
    fn shape(&self, variant: Variant, left: Option<&Left>, right: &Right) -> Shape {
        let columns = if variant.narrow {
            self.columns % self.width
        } else {
            self.width
        };
        let [mut a, out, addend] = self
            .row_views
            .each_ref()
            .map(|view| self.rows.within(view, variant.short_rows));
        if let Some(left) = left {
            let dense = View::whole(0, &a.shape);
            a = a.with_axes(
                dense
                    .axes()
                    .map(|(size, stride)| (size, stride * left.strides()[0] as isize)),
            );
        }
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
        if let Some(left) = left {
            let dense = match self.dot {
                Dot::Floats => View::whole(0, &a.shape),
                dot => View::whole(0, &[dot.words(a.size())]),
            };
            a = a.with_axes(
                dense
                    .axes()
                    .map(|(size, stride)| (size, stride * left.strides()[1] as isize)),
            );
        }
        if !matches!(right, Right::InPlace) {
            let panel = View::whole(
                0,
                &[&a.shape[..], &[columns.next_multiple_of(self.lanes)]].concat(),
            );
            b = part(&panel, 0, a.shape.len());
        }
        // Trailers are found by the strides, which a single word would lose.
        if self.dot == Dot::Floats {
            join_axes([&mut a, &mut b]);
        }
        let depth_axis =
            |index: usize| axis(a.shape[index], [a.strides[index], b.strides[index], 0, 0]);
        Shape {
            rows,
            depth: (0..a.shape.len()).map(depth_axis).collect(),
            columns,
            dot: self.dot,
        }
    }
}

impl Product {
    /// `storage` is that of `b`.
    pub fn new(
        step: rewrites::Product,
        storage: &Storage,
        encoded: Option<&WeightSpec>,
        routines: &mut Routines,
    ) -> Self {
        let blocks = Blocks::new(&step, encoded, routines);
        let left = blocks.left(part(&step.a, 0, step.batch_axes).size() == 1);
        let right = blocks.right(step.prepacked, storage);
        let (a, b, out, batch_axes, epilogue) =
            (step.a, step.b, step.out, step.batch_axes, step.epilogue);

        let (mut tiles, mut tile_of) = (Vec::new(), [u8::MAX; Variant::COUNT]);
        for variant in blocks.variants(out.shape[0]) {
            if tile_of[variant.index()] == u8::MAX {
                let (shape, mut ending) = (
                    blocks.shape(variant, left.as_deref(), &right),
                    Ending::of(&epilogue),
                );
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
            dot,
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
            left,
            dot,
            right,
            rows,
            depth,
            columns,
            width,
            block_panels,
        }
    }
}
