//! Decodes all the files of a listing, on several cores and within the memory limit.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Result, ensure};

use super::{Listing, picture};

/// Each may hold a whole photo.
pub const MOST_THREADS: usize = 4;
/// The decoded values that a thread holds before they are spooled.
const VALUES_PER_THREAD: usize = 256 << 10;
const MOST_FAILURES: usize = 20;

/// How many of these images may be decoded at once. No weight is in memory yet.
pub fn images_within(limit: u64, listing: &Listing, height: usize) -> Result<usize> {
    const PROCESS_BYTES: u64 = 10 << 20;
    /// A limit too low for this much is refused with the model's own needs.
    const SMALL_BYTES: u64 = 1 << 20;
    let mut most = (0, PathBuf::new());
    for path in listing.paths() {
        let path = path?;
        // Damaged files are reported when they are decoded.
        let bytes = picture::decoding_bytes(&path, height, limit).unwrap_or(0);
        most = most.max((bytes, path));
    }
    let (bytes, largest) = most;
    let room = limit.saturating_sub(PROCESS_BYTES);
    ensure!(
        bytes <= room.max(SMALL_BYTES),
        "the memory limit cannot be met: decoding {} needs at least {}MB; \
         raise the limit, or save the images smaller",
        largest.display(),
        (PROCESS_BYTES + bytes).div_ceil(1 << 20)
    );
    Ok((room / (bytes + 2 * VALUES_PER_THREAD as u64)).max(1) as usize)
}

/// Gives `keep` each file's result, of `size` values, in order. Names all damaged files at once.
pub fn decode_all<T: Send>(
    listing: &Listing,
    size: usize,
    most_threads: usize,
    decode: impl Fn(&Path) -> Result<T> + Sync,
    mut keep: impl FnMut(usize, T) -> Result<()>,
) -> Result<()> {
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let share = (VALUES_PER_THREAD / size).clamp(1, 32);
    let per_round = share * cores.min(most_threads).min(MOST_THREADS);
    let decode = |files: &[PathBuf]| Vec::from_iter(files.iter().map(|file| decode(file)));
    let mut failures = Vec::new();
    for first in (0..listing.len()).step_by(per_round) {
        let round = (first..listing.len()).take(per_round);
        let round: Vec<_> = Result::from_iter(round.map(|index| listing.path(index)))?;
        let results: Vec<_> = thread::scope(|scope| {
            let workers: Vec<_> = round
                .chunks(share)
                .map(|files| scope.spawn(|| decode(files)))
                .collect();
            let results = workers.into_iter().map(|worker| worker.join());
            results
                .flat_map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        for ((index, file), result) in (first..).zip(&round).zip(results) {
            match result {
                Ok(decoded) => keep(index, decoded)?,
                Err(error) => failures.push(format!(
                    "cannot read {}: {}",
                    file.display(),
                    error.to_string().trim()
                )),
            }
        }
        if failures.len() >= MOST_FAILURES {
            failures.truncate(MOST_FAILURES);
            failures.push(format!("stopped after {MOST_FAILURES} files"));
            break;
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
