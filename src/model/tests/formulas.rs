//! Layers against values worked out by hand.

use super::*;

fn infer(layers: &str, inputs: &[&[f32]]) -> Vec<f32> {
    outputs(&model(&format!("[Model];{layers}")), Mode::Infer, inputs).remove(0)
}

#[test]
fn added_activations() {
    let x = [-4.0, -1.5, 0.0, 1.5, 7.0];
    for (name, expected) in [
        ("relu6", [0.0, 0.0, 0.0, 1.5, 6.0]),
        ("hard_sigmoid", [0.0, 0.25, 0.5, 0.75, 1.0]),
        ("hard_swish", [0.0, -0.375, 0.0, 1.125, 7.0]),
    ] {
        assert_near(
            &infer(
                &format!("[x];type=input;input_shape=5;activation={name}"),
                &[&x],
            ),
            &expected,
            1e-6,
        );
    }
}

#[test]
fn input_scaling_is_per_sample_and_leaves_a_flat_sample_at_zero() {
    let x = [1.0, 2.0, 3.0, 5.0, 7.0, 7.0, 7.0, 7.0];
    let stretched = infer("[x];type=input;input_shape=2:1:2;normalization=true", &[&x]);
    assert_near(&stretched, &[0.0, 0.25, 0.5, 1.0, 0.0, 0.0, 0.0, 0.0], 1e-6);
    let centred = infer(
        "[x];type=input;input_shape=4;standardization=true",
        &[&[0.0, 2.0, 0.0, 2.0, 7.0, 7.0, 7.0, 7.0]],
    );
    assert_near(&centred, &[-2.0, 2.0, -2.0, 2.0, 0.0, 0.0, 0.0, 0.0], 1e-6);
}

#[test]
fn gather_picks_per_sample_and_broadcasts_its_indices() {
    let data = [
        10.0, 11.0, 12.0, 20.0, 21.0, 22.0, 30.0, 31.0, 32.0, 40.0, 41.0, 42.0,
    ];
    let gather = |shape: &str, axis: usize, indices: &[f32]| {
        let layers = format!(
            "input_layers=x,i;[x];type=input;input_shape=2:3;[i];type=input;input_shape={shape};[y];type=gather;axis={axis};input_layers=x,i"
        );
        infer(&layers, &[&data, indices])
    };
    assert_eq!(
        gather("2", 3, &[2.0, 0.0, 1.0, 1.0]),
        [12.0, 10.0, 22.0, 20.0, 31.0, 31.0, 41.0, 41.0]
    );
    assert_eq!(
        gather("2:1", 3, &[2.0, 0.0, 1.0, 2.0]),
        [12.0, 20.0, 31.0, 42.0]
    );
    assert_eq!(
        gather("1:3", 2, &[1.0, 0.0, 1.0, 0.0, 0.0, 1.0]),
        [20.0, 11.0, 22.0, 30.0, 31.0, 42.0]
    );
    assert_eq!(
        gather("1", 2, &[1.0, 0.0]),
        [20.0, 21.0, 22.0, 30.0, 31.0, 32.0]
    );
}

#[test]
fn centroids_are_running_means_and_an_unseen_class_scores_lowest() {
    let model = model("[Model];[knn];type=centroid_knn;input_shape=2;num_class=3");
    let mut store = Store::initialize(&model.weights, 0).unwrap();
    let training = model.lower(Mode::Train { batch: 2 }, 2).unwrap();
    for (samples, labels) in [
        ([0.0, 0.0, 2.0, 0.0], [1.0, 0.0, 0.0, 1.0, 0.0, 0.0]),
        ([7.0, 0.0, 0.0, 9.0], [1.0, 0.0, 0.0, 0.0, 1.0, 0.0]),
    ] {
        let updates = run(&training, &store, &[&samples, &labels]).split_off(2);
        for ((param, _), values) in training.updates.iter().zip(updates) {
            store.weights[param.weight].values = crate::weights::Values::Float((values).into());
        }
    }
    assert_eq!(*store.weights[1].to_floats(), [3.0, 1.0, 0.0]);
    let scores = &run(
        &model.lower(Mode::Infer, 1).unwrap(),
        &store,
        &[&[0.0, 4.0]],
    )[0];
    assert_near(&scores[..2], &[-5.0, -5.0], 1e-6);
    assert!(scores[2] < -1e20);
}

#[test]
fn a_causal_mask_hides_later_positions() {
    let layers = "[x];type=input;input_shape=3:4;[y];type=multi_head_attention;input_layers=x,x,x;num_heads=2;causal_mask=true";
    let mut x = random_values(12);
    let before = infer(layers, &[&x]);
    x[8] += 1.0;
    let after = infer(layers, &[&x]);
    assert_eq!(before[..8], after[..8]);
    assert_ne!(before[8..], after[8..]);
}

#[test]
fn a_transposed_convolution_keeps_its_groups_apart_and_same_multiplies_the_size() {
    let layers = "[y];type=conv2dtranspose;input_shape=2:1:2;filters=4;groups=2;kernel_size=1;stride=1,2;padding=same;weight_initializer=ones";
    let rows = [
        [1.0, 0.0, 2.0, 0.0],
        [1.0, 0.0, 2.0, 0.0],
        [3.0, 0.0, 4.0, 0.0],
        [3.0, 0.0, 4.0, 0.0],
    ];
    assert_eq!(infer(layers, &[&[1.0, 2.0, 3.0, 4.0]]), rows.concat());
}

#[test]
fn stepping_a_recurrent_model_equals_running_the_sequence() {
    let model = model(
        "[Model];[ids];type=embedding;input_shape=4;in_dim=5;out_dim=3;[a];type=lstm;unit=2;return_sequences=true;\
         [b];type=gru;unit=3;[y];type=fully_connected;unit=2;activation=softmax",
    );
    let ids = [4.0, 0.0, 2.0, 2.0];
    let (step, store) = (
        model.lower_streaming(1).unwrap(),
        Store::initialize(&model.weights, 0).unwrap(),
    );
    assert_eq!(
        Vec::from_iter(step.states.iter().map(|state| &*state.name)),
        ["a/h", "a/c", "b/h"]
    );
    let mut values: Vec<_> = std::iter::once(vec![])
        .chain(step.states.iter().map(|state| vec![0.0; state.size()]))
        .collect();
    for id in ids {
        values[0] = vec![id];
        values = run(
            &step.graph,
            &store,
            &Vec::from_iter(values.iter().map(Vec::as_slice)),
        );
    }
    assert_near(&values[0], &outputs(&model, Mode::Infer, &[&ids])[0], 1e-6);
}

#[test]
fn a_layer_that_mixes_time_steps_cannot_be_streamed() {
    let model = model(
        "[Model];[a];type=gru;input_shape=4:3;unit=2;return_sequences=true;[mean];type=reduce_mean;axis=2",
    );
    let error = model.lower_streaming(1).err().unwrap().to_string();
    assert!(error.contains("[mean] needs the whole sequence"), "{error}");
}

#[test]
fn a_spectrum_has_a_wave_at_its_frequency_whatever_its_phase() {
    for phase in [0.0, 1.0] {
        let wave = Vec::from_iter(
            (0..32).map(|time| 7.0 + (std::f32::consts::TAU * time as f32 / 4.0 + phase).sin()),
        );
        let found = infer("[x];type=spectrum;input_shape=1:1:32;frame=16", &[&wave]);
        // A Hann window gives the bin a quarter of the frame's length, and each neighbour half of that.
        let (peak, silence) = ((16.0_f32 / 3.0 / 2.0).ln() / 2.0, 1e-4_f32.ln() / 2.0);
        let beside = peak - 2_f32.ln();
        assert_near(
            &found,
            &[
                silence, silence, beside, peak, beside, silence, silence, silence, 7.0,
            ],
            1e-3,
        );
    }
}
