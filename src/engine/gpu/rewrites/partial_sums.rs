//! Gives the device enough to do at once: chooses each product's tile, and cuts long sums into parts that
//! a second step adds in order. No float is ever added atomically, so the bits repeat.

use std::collections::BTreeMap;
use std::mem::{replace, take};

use super::kernel::{Kernel, Program, Step};
use super::product::{Group, Product};
use super::sums::{Sums, kept_axes};
use crate::engine::gpu::limits::Limits;
use crate::engine::gpu::tuning::{
    GLOBAL_READ_COST, LEAST_CUT_DEPTH, LEAST_PART_DEPTH, MOST_PRODUCT_PARTS, MOST_TERMS,
    PART_TERMS, SHARED_READ_COST, TILES, Tile,
};
use crate::ir::{Binary, Reduction};
use crate::program::{Map, Operand};

/// A step for each set of axes that a fused step reduces over. The last one stores, so that it may
/// overwrite what they all read.
pub fn separate_sums(program: &mut Program) {
    for Step { kernel, layer } in take(&mut program.steps) {
        let mut push = |kernel| program.steps.push(Step { kernel, layer });
        let mut map = match kernel {
            Kernel::Map(map) if !map.reductions.is_empty() => map,
            other => {
                push(other);
                continue;
            }
        };
        let (mut sets, mut stores) = (BTreeMap::<_, Vec<_>>::new(), take(&mut map.stores));
        for reduction in take(&mut map.reductions) {
            sets.entry(kept_axes(&reduction.2))
                .or_default()
                .push(reduction);
        }
        while let Some((_, reductions)) = sets.pop_first() {
            let stores = if sets.is_empty() {
                take(&mut stores)
            } else {
                Vec::new()
            };
            push(Kernel::Sums(Sums::new(Map {
                stores,
                reductions,
                ..map.clone()
            })));
        }
    }
}

pub fn fill_the_device(program: &mut Program, limits: &Limits) {
    for mut step in take(&mut program.steps) {
        let second = match &mut step.kernel {
            Kernel::Product(product) => cut_product(program, product, limits),
            Kernel::Sums(sums) => cut_sums(program, sums, limits),
            _ => None,
        };
        let layer = step.layer;
        program.steps.push(step);
        program
            .steps
            .extend(second.map(|kernel| Step { kernel, layer }));
    }
}

fn cut_product(program: &mut Program, product: &mut Product, limits: &Limits) -> Option<Kernel> {
    let tiles = TILES
        .into_iter()
        .filter(|tile| tile.threads() <= limits.threads);
    let ways = tiles
        .map(Some)
        .chain([None])
        .map(|tile| (tile, estimate(product, tile, limits)));
    let (tile, (_, parts)) = ways.min_by(|(_, (a, _)), (_, (b, _))| a.total_cmp(b))?;
    product.tile = tile;
    if parts == 1 {
        return None;
    }
    let partial = program.allocate(&[&[parts], &product.out.view.shape[..]].concat());
    let mut map = Map::default();
    let sum = map.combine_slices(Binary::Add, &partial);
    map.finish_product(
        sum,
        &take(&mut product.epilogue),
        &replace(&mut product.out.view, partial),
    );
    product
        .out
        .indices
        .insert(0, product.axes.add(Group::Part, parts));
    Some(Kernel::Map(map))
}

/// The time that the product takes with this tile, in no unit, and the parts that it is then cut into.
fn estimate(product: &Product, tile: Option<Tile>, limits: &Limits) -> (f64, usize) {
    let [batch, rows, columns, depth] = [Group::Batch, Group::Rows, Group::Columns, Group::Depth]
        .map(|group| product.axes.size(group));
    // `each` is one thread's work for one value of the depth.
    let (threads, each) = match tile {
        None => (batch * rows * columns, 1 + 2 * GLOBAL_READ_COST),
        Some(
            tile @ Tile {
                size: [height, width],
                block: [block_rows, block_columns],
                ..
            },
        ) => (
            batch * rows.div_ceil(height) * columns.div_ceil(width) * tile.threads(),
            block_rows * block_columns
                + SHARED_READ_COST * (block_rows + block_columns)
                + GLOBAL_READ_COST * (height + width) / tile.threads(),
        ),
    };
    let most_parts = if depth < LEAST_CUT_DEPTH {
        1
    } else {
        (depth / LEAST_PART_DEPTH).min(MOST_PRODUCT_PARTS)
    };
    let parts = limits.busy_threads.div_ceil(threads).min(most_parts);
    let length = depth
        .div_ceil(parts)
        .next_multiple_of(tile.map_or(1, |tile| tile.depth));
    (
        (threads * parts).max(limits.busy_threads) as f64 * length as f64 * each as f64,
        parts,
    )
}

fn cut_sums(program: &mut Program, sums: &mut Sums, limits: &Limits) -> Option<Kernel> {
    let (each, threads) = (
        sums.terms.div_ceil(sums.lanes),
        sums.groups() * sums.width * sums.lanes,
    );
    let parts = (each / PART_TERMS).min(limits.busy_threads.div_ceil(threads));
    if each <= MOST_TERMS || parts < 2 {
        return None;
    }
    sums.parts = parts;
    let kept_shape = sums
        .map
        .shape()
        .iter()
        .zip(&sums.is_kept)
        .map(|(&size, &kept)| if kept { size } else { 1 });
    let shape = Vec::from_iter([parts].into_iter().chain(kept_shape));
    let mut second = Map::default();
    for index in 0..sums.map.reductions.len() {
        let (_, kind, out) = sums.map.reductions[index].clone();
        let partial = program.allocate(&shape);
        let total = out.with_axes([(parts, 0)].into_iter().chain(sums.axes(&out, true)));
        second.operands.push(partial.squeezed());
        // Each part of a mean is already divided by the whole count.
        let kind = if kind == Reduction::Max {
            kind
        } else {
            Reduction::Sum
        };
        second.reductions.push((Operand::Read(index), kind, total));
        sums.map.reductions[index].2 = partial.broadcast(&[&[parts], &out.shape[..]].concat());
    }
    Some(Kernel::Sums(Sums::new(second)))
}
