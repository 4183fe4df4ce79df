//! `trainer init`, then `train` and `predict` on what it wrote.

use std::f32::consts::TAU;

use serde_json::Value;

use crate::{Project, random_floats, repository};

/// The `done` event of a training run.
fn train(project: &Project, settings: &[&str]) -> Value {
    project
        .json(&[&["train"], settings].concat())
        .pop()
        .unwrap()
}

#[track_caller]
fn assert_learns(done: &Value, least: f64) {
    assert!(done["valid_accuracy"].as_f64().unwrap() >= least, "{done}");
}

#[test]
fn the_untouched_penguins_are_told_apart() {
    let project = Project::new();
    let said = project
        .ok(&[
            "init",
            &repository("datasets/penguins.csv"),
            "--label",
            "species",
        ])
        .stdout;
    for guess in [
        "344 rows",
        "3 classes",
        "one-hot: `island`, `sex`",
        "missing cells",
    ] {
        assert!(said.contains(guess), "{said}");
    }
    assert_learns(&train(&project, &[]), 0.95);

    project.write(
        "new.csv",
        "Year;Sex;Island;Body Mass g;flipper_length_mm;bill_depth_mm;bill_length_mm\n\
         2008;male;Biscoe;5600;222;15,5;49,5\n2008;;Torgersen;3500;186;18,1;37,9\n",
    );
    let printed = project.ok(&["predict", "model.ini", "new.csv"]).stdout;
    assert!(
        printed.contains("new.csv:2: Gentoo (") && printed.contains("new.csv:3: Adelie ("),
        "{printed}"
    );
    project.write("new.csv", "year,sex,island\n2008,male,Biscoe\n");
    project.fails(
        &["predict", "model.ini", "new.csv"],
        &["no column `bill_length_mm`"],
    );
    project.fails(&["init", "new.csv"], &["model.ini exists", "--force"]);
}

#[test]
fn a_quantity_is_predicted_in_its_own_units() {
    let project = Project::new();
    let row = |(id, size): (usize, f32)| {
        format!(
            "{id},house {id},{},\"{}\"\n",
            100.0 + 50.0 * size,
            3e5 + 1e5 * size
        )
    };
    let rows = String::from_iter(random_floats(1, 200).into_iter().enumerate().map(row));
    project.write(
        "my #1 houses.csv",
        format!("id,name,area,\"price; $, net\"\n{rows}"),
    );
    let said = project.ok(&["init", "my #1 houses.csv"]).stdout;
    for guess in ["regression", "`id` is left out", "`name` is left out"] {
        assert!(said.contains(guess), "{said}");
    }
    train(&project, &[]);
    project.write("new.csv", "area\n125\n");
    let price = project.json(&["predict", "model.ini", "new.csv"])[0]["values"][0]
        .as_f64()
        .unwrap();
    assert!((price - 3.5e5).abs() < 3e3, "{price}");
}

#[test]
fn folders_of_images_train_and_name_their_classes() {
    let project = Project::new();
    let digits = std::fs::read_to_string(repository("datasets/digits.csv")).unwrap();
    for (index, line) in digits.lines().skip(1).take(900).enumerate() {
        let values: Vec<u8> = line.split(',').map(|cell| cell.parse().unwrap()).collect();
        let Some(class) = ["zero", "one", "two"].get(usize::from(values[64])) else {
            continue;
        };
        let name = format!(
            "digits/{class}/{index}.{}",
            ["png", "jpg", "bmp"][index % 3]
        );
        project.write(&name, "");
        let image =
            image::GrayImage::from_fn(8, 8, |x, y| [15 * values[(8 * y + x) as usize]].into());
        image.save(project.path(name)).unwrap();
    }
    project.write("digits/one/notes.txt", "");
    let finished = project.ok(&["init", "digits"]);
    assert!(
        finished.stdout.contains("grey images") && finished.stderr.contains("skipped 1 stray file")
    );
    assert_learns(&train(&project, &["--set", "model.epochs=8"]), 0.95);
    assert_eq!(
        project.json(&["predict", "model.ini", "digits/one/1.jpg"])[0]["class"],
        "one"
    );

    project.write("digits/two/broken.png", "\u{89}PNG");
    project.fails(&["init", "digits", "-o", "other.ini"], &["broken.png"]);
    assert!(!project.path("other.ini").exists());
}

#[test]
fn folders_of_clips_train() {
    let project = Project::new();
    for (class, hertz) in [("low", 300.0), ("high", 1200.0)] {
        for (index, detuning) in random_floats(2, 25).into_iter().enumerate() {
            let (name, sample_rate) = (
                format!("tones/{class}/{index}.wav"),
                [8000, 6000][index % 2],
            );
            let step = TAU * hertz * (1.0 + 0.2 * detuning) / sample_rate as f32;
            let tone = (0..sample_rate / 5).map(|time| (step * time as f32).sin());
            project.write(&name, crate::media::wav(sample_rate, tone));
        }
    }
    assert!(
        project
            .ok(&["init", "tones"])
            .stdout
            .contains("0.2 s of each, at 8000 Hz")
    );
    assert_learns(&train(&project, &["--set", "model.epochs=30"]), 1.0);
    assert_eq!(
        project.json(&["predict", "model.ini", "tones/high/1.wav"])[0]["class"],
        "high"
    );
}
