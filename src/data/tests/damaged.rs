//! A damaged file is refused, or gives finite samples. It never causes a panic.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::*;

#[derive(Clone, Debug)]
enum Damage {
    Cut,
    Remove,
    Replace(u8),
    Insert(u8),
}

fn damages() -> impl Strategy<Value = Vec<(Index, Damage)>> {
    let byte = prop_oneof![
        any::<u8>(),
        proptest::sample::select(&b"\0\xff\r\n\",;.-(09e"[..])
    ];
    let damage = prop_oneof![
        1 => Just(Damage::Cut),
        2 => Just(Damage::Remove),
        6 => byte.clone().prop_map(Damage::Replace),
        2 => byte.prop_map(Damage::Insert),
    ];
    proptest::collection::vec((any::<Index>(), damage), 1..4)
}

fn survives_damage(project: &Project, keys: &str, name: &str, whole: &[u8]) {
    project.write(name, whole);
    let model = project.model(keys).unwrap();
    Sets::open(&model).unwrap();
    let config = Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let outcome = TestRunner::new(config).run(&damages(), |damages| {
        let mut bytes = whole.to_vec();
        for (place, damage) in damages {
            let place = place.index(bytes.len());
            match damage {
                Damage::Cut => bytes.truncate(place + 1),
                Damage::Remove if bytes.len() > 1 => drop(bytes.remove(place)),
                Damage::Remove => {}
                Damage::Replace(byte) => bytes[place] = byte,
                Damage::Insert(byte) => bytes.insert(place, byte),
            }
        }
        project.write(name, bytes);
        if let Ok(sets) = Sets::open(&model) {
            prop_assert!(
                samples(&sets.train)
                    .concat()
                    .concat()
                    .iter()
                    .all(|value| value.is_finite())
            );
        }
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn idx_files() {
    let project = Project::new("1:2:2", 3);
    let (keys, images) = (
        "type = idx / path = x / label_path = y",
        idx(&[2, 2, 2], &[7; 8]),
    );
    project.write("x", &images);
    survives_damage(&project, keys, "y", &idx(&[2], &[0, 2]));
    project.write("y", idx(&[2], &[0, 2]));
    survives_damage(&project, keys, "x", &images);
    survives_damage(&project, keys, "x", &gzip(&images));
}

#[test]
fn npy_files() {
    let project = Project::new("1:2:2", 1);
    project.write("y", npy("|u1", "False", "(2,)", &[0, 1]));
    let values = npy(
        "<f4",
        "True",
        "(2, 2, 2)",
        bytemuck::cast_slice(&[1.5_f32; 8]),
    );
    survives_damage(
        &project,
        "type = npy / path = x / label_path = y",
        "x",
        &values,
    );
}

#[test]
fn csv_files() {
    let table = b"Title\ntake,mass,sea,kind\n1,1.5,north,tern\n1,NA,south,tern\n\
                  2,3,\"north\",auk\n2,4,south,auk\n3,5,north,auk\n";
    let keys = "type = csv / path = t.csv / label = kind / missing = fill / standardize = true";
    survives_damage(
        &Project::new("4", 2),
        &format!("{keys} / validation_split = 0.3"),
        "t.csv",
        table,
    );
    survives_damage(
        &Project::new("1:2:3", 2),
        &format!("{keys} / recording = take"),
        "t.csv",
        table,
    );
}

#[test]
#[cfg(all(feature = "pictures", feature = "sound"))]
fn images_and_clips() {
    let keys = "type = dir / path = classes";
    let (project, image) = (
        Project::new("3:2:2", 2),
        png(3, 3, |x, y| [x as u8, y as u8, 0, 255]),
    );
    project.write("classes/a/whole.png", &image);
    survives_damage(&project, keys, "classes/b/damaged.png", &image);
    let (project, clip) = (Project::new("8", 2), wav(16_000, 2, &[100; 8]));
    project.write("classes/a/whole.wav", &clip);
    survives_damage(&project, keys, "classes/b/damaged.wav", &clip);
}
