//! Source positions, errors that show them, spelling suggestions, and files written whole or not at all.

mod atomic;
mod decoders;
mod failure;
mod input;
mod report;
mod span;

use std::path::Path;

pub use atomic::{TEMPORARY_PREFIX, stdout_holds_a_file, write_atomically};
pub use decoders::decoded;
pub use failure::Failure;
pub use input::{Input, Opened, has_extension};
pub use report::{Diagnostic, Diagnostics};
pub use span::Span;

/// Whether both paths lead to one file that exists.
pub fn is_same_file(first: &Path, second: &Path) -> bool {
    matches!((first.canonicalize(), second.canonicalize()), (Ok(first), Ok(second)) if first == second)
}

/// The candidate that `word` is most likely a misspelling of.
pub fn did_you_mean<'a>(
    word: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    // Comparing costs the product of the lengths, and no name is this long.
    const LONGEST: usize = 80;
    let letters = |text: &str| -> String {
        let kept = text.chars().filter(|c| !matches!(c, '_' | '-' | ' '));
        kept.take(LONGEST).flat_map(char::to_lowercase).collect()
    };
    let word = letters(word);
    let ranked = candidates.into_iter().filter_map(|candidate| {
        let other = letters(candidate);
        let distance = strsim::osa_distance(&word, &other);
        let close = distance <= (word.len() / 3).max(1);
        let overlaps = word.len().min(other.len()) >= 4
            && (word.starts_with(&other) || other.starts_with(&word));
        (close || overlaps).then_some((distance, candidate))
    });
    let best = ranked.min_by_key(|&(distance, _)| distance);
    best.map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::did_you_mean;

    #[test]
    fn suggests_near_spellings_only() {
        let keys = ["unit", "kernel_size", "fully_connected"];
        assert_eq!(did_you_mean("units", keys), Some("unit"));
        assert_eq!(did_you_mean("kernel", keys), Some("kernel_size"));
        assert_eq!(
            did_you_mean("FullyConnectedLayer", keys),
            Some("fully_connected")
        );
        assert_eq!(did_you_mean("colour", keys), None);
    }
}
