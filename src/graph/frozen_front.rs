//! Cuts a graph after the layers whose outputs are the same in every epoch, so that they can be kept.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::coupling::{Samples, samples_in};
use crate::ir::{Builder, Graph, Id, Op, ParamRef};
use crate::weights::{WeightSpec, changing_weights};

/// Any batch above 1 shows which ops mix samples.
const PROBE_ROWS: usize = 2;

/// The layers that compute each sample's values from that sample and frozen weights alone.
///
/// The cut is made between layers, so it gives the same values at every batch size.
pub struct FrozenFront {
    layers: HashSet<String>,
    /// For each value that crosses the cut, its size for one sample.
    pub sample_sizes: Vec<usize>,
}

/// The outputs of `front` are the inputs of `rest`. They include the labels.
pub struct Halves {
    pub front: Graph,
    pub rest: Graph,
}

impl FrozenFront {
    /// `None` unless the front does a quarter of the forward work, and more than reading its
    /// outputs would cost, at `flops_per_value`.
    pub fn find(
        lower: &dyn Fn(usize) -> Result<Graph>,
        specs: &[WeightSpec],
        flops_per_value: u64,
    ) -> Result<Option<Self>> {
        let graph = lower(PROBE_ROWS)?;
        let layers = frozen_layers(&graph, specs);
        let (in_front, cut) = cut(&graph, &layers);
        let flops = |(id, _)| graph.flops(id);
        let front_flops: u64 = graph
            .iter()
            .filter(|(id, _)| in_front[id.0])
            .map(flops)
            .sum();
        let all_flops: u64 = graph.iter().map(flops).sum();
        let values: usize = cut.iter().map(|&id| graph[id].size()).sum();
        let pays = front_flops >= (all_flops / 4).max(flops_per_value * values as u64);
        let sample_sizes = cut
            .iter()
            .map(|&id| graph[id].size() / PROBE_ROWS)
            .collect();
        Ok(pays.then_some(Self {
            layers,
            sample_sizes,
        }))
    }

    /// Cuts the model's graph for that many rows.
    pub fn split(&self, graph: &Graph, rows: usize) -> Result<Halves> {
        let (in_front, cut) = cut(graph, &self.layers);
        let sizes = cut.iter().map(|&id| graph[id].size());
        ensure!(
            sizes.eq(self.sample_sizes.iter().map(|size| size * rows)),
            "the frozen layers give other values for a batch of {rows}, so they cannot be cached"
        );
        let mut builder = Builder::like(graph);
        let mut new = vec![None; graph.nodes.len()];
        for (slot, &id) in cut.iter().enumerate() {
            builder.resume_layer(graph[id].layer);
            new[id.0] = Some(builder.input(slot, &graph[id].shape)?);
        }
        let in_rest =
            |new: &[Option<Id>], id: &Id| new[id.0].expect("the cut holds all that the rest reads");
        for (id, node) in graph.iter().filter(|(id, _)| !in_front[id.0]) {
            builder.resume_layer(node.layer);
            let inputs: Vec<_> = node
                .inputs
                .iter()
                .map(|input| in_rest(&new, input))
                .collect();
            new[id.0] = Some(builder.copy(node, &inputs)?);
        }
        let rest = builder.finish_as(graph.renumbered(|id| in_rest(&new, &id)));
        let front = Builder::continuing(graph.clone()).finish(cut, Vec::new());
        Ok(Halves { front, rest })
    }
}

/// The layers that have no changing value.
fn frozen_layers(graph: &Graph, specs: &[WeightSpec]) -> HashSet<String> {
    let changing = changing_weights(specs.iter());
    let updated: HashSet<_> = graph
        .updates
        .iter()
        .map(|(param, _)| param.weight)
        .collect();
    let mut layers: HashSet<_> = graph.layers.iter().cloned().collect();
    let mut changes: Vec<bool> = Vec::new();
    for ((id, node), samples) in graph.iter().zip(samples_in(graph)) {
        let is_changing = match node.op {
            Op::Random(_) => true,
            Op::Attention(attention) if attention.dropout.is_some() => true,
            Op::Param(ParamRef { weight, .. }) => {
                updated.contains(&weight) || changing.contains(&*specs[weight].name)
            }
            _ => samples > Samples::Leading || node.inputs.iter().any(|input| changes[input.0]),
        };
        if is_changing {
            layers.remove(graph.layer_name(id));
        }
        changes.push(is_changing);
    }
    layers
}

/// Which nodes the front computes from the inputs, and those of them that the rest reads. Values
/// that do not depend on an input are left to both halves.
fn cut(graph: &Graph, layers: &HashSet<String>) -> (Vec<bool>, Vec<Id>) {
    let mut in_front = vec![false; graph.nodes.len()];
    let mut in_rest = in_front.clone();
    let mut crosses = in_front.clone();
    for (id, node) in graph.iter() {
        let reads = |side: &[bool]| node.inputs.iter().any(|input| side[input.0]);
        let frozen = layers.contains(graph.layer_name(id)) && !reads(&in_rest);
        in_front[id.0] = matches!(node.op, Op::Input(_)) || frozen && reads(&in_front);
        in_rest[id.0] = !in_front[id.0] && !frozen;
        if in_rest[id.0] {
            node.inputs.iter().for_each(|input| crosses[input.0] = true);
        }
    }
    graph.results().for_each(|id| crosses[id.0] = true);
    let cut = graph
        .iter()
        .map(|(id, _)| id)
        .filter(|id| in_front[id.0] && crosses[id.0])
        .collect();
    (in_front, cut)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::Reduction;
    use crate::weights::{Initializer, Role};

    /// Three dense layers and a loss. `middle` adds to the second.
    fn model(rows: usize, middle: fn(&mut Builder, Id) -> Result<Id>) -> Result<Graph> {
        let mut builder = Builder::new();
        builder.set_layer("input");
        let mut x = builder.input(0, &[rows, WIDTHS[0]])?;
        let label = builder.input(1, &[rows, WIDTHS[3]])?;
        for layer in 0..3 {
            builder.set_layer(&format!("dense{layer}"));
            let weight = builder.param(layer, &WIDTHS[layer..layer + 2])?;
            x = builder.matmul(x, weight)?;
            if layer == 1 {
                x = middle(&mut builder, x)?;
            }
        }
        builder.set_layer("loss");
        let error = builder.sub(x, label)?;
        let loss = builder.sum_all(error)?;
        Ok(builder.finish(vec![loss], Vec::new()))
    }

    const WIDTHS: [usize; 4] = [100, 20, 10, 2];

    fn front(
        trainable: [bool; 3],
        middle: fn(&mut Builder, Id) -> Result<Id>,
    ) -> Option<FrozenFront> {
        let specs = [0, 1, 2].map(|layer| WeightSpec {
            trainable: trainable[layer],
            ..WeightSpec::new(
                format!("dense{layer}/weight"),
                &WIDTHS[layer..layer + 2],
                Role::Kernel,
                Initializer::Ones,
            )
        });
        FrozenFront::find(&|rows| model(rows, middle), &specs, 64).unwrap()
    }

    #[test]
    fn the_cut_comes_before_training_randomness_and_batch_statistics() {
        let sizes = |front: Option<FrozenFront>| front.map(|front| front.sample_sizes);
        let head_only = [false, false, true];
        assert_eq!(sizes(front(head_only, |_, x| Ok(x))), Some(vec![2, 10]));
        assert_eq!(
            sizes(front([false, true, false], |_, x| Ok(x))),
            Some(vec![2, 20])
        );
        assert_eq!(sizes(front([true, false, false], |_, x| Ok(x))), None);
        let noisy = front(head_only, |builder, x| {
            let noise = builder.random(&[PROBE_ROWS, 10])?;
            builder.mul(x, noise)
        });
        assert_eq!(sizes(noisy), Some(vec![2, 20]));
        let centred = front(head_only, |builder, x| {
            let mean = builder.reduce(Reduction::Mean, x, &[0])?;
            builder.sub(x, mean)
        });
        assert_eq!(sizes(centred), Some(vec![2, 20]));
    }

    #[test]
    fn the_halves_meet_at_any_batch_size() {
        let frozen = front([false, false, true], |_, x| Ok(x)).unwrap();
        for rows in [1, 5] {
            let Halves { front, rest } = frozen
                .split(&model(rows, |_, x| Ok(x)).unwrap(), rows)
                .unwrap();
            let shapes = |graph: &Graph, ids: &[Id]| -> Vec<_> {
                ids.iter().map(|&id| graph[id].shape.clone()).collect()
            };
            assert_eq!(shapes(&front, &front.outputs), [[rows, 2], [rows, 10]]);
            assert_eq!(shapes(&rest, &rest.inputs()), [[rows, 2], [rows, 10]]);
            let products = |graph: &Graph| {
                graph
                    .nodes
                    .iter()
                    .filter(|node| node.op == Op::MatMul)
                    .count()
            };
            assert_eq!(
                (front.inputs().len(), products(&front), products(&rest)),
                (2, 2, 1)
            );
        }
    }
}
