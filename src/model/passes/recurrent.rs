//! Unrolls each backbone that has `unroll_for`: a copy of its cell per step, all sharing weights.

use std::collections::{HashMap, HashSet};

use super::cell::{check_among, check_distinct, check_lengths, check_slots, used_part};
use super::{Diagnostics, Link, Names, Net, Node, Settings, previous_input};
use crate::config::{Connection, Key, Value};
use crate::diagnostic::Diagnostic;
use crate::layers::{COMMON, ZONEOUT};
use crate::model::backbone::{UNROLL, hand_down};
use crate::model::net::{MOST_LAYERS, Turn};

pub fn run(net: &mut Net, _: &Settings, errors: &mut Diagnostics) {
    unroll_all(net, errors);
}

fn unroll_all(net: &mut Net, errors: &mut Diagnostics) {
    let outer_names = Names::of(net).0;
    let mut results = HashMap::new();
    for node in std::mem::take(&mut net.nodes) {
        let Some(cell) = &node.cell else {
            net.nodes.push(node);
            continue;
        };
        let room = MOST_LAYERS.saturating_sub(net.nodes.len());
        let plan = (!node.broken && !cell.miswired).then(|| Loop::new(&node, cell, room, errors));
        if let Some(plan) = plan.and_then(|plan| errors.check(plan)) {
            results.insert(node.name().to_owned(), plan.outer_name(&plan.ends[0].from));
            plan.unroll(&outer_names, &mut net.nodes);
        } else {
            net.miswired = true;
            net.nodes.push(Node {
                broken: true,
                ..node
            });
        }
    }
    // The section's own name stands for its first end layer.
    for link in net.links_mut() {
        if let Some(result) = results.get(&link.from.layer) {
            link.from.layer.clone_from(&result.layer);
            link.from.index += result.index;
        }
    }
}

/// A checked plan for unrolling. An input of the cell is a `Connection` whose index is a slot.
struct Loop<'a> {
    section: &'a Node,
    steps: usize,
    /// The layers on a path from a start layer to an end layer.
    cell: Vec<Node>,
    /// What the model feeds to each start slot.
    fed: HashMap<Connection, &'a Link>,
    /// What each recurrent slot reads from the step before.
    carried: HashMap<Connection, Link>,
    ends: Vec<Link>,
    whole_ends: HashSet<Connection>,
    sequence_inputs: HashSet<Connection>,
}

impl<'a> Loop<'a> {
    fn new(
        section: &'a Node,
        cell: &Net,
        room: usize,
        errors: &mut Diagnostics,
    ) -> Result<Self, Diagnostic> {
        let keys = section.keys();
        let mut cell = cell.clone();
        let listed = |cell: &Net, key: &Key<Vec<Connection>>, takes_input: bool| {
            let mut links = Link::listed(keys, key);
            for Link { from, .. } in &mut links {
                from.layer = if takes_input {
                    cell.first_of(&from.layer)
                } else {
                    cell.last_of(&from.layer)
                }
                .to_owned();
            }
            links
        };
        if keys.is_set(COMMON.input_shape) {
            return Err(keys.error(
                COMMON.input_shape,
                "an unrolled cell takes its inputs from `input_layers`",
            ));
        }
        let mut starts = listed(&cell, UNROLL.start_layers, true);
        if starts.is_empty() {
            let slots = 0..section.inputs.len();
            starts = slots
                .map(|slot| Link::new(cell.nodes[0].name(), slot, section.span()))
                .collect();
        }
        previous_input::connect(
            &mut cell,
            &starts
                .iter()
                .map(|start| start.from.layer.clone())
                .collect(),
        );
        unroll_all(&mut cell, errors);
        let mut ends = listed(&cell, UNROLL.end_layers, false);
        if ends.is_empty() {
            ends.push(Link::new(
                cell.nodes[cell.nodes.len() - 1].name(),
                0,
                section.span(),
            ));
        }
        let (slots, sources) = (
            listed(&cell, UNROLL.recurrent_input, true),
            listed(&cell, UNROLL.recurrent_output, false),
        );
        let whole_ends = listed(&cell, UNROLL.as_sequence, false);
        let sequence_inputs = Link::listed(keys, UNROLL.input_is_sequence);

        check_lengths(
            section,
            (UNROLL.start_layers, &starts),
            (COMMON.input_layers, &section.inputs),
        )?;
        check_lengths(
            section,
            (UNROLL.recurrent_output, &sources),
            (UNROLL.recurrent_input, &slots),
        )?;
        check_among(&whole_ends, &ends, UNROLL.end_layers)?;
        check_among(&sequence_inputs, &section.inputs, COMMON.input_layers)?;
        check_distinct(&starts)?;
        check_distinct(&slots)?;
        let fed = starts
            .iter()
            .map(|start| start.from.clone())
            .zip(&section.inputs)
            .collect();
        let cell = used_part(cell, &starts, &ends, &[&slots[..], &sources].concat())?;
        check_slots(&cell, &fed, &slots)?;

        let steps: usize = keys.get(UNROLL.unroll_for);
        if steps * cell.len() > room {
            let message = format!(
                "{steps} steps of {} layers pass the limit of {MOST_LAYERS} layers in a model",
                cell.len()
            );
            return Err(keys.error(UNROLL.unroll_for, message));
        }
        let connections = |links: Vec<Link>| links.into_iter().map(|link| link.from);
        Ok(Self {
            section,
            steps,
            cell,
            fed,
            carried: connections(slots).zip(sources).collect(),
            ends,
            whole_ends: connections(whole_ends).collect(),
            sequence_inputs: connections(sequence_inputs).collect(),
        })
    }

    fn outer_name(&self, inner: &Connection) -> Connection {
        Connection {
            layer: format!("{}/{}", self.section.name(), inner.layer),
            index: inner.index,
        }
    }

    fn step_name(&self, layer: &str, step: usize) -> String {
        format!("{}/{layer}/{step}", self.section.name())
    }

    fn at_step(&self, link: &Link, step: usize) -> Link {
        Link::new(
            &self.step_name(&link.from.layer, step),
            link.from.index,
            &link.span,
        )
    }

    fn unroll(mut self, outer_names: &HashSet<String>, nodes: &mut Vec<Node>) {
        for node in &mut self.cell {
            hand_down(self.section, node);
        }
        let mut splitters = HashMap::new();
        let inputs = self.section.inputs.iter().map(|link| &link.from);
        for input in inputs.filter(|input| self.sequence_inputs.contains(input)) {
            if !outer_names.contains(&self.step_name(&input.layer, 0))
                && !splitters.contains_key(input)
            {
                let splitter = self.splitter(input);
                splitters.insert(input, splitter.name().to_owned());
                nodes.push(splitter);
            }
        }
        let (section, steps) = (nodes.len(), self.steps);
        for step in 0..steps {
            nodes.extend(self.cell.iter().enumerate().map(|(member, node)| Node {
                turn: Some(Turn {
                    section,
                    member,
                    step,
                    steps,
                }),
                ..self.copy(node, step, &splitters)
            }));
        }
        self.add_ends(nodes);
    }

    /// A layer whose output `t` is row `t` of `input`.
    fn splitter(&self, input: &Connection) -> Node {
        let cause = self.section.keys().span_of(UNROLL.input_is_sequence);
        let name = format!("{}/rows_{}", self.outer_name(input).layer, input.index);
        let link = Link::new(&input.layer, input.index, cause);
        Node {
            steps: Some(self.steps),
            ..Node::implied(&name, "split", &[("axis", "2")], vec![link], cause)
        }
    }

    fn copy(&self, node: &Node, step: usize, splitters: &HashMap<&Connection, String>) -> Node {
        let input = |(index, own): (usize, &Link)| {
            let slot = Connection {
                layer: node.name().to_owned(),
                index,
            };
            match (self.carried.get(&slot), self.fed.get(&slot)) {
                (Some(source), _) if step > 0 => self.at_step(source, step - 1),
                (_, Some(outer)) => match splitters.get(&outer.from) {
                    Some(splitter) => Link::new(splitter, step, &outer.span),
                    None if self.sequence_inputs.contains(&outer.from) => self.at_step(outer, step),
                    None => (*outer).clone(),
                },
                _ => self.at_step(own, step),
            }
        };
        let mut copy = node.clone();
        copy.inputs = node.inputs.iter().enumerate().map(input).collect();
        copy.layer.name = self.step_name(node.name(), step);
        copy.layer.shared_from = Some(self.step_name(node.layer.owner(), 0));
        if node.kind() == "zoneout_lstmcell" {
            let cause = self.section.keys().span_of(UNROLL.unroll_for);
            copy.keys_mut().set(
                ZONEOUT.max_timestep,
                Value::Integer(self.steps as u64),
                cause,
            );
            copy.keys_mut()
                .set(ZONEOUT.timestep, Value::Integer(step as u64), cause);
        }
        copy
    }

    /// For each end layer, an `identity` named after it, which later layers read.
    fn add_ends(&self, nodes: &mut Vec<Node>) {
        let mut highest_listed = HashMap::new();
        for Link { from, .. } in &self.ends {
            let highest = highest_listed.entry(&from.layer).or_insert(0);
            *highest = from.index.max(*highest);
        }
        for end in &self.ends {
            let Some(highest) = highest_listed.remove(&end.from.layer) else {
                continue;
            };
            let name = self.outer_name(&end.from).layer;
            let mut inputs = Vec::new();
            for index in 0..=highest {
                let output = Link::new(&end.from.layer, index, &end.span);
                if self.whole_ends.contains(&output.from) {
                    let joined = format!("{name}/concat_{index}");
                    let steps = (0..self.steps)
                        .map(|step| self.at_step(&output, step))
                        .collect();
                    nodes.push(Node::implied(&joined, "concat", &[], steps, &end.span));
                    inputs.push(Link::new(&joined, 0, &end.span));
                } else {
                    inputs.push(self.at_step(&output, self.steps - 1));
                }
            }
            nodes.push(Node::implied(&name, "identity", &[], inputs, &end.span));
        }
    }
}
