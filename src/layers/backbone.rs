//! A `.tflite` or an `.onnx` file as one layer.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};

use super::dense::{LORA, LoraPair};
use super::{COMMON, Context, LayerType, Mode, Order, Shape, Tensor, spell};
use crate::config::{FilePath, Value, Word, keys};
use crate::diagnostic::did_you_mean;
use crate::formats::{End, Imported, Learnable, Network, Size};
use crate::ir::{Builder, Id, Op, element_count};
use crate::weights::{Initializer, Role, WeightSpec};

keys! { pub FILE_BACKBONE:
    /// The file; `backbone = FILE` sets it.
    model_path: FilePath = Path, required;
    /// Cut the file at these tensors, which `trainer inspect FILE` lists. Left out, its own outputs.
    output_tensor: Vec<Word> = List(&Text), added;
    /// Train its weights, starting from the file's.
    trainable: bool = Bool, default("false");
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "backbone_tflite",
        "Runs a .tflite file. Fed H:W:C, its shapes are the file's; fed C:H:W, its images are channels-first like any layer's.",
        &[FILE_BACKBONE.table, LORA.table],
        backbone,
    )
    .any_inputs(),
    LayerType::new("backbone_onnx", "Runs an .onnx file. The sizes that it leaves open are those of the layer's inputs.", &[FILE_BACKBONE.table, LORA.table], backbone).any_inputs(),
];

fn backbone(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (keys, path): (_, &Path) = (cx.keys, cx.keys.get(FILE_BACKBONE.model_path));
    let at_path = |error: anyhow::Error| keys.error(FILE_BACKBONE.model_path, format!("{error:#}"));
    let backbone = cx.model.backbones.get(path.into()).map_err(at_path)?;
    let ends = backbone.file.inputs();
    ensure!(
        inputs.len() == ends.len(),
        "{} takes {} input(s), but the layer has {}: {}",
        path.display(),
        ends.len(),
        inputs.len(),
        Vec::from_iter(ends.iter().map(|it| format!("`{}`", it.name))).join(", ")
    );
    let (mut image_order, mut shapes, mut fed, mut batch) =
        (Order::PLANAR, Vec::new(), Vec::new(), None);
    for (x, end) in inputs.iter().zip(&ends) {
        let fitted = fit(x.shape, end, backbone.file.has_channels_last(), &mut batch);
        let (shape, order) =
            fitted.with_context(|| format!("the input `{}` of {}", end.name, path.display()))?;
        if order != Order::PLANAR {
            image_order = order;
        }
        shapes.push(shape);
        fed.push(x.view(cx.ops, order, 3)?);
    }
    // A file's own batch may hold several samples, so the last call may need padding.
    let batch = batch.unwrap_or(1);
    let calls = cx.rows.div_ceil(batch);
    for id in &mut fed {
        *id = cx.ops.pad(
            *id,
            &[[0, calls * batch - cx.rows], [0, 0], [0, 0], [0, 0]],
            0.0,
        )?;
    }
    let learns = keys.get(FILE_BACKBONE.trainable) || keys.is_set(LORA.lora_rank);
    let imported = backbone
        .import(&shapes, &cuts(cx, &backbone.file)?, learns)
        .map_err(at_path)?;
    let outputs = call(cx, &imported, calls, &fed)?;
    let own = imported
        .graph
        .outputs
        .iter()
        .map(|&id| &imported.graph[id].shape);
    outputs
        .into_iter()
        .zip(own)
        .map(|(id, shape)| as_tensor(cx, id, shape, [calls, batch], image_order))
        .collect()
}

fn call(
    cx: &mut Context,
    Imported { graph, weights }: &Imported,
    calls: usize,
    inputs: &[Id],
) -> Result<Vec<Id>> {
    let (readers, mut is_only_multiplied) = (graph.readers(), vec![false; weights.len()]);
    for (id, node) in graph.iter() {
        if let Op::Param(param) = node.op {
            let multiplies =
                |&reader: &Id| graph[reader].op == Op::MatMul && graph[reader].inputs[0] != id;
            is_only_multiplied[param.weight] = readers[id.0].iter().all(multiplies);
        }
    }
    let declared = weights
        .iter()
        .zip(is_only_multiplied)
        .map(|(weight, is_only_multiplied)| declare(cx, weight, is_only_multiplied));
    let declared = declared.collect::<Result<Vec<_>>>()?;
    // An export names the parts, so that some can stay float.
    let (name, names_parts, mut layers) = (
        &cx.layer.name,
        cx.mode == Mode::Export && graph.layers.len() > 1,
        HashMap::new(),
    );
    let outputs = cx
        .ops
        .call(graph, calls, inputs, &mut |ops, id, operands| {
            if names_parts {
                let layer = *layers.entry(graph[id].layer).or_insert_with(|| {
                    ops.set_layer(&format!(
                        "{name}:{}",
                        graph.layer_name(id).replace([',', '*', '?'], "_")
                    ));
                    ops.graph().layers.len() - 1
                });
                ops.resume_layer(layer);
            }
            let weight = |id: Id| match graph[id].op {
                Op::Param(param) => Some(&declared[param.weight]),
                _ => None,
            };
            match (
                weight(id),
                graph[id].inputs.get(1).copied().and_then(weight),
            ) {
                (Some((value, _)), _) => Ok(Some(*value)),
                (_, Some((matrix, Some(pair)))) => {
                    let y = ops.matmul(operands[0], *matrix)?;
                    pair.add_to(ops, y, operands[0]).map(Some)
                }
                _ => Ok(None),
            }
        })?;
    if names_parts {
        cx.ops.set_layer(name);
    }
    Ok(outputs)
}

/// The weight's value, and the LoRA pair that its products are still to get.
fn declare(
    cx: &mut Context,
    Learnable {
        name,
        role,
        shape,
        values,
    }: &Learnable,
    is_only_multiplied: bool,
) -> Result<(Id, Option<LoraPair>)> {
    let Some(rank) = cx.keys.get(LORA.lora_rank) else {
        return Ok((
            cx.declare(WeightSpec::new(
                name,
                shape,
                *role,
                Initializer::Values(values.clone()),
            ))?,
            None,
        ));
    };
    let (frozen, units) = (
        cx.ops.constant(values.clone(), shape)?,
        shape.last().copied().unwrap_or(1),
    );
    let width = values.len() / units;
    // A pair as large as its matrix would save nothing.
    if *role != Role::Kernel || rank.saturating_mul(width + units) >= values.len() {
        return Ok((frozen, None));
    }
    let mut keys = cx.keys.clone();
    if !keys.is_set(COMMON.trainable) {
        keys.set(
            FILE_BACKBONE.trainable,
            Value::Bool(true),
            cx.keys.span_of(LORA.lora_rank),
        );
    }
    let (ops, effects): (&mut Builder, _) = (cx.ops, &mut *cx.effects);
    let pair = LoraPair::declare(
        &mut Context {
            ops,
            effects,
            keys: &keys,
            ..*cx
        },
        &format!("{name}_"),
        [width, units],
        rank,
    )?;
    if is_only_multiplied {
        return Ok((frozen, Some(pair)));
    }
    let change = cx.ops.matmul(pair.matrices[0], pair.matrices[1])?;
    let change = cx.ops.scale(change, pair.scale)?;
    let change = cx.ops.reshape(change, shape)?;
    Ok((cx.ops.add(frozen, change)?, None))
}

fn cuts<'a>(cx: &Context<'a>, file: &Network) -> Result<Vec<&'a str>> {
    let names: Vec<&str> = cx.keys.get(FILE_BACKBONE.output_tensor);
    let known = if names.is_empty() {
        Vec::new()
    } else {
        file.tensors()
    };
    if let Some(name) = names.iter().find(|name| !known.contains(name)) {
        let advice = did_you_mean(name, known)
            .map_or("`trainer inspect FILE` lists them".to_owned(), |name| {
                format!("did you mean `{name}`?")
            });
        bail!(
            cx.keys
                .error(
                    FILE_BACKBONE.output_tensor,
                    format!("the file has no tensor `{name}`")
                )
                .help(advice)
        );
    }
    Ok(names)
}

/// The file's shape for a layer's input, and the order in which that fits it. `batch` is the samples of a call,
/// which the first input settles.
fn fit(
    given: Shape,
    end: &End,
    has_channels_last: bool,
    batch: &mut Option<usize>,
) -> Result<(Vec<usize>, Order)> {
    let without_ones =
        |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&size| size > 1));
    // A sequence is 1:T:W, or C:1:T for a convolution.
    let mut sizes = if given[1] == 1 && end.shape.len() == 3 {
        vec![given[0], given[2]]
    } else {
        given.to_vec()
    };
    let mut own = HashMap::new();
    for axis in (0..end.shape.len())
        .rev()
        .filter(|&axis| end.batch_axis() != Some(axis))
    {
        if end.shape[axis] != Size::Fixed(1) || sizes.last() == Some(&1) {
            own.insert(axis, sizes.pop().unwrap_or(1));
        }
    }
    let shape = end.shape_with(|axis, _| Ok(own[&axis]))?;
    let holds_one = element_count(&shape)? == element_count(&given)?;
    let rows = *batch.get_or_insert(if holds_one || shape.len() < 2 {
        1
    } else {
        shape[0]
    });
    let sample = match &shape[..] {
        [first, rest @ ..] if *first == rows && !rest.is_empty() => rest,
        whole if rows == 1 => whole,
        _ => bail!("its shape {shape:?} is not a batch of {rows}"),
    };
    let order = match *sample {
        [a, b, c] if given == [a, b, c] => Order::PLANAR,
        [height, width, channels] if has_channels_last && given == [channels, height, width] => {
            Order::CHANNELS_LAST
        }
        [height, width, channels] if has_channels_last => {
            bail!(
                "it takes {} (or {}, channels last), but gets {}",
                spell([channels, height, width]),
                spell([height, width, channels]),
                spell(given)
            )
        }
        _ if without_ones(sample) == without_ones(&given) => Order::PLANAR,
        _ => bail!(
            "it takes {}, but gets {}",
            spell(as_shape(sample).context("it has more than three axes beside the batch")?),
            spell(given)
        ),
    };
    Ok((shape, order))
}

/// With leading ones, or without as many of its ones as it takes.
fn as_shape(sample: &[usize]) -> Option<Shape> {
    let mut sizes = [&vec![1; 3usize.saturating_sub(sample.len())], sample].concat();
    while sizes.len() > 3 {
        sizes.remove(sizes.iter().position(|&size| size == 1)?);
    }
    sizes.try_into().ok()
}

/// A result that has this `shape` in each call. The layer has the first `cx.rows` of its samples.
fn as_tensor(
    cx: &mut Context,
    id: Id,
    shape: &[usize],
    [calls, batch]: [usize; 2],
    image_order: Order,
) -> Result<Tensor> {
    let rows = shape.first().copied().unwrap_or(1);
    let mut sample = Vec::from_iter(
        [rows / batch]
            .into_iter()
            .filter(|&it| it > 1)
            .chain(shape.iter().skip(1).copied()),
    );
    if sample.len() > 3 {
        sample = as_shape(&sample).map_or(sample, Vec::from);
    }
    ensure!(
        rows.is_multiple_of(batch) && sample.len() <= 3,
        "an output of the file is not a batch with up to three more axes; set `output_tensor`"
    );
    let id = cx
        .ops
        .reshape(id, &[&[calls * batch], &sample[..]].concat())?;
    let id = cx.ops.slice(id, 0, 0, cx.rows)?;
    Ok(Tensor::new(
        cx.ops,
        id,
        if shape.len() == 4 {
            image_order
        } else {
            Order::PLANAR
        },
    ))
}
