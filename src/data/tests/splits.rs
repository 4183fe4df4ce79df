//! No edit of the data moves a trained sample into validation.

use std::collections::BTreeSet;

use super::*;
use crate::data::Basis;

const KEYS: &str =
    "type = csv / path = t.csv / label = kind / columns = x, y / validation_split = 0.25";

/// `x` is the row's number. Twenty rows make a recording, and sixty a person.
fn rows(numbers: impl IntoIterator<Item = usize>) -> String {
    let row = |x: usize| {
        let kind = ["a", "b"][x / 20 % 2];
        format!(
            "{x},{},{},r{},p{},{kind}\n",
            x * 7919 % 1009,
            10 * x,
            x / 20,
            x / 60
        )
    };
    format!(
        "x,y,clock,take,person,kind\n{}",
        String::from_iter(numbers.into_iter().map(row))
    )
}

fn open(project: &Project, keys: &str, content: String, earlier: Option<&Sets>) -> Result<Sets> {
    project.write("t.csv", content);
    let basis = earlier.map_or(Basis::Nothing, |sets| Basis::Earlier(sets.fitted.clone()));
    Sets::open_on(basis, &project.model(&format!("{KEYS} / {keys}"))?)
}

/// The numbers of the rows that the training part and the validation part have.
fn sides(sets: &Sets) -> [BTreeSet<u32>; 2] {
    [&sets.train, sets.valid.as_ref().unwrap()].map(|set| {
        let values = port(&samples(set), 0).concat();
        values.iter().step_by(2).map(|&x| x as u32).collect()
    })
}

#[test]
fn edits_move_no_trained_row_into_validation() {
    let whole = || 120..720;
    let edits: [Vec<usize>; 7] = [
        whole().skip(3).collect(),
        whole().take(560).collect(),
        whole().filter(|x| !(200..330).contains(x)).collect(),
        (1..720).collect(),
        (120..960).collect(),
        whole().rev().collect(),
        (420..720).chain(120..420).collect(),
    ];
    // A log without times is known by its order, which the last two edits take away.
    for (shape, keys, count) in [
        ("2", "stratify = true", 7),
        ("2", "stratify = false / split_seed = 4", 7),
        ("2", "group = person", 7),
        ("2", "time = clock", 7),
        ("1:5:2", "window = 5 / hop = 2 / recording = take", 7),
        ("1:5:2", "window = 5 / hop = 2 / time = clock", 5),
        ("1:5:2", "window = 5 / hop = 2", 5),
        ("2", "ordered = true", 5),
    ] {
        let project = Project::new(shape, 2);
        let first = open(&project, keys, rows(whole()), None).unwrap();
        let [trained, held_out] = sides(&first);
        assert!(
            trained.is_disjoint(&held_out) && (120..=180).contains(&held_out.len()),
            "{keys}"
        );
        let again = open(&project, keys, rows(whole()), Some(&first)).unwrap();
        assert!(
            again.fitted == first.fitted && sides(&again) == sides(&first),
            "{keys}"
        );
        for (index, edit) in edits.iter().enumerate().take(count) {
            let edited = open(&project, keys, rows(edit.clone()), Some(&first)).unwrap();
            let [_, now] = sides(&edited);
            assert!(
                trained.is_disjoint(&now) && now.len() >= 40,
                "{keys}: edit {index}"
            );
        }
    }
}

#[test]
fn the_order_of_rows_does_not_matter_to_a_fresh_run() {
    let project = Project::new("2", 2);
    let [forward, backward] = [rows(0..200), rows((0..200).rev())]
        .map(|content| sides(&open(&project, "shuffle = true", content, None).unwrap()));
    assert_eq!(forward, backward);
}

#[test]
fn a_log_holds_out_its_end_and_a_later_log_its_own() {
    let project = Project::new("2", 2);
    let first = open(&project, "time = clock", rows((400..560).rev()), None).unwrap();
    assert_eq!(sides(&first)[1], (520..560).collect());
    let earlier_times = open(&project, "time = clock", rows(0..160), Some(&first)).unwrap();
    assert_eq!(sides(&earlier_times)[1], (120..160).collect());
}

#[test]
fn other_split_keys_are_refused_if_they_would_leak() {
    let project = Project::new("2", 2);
    let first = open(&project, "split_seed = 1", rows(0..600), None).unwrap();
    let grouped = open(&project, "group = person", rows(0..600), Some(&first));
    assert_refused(grouped, &["samples that the weights were trained on"]);
    let reseeded = open(&project, "split_seed = 2", rows(0..600), Some(&first)).unwrap();
    assert_eq!(sides(&reseeded), sides(&first));
}

#[test]
fn copies_stay_together_unless_the_inputs_have_few_values() {
    let project = Project::new("2", 2);
    let copies = open(
        &project,
        "shuffle = true",
        rows((0..800).map(|x| x % 200)),
        None,
    )
    .unwrap();
    let [trained, held_out] = sides(&copies);
    assert!(trained.is_disjoint(&held_out) && held_out.len() == 50);

    let truth_table = format!("x,y,kind\n{}", "0,0,a\n0,1,b\n1,0,b\n1,1,a\n".repeat(50));
    let sets = open(&project, "shuffle = true", truth_table, None).unwrap();
    for set in [&sets.train, sets.valid.as_ref().unwrap()] {
        let cases = port(&samples(set), 0)
            .into_iter()
            .map(|it| (2.0 * it[0] + it[1]) as u8);
        assert_eq!(BTreeSet::from_iter(cases).len(), 4);
    }
}

#[test]
fn a_few_repeated_rows_leave_neither_side_empty() {
    let project = Project::new("2", 2);
    for distinct in 2..12 {
        let content = rows((0..2 * distinct).map(|row| row % distinct * 21));
        let sets = open(&project, "stratify = false", content, None).unwrap();
        assert_eq!(sets.train.len() + sets.valid.unwrap().len(), 2 * distinct);
    }
}

#[test]
fn copies_stay_together_in_a_sparse_table() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut cell = |_| if random.f32() < 0.05 { "1," } else { "0," };
    let row = |row: usize| String::from_iter((0..60).map(&mut cell)) + ["a\n", "b\n"][row % 2];
    let body = String::from_iter((0..300).map(row)).repeat(3);
    let header = String::from_iter((0..60).map(|column| format!("c{column},")));
    let project = Project::new("60", 2);
    project.write("t.csv", format!("{header}kind\n{body}"));
    let keys =
        "type = csv / path = t.csv / label = kind / validation_split = 0.25 / stratify = false";
    let sets = project.open(keys).unwrap();
    let [trained, held_out] =
        [&sets.train, sets.valid.as_ref().unwrap()].map(|set| port(&samples(set), 0));
    assert!(held_out.len() > 150 && !held_out.iter().any(|row| trained.contains(row)));
}

#[test]
fn copies_in_a_log_follow_the_first() {
    let twice = || rows((0..400).chain(0..400));
    for (shape, keys) in [("2", "ordered = true"), ("1:5:2", "window = 5")] {
        let project = Project::new(shape, 2);
        let [trained, held_out] = sides(&open(&project, keys, twice(), None).unwrap());
        assert!(
            trained.is_disjoint(&held_out) && held_out.len() == 100,
            "{keys}"
        );
    }
}

#[test]
fn a_log_without_times_is_refused_in_another_order() {
    for (shape, keys) in [("2", "ordered = true"), ("1:5:2", "window = 5 / hop = 2")] {
        let project = Project::new(shape, 2);
        let first = open(&project, keys, rows(0..600), None).unwrap();
        for content in [rows((0..600).rev()), rows((300..600).chain(0..300))] {
            assert_refused(
                open(&project, keys, content, Some(&first)),
                &["another order"],
            );
        }
    }
}

#[test]
fn a_group_keeps_its_side_when_its_number_is_spelt_otherwise() {
    let project = Project::new("2", 2);
    let named = |prefix| {
        rows(0..3000)
            .replace(",p", prefix)
            .replacen(&format!("{prefix}erson"), ",person", 1)
    };
    let first = open(&project, "group = person", named(",00"), None).unwrap();
    let saved = open(&project, "group = person", named(","), Some(&first)).unwrap();
    assert_eq!(sides(&saved), sides(&first));
    let renamed = open(&project, "group = person", named(",user"), Some(&first));
    assert_refused(renamed, &["samples that the weights were trained on"]);
}

#[test]
fn a_split_of_data_that_was_trained_on_whole_is_refused() {
    let project = Project::new("2", 2);
    project.write("t.csv", rows(0..600));
    let whole = project.open(&KEYS.replace("0.25", "0")).unwrap();
    let split = open(&project, "shuffle = true", rows(0..600), Some(&whole));
    assert_refused(split, &["all of this data"]);
    open(&project, "shuffle = true", rows(600..900), Some(&whole)).unwrap();
}
