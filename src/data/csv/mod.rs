//! `type = csv`: tables of numbers and text, and sensor logs.
//!
//! `dialect` looks at a file's first rows and `profile` at all of them, so that `sheet` can give
//! rows of cells. `survey` counts the columns' values, `fit` makes a `Schema` of that, and `encode`
//! writes the rows as floats to the spool that a `Table` reads.

mod asides;
mod axes;
mod carry;
mod cell;
mod coder;
mod cutter;
mod dates;
mod describe;
mod dialect;
mod encode;
mod fit;
mod folder;
mod foreign;
mod header;
mod heading;
mod hints;
mod labels;
mod list;
mod names;
mod packed;
mod profile;
mod records;
mod schema;
mod sheet;
mod survey;
mod table;
mod text;
mod time;
mod totals;
mod unit;

pub use dates::DATE_PARTS;
pub use fit::select;
pub use folder::{CLASS_COLUMN, FILE_COLUMN, holds_logs, is_log_file};
pub use header::fold_name;
pub use hints::{Hints, encoding_named};
pub use labels::normal_value;
pub use list::{List, ListForm, file_column, tags_of};
pub use packed::is_packed;
pub use schema::Schema;
pub use sheet::Sheet;
pub use survey::{ColumnSurvey, survey};
pub use table::Table;
pub use time::{Clock, Pace, Stamp};
