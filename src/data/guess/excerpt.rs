//! The first rows of a table as numbers, to see how its columns behave from row to row.

use std::collections::HashMap;

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64;

use crate::data::csv::{Sheet, Stamp};
use crate::data::permutation::mix;

pub struct Excerpt {
    /// By column.
    pub series: Vec<Series>,
    rows: usize,
}

/// One column: numbers, dates and times in seconds, or a hash of each text.
#[derive(Default)]
pub struct Series {
    /// NaN where a cell is missing.
    values: Vec<f64>,
    pub filled: usize,
    pub distinct: usize,
    pub is_numeric: bool,
    /// Whether most cells hold a date, and a time of day.
    pub has_dates: bool,
    pub has_clock: bool,
    pub has_only_dates: bool,
}

/// With fewer rows, any pattern may be chance.
const LEAST_ROWS: usize = 10;
/// A column with no more values than this may be one of categories.
pub const FEW: usize = 10;

impl Excerpt {
    pub fn of(sheet: &Sheet) -> Result<Self> {
        const MOST_CELLS: usize = 400_000;
        let (mut sheet, width) = (sheet.reopen()?, sheet.header().len());
        let mut series = Vec::from_iter((0..width).map(|_| Series::default()));
        let mut stamps = vec![[0; 2]; width];
        let mut rows = 0;
        while rows < (MOST_CELLS / width).clamp(40, 20_000) && sheet.advance()? {
            rows += 1;
            for (column, (series, [dates, clocks])) in
                series.iter_mut().zip(&mut stamps).enumerate()
            {
                let value = sheet.value(column).and_then(|cell| {
                    if sheet.is_numeric(column) {
                        return sheet.amount(column);
                    }
                    let Some(stamp) = Stamp::parse(cell) else {
                        return Some((xxh3_64(cell.as_bytes()) >> 12) as f64);
                    };
                    *dates += usize::from(stamp.has_date());
                    *clocks += usize::from(cell.contains(':'));
                    Some(stamp.seconds(false))
                });
                series.values.push(value.unwrap_or(f64::NAN));
            }
        }
        for (column, (series, stamps)) in series.iter_mut().zip(stamps).enumerate() {
            let mut sorted = series.sorted();
            series.filled = sorted.len();
            sorted.dedup();
            series.distinct = sorted.len();
            series.is_numeric = sheet.is_numeric(column);
            series.has_only_dates = stamps[0] == series.filled && series.filled > 0;
            [series.has_dates, series.has_clock] =
                stamps.map(|count| 10 * count > 9 * series.filled);
        }
        Ok(Self { series, rows })
    }

    /// How many of the pairs of values in two columns differ.
    pub fn distinct_pairs(&self, first: usize, second: usize) -> usize {
        let [first, second] =
            [first, second].map(|it| self.series[it].values.iter().map(|it| it.to_bits()));
        std::collections::HashSet::<_>::from_iter(first.zip(second)).len()
    }

    /// Whether the rows of neighbouring values of `label` are more alike than those of other pairs, as the rows of
    /// a quantity are, and those of numbered classes are not.
    pub fn is_graded(&self, label: usize, inputs: &[usize]) -> bool {
        let (label, mut levels) = (&self.series[label], self.series[label].sorted());
        levels.dedup();
        let (mut near, mut all) = (0.0, 0.0);
        for series in inputs
            .iter()
            .map(|&it| &self.series[it])
            .filter(|it| it.is_numeric && it.range() > 0.0)
        {
            let mut sums = vec![[0.0; 2]; levels.len()];
            for (value, level) in series
                .values
                .iter()
                .zip(&label.values)
                .filter(|(a, b)| !(*a + *b).is_nan())
            {
                let sums = &mut sums[levels.partition_point(|it| it < level)];
                *sums = [sums[0] + value, sums[1] + 1.0];
            }
            let range = series.range();
            let means = Vec::from_iter(
                sums.iter()
                    .filter(|it| it[1] > 0.0)
                    .map(|[sum, count]| sum / count / range),
            );
            let count = means.len().max(2) as f64;
            let middle = means.iter().sum::<f64>() / count;
            near += means
                .windows(2)
                .map(|it| (it[1] - it[0]).powi(2))
                .sum::<f64>()
                / (count - 1.0);
            all += 2.0 * means.iter().map(|it| (it - middle).powi(2)).sum::<f64>() / (count - 1.0);
        }
        near < 0.5 * all
    }

    /// Whether a row is much more like the next one than like others of its kind, in these columns.
    pub fn has_near_copies(&self, inputs: &[usize], labels: &[usize]) -> bool {
        const LEAST_PAIRS: usize = 30;
        /// Sensors may take turns to write a row.
        const MOST_SOURCES: usize = 4;
        let of = |columns: &[usize]| Vec::from_iter(columns.iter().map(|&it| &self.series[it]));
        let (inputs, labels) = (of(inputs), of(labels));
        let all = || inputs.iter().chain(&labels);
        // A table that is sorted by class has like rows together, and is no log for that.
        let is_kind = |it: &&&Series| (!it.is_numeric || it.distinct <= FEW) && it.comes_in_runs();
        let few_labels = labels
            .iter()
            .filter(|it| !it.is_numeric || it.distinct <= 3 * FEW);
        let kinds = Vec::from_iter(inputs.iter().filter(is_kind).chain(few_labels));
        let kind_of = |row: usize| {
            mix(&Vec::from_iter(
                kinds.iter().map(|it| it.values[row].to_bits()),
            ))
        };
        let kinds = Vec::from_iter((0..self.rows).map(kind_of));
        let mut members: HashMap<u64, Vec<usize>> = HashMap::new();
        for (row, &kind) in kinds.iter().enumerate() {
            members.entry(kind).or_default().push(row);
        }
        // Nor is one that is sorted by a measurement, where rows a little apart are as alike.
        let is_measured = |it: &&&Series| it.is_numeric && it.distinct > FEW;
        let is_sorted = all().filter(is_measured).any(|it| it.is_sorted());
        let other_than = |row: usize| {
            let rows = &members[&kinds[row]];
            let place = match is_sorted {
                true => rows.partition_point(|&it| it < row) + MOST_SOURCES + 1 + rows.len() / 25,
                false => mix(&[row as u64]) as usize % rows.len(),
            };
            rows.get(place).copied()
        };
        let measured = Vec::from_iter(
            inputs
                .iter()
                .filter(is_measured)
                .filter(|it| !it.is_sorted()),
        );
        (1..=MOST_SOURCES).any(|stride| {
            let rows = (stride..self.rows).filter(|&row| kinds[row] == kinds[row - stride]);
            let triples =
                Vec::from_iter(rows.filter_map(|row| Some([row, row - stride, other_than(row)?])));
            let shares = Vec::from_iter(measured.iter().map(|it| it.nearness(&triples)));
            let are_above = |least: f64, one_in: usize| {
                let above = shares.iter().filter(|&&share| share > least).count();
                above > 0 && one_in * above >= shares.len()
            };
            triples.len() >= LEAST_PAIRS && (are_above(0.62, 2) || are_above(0.78, 10))
        })
    }
}

impl Series {
    fn present(&self) -> impl Iterator<Item = f64> + Clone {
        self.values.iter().copied().filter(|value| !value.is_nan())
    }

    fn sorted(&self) -> Vec<f64> {
        let mut sorted = Vec::from_iter(self.present());
        sorted.sort_by(f64::total_cmp);
        sorted
    }

    fn steps(&self) -> impl Iterator<Item = f64> + Clone {
        let next = self.present().skip(1);
        next.zip(self.present()).map(|(next, own)| next - own)
    }

    fn rises_and_falls(&self) -> [usize; 2] {
        [1.0, -1.0].map(|way| self.steps().filter(|step| step * way > 0.0).count())
    }

    /// The share of rows that are nearer to their neighbour than to the other row, less what chance
    /// may have added. Of independent rows, it is below a half.
    fn nearness(&self, triples: &[[usize; 3]]) -> f64 {
        let (mut nearer, mut farther) = (0.0, 0.0);
        for [own, neighbour, other] in triples.iter().map(|rows| rows.map(|row| self.values[row])) {
            let [near, far] = [neighbour, other].map(|it| (own - it).abs());
            nearer += f64::from(near < far);
            farther += f64::from(near > far);
        }
        (nearer - (nearer + farther).sqrt()) / (nearer + farther)
    }

    pub fn range(&self) -> f64 {
        let [least, most] = [f64::min, f64::max].map(|pick| self.present().reduce(pick));
        most.unwrap_or(0.0) - least.unwrap_or(0.0)
    }

    /// Whether its two halves have about the same mean.
    pub fn is_steady(&self) -> bool {
        let values = Vec::from_iter(self.present());
        let mean = |values: &[f64]| values.iter().sum::<f64>() / values.len() as f64;
        let (middle, (early, late)) = (mean(&values), values.split_at(values.len() / 2));
        let variance = mean(&Vec::from_iter(
            values.iter().map(|it| (it - middle).powi(2)),
        ));
        (mean(early) - mean(late)).powi(2) < 0.25 * variance
    }

    /// The fewest rows after which its steps clearly repeat.
    pub fn season(&self) -> Option<usize> {
        let steps = Vec::from_iter(self.steps());
        let likeness = |lag: usize| {
            steps
                .iter()
                .zip(&steps[lag..])
                .map(|(a, b)| a * b)
                .sum::<f64>()
        };
        let likeness = Vec::from_iter((0..(steps.len() / 4).min(400)).map(likeness));
        let peaks = (2..likeness.len().saturating_sub(1)).filter(|&lag| {
            likeness[lag]
                > likeness[lag - 1]
                    .max(likeness[lag + 1])
                    .max(0.3 * likeness[0])
        });
        let highest = peaks.clone().map(|lag| likeness[lag]).reduce(f64::max)?;
        peaks.clone().find(|&lag| likeness[lag] >= 0.85 * highest)
    }

    pub fn is_whole(&self) -> bool {
        self.is_numeric && self.present().all(|value| value.fract() == 0.0)
    }

    /// Whether a value is repeated in the next few rows, as a rule.
    pub fn comes_in_runs(&self) -> bool {
        let runs = 1 + self.steps().filter(|&step| step != 0.0).count();
        3 * runs <= self.filled
    }

    /// Whether nearly all of its steps go one way. A clock may start again now and then.
    pub fn is_sorted(&self) -> bool {
        let [up, down] = self.rises_and_falls();
        up.max(down) >= LEAST_ROWS.max(9 * up.min(down))
    }

    /// Whether it mostly goes up, but from the start again and again.
    pub fn starts_again(&self) -> bool {
        let [up, down] = self.rises_and_falls();
        // Lines that merely came a little late do not count.
        let far = 0.2 * self.range();
        let falls = self.steps().any(|step| step < -far);
        !self.has_dates && falls && up >= LEAST_ROWS.max(3 * down)
    }

    /// Whether it goes up by one after each long run, as the number of a recording does.
    pub fn counts_runs(&self) -> bool {
        self.is_whole()
            && self.distinct > 1
            && LEAST_ROWS * self.distinct <= self.filled
            && self.steps().all(|step| step == 0.0 || step == 1.0)
    }

    /// Whether it is sorted, and most of its steps are about the same.
    pub fn ticks(&self) -> bool {
        self.is_sorted() && are_even(self.steps().collect())
    }

    /// Whether it would tick if the rows were sorted by it.
    pub fn is_a_grid(&self) -> bool {
        let sorted = self.sorted();
        self.filled >= LEAST_ROWS && are_even(sorted.windows(2).map(|it| it[1] - it[0]).collect())
    }

    /// Whether its values fit the seconds since 1970 of this century, or their thousandths or less.
    pub fn is_unix_time(&self) -> bool {
        let fits = |unit: f64| self.present().all(|it| (1e9..2.5e9).contains(&(it / unit)));
        self.filled > 0 && [1.0, 1e3, 1e6, 1e9].into_iter().any(fits)
    }

    /// Whether it numbers the rows, in any order and with gaps, or starts again after many.
    pub fn counts_rows(&self) -> bool {
        if self.filled < LEAST_ROWS || !self.is_whole() {
            return false;
        }
        // So many measurements in this range would have had ties.
        let likely_ties = (self.filled * self.filled) as f64 / (2.0 * (self.range() + 1.0));
        let breaks = self.steps().filter(|&step| step != 1.0).count();
        self.distinct == self.filled && likely_ties >= 12.0 || 80 * breaks < self.filled
    }

    /// Whether it mostly goes up by one, as a counter does that soon starts again.
    pub fn counts_on(&self) -> bool {
        let ones = self.steps().filter(|&step| step == 1.0).count();
        self.is_whole() && 3 * ones >= 2 * self.filled
    }
}

fn are_even(mut steps: Vec<f64>) -> bool {
    steps.sort_by(f64::total_cmp);
    let usual = steps[steps.len() / 2];
    let near = steps
        .iter()
        .filter(|&step| (step - usual).abs() < 0.3 * usual.abs());
    5 * near.count() >= 4 * steps.len()
}
