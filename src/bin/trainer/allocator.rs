//! Starts every larger array of floats on a cache line. Weights are plain vectors, and the system
//! aligns those to 16 bytes, so that every other load of a kernel would straddle two lines.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};

const LINE_BYTES: usize = 64;

struct LineAligned;

#[global_allocator]
static ALLOCATOR: LineAligned = LineAligned;

/// From now on, large blocks go back to the system when they are freed; so does what is free already.
/// Otherwise glibc keeps what compiling one plan has left, and the next plan adds to it.
pub fn return_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    {
        use std::ffi::c_int;
        const M_MMAP_THRESHOLD: c_int = -3;
        unsafe extern "C" {
            safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
            safe fn malloc_trim(spare: usize) -> c_int;
        }
        mallopt(M_MMAP_THRESHOLD, 128 << 10);
        malloc_trim(0);
    }
}

fn widened(layout: Layout) -> Layout {
    let holds_floats = layout.align() == align_of::<f32>() && layout.size() >= LINE_BYTES;
    layout
        .align_to(LINE_BYTES)
        .ok()
        .filter(|_| holds_floats)
        .unwrap_or(layout)
}

unsafe impl GlobalAlloc for LineAligned {
    /// Safety: the layout is not of size 0.
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc(widened(layout)) }
    }

    /// Safety: the layout is not of size 0.
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        unsafe { System.alloc_zeroed(widened(layout)) }
    }

    /// Safety: this allocator made the block, with that layout.
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        unsafe { System.dealloc(block, widened(layout)) }
    }

    /// Safety: this allocator made the block, with that layout.
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        unsafe {
            let resized = Layout::from_size_align_unchecked(size, layout.align());
            if widened(layout).align() == widened(resized).align() {
                return System.realloc(block, widened(layout), size);
            }
            let moved = self.alloc(resized);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
