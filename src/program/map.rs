//! A fused step: pointwise formulas over one shape, whose results are stored or reduced.

use super::view::{Access, View};
use crate::ir::{Binary, Reduction, Unary};

/// Every view has the step's shape, with stride 0 where it is broadcast or reduced.
#[derive(Clone, Default)]
pub struct Map {
    pub operands: Vec<View>,
    pub formulas: Vec<(Formula, Vec<Operand>)>,
    pub stores: Vec<(Operand, View)>,
    pub reductions: Vec<(Operand, Reduction, View)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    /// An index into `Map::operands`.
    Read(usize),
    /// An index into `Map::formulas`.
    Computed(usize),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Formula {
    Unary(Unary),
    Binary(Binary),
    Select,
    Random { stream: u32, per_sample: usize },
}

impl Map {
    pub fn copy(from: &View, to: &View) -> Self {
        let mut map = Self::default();
        let value = map.read(from, &to.shape);
        map.stores.push((value, to.squeezed()));
        map
    }

    #[cfg(feature = "gpu")]
    pub fn shape(&self) -> &[usize] {
        let reduced = self.reductions.iter().map(|(.., view)| view);
        let mut views = reduced.chain(self.stores.iter().map(|(_, view)| view));
        views.next().map_or(&[], |view| &view.shape)
    }

    pub fn views(&mut self) -> Vec<(&mut View, Access)> {
        let reads = self
            .operands
            .iter_mut()
            .map(|view| (view, Access::ALIGNED_READ));
        let stores = self
            .stores
            .iter_mut()
            .map(|(_, view)| (view, Access::ALIGNED_WRITE));
        let sums = self
            .reductions
            .iter_mut()
            .map(|(.., view)| (view, Access::WRITE));
        reads.chain(stores).chain(sums).collect()
    }

    pub fn is_copy_onto_itself(&self) -> bool {
        match (&self.stores[..], &self.reductions[..]) {
            ([(Operand::Read(index), to)], []) => self.operands[*index].same_elements(to),
            _ => false,
        }
    }

    /// `view` broadcast to `shape`, which is the step's but for axes of size 1.
    pub fn read(&mut self, view: &View, shape: &[usize]) -> Operand {
        let view = view.broadcast(shape).squeezed();
        let known = self.operands.iter().position(|operand| *operand == view);
        Operand::Read(known.unwrap_or_else(|| {
            self.operands.push(view);
            self.operands.len() - 1
        }))
    }

    pub fn compute(&mut self, formula: Formula, operands: &[Operand]) -> Operand {
        self.formulas.push((formula, operands.to_vec()));
        Operand::Computed(self.formulas.len() - 1)
    }

    /// From left to right. There is at least one value.
    pub fn combine(&mut self, kind: Binary, values: &[Operand]) -> Operand {
        values[1..].iter().fold(values[0], |so_far, &next| {
            self.compute(Formula::Binary(kind), &[so_far, next])
        })
    }

    /// Over the leading axis of `parts`, in order. The step has the shape of the other axes.
    pub fn combine_slices(&mut self, kind: Binary, parts: &View) -> Operand {
        let slices = (0..parts.shape[0]).map(|index| parts.sliced(0, index, 1, 1));
        let values: Vec<_> = slices
            .map(|slice| self.read(&slice, &slice.shape))
            .collect();
        self.combine(kind, &values)
    }

    /// Stores `sum` as a product with this epilogue would.
    pub fn finish_product(&mut self, mut sum: Operand, epilogue: &Epilogue, out: &View) {
        if let Some(factor) = &epilogue.factor {
            let factor = self.read(factor, &out.shape);
            sum = self.compute(Formula::Binary(Binary::Mul), &[sum, factor]);
        }
        if epilogue.negate {
            sum = self.compute(Formula::Unary(Unary::Neg), &[sum]);
        }
        if let Some(addend) = &epilogue.addend {
            let addend = self.read(addend, &out.shape);
            sum = self.compute(Formula::Binary(Binary::Add), &[sum, addend]);
        }
        if epilogue.relu {
            sum = self.compute(Formula::Unary(Unary::Relu), &[sum]);
        }
        self.stores.push((sum, out.squeezed()));
    }
}

/// `out = relu(±factor · sum + addend)`, with each part optional.
#[derive(Clone, Default)]
pub struct Epilogue {
    pub factor: Option<View>,
    pub negate: bool,
    /// It has the shape of `out`, and dense rows.
    pub addend: Option<View>,
    pub relu: bool,
}

impl Epilogue {
    pub fn views(&mut self) -> impl Iterator<Item = (&mut View, Access)> {
        let factor = self.factor.iter_mut().map(|view| (view, Access::READ));
        factor.chain(
            self.addend
                .iter_mut()
                .map(|view| (view, Access::ALIGNED_READ)),
        )
    }

    /// For a result whose axes are changed in this way.
    pub fn arranged(&self, arrange: impl Fn(&View) -> View) -> Self {
        Self {
            addend: self.addend.as_ref().map(arrange),
            ..self.clone()
        }
    }
}
