//! One time step of an RNN, a GRU or an LSTM.

use anyhow::Result;

use super::dense::UNIT;
use super::recurrent::{GATES, RESET, STATE};
use super::{Context, activation};
use crate::ir::Id;

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Rnn,
    /// Gates z, r, g.
    Gru,
    /// Gates i, f, g, o.
    Lstm,
}

impl Family {
    fn gates(self) -> usize {
        match self {
            Self::Rnn => 1,
            Self::Gru => 3,
            Self::Lstm => 4,
        }
    }

    /// The first state is the output.
    pub fn state_names(self) -> &'static [&'static str] {
        match self {
            Self::Lstm => &["h", "c"],
            _ => &["h"],
        }
    }
}

/// One direction's weights. Gates are blocks of `units` columns.
pub struct Cell {
    pub family: Family,
    pub units: usize,
    input_weight: Id,
    input_bias: Option<Id>,
    state_weight: Id,
    /// Only where it cannot be merged into the input's: a GRU's reset gate may scale it.
    state_bias: Option<Id>,
}

impl Cell {
    /// Declares weights whose names start with `stem`.
    pub fn declare(cx: &mut Context, family: Family, stem: &str, features: usize) -> Result<Self> {
        let units: usize = cx.keys.get(UNIT.unit);
        let columns = family.gates() * units;
        let input_weight = cx.kernel(&format!("{stem}weight_ih"), &[features, columns])?;
        let state_weight = cx.kernel(&format!("{stem}weight_hh"), &[units, columns])?;
        let (mut input_bias, mut state_bias) = match cx.keys.get(STATE.integrate_bias) {
            true => (cx.bias(&format!("{stem}bias_h"), columns)?, None),
            false => (
                cx.bias(&format!("{stem}bias_ih"), columns)?,
                cx.bias(&format!("{stem}bias_hh"), columns)?,
            ),
        };
        if let Some(bias) = input_bias
            && cx.keys.try_get(RESET.reset_after) != Some(true)
        {
            input_bias = Some(cx.add_some(bias, state_bias.take())?);
        }
        Ok(Self {
            family,
            units,
            input_weight,
            input_bias,
            state_weight,
            state_bias,
        })
    }

    /// The input's part of every gate.
    pub fn project(&self, cx: &mut Context, x: Id) -> Result<Id> {
        let product = cx.ops.matmul(x, self.input_weight)?;
        cx.add_some(product, self.input_bias)
    }

    /// The next state, from one step's projection `[rows, gates · units]`.
    pub fn step(&self, cx: &mut Context, projected: Id, state: &[Id]) -> Result<Vec<Id>> {
        let h = state[0];
        match self.family {
            Family::Rnn => {
                let sums = self.add_state(cx, projected, h, self.state_weight)?;
                Ok(vec![squash(cx, sums)?])
            }
            Family::Gru => Ok(vec![self.gru(cx, projected, h)?]),
            Family::Lstm => self.lstm(cx, projected, h, state[1]),
        }
    }

    fn add_state(&self, cx: &mut Context, projected: Id, h: Id, weight: Id) -> Result<Id> {
        let product = cx.ops.matmul(h, weight)?;
        cx.ops.add(projected, product)
    }

    /// The columns of `count` gates from gate `first`.
    fn block(&self, cx: &mut Context, x: Id, first: usize, count: usize) -> Result<Id> {
        cx.ops.slice(x, 1, first * self.units, count * self.units)
    }

    fn gate(&self, cx: &mut Context, sums: Id, index: usize) -> Result<Id> {
        let sum = self.block(cx, sums, index, 1)?;
        activation::apply(cx.ops, cx.keys.get(GATES.recurrent_activation), sum)
    }

    fn lstm(&self, cx: &mut Context, projected: Id, h: Id, c: Id) -> Result<Vec<Id>> {
        let sums = self.add_state(cx, projected, h, self.state_weight)?;
        let (input, forget) = (self.gate(cx, sums, 0)?, self.gate(cx, sums, 1)?);
        let candidate = self.block(cx, sums, 2, 1)?;
        let (candidate, output) = (squash(cx, candidate)?, self.gate(cx, sums, 3)?);
        let (kept, added) = (cx.ops.mul(forget, c)?, cx.ops.mul(input, candidate)?);
        let c = cx.ops.add(kept, added)?;
        let shown = squash(cx, c)?;
        Ok(vec![cx.ops.mul(output, shown)?, c])
    }

    fn gru(&self, cx: &mut Context, projected: Id, h: Id) -> Result<Id> {
        let (for_gates, for_candidate) = (
            self.block(cx, projected, 0, 2)?,
            self.block(cx, projected, 2, 1)?,
        );
        let (sums, candidate) = if cx.keys.get(RESET.reset_after) {
            let product = cx.ops.matmul(h, self.state_weight)?;
            let from_state = cx.add_some(product, self.state_bias)?;
            let (gates, candidate) = (
                self.block(cx, from_state, 0, 2)?,
                self.block(cx, from_state, 2, 1)?,
            );
            let sums = cx.ops.add(for_gates, gates)?;
            let reset = self.gate(cx, sums, 1)?;
            let candidate = cx.ops.mul(reset, candidate)?;
            (sums, cx.ops.add(for_candidate, candidate)?)
        } else {
            let gates_weight = self.block(cx, self.state_weight, 0, 2)?;
            let candidate_weight = self.block(cx, self.state_weight, 2, 1)?;
            let sums = self.add_state(cx, for_gates, h, gates_weight)?;
            let reset = self.gate(cx, sums, 1)?;
            let remembered = cx.ops.mul(reset, h)?;
            (
                sums,
                self.add_state(cx, for_candidate, remembered, candidate_weight)?,
            )
        };
        let (candidate, update) = (squash(cx, candidate)?, self.gate(cx, sums, 0)?);
        cx.blend(update, h, candidate)
    }
}

fn squash(cx: &mut Context, x: Id) -> Result<Id> {
    activation::apply(cx.ops, cx.keys.get(STATE.hidden_state_activation), x)
}
