//! Recurrent layers over a whole sequence, and their single-step cells.

use anyhow::{Result, bail, ensure};

use super::dense::UNIT;
use super::keys::{DROPOUT, OF_MODEL, WEIGHTS};
use super::recurrent_cell::{Cell, Family};
use super::{Context, LayerType, Mode, Order, Tensor, activation, spell};
use crate::config::{Word, keys};
use crate::ir::{Id, OpenLoop, Turns};
use crate::weights::{Initializer, Role, WeightSpec};

const MOST_STEPS: usize = 20_000;

keys! { pub STATE:
    use UNIT.table[0];
    /// Squashes the new state.
    hidden_state_activation: Word = activation::KIND, default("tanh");
    /// One bias in place of two.
    integrate_bias: bool = Bool, default("false");
}

keys! { pub GATES:
    /// Squashes the gates.
    recurrent_activation: Word = activation::KIND, default("sigmoid");
}

keys! { pub RESET:
    /// Apply the reset gate after the state's matrix, not before.
    reset_after: bool = Bool, default("true");
}

keys! { pub SEQUENCE:
    /// Give every step, 1:T:unit, not only the last.
    return_sequences: bool = Bool, default("false");
}

keys! { LSTM:
    /// Also run backwards, doubling the width. Without return_sequences, both halves come from the last
    /// position.
    bidirectional: bool = Bool, default("false");
    /// No effect.
    max_timestep: Option<usize> = Positive;
}

keys! { pub ZONEOUT:
    /// The chance that an element of h keeps its old value.
    hidden_state_zoneout_rate: f32 = Probability, default("0");
    /// The same for c.
    cell_state_zoneout_rate: f32 = Probability, default("0");
    /// Take the masks from two more frozen weights, where 1 means the new value.
    test: bool = Bool, default("false");
    /// The number of steps; unrolling sets it.
    max_timestep: Option<usize> = Positive;
    /// This cell's step, from 0; unrolling sets it.
    timestep: Option<usize> = Count;
}

pub const TYPES: &[LayerType] = &[
    LayerType::new(
        "rnn",
        "A plain recurrent layer: 1:T:F to 1:1:unit. Time is the height.",
        &[STATE.table, SEQUENCE.table, DROPOUT.table, WEIGHTS.table],
        |cx, x| over_time(cx, x, Family::Rnn),
    ),
    LayerType::new(
        "gru",
        "A GRU, with gates z, r, g: 1:T:F to 1:1:unit.",
        &[
            STATE.table,
            GATES.table,
            RESET.table,
            SEQUENCE.table,
            DROPOUT.table,
            WEIGHTS.table,
        ],
        |cx, x| over_time(cx, x, Family::Gru),
    ),
    LayerType::new(
        "lstm",
        "An LSTM, with gates i, f, g, o: 1:T:F to 1:1:unit.",
        &[
            STATE.table,
            GATES.table,
            SEQUENCE.table,
            LSTM.table,
            DROPOUT.table,
            WEIGHTS.table,
        ],
        |cx, x| over_time(cx, x, Family::Lstm),
    )
    .following_model_type(),
    LayerType::new(
        "rnncell",
        "One rnn step: x and h to the next h.",
        &[STATE.table, DROPOUT.table, WEIGHTS.table],
        |cx, x| cell(cx, x, Family::Rnn),
    )
    .inputs(2, 2),
    LayerType::new(
        "grucell",
        "One gru step: x and h to the next h.",
        &[
            STATE.table,
            GATES.table,
            RESET.table,
            DROPOUT.table,
            WEIGHTS.table,
        ],
        |cx, x| cell(cx, x, Family::Gru),
    )
    .inputs(2, 2),
    LayerType::new(
        "lstmcell",
        "One lstm step: x, h and c to the next h and c.",
        &[STATE.table, GATES.table, DROPOUT.table, WEIGHTS.table],
        |cx, x| cell(cx, x, Family::Lstm),
    )
    .inputs(3, 3)
    .following_model_type(),
    LayerType::new(
        "zoneout_lstmcell",
        "An lstmcell whose state elements may keep their old values in training; at \
         inference, old and new are mixed by the rate.",
        &[STATE.table, GATES.table, ZONEOUT.table, WEIGHTS.table],
        zoneout_cell,
    )
    .inputs(3, 3),
];

fn over_time(cx: &mut Context, inputs: &[Tensor], family: Family) -> Result<Vec<Tensor>> {
    let [_, steps, features] = inputs[0].shape;
    let x = cx.sequence(&inputs[0], "input")?;
    ensure!(
        steps <= MOST_STEPS,
        "it has {steps} time steps, and the limit is {MOST_STEPS}"
    );
    // With time outermost, each step's rows lie together.
    let x = cx.ops.transpose(x, &[1, 0, 2])?;
    let whole: bool = cx.keys.get(SEQUENCE.return_sequences);

    let forward = Cell::declare(cx, family, "", features)?;
    let mut y = run(cx, &forward, x, false)?;
    if cx.keys.try_get(LSTM.bidirectional) == Some(true) {
        if cx.mode == Mode::Streaming {
            return Err(cx.error(
                LSTM.bidirectional,
                "a bidirectional layer needs the whole sequence, so it cannot be streamed",
            ));
        }
        let reverse = Cell::declare(cx, family, "reverse_", features)?;
        let first = if whole { 0 } else { steps - 1 };
        let x = cx.ops.slice(x, 0, first, steps - first)?;
        let backwards = run(cx, &reverse, x, true)?;
        let last_axis = cx.ops.shape(y).len() - 1;
        y = cx.ops.concat(&[y, backwards], last_axis)?;
    }
    cx.output(y, Order::PLANAR)
}

/// The layer's output for one direction. `x` is `[T, rows, F]`.
fn run(cx: &mut Context, cell: &Cell, x: Id, backwards: bool) -> Result<Id> {
    let names = cell.family.state_names();
    let mut state = Vec::new();
    for index in 0..names.len() {
        let shape = [cx.rows, cell.units];
        state.push(if cx.mode == Mode::Streaming {
            let slot = cx.effects.first_extra_slot + cx.effects.states.len() + index;
            let given = cx.ops.input(slot, &[cx.rows, 1, 1, cell.units])?;
            cx.ops.reshape(given, &shape)?
        } else {
            cx.ops.filled(0.0, &shape)?
        });
    }
    let turns = Turns {
        count: cx.ops.shape(x)[0],
        backwards,
        forgets: false,
    };
    let mut open = OpenLoop::new(cx.ops, turns);
    let old = state.into_iter().map(|first| open.carry(cx.ops, first));
    let old = old.collect::<Result<Vec<_>>>()?;
    let step = open.each(cx.ops, x)?;
    let step = cell.project(cx, step)?;
    let mut new = cell.step(cx, step, &old)?;
    new[0] = cx.dropout(new[0])?;
    let results = open.close(cx.ops, &new, &new[..1])?;
    let y = match cx.keys.get(SEQUENCE.return_sequences) && turns.count > 1 {
        true => cx.ops.transpose(results.stacked[0], &[1, 0, 2])?,
        false => results.last[0],
    };
    if cx.mode == Mode::Streaming {
        let named = names.iter().map(|name| format!("{}/{name}", cx.layer.name));
        cx.effects.states.extend(named.zip(results.last));
    }
    Ok(y)
}

/// The state before and after one step.
fn one_step(cx: &mut Context, inputs: &[Tensor], family: Family) -> Result<(Vec<Id>, Vec<Id>)> {
    let x = cx.vector(&inputs[0], "first input")?;
    let cell = Cell::declare(cx, family, "", inputs[0].shape[2])?;
    let mut old = Vec::new();
    for (state, name) in inputs[1..].iter().zip(family.state_names()) {
        if state.shape != [1, 1, cell.units] {
            let message = format!(
                "the state {name} is {}, but this unit needs 1:1:{}",
                spell(state.shape),
                cell.units
            );
            return Err(cx.error(UNIT.unit, message));
        }
        old.push(cx.planar(state)?);
    }
    let projected = cell.project(cx, x)?;
    let new = cell.step(cx, projected, &old)?;
    Ok((old, new))
}

fn as_outputs(cx: &Context, state: Vec<Id>) -> Result<Vec<Tensor>> {
    Ok(state
        .into_iter()
        .map(|id| Tensor::new(cx.ops, id, Order::PLANAR))
        .collect())
}

fn cell(cx: &mut Context, inputs: &[Tensor], family: Family) -> Result<Vec<Tensor>> {
    let (_, mut state) = one_step(cx, inputs, family)?;
    state[0] = cx.dropout(state[0])?;
    as_outputs(cx, state)
}

fn zoneout_cell(cx: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let (Some(steps), Some(step)) = (
        cx.keys.get(ZONEOUT.max_timestep),
        cx.keys.get(ZONEOUT.timestep),
    ) else {
        bail!("it needs `max_timestep` and `timestep`, unless it is in an unrolled cell");
    };
    if step >= steps {
        return Err(cx.error(
            ZONEOUT.timestep,
            format!("`timestep` counts from 0, so it must be below {steps}"),
        ));
    }
    let (old, mut state) = one_step(cx, inputs, Family::Lstm)?;
    let shape = cx.ops.shape(state[0]).to_vec();
    let rates = [
        ("hidden_state", ZONEOUT.hidden_state_zoneout_rate),
        ("cell_state", ZONEOUT.cell_state_zoneout_rate),
    ];
    for (index, (name, rate)) in rates.into_iter().enumerate() {
        let rate = cx.keys.get(rate);
        let (old, new) = (old[index], state[index]);
        let recorded = cx
            .keys
            .get(ZONEOUT.test)
            .then(|| recorded_mask(cx, name, step, steps))
            .transpose()?;
        state[index] = match recorded {
            Some(mask) if cx.is_training() => cx.blend(mask, new, old)?,
            _ if rate == 0.0 => new,
            _ if cx.is_training() => {
                let reverted = cx.chance(rate, &shape)?;
                cx.ops.select(reverted, old, new)?
            }
            _ => {
                let share = cx.ops.scalar(rate);
                cx.blend(share, old, new)?
            }
        };
    }
    as_outputs(cx, state)
}

/// This step's rows of a mask that holds a whole batch for each step.
fn recorded_mask(cx: &mut Context, state: &str, step: usize, steps: usize) -> Result<Id> {
    let batch: usize = cx.model.keys.get(OF_MODEL.batch_size);
    let shape = [steps * batch, cx.keys.get(UNIT.unit)];
    let mask = cx.declare(WeightSpec::new(
        format!("{state}_zoneout_mask"),
        &shape,
        Role::Statistic,
        Initializer::Ones,
    ))?;
    if !cx.is_training() {
        return Ok(mask);
    }
    if cx.rows != cx.batch() {
        return Err(cx.error(
            ZONEOUT.test,
            "recorded masks cover whole batches, so the batch cannot be split",
        ));
    }
    cx.ops.slice(mask, 0, step * batch, cx.rows)
}
