//! Runs a routine on any machine. Its vectors are long, to hide the cost of choosing an instruction.
#![allow(unsafe_code)]

use super::{Instruction, MANTISSA_BITS, Primitive, Routine, ScalarFunction, Statement, walk};

pub const LANES: usize = 128;

/// The floats of the frame: the pointers, then a vector for each instruction of a block.
pub fn frame_size(routine: &Routine) -> usize {
    let mut longest = 0;
    walk(&routine.statements, &mut |statement, _, _| {
        if let Statement::Block { instructions, .. } = statement {
            longest = longest.max(instructions.len());
        }
    });
    2 * routine.pointers + longest * LANES
}

pub unsafe fn run(routine: &Routine, frame: *mut f32) {
    unsafe {
        let pointers = std::slice::from_raw_parts_mut(frame.cast(), routine.pointers);
        run_all(
            &routine.statements,
            pointers,
            frame.add(2 * routine.pointers),
        );
    }
}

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
            ScalarFunction::Floor => |a, _, _| a.floor(),
            ScalarFunction::Sin => |a, _, _| a.sin(),
            ScalarFunction::Cos => |a, _, _| a.cos(),
            ScalarFunction::RoundToHalf => |a, _, _| half::f16::from_f32(a).to_f32(),
            ScalarFunction::Pow => |a, b, _| a.powf(b),
        }),
    }
}
