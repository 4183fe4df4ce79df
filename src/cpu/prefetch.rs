//! Fetches what the next block of work needs while this one computes. Without it, a core either
//! multiplies or waits for memory, and never does both.
#![allow(unsafe_code)]

use std::cell::Cell;

/// Floats per cache line.
pub const LINE: usize = 16;

/// Fewer lines at a time would spend more on taking turns than on fetching.
const FEWEST_PER_TURN: usize = 8;

/// Any address will do: a prefetch never faults.
#[inline(always)]
#[allow(unused_variables)]
pub fn prefetch(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
}

/// The first and last offset along one side of a block, and how many there are.
#[derive(Clone, Copy)]
pub struct Side {
    pub ends: [isize; 2],
    pub count: usize,
}

impl Side {
    pub fn even(first: isize, stride: isize, count: usize) -> Self {
        Self {
            ends: [first, first + stride * (count as isize - 1)],
            count,
        }
    }

    fn span(self) -> usize {
        self.ends[0].abs_diff(self.ends[1])
    }
}

/// Evenly spaced runs of cache lines, fetched a few at a time.
#[derive(Clone, Copy, Default)]
pub struct Region {
    next: *const f32,
    left: usize,
    left_in_run: usize,
    run: usize,
    /// From the end of one run to the start of the next.
    gap: isize,
    per_turn: usize,
}

impl Region {
    /// The block of a matrix at `start`, spread over `turns`. Empty if its lines are too scattered to guess.
    pub fn new(start: *const f32, sides: [Side; 2], turns: usize) -> Self {
        let [inner, outer] = if sides[0].span() <= sides[1].span() {
            sides
        } else {
            [sides[1], sides[0]]
        };
        let next = start.wrapping_offset(
            sides
                .iter()
                .map(|side| side.ends[0].min(side.ends[1]))
                .sum(),
        );
        let lines = |span: usize| (next.addr() / 4 % LINE + span) / LINE + 1;
        let (run, runs, stride) =
            if inner.span() + outer.span() <= inner.count * outer.count * 3 / 2 {
                (lines(inner.span() + outer.span()), 1, 0)
            } else if inner.span() < inner.count
                && outer.count > 1
                && outer.span().is_multiple_of(outer.count - 1)
            {
                (
                    lines(inner.span()),
                    outer.count,
                    outer.span() / (outer.count - 1),
                )
            } else {
                return Self::default();
            };
        let (left, gap) = (run * runs, stride as isize - (run * LINE) as isize);
        Self {
            next,
            left,
            left_in_run: run,
            run,
            gap,
            per_turn: left.div_ceil(turns.max(1)).max(FEWEST_PER_TURN),
        }
    }
}

/// The regions that a kernel takes a turn on before each tile.
#[derive(Default)]
pub struct Lookahead {
    regions: [Cell<Region>; 4],
    /// A bit for each region that has lines left.
    active: Cell<u8>,
}

impl Lookahead {
    pub fn set(&self, index: usize, region: Region) {
        self.regions[index].set(region);
        self.active.set(self.active.get() | 1 << index);
    }

    #[inline(always)]
    pub fn turn(&self) {
        let mut active = self.active.get();
        while active != 0 {
            let index = active.trailing_zeros() as usize % self.regions.len();
            active &= active - 1;
            let mut region = self.regions[index].get();
            let mut count = region.per_turn.min(region.left);
            region.left -= count;
            while count > 0 {
                let lines = count.min(region.left_in_run);
                (0..lines).for_each(|line| prefetch(region.next.wrapping_add(line * LINE)));
                (count, region.left_in_run, region.next) = (
                    count - lines,
                    region.left_in_run - lines,
                    region.next.wrapping_add(lines * LINE),
                );
                if region.left_in_run == 0 {
                    (region.next, region.left_in_run) =
                        (region.next.wrapping_offset(region.gap), region.run);
                }
            }
            self.regions[index].set(region);
            if region.left == 0 {
                self.active.set(self.active.get() & !(1 << index));
            }
        }
    }
}
