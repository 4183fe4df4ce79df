//! Which kernel takes each product, gather and pooling.

use anyhow::{Result, bail};

use super::kernel::{Emitter, Indices, Kernel, Pool, Spread};
use super::product::Product;
use crate::graph::Chain;
use crate::ir::{Id, Op, Pooling, Window};
use crate::program::{Gather, Kernels};

pub struct Choice;

impl Kernels<Kernel> for Choice {
    fn product(&mut self, emitter: &mut Emitter, chain: &Chain) -> Result<()> {
        let (node, epilogue) = (&emitter.graph[chain.product], emitter.epilogue(chain));
        let [a, b] = [0, 1].map(|operand| emitter.raw_view(node.inputs[operand]));
        let out = emitter.destination(chain.result);
        let product = match node.op {
            Op::MatMul => Product::of_matrices(a, b, out),
            Op::Conv { ref window, groups } => Product::of_convolution([a, b, out], window, groups),
            Op::ConvTranspose { ref window, groups } => {
                Product::of_transposed([a, b, out], window, groups)
            }
            Op::ConvFilterGrad { ref window, groups } => {
                Product::of_filter_gradient([a, b, out], window, groups)
            }
            _ => bail!("{} is not a product", node.op.name()),
        };
        emitter.push(Kernel::Product(
            Product {
                epilogue,
                ..product
            }
            .into(),
        ));
        Ok(())
    }

    fn single(&mut self, emitter: &mut Emitter, id: Id) -> Result<()> {
        let node = &emitter.graph[id];
        let kernel = match node.op {
            Op::Gather { axis, batch_axes } => {
                let gather = emitter.gather(id, axis, batch_axes)?;
                let limit = gather.data.shape[2];
                let known = emitter.graph.constant(node.inputs[1]);
                if !known
                    .is_some_and(|all| all.iter().all(|index| (0.0..limit as f32).contains(index)))
                {
                    let (values, per_sample) = (gather.indices.clone(), gather.indices_per_sample);
                    emitter.push(Kernel::CheckIndices(Indices {
                        values,
                        limit,
                        per_sample,
                    }));
                }
                Kernel::Gather(gather)
            }
            Op::ScatterAdd { axis, batch_axes } => {
                let scatter = emitter.gather(id, axis, batch_axes)?;
                emitter.copy(&scatter.data, &scatter.out);
                Kernel::Gather(Gather {
                    data: scatter.out.clone(),
                    ..scatter
                })
            }
            Op::Pool { kind, window } => {
                let (image, out) = (emitter.view(node.inputs[0]), emitter.destination(id));
                Kernel::Pool(Pool {
                    kind,
                    window,
                    image,
                    gives_winners: false,
                    out,
                })
            }
            Op::PoolGrad { kind, window } => Kernel::Spread(spread(emitter, id, kind, window)),
            _ => bail!("there is no kernel for {}", node.op.name()),
        };
        emitter.push(kernel);
        Ok(())
    }
}

/// A window's winner is found once, and not by each of its pixels.
fn spread(emitter: &mut Emitter, id: Id, kind: Pooling, window: Window) -> Spread {
    let inputs = &emitter.graph[id].inputs;
    let gradient = emitter.view(inputs[1]);
    let winners = (kind == Pooling::Max).then(|| {
        let (image, out) = (
            emitter.view(inputs[0]),
            emitter.program.allocate(&gradient.shape),
        );
        emitter.push(Kernel::Pool(Pool {
            kind,
            window,
            image,
            gives_winners: true,
            out: out.clone(),
        }));
        out
    });
    Spread {
        window,
        gradient,
        winners,
        out: emitter.destination(id),
    }
}
