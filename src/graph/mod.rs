//! Gradients, updates and the rewrites that any engine wants. It knows no processor.

mod attention_tiles;
mod autodiff;
mod coupling;
mod decompose;
mod derivatives;
mod descent;
mod frozen_front;
mod fuse;
mod reassociate;
mod recompute;
mod touched_rows;
mod watch;

pub use attention_tiles::Tiles;
pub use coupling::{Samples, couples_samples, samples_in};
pub use decompose::{Looping, to_differentiable_ops, to_kernel_ops};
pub use descent::Descent;
pub use frozen_front::FrozenFront;
pub use fuse::{Chain, Fusion, FusionLimits, Unit, fuse, is_product, roots};
pub use recompute::{Segments, recompute};
pub use watch::{GRAPH_STAGES, Listing, Watch};
