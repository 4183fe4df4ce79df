//! The data rows of a file, or of all logs in a folder, cell by cell.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Error, Result, anyhow, bail, ensure};

use super::asides::{Aside, LastCells, swallowing_column};
use super::cell::{Decimal, is_missing, is_number, is_placeholder, missing_word};
use super::dialect::Dialect;
use super::folder::{self, CLASS_COLUMN, FILE_COLUMN, LogFile};
use super::header::{Header, fold_name};
use super::hints::{Hints, Markers};
use super::packed::{is_packed, is_workbook};
use super::profile::{Content, Profile, TotalRows};
use super::records::{Records, trim};
use super::schema::{Column, Encoding, Form};
use super::totals::names_a_total;
use super::unit::Amount;
use crate::data::quoted;

pub struct Sheet {
    rules: Rc<Rules>,
    records: Records,
    rows: usize,
    skipped: Skipped,
    folder: Option<Rc<Folder>>,
    /// Which of the folder's files is being read.
    file: usize,
}

/// Files with the same columns, of which the first settles what each holds.
struct Folder {
    root: PathBuf,
    header: Header,
    files: Vec<(LogFile, Rc<Rules>)>,
}

/// All that decides how the file is read.
#[derive(Clone)]
struct Rules {
    dialect: Dialect,
    profile: Profile,
    markers: Markers,
    /// A row may lack only the unnamed columns at the end.
    least_cells: usize,
    is_first_edition: bool,
    has_prose: bool,
}

/// For each reason, the lines that were skipped and the first of them.
#[derive(Default)]
struct Skipped([(u64, u64); 5]);

#[derive(Clone, Copy)]
enum Reason {
    Comment,
    Total,
    Note,
    Header,
    Cut,
}

impl Sheet {
    pub fn open(path: &Path, hints: &Hints) -> Result<Self> {
        if !path.is_dir() {
            return Self::open_file(path, hints);
        }
        let mut files: Vec<(LogFile, Rc<Rules>)> = Vec::new();
        for file in folder::list(path)? {
            let rules = Self::open_file(&file.path, hints)?.rules;
            if let Some((first, usual)) = files.first() {
                let [own, usual] = [&rules, usual].map(|it| it.dialect.header.names());
                ensure!(
                    own.iter().map(fold_name).eq(usual.iter().map(fold_name)),
                    "{} has the columns {}, but {} has {}; the logs of a folder need the same ones, in the same order",
                    file.path.display(),
                    own.listed(),
                    first.path.display(),
                    usual.listed()
                );
            }
            files.push((file, rules));
        }
        let (first, mut rules) = (&files[0].0.path, Rules::clone(&files[0].1));
        let header = rules.dialect.header.with(&[FILE_COLUMN, CLASS_COLUMN]);
        rules
            .profile
            .columns
            .resize(header.len(), Content::default());
        let sheet = Self::start(first, Rc::new(rules))?;
        let folder = Folder {
            root: path.to_owned(),
            header,
            files,
        };
        Ok(Self {
            folder: Some(Rc::new(folder)),
            ..sheet
        })
    }

    fn open_file(path: &Path, hints: &Hints) -> Result<Self> {
        // Their numbers are no text, so they have no decimal mark, and a Parquet file always names its columns.
        let packed = is_packed(path).then(|| Hints {
            decimal: Some(Decimal::Point),
            header: (!is_workbook(path)).then_some(true).or(hints.header),
            ..hints.clone()
        });
        let hints = packed.as_ref().unwrap_or(hints);
        let (dialect, first_rows) = Dialect::detect(path, hints)?;
        let (width, delimiter) = (dialect.header.len(), dialect.syntax.delimiter);
        let last_named = dialect.header.named_columns().last();
        let rules = Rules {
            least_cells: last_named.map_or(0, |last| last + 1),
            dialect,
            profile: Profile::blank(width),
            markers: hints.markers.clone(),
            is_first_edition: hints.is_first_edition,
            has_prose: hints.has_prose,
        };
        let mut sheet = Self::start(path, Rc::new(rules))?;
        Rc::make_mut(&mut sheet.rules).profile = match hints.is_first_edition {
            true => Profile::of_first_rows(&first_rows, width, delimiter, hints),
            false => {
                drop(first_rows);
                Profile::of_file(sheet.reopen()?, hints)?
            }
        };
        Ok(sheet)
    }

    /// The same rows, from the first.
    pub fn reopen(&self) -> Result<Self> {
        self.at_file(0)
    }

    fn at_file(&self, file: usize) -> Result<Self> {
        let Some(folder) = &self.folder else {
            return Self::start(self.path(), self.rules.clone());
        };
        let (log, mut rules) = (&folder.files[file].0, Rules::clone(&folder.files[file].1));
        rules
            .profile
            .columns
            .clone_from(&self.rules.profile.columns);
        Ok(Self {
            folder: Some(folder.clone()),
            file,
            ..Self::start(&log.path, Rc::new(rules))?
        })
    }

    fn start(path: &Path, rules: Rc<Rules>) -> Result<Self> {
        Ok(Self {
            records: Records::open(path, &rules.dialect.syntax)?,
            rules,
            rows: 0,
            skipped: Skipped::default(),
            folder: None,
            file: 0,
        })
    }

    pub fn path(&self) -> &Path {
        self.folder
            .as_ref()
            .map_or(&self.records.path, |it| &it.root)
    }

    /// Which of a folder's files the current row is in.
    pub fn file_number(&self) -> usize {
        self.file
    }

    pub fn classes_of_files(&self) -> impl Iterator<Item = &str> {
        self.folder
            .iter()
            .flat_map(|it| &it.files)
            .map(|(file, _)| &*file.cells[1])
    }

    pub fn file_path(&self) -> &Path {
        &self.records.path
    }

    /// In a folder, the current file's path within it.
    pub fn file_name(&self) -> Option<&str> {
        Some(&self.folder.as_ref()?.files[self.file].0.cells[0])
    }

    pub fn header(&self) -> &Header {
        self.folder
            .as_ref()
            .map_or(&self.rules.dialect.header, |it| &it.header)
    }

    pub fn decimal(&self) -> Decimal {
        self.rules.profile.decimal
    }

    pub fn markers(&self) -> &Markers {
        &self.rules.markers
    }

    /// Whether a serial monitor put the time before each line.
    pub fn has_stamps(&self) -> bool {
        self.rules.dialect.syntax.has_stamps
    }

    pub fn form(&self) -> Form {
        Form {
            delimiter: self.rules.dialect.syntax.delimiter,
            decimal: self.decimal(),
            has_header: self.header().is_written,
            width: self.rules.dialect.header.len(),
        }
    }

    /// Gives the columns of a file with no header the numbers that they had in training. It has
    /// all of that file's columns, or all but the `optional` ones.
    pub fn number_as(&mut self, training: Form, optional: &[&str]) -> Result<()> {
        let (path, width) = (self.path().display(), self.form().width);
        if width == training.width {
            return Ok(());
        }
        let shorter = match optional.len() {
            0 => String::new(),
            count => format!(
                ", or {} without the label",
                training.width.saturating_sub(count)
            ),
        };
        ensure!(
            width + optional.len() == training.width && self.folder.is_none(),
            "{path} has {width} columns and no header row to tell which they are; \
             it needs the {} of the training file{shorter}",
            training.width
        );
        let header = Header::numbered_around(width, optional);
        ensure!(
            self.rules.dialect.padded_width != training.width
                || header.names() == self.header().names(),
            "the rows of {path} end in an empty cell, so it is unclear whether they have the \
             label column; remove the last delimiter, or fill in that cell"
        );
        Rc::make_mut(&mut self.rules).dialect.header = header;
        Ok(())
    }

    /// Once some cells are known to be missing, it takes more for a word like `NA` to be a category.
    /// Gives whether that changes anything.
    pub fn expect_gaps(&mut self) -> bool {
        let mut changed = false;
        for content in &mut Rc::make_mut(&mut self.rules).profile.columns {
            changed |= content.real_words != content.surely_real_words;
            content.real_words = content.surely_real_words;
        }
        changed
    }

    /// Reads a column as it was read in training, whatever this file suggests.
    pub fn read_as(&mut self, position: usize, column: &Column) {
        let profile = &mut Rc::make_mut(&mut self.rules).profile;
        let (content, values) = (&mut profile.columns[position], column.values.iter());
        content.unit.clone_from(&column.unit);
        content.is_numeric = column.encoding == Encoding::Number
            || content.is_numeric && !values.clone().any(is_placeholder);
        let words = values.clone().filter_map(missing_word);
        content.real_words = words.fold(0, |bits, word| bits | 1 << word);
        if position == 0
            && matches!(profile.totals, TotalRows::Named)
            && values.clone().any(names_a_total)
        {
            profile.totals = TotalRows::Lines(Vec::new());
        }
    }

    pub fn is_numeric(&self, column: usize) -> bool {
        self.rules.profile.columns[column].is_numeric
    }

    /// What the column's numbers have before or after them.
    pub fn unit(&self, column: usize) -> &str {
        &self.rules.profile.columns[column].unit
    }

    pub fn line(&self) -> u64 {
        self.records.line()
    }

    /// Whether the file ends with this cell of the current row, with no line break after it.
    pub fn may_end_in(&self, column: usize) -> bool {
        self.records.ends_abruptly() && self.records.record.len() == column + 1
    }

    /// Moves to the next row of data; false at the end.
    pub fn advance(&mut self) -> Result<bool> {
        while !self.advance_in_file()? {
            if self
                .folder
                .as_ref()
                .is_none_or(|it| self.file + 1 == it.files.len())
            {
                return Ok(false);
            }
            let skipped = std::mem::take(&mut self.skipped);
            *self = Self {
                skipped,
                ..self.at_file(self.file + 1)?
            };
        }
        Ok(true)
    }

    fn advance_in_file(&mut self) -> Result<bool> {
        while self.records.advance()? {
            let line = self.line();
            if line <= self.rules.dialect.preamble {
                continue;
            }
            let Some(reason) = self.reason_to_skip()? else {
                self.rows += 1;
                return Ok(true);
            };
            let (count, first) = &mut self.skipped.0[reason as usize];
            (*count, *first) = (*count + 1, if *count == 0 { line } else { *first });
        }
        Ok(false)
    }

    fn reason_to_skip(&self) -> Result<Option<Reason>> {
        let Rules {
            dialect,
            profile,
            least_cells,
            is_first_edition,
            has_prose,
            ..
        } = &*self.rules;
        let (record, header, line) = (&self.records.record, &dialect.header, self.line());
        let is_total = match &profile.totals {
            TotalRows::Lines(lines) => lines.binary_search(&line).is_ok(),
            TotalRows::Named => names_a_total(self.cell(0)),
        };
        if is_total && !has_prose {
            return Ok(Some(Reason::Total));
        }
        let is_short = record.len() < *least_cells;
        if !is_first_edition && (!has_prose || is_short) {
            let ends_short =
                is_short && self.records.ends_abruptly() && self.rows >= LastCells::LEAST_ROWS;
            if ends_short || profile.cut_line == Some(line) {
                return Ok(Some(Reason::Cut));
            }
            self.refuse_swallowed_rows()?;
            match Aside::of(record, dialect) {
                Some(Aside::Comment) => return Ok(Some(Reason::Comment)),
                Some(Aside::Note) => return Ok(Some(Reason::Note)),
                None => {}
            }
        }
        let mut spare = header.len()..record.len();
        ensure!(
            !is_short && spare.all(|column| trim(&record[column]).is_empty()),
            "{}, line {line}: this row has {} cells, but the table has {least_cells} columns; \
             it starts with {}",
            self.records.path.display(),
            record.len(),
            quoted(self.cell(0))
        );
        // Files that were joined repeat their header.
        let is_name = |column: usize| self.cell(column) == &header.names()[column];
        let is_header =
            header.is_written && (0..header.len()).all(is_name) && !is_number(self.cell(0));
        let is_units = dialect
            .units
            .iter()
            .any(|row| row.cells.iter().eq(record.iter().map(trim)));
        Ok((is_header || is_units).then_some(Reason::Header))
    }

    fn refuse_swallowed_rows(&self) -> Result<()> {
        let Records { record, .. } = &self.records;
        if self.records.may_span_lines()
            && record.as_slice().contains('\n')
            && let Some(column) =
                swallowing_column(record, &self.rules.dialect, self.records.delimiter())
        {
            let breaks = record.as_slice().matches('\n').count() as u64;
            bail!(
                "{}, line {}, column {}: a stray quote opens a cell that swallows the rows up to \
                 line {}; remove it, or put the cell in quotes and double the one within",
                self.records.path.display(),
                self.line() - breaks,
                quoted(&self.header().names()[column]),
                self.line()
            );
        }
        Ok(())
    }

    /// Says which lines have been skipped so far.
    pub fn report_skipped(&self) {
        let name = self.path().display();
        let [comments, totals, notes, headers, cut] = self.skipped.0;
        for (what, (count, line)) in [("comment lines", comments), ("rows of totals", totals)] {
            if count > 0 {
                tracing::info!("{name}: {what} skipped: {count}, from line {line} on");
            }
        }
        if let (count @ 1.., line) = notes {
            tracing::warn!("{name}: lines skipped as mere text: {count}, from line {line} on");
        }
        if let (count @ 1.., _) = headers {
            tracing::warn!(
                "{name}: rows skipped as repeats of the header: {count}; \
                 if the first row is data, write `header = false`"
            );
        }
        if let (1.., line) = cut {
            tracing::warn!(
                "{name}: line {line} is skipped, since the file ends in the middle of it; \
                 if it is whole, add a line break"
            );
        }
    }

    #[inline]
    pub fn cell(&self, column: usize) -> &str {
        if let Some(folder) = &self.folder
            && let Some(added) = column.checked_sub(self.rules.dialect.header.len())
        {
            return &folder.files[self.file].0.cells[added];
        }
        self.records.record.get(column).map_or("", trim)
    }

    /// The cell, unless it is missing.
    #[inline]
    pub fn value(&self, column: usize) -> Option<&str> {
        let (
            cell,
            Rules {
                profile, markers, ..
            },
        ) = (self.cell(column), &*self.rules);
        let content = &profile.columns[column];
        let is_real = || {
            missing_word(cell).is_some_and(|word| content.real_words >> word & 1 == 1)
                || markers.is_real(cell)
        };
        let is_gap = (is_missing(cell) || content.is_numeric && is_placeholder(cell)) && !is_real();
        (!is_gap && !markers.is_missing(cell, profile.decimal)).then_some(cell)
    }

    #[inline]
    pub fn number(&self, column: usize) -> Result<f64> {
        self.amount(column).ok_or_else(|| self.number_error(column))
    }

    /// The cell as a number that float32 can hold, if it is one.
    #[inline]
    pub fn amount(&self, column: usize) -> Option<f64> {
        let (cell, decimal) = (self.cell(column), self.decimal());
        let has_usual_unit =
            |amount: &Amount| amount.unit.is_empty() || amount.unit == self.unit(column);
        let with_unit = || Amount::split(cell).filter(has_usual_unit)?.value(decimal);
        let number = decimal.parse(cell).or_else(with_unit);
        number.filter(|&number| (number as f32).is_finite())
    }

    #[cold]
    fn number_error(&self, column: usize) -> Error {
        let cell = self.cell(column);
        let amount = Amount::split(cell).filter(|amount| is_number(amount.digits));
        let fault = match (amount, self.unit(column)) {
            _ if self.decimal().parse(cell).is_some() => {
                "is not a finite number that float32 can hold; if it stands for a missing \
                 cell, name it in `missing_values`"
                    .to_owned()
            }
            (Some(amount), usual) if amount.unit.is_empty() || amount.unit == usual => {
                "may hold a decimal mark or a thousands separator; write `decimal = point` or \
                 `decimal = comma`; a file with another delimiter than the training file \
                 may instead be saved as that was"
                    .to_owned()
            }
            (Some(_), "") => {
                "is not a number without a unit, as the rest of the column is".to_owned()
            }
            (Some(_), usual) => {
                format!("is not in {}, as the rest of the column is", quoted(usual))
            }
            (None, _) => "is not a number, as the rest of the column is; correct it, name it in \
                 `missing_values`, or name the column in `categories` or `ignore`"
                .to_owned(),
        };
        self.error(column, format!("{} {fault}", quoted(cell)))
    }

    /// An error at a cell of the current row.
    pub fn error(&self, column: usize, message: impl Display) -> Error {
        let name = quoted(&self.header().names()[column]);
        anyhow!(
            "{}, line {}, column {name}: {message}",
            self.records.path.display(),
            self.line()
        )
    }
}
