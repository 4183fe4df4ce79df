//! The processes that train one model together, each on its share of every batch.

mod launcher;
mod mpi;
mod share;
mod world;

pub use share::Share;
pub use world::Ranks;
