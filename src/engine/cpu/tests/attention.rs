//! Attention in tiles.

use anyhow::Result;

use super::{best_setup, instruction_sets, setup_for};
use crate::engine::cpu::tuning::TARGET;
use crate::engine::strategy::Strategy;
use crate::engine::target::Target;
use crate::engine::tests::harness::{Case, Net, Setup, optimizer};
use crate::engine::tests::promises::{assert_same_gradients, momentum};
use crate::graph::{Looping, Tiles, to_differentiable_ops};
use crate::ir::{Attention, Dropout, Id, Op, Scalar};

const TILES: Tiles = Tiles {
    queries: 3,
    most_untiled_keys: 0,
};

fn in_small_tiles() -> Vec<Setup> {
    let target = Target {
        looping: Looping::Runs {
            tiles: TILES,
            hoisted_depth: Some(0),
        },
        ..TARGET
    };
    instruction_sets()
        .into_iter()
        .map(|isa| setup_for(isa, 2, target))
        .collect()
}

fn operands(net: &mut Net, [heads, groups, queries, keys]: [usize; 4]) -> Result<Vec<Id>> {
    let shapes = [[heads, queries, 4], [groups, keys, 4], [groups, keys, 7]];
    shapes.iter().map(|shape| net.probe(shape)).collect()
}

#[test]
fn tiles_give_what_the_whole_does() {
    for (sizes, sight, mask) in [
        ([4, 2, 7, 5], None, Some([4, 7, 5])),
        ([3, 3, 6, 9], None, Some([1, 1, 9])),
        ([2, 1, 31, 31], Some(usize::MAX), None),
        ([6, 2, 10, 10], Some(4), Some([1, 10, 10])),
        ([1, 1, 4, 4], Some(1), None),
    ] {
        let build = |net: &mut Net| {
            let mut operands = operands(net, sizes)?;
            operands.extend(mask.map(|shape| net.probe(&shape)).transpose()?);
            let floor = mask.map(|_| Scalar(-0.3));
            let attention = Attention {
                sight,
                floor,
                ..Attention::plain(0.7)
            };
            net.b.apply(Op::Attention(attention), &operands, &[])
        };
        Case::new(
            &format!("{sizes:?} with a sight of {sight:?}"),
            1,
            2,
            &build,
        )
        .check(&in_small_tiles());
    }
}

fn with_dropout(net: &mut Net) -> Attention {
    let dropout = Dropout {
        rate: Scalar(0.4),
        stream: net.b.next_stream(),
        samples: net.rows,
    };
    Attention {
        dropout: Some(dropout),
        ..Attention::plain(0.7)
    }
}

#[test]
fn both_passes_drop_the_same_weights_however_the_batch_is_split() {
    let build = |net: &mut Net| {
        let (operands, attention) = (operands(net, [4, 2, 7, 5])?, with_dropout(net));
        TILES.attend(&mut net.b, attention, &operands)
    };
    let case = Case::new("dropout in tiles", 1, 4, &build);
    case.check(&[best_setup(2)]);
    let mut split = best_setup(2);
    split.strategy = Strategy::splits(4).nth(1);
    let [whole, split] = [best_setup(2), split].map(|it| case.step(&momentum(), &it).unwrap().1);
    assert_same_gradients(&split, &whole, 1e-5);
}

#[test]
fn each_tile_draws_anew() {
    let build = |net: &mut Net| {
        let (same, attention) = (net.b.filled(0.0, &[1, 2, 6, 1])?, with_dropout(net));
        let (keys, values) = (
            net.b.filled(0.0, &[1, 2, 40, 1])?,
            net.weight(&[1, 2, 40, 1])?,
        );
        let values = net.b.slice(values, 1, 0, 1)?;
        let values = net.b.broadcast(values, &[1, 2, 40, 1])?;
        TILES.attend(&mut net.b, attention, &[same, keys, values])
    };
    let mut results = Case::new("equal queries", 1, 1, &build).outputs(&best_setup(1));
    results.sort_by(f32::total_cmp);
    results.dedup();
    assert_eq!(results.len(), 12);
}

#[test]
fn memory_grows_with_the_length_and_code_does_not() {
    let cost = |tokens: usize| {
        let build = |net: &mut Net| {
            let operands = operands(net, [2, 2, tokens, tokens])?;
            let attention = Attention {
                sight: Some(usize::MAX),
                ..Attention::plain(1.0)
            };
            net.b.apply(Op::Attention(attention), &operands, &[])
        };
        let case = Case::new("long", 1, 1, &build);
        let nodes = to_differentiable_ops(&case.lower(1).unwrap().0, TARGET.looping)
            .unwrap()
            .nodes
            .len();
        let memory = case
            .training(&optimizer(&[("type", "sgd")]), &best_setup(2))
            .unwrap()
            .demand
            .actual;
        (nodes, memory.activations + memory.scratch)
    };
    let (short, long) = (cost(512), cost(4096));
    assert_eq!(short.0, long.0);
    assert!(long.1 <= 9 * short.1, "{short:?} {long:?}");
}
