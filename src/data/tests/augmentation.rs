//! What moves with the first input, what stays, and what is refused.

use std::collections::BTreeSet;

use super::*;
use crate::data::Epoch;

/// Sixty variants of the only sample. In both texts, a space ends a line.
fn variants(keys: &str, layers: &str, file: impl AsRef<[u8]>) -> Result<Vec<Sample>> {
    let project = Project::new("", 0);
    project.write("data", file);
    let ini = format!("[Model] [train_set] path=data {keys} {layers}").replace(' ', "\n");
    let set = Sets::open(&load(&project.write("model.ini", ini))?)?.train;
    let epoch = |number| Epoch {
        batch: 1,
        seed: 0,
        number,
        first_batch: 0,
        threads: usize::MAX,
        ranks: Default::default(),
    };
    let epochs = (0..60).map(|number| drain(&set, set.epoch(epoch(number))));
    Ok(epochs.flatten().collect())
}

fn of_ports(keys: &str, layers: &str, ports: &[&[f32]]) -> Result<Vec<Sample>> {
    let keys = format!("type=file {keys}");
    variants(&keys, layers, bytemuck::cast_slice(&ports.concat()))
}

/// 0, 1, 2 and so on.
fn places(count: usize) -> Vec<f32> {
    (0..count).map(|place| place as f32).collect()
}

/// Holds that the second port is `derive` of the first in every variant, and that variants differ.
#[track_caller]
fn assert_follows(keys: &str, layers: &str, first: &[f32], derive: impl Fn(&[f32]) -> Vec<f32>) {
    let samples = of_ports(keys, layers, &[first, &derive(first)]).unwrap();
    assert!(samples.iter().any(|sample| sample[0] != first), "{layers}");
    for sample in samples {
        let pairs = sample[1].iter().zip(derive(&sample[0]));
        let is_near = pairs.map(|(a, b)| (a - b).abs()).all(|error| error < 1e-4);
        assert!(is_near, "{layers}: {sample:?}");
    }
}

const PICTURE: &str = "[x] type=input input_shape=1:4:6";
const MOVES: &str = "flip=both shift=2";

#[test]
fn flips_and_shifts_give_every_variant_and_no_other() {
    let row = "[x] type=mse input_shape=4";
    let samples = of_ports(
        "flip=horizontal shift=1",
        row,
        &[&[1., 2., 3., 4.], &[0.; 4]],
    );
    let digits = |sample: Sample| {
        sample[0]
            .iter()
            .fold(0, |all, &digit| all * 10 + digit as u32)
    };
    let seen: BTreeSet<_> = samples.unwrap().into_iter().map(digits).collect();
    assert_eq!(seen, [1123, 1234, 2344, 3211, 4321, 4432].into());

    let cropped = of_ports("crop=0.5", row, &[&places(4), &[0.; 4]]).unwrap();
    let steps = Vec::from_iter(cropped.iter().map(|sample| sample[0][2] - sample[0][1]));
    assert!(steps.iter().all(|step| (0.499..=1.001).contains(step)));
    assert!(steps.iter().any(|&step| step < 0.55) && steps.iter().any(|&step| step > 0.95));
}

#[test]
fn a_mask_moves_with_its_picture_in_any_layout() {
    let conv = format!("{PICTURE} [c] type=conv2d filters=2 kernel_size=1");
    let planes = |x: &[f32]| {
        [0.5, -0.1]
            .iter()
            .flat_map(|k| x.iter().map(move |x| k * x))
            .collect()
    };
    for ending in ["[y] type=mse", "flatten=true [y] type=mse"] {
        let layers = format!("{conv} {ending}");
        assert_follows("flip=both shift=1 crop=0.6", &layers, &places(24), planes);
    }
    let one_hot = |x: &[f32]| {
        let is_third = x.iter().map(|x| f32::from(x % 3. == 0.));
        is_third.flat_map(|flag| [flag, 1. - flag]).collect()
    };
    let turned = format!("{conv} [p] type=permute direction=2,3,1");
    for middle in ["", "[r] type=reshape target_shape=1:24:2"] {
        let layers = format!("{turned} {middle} [y] type=cross_softmax");
        assert_follows(MOVES, &layers, &places(24), one_hot);
    }
    let transposed = format!("{PICTURE} [p] type=permute direction=3,2,1 [y] type=mse");
    assert_follows(MOVES, &transposed, &places(24), |x| {
        Vec::from_iter((0..24).map(|at| x[at % 4 * 6 + at / 4]))
    });
    let decoder = "flatten=true [d] type=fully_connected unit=24 [y] type=mse";
    assert_follows(
        MOVES,
        &format!("{PICTURE} {decoder}"),
        &places(24),
        <[_]>::to_vec,
    );
}

#[test]
fn a_picture_turns_about_its_middle_and_takes_its_mask_along() {
    let square = "[x] type=mse input_shape=1:5:5";
    let columns = Vec::from_iter((0..25).map(|at| (at % 5) as f32 + 0.5));
    assert_follows("rotate=30", square, &columns, <[_]>::to_vec);
    let degrees = |sample: Sample| {
        let [middle, right, below] = [12, 13, 17].map(|at| sample[0][at]);
        assert_eq!(middle, 2.5);
        assert!(((right - middle).hypot(below - middle) - 1.0).abs() < 1e-4);
        (below - middle).atan2(right - middle).to_degrees()
    };
    let samples = of_ports("rotate=30", square, &[&columns, &columns]).unwrap();
    let turns = Vec::from_iter(samples.into_iter().map(degrees));
    assert!(turns.iter().all(|it| it.abs() < 30.01));
    assert!(turns.iter().any(|&it| it < -20.0) && turns.iter().any(|&it| it > 20.0));
    let row = of_ports(
        "rotate=30",
        "[x] type=mse input_shape=25",
        &[&columns, &columns],
    );
    assert_refused(row, &["is for pictures"]);
}

#[test]
fn jitter_changes_the_picture_alone_within_its_share() {
    let samples = of_ports(
        "jitter=0.2",
        "[x] type=mse input_shape=1:2:2",
        &[&[100.0; 4], &places(4)],
    )
    .unwrap();
    assert!(
        samples
            .iter()
            .all(|it| it[1] == places(4) && (76.0..=126.0).contains(&it[0][0]))
    );
    assert!(samples.iter().any(|it| it[0][0] < 88.0) && samples.iter().any(|it| it[0][0] > 112.0));
}

#[test]
fn a_mask_of_another_size_moves_by_its_own_cells() {
    let larger =
        format!("{PICTURE} [u] type=upsample2d upsample=nearest kernel_size=2 [y] type=mse");
    assert_follows(MOVES, &larger, &places(24), |x| {
        Vec::from_iter((0..96).map(|at| x[at / 24 * 6 + at % 12 / 2]))
    });
    let smaller =
        format!("{PICTURE} [p] type=pooling2d pooling=max pool_size=2 stride=2 [y] type=mse");
    let blocks = Vec::from_iter((0..24).map(|at| (at / 12 * 3 + at % 6 / 2) as f32));
    assert_follows("flip=both shift=3", &smaller, &blocks, |x| {
        Vec::from_iter((0..6).map(|cell| x[cell / 3 * 12 + cell % 3 * 2]))
    });
    let refused = of_ports("shift=1", &smaller, &[&blocks, &places(6)]);
    assert_refused(refused, &["every 2 places", "write 2 or more"]);
}

#[test]
fn steps_keep_their_labels_and_their_masks() {
    let first_column = |x: &[f32]| Vec::from_iter(x.iter().copied().step_by(6));
    let tagger = "[r] type=gru unit=1 return_sequences=true [y] type=mse";
    let keys = "shift=2,0 flip=vertical";
    assert_follows(
        keys,
        &format!("{PICTURE} {tagger}"),
        &places(24),
        first_column,
    );
    let masked = format!(
        "[m] type=input input_shape=4 {PICTURE} [a] type=multi_head_attention input_layers=x,x,x,m"
    );
    assert_follows(keys, &masked, &places(24), first_column);
    let words = format!("[e] type=embedding input_shape=6 in_dim=6 out_dim=3 {tagger}");
    assert_follows("shift=1 crop=0.5", &words, &places(6), |ids| {
        assert!(ids.iter().all(|id| id.fract() == 0.0), "{ids:?}");
        ids.to_vec()
    });
}

#[test]
fn classes_are_not_blended_and_a_vector_of_them_stays() {
    let mask = Vec::from_iter(places(24).iter().map(|place| place % 2.));
    for loss in ["cross_sigmoid", "mse"] {
        let layers = format!("{PICTURE} [y] type={loss}");
        let samples = of_ports("crop=0.5", &layers, &[&places(24), &mask]).unwrap();
        let labels = port(&samples, 1);
        assert!(labels.concat().iter().all(|value| value.fract() == 0.0));
        assert!(labels.iter().any(|label| *label != mask));
    }
    let label = [1., 0., 0., 0., 0., 0.];
    for (shape, size) in [("1:4:6", 24), ("1:6:6", 36), ("6", 6)] {
        for loss in ["cross_softmax", "cross_sigmoid"] {
            let layers = format!(
                "[x] type=flatten input_shape={shape} [d] type=fully_connected unit=6 [y] type={loss}"
            );
            assert_follows(MOVES, &layers, &places(size), |_| label.to_vec());
        }
    }
}

#[test]
fn a_table_moves_only_along_time() {
    let log = "a,b,y\n1,10,0\n2,20,0\n3,30,1\n";
    let dense = "flatten=true [d] type=fully_connected unit=1 [y] type=mse";
    let open = |keys: &str, shape: &str| {
        let layers = format!("[x] type=input input_shape={shape} {dense}");
        variants(&format!("type=csv label=y {keys}"), &layers, log)
    };
    let windows = port(&open("window=3 shift=1 crop=0.8", "1:3:2").unwrap(), 0).concat();
    assert!(
        windows
            .chunks(2)
            .all(|row| (10. * row[0] - row[1]).abs() < 1e-4)
    );
    assert!(windows.chunks(6).any(|window| window[0] > 1.9));
    for (keys, shape) in [
        ("shift=1", "2"),
        ("crop=0.5", "2"),
        ("window=3 shift=1,1", "1:3:2"),
        ("window=3 flip=horizontal", "1:3:2"),
    ] {
        assert_refused(open(keys, shape), &["from one column of the table"]);
    }
    let pair = format!("[e] type=embedding input_shape=2 in_dim=9 out_dim=2 {dense}");
    assert_refused(of_ports("shift=1", &pair, &[&[1., 8., 0.]]), &["move ids"]);
}

#[test]
fn a_layer_that_would_leave_the_mask_behind_is_refused() {
    for layer in [
        "preprocess_flip",
        "preprocess_translate random_translate=0.2",
    ] {
        let moved = format!("{PICTURE} [f] type={layer}");
        let refused = of_ports("", &format!("{moved} [y] type=mse"), &[&places(48)]);
        assert_refused(refused, &["[f] moves its input, but not `y`"]);
        let classes = "flatten=true [d] type=fully_connected unit=6 [y] type=cross_softmax";
        of_ports("", &format!("{moved} {classes}"), &[&places(30)]).unwrap();
        let table =
            format!("[x] input_shape=2 type={layer} [d] type=fully_connected unit=1 [y] type=mse");
        let refused = variants("type=csv label=y", &table, "a,b,y\n1,2,3\n");
        assert_refused(refused, &["from one column"]);
    }
    let words = "[x] type=preprocess_translate input_shape=2 random_translate=0.5 \
                 [e] type=embedding in_dim=3 out_dim=1 [y] type=mse";
    assert_refused(
        of_ports("", words, &[&[0.; 4]]),
        &["blend neighbouring ids"],
    );
}
