//! `init --task forecast`.

use std::f32::consts::TAU;

use crate::{Project, random_floats, words};

fn load(hour: usize) -> f32 {
    100.0 + 20.0 * (TAU * hour as f32 / 24.0).sin()
}

/// Hourly rows, of which `change` may alter the load.
fn series(change: impl Fn(usize, f32) -> f32) -> String {
    let noise = random_floats(1, 1000);
    let row = |hour: usize| {
        format!(
            "{},{},{}\n",
            1_700_000_000 + 3600 * hour,
            noise[999 - hour],
            change(hour, load(hour) + noise[hour])
        )
    };
    format!(
        "timestamp,wind,load\n{}",
        String::from_iter((0..1000).map(row))
    )
}

#[test]
fn later_rows_are_predicted_in_their_own_units_and_beat_the_last_value() {
    let project = Project::new();
    project.write("t.csv", series(|_, load| load));
    assert!(
        project
            .ok(&words("init t.csv --task forecast --horizon 6"))
            .stdout
            .contains("a window of 48 rows")
    );
    project.ok(&words("train --set model.epochs=15"));
    let found = project.json(&["eval"]).remove(0);
    let trivial = (1..=6)
        .flat_map(|ahead| (0..24).map(move |hour| (load(hour + ahead) - load(hour)).abs()))
        .sum::<f32>()
        / 144.0;
    assert_eq!(found["baseline"]["name"], "last value");
    assert!(
        (found["baseline"]["mae"].as_f64().unwrap() - f64::from(trivial)).abs() < 0.4,
        "{found}"
    );
    assert!(found["mae"].as_f64() < Some(1.0), "{found}");

    project.ok(&words("export --tflite --quantize int8"));
    for model in ["model.ini", "model.tflite"] {
        let last = project.json(&["predict", model, "t.csv"]).pop().unwrap();
        assert_eq!(last["input"], "t.csv:954-1001");
        assert!(
            (last["columns"]["load+6"].as_f64().unwrap() - f64::from(load(1005))).abs() < 2.0,
            "{last}"
        );
    }
}

#[test]
fn nothing_of_the_held_out_future_reaches_the_weights() {
    let project = Project::new();
    project.write("t.csv", series(|_, load| load));
    project.ok(&words("init t.csv --task forecast --horizon 6"));
    // 947 windows, of which the first 758 train. The label of the last of those ends in row 810.
    project.write(
        "later.csv",
        series(|hour, load| if hour > 810 { 9.0 * load } else { load }),
    );
    project.write(
        "earlier.csv",
        series(|hour, load| if hour == 810 { 9.0 * load } else { load }),
    );
    let [same, later, earlier] = ["t", "later", "earlier"].map(|file| {
        project.ok(&words(&format!(
            "train --set model.epochs=1 --set train_set.path={file}.csv"
        )));
        project.ok(&words("predict model.ini t.csv -o out.dat"));
        project.read("out.dat")
    });
    assert!(same == later && same != earlier);
    // No row is a label on both sides.
    assert_eq!(project.json(&["eval"])[0]["samples"], 947 - 758 - 5);

    project.fails(
        &words("train --set train_set.missing=fill"),
        &["partly of the future"],
    );
    project.fails(&words("init t.csv --force --task forecast"), &["--horizon"]);
    let text = project.read_text("t.csv");
    let (header, rows) = text.split_once('\n').unwrap();
    project.write(
        "t.csv",
        format!(
            "{header}\n{}\n",
            Vec::from_iter(rows.lines().rev()).join("\n")
        ),
    );
    project.fails(&["train"], &["the time goes back"]);
    project.fails(
        &words("init t.csv --force --task forecast --horizon 2"),
        &["newest row"],
    );
}

#[test]
fn months_are_one_series_however_they_are_spelt_and_only_in_their_order() {
    let spellings: [fn(usize, usize) -> String; 5] = [
        |year, month| format!("{month:02}/01/{year}"),
        |year, month| format!("01.{month:02}.{year}"),
        |year, month| format!("{year}-{month:02}"),
        |year, month| format!("{year}{month:02}01"),
        |year, month| format!("{year}{month:02}"),
    ];
    for spell in spellings {
        let project = Project::new();
        let row = |it: usize| format!("{},{}\n", spell(1950 + it / 12, it % 12 + 1), load(2 * it));
        project.write(
            "t.csv",
            format!("date,load\n{}", String::from_iter((0..144).map(row))),
        );
        let found = project
            .ok(&words("init t.csv --task forecast --horizon 3"))
            .stdout;
        assert!(found.contains("a log of 1 recording,"), "{found}");
        project.write(
            "t.csv",
            format!("date,load\n{}", String::from_iter((0..144).rev().map(row))),
        );
        project.fails(
            &words("init t.csv --task forecast --horizon 3 --force"),
            &["from the newest row to the oldest"],
        );
    }
}

#[test]
fn one_missing_row_ends_a_series_and_no_earlier_forecast_passes_for_the_last() {
    let (project, whole) = (Project::new(), series(|_, load| load));
    project.write("t.csv", &whole);
    project.ok(&words("init t.csv --task forecast --horizon 2"));
    project.ok(&words("train --max-steps 2"));
    let mut lines = Vec::from_iter(whole.lines());
    lines.remove(lines.len() - 4);
    project.write("gap.csv", lines.join("\n") + "\n");
    project.fails(
        &words("predict model.ini gap.csv"),
        &["the last series in gap.csv has 3 rows"],
    );
}
