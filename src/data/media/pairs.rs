//! Gives each picture its mask, by their names.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::Listing;

/// Words by which the names of a picture and of its mask may differ.
const AFFIXES: &[&str] = &[
    "mask",
    "masks",
    "gt",
    "label",
    "labels",
    "seg",
    "segmentation",
    "annotation",
    "l",
    "m",
    "img",
    "image",
    "sat",
];

fn key(path: &Path, root: &Path, drops_affixes: bool) -> String {
    let name = path
        .strip_prefix(root)
        .unwrap_or(path)
        .with_extension("")
        .to_string_lossy()
        .to_lowercase();
    if !drops_affixes {
        return name;
    }
    Vec::from_iter(
        name.split(['_', '-', '.', ' ', '/', '\\'])
            .filter(|word| !AFFIXES.contains(word)),
    )
    .join(" ")
}

/// The pictures that have a mask, and those masks in the same order.
pub fn pair(pictures: &Path, masks: &Path) -> Result<[Listing; 2]> {
    let [all_pictures, all_masks] = [
        Listing::of_paths(&[pictures.to_owned()])?,
        Listing::of_paths(&[masks.to_owned()])?,
    ];
    ensure!(
        !all_pictures.are_clips && !all_masks.are_clips,
        "masks are for pictures, and not for sound"
    );
    let mut by_name = HashMap::<_, Vec<PathBuf>>::new();
    for mask in all_masks.paths() {
        let mask = mask?;
        for is_loose in [false, true] {
            by_name
                .entry((key(&mask, masks, is_loose), is_loose))
                .or_default()
                .push(mask.clone());
        }
    }
    let (mut paired, mut lone) = (Vec::new(), Vec::new());
    let kept = Listing::collect(|add| {
        for picture in all_pictures.paths() {
            let picture = picture?;
            match [false, true]
                .into_iter()
                .find_map(|is_loose| by_name.get(&(key(&picture, pictures, is_loose), is_loose)))
                .map(Vec::as_slice)
            {
                None => lone.push(picture),
                Some([first, second, ..]) => bail!(
                    "{} has two masks, {} and {}; keep one",
                    picture.display(),
                    first.display(),
                    second.display()
                ),
                Some(only) => {
                    paired.extend_from_slice(only);
                    add(&picture)?;
                }
            }
        }
        Ok(())
    })?;
    let (first_mask, [pictures, masks]) =
        (all_masks.path(0)?, [pictures, masks].map(Path::display));
    if let Some(first) = lone.first().map(|it| it.display()) {
        ensure!(
            kept.len() > 0,
            "no picture in {pictures} has a mask in {masks}: {first} needs one of the same name, and not such as {}",
            first_mask.display()
        );
        tracing::warn!(
            "pictures with no mask in {masks} are skipped: {}, such as {first}",
            lone.len()
        );
    }
    if let spare @ 1.. = all_masks.len().saturating_sub(paired.len()) {
        tracing::warn!("masks with no picture in {pictures} are skipped: {spare}");
    }
    Ok([
        kept,
        Listing::collect(|add| paired.iter().try_for_each(|it| add(it)))?,
    ])
}
