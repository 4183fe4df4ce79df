use super::*;

const IDX: &str = "type = idx / path = x / label_path = y";
const NPY: &str = "type = npy / path = x.npy / label_path = y.npy";

#[test]
fn a_dat_holds_inputs_then_labels() {
    let project = Project::new("2", 1);
    let keys = "type = file / path = x.dat / scale = 2";
    project.write(
        "x.dat",
        bytemuck::cast_slice(&[1_f32, 2., 3., 4., 5., 6., 7.]),
    );
    assert_refused(
        project.open(keys),
        &[
            "2 samples of 12 bytes and 4 left over",
            "ignore_trailing_bytes = true",
        ],
    );
    let samples = project.samples(&format!("{keys} / ignore_trailing_bytes = true"));
    assert_eq!(
        samples,
        [[vec![2., 4.], vec![3.]], [vec![8., 10.], vec![6.]]]
    );

    project.write(
        "x.dat",
        bytemuck::cast_slice(&[1., 2., 3., 4., f32::NAN, 6.]),
    );
    assert_refused(project.open(keys), &["x.dat sample 2", "value 2", "NaN"]);
    project.write("x.dat", "a,b,y\n1,2,3\n4,5,6\n7,8,9\n");
    assert_refused(project.open(keys), &["type = csv"]);
    project.write("x.dat", "");
    assert_refused(project.open(keys), &["x.dat is empty"]);
}

#[test]
fn minus_infinity_is_allowed_only_where_it_may_be_a_mask() {
    let project = Project::new("2", 1);
    let paths = [project.write("x.dat", bytemuck::cast_slice(&[1.0, f32::NEG_INFINITY]))];
    let input = |size| crate::model::Port {
        name: "x".to_owned(),
        shape: [1, 1, size],
    };
    let open = |inputs: &[_]| Set::for_prediction(None, inputs, &paths, &Fitted::default());
    assert_refused(open(&[input(2)]), &["value 2", "-inf"]);
    assert_eq!(
        samples(&open(&[input(1), input(1)]).unwrap()),
        [[[1.0], [f32::NEG_INFINITY]]]
    );
}

#[test]
fn idx_class_numbers_become_one_hot() {
    let project = Project::new("1:1:2", 3);
    let images = idx(&[2, 1, 2], &[1, 2, 3, 255]);
    project.write("x", gzip(&images));
    project.write("y", idx(&[2], &[2, 0]));
    assert_eq!(
        project.samples(IDX),
        [
            [vec![1., 2.], vec![0., 0., 1.]],
            [vec![3., 255.], vec![1., 0., 0.]]
        ]
    );

    project.write("y", idx(&[2], &[2, 3]));
    assert_refused(project.open(IDX), &["label 2: it is 3", "3 classes"]);
    project.write("y", idx(&[1], &[2]));
    assert_refused(project.open(IDX), &["2 samples", "1 labels"]);
    project.write("x", &images[..images.len() - 1]);
    assert_refused(project.open(IDX), &["truncated"]);
    project.write("x", idx(&[1, 2, 2], &[0; 4]));
    assert_refused(project.open(IDX), &["input_shape = 1:2:2"]);
}

#[test]
fn npy_of_any_type_and_order_gives_the_same_values() {
    let project = Project::new("1:2:3", 1);
    project.write("y.npy", npy("|b1", "False", "(2,)", &[1, 0]));
    let expected = [
        [vec![0., 1., 2., 3., 4., 5.], vec![1.]],
        [vec![6., 7., 8., 9., 10., 11.], vec![0.]],
    ];
    let bytes = |encode: fn(u8) -> Vec<u8>| Vec::from_iter((0..12).flat_map(encode));
    for (dtype, fortran_order, values) in [
        (
            "<f8",
            "False",
            bytes(|value| f64::from(value).to_le_bytes().into()),
        ),
        (
            ">f4",
            "False",
            bytes(|value| f32::from(value).to_be_bytes().into()),
        ),
        (
            "<f2",
            "False",
            bytes(|value| half::f16::from(value).to_le_bytes().into()),
        ),
        (
            "<i8",
            "False",
            bytes(|value| i64::from(value).to_le_bytes().into()),
        ),
        (
            ">u2",
            "False",
            bytes(|value| u16::from(value).to_be_bytes().into()),
        ),
        ("|u1", "True", vec![0, 6, 3, 9, 1, 7, 4, 10, 2, 8, 5, 11]),
    ] {
        project.write("x.npy", npy(dtype, fortran_order, "(2, 2, 3)", &values));
        assert_eq!(project.samples(NPY), expected, "{dtype}");
    }
    project.write("x.npy", npy("|u1", "False", "(2, 3, 2)", &[0; 12]));
    assert_refused(project.open(NPY), &["[3, 2]", "input_shape = 1:3:2"]);
    project.write("x.npy", npy("|O", "False", "(2,)", &[0; 12]));
    assert_refused(project.open(NPY), &["pickled"]);
}

#[test]
fn images_with_their_channels_last_are_turned_and_normalized_by_channel() {
    let project = Project::new("3:2:2", 1);
    project.write(
        "x.npy",
        npy("|u1", "False", "(1, 2, 2, 3)", &Vec::from_iter(0..12)),
    );
    project.write("y.npy", npy("|u1", "False", "(1,)", &[0]));
    let samples = project.samples(&format!(
        "{NPY} / scale = 2 / mean = 0, 2, 4 / std = 1, 2, 0.5"
    ));
    assert_eq!(
        samples[0][0],
        [0., 6., 12., 18., 0., 3., 6., 9., 0., 12., 24., 36.]
    );
    assert_refused(
        project.open(&format!("{NPY} / mean = 1, 2")),
        &["write 1 or 3"],
    );
}

#[test]
fn random_samples_are_in_range_with_one_hot_labels() {
    let project = Project::new("4", 3);
    let sets = project
        .open("type = random / min = 2 / max = 3 / num_samples = 300")
        .unwrap();
    let samples = samples(&sets.train);
    assert!(
        port(&samples, 0)
            .concat()
            .iter()
            .all(|value| (2.0..3.0).contains(value))
    );
    assert!(
        port(&samples, 1)
            .iter()
            .all(|label| label.iter().sum::<f32>() == 1.0)
    );
    assert!(
        sets.train
            .class_counts(0)
            .unwrap()
            .iter()
            .all(|count| (70..130).contains(count))
    );
}

#[test]
fn labels_that_no_class_has_are_refused_for_what_they_are() {
    let mut project = Project::new("1", 2);
    project.write("x", npy("|u1", "False", "(1, 1)", &[0]));
    let keys = "type = npy / path = x / label_path = y";
    for (loss, labels, cause) in [
        (
            "cross_softmax",
            &[-100_f32][..],
            "-100, and class numbers cannot be negative",
        ),
        (
            "cross_softmax",
            &[0.5],
            "0.5, and a class number is a whole number",
        ),
        ("cross_softmax", &[-100., -100.], "-100, a negative share"),
        (
            "cross_sigmoid",
            &[0., 255.],
            "255, but a sigmoid's labels run from 0 to 1",
        ),
    ] {
        project.loss = loss;
        let shape = format!("(1, {})", labels.len());
        project.write(
            "y",
            npy("<f4", "False", &shape, bytemuck::cast_slice(labels)),
        );
        assert_refused(project.open(keys), &["label 1", cause]);
    }
}

#[test]
fn differences_that_float32_loses_are_refused() {
    let project = Project::new("2", 1);
    project.write("y", npy("|u1", "False", "(2,)", &[0, 1]));
    let open = |values: [i64; 4]| {
        project.write(
            "x",
            npy("<i8", "False", "(2, 2)", bytemuck::cast_slice(&values)),
        );
        project.open("type = npy / path = x / label_path = y")
    };
    let far = 1 << 40;
    assert_refused(open([0, far, 1, far + 900]), &["value 2", "float32"]);
    open([far, far, far, 2 * far]).unwrap();
}
