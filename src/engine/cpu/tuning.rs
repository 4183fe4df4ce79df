//! Every number that was fitted to processors, with its reason. Sizes are in floats unless they say
//! otherwise. A comment also covers the numbers after it that have none.

use crate::engine::target::{Target, Tracks};
use crate::graph::{FusionLimits, Looping, Tiles};

/// A cache line.
pub const LINE: usize = 16;

pub const TARGET: Target = Target {
    // Smaller tensors stay in the L2 cache.
    large_tensor: 128 << 10,
    thin_rows: 512,
    looping: Looping::Runs {
        // A block of queries is the depth of the products for the keys' gradients, which less would not repay.
        tiles: Tiles {
            queries: 64,
            most_untiled_keys: 128,
        },
        // One product for all turns is fastest, unless it does little but write its result.
        hoisted_depth: Some(33),
    },
    flops_per_cached_value: 64,
    // Past this, the parts of a batch are still large enough to be efficient.
    comfortable_bytes: 32 << 20,
    comfortable_bytes_per_step: 128 << 10,
    // A part reads every weight, and a track sums every gradient, which only so much work repays.
    tracks: Some(Tracks {
        most: 4,
        flops_per_weight_in_halves: 96,
        flops_per_weight: 384,
        flops_per_product: 1 << 20,
        cached_results: 1 << 18,
        most_results: 1 << 21,
        rows_per_turn: [8, 16],
        cached_matrix: 128 << 10,
    }),
};
/// A larger group would push its tiles out of the L1 cache.
pub const FUSION: FusionLimits = FusionLimits {
    group: 40,
    open_groups: 8,
    recomputed: 3,
};

// Which kernel takes an op.

/// Winograd's transforms pay only with so many channels, and so many tiles times channels times filters.
pub const FEWEST_WINOGRAD_CHANNELS: usize = 8;
pub const LEAST_WINOGRAD_WORK: usize = 1 << 15;
/// Every tap is code of its own. Larger filters run as grouped products.
pub const MOST_DEPTHWISE_TAPS: usize = 128;
/// The same for a max pool, beside the general kernel.
pub const MOST_FUSED_TAPS: usize = 16;
/// The costs below count vectors of this width on every processor, so that all choose alike.
pub const COSTED_LANES: usize = 8;
/// Per vector, moving a tap's share into place costs as much as this many multiply-adds.
pub const SHARE_MOVE_COST: usize = 8;
/// Each tap of a row is code of its own, and its shares take memory: so many times the operands' at most.
pub const MOST_SHIFTED_TAPS: usize = 16;
pub const MOST_SHARES_GROWTH: usize = 4;
/// In multiply-adds of a product: one that loads its own vector, and finding a patch.
pub const LOADING_COST: usize = 2;
pub const PATCH_COST: usize = 5;

// Sweeps, and sums that threads share.

/// A few tensors' pieces share the L2 cache.
pub const LARGEST_PIECE: usize = 16 << 10;
/// Enough to keep threads evenly busy, and few enough that their partial sums stay small.
pub const FEWEST_PIECES: usize = 8;
pub const MOST_PIECES: usize = 64;
/// With fewer for each thread, and some left over, the threads do better to share each piece.
pub const FEWEST_UNEVEN_PIECES: usize = 3;
/// It bounds the time spent comparing steps.
pub const MOST_SWEPT_STEPS: usize = 256;
/// A piece must cover this many times what it shares with the others, or sums over them.
pub const PIECE_PER_SHARED: usize = 2;
/// Or else a packed matrix must stay in the L2 cache, with enough rows of a piece going by it.
pub const LARGEST_CACHED_MATRIX: usize = 32 << 10;
pub const FEWEST_PIECE_ROWS: usize = 24;
/// Each partial sum is memory, and one more term to add.
pub const MOST_PARTIAL_SUMS: usize = 8;
/// A result this small leaves threads nothing to share but its sum, in parts of this depth.
pub const SMALL_RESULT: usize = 1 << 15;
pub const PARTIAL_DEPTH: usize = 1024;
/// Each half of so large a `b` stays with the core that updates it, if the result is no larger than the next.
pub const LARGE_OPERAND: usize = 1 << 16;
pub const LARGEST_HALVED_RESULT: usize = 1 << 17;

// Tasks. Costs are in operations of a product.

/// The least that repays waking another thread.
pub const WORTH_A_HANDOVER: usize = 100_000;
/// With this much for each, a thread gets several tasks, so that a slow one holds up no other.
pub const WORTH_BALANCING: usize = 1_500_000;
/// One term of a fused step, for one element.
pub const TERM_COST: u64 = 2;
/// Reading and writing one element, which waits for memory.
pub const MOVE_COST: u64 = 16;
/// Columns are cut finer than the threads need only while each task keeps so many panels.
pub const FEWEST_TASK_PANELS: usize = 4;
/// Tasks that share columns each pack them, which only so many rows repay.
pub const FEWEST_PACKING_ROWS: usize = 192;
/// Fewer samples are read sooner than they are handed to another thread.
pub const FEWEST_ROWS_PER_THREAD: usize = 4;
/// A waiting thread spins this often, then yields this often, then sleeps.
pub const SPINS: u32 = 2_000;
pub const YIELDS: u32 = 2_000;

// Fused steps.

/// Elements times terms in a tile: enough to hide the call, and little enough to share among threads.
pub const TILE_WORK: usize = 128 << 10;
pub const SMALLEST_TILE: usize = 512;
pub const LARGEST_TILE: usize = 16 << 10;
/// Random values are made a tile at a time, and should stay in the L1 cache.
pub const LARGEST_RANDOM_TILE: usize = 2 << 10;
/// Partial results are added in the order of their tasks, so the tasks depend on the shape alone.
pub const MAX_REDUCING_TASKS: usize = 16;
pub const ELEMENTS_PER_REDUCING_TASK: usize = 16 << 10;
/// Streams of one layout that start at most this far apart share a pointer.
pub const NEARBY: usize = 1 << 16;

// Products.

/// A panel of this depth stays in the L1 cache, or next to it under AVX-512.
pub const MAX_DEPTH: usize = 256;
/// Floats of `b` that are packed at a time; they stay in the L2 cache.
pub const PACKED_BLOCK: usize = 36 << 10;
/// Floats of `a` and of the result that go by one panel before the next.
pub const ROW_GROUP: usize = 32 << 10;
pub const MOST_GROUP_BLOCKS: usize = 8;
/// Floats of `a` in one call of a routine, if that is more than the fewest rows.
pub const ROW_BLOCK: usize = 6 << 10;
pub const FEWEST_BLOCK_ROWS: usize = 48;
/// `b` is read in place if its rows are this close, or if no more rows of `a` go by it.
pub const CLOSE_ROWS: usize = 32;
pub const FEW_ROWS: usize = 12;
/// The most rows or columns that are packed at once.
pub const MAX_SIDE: usize = 640;
/// The most rows of sums that a block holds in registers.
pub const MOST_SUM_ROWS: usize = 12;
/// A shorter depth is unrolled whole.
pub const SHORTEST_LOOPED_DEPTH: usize = 16;
/// A transposed `a` is copied if its steps in depth are this far apart, and so many columns go by it.
pub const FAR_DEPTH: usize = 256;
pub const FEWEST_COPYING_COLUMNS: usize = 48;
/// The floats of a copy of `a`.
pub const LEFT_COPY: usize = 80 << 10;
/// The words and the rows of `a` that threads narrow together, where so many columns go by them.
pub const SLAB: usize = 512 << 10;
pub const MOST_SLAB_ROWS: usize = 1152;
pub const FEWEST_SLAB_COLUMNS: usize = 192;
/// Smaller products would spend more on narrowing than they save.
pub const FEWEST_NARROW_ROWS: usize = 8;
pub const FEWEST_NARROW_COLUMNS: usize = 32;
pub const SHORTEST_NARROW_DEPTH: usize = 32;
/// Activations wait in bfloat16 if they are as much as so many large tensors, which no cache holds.
pub const LARGE_TENSORS_TO_NARROW: usize = 64;
/// The depth that shares a scale. A language model's few large activations coarsen all of theirs.
pub const SCALED_DEPTH: usize = 128;
/// The columns of `b` that are narrowed at a time.
pub const NARROWED_COLUMNS: usize = 128;
/// The patches of so many windows stay in the L1 cache while the filters take turns.
pub const CACHED_WINDOWS: usize = 256;

// Winograd.

/// The channels that are transformed together, whose planes stay in the L2 cache.
pub const CHANNEL_BLOCK: usize = 64;
/// Enough tiles to repay transforming the filters once more for them.
pub const TILE_BLOCK: usize = 48;
pub const LONGEST_SINGLE_BLOCK: usize = 64;
/// With so many tiles, the filters are transformed once for all blocks, unless they are too large.
pub const FEWEST_SHARING_TILES: usize = 4 * TILE_BLOCK;
pub const MOST_SHARED_FLOATS: usize = 1 << 20;

// Fetching ahead.

/// How far a stream of points is read ahead, in floats.
pub const STREAM_DISTANCE: isize = 512;
/// A pointer that covers fewer floats in a routine is on a table that stays in the cache.
pub const SHORTEST_STREAM: usize = 512;
/// More lines at once would keep a block waiting.
pub const MOST_LINES: usize = 32;
/// How far a matrix is read ahead while it is packed.
pub const ROWS_FETCHED_AHEAD: usize = 8;
/// How far an encoded weight is read ahead of one row, in bytes.
pub const THIN_FETCH_BYTES: usize = 2048;
/// The steps in depth that it takes a line to come.
pub const STEPS_PER_FETCH: usize = 64;

// Memory, in bytes.

/// From this size on, memory is asked for in huge pages, whose rounding then hardly counts.
#[cfg(target_os = "linux")]
pub const HUGE_PAGES_FROM: usize = 8 << 20;
/// What a thread touches of its stack.
pub const THREAD_BYTES: u64 = 64 << 10;
/// A prepared step with what compiling it has left on the heap, and the step alone.
pub const STEP_BYTES: u64 = 4 << 10;
pub const FINISHED_STEP_BYTES: u64 = 3 << 9;
/// A long recurrence has its peak while it is compiled: so much for each op of its graph.
pub const NODE_BYTES: u64 = 1 << 10;
