//! Transcendental functions on vectors. Each states its error, and a test holds it to that.

use std::f32::consts::{LOG2_E, SQRT_2};

use pulp::Simd;

use super::simd::Vector;

/// ln 2 in two parts; the first has few enough bits that its products with exponents are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
/// Adding this to a float leaves its rounded value in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

impl<S: Simd> Vector<S> {
    /// Coefficients come highest power first.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut sum = self.of(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            sum = sum.mul_add(self, self.of(coefficient));
        }
        sum
    }

    /// `(2ⁿ, eʳ − 1)` with `self = n·ln 2 + r`. The power is 0 below −87.7 and infinite above 88.4.
    #[inline(always)]
    fn split_exp(self) -> (Self, Self) {
        let simd = self.0;
        let x = self.at_least(self.of(-88.0)).at_most(self.of(89.0));
        let biased = x.scale_add(LOG2_E, x.of(ROUNDER + 127.0));
        let power = x.with_bits(simd.wrapping_dyn_shl_u32s(biased.bits(), simd.splat_u32s(23)));
        let n = biased - x.of(ROUNDER + 127.0);
        let r = n.scale_add(-LN_2_LOW, n.scale_add(-LN_2_HIGH, x));
        let taylor = r.polynomial([
            1.0 / 5040.0,
            1.0 / 720.0,
            1.0 / 120.0,
            1.0 / 24.0,
            1.0 / 6.0,
            0.5,
        ]);
        (power, (r * r).mul_add(taylor, r))
    }

    /// Relative error below 2e-7 from −87 to 88.
    #[inline(always)]
    pub fn exp(self) -> Self {
        let (power, rest) = self.split_exp();
        power * (rest + self.of(1.0))
    }

    /// Relative error below 3e-7 from −87 up.
    #[inline(always)]
    pub fn sigmoid(self) -> Self {
        let (one, (power, rest)) = (self.of(1.0), self.negated().split_exp());
        one / power.mul_add(rest + one, one)
    }

    /// Relative error below 4e-7.
    #[inline(always)]
    pub fn tanh(self) -> Self {
        let (power, rest) = (self + self).at_most(self.of(40.0)).split_exp();
        let exp_less_one = power.mul_add(rest, power - self.of(1.0));
        exp_less_one / (exp_less_one + self.of(2.0))
    }

    /// Absolute error below 7e-7, by formula 7.1.26 of Abramowitz and Stegun.
    #[inline(always)]
    pub fn erf(self) -> Self {
        let one = self.of(1.0);
        let t = one / self.abs().scale_add(0.327_591_1, one);
        let series = t.polynomial([
            1.061_405_4,
            -1.453_152_1,
            1.421_413_8,
            -0.284_496_72,
            0.254_829_6,
        ]) * t;
        let magnitude = one - series * (self * self).negated().exp();
        self.if_less(self.of(0.0), magnitude.negated(), magnitude)
    }

    /// Relative error below 3e-7 for normal floats.
    #[inline(always)]
    pub fn ln(self) -> Self {
        let (simd, zero, one) = (self.0, self.of(0.0), self.of(1.0));
        // self = 2ⁿ·m with m in [√½, √2), and ln m = 2·atanh((m − 1)/(m + 1)).
        let exponent_bits = simd.wrapping_dyn_shr_u32s(self.bits(), simd.splat_u32s(23));
        let n = self.with_bits(simd.or_u32s(exponent_bits, self.of(ROUNDER).bits()))
            - self.of(ROUNDER + 127.0);
        let m = self.with_bits(simd.or_u32s(
            simd.and_u32s(self.bits(), simd.splat_u32s((1 << 23) - 1)),
            one.bits(),
        ));
        let (n, m) = (
            m.if_less(m.of(SQRT_2), n, n + one),
            m.if_less(m.of(SQRT_2), m, m * m.of(0.5)),
        );
        let s = (m - one) / (m + one);
        let series = (s * s).polynomial([2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]) * s;
        let log = n.scale_add(LN_2_HIGH, n.scale_add(LN_2_LOW, series));
        let positive = self.if_less(self.of(f32::INFINITY), log, self);
        zero.if_less(
            self,
            positive,
            self.if_equal(zero, self.of(f32::NEG_INFINITY), self.of(f32::NAN)),
        )
    }
}
