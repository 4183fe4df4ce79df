//! Gain, noise, silence and tilt, and cells that are held.

use super::*;
use crate::data::Epoch;

fn epochs(set: &Set, count: u64) -> Vec<Sample> {
    let epoch = |number| Epoch {
        batch: 1,
        seed: 0,
        number,
        first_batch: 0,
        threads: usize::MAX,
        ranks: Default::default(),
    };
    (0..count)
        .flat_map(|number| drain(set, set.epoch(epoch(number))))
        .collect()
}

#[cfg(feature = "sound")]
#[test]
fn sound_gets_its_gain_and_noise_and_some_becomes_silence() {
    let project = Project::new("1:1:800", 3);
    let tone = Vec::from_iter((0..800).map(|time| [3277, -3277][time % 2]));
    project.write("clips/no/1.wav", wav(16_000, 1, &tone));
    project.write("clips/yes/1.wav", wav(16_000, 1, &tone));
    project.write("hum.wav", wav(16_000, 1, &[100; 900]));
    let sets = project.open("type = dir / path = clips / gain = -20, -20 / noise = 20, 20 / noise_path = hum.wav / silence = 0.25").unwrap();
    assert_eq!(
        sets.fitted.classes("out").unwrap(),
        ["no", "yes", "silence"]
    );
    assert_eq!(
        samples(&sets.train)[0][0][..2],
        [3277.0 / 32768.0, -3277.0 / 32768.0]
    );

    let (silent, spoken): (Vec<_>, Vec<_>) = epochs(&sets.train, 200)
        .into_iter()
        .partition(|it| it[1][2] == 1.0);
    assert!((70..130).contains(&silent.len()));
    let mean = |values: &mut dyn Iterator<Item = f32>| values.sum::<f32>() / 800.0;
    let (mut clean, mut humming) = (0, 0);
    for sample in &spoken {
        let noise = Vec::from_iter(
            sample[0]
                .iter()
                .zip(&tone)
                .map(|(heard, &it)| heard - f32::from(it) / 327_680.0),
        );
        let level = mean(&mut noise.iter().map(|it| it * it)).sqrt();
        assert!(level < 1e-6 || (level / 1e-3 - 1.0).abs() < 0.01, "{level}");
        clean += usize::from(level < 1e-6);
        humming += usize::from(mean(&mut noise.into_iter()) > 0.99e-3);
    }
    assert!(
        (60..120).contains(&clean) && (75..135).contains(&humming),
        "{clean} and {humming}"
    );
}

#[test]
fn a_tilt_turns_all_sensors_alike_and_nothing_else() {
    let project = Project::new("7:1:2", 1);
    project.write(
        "t.csv",
        "ax,ay,az,heat,gx,gy,gz,y\n0,0,1,5,0,0,2,0\n1,0,0,5,2,0,0,1\n",
    );
    let sets = project
        .open("type = csv / path = t.csv / label = y / window = 2 / tilt = 20")
        .unwrap();
    let mut most_turned = 1.0_f32;
    for sample in epochs(&sets.train, 500) {
        let row = Vec::from_iter(sample[0].iter().step_by(2).copied());
        assert!((row[..3].iter().map(|it| it * it).sum::<f32>() - 1.0).abs() < 1e-5);
        assert!(row[3] == 5.0 && (0..3).all(|axis| row[4 + axis] == 2.0 * row[axis]));
        most_turned = most_turned.min(row[2]);
    }
    assert!((0.85..0.95).contains(&most_turned), "{most_turned}");
    assert_refused(
        project.open("type = csv / path = t.csv / label = y / window = 2 / noise = 3, 9"),
        &["`noise` needs sound"],
    );
}

#[test]
fn a_held_cell_repeats_the_one_above_within_its_recording() {
    let project = Project::new("1:1:2", 1);
    project.write("logs/1.csv", "a,b,y\n1,,0\n,2,1\n3,,2\n");
    project.write("logs/2.csv", "a,b,y\n4,,3\n5,6,4\n");
    let samples = project.samples("type = csv / path = logs / label = y / missing = hold");
    assert_eq!(port(&samples, 0), [[1.0, 2.0], [3.0, 2.0], [5.0, 6.0]]);
}
