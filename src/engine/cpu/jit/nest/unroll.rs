//! Writes one block: the terms of a point, for each vector of a few rows and columns.

use std::collections::HashMap;

use super::point::Term;
use super::{Nest, Spot};
use crate::engine::cpu::jit::routine::{
    Constant, Instruction, Lanes, Primitive, Processor, Statement, Value,
};

pub fn unroll(nest: &Nest, spots: &[Spot], processor: Processor) -> Statement {
    let mut block = Block {
        nest,
        processor,
        instructions: Vec::new(),
        known: HashMap::new(),
        sums: 0,
        totals: Vec::new(),
    };
    // Points take turns term by term, so that their chains of dependent operations overlap.
    let together = (processor.registers.saturating_sub(3) / most_alive(&nest.terms)).clamp(1, 6);
    for group in spots.chunks(spots.len().div_ceil(spots.len().div_ceil(together))) {
        let mut values = vec![Vec::new(); group.len()];
        for &term in &nest.terms {
            for (&spot, values) in group.iter().zip(&mut values) {
                values.push(block.term(term, spot, values));
            }
        }
    }
    Statement::Block {
        instructions: block.finish(),
        lanes: spots[0].count,
    }
}

/// The most results of one point that wait for a reader at a time.
pub fn most_alive(terms: &[Term]) -> usize {
    let mut alive: Vec<usize> = Vec::new();
    let mut most = 1;
    for (index, term) in terms.iter().enumerate().rev() {
        let is_needed = alive.contains(&index);
        alive.retain(|&other| other != index);
        let operands: &[usize] = match term {
            Term::Apply(_, operands) if is_needed => operands,
            Term::Reduce { value, .. } => match &terms[*value] {
                Term::Apply(Primitive::Mul, factors) => factors,
                _ => std::slice::from_ref(value),
            },
            Term::Write { value, .. } => std::slice::from_ref(value),
            _ => &[],
        };
        for operand in operands {
            if matches!(terms[*operand], Term::Apply(..)) && !alive.contains(operand) {
                alive.push(*operand);
            }
        }
        most = most.max(alive.len());
    }
    most
}

/// A reduction's result so far.
struct Total {
    place: Lanes,
    by: Primitive,
    value: Value,
    /// The instruction after which it is complete.
    after: usize,
}

struct Block<'a> {
    nest: &'a Nest,
    processor: Processor,
    instructions: Vec<Instruction>,
    known: HashMap<Instruction, Value>,
    totals: Vec<Total>,
    /// How many of the product's sums the points so far have taken.
    sums: usize,
}

impl Block<'_> {
    fn push(&mut self, instruction: Instruction) -> Value {
        *self.known.entry(instruction).or_insert_with(|| {
            self.instructions.push(instruction);
            self.instructions.len() - 1
        })
    }

    fn apply(&mut self, primitive: Primitive, a: Value, b: Value) -> Value {
        self.push(Instruction::Apply(primitive, [a, b, a]))
    }

    fn lanes(&self, stream: usize, spot: Spot) -> Lanes {
        self.nest.lanes(self.nest.streams[stream], spot)
    }

    fn term(&mut self, term: Term, spot: Spot, values: &[Value]) -> Value {
        match term {
            Term::Literal(bits) => self.push(Instruction::Constant(Constant::Splat(bits))),
            Term::Sum => {
                self.sums += 1;
                self.push(Instruction::Sum(self.sums - 1))
            }
            Term::Read { stream } => self.push(Instruction::Load(self.lanes(stream, spot))),
            Term::Apply(primitive, operands) => self.push(Instruction::Apply(
                primitive,
                operands.map(|term| values[term]),
            )),
            Term::Write { stream, value } => {
                self.push(Instruction::Store(self.lanes(stream, spot), values[value]))
            }
            Term::Reduce { stream, value, by } => {
                self.reduce(self.lanes(stream, spot), values[value], by)
            }
        }
    }

    fn reduce(&mut self, mut place: Lanes, mut value: Value, by: Primitive) -> Value {
        let neutral = if by == Primitive::Max {
            f32::NEG_INFINITY
        } else {
            0.0
        };
        let neutral = self.push(Instruction::Constant(Constant::Splat(neutral.to_bits())));
        if place.stride == 0 {
            if place.count < self.processor.lanes {
                let mask = self.push(Instruction::Constant(Constant::FirstLanes(place.count)));
                value = self.push(Instruction::Apply(Primitive::Blend, [mask, value, neutral]));
            }
            place.count = 1;
        }
        let earlier = self.totals.iter().position(|total| total.place == place);
        let so_far = match earlier {
            Some(index) => Some(self.totals.remove(index).value),
            None => (place.stride != 0).then(|| self.push(Instruction::Load(place))),
        };
        let value = match (so_far, self.instructions[value], by) {
            // A total outlives its point, whose stores may change what a later load would find.
            (None, Instruction::Load(_), _) => self.apply(by, neutral, value),
            (None, ..) => value,
            (Some(sum), Instruction::Apply(Primitive::Mul, [a, b, _]), Primitive::Add) => {
                self.push(Instruction::Apply(Primitive::MulAdd, [a, b, sum]))
            }
            (Some(so_far), ..) => self.apply(by, so_far, value),
        };
        self.totals.push(Total {
            place,
            by,
            value,
            after: self.instructions.len() - 1,
        });
        value
    }

    /// Stores each total as soon as it is complete, and leaves out what nothing reads.
    fn finish(mut self) -> Vec<Instruction> {
        let mut turns: Vec<_> = (0..self.instructions.len()).collect();
        for Total {
            place,
            by,
            mut value,
            after,
        } in std::mem::take(&mut self.totals)
        {
            if place.stride == 0 {
                let fold = if by == Primitive::Max {
                    Primitive::MaxOfLanes
                } else {
                    Primitive::SumOfLanes
                };
                let (folded, so_far) = (
                    self.apply(fold, value, value),
                    self.push(Instruction::Load(place)),
                );
                value = self.apply(by, so_far, folded);
            }
            self.push(Instruction::Store(place, value));
            turns.resize(self.instructions.len(), after);
        }

        let is_store = |instruction: &Instruction| matches!(instruction, Instruction::Store(..));
        let mut needed: Vec<_> = self.instructions.iter().map(is_store).collect();
        for (index, instruction) in self.instructions.iter().enumerate().rev() {
            if needed[index] {
                instruction
                    .operands()
                    .iter()
                    .for_each(|&operand| needed[operand] = true);
            }
        }
        let mut order: Vec<_> = (0..needed.len()).filter(|&index| needed[index]).collect();
        order.sort_by_key(|&index| turns[index]);
        let mut new = vec![0; needed.len()];
        order
            .iter()
            .enumerate()
            .for_each(|(position, &index)| new[index] = position);
        let renumbered = |index: usize| match self.instructions[index] {
            Instruction::Store(to, value) => Instruction::Store(to, new[value]),
            Instruction::Apply(primitive, operands) => {
                Instruction::Apply(primitive, operands.map(|value| new[value]))
            }
            source => source,
        };
        order.into_iter().map(renumbered).collect()
    }
}
