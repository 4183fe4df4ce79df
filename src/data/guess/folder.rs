//! Guesses for a folder per class.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Guess, Input, Task, describe_classes};
use crate::data::media::{Listing, USUAL_SAMPLE_RATE, clip_length, is_silence, picture_shape};
use crate::data::quoted;

/// Larger images cost more than they give a model that is trained from scratch on a CPU.
const LONGEST_SIDE: usize = 64;
const LONGEST_SECONDS: f64 = 10.0;

/// Refuses a folder that has no classes to tell apart.
fn list(root: &Path) -> Result<Listing> {
    let files = Listing::of_classes(root, true)?;
    let classes = files.classes();
    let name = root.display();
    if let Some((train, _)) = classes
        .iter()
        .find(|(class, _)| class.eq_ignore_ascii_case("train"))
    {
        let is_split = |class: &str| {
            ["train", "val", "test"]
                .iter()
                .any(|split| class.to_lowercase().starts_with(split))
        };
        ensure!(
            !classes.iter().all(|(class, _)| is_split(class)),
            "the folders in {name} are sets, not classes; \
             run `trainer init {}`, and add the others as [valid_set] and [test_set]",
            root.join(train).display()
        );
    }
    ensure!(
        classes.len() > 1,
        "{name} has only the class {}; it needs a folder per class",
        quoted(&classes[0].0)
    );
    Ok(files)
}

/// Each with its number of pictures.
pub fn picture_classes(root: &Path) -> Result<Vec<(String, u64)>> {
    let files = list(root)?;
    ensure!(
        !files.are_clips,
        "{} holds sound, and this model takes pictures",
        root.display()
    );
    Ok(files.classes())
}

pub fn guess(root: &Path) -> Result<Guess> {
    let (files, name) = (list(root)?, root.display());
    let classes = files.classes();
    let mut guess = Guess {
        samples: files.len() as u64,
        input: Input::Image([0; 3]),
        backgrounds: None,
        task: Task::Classes(classes.len()),
        keys: vec![("type", "dir".to_owned(), "a folder per class")],
        notes: vec![format!(
            "{name} has {} files in {}.",
            files.len(),
            describe_classes(&classes)
        )],
    };
    guess.input = match files.are_clips {
        true => guess_sound(&files, &mut guess)?,
        false => guess_image(&files, &mut guess)?,
    };
    Ok(guess)
}

/// Measures up to `most` files, spread over all classes. Damaged ones are named when the data is
/// checked, unless all are.
fn measure<T>(files: &Listing, most: usize, read: fn(&Path) -> Result<T>) -> Result<Vec<T>> {
    let some = (0..files.len()).step_by(files.len().div_ceil(most));
    let found: Vec<_> = some
        .filter_map(|index| read(&files.path(index).ok()?).ok())
        .collect();
    if !found.is_empty() {
        return Ok(found);
    }
    let path = files.path(0)?;
    let first = read(&path).with_context(|| format!("cannot read {}", path.display()));
    Ok(vec![first?])
}

fn guess_image(files: &Listing, guess: &mut Guess) -> Result<Input> {
    let shapes = measure(files, 40, picture_shape)?;
    let median = |axis: usize| {
        let mut sides: Vec<_> = shapes.iter().map(|shape| shape[axis]).collect();
        sides.sort();
        sides[sides.len() / 2]
    };
    let (height, width) = (median(1), median(2));
    let longest = height.max(width).max(LONGEST_SIDE);
    let [rows, columns] = [height, width].map(|side| (side * LONGEST_SIDE).div_ceil(longest));
    let coloured = shapes.iter().any(|shape| shape[0] == 3);
    let kind = if coloured { "colour" } else { "grey" };
    guess.notes.push(format!(
        "They are {kind} images, typically {width}x{height}; \
         the model sees them at {columns}x{rows}."
    ));
    guess.keys.push((
        "standardize",
        "true".to_owned(),
        "each channel gets mean 0 and deviation 1",
    ));
    let shift = rows.min(columns) / 16;
    if shift > 0 {
        let reason = "move images by up to this many pixels; see also `flip` and `crop`";
        guess.keys.push(("shift", shift.to_string(), reason));
    }
    Ok(Input::Image([if coloured { 3 } else { 1 }, rows, columns]))
}

fn guess_sound(files: &Listing, guess: &mut Guess) -> Result<Input> {
    let mut clips = measure(files, 1000, clip_length)?;
    let highest_rate = clips
        .iter()
        .map(|&(_, rate)| rate)
        .max()
        .unwrap_or_default();
    let sample_rate = highest_rate.clamp(4000, USUAL_SAMPLE_RATE) as usize;
    // A few long clips should not make all the others mostly padding.
    clips.sort_by(|a, b| a.0.total_cmp(&b.0));
    let (long, _) = clips[clips.len() * 19 / 20];
    let tenths = (10.0 * long.min(LONGEST_SECONDS)).ceil() as usize;
    let (length, seconds) = (tenths * sample_rate / 10, tenths as f64 / 10.0);
    guess.notes.push(format!(
        "They are sound clips; the model hears {seconds} s of each, at {sample_rate} Hz."
    ));
    guess.keys.push((
        "sample_rate",
        sample_rate.to_string(),
        "clips at other rates are resampled",
    ));
    guess.keys.push((
        "shift",
        (length / 20).to_string(),
        "move clips by up to this many samples",
    ));
    guess.keys.extend([
        (
            "gain",
            "-30, 6".to_owned(),
            "decibels: the sound may be near or far",
        ),
        (
            "noise",
            "3, 30".to_owned(),
            "decibels below the sound; `noise_path` names your own",
        ),
        (
            "silence",
            "0.08".to_owned(),
            "the share of clips that become silence or noise",
        ),
    ]);
    let classes = files.classes();
    match classes.iter().find(|(name, _)| is_silence(name)) {
        Some((name, _)) => {
            guess.backgrounds =
                Some(name.clone()).filter(|it| it.to_lowercase().contains("background"))
        }
        None => {
            guess.task = Task::Classes(classes.len() + 1);
            guess.notes.push(
                "A further class, `silence`, is for when nothing but noise is heard.".to_owned(),
            );
        }
    }
    Ok(Input::Sound {
        length,
        sample_rate,
    })
}
