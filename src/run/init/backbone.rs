//! A new head on a `.tflite` or an `.onnx` file, which loses its own.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::ini::Ini;
use crate::config::as_value;
use crate::data::{Guess, Input, Task};
use crate::formats::{End, Network, Operator};
use crate::layers::spell;

/// The side of a picture, where the file leaves it open.
const USUAL_SIDE: usize = 224;
/// What may follow a head's matrix, in the names of both formats.
const AFTER_HEAD: &str = "softmax logsoftmax log_softmax sigmoid logistic reshape squeeze flatten transpose add mul identity cast quantize dequantize";

pub struct Backbone {
    /// As the model file spells it.
    pub path: String,
    input: [usize; 3],
    /// The tensor that its own head reads, if it has one.
    cut: Option<String>,
    is_image: bool,
}

impl Backbone {
    /// Makes the `guess` give the file what it takes.
    pub fn fitted(file: &Path, path: String, guess: &mut Guess) -> Result<Self> {
        let ((network, _), name) = (Network::read(file.into())?, file.display());
        ensure!(
            matches!(
                guess.task,
                Task::Classes(_) | Task::Flags(_) | Task::Numbers(_)
            ),
            "a head on {name} learns classes or quantities; for other tasks, leave out --from"
        );
        let [end] = &network.inputs()[..] else {
            bail!(
                "{name} has {} inputs, so write its model file yourself, with `backbone`; for text, give --from its Hugging Face folder",
                network.inputs().len()
            );
        };
        let (shape, input) = input_shapes(&network, end, guess.input)
            .with_context(|| format!("{name} takes {:?}", end.shape))?;
        let (graph, operators) = network
            .as_run(&[shape])
            .with_context(|| format!("cannot use {name}"))?;
        let cut = features(&operators, &network.outputs()[0].name)
            .or_else(|| features(&operators, &operators.last()?.name));
        let features = cut.map_or(&graph[graph.outputs[0]].shape, |it| &it.output_shapes[0]);
        guess.notes.retain(|note| {
            !note.contains("; the model sees") && !note.contains("; the model hears")
        });
        guess.notes.push(match cut {
            Some(cut) => format!("{name} takes {}. It stays as it is, and a new head reads its `{}`, {features:?}.", spell(input), cut.name),
            None => format!("{name} takes {}. It stays as it is, and a new head reads its output, {features:?}.", spell(input)),
        });
        // Without augmentation, its outputs are computed only once.
        guess.keys.retain(|(key, ..)| {
            !["standardize", "shift", "gain", "tilt", "rotate", "jitter"].contains(key)
        });
        scale_inputs(&network, input, guess);
        let cut = cut.map(|it| it.name.split(';').next().unwrap_or_default().to_owned());
        Ok(Self {
            path,
            input,
            cut,
            is_image: features.len() == 4,
        })
    }

    pub fn layers(&self, ini: &mut Ini) {
        ini.layer("input", "input");
        ini.key("input_shape", spell(self.input));
        ini.section("base");
        ini.key("backbone", &self.path);
        if let Some(cut) = &self.cut {
            ini.explained(
                "output_tensor",
                as_value(cut),
                "`trainer inspect` lists the file's tensors",
            );
        }
        ini.comment("`lora_rank = 8` or `trainable = true` here trains it too; then lower the rate tenfold.");
        if self.is_image {
            ini.layer("pool", "pooling2d");
            ini.key("pooling", "global_average");
        }
        ini.layer("flat", "flatten");
    }
}

/// The file's input for one call, and the layer's.
fn input_shapes(network: &Network, end: &End, data: Input) -> Result<(Vec<usize>, [usize; 3])> {
    let channel_axis = if network.has_channels_last() { 3 } else { 1 };
    let shape = end.shape_with(|axis, name| match data {
        Input::Image(_) => Ok(if axis == channel_axis { 3 } else { USUAL_SIDE }),
        Input::Features { width: length, .. }
        | Input::Sound { length, .. }
        | Input::Series { steps: length, .. }
            if axis + 1 == end.shape.len() || end.shape.len() == 3 =>
        {
            Ok(length)
        }
        _ => bail!("nothing tells the size `{name}`"),
    })?;
    let input = network.layer_shape(&shape)?;
    let size = crate::ir::element_count(&input)?;
    match data {
        Input::Image(_) => ensure!(
            shape.len() == 4 && matches!(input[0], 1 | 3),
            "that is no picture, which has 1 or 3 channels on axis {channel_axis}"
        ),
        Input::Sound { .. } => ensure!(input.contains(&size), "that is no row of samples"),
        Input::Features { width, .. } => {
            ensure!(width == size, "a row of the table has {width} values")
        }
        Input::Series { width, steps } => ensure!(
            width * steps == size,
            "a sample of the log has {steps} rows of {width} values; --window sets the rows"
        ),
    }
    Ok((shape, input))
}

/// The operator whose result the last dense layer before this tensor reads.
fn features<'a>(operators: &'a [Operator], tensor: &str) -> Option<&'a Operator> {
    let (mut earlier, mut wanted) = (operators.iter().rev(), tensor);
    loop {
        let operator = earlier.find(|it| it.name == wanted)?;
        let ([source], kind, shape) = (
            &operator.inputs[..],
            operator.kind.to_lowercase(),
            &operator.output_shapes[0],
        ) else {
            return None;
        };
        let is_vector = shape.iter().skip(1).filter(|&&size| size > 1).count() <= 1;
        if is_vector && ["gemm", "matmul", "fully_connected", "conv", "conv_2d"].contains(&&*kind) {
            return earlier.find(|it| it.name == *source);
        }
        wanted = AFTER_HEAD
            .split(' ')
            .any(|it| it == kind)
            .then_some(source)?;
    }
}

fn scale_inputs(network: &Network, [channels, ..]: [usize; 3], guess: &mut Guess) {
    let list = |values: &[f32]| Vec::from_iter(values.iter().map(f32::to_string)).join(", ");
    let stated = match network {
        Network::Tflite(file) => file.pixel_scaling(),
        Network::Onnx(_) => None,
    };
    let ([means, deviations], reason) = match (guess.input, stated) {
        _ if network.own_description().is_some() => return,
        (Input::Image(_), Some(stated)) => (stated, "as the file says"),
        (Input::Image(_), None) => {
            guess.notes.push("The file does not say how to scale pixels; check `mean` and `std` against its own documentation.".to_owned());
            match (network, channels) {
                (Network::Onnx(_), 3) => (
                    [vec![123.675, 116.28, 103.53], vec![58.395, 57.12, 57.375]],
                    "of ImageNet, as most PyTorch models take them",
                ),
                _ => (
                    [vec![127.5], vec![127.5]],
                    "from -1 to 1, as most mobile models take them",
                ),
            }
        }
        _ => {
            return guess.notes.push(
                "The file gets the values as they are; `mean` and `std` in [train_set] scale them."
                    .to_owned(),
            );
        }
    };
    guess.keys.extend([
        ("mean", list(&means), reason),
        ("std", list(&deviations), ""),
    ]);
}
