//! Cuts a long sum into partial sums, which threads can share. The cuts depend on shapes alone, so
//! that the bits do not depend on the threads.

use std::mem::{replace, take};

use super::kernel::{Kernel, Product, Program, Step, Winograd};
use super::winograd::winograd_tiles;
use crate::engine::cpu::tuning::{
    CHANNEL_BLOCK, LARGE_OPERAND, LARGEST_HALVED_RESULT, LONGEST_SINGLE_BLOCK, MOST_PARTIAL_SUMS,
    PARTIAL_DEPTH, SMALL_RESULT,
};
use crate::ir::Binary;
use crate::program::{Epilogue, Map, View};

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
    if out.size() <= SMALL_RESULT && depth >= 2 * PARTIAL_DEPTH {
        return 1 << (depth / PARTIAL_DEPTH).min(MOST_PARTIAL_SUMS).ilog2();
    }

    let b_dominates = b.has_dense_rows() && b.size() >= (4 * out.size()).max(LARGE_OPERAND);
    if b_dominates && out.size() <= LARGEST_HALVED_RESULT {
        2
    } else {
        1
    }
}

fn parts_of_gradient(Winograd { other, out, .. }: &Winograd) -> usize {
    let blocks = out.shape[3].div_ceil(CHANNEL_BLOCK) * out.shape[4].div_ceil(CHANNEL_BLOCK);
    (MOST_PARTIAL_SUMS / blocks)
        .min(winograd_tiles(&other.shape) / LONGEST_SINGLE_BLOCK)
        .max(1)
}
