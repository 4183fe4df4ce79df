//! The choice of instruction set, and a vector of floats with ordinary operators.
#![allow(unsafe_code)]

use std::ops::{Add, Div, Mul};

use anyhow::{Result, bail};
use pulp::{Simd, WithSimd};

const CAP_VARIABLE: &str = "TRAINER_ISA";

#[derive(Clone, Copy, Debug)]
pub enum Isa {
    /// Whatever the compiler makes of four-lane arrays.
    Portable,
    /// The tile shapes of AVX-512, on any machine.
    #[cfg(test)]
    PortableWide,
    #[cfg(target_arch = "x86_64")]
    Avx2(pulp::x86::V3),
    #[cfg(target_arch = "x86_64")]
    Avx512(pulp::x86::V4),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
}

impl Isa {
    /// Those that this machine has, with their rank, the best last.
    pub fn available() -> Vec<(usize, Isa)> {
        #[allow(unused_mut, reason = "some machines have no more")]
        let mut found = vec![(0, Isa::Portable)];
        #[cfg(target_arch = "x86_64")]
        {
            found.extend(pulp::x86::V3::try_new().map(|simd| (1, Isa::Avx2(simd))));
            found.extend(pulp::x86::V4::try_new().map(|simd| (2, Isa::Avx512(simd))));
        }
        #[cfg(target_arch = "aarch64")]
        found.extend(pulp::aarch64::Neon::try_new().map(|simd| (1, Isa::Neon(simd))));
        found
    }

    /// The best that the machine has and the environment allows.
    pub fn detect() -> Result<Isa> {
        let cap = match std::env::var(CAP_VARIABLE)
            .unwrap_or_default()
            .to_ascii_lowercase()
            .as_str()
        {
            "portable" => 0,
            "avx2" | "neon" => 1,
            "avx512" | "" => 2,
            other => bail!("{CAP_VARIABLE} is `{other}`; it can be portable, avx2, avx512 or neon"),
        };
        let allowed = Self::available()
            .into_iter()
            .rfind(|&(rank, _)| rank <= cap);
        Ok(allowed.map_or(Isa::Portable, |(_, isa)| isa))
    }

    /// Runs `work` compiled for this instruction set. All that it calls must be `#[inline(always)]`.
    #[inline(always)]
    pub fn run<W: WithSimd>(self, work: W) -> W::Output {
        match self {
            Isa::Portable => Simd::vectorize(pulp::Scalar128b, work),
            #[cfg(test)]
            Isa::PortableWide => Simd::vectorize(pulp::Scalar512b, work),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(simd) => Simd::vectorize(simd, work),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(simd) => Simd::vectorize(simd, work),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon(simd) => Simd::vectorize(simd, work),
        }
    }

    pub fn lanes(self) -> usize {
        struct Lanes;
        impl WithSimd for Lanes {
            type Output = usize;

            fn with_simd<S: Simd>(self, _: S) -> usize {
                S::F32_LANES
            }
        }
        self.run(Lanes)
    }
}

/// Gives a type that has an `unsafe fn run<S: Simd>(&self, S)` a method that runs it on a given
/// instruction set. Whoever builds a value of that type answers for its pointers.
macro_rules! runs_with_simd {
    ($work:ty) => {
        impl pulp::WithSimd for &$work {
            type Output = ();

            #[inline(always)]
            fn with_simd<S: pulp::Simd>(self, simd: S) {
                unsafe { self.run(simd) }
            }
        }

        impl $work {
            // One copy per instruction set is enough; inlined, they multiply the build time.
            #[inline(never)]
            pub fn run_on(&self, isa: $crate::engine::cpu::simd::Isa) {
                isa.run(self)
            }
        }
    };
}
pub(super) use runs_with_simd;

#[derive(Clone, Copy)]
pub struct Vector<S: Simd>(pub S, pub S::f32s);

impl<S: Simd> Vector<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self(simd, simd.splat_f32s(value))
    }

    /// Another value in every lane.
    #[inline(always)]
    pub fn of(self, value: f32) -> Self {
        Self::splat(self.0, value)
    }

    /// Safety: a whole vector is readable there.
    #[inline(always)]
    pub unsafe fn load(simd: S, from: *const f32) -> Self {
        Self(simd, unsafe { from.cast::<S::f32s>().read_unaligned() })
    }

    #[inline(always)]
    pub fn magnitude(self) -> Self {
        // `pulp`'s own is not inlined.
        Self(
            self.0,
            self.0
                .and_f32s(self.1, self.of(f32::from_bits(u32::MAX >> 1)).1),
        )
    }

    #[inline(always)]
    pub fn total(self) -> f32 {
        self.0.reduce_sum_f32s(self.1)
    }

    /// Reads at most `count` floats; the other lanes are 0.
    /// Safety: so many floats are readable there.
    #[inline(always)]
    pub unsafe fn load_some(simd: S, from: *const f32, count: usize) -> Self {
        if count >= S::F32_LANES {
            return unsafe { Self::load(simd, from) };
        }
        let mask = simd.mask_between_m32s(0, count as u32).mask();
        Self(simd, unsafe {
            simd.mask_load_ptr_f32s(pulp::MemMask::new(mask), from)
        })
    }

    /// Safety: a whole vector is writable there.
    #[inline(always)]
    pub unsafe fn store(self, to: *mut f32) {
        unsafe { to.cast::<S::f32s>().write_unaligned(self.1) }
    }

    /// Safety: so many floats are writable there.
    #[inline(always)]
    pub unsafe fn store_some(self, to: *mut f32, count: usize) {
        if count >= S::F32_LANES {
            return unsafe { self.store(to) };
        }
        self.0
            .partial_store_f32s(unsafe { std::slice::from_raw_parts_mut(to, count) }, self.1);
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0, self.0.mul_add_e_f32s(self.1, factor.1, addend.1))
    }

    /// On x86 a NaN in `self` comes through.
    #[inline(always)]
    pub fn at_least(self, bound: Self) -> Self {
        Self(self.0, self.0.max_f32s(bound.1, self.1))
    }

    #[inline(always)]
    pub fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        Self(
            self.0,
            self.0
                .select_f32s(self.0.equal_f32s(self.1, other.1), then.1, otherwise.1),
        )
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $pulp:ident),*) => {$(
        impl<S: Simd> $trait for Vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0, self.0.$pulp(self.1, other.1))
            }
        }
    )*};
}
operators!(Add add add_f32s, Mul mul mul_f32s, Div div div_f32s);
