//! Each step as the text of a shader.

mod checks;
mod encoded;
mod gather;
mod map;
mod pool;
mod product;
mod shader;
mod stash;
mod sums;

use super::heaps::Places;
use super::limits::Limits;
use super::rewrites::Kernel;
use crate::program::Map;
use shader::Shader;

pub use shader::{Launch, TABLE_WORDS};

/// The functions that any shader may call. They come before its text.
pub const FUNCTIONS: &str = include_str!("functions.wgsl");

/// No step is cut into more.
const MOST_LAUNCHES: usize = 256;

/// `None` if the step touches more pages than the device can bind.
pub fn launches(
    kernel: &Kernel,
    layer: usize,
    places: &mut Places,
    limits: &Limits,
) -> Option<Vec<Launch>> {
    let mut shader = Shader::new(places, limits);
    match kernel {
        Kernel::Map(map) => return in_slices(map, 0, places, limits),
        Kernel::Sums(sums) => sums::write(&mut shader, sums),
        Kernel::Product(product) => product::write(&mut shader, product),
        Kernel::Pool(pool) => pool::write(&mut shader, pool),
        Kernel::Spread(spread) => pool::write_gradient(&mut shader, spread),
        Kernel::Gather(gather) => gather::write(&mut shader, gather),
        Kernel::Stash(stash) => stash::write(&mut shader, stash),
        Kernel::Check(value) => checks::write_finite(&mut shader, value),
        Kernel::CheckIndices(indices) => checks::write_indices(&mut shader, indices, layer),
        Kernel::Exchange(_) => return Some(Vec::new()),
    }
    shader.finish().map(|launch| vec![launch])
}

/// Halves a step over large tensors until each slice of it fits. `first` counts the elements before it.
fn in_slices(map: &Map, first: usize, places: &mut Places, limits: &Limits) -> Option<Vec<Launch>> {
    let mut shader = Shader::new(places, limits);
    map::write(&mut shader, map, first);
    if let Some(launch) = shader.finish() {
        return Some(vec![launch]);
    }
    let (shape, mut launches) = (map.shape(), Vec::new());
    let axis = shape.iter().position(|&size| size > 1)?;
    let (middle, inner) = (shape[axis] / 2, shape[axis + 1..].iter().product::<usize>());
    for (start, count) in [(0, middle), (middle, shape[axis] - middle)] {
        let mut slice = map.clone();
        for view in slice
            .operands
            .iter_mut()
            .chain(slice.stores.iter_mut().map(|(_, view)| view))
        {
            *view = view.sliced(axis, start, 1, count);
        }
        launches.extend(in_slices(&slice, first + start * inner, places, limits)?);
    }
    (launches.len() <= MOST_LAUNCHES).then_some(launches)
}
