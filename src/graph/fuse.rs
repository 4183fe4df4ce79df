//! Decides which nodes run together, and in what order.

use std::collections::BTreeSet;

use crate::ir::{Binary, Graph, Id, Node, Op, Reduction, Unary};

/// How much an engine takes into one step.
#[derive(Clone, Copy)]
pub struct FusionLimits {
    pub group: usize,
    /// The groups that may grow at once.
    pub open_groups: usize,
    /// The operations that are done again to save storing a value.
    pub recomputed: usize,
}

pub enum Unit {
    /// Pointwise nodes and reductions over one shape, in order.
    Group(Vec<Id>),
    Product(Chain),
    Single(Id),
    /// The point from which this reading is known.
    Reading(Id),
}

/// A product and the pointwise nodes that become its epilogue.
#[derive(Clone)]
pub struct Chain {
    pub product: Id,
    pub factor: Option<Id>,
    pub negate: bool,
    pub addend: Option<Id>,
    pub relu: bool,
    pub result: Id,
}

pub struct Fusion {
    pub units: Vec<Unit>,
    /// The node itself, or the one that it only reshapes by axes of size 1.
    pub alias: Vec<Id>,
    /// Never stored: each step that reads it computes it again.
    pub recomputed: Vec<bool>,
    /// Read from memory by some step.
    pub stored: Vec<bool>,
}

impl Fusion {
    /// A line for each unit, with its nodes as the graph numbers them.
    pub fn list(&self, graph: &Graph) -> Vec<String> {
        let line = |unit: &Unit| {
            let (kind, ids) = match unit {
                Unit::Group(members) => ("group", members.clone()),
                Unit::Product(chain) if chain.result == chain.product => {
                    ("product", vec![chain.product])
                }
                Unit::Product(chain) => ("product", vec![chain.product, chain.result]),
                Unit::Single(id) => ("single", vec![*id]),
                Unit::Reading(id) => ("reading", vec![*id]),
            };
            let nodes = ids
                .iter()
                .map(|&id| format!("{id} {}", graph[id].op.name()));
            format!(
                "{kind} {}  # {}",
                Vec::from_iter(nodes).join(", "),
                graph.layer_name(ids[0])
            )
        };
        self.units.iter().map(line).collect()
    }
}

pub fn is_product(op: &Op) -> bool {
    matches!(
        op,
        Op::MatMul
            | Op::Conv { .. }
            | Op::ConvTranspose { .. }
            | Op::ConvFilterGrad { .. }
            | Op::PooledFilterGrad { .. }
    )
}

fn is_pointwise(op: &Op) -> bool {
    matches!(
        op,
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Random(_)
    )
}

pub fn is_cheap(op: &Op) -> bool {
    match op {
        Op::Unary(kind) => matches!(kind, Unary::Neg | Unary::Abs | Unary::Relu),
        Op::Binary(kind) => !matches!(kind, Binary::Div | Binary::Pow),
        _ => is_pointwise(op),
    }
}

/// The node whose shape a pointwise node or a reduction runs over.
pub fn domain<'a>(graph: &'a Graph, node: &'a Node) -> Option<&'a Node> {
    match node.op {
        Op::Reduce { .. } => Some(&graph[node.inputs[0]]),
        _ => is_pointwise(&node.op).then_some(node),
    }
}

fn same_axes(a: &Node, b: &Node) -> bool {
    let real = |size: &&usize| **size > 1;
    a.shape.iter().filter(real).eq(b.shape.iter().filter(real))
}

/// For each node, the one whose memory it is a view of.
pub fn roots(graph: &Graph) -> Vec<Id> {
    follow(graph, |node| node.op.is_view())
}

fn follow(graph: &Graph, passes_through: impl Fn(&Node) -> bool) -> Vec<Id> {
    let mut ends: Vec<Id> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.iter() {
        ends.push(if passes_through(node) {
            ends[node.inputs[0].0]
        } else {
            id
        });
    }
    ends
}

pub fn fuse(graph: &Graph, limits: FusionLimits) -> Fusion {
    let count = graph.nodes.len();
    let alias = follow(graph, |node| {
        node.op == Op::Reshape && same_axes(node, &graph[node.inputs[0]])
    });
    // A result must be stored as it is, so nothing is fused onto it.
    let mut readers = graph.readers();
    graph.results().for_each(|id| readers[id.0].clear());
    let (mut chains, in_chain) = chains(graph, &readers);
    let mut fuser = Fuser {
        graph,
        limits,
        roots: roots(graph),
        fusion: Fusion {
            units: Vec::new(),
            alias,
            recomputed: vec![false; count],
            stored: vec![false; count],
        },
        open: Vec::new(),
    };
    fuser.mark_stored(&in_chain);
    fuser.mark_recomputed(&in_chain, &readers);

    let mut readings: BTreeSet<_> = graph.readings().collect();
    for (id, node) in graph.iter() {
        if let Some(chain) = chains[id.0].take() {
            fuser.run_alone(Unit::Product(chain));
        } else if in_chain[id.0]
            || fuser.fusion.recomputed[id.0]
            || node.op.is_view()
            || node.op.is_source()
            || matches!(node.op, Op::Last(_) | Op::Stacked(_))
        {
        } else if let Some(domain) = domain(graph, node) {
            fuser.join(id, domain);
        } else {
            fuser.run_alone(Unit::Single(id));
        }
        // Only an update has to wait for a reading.
        if !graph.updates.is_empty() && readings.remove(&id) {
            fuser.run_alone(Unit::Reading(id));
        }
    }
    fuser.close(|_| true);
    fuser
        .fusion
        .units
        .extend(readings.into_iter().map(Unit::Reading));
    fuser.fusion
}

/// Each product's chain, filed under its result, and the nodes that chains cover.
fn chains(graph: &Graph, readers: &[Vec<Id>]) -> (Vec<Option<Chain>>, Vec<bool>) {
    let mut chains = vec![None; graph.nodes.len()];
    let mut covered = vec![false; graph.nodes.len()];
    // Backwards, so that of two products that are added, the later takes the sum.
    for (product, node) in graph.iter().rev().filter(|(_, node)| is_product(&node.op)) {
        let mut chain = Chain {
            product,
            factor: None,
            negate: false,
            addend: None,
            relu: false,
            result: product,
        };
        covered[product.0] = true;
        while let &[next] = &readers[chain.result.0][..] {
            let reader = &graph[next];
            if covered[next.0] || chain.relu || reader.shape != node.shape {
                break;
            }
            let other = reader
                .inputs
                .iter()
                .copied()
                .find(|&input| input != chain.result);
            let has_columns = |other: Id| {
                chain.addend.is_none() && graph[other].shape.last() == node.shape.last()
            };
            match (&reader.op, other) {
                (Op::Unary(Unary::Relu), _) => chain.relu = true,
                (Op::Binary(Binary::Mul), Some(other))
                    if chain.result == product && graph[other].size() == 1 =>
                {
                    chain.factor = Some(other)
                }
                (Op::Binary(Binary::Add), Some(other)) if has_columns(other) => {
                    chain.addend = Some(other)
                }
                (Op::Binary(Binary::Sub), Some(other))
                    if has_columns(other) && other == reader.inputs[0] =>
                {
                    (chain.addend, chain.negate) = (Some(other), true);
                }
                _ => break,
            }
            covered[next.0] = true;
            chain.result = next;
        }
        let result = chain.result;
        chains[result.0] = Some(chain);
    }
    (chains, covered)
}

struct Fuser<'a> {
    graph: &'a Graph,
    limits: FusionLimits,
    roots: Vec<Id>,
    fusion: Fusion,
    /// Groups that can still grow, with their domains. None of them depends on another.
    open: Vec<(&'a Node, Vec<Id>)>,
}

impl<'a> Fuser<'a> {
    /// Marks what must be in memory however the groups fall.
    fn mark_stored(&mut self, in_chain: &[bool]) {
        let graph = self.graph;
        for (id, node) in graph
            .iter()
            .filter(|(id, _)| self.fusion.alias[id.0] == *id)
        {
            let domain = domain(graph, node).filter(|_| !in_chain[id.0]);
            // A maximum is compared with its operand, which computing again could round differently.
            let exact = matches!(
                node.op,
                Op::Reduce {
                    kind: Reduction::Max,
                    ..
                }
            );
            for input in &node.inputs {
                if exact || domain.is_none_or(|domain| domain.size() != graph[*input].size()) {
                    self.fusion.stored[self.roots[input.0].0] = true;
                }
            }
        }
        graph
            .results()
            .for_each(|id| self.fusion.stored[self.roots[id.0].0] = true);
    }

    /// A cheap function of one full-size value costs no more to read than its result would.
    fn mark_recomputed(&mut self, in_chain: &[bool], readers: &[Vec<Id>]) {
        let graph = self.graph;
        let mut costs = vec![0; graph.nodes.len()];
        for (id, node) in graph.iter() {
            // A squashed value whose operand has other readers would be kept as well as that operand.
            let is_second_copy = matches!(node.op, Op::Unary(Unary::Tanh | Unary::Sigmoid))
                && readers[node.inputs[0].0].len() > 1;
            if !(is_cheap(&node.op) || is_second_copy) || in_chain[id.0] || self.fusion.stored[id.0]
            {
                continue;
            }
            costs[id.0] = 1 + node
                .inputs
                .iter()
                .map(|input| costs[self.fusion.alias[input.0].0])
                .sum::<usize>();
            let is_large = |leaf: &&Id| {
                graph[**leaf].size().min(graph[self.roots[leaf.0]].size()) == node.size()
            };
            if costs[id.0] <= self.limits.recomputed
                && self.leaves(id).iter().filter(is_large).count() <= 1
            {
                self.fusion.recomputed[id.0] = true;
            } else {
                costs[id.0] = 0;
            }
        }
    }

    /// What a node reads, looking through recomputed nodes.
    fn leaves(&self, id: Id) -> Vec<Id> {
        let mut leaves = Vec::new();
        let mut stack = vec![id];
        while let Some(id) = stack.pop() {
            for input in &self.graph[id].inputs {
                let input = self.fusion.alias[input.0];
                if self.fusion.recomputed[input.0] {
                    stack.push(input);
                } else if !leaves.contains(&input) {
                    leaves.push(input);
                }
            }
        }
        leaves
    }

    fn join(&mut self, id: Id, domain: &'a Node) {
        let (graph, leaves) = (self.graph, self.leaves(id));
        let in_step =
            |leaf: &&Id| is_pointwise(&graph[**leaf].op) && graph[**leaf].size() == domain.size();
        let from_memory: Vec<_> = leaves
            .iter()
            .filter(|leaf| !in_step(leaf))
            .map(|leaf| self.roots[leaf.0])
            .collect();
        self.close(|group| group.iter().any(|member| from_memory.contains(member)));

        let fitting = |(other, _): &&(&Node, Vec<Id>)| same_axes(other, domain);
        if self
            .open
            .iter()
            .find(fitting)
            .is_some_and(|(_, group)| group.len() >= self.limits.group)
            || self.open.len() >= self.limits.open_groups
        {
            self.close(|_| true);
        }
        let index = self
            .open
            .iter()
            .position(|group| fitting(&group))
            .unwrap_or_else(|| {
                self.open.push((domain, Vec::new()));
                self.open.len() - 1
            });
        let group = &mut self.open[index].1;
        for leaf in leaves.iter().filter(|leaf| !group.contains(leaf)) {
            self.fusion.stored[self.roots[leaf.0].0] = true;
        }
        group.push(id);
    }

    fn run_alone(&mut self, unit: Unit) {
        self.close(|_| true);
        self.fusion.units.push(unit);
    }

    fn close(&mut self, chosen: impl Fn(&[Id]) -> bool) {
        let closed = self.open.extract_if(.., |(_, group)| chosen(group));
        self.fusion
            .units
            .extend(closed.map(|(_, group)| Unit::Group(group)));
    }
}
