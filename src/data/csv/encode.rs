//! Writes a file's rows to a spool as floats, and cuts them into samples.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::cell::category_key;
use super::coder::Coder;
use super::names::{Lookup, Names};
use super::schema::{Missing, Samples, Schema};
use super::sheet::Sheet;
use super::time::Clock;
use crate::data::storage::{Spool, Storage};
use crate::data::{listed, quoted};

const MOST_GROUPS: usize = 1_000_000;

/// Where the schema's columns are in this file.
pub struct Positions {
    /// The features', then the labels'.
    pub cells: Vec<usize>,
    pub recording: Vec<usize>,
    pub group: Option<usize>,
    pub time: Vec<usize>,
}

/// What ends each spooled row, after its cells.
#[derive(Clone, Copy)]
pub struct Trailer {
    pub line: u32,
    pub group: u32,
    /// A hash of the input cells.
    pub identity: u64,
    /// A hash of the `recording` cells.
    pub recording: u64,
    pub time: f64,
}

impl Trailer {
    /// In floats.
    pub const SIZE: usize = 8;

    fn packed(self) -> [u64; Self::SIZE / 2] {
        let place = u64::from(self.line) << 32 | u64::from(self.group);
        [place, self.identity, self.recording, self.time.to_bits()]
    }

    pub fn unpacked([place, identity, recording, time]: [u64; Self::SIZE / 2]) -> Self {
        Self {
            line: (place >> 32) as u32,
            group: place as u32,
            identity,
            recording,
            time: f64::from_bits(time),
        }
    }
}

pub struct Encoded {
    pub rows: Storage,
    /// Each sample's first row and number of rows, unless a sample is a row.
    pub spans: Option<Storage>,
    pub len: usize,
    pub groups: Names,
}

pub fn encode(
    mut sheet: Sheet,
    schema: &Schema,
    positions: &Positions,
    is_training: bool,
) -> Result<Encoded> {
    let columns = schema
        .features
        .iter()
        .chain(&schema.labels)
        .zip(&positions.cells);
    let coder =
        |(index, (column, &position))| Coder::new(column, position, index >= schema.features.len());
    let mut coders: Vec<_> = columns.enumerate().map(coder).collect();
    for coder in &coders {
        sheet.read_as(coder.position, coder.column);
    }
    let mut row = vec![0.0; coders.len()];
    let (mut rows, mut cutter, mut groups) = (Spool::new(), Cutter::new(schema), Lookup::default());
    let mut recordings = Recordings::new(positions.recording.iter().chain(&positions.group));
    let (mut dropped, mut filled) = (0_u64, 0_u64);
    let mut clock = Clock::new(&sheet, &positions.time)?;
    while sheet.advance()? {
        let gaps = code_row(&sheet, &mut coders, schema.missing, &mut row)?;
        let starts_recording = schema.samples != Samples::Rows && recordings.changed(&sheet)?;
        let breaks_window = gaps.is_none() && matches!(schema.samples, Samples::Windows { .. });
        if starts_recording || breaks_window {
            cutter.end_recording()?;
        }
        let Some([gaps, identity]) = gaps else {
            dropped += 1;
            continue;
        };
        filled += gaps;
        let group = positions
            .group
            .map_or(Ok(0), |column| group_index(&mut groups, &sheet, column))?;
        rows.push(&row)?;
        let recording = positions.recording.iter().fold(0, |seed, &column| {
            let key = category_key(sheet.cell(column), sheet.decimal());
            xxh3_64_with_seed(key.as_bytes(), seed)
        });
        let trailer = Trailer {
            line: u32::try_from(sheet.line()).unwrap_or(u32::MAX),
            group,
            identity,
            recording,
            time: clock.read(&sheet)?,
        };
        rows.push(&trailer.packed())?;
        cutter.add_row()?;
    }
    cutter.end_recording()?;

    let (name, steps) = (sheet.path().display(), schema.steps);
    ensure!(cutter.rows + dropped > 0, "{name} has no rows of data");
    ensure!(cutter.rows > 0, "every row of {name} has a missing cell");
    ensure!(
        cutter.len > 0,
        "no recording in {name} has the {steps} rows of a window; the longest has {}",
        cutter.longest
    );
    for (count, what) in [
        (dropped, "rows dropped for a missing cell".to_owned()),
        (filled, "missing cells filled in".to_owned()),
        (
            cutter.too_short,
            format!("recordings skipped as shorter than {steps} rows"),
        ),
        (
            cutter.too_long,
            format!("recordings cut to their first {steps} rows"),
        ),
    ] {
        if count > 0 {
            tracing::info!("{name}: {what}: {count}");
        }
    }
    sheet.report_skipped();
    if is_training {
        coders
            .iter()
            .try_for_each(|it| it.check_precision(&sheet))?;
    }
    Ok(Encoded {
        rows: rows.finish()?,
        spans: (schema.samples != Samples::Rows)
            .then(|| cutter.spans.finish())
            .transpose()?,
        len: cutter.len,
        groups: groups.names,
    })
}

/// The number of cells that were filled in and a hash of the inputs, or `None` if the row is dropped.
fn code_row(
    sheet: &Sheet,
    coders: &mut [Coder],
    missing: Missing,
    row: &mut [f32],
) -> Result<Option<[u64; 2]>> {
    let is_dropped = |coder: &Coder| {
        (missing == Missing::Drop || coder.is_label) && sheet.value(coder.position).is_none()
    };
    if missing != Missing::Error && coders.iter().any(is_dropped) {
        return Ok(None);
    }
    let (mut filled, mut identity) = (0, 0_u64);
    for (coder, value) in coders.iter_mut().zip(row) {
        let cell = sheet.value(coder.position);
        *value = if let Some(cell) = cell {
            coder.code(sheet, cell)?
        } else if missing == Missing::Fill {
            filled += 1;
            coder.column.fill
        } else {
            let (found, other_fix) = match sheet.cell(coder.position) {
                "" => ("empty".to_owned(), ""),
                cell => (quoted(cell), "; if it is a value, name it in `not_missing`"),
            };
            let fix = "`missing = drop` in [train_set] skips such rows, and `missing = \
                       fill` fills them in";
            bail!(sheet.error(
                coder.position,
                format!("the cell is missing ({found}); {fix}{other_fix}")
            ));
        };
        if !coder.is_label {
            identity = identity.wrapping_add(coder.hash(cell, *value, sheet.decimal()));
        }
    }
    Ok(Some([filled, identity]))
}

/// The index of the row's group among the `groups`, to which it is added if it is new.
fn group_index(groups: &mut Lookup, sheet: &Sheet, column: usize) -> Result<u32> {
    let key = category_key(sheet.cell(column), sheet.decimal());
    if let Some(index) = groups.find(&key) {
        return Ok(index as u32);
    }
    ensure!(
        sheet.value(column).is_some(),
        sheet.error(column, "the row's group is missing")
    );
    ensure!(
        groups.names.len() < MOST_GROUPS,
        sheet.error(column, format!("there are more than {MOST_GROUPS} groups"))
    );
    Ok(groups.add(&key) as u32)
}

/// Watches the columns that tell recordings apart.
struct Recordings {
    columns: Vec<usize>,
    current: Vec<String>,
    /// The first few; `None` once one of them has come back.
    seen: Option<HashSet<Vec<String>>>,
}

impl Recordings {
    fn new<'a>(columns: impl Iterator<Item = &'a usize>) -> Self {
        let columns: Vec<_> = columns.copied().collect();
        Self {
            current: vec![String::new(); columns.len()],
            columns,
            seen: Some(HashSet::new()),
        }
    }

    fn changed(&mut self, sheet: &Sheet) -> Result<bool> {
        const REMEMBERED: usize = 1000;
        let mut changed = false;
        for (&column, current) in self.columns.iter().zip(&mut self.current) {
            let cell = sheet.cell(column);
            ensure!(
                sheet.value(column).is_some(),
                sheet.error(
                    column,
                    "the cell is missing, and every row must name its recording"
                )
            );
            let key = category_key(cell, sheet.decimal());
            if key != *current {
                (*current, changed) = (key.into_owned(), true);
            }
        }
        if let Some(seen) = self
            .seen
            .as_mut()
            .filter(|seen| changed && seen.len() < REMEMBERED)
            && !seen.insert(self.current.clone())
        {
            let message = format!(
                "{} comes back after other rows, and starts a new recording",
                listed(&self.current)
            );
            tracing::warn!("{}", sheet.error(self.columns[0], message));
            self.seen = None;
        }
        Ok(changed)
    }
}

/// Notes the rows of each sample as they go by.
struct Cutter {
    samples: Samples,
    steps: u64,
    spans: Spool,
    len: usize,
    rows: u64,
    /// The rows of the current recording.
    run: u64,
    longest: u64,
    too_short: u64,
    too_long: u64,
}

impl Cutter {
    fn new(schema: &Schema) -> Self {
        Self {
            samples: schema.samples,
            steps: schema.steps as u64,
            spans: Spool::new(),
            len: 0,
            rows: 0,
            run: 0,
            longest: 0,
            too_short: 0,
            too_long: 0,
        }
    }

    fn add_sample(&mut self, first: u64, rows: u64) -> Result<()> {
        self.len += 1;
        self.spans.push(&[first, rows])
    }

    fn add_row(&mut self) -> Result<()> {
        self.rows += 1;
        self.run += 1;
        match self.samples {
            Samples::Rows => self.len += 1,
            Samples::Windows { hop }
                if self.run >= self.steps && (self.run - self.steps).is_multiple_of(hop as u64) =>
            {
                self.add_sample(self.rows - self.steps, self.steps)?;
            }
            _ => {}
        }
        Ok(())
    }

    fn end_recording(&mut self) -> Result<()> {
        let run = std::mem::take(&mut self.run);
        self.longest = self.longest.max(run);
        match self.samples {
            Samples::Windows { .. } => self.too_short += u64::from((1..self.steps).contains(&run)),
            Samples::Recordings { .. } if run > 0 => {
                self.too_long += u64::from(run > self.steps);
                self.add_sample(self.rows - run, run.min(self.steps))?;
            }
            _ => {}
        }
        Ok(())
    }
}
