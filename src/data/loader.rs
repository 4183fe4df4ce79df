//! Walks a set batch by batch. The order is a function of the seed and the epoch, and a sample's
//! augmentation of those and its index, so that a run can resume at any batch.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use anyhow::{Context, Result};

use super::augment::Tap;
use super::lengths::{Length, shortest_for};
use super::permutation::{Permutation, mix};
use super::ports::{Ports, class_number};
use super::set::Set;
use crate::ranks::{Ranks, Share};

/// What may be spent on reading ahead, by default and at any `buffer_size`.
const USUAL_QUEUE_BYTES: usize = 1 << 20;
const MOST_QUEUE_BYTES: usize = 64 << 20;
/// A set this large may not stay in the system's cache, so that reading it waits for the disk.
const UNCACHED_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Epoch {
    pub batch: usize,
    pub seed: u64,
    pub number: u64,
    /// Earlier batches are skipped.
    pub first_batch: usize,
    /// The threads that training keeps busy.
    pub threads: usize,
    /// Only this rank's share of each batch is read.
    pub ranks: Ranks,
}

impl Set {
    /// One epoch of training: shuffled and augmented as the section says.
    pub fn epoch(&self, epoch: Epoch) -> Loader {
        let seed = mix(&[epoch.seed, epoch.number]);
        let random = Permutation::new(self.len(), seed);
        let order = match &self.lengths {
            _ if !self.shuffle => Order::Natural,
            None => Order::Random(random),
            Some(lengths) => {
                let mut order = Vec::from_iter(
                    (0..self.training_len(epoch.batch)).map(|position| random.at(position)),
                );
                lengths.group(&mut order, epoch.batch, seed);
                Order::Listed(order.into())
            }
        };
        let reader = || Reader::new(self.clone(), order.clone(), Some(seed));
        let batches = Batches {
            rest: epoch.first_batch.saturating_mul(epoch.batch)..self.training_len(epoch.batch),
            batch: epoch.batch,
            ranks: epoch.ranks,
        };
        // With every core training, a thread that reads from the cache only stalls one of them.
        let spare_core =
            thread::available_parallelism().is_ok_and(|cores| cores.get() > epoch.threads);
        let bytes = (self.len() as u64).saturating_mul(4 * self.ports.sample_size() as u64);
        let wanted = spare_core || self.buffer_size > 1 || bytes > UNCACHED_BYTES;
        let depth = queue_depth(&self.ports, epoch.batch, self.buffer_size);
        let queue = (wanted && depth > 1 && self.lengths.is_none())
            .then(|| Queue::start(reader(), batches.clone(), depth))
            .flatten();
        Loader {
            queue,
            weighs_by_batch: true,
            ..Loader::new(reader(), batches)
        }
    }

    /// Every sample once, as it is.
    pub fn in_order(&self, batch: usize) -> Loader {
        self.some_in_order(0..self.len(), batch)
    }

    pub fn some_in_order(&self, samples: Range<usize>, batch: usize) -> Loader {
        self.unchanged(samples, batch, Order::Natural)
    }

    /// The same samples in the order that is quickest: texts from the shortest to the longest.
    pub fn some_in_any_order(&self, samples: Range<usize>, batch: usize) -> Loader {
        let Some(lengths) = &self.lengths else {
            return self.some_in_order(samples, batch);
        };
        let mut order = Vec::from_iter(samples);
        order.sort_by_key(|&index| lengths.tokens[index]);
        self.unchanged(0..order.len(), batch, Order::Listed(order.into()))
    }

    /// Every sample once, as it is, in a random order.
    pub fn shuffled(&self, batch: usize, seed: u64) -> Loader {
        self.unchanged(
            0..self.len(),
            batch,
            Order::Random(Permutation::new(self.len(), seed)),
        )
    }

    fn unchanged(&self, rest: Range<usize>, batch: usize, order: Order) -> Loader {
        Loader::new(
            Reader::new(self.clone(), order, None),
            Batches {
                rest,
                batch,
                ranks: Ranks::default(),
            },
        )
    }
}

/// The batches that a queue holds, the one in use included; 0 if too few fit.
pub fn queue_depth(ports: &Ports, batch: usize, buffer_size: usize) -> usize {
    let budget = if buffer_size > 1 {
        MOST_QUEUE_BYTES
    } else {
        USUAL_QUEUE_BYTES
    };
    let fitting = budget
        / ports
            .sample_size()
            .saturating_mul(batch)
            .saturating_mul(4)
            .max(1);
    if fitting < 2 {
        0
    } else {
        fitting.min(buffer_size + 1)
    }
}

pub struct Loader {
    reader: Reader,
    batches: Batches,
    /// The positions of the current batch in the order.
    current: Range<usize>,
    queue: Option<Queue>,
    /// Whether a decoder's loss is a mean over each batch's tokens, and not over the set's.
    weighs_by_batch: bool,
}

impl Loader {
    fn new(reader: Reader, batches: Batches) -> Self {
        Self {
            reader,
            batches,
            current: 0..0,
            queue: None,
            weighs_by_batch: false,
        }
    }

    /// Moves to the next batch and gives its number of rows.
    pub fn advance(&mut self) -> Result<Option<usize>> {
        let Some(positions) = self.batches.next() else {
            return Ok(None);
        };
        if let Some(lengths) = self
            .reader
            .set
            .lengths
            .as_ref()
            .filter(|_| self.weighs_by_batch)
        {
            self.reader.token_weight = lengths.weight(
                positions
                    .clone()
                    .map(|position| self.reader.index_at(position)),
            );
        }
        self.current = positions;
        if let Some(queue) = &mut self.queue {
            queue.advance()?;
        }
        Ok(Some(self.current.len()))
    }

    pub fn samples_left(&self) -> usize {
        self.batches.rest.len()
    }

    /// Picks the shortest of `lengths` that holds the current batch, which `fill` then pads to. Gives its place.
    pub fn fit(&mut self, lengths: &[Length]) -> usize {
        let chosen = shortest_for(
            lengths,
            self.tokens_at(self.current.clone()).max().unwrap_or(0),
        );
        self.reader.length = lengths[chosen];
        chosen
    }

    /// Of so many first samples of the order, without padding. `None` unless they are texts.
    pub fn tokens_in(&self, samples: usize) -> Option<u64> {
        self.reader
            .set
            .lengths
            .as_ref()
            .map(|_| self.tokens_at(0..samples).map(|it| it as u64).sum())
    }

    fn tokens_at(&self, positions: Range<usize>) -> impl Iterator<Item = usize> {
        let lengths = self.reader.set.lengths.as_ref();
        positions.map_while(move |position| {
            Some(lengths?.tokens[self.reader.index_at(position)] as usize)
        })
    }

    /// Writes these rows of the current batch to the start of each slot: the inputs', then the
    /// labels', if there are slots for them.
    pub fn fill(&self, rows: Range<usize>, slots: &mut [&mut [f32]]) -> Result<()> {
        let Some(queue) = &self.queue else {
            let first = self.current.start;
            return self
                .reader
                .fill(first + rows.start..first + rows.end, slots);
        };
        let sizes = self.reader.set.slots();
        let first = rows.start - Share::new(self.batches.ranks, self.current.len()).first_row;
        for ((slot, ready), [size, _]) in slots.iter_mut().zip(&queue.current).zip(sizes) {
            slot[..rows.len() * size].copy_from_slice(&ready[first * size..][..rows.len() * size]);
        }
        Ok(())
    }

    /// The index in the set of this row of the current batch.
    pub fn sample_index(&self, row: usize) -> usize {
        self.reader.index_at(self.current.start + row)
    }
}

#[derive(Clone)]
struct Batches {
    rest: Range<usize>,
    batch: usize,
    ranks: Ranks,
}

impl Iterator for Batches {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Range<usize>> {
        let start = self.rest.start;
        self.rest.start = start.saturating_add(self.batch).min(self.rest.end);
        (start < self.rest.end).then_some(start..self.rest.start)
    }
}

#[derive(Clone)]
enum Order {
    Natural,
    Random(Permutation),
    Listed(Arc<[usize]>),
}

/// Turns positions in an order into the values that the model sees.
struct Reader {
    set: Set,
    order: Order,
    augmentation_seed: Option<u64>,
    length: Length,
    /// Of each token that counts, if the label is tokens.
    token_weight: Option<f32>,
}

/// What a thread needs to read a sample.
#[derive(Default)]
struct Room {
    sample: Vec<f32>,
    scratch: Vec<f32>,
    taps: Vec<Tap>,
}

thread_local! {
    static ROOM: RefCell<Room> = RefCell::default();
}

impl Reader {
    fn new(set: Set, order: Order, augmentation_seed: Option<u64>) -> Self {
        Self {
            token_weight: set.lengths.as_ref().and_then(|it| it.weight(0..set.len())),
            length: None,
            set,
            order,
            augmentation_seed,
        }
    }

    fn index_at(&self, position: usize) -> usize {
        match &self.order {
            Order::Natural => position,
            Order::Random(order) => order.at(position),
            Order::Listed(order) => order[position],
        }
    }

    fn fill(&self, positions: Range<usize>, slots: &mut [impl AsMut<[f32]>]) -> Result<()> {
        ROOM.with_borrow_mut(|room| self.fill_through(room, positions, slots))
    }

    fn fill_through(
        &self,
        room: &mut Room,
        positions: Range<usize>,
        slots: &mut [impl AsMut<[f32]>],
    ) -> Result<()> {
        let Set {
            source,
            ports,
            scaling,
            augmentation,
            disturbance,
            ..
        } = &self.set;
        let is_padded = source.is_padded();
        room.sample.resize(ports.sample_size(), 0.0);
        for (row, position) in positions.enumerate() {
            let index = self.index_at(position);
            source.read(index, &mut room.sample, &mut room.scratch)?;
            let mut disturbing = (disturbance.as_ref().zip(self.augmentation_seed))
                .map(|(how, seed)| how.draw(mix(&[seed, index as u64, 1])));
            if let Some(disturbing) = &mut disturbing {
                disturbing.before_moving(&mut room.sample, ports.input_size());
            }
            let moves = (augmentation.as_ref().zip(self.augmentation_seed))
                .map(|(how, seed)| (how, how.draw(mix(&[seed, index as u64]))));
            let parts = ports
                .cut(&room.sample)
                .zip(&**scaling)
                .zip(self.set.slots());
            for (port, (slot, ((values, affine), [size, width]))) in
                slots.iter_mut().zip(parts).enumerate()
            {
                if let (1, Some(weight)) = (port, self.token_weight) {
                    let length = self.length.unwrap_or(size / 2);
                    let (next, weights) = slot.as_mut()[2 * row * length..].split_at_mut(length);
                    next.copy_from_slice(&values[..length]);
                    weights[..length]
                        .iter_mut()
                        .zip(&values[size / 2..])
                        .for_each(|(out, counts)| *out = counts * weight);
                    continue;
                }
                let (size, values) = self
                    .length
                    .filter(|_| port == 0)
                    .map_or((size, values), |length| (length, &values[..length]));
                let out = &mut slot.as_mut()[row * size..][..size];
                if width > 1 {
                    for (out, row) in out.iter_mut().zip(values.chunks(width)) {
                        *out = class_number(row).context("a label is no longer one class")?;
                    }
                    continue;
                }
                match moves {
                    Some((how, moves)) => how.apply(moves, port, values, out, &mut room.taps),
                    None => out.copy_from_slice(values),
                }
                match disturbing.as_mut().filter(|_| port == 0) {
                    Some(disturbing) => {
                        disturbing.scale(out, affine.as_ref(), &mut room.scratch)?
                    }
                    None => affine.iter().for_each(|affine| affine.apply(out)),
                }
                if is_padded {
                    out.iter_mut()
                        .filter(|value| value.is_nan())
                        .for_each(|value| *value = 0.0);
                }
            }
        }
        Ok(())
    }
}

/// A batch's values, by port.
type Buffers = Vec<Vec<f32>>;

/// A thread that fills a fixed number of buffers in turn. It ends when the queue is dropped.
struct Queue {
    /// The lock is only there to let threads share the loader.
    filled: Mutex<Receiver<Result<Buffers>>>,
    spent: Sender<Buffers>,
    current: Buffers,
    /// Last, so that the thread has lost its channels by the time that it is waited for.
    _thread: Joined,
}

struct Joined(Option<thread::JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.take().map(thread::JoinHandle::join);
    }
}

impl Queue {
    /// `None` if the system has no thread to spare.
    fn start(reader: Reader, batches: Batches, depth: usize) -> Option<Self> {
        let (deliver, filled) = channel();
        let (spent, empty) = channel();
        let ranks = batches.ranks;
        let most_rows = Share::new(ranks, batches.batch).rows;
        let sizes = reader.set.slots().map(|[size, _]| most_rows * size);
        let current: Buffers = sizes.map(|size| vec![0.0; size]).collect();
        let spare = vec![current.clone(); depth - 1];
        let thread = thread::Builder::new().spawn(move || {
            for (positions, mut buffers) in batches.zip(spare.into_iter().chain(empty)) {
                let own = Share::new(ranks, positions.len()).range();
                let result = reader.fill(
                    positions.start + own.start..positions.start + own.end,
                    &mut buffers,
                );
                if deliver.send(result.map(|()| buffers)).is_err() {
                    break;
                }
            }
        });
        Some(Self {
            filled: filled.into(),
            spent,
            current,
            _thread: Joined(Some(thread.ok()?)),
        })
    }

    fn advance(&mut self) -> Result<()> {
        // After the last batch, the thread is gone and wants no buffer back.
        let _ = self.spent.send(std::mem::take(&mut self.current));
        self.current = self
            .filled
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
            .recv()
            .context("the thread that reads data stopped")??;
        Ok(())
    }
}
