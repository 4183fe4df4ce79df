//! A spooled table as a source of samples.

use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cell::{Decimal, category_key};
use super::encode::{Encoded, Positions, Trailer, encode};
use super::fit::{fit, plain_numbers, select};
use super::hints::Hints;
use super::labels::anomaly_label;
use super::names::Names;
use super::schema::{Encoding, Missing, Samples, Schema, expand, total_width};
use super::sheet::Sheet;
use crate::config::Properties;
use crate::data::fitted::Fitted;
use crate::data::keys::{CSV, FILE, is_on};
use crate::data::ports::Ports;
use crate::data::source::Source;
use crate::data::stretch::{Scale, Stretch};

pub struct Table {
    schema: Schema,
    /// The values of a row, and of a label, once expanded.
    feature_width: usize,
    label_width: usize,
    encoded: Encoded,
    has_time: bool,
    /// The `ordered` key.
    is_ordered: bool,
}

impl Table {
    /// Fits a schema unless `fitted` has one.
    pub fn open(
        keys: &Properties,
        ports: &Ports,
        fitted: &mut Fitted,
        earlier: &Fitted,
    ) -> Result<Self> {
        let mut hints = Hints::of_keys(keys)?;
        if let Some(schema) = &mut fitted.table {
            // Training may go on with a file that was saved in another way.
            if keys.name == "train_set" {
                schema.text_encoding = keys.get(CSV.encoding).map(str::to_owned);
            }
            hints.follow(schema);
        }
        let mut sheet = Sheet::open(keys.get(FILE.path), &hints)?;
        let mut schema = match &fitted.table {
            Some(schema) => schema.clone(),
            None => fit(&mut sheet, keys, ports, fitted, earlier.table.as_ref())?,
        };
        schema.markers = hints.markers;
        match_columns(&mut sheet, &schema, &[])?;
        let is_new = fitted.table.replace(schema.clone()).is_none();
        if let Some(missing) = keys.get(CSV.missing).map(Missing::named) {
            if !is_new && missing == Missing::Fill && schema.missing != Missing::Fill {
                bail!(keys.error(
                    CSV.missing,
                    "what to fill in comes from training; write `missing = fill` in [train_set] too"
                ));
            }
            schema.missing = missing;
        }
        if let (Samples::Windows { hop }, Some(own)) = (&mut schema.samples, keys.get(CSV.hop)) {
            *hop = own;
        }
        if ports.finds_anomalies() && !is_new {
            schema.labels = anomaly_label(&sheet, keys, schema.labels.first())?;
        }
        // This file may have its own names for the labels.
        let labels = select(&sheet, keys, CSV.label)?;
        let is_absent = |name: &str| sheet.header().find(name).is_err();
        if labels.len() == schema.labels.len()
            && schema.labels.iter().any(|label| is_absent(&label.name))
        {
            for (label, column) in schema.labels.iter_mut().zip(labels) {
                label.name = sheet.header().names()[column].to_owned();
            }
        }
        Self::new(sheet, schema, Some(keys), is_new, ports)
    }

    pub fn for_prediction(path: &Path, ports: &Ports, fitted: &Fitted) -> Result<Self> {
        let mut hints = Hints {
            keeps_last_row: true,
            ..Hints::default()
        };
        fitted.table.iter().for_each(|schema| hints.follow(schema));
        let mut sheet = Sheet::open(path, &hints)?;
        let mut schema = match &fitted.table {
            Some(schema) => schema.clone(),
            None => plain_numbers(&sheet, ports)?,
        };
        let labels = std::mem::take(&mut schema.labels);
        let labels: Vec<_> = labels.iter().map(|label| label.name.as_str()).collect();
        match_columns(&mut sheet, &schema, &labels)?;
        if let (Samples::Windows { hop }, Some(_)) = (&mut schema.samples, schema.horizon) {
            // The forecast that matters most is that from the last rows.
            *hop = 1;
        }
        // A file that does not name its recordings is one recording.
        schema
            .recording
            .retain(|name| sheet.header().find(name).is_ok());
        Self::new(sheet, schema, None, false, ports)
    }

    /// `keys` are those of the file's section, if it has one.
    fn new(
        sheet: Sheet,
        schema: Schema,
        keys: Option<&Properties>,
        is_training: bool,
        ports: &Ports,
    ) -> Result<Self> {
        ensure!(
            schema.is_sound(),
            "the model's record of its columns is damaged"
        );
        let feature_width = total_width(&schema.features);
        let label_width = match ports.finds_anomalies() {
            true => 1,
            false => total_width(&schema.labels) * schema.rows_ahead().max(1),
        };
        let sizes = schema
            .inputs
            .iter()
            .map(|layout| layout.width * schema.steps);
        ensure!(
            sizes.eq(ports.inputs.iter().map(|port| port.size()))
                && label_width == ports.label_size(),
            "the weights were trained on a table that gives {} input and {label_width} \
             label values, \
             but this model takes {} and {}",
            feature_width * schema.steps,
            ports.input_size(),
            ports.label_size()
        );
        let positions = locate(&sheet, &schema, keys)?;

        let encoded = encode(sheet, &schema, &positions, is_training)?;
        Ok(Self {
            has_time: keys.is_some_and(|keys| keys.is_set(CSV.time)),
            schema,
            feature_width,
            label_width,
            encoded,

            is_ordered: keys.is_some_and(|keys| is_on(keys, CSV.ordered)),
        })
    }

    /// The words of a spooled row.
    fn row_size(&self) -> usize {
        self.schema.features.len() + self.schema.labels.len() + Trailer::SIZE
    }

    /// A sample's first row and number of rows.
    pub fn span(&self, index: usize) -> Result<[u64; 2]> {
        match &self.encoded.spans {
            Some(spans) => spans
                .get(index)
                .map(|[first, rows, _]: [u64; 3]| [first, rows]),
            None => Ok([index as u64, 1]),
        }
    }

    fn trailer(&self, row: u64) -> Result<Trailer> {
        let mut words = [0; Trailer::SIZE / 2];
        let start = (row + 1) * self.row_size() as u64 - Trailer::SIZE as u64;
        self.encoded.rows.read(4 * start, &mut words)?;
        Ok(Trailer::unpacked(words))
    }

    /// A sample has the label of its last row, of its rows ahead, or of any anomaly in it.
    fn read_label(&self, rows: &[f32], label: &mut [f32]) {
        let Schema {
            features, labels, ..
        } = &self.schema;
        let mut latest_first = rows
            .chunks(self.row_size())
            .rev()
            .map(|row| &row[features.len()..]);
        match labels.first() {
            None => label.fill(0.0),
            Some(column) if column.encoding == Encoding::Abnormal => {
                label[0] = latest_first.any(|cells| cells[0] > 0.0).into()
            }
            Some(_) => {
                for (values, cells) in label.rchunks_mut(total_width(labels)).zip(latest_first) {
                    expand(labels, cells, values);
                }
            }
        }
    }

    /// The rows that were kept.
    pub fn rows(&self) -> u64 {
        self.encoded.rows.len() / (4 * self.row_size() as u64)
    }

    /// A hash of the row's input cells, by their columns' names.
    pub fn row_identity(&self, row: u64) -> Result<u64> {
        Ok(self.trailer(row)?.identity)
    }

    /// Whether neighbouring samples are near copies, as `time`, `ordered` or `window` says.
    pub fn is_log(&self) -> bool {
        self.has_time || self.is_ordered || self.has_windows()
    }

    /// Whether the latest times are the latest samples, as they are not if each recording has a clock of its own.
    pub fn is_timed(&self) -> bool {
        self.has_time && (!self.encoded.time_restarts || self.is_forecast())
    }

    pub fn is_forecast(&self) -> bool {
        self.schema.horizon.is_some()
    }

    fn file_of(&self, row: u64) -> &Path {
        let files = &self.encoded.files;
        &files[files.partition_point(|(first, _)| *first <= row) - 1].1
    }

    pub fn has_recordings(&self) -> bool {
        !self.schema.recording.is_empty() || self.encoded.has_breaks
    }

    /// Of the sample's first row; 0 without a `time` column. Dates and clock times are in seconds.
    pub fn time_of(&self, index: usize) -> Result<f64> {
        Ok(self.trailer(self.span(index)?[0])?.time)
    }

    /// A hash that the samples of one recording share.
    pub fn recording_of(&self, index: usize) -> Result<u64> {
        Ok(self.trailer(self.span(index)?[0])?.recording)
    }

    /// The values of the `group` column; none if there is none.
    pub fn groups(&self) -> &Names {
        &self.encoded.groups
    }

    pub fn find_group(&self, name: &str) -> Option<usize> {
        let key = category_key(name, Decimal::Point);
        self.groups().iter().position(|group| group == key)
    }

    pub fn group_of(&self, index: usize) -> Result<usize> {
        Ok(self.trailer(self.span(index)?[0])?.group as usize)
    }

    pub fn has_windows(&self) -> bool {
        matches!(self.schema.samples, Samples::Windows { .. })
    }

    /// Whether two samples share a row or, since a forecast may know all of the past, a row of their labels.
    pub fn overlap(&self, earlier: usize, later: usize) -> Result<bool> {
        let [first, rows] = self.span(earlier)?;
        let rows = self.schema.horizon.map_or(rows, |ahead| ahead as u64);
        Ok(self.span(later)?[0] < first + rows)
    }
}

/// Columns without names are known only by their places, so their count must leave no doubt.
fn match_columns(sheet: &mut Sheet, schema: &Schema, optional: &[&str]) -> Result<()> {
    let Some(form) = schema.form.filter(|_| !sheet.header().is_written) else {
        return Ok(());
    };
    if !form.has_header {
        return sheet.number_as(form, optional);
    }
    ensure!(
        has_only_features(sheet, schema),
        "{} has no header row, and the training file had one; add it",
        sheet.path().display()
    );
    Ok(())
}

fn has_only_features(sheet: &Sheet, schema: &Schema) -> bool {
    let header = sheet.header();
    !header.is_written && schema.labels.is_empty() && header.len() == schema.features.len()
}

fn locate(sheet: &Sheet, schema: &Schema, keys: Option<&Properties>) -> Result<Positions> {
    let (header, path) = (sheet.header(), sheet.path().display());
    let find = |name: &String| {
        header.find(name).map_err(|cause| {
            anyhow!("{path} {cause}\nthe model was trained with that column; add it")
        })
    };
    let columns = schema.features.iter().chain(&schema.labels);
    let numbered = || {
        schema
            .features
            .iter()
            .map(|column| column.name.parse::<usize>().ok())
    };
    let cells = if has_only_features(sheet, schema) {
        // With no names to go by, the columns keep the order that they had in training.
        let mut order: Vec<_> = numbered().zip(0..).collect();
        order.sort();
        let mut cells = vec![0; order.len()];
        order
            .iter()
            .enumerate()
            .for_each(|(position, &(_, feature))| cells[feature] = position);
        cells
    } else {
        columns
            .map(|column| find(&column.name))
            .collect::<Result<_>>()?
    };
    let recording = schema.recording.iter().map(find).collect::<Result<_>>()?;
    let group = keys
        .map(|keys| select(sheet, keys, CSV.group))
        .transpose()?;
    Ok(Positions {
        cells,
        recording,
        group: group.and_then(|columns| columns.first().copied()),
        time: match keys.filter(|keys| keys.is_set(CSV.time)) {
            Some(keys) => select(sheet, keys, CSV.time)?,
            // A later file without them is taken to have no gaps.
            None => schema
                .timing
                .iter()
                .flat_map(|it| &it.columns)
                .map(find)
                .collect::<Result<_>>()
                .unwrap_or_default(),
        },
    })
}

impl Source for Table {
    fn len(&self) -> usize {
        self.encoded.len
    }

    fn read(&self, index: usize, sample: &mut [f32], scratch: &mut Vec<f32>) -> Result<()> {
        let Schema {
            features,
            steps,
            inputs,
            padding,
            samples,
            ..
        } = &self.schema;
        let ([first, count], row_size) = (self.span(index)?, self.row_size());
        let count = count as usize;
        scratch.resize(self.feature_width + count * row_size, 0.0);
        let (values, rows) = scratch.split_at_mut(self.feature_width);
        self.encoded.rows.read(4 * first * row_size as u64, rows)?;
        let (sample, label) = sample.split_at_mut(sample.len() - self.label_width);
        self.read_label(rows, label);
        let count = count - self.schema.rows_ahead();
        if *steps == 1 {
            expand(features, rows, sample);
            return Ok(());
        }
        let lead = if *samples == (Samples::Recordings { pad_after: true }) {
            0
        } else {
            steps - count
        };
        for step in 0..*steps {
            match (step.checked_sub(lead).filter(|&row| row < count), padding) {
                (Some(row), _) => expand(features, &rows[row * row_size..], values),
                (None, Some(padding)) => values.copy_from_slice(padding),
                (None, None) => values.fill(f32::NAN),
            }
            for layout in inputs {
                let input = &mut sample[layout.first * steps..];
                for (index, &value) in values[layout.first..][..layout.width].iter().enumerate() {
                    input[layout.place(step, index, *steps)] = value;
                }
            }
        }
        Ok(())
    }

    fn name(&self, index: usize) -> Result<String> {
        let [first, count] = self.span(index)?;
        let (from, to) = (
            self.trailer(first)?.line,
            self.trailer(first + count - 1)?.line,
        );
        let range = if count > 1 {
            format!("-{to}")
        } else {
            String::new()
        };
        Ok(format!("{}:{from}{range}", self.file_of(first).display()))
    }

    fn stretch(&self, index: usize) -> Result<Option<Stretch>> {
        let span = self
            .encoded
            .spans
            .as_ref()
            .map_or(Ok([index as u64, 1, 0]), |spans| spans.get(index))?;
        let ([first, count, recording], scale) = (span, self.encoded.scale);
        let place = |row| {
            self.trailer(row).map(|it| {
                if scale == Scale::Lines {
                    it.line.into()
                } else {
                    it.time
                }
            })
        };
        Ok(Some(Stretch {
            file: self.file_of(first).display().to_string(),
            recording,
            start: place(first)?,
            end: place(first + count - 1)?,
            scale,
        }))
    }

    fn identity(&self, index: usize) -> Result<Option<u64>> {
        let [first, count] = self.span(index)?;
        let add = |hash, row| {
            Ok(xxh3_64_with_seed(
                &self.row_identity(row)?.to_le_bytes(),
                hash,
            ))
        };
        (first..first + count).try_fold(0, add).map(Some)
    }

    fn is_padded(&self) -> bool {
        matches!(self.schema.samples, Samples::Recordings { .. })
    }
}
