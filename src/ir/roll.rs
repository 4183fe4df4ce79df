//! Finds the loop in steps that were written out one after another.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use super::{Builder, Element, Graph, Id, Op, OpenLoop, Turns};

/// Where an operand comes from, in every step alike.
#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The node at this place of the same step.
    Own(usize),
    /// The same of the step before.
    Carried(usize),
    Outside,
}

struct Steps<'a> {
    graph: &'a Graph,
    nodes: &'a [Vec<Id>],
    /// The step and the place of each of those.
    found: HashMap<Id, (usize, usize)>,
}

impl Graph {
    /// With one loop in place of these steps, whose nodes correspond place by place. `None` if the steps are not
    /// alike, or have an op that no loop takes.
    pub fn rolled(&self, nodes: &[Vec<Id>]) -> Result<Option<Graph>> {
        let places = nodes.iter().enumerate().flat_map(|(step, ids)| {
            ids.iter()
                .enumerate()
                .map(move |(place, &id)| (id, (step, place)))
        });
        let steps = Steps {
            graph: self,
            nodes,
            found: places.collect(),
        };
        let mut is_later = vec![false; self.nodes.len()];
        for (id, node) in self.iter() {
            is_later[id.0] =
                steps.found.contains_key(&id) || node.inputs.iter().any(|it| is_later[it.0]);
        }
        let mut operands = nodes.iter().flatten().flat_map(|&id| &self[id].inputs);
        let is_closed = operands.all(|it| !is_later[it.0] || steps.found.contains_key(it));
        let Some(stream_step) = steps.stream_step().filter(|_| is_closed) else {
            return Ok(None);
        };

        let (mut b, mut new) = (Builder::like(self), HashMap::new());
        for (id, node) in self.iter().filter(|(id, _)| !is_later[id.0]) {
            b.resume_layer(node.layer);
            let inputs = Vec::from_iter(node.inputs.iter().map(|input| new[input]));
            new.insert(id, b.copy(node, &inputs)?);
        }
        steps.add_loop(&mut b, &mut new, stream_step)?;
        for (id, node) in self
            .iter()
            .filter(|(id, _)| is_later[id.0] && !steps.found.contains_key(id))
        {
            b.resume_layer(node.layer);
            let mut inputs = Vec::from_iter(node.inputs.iter().map(|input| new[input]));
            if let Op::Concat { axis } = node.op {
                inputs = with_rows_joined(&mut b, &inputs, axis)?;
            }
            new.insert(id, b.copy(node, &inputs)?);
        }
        Ok(Some(b.finish_as(self.renumbered(|id| new[&id]))))
    }
}

impl Steps<'_> {
    fn source(&self, step: usize, operand: Id) -> Option<Source> {
        match self.found.get(&operand) {
            None => Some(Source::Outside),
            Some(&(from, place)) if from == step => Some(Source::Own(place)),
            Some(&(from, place)) => (from + 1 == step).then_some(Source::Carried(place)),
        }
    }

    /// How far apart the random streams of neighbouring steps are, if all steps are like the second.
    fn stream_step(&self) -> Option<u32> {
        let (graph, model, mut stream_step) = (self.graph, self.nodes.get(1)?, None);
        for (step, ids) in self.nodes.iter().enumerate() {
            if ids.len() != model.len() || ids.is_empty() {
                return None;
            }
            for (place, (&id, &like)) in ids.iter().zip(model).enumerate() {
                let (node, like) = (&graph[id], &graph[like]);
                let is_same_op = match (&node.op, &like.op, &graph[self.nodes[0][place]].op) {
                    (&Op::Random(own), &Op::Random(second), &Op::Random(first)) => {
                        let each = *stream_step.get_or_insert(second.wrapping_sub(first));
                        own == first.wrapping_add(each.wrapping_mul(step as u32))
                    }
                    (op, other, _) => op == other && runs_in_loops(op),
                };
                let reads_alike = |(&own, &other): (&Id, &Id)| {
                    let sources = (self.source(step, own), self.source(1, other));
                    let is_first_value =
                        matches!(sources, (Some(Source::Outside), Some(Source::Carried(_))));
                    graph[own].shape == graph[other].shape
                        && graph[own].element == Element::Float
                        && (step == 0 && is_first_value
                            || sources.0.is_some() && sources.0 == sources.1)
                };
                let is_alike = is_same_op
                    && (&node.shape, node.inputs.len()) == (&like.shape, like.inputs.len())
                    && node.inputs.iter().zip(&like.inputs).all(reads_alike);
                is_alike.then_some(())?;
            }
        }
        Some(stream_step.unwrap_or(0))
    }

    /// Gives `new` whatever is read of the steps afterwards.
    fn add_loop(&self, b: &mut Builder, new: &mut HashMap<Id, Id>, stream_step: u32) -> Result<()> {
        let (graph, count) = (self.graph, self.nodes.len());
        let mut open = OpenLoop::new(
            b,
            Turns {
                count,
                ..Turns::default()
            },
        );
        open.stream_step = Some(stream_step);
        // The variables, by the place that they go on with and their first value; and by their operands.
        let (mut carried, mut sequences) = (Vec::<((usize, Id), Id)>::new(), HashMap::new());
        let (mut turn, mut order) = (
            BTreeMap::new(),
            Vec::from_iter(self.nodes[0].iter().zip(0..)),
        );
        order.sort();
        for (&id, place) in order {
            b.resume_layer(graph[id].layer);
            let mut inputs = Vec::new();
            for (index, &first) in graph[id].inputs.iter().enumerate() {
                let operand = |ids: &Vec<Id>| graph[ids[place]].inputs[index];
                inputs.push(match self.source(1, operand(&self.nodes[1])) {
                    Some(Source::Own(own)) => turn[&own],
                    Some(Source::Carried(from)) => {
                        let known = carried.iter().find(|(key, _)| *key == (from, first));
                        match known {
                            Some(&(_, variable)) => variable,
                            None => {
                                carried.push(((from, first), open.carry(b, new[&first])?));
                                carried[carried.len() - 1].1
                            }
                        }
                    }
                    _ => {
                        let all = Vec::from_iter(self.nodes.iter().map(|ids| new[&operand(ids)]));
                        match sequences.get(&all) {
                            _ if all.iter().all(|&it| it == all[0]) => all[0],
                            Some(&variable) => variable,
                            None => {
                                let sequence = stack(b, &all)?;
                                *sequences.entry(all).or_insert(open.each(b, sequence)?)
                            }
                        }
                    }
                });
            }
            turn.insert(place, b.copy(&graph[id], &inputs)?);
        }

        let outside = graph.iter().filter(|(id, _)| !self.found.contains_key(id));
        let read = outside
            .flat_map(|(_, node)| node.inputs.iter().copied())
            .chain(graph.results());
        let read = BTreeSet::from_iter(read.filter_map(|id| self.found.get(&id).copied()));
        let as_last = |&(step, place): &(usize, usize)| {
            let index = carried.iter().position(|((from, _), _)| *from == place);
            index.filter(|_| step + 1 == count && !read.contains(&(step - 1, place)))
        };
        let kept = read
            .iter()
            .filter(|it| as_last(it).is_none())
            .map(|it| it.1);
        let kept = Vec::from_iter(BTreeSet::from_iter(kept));
        let next = Vec::from_iter(carried.iter().map(|((from, _), _)| turn[from]));
        let results = open.close(
            b,
            &next,
            &Vec::from_iter(kept.iter().map(|place| turn[place])),
        )?;
        for at @ &(step, place) in &read {
            let id = self.nodes[step][place];
            let value = match as_last(at) {
                Some(index) => results.last[index],
                None => {
                    let all = results.stacked[kept.partition_point(|&it| it < place)];
                    let row = b.slice(all, 0, step, 1)?;
                    b.reshape(row, &graph[id].shape)?
                }
            };
            new.insert(id, value);
        }
        Ok(())
    }
}

fn runs_in_loops(op: &Op) -> bool {
    match op {
        Op::Norm { axes, .. } => !axes.contains(&0),
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Concat { .. } | Op::Reduce { .. } => true,
        op => op.is_view() || matches!(op, Op::Softmax | Op::MatMul),
    }
}

/// The tensor, its axis and the index there, if the value is one such row of it.
fn as_row(graph: &Graph, mut id: Id) -> Option<(Id, usize, usize)> {
    if graph[id].op == Op::Reshape {
        id = graph[id].inputs[0];
    }
    match graph[id].op {
        Op::Slice { axis, start, .. } if graph[id].shape[axis] == 1 => {
            Some((graph[id].inputs[0], axis, start))
        }
        _ => None,
    }
}

fn are_neighbours(graph: &Graph, [first, second]: [Id; 2]) -> bool {
    let next = as_row(graph, first).map(|(whole, axis, index)| (whole, axis, index + 1));
    next.is_some() && next == as_row(graph, second) && graph[first].shape == graph[second].shape
}

/// Along a new leading axis. Rows of one tensor need no op for each.
fn stack(b: &mut Builder, parts: &[Id]) -> Result<Id> {
    let shape = b.shape(parts[0]).to_vec();
    let is_run = parts
        .windows(2)
        .all(|pair| are_neighbours(b.graph(), [pair[0], pair[1]]));
    let joined = match as_row(b.graph(), parts[0]).filter(|_| is_run) {
        Some((whole, axis, first)) => {
            let rows = b.slice(whole, axis, first, parts.len())?;
            let others = (0..b.shape(rows).len()).filter(|&other| other != axis);
            b.transpose(rows, &Vec::from_iter([axis].into_iter().chain(others)))?
        }
        None => {
            let rows = parts
                .iter()
                .map(|&part| b.reshape(part, &[&[1], &shape[..]].concat()));
            let rows = rows.collect::<Result<Vec<_>>>()?;
            b.concat(&rows, 0)?
        }
    };
    b.reshape(joined, &[&[parts.len()], &shape[..]].concat())
}

/// The parts of a `Concat`, with each run of one tensor's rows as one part.
fn with_rows_joined(b: &mut Builder, parts: &[Id], axis: usize) -> Result<Vec<Id>> {
    let runs = Vec::from_iter(
        parts.chunk_by(|&first, &second| are_neighbours(b.graph(), [first, second])),
    );
    let join = |run: &[Id]| {
        let mut shape = b.shape(run[0]).to_vec();
        if run.len() == 1 {
            return Ok(run[0]);
        }
        let mut order = Vec::from_iter(1..=shape.len());
        order.insert(axis, 0);
        shape[axis] *= run.len();
        let stacked = stack(b, run)?;
        let moved = b.transpose(stacked, &order)?;
        b.reshape(moved, &shape)
    };
    runs.into_iter().map(join).collect()
}
