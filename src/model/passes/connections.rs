//! Checks that every layer named by another exists. Later passes rely on that.

use std::collections::{HashMap, HashSet};

use super::{Diagnostics, Net, Settings};
use crate::diagnostic::Diagnostic;
use crate::layers::COMMON;

pub fn run(net: &mut Net, _: &Settings, errors: &mut Diagnostics) {
    let mut names = HashSet::new();
    for node in &net.nodes {
        if !names.insert(node.name().to_owned()) {
            errors.push(Diagnostic::new(
                node.span(),
                format!("unrolling makes a second layer named `{}`", node.name()),
            ));
        }
    }
    if !net.miswired {
        report_unknown_names(net, &names, errors);
    }
    for node in &mut net.nodes {
        let count = node.inputs.len();
        node.inputs.retain(|link| names.contains(&link.from.layer));
        node.broken |= node.inputs.len() < count;
        net.miswired |= node.inputs.len() < count;
    }
}

fn report_unknown_names(net: &Net, names: &HashSet<String>, errors: &mut Diagnostics) {
    let mut users = HashMap::<_, usize>::new();
    for node in &net.nodes {
        *users.entry(node.layer.owner()).or_default() += 1;
    }
    // The steps of an unrolled cell repeat one mistake, and each suggestion reads every name.
    let mut reported = HashSet::new();
    for node in &net.nodes {
        let mut named: Vec<_> = node
            .inputs
            .iter()
            .map(|link| (&*link.from.layer, &link.span))
            .collect();
        // Any name can file weights, but one that only a single layer uses shares nothing.
        if let Some(owner) = node.layer.shared_from.as_deref()
            && users[owner] == 1
            && owner != node.name()
        {
            named.push((owner, node.keys().span_of(COMMON.shared_from)));
        }
        for (name, span) in named {
            if !names.contains(name) && !errors.is_full() && reported.insert(span) {
                errors.push(net.no_such_layer(name, span));
            }
        }
    }
}
