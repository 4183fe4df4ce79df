//! Guesses for folders of images or clips.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{Guess, Input, Task, describe_classes};
use crate::data::media::{
    Listing, Masks, USUAL_SAMPLE_RATE, clip_length, is_silence, pair, picture_shape,
    spell_mask_value,
};
use crate::data::quoted;

/// Larger images cost more than they give a model that is trained from scratch on a CPU.
const LONGEST_SIDE: usize = 64;
const LONGEST_SIDE_WITH_MASKS: usize = 96;
const LONGEST_SECONDS: f64 = 10.0;

/// Refuses a folder that has no classes to tell apart.
fn list(root: &Path) -> Result<Listing> {
    let files = Listing::of_classes(root, true)?;
    let classes = files.classes();
    let name = root.display();
    ensure!(
        classes.len() > 1,
        "{name} has only the class {}; it needs a folder per class",
        quoted(&classes[0].0)
    );
    Ok(files)
}

pub fn guess(root: &Path) -> Result<Guess> {
    let (files, name) = (list(root)?, root.display());
    let classes = files.classes();
    let mut guess = Guess::of_files(
        files.len() as u64,
        Task::Classes(classes.len()),
        "a folder per class",
    );
    guess.notes.push(format!(
        "{name} has {} files in {}.",
        files.len(),
        describe_classes(&classes)
    ));
    guess_input(&files, &mut guess)?;
    if files.are_clips {
        add_silence(&classes, &mut guess);
    }
    Ok(guess)
}

pub fn guess_input(files: &Listing, guess: &mut Guess) -> Result<()> {
    guess.input = if files.are_clips {
        guess_sound(files, guess)
    } else {
        guess_image(files, guess)
    }?;
    Ok(())
}

pub fn guess_masks(pictures: &Path, masks: &Path) -> Result<Guess> {
    const USUALLY_IGNORED: u32 = 255;
    let [files, mask_files] = pair(pictures, masks)?;
    let (_, mut counts) = Masks::survey(&mask_files)?;
    let pixels: u64 = counts.values().sum();
    // Beside 0 alone it is white, and beside 128 a third grey.
    let is_marker = counts.len() > 2
        && counts.keys().next_back() == Some(&USUALLY_IGNORED)
        && counts
            .keys()
            .nth_back(1)
            .is_some_and(|&it| (it as usize) < 4 * counts.len());
    let ignored = is_marker.then(|| counts.remove(&USUALLY_IGNORED)).flatten();
    ensure!(
        counts.len() > 1,
        "the masks in {} have only one value, so there is nothing to tell apart",
        masks.display()
    );
    let mut guess = Guess::of_files(
        files.len() as u64,
        Task::Masks(counts.len()),
        "images, with a mask for each",
    );
    let share = |count: u64| format!("{:.1}%", 100.0 * count as f64 / pixels as f64);
    let classes = Vec::from_iter(
        counts
            .iter()
            .take(12)
            .map(|(&value, &count)| format!("{} ({})", spell_mask_value(value), share(count))),
    );
    guess.notes.push(format!(
        "{} has {} images with masks, whose values are {} classes: {}.",
        pictures.display(),
        files.len(),
        counts.len(),
        classes.join(", ")
    ));
    if let Some(count) = ignored {
        guess.notes.push(format!(
            "The value {USUALLY_IGNORED} ({}) is taken for pixels that have no class.",
            share(count)
        ));
        guess.keys.push((
            "ignore_value",
            USUALLY_IGNORED.to_string(),
            "such pixels count for nothing",
        ));
    }
    guess_input(&files, &mut guess)?;
    guess.keys.extend([
        (
            "flip",
            "horizontal".to_owned(),
            "remove it if classes differ in left and right",
        ),
        (
            "rotate",
            "15".to_owned(),
            "degrees at most; a mask moves with its image",
        ),
        ("crop", "0.75".to_owned(), "zoom into at least this share"),
        (
            "jitter",
            "0.2".to_owned(),
            "of brightness, contrast and saturation",
        ),
    ]);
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
    // A U-Net halves its sides three times.
    let (most, unit) = if let Task::Masks(_) = guess.task {
        (LONGEST_SIDE_WITH_MASKS, 8)
    } else {
        (LONGEST_SIDE, 1)
    };
    let longest = height.max(width).max(most);
    let [rows, columns] =
        [height, width].map(|side| (side * most).div_ceil(longest).next_multiple_of(unit));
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
    // A quantity may be a position.
    if shift > 0 && !matches!(guess.task, Task::Numbers(_)) {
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
    // A quantity may be a loudness, or a time.
    if let Task::Numbers(_) = guess.task {
        return Ok(Input::Sound {
            length,
            sample_rate,
        });
    }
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
    ]);
    Ok(Input::Sound {
        length,
        sample_rate,
    })
}

fn add_silence(classes: &[(String, u64)], guess: &mut Guess) {
    guess.keys.push((
        "silence",
        "0.08".to_owned(),
        "the share of clips that become silence or noise",
    ));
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
}
