//! Lets go of code that has had its turn. Linux maps 64 KB around each function that runs, so the
//! parser's and the compiler's pages would be most of a small model's memory.
#![allow(unsafe_code)]

/// Pages that are needed again come back from their file.
pub fn release() {
    #[cfg(target_os = "linux")]
    for (start, length) in
        unchanged(&std::fs::read_to_string("/proc/self/smaps").unwrap_or_default())
    {
        // Safety: the range cannot be written, and every page of it is as its file has it.
        unsafe { libc::madvise(start as *mut libc::c_void, length, libc::MADV_DONTNEED) };
    }
}

/// The start and length of each read-only part of this program that relocation has not written to.
#[cfg(target_os = "linux")]
fn unchanged(smaps: &str) -> Vec<(usize, usize)> {
    let program = std::env::current_exe().unwrap_or_default();
    let (mut ranges, mut own) = (Vec::new(), None);
    for line in smaps.lines() {
        match Vec::from_iter(line.splitn(6, ' '))[..] {
            [range, rights, .., path] if range.contains('-') => {
                let address = |text| usize::from_str_radix(text, 16).ok();
                own = range
                    .split_once('-')
                    .filter(|_| {
                        matches!(rights, "r--p" | "r-xp") && program.as_os_str() == path.trim()
                    })
                    .and_then(|(start, end)| {
                        Some((address(start)?, address(end)? - address(start)?))
                    });
            }
            ["Anonymous:", ..] => ranges.extend(own.take().filter(|_| line.ends_with(" 0 kB"))),
            _ => {}
        }
    }
    ranges
}
