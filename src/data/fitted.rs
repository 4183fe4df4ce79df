//! What was learnt from the training data, and must be applied alike to all later data.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::csv::{ListForm, Schema};
use super::media::{Masks, Media};
use super::scaling::Affine;
use super::split::Holdout;
use super::text::TextForm;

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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) list: Option<ListForm>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) masks: Option<Masks>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text: Option<TextForm>,
    /// Whether an app gave the samples, as the values that a reader makes of files of any form.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) is_from_memory: bool,
    /// Whether files such as WebP in a class folder are read, and such as HEIC are an error. A run that was
    /// stored without this skipped both, and must find the same samples again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) refuses_unread: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) holdout: Option<Holdout>,
    /// Whether the windows of a long clip to predict from overlap.
    #[serde(skip)]
    pub overlaps_windows: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Output {
    pub classes: Option<Vec<String>>,
    pub value_names: Option<Vec<String>>,
    /// From the model's values to the label's own units.
    pub units: Option<Affine>,
    /// The least score of an anomaly.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threshold: Option<f32>,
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

    pub fn threshold(&self, name: &str) -> Option<f32> {
        self.outputs.get(name)?.threshold
    }

    pub fn set_threshold(&mut self, name: &str, threshold: f32) {
        self.output_mut(name).threshold = Some(threshold);
    }

    pub fn masks(&self) -> Option<&Masks> {
        self.masks.as_ref()
    }

    pub fn takes_pictures(&self) -> bool {
        matches!(self.media, Some(Media::Images(_)))
    }

    #[cfg_attr(not(feature = "reports"), allow(dead_code))]
    pub fn takes_logs(&self) -> bool {
        self.table.as_ref().is_some_and(Schema::is_series)
    }

    /// Of the clips that the model hears.
    #[cfg_attr(not(feature = "reports"), allow(dead_code))]
    pub fn sample_rate(&self) -> Option<u32> {
        match self.media? {
            Media::Clips { sample_rate } => Some(sample_rate),
            Media::Images(_) => None,
        }
    }

    /// Whether any of a table's columns in this input holds measurements.
    pub fn has_numbers_in(&self, input: usize) -> bool {
        self.table
            .as_ref()
            .is_some_and(|it| it.has_numbers_in(input))
    }

    #[cfg_attr(not(feature = "reports"), allow(dead_code))]
    pub fn cells_of_row(&self, values: &[f32]) -> Option<Vec<(String, String)>> {
        self.table.as_ref()?.cells_of_row(values)
    }

    /// For a forecast, where in a sample's inputs each value of its label was last seen.
    pub fn last_values(&self) -> Option<Vec<usize>> {
        self.table.as_ref()?.last_values()
    }

    /// For a checkpoint of format 1, which does not record its split.
    pub fn assume_split_by_position(&mut self) {
        self.holdout.get_or_insert(Holdout::ByPosition);
    }

    pub(super) fn output_mut(&mut self, name: &str) -> &mut Output {
        self.outputs.entry(name.to_owned()).or_default()
    }
}
