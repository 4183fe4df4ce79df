//! Prepares a fused step: its tiles, its pointers, and the routines that run over a tile.

use super::nest::{Nest, Routines};
use super::point::{Point, Term, compute};
use super::{Map, Noise, Pointer, Reducer, Space};
use crate::compile::{self, Formula, Operand, View};
use crate::cpu::offsets::Offsets;
use crate::cpu::prefetch::LINE;
use crate::cpu::routine::Primitive;
use crate::ir::Reduction;

/// Elements times terms in a tile: enough to hide the call, and little enough to share among threads.
const TILE_WORK: usize = 128 << 10;
const SMALLEST_TILE: usize = 512;
const LARGEST_TILE: usize = 16 << 10;
/// Random values are made a tile at a time, and should stay in the L1 cache.
const LARGEST_RANDOM_TILE: usize = 2 << 10;
/// Partial results are added in the order of their tasks, so the tasks depend on the shape alone.
const MAX_REDUCING_TASKS: usize = 16;
const ELEMENTS_PER_REDUCING_TASK: usize = 16 << 10;
/// Streams of one layout that start at most this far apart share a pointer.
const NEARBY: usize = 1 << 16;

/// Tiles hold `chunk` indices of axis `split` and all of the later axes.
struct Tiling {
    shape: Vec<usize>,
    split: usize,
    chunk: usize,
    /// The elements of the later axes.
    inner: usize,
}

impl Tiling {
    fn new(shape: Vec<usize>, target: usize) -> Self {
        let inner = |split: usize| shape[split + 1..].iter().product::<usize>();
        let split = (0..shape.len())
            .find(|&split| inner(split) <= target)
            .unwrap_or(0);
        let (size, inner) = (shape[split], inner(split));
        // Whole blocks of columns or of rows, and an even number of tiles.
        let unit = [64, 4].get(shape.len() - 1 - split).copied().unwrap_or(1);
        let tiles = size.div_ceil(target / inner);
        let chunk = size
            .div_ceil(tiles.next_multiple_of(tiles.min(2)))
            .next_multiple_of(unit)
            .min(size);
        Self {
            shape,
            split,
            chunk,
            inner,
        }
    }

    fn tiles(&self, strides: &[isize]) -> Offsets {
        let outer = self
            .shape
            .iter()
            .copied()
            .zip(strides.iter().copied())
            .take(self.split);
        let chunks = (
            self.shape[self.split].div_ceil(self.chunk),
            strides[self.split] * self.chunk as isize,
        );
        Offsets::new(outer.chain([chunks]))
    }

    /// The axes of a tile, after one more so that there are always rows.
    fn within<T: Copy>(&self, first: T, all: &[T]) -> Vec<T> {
        [&[first], &all[self.split..]].concat()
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

/// What a step reads and writes, numbered in the order of first use.
#[derive(Default)]
struct Streams(Vec<(Space, View)>);

impl Streams {
    fn add(&mut self, space: Space, view: View) -> usize {
        self.0.push((space, view));
        self.0.len() - 1
    }

    fn of_buffer(&mut self, view: &View) -> usize {
        self.add(Space::Buffer(view.buffer), view.clone())
    }

    /// The pointers, and each stream's pointer and offset.
    fn share_pointers(&self) -> (Vec<&(Space, View)>, Vec<(usize, isize)>) {
        let mut pointers: Vec<&(Space, View)> = Vec::new();
        let mut places = Vec::new();
        for stream in &self.0 {
            let &(space, ref view) = stream;
            let serves = |(other_space, other): &&(Space, View)| {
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
    /// `literal` gives a view's one value, if that is known already.
    pub fn new(
        mut step: compile::Map,
        literal: &dyn Fn(&View) -> Option<f32>,
        routines: &mut Routines,
    ) -> Self {
        let mut partials: Vec<_> = step
            .reductions
            .iter()
            .map(|(_, _, out)| partial_view(out))
            .collect();
        let stores = step.stores.iter_mut().map(|(_, view)| view);
        let shape = join_axes(
            &mut step
                .operands
                .iter_mut()
                .chain(stores)
                .chain(&mut partials)
                .collect::<Vec<_>>(),
        );
        let size: usize = shape.iter().product();

        let (point, mut streams, mut noises) = (Point::default(), Streams::default(), Vec::new());
        let mut read = |view: &View| match literal(view) {
            Some(value) => point.push(Term::Literal(value.to_bits())),
            None => point.push(Term::Read {
                stream: streams.of_buffer(view),
            }),
        };
        let mut values: Vec<_> = step.operands.iter().map(&mut read).collect();
        let number = |operand: Operand| match operand {
            Operand::Read(index) => index,
            Operand::Computed(index) => step.operands.len() + index,
        };
        for (formula, operands) in &step.formulas {
            values.push(match *formula {
                Formula::Random { stream, per_sample } => {
                    let space = Space::Noise(noises.len());
                    noises.push(Noise { stream, per_sample });
                    point.push(Term::Read {
                        stream: streams.add(space, View::whole(0, &shape)),
                    })
                }
                formula => compute(
                    formula,
                    &operands
                        .iter()
                        .map(|&operand| values[number(operand)])
                        .collect::<Vec<_>>(),
                ),
            });
        }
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
                value: values[number(value)].index,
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
                value: values[number(*value)].index,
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
        );
        let Tiling {
            ref shape,
            split,
            chunk,
            inner,
        } = tiling;
        let (pointers, streams) = streams.share_pointers();
        let work = terms.len();
        let nest = Nest {
            terms,
            shape: tiling.within(1, shape),
            strides: pointers
                .iter()
                .map(|(_, view)| tiling.within(0, &view.strides))
                .collect(),
            streams,
        };
        let entries = [chunk, (shape[split] - 1) % chunk + 1].map(|chunk| {
            let mut nest = nest.clone();
            nest.shape[1] = chunk;
            routines.entry(nest)
        });
        let pointer = |(space, view): &&(Space, View)| Pointer {
            space: *space,
            offset: view.offset,
            tiles: tiling.tiles(&view.strides),
        };
        let tiles = shape[..split].iter().product::<usize>() * shape[split].div_ceil(chunk);
        // Tasks split the outermost axis. A reduction over that axis needs a partial result per task;
        // any other is written by each task in a part of its own.
        let task_unit = if split == 0 || reducers.is_empty() {
            1
        } else {
            tiles / shape[0]
        };
        let affordable = (size / ELEMENTS_PER_REDUCING_TASK).min(size / (8 * sums[1]).max(1));
        Map {
            size,
            tile_size: chunk * inner,
            line_size: shape[split] * inner,
            tiles,
            task_unit,
            reducing_tasks: 1
                << affordable
                    .min(tiles / task_unit)
                    .clamp(1, MAX_REDUCING_TASKS)
                    .ilog2(),
            work,
            operations: step.formulas.len() + reducers.len(),
            pointers: pointers.iter().map(pointer).collect(),
            entries,
            noises,
            reducers,
            sums,
        }
    }
}
