//! Where each buffer of a program lies on the device.
//!
//! A heap is a range of words, cut into pages that are each one binding. A tensor may span several.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::tuning::LINE;
use crate::ir::{ParamRef, Part};
use crate::program::{Buffer, Storage};
use crate::weights::{Encoded, Role, WeightSpec};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Heap {
    Status,
    Arena,
    /// Each program has its own. The others are shared.
    Constants,
    Values,
    /// One slot of the optimizer's state.
    State(usize),
    Sums,
}

/// A heap, and a place among its pages.
pub type Page = (Heap, usize);

/// The words of the status heap.
pub mod status {
    /// 0 while every check has passed. From a failure until the host clears it, no weight changes.
    pub const STOPPED: usize = 0;
    pub const NOT_FINITE: u32 = 1;
    pub const BAD_INDEX: u32 = 2;
    /// 1 once a weight has been given a value that is not finite.
    pub const RUINED: usize = 1;
    /// Where in the batch the running program's samples start.
    pub const FIRST_ROW: usize = 2;
    /// From here on: a bad index's layer, row, value and limit.
    pub const CULPRIT: usize = 3;
    pub const SIZE: usize = 7;
}

/// The words that each page of a heap has.
#[derive(Clone, Default)]
pub struct Layout(pub Vec<usize>);

impl Layout {
    pub fn of(words: usize, page: usize) -> Self {
        let mut layout = Self::default();
        layout.add(words, page);
        layout
    }

    /// What does not fit the last page starts a new one.
    fn add(&mut self, words: usize, page: usize) -> Range<usize> {
        let start = match self.0.last() {
            Some(used) if used + words <= page => (self.0.len() - 1) * page + used,
            _ => self.0.len() * page,
        };
        for (index, within) in pieces(start..start + words, page) {
            self.0.truncate(index);
            self.0.push(within.end.next_multiple_of(LINE));
        }
        start..start + words
    }

    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|&words| 4 * words as u64).sum()
    }
}

/// Each page that these words touch, and where in it they are.
pub fn pieces(words: Range<usize>, page: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
    (words.start / page..words.end.div_ceil(page)).map(move |index| {
        let first = index * page;
        (
            index,
            words.start.max(first) - first..(words.end - first).min(page),
        )
    })
}

/// A heap of stored tensors. It follows from the weights alone, so every program of a model agrees on it.
#[derive(Default)]
pub struct Contents {
    pub layout: Layout,
    pub tensors: BTreeMap<ParamRef, Range<usize>>,
}

impl Contents {
    fn new(heap: Heap, specs: &[WeightSpec], page: usize) -> Self {
        let mut contents = Self::default();
        for (weight, spec) in specs.iter().enumerate() {
            let parts = match heap {
                Heap::Values if spec.role == Role::Statistic => vec![Part::Values, Part::State(0)],
                Heap::Values => vec![Part::Values],
                Heap::State(slot) if spec.trainable => vec![Part::State(slot)],
                Heap::Sums if spec.trainable => vec![Part::GradientSum(0)],
                _ => Vec::new(),
            };
            let words = if spec.is_encoded() {
                Encoded::most_words(spec)
            } else {
                spec.size()
            };
            for part in parts {
                contents
                    .tensors
                    .insert(ParamRef { weight, part }, contents.layout.add(words, page));
            }
        }
        contents
    }
}

#[derive(Default)]
pub struct Constants {
    pub layout: Layout,
    /// Each with its start.
    pub tensors: Vec<(usize, Arc<[f32]>)>,
}

/// Places a program's buffers as its shaders ask for them.
pub struct Places<'a> {
    pub buffers: &'a [Buffer],
    pub specs: &'a [WeightSpec],
    pub stored: BTreeMap<Heap, Contents>,
    pub constants: Constants,
    page: usize,
    constant_words: HashMap<usize, Range<usize>>,
}

impl<'a> Places<'a> {
    pub fn new(buffers: &'a [Buffer], specs: &'a [WeightSpec], page: usize) -> Self {
        Self {
            buffers,
            specs,
            page,
            stored: BTreeMap::new(),
            constants: Constants::default(),
            constant_words: HashMap::new(),
        }
    }

    pub fn of(&mut self, buffer: usize) -> (Heap, Range<usize>) {
        let param = match &self.buffers[buffer].storage {
            &Storage::Arena { offset } => {
                return (Heap::Arena, offset..offset + self.buffers[buffer].size);
            }
            Storage::Outside => unreachable!("a GPU has its loops written out"),
            Storage::Const(values) => {
                let words = self.constant_words.entry(buffer).or_insert_with(|| {
                    let words = self.constants.layout.add(values.len(), self.page);
                    self.constants.tensors.push((words.start, values.clone()));
                    words
                });
                return (Heap::Constants, words.clone());
            }
            &Storage::Param(param) => param,
            &Storage::Encoded(weight) => ParamRef::values_of(weight),
        };
        let heap = match param.part {
            Part::State(slot) if self.specs[param.weight].role != Role::Statistic => {
                Heap::State(slot)
            }
            Part::GradientSum(_) => Heap::Sums,
            _ => Heap::Values,
        };
        let contents = self
            .stored
            .entry(heap)
            .or_insert_with(|| Contents::new(heap, self.specs, self.page));
        (heap, contents.tensors[&param].clone())
    }
}
