//! Losses and gradients where they are easily wrong: padding, extremes, masks, FP16 and tied weights.

use safetensors::SafeTensors;

use crate::{Project, assert_close, random_floats};

/// A project that trains one SGD step of rate 1 per epoch. In both texts, a space ends a line.
fn project(model_keys: &str, layers: &str, samples: &[f32]) -> Project {
    let ini = format!(
        "[Model] {model_keys} [Optimizer] type=sgd learning_rate=1 \
         [train_set] type=file path=d.dat {layers}"
    );
    let project = Project::with_model(&ini.replace(' ', "\n"));
    project.write_floats("d.dat", samples);
    project
}

fn train(project: &Project, options: &[&str]) -> f32 {
    let lines = project.json(&[&["train"], options].concat());
    lines.last().unwrap()["train_loss"].as_f64().unwrap() as f32
}

fn weight(project: &Project, name: &str) -> Vec<f32> {
    let bytes = project.read("runs/model/last.safetensors");
    let tensors = SafeTensors::deserialize(&bytes).unwrap();
    bytemuck::pod_collect_to_vec(tensors.tensor(name).unwrap().data())
}

/// The loss at these logits, and minus its gradient.
fn step(model_keys: &str, logits: &[f32], labels: &[f32]) -> (f32, Vec<f32>) {
    let shape = format!("{}:2", logits.len() / 2);
    let layers = format!(
        "[x] type=input input_shape={shape} \
         [w] type=weight weight_name=w dim={shape} weight_initializer=zeros \
         [z] type=addition input_layers=x,w activation=softmax"
    );
    let project = project(model_keys, &layers, &[logits, labels].concat());
    (train(&project, &[]), weight(&project, "w/w"))
}

#[test]
fn padding_has_no_loss_and_no_gradient() {
    for keys in [
        "loss=cross",
        "loss=cross label_smoothing=0.2",
        "loss=cross label_smoothing=0.2 class_weights=balanced",
        "loss=kld class_weights=3,1",
    ] {
        let (logits, labels) = ([1., 0., 0., 2., 5., -3.], [1., 0., 0., 1., 0., 0.]);
        let (loss, descent) = step(keys, &logits[..4], &labels[..4]);
        let (padded_loss, padded_descent) = step(keys, &logits, &labels);
        assert_close(&[padded_loss], &[loss], 1e-6);
        assert_close(&padded_descent[..4], &descent, 1e-6);
        assert_eq!(padded_descent[4..], [0., 0.], "{keys}");
    }
}

#[test]
fn labels_need_not_sum_to_one() {
    // The probabilities are 1/4 and 3/4.
    let logits = [0., 3_f32.ln()];
    let expected = 2. * 4_f32.ln() + (4_f32 / 3.).ln();
    for (keys, labels) in [
        ("loss=cross", [2., 1.]),
        ("loss=cross class_weights=4,1", [0.5, 1.]),
        ("loss=cross label_smoothing=0.5", [2.5, 0.5]),
    ] {
        let (loss, descent) = step(keys, &logits, &labels);
        assert_close(&[loss], &[expected], 1e-5);
        assert_close(&descent, &[1.25, -1.25], 1e-5);
    }
}

#[test]
fn a_sure_mistake_costs_all_that_it_should() {
    for keys in ["loss=cross", "loss=kld"] {
        let (loss, descent) = step(keys, &[-300., 200.], &[1., 0.]);
        assert_eq!((loss, descent), (500., vec![1., -1.]), "{keys}");
    }
    for (layers, input, expected) in [
        (
            "[x] type=input input_shape=1 activation=sigmoid",
            -500.,
            500.,
        ),
        ("[x] type=input input_shape=1", 1e-30, 69.077_55),
    ] {
        let project = project("loss=kld", layers, &[input, 1.]);
        let scores = project.json(&["eval", "--split", "train"]);
        assert_close(
            &[scores[0]["loss"].as_f64().unwrap() as f32],
            &[expected],
            1e-3,
        );
    }
}

#[test]
fn a_query_with_every_key_hidden_weighs_them_alike() {
    let inputs = "[x] type=input input_shape=2:2 [m] type=input input_shape=2:2";
    let built_in = "[a] type=multi_head_attention input_layers=x,x,x,m";
    let by_hand = "[q] type=fully_connected unit=2 input_layers=x [s] type=matmul input_layers=q,x \
                   [w] type=addition input_layers=s,m activation=softmax [a] type=matmul input_layers=w,x";
    for (layers, query) in [(built_in, "a/query_fc_weight"), (by_hand, "q/weight")] {
        let results = [-1e9, f32::MIN, f32::NEG_INFINITY].map(|hidden| {
            let sample = [&random_floats(1, 4)[..], &[hidden; 4], &[1.; 4]].concat();
            let layers = format!("{inputs} {layers}");
            let project = project("loss=mse input_layers=x,m", &layers, &sample);
            train(&project, &["--set", "Optimizer.learning_rate=0"]);
            let before = weight(&project, query);
            let loss = train(&project, &[]);
            assert_eq!(weight(&project, query), before);
            project.write_floats("in.dat", &sample[..8]);
            project.ok(&["export", "--tflite", "-o", "m.tflite"]);
            project.ok(&["predict", "m.tflite", "in.dat", "-o", "out.dat"]);
            (loss, project.read_floats("out.dat"))
        });
        let (_, outputs) = &results[0];
        assert_close(&outputs[..2], &outputs[2..], 1e-6);
        assert!(results.iter().all(|result| *result == results[0]));
    }
}

const HALF: &str = "loss=mse model_tensor_type=FP16-FP16";

#[test]
fn fp16_rounds_no_id() {
    let ids = Vec::from_iter((0..64 * 40).map(|at| (3001 + at % 97 * 2) as f32));
    let samples = Vec::from_iter(ids.chunks(40).flat_map(|ids| [ids, &[1.]].concat()));
    let front = "[x] type=input input_shape=40 [c] type=concat axis=3 input_layers=x,x \
                 [s] type=slice axis=3 start_index=3 end_index=70";
    let rest = "[e] type=embedding in_dim=4000 out_dim=4 weight_initializer=zeros \
                [h] type=fully_connected unit=8 activation=tanh flatten=true \
                [y] type=fully_connected unit=1";
    let keys = format!("{HALF} batch_size=64");
    let direct = project(&keys, &format!("{front} {rest}"), &samples);
    train(&direct, &[]);
    let table = weight(&direct, "e/Embedding");
    let moved = (0..4000).filter(|row| table[4 * row] != 0.0);
    assert!(moved.eq((0..97).map(|step| 3001 + 2 * step)));

    let cast = format!("{front} [half] type=cast tensor_dtype=FP16 {rest}");
    project(&keys, &cast, &samples).fails(&["train"], &["would round ids"]);
    let huge = "[e] type=embedding input_shape=1 in_dim=16777218 out_dim=1";
    project("", huge, &[]).fails(&["inspect"], &["float32", "16777216"]);
}

#[test]
fn fp16_rounds_no_length_and_no_table_of_ids() {
    // The attention rests on the last step within the length, and the next has a large value.
    let mut values = vec![0.; 2100];
    values[2050..2052].copy_from_slice(&[1., 1000.]);
    let sample = [&[0.5][..], &values, &[2050.], &[2051.; 1100], &[1.]].concat();
    let layers = "[q] type=input input_shape=1 [v] type=input input_shape=2100:1 \
                  [s] type=input input_shape=1 [l] type=input input_shape=1100 \
                  [c] type=concat axis=3 input_layers=l,l [n] type=slice axis=3 start_index=5 end_index=6 \
                  [a] type=mol_attention unit=2 mol_k=1 input_layers=q,v,s,n \
                  [h] type=fully_connected unit=2 activation=tanh [y] type=fully_connected unit=1";
    let [half, full] = [HALF, "loss=mse"].map(|keys| {
        let keys = format!("{keys} batch_size=2 input_layers=q,v,s,l");
        let project = project(&keys, layers, &sample.repeat(2));
        train(&project, &[]);
        weight(&project, "a/fc_bias")
    });
    assert!(full[0].abs() > 1e-3);
    assert_close(&half, &full, 1e-4);

    let layers = "[map] type=embedding input_shape=1 in_dim=1 out_dim=1 trainable=false \
                  [e] type=embedding in_dim=3000 out_dim=1";
    let project = project(HALF, layers, &[0., 0.]);
    let rows = (0..3000).flat_map(|row| half::f16::from_f32(f32::from(row == 2999)).to_le_bytes());
    project.write(
        "w.bin",
        Vec::from_iter(2999_f32.to_le_bytes().into_iter().chain(rows)),
    );
    assert_eq!(train(&project, &["--weights", "w.bin"]), 1.);
}

#[test]
fn fp16_scales_its_loss_unasked() {
    // Each gradient is about 1e-9, which FP16 cannot hold.
    let layers = "[a] type=fully_connected input_shape=64 unit=64 weight_initializer=zeros \
                  [y] type=fully_connected unit=1 disable_bias=true";
    let sample = [&[1.; 64][..], &[5e-9]].concat();
    let [half, full] = [HALF, "loss=mse"].map(|keys| {
        let project = project(keys, layers, &sample);
        train(&project, &[]);
        weight(&project, "a/weight")
    });
    assert!(full.iter().any(|change| change.abs() > 1e-9));
    assert_close(&half, &full, 1e-11);
}

const TIED: &str = "[e] type=embedding input_shape=1 in_dim=3 out_dim=2 \
                    [y] type=fully_connected unit=3 disable_bias=true shared_from=e";

#[test]
fn a_head_tied_to_an_embedding_is_its_transpose() {
    let project = project("loss=mse save_path=w.bin", TIED, &[0., 0., 0., 0.]);
    project.write_floats("start.bin", &[1., 0., 2., 1., 0., 3.]);
    // The outputs are 1, 2 and 0. Row 0 gets a gradient both as the id's row and as a class's.
    assert_close(
        &[train(&project, &["--weights", "start.bin"])],
        &[5. / 3.],
        1e-6,
    );
    let table = [-3., -4. / 3., 2. / 3., 1., 0., 3.];
    assert_close(&weight(&project, "e/Embedding"), &table, 1e-6);
    assert_close(&project.read_floats("w.bin")[..6], &table, 1e-6);
    project.write_floats("in.dat", &[2.]);
    project.ok(&["export", "--tflite", "-o", "m.tflite"]);
    for model in ["model.ini", "m.tflite"] {
        project.ok(&["predict", model, "in.dat", "-o", "out.dat"]);
        assert_close(&project.read_floats("out.dat"), &[-4., 3., 9.], 1e-5);
    }
    let untied = project.json(&["inspect", "--set", "Model.share_by_name=true"]);
    assert_eq!(untied[0]["parameters"], 12);
}

#[test]
fn a_shared_from_that_shares_nothing_is_refused() {
    let dense = "type=fully_connected unit=2";
    for (first, last, advice) in [
        ("type=conv2d filters=2 kernel_size=1", "a", "same type"),
        ("type=activation activation=tanh", "a", "same type"),
        (
            &format!("{dense} [b] {dense} shared_from=a"),
            "b",
            "`shared_from = a`",
        ),
    ] {
        let layers = format!("[a] input_shape=2 {first} [c] {dense} shared_from={last}");
        project("", &layers, &[]).fails(&["inspect"], &["shares nothing", advice]);
    }
}
