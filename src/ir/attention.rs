//! What `Op::Attention` means in smaller ops.

use anyhow::{Result, ensure};

use super::{Binary, Builder, Id, Op, Scalar};

/// What is added to the score of a key that is out of sight. It is lower than any mask, so that a query whose
/// keys are all masked cannot see the future either.
pub const OUT_OF_SIGHT: f32 = -1e10;
const LARGEST_TABLE: usize = 1 << 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Attention {
    pub scale: Scalar,
    /// A score with its mask counts as no lower than this.
    pub floor: Option<Scalar>,
    /// With as many keys as queries, each query sees only so many: its own, and those just before it.
    pub sight: Option<usize>,
    /// Of the weights, after the softmax.
    pub dropout: Option<Dropout>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Dropout {
    pub rate: Scalar,
    pub stream: u32,
    /// It draws sample by sample, and a sample may be several indices of the leading axis.
    pub samples: usize,
}

impl Dropout {
    pub fn draws_shape(self, shape: &[usize]) -> Vec<usize> {
        [
            &[self.samples, shape[0] / self.samples * shape[1]],
            &shape[2..],
        ]
        .concat()
    }

    /// The chance that a value is kept, and what multiplies it then.
    pub fn chance_and_boost(self) -> (f32, f32) {
        let chance = 1.0 - self.rate.0;
        (chance, if chance > 0.0 { 1.0 / chance } else { 1.0 })
    }

    pub fn apply(self, b: &mut Builder, x: Id) -> Result<Id> {
        let (shape, (chance, boost)) = (b.shape(x).to_vec(), self.chance_and_boost());
        let draws = b.apply(Op::Random(self.stream), &[], &self.draws_shape(&shape))?;
        let (draws, chance) = (b.reshape(draws, &shape)?, b.scalar(chance));
        let kept = b.binary(Binary::Less, draws, chance)?;
        let mask = b.scale(kept, boost)?;
        b.mul(x, mask)
    }
}

impl Attention {
    pub fn plain(scale: f32) -> Self {
        Self {
            scale: Scalar(scale),
            floor: None,
            sight: None,
            dropout: None,
        }
    }

    pub fn sees(self, query: usize, key: usize) -> bool {
        self.sight
            .is_none_or(|sight| key <= query && query - key < sight)
    }

    /// The weights before and after dropout, and the result.
    pub fn whole(self, b: &mut Builder, operands: &[Id]) -> Result<[Id; 3]> {
        let tokens = b.shape(operands[0])[2];
        let mut unseen = None;
        if self.sight.is_some() {
            ensure!(
                tokens.saturating_mul(tokens) <= LARGEST_TABLE,
                "outside the CPU engine, causal attention over {tokens} tokens needs a mask of {tokens} by {tokens} values, and the limit is 2^26"
            );
            let term = |index| match self.sees(index / tokens, index % tokens) {
                true => 0.0,
                false => OUT_OF_SIGHT,
            };
            let terms = Vec::from_iter((0..tokens * tokens).map(term));
            unseen = Some(b.constant(terms, &[tokens, tokens])?);
        }
        self.with_unseen(b, operands, unseen)
    }

    /// The same, where `unseen` is what `sight` adds to the scores.
    pub fn with_unseen(
        self,
        b: &mut Builder,
        operands: &[Id],
        unseen: Option<Id>,
    ) -> Result<[Id; 3]> {
        let [queries, keys, values] = [0, 1, 2].map(|operand| operands[operand]);
        let (by_head, of_keys) = (b.shape(queries)[..3].to_vec(), b.shape(keys).to_vec());
        // A group's heads become more rows of one product, so no key is copied for each head.
        let by_group = [by_head[0], of_keys[1], by_head[1] / of_keys[1] * by_head[2]];
        let shaped = |b: &mut Builder, x: Id, rows: &[usize]| {
            let shape = [rows, &b.shape(x)[3..]].concat();
            b.reshape(x, &shape)
        };
        let (queries, keys) = (shaped(b, queries, &by_group)?, b.transpose_matrix(keys)?);
        let scores = b.matmul(queries, keys)?;
        let scores = b.scale(scores, self.scale.0)?;
        let mut scores = shaped(b, scores, &by_head)?;
        if let Some(&mask) = operands.get(3) {
            scores = b.add(scores, mask)?;
        }
        if let Some(floor) = self.floor {
            let floor = b.scalar(floor.0);
            scores = b.binary(Binary::Max, floor, scores)?;
        }
        if let Some(unseen) = unseen {
            scores = b.add(scores, unseen)?;
        }
        let before = b.softmax(scores)?;
        let after = self.dropout.map_or(Ok(before), |it| it.apply(b, before))?;
        let weights = shaped(b, after, &by_group)?;
        let attended = b.matmul(weights, values)?;
        Ok([before, after, shaped(b, attended, &by_head)?])
    }
}
