//! Ops, graphs of them, a builder that checks shapes, and a plain evaluator that defines each op.

mod big_ops;
mod builder;
mod evaluate;
mod graph;
mod op;
mod print;
mod random;
mod shape;
mod verify;

pub use big_ops::{Projection, decomposed};
pub use builder::Builder;
#[cfg(test)]
pub use evaluate::evaluate;
pub use graph::{Graph, Id, Node, Scoring};
pub use op::{
    Binary, Constant, Element, Knob, Op, ParamRef, Part, Pooling, Reduction, Resize, Scalar, Unary,
    Window, to_integer,
};
pub use random::RandomStream;
pub use shape::{element_count, inverse};
