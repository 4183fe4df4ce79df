//! The one inner routine of dense, recurrent and convolutional layers: a block of a product, one
//! panel of columns wide. The left operand has any strides, so it can be the patches of an image.
#![allow(unsafe_code)]

use super::context::Context;
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::jit::{
    Axis, Entry, Nest, Number, Point, Primitive, Region, Routines, Term,
};
use crate::program::Epilogue;

/// The routine's pointers, in order, are `a`, `b`, the result, the addend and the factor, and
/// then the starts of the regions that it fetches.
const OPERANDS: usize = 5;
pub const REGIONS: usize = 3;
const POINTERS: usize = OPERANDS + REGIONS;
const RESULT: usize = 2;
const ADDEND: usize = 3;
const FACTOR: usize = 4;

/// What happens to a sum on its way out: `relu(±factor · sum + addend)`.
#[derive(Clone, Copy, Default)]
pub struct Ending {
    pub factor: bool,
    pub negate: bool,
    pub addend: bool,
    pub relu: bool,
}

impl Ending {
    pub fn of(epilogue: &Epilogue) -> Self {
        Self {
            factor: epilogue.factor.is_some(),
            negate: epilogue.negate,
            addend: epilogue.addend.is_some(),
            relu: epilogue.relu,
        }
    }

    /// An operand that it does not use is never loaded.
    pub fn apply<'a>(self, sum: Number<'a>, factor: Number<'a>, addend: Number<'a>) -> Number<'a> {
        let scaled = if self.factor { sum * factor } else { sum };
        let value = match (self.addend, self.negate) {
            (true, true) => addend - scaled,
            (true, false) => addend + scaled,
            (false, true) => -scaled,
            (false, false) => scaled,
        };
        if self.relu {
            value.at_least(value.of(0.0))
        } else {
            value
        }
    }
}

/// An axis with its strides in `a`, `b`, the result and the addend.
pub fn axis(size: usize, [a, b, out, addend]: [isize; 4]) -> Axis {
    Axis {
        size,
        strides: [&[a, b, out, addend, 0][..], &[0; REGIONS]].concat(),
    }
}

pub struct Shape {
    pub rows: Vec<Axis>,
    pub depth: Vec<Axis>,
    pub columns: usize,
    pub dot: Dot,
}

pub struct Tile(Entry);

impl Tile {
    /// Along the last two of `rows`, `b` must stay put. Its columns, and those of the result and the
    /// addend, are neighbours in memory, and its rows are readable up to a whole vector. While it
    /// multiplies, it asks the caches for the `regions`, or else for the places of its results.
    pub fn new(
        shape: Shape,
        ending: Ending,
        regions: Option<[Region; REGIONS]>,
        routines: &mut Routines,
    ) -> Self {
        let point = Point::default();
        let read = |stream| point.push(Term::Read { stream });
        let mut sum = point.push(Term::Sum);
        let mut streams = vec![(RESULT, 0), (ADDEND, 0), (FACTOR, 0)];
        if let (true, [Axis { size, strides }]) = (shape.dot.is_integer(), &shape.depth[..]) {
            // Each line's trailer follows its words.
            let after =
                |pointer: usize, index| (pointer, (size + index) as isize * strides[pointer]);
            streams.extend([after(0, 0), after(0, 1), after(1, 0)]);
            sum = (sum.apply(Primitive::ToFloat, &[]) - read(4)) * read(3) * read(5);
        }
        let value = ending.apply(sum, read(2), read(1));
        point.push(Term::Write {
            stream: 0,
            value: value.index,
        });
        let mut axes = [
            vec![Axis::single(POINTERS)],
            shape.rows,
            vec![axis(shape.columns, [0, 1, 1, 1])],
        ]
        .concat();
        if !ending.addend {
            axes.iter_mut().for_each(|axis| axis.strides[ADDEND] = 0);
        }
        Self(routines.entry(Nest {
            terms: point.into_terms(),
            axes,
            depth: shape.depth,
            dot: shape.dot,
            streams,
            prefetches: regions.is_none(),
            regions: (OPERANDS..).zip(regions.unwrap_or_default()).collect(),
        }))
    }

    pub fn frame_size(&self) -> usize {
        self.0.frame_size
    }

    /// Safety: as for `Context::call`, with operands of the shape and strides that it was made for.
    #[inline]
    pub unsafe fn run(
        &self,
        context: &Context,
        frame: *mut f32,
        operands: [*const f32; OPERANDS],
        regions: [*const f32; REGIONS],
    ) {
        let pointer = |index: usize| {
            *operands
                .get(index)
                .unwrap_or_else(|| &regions[index - OPERANDS])
        };
        unsafe { context.call::<POINTERS>(&self.0, frame, std::array::from_fn(pointer)) }
    }
}
