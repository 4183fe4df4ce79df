//! Tables as loggers, spreadsheets and people write them.

use serde_json::json;

use super::*;

const CSV: &str = "type = csv / path = t.csv / label = state";
const HEADER: &str = "volts,rpm,state\n";
const ROWS: usize = 600;

fn row(index: usize) -> (f32, usize, &'static str) {
    let state = ["idle", "loaded", "loaded"][index % 3];
    (
        (index * 7 % 41) as f32 / 4.0,
        1000 + index * 13 % 900,
        state,
    )
}

/// Each row as `spell` writes its index, volts, rpm and state.
fn lines(spell: impl Fn(usize, f32, usize, &str) -> String) -> String {
    let line = |index| spell(index, row(index).0, row(index).1, row(index).2) + "\n";
    (0..ROWS).map(line).collect()
}

fn body() -> String {
    lines(|_, volts, rpm, state| format!("{volts:.2},{rpm},{state}"))
}

/// The body with these lines in its middle.
fn around(middle: &str) -> String {
    let body = body();
    let (before, after) = body.split_at(body.match_indices('\n').nth(299).unwrap().0 + 1);
    format!("{HEADER}{before}{middle}\n{after}")
}

#[track_caller]
fn assert_reads_the_rows(text: &str, keys: &str) {
    let project = Project::new("2", 2);
    project.write("t.csv", text);
    let sample = |(volts, rpm, state)| {
        let is_idle = f32::from(state == "idle");
        vec![vec![volts, rpm as f32], vec![is_idle, 1.0 - is_idle]]
    };
    let expected = Vec::from_iter((0..ROWS).map(row).map(sample));
    let read = project
        .open(keys)
        .map(|sets| samples(&sets.train) == expected);
    assert!(matches!(read, Ok(true)), "{read:?} for {text:.200}");
}

#[test]
fn lines_that_are_no_rows_are_skipped() {
    let (body, settings) = (body(), "# gain=2, rate=5, mode=a\n".repeat(3000));
    let sums = (0..ROWS)
        .map(row)
        .fold((0.0, 0), |sums, row| (sums.0 + row.0, sums.1 + row.1));
    for text in [
        format!("{settings}{HEADER}{body}"),
        format!("#gain=2,rate=5,mode=a\n{HEADER}{body}"),
        format!("# made by hand\n# {HEADER}{body}"),
        format!("{HEADER}-,-,-\n{body}"),
        format!("{HEADER}V,1/min,\n{body}"),
        format!("{HEADER}[V],[rpm],[-]\n{body}{HEADER}[V],[rpm],[-]\n"),
        format!("{HEADER}-----,---,-----\n{body}Source: the test bench\n"),
        format!("{HEADER}{body}Total,{},\nAverage,1450,\n", sums.1),
        around("// swapped the belt, twice"),
        around("% paused,,"),
        around("#3.50,1200,idle"),
        around("; 1,2,3"),
        around("watchdog reset"),
    ] {
        assert_reads_the_rows(&text, CSV);
    }
}

#[test]
fn lines_are_cut_into_cells_however_they_were_laid_out() {
    let headed = |header: &str, body: String| format!("{header}\n{body}");
    for text in [
        headed(
            "  volts    rpm  state",
            lines(|_, v, r, s| format!("{v:7.2} {r:6}  {s}")),
        ),
        headed(
            "# volts rpm state",
            lines(|_, v, r, s| format!("{v} {r} {s}")),
        ),
        headed(
            "volts rpm state",
            lines(|_, v, r, s| format!("{v:.2} {r} {s}").replace('.', ",")),
        ),
        headed(
            "volts\trpm\tstate",
            lines(|i, v, r, s| format!("{v}{}{r}\t{s}", "\t".repeat(1 + i % 2))),
        ),
        headed(
            "supply volts   rpm  state",
            lines(|_, v, r, s| format!("{v:12}  {r}  {s}")),
        ),
        headed(
            "\"volts\" \"rpm\" \"state\"",
            lines(|i, v, r, s| format!("\"{}\" {v} {r} \"{s}\"", i + 1)),
        ),
        headed(
            "volts,rpm,state;",
            lines(|_, v, r, s| format!("{v},{r},{s};")),
        ),
        headed(
            "09:59:59.9 -> volts,rpm,state",
            lines(|i, v, r, s| format!("10:{:02}:00.1 -> {v},{r},{s}", i / 10)),
        ),
        headed(
            "volts rpm state",
            lines(|i, v, r, s| format!("[{i:8}.25] {v} {r} {s}")),
        ),
        headed(
            "sep=|\nvolts|rpm|state",
            lines(|_, v, r, s| format!("{v}|{r}|{s}")),
        ),
    ] {
        assert_reads_the_rows(&text, CSV);
    }
}

#[test]
fn numbers_are_read_without_their_units() {
    for body in [
        lines(|_, v, r, s| format!("{v}%,\"${},{:03}\",{s}", r / 1000, r % 1000)),
        lines(|_, v, r, s| format!("{v} V,{r}rpm,{s}")),
        lines(|i, v, r, s| format!("u:{v},{r}{},{s}", [" €", ""][i % 2])),
    ] {
        assert_reads_the_rows(&format!("{HEADER}{body}"), CSV);
    }
    let project = Project::new("2", 2);
    project.write(
        "t.csv",
        format!("{HEADER}1.5 V,($20),idle\n2.5 V,$30,loaded\n"),
    );
    let sets = project.open(CSV).unwrap();
    assert_eq!(port(&samples(&sets.train), 0), [[1.5, -20.], [2.5, 30.]]);
    let predict = |text| project.predict(project.write("new.csv", text), &sets.fitted);
    assert_eq!(
        samples(&predict("volts,rpm\n3,$4\n").unwrap()),
        [[[3., 4.]]]
    );
    assert_refused(
        predict("volts,rpm\n300 mV,4\n"),
        &["`300 mV` is not in `V`"],
    );
}

#[test]
fn a_decimal_mark_may_show_late_and_is_never_guessed() {
    let project = Project::new("1", 1);
    let keys = "type = csv / path = t.csv / label = rent";
    let table = format!("area;rent\n{}", "40;950\n90;1.200\n".repeat(ROWS));
    project.write("t.csv", &table);
    assert_refused(
        project.open(keys),
        &["line 3", "`1.200`", "decimal = comma"],
    );
    for (last_row, rent) in [("7,5;100\n", 1200.0), ("7.5;100\n", 1.2)] {
        project.write("t.csv", format!("{table}{last_row}"));
        assert_eq!(project.samples(keys)[1][1], [rent]);
    }
}

#[test]
fn a_file_that_ends_in_the_middle_of_a_row_loses_only_that_row() {
    let turned = lines(|_, volts, rpm, state| format!("{state},{volts:.2},{rpm}"));
    for last in ["1.25,1100,load", "1.25,1100,", "1.25,11"] {
        assert_reads_the_rows(&format!("{HEADER}{}{last}", body()), CSV);
    }
    assert_reads_the_rows(&format!("state,volts,rpm\n{turned}idle,1.25,11"), CSV);
    assert_reads_the_rows(format!("state,volts,rpm\n{turned}").trim_end(), CSV);
    assert_reads_the_rows(format!("{HEADER}{}", body()).trim_end(), CSV);
}

#[test]
fn stray_quotes_are_refused_and_cells_of_several_lines_are_not() {
    let noted = |note: fn(usize) -> &'static str| {
        let body = lines(|i, volts, rpm, state| format!("{volts},{},{rpm},{state}", note(i)));
        format!("volts,note,rpm,state\n{body}")
    };
    let (project, keys) = (Project::new("2", 2), format!("{CSV} / ignore = note"));
    for (text, last) in [
        (
            noted(|i| if i == 8 || i == 70 { "\"loud" } else { "" }),
            "line 72",
        ),
        (
            noted(|i| if i == 8 || i == 9 { "\"" } else { "" }),
            "line 11",
        ),
    ] {
        project.write("t.csv", text);
        assert_refused(
            project.open(&keys),
            &["line 10", "`note`", "stray quote", last],
        );
    }
    let address = |i| {
        if i % 50 == 0 {
            "\"Mill 3, Ely\nbay 1, 2, 3, or 4\nask\""
        } else {
            ""
        }
    };
    assert_reads_the_rows(&noted(address), &keys);
}

/// The categories that are found in an input column of these cells, repeated.
#[track_caller]
fn categories(cells: &[&str], keys: &str) -> Vec<String> {
    let rows = cells.iter().cycle().take(10 * cells.len()).enumerate();
    let rows =
        String::from_iter(rows.map(|(index, cell)| format!("{cell},{}.5\n", index * 37 % 11)));
    let project = Project::new("1", 1);
    project.write("t.csv", format!("word,y\n{rows}"));
    let keys = format!("type = csv / path = t.csv / label = y / ids = word / missing = fill{keys}");
    let schema = serde_json::to_value(project.open(&keys).unwrap().fitted.table).unwrap();
    serde_json::from_value(schema["features"][0]["values"].clone()).unwrap()
}

#[test]
fn categories_are_merged_only_where_they_mean_the_same() {
    assert_eq!(
        categories(&["Oak", "oak", "oak", "ELM", "Elm"], ""),
        ["ELM", "oak"]
    );
    assert_eq!(categories(&["No", "no", "Yes"], ""), ["No", "Yes"]);
    assert_eq!(categories(&["tt", "Tt", "TT"], ""), ["TT", "Tt", "tt"]);
    assert_eq!(categories(&["mAh", "MAH"], ""), ["MAH", "mAh"]);
    assert_eq!(
        categories(&["May", "may"], " / match_case = word"),
        ["May", "may"]
    );
    assert_eq!(
        categories(&["the\u{301}", "th\u{e9}", "eau"], ""),
        ["eau", "thé"]
    );
    let long = ["9007199254740992", "9007199254740993"];
    assert_eq!(categories(&long, ""), long);
}

#[test]
fn words_for_missing_cells_and_totals_can_be_categories() {
    let rarely = |word, usual: [&'static str; 2]| [usual.repeat(10), vec![word]].concat();
    assert_eq!(
        categories(&rarely("NA", ["ZA", "KE"]), ""),
        ["KE", "NA", "ZA"]
    );
    assert_eq!(
        categories(&rarely("NA", ["oak", "elm"]), ""),
        ["elm", "oak"]
    );
    let kept = categories(&rarely("NA", ["oak", "elm"]), " / not_missing = NA");
    assert_eq!(kept, ["elm", "NA", "oak"]);
    assert_eq!(
        categories(&["nan", "roti", "None"], ""),
        ["nan", "None", "roti"]
    );
    assert_eq!(
        categories(&["null", "sit"], " / missing_values = null"),
        ["sit"]
    );
    assert_eq!(
        categories(&["Product", "Sum", "Average"], ""),
        ["Average", "Product", "Sum"]
    );

    // Beside classes in lower case, `NA` is how R writes a row with no label.
    let unlabelled = "1.00,1000,NA\n".repeat(200);
    let keys = format!("{CSV} / missing = drop");
    assert_reads_the_rows(&format!("{HEADER}{}{unlabelled}", body()), &keys);

    let project = Project::new("3", 1);
    project.write(
        "t.csv",
        "brand,x,y\nAral,1,2\nAral,2,3\nTotal,5,1\nAral,3,4\nSum,11,10\n",
    );
    let read = project.samples("type = csv / path = t.csv / label = y");
    assert_eq!(port(&read, 1), [[2.], [3.], [1.], [4.]]);
}

#[test]
fn a_column_is_judged_by_all_of_its_cells() {
    let project = Project::new("5", 2);
    let late = |i| {
        if i < 550 {
            ["2", "3", "4"][i % 3]
        } else {
            "more"
        }
    };
    let body = lines(|i, volts, _, state| format!("{volts},{},{state}", late(i)));
    project.write("t.csv", format!("{HEADER}{body}"));
    assert_eq!(project.samples(CSV)[ROWS - 1][0][1..], [0., 0., 0., 1.]);

    project.write("t.csv", around(&["1.5,ERR,idle"; 200].join("\n")));
    assert_refused(
        Project {
            input_shape: "2",
            ..project
        }
        .open(CSV),
        &["`ERR`", "missing_values"],
    );
}

#[test]
fn the_user_names_further_markers_of_missing_cells() {
    let project = Project::new("2", 2);
    let table = "volts;rpm;state\n1,5;-200;idle\n-200,0;10;loaded\n2,5;30;idle\nNone;ERR;idle\n";
    project.write("t.csv", table);
    let keys = format!("{CSV} / missing = fill / missing_values = -200, ERR");
    let sets = project.open(&keys).unwrap();
    let filled = [[1.5, 20.], [2., 10.], [2.5, 30.], [2., 20.]];
    assert_eq!(port(&samples(&sets.train), 0), filled);
    let new = project.predict(
        project.write("new.csv", "volts,rpm\n-200.0,7\n"),
        &sets.fitted,
    );
    assert_eq!(samples(&new.unwrap()), [[[2., 7.]]]);
    assert_refused(
        project.open(&keys.replace(", ERR", ",0")),
        &["one number or two"],
    );
}

#[test]
fn other_encodings_are_named_by_a_key() {
    let project = Project::new("3", 2);
    project.write("t.csv", b"h\xf6he,ort,state\n1,K\xf6ln,\x80\n2,Ulm,\xa3\n");
    assert_refused(project.open(CSV), &["line 1", "encoding = windows-1252"]);
    assert_refused(
        project.open(&format!("{CSV} / encoding = ansi7")),
        &["`ansi7`"],
    );
    project.write("v.csv", "\u{feff}ho\u{308}he,ort,state\n3,Ko\u{308}ln,€\n");
    let keys = format!("{CSV} / encoding = latin1 / [valid_set] / type = csv / path = v.csv");
    let sets = project.open(&keys).unwrap();
    assert_eq!(sets.fitted.classes("out").unwrap(), ["£", "€"]);
    assert_eq!(
        samples(&sets.valid.unwrap()),
        [[vec![3., 1., 0.], vec![0., 1.]]]
    );
    let new = project.predict(
        project.write("new.csv", b"ort,h\xf6he\nK\xf6ln,4\n"),
        &sets.fitted,
    );
    assert_eq!(samples(&new.unwrap()), [[[4., 1., 0.]]]);
}

#[test]
fn errors_name_the_true_cause() {
    let project = Project::new("2", 2);
    let fine = lines(|i, volts, _, state| format!("{volts},{},{state}", 1_650_000_000 + i));
    for (content, cause) in [
        (&b"PAR1\x15\x04\x15\xff"[..], "Parquet"),
        (b"SQLite format 3\0\x10", "SQLite"),
        (&npy("|u1", "False", "(2,)", &[0, 1]), "type = npy"),
        (
            b"{\"volts\": 1, \"rpm\": 2}\n{\"volts\": 3, \"rpm\": 4}\n",
            "JSON Lines",
        ),
        (b"[\n  {\"volts\": 1,\n \"rpm\": 2}\n]", "is JSON,"),
        (
            b"volts,rpm,state\n1,2,0\n3,4,-100\n",
            "missing_values = -100",
        ),
        (
            format!("{HEADER}{fine}").as_bytes(),
            "`rpm`: its numbers run from 1650000000",
        ),
    ] {
        project.write("t.csv", content);
        assert_refused(project.open(CSV), &[cause]);
    }
    project.write("t.csv", format!("{HEADER}{}", body()));
    let keys = format!("{CSV} / columns = volts, State");
    assert_refused(
        project.open(&keys),
        &["`state` is also listed among `columns`"],
    );
    assert_reads_the_rows(
        &format!("{HEADER}{}", body()),
        &format!("{CSV} / columns = *"),
    );
}

#[test]
fn a_schema_of_the_first_edition_reads_as_it_did() {
    let fitted = json!({"table": {
        "features": [
            {"name": "gene", "encoding": "one_hot", "values": ["AA", "EU"], "fill": 1.0},
            {"name": "rent", "encoding": "number", "fill": 0.0},
        ],
        "labels": [], "missing": "fill", "decimal": null, "recording": [], "samples": "rows",
        "form": {"delimiter": 59, "decimal": "either", "has_header": true, "width": 3},
        "steps": 1, "inputs": [{"first": 0, "width": 3, "time_last": false}], "padding": null,
    }});
    let project = Project::new("3", 2);
    let table = "shop;gene;rent\na;aa;950\nTotal;EU;1\n# b;NA;1.250\n";
    let set = project.predict(
        project.write("t.csv", table),
        &serde_json::from_value(fitted).unwrap(),
    );
    assert_eq!(
        port(&samples(&set.unwrap()), 0),
        [[1., 0., 950.], [0., 1., 1.25]]
    );
}
