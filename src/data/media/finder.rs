//! Finds the file that a table's cell names: by its path, or by its name with or without the extension.

use std::collections::HashMap;
use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, bail};
use unicode_normalization::UnicodeNormalization;

use super::listing::{Listing, is_media, name_of};
use super::place::{beside, folder_of_list};
use crate::data::quoted;

pub struct Finder {
    /// The likeliest first.
    folders: Vec<PathBuf>,
    /// The files under the first, by their folded names and stems. It is made when a path first fails.
    index: Option<HashMap<String, Vec<PathBuf>>>,
}

fn folded(name: &str) -> String {
    name.to_lowercase().nfc().collect()
}

impl Finder {
    pub fn new(table: &Path, folder: Option<&Path>) -> Self {
        let folder = folder.map(Path::to_owned).or_else(|| folder_of_list(table));
        Self {
            folders: folder.into_iter().chain([beside(table)]).collect(),
            index: None,
        }
    }

    pub fn find(&mut self, cell: &str) -> Result<PathBuf> {
        let given = PathBuf::from(cell.replace('\\', "/"));
        if let Some(path) = self
            .folders
            .iter()
            .map(|it| it.join(&given))
            .find(|it| is_media(it) && it.is_file())
        {
            return Ok(path);
        }
        let folder = &self.folders[0];
        let index = self.index.get_or_insert_with(|| {
            let mut index = HashMap::<_, Vec<_>>::new();
            let listing = Listing::of_any(folder);
            for path in listing.iter().flat_map(Listing::paths).flatten() {
                for name in [name_of(&path), name_of(&path.with_extension(""))] {
                    index.entry(folded(&name)).or_default().push(path.clone());
                }
            }
            index
        });
        // A path may be that of another machine, but classes' folders often hold files of the same names.
        let folder_of = |path: &Path| folded(&name_of(&path.with_file_name("")));
        let wanted = folder_of(&given);
        let is_placed = |path: &&PathBuf| {
            wanted.is_empty() || absolute(path).is_ok_and(|it| folder_of(&it) == wanted)
        };
        let named = index.get(&folded(&name_of(&given))).into_iter().flatten();
        match Vec::from_iter(named.filter(is_placed))[..] {
            [] => bail!(
                "there is no picture or clip {} in {}",
                quoted(cell),
                folder.display()
            ),
            [first, second, ..] => bail!(
                "{} may be {} or {}; write its whole path",
                quoted(cell),
                first.display(),
                second.display()
            ),
            [only] => Ok(only.clone()),
        }
    }
}
