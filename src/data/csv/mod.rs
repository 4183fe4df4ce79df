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
mod describe;
mod dialect;
mod encode;
mod fit;
mod foreign;
mod header;
mod heading;
mod hints;
mod labels;
mod names;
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

pub use fit::select;
pub use header::fold_name;
pub use hints::{Hints, encoding_named};
pub use schema::Schema;
pub use sheet::Sheet;
pub use survey::{ColumnSurvey, survey};
pub use table::Table;
pub use time::Stamp;
