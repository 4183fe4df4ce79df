//! A graph that runs many times, and how one is built.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use anyhow::Result;

use super::{Builder, Graph, Id, Node, Op};

/// Input `k` of the body stands for operand `k`. The first ones are carried: they start as their operands,
/// and go on as the body's outputs. Then come the sequences, of which a turn sees one index of the leading
/// axis. Every turn sees all of the rest.
pub struct Loop {
    pub turns: Turns,
    pub sequences: usize,
    /// Each position draws from streams that lie so much further on.
    pub stream_step: u32,
    /// It also has the nodes that only an `Op::Stacked` reads.
    pub body: Graph,
}

#[derive(Clone, Copy, Default)]
pub struct Turns {
    pub count: usize,
    /// From the last position to the first.
    pub backwards: bool,
    /// The derivative computes each turn again, where it would otherwise keep the values of all.
    pub forgets: bool,
}

impl Turns {
    pub fn positions(self) -> impl Iterator<Item = usize> {
        (0..self.count).map(move |turn| match self.backwards {
            true => self.count - 1 - turn,
            false => turn,
        })
    }
}

impl Loop {
    pub fn carried(&self) -> usize {
        self.body.outputs.len()
    }

    pub fn is_sequence(&self, operand: usize) -> bool {
        (self.carried()..self.carried() + self.sequences).contains(&operand)
    }

    pub fn streams_at(&self, position: usize) -> u32 {
        self.stream_step.wrapping_mul(position as u32)
    }
}

/// Equal only to its clones, so that ops stay cheap to compare.
#[derive(Clone)]
pub struct SharedLoop(Arc<Loop>);

impl Deref for SharedLoop {
    type Target = Loop;

    fn deref(&self) -> &Loop {
        &self.0
    }
}

impl PartialEq for SharedLoop {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for SharedLoop {}

impl Hash for SharedLoop {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for SharedLoop {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let order = if self.turns.backwards {
            " backwards"
        } else {
            ""
        };
        let (turns, carried, sequences) = (self.turns.count, self.carried(), self.sequences);
        write!(
            f,
            "{turns} turns{order}, {carried} carried, {sequences} in sequence"
        )
    }
}

/// A loop while one turn of it is written among the other nodes of a builder. What depends on its
/// variables, or is drawn meanwhile, becomes the body; all else is computed once, outside.
pub struct OpenLoop {
    turns: Turns,
    first_node: usize,
    first_stream: u32,
    /// Given if the body draws from the streams of another loop.
    pub stream_step: Option<u32>,
    /// Each variable, with its first value.
    carried: Vec<(Id, Id)>,
    /// The nodes that stand for a position of a sequence, with that sequence.
    elements: BTreeMap<Id, Id>,
}

pub struct LoopResults {
    pub last: Vec<Id>,
    pub stacked: Vec<Id>,
}

impl OpenLoop {
    pub fn new(b: &Builder, turns: Turns) -> Self {
        Self {
            turns,
            first_node: b.graph().nodes.len(),
            first_stream: b.random_streams,
            stream_step: None,
            carried: Vec::new(),
            elements: BTreeMap::new(),
        }
    }

    fn variable(b: &mut Builder, shape: &[usize]) -> Result<Id> {
        b.apply(Op::Variable(b.graph().nodes.len()), &[], shape)
    }

    /// A value that each turn hands to the next.
    pub fn carry(&mut self, b: &mut Builder, first: Id) -> Result<Id> {
        let shape = b.shape(first).to_vec();
        let variable = Self::variable(b, &shape)?;
        self.carried.push((variable, first));
        Ok(variable)
    }

    /// This turn's index of the leading axis, without that axis.
    pub fn each(&mut self, b: &mut Builder, sequence: Id) -> Result<Id> {
        let shape = b.shape(sequence)[1..].to_vec();
        let variable = Self::variable(b, &shape)?;
        self.read_from(variable, sequence);
        Ok(variable)
    }

    /// The body will take a node's value from a sequence, and not compute it.
    pub fn read_from(&mut self, node: Id, sequence: Id) {
        self.elements.insert(node, sequence);
    }

    /// `next` has a value for each `carry`. Those of `stacked` are given for every position.
    pub fn close(self, b: &mut Builder, next: &[Id], stacked: &[Id]) -> Result<LoopResults> {
        let computed = stacked.iter().filter(|id| !self.elements.contains_key(id));
        let results = Vec::from_iter(next.iter().chain(computed).copied());
        let (mut body, operands, sequences) = self.extract(b.graph(), &results)?;
        let mut of_body = body.outputs.split_off(next.len()).into_iter();

        let drawn = b.random_streams.wrapping_sub(self.first_stream);
        let all = drawn.wrapping_mul(self.turns.count as u32);
        b.random_streams = self.first_stream.wrapping_add(all);
        let looped = SharedLoop(Arc::new(Loop {
            turns: self.turns,
            sequences,
            stream_step: self.stream_step.unwrap_or(drawn),
            body,
        }));
        let handle = b.apply(Op::Loop(looped), &operands, &[])?;
        let last = |(index, &(variable, _)): (usize, &(Id, Id))| {
            let shape = b.shape(variable).to_vec();
            b.apply(Op::Last(index), &[handle], &shape)
        };
        let last = self.carried.iter().enumerate().map(last);
        let last = last.collect::<Result<_>>()?;
        let stacked = stacked.iter().map(|id| match self.elements.get(id) {
            Some(&sequence) => Ok(sequence),
            None => b.stacked(handle, of_body.next().expect("one for each")),
        });
        let stacked = stacked.collect::<Result<_>>()?;
        Ok(LoopResults { last, stacked })
    }

    /// The body that gives these results, its operands, and how many of them are sequences.
    fn extract(&self, graph: &Graph, results: &[Id]) -> Result<(Graph, Vec<Id>, usize)> {
        let is_carried = |id: Id| self.carried.iter().any(|&(variable, _)| variable == id);
        let is_given = |id: Id| is_carried(id) || self.elements.contains_key(&id);
        let mut inside = Vec::new();
        let is_inside = |inside: &[bool], id: Id| {
            let index = id.0.checked_sub(self.first_node);
            index.is_some_and(|index| inside[index])
        };
        for (id, node) in graph.iter().skip(self.first_node) {
            let follows = node.inputs.iter().any(|&input| is_inside(&inside, input));
            inside.push(follows || is_given(id) || draws(node));
        }
        let is_computed =
            |id: Id| is_inside(&inside, id) && !is_given(id) || graph.scalar(id).is_some();

        let (mut needed, mut pending) = (std::collections::BTreeSet::new(), results.to_vec());
        while let Some(id) = pending.pop() {
            if needed.insert(id) && is_computed(id) {
                pending.extend(&graph[id].inputs);
            }
        }
        let elements = self.elements.iter().filter(|(id, _)| needed.contains(id));
        let mut given = self.carried.clone();
        given.extend(elements.map(|(&id, &sequence)| (id, sequence)));
        let sequences = given.len() - self.carried.len();
        let fixed = needed
            .iter()
            .filter(|&&id| !is_computed(id) && !is_given(id));
        given.extend(fixed.map(|&id| (id, id)));

        let (mut body, mut new) = (Builder::new(), HashMap::new());
        for (slot, &(id, _)) in given.iter().enumerate() {
            new.insert(id, body.input(slot, &graph[id].shape)?);
        }
        for &id in needed.iter().filter(|&&id| is_computed(id)) {
            let inputs = Vec::from_iter(graph[id].inputs.iter().map(|input| new[input]));
            new.insert(id, body.copy(&graph[id], &inputs)?);
        }
        let outputs = results.iter().map(|id| new[id]).collect();
        let operands = given.into_iter().map(|(_, operand)| operand).collect();
        Ok((body.finish(outputs, Vec::new()), operands, sequences))
    }
}

fn draws(node: &Node) -> bool {
    match &node.op {
        Op::Random(_) => true,
        Op::Loop(inner) => inner.body.nodes.iter().any(draws),
        _ => false,
    }
}

impl Builder {
    /// The value of a node of this loop's body at each position, along a new leading axis.
    pub fn stacked(&mut self, handle: Id, node: Id) -> Result<Id> {
        let Op::Loop(looped) = &self.graph()[handle].op else {
            anyhow::bail!("internal error: {handle} is no loop");
        };
        let shape = [&[looped.turns.count], &looped.body[node].shape[..]].concat();
        self.apply(Op::Stacked(node), &[handle], &shape)
    }
}
