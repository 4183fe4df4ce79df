//! Notices when a file that is read in place may have been written to.

use std::fs::Metadata;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::keys::{ARRAYS, EVERY_SET, FILE};
use crate::config::Properties;

/// The size, the time of the last write and, where there is one, that of the last change of any kind.
pub type Stamp = Option<(u64, Option<SystemTime>, [i64; 2])>;

#[derive(Clone, Default)]
pub struct Watch(Vec<(PathBuf, Stamp)>);

pub fn stamp(path: &Path) -> Stamp {
    let found = path.metadata().ok()?;
    Some((found.len(), found.modified().ok(), change_time(&found)))
}

/// Unlike the time of the last write, a copying tool cannot set it back.
#[cfg(unix)]
fn change_time(found: &Metadata) -> [i64; 2] {
    use std::os::unix::fs::MetadataExt;
    [found.ctime(), found.ctime_nsec()]
}

#[cfg(not(unix))]
fn change_time(_: &Metadata) -> [i64; 2] {
    [0; 2]
}

impl Watch {
    /// Call it before the section's files are opened. Tables and folders are decoded into a copy.
    pub fn start(keys: &Properties) -> Self {
        let paths = [keys.try_get(FILE.path), keys.get(ARRAYS.label_path)]
            .into_iter()
            .flatten();
        let in_place =
            paths.filter(|_| !matches!(keys.get(EVERY_SET.r#type), "csv" | "dir" | "text"));
        Self(
            in_place
                .map(|path| (path.to_owned(), stamp(path)))
                .collect(),
        )
    }

    /// The files that have been touched since the start, or since the last call.
    pub fn touched(&mut self) -> Vec<String> {
        let touched = self.0.iter_mut().filter_map(|(path, seen)| {
            let now = stamp(path);
            (std::mem::replace(seen, now) != now).then(|| path.display().to_string())
        });
        touched.collect()
    }
}
