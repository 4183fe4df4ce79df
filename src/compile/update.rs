//! The graphs of a training step: gradients, clipping, decay and the optimizer.

use anyhow::Result;

use super::autodiff::{differentiate, with_late_weights};
use super::decompose::to_differentiable_ops;
use super::reassociate::through_linear_layers;
use crate::ir::{Binary, Builder, Graph, Id, Op, ParamRef, Unary};
use crate::layers::Optimizer;
use crate::weights::WeightSpec;

/// The `ParamRef::slot` in which the parts of a split batch add up a weight's gradient. Each further
/// lane has the next slot.
pub const GRADIENT_SLOT: usize = usize::MAX / 2;

/// Every graph from here takes, after its data, the optimizer's scalars and then the loss scale.
/// Forward graphs have the outputs `[loss, objective]`.
pub struct Learner<'a> {
    pub optimizer: &'a Optimizer,
    pub weights: &'a [WeightSpec],
    /// Multiplies the objective by the loss scale, and adds an output that is not finite if a scaled
    /// gradient would overflow FP16.
    pub loss_scaling: bool,
}

impl Learner<'_> {
    /// A whole step. Its output is the loss.
    pub fn step(&self, forward: Graph) -> Result<Graph> {
        let (mut b, loss, objective, mut updater) = self.begin(forward)?;
        self.backward(
            &mut b,
            objective,
            updater.loss_scale,
            &mut |b, index, weight, gradient| updater.accept(b, index, weight, gradient),
        )?;
        updater.finish(b, vec![loss])
    }

    /// One part of a split batch: it stores its gradients in `GRADIENT_SLOT`, or `adds` them to what
    /// is there. Its output is its share of the loss.
    pub fn part(&self, forward: Graph, adds: bool) -> Result<Graph> {
        let (
            mut b,
            loss,
            objective,
            Updater {
                mut updates,
                loss_scale,
                ..
            },
        ) = self.begin(forward)?;
        self.backward(
            &mut b,
            objective,
            loss_scale,
            &mut |b, index, _, gradient| {
                let slot = ParamRef {
                    weight: index,
                    slot: GRADIENT_SLOT,
                };
                let so_far = b.apply(Op::Param(slot), &[], &self.weights[index].shape)?;
                updates.push((
                    slot,
                    if adds {
                        b.add(so_far, gradient)?
                    } else {
                        gradient
                    },
                ));
                Ok(())
            },
        )?;
        Ok(b.finish(vec![loss], updates))
    }

    /// The end of a split batch: it applies the gradients that `part` has summed in each lane.
    pub fn apply_sums(&self, part: &Graph, lanes: usize) -> Result<Graph> {
        let mut b = Builder::like(part);
        let mut updater = Updater::new(self, &mut b, Vec::new())?;
        for &(slot, sum) in &part.updates {
            b.resume_layer(part[sum].layer);
            let shape = &self.weights[slot.weight].shape;
            let (weight, mut gradient) = (
                b.param(slot.weight, shape)?,
                b.apply(Op::Param(slot), &[], shape)?,
            );
            for lane in 1..lanes {
                let sum = b.apply(
                    Op::Param(ParamRef {
                        slot: slot.slot + lane,
                        ..slot
                    }),
                    &[],
                    shape,
                )?;
                gradient = b.add(gradient, sum)?;
            }
            updater.accept(&mut b, slot.weight, weight, gradient)?;
        }
        updater.finish(b, Vec::new())
    }

    fn begin(&self, forward: Graph) -> Result<(Builder, Id, Id, Updater<'_>)> {
        let forward = with_late_weights(through_linear_layers(&to_differentiable_ops(&forward)?)?);
        let (loss, objective, updates) = (
            forward.outputs[0],
            forward.outputs[1],
            forward.updates.clone(),
        );
        let mut b = Builder::continuing(forward);
        let updater = Updater::new(self, &mut b, updates)?;
        Ok((b, loss, objective, updater))
    }

    fn backward(
        &self,
        b: &mut Builder,
        objective: Id,
        loss_scale: Id,
        deliver: &mut dyn FnMut(&mut Builder, usize, Id, Id) -> Result<()>,
    ) -> Result<()> {
        let seed = if self.loss_scaling {
            loss_scale
        } else {
            b.scalar(1.0)
        };
        differentiate(
            b,
            objective,
            seed,
            &|index| self.weights[index].trainable,
            deliver,
        )
    }
}

struct Updater<'a> {
    learner: &'a Learner<'a>,
    scalars: Vec<Id>,
    loss_scale: Id,
    updates: Vec<(ParamRef, Id)>,
    /// The index, node and gradient of each weight that must wait for all the gradients.
    waiting: Vec<(usize, Id, Id)>,
    /// The sum of the squares of the gradients that are clipped.
    squares: Id,
    /// 0, or NaN once a gradient has overflowed.
    overflow: Id,
}

impl<'a> Updater<'a> {
    fn new(learner: &'a Learner, b: &mut Builder, updates: Vec<(ParamRef, Id)>) -> Result<Self> {
        let first = b.graph().inputs().len();
        let end = first + learner.optimizer.scalars(0).len();
        let scalars = (first..end)
            .map(|slot| b.input(slot, &[]))
            .collect::<Result<_>>()?;
        let zero = b.scalar(0.0);
        Ok(Self {
            learner,
            scalars,
            loss_scale: b.input(end, &[])?,
            updates,
            waiting: Vec::new(),
            squares: zero,
            overflow: zero,
        })
    }

    fn accept(&mut self, b: &mut Builder, index: usize, weight: Id, gradient: Id) -> Result<()> {
        let clipped = self.learner.weights[index].clip.is_some();
        if !clipped && !self.learner.loss_scaling {
            return self.apply(b, index, weight, gradient);
        }
        if self.learner.loss_scaling {
            // Whatever FP16 cannot hold becomes infinite, and infinity times 0 is NaN.
            let stretched = b.scale(gradient, f32::MAX / half::f16::MAX.to_f32())?;
            let flags = b.scale(stretched, 0.0)?;
            let flag = b.sum_all(flags)?;
            self.overflow = b.add(self.overflow, flag)?;
        }
        if clipped {
            let square = b.mul(gradient, gradient)?;
            let sum = b.sum_all(square)?;
            self.squares = b.add(self.squares, sum)?;
        }
        self.waiting.push((index, weight, gradient));
        Ok(())
    }

    fn finish(mut self, mut b: Builder, mut outputs: Vec<Id>) -> Result<Graph> {
        let one = b.scalar(1.0);
        let mut unscale = one;
        if self.learner.loss_scaling {
            outputs.push(self.overflow);
            unscale = b.div(one, self.loss_scale)?;
        }
        let scaled_norm = b.unary(Unary::Sqrt, self.squares)?;
        let norm = b.mul(scaled_norm, unscale)?;
        let norm = b.offset(norm, 1e-6)?;
        for (index, weight, gradient) in std::mem::take(&mut self.waiting) {
            b.resume_layer(b.graph()[weight].layer);
            let mut factor = unscale;
            if let Some(limit) = self.learner.weights[index].clip {
                let limit = b.scalar(limit);
                let ratio = b.div(limit, norm)?;
                let shrink = b.binary(Binary::Min, one, ratio)?;
                factor = b.mul(factor, shrink)?;
            }
            let gradient = b.mul(gradient, factor)?;
            self.apply(&mut b, index, weight, gradient)?;
        }
        Ok(b.finish(outputs, self.updates))
    }

    fn apply(&mut self, b: &mut Builder, index: usize, weight: Id, mut gradient: Id) -> Result<()> {
        let (spec, optimizer) = (&self.learner.weights[index], self.learner.optimizer);
        if spec.l2 + spec.decay != 0.0 {
            let pull = b.scale(weight, spec.l2 + spec.decay)?;
            gradient = b.add(gradient, pull)?;
        }
        let slots = (0..=optimizer.state_names().len()).map(|slot| ParamRef {
            weight: index,
            slot,
        });
        let state = slots
            .clone()
            .skip(1)
            .map(|slot| b.apply(Op::Param(slot), &[], &spec.shape))
            .collect::<Result<Vec<_>>>()?;
        let (weight, state) =
            optimizer.update(b, weight, gradient, &state, &self.scalars, spec.rate_factor)?;
        self.updates
            .extend(slots.zip([weight].into_iter().chain(state)));
        Ok(())
    }
}
