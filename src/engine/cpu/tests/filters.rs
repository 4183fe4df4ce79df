//! The kernels that take only some convolutions.

use super::check;
use crate::engine::cpu::rewrites::Kernel;
use crate::engine::tests::harness::window;
use crate::engine::tests::ops::convolution;
use crate::ir::{Pooling, Unary};

#[test]
fn winograd_with_many_channels() {
    check("Winograd", 2, |net| {
        convolution(
            net,
            [7, 7, 67],
            70,
            window([3, 3], [1, 1], [1, 1], [1; 4]),
            1,
        )
    });
}

#[test]
fn winograd_with_many_tiles() {
    check("Winograd", 3, |net| {
        let y = convolution(
            net,
            [31, 30, 11],
            19,
            window([3, 3], [1, 1], [1, 1], [2, 0, 0, 1]),
            1,
        )?;
        net.b.unary(Unary::Relu, y)
    });
}

#[test]
fn a_filter_before_a_max_pool_gets_its_gradient_from_the_winning_patches() {
    let plain = |size, stride| window(size, stride, [1, 1], [0; 4]);
    for (image, filters, taps, pool) in [
        ([19, 28, 1], 6, plain([5, 5], [1, 1]), plain([2, 2], [2, 2])),
        ([9, 10, 7], 11, plain([2, 5], [1, 1]), plain([3, 2], [3, 2])),
        (
            [17, 15, 3],
            3,
            window([12, 3], [2, 1], [1, 1], [6, 2, 0, 1]),
            plain([2, 3], [2, 4]),
        ),
        (
            [11, 14, 2],
            4,
            window([3, 4], [1, 2], [2, 1], [1, 0, 2, 1]),
            plain([3, 3], [3, 3]),
        ),
    ] {
        let kernels = check(&format!("{taps} before {pool}"), 4, |net| {
            let y = convolution(net, image, filters, taps, 1)?;
            let positive = net.b.unary(Unary::Relu, y)?;
            net.b.pool(Pooling::Max, positive, pool)
        });
        let is_sparse = |kernel: &Kernel| matches!(kernel, Kernel::PatchSums(_));
        assert!(kernels.iter().any(is_sparse), "{taps} before {pool}");
    }
}
