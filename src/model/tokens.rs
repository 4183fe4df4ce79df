//! A model of text: how it takes tokens, and the step by which it writes them.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use super::family::FACTS;
use super::net::Node;
use super::streaming::{HEIGHT, WIDTH, is_recurrent, keeps_steps_apart};
use super::{Base, Model, Port};
use crate::diagnostic::Diagnostic;
use crate::ir::Graph;
use crate::layers::{COMMON, EMBEDDING, LEARNT, Loss, Mode, PADDING, PLAIN};

/// Of a model whose one input is a row of ids.
#[derive(Clone, Copy, Debug)]
pub struct Tokens {
    pub vocabulary: usize,
    pub pad_id: usize,
    /// Of the input.
    pub length: usize,
    /// The most that the model knows positions for.
    pub longest: usize,
    /// Whether its label is the next token.
    pub is_decoder: bool,
    /// Whether padding changes no result, so that a short text can take a short input.
    pub takes_any_length: bool,
}

impl Model {
    pub(super) fn find_tokens(&self) -> Result<Option<Tokens>, Diagnostic> {
        let is_decoder = matches!(&self.labels[..], [label] if label.loss == Loss::NextToken);
        let of_kind = |kind| {
            self.net
                .nodes
                .iter()
                .filter(move |node| node.kind() == kind)
                .map(Node::keys)
        };
        let (
            &[
                Port {
                    shape: [1, 1, length],
                    ..
                },
            ],
            Some(embedding),
        ) = (&self.inputs[..], of_kind("embedding").next())
        else {
            return Ok(None);
        };
        if !is_decoder && self.base.is_none() {
            return Ok(None);
        }
        let learnt = of_kind("position_embedding")
            .map(|keys| keys.get(LEARNT.in_dim) - keys.get(LEARNT.first_position));
        let longest = learnt
            .chain(self.family().and_then(|it| it.facts.get(FACTS.longest)))
            .min()
            .unwrap_or(usize::MAX);
        if length > longest {
            let input = self.net.nodes[self.net.positions()[&*self.net.inputs[0]]].keys();
            return Err(input.error(
                COMMON.input_shape,
                format!("the model takes at most {longest} tokens"),
            ));
        }
        Ok(Some(Tokens {
            vocabulary: embedding.get(EMBEDDING.in_dim),
            pad_id: of_kind("padding_mask")
                .next()
                .map_or(0, |keys| keys.get(PADDING.pad_id)),
            length,
            longest,
            is_decoder,
            takes_any_length: self.first_to_see_padding(is_decoder).is_none(),
        }))
    }

    pub fn language_model(&self) -> Result<(&Base, Tokens)> {
        self.base.as_deref().zip(self.tokens.filter(|it| it.is_decoder)).with_context(|| {
            format!("{} is no pretrained language model; `trainer init DATA --from MODEL` writes one, and `predict` runs a classifier", self.path.display())
        })
    }

    /// The first layer whose result may depend on what follows a text. A decoder's padding is no id of its
    /// own, so there only a causal mask hides it.
    fn first_to_see_padding(&self, is_decoder: bool) -> Option<&Node> {
        let (positions, readers) = (self.net.positions(), self.net.readers());
        let mut axes = HashMap::from([(&*self.net.inputs[0], WIDTH)]);
        for (node, readers) in self.net.nodes.iter().zip(readers) {
            let mut read = node
                .inputs
                .iter()
                .map(|link| &*link.from.layer)
                .chain([node.name()]);
            let Some(&axis) = read.find_map(|layer| axes.get(layer)) else {
                continue;
            };
            let has_fixed_rows = node.inputs.iter().any(|link| {
                let shape =
                    self.layers[positions[&*link.from.layer]].output_shapes[link.from.index];
                !axes.contains_key(&*link.from.layer) && shape[axis] > 1
            });
            let is_blind = match node.kind() {
                "token_pooling" if !is_decoder => continue,
                "weight" => continue,
                "next_token" => true,
                _ if readers.is_empty() || has_fixed_rows || is_recurrent(node) => false,
                "grouped_attention" => {
                    node.keys().get(PLAIN.causal_mask) && node.inputs.len() == 3
                        || !is_decoder && node.inputs.len() == 4
                }
                "padding_mask" | "rotary" | "position_embedding" => true,
                "batch_normalization" => false,
                _ => keeps_steps_apart(node, axis, 1),
            };
            if !is_blind {
                return Some(node);
            }
            axes.insert(
                node.name(),
                if node.kind() == "embedding" {
                    HEIGHT
                } else {
                    axis
                },
            );
        }
        None
    }

    /// For so many new tokens, of at most `room` in all. The outputs are the logits of the token after
    /// them, and then each input after the ids and the positions, with their rows added.
    pub fn lower_generating(&self, tokens: usize, room: usize) -> Result<Graph> {
        if let Some(node) = self.first_to_see_padding(true) {
            let message = format!(
                "[{}] looks at later tokens, or at all at once, so the model cannot write one by one",
                node.written_name()
            );
            return Err(Diagnostic::new(node.span(), message).into());
        }
        ensure!(
            self.outputs.len() == 1,
            "only a model with one output can write"
        );
        let mut lowering = self.lower_layers(
            Mode::Generate { room },
            1,
            &self.inputs_of(Some(tokens)),
            &[],
        )?;
        lowering.ops.input(1, &[1, tokens])?;
        let logits = lowering.outputs()?.into_iter().map(|(_, id)| id);
        let results = logits
            .chain(lowering.effects.states.iter().map(|&(_, id)| id))
            .collect();
        Ok(lowering.finish(Default::default(), results))
    }

    /// With that many tokens, if a number is given.
    pub(super) fn inputs_of(&self, tokens: Option<usize>) -> Vec<Port> {
        let mut inputs = self.inputs.clone();
        if let Some(tokens) = tokens {
            inputs[0].shape[WIDTH] = tokens;
        }
        inputs
    }
}
