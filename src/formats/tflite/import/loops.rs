//! Imports a `WHILE` by taking its turns one by one, and a fused LSTM as a loop.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::{Importer, clamped};
use crate::formats::tflite::format::{Field, Operator};
use crate::ir::{Builder, Id, OpenLoop, Turns, Unary};

/// Over all the turns of a file's loops. A recurrent layer of the most steps has a quarter of that.
pub const MOST_LOOPED_OPERATORS: usize = 1 << 21;
/// Of a tensor within a loop, a result holds evenly spaced turns up to so many values, and always the last.
const MOST_WATCHED_VALUES: usize = 1 << 15;

impl Importer<'_> {
    /// `operators` are numbered, and go from the `Enter` to the `While`. Those of the `results` that lie
    /// within get a leading axis of turns.
    pub fn looped(&mut self, operators: &[(usize, &Operator)], results: &[usize]) -> Result<()> {
        let [(_, enter), body @ .., (_, end)] = operators else {
            bail!("a loop has no end");
        };
        let count = end.options.get(Field::Count);
        let inner = operators[..operators.len() - 1]
            .iter()
            .flat_map(|(_, it)| &it.outputs);
        let mut watched: BTreeMap<_, Vec<Id>> = inner
            .filter(|it| results.contains(it))
            .map(|&it| (it, Vec::new()))
            .collect();
        let mut carried = self.operands(enter)?;
        loop {
            let counter = self.builder.graph().scalar(carried[0]);
            let turns_left =
                count as f32 - counter.context("a loop's count depends on the model's input")?;
            if turns_left <= 0.0 {
                break;
            }
            let left = self.looped_operators_left.checked_sub(operators.len());
            self.looped_operators_left = left.with_context(|| {
                format!("its loops run more than {MOST_LOOPED_OPERATORS} operators")
            })?;
            for (&tensor, value) in enter.outputs.iter().zip(carried) {
                self.define(tensor, value, false)?;
            }
            self.run_all(body)?;
            for (&tensor, turns) in &mut watched {
                let all = self.model.tensors[tensor]
                    .size()
                    .saturating_mul(count as usize);
                if (turns_left as usize)
                    .saturating_sub(1)
                    .is_multiple_of(all.div_ceil(MOST_WATCHED_VALUES))
                {
                    let value = self.value(tensor)?;
                    turns.push(self.expanded(value, 0)?);
                }
            }
            carried = self.operands(end)?;
        }
        for (&tensor, value) in end.outputs.iter().zip(carried) {
            self.define(tensor, value, false)?;
        }
        for (tensor, turns) in watched.into_iter().filter(|(_, turns)| !turns.is_empty()) {
            self.values[tensor] = Some(self.builder.concat(&turns, 0)?);
        }
        Ok(())
    }

    /// A `UNIDIRECTIONAL_SEQUENCE_LSTM`. Every call starts from a state of zeros.
    pub fn lstm(&mut self, operator: &Operator) -> Result<Id> {
        const TANH: i32 = 4;
        let options = &operator.options;
        for (operands, what) in [
            (9..12, "peepholes"),
            (16..18, "a projection"),
            (20..24, "layer normalization"),
        ] {
            ensure!(
                operands.into_iter().all(|at| operator.input(at).is_none()),
                "an LSTM with {what} is not supported"
            );
        }
        ensure!(
            options.get(Field::Squash) == TANH
                && !options.flag(Field::Diagonal)
                && operator.input(1).is_some(),
            "only an LSTM with tanh, an input gate and full matrices is supported"
        );
        let [input, state, bias] = [(1, "weight"), (5, "state_weight"), (12, "bias")]
            .map(|(first, role)| self.gates(operator, first, role));
        let (weights, clip) = ([input?, state?, bias?], options.float(Field::CellClip));

        let x = self.operand(operator, 0)?;
        ensure!(
            self.shape(x).len() == 3,
            "{:?} is no batch of sequences",
            self.shape(x)
        );
        let order = if options.flag(Field::TimeMajor) {
            [1, 0, 2]
        } else {
            [0, 1, 2]
        };
        let x = self.builder.transpose(x, &order)?;
        let y = over_time(&mut self.builder, x, weights, clip)?;
        self.builder.transpose(y, &order)
    }

    /// Four operands side by side, in our order: a column for each unit of each gate.
    fn gates(&mut self, operator: &Operator, first: usize, role: &str) -> Result<Id> {
        let parts = (first..first + 4)
            .map(|position| self.operand(operator, position))
            .collect::<Result<Vec<_>>>()?;
        let mut joined = self.builder.concat(&parts, 0)?;
        if role != "bias" {
            joined = self.builder.transpose(joined, &[1, 0])?;
        }
        self.learnable(joined, &[operator.outputs[0], first], role)
    }
}

/// `[rows, T, F]` to `[rows, T, units]`, with the gates i, f, g and o.
fn over_time(b: &mut Builder, x: Id, [input, state, bias]: [Id; 3], clip: f32) -> Result<Id> {
    let (rows, count, units) = (b.shape(x)[0], b.shape(x)[1], b.shape(state)[0]);
    let x = b.transpose(x, &[1, 0, 2])?;
    let projected = b.matmul(x, input)?;
    let (projected, zeros) = (b.add(projected, bias)?, b.filled(0.0, &[rows, units])?);
    ensure!(
        b.shape(projected) == [count, rows, 4 * units],
        "its weights do not fit together"
    );

    let mut open = OpenLoop::new(
        b,
        Turns {
            count,
            ..Turns::default()
        },
    );
    let (h, c, step) = (
        open.carry(b, zeros)?,
        open.carry(b, zeros)?,
        open.each(b, projected)?,
    );
    let from_state = b.matmul(h, state)?;
    let sums = b.add(step, from_state)?;
    let mut gate = |index: usize, squash| {
        let sum = b.slice(sums, 1, index * units, units)?;
        b.unary(squash, sum)
    };
    let (admit, keep) = (gate(0, Unary::Sigmoid)?, gate(1, Unary::Sigmoid)?);
    let (candidate, show) = (gate(2, Unary::Tanh)?, gate(3, Unary::Sigmoid)?);
    let (kept, added) = (b.mul(keep, c)?, b.mul(admit, candidate)?);
    let mut c = b.add(kept, added)?;
    if clip > 0.0 {
        c = clamped(b, c, [-clip, clip])?;
    }
    let shown = b.unary(Unary::Tanh, c)?;
    let h = b.mul(show, shown)?;
    let by_time = open.close(b, &[h, c], &[h])?.stacked[0];
    b.transpose(by_time, &[1, 0, 2])
}
