//! Encodes routines for x86-64, in the System V calling convention.

use std::mem::{replace, take};

use super::translate::{Assembler, Memory, Register, Source};
use super::{Cache, MANTISSA_BITS, Primitive};
use crate::engine::cpu::dots::Dot;

/// The vector register that belongs to the assembler.
const SPARE: Register = 15;
#[rustfmt::skip]
const ALL_BUT_SPARE: &[Register] = &[
    0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,
    16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31,
];
/// The mask register that takes a comparison. Those after it select the first lanes of a vector.
const COMPARED: Register = 1;
/// rbx, rbp and r12 to r15.
const CALLEE_SAVED: [Register; 6] = [3, 5, 12, 13, 14, 15];

/// A VEX instruction: its opcode map, its implied prefix, and its opcode.
#[derive(Clone, Copy, PartialEq)]
struct Vex(u8, u8, u8);

const LOAD: Vex = Vex(1, 0, 0x10);
const STORE: Vex = Vex(1, 0, 0x11);
const STORE_ONE: Vex = Vex(1, 2, 0x11);
const LOAD_PAIR: Vex = Vex(1, 3, 0x12);
const STORE_PAIR: Vex = Vex(1, 0, 0x13);
const SQRT: Vex = Vex(1, 0, 0x51);
const AND: Vex = Vex(1, 0, 0x54);
const OR: Vex = Vex(1, 0, 0x56);
const XOR: Vex = Vex(1, 0, 0x57);
const ADD: Vex = Vex(1, 0, 0x58);
const MUL: Vex = Vex(1, 0, 0x59);
const TO_FLOAT: Vex = Vex(1, 0, 0x5b);
const TO_INTEGER: Vex = Vex(1, 2, 0x5b);
const SUB: Vex = Vex(1, 0, 0x5c);
const MIN: Vex = Vex(1, 0, 0x5d);
const DIV: Vex = Vex(1, 0, 0x5e);
const MAX: Vex = Vex(1, 0, 0x5f);
const SHIFT: Vex = Vex(1, 1, 0x72);
const SET_MASK: Vex = Vex(1, 0, 0x92);
const COMPARE: Vex = Vex(1, 0, 0xc2);
const SHUFFLE: Vex = Vex(1, 0, 0xc6);
const ADD_PRODUCTS_OF_SHORTS: Vex = Vex(1, 1, 0xf5);
const ADD_INTEGERS: Vex = Vex(1, 1, 0xfe);
const ADD_PRODUCTS_OF_BYTES: Vex = Vex(2, 1, 0x04);
const DOT_OF_BYTES: Vex = Vex(2, 1, 0x50);
const DOT_OF_PAIRS: Vex = Vex(2, 2, 0x52);
const BROADCAST: Vex = Vex(2, 1, 0x18);
const EXPAND_MASK: Vex = Vex(2, 2, 0x38);
const PICK_HALVES: Vex = Vex(3, 1, 0x06);
const EXTRACT_LANE: Vex = Vex(3, 1, 0x17);
const INSERT_HALF: Vex = Vex(3, 1, 0x18);
const EXTRACT_HALF: Vex = Vex(3, 1, 0x19);
const INSERT_LANE: Vex = Vex(3, 1, 0x21);
const PICK_QUARTERS: Vex = Vex(3, 1, 0x23);
const TRUTH_TABLE: Vex = Vex(3, 1, 0x25);
const BLEND: Vex = Vex(3, 1, 0x4a);
/// The 132 forms. The 213 forms are 0x10 further, and the 231 forms 0x20.
const MUL_ADD: u8 = 0x98;
const MUL_SUB_FROM: u8 = 0x9c;

/// The bits of an EVEX prefix that give the width, repeat one float from memory, and clear masked lanes.
const ALL_LANES: u8 = 0x40;
const REPEATED: u8 = 0x10;
const CLEARING: u8 = 0x80;

/// AVX2 with 8 lanes. With 16 it is AVX-512, and lanes in memory are neighbours or all the same.
#[derive(Default)]
pub struct X86<const LANES: usize> {
    code: Vec<u8>,
    /// The lanes that each mask register after `COMPARED` selects.
    masks: Vec<usize>,
}

impl<const LANES: usize> X86<LANES> {
    /// A one-byte displacement counts in `unit` bytes.
    fn operands(&mut self, register: Register, other: Source, unit: isize) {
        let register = (register & 7) << 3;
        match other {
            Source::Register(other) => self.code.push(0xc0 | register | other & 7),
            Source::Memory(Memory(base, displacement)) => {
                let short = i8::try_from(displacement / unit)
                    .ok()
                    .filter(|_| displacement % unit == 0);
                self.code
                    .push(if short.is_some() { 0x40 } else { 0x80 } | register | base & 7);
                // The number of rsp and r12 announces an index byte.
                if base & 7 == 4 {
                    self.code.push(0x24);
                }
                match short {
                    Some(units) => self.code.push(units as u8),
                    None => self.code.extend((displacement as i32).to_le_bytes()),
                }
            }
        }
    }

    /// A 64-bit integer instruction.
    fn general(&mut self, opcode: u8, register: Register, other: Source) {
        self.code
            .extend([0x48 | (register >> 3) << 2 | high_bit(other), opcode]);
        self.operands(register, other, 1);
    }

    fn vex(
        &mut self,
        Vex(map, prefix, opcode): Vex,
        wide: bool,
        register: Register,
        first: Register,
        second: Source,
    ) {
        let extensions = (register >> 3) << 7 | high_bit(second) << 5;
        self.code.extend([
            0xc4,
            !extensions & 0xe0 | map,
            (!first & 15) << 3 | u8::from(wide) << 2 | prefix,
            opcode,
        ]);
        self.operands(register, second, 1);
    }

    /// `options` are the last byte of the prefix: a mask register, and the bits above.
    fn evex(
        &mut self,
        vex @ Vex(map, prefix, opcode): Vex,
        options: u8,
        register: Register,
        first: Register,
        second: Source,
    ) {
        let (Source::Register(other) | Source::Memory(Memory(other, _))) = second;
        let extensions = (register & 8) << 4 | (other & 16) << 2 | (other & 8) << 2 | register & 16;
        self.code.extend([
            0x62,
            !extensions & 0xf0 | map,
            (!first & 15) << 3 | 4 | prefix,
            (!first & 16) >> 1 | options,
            opcode,
        ]);
        let takes_one_float = options & REPEATED != 0 || [BROADCAST, STORE_ONE].contains(&vex);
        self.operands(register, second, if takes_one_float { 4 } else { 64 });
    }

    /// Loads or stores the first `count` of 16 lanes.
    fn masked(&mut self, vex: Vex, vector: Register, memory: Memory, stride: isize, count: usize) {
        assert!(stride == 1, "lanes that lie apart are left to AVX2");
        let known = self.masks.iter().position(|&known| known == count);
        let index = known.unwrap_or_else(|| {
            self.masks.push(count);
            self.masks.len() - 1
        });
        let mask = COMPARED + 1 + index as u8;
        assert!(mask < 8, "only the last vector of a row is short");
        let options = ALL_LANES | mask | if vex == LOAD { CLEARING } else { 0 };
        self.evex(vex, options, vector, 0, Source::Memory(memory));
    }

    /// On all lanes. An instruction with no `first` operand takes 0 there.
    fn wide(&mut self, vex: Vex, register: Register, first: Register, second: Source) -> &mut Self {
        if LANES == 16 {
            self.evex(vex, ALL_LANES, register, first, second)
        } else {
            self.vex(vex, true, register, first, second)
        }
        self
    }

    /// On four lanes.
    fn narrow(
        &mut self,
        vex: Vex,
        register: Register,
        first: Register,
        second: Source,
    ) -> &mut Self {
        self.vex(vex, false, register, first, second);
        self
    }

    fn immediate(&mut self, byte: u8) {
        self.code.push(byte);
    }

    fn in_register(&mut self, source: Source) -> Register {
        match source {
            Source::Register(register) => register,
            Source::Memory(_) => {
                self.wide(LOAD, SPARE, 0, source);
                SPARE
            }
        }
    }

    fn binary(&mut self, vex: Vex, result: Register, a: Source, b: Source) -> &mut Self {
        let a = self.in_register(a);
        self.wide(vex, result, a, b)
    }

    fn commutative(&mut self, vex: Vex, result: Register, a: Source, b: Source) {
        match a {
            Source::Memory(_) => self.binary(vex, result, b, a),
            Source::Register(_) => self.binary(vex, result, a, b),
        };
    }

    /// The result overwrites an operand, and each form lets it be another.
    fn fused(&mut self, opcode: u8, result: Register, [mut a, mut b, c]: [Source; 3]) {
        let form = |distance: u8| Vex(2, 1, opcode + distance);
        let overwritten = Source::Register(result);
        if b == overwritten || matches!(a, Source::Memory(_)) {
            (a, b) = (b, a);
        }
        match b {
            _ if c == overwritten => self.binary(form(0x20), result, a, b),
            _ if a != overwritten => self
                .wide(LOAD, result, 0, c)
                .binary(form(0x20), result, a, b),
            Source::Memory(_) => self.binary(form(0), result, c, b),
            Source::Register(_) => self.binary(form(0x10), result, b, c),
        };
    }

    fn compare(&mut self, relation: u8, result: Register, a: Source, b: Source) {
        if LANES == 16 {
            self.binary(COMPARE, COMPARED, a, b).immediate(relation);
            self.wide(EXPAND_MASK, result, 0, Source::Register(COMPARED));
        } else {
            self.binary(COMPARE, result, a, b).immediate(relation);
        }
    }

    fn blend(&mut self, result: Register, operands @ [a, b, c]: [Source; 3]) {
        if LANES == 8 {
            let mask = self.in_register(a);
            return self.binary(BLEND, result, c, b).immediate(mask << 4);
        }
        // The instruction overwrites its first operand, and only its last can be in memory.
        let mut order = [0, 1, 2];
        order.sort_by_key(|&index| match operands[index] {
            Source::Register(register) => u8::from(register != result),
            Source::Memory(_) => 2,
        });
        let [first, second, third] = order.map(|index| operands[index]);
        if first != Source::Register(result) {
            self.wide(LOAD, result, 0, first);
        }
        let mut columns = [0u8; 3];
        for (index, column) in order.into_iter().zip([0xf0, 0xcc, 0xaa]) {
            columns[index] = column;
        }
        let [mask, then, otherwise] = columns;
        self.binary(TRUTH_TABLE, result, second, third)
            .immediate(mask & then | !mask & otherwise);
    }

    fn fold_lanes(&mut self, vex: Vex, result: Register, source: Source) {
        if source != Source::Register(result) {
            self.wide(LOAD, result, 0, source);
        }
        let across: &[_] = match LANES {
            16 => &[(PICK_QUARTERS, 0x4e), (PICK_QUARTERS, 0xb1)],
            _ => &[(PICK_HALVES, 0x01)],
        };
        for &(exchange, pattern) in across.iter().chain(&[(SHUFFLE, 0x4e), (SHUFFLE, 0xb1)]) {
            self.wide(exchange, SPARE, result, Source::Register(result))
                .immediate(pattern);
            self.wide(vex, result, result, Source::Register(SPARE));
        }
    }

    /// Up to four lanes. Loads and stores cut them alike, so that the processor can forward one to the other.
    fn load_half(&mut self, vector: Register, from: Memory, stride: isize, count: usize) {
        let (vex, done) = match (stride, count) {
            (1, 4) => (LOAD, 4),
            (1, 2..) => (LOAD_PAIR, 2),
            _ => (BROADCAST, 1),
        };
        self.narrow(vex, vector, 0, Source::Memory(from));
        for lane in done..count as u8 {
            let from = Source::Memory(from.plus_floats(isize::from(lane) * stride));
            self.narrow(INSERT_LANE, vector, vector, from)
                .immediate(lane << 4);
        }
    }

    fn store_half(&mut self, vector: Register, to: Memory, stride: isize, count: usize) {
        let mut done = 0;
        if stride == 1 && count >= 2 {
            let vex;
            (vex, done) = if count == 4 {
                (STORE, 4)
            } else {
                (STORE_PAIR, 2)
            };
            self.narrow(vex, vector, 0, Source::Memory(to));
        }
        for lane in done..count as u8 {
            let to = Source::Memory(to.plus_floats(isize::from(lane) * stride));
            self.narrow(EXTRACT_LANE, vector, 0, to).immediate(lane);
        }
    }

    fn push_or_pop(&mut self, opcode: u8, register: Register) {
        self.code
            .extend([0x40 | register >> 3, opcode | register & 7]);
    }
}

fn high_bit(source: Source) -> u8 {
    let (Source::Register(register) | Source::Memory(Memory(register, _))) = source;
    register >> 3
}

impl<const LANES: usize> Assembler for X86<LANES> {
    const LANES: usize = LANES;
    const VECTORS: &[Register] = ALL_BUT_SPARE.split_at(2 * LANES - 1).0;
    const GENERAL: &[Register] = &[1, 2, 3, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    const TEMPORARY: Register = 0;
    const FRAME: Register = 7;
    const CONSTANTS: Register = 6;

    fn enter(&mut self) {
        for register in CALLEE_SAVED {
            self.push_or_pop(0x50, register);
        }
    }

    fn leave(mut self) -> Vec<u8> {
        const CLEAR_UPPER_HALVES_AND_RETURN: [u8; 4] = [0xc5, 0xf8, 0x77, 0xc3];
        for register in CALLEE_SAVED.into_iter().rev() {
            self.push_or_pop(0x58, register);
        }
        self.code.extend(CLEAR_UPPER_HALVES_AND_RETURN);

        // The masks are known only now. Jumps are relative, so code can still be put in front.
        const BRANCH_TARGET: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
        let body = replace(&mut self.code, BRANCH_TARGET.into());
        for (mask, count) in (COMPARED + 1..).zip(take(&mut self.masks)) {
            self.set(Self::TEMPORARY, (1 << count) - 1);
            self.narrow(SET_MASK, mask, 0, Source::Register(Self::TEMPORARY));
        }
        self.code.extend(body);
        self.code
    }

    fn position(&self) -> usize {
        self.code.len()
    }

    /// The flags are still those of the `add` that changed the register.
    fn jump_back_unless_zero(&mut self, _: Register, position: usize) {
        let distance = position as i32 - (self.code.len() + 6) as i32;
        self.code.extend([0x0f, 0x85]);
        self.code.extend(distance.to_le_bytes());
    }

    fn set(&mut self, register: Register, value: isize) {
        self.general(0xc7, 0, Source::Register(register));
        self.code.extend((value as i32).to_le_bytes());
    }

    fn add(&mut self, register: Register, value: isize) {
        self.general(0x81, 0, Source::Register(register));
        self.code.extend((value as i32).to_le_bytes());
    }

    fn load_general(&mut self, register: Register, from: Memory) {
        self.general(0x8b, register, Source::Memory(from));
    }

    fn store_general(&mut self, register: Register, to: Memory) {
        self.general(0x89, register, Source::Memory(to));
    }

    fn prefetch(&mut self, line: Memory, cache: Cache) {
        self.code
            .extend([0x40 | high_bit(Source::Memory(line)), 0x0f, 0x18]);
        self.operands(
            if cache == Cache::First { 1 } else { 2 },
            Source::Memory(line),
            1,
        );
    }

    fn load(&mut self, vector: Register, from: Memory, stride: isize, count: usize) {
        match (stride, count) {
            (0, _) => _ = self.wide(BROADCAST, vector, 0, Source::Memory(from)),
            (1, _) if count == LANES => _ = self.wide(LOAD, vector, 0, Source::Memory(from)),
            _ if LANES == 16 => self.masked(LOAD, vector, from, stride, count),
            (_, ..=4) => self.load_half(vector, from, stride, count),
            _ => {
                self.load_half(vector, from, stride, 4);
                self.load_half(SPARE, from.plus_floats(4 * stride), stride, count - 4);
                self.wide(INSERT_HALF, vector, vector, Source::Register(SPARE))
                    .immediate(1);
            }
        }
    }

    fn store(&mut self, vector: Register, to: Memory, stride: isize, count: usize) {
        match (stride, count) {
            (1, _) if count == LANES => _ = self.wide(STORE, vector, 0, Source::Memory(to)),
            (_, 1) if LANES == 16 => self.evex(STORE_ONE, 0, vector, 0, Source::Memory(to)),
            _ if LANES == 16 => self.masked(STORE, vector, to, stride, count),
            (_, ..=4) => self.store_half(vector, to, stride, count),
            _ => {
                self.store_half(vector, to, stride, 4);
                self.wide(EXTRACT_HALF, vector, 0, Source::Register(SPARE))
                    .immediate(1);
                self.store_half(SPARE, to.plus_floats(4 * stride), stride, count - 4);
            }
        }
    }

    fn multiply(&mut self, dot: Dot, sums: &[Register], vectors: &[Register], scalar: Memory) {
        let whole = match dot {
            Dot::Floats => Some(Vex(2, 1, MUL_ADD + 0x20)),
            Dot::Pairs => Some(DOT_OF_PAIRS),
            Dot::Bytes => Some(DOT_OF_BYTES),
            Dot::SevenBits => None,
        };
        if let (16, Some(whole), &[sum], &[vector]) = (LANES, whole, sums, vectors) {
            return self.evex(
                whole,
                ALL_LANES | REPEATED,
                sum,
                vector,
                Source::Memory(scalar),
            );
        }
        self.load(SPARE, scalar, 0, LANES);
        let [free, ones] = [2, 1].map(|back| Self::VECTORS[Self::VECTORS.len() - back]);
        // Of two vectors of bytes, the first is the unsigned one.
        for (&sum, &vector) in sums.iter().zip(vectors) {
            match whole {
                Some(whole) => self.wide(whole, sum, vector, Source::Register(SPARE)),
                None => self
                    .wide(ADD_PRODUCTS_OF_BYTES, free, vector, Source::Register(SPARE))
                    .wide(ADD_PRODUCTS_OF_SHORTS, free, free, Source::Register(ones))
                    .wide(ADD_INTEGERS, sum, sum, Source::Register(free)),
            };
        }
    }

    fn apply(&mut self, primitive: Primitive, result: Register, operands: &[Source]) {
        let [a, b, c] = [0, 1, 2].map(|index| *operands.get(index).unwrap_or(&operands[0]));
        match primitive {
            Primitive::Add => self.commutative(ADD, result, a, b),
            Primitive::Mul => self.commutative(MUL, result, a, b),
            Primitive::And => self.commutative(AND, result, a, b),
            Primitive::Or => self.commutative(OR, result, a, b),
            Primitive::Xor => self.commutative(XOR, result, a, b),
            Primitive::Sub => _ = self.binary(SUB, result, a, b),
            Primitive::Div => _ = self.binary(DIV, result, a, b),
            Primitive::Max => _ = self.binary(MAX, result, a, b),
            Primitive::Min => _ = self.binary(MIN, result, a, b),
            Primitive::ToInteger => _ = self.wide(TO_INTEGER, result, 0, a),
            Primitive::ToFloat => _ = self.wide(TO_FLOAT, result, 0, a),
            Primitive::Sqrt => _ = self.wide(SQRT, result, 0, a),
            Primitive::MulAdd => self.fused(MUL_ADD, result, [a, b, c]),
            Primitive::MulSubFrom => self.fused(MUL_SUB_FROM, result, [a, b, c]),
            Primitive::Less => self.compare(0x11, result, a, b),
            Primitive::Equal => self.compare(0x00, result, a, b),
            Primitive::Blend => self.blend(result, [a, b, c]),
            Primitive::IntoExponent | Primitive::FromExponent => {
                let direction = if primitive == Primitive::IntoExponent {
                    6
                } else {
                    2
                };
                let a = Source::Register(self.in_register(a));
                self.wide(SHIFT, direction, result, a)
                    .immediate(MANTISSA_BITS as u8);
            }
            Primitive::SumOfLanes => self.fold_lanes(ADD, result, a),
            Primitive::MaxOfLanes => self.fold_lanes(MAX, result, a),
            Primitive::Scalar(_) => unreachable!("a routine with a scalar function is interpreted"),
        }
    }
}
