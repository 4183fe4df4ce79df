//! A model of sound without its spectrogram, and that spectrogram as C.

use std::f64::consts::TAU;
use std::io::Write;

use anyhow::Result;

use super::c_text::{filled, float_literal, items};
use super::mel::Mel;
use crate::formats::tflite::format::{Builtin, Model, Quantization};

/// Above what gcc makes of the functions for Armv7 or x86-64 with `-Os`.
const CODE_BYTES: usize = 1536;

impl Mel {
    /// Makes a quantized model that starts with this spectrogram take it as int8, `[frames, bands]`. It is false,
    /// and nothing changes, if a float op reads the spectrogram.
    pub fn cut_from(&self, model: &mut Model) -> bool {
        let uses = model.uses();
        let logarithm = model
            .operators
            .iter()
            .position(|op| op.kind == Builtin::Log);
        let reader = |&index: &usize| {
            let tensor = model.operators[index].outputs[0];
            model
                .operators
                .iter()
                .position(|op| uses[tensor] == 1 && op.input(0) == Some(tensor))
        };
        let mut readers = std::iter::successors(logarithm, reader).skip(1);
        let next = readers.find(|&index| model.operators[index].kind != Builtin::Reshape);
        let Some(index) = next.filter(|&index| model.operators[index].kind == Builtin::Quantize)
        else {
            return false;
        };
        model.inputs[0].tensor = model.operators.remove(index).outputs[0];
        model.remove_unused_operators();
        true
    }

    /// The flash of its C form, and the RAM of its state and its stack.
    pub fn footprint(&self) -> [usize; 2] {
        let stack =
            (96 + 8 * self.largest_factor()) * (self.window.ilog2() as usize + 1) + 4 * self.bands;
        [
            CODE_BYTES + 8 * self.window + 6 * self.bins(),
            (self.frames() + 4) * self.bands + 10 * self.window + 24 + stack,
        ]
    }

    fn largest_factor(&self) -> usize {
        let is_prime = |number: usize| (2..number).all(|it| !number.is_multiple_of(it));
        (2..=self.window)
            .rfind(|&it| self.window.is_multiple_of(it) && is_prime(it))
            .unwrap_or(2)
    }

    /// `grid` is that of the model's input.
    pub(super) fn write_c(
        &self,
        out: &mut dyn Write,
        name: &str,
        grid: &Quantization,
    ) -> Result<()> {
        let sizes = [
            ("SAMPLE_RATE", self.sample_rate),
            ("WINDOW", self.window),
            ("HOP", self.hop),
            ("FRAME_COUNT", self.frames()),
            ("BAND_COUNT", self.bands),
        ];
        for (size, value) in sizes {
            writeln!(out, "#define {}_{size} {value}", name.to_uppercase())?;
        }
        let peaks = self.peaks();
        let between = |bin: usize| {
            let below = peaks
                .windows(2)
                .position(|pair| (pair[0]..pair[1]).contains(&(bin as f64)));
            below.map_or((0, 0.0), |at| {
                (at, (bin as f64 - peaks[at]) / (peaks[at + 1] - peaks[at]))
            })
        };
        let bins = Vec::from_iter((0..self.bins()).map(between));
        let wave = |of: fn(f64) -> f64| {
            items(
                (0..self.window)
                    .map(|time| float_literal(of(TAU * time as f64 / self.window as f64) as f32)),
            )
        };
        for (kind, table, values) in [
            ("float", "cosines", wave(f64::cos)),
            ("float", "sines", wave(f64::sin)),
            (
                "uint16_t",
                "peak_below",
                items(bins.iter().map(|it| it.0.to_string())),
            ),
            (
                "float",
                "share_above",
                items(bins.iter().map(|it| float_literal(it.1 as f32))),
            ),
        ] {
            writeln!(
                out,
                "\nstatic const {kind} {name}_{table}[] = {{\n    {values}}};"
            )?;
        }
        let values = [
            ("bins", bins.len().to_string()),
            ("largest_factor", self.largest_factor().to_string()),
            ("epsilon", float_literal(self.epsilon)),
            ("steps_per_unit", float_literal(grid.scales[0].recip())),
            (
                "zero_level",
                float_literal(grid.zero_points[0] as f32 + 128.5),
            ),
        ];
        Ok(writeln!(
            out,
            "\n{}",
            filled(include_str!("front_end.h.in"), name, &values)
        )?)
    }
}
