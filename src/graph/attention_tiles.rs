//! Long attention as loops over samples, groups of heads and blocks of queries. A turn has the scores of its
//! block alone, and only against the keys in its sight. The loops forget them, so the backward pass is tiled too.

use std::ops::Range;

use anyhow::Result;

use crate::ir::{Attention, Binary, Builder, Dropout, Id, OUT_OF_SIGHT, OpenLoop, Turns, inverse};

/// Neighbouring blocks share a range of keys, since each range is code of its own.
const MOST_KEY_RANGES: usize = 8;
/// It scatters the streams of the tiles, far from those that layers count off.
const STREAM_SPREAD: u32 = 0x9e37_79b1;

#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    /// Of one block.
    pub queries: usize,
    /// With no more keys, the scores take about the room of the operands, and are kept.
    pub most_untiled_keys: usize,
}

impl Tiles {
    pub fn suit(self, queries: &[usize], keys: &[usize]) -> bool {
        queries[2] > self.queries && keys[2] > self.most_untiled_keys
    }

    pub fn attend(self, b: &mut Builder, attention: Attention, operands: &[Id]) -> Result<Id> {
        let mut operands = operands.to_vec();
        if let Some(mask) = operands.get_mut(3) {
            let shape = [&[1; 4][b.shape(*mask).len()..], b.shape(*mask)].concat();
            *mask = b.reshape(*mask, &shape)?;
        }
        let [mut samples, groups] = [0, 1].map(|axis| b.shape(operands[1])[axis]);
        if let Some(dropout) = attention.dropout {
            // Draws are numbered along the batch, so that splitting it changes none.
            (samples, b.random_streams) = (1, dropout.stream.wrapping_mul(STREAM_SPREAD));
        }
        let unless_single = |b: &mut Builder, operands: &[Id], axis, turns, turn: Turn| match turns
        {
            1 => turn(b, operands),
            _ => in_turns(b, operands, axis, turns, turn),
        };
        unless_single(b, &operands, 0, samples, &|b, operands| {
            unless_single(b, operands, 1, groups, &|b, operands| {
                self.by_blocks(b, attention, operands)
            })
        })
    }

    fn by_blocks(self, b: &mut Builder, attention: Attention, operands: &[Id]) -> Result<Id> {
        let [queries, keys] = [0, 1].map(|operand| b.shape(operands[operand])[2]);
        let whole = queries / self.queries * self.queries;
        let together = match attention.sight {
            Some(_) => (whole / self.queries).div_ceil(MOST_KEY_RANGES) * self.queries,
            None => whole,
        };
        let runs = (0..whole).step_by(together);
        let runs = runs.map(|first| first..whole.min(first + together));
        let mut parts = Vec::new();
        for asking in runs.chain((whole < queries).then_some(whole..queries)) {
            let seen = match attention.sight {
                Some(sight) => (asking.start + 1).saturating_sub(sight)..asking.end,
                None => 0..keys,
            };
            parts.push(self.some_blocks(b, attention, operands, asking, seen)?);
        }
        b.concat(&parts, 2)
    }

    fn some_blocks(
        self,
        b: &mut Builder,
        attention: Attention,
        operands: &[Id],
        asking: Range<usize>,
        seen: Range<usize>,
    ) -> Result<Id> {
        let mut part = |x: Id, axis: usize, range: &Range<usize>| match b.shape(x)[axis] {
            1 => Ok(x),
            _ => b.slice(x, axis, range.start, range.len()),
        };
        let [keys, values] = [part(operands[1], 2, &seen)?, part(operands[2], 2, &seen)?];
        let mut by_query = vec![part(operands[0], 2, &asking)?];
        if let Some(&mask) = operands.get(3) {
            let rows = part(mask, 2, &asking)?;
            by_query.push(part(rows, 3, &seen)?);
        }
        let positions = |range: &Range<usize>| Vec::from_iter(range.clone().map(|at| at as f32));
        let of_keys = b.constant(positions(&seen), &[seen.len()])?;
        by_query.push(b.constant(positions(&asking), &[1, 1, asking.len(), 1])?);

        let turns = asking.len().div_ceil(self.queries);
        in_turns(b, &by_query, 2, turns, &|b, block| {
            let (&of_queries, block) = block.split_last().expect("the positions are last");
            let unseen = attention.sight.map(|sight| {
                let mut is_unseen = b.binary(Binary::Less, of_queries, of_keys)?;
                if sight < asking.end - seen.start {
                    let oldest = b.offset(of_queries, 1.0 - sight as f32)?;
                    let is_older = b.binary(Binary::Less, of_keys, oldest)?;
                    is_unseen = b.add(is_unseen, is_older)?;
                }
                b.scale(is_unseen, OUT_OF_SIGHT)
            });
            let dropout = attention.dropout.map(|dropout| Dropout {
                stream: b.next_stream(),
                ..dropout
            });
            let operands = [&[block[0], keys, values], &block[1..]].concat();
            let tile = Attention {
                dropout,
                ..attention
            };
            Ok(tile.with_unseen(b, &operands, unseen.transpose()?)?[2])
        })
    }
}

type Turn<'a> = &'a dyn Fn(&mut Builder, &[Id]) -> Result<Id>;

/// Gives each turn its share of the operands along `axis`, and joins the results there. An operand that
/// is broadcast along it goes to every turn.
fn in_turns(b: &mut Builder, operands: &[Id], axis: usize, count: usize, turn: Turn) -> Result<Id> {
    let turns = Turns {
        count,
        forgets: true,
        backwards: false,
    };
    let mut open = OpenLoop::new(b, turns);
    let order = Vec::from_iter(
        [axis]
            .into_iter()
            .chain((0..5).filter(|&other| other != axis)),
    );
    let mut shares = Vec::new();
    for &operand in operands {
        let mut shape = b.shape(operand).to_vec();
        if shape[axis] < count {
            shares.push(operand);
            continue;
        }
        shape[axis] /= count;
        shape.insert(axis, count);
        let split = b.reshape(operand, &shape)?;
        let sequence = b.transpose(split, &order)?;
        shares.push(open.each(b, sequence)?);
    }
    let result = turn(b, &shares)?;
    let mut shape = b.shape(result).to_vec();
    shape[axis] *= count;
    let stacked = open.close(b, &[], &[result])?.stacked[0];
    let split = b.transpose(stacked, &inverse(&order))?;
    b.reshape(split, &shape)
}
