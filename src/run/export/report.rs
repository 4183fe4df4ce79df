//! What `export --tflite` reports.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Map, Value, json};
use tracing::warn;

use super::compare::Comparison;
use super::options::TfliteOptions;
use super::quantizer::Findings;
use crate::data::Split;
use crate::formats::tflite;
use crate::formats::tflite::micro::{Beside, Needs};
use crate::run::measure::OutputScores;
use crate::run::network_file::{describe_inputs, describe_outputs, tflite_ends_table};
use crate::run::wording::{Table, Worded, format_figure};

const LOSSES_PRINTED: usize = 5;
const FLOAT_LAYERS_PRINTED: usize = 20;

pub struct Report<'a> {
    pub path: &'a Path,
    pub options: &'a TfliteOptions,
    pub file: &'a tflite::Model,
    pub bytes: usize,
    pub float_bytes: usize,
    /// The set that was compared on; `None` for random inputs.
    pub split: Option<Split>,
    pub comparison: Comparison,
    pub findings: Option<Findings>,
    pub beside: Beside,
    /// The example program, if one was written.
    pub example: Option<PathBuf>,
}

impl Report<'_> {
    pub fn worded(&self) -> Result<Worded> {
        let needs = Needs::of(self.file);
        if let Some(warning) = needs.warning() {
            warn!("{warning}");
        }
        Ok(Worded {
            text: self.as_text(&needs)?,
            json: self.as_json(&needs),
        })
    }

    /// Each score's name, and its value before and after, from the first output that has it.
    fn scores(&self) -> Vec<(&'static str, f64, f64)> {
        let pair = |name, score: fn(&OutputScores) -> Option<f64>| {
            let mut pairs = self.comparison.scores.iter();
            pairs.find_map(|[before, after]| Some((name, score(before)?, score(after)?)))
        };
        let pairs = [
            pair("accuracy", |it| it.accuracy),
            pair("iou", |it| it.iou),
            pair("auc", |it| it.auc),
            pair("mae", |it| it.mae),
        ];
        pairs.into_iter().flatten().collect()
    }

    fn op_names(&self) -> Vec<&str> {
        let kinds = self.file.op_kinds().into_iter();
        kinds.map(|kind| self.file.op_name(kind)).collect()
    }

    fn as_json(&self, needs: &Needs) -> Value {
        let mut keys = Map::new();
        let mut set = |key: &str, value: Value| keys.insert(key.to_owned(), value);
        set("file", self.path.to_string_lossy().into());
        set("bytes", self.bytes.into());
        set("inputs", describe_inputs(self.file));
        set("outputs", describe_outputs(self.file));
        set("ops", self.op_names().into());
        set(
            "split",
            self.split
                .map_or("random".into(), |it| it.to_string().into()),
        );
        set("samples", self.comparison.samples.into());
        set(
            "largest_difference",
            self.comparison.largest_difference().into(),
        );
        if let Some(findings) = &self.findings {
            set("quantize", json!(self.options.quantize));
            set("changed_answers", self.comparison.most_changed().1.into());
            set("clips_spikes", findings.clips_spikes.into());
            set("float_bytes", self.float_bytes.into());
            for (name, before, after) in self.scores() {
                set(&format!("float_{name}"), before.into());
                set(name, after.into());
            }
            set("layer_losses", json!(findings.losses));
            let layers = findings.float_layers.iter();
            let layers = layers.map(|(layer, reason)| json!({"layer": layer, "reason": reason}));
            set("float_layers", layers.collect());
        }
        if let Some([flash, ram]) = needs.footprint(self.bytes, &self.beside) {
            set("flash_bytes", flash.into());
            set("ram_bytes", ram.into());
        }
        self.beside.threshold.map(|it| set("threshold", it.into()));
        self.beside
            .front_end
            .as_ref()
            .map(|it| set("front_end", json!(it)));
        self.example
            .as_ref()
            .map(|it| set("example", it.to_string_lossy().into()));
        let mut report = keys.into();
        needs.add_to(&mut report);
        report
    }

    fn as_text(&self, needs: &Needs) -> Result<String> {
        let mut text = String::new();
        let path = self.path.display();
        writeln!(text, "Wrote {path} ({} bytes)", self.bytes)?;
        writeln!(text, "\n{}\n", tflite_ends_table(self.file))?;
        for (&input, preparation) in &self.file.metadata.preparations {
            let name = &self.file.inputs[input].name;
            writeln!(
                text,
                "The columns of `{name}` have scales of their own, which the app applies; \
                 --header writes the function.\n{preparation}\n"
            )?;
        }
        writeln!(text, "Ops: {}", self.op_names().join(", "))?;
        writeln!(text, "{}", self.comparison.in_words(self.split))?;
        if let Some(findings) = &self.findings {
            self.write_quantization(&mut text, findings)?;
        }
        if let Some(threshold) = self.beside.threshold {
            writeln!(text, "\nA score from {threshold} on is an anomaly")?;
        }
        if let Some(header) = &self.options.header {
            let arena = needs.arena_in_words().map(|words| format!("; {words}"));
            writeln!(
                text,
                "\nWrote {}{}",
                header.display(),
                arena.unwrap_or_default()
            )?;
            if let Some([flash, ram]) = needs
                .footprint(self.bytes, &self.beside)
                .filter(|_| self.beside.front_end.is_some())
            {
                writeln!(
                    text,
                    "It also has the front end, which turns samples into the model's input. The two take {flash} bytes of flash and {ram} of RAM"
                )?;
            }
            if let Some(example) = &self.example {
                writeln!(text, "Wrote {}, which uses it", example.display())?;
            }
        }
        Ok(text)
    }

    fn write_quantization(&self, text: &mut String, findings: &Findings) -> Result<()> {
        let changed = 100.0 * self.comparison.most_changed().1;
        writeln!(text, "Quantizing changes {changed:.1}% of the answers")?;
        if findings.clips_spikes {
            writeln!(
                text,
                "A few values far beyond all others are clipped, to keep the rest precise"
            )?;
        }
        let mut table = Table::new(&["", "float", "quantized", ""], 1);
        let share = format!(
            "{:.0}%",
            100.0 * self.bytes as f64 / self.float_bytes as f64
        );
        table.row([
            "bytes".to_owned(),
            self.float_bytes.to_string(),
            self.bytes.to_string(),
            share,
        ]);
        for (name, before, after) in self.scores() {
            table.row([name.to_owned(), format_figure(before), format_figure(after)]);
        }
        writeln!(text, "\n{table}")?;

        if !findings.losses.is_empty() {
            let mut table = Table::new(&["layers that lose the most", "output error"], 1);
            for loss in findings.losses.iter().take(LOSSES_PRINTED) {
                table.row([
                    loss.layer.clone(),
                    format!("{:.3}%", 100.0 * loss.output_error),
                ]);
            }
            writeln!(text, "\n{table}")?;
        }
        if !findings.float_layers.is_empty() {
            let mut table = Table::new(&["layers with float ops", "because"], 2);
            for (layer, reason) in findings.float_layers.iter().take(FLOAT_LAYERS_PRINTED) {
                table.row([layer.clone(), reason.clone()]);
            }
            if let more @ 1.. = findings
                .float_layers
                .len()
                .saturating_sub(FLOAT_LAYERS_PRINTED)
            {
                table.row([format!("and {more} more"), "--json lists all".to_owned()]);
            }
            writeln!(text, "\n{table}")?;
        }
        Ok(())
    }
}
