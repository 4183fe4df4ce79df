//! Gives each output that is read more than once a `multiout` layer. It computes nothing, but its
//! place in the list decides the execution order, and so the order of a `.bin` file.

use std::collections::{BTreeMap, HashMap};

use super::{Diagnostics, Link, Names, Net, Node, Settings};
use crate::diagnostic::Span;

/// The readers of one output.
struct Fan {
    count: usize,
    first: Span,
    /// The layer made for them, and how many have been moved to it.
    copier: Option<(String, usize)>,
}

pub fn run(net: &mut Net, _: &Settings, _: &mut Diagnostics) {
    let mut names = Names::of(net);
    let mut fans = HashMap::<String, BTreeMap<usize, Fan>>::new();
    for link in net.links_mut() {
        let outputs = fans.entry(link.from.layer.clone()).or_default();
        let unread = || Fan {
            count: 0,
            first: link.span.clone(),
            copier: None,
        };
        outputs.entry(link.from.index).or_insert_with(unread).count += 1;
    }
    for link in net.links_mut() {
        let fan = fans
            .get_mut(&link.from.layer)
            .and_then(|outputs| outputs.get_mut(&link.from.index));
        if let Some(fan) = fan.filter(|fan| fan.count > 1) {
            let wanted = format!("{}/generated_out_{}", link.from.layer, link.from.index);
            let (name, moved) = fan.copier.get_or_insert_with(|| (names.fresh(wanted), 0));
            *link = Link::new(name, *moved, &link.span);
            *moved += 1;
        }
    }
    for node in std::mem::take(&mut net.nodes) {
        let source = node.name().to_owned();
        net.nodes.push(node);
        for (index, fan) in fans.remove(&source).unwrap_or_default() {
            if let Some((name, _)) = fan.copier {
                let input = Link::new(&source, index, &fan.first);
                net.nodes.push(Node::implied(
                    &name,
                    "multiout",
                    &[],
                    vec![input],
                    &fan.first,
                ));
            }
        }
    }
}
