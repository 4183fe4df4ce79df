//! Checks a cell against the keys that unroll it, and picks the layers that it uses.

use std::collections::{HashMap, HashSet};

use super::{Link, Net, Node};
use crate::config::{Connection, Property};
use crate::diagnostic::Diagnostic;

/// No layer that a cell would hold has more inputs or outputs.
const HIGHEST_INDEX: usize = 255;

pub fn check_lengths(
    section: &Node,
    (key, list): (&Property, &[Link]),
    (other_key, other): (&Property, &[Link]),
) -> Result<(), Diagnostic> {
    if list.len() == other.len() {
        return Ok(());
    }
    let message = format!(
        "`{key}` lists {}, but `{other_key}` lists {}; they go in pairs",
        list.len(),
        other.len()
    );
    Err(section.keys().error(key, message))
}

pub fn check_among(part: &[Link], whole: &[Link], whole_key: &Property) -> Result<(), Diagnostic> {
    let known: HashSet<_> = whole.iter().map(|link| &link.from).collect();
    match part.iter().find(|link| !known.contains(&link.from)) {
        Some(stray) => Err(Diagnostic::new(
            &stray.span,
            format!("`{}` is not among `{whole_key}`", stray.from),
        )),
        None => Ok(()),
    }
}

pub fn check_distinct(slots: &[Link]) -> Result<(), Diagnostic> {
    let mut seen = HashSet::new();
    match slots.iter().find(|slot| !seen.insert(&slot.from)) {
        Some(Link { from, span }) => Err(Diagnostic::new(
            span,
            format!("input {} of `{}` is listed twice", from.index, from.layer),
        )),
        None => Ok(()),
    }
}

/// Marks what can be reached from `roots` along `edges`.
fn reachable(roots: impl Iterator<Item = usize>, edges: &[Vec<usize>]) -> Vec<bool> {
    let mut reached = vec![false; edges.len()];
    let mut pending: Vec<_> = roots.collect();
    while let Some(node) = pending.pop() {
        if !std::mem::replace(&mut reached[node], true) {
            pending.extend(&edges[node]);
        }
    }
    reached
}

/// The layers on a path from a start to an end. They must include all that the keys name.
pub fn used_part(
    mut cell: Net,
    starts: &[Link],
    ends: &[Link],
    recurrent: &[Link],
) -> Result<Vec<Node>, Diagnostic> {
    let positions: HashMap<_, _> = cell
        .nodes
        .iter()
        .map(|node| node.name().to_owned())
        .zip(0..)
        .collect();
    let named = || starts.iter().chain(ends).chain(recurrent);
    for Link { from, span } in named() {
        if !positions.contains_key(&from.layer) {
            return Err(cell
                .no_such_layer(&from.layer, span)
                .help("this key names layers of the cell's file"));
        }
        if from.index > HIGHEST_INDEX {
            return Err(Diagnostic::new(
                span,
                format!("an index in a cell can be at most {HIGHEST_INDEX}"),
            ));
        }
    }
    let position = |link: &Link| positions[&link.from.layer];
    // What a start slot reads inside the cell is only a placeholder, so it becomes a link to nothing.
    for start in starts {
        let inputs = &mut cell.nodes[position(start)].inputs;
        let nothing = Link::new("", 0, &start.span);
        inputs.resize(inputs.len().max(start.from.index + 1), nothing.clone());
        inputs[start.from.index] = nothing;
    }
    let sources = |node: &Node| {
        node.inputs
            .iter()
            .filter_map(|link| positions.get(&link.from.layer).copied())
            .collect()
    };
    let fed = reachable(starts.iter().map(position), &cell.readers());
    let needed = reachable(
        ends.iter().map(position),
        &cell.nodes.iter().map(sources).collect::<Vec<_>>(),
    );
    let used = |index: usize| fed[index] && needed[index];
    if let Some(Link { from, span }) = named().find(|link| !used(position(link))) {
        return Err(Diagnostic::new(
            span,
            format!(
                "`{}` is not on a path from a start layer to an end layer",
                from.layer
            ),
        ));
    }
    let nodes = cell.nodes.into_iter().enumerate();
    Ok(nodes
        .filter(|(index, _)| used(*index))
        .map(|(_, node)| node)
        .collect())
}

/// Every input must have something to read at step 0, and every recurrent slot must exist.
pub fn check_slots(
    cell: &[Node],
    fed: &HashMap<Connection, &Link>,
    recurrent: &[Link],
) -> Result<(), Diagnostic> {
    let slot_counts: HashMap<_, _> = cell
        .iter()
        .map(|node| (node.name(), node.inputs.len()))
        .collect();
    for node in cell {
        for (index, link) in node.inputs.iter().enumerate() {
            let slot = Connection {
                layer: node.name().to_owned(),
                index,
            };
            if !fed.contains_key(&slot) && !slot_counts.contains_key(&*link.from.layer) {
                let error = Diagnostic::new(
                    &link.span,
                    format!(
                        "nothing feeds input {index} of `{}` at the first step",
                        slot.layer
                    ),
                );
                let fix = format!(
                    "list `{}({index})` in `start_layers`, or read a layer that follows a start layer",
                    slot.layer
                );
                return Err(error
                    .suggest(&link.from.layer, cell.iter().map(Node::name))
                    .help(fix));
            }
        }
    }
    match recurrent
        .iter()
        .find(|slot| slot.from.index >= slot_counts[&*slot.from.layer])
    {
        Some(Link { from, span }) => Err(Diagnostic::new(
            span,
            format!("`{}` has no input {}", from.layer, from.index),
        )),
        None => Ok(()),
    }
}
