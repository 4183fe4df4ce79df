//! What a formula can see and do.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Error, Result, ensure};

use super::keys::DROPOUT;
use super::{ClassWeights, Declared, LayerType, Order, Shape, Tensor, spell};
use crate::config::{Key, Properties, Property};
use crate::diagnostic::Diagnostic;
use crate::formats::Backbones;
use crate::ir::{Binary, Builder, Dropout, Id, ParamRef, Scalar};
use crate::weights::TensorType;

/// The most values in a constant that a layer computes for itself: 256 MB.
const LARGEST_TABLE: usize = 1 << 26;

/// What a model is lowered for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// The outputs.
    Infer,
    /// As `Infer`, but under `quantize_aware` it leaves the rounding of activations to the file.
    Export,
    /// The loss, the outputs and the labels.
    Eval,
    /// The reported loss and the objective. The parts of a split batch add up to the whole.
    Train { batch: usize },
    /// As `Infer`, for one time step, with the recurrent state passed in and out.
    Streaming,
    /// The scores of the token after one sample's. The inputs go on with the tokens' positions, and with
    /// the keys and the values of each attention layer, which have `room` for all tokens so far, and zeros
    /// where the new ones go.
    Generate { room: usize },
}

#[derive(Clone)]
pub struct Layer {
    pub name: String,
    pub kind: &'static LayerType,
    /// Shared by the steps of an unrolled cell.
    pub keys: Arc<Properties>,
    pub shared_from: Option<String>,
    /// One more than the highest output that another layer reads.
    pub outputs_read: usize,
}

impl Layer {
    /// The name that its weights are filed under.
    pub fn owner(&self) -> &str {
        self.shared_from.as_deref().unwrap_or(&self.name)
    }
}

/// The `[Model]` keys that bear on layers.
pub struct ModelOptions<'a> {
    pub keys: &'a Properties,
    pub weight_type: TensorType,
    pub activation_type: TensorType,
    pub class_weights: &'a ClassWeights,
    pub shares_by_name: bool,
    /// The `quantize_aware` key.
    pub rounds: bool,
    pub backbones: &'a Backbones,
}

/// What formulas leave behind, beside their outputs.
#[derive(Default)]
pub struct Effects {
    pub weights: Declared,
    /// The latest value of each statistic that has changed.
    pub updates: BTreeMap<ParamRef, Id>,
    /// Each regularized weight, with its constant summed over the layers that use it.
    pub penalties: BTreeMap<Id, f32>,
    /// In training, the members `[rows, members, W]` of each mean of an ensemble.
    pub members: BTreeMap<Id, Id>,
    pub reported_losses: Vec<Id>,
    pub objectives: Vec<Id>,
    /// In `Mode::Streaming` and `Mode::Generate`, each state's name and next value.
    pub states: Vec<(String, Id)>,
    /// The input slot of the first label or state.
    pub first_extra_slot: usize,
    /// The labels that come as a class for each row.
    pub class_labels: Vec<usize>,
}

pub struct Context<'a> {
    pub ops: &'a mut Builder,
    pub layer: &'a Layer,
    pub keys: &'a Properties,
    pub model: &'a ModelOptions<'a>,
    pub mode: Mode,
    /// The length of every tensor's first axis.
    pub rows: usize,
    /// Under `distribute`, how many of those belong to one sample.
    pub rows_per_sample: usize,
    /// Which of the model's labels is this layer's.
    pub label: Option<usize>,
    pub effects: &'a mut Effects,
}

impl Context<'_> {
    pub fn is_training(&self) -> bool {
        matches!(self.mode, Mode::Train { .. })
    }

    /// The size of the batch that these rows are part of.
    pub fn batch(&self) -> usize {
        match self.mode {
            Mode::Train { batch } => batch,
            _ => self.rows,
        }
    }

    /// Whether these rows are only some of their batch. For a layer that couples samples, the others are
    /// then on other ranks, since one process never splits such a batch.
    pub fn is_part_of_batch(&self) -> bool {
        self.rows / self.rows_per_sample < self.batch()
    }

    /// An error at the line of `key`. Any other error of a formula is shown at the section's header.
    pub fn error(&self, key: &Property, message: impl Into<String>) -> Error {
        self.keys.error(key, message).into()
    }

    /// Refuses whichever of `keys` the user wrote, as they would have no effect.
    pub fn refuse(&self, keys: &[&Property], reason: &str) -> Result<(), Diagnostic> {
        match keys.iter().find(|key| self.keys.is_set(key)) {
            Some(key) => Err(self.keys.error(key, format!("`{key}` {reason}"))),
            None => Ok(()),
        }
    }

    /// The axis that `key` names, counted within a `Shape`.
    pub fn axis(&self, key: &Key<usize>) -> usize {
        self.keys.get(key) - 1
    }

    pub fn planar(&mut self, x: &Tensor) -> Result<Id> {
        x.arranged(self.ops, Order::PLANAR)
    }

    /// `[rows, H, W, C]`.
    pub fn image(&mut self, x: &Tensor) -> Result<Id> {
        x.arranged(self.ops, Order::CHANNELS_LAST)
    }

    /// `[rows, W]`. `role` names the input in the error for any other shape.
    pub fn vector(&mut self, x: &Tensor, role: &str) -> Result<Id> {
        let found = spell(x.shape);
        ensure!(
            x.shape[..2] == [1, 1],
            "its {role} must be a vector, 1:1:N, but is {found}"
        );
        x.view(self.ops, Order::PLANAR, 1)
    }

    /// `[rows, H, W]`, where the height is time.
    pub fn sequence(&mut self, x: &Tensor, role: &str) -> Result<Id> {
        let found = spell(x.shape);
        ensure!(
            x.shape[0] == 1,
            "its {role} must be a sequence, 1:steps:features, but is {found}"
        );
        x.view(self.ops, Order::PLANAR, 2)
    }

    /// A layer's only output.
    pub fn output(&self, id: Id, order: Order) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::new(self.ops, id, order)])
    }

    /// This layer's label, unless the mode has none.
    pub fn label(&mut self, shape: Shape) -> Result<Option<Tensor>> {
        let (Some(index), Mode::Eval | Mode::Train { .. }) = (self.label, self.mode) else {
            return Ok(None);
        };
        let [channels, height, width] = shape;
        let slot = self.effects.first_extra_slot + index;
        let id = if self.effects.class_labels.contains(&index) {
            let classes = self
                .ops
                .integer_input(slot, &[self.rows, channels, height, 1])?;
            self.ops.one_hot(classes, width)?
        } else {
            self.ops
                .input(slot, &[self.rows, channels, height, width])?
        };
        Ok(Some(Tensor::new(self.ops, id, Order::PLANAR)))
    }

    /// How many heads of `head_dim` values make up that width.
    pub fn heads_in(&self, width: usize, head_dim: usize) -> Result<usize> {
        ensure!(
            width.is_multiple_of(head_dim),
            "a width of {width} does not divide into heads of {head_dim}"
        );
        Ok(width / head_dim)
    }

    /// Where each of a sequence's tokens stands in its text, `[tokens]`.
    pub fn positions(&mut self, tokens: usize) -> Result<Id> {
        let positions = match self.mode {
            Mode::Generate { .. } => self
                .ops
                .input(self.effects.first_extra_slot, &[1, tokens])?,
            _ => self.table([1, tokens], |_, position| position as f32)?,
        };
        self.ops.reshape(positions, &[tokens])
    }

    /// A constant matrix.
    pub fn table(
        &mut self,
        [rows, columns]: [usize; 2],
        value: impl Fn(usize, usize) -> f32,
    ) -> Result<Id> {
        ensure!(
            rows.saturating_mul(columns) <= LARGEST_TABLE,
            "it needs a table of {rows} by {columns} values, and the limit is 2^26"
        );
        let values = (0..rows * columns).map(|index| value(index / columns, index % columns));
        self.ops.constant(Vec::from_iter(values), &[rows, columns])
    }

    /// Uniform values in [0, 1), fresh at each step.
    pub fn random(&mut self, shape: &[usize]) -> Result<Id> {
        // Drawn by sample, so that splitting a batch changes none of them.
        let mut by_sample = shape.to_vec();
        by_sample[0] /= self.rows_per_sample;
        by_sample[1] *= self.rows_per_sample;
        let values = self.ops.random(&by_sample)?;
        self.ops.reshape(values, shape)
    }

    /// 1 with this probability, else 0.
    pub fn chance(&mut self, probability: f32, shape: &[usize]) -> Result<Id> {
        let draws = self.random(shape)?;
        self.with_scalar(Binary::Less, draws, probability)
    }

    /// Inverted dropout at the layer's `dropout_rate`, in training only.
    pub fn next_dropout(&mut self) -> Option<Dropout> {
        let rate: f32 = self.keys.get(DROPOUT.dropout_rate);
        (self.is_training() && rate > 0.001).then(|| Dropout {
            rate: Scalar(rate),
            stream: self.ops.next_stream(),
            samples: self.rows / self.rows_per_sample,
        })
    }

    pub fn dropout(&mut self, x: Id) -> Result<Id> {
        self.next_dropout()
            .map_or(Ok(x), |it| it.apply(self.ops, x))
    }

    pub fn with_scalar(&mut self, kind: Binary, x: Id, value: f32) -> Result<Id> {
        let value = self.ops.scalar(value);
        self.ops.binary(kind, x, value)
    }

    /// `share · a + (1 − share) · b`.
    pub fn blend(&mut self, share: Id, a: Id, b: Id) -> Result<Id> {
        let difference = self.ops.sub(a, b)?;
        let part = self.ops.mul(share, difference)?;
        self.ops.add(b, part)
    }

    pub fn add_some(&mut self, x: Id, term: Option<Id>) -> Result<Id> {
        term.map_or(Ok(x), |term| self.ops.add(x, term))
    }
}
