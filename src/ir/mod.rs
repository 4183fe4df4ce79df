//! Ops, graphs of them, a builder that checks shapes, and a plain evaluator that defines each op.

mod graph;
mod op;

pub use graph::{Graph, Id, Node};
pub use op::{Binary, Constant, Op, ParamRef, Pooling, Reduction, Resize, Scalar, Unary, Window};
