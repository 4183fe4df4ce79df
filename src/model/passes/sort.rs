//! Puts the layers in NNTrainer's execution order, and orders the inputs and labels.

use std::collections::{HashMap, HashSet};

use super::{Diagnostics, Link, Net, Node, Settings};
use crate::config::{Connection, Key};
use crate::diagnostic::Diagnostic;
use crate::model::settings::MODEL;

pub fn run(net: &mut Net, settings: &Settings, errors: &mut Diagnostics) {
    let order = execution_order(net, errors);
    let mut nodes: Vec<_> = net.nodes.drain(..).map(Some).collect();
    net.nodes = order
        .iter()
        .filter_map(|&index| nodes[index].take())
        .collect();

    let mut outputs_read = HashMap::<String, usize>::new();
    for link in net.links_mut() {
        let count = outputs_read.entry(link.from.layer.clone()).or_default();
        *count = (*count).max(link.from.index + 1);
    }
    for node in &mut net.nodes {
        node.layer.outputs_read = outputs_read.get(node.name()).copied().unwrap_or(0);
    }
    net.inputs = ordered(net, settings, MODEL.input_layers, errors);
    net.labels = ordered(net, settings, MODEL.label_layers, errors);
}

/// The reverse of the order in which a depth-first walk along the readers leaves the layers. So of
/// two parallel branches, the one written later runs first.
fn execution_order(net: &Net, errors: &mut Diagnostics) -> Vec<usize> {
    let readers = net.readers();
    let (mut entered, mut left) = (vec![false; readers.len()], vec![false; readers.len()]);
    let mut order = Vec::new();
    let mut reported = false;
    for root in 0..readers.len() {
        if std::mem::replace(&mut entered[root], true) {
            continue;
        }
        let mut path = vec![(root, readers[root].iter())];
        while let Some((node, rest)) = path.last_mut() {
            match rest.next() {
                Some(&reader) if !entered[reader] => {
                    entered[reader] = true;
                    path.push((reader, readers[reader].iter()));
                }
                Some(&reader) if !left[reader] && !reported => {
                    reported = true;
                    let cycle = path
                        .iter()
                        .map(|(node, _)| *node)
                        .skip_while(|&node| node != reader);
                    errors.push(cycle_error(
                        &cycle.map(|index| &net.nodes[index]).collect::<Vec<_>>(),
                    ));
                }
                Some(_) => {}
                None => {
                    left[*node] = true;
                    order.push(*node);
                    path.pop();
                }
            }
        }
    }
    order.reverse();
    order
}

fn cycle_error(cycle: &[&Node]) -> Diagnostic {
    const MOST_SHOWN: usize = 12;
    let written = cycle
        .iter()
        .filter(|node| node.origin.is_none() && !node.name().contains("/generated_out_"));
    let mut names: Vec<_> = written.map(|node| node.name()).collect();
    names.extend(names.first().copied());
    if names.len() > MOST_SHOWN {
        names.splice(MOST_SHOWN - 1..names.len() - 1, ["..."]);
    }
    let last = cycle[cycle.len() - 1].name();
    let closing = cycle[0].inputs.iter().find(|link| link.from.layer == last);
    let span = closing.map_or(cycle[0].span(), |link| &link.span);
    Diagnostic::new(
        span,
        format!("the layers form a cycle: {}", names.join(" -> ")),
    )
    .help(
        "a layer without `input_layers` reads the one above it; to feed a result back, \
         unroll a cell",
    )
}

/// The model's inputs or labels, as `key` orders them, or else in execution order.
fn ordered(
    net: &Net,
    settings: &Settings,
    key: &Key<Vec<Connection>>,
    errors: &mut Diagnostics,
) -> Vec<String> {
    let of_inputs = key.name == MODEL.input_layers.name;
    let belongs = |node: &&Node| {
        if of_inputs {
            node.is_model_input()
        } else {
            node.layer.kind.loss.is_some()
        }
    };
    let members: Vec<_> = net.nodes.iter().filter(belongs).collect();
    let all: Vec<_> = members.iter().map(|node| node.name()).collect();
    let listed = Link::listed(&settings.keys, key);
    if listed.is_empty() || !errors.is_empty() {
        return all.into_iter().map(str::to_owned).collect();
    }
    let known = members.iter().flat_map(|node| {
        [
            (node.written_name(), node.name()),
            (node.name(), node.name()),
        ]
    });
    let known: HashMap<_, _> = known.collect();
    let role = if of_inputs { "inputs" } else { "losses" };
    let choices = || {
        format!(
            "the model's {role} are: {}",
            if all.is_empty() {
                "none".to_owned()
            } else {
                all.join(", ")
            }
        )
    };
    let (mut order, mut seen) = (Vec::new(), HashSet::new());
    for Link { from, span } in &listed {
        let name = if of_inputs {
            net.first_of(&from.layer)
        } else {
            net.last_of(&from.layer)
        };
        match known.get(name).filter(|_| from.index == 0) {
            Some(&name) if seen.insert(name) => order.push(name.to_owned()),
            Some(_) => errors.push(Diagnostic::new(span, format!("`{from}` is listed twice"))),
            None if errors.is_full() => break,
            None => {
                let error =
                    Diagnostic::new(span, format!("`{from}` is not one of the model's {role}"));
                errors.push(error.suggest(name, all.iter().copied()).help(choices()));
            }
        }
    }
    if let Some(missing) = all
        .iter()
        .find(|name| !seen.contains(*name))
        .filter(|_| errors.is_empty())
    {
        errors.push(
            settings
                .keys
                .error(key, format!("`{key}` leaves out `{missing}`"))
                .help(choices()),
        );
    }
    if errors.is_empty() {
        order
    } else {
        all.into_iter().map(str::to_owned).collect()
    }
}
