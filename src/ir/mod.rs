//! Ops, graphs of them, a builder that checks shapes, and a plain evaluator that defines each op.

mod attention;
mod big_ops;
mod builder;
mod calls;
mod evaluate;
mod graph;
mod loop_forms;
mod loops;
mod op;
mod print;
mod random;
mod roll;
mod shape;
mod verify;

pub use attention::{Attention, Dropout, OUT_OF_SIGHT};
pub use big_ops::{Projection, decomposed};
pub use builder::Builder;
#[cfg(test)]
pub use evaluate::evaluate;
pub use graph::{Graph, Id, Node, Scoring};
pub use loops::{Loop, OpenLoop, Turns};
pub use op::{
    Binary, Constant, Element, Knob, Op, ParamRef, Part, Pooling, Reduction, Resize, Scalar, Unary,
    Window, to_integer,
};
pub use random::RandomStream;
pub use shape::{element_count, inverse};
