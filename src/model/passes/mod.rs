//! The passes that turn a file's layers into a complete graph in execution order.

mod activation;
mod cell;
mod connections;
mod flatten;
mod loss;
mod multiout;
mod patterns;
mod previous_input;
mod recurrent;
mod sort;

use std::collections::{HashMap, HashSet};

use super::Settings;
use super::net::{Link, Net, Node};
use crate::diagnostic::Diagnostics;
use crate::layers::COMMON;

pub struct Pass {
    pub name: &'static str,
    pub run: fn(&mut Net, &Settings, &mut Diagnostics),
}

pub const PASSES: &[Pass] = &[
    Pass {
        name: "previous_input",
        run: previous_input::run,
    },
    Pass {
        name: "recurrent",
        run: recurrent::run,
    },
    Pass {
        name: "connections",
        run: connections::run,
    },
    Pass {
        name: "patterns",
        run: patterns::run,
    },
    Pass {
        name: "multiout",
        run: multiout::run,
    },
    Pass {
        name: "flatten",
        run: flatten::run,
    },
    Pass {
        name: "activation",
        run: activation::run,
    },
    Pass {
        name: "loss",
        run: loss::run,
    },
    Pass {
        name: "sort",
        run: sort::run,
    },
];

/// Up to this pass, the layers could still be written as one model file.
pub const LAST_BEFORE_ADDING: &str = "patterns";

/// The stages whose layers can be shown: `parse`, then each pass.
pub fn pass_names() -> impl Iterator<Item = &'static str> {
    std::iter::once("parse").chain(PASSES.iter().map(|pass| pass.name))
}

/// Hands out names that no layer has.
struct Names(HashSet<String>);

impl Names {
    fn of(net: &Net) -> Self {
        Self(
            net.nodes
                .iter()
                .map(|node| node.name().to_owned())
                .collect(),
        )
    }

    fn fresh(&mut self, mut name: String) -> String {
        while !self.0.insert(name.clone()) {
            name.push('_');
        }
        name
    }
}

/// Puts a layer of type `kind` after each one that `wants` it, and moves the readers of output 0 there.
/// The new layer takes over the key named `kind`, if it has such a key itself.
fn append_realized(net: &mut Net, kind: &str, wants: impl Fn(&Node) -> bool) {
    let mut names = Names::of(net);
    let wanting = net.nodes.iter().filter(|node| !node.broken && wants(node));
    let added: HashMap<_, _> = wanting
        .map(|node| {
            (
                node.name().to_owned(),
                names.fresh(format!("{}/{kind}_realized", node.name())),
            )
        })
        .collect();
    for link in net.links_mut().filter(|link| link.from.index == 0) {
        if let Some(name) = added.get(&link.from.layer) {
            link.from.layer.clone_from(name);
        }
    }
    for node in std::mem::take(&mut net.nodes) {
        let follower = added.get(node.name()).map(|name| {
            let (cause, keys) = match kind {
                "activation" => (
                    node.keys().span_of(COMMON.activation),
                    vec![(kind, node.keys().get(COMMON.activation))],
                ),
                _ => (node.keys().span_of(COMMON.flatten), Vec::new()),
            };
            let origin = Some(node.written_name().to_owned());
            Node {
                origin,
                ..Node::implied(
                    name,
                    kind,
                    &keys,
                    vec![Link::new(node.name(), 0, cause)],
                    cause,
                )
            }
        });
        net.nodes.push(node);
        net.nodes.extend(follower);
    }
}
