//! Compares a model's outputs with the labels, in the terms that fit each task.

use std::fmt;
use std::ops::Range;

use anyhow::Result;
use serde::Serialize;

use super::ranking::Ranking;
use crate::data::Fitted;
use crate::ranks::Ranks;
use crate::run::wording::format_figure;

/// Past this, a confusion matrix is too large to read and is left out.
const MOST_CONFUSION_CLASSES: usize = 100;
/// The steps of the rankings of one output, and the fewest of each.
const RANKING_STEPS: [usize; 2] = [1 << 14, 1 << 11];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Loss,
    Accuracy,
    F1,
    Auc,
    Mae,
    Rmse,
    Perplexity,
    Iou,
}

impl fmt::Display for Metric {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl Metric {
    pub const ALL: [Self; 8] = [
        Self::Loss,
        Self::Accuracy,
        Self::F1,
        Self::Auc,
        Self::Mae,
        Self::Rmse,
        Self::Perplexity,
        Self::Iou,
    ];
    /// In the order of `ALL`.
    pub const NAMES: &[&str] = &[
        "loss",
        "accuracy",
        "f1",
        "auc",
        "mae",
        "rmse",
        "perplexity",
        "iou",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    /// The loss is of the whole model.
    pub fn of(self, scores: &OutputScores) -> Option<f64> {
        match self {
            Self::Loss => None,
            Self::Accuracy => scores.accuracy,
            Self::F1 => scores.f1,
            Self::Auc => scores.auc,
            Self::Mae => scores.mae,
            Self::Rmse => scores.rmse,
            Self::Perplexity => scores.perplexity,
            Self::Iou => scores.iou,
        }
    }

    /// Lower is better.
    pub fn cost(self, value: f64) -> f64 {
        if matches!(self, Self::Accuracy | Self::F1 | Self::Auc | Self::Iou) {
            -value
        } else {
            value
        }
    }

    pub fn applies_to(self, targets: &[Target]) -> bool {
        let is_regression = |target: &Target| matches!(target.task, Task::Regression { .. });
        let is_text = |target: &Target| matches!(target.task, Task::Tokens);
        match self {
            Self::Loss => true,
            Self::Accuracy | Self::F1 => targets.iter().any(|it| {
                matches!(
                    it.task,
                    Task::Classes { .. } | Task::Binary | Task::MultiLabel { .. }
                )
            }),
            Self::Auc => targets
                .iter()
                .any(|it| it.ranked.as_ref().is_some_and(|it| !it.is_empty())),
            Self::Iou => targets.iter().any(|it| it.is_mask),
            Self::Perplexity => targets.iter().any(is_text),
            Self::Mae | Self::Rmse => targets.iter().any(is_regression),
        }
    }
}

/// What one output predicts. Outputs and labels come as rows of `width` values.
#[derive(Clone, Debug)]
pub enum Task {
    /// One class per row: the largest value. A row of zeros in the label is padding.
    Classes { width: usize },
    /// Every value is the probability of one class out of two.
    Binary,
    /// Every value of a row is a yes or no of its own.
    MultiLabel { width: usize },
    /// `units[column]` is one step of the model's output in the label's own units.
    Regression { units: Vec<f32> },
    /// The output is each token's loss, and the second half of a label says which count.
    Tokens,
    /// A score that is high for a label of 1. Without a threshold, only its order is judged.
    Anomaly {
        false_alarm_rate: f64,
        threshold: Option<f32>,
    },
}

/// An output to be measured.
#[derive(Clone, Debug)]
pub struct Target {
    /// An index into the model's labels.
    pub label: usize,
    pub output: String,
    pub task: Task,
    /// Of the classes or columns, where the data gave them any.
    pub names: Vec<String>,
    /// The classes that are ranked against the rest. `None` if the output holds no probabilities.
    pub ranked: Option<Range<usize>>,
    /// Whether its rows are the pixels of a mask.
    pub is_mask: bool,
}

impl Target {
    /// For a final figure: it ranks every class, and takes the threshold that training has set.
    pub fn in_full(&mut self, fitted: &Fitted) {
        match (&mut self.task, &mut self.ranked) {
            (Task::Anomaly { threshold, .. }, _) => *threshold = fitted.threshold(&self.output),
            (Task::Binary, Some(ranked)) => *ranked = 0..2,
            (&mut (Task::Classes { width } | Task::MultiLabel { width }), Some(ranked))
                if width <= MOST_CONFUSION_CLASSES =>
            {
                *ranked = 0..width
            }
            _ => {}
        }
    }

    fn name(&self, index: usize) -> String {
        let name = self.names.get(index).cloned();
        name.unwrap_or_else(|| index.to_string())
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct OutputScores {
    pub output: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub accuracy: Option<f64>,
    /// The mean over the classes that occur in the labels or the predictions.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub f1: Option<f64>,
    /// Of a mask, the mean over the same classes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iou: Option<f64>,
    /// The mean over the ranked classes that occur.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub auc: Option<f64>,
    /// The least score of an anomaly, and the share of the normal samples that reach it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub false_alarm_rate: Option<f64>,
    /// The threshold that would give these samples the model's false-alarm rate.
    #[serde(skip)]
    pub found_threshold: Option<f32>,
    #[serde(skip)]
    pub rankings: Vec<Ranking>,
    #[serde(skip)]
    pub rows: u64,
    /// Of multi-label rows, the share that are right in every label.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub exact_match: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mae: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rmse: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassScores>,
    /// Counts by true class, then predicted class.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub confusion: Vec<Vec<u64>>,
    /// Errors of each named column, when there are several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub columns: Vec<ColumnScores>,
    #[serde(skip)]
    pub has_rare_class: bool,
}

impl OutputScores {
    pub fn class_columns(&self) -> &'static [&'static str] {
        if self.iou.is_some() {
            &["class", "iou", "precision", "recall", "pixels"]
        } else {
            &["class", "precision", "recall", "samples"]
        }
    }

    pub fn class_cells(&self, class: &ClassScores) -> Vec<String> {
        let figures = self
            .iou
            .map(|_| class.iou)
            .into_iter()
            .chain([class.precision, class.recall]);
        let figures = figures.map(|it| it.map_or("-".to_owned(), format_figure));
        [class.name.clone()]
            .into_iter()
            .chain(figures)
            .chain([class.samples.to_string()])
            .collect()
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct ClassScores {
    pub name: String,
    /// None if the class was never predicted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<f64>,
    /// None if no label has the class.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recall: Option<f64>,
    /// Of a mask: the pixels that both give the class, over those that either does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub iou: Option<f64>,
    pub samples: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct ColumnScores {
    pub name: String,
    pub mae: f64,
    pub rmse: f64,
}

#[derive(Clone, Copy, Default)]
struct ClassCounts {
    labelled: u64,
    predicted: u64,
    both: u64,
}

#[derive(Clone, Copy, Default)]
struct ErrorSums {
    absolute: f64,
    squared: f64,
}

/// Adds up one output's results, batch by batch, in memory that does not grow with the samples.
pub struct Scorer<'a> {
    target: &'a Target,
    rows: u64,
    right_rows: u64,
    classes: Vec<ClassCounts>,
    confusion: Vec<Vec<u64>>,
    errors: Vec<ErrorSums>,
    rankings: Vec<Ranking>,
}

impl<'a> Scorer<'a> {
    pub fn new(target: &'a Target) -> Self {
        let (classes, confused, columns) = match &target.task {
            &Task::Classes { width } if width <= MOST_CONFUSION_CLASSES => (width, width, 0),
            &Task::Classes { width } | &Task::MultiLabel { width } => (width, 0, 0),
            Task::Binary
            | Task::Anomaly {
                threshold: Some(_), ..
            } => (2, 2, 0),
            Task::Anomaly { .. } => (0, 0, 0),
            Task::Tokens => (0, 0, 1),
            Task::Regression { units } => (0, 0, units.len()),
        };
        let ranked = target.ranked.clone().unwrap_or_default();
        let steps = (RANKING_STEPS[0] / ranked.len().div_ceil(2).max(1)).max(RANKING_STEPS[1]);
        let is_probability = !matches!(target.task, Task::Anomaly { .. });
        Self {
            rankings: ranked
                .map(|class| Ranking::new(class, steps, is_probability))
                .collect(),
            target,
            rows: 0,
            right_rows: 0,
            classes: vec![ClassCounts::default(); classes],
            confusion: vec![vec![0; confused]; confused],
            errors: vec![ErrorSums::default(); columns],
        }
    }

    /// Takes so many whole samples. A label of classes may be a number for each row, −1 for none.
    pub fn add(&mut self, samples: usize, outputs: &[f32], labels: &[f32]) {
        let rows = |width| outputs.chunks_exact(width).zip(labels.chunks_exact(width));
        match &self.target.task {
            &Task::Classes { width } if labels.len() < outputs.len() => {
                for (output, &class) in outputs
                    .chunks_exact(width)
                    .zip(labels)
                    .filter(|(_, class)| **class >= 0.0)
                {
                    self.add_row(output, class as usize);
                }
            }
            &Task::Classes { width } => {
                for (output, label) in rows(width) {
                    if label.iter().any(|&value| value != 0.0) {
                        self.add_row(output, largest(label));
                    }
                }
            }
            Task::Tokens => {
                let length = outputs.len() / samples;
                let weights = labels.chunks(length).skip(1).step_by(2).flatten();
                for (&loss, _) in outputs
                    .iter()
                    .zip(weights)
                    .filter(|(_, weight)| **weight > 0.0)
                {
                    self.add_errors(&[loss], &[0.0], &[1.0]);
                }
            }
            Task::Binary => {
                for (&output, &label) in outputs.iter().zip(labels) {
                    self.add_row(&[1.0 - output, output], is_yes(label).into());
                }
            }
            &Task::Anomaly { threshold, .. } => {
                for (&score, &label) in outputs.iter().zip(labels) {
                    self.rankings[0].add(score, is_yes(label));
                    if let Some(threshold) = threshold {
                        self.add_choice((score >= threshold).into(), is_yes(label).into());
                    }
                }
            }
            &Task::MultiLabel { width } => {
                rows(width).for_each(|(output, label)| self.add_decisions(output, label));
            }
            Task::Regression { units } => {
                rows(units.len()).for_each(|(output, label)| self.add_errors(output, label, units));
            }
        }
    }

    fn add_row(&mut self, output: &[f32], labelled: usize) {
        self.rankings
            .iter_mut()
            .for_each(|it| it.add(output[it.class], it.class == labelled));
        self.add_choice(largest(output), labelled);
    }

    fn add_choice(&mut self, predicted: usize, labelled: usize) {
        let right = u64::from(predicted == labelled);
        self.rows += 1;
        self.right_rows += right;
        self.classes[predicted].predicted += 1;
        self.classes[labelled].labelled += 1;
        self.classes[labelled].both += right;
        if let Some(row) = self.confusion.get_mut(labelled) {
            row[predicted] += 1;
        }
    }

    fn add_decisions(&mut self, output: &[f32], label: &[f32]) {
        self.rankings
            .iter_mut()
            .for_each(|it| it.add(output[it.class], is_yes(label[it.class])));
        let mut all_right = true;
        for ((counts, &output), &label) in self.classes.iter_mut().zip(output).zip(label) {
            let (predicted, labelled) = (is_yes(output), is_yes(label));
            counts.predicted += u64::from(predicted);
            counts.labelled += u64::from(labelled);
            counts.both += u64::from(predicted && labelled);
            all_right &= predicted == labelled;
        }
        self.rows += 1;
        self.right_rows += u64::from(all_right);
    }

    fn add_errors(&mut self, output: &[f32], label: &[f32], units: &[f32]) {
        for (column, sums) in self.errors.iter_mut().enumerate() {
            let error = f64::from(output[column] - label[column]) * f64::from(units[column]);
            sums.absolute += error.abs();
            sums.squared += error * error;
        }
        self.rows += 1;
    }

    /// Adds what the other ranks have counted.
    pub fn add_others(&mut self, ranks: Ranks) -> Result<()> {
        if ranks.is_alone() {
            return Ok(());
        }
        let of_classes = self
            .classes
            .iter_mut()
            .flat_map(|it| [&mut it.labelled, &mut it.predicted, &mut it.both]);
        let counts = [&mut self.rows, &mut self.right_rows]
            .into_iter()
            .chain(of_classes);
        let ranked = self
            .rankings
            .iter_mut()
            .flat_map(|it| it.counts.as_flattened_mut());
        let counts = Vec::from_iter(
            counts
                .chain(self.confusion.iter_mut().flatten())
                .chain(ranked),
        );
        let errors = Vec::from_iter(
            self.errors
                .iter_mut()
                .flat_map(|it| [&mut it.absolute, &mut it.squared]),
        );
        let own = counts.iter().map(|count| **count as f64);
        let mut sums = Vec::from_iter(own.chain(errors.iter().map(|error| **error)));
        ranks.sum(&mut sums)?;
        let (count_sums, error_sums) = sums.split_at(counts.len());
        counts
            .into_iter()
            .zip(count_sums)
            .for_each(|(count, sum)| *count = *sum as u64);
        errors
            .into_iter()
            .zip(error_sums)
            .for_each(|(error, sum)| *error = *sum);
        Ok(())
    }

    pub fn finish(self) -> OutputScores {
        let mut scores = OutputScores {
            output: self.target.output.clone(),
            f1: self.mean_f1(),
            auc: mean(self.rankings.iter().filter_map(Ranking::auc)),
            rows: self.rows,
            classes: self.class_scores(),
            has_rare_class: self.has_rare_class(),
            ..OutputScores::default()
        };
        scores.iou = mean(scores.classes.iter().filter_map(|it| it.iou));
        let right_rows = share(self.right_rows, self.rows);
        match self.target.task {
            Task::Classes { .. } | Task::Binary => scores.accuracy = right_rows,
            Task::Anomaly {
                false_alarm_rate,
                threshold,
            } => {
                (scores.accuracy, scores.threshold) = (right_rows, threshold);
                scores.f1 = scores.auc.and(scores.f1);
                scores.false_alarm_rate = scores
                    .classes
                    .first()
                    .and_then(|normal| Some(1.0 - normal.recall?));
                scores.found_threshold = self.rankings[0].threshold_for(false_alarm_rate);
            }
            Task::Tokens => scores.perplexity = Some(self.mean_errors(&self.errors).0.exp()),
            Task::MultiLabel { width } => {
                let wrong = |class: &ClassCounts| class.labelled + class.predicted - 2 * class.both;
                let wrong: u64 = self.classes.iter().map(wrong).sum();
                let decisions = self.rows * width as u64;
                scores.accuracy = share(decisions - wrong, decisions);
                scores.exact_match = right_rows;
            }
            Task::Regression { .. } => {
                let (mae, rmse) = self.mean_errors(&self.errors);
                (scores.mae, scores.rmse) = (Some(mae), Some(rmse));
                scores.columns = self.column_scores();
            }
        }
        (scores.confusion, scores.rankings) = (self.confusion, self.rankings);
        scores
    }

    /// Whether a class that occurs has less than half of an even share of the labels.
    fn has_rare_class(&self) -> bool {
        let counts = self.classes.iter().map(|class| class.labelled);
        let mut present = counts.filter(|&count| count > 0);
        let choices = match self.target.task {
            Task::MultiLabel { .. } => 2,
            _ => present.clone().count() as u64,
        };
        present.any(|count| 2 * count * choices < self.rows)
    }

    fn mean_f1(&self) -> Option<f64> {
        let f1 = |class: &ClassCounts| share(2 * class.both, class.labelled + class.predicted);
        mean(self.classes.iter().filter_map(f1))
    }

    fn class_scores(&self) -> Vec<ClassScores> {
        let scores = |(index, class): (usize, &ClassCounts)| ClassScores {
            name: self.target.name(index),
            precision: share(class.both, class.predicted),
            recall: share(class.both, class.labelled),
            iou: share(class.both, class.labelled + class.predicted - class.both)
                .filter(|_| self.target.is_mask),
            samples: class.labelled,
        };
        self.classes.iter().enumerate().map(scores).collect()
    }

    fn column_scores(&self) -> Vec<ColumnScores> {
        if self.errors.len() < 2 {
            return Vec::new();
        }
        let scores = |(name, &sums): (&String, &ErrorSums)| {
            let (mae, rmse) = self.mean_errors(&[sums]);
            let name = name.clone();
            ColumnScores { name, mae, rmse }
        };
        let named = self.target.names.iter().zip(&self.errors);
        named.map(scores).collect()
    }

    /// The MAE and RMSE over these columns.
    fn mean_errors(&self, columns: &[ErrorSums]) -> (f64, f64) {
        let count = self.rows as f64 * columns.len() as f64;
        let absolute: f64 = columns.iter().map(|sums| sums.absolute).sum();
        let squared: f64 = columns.iter().map(|sums| sums.squared).sum();
        (absolute / count, (squared / count).sqrt())
    }
}

fn mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let values = Vec::from_iter(values);
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

fn is_yes(probability: f32) -> bool {
    probability > 0.5
}

/// The position of the first largest value.
pub fn largest(values: &[f32]) -> usize {
    let larger = |best: usize, index: usize| {
        if values[index] > values[best] {
            index
        } else {
            best
        }
    };
    (1..values.len()).fold(0, larger)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn score(task: Task, outputs: &[f32], labels: &[f32]) -> OutputScores {
        let target = Target {
            label: 0,
            output: "out".into(),
            task,
            names: vec!["a".into(), "b".into()],
            ranked: None,
            is_mask: false,
        };
        let mut scorer = Scorer::new(&target);
        scorer.add(1, outputs, labels);
        scorer.finish()
    }

    #[test]
    fn classes_are_counted_by_row_and_padding_is_skipped() {
        let outputs = [
            [0.8, 0.1, 0.1],
            [0.2, 0.7, 0.1],
            [0.1, 0.8, 0.1],
            [0.0, 0.0, 1.0],
        ];
        let labels = [[1.0, 0.0, 0.0], [1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0; 3]];
        let task = Task::Classes { width: 3 };
        let scores = score(task, outputs.as_flattened(), labels.as_flattened());
        assert_eq!(scores.accuracy, Some(2.0 / 3.0));
        assert_eq!(scores.f1, Some(2.0 / 3.0));
        assert_eq!(scores.confusion, [[1, 1, 0], [0, 1, 0], [0, 0, 0]]);
        let classes = scores.classes.iter();
        let classes: Vec<_> = classes.map(|c| (&*c.name, c.precision, c.recall)).collect();
        let expected = [
            ("a", Some(1.0), Some(0.5)),
            ("b", Some(0.5), Some(1.0)),
            ("2", None, None),
        ];
        assert_eq!(classes, expected);
    }

    #[test]
    fn one_unit_is_two_classes() {
        let scores = score(Task::Binary, &[0.9, 0.6, 0.2, 0.1], &[1.0, 0.0, 0.0, 0.0]);
        assert_eq!(scores.accuracy, Some(0.75));
        assert_eq!(scores.confusion, [[2, 1], [0, 1]]);
    }

    #[test]
    fn multi_label_counts_each_decision() {
        let task = Task::MultiLabel { width: 2 };
        let scores = score(task, &[0.9, 0.9, 0.1, 0.9], &[1.0, 1.0, 0.0, 0.0]);
        assert_eq!(
            (scores.accuracy, scores.exact_match),
            (Some(0.75), Some(0.5))
        );
        assert_eq!(scores.classes[1].precision, Some(0.5));
    }

    #[test]
    fn errors_are_in_the_units_of_the_label() {
        let task = Task::Regression {
            units: vec![1.0, 10.0],
        };
        let scores = score(task, &[1.0, 0.5, -1.0, 0.0], &[0.0, 0.0, 0.0, 0.5]);
        assert_eq!((scores.mae, scores.rmse), (Some(3.0), Some(13f64.sqrt())));
        assert_eq!((scores.columns[0].mae, scores.columns[1].rmse), (1.0, 5.0));
    }
}
