//! Writes a file's rows to a spool as floats, and cuts them into samples.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::cell::category_key;
use super::coder::Coder;
use super::cutter::{Breaks, Cutter, Recordings};
use super::names::{Lookup, Names};
use super::schema::{Missing, Samples, Schema};
use super::sheet::Sheet;
use super::time::Clock;
use crate::data::permutation::mix;
use crate::data::quoted;
use crate::data::storage::{Spool, Storage};
use crate::data::stretch::Scale;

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
    /// A hash of the `recording` cells or, without any, of how the recording starts.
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
    /// As `Cutter` notes them, unless a sample is a row.
    pub spans: Option<Storage>,
    pub len: usize,
    pub groups: Names,
    /// Each with its first row.
    pub files: Vec<(u64, PathBuf)>,
    /// Whether there is a break within the rows, and whether time goes back at one.
    pub has_breaks: bool,
    pub time_restarts: bool,
    pub scale: Scale,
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
    let coder = |(index, (column, &position))| {
        Coder::new(&sheet, column, position, index >= schema.features.len())
    };
    let mut coders: Vec<_> = columns.enumerate().map(coder).collect::<Result<_>>()?;
    for coder in &coders {
        sheet.read_as(coder.position, coder.column);
    }
    let mut row = vec![f32::NAN; coders.len()];
    let (mut rows, mut cutter, mut groups) = (Spool::new(), Cutter::new(schema), Lookup::default());
    let mut recordings = Recordings::new(positions.recording.iter().chain(&positions.group));
    let (mut dropped, mut filled) = (0_u64, 0_u64);
    let mut clock = Clock::new(&sheet, &positions.time)?;
    let (mut breaks, mut files) = (Breaks::new(schema), Vec::new());
    let (mut parts, mut opening) = (0, None);
    while sheet.advance()? {
        let time = clock.read(&sheet)?;
        let mut starts_recording = breaks.is_before(&sheet, time);
        if starts_recording {
            (parts, opening) = (parts + 1, None);
        }
        if files.len() <= sheet.file_number() {
            files.resize(
                sheet.file_number() + 1,
                (cutter.rows, sheet.file_path().to_owned()),
            );
        }
        starts_recording |= schema.samples != Samples::Rows && recordings.changed(&sheet)?;
        if starts_recording {
            row.fill(f32::NAN);
        }
        let gaps = code_row(&sheet, &mut coders, schema.missing, &mut row)?;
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
        let file = sheet.file_name().map_or(0, |name| xxh3_64(name.as_bytes()));
        let named = positions.recording.iter().fold(file, |seed, &column| {
            let key = category_key(sheet.cell(column), sheet.decimal());
            xxh3_64_with_seed(key.as_bytes(), seed)
        });
        let opening = *opening.get_or_insert_with(|| mix(&[file, identity, time.to_bits()]));
        let recording = if positions.recording.is_empty() {
            opening
        } else {
            named
        };
        let trailer = Trailer {
            line: u32::try_from(sheet.line()).unwrap_or(u32::MAX),
            group,
            identity,
            recording,
            time,
        };
        rows.push(&trailer.packed())?;
        cutter.add_row()?;
    }
    let last_rows = cutter.run;
    cutter.end_recording()?;

    let (name, steps) = (sheet.path().display(), cutter.steps);
    ensure!(cutter.rows + dropped > 0, "{name} has no rows of data");
    ensure!(cutter.rows > 0, "every row of {name} has a missing cell");
    let cause = match (breaks.went_back, parts > files.len()) {
        (true, _) => {
            "\na recording ends where the time goes back; sort the rows from the oldest to the newest"
        }
        (_, true) => {
            "\na gap in time ends a recording, as `max_gap` says, and under `split_at_blank_lines` so does a blank line"
        }
        _ => "",
    };
    ensure!(
        cutter.len > 0,
        "no recording in {name} has the {steps} rows of a window; the longest has {}{cause}",
        cutter.longest
    );
    // The last answer would pass for the forecast from the file's end.
    ensure!(
        schema.horizon.is_none() || !schema.labels.is_empty() || last_rows >= steps,
        "the last series in {name} has {last_rows} rows, and a forecast needs {steps}; a gap in time or a missing cell ends a series, so fill those in, or delete the rows after them"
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
        files,
        has_breaks: parts > 1,
        time_restarts: breaks.went_back,
        scale: if positions.time.is_empty() {
            Scale::Lines
        } else {
            clock.scale
        },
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
    for (coder, value) in coders.iter_mut().zip(&mut *row) {
        let cell = sheet.value(coder.position);
        *value = if let Some(cell) = cell {
            coder.code(sheet, cell)?
        } else if missing == Missing::Fill {
            filled += 1;
            coder.column.fill
        } else if missing == Missing::Hold {
            filled += 1;
            *value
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
    // At the start of a recording there is nothing to hold.
    let is_whole = missing != Missing::Hold || !row.iter().any(|value| value.is_nan());
    Ok(is_whole.then_some([filled, identity]))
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
