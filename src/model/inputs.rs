//! What the layers show about the meaning of a model's inputs.

use std::collections::HashSet;

use super::Model;
use super::net::Node;
use crate::config::Properties;
use crate::layers::{FLIP, LOG_MEL, TRANSLATE};

/// A layer that flips or shifts an input in training.
pub struct Mover<'a> {
    pub keys: &'a Properties,
    pub input: usize,
    /// Whether it moves along the height, and along the width.
    pub axes: [bool; 2],
    /// The inputs that do not pass through it, but that later layers join to this one.
    pub leaves_behind: Vec<usize>,
}

impl Model {
    /// The layers that `sources` reach through layers that `pass`, with the sources themselves.
    pub(super) fn reached<'a>(
        &'a self,
        sources: impl IntoIterator<Item = &'a String>,
        pass: impl Fn(&Node) -> bool,
    ) -> HashSet<&'a str> {
        let mut reached: HashSet<_> = sources.into_iter().map(String::as_str).collect();
        for node in &self.net.nodes {
            let mut links = node.inputs.iter();
            if links.any(|link| reached.contains(&*link.from.layer)) && pass(node) {
                reached.insert(node.name());
            }
        }
        reached
    }

    /// The layers that get this input before any dense layer has mixed its values.
    fn early_layers(&self, input: usize) -> impl Iterator<Item = &Node> {
        let early = self.reached([&self.net.inputs[input]], |node| {
            node.kind() != "fully_connected"
        });
        let nodes = self.net.nodes.iter();
        nodes.filter(move |node| early.contains(node.name()))
    }

    /// Whether some of its values pick rows, in an `embedding` or a `gather`.
    pub fn takes_ids(&self, input: usize) -> bool {
        let early: HashSet<_> = self.early_layers(input).map(Node::name).collect();
        self.net.nodes.iter().any(|node| match node.kind() {
            "embedding" => early.contains(node.name()),
            "gather" => early.contains(&*node.inputs[1].from.layer),
            _ => false,
        })
    }

    /// Whether a layer treats it as a signal, alike at each place.
    pub fn slides_over(&self, input: usize) -> bool {
        const STEMS: &[&str] = &[
            "conv",
            "pooling",
            "log_mel",
            "rnn",
            "gru",
            "lstm",
            "attention",
        ];
        let mut kinds = self.early_layers(input).map(Node::kind);
        kinds.any(|kind| STEMS.iter().any(|stem| kind.contains(stem)))
    }

    pub fn movers(&self) -> Vec<Mover<'_>> {
        let axes = |node: &Node| match node.kind() {
            "preprocess_flip" => {
                let allowed: &str = node.keys().get(FLIP.flip_direction);
                ["vertical", "horizontal"].map(|direction| allowed.contains(direction))
            }
            "preprocess_translate" => [node.keys().get(TRANSLATE.random_translate) != 0.0; 2],
            _ => [false; 2],
        };
        let mut movers = Vec::new();
        for node in self
            .net
            .nodes
            .iter()
            .filter(|node| axes(node) != [false; 2])
        {
            let (moved, others): (Vec<_>, Vec<_>) = (0..self.inputs.len()).partition(|&input| {
                let reached = self.reached([&self.net.inputs[input]], |_| true);
                reached.contains(node.name())
            });
            movers.extend(moved.into_iter().map(|input| {
                let is_joined = |other: &usize| self.joins_inputs([input, *other]);
                Mover {
                    keys: node.keys(),
                    input,
                    axes: axes(node),
                    leaves_behind: others.iter().copied().filter(is_joined).collect(),
                }
            }));
        }
        movers
    }

    /// Each `log_mel` layer that hears an input at that input's rate, with its `sample_rate`.
    pub fn sample_rates(&self) -> Vec<(String, u32)> {
        let keeps_rate = |node: &Node| {
            let stride = node.keys().iter().find(|(key, _)| key.name == "stride");
            let stride = stride.map_or("1".to_owned(), |(_, value)| value.to_string());
            node.kind() != "upsample2d" && stride.split(',').all(|step| step.trim() == "1")
        };
        let unchanged = self.reached(&self.net.inputs, keeps_rate);
        let hears = |node: &&Node| node.kind() == "log_mel" && unchanged.contains(node.name());
        let rate = |node: &Node| {
            let rate: usize = node.keys().get(LOG_MEL.sample_rate);
            (node.name().to_owned(), rate.try_into().unwrap_or(u32::MAX))
        };
        self.net.nodes.iter().filter(hears).map(rate).collect()
    }
}
