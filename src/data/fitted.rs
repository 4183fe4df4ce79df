//! What was learnt from the training data, and must be applied alike to all later data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::csv::Schema;
use super::listed;
use super::media::Media;
use super::scaling::Affine;

/// It travels in the checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fitted {
    /// By input, from a file's values to the model's.
    pub(super) scaling: Vec<Option<Affine>>,
    /// By the name of the output.
    pub(super) outputs: BTreeMap<String, Output>,
    pub(super) table: Option<Schema>,
    pub(super) media: Option<Media>,
    /// Whether a class folder with files such as WebP is an error. A run that was stored without
    /// this skipped them, and must find the same samples again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) refuses_unread: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Output {
    pub classes: Option<Vec<String>>,
    pub value_names: Option<Vec<String>>,
    /// From the model's values to the label's own units.
    pub units: Option<Affine>,
}

impl Fitted {
    /// The map from a file's values to those that this input sees. Loaders apply it.
    pub fn input_affine(&self, input: usize) -> Option<&Affine> {
        self.scaling.get(input)?.as_ref()
    }

    /// The map from this output's values, and a loader's labels, to the label's own units.
    pub fn output_affine(&self, name: &str) -> Option<&Affine> {
        self.outputs.get(name)?.units.as_ref()
    }

    /// An output of one value has two, and is the probability of the second.
    pub fn classes(&self, name: &str) -> Option<&[String]> {
        self.outputs.get(name)?.classes.as_deref()
    }

    /// The label columns of a regression or a multi-label output.
    pub fn value_names(&self, name: &str) -> Option<&[String]> {
        self.outputs.get(name)?.value_names.as_deref()
    }

    /// One line for each input or output whose values stand for something else than in `saved`.
    pub fn changes_since(&self, saved: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        if let (Some(before), Some(now)) = (&saved.table, &self.table) {
            changes.extend(change(
                "the inputs",
                &before.input_names(),
                &now.input_names(),
            ));
            changes.extend(change(
                "the labels",
                &before.label_names(),
                &now.label_names(),
            ));
            return changes;
        }
        for name in self.outputs.keys() {
            if let (Some(before), Some(now)) = (saved.classes(name), self.classes(name)) {
                changes.extend(change(&format!("the classes of `{name}`"), before, now));
            }
        }
        changes
    }

    pub(super) fn output_mut(&mut self, name: &str) -> &mut Output {
        self.outputs.entry(name.to_owned()).or_default()
    }
}

/// Shows both lists from their first difference on.
fn change(what: &str, before: &[String], now: &[String]) -> Option<String> {
    let pairs = before.iter().zip(now);
    let same = pairs.take_while(|(before, now)| before == now).count();
    let rest = |names: &[String]| match &names[same..] {
        [] => "none".to_owned(),
        rest => listed(rest),
    };
    (before != now).then(|| {
        format!(
            "{what} from number {} on were {}, and are now {}",
            same + 1,
            rest(before),
            rest(now)
        )
    })
}
