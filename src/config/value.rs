//! The types that a property can have, and how each is read and written.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::diagnostic::{Diagnostic, Span};

/// Above any real size, and low enough that the product of two cannot overflow.
const LARGEST_INTEGER: usize = i32::MAX as usize;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Bool,
    /// A whole number from 0.
    Count,
    /// A whole number from 1.
    Positive,
    /// A whole number in this inclusive range.
    Between(usize, usize),
    /// Any finite number.
    Number,
    NonNegative,
    AboveZero,
    /// From 0 up to, but not including, 1.
    Fraction,
    /// From 0 to 1.
    Probability,
    /// Kept as written.
    Text,
    /// One of these words, in any letter case. It is read as listed.
    Choice(&'static [&'static str]),
    /// Relative to the file that holds it.
    Path,
    /// A `Path` that is also looked for in the working directory, as NNTrainer does for data.
    DataPath,
    /// A number of bytes, such as `150MB`.
    Bytes,
    /// `h,w`, or one number for both.
    Pair,
    /// `C:H:W`, right-aligned, after an optional batch size.
    Shape,
    /// `layer` or `layer(index)`.
    Connection,
    /// Separated by commas. Read as a `Vec`, which is empty if the key is not set.
    List(&'static Kind),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Bool(bool),
    Integer(u64),
    Number(f64),
    Text(String),
    Path(PathBuf),
    Shape([usize; 3]),
    Connection(Connection),
    List(Vec<Value>),
}

/// One output of a layer or, in a few keys, one input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Connection {
    /// In lower case.
    pub layer: String,
    pub index: usize,
}

impl Kind {
    /// Kinds of one form are read as the same Rust types; see `FromValue::FORM`.
    pub const fn form(self) -> u8 {
        match self {
            Kind::Bool => b'b',
            Kind::Count | Kind::Positive | Kind::Between(..) | Kind::Bytes => b'i',
            Kind::Number
            | Kind::NonNegative
            | Kind::AboveZero
            | Kind::Fraction
            | Kind::Probability => b'f',
            Kind::Text | Kind::Choice(_) => b't',
            Kind::Path | Kind::DataPath => b'p',
            Kind::Pair => b'w',
            Kind::Shape => b's',
            Kind::Connection => b'c',
            Kind::List(item) => item.form().to_ascii_uppercase(),
        }
    }

    pub fn parse(self, text: &str, span: &Span) -> Result<Value, Diagnostic> {
        if let Kind::List(item) = self {
            let items = text.split(',').map(|part| item.parse(part.trim(), span));
            return items.collect::<Result<_, _>>().map(Value::List);
        }
        self.parse_one(text, span).ok_or_else(|| {
            let error = Diagnostic::new(&span.find(text), format!("expected {self}, not `{text}`"));
            match self {
                Kind::Choice(words) => error.suggest(text, words.iter().copied()),
                Kind::Count | Kind::Positive | Kind::Pair | Kind::Shape
                    if text.split([',', ':']).any(|part| {
                        part.trim()
                            .parse()
                            .is_ok_and(|n: f64| n > LARGEST_INTEGER as f64)
                    }) =>
                {
                    error.help(format!("that is too large: the limit is {LARGEST_INTEGER}"))
                }
                _ => error,
            }
        })
    }

    fn parse_one(self, text: &str, span: &Span) -> Option<Value> {
        // NNTrainer drops spaces and brackets, so that `[3, 3]` is a pair.
        let bare = text.replace([' ', '[', ']'], "").to_lowercase();
        let digits = text.trim_matches([' ', '[', ']']);
        let integer = |low, high| Some(Value::Integer(parse_integer(digits, low, high)? as u64));
        let number = |allowed: fn(f64) -> bool| {
            let value: f64 = digits.parse().ok()?;
            ((value as f32).is_finite() && allowed(value)).then_some(Value::Number(value))
        };
        let sizes = |separator| -> Option<Vec<usize>> {
            let parts = digits.split(separator);
            parts
                .map(|p| parse_integer(p, 1, LARGEST_INTEGER))
                .collect()
        };
        match self {
            Kind::Bool => bare.parse().ok().map(Value::Bool),
            Kind::Count => integer(0, LARGEST_INTEGER),
            Kind::Positive => integer(1, LARGEST_INTEGER),
            Kind::Between(low, high) => integer(low, high),
            Kind::Number => number(|_| true),
            Kind::NonNegative => number(|value| value >= 0.0),
            Kind::AboveZero => number(|value| value > 0.0),
            Kind::Fraction => number(|value| (0.0..1.0).contains(&(value as f32))),
            Kind::Probability => number(|value| (0.0..=1.0).contains(&value)),
            Kind::Text => Some(Value::Text(text.to_owned())),
            Kind::Choice(words) => {
                let word = words.iter().find(|word| word.eq_ignore_ascii_case(&bare))?;
                Some(Value::Text((*word).to_owned()))
            }
            Kind::Path => Some(Value::Path(beside(span, text))),
            Kind::DataPath => Some(Value::Path(find_data(span, text))),
            Kind::Bytes => parse_size(text).ok().map(Value::Integer),
            Kind::Pair => match sizes(',')?[..] {
                [both] => Some([both, both]),
                [height, width] => Some([height, width]),
                _ => None,
            }
            .map(|pair| Value::List(pair.map(|n| Value::Integer(n as u64)).into())),
            Kind::Shape => match sizes(':')?[..] {
                [w] => Some([1, 1, w]),
                [h, w] => Some([1, h, w]),
                [c, h, w] | [_, c, h, w] => Some([c, h, w]),
                _ => None,
            }
            .map(Value::Shape),
            Kind::Connection => parse_connection(&bare).map(Value::Connection),
            Kind::List(_) => None,
        }
    }
}

fn parse_integer(text: &str, low: usize, high: usize) -> Option<usize> {
    let value: f64 = text.trim().parse().ok()?;
    let fits = value.fract() == 0.0 && (low as f64..=high as f64).contains(&value);
    fits.then_some(value as usize)
}

fn parse_connection(text: &str) -> Option<Connection> {
    let (layer, index) = match text.strip_suffix(')') {
        Some(rest) => rest.split_once('(')?,
        None => (text, "0"),
    };
    let index = parse_integer(index, 0, LARGEST_INTEGER)?;
    let layer = layer.to_owned();
    (!layer.is_empty()).then_some(Connection { layer, index })
}

fn beside(span: &Span, text: &str) -> PathBuf {
    span.folder().join(text)
}

fn find_data(span: &Span, text: &str) -> PathBuf {
    let path = beside(span, text);
    if path.exists() || !Path::new(text).exists() {
        return path;
    }
    tracing::warn!(
        "{span}: {text} is not beside this file; using the one in the working directory"
    );
    text.into()
}

/// Reads `150MB`, `1.5G` or a plain count of bytes. K, M and G are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_lowercase();
    let digits = lower.trim_end_matches(char::is_alphabetic);
    let shift = match &lower[digits.len()..] {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" => Some(20),
        "g" | "gb" | "gib" => Some(30),
        _ => None,
    };
    let bytes = shift.zip(digits.trim().parse::<f64>().ok());
    let bytes = bytes.map(|(shift, number)| number * f64::from(1 << shift));
    let bytes = bytes.filter(|&bytes| bytes >= 1.0 && bytes.is_finite());
    let expected = || format!("expected {}", Kind::Bytes);
    bytes.map(|bytes| bytes as u64).ok_or_else(expected)
}

/// What a value of this kind looks like, for errors and the reference.
impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Kind::Bool => "true or false",
            Kind::Count => "a whole number from 0",
            Kind::Positive => "a whole number from 1",
            Kind::Between(low, high) => return write!(f, "a whole number from {low} to {high}"),
            Kind::Number => "a number",
            Kind::NonNegative => "a number from 0",
            Kind::AboveZero => "a number above 0",
            Kind::Fraction => "a number from 0 to below 1",
            Kind::Probability => "a number from 0 to 1",
            Kind::Text => "text",
            Kind::Choice(words) => return write!(f, "one of {}", words.join(", ")),
            Kind::Path | Kind::DataPath => "a path",
            Kind::Bytes => "a size such as 150MB",
            Kind::Pair => "a positive height,width or one number for both",
            Kind::Shape => "a shape of positive sizes such as 3:32:32",
            Kind::Connection => "a layer's name, or name(index)",
            Kind::List(item) => return write!(f, "a list, each {item}"),
        };
        f.write_str(text)
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.index {
            0 => f.write_str(&self.layer),
            index => write!(f, "{}({index})", self.layer),
        }
    }
}

/// The value as an INI file would spell it, before quoting.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Bool(value) => value.fmt(f),
            Value::Integer(value) => value.fmt(f),
            Value::Number(value) => value.fmt(f),
            Value::Text(text) => text.fmt(f),
            Value::Path(path) => path.display().fmt(f),
            Value::Shape([c, h, w]) => write!(f, "{c}:{h}:{w}"),
            Value::Connection(connection) => connection.fmt(f),
            Value::List(items) => {
                let items: Vec<_> = items.iter().map(Value::to_string).collect();
                items.join(", ").fmt(f)
            }
        }
    }
}

/// A Rust type that a property can be read as. `Option<T>` is for keys that may be unset.
pub trait FromValue<'a>: Sized {
    const FORM: u8;
    const MAY_BE_UNSET: bool = false;

    fn from_value(value: &'a Value) -> Option<Self>;

    fn when_unset() -> Option<Self> {
        None
    }
}

macro_rules! from_value {
    ($type:ty, $kind:ident, $pattern:pat => $result:expr) => {
        impl<'a> FromValue<'a> for $type {
            const FORM: u8 = Kind::$kind.form();

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $pattern => $result,
                    _ => None,
                }
            }
        }
    };
}

from_value!(bool, Bool, Value::Bool(value) => Some(*value));
from_value!(u64, Bytes, Value::Integer(value) => Some(*value));
from_value!(usize, Count, Value::Integer(value) => usize::try_from(*value).ok());
from_value!(f64, Number, Value::Number(value) => Some(*value));
from_value!(f32, Number, Value::Number(value) => Some(*value as f32));
from_value!(&'a str, Text, Value::Text(text) => Some(text));
from_value!(&'a Path, Path, Value::Path(path) => Some(path));
from_value!([usize; 2], Pair, list @ Value::List(_) => Vec::from_value(list)?.try_into().ok());
from_value!([usize; 3], Shape, Value::Shape(shape) => Some(*shape));
from_value!(Connection, Connection, Value::Connection(connection) => Some(connection.clone()));

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const FORM: u8 = T::FORM.to_ascii_uppercase();
    const MAY_BE_UNSET: bool = true;

    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::List(items) => items.iter().map(T::from_value).collect(),
            _ => None,
        }
    }

    fn when_unset() -> Option<Self> {
        Some(Vec::new())
    }
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Option<T> {
    const FORM: u8 = T::FORM;
    const MAY_BE_UNSET: bool = true;

    fn from_value(value: &'a Value) -> Option<Self> {
        T::from_value(value).map(Some)
    }

    fn when_unset() -> Option<Self> {
        Some(None)
    }
}
