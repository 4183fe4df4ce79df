//! Cuts one step into equal pieces along its outermost axis, which is usually the samples.

use std::mem::replace;

use super::contraction::pack;
use super::kernel::{Kernel, Pool, Product, Program, Winograd};
use super::partial_sums::divert;
use crate::engine::cpu::tuning::{
    FEWEST_PIECE_ROWS, LARGEST_CACHED_MATRIX, MAX_DEPTH, PIECE_PER_SHARED,
};
use crate::ir::{Binary, Reduction};
use crate::program::{Formula, Map, Stash, Storage, View, Work};

pub struct Pieces {
    /// Every view has gained a leading axis, from one piece to the next.
    pub kernel: Kernel,
    /// The step that packs what all the pieces multiply by.
    pub packing: Option<Kernel>,
    /// The steps that join what each piece has summed.
    pub totals: Vec<Kernel>,
}

/// `None` if the step cannot be cut so, or would repeat too much in every piece.
pub fn cut(program: &mut Program, kernel: &Kernel, count: usize) -> Option<Pieces> {
    let mut kernel = kernel.clone();
    let mut cutter = Cutter {
        program,
        count,
        totals: Vec::new(),
        packing: None,
    };
    match &mut kernel {
        Kernel::Map(map) => cutter.map(map)?,
        Kernel::Product(product) => cutter.product(product)?,
        Kernel::Winograd(winograd) => cutter.winograd(winograd)?,
        Kernel::Pool(Pool {
            image,
            gradient,
            out,
            ..
        }) => cutter.along(0, [image, out].into_iter().chain(gradient))?,
        Kernel::Stash(Stash {
            floats,
            halves: Some(halves),
            ..
        }) if floats.size() == 2 * halves.size() => cutter.along(0, [floats, halves])?,
        _ => return None,
    }
    // Pieces differ only in their pointers, and neither of these is reached through one.
    let is_fixed = |view: &View| {
        let literal = cutter.program.buffers[view.buffer].literal(&view.first());
        cutter.is_quantized(view) || literal.is_some()
    };
    let moves_fixed = |(view, _): &(&mut View, _)| view.strides[0] != 0 && is_fixed(view);
    if kernel.views().iter().any(moves_fixed) {
        return None;
    }
    Some(Pieces {
        kernel,
        packing: cutter.packing,
        totals: cutter.totals.into_iter().map(Kernel::Map).collect(),
    })
}

/// The number of different elements, if the view is compact or overlaps itself as patches do.
pub fn extent(view: &View) -> usize {
    view.size().min(view.span().len())
}

struct Cutter<'a> {
    program: &'a mut Program,
    count: usize,
    packing: Option<Kernel>,
    totals: Vec<Map>,
}

impl Cutter<'_> {
    fn along<'v>(&self, axis: usize, views: impl IntoIterator<Item = &'v mut View>) -> Option<()> {
        views.into_iter().try_for_each(|view| {
            let size = view
                .shape
                .get(axis)
                .filter(|size| size.is_multiple_of(self.count))?
                / self.count;
            *view = view
                .sliced(axis, 0, 1, size)
                .repeated(self.count, size as isize * view.strides[axis]);
            Some(())
        })
    }

    fn share<'v>(&self, views: impl IntoIterator<Item = &'v mut View>) {
        views
            .into_iter()
            .for_each(|view| *view = view.repeated(self.count, 0));
    }

    fn repays(&self, shared: &View, cut: [&View; 2]) -> Option<()> {
        (PIECE_PER_SHARED * self.count * extent(shared) <= extent(cut[0]).max(extent(cut[1])))
            .then_some(())
    }

    fn is_quantized(&self, view: &View) -> bool {
        matches!(
            self.program.buffers[view.buffer].storage,
            Storage::Encoded(_)
        )
    }

    fn map(&mut self, map: &mut Map) -> Option<()> {
        // Random values are numbered from the start of their step.
        if map
            .formulas
            .iter()
            .any(|(formula, _)| matches!(formula, Formula::Random { .. }))
        {
            return None;
        }
        self.along(
            0,
            map.operands
                .iter_mut()
                .chain(map.stores.iter_mut().map(|(_, view)| view)),
        )?;
        for (_, kind, out) in &mut map.reductions {
            if *out.strides.first()? != 0 {
                self.along(0, [out])?;
                continue;
            }
            let kept = out.without_repeats();
            self.repays(&kept, [&View::whole(0, &out.shape); 2])
                .filter(|_| out.shape[0].is_multiple_of(self.count))?;
            let partial = self
                .program
                .allocate(&[&[self.count], &kept.shape[1..]].concat());
            let total = self.total(*kind, &partial, &kept);
            self.totals.push(total);
            let shape = replace(out, partial).shape;
            self.along(0, [&mut *out])?;
            *out = out.broadcast(&[&[self.count, shape[0] / self.count], &shape[1..]].concat());
        }
        Some(())
    }

    fn total(&mut self, kind: Reduction, partial: &View, out: &View) -> Map {
        let mut map = Map::default();
        let by = if kind == Reduction::Max {
            Binary::Max
        } else {
            Binary::Add
        };
        let mut total = map.combine_slices(by, partial);
        if kind == Reduction::Mean {
            let count = map.read(&self.program.constant(self.count as f32), &out.shape);
            total = map.compute(Formula::Binary(Binary::Div), &[total, count]);
        }
        map.stores.push((total, out.squeezed()));
        map
    }

    fn product(&mut self, product: &mut Product) -> Option<()> {
        let Product {
            a,
            b,
            out,
            epilogue,
            ..
        } = product;
        let (rows, depth) = (product.batch_axes, product.batch_axes + product.row_axes);
        let first_from = |axis: usize| (axis..a.shape.len()).find(|&axis| a.shape[axis] > 1);
        let (axis, deep_axis) = (first_from(0)?, first_from(depth));
        if axis < rows {
            self.along(axis, [a, b])?;
            self.along(axis + 1, [out].into_iter().chain(&mut epilogue.addend))?;
        } else if b.size() <= out.size() && axis < depth {
            let columns = b.shape[b.shape.len() - 1];
            let is_cached = b.size() <= LARGEST_CACHED_MATRIX
                && out.size() >= FEWEST_PIECE_ROWS * self.count * columns;
            // A block of depth must not start within a pair of bfloat16 values.
            let (all, run) = (b.size() / columns, b.shape[b.shape.len() - 2]);
            let keeps_pairs = run.is_multiple_of(2) || run == all || all <= MAX_DEPTH;
            let matrix = b
                .reshaped(&[b.size() / columns, columns])
                .filter(|_| !product.prepacked && !self.is_quantized(b) && keeps_pairs);
            if !(is_cached && matrix.is_some()) {
                self.repays(b, [a, out])?;
            }
            if let Some(matrix) = matrix {
                let (packing, packed) = pack(self.program, matrix);
                (*b, product.prepacked, self.packing) =
                    (packed.reshaped(&b.shape)?, true, Some(packing));
            }
            self.along(axis, [a])?;
            self.along(axis + 1, [out].into_iter().chain(&mut epilogue.addend))?;
            self.share([b]);
        } else {
            self.repays(out, [a, b]).filter(|_| !product.prepacked)?;
            self.along(deep_axis?, [a])?;
            self.along(deep_axis? - product.row_axes, [b])?;
            self.totals
                .push(divert(self.program, self.count, out, epilogue));
            self.along(0, [&mut *out])?;
        }
        self.share(&mut epilogue.factor);
        Some(())
    }

    fn winograd(&mut self, winograd: &mut Winograd) -> Option<()> {
        let Winograd {
            image,
            other,
            out,
            epilogue,
            ..
        } = winograd;
        if winograd.filter_gradient {
            self.repays(out, [image, other])?;
            self.along(0, [image, other])?;
            self.totals
                .push(divert(self.program, self.count, out, epilogue));
            return self.along(0, [out]);
        }
        self.repays(other, [image, out])?;
        self.along(0, [image])?;
        self.along(1, [out].into_iter().chain(&mut epilogue.addend))?;
        self.share([other].into_iter().chain(&mut epilogue.factor));
        Some(())
    }
}
