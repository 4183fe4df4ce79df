//! Gradients, updates and the rewrites that any engine wants. It knows no processor.

mod autodiff;
mod coupling;
mod decompose;
mod derivatives;
mod descent;
mod frozen_front;
mod fuse;
mod reassociate;
mod recompute;
mod watch;

pub use coupling::{Samples, couples_samples, samples_in};
pub use decompose::{to_differentiable_ops, to_kernel_ops};
pub use descent::Descent;
pub use frozen_front::FrozenFront;
pub use fuse::{Chain, Fusion, FusionLimits, Unit, fuse, is_product, roots};
pub use recompute::{Segments, recompute};
pub use watch::{GRAPH_STAGES, Listing, Watch};
