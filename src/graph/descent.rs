//! The graphs of a training step: gradients, clipping, decay and the optimizer.

use anyhow::{Context, Result};

use super::autodiff::{Backward, with_late_weights};
use super::decompose::{Looping, to_differentiable_ops};
use super::reassociate::through_linear_layers;
use super::touched_rows::Gradient;
use super::watch::Watch;
use crate::ir::{Binary, Builder, Graph, Id, Knob, Op, ParamRef, Part, Scoring, Unary};
use crate::layers::Optimizer;
use crate::weights::{Role, WeightSpec};

/// Gradients go to the other ranks in bundles of up to so many floats, since each exchange has to wait.
const BUNDLE: usize = 4 << 20;

/// Turns forward graphs, which have a loss and an objective, into graphs that train.
#[derive(Clone, Copy)]
pub struct Descent<'a> {
    pub optimizer: &'a Optimizer,
    pub weights: &'a [WeightSpec],
    /// Multiplies the objective by the loss scale, and looks for gradients that overflow FP16.
    pub loss_scaling: bool,
    /// Products with fewer rows are too thin to be efficient one at a time.
    pub thin_rows: usize,
    pub looping: Looping,
    /// Other ranks hold the rest of the batch.
    pub over_ranks: bool,
}

impl Descent<'_> {
    /// For a batch that is not split.
    pub fn whole(&self, forward: Graph, watch: &Watch) -> Result<Graph> {
        let mut updater = self.backward(forward, self.over_ranks, watch, Updater::offer)?;
        updater.apply_waiting()?;
        Ok(watch.graph("gradients", updater.finish()))
    }

    /// One part of a split batch, with its share of the loss. It stores its gradients in its track's
    /// sums, or `adds` them to what is there.
    pub fn part(&self, forward: Graph, adds: bool, watch: &Watch) -> Result<Graph> {
        let updater =
            self.backward(forward, false, watch, |updater, weight, _, mut gradient| {
                // The engine gives a part the sums of its own track alone.
                let (sum, so_far) = updater.stored(weight, Part::GradientSum(0))?;
                if adds {
                    gradient = updater.b.add(so_far, gradient)?;
                }
                updater.updates.push((sum, gradient));
                Ok(())
            })?;
        Ok(watch.graph("gradients", updater.finish()))
    }

    /// The end of a split batch: it applies the gradients that `part` has summed in each track.
    pub fn apply_sums(&self, part: &Graph, tracks: usize) -> Result<Graph> {
        let mut updater = Updater::new(self, Builder::like(part));
        for &(ParamRef { weight, .. }, sum) in &part.updates {
            updater.b.resume_layer(part[sum].layer);
            let (_, values) = updater.stored(weight, Part::Values)?;
            let (_, mut gradient) = updater.stored(weight, Part::GradientSum(0))?;
            for track in 1..tracks {
                let (_, sum) = updater.stored(weight, Part::GradientSum(track))?;
                gradient = updater.b.add(gradient, sum)?;
            }
            updater.offer(weight, values, gradient)?;
        }
        updater.apply_waiting()?;
        Ok(updater.finish())
    }

    /// `deliver` gets each trainable weight's index, node and gradient. With `sums_loss`, the loss is that
    /// of all ranks, so that they all stop at one which is not finite.
    fn backward<'a>(
        &'a self,
        mut forward: Graph,
        sums_loss: bool,
        watch: &Watch,
        deliver: impl Fn(&mut Updater<'a>, usize, Id, Id) -> Result<()>,
    ) -> Result<Updater<'a>> {
        forward = watch.graph(
            "differentiable",
            to_differentiable_ops(&forward, self.looping)?,
        );
        forward = with_late_weights(through_linear_layers(&forward)?);
        forward = watch.graph("reassociate", forward);
        let (
            Scoring {
                loss, objective, ..
            },
            updates,
        ) = (forward.scoring.clone(), forward.updates.clone());
        let mut updater = Updater::new(self, Builder::continuing(forward));
        (updater.scoring.loss, updater.updates) = (loss, updates);
        if let Some(loss) = loss.filter(|_| sums_loss) {
            updater.b.resume_layer(updater.b.graph()[loss].layer);
            updater.scoring.loss = Some(updater.b.sum_over_ranks(loss)?);
        }
        let seed = match self.loss_scaling {
            true => updater.b.knob(Knob::LossScale),
            false => updater.b.scalar(1.0),
        };
        let objective = objective.context("internal error: the graph has no objective")?;
        let mut backward = Backward::new(
            updater.b.graph(),
            objective,
            seed,
            self.weights,
            self.thin_rows,
        );
        while let Some((index, weight, gradient)) = backward.next_weight(&mut updater.b)? {
            deliver(&mut updater, index, weight, gradient)?;
        }
        Ok(updater)
    }
}

struct Updater<'a> {
    descent: &'a Descent<'a>,
    b: Builder,
    scoring: Scoring<Id>,
    updates: Vec<(ParamRef, Id)>,
    /// The index, node and gradient of each weight that must wait for all the gradients.
    waiting: Vec<(usize, Id, Gradient)>,
    /// The same, of those whose gradients are of this rank alone.
    unshared: Vec<(usize, Id, Id)>,
    /// The sum of the squares of the gradients that are clipped.
    squares: Id,
}

impl<'a> Updater<'a> {
    fn new(descent: &'a Descent, mut b: Builder) -> Self {
        Self {
            descent,
            squares: b.scalar(0.0),
            b,
            scoring: Scoring::default(),
            updates: Vec::new(),
            waiting: Vec::new(),
            unshared: Vec::new(),
        }
    }

    fn stored(&mut self, weight: usize, part: Part) -> Result<(ParamRef, Id)> {
        let (param, shape) = (
            ParamRef { weight, part },
            &self.descent.weights[weight].shape,
        );
        Ok((param, self.b.apply(Op::Param(param), &[], shape)?))
    }

    fn offer(&mut self, index: usize, weight: Id, gradient: Id) -> Result<()> {
        if !self.descent.over_ranks {
            return self.accept(index, weight, gradient);
        }
        self.unshared.push((index, weight, gradient));
        Ok(())
    }

    /// Ranks may have different plans, so the bundles depend on nothing but the weights.
    fn share_gradients(&mut self) -> Result<()> {
        let (mut unshared, specs) = (std::mem::take(&mut self.unshared), self.descent.weights);
        unshared.sort();
        let mut rest = &unshared[..];
        while !rest.is_empty() {
            let mut floats = 0;
            let fitting = rest.iter().take_while(|(index, ..)| {
                floats += specs[*index].size();
                floats <= BUNDLE
            });
            let (bundle, later) = rest.split_at(fitting.count().max(1));
            self.b.resume_layer(self.b.graph()[bundle[0].1].layer);
            let flat = bundle
                .iter()
                .map(|&(index, _, gradient)| self.b.reshape(gradient, &[specs[index].size()]));
            let flat = flat.collect::<Result<Vec<_>>>()?;
            let own = self.b.concat(&flat, 0)?;
            let (sums, mut start) = (self.b.sum_over_ranks(own)?, 0);
            for &(index, weight, _) in bundle {
                self.b.resume_layer(self.b.graph()[weight].layer);
                let sum = self.b.slice(sums, 0, start, specs[index].size())?;
                let gradient = self.b.reshape(sum, &specs[index].shape)?;
                self.accept(index, weight, gradient)?;
                start += specs[index].size();
            }
            rest = later;
        }
        Ok(())
    }

    /// Whether the rows of this table that have no gradient stay as they are, and whether that needs saying.
    fn skips_rows(&self, index: usize) -> [bool; 2] {
        let (spec, optimizer) = (&self.descent.weights[index], self.descent.optimizer);
        let is_table = spec.role == Role::Table && spec.shape.len() == 2;
        let stays_anyway =
            optimizer.state_names().is_empty() && spec.update.l2 + spec.update.decay == 0.0;
        [
            is_table && (stays_anyway || optimizer.is_lazy()),
            is_table && !stays_anyway && optimizer.is_lazy(),
        ]
    }

    fn accept(&mut self, index: usize, weight: Id, whole: Id) -> Result<()> {
        let own = match self.skips_rows(index)[0] {
            true => Gradient::by_rows(&mut self.b, whole)?,
            false => Gradient::whole(whole),
        };
        let gradient = own.values;
        let (b, clipped) = (
            &mut self.b,
            self.descent.weights[index].update.clip.is_some(),
        );
        if !clipped && !self.descent.loss_scaling {
            return self.apply(index, weight, own);
        }
        if self.descent.loss_scaling {
            // By comparing, since a GPU's compiler may regroup a product that was meant to overflow.
            let [beyond, zero, infinity] =
                [half::f16::MAX.to_f32().next_up(), 0.0, f32::INFINITY].map(|it| b.scalar(it));
            let size = b.unary(Unary::Abs, gradient)?;
            let fits = b.binary(Binary::Less, size, beyond)?;
            let flags = b.select(fits, zero, infinity)?;
            let (flag, overflow) = (b.sum_all(flags)?, self.scoring.overflow);
            self.scoring.overflow = Some(overflow.map_or(Ok(flag), |sum| b.add(sum, flag))?);
        }
        if clipped {
            let square = b.mul(gradient, gradient)?;
            let sum = b.sum_all(square)?;
            self.squares = b.add(self.squares, sum)?;
        }
        self.waiting.push((index, weight, own));
        Ok(())
    }

    fn apply_waiting(&mut self) -> Result<()> {
        self.share_gradients()?;
        let b = &mut self.b;
        let (one, loss_scale) = (b.scalar(1.0), b.knob(Knob::LossScale));
        let unscale = match self.descent.loss_scaling {
            true => b.div(one, loss_scale)?,
            false => one,
        };
        let scaled_norm = b.unary(Unary::Sqrt, self.squares)?;
        let norm = b.mul(scaled_norm, unscale)?;
        let norm = b.offset(norm, 1e-6)?;
        for (index, weight, gradient) in std::mem::take(&mut self.waiting) {
            let (b, mut factor) = (&mut self.b, unscale);
            b.resume_layer(b.graph()[weight].layer);
            if let Some(limit) = self.descent.weights[index].update.clip {
                let limit = b.scalar(limit);
                let ratio = b.div(limit, norm)?;
                let shrink = b.binary(Binary::Min, one, ratio)?;
                factor = b.mul(factor, shrink)?;
            }
            let values = b.mul(gradient.values, factor)?;
            self.apply(index, weight, Gradient { values, ..gradient })?;
        }
        Ok(())
    }

    fn apply(&mut self, index: usize, weight: Id, own: Gradient) -> Result<()> {
        let (spec, optimizer) = (&self.descent.weights[index], self.descent.optimizer);
        let mut stored = vec![(ParamRef::values_of(index), weight)];
        for at in 0..optimizer.state_names().len() {
            stored.push(self.stored(index, Part::State(at))?);
        }
        let (is_partial, b) = (own.rows.is_some() || self.skips_rows(index)[1], &mut self.b);
        let old = stored.iter().map(|&(_, whole)| own.part_of(b, whole));
        let (old, mut gradient) = (old.collect::<Result<Vec<_>>>()?, own.values);
        if spec.update.l2 + spec.update.decay != 0.0 {
            let pull = b.scale(old[0], spec.update.l2 + spec.update.decay)?;
            gradient = b.add(gradient, pull)?;
        }
        let (weight, state) =
            optimizer.update(b, old[0], gradient, &old[1..], spec.update.rate_factor)?;
        for (((param, whole), old), mut new) in stored
            .into_iter()
            .zip(old)
            .zip([weight].into_iter().chain(state))
        {
            if is_partial {
                new = own.where_touched(b, [whole, old, new])?;
            }
            self.updates.push((param, new));
        }
        Ok(())
    }

    fn finish(self) -> Graph {
        let (scoring, updates) = (self.scoring, self.updates);
        self.b.finish_as(Graph {
            scoring,
            updates,
            ..Graph::default()
        })
    }
}
