//! A `.tflite` file as one layer.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};

use super::{Context, LayerType, Order, Shape, Tensor, spell};
use crate::config::{FilePath, Word, keys};
use crate::diagnostic::did_you_mean;
use crate::formats::tflite::{self, Import, Learnable};
use crate::ir::{Builder, Id};
use crate::weights::{Initializer, Role, WeightSpec};

keys! { pub TFLITE:
    /// The .tflite file; `backbone = FILE.tflite` sets it.
    model_path: FilePath = Path, required;
    /// Cut the file at these tensors, which `trainer inspect FILE` lists. Left out, its own outputs.
    output_tensor: Vec<Word> = List(&Text), added;
    /// Train its filters and biases, starting from the file's.
    trainable: bool = Bool, default("false");
}

pub const TYPES: &[LayerType] = &[LayerType::new(
    "backbone_tflite",
    "Runs a .tflite file. Fed H:W:C, its shapes are the file's; fed C:H:W, its images are channels-first like any layer's.",
    &[TFLITE.table],
    backbone,
)
.any_inputs()];

fn backbone(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let path: &Path = cx.keys.get(TFLITE.model_path);
    let at_path = |error: anyhow::Error| cx.keys.error(TFLITE.model_path, format!("{error:#}"));
    let file = &cx.model.backbones.get(path.into()).map_err(at_path)?.file;
    ensure!(
        inputs.len() == file.inputs.len(),
        "{} takes {} input(s), but the layer has {}",
        path.display(),
        file.inputs.len(),
        inputs.len()
    );
    let results = results(cx, file)?;

    // A file's own batch may hold several samples, so the last call may need padding.
    let batch = match file.tensors[file.inputs[0].tensor].shape[..] {
        [batch, _, ..] => batch.max(1),
        _ => 1,
    };
    let calls = cx.rows.div_ceil(batch);
    let mut image_order = Order::PLANAR;
    let mut fed = Vec::new();
    for (x, input) in inputs.iter().zip(&file.inputs) {
        let order = order_for(x.shape, &file.tensors[input.tensor].shape, batch)
            .with_context(|| format!("the input `{}` of {}", input.name, path.display()))?;
        if order != Order::PLANAR {
            image_order = order;
        }
        let id = x.view(cx.ops, order, 3)?;
        let padding = [[0, calls * batch - cx.rows], [0, 0], [0, 0], [0, 0]];
        fed.push(cx.ops.pad(id, &padding, 0.0)?);
    }

    let declare = |ops: &mut Builder, weight: Learnable| {
        let role = if weight.is_bias {
            Role::Bias
        } else {
            Role::Kernel
        };
        let first = Initializer::Values(weight.values);
        let effects = &mut *cx.effects;
        Context {
            ops,
            effects,
            ..*cx
        }
        .declare(WeightSpec::new(&weight.name, &weight.shape, role, first))
    };
    let import = Import {
        model: file,
        results: &results,
        calls,
        as_runtime: false,
        declare: cx
            .keys
            .get(TFLITE.trainable)
            .then(|| Box::new(declare) as _),
    };
    let outputs = import.build(cx.ops, &fed).map_err(at_path)?;
    let output = |id| as_tensor(cx, id, calls * batch, image_order);
    outputs.into_iter().map(output).collect()
}

/// The tensors that the layer gives.
fn results(cx: &Context, file: &tflite::Model) -> Result<Vec<usize>> {
    let names: Vec<&str> = cx.keys.get(TFLITE.output_tensor);
    if names.is_empty() {
        ensure!(!file.outputs.is_empty(), "the file has no outputs");
        return Ok(file.output_tensors());
    }
    let tensors = file.operators.iter().flat_map(|operator| &operator.outputs);
    let tensors = tensors.map(|&index| (&*file.tensors[index].name, index));
    let named = || {
        tensors
            .clone()
            .chain(file.outputs.iter().map(|end| (&*end.name, end.tensor)))
    };
    let find = |name: &str| {
        // Google's converter joins names with `;`, which would start a comment here.
        let matches = |full: &str| full == name || full.split(';').next() == Some(name);
        let found = named().find(|&(full, _)| full == name);
        let found = found.or_else(|| named().find(|&(full, _)| matches(full)));
        found.map(|(_, index)| index).ok_or_else(|| {
            let advice = did_you_mean(name, named().map(|(name, _)| name));
            let advice = advice.map_or("`trainer inspect FILE` lists them".to_owned(), |name| {
                format!("did you mean `{name}`?")
            });
            let error = cx.keys.error(
                TFLITE.output_tensor,
                format!("the file has no tensor `{name}`"),
            );
            error.help(advice).into()
        })
    };
    names.into_iter().map(find).collect()
}

/// The order in which a layer's input fits the file's.
fn order_for(given: Shape, file_shape: &[usize], batch: usize) -> Result<Order> {
    let wanted = match *file_shape {
        [rows, a, b, c] if rows == batch => [a, b, c],
        [rows, b, c] if rows == batch => [1, b, c],
        [rows, c] if rows == batch => [1, 1, c],
        [c] if batch == 1 => [1, 1, c],
        _ => bail!("its shape {file_shape:?} is not a batch of {batch} with up to three more axes"),
    };
    let channels_first = [wanted[2], wanted[0], wanted[1]];
    match file_shape.len() {
        _ if given == wanted => Ok(Order::PLANAR),
        4 if given == channels_first => Ok(Order::CHANNELS_LAST),
        4 => bail!(
            "it takes {} (or {}, channels last), but gets {}",
            spell(channels_first),
            spell(wanted),
            spell(given)
        ),
        _ => bail!("it takes {}, but gets {}", spell(wanted), spell(given)),
    }
}

/// A result that holds `samples` samples, of which the layer has the first `cx.rows`.
fn as_tensor(cx: &mut Context, id: Id, samples: usize, image_order: Order) -> Result<Tensor> {
    let stacked = cx.ops.shape(id).to_vec();
    let shape = match stacked[0] / samples {
        1 => [&[samples], &stacked[1..]].concat(),
        rows => [&[samples, rows], &stacked[1..]].concat(),
    };
    ensure!(
        stacked[0].is_multiple_of(samples) && shape.len() <= 4,
        "an output of the file is not a batch with up to three more axes; set `output_tensor`"
    );
    let id = cx.ops.reshape(id, &shape)?;
    let id = cx.ops.slice(id, 0, 0, cx.rows)?;
    let order = if stacked.len() == 4 {
        image_order
    } else {
        Order::PLANAR
    };
    Ok(Tensor::new(cx.ops, id, order))
}
