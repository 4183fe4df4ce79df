//! The narrow products, byte for byte against the compiler's own assembler.
#![allow(unsafe_code)]

use std::arch::naked_asm;

use super::translate::{Assembler, Memory, Register};
use crate::engine::cpu::dots::Dot;

/// Each case is a way to multiply, its sums and its vectors.
fn assert_encodes<A: Assembler>(
    cases: &[(Dot, &[Register], &[Register])],
    scalar: Memory,
    assembled: unsafe extern "C" fn(),
) {
    let mut assembler = A::default();
    for &(dot, sums, vectors) in cases {
        assembler.multiply(dot, sums, vectors, scalar);
    }
    // What starts and ends every routine is left out.
    let (code, frame) = (assembler.leave(), A::default().leave());
    let start = code.iter().zip(&frame).take_while(|(a, b)| a == b).count();
    let code = &code[start..][..code.len() - frame.len()];
    // Safety: the code of a function is readable, and each of these is as long as ours should be.
    let expected = unsafe { std::slice::from_raw_parts(assembled as *const u8, code.len()) };
    assert!(code.len() > 4 * cases.len());
    assert_eq!(code, expected);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn avx512() {
    #[unsafe(naked)]
    unsafe extern "C" fn assembled() {
        naked_asm!(
            "vdpbf16ps zmm3, zmm28, dword ptr [r9 + 12]{{1to16}}",
            "vpdpbusd zmm17, zmm4, dword ptr [r9 + 12]{{1to16}}",
            "vbroadcastss zmm15, dword ptr [r9 + 12]",
            "vdpbf16ps zmm0, zmm24, zmm15",
            "vdpbf16ps zmm19, zmm9, zmm15",
            "vbroadcastss zmm15, dword ptr [r9 + 12]",
            "vpdpbusd zmm0, zmm24, zmm15",
            "vpdpbusd zmm19, zmm9, zmm15",
            "vbroadcastss zmm15, dword ptr [r9 + 12]",
            "vpmaddubsw zmm30, zmm21, zmm15",
            "vpmaddwd zmm30, zmm30, zmm31",
            "vpaddd zmm8, zmm8, zmm30",
        )
    }
    let cases: [(Dot, &[Register], &[Register]); 5] = [
        (Dot::Pairs, &[3], &[28]),
        (Dot::Bytes, &[17], &[4]),
        (Dot::Pairs, &[0, 19], &[24, 9]),
        (Dot::Bytes, &[0, 19], &[24, 9]),
        (Dot::SevenBits, &[8], &[21]),
    ];
    assert_encodes::<super::x86::X86<16>>(&cases, Memory(9, 12), assembled);
}

#[cfg(target_arch = "x86_64")]
#[test]
fn avx2() {
    #[unsafe(naked)]
    unsafe extern "C" fn assembled() {
        naked_asm!(
            "vbroadcastss ymm15, dword ptr [r9 + 12]",
            "{{vex}} vpdpbusd ymm2, ymm11, ymm15",
            "vbroadcastss ymm15, dword ptr [r9 + 12]",
            "vpmaddubsw ymm13, ymm5, ymm15",
            "{{vex3}} vpmaddwd ymm13, ymm13, ymm14",
            "{{vex3}} vpaddd ymm8, ymm8, ymm13",
        )
    }
    let cases: [(Dot, &[Register], &[Register]); 2] =
        [(Dot::Bytes, &[2], &[11]), (Dot::SevenBits, &[8], &[5])];
    assert_encodes::<super::x86::X86<8>>(&cases, Memory(9, 12), assembled);
}

#[cfg(target_arch = "aarch64")]
#[test]
fn neon() {
    #[unsafe(naked)]
    unsafe extern "C" fn assembled() {
        naked_asm!(
            ".arch armv8.6-a",
            "ldr s31, [x9, #12]",
            "bfdot v0.4s, v24.8h, v31.2h[0]",
            "bfdot v19.4s, v9.8h, v31.2h[0]",
            "ldr s31, [x9, #12]",
            "sdot v7.4s, v21.16b, v31.4b[0]",
        )
    }
    let cases: [(Dot, &[Register], &[Register]); 2] =
        [(Dot::Pairs, &[0, 19], &[24, 9]), (Dot::Bytes, &[7], &[21])];
    assert_encodes::<super::arm::Neon>(&cases, Memory(9, 12), assembled);
}
