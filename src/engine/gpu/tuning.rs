//! Every number that suits GPUs, with its reason. Sizes are in words of four bytes unless they say
//! otherwise. They follow from how such devices are built; none has been fitted on hardware.

use crate::engine::target::Target;
use crate::graph::{FusionLimits, Looping};

/// What neighbouring threads read in one transaction.
pub const LINE: usize = 32;

pub const TARGET: Target = Target {
    // No cache keeps a tensor from one dispatch to the next, whatever its size.
    large_tensor: usize::MAX,
    thin_rows: 8192,
    // Every dispatch is recorded ahead anyway, and small ones would leave the device idle.
    looping: Looping::Unrolls,
    flops_per_cached_value: 1024,
    // A part of a batch takes as many dispatches as the whole, so only want of memory splits one.
    comfortable_bytes: 1 << 30,
    comfortable_bytes_per_step: 128 << 10,
    tracks: None,
};

/// A step that touches more pages than can be bound has the program fused again with the next of these.
pub const FUSIONS: [FusionLimits; 3] = [fusion(40, 3), fusion(8, 3), fusion(1, 0)];

const fn fusion(group: usize, recomputed: usize) -> FusionLimits {
    FusionLimits {
        group,
        open_groups: 8,
        recomputed,
    }
}

/// The threads that keep a device busy: a card of its own, one beside the processor, and a software one.
pub const BUSY_THREADS: [usize; 3] = [32 << 10, 8 << 10, 512];
/// Of a workgroup that is no tile. Vulkan promises no more.
pub const THREADS: usize = 128;

// Products.

/// What one workgroup computes: `[rows, columns]` of the result, in blocks that each thread keeps in
/// registers, from `depth` values of both operands at a time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tile {
    pub size: [usize; 2],
    pub block: [usize; 2],
    pub depth: usize,
}

impl Tile {
    pub fn threads(self) -> usize {
        self.size[0] / self.block[0] * (self.size[1] / self.block[1])
    }
}

/// Each takes under 16 KB of a workgroup's memory, which every device has.
pub const TILES: [Tile; 10] = [
    tile([128, 128], [8, 8], 8),
    tile([64, 64], [8, 8], 8),
    tile([64, 64], [4, 4], 16),
    tile([128, 32], [8, 4], 8),
    tile([32, 128], [4, 8], 8),
    tile([32, 32], [4, 4], 16),
    tile([128, 16], [4, 4], 8),
    tile([16, 128], [4, 4], 8),
    tile([32, 16], [4, 4], 8),
    tile([16, 32], [4, 4], 8),
];

const fn tile(size: [usize; 2], block: [usize; 2], depth: usize) -> Tile {
    Tile { size, block, depth }
}

/// In multiply-adds: reading a value from the device's memory, and from a workgroup's own.
pub const GLOBAL_READ_COST: usize = 16;
pub const SHARED_READ_COST: usize = 2;
/// Cutting a product's depth costs a dispatch, which only a long one repays.
pub const LEAST_CUT_DEPTH: usize = 1024;
pub const LEAST_PART_DEPTH: usize = 256;
/// Each part is an operand of the step that adds them.
pub const MOST_PRODUCT_PARTS: usize = 64;

// Sums.

/// A thread adds at least so many terms before a workgroup's threads meet.
pub const FEWEST_TERMS: usize = 4;
/// With more for each thread than this, a sum is cut into parts of about the next.
pub const MOST_TERMS: usize = 64;
pub const PART_TERMS: usize = 16;

// Memory, in bytes.

/// Weights pass to the device and back in pieces, so that they never exist a third time.
pub const TRANSFER_BYTES: usize = 4 << 20;
/// The most that wgpu asks of a driver for a small buffer.
pub const BLOCK_BYTES: u64 = 64 << 20;
/// What a driver takes to start, unless it is measured to take more, and then to compile shaders. These, and
/// the bytes for each shader, were measured on lavapipe.
pub const DRIVER_BYTES: u64 = 96 << 20;
pub const COMPILER_BYTES: u64 = 32 << 20;
pub const SHADER_BYTES: u64 = 640 << 10;
/// Estimates, for each dispatch and for each node while it is compiled.
pub const DISPATCH_BYTES: u64 = 4 << 10;
pub const NODE_BYTES: u64 = 1 << 10;
