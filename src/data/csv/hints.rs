//! What the keys and the training file tell of a file before it is read.

use anyhow::{Context, Error, Result, bail};
use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};

use super::cell::{Decimal, is_number};
use super::schema::{Form, Schema};
use super::totals::names_a_summary;
use crate::config::{Key, Properties, Word};
use crate::data::Fitted;
use crate::data::keys::CSV;

/// At a tie the earlier wins: commas between semicolons are decimal commas.
pub const DELIMITERS: [(&str, u8); 5] = [
    ("tab", b'\t'),
    ("semicolon", b';'),
    ("pipe", b'|'),
    ("comma", b','),
    ("space", b' '),
];

/// That many are enough to tell a header by.
const ENOUGH_NAMES: usize = 16;

#[derive(Clone, Default)]
pub struct Hints {
    pub sheet: Option<std::sync::Arc<str>>,
    pub encoding: Option<&'static Encoding>,
    pub delimiter: Option<u8>,
    pub decimal: Option<Decimal>,
    /// For a file that does not show its own.
    pub usual_decimal: Option<Decimal>,
    pub training_form: Option<Form>,
    pub header: Option<bool>,
    /// Columns that the header is expected to name.
    pub names: Vec<String>,
    pub markers: Markers,
    /// Categories such as `Total`, which do not start a row of totals.
    pub categories: Vec<String>,
    /// Whether to read as a schema of edition 0 was read.
    pub is_first_edition: bool,
    /// A row to predict from is wanted even if it may be cut short.
    pub keeps_last_row: bool,
    /// Cells hold sentences, which may start as a comment or a row of totals does.
    pub has_prose: bool,
}

impl Hints {
    pub fn of_keys(keys: &Properties) -> Result<Self> {
        let named = |&(name, _): &(&str, u8)| keys.get(CSV.delimiter) == Some(name);
        let mark = |name| match name {
            "comma" => Decimal::Comma,
            _ => Decimal::Point,
        };
        let encoding = keys.get(CSV.encoding).map(encoding_named);
        let encoding = encoding.transpose();
        let mut hints = Self {
            encoding: encoding.map_err(|cause| keys.error(CSV.encoding, cause))?,
            delimiter: DELIMITERS.into_iter().find(named).map(|(_, byte)| byte),
            decimal: keys.get(CSV.decimal).map(mark),
            header: keys.get(CSV.header),
            sheet: keys.get(CSV.sheet).map(Into::into),
            markers: Markers {
                missing: marker_list(keys, CSV.missing_values)?,
                real: marker_list(keys, CSV.not_missing)?,
            },
            ..Self::default()
        };
        hints.expect(
            [keys.get(CSV.label), keys.get(CSV.columns)]
                .into_iter()
                .flatten(),
        );
        Ok(hints)
    }

    pub fn expect<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        let words = names.filter(|name| !is_number(name)).map(str::to_owned);
        self.names
            .extend(words.take(ENOUGH_NAMES - self.names.len()));
    }

    /// Takes from the training file what is still open.
    pub fn follow(&mut self, schema: &Schema) {
        self.is_first_edition = schema.edition == 0;
        self.usual_decimal = schema.decimal;
        self.training_form = schema.form;
        if schema.form.is_some_and(|form| !form.has_header) {
            self.header.get_or_insert(false);
        }
        self.expect(schema.features.iter().map(|column| &*column.name));
        let usual = || encoding_named(schema.text_encoding.as_ref()?).ok();
        self.encoding = self.encoding.or_else(usual);
        for (own, usual) in [
            (&mut self.markers.missing, &schema.markers.missing),
            (&mut self.markers.real, &schema.markers.real),
        ] {
            if own.is_empty() {
                own.clone_from(usual);
            }
        }
        let columns = schema.features.iter().chain(&schema.labels);
        let values = columns.flat_map(|column| column.values.iter());
        let totals = values.filter(|value| names_a_summary(value));
        self.categories = totals.map(str::to_lowercase).collect();
    }

    /// UTF-8 needs no decoder, which would hide its errors.
    pub fn decoder(&self) -> Option<&'static Encoding> {
        self.encoding.filter(|&encoding| encoding != UTF_8)
    }
}

impl Fitted {
    /// For tables to predict from, if they are not in the training file's encoding.
    pub fn read_tables_in(&mut self, encoding: Option<&str>) -> Result<()> {
        if let Some(encoding) = encoding {
            encoding_named(encoding).map_err(Error::msg)?;
            if let Some(text) = &mut self.text {
                text.encoding = Some(encoding.to_owned());
                return Ok(());
            }
            let schema = self.table.as_mut();
            let schema = schema.context("--encoding is for a model that was trained on a table")?;
            schema.text_encoding = Some(encoding.to_owned());
        }
        Ok(())
    }
}

pub fn encoding_named(name: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label_no_replacement(name.as_bytes()).ok_or_else(|| {
        format!(
            "`{name}` is not a known encoding; some are utf-8, windows-1252, windows-1251, \
             iso-8859-2, macintosh, shift_jis, gbk and utf-16le"
        )
    })
}

/// The user's word on what stands for a missing cell.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Markers {
    /// The key `missing_values`.
    pub missing: Vec<String>,
    /// The key `not_missing`.
    pub real: Vec<String>,
}

impl Markers {
    /// Numbers match by value.
    #[inline]
    pub fn is_missing(&self, cell: &str, decimal: Decimal) -> bool {
        let is_equal = |number: f64| decimal.parse(cell) == Some(number);
        let matches = |marker: &String| marker == cell || marker.parse().is_ok_and(is_equal);
        self.missing.iter().any(matches)
    }

    pub fn is_real(&self, cell: &str) -> bool {
        self.real.iter().any(|value| value == cell)
    }
}

fn marker_list(keys: &Properties, key: &Key<Option<Word>>) -> Result<Vec<String>> {
    let text = keys.get(key).unwrap_or_default();
    let is_unclear = |bytes: &[u8]| matches!(bytes, [b'0'..=b'9', b',', b'0'..=b'9']);
    if text.as_bytes().windows(3).any(is_unclear) {
        let error = keys.error(key, format!("`{text}` could be one number or two"));
        bail!(error.help("write decimals with a point, and a space after a comma between values"));
    }
    let markers = text.split(',').map(str::trim).filter(|it| !it.is_empty());
    Ok(markers.map(str::to_owned).collect())
}
