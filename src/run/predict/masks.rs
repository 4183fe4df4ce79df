//! Writes the mask of each picture into a folder.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::json;

use crate::data::{Fitted, Masks, Set};
use crate::diagnostic::{has_extension, write_atomically};
use crate::run::reading::{Meaning, OutputForm};
use crate::run::wording::Worded;

pub struct Writer<'a> {
    masks: &'a Masks,
    classes: &'a [String],
    sides: [usize; 2],
    folder: &'a Path,
    set: &'a Set,
}

impl<'a> Writer<'a> {
    /// `None` unless the output is a mask, and `folder` names no file of numbers.
    pub fn new(
        form: &'a OutputForm,
        fitted: &'a Fitted,
        folder: &'a Path,
        set: &'a Set,
    ) -> Result<Option<Self>> {
        let is_numbers = has_extension(folder, &["dat", "csv", "npy"]);
        let (Meaning::Mask { classes, sides }, Some(masks), false) =
            (&form.meaning, fitted.masks(), is_numbers)
        else {
            return Ok(None);
        };
        ensure!(
            !has_extension(folder, &["png"]),
            "masks are written into a folder; name one with -o"
        );
        // Masks that were drawn by hand have the same names, and a picture may too.
        let mut written = HashMap::new();
        let writer = Self {
            masks,
            classes,
            sides: *sides,
            folder,
            set,
        };
        for index in 0..set.len() {
            let [picture, mask] = writer.paths(index)?;
            ensure!(
                !mask.exists() || Masks::is_predicted(&mask),
                "{} exists, and is no predicted mask; name another folder with -o",
                mask.display()
            );
            if let Some(other) = written.insert(mask.clone(), picture.clone()) {
                bail!(
                    "{} and {} would both get the mask {}; predict their folders one by one",
                    other.display(),
                    picture.display(),
                    mask.display()
                );
            }
        }
        fs::create_dir_all(folder)
            .with_context(|| format!("cannot make the folder {}", folder.display()))?;
        Ok(Some(writer))
    }

    /// Of a picture, and of its mask.
    fn paths(&self, index: usize) -> Result<[PathBuf; 2]> {
        let picture = PathBuf::from(self.set.name(index)?);
        let mask = self
            .folder
            .join(picture.file_name().unwrap_or_default())
            .with_extension("png");
        Ok([picture, mask])
    }

    pub fn write(&mut self, index: usize, scores: &[f32]) -> Result<()> {
        let [picture, mask] = self.paths(index)?;
        write_atomically(&mask, |out| {
            self.masks
                .write(out, &picture, (self.classes, self.sides), scores)
        })
    }

    pub fn report(&self) -> Worded {
        let (count, folder) = (self.set.len(), self.folder.display());
        tracing::info!("Wrote {count} masks to {folder}");
        Worded {
            text: String::new(),
            json: json!({"folder": folder.to_string(), "samples": count}),
        }
    }
}
