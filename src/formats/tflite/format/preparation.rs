//! The scaling of an int8 input that is left to the app, so that each column has a scale of its own.

use std::fmt;

use serde::{Deserialize, Serialize};

/// `(value − centre) · factor`. The tensor's own scale and zero point then apply to the result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preparation {
    pub centres: Vec<f32>,
    pub factors: Vec<f32>,
    /// How many neighbouring values share an entry. The entries repeat until the tensor is full.
    pub run: usize,
}

impl Preparation {
    /// The shortest form of a centre and a factor for each value.
    pub fn of_each(pairs: &[[f32; 2]]) -> Self {
        let is_even = |run: &[[f32; 2]]| run.iter().all(|pair| *pair == run[0]);
        let divisors = |count: usize| (1..=count).filter(move |&it| count.is_multiple_of(it));
        let run = divisors(pairs.len()).rfind(|&run| pairs.chunks(run).all(is_even));
        let run = run.unwrap_or(1);
        let mut pairs = Vec::from_iter(pairs.iter().step_by(run));
        let period = divisors(pairs.len()).find(|&period| pairs.starts_with(&pairs[period..]));
        pairs.truncate(period.unwrap_or(0));
        Self {
            centres: pairs.iter().map(|[centre, _]| *centre).collect(),
            factors: pairs.iter().map(|[_, factor]| *factor).collect(),
            run: if pairs.len() > 1 { run } else { 1 },
        }
    }

    /// Whether it suits a tensor of so many values. One that comes from a file may be damaged.
    pub fn fits(&self, size: usize) -> bool {
        let period = self.run.saturating_mul(self.centres.len());
        self.centres.len() == self.factors.len() && size.checked_rem(period) == Some(0)
    }
}

impl fmt::Display for Preparation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entry = match self.run {
            1 => format!("i % {}", self.centres.len()),
            run => format!("i / {run} % {}", self.centres.len()),
        };
        write!(
            formatter,
            "Value i of the tensor is round((value - centre) * factor / scale) + zero point, kept \
             within -128 to 127, with entry {entry} of the centres {:?} and the factors {:?}.",
            self.centres, self.factors
        )
    }
}
