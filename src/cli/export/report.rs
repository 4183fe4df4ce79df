//! What `export --tflite` prints.

use std::path::Path;

use anyhow::Result;
use serde_json::{Map, Value, json};
use tracing::warn;

use super::compare::{Comparison, LayerLoss};
use super::{Quantization, TfliteArgs};
use crate::cli::Globals;
use crate::cli::output::{Table, print_json, print_line};
use crate::cli::tflite_model::{describe_ends, ends_table};
use crate::data::Split;
use crate::tflite::{self, micro};
use crate::train::{OutputScores, format_figure};

const LOSSES_PRINTED: usize = 5;
const FLOAT_LAYERS_PRINTED: usize = 20;
/// A drop in accuracy that is worth a warning.
const LARGE_DROP: f64 = 0.02;

pub struct Report<'a> {
    pub path: &'a Path,
    pub options: &'a TfliteArgs,
    pub file: &'a tflite::Model,
    pub bytes: usize,
    pub float_bytes: usize,
    /// The set that was compared on; `None` for random inputs.
    pub split: Option<Split>,
    pub comparison: Comparison,
    pub losses: Vec<LayerLoss>,
    pub float_layers: Vec<(String, String)>,
}

impl Report<'_> {
    pub fn print(&self, globals: &Globals) -> Result<()> {
        let obstacles = micro::obstacles(self.file);
        let for_micro = self.options.header.is_some() && obstacles.is_empty();
        let arena = for_micro.then(|| micro::arena_bytes(self.file));
        if globals.json {
            print_json(&self.as_json(&obstacles, arena))?;
        } else if !globals.quiet {
            self.print_text(arena)?;
        }
        // fp16 and dynamic files are not meant for microcontrollers.
        let may_be_for_micro = matches!(self.options.quantize, None | Some(Quantization::Int8));
        if !obstacles.is_empty() && (may_be_for_micro || self.options.header.is_some()) {
            warn!(
                "TFLite Micro cannot run this file: {}",
                obstacles.join("; ")
            );
        }
        let accuracy = self
            .scores()
            .into_iter()
            .find(|score| score.0 == "accuracy");
        if let Some((_, before, after)) = accuracy.filter(|score| score.1 - score.2 > LARGE_DROP) {
            let points = 100.0 * (before - after);
            warn!(
                "quantizing cost {points:.1} points; try --keep-float on the layers that lose most"
            );
        }
        Ok(())
    }

    fn largest_difference(&self) -> f32 {
        let differences = self.comparison.differences.iter();
        differences.map(|it| it.largest).fold(0.0, f32::max)
    }

    /// Each score's name, and its value before and after, from the first output that has it.
    fn scores(&self) -> Vec<(&'static str, f64, f64)> {
        let pair = |name, score: fn(&OutputScores) -> Option<f64>| {
            let mut pairs = self.comparison.scores.iter();
            pairs.find_map(|[before, after]| Some((name, score(before)?, score(after)?)))
        };
        let pairs = [pair("accuracy", |it| it.accuracy), pair("mae", |it| it.mae)];
        pairs.into_iter().flatten().collect()
    }

    fn op_names(&self) -> Vec<&str> {
        let kinds = self.file.op_kinds().into_iter();
        kinds.map(|kind| self.file.op_name(kind)).collect()
    }

    fn as_json(&self, obstacles: &[String], arena: Option<usize>) -> Map<String, Value> {
        let mut keys = Map::new();
        let mut set = |key: &str, value: Value| keys.insert(key.to_owned(), value);
        set("file", self.path.to_string_lossy().into());
        set("bytes", self.bytes.into());
        set("inputs", describe_ends(self.file, &self.file.inputs));
        set("outputs", describe_ends(self.file, &self.file.outputs));
        set("ops", self.op_names().into());
        set(
            "split",
            self.split
                .map_or("random".into(), |it| it.to_string().into()),
        );
        set("samples", self.comparison.samples.into());
        set("largest_difference", self.largest_difference().into());
        if let Some(mode) = self.options.quantize {
            set("quantize", json!(mode));
            set("float_bytes", self.float_bytes.into());
            for (name, before, after) in self.scores() {
                set(&format!("float_{name}"), before.into());
                set(name, after.into());
            }
            set("layer_losses", json!(self.losses));
            let layers = self.float_layers.iter();
            let layers = layers.map(|(layer, reason)| json!({"layer": layer, "reason": reason}));
            set("float_layers", layers.collect());
        }
        set("micro_obstacles", obstacles.into());
        if let Some(arena) = arena {
            set("arena_bytes", arena.into());
        }
        keys
    }

    fn print_text(&self, arena: Option<usize>) -> Result<()> {
        let (path, samples) = (self.path.display(), self.comparison.samples);
        print_line(format_args!("Wrote {path} ({} bytes)", self.bytes))?;
        print_line(format_args!("\n{}\n", ends_table(self.file)))?;
        print_line(format_args!("Ops: {}", self.op_names().join(", ")))?;
        let source = match self.split {
            Some(split) => format!("samples of the {split} set"),
            None => "random inputs".to_owned(),
        };
        print_line(format_args!(
            "Read back and run on {samples} {source}: the largest difference from the trained \
             model is {:.2e}",
            self.largest_difference()
        ))?;
        if self.options.quantize.is_some() {
            self.print_quantization()?;
        }
        if let Some(header) = &self.options.header {
            let arena = arena.map(|bytes| format!("; an arena of {bytes} bytes is enough"));
            print_line(format_args!(
                "\nWrote {}{}",
                header.display(),
                arena.unwrap_or_default()
            ))?;
        }
        Ok(())
    }

    fn print_quantization(&self) -> Result<()> {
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
        print_line(format_args!("\n{table}"))?;

        if !self.losses.is_empty() {
            let mut table = Table::new(&["layers that lose the most", "output error"], 1);
            for loss in self.losses.iter().take(LOSSES_PRINTED) {
                table.row([
                    loss.layer.clone(),
                    format!("{:.3}%", 100.0 * loss.output_error),
                ]);
            }
            print_line(format_args!("\n{table}"))?;
        }
        if !self.float_layers.is_empty() {
            let mut table = Table::new(&["layers with float ops", "because"], 2);
            for (layer, reason) in self.float_layers.iter().take(FLOAT_LAYERS_PRINTED) {
                table.row([layer.clone(), reason.clone()]);
            }
            if let more @ 1.. = self.float_layers.len().saturating_sub(FLOAT_LAYERS_PRINTED) {
                table.row([format!("and {more} more"), "--json lists all".to_owned()]);
            }
            print_line(format_args!("\n{table}"))?;
        }
        Ok(())
    }
}
