//! Data sets as they come: split already, or with a table that lists their files.

use serde_json::Value;

use crate::media::wav;
use crate::{Project, random_floats, words};

/// A twentieth of a second, with a low tone and a high one at these volumes.
fn clip(seed: u64, [low, high]: [f32; 2]) -> Vec<u8> {
    let noise = (0..).zip(random_floats(seed, 400));
    let sample = |(at, noise): (u16, f32)| {
        low * (0.3 * f32::from(at)).sin() + high * (2.0 * f32::from(at)).sin() + 0.01 * noise
    };
    wav(8000, noise.map(sample))
}

/// 80 clips in `audio/`, and a table with a `row` for each, given its volumes.
fn listed(header: &str, row: impl Fn(u64, [f32; 2]) -> String) -> Project {
    let (project, mut table) = (Project::new(), format!("{header}\n"));
    for take in 0..80 {
        let volumes = [[0.4, 0.0], [0.0, 0.4], [0.4, 0.4]][take as usize % 3];
        project.write(&format!("audio/take{take}.wav"), clip(take, volumes));
        table += &(row(take, volumes) + "\n");
    }
    project.write("labels.csv", table);
    project
}

fn scores(project: &Project) -> Value {
    project.ok(&words("train --set model.epochs=25"));
    project.json(&["eval"]).remove(0)
}

#[test]
fn a_table_gives_its_files_tags_and_keeps_speakers_apart() {
    let project = listed("id,tags,speaker", |take, [low, high]| {
        let tags = [("hum", low), ("whistle", high)].map(|it| if it.1 > 0.0 { it.0 } else { "" });
        format!("TAKE{take},{},s{}", tags.join(" "), take % 5)
    });
    let said = project.ok(&["init", "labels.csv"]).stdout;
    assert!(said.contains("any of `hum`, `whistle`"), "{said}");
    let scores = scores(&project);
    assert_eq!(
        (&scores["samples"], &scores["exact_match"]),
        (&16.into(), &1.0.into())
    );
    let answer = project
        .json(&words("predict model.ini audio/take1.wav"))
        .remove(0);
    assert!(
        answer["values"][0].as_f64() < Some(0.5) && answer["values"][1].as_f64() > Some(0.5),
        "{answer}"
    );
}

#[test]
fn a_table_gives_its_files_quantities_and_names_a_missing_one() {
    let project = listed("pitch;path", |take, [low, high]| {
        format!(
            "{},5;audio\\take{take}.wav",
            1000 + (500.0 * (high - low)) as i32
        )
    });
    project.ok(&words("init labels.csv --label pitch --task regress"));
    let scores = scores(&project);
    assert!(scores["mae"].as_f64() < Some(40.0), "{scores}");
    assert_eq!(
        project.json(&words("predict model.ini labels.csv")).len(),
        80
    );
    // A file of that name in another folder is another file.
    project.write("audio/old/take50.wav", clip(50, [0.4, 0.0]));
    std::fs::remove_file(project.path("audio/take50.wav")).unwrap();
    project.fails(&["train"], &["labels.csv", "line 52", "take50.wav"]);
}

#[test]
fn words_are_no_tags_but_marked_lists_are() {
    for (header, cells, expected) in [
        ("file,status", ["ok", "not ok"], "`not ok`"),
        (
            "file,kind",
            ["cat;sofa", "dog;ball"],
            "any of `ball`, `cat`, `dog`, `sofa`",
        ),
    ] {
        let project = listed(header, |take, _| {
            format!("take{take}.wav,{}", cells[take as usize % 2])
        });
        let said = project.ok(&["init", "labels.csv"]).stdout;
        assert!(said.contains(expected), "{said}");
    }
}

#[test]
fn folders_that_are_split_already_stay_so() {
    let project = Project::new();
    for (set, takes) in [("Train", 0..20), ("val", 20..24), ("test", 24..27)] {
        for take in takes {
            project.write(&format!("d/{set}/hum/{take}.wav"), clip(take, [0.4, 0.0]));
            project.write(
                &format!("d/{set}/whistle/{take}.wav"),
                clip(take, [0.0, 0.4]),
            );
        }
    }
    project.ok(&["init", "d"]);
    assert!(!project.read_text("model.ini").contains("validation_split"));
    assert_eq!(scores(&project)["samples"], 6);
    assert_eq!(project.json(&words("eval --split valid"))[0]["samples"], 8);

    // Among other vehicles, a train is a class.
    project.write("vehicles/train/1.wav", clip(1, [0.4, 0.0]));
    project.write("vehicles/train/2.wav", clip(2, [0.4, 0.0]));
    project.write("vehicles/bus/1.wav", clip(3, [0.0, 0.4]));
    project.write("vehicles/bus/2.wav", clip(4, [0.0, 0.4]));
    let said = project.ok(&words("init vehicles --force")).stdout;
    assert!(said.contains("`bus`, `train`"), "{said}");
}
