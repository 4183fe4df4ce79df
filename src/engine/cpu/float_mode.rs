//! The processor's switches and flags for floating-point arithmetic, which belong to each thread.
#![allow(unsafe_code)]

/// Round to nearest, and trap on nothing: MXCSR on x86-64, FPCR or FPSCR on Arm.
const STANDARD: u64 = if cfg!(target_arch = "x86_64") {
    0x1f80
} else {
    0
};
/// Flush-to-zero and denormals-are-zero, or Arm's FZ.
const FLUSHING: u64 = if cfg!(target_arch = "x86_64") {
    0x8040
} else {
    1 << 24
};

/// Dropping it gives the thread its earlier switches and flags back.
pub struct FloatMode(u64);

impl FloatMode {
    /// Whatever the caller has chosen for itself must neither change results nor trap.
    pub fn standard() -> Self {
        Self(exchange(STANDARD))
    }

    /// Subnormal floats count as 0. Fading gradients and Adam's moments make them, and some processors
    /// are a hundred times slower on them.
    pub fn flushing() -> Self {
        Self(exchange(STANDARD | FLUSHING))
    }
}

impl Drop for FloatMode {
    fn drop(&mut self) {
        exchange(self.0);
    }
}

/// On 64-bit Arm, the high half holds the flags, FPSR.
#[allow(unused_mut, unused_variables, unused_assignments)]
fn exchange(new: u64) -> u64 {
    let mut old = 0u64;
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut old, in(reg) &new, options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    unsafe {
        let flags: u64;
        std::arch::asm!("mrs {}, fpcr", "mrs {}, fpsr", out(reg) old, out(reg) flags, options(nostack));
        std::arch::asm!("msr fpcr, {}", "msr fpsr, {}", in(reg) new & 0xffff_ffff, in(reg) new >> 32, options(nostack));
        old |= flags << 32;
    }
    #[cfg(all(target_arch = "arm", any(target_abi = "eabihf", target_os = "android")))]
    unsafe {
        let both: u32;
        std::arch::asm!(".fpu vfpv2", "vmrs {}, fpscr", "vmsr fpscr, {}", out(reg) both, in(reg) new as u32, options(nostack));
        old = both.into();
    }
    old
}
