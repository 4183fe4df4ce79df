//! `LSTM`, `GRU` and `RNN`, each as a loop over time.

use anyhow::{Result, bail, ensure};

use super::{Call, Rules};
use crate::ir::{Id, OpenLoop, Turns, Unary};
use crate::weights::Role;

pub const RULES: Rules = &[("LSTM GRU RNN", recurrent)];

/// What one direction needs in every turn.
struct Cell {
    units: usize,
    matrix: Id,
    bias: Id,
    /// Of an `RNN`.
    activation: Unary,
    /// Whether a `GRU` resets after its product, as PyTorch's does.
    resets_last: bool,
}

fn recurrent(c: &mut Call) -> Result<Vec<Option<Id>>> {
    c.only("input_forget", 0)?;
    c.attribute("hidden_size");
    ensure!(c.optional(7).is_none(), "peepholes are not supported");
    let direction = c.choice("direction", &["forward", "reverse", "bidirectional"])?;
    let order: &[usize] = if c.flag("layout", false) {
        &[1, 0, 2]
    } else {
        &[0, 1, 2]
    };
    let x = c.input(0)?;
    let x = c.transpose(x, order)?;
    let (&[steps, rows, _], &[directions, _, units]) = (c.shape(x), c.shape(c.input(2)?)) else {
        bail!("its input and its weights need three axes each");
    };
    ensure!(
        directions == 1 + usize::from(direction == "bidirectional"),
        "its weights do not fit its direction"
    );
    let lengths = c.known(4).ok().map(Option::unwrap_or_default);
    ensure!(
        lengths.is_some_and(|it| it.iter().all(|&it| it == steps as f32)),
        "sequences of several lengths are not supported; pad them, and do not pack them"
    );
    let (activation, resets_last) = (activation(c)?, c.flag("linear_before_reset", false));
    let mut results = vec![Vec::new(); if c.op == "LSTM" { 3 } else { 2 }];
    for way in 0..directions {
        let [first, matrix] = [weights(c, 1, way)?, weights(c, 2, way)?];
        let [first_bias, bias] = [bias(c, way, 0)?, bias(c, way, 1)?];
        let gates = c.matmul(x, first)?;
        let gates = c.add(gates, first_bias)?;
        let mut states = Vec::new();
        for position in 5..4 + results.len() {
            states.push(match c.optional(position) {
                Some(all) => {
                    let all = c.transpose(all, order)?;
                    let own = c.slice(all, 0, way, 1)?;
                    c.reshape(own, &[rows, units])?
                }
                None => c.filled(0.0, &[rows, units])?,
            });
        }
        let mut open = OpenLoop::new(
            c,
            Turns {
                count: steps,
                backwards: way == 1 || direction == "reverse",
                forgets: false,
            },
        );
        let states = states
            .into_iter()
            .map(|it| open.carry(c, it))
            .collect::<Result<Vec<_>>>()?;
        let gates = open.each(c, gates)?;
        let next = Cell {
            units,
            matrix,
            bias,
            activation,
            resets_last,
        }
        .step(c, gates, &states)?;
        let given = open.close(c, &next, &next[..1])?;
        results[0].push(c.reshape(given.stacked[0], &[steps, 1, rows, units])?);
        for (all, last) in results[1..].iter_mut().zip(given.last) {
            all.push(c.reshape(last, &[1, rows, units])?);
        }
    }
    let join = |(index, parts): (usize, &Vec<Id>)| {
        let all = c.concat(parts, usize::from(index == 0))?;
        let order = match (index, order[0]) {
            (0, 0) => &[0, 1, 2, 3],
            (0, _) => &[2, 0, 1, 3],
            _ => order,
        };
        c.transpose(all, order).map(Some)
    };
    results.iter().enumerate().map(join).collect()
}

fn activation(c: &mut Call) -> Result<Unary> {
    let names = c.attribute("activations").map_or(&[][..], |it| &it.strings);
    let are = |usual: &[&str]| {
        names
            .iter()
            .zip(usual.iter().cycle())
            .all(|(name, usual)| name == usual.as_bytes())
    };
    match c.op {
        "LSTM" if are(&["Sigmoid", "Tanh", "Tanh"]) => Ok(Unary::Tanh),
        "GRU" if are(&["Sigmoid", "Tanh"]) => Ok(Unary::Tanh),
        "RNN" if are(&["Tanh"]) => Ok(Unary::Tanh),
        "RNN" if are(&["Relu"]) => Ok(Unary::Relu),
        _ => bail!("its `activations` are not supported"),
    }
}

/// One direction's matrix, with a row for each input.
fn weights(c: &mut Call, position: usize, way: usize) -> Result<Id> {
    let (all, shape) = c.shaped(position)?;
    ensure!(shape.len() == 3, "its weights need three axes");
    let own = c.slice(all, 0, way, 1)?;
    let own = c.reshape(own, &shape[1..])?;
    let own = c.transpose_matrix(own)?;
    c.learnable(own, (position, ["", ".reverse"][way]), Role::Kernel)
}

/// Half 0 goes with the input, and half 1 with the state.
fn bias(c: &mut Call, way: usize, half: usize) -> Result<Id> {
    let width = c.shaped(2)?.1[1];
    let Some(all) = c.optional(3) else {
        return c.filled(0.0, &[width]);
    };
    let own = c.slice(all, 0, way, 1)?;
    let own = c.slice(own, 1, half * width, width)?;
    let own = c.reshape(own, &[width])?;
    c.learnable(
        own,
        (
            3,
            &[[".input", ".state"][half], ["", ".reverse"][way]].concat(),
        ),
        Role::Bias,
    )
}

impl Cell {
    /// The next states. `given` is the input's part of the gates.
    fn step(&self, c: &mut Call, given: Id, states: &[Id]) -> Result<Vec<Id>> {
        let (state, units) = (states[0], self.units);
        let part = |c: &mut Call, all: Id, gate: usize| {
            let last = c.shape(all).len() - 1;
            c.slice(all, last, gate * units, units)
        };
        let product = c.matmul(state, self.matrix)?;
        let own = c.add(product, self.bias)?;
        let sum = c.add(given, own)?;
        let gate = |c: &mut Call, index: usize, kind: Unary| {
            part(c, sum, index).and_then(|it| c.unary(kind, it))
        };
        match c.op {
            "RNN" => Ok(vec![gate(c, 0, self.activation)?]),
            "LSTM" => {
                let [input, output, forget] = [
                    gate(c, 0, Unary::Sigmoid)?,
                    gate(c, 1, Unary::Sigmoid)?,
                    gate(c, 2, Unary::Sigmoid)?,
                ];
                let candidate = gate(c, 3, Unary::Tanh)?;
                let (kept, added) = (c.mul(forget, states[1])?, c.mul(input, candidate)?);
                let memory = c.add(kept, added)?;
                let squashed = c.unary(Unary::Tanh, memory)?;
                Ok(vec![c.mul(output, squashed)?, memory])
            }
            _ => {
                let [update, reset] = [gate(c, 0, Unary::Sigmoid)?, gate(c, 1, Unary::Sigmoid)?];
                let recalled = if self.resets_last {
                    let own = part(c, own, 2)?;
                    c.mul(reset, own)?
                } else {
                    let (kept, matrix, bias) = (
                        c.mul(reset, state)?,
                        part(c, self.matrix, 2)?,
                        part(c, self.bias, 2)?,
                    );
                    let product = c.matmul(kept, matrix)?;
                    c.add(product, bias)?
                };
                let given = part(c, given, 2)?;
                let candidate = c.add(given, recalled)?;
                let candidate = c.unary(Unary::Tanh, candidate)?;
                let change = c.sub(state, candidate)?;
                let kept = c.mul(update, change)?;
                Ok(vec![c.add(candidate, kept)?])
            }
        }
    }
}
