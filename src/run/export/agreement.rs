//! Counts the answers that quantizing changes.

use std::collections::BTreeMap;

use crate::run::measure::{Task, largest};

/// Classes whose probabilities are this close are a tie, which rounding may break either way.
const TIE: f32 = 0.02;
/// A value has changed if it moves by this share of its output's spread, plus the next share of its
/// own distance from the middle.
const SHARE_OF_SPREAD: f32 = 0.2;
const SHARE_OF_VALUE: f32 = 0.05;
/// Within this factor of its threshold, a score may end on either side: a quantized file gets its own threshold.
const NEAR_THRESHOLD: f32 = 1.5;
/// Each share counts so many more answers as unchanged, so that one among a few decides nothing.
const BENEFIT_OF_DOUBT: u64 = 20;
/// A regression of up to so many values is judged column by column, as their units may differ.
const MOST_COLUMNS: usize = 64;

/// What counts as a changed answer of one output.
pub enum Rule {
    Class {
        width: usize,
    },
    Flags {
        width: usize,
    },
    /// Whether a score is below this, or not.
    Threshold(f32),
    /// The middle and the spread of each column, or of all values together.
    Values(Vec<[f32; 2]>),
}

impl Rule {
    /// `outputs` and `labels` hold some samples of `size` values, which show what is usual.
    pub fn new(task: Option<&Task>, size: usize, outputs: &[f32], labels: &[f32]) -> Self {
        let by_column = match task {
            Some(&Task::Classes { width }) => return Self::Class { width },
            Some(&Task::MultiLabel { width }) => return Self::Flags { width },
            Some(Task::Binary) => return Self::Flags { width: 1 },
            Some(Task::Regression { .. }) => size <= MOST_COLUMNS,
            Some(&Task::Anomaly {
                threshold: Some(threshold),
                ..
            }) => return Self::Threshold(threshold),
            None | Some(Task::Tokens | Task::Anomaly { .. }) => false,
        };
        let columns = if by_column { size } else { 1 };
        let usual = |column: usize| {
            let [own, wanted] = [outputs, labels].map(|values| {
                let values = values.iter().skip(column).step_by(columns).copied();
                middle_and_spread(values.filter(|it| it.is_finite()).collect(), by_column)
            });
            let spread = Some(own[1].max(wanted[1])).filter(|&spread| spread > 0.0);
            [own[0], spread.unwrap_or(own[0].abs().max(1e-6))]
        };
        Self::Values((0..columns).map(usual).collect())
    }
}

/// The median, and the standard deviation. With `robust`, that is estimated without the extremes,
/// unless all else is one value.
fn middle_and_spread(mut values: Vec<f32>, robust: bool) -> [f32; 2] {
    /// Of a normal distribution, the middle nine tenths span so many deviations.
    const SPAN: f32 = 3.3;
    values.sort_by(f32::total_cmp);
    let count = values.len();
    let Some(&middle) = values.get(count / 2) else {
        return [0.0; 2];
    };
    let central = (values[count - 1 - count / 20] - values[count / 20]) / SPAN;
    if robust && central > 0.0 {
        return [middle, central];
    }
    let squares = values.iter().map(|value| f64::from(value - middle).powi(2));
    [middle, (squares.sum::<f64>() / count as f64).sqrt() as f32]
}

pub struct Tally<'a> {
    rule: &'a Rule,
    /// The changed answers and all answers, by the trained model's class or by column.
    groups: BTreeMap<usize, [u64; 2]>,
}

impl<'a> Tally<'a> {
    pub fn new(rule: &'a Rule) -> Self {
        let groups = BTreeMap::new();
        Self { rule, groups }
    }

    pub fn add(&mut self, actual: &[f32], expected: &[f32]) {
        let mut count = |group: usize, is_same: bool| {
            let [changed, all] = self.groups.entry(group).or_default();
            *changed += u64::from(!is_same);
            *all += 1;
        };
        let pairs = actual.iter().zip(expected).enumerate();
        match self.rule {
            &Rule::Class { width } => {
                for (actual, expected) in actual.chunks(width).zip(expected.chunks(width)) {
                    let class = largest(expected);
                    count(class, expected[class] - expected[largest(actual)] <= TIE);
                }
            }
            Rule::Flags { width } => {
                for (index, (&actual, &expected)) in pairs {
                    let (is_yes, is_tie) = (expected >= 0.5, (2.0 * expected - 1.0).abs() <= TIE);
                    let group = 2 * (index % width) + usize::from(is_yes);
                    count(group, is_tie || is_yes == (actual >= 0.5));
                }
            }
            &Rule::Threshold(threshold) => {
                for (&actual, &expected) in actual.iter().zip(expected) {
                    let (is_above, is_tie) = (
                        expected >= threshold,
                        (1.0 / NEAR_THRESHOLD..=NEAR_THRESHOLD).contains(&(expected / threshold)),
                    );
                    count(is_above.into(), is_tie || is_above == (actual >= threshold));
                }
            }
            Rule::Values(columns) => {
                for (index, (actual, expected)) in pairs {
                    let [middle, spread] = columns[index % columns.len()];
                    let room =
                        SHARE_OF_SPREAD * spread + SHARE_OF_VALUE * (expected - middle).abs();
                    let is_same = actual == expected || (actual - expected).abs() <= room;
                    count(index % columns.len(), is_same);
                }
            }
        }
    }

    /// The share of changed answers: in the worst column, or with all classes weighing the same if
    /// that is more, so that losing a rare class counts.
    pub fn share(&self) -> f64 {
        let share = |[changed, all]: [u64; 2]| changed as f64 / (all + BENEFIT_OF_DOUBT) as f64;
        let shares = self.groups.values().copied().map(share);
        let total = |side: usize| self.groups.values().map(|group| group[side]).sum();
        match self.rule {
            Rule::Values(_) => shares.fold(0.0, f64::max),
            _ => share([0, 1].map(total)).max(shares.sum::<f64>() / self.groups.len() as f64),
        }
    }
}
