//! Transcendental functions in primitives. Each states its error, and a test holds it to that.

use std::f32::consts::{LOG2_E, SQRT_2};

use super::point::Number;
use crate::engine::cpu::jit::routine::Primitive;

/// ln 2 in two parts; the first has few enough bits that its products with exponents are exact.
const LN_2_HIGH: f32 = 355.0 / 512.0;
const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
/// Adding this to a float leaves its rounded value in the low bits.
const ROUNDER: f32 = (3 << 22) as f32;

impl Number<'_> {
    /// Coefficients come highest power first.
    fn polynomial(self, coefficients: &[f32]) -> Self {
        let highest = self.of(coefficients[0]);
        coefficients[1..].iter().fold(highest, |sum, &coefficient| {
            sum * self + self.of(coefficient)
        })
    }

    /// `(2ⁿ, eʳ − 1)` with `self = n·ln 2 + r`, at most `ceiling`. The power is 0 below −87.7 and
    /// infinite above 88.4.
    fn split_exp(self, ceiling: f32) -> (Self, Self) {
        let x = self.at_least(self.of(-88.0)).at_most(self.of(ceiling));
        let biased = x * x.of(LOG2_E) + x.of(ROUNDER + 127.0);
        let n = biased - x.of(ROUNDER + 127.0);
        let r = x - n * x.of(LN_2_HIGH) - n * x.of(LN_2_LOW);
        // A minimax fit, with a relative error below 2e-8.
        let slope = r.polynomial(&[
            0.001_388_251,
            0.008_366_58,
            0.041_667_2,
            0.166_665_43,
            0.499_999_97,
            1.0,
        ]);
        (biased.apply(Primitive::IntoExponent, &[]), r * slope)
    }

    /// Exact. From 2²³ on, floats are whole, so a sum that reaches it is rounded.
    pub fn floor(self) -> Self {
        let (size, whole) = (self.abs(), self.of((1 << 23) as f32));
        let nearest = size + whole - whole;
        let nearest = self.if_less(self.of(0.0), -nearest, nearest);
        let below = self.if_less(nearest, nearest - self.of(1.0), nearest);
        size.if_less(whole, below, self)
    }

    /// Relative error below 2e-7 from −87 to 88.
    pub fn exp(self) -> Self {
        let (power, rest) = self.split_exp(89.0);
        power * (rest + self.of(1.0))
    }

    /// Relative error below 3e-7 from −87 up.
    pub fn sigmoid(self) -> Self {
        let one = self.of(1.0);
        one / (one + (-self).exp())
    }

    /// Relative error below 4e-7.
    pub fn tanh(self) -> Self {
        let (power, rest) = self.apply(Primitive::Add, &[self]).split_exp(40.0);
        let exp_less_one = power - self.of(1.0) + power * rest;
        exp_less_one / (exp_less_one + self.of(2.0))
    }

    /// Absolute error below 7e-7, by formula 7.1.26 of Abramowitz and Stegun.
    pub fn erf(self) -> Self {
        let one = self.of(1.0);
        let t = one / (one + self.abs() * self.of(0.327_591_1));
        let series = t.polynomial(&[
            1.061_405_4,
            -1.453_152_1,
            1.421_413_8,
            -0.284_496_72,
            0.254_829_6,
        ]) * t;
        let magnitude = one - series * (-(self * self)).exp();
        self.if_less(self.of(0.0), -magnitude, magnitude)
    }

    /// Relative error below 3e-7 for normal floats.
    pub fn ln(self) -> Self {
        let (zero, one) = (self.of(0.0), self.of(1.0));
        // self = 2ⁿ·m with m in [√½, √2), and ln m = 2·atanh((m − 1)/(m + 1)).
        let exponent = self.apply(Primitive::FromExponent, &[]);
        let n = exponent.apply(Primitive::Or, &[self.of(ROUNDER)]) - self.of(ROUNDER + 127.0);
        let mantissa = self.apply(Primitive::And, &[self.of_bits((1 << 23) - 1)]);
        let m = mantissa.apply(Primitive::Or, &[one]);
        let (n, m) = (
            m.if_less(m.of(SQRT_2), n, n + one),
            m.if_less(m.of(SQRT_2), m, m * m.of(0.5)),
        );
        let s = (m - one) / (m + one);
        let series = (s * s).polynomial(&[2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]) * s;
        let log = series + n * n.of(LN_2_LOW) + n * n.of(LN_2_HIGH);
        let positive = self.if_less(self.of(f32::INFINITY), log, self);
        let not_positive = self.if_equal(zero, self.of(f32::NEG_INFINITY), self.of(f32::NAN));
        zero.if_less(self, positive, not_positive)
    }
}
