use super::*;

const CSV: &str = "type = csv / path = t.csv / label = kind";
const BIRDS: &str = "mass,sea,kind\n1.5,north,tern\n-2,south,auk\n1000.25,north,auk\n";

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let project = Project::new("3", 2);
    let expected = [
        [vec![1.5, 1., 0.], vec![0., 1.]],
        [vec![-2., 0., 1.], vec![1., 0.]],
        [vec![1000.25, 1., 0.], vec![1., 0.]],
    ];
    let tabs = format!("\u{feff}{}", BIRDS.replace(',', "\t").replace('\n', "\r\n"));
    for saved in [
        BIRDS.into(),
        gzip(BIRDS.as_bytes()),
        format!("{BIRDS}Total,999.75,\n")
            .replace("tern", "tern\0")
            .into(),
        tabs.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        tabs.into(),
        BIRDS.replace('\n', "\r").trim_end().into(),
        BIRDS.replace(',', " , ").replace('\n', "\n\n,,\n").into(),
        format!("Birds of 2024,,\nsurvey\n\n{BIRDS}").into(),
        "sep=;\nMass;Sea;KIND\n1,5;north;tern\n-2;south;auk\n1.000,25;North;Auk\n".into(),
        "\"mass\",\"sea\",\"kind\",\n\"1.5\",north,tern,\n-2,south,auk,\n\"1,000.25\",north,auk,\n"
            .into(),
        ",mass,sea,kind\n0,1.5,north,tern\n,mass,sea,kind\n1,-2,south,auk\n2,1000.25,north,auk\n"
            .into(),
    ] {
        project.write("t.csv", &saved);
        assert_eq!(
            project.samples(CSV),
            expected,
            "{}",
            String::from_utf8_lossy(&saved)
        );
    }
    project.write("t.csv", BIRDS.split_once('\n').unwrap().1);
    assert_eq!(
        project.samples("type = csv / path = t.csv / label = 3"),
        expected
    );
}

#[test]
fn bad_tables_are_refused_with_line_column_and_fix() {
    let project = Project::new("3", 2);
    for (last_row, causes) in [
        ("NA,north,auk", &["line 5", "`mass`", "missing = drop"][..]),
        (
            "3 kg,north,auk",
            &["line 5", "`mass`", "`3 kg` is not a number"],
        ),
        ("inf,north,auk", &["line 5", "finite"]),
        ("3,north", &["line 5", "2 cells", "3 columns"]),
        ("3,5,north,auk", &["line 5", "4 cells"]),
        ("3,north,\"auk\n4,south,tern", &["line 5", "quote"]),
        ("3,west,auk", &["4 features", "input_shape = 1:1:4"]),
        ("3,north,gull", &["3 classes", "`gull`", "unit = 3"]),
    ] {
        project.write("t.csv", format!("{BIRDS}{last_row}").replace('\n', "\r\n"));
        assert_refused(project.open(CSV), causes);
    }
    project.write("t.csv", BIRDS);
    assert_refused(
        project.open(&CSV.replace("kind", "kin")),
        &["did you mean `kind`"],
    );
    project.write("t.csv", "mass,sea,kind\n");
    assert_refused(project.open(CSV), &["no rows"]);

    project.write(
        "t.csv",
        "mass,sea,kind\n\"1,500\",north,tern\n2,south,auk\n",
    );
    assert_refused(project.open(CSV), &["`1,500`", "decimal = comma"]);
    assert_eq!(
        project.samples(&format!("{CSV} / decimal = point"))[0][0][0],
        1500.0
    );
}

#[test]
fn columns_that_pandas_numbered_are_a_header() {
    let project = Project::new("3", 1);
    project.write("t.csv", "0,1,2,3\n5,6,7,8\n");
    let keys = "type = csv / path = t.csv / label = 3";
    assert_eq!(project.samples(keys), [[vec![5., 6., 7.], vec![8.]]]);
    assert_eq!(
        port(&project.samples(&format!("{keys} / header = false")), 1),
        [[2.], [7.]]
    );
}

#[test]
fn missing_cells_are_dropped_or_filled() {
    let project = Project::new("3", 2);
    project.write(
        "t.csv",
        "mass,sea,kind\n1,south,tern\n,north,auk\n5,NA,auk\n3,south,auk\n99,north,\n",
    );
    let filled = port(&project.samples(&format!("{CSV} / missing = fill")), 0);
    assert_eq!(
        filled,
        [[1., 0., 1.], [3., 1., 0.], [5., 0., 1.], [3., 0., 1.]]
    );
    let project = Project {
        input_shape: "2",
        ..project
    };
    let dropped = port(&project.samples(&format!("{CSV} / missing = drop")), 0);
    assert_eq!(dropped, [[1., 1.], [3., 1.]]);
}

#[test]
fn later_files_are_prepared_as_the_training_file_was() {
    let project = Project::new("3", 2);
    project.write("t.csv", "mass,sea,kind\n1,north,tern\n5,south,auk\n");
    project.write("v.csv", "kind,sea,mass\ntern,south,7\n");
    let keys = format!("{CSV} / standardize = true / [valid_set] / type = csv / path = v.csv");
    let sets = project.open(&keys).unwrap();
    assert_eq!(
        port(&samples(&sets.train), 0),
        [[-1., 1., 0.], [1., 0., 1.]]
    );
    assert_eq!(
        samples(&sets.valid.unwrap()),
        [[vec![2., 0., 1.], vec![0., 1.]]]
    );

    let fitted: Fitted =
        serde_json::from_value(serde_json::to_value(&sets.fitted).unwrap()).unwrap();
    assert_eq!(fitted.classes("out").unwrap(), ["auk", "tern"]);
    let new = project
        .predict(
            project.write("new.csv", "note;Sea;Mass\n\nhi;west;4,0\n"),
            &fitted,
        )
        .unwrap();
    assert_eq!(samples(&new), [[[0.5, 0., 0.]]]);
    assert!(new.name(0).unwrap().ends_with("new.csv:3"));
    assert_refused(
        project.predict(project.write("new.csv", "sea,kind\nnorth,auk\n"), &fitted),
        &["no column `mass`"],
    );

    project.write("v.csv", "kind,sea,mass\ngull,south,7\n");
    assert_refused(
        project.open(&keys),
        &[
            "line 2",
            "`gull` was not in the training data",
            "`auk`, `tern`",
        ],
    );
}

#[test]
fn columns_are_chosen_and_encoded_by_their_keys() {
    let project = Project::new("5", 3);
    project.write(
        "t.csv",
        "a1,a2,year,user,town,kind\n1,2,2009,ann,ely,2\n3,4,2010,bob,ayr,0\n",
    );
    let keys = format!(
        "{CSV} / columns = user, town, a*, year / ignore = a1 / ids = user, town / \
         categories = year / scale = 10"
    );
    assert_eq!(
        project.samples(&keys),
        [
            [vec![1., 5., 20., 1., 0.], vec![0., 0., 1.]],
            [vec![2., 4., 40., 0., 1.], vec![1., 0., 0.]]
        ]
    );
}

#[test]
fn labels_may_be_several_numbers_or_flags() {
    let project = Project {
        loss: "mse",
        ..Project::new("1", 2)
    };
    project.write(
        "t.csv",
        "x,price,days,sold,seen\n1,100,2,yes,0\n2,300,6,no,1\n",
    );
    let keys = "type = csv / path = t.csv / columns = x / label = ";
    let sets = project
        .open(&format!("{keys} price, days / standardize_labels = true"))
        .unwrap();
    let mut labels = port(&samples(&sets.train), 1).concat();
    assert_eq!(labels, [-1., -1., 1., 1.]);
    sets.fitted.output_affine("out").unwrap().apply(&mut labels);
    assert_eq!(labels, [100., 2., 300., 6.]);

    let project = Project {
        loss: "cross_sigmoid",
        ..project
    };
    assert_eq!(
        port(&project.samples(&format!("{keys} sold, seen")), 1),
        [[1., 0.], [0., 1.]]
    );
    assert_refused(
        project.open(&format!("{keys} sold, seen, days")),
        &["unit = 3"],
    );
}

const LOG: &str =
    "take,a,b,kind\n1,1,10,x\n1,2,20,x\n1,3,30,x\n1,4,40,x\n1,5,50,x\n2,6,60,y\n2,7,70,y\n";

#[test]
fn windows_stay_inside_their_recording() {
    let project = Project::new("1:2:2", 2);
    project.write("t.csv", LOG);
    let keys = format!("{CSV} / recording = take / window = 2");
    let windows = project.samples(&keys);
    assert_eq!(
        port(&windows, 0),
        [[1., 10., 2., 20.], [3., 30., 4., 40.], [6., 60., 7., 70.]]
    );
    assert_eq!(port(&windows, 1), [[1., 0.], [1., 0.], [0., 1.]]);
    assert_eq!(project.samples(&format!("{keys} / hop = 1")).len(), 5);

    let project = Project {
        input_shape: "2:1:2",
        ..project
    };
    assert_eq!(project.samples(&keys)[0][0], [1., 2., 10., 20.]);
    assert_refused(
        project.open(&keys.replace("= 2", "= 3")),
        &["input_shape = 1:3:2"],
    );
}

#[test]
fn recordings_are_cut_or_padded_with_what_the_model_sees_as_zero() {
    let project = Project::new("1:3:1", 2);
    project.write("t.csv", LOG);
    let keys = format!("{CSV} / recording = take / columns = a");
    assert_eq!(
        port(&project.samples(&keys), 0),
        [[1., 2., 3.], [0., 6., 7.]]
    );
    let sets = project
        .open(&format!("{keys} / pad = after / mean = 4"))
        .unwrap();
    assert_eq!(
        port(&samples(&sets.train), 0),
        [[-3., -2., -1.], [2., 3., 0.]]
    );
    let raw = project.predict(
        project.write("new.csv", "a\n9\n"),
        &sets.fitted.without_scaling(),
    );
    assert_eq!(samples(&raw.unwrap()), [[[9., 4., 4.]]]);
}
