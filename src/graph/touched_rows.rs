//! The gradient of a table, for only the rows that a batch has looked up.

use anyhow::Result;

use crate::ir::{Binary, Builder, Id, Op, Reduction, Unary};

/// With more lookups for each row of the table, going through all of it is faster.
const ROWS_PER_LOOKUP: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Gradient {
    pub values: Id,
    /// If given, `values` has a row for each of these indices. That of a repeated index is 0.
    pub rows: Option<Id>,
}

impl Gradient {
    pub fn whole(values: Id) -> Self {
        Self { values, rows: None }
    }

    /// By rows, if the whole is only a few of them, scattered.
    pub fn by_rows(b: &mut Builder, whole: Id) -> Result<Self> {
        let (graph, mut pending, mut lookups) = (b.graph(), vec![whole], Vec::new());
        let &[limit, width] = b.shape(whole) else {
            return Ok(Self::whole(whole));
        };
        while let Some(id) = pending.pop() {
            match (&graph[id].op, &graph[id].inputs[..]) {
                (Op::Binary(Binary::Add), terms) => pending.extend(terms),
                (Op::ScatterAdd { axis: 0, .. }, &[base, indices, rows])
                    if b.uniform(base) == Some(0.0) && graph[base].shape == [limit, width] =>
                {
                    lookups.push((indices, rows, graph[indices].size()))
                }
                _ => return Ok(Self::whole(whole)),
            }
        }
        let count: usize = lookups.iter().map(|&(.., count)| count).sum();
        if count > limit / ROWS_PER_LOOKUP {
            return Ok(Self::whole(whole));
        }
        let (mut indices, mut rows) = (Vec::new(), Vec::new());
        for (own_indices, own_rows, count) in lookups {
            indices.push(b.reshape(own_indices, &[count])?);
            rows.push(b.reshape(own_rows, &[count, width])?);
        }
        let (indices, rows) = (b.concat(&indices, 0)?, b.concat(&rows, 0)?);
        let (firsts, zeros) = (
            b.apply(Op::FirstEqual { limit }, &[indices], &[])?,
            b.filled(0.0, &[count, width])?,
        );
        Ok(Self {
            values: scatter(b, [zeros, firsts, rows])?,
            rows: Some(indices),
        })
    }

    /// The part of a stored tensor that it is for.
    pub fn part_of(self, b: &mut Builder, stored: Id) -> Result<Id> {
        self.rows
            .map_or(Ok(stored), |rows| b.gather(stored, rows, 0, 0))
    }

    /// All of a stored table, whose part goes from `old` to `new` in the rows that have any gradient.
    pub fn where_touched(self, b: &mut Builder, [stored, old, new]: [Id; 3]) -> Result<Id> {
        let sizes = b.unary(Unary::Abs, self.values)?;
        let is_touched = b.reduce(Reduction::Sum, sizes, &[1])?;
        let Some(rows) = self.rows else {
            return b.select(is_touched, new, old);
        };
        let (change, zero) = (b.sub(new, old)?, b.scalar(0.0));
        let change = b.select(is_touched, change, zero)?;
        scatter(b, [stored, rows, change])
    }
}

fn scatter(b: &mut Builder, operands: [Id; 3]) -> Result<Id> {
    let (axis, batch_axes) = (0, 0);
    b.apply(Op::ScatterAdd { axis, batch_axes }, &operands, &[])
}
