use std::collections::BTreeSet;

use super::*;
use crate::data::Epoch;

const CSV: &str = "type = csv / path = t.csv / label = kind / columns = row";

/// 100 rows, each holding its number; a fifth are of the rare class. Ten people have ten rows each.
fn numbered(input_shape: &'static str) -> Project {
    let project = Project::new(input_shape, 2);
    let row = |row| {
        format!(
            "{row},{},{}\n",
            row / 10,
            if row % 5 == 0 { "rare" } else { "usual" }
        )
    };
    project.write(
        "t.csv",
        format!("row,person,kind\n{}", String::from_iter((0..100).map(row))),
    );
    project
}

fn numbers(samples: &[Sample]) -> Vec<u32> {
    port(samples, 0)
        .concat()
        .into_iter()
        .map(|value| value as u32)
        .collect()
}

fn sides(project: &Project, keys: &str) -> [BTreeSet<u32>; 2] {
    let sets = project.open(&format!("{CSV} / {keys}")).unwrap();
    [sets.train, sets.valid.unwrap()].map(|set| numbers(&samples(&set)).into_iter().collect())
}

#[test]
fn an_epoch_depends_on_its_seed_and_number_and_resumes_anywhere() {
    let project = numbered("1");
    let set = project.open(CSV).unwrap().train;
    let first = Epoch {
        batch: 8,
        seed: 1,
        number: 0,
        first_batch: 0,
        threads: usize::MAX,
        ranks: Default::default(),
    };
    let order = |epoch| numbers(&drain(&set, set.epoch(epoch)));
    let whole = order(first);
    assert_eq!(BTreeSet::from_iter(&whole).len(), 96);
    assert_eq!(
        order(Epoch {
            first_batch: 5,
            ..first
        }),
        whole[40..]
    );
    assert_ne!(order(Epoch { number: 1, ..first }), whole);
    assert_ne!(order(Epoch { seed: 2, ..first }), whole);
    assert_eq!(
        order(Epoch {
            batch: 200,
            ..first
        })
        .len(),
        100
    );

    let queued = project
        .open(&format!("{CSV} / buffer_size = 3 / drop_last = false"))
        .unwrap()
        .train;
    let all = numbers(&drain(&queued, queued.epoch(first)));
    assert_eq!((all.len(), &all[..96]), (100, &whole[..]));
    assert_eq!(
        (queued.training_batches(8), queued.training_rows(8)),
        (13, vec![8, 4])
    );
    let plain = project
        .open(&format!("{CSV} / shuffle = false"))
        .unwrap()
        .train;
    assert_eq!(
        numbers(&drain(&plain, plain.epoch(first))),
        Vec::from_iter(0..96)
    );
}

#[test]
fn augmentation_changes_each_epoch_and_spares_validation() {
    let project = Project::new("1:1:2", 2);
    project.write("x", idx(&[100, 2], &[1, 2].repeat(100)));
    project.write("y", idx(&[100], &[0, 1].repeat(50)));
    let keys = "type = idx / path = x / label_path = y / flip = horizontal / \
                validation_split = 0.2 / shuffle = false";
    let Sets { train, valid, .. } = project.open(keys).unwrap();
    let first = Epoch {
        batch: 8,
        seed: 1,
        number: 0,
        first_batch: 0,
        threads: 1,
        ranks: Default::default(),
    };
    let inputs = |epoch| port(&drain(&train, train.epoch(epoch)), 0);
    assert!(
        (25..55).contains(
            &inputs(first)
                .iter()
                .filter(|input| **input == [2., 1.])
                .count()
        )
    );
    assert_eq!(
        inputs(Epoch {
            first_batch: 3,
            ..first
        }),
        inputs(first)[24..]
    );
    assert_ne!(inputs(Epoch { number: 1, ..first }), inputs(first));
    assert_eq!(port(&samples(&valid.unwrap()), 0), [[1., 2.]; 20]);
}

#[test]
fn a_split_is_seeded_and_stratified() {
    let project = numbered("1");
    let held_out = |seed| {
        let [train, valid] = sides(
            &project,
            &format!("validation_split = 0.3 / split_seed = {seed}"),
        );
        assert!(train.is_disjoint(&valid));
        assert_eq!((train.len(), valid.len()), (70, 30));
        assert_eq!(valid.iter().filter(|row| *row % 5 == 0).count(), 6);
        valid
    };
    assert_eq!(held_out(1), held_out(1));
    assert_ne!(held_out(1), held_out(2));
}

#[test]
fn standardization_is_fitted_without_the_held_out_part() {
    let samples = numbered("1").samples(&format!(
        "{CSV} / standardize = true / group = person / validation_groups = 9"
    ));
    let values = port(&samples, 0).concat();
    let mean = |power| values.iter().map(|value| value.powi(power)).sum::<f32>() / 90.0;
    assert!(mean(1).abs() < 1e-5 && (mean(2) - 1.0).abs() < 1e-5);
}

#[test]
fn no_person_is_on_both_sides() {
    let project = numbered("1");
    let people = |keys| {
        sides(&project, keys).map(|rows| BTreeSet::from_iter(rows.iter().map(|row| row / 10)))
    };
    let [train, valid] = people("group = person / validation_split = 0.3");
    assert_eq!((train.len(), valid.len()), (7, 3));
    assert_eq!(
        people("group = person / validation_groups = 2, 9")[1],
        [2, 9].into()
    );
    assert_refused(
        project.open(&format!("{CSV} / group = person / validation_groups = 10")),
        &["no row has the group `10`"],
    );
}

#[test]
fn overlapping_windows_share_no_row_across_the_split() {
    let [train, valid] = sides(
        &numbered("1:7:1"),
        "window = 7 / hop = 1 / validation_split = 0.3",
    );
    assert!(train.is_disjoint(&valid));
    assert!(train.len() > 60 && valid.len() > 20);
}

#[test]
fn the_fingerprint_follows_the_values() {
    let project = numbered("1");
    let fingerprint = |content: &str| {
        project.write("t.csv", content);
        project.open(CSV).unwrap().train.fingerprint()
    };
    assert_eq!(
        fingerprint("row,kind\n1,a\n2,b\n"),
        fingerprint("kind;row\na;1\nb;2,0")
    );
    assert_ne!(
        fingerprint("row,kind\n1,a\n2,b\n"),
        fingerprint("row,kind\n1,a\n3,b\n")
    );
}

#[test]
fn keys_that_would_do_nothing_are_refused() {
    let project = numbered("1");
    for (keys, cause) in [
        ("hop = 2", "needs `window`"),
        ("label_path = y", "takes no key `label_path`"),
        ("validation_groups = 1", "needs `group`"),
        ("standardize_labels = true", "the labels are classes"),
        (
            "validation_split = 0.2 / [valid_set] / type = random",
            "two validation sets",
        ),
        (
            "[test_set] / type = csv / path = t.csv / ignore = row",
            "differs from that of [train_set]",
        ),
    ] {
        assert_refused(project.open(&format!("{CSV} / {keys}")), &[cause]);
    }
}
