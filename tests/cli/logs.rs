//! Sensor logs as users record them: `init`, windows, gaps and timelines.

use std::f32::consts::TAU;

use crate::{Project, random_floats, repository, words};

const MOVES: [(&str, f32); 3] = [("punch", 0.21), ("wave", 0.05), ("twist", 0.11)];

/// Rows of three axes that swing so many times a row, from a phase that the seed picks.
pub fn swings(rate: f32, rows: usize, seed: u64) -> Vec<String> {
    let noise = random_floats(seed, 3 * rows + 1);
    let cell = |row: usize, axis: usize| {
        (TAU * (rate * row as f32 + noise[3 * rows]) + axis as f32).sin()
            + 0.1 * noise[3 * row + axis]
    };
    (0..rows)
        .map(|row| {
            format!(
                "{:.3},{:.3},{:.3}",
                cell(row, 0),
                cell(row, 1),
                9.8 + cell(row, 2)
            )
        })
        .collect()
}

fn line_with<'a>(ini: &'a str, key: &str) -> &'a str {
    let line = ini
        .lines()
        .find_map(|line| line.strip_prefix(&format!("{key} = ")));
    line.unwrap_or_else(|| panic!("no {key} in {ini}"))
        .split('#')
        .next()
        .unwrap()
        .trim()
}

fn train(project: &Project) -> f64 {
    let done = project
        .json(&words("train --set model.epochs=12"))
        .pop()
        .unwrap();
    done["best_valid_accuracy"].as_f64().unwrap()
}

#[test]
fn a_file_per_class_is_cut_at_its_blank_lines() {
    let project = Project::new();
    let takes = |rate, count: u64, seed: u64| {
        String::from_iter(
            (0..count).map(|take| swings(rate, 60, seed + take).join("\r\n") + "\r\n\r\n"),
        )
    };
    for (seed, (name, rate)) in (1..).zip(MOVES) {
        project.write(
            &format!("moves/{name}.csv"),
            format!("aX,aY,aZ\r\n{}", takes(rate, 30, 100 * seed)),
        );
    }
    project.write("moves/README.txt", "Recorded at 119 Hz");
    project.ok(&["init", "moves"]);
    let ini = project.read_text("model.ini");
    assert_eq!(
        ["label", "window", "split_at_blank_lines"].map(|key| line_with(&ini, key)),
        ["@class", "60", "true"]
    );
    assert_eq!(train(&project), 1.0);
    assert_eq!(project.json(&["eval"])[0]["samples"], 18);

    project.write(
        "new/wave_07.csv",
        format!(
            "AX;AY;AZ\n{}",
            takes(0.05, 3, 7).replace(',', ";").replace('.', ",")
        ),
    );
    let lines = project.json(&words("predict model.ini new"));
    assert!(lines.len() == 3 && lines.iter().all(|it| it["class"] == "wave"));
    assert_eq!(lines[1]["input"], "new/wave_07.csv:63-122");
    assert_eq!(
        project.json(&words("eval --set test_set.path=new"))[0]["accuracy"],
        1.0
    );

    project.fails(
        &words("predict model.ini new -o moves/wave.csv"),
        &["would be lost"],
    );
    project.write("moves/wave.2.csv", "aX,aY,aZ\n1,2,3\n4,5.5,6.5\n7,oops,9\n");
    project.fails(&["train"], &["wave.2.csv, line 4, column `aY`"]);
    project.write("moves/wave.2.csv", "aX,aZ,aY\n1,2,3\n");
    project.fails(&["train"], &["wave.2.csv has the columns", "same order"]);
}

#[test]
fn a_folder_per_class_holds_out_whole_files() {
    let project = Project::new();
    for (seed, (name, rate)) in (1..).zip(MOVES) {
        for take in 0..5 {
            let rows = swings(rate, 400, 10 * seed + take).into_iter().enumerate();
            let rows =
                String::from_iter(rows.map(|(row, cells)| format!("{},{cells}\n", 20 * row)));
            project.write(
                &format!("logs/{name}/{take}.csv"),
                format!("timestamp,x,y,z\n{rows}"),
            );
        }
    }
    project.ok(&["init", "logs"]);
    let ini = project.read_text("model.ini");
    assert_eq!(
        ["window", "hop", "time", "max_gap"].map(|key| line_with(&ini, key)),
        ["200", "25", "timestamp", "100"]
    );
    assert_eq!(train(&project), 1.0);
    // One file of each class, with nine windows.
    assert_eq!(project.json(&["eval"])[0]["samples"], 27);
}

#[test]
fn gaps_end_recordings_and_a_timeline_tells_what_happened_when() {
    let project = Project::new();
    // Rows come ten times a second, and each take starts on a new minute.
    let log = |takes: &[usize], is_continuous: bool| {
        let mut text = "when,ax,ay,az,activity\n".to_owned();
        for (take, &class) in takes.iter().enumerate() {
            for (row, cells) in swings(MOVES[class].1, 300, take as u64)
                .into_iter()
                .enumerate()
            {
                let tenths = row + take * if is_continuous { 300 } else { 600 };
                text += &format!(
                    "2025-03-01 08:{:02}:{:04.1},{cells},{}\n",
                    tenths / 600,
                    (tenths % 600) as f32 / 10.0,
                    MOVES[class].0
                );
            }
        }
        text
    };
    project.write("log.csv", log(&[0, 1, 2].repeat(5), false));
    assert!(
        project
            .ok(&["init", "log.csv"])
            .stdout
            .contains("15 recordings")
    );
    assert_eq!(train(&project), 1.0);
    let windows = project.json(&words("predict model.ini log.csv"));
    assert_eq!(windows.len(), 15 * ((300 - 40) / 5 + 1));
    assert_eq!(
        [&windows[0]["start"], &windows[0]["end"]],
        ["2025-03-01 08:00:00", "2025-03-01 08:00:03.900"]
    );

    project.write("day.csv", log(&[1, 1, 0], true));
    let spans = project.json(&words("predict model.ini day.csv --timeline"));
    let (first, last) = (&spans[0], &spans[spans.len() - 1]);
    assert!(
        spans.len() <= 4 && first["class"] == "wave" && last["class"] == "punch",
        "{spans:?}"
    );
    assert!(
        ("2025-03-01 08:00:58".."2025-03-01 08:01:02").contains(&first["end"].as_str().unwrap()),
        "{first}"
    );
    assert_eq!(last["end"], "2025-03-01 08:01:29.900");
    project.ok(&words("predict model.ini day.csv --timeline -o spans.csv"));
    assert!(
        project
            .read_text("spans.csv")
            .starts_with("input,start,end,class,punch,twist,wave\nday.csv,2025-03-01 08:00:00,")
    );

    let rows = Vec::from_iter(project.read_text("log.csv").lines().map(str::to_owned));
    let newest_first = rows[..1].iter().chain(rows[1..].iter().rev());
    project.write(
        "back.csv",
        String::from_iter(newest_first.map(|row| format!("{row}\n"))),
    );
    project.fails(
        &words("init back.csv --force --window 40"),
        &["from the newest row to the oldest"],
    );
}

#[test]
fn unrelated_rows_in_a_file_per_class_stay_rows() {
    let project = Project::new();
    for (seed, name) in [(1, "apple"), (2, "lime")] {
        let values = random_floats(seed, 400);
        let rows = values
            .chunks(2)
            .map(|it| format!("{},{}\n", it[0] + 3.0 * seed as f32, it[1]));
        project.write(
            &format!("fruit/{name}.csv"),
            format!("red,green\n{}", String::from_iter(rows)),
        );
    }
    project.ok(&["init", "fruit"]);
    assert_eq!(train(&project), 1.0);
    project.write("new.csv", "red,green\n6.1,0\n");
    assert_eq!(
        project.json(&words("predict model.ini new.csv"))[0]["class"],
        "lime"
    );
}

#[test]
fn a_short_table_that_is_sorted_by_class_and_comes_in_pairs_stays_rows() {
    let project = Project::new();
    let penguins = std::fs::read_to_string(repository("datasets/penguins.csv")).unwrap();
    let measured = penguins.lines().map(|line| {
        let cells = Vec::from_iter(line.split(','));
        format!("{},{}\n", cells[2..6].join(","), cells[0])
    });
    project.write("birds.csv", String::from_iter(measured));
    let said = project.ok(&["init", "birds.csv"]);
    assert!(!said.stdout.contains("window"), "{}", said.stdout);
}
