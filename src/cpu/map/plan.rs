//! Prepares a fused step: its streams, its registers, and the shape of a tile.

use super::instruction::BLOCK_VECTORS;
use super::pattern::Pattern;
use super::select::Selector;
use super::{Map, Reducer, Stream};
use crate::compile::{self, Operand, View};
use crate::cpu::offsets::Offsets;
use crate::ir::Reduction;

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
        let pattern = Pattern::new(&tile, self.lanes);
        Stream {
            blocks: pattern.blocks(BLOCK_VECTORS * self.lanes),
            place: view.into(),
            tiles: Offsets::new(view.axes().take(self.split).chain([chunks])),
            pattern,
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
    /// Values are numbered: the operands, the formulas, then a running total per reduction.
    pub fn new(step: compile::Map, lanes: usize) -> Self {
        let compile::Map {
            mut operands,
            formulas,
            mut stores,
            reductions,
        } = step;
        let first_formula = operands.len();
        let first_total = first_formula + formulas.len();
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

        let formulas = formulas.iter().map(|(formula, operands)| {
            (
                *formula,
                operands.iter().map(|&operand| number(operand)).collect(),
            )
        });
        let mut selector = Selector::new(formulas.collect(), first_formula);
        let mut reducers = Vec::new();
        for (index, ((value, kind, out), partial)) in reductions.iter().zip(&partials).enumerate() {
            let mut stream = tiling.stream(partial, number(*value));
            // A sum that every tile adds to in the same way first grows in a register.
            stream.invariant &= *kind != Reduction::Max;
            if stream.invariant {
                selector.add_total(stream.value, first_total + index);
                stream.value = first_total + index;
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
            // Past the tile's last block is one more, for the totals that a short tile must not disturb.
            register_size: (chunk * inner).next_multiple_of(BLOCK_VECTORS * lanes)
                + BLOCK_VECTORS * lanes,
            registers: vec![0; first_total + reducers.len()],
            whole_tiles: Vec::new(),
            shared_size: 0,
            loads,
            instructions: Vec::new(),
            stores,
            reducers,
        };
        map.instructions = selector.finish(map.registers.len(), map.results());
        map.assign_registers(BLOCK_VECTORS * lanes);
        map.place_partial_results(if *split == 0 { 1 } else { map.tiles / shape[0] });
        map
    }

    /// The values that are read after the last instruction.
    fn results(&self) -> impl Iterator<Item = usize> {
        self.stores
            .iter()
            .chain(self.reducers.iter().map(|reducer| &reducer.stream))
            .map(|stream| stream.value)
    }

    fn assign_registers(&mut self, block: usize) {
        const AFTER_THE_TILE: usize = usize::MAX;
        let mut last_read = vec![0; self.registers.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            instruction
                .operands
                .iter()
                .for_each(|&value| last_read[value] = index);
        }
        self.results()
            .for_each(|value| last_read[value] = AFTER_THE_TILE);

        // A result goes straight to memory, unless that would overwrite an operand still to be read,
        // or something else reads it after the tile.
        for index in 0..self.stores.len() {
            let Stream { value, place, .. } = self.stores[index];
            let written = self
                .instructions
                .iter()
                .position(|instruction| instruction.result == value);
            let harmless = |at: usize| {
                self.loads
                    .iter()
                    .all(|load| load.place != place || last_read[load.value] <= at)
            };
            if !written.is_some_and(harmless)
                || self.results().filter(|&result| result == value).count() > 1
            {
                self.stores[index].blocks = None;
            }
        }
        let mut whole: Vec<_> = last_read
            .iter()
            .map(|&read| read == AFTER_THE_TILE)
            .collect();
        let repeats = |stream: &Stream| stream.invariant && stream.pattern.repeats_every(block);
        self.loads
            .iter()
            .for_each(|load| whole[load.value] |= !repeats(load));
        self.reducers
            .iter()
            .filter(|reducer| repeats(&reducer.stream))
            .for_each(|total| whole[total.stream.value] = false);
        self.whole_tiles = (0..whole.len()).filter(|&value| whole[value]).collect();
        for load in self
            .loads
            .iter_mut()
            .filter(|load| last_read[load.value] == AFTER_THE_TILE)
        {
            load.blocks = load.blocks.take().filter(|_| load.pattern.is_contiguous());
        }

        // For each register, the value in it. Only those that hold one block are shared.
        let mut holders: Vec<usize> = (0..self.loads.len()).collect();
        self.registers[..holders.len()].copy_from_slice(&holders);
        for (index, instruction) in self.instructions.iter().enumerate() {
            let is_free = |&holder: &usize| {
                holder >= self.loads.len()
                    && last_read[holder] <= index
                    && last_read[instruction.result] != AFTER_THE_TILE
            };
            let register = holders.iter().position(is_free).unwrap_or(holders.len());
            holders.resize(holders.len().max(register + 1), 0);
            (holders[register], self.registers[instruction.result]) =
                (instruction.result, register);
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
