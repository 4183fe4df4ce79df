//! INI text as sections that remember their lines, `--set`, and typed properties.

mod key;
mod overrides;
mod property;
mod reader;
mod section;
mod value;

pub(crate) use key::keys;
pub use key::{FilePath, Key, Property, Table, Unset, Word};
pub use overrides::{Override, Remembered};
pub use property::Properties;
pub use reader::{as_value, read_sections, sections_of_lines};
pub use section::{Entry, Section};
pub use value::{Connection, FromValue, Kind, Value, parse_size};
