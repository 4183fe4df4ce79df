//! Prepares a fused step: its tiles, its pointers, and the routines that run over a tile.

use super::{Map, Noise, Pointer, Reducer, Space};
use crate::engine::cpu::jit::{Axis, Nest, Point, Primitive, Routines, Term, Values};
use crate::engine::cpu::kernels::offsets::Offsets;
use crate::engine::cpu::kernels::tiling::{Tiling, join_axes};
use crate::engine::cpu::tuning::{
    ELEMENTS_PER_REDUCING_TASK, LARGEST_RANDOM_TILE, LARGEST_TILE, LINE, MAX_REDUCING_TASKS,
    NEARBY, SMALLEST_TILE, TILE_WORK,
};
use crate::ir::Reduction;
use crate::program::{self, Buffer, View};

/// The contiguous buffer in which a reduction to `out` adds up.
fn partial_view(out: &View) -> View {
    View::whole(0, &out.without_repeats().shape).broadcast(&out.shape)
}

/// What a step reads and writes, numbered in the order of first use.
#[derive(Default)]
struct Streams(Vec<Stream>);

type Stream = (Space, View);

impl Streams {
    fn add(&mut self, space: Space, view: View) -> usize {
        self.0.push((space, view));
        self.0.len() - 1
    }

    fn of_buffer(&mut self, view: &View) -> usize {
        self.add(Space::Buffer(view.buffer), view.clone())
    }

    /// The pointers, and each stream's pointer and offset.
    fn share_pointers(&self) -> (Vec<&Stream>, Vec<(usize, isize)>) {
        let mut pointers: Vec<&Stream> = Vec::new();
        let mut places = Vec::new();
        for stream in &self.0 {
            let &(space, ref view) = stream;
            let serves = |(other_space, other): &&Stream| {
                *other_space == space
                    && other.strides == view.strides
                    && other.offset.abs_diff(view.offset) <= NEARBY
            };
            let index = pointers.iter().position(serves).unwrap_or_else(|| {
                pointers.push(stream);
                pointers.len() - 1
            });
            places.push((
                index,
                view.offset as isize - pointers[index].1.offset as isize,
            ));
        }
        (pointers, places)
    }
}

impl Map {
    pub fn new(mut step: program::Map, buffers: &[Buffer], routines: &mut Routines) -> Self {
        let mut partials: Vec<_> = step
            .reductions
            .iter()
            .map(|(_, _, out)| partial_view(out))
            .collect();
        let stores = step.stores.iter_mut().map(|(_, view)| view);
        let shape = join_axes(step.operands.iter_mut().chain(stores).chain(&mut partials));

        let (point, mut streams, mut noises) = (Point::default(), Streams::default(), Vec::new());
        let mut read = |view: &View| match buffers[view.buffer].literal(view) {
            Some(value) => point.push(Term::Literal(value.to_bits())),
            None => point.push(Term::Read {
                stream: streams.of_buffer(view),
            }),
        };
        let operands = step.operands.iter().map(&mut read).collect();
        let values = Values::new(&step, operands, |stream, per_sample| {
            noises.push(Noise { stream, per_sample });
            point.push(Term::Read {
                stream: streams.add(Space::Noise(noises.len() - 1), View::whole(0, &shape)),
            })
        });
        // The floats of partial results: those that all tasks share, and those of each task.
        let (mut reducers, mut sums) = (Vec::new(), [0; 2]);
        for (&(value, kind, ref out), partial) in step.reductions.iter().zip(partials) {
            let per_task = partial.strides[0] == 0;
            let kept = Offsets::new(out.axes().filter(|&(_, stride)| stride != 0));
            let start = sums[usize::from(per_task)];
            sums[usize::from(per_task)] += kept.count().next_multiple_of(LINE);
            let stream = streams.add(
                Space::Sums { per_task },
                View {
                    offset: start,
                    ..partial
                },
            );
            let by = if kind == Reduction::Max {
                Primitive::Max
            } else {
                Primitive::Add
            };
            point.push(Term::Reduce {
                stream,
                value: values.get(value).index,
                by,
            });
            reducers.push(Reducer {
                start,
                per_task,
                kind,
                out: out.into(),
                kept,
            });
        }
        // Writes come last, since they may land on what the point reads.
        for (value, view) in &step.stores {
            point.push(Term::Write {
                stream: streams.of_buffer(view),
                value: values.get(*value).index,
            });
        }
        let terms = point.into_terms();

        let largest = if noises.is_empty() {
            LARGEST_TILE
        } else {
            LARGEST_RANDOM_TILE
        };
        let tiling = Tiling::new(
            shape,
            (TILE_WORK / terms.len()).clamp(SMALLEST_TILE, largest),
            [64, 4],
        );
        let (pointers, streams) = streams.share_pointers();
        let entries = [false, true].map(|short| {
            let tiles: Vec<_> = pointers
                .iter()
                .map(|(_, view)| tiling.within(view, short))
                .collect();
            let axis = |axis: usize| Axis {
                size: tiles[0].shape[axis],
                strides: tiles.iter().map(|tile| tile.strides[axis]).collect(),
            };
            let mut axes = vec![Axis::single(pointers.len()); 2];
            axes.extend((0..tiles[0].shape.len()).map(axis));
            routines.entry(Nest::of_points(terms.clone(), axes, streams.clone(), true))
        });
        let pointer = |(space, view): &&Stream| Pointer {
            space: *space,
            offset: view.offset,
            tiles: tiling.starts(view),
        };
        // Tasks split the outermost axis. A reduction over that axis needs a partial result per task;
        // any other is written by each task in a part of its own.
        let task_unit = if reducers.is_empty() {
            1
        } else {
            tiling.per_outermost()
        };
        let affordable = tiling.total() / ELEMENTS_PER_REDUCING_TASK.max(8 * sums[1]);
        Map {
            task_unit,
            reducing_tasks: 1
                << affordable
                    .min(tiling.count() / task_unit)
                    .clamp(1, MAX_REDUCING_TASKS)
                    .ilog2(),
            work: terms.len(),
            operations: step.formulas.len() + reducers.len(),
            pointers: pointers.iter().map(pointer).collect(),
            tiling,
            entries,
            noises,
            reducers,
            sums,
        }
    }
}
