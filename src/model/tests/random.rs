//! Layers that draw random numbers: their statistics in training, and their absence at inference.

use super::*;

const TRAIN: Mode = Mode::Train { batch: 1 };

fn share(values: &[f32], test: impl Fn(f32) -> bool) -> f32 {
    values.iter().filter(|&&value| test(value)).count() as f32 / values.len() as f32
}

#[test]
fn dropout_zeroes_its_share_of_each_input_independently_and_keeps_the_mean() {
    let model = model(
        "[Model];[x];type=input;input_shape=100;[drop];type=dropout;dropout_rate=0.3;input_layers=x,x",
    );
    let ones = vec![1.0; 20_000];
    let dropped = outputs(&model, TRAIN, &[&ones]);
    for output in &dropped {
        assert_near(&[share(output, |value| value == 0.0)], &[0.3], 0.015);
        assert_eq!(
            share(output, |value| value == 0.0
                || (value - 1.0 / 0.7).abs() < 1e-6),
            1.0
        );
    }
    let sums: Vec<_> = dropped[0]
        .iter()
        .zip(&dropped[1])
        .map(|(a, b)| a + b)
        .collect();
    assert_near(&[share(&sums, |sum| sum == 0.0)], &[0.09], 0.01);
    assert_eq!(outputs(&model, Mode::Infer, &[&ones]), [ones.clone(), ones]);
}

#[test]
fn dropout_at_a_rate_of_one_gives_zeros() {
    let model = model("[Model];[drop];type=dropout;input_shape=2;dropout_rate=1");
    assert_eq!(outputs(&model, TRAIN, &[&[1.0, 2.0]]), [[0.0, 0.0]]);
}

#[test]
fn recurrent_and_attention_dropout_act_only_in_training() {
    for (layer, output) in [
        ("type=gru;unit=8;return_sequences=true", 0),
        (
            "type=multi_head_attention;input_layers=x,x,x;return_attention_weight=after",
            1,
        ),
    ] {
        let model = model(&format!(
            "[Model];[x];type=input;input_shape=8:4;[y];{layer};dropout_rate=0.4"
        ));
        let x = random_values(150 * 32);
        let zeros = |mode| share(&outputs(&model, mode, &[&x])[output], |value| value == 0.0);
        assert_near(&[zeros(TRAIN)], &[0.4], 0.02);
        assert_eq!(zeros(Mode::Infer), 0.0);
    }
}

#[test]
fn zoneout_keeps_old_values_at_its_rates_and_mixes_them_at_inference() {
    let with_rates = |h: f32, c: f32| {
        model(&format!(
            "[Model];[x];type=input;input_shape=10;[cell];type=zoneout_lstmcell;input_layers=x,x,x;unit=10;\
             max_timestep=1;timestep=0;hidden_state_zoneout_rate={h};cell_state_zoneout_rate={c}"
        ))
    };
    let old = random_values(10_000);
    let new = outputs(&with_rates(0.0, 0.0), TRAIN, &[&old]);
    let [training, inference] =
        [TRAIN, Mode::Infer].map(|mode| outputs(&with_rates(0.2, 0.6), mode, &[&old]));
    for (state, rate) in [0.2, 0.6].into_iter().enumerate() {
        let is = |other: &[f32]| {
            training[state]
                .iter()
                .zip(other)
                .filter(|(a, b)| a == b)
                .count() as f32
                / 10_000.0
        };
        assert_near(&[is(&old), is(&new[state])], &[rate, 1.0 - rate], 0.02);
        let mixed: Vec<_> = old
            .iter()
            .zip(&new[state])
            .map(|(old, new)| rate * old + (1.0 - rate) * new)
            .collect();
        assert_near(&inference[state], &mixed, 1e-6);
    }
}

#[test]
fn each_allowed_flip_happens_to_half_the_samples() {
    let forms = [
        [1.0, 2.0, 3.0, 4.0],
        [2.0, 1.0, 4.0, 3.0],
        [3.0, 4.0, 1.0, 2.0],
        [4.0, 3.0, 2.0, 1.0],
    ];
    for (direction, expected) in [
        ("horizontal", [0.5, 0.5, 0.0, 0.0]),
        ("vertical", [0.5, 0.0, 0.5, 0.0]),
        ("horizontal_and_vertical", [0.25; 4]),
    ] {
        let model = model(&format!(
            "[Model];[x];type=preprocess_flip;input_shape=2:2;flip_direction={direction}"
        ));
        let images = forms[0].repeat(4000);
        let flipped = &outputs(&model, TRAIN, &[&images])[0];
        let shares = forms
            .map(|form| flipped.chunks(4).filter(|image| *image == form).count() as f32 / 4000.0);
        assert_near(&shares, &expected, 0.03);
        assert_eq!(outputs(&model, Mode::Infer, &[&images])[0], images);
    }
}

#[test]
fn translation_is_uniform_within_its_reach_and_mirrors_at_the_borders() {
    let model =
        model("[Model];[x];type=preprocess_translate;input_shape=2:8:4;random_translate=-0.25");
    // Channel 0 holds each pixel's row and channel 1 its column, so a pixel shows where it came from.
    let image: Vec<_> = (0..32)
        .map(|pixel| pixel / 4)
        .chain((0..32).map(|pixel| pixel % 4))
        .map(|n| n as f32)
        .collect();
    let images = image.repeat(1000);
    let moved = &outputs(&model, TRAIN, &[&images])[0];
    for (inner_pixel, position, reach, first_pixel) in [(16, 4.0, 2.0, 0), (34, 2.0, 1.0, 32)] {
        let shifts: Vec<_> = moved
            .chunks(64)
            .map(|image| (image[inner_pixel] - position) / reach)
            .collect();
        let quartiles =
            [-1.0, -0.5, 0.0, 0.5, 1.0].map(|limit| share(&shifts, |shift| shift < limit));
        assert_near(&quartiles, &[0.0, 0.25, 0.5, 0.75, 1.0], 0.05);
        let mirrored: Vec<_> = shifts
            .iter()
            .map(|shift| (shift * reach).max(-shift * reach - 1.0).max(0.0))
            .collect();
        assert_near(
            &Vec::from_iter(moved.chunks(64).map(|image| image[first_pixel])),
            &mirrored,
            1e-5,
        );
    }
    assert_eq!(outputs(&model, Mode::Infer, &[&images])[0], images);
}

#[test]
fn spectrogram_masks_hide_whole_frames_and_bands_only_in_training() {
    let model = model("[Model];[x];type=spectrogram_masks;input_shape=1:20:8;frames=6;bands=2");
    let ones = vec![1.0; 50 * 160];
    assert_eq!(outputs(&model, Mode::Infer, &[&ones])[0], ones);
    let masked = outputs(&model, Mode::Train { batch: 50 }, &[&ones]).remove(0);
    for sample in masked.chunks(160) {
        let frames = sample.chunks(8).filter(|frame| *frame == [0.0; 8]).count();
        let bands = (0..8)
            .filter(|&band| sample.iter().skip(band).step_by(8).all(|&it| it == 0.0))
            .count();
        assert!(
            frames <= 6
                && bands <= 2
                && sample.iter().sum::<f32>() == ((20 - frames) * (8 - bands)) as f32
        );
    }
    assert!((0.15..0.35).contains(&share(&masked, |it| it == 0.0)));
}
