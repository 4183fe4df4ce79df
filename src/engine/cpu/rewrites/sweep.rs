//! Joins neighbouring steps over large tensors into sweeps. One thread takes a piece of the batch
//! through all the steps of a sweep, so the piece stays in its cache and no thread waits between steps.

use std::collections::{BTreeMap, HashMap};
use std::mem::take;
use std::ops::Range;

use super::kernel::{Kernel, Order, Port, Program, Step, Sweep};
use super::piece::{Pieces, cut, extent};
use crate::engine::cpu::tuning::{
    FEWEST_PIECES, LARGEST_PIECE, LINE, MOST_PIECES, MOST_SWEPT_STEPS,
};
use crate::ir::ParamRef;
use crate::program::{Buffer, Storage, View, Work, place};

/// Only a step with a tensor of `large` floats starts a sweep.
pub fn form_sweeps(program: &mut Program, large: usize) {
    let mut mentions = count_mentions(&mut program.steps);
    for view in program.ends.given().chain(program.ends.readings()) {
        mentions.remove(&view.buffer);
    }
    let mut former = Former {
        steps: Vec::new(),
        open: Open::default(),
        mentions,
        large,
    };
    for (index, step) in take(&mut program.steps).into_iter().enumerate() {
        former.add(program, index, step);
    }
    former.close(program);
    program.steps = former.steps;
}

/// How many views of each buffer the steps have.
fn count_mentions(steps: &mut [Step]) -> HashMap<usize, usize> {
    let mut mentions = HashMap::new();
    for (view, _) in steps.iter_mut().flat_map(|step| step.kernel.views()) {
        *mentions.entry(view.buffer).or_default() += 1;
    }
    mentions
}

/// Several buffers can stand for one stored tensor.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Memory {
    Buffer(usize),
    Param(ParamRef),
}

/// How pieces move through some memory.
#[derive(Clone)]
struct Use {
    writes: bool,
    /// The distance between pieces and the span of the first, if all the views agree on the distance.
    pieces: Option<(isize, Range<isize>)>,
}

impl Use {
    fn joined(&self, other: &Use) -> Use {
        let both = self.pieces.as_ref().zip(other.pieces.as_ref());
        Use {
            writes: self.writes || other.writes,
            pieces: both
                .filter(|(a, b)| a.0 == b.0)
                .map(|((stride, a), (_, b))| (*stride, a.start.min(b.start)..a.end.max(b.end))),
        }
    }

    fn keeps_pieces_apart(&self) -> bool {
        !self.writes
            || self
                .pieces
                .as_ref()
                .is_some_and(|(stride, span)| span.len() as isize <= *stride)
    }
}

#[derive(Default)]
struct Uses(HashMap<Memory, Use>);

impl Uses {
    /// `is_cut` if the kernel is one of `Pieces`.
    fn of(program: &Program, kernel: &mut Kernel, is_cut: bool) -> Self {
        let mut uses = Self::default();
        for (view, access) in kernel.views() {
            let memory = match program.buffers[view.buffer].storage {
                Storage::Param(param) => Memory::Param(param),
                _ => Memory::Buffer(view.buffer),
            };
            let pieces = is_cut.then(|| (view.strides[0], view.first().span()));
            uses.add(
                memory,
                Use {
                    writes: access.writes,
                    pieces,
                },
            );
        }
        uses
    }

    fn add(&mut self, memory: Memory, new: Use) {
        self.0
            .entry(memory)
            .and_modify(|old| *old = old.joined(&new))
            .or_insert(new);
    }

    fn extend(&mut self, other: Uses) {
        other
            .0
            .into_iter()
            .for_each(|(memory, new)| self.add(memory, new));
    }

    /// Each of `later`'s uses, joined with the one here.
    fn shared<'a>(&'a self, later: &'a Uses) -> impl Iterator<Item = Use> {
        later
            .0
            .iter()
            .filter_map(|(memory, new)| Some(self.0.get(memory)?.joined(new)))
    }

    fn must_precede(&self, later: &Uses) -> bool {
        self.shared(later).any(|both| both.writes)
    }
}

/// The sweep that can still grow.
#[derive(Default)]
struct Open {
    count: usize,
    /// Each with its place in the program, and as it would run alone.
    members: Vec<(usize, Step, Pieces)>,
    uses: Uses,
    /// Small steps that need its results.
    waiting: Vec<(usize, Step)>,
    /// With those of the members' totals.
    waiting_uses: Uses,
}

struct Former {
    steps: Vec<Step>,
    open: Open,
    /// In the whole program, of each buffer that is neither an input nor an output.
    mentions: HashMap<usize, usize>,
    large: usize,
}

impl Former {
    fn add(&mut self, program: &mut Program, index: usize, mut step: Step) {
        let views = step.kernel.views();
        let largest = views
            .iter()
            .map(|(view, _)| extent(view))
            .max()
            .unwrap_or(0);
        let is_large = largest >= self.large;
        if self.open.members.len() + self.open.waiting.len() >= MOST_SWEPT_STEPS {
            self.close(program);
        }
        if !self.open.members.is_empty() {
            let uses = Uses::of(program, &mut step.kernel, false);
            let (follows, waits) = (
                self.open.uses.must_precede(&uses),
                self.open.waiting_uses.must_precede(&uses),
            );
            if (is_large || follows)
                && !waits
                && let Some(pieces) = self.fitting(program, &step.kernel, self.open.count)
            {
                return self.join(program, index, step, pieces);
            }
            if is_large || !matches!(step.kernel, Kernel::Map(_)) {
                self.close(program);
            } else if follows || waits {
                self.open.waiting_uses.extend(uses);
                return self.open.waiting.push((index, step));
            }
        }
        // The fewest pieces that are small enough, or else the most.
        let enough = largest
            .div_ceil(LARGEST_PIECE)
            .clamp(FEWEST_PIECES, MOST_PIECES);
        let mut counts =
            (enough..=MOST_PIECES.min(2 * enough)).chain((FEWEST_PIECES..enough).rev());
        if is_large
            && let Some((count, pieces)) =
                counts.find_map(|count| Some((count, self.fitting(program, &step.kernel, count)?)))
        {
            self.open.count = count;
            return self.join(program, index, step, pieces);
        }
        self.steps.push(step);
    }

    /// The step's pieces, if none needs what another piece of the open sweep writes.
    fn fitting(&self, program: &mut Program, kernel: &Kernel, count: usize) -> Option<Pieces> {
        let mut pieces = cut(program, kernel, count)?;
        let uses = Uses::of(program, &mut pieces.kernel, true);
        let mut all = uses.0.values().cloned().chain(self.open.uses.shared(&uses));
        let packs_too_early = pieces.packing.as_mut().is_some_and(|packing| {
            self.open
                .uses
                .must_precede(&Uses::of(program, packing, false))
        });
        (all.all(|both| both.keeps_pieces_apart()) && !packs_too_early).then_some(pieces)
    }

    fn join(&mut self, program: &Program, index: usize, step: Step, mut pieces: Pieces) {
        let open = &mut self.open;
        open.uses
            .extend(Uses::of(program, &mut pieces.kernel, true));
        if let Some(packing) = &mut pieces.packing {
            open.uses.extend(Uses::of(program, packing, false));
        }
        for total in &mut pieces.totals {
            open.waiting_uses.extend(Uses::of(program, total, false));
        }
        open.members.push((index, step, pieces));
    }

    fn close(&mut self, program: &mut Program) {
        let Open {
            count,
            members,
            uses,
            mut waiting,
            ..
        } = take(&mut self.open);
        if members.len() < 2 {
            waiting.extend(members.into_iter().map(|(index, step, _)| (index, step)));
        } else {
            let mut steps = Vec::new();
            for (
                index,
                Step { layer, .. },
                Pieces {
                    kernel,
                    packing,
                    totals,
                },
            ) in members
            {
                self.steps
                    .extend(packing.map(|kernel| Step { kernel, layer }));
                steps.push(Step { kernel, layer });
                waiting.extend(
                    totals
                        .into_iter()
                        .map(|kernel| (index, Step { kernel, layer })),
                );
            }
            let mentions = count_mentions(&mut steps);
            let own_span = |buffer: usize| {
                let usage = uses.0.get(&Memory::Buffer(buffer))?;
                let is_own = usage.writes && self.mentions.get(&buffer) == mentions.get(&buffer);
                Some(usage.pieces.clone().filter(|_| is_own)?.1)
            };
            let layer = steps[0].layer;
            let kernel = Kernel::Sweep(sweep(&program.buffers, count, steps, own_span).into());
            self.steps.push(Step { kernel, layer });
        }
        waiting.sort_by_key(|&(index, _)| index);
        self.steps.extend(waiting.into_iter().map(|(_, step)| step));
    }
}

/// `own_span` gives the first piece of each buffer that no step outside needs.
fn sweep(
    buffers: &[Buffer],
    count: usize,
    mut steps: Vec<Step>,
    own_span: impl Fn(usize) -> Option<Range<isize>>,
) -> Sweep {
    // By buffer and distance between pieces.
    let mut outside: BTreeMap<(usize, isize), (Range<isize>, bool)> = BTreeMap::new();
    for (view, access) in steps.iter_mut().flat_map(|step| step.kernel.views()) {
        if own_span(view.buffer).is_none() {
            let span = view.first().span();
            let (all, writes) = outside
                .entry((view.buffer, view.strides[0]))
                .or_insert((span.clone(), false));
            (*all, *writes) = (
                all.start.min(span.start)..all.end.max(span.end),
                *writes || access.writes,
            );
        }
    }
    let (mut body, mut ports) = (Program::new(), Vec::new());
    // The body's buffer, and the offset at which that starts.
    let mut inside = HashMap::new();
    for (key @ (buffer, stride), (span, writes)) in outside {
        inside.insert(key, (body.buffers.len(), 0));
        body.buffers.push(buffers[buffer].clone());
        let first = View {
            offset: span.start as usize,
            ..View::whole(buffer, &[span.len()])
        };
        ports.push(Port {
            pieces: first.repeated(count, stride),
            writes,
        });
    }
    for (view, _) in steps.iter_mut().flat_map(|step| step.kernel.views()) {
        let (buffer, start) = *inside
            .entry((view.buffer, view.strides[0]))
            .or_insert_with(|| {
                let span = own_span(view.buffer).unwrap_or_default();
                (body.allocate(&[span.len()]).buffer, span.start as usize)
            });
        *view = View {
            buffer,
            offset: view.offset - start,
            ..view.first()
        };
    }
    body.steps = steps;
    place(&mut body, ports.len(), true, LINE);
    Sweep {
        count,
        order: Order::Any,
        stream_step: 0,
        ports,
        body,
    }
}
