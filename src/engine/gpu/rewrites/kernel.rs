//! What a step of the GPU can be.

use super::product::Product;
use super::sums::Sums;
use crate::ir::{Pooling, Window};
use crate::program::{self, Access, Gather, Map, Stash, View, Work};

pub type Program = program::Program<Kernel>;
pub type Emitter<'a> = program::Emitter<'a, Kernel>;
pub type Step = program::Step<Kernel>;

pub enum Kernel {
    /// It has reductions only until they become `Sums`.
    Map(Map),
    Sums(Sums),
    Product(Box<Product>),
    Pool(Pool),
    Spread(Spread),
    /// With updates, it adds them to what `out` holds already.
    Gather(Gather),
    Stash(Stash),
    /// Lets no weight change unless the value is finite.
    Check(View),
    CheckIndices(Indices),
    /// No shader: the values go through the host.
    Exchange(View),
}

pub struct Pool {
    pub kind: Pooling,
    pub window: Window,
    pub image: View,
    /// In place of each maximum, `out` gets the number of its pixel.
    pub gives_winners: bool,
    pub out: View,
}

/// The gradient of a pooled image.
pub struct Spread {
    pub window: Window,
    pub gradient: View,
    /// Those of a maximum. Without them, it is of an average.
    pub winners: Option<View>,
    pub out: View,
}

/// Contiguous integers, which must be below `limit`.
pub struct Indices {
    pub values: View,
    pub limit: usize,
    pub per_sample: usize,
}

impl Work for Kernel {
    fn views(&mut self) -> Vec<(&mut View, Access)> {
        match self {
            Kernel::Map(map) | Kernel::Sums(Sums { map, .. }) => map.views(),
            Kernel::Product(product) => {
                let Product {
                    a,
                    b,
                    out,
                    epilogue,
                    ..
                } = &mut **product;
                let mut views = vec![
                    (&mut a.view, Access::READ),
                    (&mut b.view, Access::READ),
                    (&mut out.view, Access::ALIGNED_WRITE),
                ];
                views.extend(epilogue.views());
                views
            }
            Kernel::Pool(Pool { image, out, .. }) => {
                vec![(image, Access::READ), (out, Access::WRITE)]
            }
            Kernel::Spread(Spread {
                gradient,
                winners,
                out,
                ..
            }) => {
                let reads = [gradient].into_iter().chain(winners);
                reads
                    .map(|view| (view, Access::READ))
                    .chain([(out, Access::WRITE)])
                    .collect()
            }
            Kernel::Gather(Gather {
                data,
                indices,
                updates,
                out,
                ..
            }) => {
                let reads = [data, indices].into_iter().chain(updates);
                reads
                    .map(|view| (view, Access::READ))
                    .chain([(out, Access::WRITE)])
                    .collect()
            }
            Kernel::Stash(stash) => stash.views(),
            Kernel::Check(values) | Kernel::CheckIndices(Indices { values, .. }) => {
                vec![(values, Access::READ)]
            }
            Kernel::Exchange(values) => vec![(values, Access::WRITE)],
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Kernel::Map(map) if map.formulas.is_empty() => "copy",
            Kernel::Map(_) => "pointwise",
            Kernel::Sums(_) => "sums",
            Kernel::Product(_) => "product",
            Kernel::Pool(_) | Kernel::Spread(_) => "pool",
            Kernel::Gather(_) => "gather",
            Kernel::Stash(_) => "stash",
            Kernel::Check(_) | Kernel::CheckIndices(_) => "check",
            Kernel::Exchange(_) => "exchange",
        }
    }

    fn of_map(map: Map) -> Self {
        Kernel::Map(map)
    }

    fn of_stash(stash: Stash) -> Self {
        Kernel::Stash(stash)
    }

    /// Every shader decodes a weight as it reads it.
    fn of_expansion(encoded: View, out: View) -> Self {
        Kernel::Map(Map::copy(&encoded, &out))
    }

    fn of_check(value: View) -> Self {
        Kernel::Check(value)
    }

    fn of_exchange(values: View) -> Self {
        Kernel::Exchange(values)
    }

    fn as_map(&self) -> Option<&Map> {
        match self {
            Kernel::Map(map) => Some(map),
            _ => None,
        }
    }

    /// Indices are checked in the forward pass, so the check of the loss follows theirs.
    fn is_check(&self) -> bool {
        matches!(self, Kernel::Check(_))
    }

    fn body(&mut self) -> Option<&mut Program> {
        None
    }
}

impl Kernel {
    /// The most that it counts through.
    pub fn elements(&mut self) -> usize {
        match self {
            // The views of its results may have an axis of parts besides.
            Kernel::Sums(sums) => sums.count * sums.terms,
            other => other
                .views()
                .iter()
                .map(|(view, _)| view.size())
                .fold(0, usize::max),
        }
    }

    /// With a multiply-add as two, and any pointwise function as one.
    pub fn flops(&self) -> u64 {
        let operations = |map: &Map| (map.formulas.len() + map.reductions.len()) as u64;
        match self {
            Kernel::Map(map) => operations(map) * map.shape().iter().product::<usize>() as u64,
            Kernel::Sums(sums) => operations(&sums.map) * (sums.count * sums.terms) as u64,
            Kernel::Product(product) => product.flops(),
            _ => 0,
        }
    }
}
