//! Runs a routine on any machine. Its vectors are long, to hide the cost of choosing an instruction.
#![allow(unsafe_code)]

use super::{
    Instruction, Lanes, MANTISSA_BITS, Primitive, Routine, ScalarFunction, Statement, walk,
};
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::kernels::chunks;

pub const LANES: usize = 64;
/// The most scalars that a block multiplies, and the lanes that it does at a time.
pub const ROWS: usize = 4;
const COLUMNS: usize = 8;
/// No panel is wider than a vector.
const MOST_SUMS: usize = ROWS;

/// The floats of the frame: the pointers, the sums, then a vector for each instruction of a block.
pub fn frame_size(routine: &Routine) -> usize {
    let mut longest = 0;
    walk(&routine.statements, &mut |statement, _, _| {
        if let Statement::Block { instructions, .. } = statement {
            longest = longest.max(instructions.len());
        }
    });
    2 * routine.pointers + (MOST_SUMS + longest) * LANES
}

/// Safety: `frame` has `frame_size` floats and starts with the routine's pointers, which keep each of
/// its accesses in bounds.
pub unsafe fn run(routine: &Routine, frame: *mut f32) {
    unsafe {
        let pointers = std::slice::from_raw_parts_mut(frame.cast(), routine.pointers);
        run_all(
            &routine.statements,
            pointers,
            frame.add(2 * routine.pointers + MOST_SUMS * LANES),
        );
    }
}

/// Safety: as for `run`, and `values` is the rest of that frame.
unsafe fn run_all(statements: &[Statement], pointers: &mut [*mut f32], values: *mut f32) {
    for statement in statements {
        match statement {
            Statement::Block {
                instructions,
                lanes,
            } => {
                for (index, &instruction) in instructions.iter().enumerate() {
                    unsafe { execute(instruction, pointers, values, index, *lanes) };
                }
            }
            Statement::Prefetch(..) => {}
            Statement::ClearSums(count) => unsafe { sum(values, 0).write_bytes(0, count * LANES) },
            Statement::Multiply {
                dot,
                scalars,
                vectors,
                steps,
                strides,
            } => {
                let start = |lanes: &Lanes| {
                    pointers[lanes.pointer]
                        .wrapping_offset(lanes.offset)
                        .cast_const()
                };
                let rows = std::array::from_fn(|row| start(&scalars[row.min(scalars.len() - 1)]));
                for (index, vector) in vectors.iter().enumerate() {
                    if *dot != Dot::Floats {
                        for (row, &a) in rows.iter().enumerate().take(scalars.len()) {
                            let sums = sum(values, row * vectors.len() + index);
                            unsafe {
                                add_words(
                                    *dot,
                                    [a, start(vector)],
                                    sums,
                                    vector.count,
                                    *steps,
                                    *strides,
                                )
                            };
                        }
                        continue;
                    }
                    for columns in chunks(0..vector.count, COLUMNS) {
                        let b = start(vector).wrapping_add(columns.start);
                        // A constant count lets the usual case be vectorized.
                        let products = match columns.len() {
                            COLUMNS => unsafe { multiply(rows, b, COLUMNS, *steps, *strides) },
                            count => unsafe { multiply(rows, b, count, *steps, *strides) },
                        };
                        for (row, products) in products.iter().enumerate().take(scalars.len()) {
                            for (column, product) in columns.clone().zip(products) {
                                unsafe {
                                    *sum(values, row * vectors.len() + index).add(column) += product
                                };
                            }
                        }
                    }
                }
            }
            Statement::Advance(distances) => {
                for (pointer, &distance) in pointers.iter_mut().zip(distances) {
                    *pointer = pointer.wrapping_offset(distance);
                }
            }
            Statement::Repeat(count, body) => {
                (0..*count).for_each(|_| unsafe { run_all(body, pointers, values) })
            }
        }
    }
}

fn sum(values: *mut f32, index: usize) -> *mut f32 {
    values.wrapping_sub((MOST_SUMS - index) * LANES)
}

/// As many sums as fit the registers of a modest processor.
/// Safety: every lane that the steps reach from `pointers` is readable.
#[inline(always)]
unsafe fn multiply(
    rows: [*const f32; ROWS],
    b: *const f32,
    columns: usize,
    steps: usize,
    strides: [isize; 2],
) -> [[f32; COLUMNS]; ROWS] {
    let mut sums = [[0.0; COLUMNS]; ROWS];
    for step in 0..steps as isize {
        let b = unsafe { std::slice::from_raw_parts(b.offset(step * strides[1]), columns) };
        for (sums, row) in sums.iter_mut().zip(rows) {
            let a = unsafe { *row.offset(step * strides[0]) };
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
    sums
}

/// Only tests come here, since the narrow ways are no faster without their instructions.
/// Safety: as for `multiply`, and `sums` has `columns` floats.
unsafe fn add_words(
    dot: Dot,
    starts: [*const f32; 2],
    sums: *mut f32,
    columns: usize,
    steps: usize,
    strides: [isize; 2],
) {
    let is_signed = dot.level_and_offset()[1] == 0.0;
    for step in 0..steps as isize {
        let [a, b] = [0, 1].map(|side| {
            starts[side]
                .wrapping_offset(step * strides[side])
                .cast::<u32>()
        });
        for column in 0..columns {
            let (a, b, sum) = unsafe { (*a, *b.add(column), &mut *sums.add(column)) };
            if dot == Dot::Pairs {
                let halves = |word: u32| [word << 16, word & 0xffff_0000].map(f32::from_bits);
                *sum += halves(a)[0] * halves(b)[0] + halves(a)[1] * halves(b)[1];
                continue;
            }
            let bytes = a.to_le_bytes().into_iter().zip(b.to_le_bytes());
            let products = bytes.map(|(a, b)| {
                i32::from(a as i8)
                    * if is_signed {
                        (b as i8).into()
                    } else {
                        i32::from(b)
                    }
            });
            *sum = f32::from_bits(sum.to_bits().wrapping_add_signed(products.sum()));
        }
    }
}

/// Safety: as for `run_all`, and the instruction's operands have been computed.
unsafe fn execute(
    instruction: Instruction,
    pointers: &[*mut f32],
    values: *mut f32,
    index: usize,
    lanes: usize,
) {
    let operand =
        |value: usize| unsafe { std::slice::from_raw_parts(values.add(value * LANES), lanes) };
    let out = unsafe { std::slice::from_raw_parts_mut(values.add(index * LANES), lanes) };
    match instruction {
        Instruction::Constant(constant) => {
            for (lane, out) in out.iter_mut().enumerate() {
                *out = f32::from_bits(constant.lane(lane));
            }
        }
        Instruction::Sum(index) => unsafe {
            out.as_mut_ptr()
                .copy_from_nonoverlapping(sum(values, index), lanes)
        },
        Instruction::Load(from) => {
            let start = pointers[from.pointer].wrapping_offset(from.offset);
            for (lane, out) in (0..).zip(&mut out[..from.count]) {
                *out = unsafe { *start.offset(lane * from.stride) };
            }
        }
        Instruction::Store(to, value) => {
            let start = pointers[to.pointer].wrapping_offset(to.offset);
            for (lane, &value) in (0..).zip(&operand(value)[..to.count]) {
                unsafe { *start.offset(lane * to.stride) = value };
            }
        }
        Instruction::Apply(primitive, operands) => apply(primitive, operands.map(operand), out),
    }
}

fn apply(primitive: Primitive, [a, b, c]: [&[f32]; 3], out: &mut [f32]) {
    macro_rules! each {
        ($function:expr) => {{
            let function: fn(f32, f32, f32) -> f32 = $function;
            for (((out, &a), &b), &c) in out.iter_mut().zip(a).zip(b).zip(c) {
                *out = function(a, b, c);
            }
        }};
    }
    fn mask(condition: bool) -> f32 {
        f32::from_bits(if condition { u32::MAX } else { 0 })
    }
    match primitive {
        Primitive::Add => each!(|a, b, _| a + b),
        Primitive::Sub => each!(|a, b, _| a - b),
        Primitive::Mul => each!(|a, b, _| a * b),
        Primitive::Div => each!(|a, b, _| a / b),
        Primitive::Max => each!(|a, b, _| if a > b { a } else { b }),
        Primitive::Min => each!(|a, b, _| if a < b { a } else { b }),
        Primitive::ToInteger => each!(|a, _, _| f32::from_bits(a as i32 as u32)),
        Primitive::ToFloat => each!(|a, _, _| a.to_bits() as i32 as f32),
        Primitive::Sqrt => each!(|a, _, _| a.sqrt()),
        Primitive::MulAdd => each!(|a, b, c| a * b + c),
        Primitive::MulSubFrom => each!(|a, b, c| c - a * b),
        Primitive::And => each!(|a, b, _| f32::from_bits(a.to_bits() & b.to_bits())),
        Primitive::Or => each!(|a, b, _| f32::from_bits(a.to_bits() | b.to_bits())),
        Primitive::Xor => each!(|a, b, _| f32::from_bits(a.to_bits() ^ b.to_bits())),
        Primitive::Less => each!(|a, b, _| mask(a < b)),
        Primitive::Equal => each!(|a, b, _| mask(a == b)),
        Primitive::Blend => each!(|a, b, c| if a.to_bits() != 0 { b } else { c }),
        Primitive::IntoExponent => each!(|a, _, _| f32::from_bits(a.to_bits() << MANTISSA_BITS)),
        Primitive::FromExponent => each!(|a, _, _| f32::from_bits(a.to_bits() >> MANTISSA_BITS)),
        Primitive::SumOfLanes => out[0] = a.iter().sum(),
        Primitive::MaxOfLanes => out[0] = a.iter().copied().fold(f32::NEG_INFINITY, f32::max),
        Primitive::Scalar(function) => each!(match function {
            ScalarFunction::Sin => |a, _, _| a.sin(),
            ScalarFunction::Cos => |a, _, _| a.cos(),
            ScalarFunction::RoundToHalf => |a, _, _| half::f16::from_f32(a).to_f32(),
            ScalarFunction::Pow => |a, b, _| a.powf(b),
        }),
    }
}
