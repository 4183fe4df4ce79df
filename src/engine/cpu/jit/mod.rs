//! Makes machine code for loops whose sizes and strides are all known.

mod nest;
mod routine;

pub use nest::{Axis, Nest, Number, Point, Region, Routines, Term, Values, panel_width};
pub use routine::{Entry, Library, Primitive, Processor};
