//! What `trainer init` makes of a table's columns, and of the order of its rows.

use crate::{Project, random_floats, repository};

const ROWS: usize = 900;
const ROW_BY_ROW: [&str; 2] = ["--window", "1"];

/// A name, and the cell of each row.
type Column<T> = (&'static str, fn(usize) -> T);

/// The keys that `init` writes to split this table and to leave columns out.
#[track_caller]
fn keys(table: &str, options: &[&str]) -> String {
    let project = Project::new();
    project.write("t.csv", table);
    project.ok(&[&["init", "t.csv"], options].concat());
    let ini = project.read_text("model.ini");
    let is_wanted = |line: &&str| {
        ["ignore", "time", "group", "ordered"]
            .iter()
            .any(|it| line.starts_with(it))
    };
    let lines = ini.lines().filter(is_wanted);
    Vec::from_iter(lines.map(|line| line.split('#').next().unwrap().trim())).join("; ")
}

/// Two sensors that hold each level for `run` rows, a column made by `extra`, and a label.
fn table(run: usize, name: &str, extra: impl Fn(usize) -> String) -> String {
    let (levels, noise) = (random_floats(1, 3 * ROWS), random_floats(2, 2 * ROWS));
    let row = |row: usize| {
        let [a, b] = [0, 1].map(|axis| levels[row / run * 3 + axis] + 0.01 * noise[2 * row + axis]);
        let state = ["rest", "move"][usize::from(levels[row / run * 3 + 2] > 0.0)];
        format!("{a},{},{b},{state}\n", extra(row))
    };
    format!(
        "a,{name},b,state\n{}",
        String::from_iter((0..ROWS).map(row))
    )
}

fn scattered(row: usize) -> usize {
    row * 487 % ROWS
}

#[test]
fn a_time_column_of_any_usual_name_or_spelling_splits_the_log() {
    let stamps: [Column<String>; 7] = [
        ("Time (s)", |row| (row as f64 * 0.02).to_string()),
        ("t_ms", |row| (row * 20 + row % 3).to_string()),
        ("millis", |row| (scattered(row) * 7).to_string()),
        ("logged", |row| (1_712_000_000_000 + row * row).to_string()),
        ("at", |row| {
            format!("2025-03-01T{:02}:{:02}:00Z", row / 60, row % 60)
        }),
        ("day", |row| {
            format!("{}/{}/2025", 1 + row / 100, 1 + row % 100 / 4)
        }),
        ("Uhrzeit", |row| {
            format!("23:{:02}:{:02}", row / 60, row % 60)
        }),
    ];
    for (name, stamp) in stamps {
        assert_eq!(keys(&table(1, name, stamp), &[]), format!("time = {name}"));
    }
    // The ends of all recordings are not the latest rows.
    let restarting = table(1, "millis", |row| (row % 8 * 20).to_string());
    assert_eq!(keys(&restarting, &[]), "ignore = millis; ordered = true");
    let timed = table(1, "c", |row| (row % 2).to_string());
    let times = ["time".to_owned()]
        .into_iter()
        .chain((0..ROWS).map(|row| format!("{row}.5")));
    let timed = String::from_iter(
        timed
            .lines()
            .zip(times)
            .map(|(line, time)| format!("{line},{time}\n")),
    );
    assert_eq!(keys(&timed, &[]), "time = time");
    let apart = |row| format!("{:02}.05.2025,{:02}.00.00", 1 + row / 30, row % 24);
    assert_eq!(
        keys(&table(1, "Date,Time", apart), &[]),
        "time = Date, Time"
    );
}

#[test]
fn a_log_without_times_is_split_by_recording_or_in_order() {
    let level = |row: usize| (row % 2).to_string();
    assert_eq!(keys(&table(30, "c", level), &ROW_BY_ROW), "ordered = true");
    let takes = |row| format!("{},p{}", row / 30, row / 150);
    assert_eq!(
        keys(&table(30, "take,wearer", takes), &ROW_BY_ROW),
        "ignore = take; group = wearer"
    );
    assert_eq!(
        keys(
            &table(1, "sessionId", |row| (row / 30).to_string()),
            &ROW_BY_ROW
        ),
        "group = sessionId"
    );
    assert_eq!(
        keys(
            &table(30, "bout", |row| (row / 30).to_string()),
            &ROW_BY_ROW
        ),
        "group = bout"
    );
    let log = table(30, "c", |row| (row / 450).to_string());
    let (header, rows) = log.split_once('\n').unwrap();
    let rows = Vec::from_iter(rows.lines());
    let in_turns = (0..ROWS).map(|row| format!("{}\n", rows[row % 3 * ROWS / 3 + row / 3]));
    assert_eq!(
        keys(
            &format!("{header}\n{}", String::from_iter(in_turns)),
            &ROW_BY_ROW
        ),
        "ordered = true"
    );
    let stamped = table(1, "c", level).replace('\n', "\n08:15:00.250 -> ");
    assert_eq!(keys(&stamped, &ROW_BY_ROW), "ordered = true");
    let vowels = std::fs::read(repository("datasets/japanese_vowels_test.csv.gz")).unwrap();
    let project = Project::new();
    project.write("t.csv.gz", vowels);
    project.ok(&["init", "t.csv.gz", "--label", "speaker"]);
    let ini = project.read_text("model.ini");
    assert!(
        ini.contains("group = utterance")
            && ini.contains("recording = utterance")
            && !ini.contains("window ="),
        "{ini}"
    );
}

#[test]
fn a_sorted_table_is_no_log() {
    let penguins = std::fs::read_to_string(repository("datasets/penguins.csv")).unwrap();
    let mut lines = Vec::from_iter(penguins.lines());
    for label in ["species", "sex", "body_mass_g"] {
        assert_eq!(keys(&penguins, &["--label", label]), "", "{label}");
    }
    for column in 2..6 {
        let key = |line: &&str| {
            line.split(',')
                .nth(column)
                .unwrap()
                .parse()
                .unwrap_or(0.0_f32)
                .to_bits()
        };
        lines[1..].sort_by_key(key);
        assert_eq!(keys(&lines.join("\n"), &[]), "", "sorted by {column}");
    }
}

#[test]
fn row_numbers_are_left_out_and_whole_measurements_are_not() {
    let numbers: [Column<usize>; 4] = [
        ("order", scattered),
        ("kept", |row| 3 * row + row % 2),
        ("No.", |row| 1000 * scattered(row) + row % 7),
        ("seq", |row| row % 16),
    ];
    for (name, number) in numbers {
        let table = table(1, name, |row| number(row).to_string());
        assert_eq!(keys(&table, &[]), format!("ignore = {name}"));
    }
    let random = random_floats(5, ROWS);
    for (name, range) in [
        ("age", 40.0),
        ("count", 1e6),
        ("income", 1e7),
        ("reaction_time", 500.0),
    ] {
        let measured = |row: usize| ((random[row] + 1.0) * range).round().to_string();
        assert_eq!(keys(&table(1, name, measured), &[]), "", "{name}");
    }
    let curve = String::from_iter((0..200).map(|x| format!("{x},{}.5\n", x * x)));
    assert_eq!(keys(&format!("x,y\n{curve}"), &[]), "");
}

#[test]
fn a_first_row_of_words_is_a_header_only_if_it_is_unlike_the_rest() {
    let project = Project::new();
    let rows = "sunny,calm,go\nrainy,calm,stay\nsunny,windy,stay\nrainy,windy,stay\n".repeat(5);
    for (header, label) in [("", "`3`"), ("sky,wind,plan\n", "`plan`")] {
        project.write("t.csv", format!("{header}{rows}"));
        let said = project.ok(&["init", "t.csv", "--force"]).stdout;
        assert!(said.contains("20 rows") && said.contains(label), "{said}");
    }
}

#[test]
fn ways_to_read_a_table_are_passed_on_to_the_model_file() {
    let project = Project::new();
    let rows = (0..9)
        .map(|n| format!("95{n};-200;Zürich;nass\n1.20{n};3;Bern;trocken\n80{n};5;Bern;nass\n"));
    let rows = Vec::from_iter(String::from_iter(rows).chars().map(|letter| letter as u8));
    let rare = b"700;4;Chur;\n";
    project.write(
        "t.csv",
        [&b"h\xf6he;wind;ort;lage\n"[..], &rows, rare].concat(),
    );
    project.fails(&["init", "t.csv"], &["--encoding windows-1252"]);
    let init = [
        "init",
        "t.csv",
        "--encoding",
        "windows-1252",
        "--missing-values",
        "-200",
    ];
    project.fails(&init, &["`1.200`", "--set train_set.decimal="]);
    assert_eq!(std::fs::read_dir(project.path("")).unwrap().count(), 1);
    let said = project.ok(&[&init[..], &["--set", "train_set.decimal=comma"]].concat());
    assert!(
        said.stdout.contains("With missing cells: `wind`."),
        "{}",
        said.stdout
    );
    project.ok(&["train", "--max-steps", "2"]);
    let inherited = project.json(&["predict", "model.ini", "t.csv"]);
    assert_eq!(inherited.len(), 28);
    project.write("new.log", "höhe;wind;ort\n950;-200;Zürich\n");
    let again = project.json(&["predict", "model.ini", "new.log", "--encoding", "utf-8"]);
    assert_eq!(again[0]["values"], inherited[0]["values"]);
    assert!(again[0]["values"].is_array(), "{}", again[0]);
}

#[test]
fn a_whole_number_quantity_is_not_classes() {
    let values = random_floats(3, 2 * ROWS);
    let is_regression = |name: &str, label: &dyn Fn(f32, f32) -> f32, options: &[&str]| {
        let (project, row) = (Project::new(), |it: &[f32]| {
            format!("{},{},{}\n", it[0], it[1], label(it[0], it[1]).floor())
        });
        project.write(
            "t.csv",
            format!(
                "a,b,{name}\n{}",
                String::from_iter(values.chunks(2).map(row))
            ),
        );
        project.ok(&[&["init", "t.csv"], options].concat());
        project.read_text("model.ini").contains("loss = mse")
    };
    let (even, peaked) = (
        |a: f32, _| 12.5 + 12.5 * a,
        |a: f32, b: f32| 12.5 + 6.0 * (a + b),
    );
    let scattered = |a: f32, _| even(a, 0.0).floor() * 11.0 % 25.0;
    assert!(is_regression("y", &even, &[]) && is_regression("y", &peaked, &[]));
    assert!(is_regression("visit_count", &|a, _| 3.0 + 3.0 * a, &[]));
    assert!(!is_regression("y", &scattered, &[]) && !is_regression("activity_id", &even, &[]));
    assert!(!is_regression("y", &peaked, &["--task", "classify"]));
}

#[test]
fn dates_become_features_in_any_spelling() {
    let project = Project::new();
    // The 1st of January 2024 was a Monday.
    let row = |row: usize| {
        let (month, day) = (scattered(row) % 3, scattered(row) / 3 % 28);
        let is_weekend = ([0, 31, 60][month] + day) % 7 >= 5;
        format!(
            "{}/{}/2024,{},{}\n",
            month + 1,
            day + 1,
            row % 7,
            ["open", "shut"][usize::from(is_weekend)]
        )
    };
    project.write(
        "t.csv",
        format!(
            "ordered,size,shop\n{}",
            String::from_iter((0..ROWS).map(row))
        ),
    );
    assert!(
        project
            .ok(&["init", "t.csv"])
            .stdout
            .contains("Dates: `ordered`")
    );
    project.ok(&["train", "--set", "model.epochs=20"]);
    project.ok(&["export", "--tflite", "--quantize", "int8"]);
    project.write(
        "new.csv",
        "size,ordered\n1,3/2/2024\n1,2024-03-05\n1,10 March 2024\n",
    );
    for model in ["model.ini", "model.tflite"] {
        let lines = project.json(&["predict", model, "new.csv"]);
        assert_eq!(
            Vec::from_iter(lines.iter().map(|it| &it["class"])),
            ["shut", "open", "shut"]
        );
    }
    project.write("new.csv", "size,ordered\n1,soon\n");
    project.fails(
        &["predict", "model.ini", "new.csv"],
        &["line 2", "`soon` is not a date"],
    );
}
