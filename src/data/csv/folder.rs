//! The logs in a folder, and the class that each one's place or name gives it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use unicode_normalization::UnicodeNormalization;

use crate::data::media::{MOST_DEPTH, is_hidden, is_media, name_of, sorted_entries};
use crate::diagnostic::has_extension;

/// The columns that each row of a folder's logs gains.
pub const FILE_COLUMN: &str = "@file";
pub const CLASS_COLUMN: &str = "@class";
const MOST_FILES: usize = 100_000;

pub struct LogFile {
    pub path: PathBuf,
    /// Its cells in those two columns.
    pub cells: [String; 2],
}

pub fn is_log_file(path: &Path) -> bool {
    let unpacked = if has_extension(path, &["gz"]) {
        &path.with_extension("")
    } else {
        path
    };
    let name = name_of(path).to_lowercase();
    (has_extension(unpacked, &["csv", "tsv", "txt", "log"]) || super::is_packed(path))
        && !["readme", "licen", "~$"]
            .iter()
            .any(|it| name.starts_with(it))
}

/// Whether it has logs, and no image or clip that they could be notes on.
pub fn holds_logs(root: &Path) -> bool {
    let mut has_logs = false;
    let walked = walk(root, 0, &mut |path| {
        has_logs |= is_log_file(&path);
        ensure!(!is_media(&path));
        Ok(())
    });
    walked.is_ok() && has_logs
}

fn walk(folder: &Path, depth: usize, visit: &mut dyn FnMut(PathBuf) -> Result<()>) -> Result<()> {
    ensure!(
        depth <= MOST_DEPTH,
        "{} is nested more than {MOST_DEPTH} folders deep",
        folder.display()
    );
    for path in sorted_entries(folder)?.filter(|path| !is_hidden(path)) {
        if path.is_dir() {
            walk(&path, depth + 1, visit)
        } else {
            visit(path)
        }?;
    }
    Ok(())
}

/// At least one, in the order of their paths.
pub fn list(root: &Path) -> Result<Vec<LogFile>> {
    let (mut paths, name) = (Vec::new(), root.display());
    walk(root, 0, &mut |path| {
        paths.extend(is_log_file(&path).then_some(path));
        ensure!(
            paths.len() <= MOST_FILES,
            "{name} holds more than {MOST_FILES} logs; join some"
        );
        Ok(())
    })?;
    ensure!(
        !paths.is_empty(),
        "{name} is a folder with no .csv, .tsv, .txt, .log, .xlsx or .parquet file; images and clips take `type = dir`"
    );
    let within = |path: &Path| path.strip_prefix(root).unwrap_or(path).to_owned();
    let class = |path: &Path, has_takes: bool| {
        let within = within(path);
        let first = within.iter().next().unwrap_or_default().to_string_lossy();
        let stem = first.split('.').next().unwrap_or_default();
        let class = match within.iter().count() {
            1 if has_takes => without_take(stem),
            1 => stem,
            _ => &first,
        };
        String::from_iter(class.nfc())
    };
    // Where nothing else tells the files apart, their numbers are their classes.
    let has_takes = paths.len() == 1
        || paths
            .iter()
            .any(|path| class(path, true) != class(&paths[0], true));
    let file = |path: PathBuf| {
        let parts = Vec::from_iter(
            within(&path)
                .iter()
                .map(|it| it.to_string_lossy().into_owned()),
        );
        LogFile {
            cells: [parts.join("/"), class(&path, has_takes)],
            path,
        }
    };
    Ok(paths.into_iter().map(file).collect())
}

/// `wave` of `wave_03`, `wave-3` and `wave (3)`.
fn without_take(stem: &str) -> &str {
    let before = stem
        .trim_end_matches(')')
        .trim_end_matches(|it: char| it.is_ascii_digit());
    let name = before.trim_end_matches(['_', '-', ' ', '(']);
    if name.is_empty() || name == before || before == stem {
        stem
    } else {
        name
    }
}
