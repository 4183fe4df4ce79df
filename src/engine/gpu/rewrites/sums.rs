//! A fused step whose reductions are all over the same axes, and how a workgroup takes it.

use crate::engine::gpu::tuning::{FEWEST_TERMS, LINE, THREADS};
use crate::program::{Map, View};

pub struct Sums {
    pub map: Map,
    pub is_kept: Vec<bool>,
    /// The terms are cut into so many parts. The view of each reduction then has a leading axis of them.
    pub parts: usize,
    /// The results, and the terms of each.
    pub count: usize,
    pub terms: usize,
    /// A workgroup takes `width` results at once, with `lanes` threads for each.
    pub width: usize,
    pub lanes: usize,
}

pub fn kept_axes(result: &View) -> Vec<bool> {
    result.strides.iter().map(|&stride| stride != 0).collect()
}

impl Sums {
    pub fn new(map: Map) -> Self {
        let is_kept = kept_axes(&map.reductions[0].2);
        let size = |kept: bool| -> usize {
            let axes = map.shape().iter().zip(&is_kept);
            axes.filter(|(_, own)| **own == kept)
                .map(|(size, _)| size)
                .product()
        };
        let (count, terms) = (size(true), size(false));
        let useful_lanes = terms.div_ceil(FEWEST_TERMS).next_power_of_two();
        // Neighbouring threads take neighbours on the last axis, be they terms or results.
        let (width, lanes) = match is_kept.last() {
            Some(false) if useful_lanes >= LINE => (1, useful_lanes.min(THREADS)),
            Some(false) => (THREADS / useful_lanes, useful_lanes),
            _ => {
                let lanes = useful_lanes.min(THREADS / count.next_power_of_two().min(LINE));
                (THREADS / lanes, lanes)
            }
        };
        Self {
            map,
            is_kept,
            parts: 1,
            count,
            terms,
            width,
            lanes,
        }
    }

    /// Those of the view's last axes that are kept, or those that are not.
    pub fn axes(&self, view: &View, kept: bool) -> Vec<(usize, isize)> {
        let axes = view
            .axes()
            .skip(view.shape.len() - self.is_kept.len())
            .zip(&self.is_kept);
        axes.filter(|(_, own)| **own == kept)
            .map(|(axis, _)| axis)
            .collect()
    }

    /// For one part.
    pub fn groups(&self) -> usize {
        self.count.div_ceil(self.width)
    }
}
