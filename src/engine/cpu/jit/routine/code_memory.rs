//! Memory that holds machine code: first writable and then executable, never both. Where the system
//! forbids it, `executable` fails.

#[cfg(not(target_os = "macos"))]
pub use memmap2::Mmap as Code;

/// Linux brings the instruction cache up to date when new pages first become executable. Windows
/// runs only x86-64 code here, whose caches need no telling.
#[cfg(not(target_os = "macos"))]
pub fn executable(bytes: &[u8]) -> std::io::Result<Code> {
    let mut memory = memmap2::MmapMut::map_anon(bytes.len().max(1))?;
    memory[..bytes.len()].copy_from_slice(bytes);
    memory.make_exec()
}

#[cfg(target_os = "macos")]
pub use apple::{Code, executable};

/// Under the hardened runtime, code from any other memory than `MAP_JIT` ends the process, and an app
/// without the entitlement for that is refused the mapping.
#[cfg(target_os = "macos")]
#[allow(unsafe_code)]
mod apple {
    use libc::{MAP_ANON, MAP_FAILED, MAP_JIT, MAP_PRIVATE, PROT_EXEC, PROT_READ, PROT_WRITE};

    pub struct Code(&'static [u8]);

    unsafe extern "C" {
        fn sys_icache_invalidate(start: *mut libc::c_void, length: usize);
    }

    pub fn executable(bytes: &[u8]) -> std::io::Result<Code> {
        let (length, access) = (bytes.len().max(1), PROT_READ | PROT_WRITE | PROT_EXEC);
        let (anywhere, kind) = (std::ptr::null_mut(), MAP_PRIVATE | MAP_ANON | MAP_JIT);
        // The mapping is new, and on Apple's processors each thread can either write it or run it.
        unsafe {
            let start = libc::mmap(anywhere, length, access, kind, -1, 0);
            if start == MAP_FAILED {
                return Err(std::io::Error::last_os_error());
            }
            libc::pthread_jit_write_protect_np(0);
            start.copy_from_nonoverlapping(bytes.as_ptr().cast(), bytes.len());
            libc::pthread_jit_write_protect_np(1);
            sys_icache_invalidate(start, length);
            Ok(Code(std::slice::from_raw_parts(start.cast(), length)))
        }
    }

    impl std::ops::Deref for Code {
        type Target = [u8];

        fn deref(&self) -> &[u8] {
            self.0
        }
    }

    impl Drop for Code {
        fn drop(&mut self) {
            unsafe { libc::munmap(self.0.as_ptr().cast_mut().cast(), self.0.len()) };
        }
    }
}
