//! What the exported file says about its inputs and outputs.

use anyhow::{Result, ensure};

use super::options::{Layout, TfliteOptions};
use crate::data::{self, EVERY_SET, Fitted};
use crate::formats::tflite::{Content, Metadata, PortMetadata};
use crate::formats::{Affine, Feeding, Interface, Port, is_network_file, reads_channels_last};
use crate::ir::{Element, Graph, Id};
use crate::layers::{Mode, Shape};
use crate::model::{self, Model};
use crate::run::reading::{Meaning, OutputForm, Reading, output_form};

/// The function that is exported: the whole model, or one step of it.
pub struct Subject<'a> {
    pub model: &'a Model,
    pub fitted: &'a Fitted,
    pub interface: Interface,
    /// How many of the last inputs, and of the last outputs, are state.
    pub states: usize,
    /// Of each input.
    pub feeding: Vec<Feeding>,
    streaming: bool,
}

impl<'a> Subject<'a> {
    pub fn new(model: &'a Model, fitted: &'a Fitted, options: &TfliteOptions) -> Result<Self> {
        let (graph, inputs, outputs, states) = if options.streaming {
            let step = model.lower_streaming(2)?;
            (step.graph, step.inputs, step.outputs, step.states)
        } else {
            let (inputs, outputs) = (model.inputs.clone(), model.outputs.clone());
            (model.lower(Mode::Export, 2)?, inputs, outputs, Vec::new())
        };
        ensure!(
            options.ids.is_none() || fitted.id_lists().is_some(),
            "--ids: the model was trained on no column of ids"
        );
        let turned = options.layout == Layout::Nhwc;
        // Around a TFLite backbone that is fed H:W:C, the model file's order is already the app's.
        let as_written: Vec<_> = (graph.inputs().into_iter())
            .map(|input| reads_channels_last(&graph, input))
            .collect();
        let mut interface = Interface {
            inputs: Vec::new(),
            outputs: Vec::new(),
        };
        for (index, input) in inputs.iter().enumerate() {
            let turned = turned && !as_written[index];
            let affine = fitted.input_affine(index).map(|affine| {
                let [centring, rest] = affine.without_cancellation();
                Affine {
                    centre: centring.offset.iter().map(|offset| -offset).collect(),
                    ..uncentred(&rest)
                }
            });
            interface.inputs.push(port(input, turned, affine)?);
        }
        for output in &outputs {
            // A mask has its classes last already.
            let turned = turned && !as_written.contains(&true) && fitted.masks().is_none();
            let affine = fitted.output_affine(&output.name).map(uncentred);
            interface.outputs.push(port(output, turned, affine)?);
        }
        // A converted file keeps its own names, which need not suit layers.
        let mut is_declared_whole = vec![false; inputs.len()];
        if is_network_file(&model.path) {
            let file = &model.backbones.get((&model.path).into())?.file;
            is_declared_whole = Vec::from_iter(
                file.inputs()
                    .iter()
                    .map(|it| matches!(it.kind, "int32" | "int64")),
            );
            for (ports, ends) in [
                (&mut interface.inputs, file.inputs()),
                (&mut interface.outputs, file.outputs()),
            ] {
                ports
                    .iter_mut()
                    .zip(ends)
                    .for_each(|(port, end)| port.name = end.name);
            }
        }
        for state in &states {
            for (ports, suffix) in [
                (&mut interface.inputs, "_in"),
                (&mut interface.outputs, "_out"),
            ] {
                ports.push(port(state, false, None)?);
                ports.last_mut().expect("just added").name.push_str(suffix);
            }
        }
        let feeding = |(index, id): (usize, Id)| match () {
            _ if !options.integer_inputs || index >= inputs.len() => Feeding::Floats,
            _ if index == 0 && holds_pictures(model, fitted, inputs[0].shape) => Feeding::Bytes,
            _ if (model.takes_ids(index) || is_declared_whole[index] || picks_rows(&graph, id))
                && fitted.input_affine(index).is_none()
                && !fitted.has_numbers_in(index) =>
            {
                Feeding::Integers
            }
            _ => Feeding::Floats,
        };
        let feeding = Vec::from_iter(graph.inputs().into_iter().enumerate().map(feeding));
        ensure!(
            !options.integer_inputs || feeding.iter().any(|&it| it != Feeding::Floats),
            "--integer-inputs: no input of the model holds only pixels or only ids"
        );
        Ok(Self {
            model,
            fitted,
            interface,
            feeding,
            states: states.len(),
            streaming: options.streaming,
        })
    }

    pub fn lower(&self, rows: usize) -> Result<Graph> {
        match self.streaming {
            true => Ok(self.model.lower_streaming(rows)?.graph),
            false => self.model.lower(Mode::Export, rows),
        }
    }

    pub fn metadata(&self) -> Result<Metadata> {
        let Interface { inputs, outputs } = &self.interface;
        let form = |port: &Port| {
            let (name, shape) = (port.name.clone(), port.shape);
            output_form(self.model, &model::Port { name, shape }, self.fitted)
        };
        let reading = Reading {
            fitted: self.fitted.without_scaling().without_ids(),
            ids_checksum: self.fitted.ids_checksum(),
            front_end: None,
            inputs: inputs.iter().map(|x| (x.shape, x.channels_last)).collect(),
            outputs: outputs.iter().map(form).collect(),
        };
        let stem = self.model.path.file_stem().unwrap_or_default();
        let mut metadata = Metadata {
            name: stem.to_string_lossy().into_owned(),
            description: "The graph does all scaling that no input's description asks for."
                .to_owned(),
            inputs: (0..inputs.len())
                .map(|index| self.input_metadata(index))
                .collect(),
            outputs: reading.outputs.iter().map(output_metadata).collect(),
            own: Some(serde_json::to_string(&reading)?),
            ..Metadata::default()
        };
        let axes = if self.fitted.masks().is_some() {
            ["rows", "columns", "classes"]
        } else {
            Port::AXES
        };
        for (output, port) in metadata.outputs.iter_mut().zip(outputs) {
            output.description += &port.describe_axes(axes);
        }
        for state in &mut metadata.outputs[self.model.outputs.len()..] {
            state.description = "State, to pass to the next call.".to_owned();
        }
        Ok(metadata)
    }

    fn input_metadata(&self, index: usize) -> PortMetadata {
        let port = &self.interface.inputs[index];
        let [channels, height, width] = port.shape;
        let description = match self.fitted.describe_input(index, port) {
            _ if index >= self.model.inputs.len() => {
                "State: zeros at first, then what the last call gave.".to_owned()
            }
            Some(description) => description,
            None => format!(
                "{channels}:{height}:{width} values, in the training data's own units.{}",
                port.describe_axes(Port::AXES)
            ),
        };
        let is_image =
            port.channels_last && holds_pictures(self.model, self.fitted, port.shape) && height > 1;
        let content = match channels {
            1 | 3 if is_image => Content::Image {
                colour: channels == 3,
            },
            _ => Content::Features,
        };
        PortMetadata {
            name: port.name.clone(),
            description,
            content,
            labels: Vec::new(),
            // Google's image tasks insist on a normalization. Ours is in the graph, so this is none.
            normalization: (content != Content::Features).then(|| [vec![0.0], vec![1.0]]),
        }
    }
}

fn holds_pictures(model: &Model, fitted: &Fitted, [channels, height, width]: Shape) -> bool {
    let has_idx = model
        .data
        .iter()
        .any(|keys| keys.get(EVERY_SET.r#type) == "idx");
    // With no data to tell, the shape does.
    let looks_so = model.data.is_empty() && matches!(channels, 1 | 3) && height.min(width) > 1;
    fitted.takes_pictures() || has_idx || looks_so && model.backbone_files().next().is_some()
}

/// Whether the input serves as ids, as a backbone's may.
fn picks_rows(graph: &Graph, input: Id) -> bool {
    let mut is_view = vec![false; graph.nodes.len()];
    graph.iter().any(|(id, node)| {
        let reads_it = id == input || node.inputs.iter().any(|it| is_view[it.0]);
        is_view[id.0] = id == input || reads_it && node.op.is_view();
        reads_it && node.element == Element::Integer
    })
}

fn uncentred(affine: &data::Affine) -> Affine {
    Affine {
        shape: affine.shape,
        centre: vec![0.0],
        scale: affine.scale.clone(),
        offset: affine.offset.clone(),
    }
}

fn port(port: &model::Port, channels_last: bool, affine: Option<Affine>) -> Result<Port> {
    ensure!(
        affine
            .as_ref()
            .is_none_or(|affine| affine.shape[1] <= port.shape[1]),
        "`{}` is standardized differently at each time step, so it cannot be streamed",
        port.name
    );
    Ok(Port {
        name: port.name.clone(),
        shape: port.shape,
        channels_last,
        affine,
    })
}

pub fn output_metadata(form: &OutputForm) -> PortMetadata {
    let (description, labels) = match &form.meaning {
        Meaning::OneClassOf(classes) if classes.len() > form.size => {
            let (negative, positive) = (&classes[0], &classes[1]);
            let description = format!("The probability of {positive} rather than {negative}.");
            (description, vec![positive.clone()])
        }
        Meaning::OneClassOf(classes) => ("A score for each class.".to_owned(), classes.clone()),
        Meaning::Mask { classes, .. } => (
            "For each pixel, a score for each class.".to_owned(),
            classes.clone(),
        ),
        Meaning::Named(names) => ("A value for each label column.".to_owned(), names.clone()),
        Meaning::Score { threshold } => {
            let bound = threshold.map(|it| format!(" From {it} on, it is an anomaly."));
            (
                format!("How unusual the sample is.{}", bound.unwrap_or_default()),
                Vec::new(),
            )
        }
        Meaning::Plain => (format!("{} values.", form.size), Vec::new()),
    };
    PortMetadata {
        name: form.name.clone(),
        description,
        labels,
        ..PortMetadata::default()
    }
}
