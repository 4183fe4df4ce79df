//! Words predictions, or writes them to a `.dat` or `.csv` file, one sample at a time.

use std::borrow::Cow;
use std::fmt;
use std::io::Write;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::{Map, Value, json};
use tracing::{info, warn};

use crate::data::Stretch;
use crate::diagnostic::write_atomically;
use crate::run::events::{Event, Listener};
use crate::run::measure::largest;
use crate::run::reading::{Meaning, OutputForm};
use crate::run::wording::{Report, Worded};

const CLASSES_PRINTED: usize = 3;
const VALUES_PRINTED: usize = 32;

pub struct Sample {
    pub name: String,
    pub stretch: Option<Stretch>,
}

/// Takes a sample and its values for each output.
pub type Emit<'a> = &'a mut dyn FnMut(&Sample, &[&[f32]]) -> Result<()>;

/// Calls `predict`, and sends what it emits to `file`, or else to the listener. A timeline says where each
/// sample starts and ends.
pub fn deliver(
    forms: &[OutputForm],
    file: Option<&Path>,
    is_timeline: bool,
    listener: Listener,
    predict: impl FnOnce(Listener, Emit) -> Result<()>,
) -> Result<Option<Worded>> {
    let mut has_warned = false;
    let predict = |listener: Listener, emit: Emit| {
        predict(listener, &mut |sample, outputs| {
            let mut values = outputs.iter().copied().flatten();
            if !has_warned && let Some(value) = values.find(|value| !value.is_finite()) {
                warn!(
                    "the model gives {value} for {}, and perhaps for later samples",
                    sample.name
                );
                has_warned = true;
            }
            emit(sample, outputs)
        })
    };
    let Some(path) = file else {
        // The predictions show the progress themselves.
        let emit: Emit = &mut |sample, outputs| {
            listener(Event::Prediction(&Prediction {
                forms,
                sample,
                outputs,
                is_timeline,
            }))
        };
        return predict(&mut |_| Ok(()), emit).map(|()| None);
    };
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    let write_sample = match extension.to_str() {
        Some("dat") => write_floats,
        Some("csv") => write_csv_row,
        _ => bail!(
            "cannot write predictions to {}: the name must end in .dat or .csv",
            path.display()
        ),
    };
    let mut samples = 0;
    write_atomically(path, |file| {
        if extension == "csv" {
            write_csv(file, csv_header(forms, is_timeline))?;
        }
        predict(listener, &mut |sample, outputs| {
            samples += 1;
            write_sample(
                file,
                &Prediction {
                    forms,
                    sample,
                    outputs,
                    is_timeline,
                },
            )
        })
    })?;
    info!("Wrote {samples} predictions to {}", path.display());
    let json = json!({"file": path.to_string_lossy(), "samples": samples});
    Ok(Some(Worded {
        text: String::new(),
        json,
    }))
}

struct Prediction<'a> {
    forms: &'a [OutputForm],
    sample: &'a Sample,
    is_timeline: bool,
    outputs: &'a [&'a [f32]],
}

impl fmt::Display for Prediction<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&as_text(self.forms, &self.sample.name, self.outputs))
    }
}

impl Report for Prediction<'_> {
    fn to_json(&self) -> String {
        let mut line = as_json(self.forms, &self.sample.name, self.outputs);
        // A single row has only its name.
        if let Some(stretch) = self
            .sample
            .stretch
            .as_ref()
            .filter(|it| self.is_timeline || it.start != it.end)
        {
            [line["start"], line["end"]] = stretch.ends();
        }
        line.to_string()
    }
}

fn class_probabilities<'a>(classes: &[String], values: &'a [f32]) -> Cow<'a, [f32]> {
    match *values {
        [second] if classes.len() == 2 => vec![1.0 - second, second].into(),
        _ => values.into(),
    }
}

/// Of a mask's pixels, by class.
fn shares(classes: &[String], values: &[f32]) -> Vec<f32> {
    let mut counts = vec![0usize; classes.len()];
    values
        .chunks(classes.len())
        .for_each(|pixel| counts[largest(pixel)] += 1);
    counts
        .into_iter()
        .map(|count| (count * classes.len()) as f32 / values.len() as f32)
        .collect()
}

fn verdict(meaning: &Meaning, score: &[f32]) -> Option<&'static str> {
    meaning
        .answer(score)
        .map(|answer| ["normal", "anomaly"][answer])
}

fn as_text(forms: &[OutputForm], sample: &str, outputs: &[&[f32]]) -> String {
    let describe = |(form, values): (&OutputForm, &&[f32])| {
        let text = output_as_text(&form.meaning, values);
        if forms.len() == 1 {
            text
        } else {
            format!("{}: {text}", form.name)
        }
    };
    let outputs: Vec<_> = forms.iter().zip(outputs).map(describe).collect();
    format!("{sample}: {}", outputs.join("; "))
}

fn output_as_text(meaning: &Meaning, values: &[f32]) -> String {
    let parts: Vec<String> = match meaning {
        Meaning::OneClassOf(classes) => {
            let probabilities = class_probabilities(classes, values);
            let mut ranked: Vec<_> = classes.iter().zip(probabilities.iter()).collect();
            ranked.sort_by(|a, b| b.1.total_cmp(a.1));
            let likeliest = ranked.iter().take(CLASSES_PRINTED);
            likeliest
                .map(|(class, p)| format!("{class} ({p:.3})"))
                .collect()
        }
        Meaning::Named(names) => {
            let named = names.iter().zip(values);
            named
                .map(|(name, value)| format!("{name} = {value}"))
                .collect()
        }
        Meaning::Mask { classes, .. } => classes
            .iter()
            .zip(shares(classes, values))
            .filter(|it| it.1 > 0.0)
            .map(|(class, share)| format!("{class} ({:.1}% of the pixels)", 100.0 * share))
            .collect(),
        Meaning::Score { .. } => vec![match verdict(meaning, values) {
            Some(verdict) => format!("{verdict} (score {:.4})", values[0]),
            None => format!("score {:.4}", values[0]),
        }],
        Meaning::Plain => {
            let shown = values.iter().take(VALUES_PRINTED).map(f32::to_string);
            let rest = format!("... ({} values; -o or --json gives all)", values.len());
            shown
                .chain((values.len() > VALUES_PRINTED).then_some(rest))
                .collect()
        }
    };
    parts.join(", ")
}

/// With several outputs, each one's keys go under `outputs` and its name.
fn as_json(forms: &[OutputForm], sample: &str, outputs: &[&[f32]]) -> Value {
    let mut line = Map::from_iter([("input".to_owned(), sample.into())]);
    if let ([form], [values]) = (forms, outputs) {
        line.extend(output_as_json(&form.meaning, values));
    } else {
        let entry = |(form, values): (&OutputForm, &&[f32])| {
            (form.name.clone(), output_as_json(&form.meaning, values))
        };
        line.insert(
            "outputs".into(),
            forms.iter().zip(outputs).map(entry).collect(),
        );
    }
    line.into()
}

fn output_as_json(meaning: &Meaning, values: &[f32]) -> Map<String, Value> {
    let by_name = |names: &[String], values: &[f32]| -> Value {
        names.iter().cloned().zip(values.iter().copied()).collect()
    };
    let mut keys = Map::new();
    match meaning {
        Meaning::OneClassOf(classes) => {
            let probabilities = class_probabilities(classes, values);
            let likeliest = largest(&probabilities);
            keys.insert("class".into(), classes[likeliest].as_str().into());
            keys.insert("probability".into(), probabilities[likeliest].into());
            keys.insert("probabilities".into(), by_name(classes, &probabilities));
        }
        Meaning::Named(names) => {
            keys.insert("columns".into(), by_name(names, values));
        }
        Meaning::Score { threshold } => {
            keys.extend(verdict(meaning, values).map(|it| ("class".to_owned(), it.into())));
            keys.insert("score".into(), values[0].into());
            keys.extend(threshold.map(|it| ("threshold".to_owned(), it.into())));
        }
        Meaning::Mask { classes, .. } => {
            return Map::from_iter([(
                "shares".to_owned(),
                by_name(classes, &shares(classes, values)),
            )]);
        }
        Meaning::Plain => {}
    }
    keys.insert("values".into(), values.into());
    keys
}

fn write_floats(file: &mut dyn Write, prediction: &Prediction) -> Result<()> {
    for values in prediction.outputs {
        file.write_all(bytemuck::cast_slice(values))?;
    }
    Ok(())
}

fn csv_header(forms: &[OutputForm], is_timeline: bool) -> Vec<String> {
    let mut header = Vec::from_iter(["input", "start", "end"].map(str::to_owned));
    header.truncate(if is_timeline { 3 } else { 1 });
    for form in forms {
        let prefix = if forms.len() == 1 {
            String::new()
        } else {
            format!("{}.", form.name)
        };
        let prefixed = |name: &String| format!("{prefix}{name}");
        match &form.meaning {
            Meaning::OneClassOf(classes) => {
                header.push(format!("{prefix}class"));
                header.extend(classes.iter().map(prefixed));
            }
            Meaning::Score { .. } => {
                header.extend([format!("{prefix}class"), format!("{prefix}score")])
            }
            Meaning::Named(names) | Meaning::Mask { classes: names, .. } => {
                header.extend(names.iter().map(prefixed))
            }
            Meaning::Plain => header.extend((0..form.size).map(|i| format!("{}_{i}", form.name))),
        }
    }
    header
}

fn write_csv_row(
    file: &mut dyn Write,
    &Prediction {
        forms,
        sample,
        outputs,
        is_timeline,
    }: &Prediction,
) -> Result<()> {
    let mut row = match sample.stretch.as_ref().filter(|_| is_timeline) {
        Some(stretch) => [
            std::slice::from_ref(&stretch.file),
            &stretch.ends_as_text()[..],
        ]
        .concat(),
        None => vec![sample.name.clone()],
    };
    for (form, values) in forms.iter().zip(outputs) {
        if let Meaning::OneClassOf(classes) = &form.meaning {
            let probabilities = class_probabilities(classes, values);
            row.push(classes[largest(&probabilities)].clone());
            row.extend(probabilities.iter().map(f32::to_string));
        } else if let Meaning::Mask { classes, .. } = &form.meaning {
            row.extend(shares(classes, values).iter().map(f32::to_string));
        } else {
            if let Meaning::Score { .. } = form.meaning {
                row.push(
                    verdict(&form.meaning, values)
                        .unwrap_or_default()
                        .to_owned(),
                );
            }
            row.extend(values.iter().map(f32::to_string));
        }
    }
    write_csv(file, row)
}

fn write_csv(file: &mut dyn Write, cells: Vec<String>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(cells.into_iter().map(without_formula))?;
    Ok(file.write_all(&writer.into_inner()?)?)
}

/// A spreadsheet would run such a cell; the apostrophe keeps it text.
fn without_formula(cell: String) -> String {
    let runs = cell.starts_with(['=', '+', '-', '@', '\t', '\r']) && cell.parse::<f64>().is_err();
    if runs { format!("'{cell}") } else { cell }
}
