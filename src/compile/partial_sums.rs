//! Cuts a long sum into partial sums, which threads can share. The cuts depend on shapes alone, so
//! that the bits do not depend on the threads.

use std::mem::{replace, take};

use super::contraction::winograd_tiles;
use super::program::Step;
use super::{Epilogue, Kernel, Map, Product, Program, View, Winograd};
use crate::ir::Binary;

const MOST_PARTS: usize = 8;

pub fn split_long_sums(program: &mut Program) {
    for mut step in take(&mut program.steps) {
        let parts = match &step.kernel {
            Kernel::Product(product) if !product.prepacked => parts_of_product(product),
            Kernel::Winograd(winograd) if winograd.filter_gradient => parts_of_gradient(winograd),
            _ => 1,
        };
        let layer = step.layer;
        let total = match &mut step.kernel {
            Kernel::Product(Product { out, epilogue, .. })
            | Kernel::Winograd(Winograd { out, epilogue, .. })
                if parts > 1 =>
            {
                Some(divert(program, parts, out, epilogue))
            }
            _ => None,
        };
        program.steps.push(step);
        program.steps.extend(total.map(|map| Step {
            kernel: Kernel::Map(map),
            layer,
        }));
    }
}

/// Points a product's result at `parts` partial sums. Returns the step that finishes them.
pub fn divert(program: &mut Program, parts: usize, out: &mut View, epilogue: &mut Epilogue) -> Map {
    let partial = program.allocate(&[&[parts], &out.shape[1..]].concat());
    let mut map = Map::default();
    let sum = map.combine_slices(Binary::Add, &partial);
    map.finish_product(sum, &take(epilogue), &replace(out, partial));
    map
}

fn parts_of_product(
    &Product {
        ref b,
        ref out,
        batch_axes,
        ..
    }: &Product,
) -> usize {
    let depth: usize = b.shape[batch_axes..b.shape.len() - 1].iter().product();
    if out.size() <= 1 << 15 && depth >= 2048 {
        // A small result of a long sum leaves threads nothing else to share.
        return 1 << (depth / 1024).min(MOST_PARTS).ilog2();
    }
    // Each half of a large `b` then stays with the core that also updates it.
    let b_dominates = b.has_dense_rows() && b.size() >= (4 * out.size()).max(1 << 16);
    if b_dominates && out.size() <= 1 << 17 {
        2
    } else {
        1
    }
}

fn parts_of_gradient(Winograd { other, out, .. }: &Winograd) -> usize {
    let blocks = out.shape[3].div_ceil(64) * out.shape[4].div_ceil(64);
    (MOST_PARTS / blocks)
        .min(winograd_tiles(&other.shape) / 64)
        .max(1)
}
