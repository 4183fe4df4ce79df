//! Prepares a fused step: its instructions, their registers, and the shape of a tile.

use super::instruction::{BLOCK_VECTORS, Operation};
use super::pattern::Pattern;
use super::{Instruction, Map, Reducer, Stream};
use crate::compile::{self, Formula, Operand, View};
use crate::cpu::offsets::Offsets;
use crate::ir::{Binary, Reduction};

/// The floats in all of a step's live registers, so that they stay in the L1 cache.
const CACHE_FLOATS: usize = 6 * 1024;
const MAX_TILE: usize = 1024;
const MIN_TILE: usize = 256;
/// Partial results are added in the order of their tasks, so the tasks depend on the shape alone.
const MAX_REDUCING_TASKS: usize = 16;
const ELEMENTS_PER_REDUCING_TASK: usize = 8 * 1024;

/// Tiles hold `chunk` indices of axis `split` and all of the later axes.
struct Tiling {
    shape: Vec<usize>,
    split: usize,
    chunk: usize,
    lanes: usize,
}

impl Tiling {
    fn new(shape: Vec<usize>, target: usize, lanes: usize) -> Self {
        let inner = |split: usize| shape[split + 1..].iter().product::<usize>();
        let split = (0..shape.len())
            .find(|&split| inner(split) <= target)
            .unwrap_or(0);
        let most = (target / inner(split)).min(shape[split]);
        // Whole blocks can be read and written in place.
        let whole_blocks =
            |chunk: &usize| (chunk * inner(split)).is_multiple_of(BLOCK_VECTORS * lanes);
        let chunk = if most == shape[split] {
            most
        } else {
            (most.div_ceil(2)..=most)
                .rfind(whole_blocks)
                .unwrap_or(most)
        };
        Self {
            shape,
            split,
            chunk,
            lanes,
        }
    }

    fn stream(&self, view: &View, value: usize) -> Stream {
        let stride = view.strides[self.split];
        let tile = Offsets::new(
            [(self.chunk, stride)]
                .into_iter()
                .chain(view.axes().skip(self.split + 1)),
        );
        let chunks = (
            self.shape[self.split].div_ceil(self.chunk),
            stride * self.chunk as isize,
        );
        Stream {
            place: view.into(),
            tiles: Offsets::new(view.axes().take(self.split).chain([chunks])),
            pattern: Pattern::new(&tile, self.lanes),
            invariant: view.strides[..=self.split]
                .iter()
                .all(|&stride| stride == 0),
            value,
        }
    }
}

/// Joins the axes that are neighbours in every view, and returns the shape that is left.
fn join_axes(views: &mut [&mut View]) -> Vec<usize> {
    for axis in (1..views[0].shape.len()).rev() {
        if views
            .iter()
            .all(|view| view.strides[axis - 1] == view.strides[axis] * view.shape[axis] as isize)
        {
            for view in views.iter_mut() {
                view.shape[axis] *= view.shape[axis - 1];
                view.shape.remove(axis - 1);
                view.strides.remove(axis - 1);
            }
        }
    }
    for view in views.iter_mut().filter(|view| view.shape.is_empty()) {
        **view = view.broadcast(&[1]);
    }
    views[0].shape.clone()
}

/// The contiguous buffer in which a reduction to `out` adds up.
fn partial_view(out: &View) -> View {
    let kept: Vec<_> = out
        .axes()
        .map(|(size, stride)| if stride == 0 { 1 } else { size })
        .collect();
    View::whole(0, &kept).broadcast(&out.shape)
}

impl Map {
    /// Values are numbered: the operands, the formulas, then an accumulator per reduction.
    pub fn new(step: compile::Map, lanes: usize) -> Self {
        let compile::Map {
            mut operands,
            formulas,
            mut stores,
            reductions,
        } = step;
        let first_formula = operands.len();
        let first_accumulator = first_formula + formulas.len();
        let number = |operand: Operand| match operand {
            Operand::Read(index) => index,
            Operand::Computed(index) => first_formula + index,
        };
        let mut partials: Vec<_> = reductions
            .iter()
            .map(|(_, _, out)| partial_view(out))
            .collect();
        let shape = join_axes(
            &mut operands
                .iter_mut()
                .chain(stores.iter_mut().map(|(_, view)| view))
                .chain(&mut partials)
                .collect::<Vec<_>>(),
        );
        let size: usize = shape.iter().product();

        let is_scalar = |view: &&View| view.strides.iter().all(|&stride| stride == 0);
        let live = operands.len() - operands.iter().filter(is_scalar).count()
            + stores.len()
            + reductions.len()
            + 1;
        let tiling = Tiling::new(
            shape,
            (CACHE_FLOATS / live).clamp(MIN_TILE, MAX_TILE) / MIN_TILE * MIN_TILE,
            lanes,
        );
        let loads: Vec<_> = operands
            .iter()
            .enumerate()
            .map(|(value, view)| tiling.stream(view, value))
            .collect();
        let stores: Vec<_> = stores
            .iter()
            .map(|(value, view)| tiling.stream(view, number(*value)))
            .collect();

        let formulas: Vec<_> = formulas
            .iter()
            .map(|(formula, operands)| {
                (
                    *formula,
                    operands.iter().map(|&operand| number(operand)).collect(),
                )
            })
            .collect();
        let mut instructions: Vec<_> = (0..formulas.len())
            .map(|index| select_instruction(&formulas, first_formula, index))
            .collect();
        let mut reducers = Vec::new();
        for (index, ((value, kind, out), partial)) in reductions.iter().zip(&partials).enumerate() {
            let mut stream = tiling.stream(partial, number(*value));
            // A sum that every tile adds to in the same way first grows in a register.
            stream.invariant &= *kind != Reduction::Max;
            if stream.invariant {
                let factors = operands_of(&formulas, first_formula, stream.value, Binary::Mul);
                let operation = Operation::Accumulate {
                    product: factors.is_some(),
                };
                instructions.push(Instruction::new(
                    operation,
                    factors.unwrap_or(&[stream.value]),
                    first_accumulator + index,
                ));
                stream.value = first_accumulator + index;
            }
            let kept = Offsets::new(out.axes().filter(|&(_, stride)| stride != 0));
            reducers.push(Reducer {
                stream,
                kind: *kind,
                out: out.into(),
                per_task: partial.strides[0] == 0,
                start: 0,
                kept,
            });
        }

        let Tiling {
            shape,
            split,
            chunk,
            ..
        } = &tiling;
        let inner: usize = shape[split + 1..].iter().product();
        let mut map = Map {
            size,
            tile_size: chunk * inner,
            line_size: shape[*split] * inner,
            tiles: shape[..*split].iter().product::<usize>() * shape[*split].div_ceil(*chunk),
            task_unit: 1,
            reducing_tasks: 1,
            register_size: (chunk * inner + lanes)
                .next_multiple_of(BLOCK_VECTORS * lanes)
                .max(16),
            registers: vec![0; first_accumulator + reducers.len()],
            shared_size: 0,
            loads,
            instructions,
            stores,
            reducers,
        };
        map.drop_unused_instructions();
        map.assign_registers();
        map.place_partial_results(if *split == 0 { 1 } else { map.tiles / shape[0] });
        map
    }

    /// The values that are read after the last instruction.
    pub(super) fn results(&self) -> impl Iterator<Item = usize> {
        self.stores
            .iter()
            .chain(self.reducers.iter().map(|reducer| &reducer.stream))
            .map(|stream| stream.value)
    }

    fn drop_unused_instructions(&mut self) {
        let mut used = vec![false; self.registers.len()];
        self.results().for_each(|value| used[value] = true);
        for instruction in self.instructions.iter().rev() {
            if used[instruction.result] {
                instruction
                    .operands
                    .iter()
                    .for_each(|&value| used[value] = true);
            }
        }
        self.instructions
            .retain(|instruction| used[instruction.result]);
    }

    fn assign_registers(&mut self) {
        let mut last_read = vec![0; self.registers.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction
                .operands
                .iter()
                .for_each(|&value| last_read[value] = index);
        }
        self.results()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|value| last_read[value] = usize::MAX);

        let count = self.loads.len();
        self.registers
            .iter_mut()
            .zip(0..count)
            .for_each(|(register, index)| *register = index);
        // For each register past the operands', the value in it.
        let mut holders: Vec<usize> = Vec::new();
        for (index, instruction) in self.instructions.iter_mut().enumerate() {
            let lasting = matches!(instruction.operation, Operation::Accumulate { .. });
            let free = holders
                .iter()
                .position(|&holder| !lasting && last_read[holder] <= index)
                .unwrap_or_else(|| {
                    holders.push(0);
                    holders.len() - 1
                });
            holders[free] = instruction.result;
            self.registers[instruction.result] = self.loads.len() + free;

            // A result goes straight to memory, unless that would overwrite an operand still to be read.
            let harmless = |store: &Stream| {
                self.loads
                    .iter()
                    .all(|load| load.place != store.place || last_read[load.value] <= index)
            };
            let direct = |store: &Stream| {
                store.value == instruction.result
                    && store.pattern.is_contiguous()
                    && harmless(store)
            };
            instruction.store = self.stores.iter().position(direct);
        }
    }

    /// Tasks split the outermost axis, whose indices are `unit` tiles each. A reduction over that axis
    /// needs a partial result per task; any other is written by each task in a part of its own.
    fn place_partial_results(&mut self, unit: usize) {
        if self.reducers.is_empty() {
            return;
        }
        let largest = self
            .reducers
            .iter()
            .filter(|reducer| reducer.per_task)
            .map(|reducer| reducer.kept.count())
            .max();
        let affordable = self.size / ELEMENTS_PER_REDUCING_TASK.max(8 * largest.unwrap_or(0));
        self.task_unit = unit;
        self.reducing_tasks = 1
            << affordable
                .min(self.tiles / unit)
                .clamp(1, MAX_REDUCING_TASKS)
                .ilog2();
        for reducer in &mut self.reducers {
            reducer.start = self.shared_size;
            self.shared_size += reducer.room()
                * if reducer.per_task {
                    self.reducing_tasks
                } else {
                    1
                };
        }
    }
}

impl Instruction {
    fn new(operation: Operation, operands: &[usize], result: usize) -> Self {
        Self {
            operation,
            operands: operands.into(),
            result,
            store: None,
        }
    }
}

/// The operands of `value`, if it is computed here by `kind`.
fn operands_of(
    formulas: &[(Formula, Vec<usize>)],
    first_formula: usize,
    value: usize,
    kind: Binary,
) -> Option<&[usize]> {
    let (formula, operands) = formulas.get(value.checked_sub(first_formula)?)?;
    (*formula == Formula::Binary(kind)).then_some(operands)
}

/// The instruction for a formula, which takes in a product or comparison that feeds it.
fn select_instruction(
    formulas: &[(Formula, Vec<usize>)],
    first_formula: usize,
    index: usize,
) -> Instruction {
    let (formula, operands) = &formulas[index];
    let inner =
        |operand: usize, kind| operands_of(formulas, first_formula, operands[operand], kind);
    let (operation, operands) = match *formula {
        Formula::Binary(kind @ (Binary::Add | Binary::Sub)) => {
            match (inner(0, Binary::Mul), inner(1, Binary::Mul), kind) {
                (_, Some(factors), Binary::Add) => {
                    (Operation::MulAdd, [factors, &operands[..1]].concat())
                }
                (_, Some(factors), _) => (Operation::SubMul, [factors, &operands[..1]].concat()),
                (Some(factors), _, Binary::Add) => {
                    (Operation::MulAdd, [factors, &operands[1..]].concat())
                }
                (Some(factors), _, _) => (Operation::MulSub, [factors, &operands[1..]].concat()),
                _ => (Operation::Binary(kind), operands.clone()),
            }
        }
        Formula::Select => match inner(0, Binary::Less) {
            Some(compared) => (Operation::IfLess, [compared, &operands[1..]].concat()),
            None => (Operation::Select, operands.clone()),
        },
        Formula::Binary(kind) => (Operation::Binary(kind), operands.clone()),
        Formula::Unary(kind) => (Operation::Unary(kind), operands.clone()),
        Formula::Random { stream, per_sample } => {
            (Operation::Random { stream, per_sample }, Vec::new())
        }
    };
    Instruction::new(operation, &operands, first_formula + index)
}
