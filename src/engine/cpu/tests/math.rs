//! The vector functions keep to the errors that they state.

use super::setups;
use crate::engine::tests::math::check_errors;
use crate::ir::Unary;

#[test]
fn errors_are_as_stated() {
    check_errors(
        &setups(1),
        [
            (Unary::Exp, -87.0..88.0, 2e-7, 0.0),
            (Unary::Sigmoid, -87.0..f32::MAX, 3e-7, 0.0),
            (Unary::Tanh, f32::MIN..f32::MAX, 4e-7, 0.0),
            (Unary::Log, 0.0..f32::MAX, 3e-7, 0.0),
            (Unary::Floor, f32::MIN..f32::MAX, 0.0, 0.0),
            (Unary::Erf, f32::MIN..f32::MAX, 0.0, 7e-7),
        ],
    );
}
