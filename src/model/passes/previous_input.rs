//! Connects each layer that names no input to the one above it.

use std::collections::HashSet;

use super::{Diagnostics, Link, Net, Settings};
use crate::diagnostic::Diagnostic;
use crate::model::settings::MODEL;

pub fn run(net: &mut Net, settings: &Settings, errors: &mut Diagnostics) {
    let listed = Link::listed(&settings.keys, MODEL.input_layers);
    let exempt = listed
        .iter()
        .map(|link| net.first_of(&link.from.layer).to_owned())
        .collect();
    connect(net, &exempt);
    for node in &mut net.nodes {
        if node.inputs.is_empty()
            && !node.is_model_input()
            && node.kind() != "weight"
            && !node.broken
        {
            node.broken = true;
            let error =
                Diagnostic::new(node.span(), format!("[{}] has no input", node.keys().name));
            errors.push(error.help("give it an `input_shape`, such as 1:28:28, or `input_layers`"));
        }
    }
}

pub fn connect(net: &mut Net, exempt: &HashSet<String>) {
    for index in 1..net.nodes.len() {
        let node = &net.nodes[index];
        let is_source =
            node.is_model_input() || node.kind() == "weight" || exempt.contains(node.name());
        if node.inputs.is_empty() && !is_source {
            let link = Link::new(net.nodes[index - 1].name(), 0, node.span());
            net.nodes[index].inputs.push(link);
        }
    }
}
