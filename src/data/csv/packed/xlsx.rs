//! One sheet of an Excel workbook as rows of text. A formula gives the value that was saved with it.

use std::collections::HashMap;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use calamine::{DataRef, Reader, SheetType, SheetVisible, Xlsx};

use super::check_size;
use crate::data::calendar::{DAY, days_since_1970, spell_time};
use crate::data::storage::Spool;
use crate::data::{listed, quoted};

type Workbook = Xlsx<BufReader<File>>;

/// Where a sheet's filled cells lie.
#[derive(Clone, Copy)]
struct Extent {
    cells: u64,
    rows: u32,
    columns: [u32; 2],
}

pub fn convert(path: &Path, wanted: Option<&str>, rows: &mut csv::Writer<Spool>) -> Result<()> {
    let mut book = Workbook::new(BufReader::new(File::open(path)?))
        .context("it is no .xlsx workbook, or is damaged or encrypted")?;
    let (sheet, extent) = choose(&mut book, path, wanted)?;
    let [first, last] = extent.columns;
    check_size(extent.rows.into(), u64::from(last - first) + 1)?;
    // A cell that is merged with those below it stands for each. These are the last such rows, by their first cells.
    let merged = book.merge_cells_by_sheet_name(&sheet)?.into_iter();
    let merged = merged.filter(|it| it.start.1 == it.end.1);
    let merged = HashMap::<_, _>::from_iter(merged.map(|it| (it.start, it.end.0)));
    let (mut line, mut cells) = (0, vec![(String::new(), 0); (last - first) as usize + 1]);
    let mut write = |cells: &[(String, u32)], line| {
        rows.write_record(
            cells
                .iter()
                .map(|(text, last_row)| if line <= *last_row { &**text } else { "" }),
        )
    };
    for_each_cell(&mut book, &sheet, |[row, column], text| {
        ensure!(row >= line, "its rows are out of order; save it again");
        (std::mem::replace(&mut line, row)..row).try_for_each(|line| write(&cells, line))?;
        cells[(column - first) as usize] = (text, *merged.get(&(row, column)).unwrap_or(&row));
        Ok(())
    })?;
    Ok(write(&cells, line)?)
}

/// The sheet of that name, or else the visible one with the most cells.
fn choose(book: &mut Workbook, path: &Path, wanted: Option<&str>) -> Result<(String, Extent)> {
    let (sheets, mut filled) = (book.sheets_metadata().to_vec(), Vec::new());
    let names = listed(&book.sheet_names());
    for sheet in sheets
        .into_iter()
        .filter(|it| it.typ == SheetType::WorkSheet)
    {
        if !wanted.map_or(sheet.visible == SheetVisible::Visible, |it| {
            it.to_lowercase() == sheet.name.trim().to_lowercase()
        }) {
            continue;
        }
        let mut extent = Extent {
            cells: 0,
            rows: 0,
            columns: [u32::MAX, 0],
        };
        for_each_cell(book, &sheet.name, |[row, column], _| {
            ensure!(
                row < 1 << 20 && column < 1 << 14,
                "a cell lies outside the sheet"
            );
            let [first, last] = extent.columns;
            extent = Extent {
                cells: extent.cells + 1,
                rows: extent.rows.max(row + 1),
                columns: [first.min(column), last.max(column)],
            };
            Ok(())
        })?;
        filled.extend((extent.cells > 0).then_some((sheet.name, extent)));
    }
    let chosen = filled.iter().rev().max_by_key(|it| it.1.cells).cloned();
    let chosen = chosen.with_context(|| match wanted {
        Some(name) => format!(
            "it has no sheet {} with cells in it; its sheets are {names}",
            quoted(name)
        ),
        None => "it has no cells".to_owned(),
    })?;
    if filled.len() > 1 {
        tracing::warn!(
            "{} has the sheets {names}; {} is read, as the largest, and `sheet` names another",
            path.display(),
            quoted(&chosen.0)
        );
    }
    Ok(chosen)
}

/// Visits the row, the column and the text of each cell that is not empty.
fn for_each_cell(
    book: &mut Workbook,
    sheet: &str,
    mut visit: impl FnMut([u32; 2], String) -> Result<()>,
) -> Result<()> {
    let mut cells = book.worksheet_cells_reader(sheet)?;
    let formats = cells.styles().iter().map(|it| it.number_format.as_ref());
    let is_percent =
        Vec::from_iter(formats.map(|it| it.is_some_and(|it| shows_percent(&it.format_code))));
    while let Some((cell, style)) = cells.next_cell_with_style_id()? {
        let text = match cell.get_value() {
            // Moving the point in its text leaves no rounding error.
            DataRef::Float(share) if is_percent.get(style) == Some(&true) => {
                format!("{}%", format!("{share}e2").parse().unwrap_or(*share))
            }
            DataRef::Int(number) => number.to_string(),
            DataRef::Float(number) => number.to_string(),
            DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
                text.clone()
            }
            DataRef::SharedString(text) => (*text).to_owned(),
            DataRef::Bool(truth) => if *truth { "True" } else { "False" }.to_owned(),
            DataRef::DateTime(time)
                if time.is_duration() || !(0.0..3e6).contains(&time.as_f64()) =>
            {
                (time.as_f64() * DAY).to_string()
            }
            DataRef::DateTime(time) if time.as_f64() < 1.0 => {
                spell_time(time.as_f64() * DAY, false)
            }
            DataRef::DateTime(time) => {
                let (year, month, day, ..) = time.to_ymd_hms_milli();
                let days = days_since_1970(year.into(), month.into(), day.into()) as f64;
                spell_time((days + time.as_f64().fract()) * DAY, true)
                    .trim_end_matches(" 00:00:00")
                    .to_owned()
            }
            DataRef::Error(error) => error.to_string(),
            DataRef::Empty => continue,
        };
        if !text.is_empty() {
            visit(cell.get_position().into(), text)?;
        }
    }
    Ok(())
}

/// A sign that is quoted or escaped is only text, and leaves the number as it is.
fn shows_percent(format: &str) -> bool {
    let mut unquoted = format.split('"').step_by(2);
    unquoted.any(|it| it.replace("\\%", "").contains('%'))
}
