//! Users' files as batches of floats.
//!
//! A `Source` gives any sample by its index, with the values that the file holds. What cannot be
//! read in place (text, gzip, images) is decoded once into a temporary file, so memory does not
//! grow with the data. A `Set` is a source, or a part of one, with its scaling; a `Loader` walks it.

mod arrays;
mod augment;
mod calendar;
mod carry;
mod csv;
mod exported;
mod fitted;
mod guess;
mod keys;
mod lengths;
mod loader;
mod media;
mod open;
mod permutation;
mod ports;
mod random;
mod scaling;
mod set;
mod source;
mod split;
mod storage;
mod stretch;
#[cfg(test)]
mod tests;
mod text;
mod watch;

pub use arrays::array_shape;
pub use csv::is_log_file;
pub use fitted::Fitted;
pub use guess::{
    Guess, Input, Kind, READING_KEYS, Request, Task, VALIDATION_SHARE, describe_classes,
};
pub use keys::{EVERY_SET, TRAINING_SET, parse_section};
pub use lengths::Length;
pub use loader::{Epoch, Loader};
pub use media::{Masks, Place, is_media};
pub use open::{Basis, Sets, Split, memory_bytes, repeats_exactly, usual_class_labels};
pub use ports::write_class;
pub use scaling::Affine;
pub use set::Set;
pub use source::Source;
pub use stretch::{Scale, Stretch};
pub use text::{TextKind, survey_texts};

/// Names for a message: all of a few, or the first of many.
fn listed<T: AsRef<str>>(names: &[T]) -> String {
    const SHOWN: usize = 12;
    let shown: Vec<_> = names
        .iter()
        .take(SHOWN)
        .map(|name| quoted(name.as_ref()))
        .collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// A user's text for a message: in backticks, on one line and not too long.
fn quoted(text: &str) -> String {
    const LONGEST: usize = 60;
    let visible = |letter: char| if letter.is_control() { ' ' } else { letter };
    let start: String = text.chars().take(LONGEST).map(visible).collect();
    let cut = text.chars().nth(LONGEST).map_or("", |_| "...");
    format!("`{start}{cut}`")
}
