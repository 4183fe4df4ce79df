//! The transforms of F(4×4, 3×3): `Y = Aᵀ[(G·g·Gᵀ) ⊙ (Bᵀ·d·B)]A`.
//!
//! They evaluate polynomials at 0, ±5/8, ±3/2 and infinity, which rounds less than the usual 0, ±1, ±2.

use std::ops::{Add, Mul, Sub};

use crate::engine::cpu::jit::Number;

const A: f32 = 0.625;
const B: f32 = 1.5;
const A2: f32 = A * A;
const B2: f32 = B * B;
/// For 0, ±A and ±B: one over the product of the distances to the other finite points.
const WEIGHTS: [f32; 3] = [
    1.0 / (A2 * B2),
    0.5 / (A2 * (A2 - B2)),
    0.5 / (B2 * (B2 - A2)),
];

/// `None` is a zero beyond the image, which costs nothing.
#[derive(Clone, Copy)]
pub struct Cell<'a>(pub Option<Number<'a>>);

#[derive(Clone, Copy, PartialEq)]
pub enum Transform {
    /// `Bᵀ`
    Input,
    /// `G`
    Filter,
    /// `Aᵀ`
    Output,
    /// `A`
    OutputGradient,
    /// `Gᵀ`
    FilterGradient,
}

impl Transform {
    /// The side of the square that it takes, and of the one that it gives.
    pub fn sides(self) -> [usize; 2] {
        match self {
            Self::Input => [6, 6],
            Self::Filter => [3, 6],
            Self::Output => [6, 4],
            Self::OutputGradient => [4, 6],
            Self::FilterGradient => [6, 3],
        }
    }

    /// Transforms the columns and then the rows. Both functions take a row and a column.
    pub fn apply<'a>(
        self,
        read: impl Fn(usize, usize) -> Cell<'a>,
        mut write: impl FnMut(usize, usize, Cell<'a>),
    ) {
        let [taken, given] = self.sides();
        let column =
            |column| self.line(&(0..taken).map(|row| read(row, column)).collect::<Vec<_>>());
        let columns: Vec<_> = (0..taken).map(column).collect();
        for row in 0..given {
            let cells = self.line(&columns.iter().map(|column| column[row]).collect::<Vec<_>>());
            cells
                .into_iter()
                .enumerate()
                .for_each(|(column, cell)| write(row, column, cell));
        }
    }

    fn line<'a>(self, x: &[Cell<'a>]) -> Vec<Cell<'a>> {
        let halves = || (x[1] + x[2], x[1] - x[2], x[3] + x[4], x[3] - x[4]);
        let [at_zero, at_a, at_b] = WEIGHTS;
        match self {
            Self::Input => {
                let (even_a, odd_a) = (x[4] - x[2] * B2, x[3] - x[1] * B2);
                let (even_b, odd_b) = (x[4] - x[2] * A2, x[3] - x[1] * A2);
                vec![
                    even_a + x[0] * (A2 * B2) - x[2] * A2,
                    even_a + odd_a * A,
                    even_a - odd_a * A,
                    even_b + odd_b * B,
                    even_b - odd_b * B,
                    x[5] - x[3] * B2 - odd_a * A2,
                ]
            }
            Self::Filter => {
                let (even_a, even_b) = (
                    x[0] * at_a + x[2] * (A2 * at_a),
                    x[0] * at_b + x[2] * (B2 * at_b),
                );
                let (odd_a, odd_b) = (x[1] * (A * at_a), x[1] * (B * at_b));
                vec![
                    x[0] * at_zero,
                    even_a + odd_a,
                    even_a - odd_a,
                    even_b + odd_b,
                    even_b - odd_b,
                    x[2],
                ]
            }
            Self::Output => {
                let (even_a, odd_a, even_b, odd_b) = halves();
                vec![
                    x[0] + even_a + even_b,
                    odd_b * B + odd_a * A,
                    even_b * B2 + even_a * A2,
                    x[5] + odd_b * (B * B2) + odd_a * (A * A2),
                ]
            }
            Self::OutputGradient => {
                let (even_a, odd_a) = (x[0] + x[2] * A2, x[1] + x[3] * A2);
                let (even_b, odd_b) = (x[0] + x[2] * B2, x[1] + x[3] * B2);
                vec![
                    x[0],
                    even_a + odd_a * A,
                    even_a - odd_a * A,
                    even_b + odd_b * B,
                    even_b - odd_b * B,
                    x[3],
                ]
            }
            Self::FilterGradient => {
                let (even_a, odd_a, even_b, odd_b) = halves();
                vec![
                    x[0] * at_zero + even_b * at_b + even_a * at_a,
                    odd_b * (B * at_b) + odd_a * (A * at_a),
                    x[5] + even_b * (B2 * at_b) + even_a * (A2 * at_a),
                ]
            }
        }
    }
}

impl Add for Cell<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(
            self.0
                .zip(other.0)
                .map(|(a, b)| a + b)
                .or(self.0)
                .or(other.0),
        )
    }
}

impl Sub for Cell<'_> {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(other.0.map(|b| self.0.unwrap_or(b.of(0.0)) - b).or(self.0))
    }
}

impl Mul<f32> for Cell<'_> {
    type Output = Self;

    fn mul(self, factor: f32) -> Self {
        Self(self.0.map(|value| value * value.of(factor)))
    }
}
