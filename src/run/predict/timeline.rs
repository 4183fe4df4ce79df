//! Joins neighbouring windows with one answer into a stretch of time.

use anyhow::{Context, Result, ensure};

use super::predictions::{Emit, Sample};
use crate::data::{Scale, Stretch};
use crate::run::reading::OutputForm;

pub struct Timeline<'a> {
    /// Its answer decides.
    form: &'a OutputForm,
    open: Option<Span>,
}

struct Span {
    stretch: Stretch,
    answer: usize,
    /// The middle of its last window.
    latest: f64,
    /// Of each output over its windows.
    sums: Vec<Vec<f64>>,
    windows: f64,
}

impl<'a> Timeline<'a> {
    pub fn new(form: &'a OutputForm) -> Result<Self> {
        ensure!(
            form.meaning.answer(&vec![0.0; form.size]).is_some(),
            "--timeline joins windows of one class, and this model gives no classes; leave it out"
        );
        Ok(Self { form, open: None })
    }

    pub fn add(&mut self, sample: &Sample, outputs: &[&[f32]], emit: Emit) -> Result<()> {
        let mut stretch = sample.stretch.clone().with_context(|| {
            format!(
                "--timeline needs a log or a clip, which {} is not",
                sample.name
            )
        })?;
        let answer = self.form.meaning.answer(outputs[0]).unwrap_or(0);
        let middle = stretch.start.midpoint(stretch.end);
        let goes_on = |it: &&mut Span| {
            it.stretch.file == stretch.file
                && it.stretch.recording == stretch.recording
                && it.latest <= middle
        };
        match self.open.as_mut().filter(goes_on) {
            Some(span) if span.answer == answer => {}
            Some(span) => {
                // Windows overlap, so the answer changed somewhere between their middles.
                if stretch.start < span.stretch.end {
                    stretch.start = span.latest.midpoint(middle);
                    span.stretch.end = stretch.start;
                }
                self.finish(emit)?;
            }
            None => self.finish(emit)?,
        }
        let end = stretch.end;
        let span = self.open.get_or_insert_with(|| Span {
            stretch,
            answer,
            latest: middle,
            sums: outputs
                .iter()
                .map(|values| vec![0.0; values.len()])
                .collect(),
            windows: 0.0,
        });
        (span.stretch.end, span.latest, span.windows) = (end, middle, span.windows + 1.0);
        for (sum, &value) in span
            .sums
            .iter_mut()
            .flatten()
            .zip(outputs.iter().copied().flatten())
        {
            *sum += f64::from(value);
        }
        Ok(())
    }

    /// Emits the open stretch, with the means of its windows.
    pub fn finish(&mut self, emit: Emit) -> Result<()> {
        let Some(Span {
            stretch,
            sums,
            windows,
            ..
        }) = self.open.take()
        else {
            return Ok(());
        };
        let means = |sums: &Vec<f64>| Vec::from_iter(sums.iter().map(|sum| (sum / windows) as f32));
        let means = Vec::from_iter(sums.iter().map(means));
        let ([start, end], file) = (stretch.ends_as_text(), &stretch.file);
        let name = match stretch.scale {
            Scale::Lines => format!("{file}:{start}-{end}"),
            Scale::Seconds => format!("{file}:{start}-{end}s"),
            _ => format!("{file} from {start} to {end}"),
        };
        emit(
            &Sample {
                name,
                stretch: Some(stretch),
            },
            &Vec::from_iter(means.iter().map(Vec::as_slice)),
        )
    }
}
