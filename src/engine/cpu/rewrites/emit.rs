//! Which kernel takes each product, gather, pooling and loop.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::contraction::{Factors, pack};
use super::kernel::{Emitter, Kernel};
use super::winograd::suits_winograd;
use crate::graph::Chain;
use crate::ir::{Graph, Id, Op};
use crate::program::{Kernels, View};

pub struct Choice {
    /// The matrices that enough products read to be worth packing once, with their packed copies so far.
    shared_matrices: HashMap<Id, Option<View>>,
    /// The nodes that read each loop.
    loop_results: HashMap<Id, Vec<Id>>,
}

impl Choice {
    pub fn new(graph: &Graph) -> Self {
        let mut readers = HashMap::new();
        for node in graph
            .nodes
            .iter()
            .filter(|node| node.op == Op::MatMul && graph[node.inputs[1]].shape.len() == 2)
        {
            *readers.entry(node.inputs[1]).or_insert(0) += 1;
        }
        let shared = readers.into_iter().filter(|&(_, count)| count > 2);
        let mut loop_results: HashMap<_, Vec<_>> = HashMap::new();
        for (id, node) in graph.iter() {
            if matches!(node.op, Op::Last(_) | Op::Stacked(_)) {
                loop_results.entry(node.inputs[0]).or_default().push(id);
            }
        }
        Self {
            shared_matrices: shared.map(|(id, _)| (id, None)).collect(),
            loop_results,
        }
    }

    pub fn has_packed(&mut self, matrix: Id, packed: View) {
        self.shared_matrices.insert(matrix, Some(packed));
    }
}

impl Kernels<Kernel> for Choice {
    fn product(&mut self, emitter: &mut Emitter, chain: &Chain) -> Result<()> {
        let node = &emitter.graph[chain.product];
        let (first, second) = (node.inputs[0], node.inputs[1]);
        let epilogue = emitter.epilogue(chain);
        let out = emitter.destination(chain.result);
        match node.op {
            Op::MatMul => {
                let (a, mut b) = (emitter.view(first), emitter.raw_view(second));
                let shared = self
                    .shared_matrices
                    .get_mut(&second)
                    .filter(|_| emitter.encoded_weight(&b).is_none());
                let prepacked = shared.is_some();
                if let Some(packed) = shared {
                    let pack_once = || {
                        let (packing, packed) = pack(&mut emitter.program, b.clone());
                        emitter.push(packing);
                        packed
                    };
                    b = packed.get_or_insert_with(pack_once).clone();
                }
                let factors = Factors {
                    batch_axes: b.shape.len() - 2,
                    a,
                    b,
                    prepacked,
                };
                emitter.contract(factors, &out, epilogue);
            }
            Op::Conv { window, .. }
            | Op::ConvTranspose { window, .. }
            | Op::ConvFilterGrad { window, .. }
                if suits_winograd(emitter.graph, node) =>
            {
                emitter.winograd(node, window, &out, &epilogue);
            }
            Op::Conv { window, groups }
            | Op::ConvTranspose { window, groups }
            | Op::ConvFilterGrad { window, groups } => {
                emitter.convolve(node, window, groups, &out, epilogue);
            }
            Op::PooledFilterGrad { window, pool } => {
                emitter.pooled_filter_gradient(node, [window, pool], &out, &epilogue)
            }
            _ => bail!("{} is not a product", node.op.name()),
        }
        Ok(())
    }

    fn single(&mut self, emitter: &mut Emitter, id: Id) -> Result<()> {
        match emitter.graph[id].op {
            // Recomputing may leave a loop with no reader.
            Op::Loop(ref looped) => {
                if let Some(readers) = self.loop_results.get(&id) {
                    emitter.looped(id, looped, readers)?;
                }
            }
            Op::Gather { axis, batch_axes } | Op::ScatterAdd { axis, batch_axes } => {
                let gather = emitter.gather(id, axis, batch_axes)?;
                emitter.push(Kernel::Gather(gather));
            }
            Op::FirstEqual { limit } => {
                let indices = emitter.view_that(emitter.graph[id].inputs[0], View::is_contiguous);
                let (seen, out) = (emitter.program.allocate(&[limit]), emitter.destination(id));
                emitter.push(Kernel::FirstEqual { indices, seen, out });
            }
            Op::Pool { kind, window } | Op::PoolGrad { kind, window } => {
                emitter.pool(id, kind, window)
            }
            ref op => bail!("there is no kernel for {}", op.name()),
        }
        Ok(())
    }
}
