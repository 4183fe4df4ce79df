//! A `WHILE` that counts its turns. In a file it has two subgraphs; in a `Model` its body lies among the other
//! operators, so that every pass sees it:
//!
//! - An `Enter` takes the first values of what is carried, and gives the tensors that the body sees them as.
//!   The first is the counter.
//! - The body may read any tensor from before the loop.
//! - A `While` takes the next values, and gives the last ones. It has `Field::Count`, where the counter ends.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use super::{Builtin, Endpoint, Field, Model, Operator, Options, Tensor, Type};

impl Model {
    /// The operators of each loop, from its `Enter` to its `While`. None is within another.
    pub fn loops(&self) -> Vec<RangeInclusive<usize>> {
        let positions =
            |kind| (0..self.operators.len()).filter(move |&at| self.operators[at].kind == kind);
        let ends = positions(Builtin::Enter).zip(positions(Builtin::While));
        ends.map(|(first, last)| first..=last).collect()
    }

    /// Moves what is the same in every turn to before its loop, where later operators can read it too.
    pub(super) fn hoist_out_of_loops(&mut self) {
        for range in self.loops() {
            let (operators, mut varying) = (&mut self.operators[range], HashSet::new());
            let mut varies = |operator: &Operator| {
                let varies = operator.kind == Builtin::Enter
                    || operator.operands().any(|x| varying.contains(&x));
                varying.extend(operator.outputs.iter().copied().filter(|_| varies));
                varies
            };
            let (inside, before): (Vec<_>, Vec<_>) =
                operators.iter().cloned().partition(|it| varies(it));
            operators.clone_from_slice(&[before, inside].concat());
        }
    }

    /// The main graph, then the condition and the body of each loop.
    pub(super) fn subgraphs(&self) -> Vec<Model> {
        let (mut main, mut others) = (self.clone(), Vec::new());
        for range in self.loops().into_iter().rev() {
            let [enter, body @ .., end] = &self.operators[range.clone()] else {
                unreachable!("a loop has two ends");
            };
            // What the body reads from outside goes through it unchanged.
            let mut known: HashSet<_> = enter
                .outputs
                .iter()
                .chain(body.iter().flat_map(|it| &it.outputs))
                .copied()
                .collect();
            let read = body.iter().flat_map(Operator::operands);
            let passed =
                Vec::from_iter(read.filter(|&x| !self.tensors[x].is_constant() && known.insert(x)));
            let with_passed = |own: Vec<usize>| [own, passed.clone()].concat();
            let seen = with_passed(enter.outputs.clone());

            let mut condition = self.part(Vec::new(), &seen, &[]);
            let count = condition.add_integers(&[end.options.get(Field::Count)], &[1]);
            let goes_on = condition.add(Tensor::new("goes_on", Type::BOOL, &[1]));
            condition.operators =
                vec![Operator::new(Builtin::Less, &[seen[0], count], goes_on, "")];
            condition.outputs = endpoints(&[goes_on]);
            let next = with_passed(end.operands().collect());
            others.extend([condition, self.part(body.to_vec(), &seen, &next)]);

            let unused = passed.iter().map(|&x| {
                let name = format!("{}:after_loop_{}", self.tensors[x].name, others.len() / 2);
                main.add(Tensor {
                    name,
                    ..self.tensors[x].clone()
                })
            });
            let whole = Operator {
                inputs: with_passed(enter.operands().collect())
                    .into_iter()
                    .map(Some)
                    .collect(),
                outputs: end.outputs.iter().copied().chain(unused).collect(),
                options: Options::default()
                    .with(Field::Condition, others.len() as i32 - 1)
                    .with(Field::Body, others.len() as i32),
                ..end.clone()
            };
            main.operators.splice(range, [whole]);
        }
        others.insert(0, main);
        if others.len() > 1 {
            others.iter_mut().for_each(Model::renumber_tensors);
        }
        others
    }

    fn part(&self, operators: Vec<Operator>, inputs: &[usize], outputs: &[usize]) -> Model {
        Model {
            tensors: self.tensors.clone(),
            operators,
            inputs: endpoints(inputs),
            outputs: endpoints(outputs),
            ..Model::default()
        }
    }

    /// Adds a file's `WHILE` with its body. Returns false unless its condition only counts.
    pub(super) fn add_loop(&mut self, whole: &Operator, condition: &Model, body: &Model) -> bool {
        let sizes = [
            whole.operands().count(),
            whole.outputs.len(),
            body.inputs.len(),
            body.outputs.len(),
        ];
        let is_nested = body.operators.iter().any(|it| it.kind == Builtin::While);
        let Some(count) = condition
            .counts_to()
            .filter(|_| sizes == [condition.inputs.len(); 4] && !is_nested)
        else {
            return false;
        };
        let first = self.tensors.len();
        self.tensors.extend_from_slice(&body.tensors);
        self.operators.push(Operator {
            kind: Builtin::Enter,
            outputs: body.inputs.iter().map(|it| first + it.tensor).collect(),
            ..whole.clone()
        });
        for mut operator in body.operators.iter().cloned() {
            let tensors = operator
                .inputs
                .iter_mut()
                .flatten()
                .chain(&mut operator.outputs);
            tensors.for_each(|tensor| *tensor += first);
            self.operators.push(operator);
        }
        self.operators.push(Operator {
            inputs: body
                .outputs
                .iter()
                .map(|it| Some(first + it.tensor))
                .collect(),
            options: Options::default().with(Field::Count, count),
            ..whole.clone()
        });
        true
    }

    /// The constant of a condition that is only `first input < constant`.
    fn counts_to(&self) -> Option<i32> {
        let [less] = &self.operators[..] else {
            return None;
        };
        let &[count] = &self.tensors[less.input(1)?].floats().ok()?[..] else {
            return None;
        };
        let fits = less.kind == Builtin::Less
            && less.input(0)? == self.inputs.first()?.tensor
            && less.outputs == self.output_tensors()
            && count.fract() == 0.0;
        fits.then_some(count as i32)
    }
}

fn endpoints(tensors: &[usize]) -> Vec<Endpoint> {
    let endpoint = |&tensor: &usize| Endpoint {
        name: String::new(),
        tensor,
    };
    tensors.iter().map(endpoint).collect()
}
