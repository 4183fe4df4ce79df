//! Encodes routines for 64-bit Arm with NEON.

use super::translate::{Assembler, Memory, Register, Source};
use super::{Cache, MANTISSA_BITS, Primitive};
use crate::engine::cpu::dots::Dot;

/// The assembler's own registers: for an address, an operand from memory, and a result on its way.
const ADDRESS: Register = 16;
const LOADED: Register = 31;
const SPARE: Register = 30;

const ADD: u32 = 0x4e20_d400;
const SUB: u32 = 0x4ea0_d400;
const MUL: u32 = 0x6e20_dc00;
const DIV: u32 = 0x6e20_fc00;
const MAX: u32 = 0x4e20_f400;
const MIN: u32 = 0x4ea0_f400;
const SQRT: u32 = 0x6ea1_f800;
const TO_INTEGER: u32 = 0x4ea1_b800;
const TO_FLOAT: u32 = 0x4e21_d800;
const MUL_ADD: u32 = 0x4e20_cc00;
const MUL_SUB_FROM: u32 = 0x4ea0_cc00;
const MUL_ADD_BY_LANE: u32 = 0x4f80_1000;
const DOT_OF_PAIRS_BY_LANE: u32 = 0x4f40_f000;
const DOT_OF_BYTES_BY_LANE: u32 = 0x4f80_e000;
const AND: u32 = 0x4e20_1c00;
const OR: u32 = 0x4ea0_1c00;
const XOR: u32 = 0x6e20_1c00;
const SELECT_BITS: u32 = 0x6e60_1c00;
const GREATER: u32 = 0x6ea0_e400;
const EQUAL: u32 = 0x4e20_e400;
const SHIFT_LEFT: u32 = 0x4f00_5400 | (32 + MANTISSA_BITS) << 16;
const SHIFT_RIGHT: u32 = 0x6f00_0400 | (64 - MANTISSA_BITS) << 16;
const ADD_PAIRS: u32 = 0x6e20_d400;
const MAX_OF_PAIRS: u32 = 0x6e20_f400;
const BROADCAST: u32 = 0x4d40_c800;
const PREFETCH: u32 = 0xf980_0000;
const LOAD_SCALAR: u32 = 0xbd40_0000;
/// These three store, and load with `LOADING` added.
const VECTOR_ACCESS: u32 = 0x3d80_0000;
const LANE_ACCESS: u32 = 0x0d00_8000;
const GENERAL_ACCESS: u32 = 0xf900_0000;
const LOADING: u32 = 1 << 22;
const ADD_IMMEDIATE: u32 = 0x9100_0000;
const SUB_IMMEDIATE: u32 = 0xd100_0000;
const ADD_GENERAL: u32 = 0x8b00_0000;
const SUB_GENERAL: u32 = 0xcb00_0000;
const SET_LOW_16: u32 = 0xd280_0000;
const SET_NEXT_16: u32 = 0xf2a0_0000;
const JUMP_UNLESS_ZERO: u32 = 0xb500_0000;
const BRANCH_TARGET: u32 = 0xd503_245f;
/// The caller's d8 to d15, in pairs on the stack.
const SAVE: [u32; 4] = [0x6dbc_27e8, 0x6d01_2fea, 0x6d02_37ec, 0x6d03_3fee];
const RESTORE: [u32; 4] = [0x6d41_2fea, 0x6d42_37ec, 0x6d43_3fee, 0x6cc4_27e8];
const RETURN: u32 = 0xd65f_03c0;

#[derive(Default)]
pub struct Neon(Vec<u32>);

impl Neon {
    fn emit(&mut self, opcode: u32, result: Register, first: Register, second: Register) {
        self.0
            .push(opcode | u32::from(second) << 16 | u32::from(first) << 5 | u32::from(result));
    }

    fn sum(&mut self, result: Register, base: Register, value: isize) {
        let size = value.unsigned_abs();
        let (immediate, general) = if value < 0 {
            (SUB_IMMEDIATE, SUB_GENERAL)
        } else {
            (ADD_IMMEDIATE, ADD_GENERAL)
        };
        if size < 1 << 12 {
            return self.emit(immediate | (size as u32) << 10, result, base, 0);
        }
        self.set(ADDRESS, size as isize);
        self.emit(general, result, base, ADDRESS);
    }

    fn address(&mut self, Memory(base, displacement): Memory) -> Register {
        if displacement == 0 {
            return base;
        }
        self.sum(ADDRESS, base, displacement);
        ADDRESS
    }

    /// A load or store of `size` bytes.
    fn access(&mut self, opcode: u32, register: Register, memory: Memory, size: isize) {
        let Memory(base, displacement) = memory;
        if displacement % size == 0 && (0..size << 12).contains(&displacement) {
            return self.emit(
                opcode | ((displacement / size) as u32) << 10,
                register,
                base,
                0,
            );
        }
        let address = self.address(memory);
        self.emit(opcode, register, address, 0);
    }

    fn access_lanes(
        &mut self,
        direction: u32,
        vector: Register,
        memory: Memory,
        stride: isize,
        count: usize,
    ) {
        if (stride, count) == (1, Self::LANES) {
            return self.access(VECTOR_ACCESS | direction, vector, memory, 16);
        }
        for lane in 0..count as u32 {
            let address = self.address(memory.plus_floats(lane as isize * stride));
            self.emit(
                LANE_ACCESS | direction | (lane >> 1) << 30 | (lane & 1) << 12,
                vector,
                address,
                0,
            );
        }
    }

    fn copy(&mut self, to: Register, from: Register) {
        if to != from {
            self.emit(OR, to, from, from);
        }
    }

    /// For an instruction that overwrites its operand `kept`.
    fn overwriting(
        &mut self,
        opcode: u32,
        result: Register,
        kept: Register,
        a: Register,
        b: Register,
    ) {
        let place = if result != kept && (result == a || result == b) {
            SPARE
        } else {
            result
        };
        self.copy(place, kept);
        self.emit(opcode, place, a, b);
        self.copy(result, place);
    }
}

impl Assembler for Neon {
    const LANES: usize = 4;
    const VECTORS: &[Register] = &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24,
        25, 26, 27, 28, 29,
    ];
    const GENERAL: &[Register] = &[2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
    const TEMPORARY: Register = 17;
    const FRAME: Register = 0;
    const CONSTANTS: Register = 1;

    fn enter(&mut self) {
        self.0.push(BRANCH_TARGET);
        self.0.extend(SAVE);
    }

    fn leave(mut self) -> Vec<u8> {
        self.0.extend(RESTORE);
        self.0.push(RETURN);
        self.0.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    fn position(&self) -> usize {
        self.0.len()
    }

    fn jump_back_unless_zero(&mut self, register: Register, position: usize) {
        let distance = position.wrapping_sub(self.0.len()) as u32 & 0x7_ffff;
        self.emit(JUMP_UNLESS_ZERO | distance << 5, register, 0, 0);
    }

    fn set(&mut self, register: Register, value: isize) {
        let value = value as u32;
        self.emit(SET_LOW_16 | (value & 0xffff) << 5, register, 0, 0);
        if value > 0xffff {
            self.emit(SET_NEXT_16 | (value >> 16) << 5, register, 0, 0);
        }
    }

    fn add(&mut self, register: Register, value: isize) {
        self.sum(register, register, value);
    }

    fn load_general(&mut self, register: Register, from: Memory) {
        self.access(GENERAL_ACCESS | LOADING, register, from, 8);
    }

    fn store_general(&mut self, register: Register, to: Memory) {
        self.access(GENERAL_ACCESS, register, to, 8);
    }

    fn prefetch(&mut self, line: Memory, cache: Cache) {
        let kind = if cache == Cache::First { 0 } else { 2 };
        self.access(PREFETCH, kind, line, 8);
    }

    fn load(&mut self, vector: Register, from: Memory, stride: isize, count: usize) {
        if stride != 0 {
            return self.access_lanes(LOADING, vector, from, stride, count);
        }
        let address = self.address(from);
        self.emit(BROADCAST, vector, address, 0);
    }

    fn store(&mut self, vector: Register, to: Memory, stride: isize, count: usize) {
        self.access_lanes(0, vector, to, stride, count);
    }

    fn multiply(&mut self, dot: Dot, sums: &[Register], vectors: &[Register], scalar: Memory) {
        let opcode = match dot {
            Dot::Floats => MUL_ADD_BY_LANE,
            Dot::Pairs => DOT_OF_PAIRS_BY_LANE,
            Dot::Bytes | Dot::SevenBits => DOT_OF_BYTES_BY_LANE,
        };
        self.access(LOAD_SCALAR, LOADED, scalar, 4);
        for (&sum, &vector) in sums.iter().zip(vectors) {
            self.emit(opcode, sum, vector, LOADED);
        }
    }

    fn apply(&mut self, primitive: Primitive, result: Register, operands: &[Source]) {
        let [a, b, c] = [0, 1, 2].map(|index| match operands.get(index) {
            Some(&Source::Register(register)) => register,
            Some(&Source::Memory(from)) => {
                self.load(LOADED, from, 1, Self::LANES);
                LOADED
            }
            None => 0,
        });
        match primitive {
            Primitive::Add => self.emit(ADD, result, a, b),
            Primitive::Sub => self.emit(SUB, result, a, b),
            Primitive::Mul => self.emit(MUL, result, a, b),
            Primitive::Div => self.emit(DIV, result, a, b),
            Primitive::Max => self.emit(MAX, result, a, b),
            Primitive::Min => self.emit(MIN, result, a, b),
            Primitive::ToInteger => self.emit(TO_INTEGER, result, a, 0),
            Primitive::ToFloat => self.emit(TO_FLOAT, result, a, 0),
            Primitive::Sqrt => self.emit(SQRT, result, a, 0),
            Primitive::MulAdd => self.overwriting(MUL_ADD, result, c, a, b),
            Primitive::MulSubFrom => self.overwriting(MUL_SUB_FROM, result, c, a, b),
            Primitive::And => self.emit(AND, result, a, b),
            Primitive::Or => self.emit(OR, result, a, b),
            Primitive::Xor => self.emit(XOR, result, a, b),
            Primitive::Less => self.emit(GREATER, result, b, a),
            Primitive::Equal => self.emit(EQUAL, result, a, b),
            Primitive::Blend => self.overwriting(SELECT_BITS, result, a, b, c),
            Primitive::IntoExponent => self.emit(SHIFT_LEFT, result, a, 0),
            Primitive::FromExponent => self.emit(SHIFT_RIGHT, result, a, 0),
            Primitive::SumOfLanes | Primitive::MaxOfLanes => {
                let opcode = if primitive == Primitive::SumOfLanes {
                    ADD_PAIRS
                } else {
                    MAX_OF_PAIRS
                };
                self.emit(opcode, result, a, a);
                self.emit(opcode, result, result, result);
            }
            Primitive::Scalar(_) => unreachable!("a routine with a scalar function is interpreted"),
        }
    }
}
