//! The probability from which on a class is named, for a wanted precision or recall.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use crate::data::Split;
use crate::run::measure::{Cut, OutputScores, Ranking};
use crate::run::wording::format_figure;

/// What a threshold is to reach.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Goal {
    /// This share of the alarms is right, and as many cases are found as that allows.
    Precision(f64),
    /// This share of the cases is found, with as few false alarms as that allows.
    Recall(f64),
}

#[derive(Serialize)]
pub struct Threshold {
    class: String,
    chosen_on: String,
    /// On the set that is measured.
    #[serde(flatten)]
    cut: Cut,
    #[serde(skip)]
    is_probability: bool,
}

impl Threshold {
    /// `chosen` has the scores that it is chosen by, and `measured` those that it is tried on.
    pub fn find(
        goal: Goal,
        class: Option<&str>,
        (split, chosen): (Split, &OutputScores),
        measured: &OutputScores,
    ) -> Result<Self> {
        let (Goal::Precision(share) | Goal::Recall(share)) = goal;
        ensure!(
            share > 0.0 && share <= 1.0,
            "--precision and --recall take a share above 0, and at most 1"
        );
        let place = place_of(class, chosen)?;
        let (ranking, tried): (&Ranking, _) = (&chosen.rankings[place], &measured.rankings[place]);
        let class = chosen.classes[ranking.class].name.clone();
        ensure!(
            ranking.auc().is_some(),
            "the {split} set needs samples with `{class}` and without it"
        );
        let cut = match goal {
            Goal::Recall(_) => ranking.cuts().find(|cut| cut.recall >= share),
            // Of those that find as many, the one with the fewest false alarms.
            Goal::Precision(_) => ranking
                .cuts()
                .filter(|cut| cut.precision >= share)
                .reduce(|best, cut| if cut.recall > best.recall { cut } else { best }),
        };
        let Cut { threshold, .. } = cut.with_context(|| {
            let best = format_figure(ranking.cuts().map(|cut| cut.precision).fold(0.0, f64::max));
            format!(
                "no threshold gives `{class}` that precision on the {split} set; the most is {best}"
            )
        })?;
        let reached = tried
            .cuts()
            .take_while(|cut| cut.threshold >= threshold)
            .last();
        let (precision, recall) =
            reached.map_or((f64::NAN, 0.0), |cut| (cut.precision, cut.recall));
        let cut = Cut {
            threshold,
            precision,
            recall,
        };
        Ok(Self {
            class,
            chosen_on: split.to_string(),
            cut,
            is_probability: chosen.found_threshold.is_none(),
        })
    }
}

/// Among the rankings. Of two classes it is by default the second, unless the first is much rarer.
fn place_of(class: Option<&str>, scores: &OutputScores) -> Result<usize> {
    let classes = Vec::from_iter(scores.rankings.iter().map(|it| &scores.classes[it.class]));
    let names = || Vec::from_iter(classes.iter().map(|it| &*it.name)).join(", ");
    match (class, &classes[..]) {
        (_, []) => {
            bail!("a threshold needs probabilities of up to 100 classes, from `loss = cross`")
        }
        (Some(name), _) => classes
            .iter()
            .position(|it| it.name == name)
            .with_context(|| format!("there is no class `{name}`; they are {}", names())),
        (None, [_]) => Ok(0),
        (None, [first, second]) => Ok(usize::from(2 * first.samples >= second.samples)),
        (None, _) => bail!(
            "--class names the class that the threshold is for: {}",
            names()
        ),
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            class,
            chosen_on,
            cut,
            ..
        } = self;
        let [precision, recall] = [cut.precision, cut.recall].map(format_figure);
        write!(
            formatter,
            "`{class}` from {} on, as chosen on the {chosen_on} set: precision {precision}, recall {recall}",
            cut.threshold
        )?;
        let value = format!("{class}={}", cut.threshold).replace('\'', r"'\''");
        let unit = if self.is_probability { "" } else { " score" };
        write!(
            formatter,
            "\nTo build that{unit} in: trainer export --tflite --threshold '{value}'"
        )
    }
}
