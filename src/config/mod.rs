//! INI text as sections that remember their lines, `--set`, and typed properties.

mod overrides;
mod property;
mod reader;
mod section;
mod value;

pub use overrides::{Override, Remembered};
pub use property::{Properties, Property, Table, Unset};
pub use reader::read_sections;
pub use section::{Entry, Section};
pub use value::{Connection, FromValue, Kind, Value, parse_size};
