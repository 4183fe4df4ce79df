//! Chooses the instructions for a step's formulas.

use super::instruction::{Function, Instruction, Operation};
use crate::compile::Formula;
use crate::ir::{Binary, Unary};

/// One way to compute a value: the operation, and its operands with `x` first.
type Form = (Operation, Vec<usize>);

/// Formulas over numbered values; those from `first` on are the formulas' own.
pub struct Selector {
    formulas: Vec<(Formula, Vec<usize>)>,
    first: usize,
    /// Each value to compute, with its equivalent forms.
    wanted: Vec<(usize, Vec<Form>, Option<Function>)>,
}

impl Selector {
    pub fn new(formulas: Vec<(Formula, Vec<usize>)>, first: usize) -> Self {
        let mut selector = Self {
            formulas,
            first,
            wanted: Vec::new(),
        };
        selector.wanted = (0..selector.formulas.len())
            .map(|index| selector.forms(index))
            .collect();
        selector
    }

    /// Adds `value` to `total` as soon as it can be had.
    pub fn add_total(&mut self, value: usize, total: usize) {
        let forms = match self.operands_of(value, Binary::Mul) {
            Some([a, b]) => vec![
                (Operation::TotalProduct, vec![a, b]),
                (Operation::TotalProduct, vec![b, a]),
            ],
            None => vec![(Operation::Total, vec![value])],
        };
        let last_operand = self
            .wanted
            .iter()
            .rposition(|(result, ..)| forms[0].1.contains(result));
        self.wanted.insert(
            last_operand.map_or(0, |index| index + 1),
            (total, forms, None),
        );
    }

    /// The instructions that `results` need, each taking from the accumulator what it can.
    pub fn finish(
        mut self,
        values: usize,
        results: impl Iterator<Item = usize>,
    ) -> Vec<Instruction> {
        let mut in_memory = vec![false; values];
        results.for_each(|value| in_memory[value] = true);
        let mut needed = in_memory.clone();
        for (result, forms, _) in self.wanted.iter().rev() {
            if needed[*result] {
                forms[0].1.iter().for_each(|&value| needed[value] = true);
            }
        }
        self.wanted.retain(|(result, ..)| needed[*result]);

        let mut held = None;
        let mut instructions = Vec::new();
        for (result, forms, function) in self.wanted {
            let (operation, operands) = forms
                .iter()
                .find(|(_, operands)| operands.first() == held.as_ref())
                .unwrap_or(&forms[0]);
            let x = operands.first().copied().unwrap_or(result);
            let chained = function.is_none() && held == Some(x);
            operands[usize::from(chained)..]
                .iter()
                .for_each(|&value| in_memory[value] = true);
            held = match operation {
                Operation::InMemory => None,
                Operation::Total | Operation::TotalProduct => Some(x),
                _ => Some(result),
            };
            instructions.push(Instruction {
                operation: *operation,
                function,
                operands: std::array::from_fn(|slot| operands.get(slot).copied().unwrap_or(x)),
                result,
                loads: function.is_none() && !chained,
                writes: held == Some(result),
            });
        }
        instructions
            .iter_mut()
            .for_each(|instruction| instruction.writes &= in_memory[instruction.result]);
        instructions
    }

    /// The operands of `value`, if it is computed here by `kind`.
    fn operands_of(&self, value: usize, kind: Binary) -> Option<[usize; 2]> {
        let (formula, operands) = self.formulas.get(value.checked_sub(self.first)?)?;
        (*formula == Formula::Binary(kind)).then(|| [operands[0], operands[1]])
    }

    /// A sum takes in a product that feeds it, and a selection takes in its comparison.
    fn forms(&self, index: usize) -> (usize, Vec<Form>, Option<Function>) {
        use Operation::*;
        let (formula, operands) = &self.formulas[index];
        let in_memory = |function| {
            (
                self.first + index,
                vec![(InMemory, operands.clone())],
                Some(function),
            )
        };
        let with_product = |[a, b]: [usize; 2], other, as_factor, as_term: Option<Operation>| {
            let factors = [
                (as_factor, vec![a, b, other]),
                (as_factor, vec![b, a, other]),
            ];
            factors
                .into_iter()
                .chain(as_term.map(|operation| (operation, vec![other, a, b])))
                .collect()
        };
        let forms = match (*formula, &operands[..]) {
            (Formula::Unary(Unary::Neg), _) => vec![(Neg, operands.clone())],
            (Formula::Unary(Unary::Relu), _) => vec![(Relu, operands.clone())],
            (Formula::Binary(Binary::Mul), &[a, b]) => vec![(Mul, vec![a, b]), (Mul, vec![b, a])],
            (Formula::Binary(kind @ (Binary::Add | Binary::Sub)), &[a, b]) => {
                match (
                    self.operands_of(a, Binary::Mul),
                    self.operands_of(b, Binary::Mul),
                    kind,
                ) {
                    (_, Some(factors), Binary::Add) => {
                        with_product(factors, a, MulAdd, Some(AddProduct))
                    }
                    (_, Some(factors), _) => with_product(factors, a, MulSubFrom, Some(SubProduct)),
                    (Some(factors), _, Binary::Add) => {
                        with_product(factors, b, MulAdd, Some(AddProduct))
                    }
                    (Some(factors), _, _) => with_product(factors, b, MulSub, None),
                    (_, _, Binary::Add) => vec![(Add, vec![a, b]), (Add, vec![b, a])],
                    _ => vec![(Sub, vec![a, b]), (SubFrom, vec![b, a])],
                }
            }
            (Formula::Select, _) => match self.operands_of(operands[0], Binary::Less) {
                Some([a, b]) => vec![(KeepIfLess, vec![operands[1], a, b, operands[2]])],
                None => return in_memory(Function::Select),
            },
            (Formula::Unary(kind), _) => return in_memory(Function::Unary(kind)),
            (Formula::Binary(kind), _) => return in_memory(Function::Binary(kind)),
            (Formula::Random { stream, per_sample }, _) => {
                return in_memory(Function::Random { stream, per_sample });
            }
        };
        (self.first + index, forms, None)
    }
}
