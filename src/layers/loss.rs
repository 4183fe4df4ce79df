//! Losses. Each gives its prediction as its output, and adds its value when there are labels.

use anyhow::{Result, ensure};

use super::activation::{self, softplus};
use super::attention::with_safe_mask;
use super::keys::OF_MODEL;
use super::{Context, LayerType, Order, Tensor};
use crate::config::keys;
use crate::ir::{Binary, Id, Op, Reduction, Unary};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Mse,
    Mae,
    Huber,
    CrossSoftmax,
    CrossSigmoid,
    Kld,
    ConstantDerivative,
    /// `centroid_knn`, which takes a label but has a loss of 0.
    Centroid,
    /// Its label is 1:2:T: the token after each, and how much that counts.
    NextToken,
    /// Its label is 1 for an anomaly, which adds nothing to the loss.
    Anomaly,
}

/// How much each class of the first label counts in training.
#[derive(Clone, Debug, PartialEq)]
pub enum ClassWeights {
    Equal,
    /// To be replaced by `Given` once the classes have been counted.
    Balanced,
    /// One per class; for a single sigmoid output, the negative class and then the positive.
    Given(Vec<f32>),
}

keys! { pub LABEL_SMOOTHING:
    /// The share of each label that is spread evenly over the classes.
    label_smoothing: f32 = Fraction, default("0"), added;
}

keys! { ROWS:
    /// Take the mean over a sample's rows, such as the pixels of a mask, and not their sum.
    average_rows: bool = Bool, default("false"), added;
}

keys! { pub HUBER_DELTA:
    /// The error at which the huber loss turns from square to linear.
    huber_delta: f32 = AboveZero, default("1"), added;
}

keys! { pub ANOMALY:
    /// The share of the normal validation samples that score above the threshold.
    false_alarm_rate: f64 = Fraction, default("0.01");
}

impl Loss {
    /// Whether its labels are classes.
    pub fn takes_class_weights(self) -> bool {
        matches!(self, Self::CrossSoftmax | Self::CrossSigmoid | Self::Kld)
    }
}

pub const TYPES: &[LayerType] = &[
    LayerType::new("mse", "The mean squared error.", &[], |cx, x| {
        regression(cx, x, |cx, error| cx.ops.mul(error, error))
    })
    .with_loss(Loss::Mse),
    LayerType::new("mae", "The mean absolute error.", &[], |cx, x| {
        regression(cx, x, |cx, error| cx.ops.unary(Unary::Abs, error))
    })
    .with_loss(Loss::Mae),
    LayerType::new(
        "huber",
        "Half the squared error up to huber_delta, and linear beyond.",
        &[HUBER_DELTA.table],
        |cx, x| regression(cx, x, huber),
    )
    .with_loss(Loss::Huber),
    LayerType::new(
        "cross_softmax",
        "Softmax along the width, with its cross entropy summed over each sample.",
        &[LABEL_SMOOTHING.table, ROWS.table], cross_softmax,
    )
    .with_loss(Loss::CrossSoftmax),
    LayerType::new(
        "cross_sigmoid",
        "A sigmoid, with the mean binary cross entropy.",
        &[LABEL_SMOOTHING.table], cross_sigmoid,
    )
    .with_loss(Loss::CrossSigmoid),
    LayerType::new(
        "kld",
        "The Kullback-Leibler divergence of its input, which holds probabilities, from the label.",
        &[],
        kld,
    )
    .with_loss(Loss::Kld),
    LayerType::new("anomaly_score",
"Inputs: some values, and what the model rebuilds of them. Gives the root of the mean squared \
         difference, 1:1:1, and trains it down on the normal samples.", &[ANOMALY.table], anomaly_score).inputs(2, 2).with_loss(Loss::Anomaly).with_wide_values(),
LayerType::new("constant_derivative",
        "For testing: reports 1, and passes back a derivative of 1.",
        &[],
        constant_derivative,
    )
    .with_loss(Loss::ConstantDerivative),
];

/// Adds the sum of `terms` over the batch's size times `per_sample`.
pub fn add_loss(cx: &mut Context, terms: Id, per_sample: usize) -> Result<()> {
    let sum = cx.ops.sum_all(terms)?;
    let loss = cx
        .ops
        .scale(sum, 1.0 / (cx.batch() as f32 * per_sample as f32))?;
    cx.effects.reported_losses.push(loss);
    cx.effects.objectives.push(loss);
    Ok(())
}

/// How many answers each sample is trained on.
fn members(cx: &Context, x: &Tensor) -> usize {
    cx.effects
        .members
        .get(&x.id)
        .map_or(1, |&members| cx.ops.shape(members)[1])
}

/// The prediction and, if the mode has one, the label, both in the file's order. In training, an
/// ensemble has both for each member.
fn with_label(cx: &mut Context, x: &Tensor) -> Result<(Id, Option<Id>)> {
    let label = cx
        .label(x.shape)?
        .map(|label| cx.planar(&label))
        .transpose()?;
    if let Some((&members, label)) = cx.effects.members.get(&x.id).zip(label) {
        let shape = cx.ops.shape(members).to_vec();
        let label = cx.ops.reshape(label, &[cx.rows, 1, shape[2]])?;
        return Ok((members, Some(cx.ops.broadcast(label, &shape)?)));
    }
    Ok((cx.planar(x)?, label))
}

fn regression(
    cx: &mut Context,
    inputs: &[Tensor],
    cost: fn(&mut Context, Id) -> Result<Id>,
) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    if let (prediction, Some(label)) = with_label(cx, &x)? {
        let error = cx.ops.sub(prediction, label)?;
        let terms = cost(cx, error)?;
        add_loss(cx, terms, x.size() * members(cx, &x))?;
    }
    Ok(vec![x])
}

/// With `q` the error's size capped at delta: `q · (size − q / 2)`.
fn huber(cx: &mut Context, error: Id) -> Result<Id> {
    let size = cx.ops.unary(Unary::Abs, error)?;
    let capped = cx.with_scalar(Binary::Min, size, cx.keys.get(HUBER_DELTA.huber_delta))?;
    let half = cx.ops.scale(capped, 0.5)?;
    let rest = cx.ops.sub(size, half)?;
    cx.ops.mul(capped, rest)
}

/// Spreads a share of each label's `mass` evenly over the classes.
fn smoothed(cx: &mut Context, label: Id, mass: Id, classes: usize) -> Result<Id> {
    let share: f32 = cx.keys.get(LABEL_SMOOTHING.label_smoothing);
    if share == 0.0 {
        return Ok(label);
    }
    let kept = cx.ops.scale(label, 1.0 - share)?;
    let spread = cx.ops.scale(mass, share / classes as f32)?;
    cx.ops.add(kept, spread)
}

/// The class weights, if they bear on this loss in this mode. Their number is checked in any mode.
fn class_weights<'a>(cx: &Context<'a>, classes: usize) -> Result<Option<&'a [f32]>> {
    let (ClassWeights::Given(weights), Some(0)) = (cx.model.class_weights, cx.label) else {
        return Ok(None);
    };
    if weights.len() != classes {
        let message = format!(
            "there are {} weights, but [{}] has {classes} classes",
            weights.len(),
            cx.keys.name
        );
        return Err(cx.model.keys.error(OF_MODEL.class_weights, message).into());
    }
    Ok(cx.is_training().then_some(weights))
}

/// Scales each class's share of a label by its weight.
fn weighted(cx: &mut Context, label: Id, weights: Option<&[f32]>) -> Result<Id> {
    let Some(weights) = weights else {
        return Ok(label);
    };
    let weights = cx.ops.constant(weights, &[weights.len()])?;
    cx.ops.mul(label, weights)
}

fn cross_softmax(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let classes = inputs[0].shape[2];
    let weights = class_weights(cx, classes)?;
    let (logits, label) = with_label(cx, &inputs[0])?;
    let logits = with_safe_mask(cx, logits)?;
    if let Some(label) = label {
        let label = weighted(cx, label, weights)?;
        // Padding, a row of zeros, has nothing to spread.
        let last_axis = cx.ops.shape(label).len() - 1;
        let mass = cx.ops.reduce(Reduction::Sum, label, &[last_axis])?;
        let target = smoothed(cx, label, mass, classes)?;
        let terms = cx.ops.softmax_cross_entropy(logits, target)?;
        let rows = if cx.keys.get(ROWS.average_rows) {
            inputs[0].size() / classes
        } else {
            1
        };
        add_loss(cx, terms, rows * members(cx, &inputs[0]))?;
    }
    let probabilities = cx.ops.softmax(logits)?;
    cx.output(probabilities, Order::PLANAR)
}

fn cross_sigmoid(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    let width = x.shape[2];
    if width > 1 && cx.label == Some(0) && *cx.model.class_weights == ClassWeights::Balanced {
        let error = cx.model.keys.error(
            OF_MODEL.class_weights,
            "several sigmoid outputs have no classes to balance",
        );
        return Err(error
            .help("give each output a weight for its positive case")
            .into());
    }
    let weights = class_weights(cx, width.max(2))?;
    if let (logits, Some(label)) = with_label(cx, &x)? {
        let whole = cx.ops.scalar(1.0);
        let target = smoothed(cx, label, whole, 2)?;
        let (soft, matched) = (softplus(cx.ops, logits)?, cx.ops.mul(logits, target)?);
        let mut terms = cx.ops.sub(soft, matched)?;
        if let Some(weights) = weights {
            // With several outputs, each weight is that of its own positive case.
            let (negative, positive) = if width == 1 {
                (weights[0], &weights[1..])
            } else {
                (1.0, weights)
            };
            let (negative, positive) = (
                cx.ops.scalar(negative),
                cx.ops.constant(positive, &[width])?,
            );
            let factors = cx.blend(label, positive, negative)?;
            terms = cx.ops.mul(terms, factors)?;
        }
        add_loss(cx, terms, x.size() * members(cx, &x))?;
    }
    Ok(vec![x.with(activation::apply(cx.ops, "sigmoid", x.id)?)])
}

fn kld(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    let weights = class_weights(cx, x.shape[2])?;
    if let (prediction, Some(label)) = with_label(cx, &x)? {
        let target = weighted(cx, label, weights)?;
        let unavoidable = entropy_terms(cx, label, target)?;
        let unavoidable = cx.ops.sum_all(unavoidable)?;
        let actual = cross_entropy_terms(cx, prediction, target)?;
        let actual = cx.ops.sum_all(actual)?;
        let divergence = cx.ops.sub(actual, unavoidable)?;
        add_loss(cx, divergence, members(cx, &x))?;
    }
    Ok(vec![x])
}

/// `−target · ln p`. A `p` of 0 counts as the smallest float, so that a target of 0 gives 0.
fn entropy_terms(cx: &mut Context, probabilities: Id, target: Id) -> Result<Id> {
    let is_zero = cx.with_scalar(Binary::Equal, probabilities, 0.0)?;
    let smallest = cx.ops.scalar(f32::MIN_POSITIVE);
    let positive = cx.ops.select(is_zero, smallest, probabilities)?;
    let log = cx.ops.unary(Unary::Log, positive)?;
    let surprise = cx.ops.unary(Unary::Neg, log)?;
    cx.ops.mul(target, surprise)
}

/// Terms with the same sum, from the logits if there are any: a probability that has underflowed
/// would cap the loss and stop the gradient.
fn cross_entropy_terms(cx: &mut Context, prediction: Id, target: Id) -> Result<Id> {
    let graph = cx.ops.graph();
    let source = match graph[prediction].op {
        Op::Reshape => &graph[graph[prediction].inputs[0]],
        _ => &graph[prediction],
    }
    .clone();
    let as_source = cx.ops.reshape(target, &source.shape)?;
    match source.op {
        Op::Softmax => cx.ops.softmax_cross_entropy(source.inputs[0], as_source),
        Op::Unary(Unary::Sigmoid) => {
            let negated = cx.ops.unary(Unary::Neg, source.inputs[0])?;
            let surprise = softplus(cx.ops, negated)?;
            cx.ops.mul(as_source, surprise)
        }
        _ => entropy_terms(cx, prediction, target),
    }
}

fn anomaly_score(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    ensure!(
        inputs[0].shape == inputs[1].shape,
        "its two inputs must have one shape"
    );
    let (given, rebuilt) = (cx.planar(&inputs[0])?, cx.planar(&inputs[1])?);
    let error = cx.ops.sub(given, rebuilt)?;
    let error = cx.ops.reshape(error, &[cx.rows, inputs[0].size()])?;
    let squares = cx.ops.mul(error, error)?;
    let mean = cx.ops.reduce(Reduction::Mean, squares, &[1])?;
    // At 0 the root's slope is infinite. Under the root, a wild sample pulls no harder than any other.
    let mean = cx.ops.offset(mean, 1e-12)?;
    let score = cx.ops.unary(Unary::Sqrt, mean)?;
    if let Some(label) = cx.label([1, 1, 1])? {
        let label = cx.planar(&label)?;
        let is_normal = cx.with_scalar(Binary::Less, label, 0.5)?;
        let terms = cx.ops.mul(score, is_normal)?;
        add_loss(cx, terms, 1)?;
    }
    cx.output(score, Order::PLANAR)
}

fn constant_derivative(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let x = inputs[0];
    if cx.label(x.shape)?.is_some() {
        let share_of_batch = cx.ops.scalar(cx.rows as f32 / cx.batch() as f32);
        cx.effects.reported_losses.push(share_of_batch);
        cx.effects.objectives.push(cx.ops.sum_all(x.id)?);
    }
    Ok(vec![x])
}
