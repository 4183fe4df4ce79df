//! What a model asks of a sample: its inputs, then its labels, back to back.

use std::sync::Arc;

use super::carry;
use super::fitted::Fitted;
use crate::layers::Loss;
use crate::model::{Base, Label, Model, Port, Tokens};

/// What a label's values mean, as its loss says.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Target {
    /// Probabilities that sum to 1.
    Class,
    /// Each value is a yes or a no.
    Flags,
    /// 1 for an anomaly, on which nothing is trained.
    Anomaly,
    Values,
}

#[derive(Clone)]
pub struct Ports {
    pub inputs: Vec<Port>,
    pub labels: Vec<(Port, Target)>,
    /// Of the whole process, which decoding must keep to as well.
    pub memory_limit: Option<u64>,
    /// The layers that hear the input as sound, and the rate that each takes it to have.
    pub sample_rates: Vec<(String, u32)>,
    pub tokens: Option<Tokens>,
    pub base: Option<Arc<Base>>,
}

/// The port as a message names it.
pub fn describe(port: &Port) -> String {
    let [c, h, w] = port.shape;
    format!("`{}` ({c}:{h}:{w})", port.name)
}

impl Ports {
    pub fn of(model: &Model) -> Self {
        let label = |label: &Label| {
            let target = match label.loss {
                Loss::CrossSoftmax | Loss::Kld | Loss::Centroid => Target::Class,
                Loss::CrossSigmoid => Target::Flags,
                Loss::Anomaly => Target::Anomaly,
                _ => Target::Values,
            };
            (label.port.clone(), target)
        };
        Self {
            inputs: model.inputs.clone(),
            labels: model.labels.iter().map(label).collect(),
            memory_limit: model.settings.memory_limit,
            sample_rates: model.sample_rates(),
            tokens: model.tokens,
            base: model.base.clone(),
        }
    }

    pub fn without_labels(inputs: &[Port], memory_limit: Option<u64>) -> Self {
        Self {
            inputs: inputs.to_vec(),
            labels: Vec::new(),
            memory_limit,
            sample_rates: Vec::new(),
            tokens: None,
            base: None,
        }
    }

    /// The `found` classes, in the places that the starting weights have for them if they have any.
    pub fn order_classes(&self, port: &Port, found: Vec<&str>, earlier: &Fitted) -> Vec<String> {
        let of_base = self.base.as_ref().map(|it| it.folder.labels());
        let known = earlier
            .classes(&port.name)
            .or(of_base.as_deref())
            .filter(|known| known.len() == port.size().max(2));
        let known = Vec::from_iter(known.into_iter().flatten().map(String::as_str));
        carry::classes(&known, &found)
            .unwrap_or(found)
            .into_iter()
            .map(str::to_owned)
            .collect()
    }

    pub fn finds_anomalies(&self) -> bool {
        matches!(self.labels[..], [(_, Target::Anomaly)])
    }

    pub fn label_ports(&self) -> impl Iterator<Item = &Port> {
        self.labels.iter().map(|(port, _)| port)
    }

    /// Those that choose among several classes.
    pub fn class_labels(&self) -> impl Iterator<Item = usize> {
        (0..self.labels.len()).filter(
            |&label| matches!(&self.labels[label], (port, Target::Class) if port.shape[2] > 1),
        )
    }

    /// The inputs, then the labels.
    pub fn all(&self) -> impl Iterator<Item = &Port> {
        self.inputs.iter().chain(self.label_ports())
    }

    pub fn input_size(&self) -> usize {
        self.inputs.iter().map(Port::size).sum()
    }

    pub fn label_size(&self) -> usize {
        self.label_ports().map(Port::size).sum()
    }

    pub fn sample_size(&self) -> usize {
        self.input_size() + self.label_size()
    }

    pub fn describe_inputs(&self) -> String {
        Vec::from_iter(self.inputs.iter().map(describe)).join(", ")
    }

    pub fn describe_labels(&self) -> String {
        Vec::from_iter(self.label_ports().map(describe)).join(", ")
    }

    pub fn label_rows<'a>(
        &self,
        sample: &'a [f32],
        label: usize,
    ) -> impl Iterator<Item = &'a [f32]> {
        let values = self.cut(sample).nth(self.inputs.len() + label);
        values
            .unwrap_or_default()
            .chunks(self.labels[label].0.shape[2])
    }

    /// Cuts a sample into one slice per port.
    pub fn cut<'a>(&self, mut sample: &'a [f32]) -> impl Iterator<Item = &'a [f32]> {
        self.all().map(move |port| {
            let (values, rest) = sample.split_at(port.size());
            sample = rest;
            values
        })
    }
}

/// The class that a one-hot label, or a single yes or no, stands for.
pub fn class_of(label: &[f32]) -> usize {
    match label {
        &[flag] => usize::from(flag >= 0.5),
        _ => (0..label.len()).fold(0, |best, index| {
            if label[index] > label[best] {
                index
            } else {
                best
            }
        }),
    }
}

/// The opposite of `class_of`.
pub fn write_class(class: usize, label: &mut [f32]) {
    if let [flag] = label {
        *flag = class as f32;
    } else {
        label.fill(0.0);
        label[class] = 1.0;
    }
}

/// The place of a row's only 1 among zeros, or −1 if it has none; `None` for any other row.
pub fn class_number(row: &[f32]) -> Option<f32> {
    match row.iter().filter(|&&value| value != 0.0).count() {
        0 => Some(-1.0),
        1 => row
            .iter()
            .position(|&value| value == 1.0)
            .map(|class| class as f32),
        _ => None,
    }
}
