//! The routines of one program.
#![allow(unsafe_code)]

use std::sync::{Arc, LazyLock};

use anyhow::{Context, Result};

use super::code_memory::{Code, executable};
use super::translate::{Assembler, Translation, translate};
use super::{Routine, interpret};
use crate::engine::cpu::dots::Dot;
use crate::engine::cpu::simd::Isa;
use crate::engine::cpu::tuning::LINE;

/// What a routine is written for.
#[derive(Clone, Copy)]
pub struct Processor {
    pub lanes: usize,
    /// Vector registers.
    pub registers: usize,
    translate: Option<fn(&Routine) -> Translation>,
}

impl Processor {
    pub const INTERPRETER: Self = Self {
        lanes: interpret::LANES,
        registers: 0,
        translate: None,
    };

    pub fn widest(isa: Isa) -> Self {
        // A sandbox may forbid a process to make code.
        static MAY_MAKE_CODE: LazyLock<bool> = LazyLock::new(|| executable(&[]).is_ok());
        match isa {
            _ if !*MAY_MAKE_CODE => Self::INTERPRETER,
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => Self::native::<super::x86::X86<8>>(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => Self::native::<super::x86::X86<16>>(),
            #[cfg(all(
                target_arch = "aarch64",
                any(target_os = "linux", target_os = "android", target_os = "macos")
            ))]
            Isa::Neon(_) => Self::native::<super::arm::Neon>(),
            _ => Self::INTERPRETER,
        }
    }

    /// For rows of a few columns, and for lanes that lie apart in memory, which AVX-512 is not given.
    pub fn narrow(isa: Isa) -> Self {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => Self::widest(Isa::Avx2(*simd)),
            _ => Self::widest(isa),
        }
    }

    #[allow(dead_code, reason = "some machines have no assembler")]
    fn native<A: Assembler>() -> Self {
        Self {
            lanes: A::LANES,
            registers: A::VECTORS.len(),
            translate: Some(translate::<A>),
        }
    }

    /// Without the registers that this way of multiplying keeps for itself: the last ones.
    pub fn for_dot(self, dot: Dot) -> Self {
        let kept = if dot == Dot::SevenBits { 2 } else { 0 };
        Self {
            registers: self.registers.saturating_sub(kept),
            ..self
        }
    }

    pub fn is_native(self) -> bool {
        self.translate.is_some()
    }
}

#[derive(Clone)]
pub struct Entry {
    /// The floats of scratch memory that a call needs.
    pub frame_size: usize,
    body: Body,
}

#[derive(Clone)]
enum Body {
    /// Offsets into the library.
    Native {
        code: usize,
        constants: usize,
    },
    Interpreted(Arc<Routine>),
}

#[derive(Default)]
pub struct Writer(Vec<u8>);

impl Writer {
    pub fn add(&mut self, routine: Routine, processor: Processor) -> Entry {
        let Some(translate) = processor.translate else {
            return Entry {
                frame_size: interpret::frame_size(&routine).next_multiple_of(LINE),
                body: Body::Interpreted(routine.into()),
            };
        };
        let Translation {
            code,
            constants,
            frame_size,
        } = translate(&routine);
        let body = Body::Native {
            constants: self.append(bytemuck::cast_slice(&constants)),
            code: self.append(&code),
        };
        Entry {
            frame_size: frame_size.next_multiple_of(LINE),
            body,
        }
    }

    fn append(&mut self, bytes: &[u8]) -> usize {
        let start = self.0.len().next_multiple_of(64);
        self.0.resize(start, 0);
        self.0.extend(bytes);
        start
    }

    pub fn finish(self) -> Result<Library> {
        let code = (!self.0.is_empty())
            .then(|| executable(&self.0))
            .transpose();
        code.map(Library)
            .context("cannot get memory for compiled steps")
    }
}

pub struct Library(Option<Code>);

#[cfg(target_arch = "x86_64")]
type Function = unsafe extern "sysv64" fn(*mut f32, *const u8);
#[cfg(not(target_arch = "x86_64"))]
type Function = unsafe extern "C" fn(*mut f32, *const u8);

impl Library {
    /// In bytes.
    pub fn size(&self) -> usize {
        self.0.as_deref().map_or(0, <[u8]>::len)
    }

    /// Safety: the entry must be from this library's writer. The frame starts with the routine's pointers,
    /// which the call uses up.
    #[inline]
    pub unsafe fn call(&self, entry: &Entry, frame: *mut f32) {
        match entry.body {
            Body::Native { code, constants } => unsafe {
                let start = self.0.as_deref().unwrap_or_default().as_ptr();
                std::mem::transmute::<*const u8, Function>(start.add(code))(
                    frame,
                    start.add(constants),
                )
            },
            Body::Interpreted(ref routine) => unsafe { interpret::run(routine, frame) },
        }
    }
}
