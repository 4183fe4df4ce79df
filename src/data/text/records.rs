//! Files of text as records: a table's rows, JSON objects, or a long text in pieces.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::{Map, Value};

use crate::data::csv::{Hints, Sheet, fold_name};
use crate::data::storage::stream;

const LONGEST_LINE: u64 = 64 << 20;
/// A JSON array is read whole, unlike JSON Lines.
const LARGEST_ARRAY: u64 = 256 << 20;

/// By their names as written.
pub type Fields = Map<String, Value>;

/// Names match as a table's do, and null is no value.
pub fn field<'a>(fields: &'a Fields, name: &str) -> Option<&'a Value> {
    let folded = || {
        let wanted = fold_name(name);
        fields
            .iter()
            .find(|(other, _)| fold_name(other) == wanted)
            .map(|(_, value)| value)
    };
    fields
        .get(name)
        .or_else(folded)
        .filter(|value| !value.is_null())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Form {
    Table,
    Json,
    Plain,
}

impl Form {
    /// By the file's name, or else by whether its first line is a JSON object.
    pub fn of(path: &Path, hints: &Hints) -> Result<Self> {
        let name = path.to_string_lossy().to_lowercase();
        Ok(match name.trim_end_matches(".gz").rsplit('.').next() {
            Some("csv" | "tsv" | "tab" | "xlsx" | "xls" | "parquet") => Self::Table,
            Some("jsonl" | "ndjson" | "json") => Self::Json,
            _ => {
                let mut is_json = false;
                for_each_line(path, hints, |_, line| {
                    is_json = serde_json::from_str::<Fields>(line).is_ok();
                    Ok(line.trim().is_empty())
                })?;
                if is_json { Self::Json } else { Self::Plain }
            }
        })
    }
}

/// The file itself, or the files of text in a folder and its subfolders, sorted.
pub fn files_in(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let (mut files, mut folders) = (Vec::new(), vec![path.to_owned()]);
    while let Some(folder) = folders.pop() {
        for entry in
            fs::read_dir(&folder).with_context(|| format!("cannot read {}", folder.display()))?
        {
            let (entry, is_text) = (entry?, |name: &str| {
                name.ends_with(".txt") || name.ends_with(".md")
            });
            match entry.file_name().to_string_lossy().to_lowercase() {
                name if name.starts_with('.') => {}
                _ if entry.file_type()?.is_dir() => folders.push(entry.path()),
                name if is_text(&name) && entry.path().metadata()?.len() > 0 => {
                    files.push(entry.path())
                }
                _ => {}
            }
        }
    }
    ensure!(
        !files.is_empty(),
        "{} has no .txt or .md files, and this model takes text",
        path.display()
    );
    files.sort();
    Ok(files)
}

fn decoded(path: &Path, hints: &Hints) -> Result<impl BufRead> {
    let mut builder = DecodeReaderBytesBuilder::new();
    builder
        .encoding(hints.decoder())
        .bom_override(true)
        .strip_bom(true)
        .utf8_passthru(true);
    Ok(BufReader::new(builder.build(stream(path)?)))
}

/// `visit` gets each line's number and its text with the line break, and says whether to go on.
pub fn for_each_line(
    path: &Path,
    hints: &Hints,
    mut visit: impl FnMut(u64, &str) -> Result<bool>,
) -> Result<()> {
    let (mut file, mut bytes, name) = (decoded(path, hints)?, Vec::new(), path.display());
    for number in 1.. {
        bytes.clear();
        let length = (&mut file)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut bytes)
            .with_context(|| format!("cannot read {name}"))?;
        ensure!(
            (length as u64) < LONGEST_LINE,
            "{name}, line {number}: a line may have at most {} MB",
            LONGEST_LINE >> 20
        );
        let Some(line) = str::from_utf8(&bytes)
            .ok()
            .filter(|line| !line.contains('\0'))
        else {
            bail!(
                "{name}, line {number}: this is not UTF-8 text; name its encoding, as with `encoding = windows-1252` in its section or `--encoding windows-1252` for `init`"
            );
        };
        if length == 0 || !visit(number, &line.replace("\r\n", "\n"))? {
            break;
        }
    }
    Ok(())
}

/// Where in its file a record is.
#[derive(Clone, Copy)]
pub struct Place {
    pub number: u64,
    /// If not, it is an entry of a JSON array.
    pub is_line: bool,
}

impl Place {
    pub fn line(number: u64) -> Self {
        Self {
            number,
            is_line: true,
        }
    }

    pub fn within(self, path: &Path) -> String {
        format!(
            "{}, {} {}",
            path.display(),
            if self.is_line { "line" } else { "entry" },
            self.number
        )
    }
}

/// Of a table or a JSON file. `visit` says whether to go on, and its errors get the record's place.
pub fn for_each_record(
    path: &Path,
    form: Form,
    hints: &Hints,
    mut visit: impl FnMut(Place, &Fields) -> Result<bool>,
) -> Result<()> {
    let mut take = |place: Place, record: Result<Value>| {
        let visited = record.and_then(|it| {
            visit(
                place,
                it.as_object()
                    .context("this is no JSON object, such as {\"text\": \"...\"}")?,
            )
        });
        visited.with_context(|| place.within(path))
    };
    if form == Form::Table {
        let mut sheet = Sheet::open(path, hints)?;
        while sheet.advance()? {
            let header = sheet.header();
            let cells = header.named_columns().map(|column| {
                (
                    header.names()[column].to_owned(),
                    sheet.cell(column).replace("\r\n", "\n").into(),
                )
            });
            if !take(
                Place::line(sheet.line()),
                Ok(Value::Object(cells.collect())),
            )? {
                return Ok(());
            }
        }
        sheet.report_skipped();
        return Ok(());
    }
    let mut file = decoded(path, hints)?;
    let first = file
        .by_ref()
        .bytes()
        .map_while(Result::ok)
        .find(|byte| !byte.is_ascii_whitespace());
    if first != Some(b'[') {
        return for_each_line(path, hints, |number, line| {
            // Its own position would always say line 1.
            let cause = |error: serde_json::Error| {
                let text = error.to_string();
                anyhow::anyhow!(
                    "this is not JSON: {} at column {}; each line must be one whole object",
                    text.split(" at line").next().unwrap_or_default(),
                    error.column()
                )
            };
            Ok(line.trim().is_empty()
                || take(
                    Place::line(number),
                    serde_json::from_str(line.trim_end()).map_err(cause),
                )?)
        });
    }
    let all: Vec<Value> = serde_json::from_reader(decoded(path, hints)?.take(LARGEST_ARRAY))
        .with_context(|| {
            format!(
                "{} is neither an object on each line, nor one array of objects of at most {} MB",
                path.display(),
                LARGEST_ARRAY >> 20
            )
        })?;
    for (record, number) in all.into_iter().zip(1..) {
        if !take(
            Place {
                number,
                is_line: false,
            },
            Ok(record),
        )? {
            break;
        }
    }
    Ok(())
}
