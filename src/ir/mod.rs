//! Ops, graphs of them, a builder that checks shapes, and a plain evaluator that defines each op.

mod builder;
mod evaluate;
mod graph;
mod op;
mod print;
mod random;
mod shape;

pub use builder::Builder;
#[cfg(test)]
pub use evaluate::evaluate;
pub use graph::{Graph, Id, Node};
pub use op::{Binary, Constant, Op, ParamRef, Pooling, Reduction, Resize, Scalar, Unary, Window};
pub use random::RandomStream;
pub use shape::element_count;
