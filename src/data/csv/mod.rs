//! `type = csv`: tables of numbers and text, and sensor logs.
//!
//! `sheet` gives rows of cells, `survey` counts what the columns hold, `fit` makes a `Schema` of
//! that, and `encode` writes the rows as floats to the spool that a `Table` reads.

mod axes;
mod cell;
mod describe;
mod dialect;
mod encode;
mod fit;
mod header;
mod labels;
mod records;
mod schema;
mod sheet;
mod survey;
mod table;
mod time;

pub use dialect::Hints;
pub use schema::Schema;
pub use sheet::Sheet;
pub use survey::{ColumnSurvey, survey};
pub use table::Table;
