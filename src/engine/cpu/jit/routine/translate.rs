//! Gives a routine's pointers and values their registers, and drives an assembler.
//!
//! The code is a function of the frame and the table of constants. The frame holds the variables,
//! which are the pointers and then a counter for each depth of loop, and after them spilled vectors.

use std::cmp::Reverse;

use super::{Cache, Constant, Instruction, Lanes, Primitive, Routine, Statement, Value, walk};
use crate::engine::cpu::dots::Dot;

pub type Register = u8;

/// A general register and a displacement in bytes.
#[derive(Clone, Copy, PartialEq)]
pub struct Memory(pub Register, pub isize);

impl Memory {
    pub fn plus_floats(self, floats: isize) -> Self {
        Self(self.0, self.1 + 4 * floats)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Register(Register),
    Memory(Memory),
}

pub trait Assembler: Default {
    const LANES: usize;
    const VECTORS: &[Register];
    const GENERAL: &[Register];
    /// Holds a variable that has no register of its own, while it is used.
    const TEMPORARY: Register;
    const FRAME: Register;
    const CONSTANTS: Register;

    fn enter(&mut self);
    fn leave(self) -> Vec<u8>;
    fn position(&self) -> usize;
    fn jump_back_unless_zero(&mut self, register: Register, position: usize);
    fn set(&mut self, register: Register, value: isize);
    fn add(&mut self, register: Register, value: isize);
    fn load_general(&mut self, register: Register, from: Memory);
    fn store_general(&mut self, register: Register, to: Memory);
    fn prefetch(&mut self, line: Memory, cache: Cache);
    /// Touches no memory but that of the `count` lanes.
    fn load(&mut self, vector: Register, from: Memory, stride: isize, count: usize);
    fn store(&mut self, vector: Register, to: Memory, stride: isize, count: usize);
    /// Adds each vector times the scalar to its sum. For `Dot::SevenBits`, the last of `VECTORS` has 1 in every
    /// 16 bits, and the one before it is free.
    fn multiply(&mut self, dot: Dot, sums: &[Register], vectors: &[Register], scalar: Memory);
    /// At most one operand is in memory, and `result` may be any of the others.
    fn apply(&mut self, primitive: Primitive, result: Register, operands: &[Source]);
}

pub struct Translation {
    pub code: Vec<u8>,
    pub constants: Vec<u32>,
    /// In floats.
    pub frame_size: usize,
}

pub fn translate<A: Assembler>(routine: &Routine) -> Translation {
    let homes = homes_of_variables(routine, A::GENERAL);
    let mut translator = Translator {
        assembler: A::default(),
        pointers: routine.pointers,
        first_spill: (8 * homes.len()).next_multiple_of(64),
        homes,
        constants: Vec::new(),
        most_spills: 0,
    };
    translator.assembler.enter();
    for pointer in 0..routine.pointers {
        if let Some(register) = translator.homes[pointer] {
            translator
                .assembler
                .load_general(register, slot::<A>(pointer));
        }
    }
    translator.statements(&routine.statements, 0);
    let lanes = |constant: &Constant| {
        let constant = *constant;
        (0..A::LANES).map(move |lane| constant.lane(lane))
    };
    Translation {
        constants: translator.constants.iter().flat_map(lanes).collect(),
        frame_size: translator.first_spill / 4 + translator.most_spills * A::LANES,
        code: translator.assembler.leave(),
    }
}

fn slot<A: Assembler>(variable: usize) -> Memory {
    Memory(A::FRAME, 8 * variable as isize)
}

/// The most used variables get the registers.
fn homes_of_variables(routine: &Routine, registers: &[Register]) -> Vec<Option<Register>> {
    let mut uses = vec![0; routine.pointers];
    walk(
        &routine.statements,
        &mut |statement, runs, depth| match statement {
            Statement::Block { instructions, .. } => {
                for instruction in instructions {
                    if let Instruction::Load(lanes) | Instruction::Store(lanes, _) = instruction {
                        uses[lanes.pointer] += runs;
                    }
                }
            }
            Statement::Prefetch(..) | Statement::ClearSums(_) => {}
            Statement::Multiply {
                scalars,
                vectors,
                steps,
                ..
            } => {
                scalars
                    .iter()
                    .chain(vectors)
                    .for_each(|lanes| uses[lanes.pointer] += runs * steps);
            }
            Statement::Advance(distances) => {
                for (uses, _) in uses.iter_mut().zip(distances).filter(|(_, by)| **by != 0) {
                    *uses += 2 * runs;
                }
            }
            Statement::Repeat(count, _) => {
                let counter = routine.pointers + depth;
                uses.resize(uses.len().max(counter + 1), 0);
                uses[counter] += 4 * runs * count;
            }
        },
    );
    let mut order: Vec<_> = (0..uses.len()).collect();
    order.sort_by_key(|&variable| Reverse(uses[variable]));
    let mut homes = vec![None; uses.len()];
    for (variable, &register) in order.into_iter().zip(registers) {
        homes[variable] = Some(register);
    }
    homes
}

struct Translator<A> {
    assembler: A,
    pointers: usize,
    homes: Vec<Option<Register>>,
    constants: Vec<Constant>,
    first_spill: usize,
    most_spills: usize,
}

impl<A: Assembler> Translator<A> {
    fn statements(&mut self, statements: &[Statement], depth: usize) {
        for statement in statements {
            match statement {
                Statement::Block { instructions, .. } => Block::new(self, instructions).translate(),
                Statement::Prefetch(lines, cache) => {
                    for &line in lines {
                        let address = self.address(line);
                        self.assembler.prefetch(address, *cache);
                    }
                }
                Statement::ClearSums(count) => {
                    for &sum in &A::VECTORS[..*count] {
                        self.assembler
                            .apply(Primitive::Xor, sum, &[Source::Register(sum); 2]);
                    }
                }
                Statement::Multiply {
                    dot,
                    scalars,
                    vectors,
                    steps,
                    strides,
                } => {
                    if *dot == Dot::SevenBits {
                        let ones = self.constant(Constant::Splat(0x0001_0001));
                        self.assembler
                            .load(A::VECTORS[A::VECTORS.len() - 1], ones, 1, A::LANES);
                    }
                    (0..*steps as isize).for_each(|step| {
                        self.multiply(*dot, scalars, vectors, strides.map(|stride| step * stride))
                    });
                }
                Statement::Advance(distances) => {
                    for (pointer, &by) in distances.iter().enumerate().filter(|(_, by)| **by != 0) {
                        self.add_to(pointer, 4 * by);
                    }
                }
                Statement::Repeat(count, body) => {
                    let counter = self.pointers + depth;
                    self.assembler
                        .set(self.homes[counter].unwrap_or(A::TEMPORARY), *count as isize);
                    self.write_back(counter);
                    let start = self.assembler.position();
                    self.statements(body, depth + 1);
                    let left = self.add_to(counter, -1);
                    self.assembler.jump_back_unless_zero(left, start);
                }
            }
        }
    }

    /// The sums have the first registers, and the vectors those that follow.
    fn multiply(&mut self, dot: Dot, scalars: &[Lanes], vectors: &[Lanes], offsets: [isize; 2]) {
        let (sums, rest) = A::VECTORS.split_at(scalars.len() * vectors.len());
        let registers = &rest[..vectors.len()];
        for (&vector, &register) in vectors.iter().zip(registers) {
            let from = self.address(vector).plus_floats(offsets[1]);
            self.assembler.load(register, from, 1, A::LANES);
        }
        for (&scalar, sums) in scalars.iter().zip(sums.chunks(vectors.len())) {
            let from = self.address(scalar).plus_floats(offsets[0]);
            self.assembler.multiply(dot, sums, registers, from);
        }
    }

    fn fetch(&mut self, variable: usize) -> Register {
        self.homes[variable].unwrap_or_else(|| {
            self.assembler
                .load_general(A::TEMPORARY, slot::<A>(variable));
            A::TEMPORARY
        })
    }

    fn write_back(&mut self, variable: usize) {
        if self.homes[variable].is_none() {
            self.assembler
                .store_general(A::TEMPORARY, slot::<A>(variable));
        }
    }

    fn add_to(&mut self, variable: usize, value: isize) -> Register {
        let register = self.fetch(variable);
        self.assembler.add(register, value);
        self.write_back(variable);
        register
    }

    fn address(&mut self, lanes: Lanes) -> Memory {
        Memory(self.fetch(lanes.pointer), 4 * lanes.offset)
    }

    fn constant(&mut self, constant: Constant) -> Memory {
        let known = self.constants.iter().position(|&known| known == constant);
        let index = known.unwrap_or_else(|| {
            self.constants.push(constant);
            self.constants.len() - 1
        });
        Memory(A::CONSTANTS, (4 * A::LANES * index) as isize)
    }
}

/// The vector registers while one block is translated.
struct Block<'a, A> {
    outer: &'a mut Translator<A>,
    instructions: &'a [Instruction],
    /// For each value, the instructions that have yet to read it, the next one last.
    readers: Vec<Vec<usize>>,
    /// The value in each of `A::VECTORS`.
    held: Vec<Option<Value>>,
    spilled: Vec<Value>,
}

impl<'a, A: Assembler> Block<'a, A> {
    fn new(outer: &'a mut Translator<A>, instructions: &'a [Instruction]) -> Self {
        let mut readers = vec![Vec::new(); instructions.len()];
        let mut held = vec![None; A::VECTORS.len()];
        for (index, instruction) in instructions.iter().enumerate().rev() {
            if let Instruction::Sum(sum) = *instruction {
                held[sum] = Some(index);
            }
            for &operand in instruction.operands() {
                readers[operand].push(index);
            }
        }
        Self {
            outer,
            instructions,
            readers,
            held,
            spilled: Vec::new(),
        }
    }

    fn translate(mut self) {
        for (index, instruction) in self.instructions.iter().enumerate() {
            match *instruction {
                Instruction::Constant(_) | Instruction::Sum(_) | Instruction::Load(_) => {}
                Instruction::Store(to, value) => {
                    let vector = self.bring(value, &[]);
                    let address = self.outer.address(to);
                    self.outer
                        .assembler
                        .store(vector, address, to.stride, to.count);
                    self.release(&[value]);
                }
                Instruction::Apply(primitive, _) => {
                    self.apply(primitive, instruction.operands(), index)
                }
            }
        }
        self.outer.most_spills = self.outer.most_spills.max(self.spilled.len());
    }

    fn apply(&mut self, primitive: Primitive, operands: &[Value], result: Value) {
        let in_memory = operands
            .iter()
            .copied()
            .rfind(|&value| self.is_best_left_in_memory(value, operands));
        let mut sources: Vec<_> = (operands.iter())
            .map(|&value| {
                (Some(value) != in_memory).then(|| Source::Register(self.bring(value, operands)))
            })
            .collect();
        let place = self
            .release(operands)
            .unwrap_or_else(|| self.make_room(operands));
        self.held[place] = Some(result);
        // Last, since it may take the temporary register.
        let memory = in_memory.map(|value| Source::Memory(self.home(value)));
        let sources: Vec<_> = sources
            .iter_mut()
            .filter_map(|source| source.or(memory))
            .collect();
        self.outer
            .assembler
            .apply(primitive, A::VECTORS[place], &sources);
    }

    fn is_best_left_in_memory(&self, value: Value, operands: &[Value]) -> bool {
        self.layout(value) == (1, A::LANES)
            && !self.held.contains(&Some(value))
            && operands.iter().filter(|&&other| other == value).count() == 1
            && (self.readers[value].len() == 1 || !self.held.contains(&None))
    }

    /// Counts these reads as done. Returns the register that this freed for the last of them.
    fn release(&mut self, operands: &[Value]) -> Option<usize> {
        let mut freed = None;
        for &value in operands {
            self.readers[value].pop();
            if let Some(place) = self
                .place_of(value)
                .filter(|_| self.readers[value].is_empty())
            {
                (self.held[place], freed) = (None, Some(place));
            }
        }
        freed
    }

    fn place_of(&self, value: Value) -> Option<usize> {
        self.held.iter().position(|&held| held == Some(value))
    }

    fn bring(&mut self, value: Value, keep: &[Value]) -> Register {
        let place = self.place_of(value).unwrap_or_else(|| {
            let (place, (stride, count)) = (self.make_room(keep), self.layout(value));
            let from = self.home(value);
            self.outer
                .assembler
                .load(A::VECTORS[place], from, stride, count);
            self.held[place] = Some(value);
            place
        });
        A::VECTORS[place]
    }

    /// Frees a register: one whose value is in memory too if there is any, and needed latest.
    fn make_room(&mut self, keep: &[Value]) -> usize {
        let is_in_memory = |value: Value| {
            matches!(
                self.instructions[value],
                Instruction::Constant(_) | Instruction::Load(_)
            ) || self.spilled.contains(&value)
        };
        let merit = |held: Option<Value>| match held {
            None => (3, 0),
            Some(value) if keep.contains(&value) => (0, 0),
            Some(value) => (
                1 + u8::from(is_in_memory(value)),
                self.readers[value].last().map_or(0, |&next| next),
            ),
        };
        let place = (0..self.held.len())
            .rev()
            .max_by_key(|&place| merit(self.held[place]))
            .unwrap_or(0);
        if let Some(value) = self.held[place].filter(|&value| !is_in_memory(value)) {
            self.spilled.push(value);
            let to = self.home(value);
            self.outer
                .assembler
                .store(A::VECTORS[place], to, 1, A::LANES);
        }
        place
    }

    /// The stride and the count of a value's lanes in memory.
    fn layout(&self, value: Value) -> (isize, usize) {
        match self.instructions[value] {
            Instruction::Load(lanes) => (lanes.stride, lanes.count),
            _ => (1, A::LANES),
        }
    }

    fn home(&mut self, value: Value) -> Memory {
        match self.instructions[value] {
            Instruction::Load(lanes) => self.outer.address(lanes),
            Instruction::Constant(constant) => self.outer.constant(constant),
            _ => {
                let slot = self
                    .spilled
                    .iter()
                    .take_while(|&&other| other != value)
                    .count();
                Memory(
                    A::FRAME,
                    (self.outer.first_spill + 4 * A::LANES * slot) as isize,
                )
            }
        }
    }
}
