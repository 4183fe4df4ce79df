//! Losses, optimizers, and what decides whether and how a weight trains.

use super::*;
use crate::ir::Builder;
use crate::weights::TensorType;

/// The reported loss of `rows` samples, as part of a batch of `batch`.
fn loss(text: &str, batch: usize, x: &[f32], labels: &[f32]) -> f32 {
    let model = model(text);
    let graph = model
        .lower(Mode::Train { batch }, x.len() / model.inputs[0].size())
        .unwrap();
    run(
        &graph,
        &Store::initialize(&model.weights, 0).unwrap(),
        &[x, labels],
    )[0][0]
}

#[test]
fn added_losses() {
    let (x, y) = ([0.5, -3.0], [0.0, 0.0]);
    let of = |keys: &str| {
        loss(
            &format!("[Model];{keys};[x];type=input;input_shape=2"),
            1,
            &x,
            &y,
        )
    };
    assert_near(
        &[
            of("loss=mae"),
            of("loss=huber"),
            of("loss=huber;huber_delta=2"),
        ],
        &[1.75, 1.3125, 2.0625],
        1e-6,
    );
}

#[test]
fn label_smoothing_and_class_weights() {
    let (quarter, rest) = (4f32.ln(), (4.0f32 / 3.0).ln());
    let softmax = |keys: &str| {
        let text =
            format!("[Model];loss=cross;{keys};[x];type=input;input_shape=2;activation=softmax");
        loss(
            &text,
            2,
            &[0.0, 3f32.ln(), 0.0, 3f32.ln()],
            &[1.0, 0.0, 0.0, 1.0],
        )
    };
    let sigmoid = |keys: &str| {
        let text =
            format!("[Model];loss=cross;{keys};[x];type=input;input_shape=1;activation=sigmoid");
        loss(&text, 2, &[3f32.ln(); 2], &[0.0, 1.0])
    };
    let smoothed = (3.0 * (0.9 * quarter + 0.1 * rest) + 0.1 * quarter + 0.9 * rest) / 2.0;
    for (keys, expected) in [
        ("class_weights=3,1", (3.0 * quarter + rest) / 2.0),
        ("class_weights=3,1;label_smoothing=0.2", smoothed),
    ] {
        assert_near(&[softmax(keys), sigmoid(keys)], &[expected; 2], 1e-5);
    }
}

#[test]
fn the_parts_of_a_split_batch_add_up() {
    let text =
        "[Model];loss=mse;[y];type=fully_connected;input_shape=3;unit=2;weight_regularizer=l2norm";
    let (x, y) = (random_values(9), random_values(6));
    let parts = loss(text, 3, &x[..6], &y[..4]) + loss(text, 3, &x[6..], &y[4..]);
    assert_near(&[parts], &[loss(text, 3, &x, &y)], 1e-6);
}

/// A weight that starts at 0, after steps whose gradient is always 1.
fn descend(keys: &str, steps: u64) -> f32 {
    let optimizer = model(&format!(
        "[Model];[Optimizer];{keys};[x];type=input;input_shape=1"
    ))
    .optimizer
    .unwrap();
    let mut ops = Builder::new();
    let given = (0..2 + optimizer.state_names().len()).map(|slot| ops.input(slot, &[]).unwrap());
    let given = Vec::from_iter(given);
    let (weight, state) = optimizer
        .update(&mut ops, given[1], given[0], &given[2..], 1.0)
        .unwrap();
    let graph = ops.finish([vec![weight], state].concat(), Vec::new());
    // The weight, then its state.
    let mut kept = vec![0.0; graph.outputs.len()];
    for step in 0..steps {
        let source = |node: &Node| match node.op {
            Op::Knob(knob) => vec![optimizer.knob(knob, step).into()],
            Op::Input(slot @ 1..) => vec![kept[slot - 1]],
            _ => vec![1.0],
        };
        let values = evaluate(&graph, &source).unwrap();
        kept = graph.outputs.iter().map(|id| values[id.0].sum()).collect();
    }
    kept[0] as f32
}

#[test]
fn momentum_warm_up_and_both_forms_of_adam() {
    let sgd = "type=sgd;learning_rate=1";
    for (keys, steps, expected) in [
        (format!("{sgd};momentum=0.5"), 3, -(1.0 + 1.5 + 1.75)),
        (
            format!("{sgd};momentum=0.5;nesterov=true"),
            2,
            -(1.5 + 1.75),
        ),
        (
            format!("{sgd};warmup_steps=4"),
            5,
            -(0.25 + 0.5 + 0.75 + 1.0 + 1.0),
        ),
        (
            "type=sgd;warmup_steps=2;[LearningRateScheduler];type=constant;learning_rate=2"
                .to_owned(),
            2,
            -3.0,
        ),
        ("learning_rate=1;beta2=0.75;epsilon=0.5".to_owned(), 1, -0.5),
        (
            "type=adamw;learning_rate=1;beta2=0.75;epsilon=0.25;torch_ref=true".to_owned(),
            1,
            -0.8,
        ),
    ] {
        assert_near(&[descend(&keys, steps)], &[expected], 1e-6);
    }
}

const BLOCK: &str = "[norm];type=batch_normalization;[fc];type=fully_connected;unit=32";

fn two_blocks(keys: &str) -> Model {
    let text = format!(
        "[Model];{keys};[x];type=input;input_shape=32;[early];backbone=block.ini;prefix=Net.0;\
         [late];backbone=block.ini;prefix=Net.1;fc.unit=5;[head];type=fully_connected;unit=2;train_only=all"
    );
    model_of(&[("model.ini", &text), ("block.ini", BLOCK)])
}

#[test]
fn patterns_and_kinds_choose_what_trains() {
    let head = "head/weight head/bias";
    for (keys, expected) in [
        ("freeze=early, norm*", "fc1/weight fc1/bias"),
        ("freeze=net.?.fc, late", "norm/gamma norm/beta"),
        ("freeze=early;train_only=biases", "norm0/beta fc1/bias"),
        ("freeze=late;train_only=norms", "norm/gamma norm/beta"),
        (
            "lora=Net.1.*;lora_rank=2;train_only=adapters",
            "fc1/loraA fc1/loraB",
        ),
    ] {
        let weights = two_blocks(keys).weights;
        let trained: Vec<_> = weights
            .iter()
            .filter(|spec| spec.trainable)
            .map(|spec| &*spec.name)
            .collect();
        assert_eq!(trained.join(" "), format!("{expected} {head}"), "{keys}");
    }
}

#[test]
fn frozen_batch_norm_leaves_its_statistics_alone() {
    let graph = two_blocks("loss=mse;freeze=early")
        .lower(Mode::Train { batch: 2 }, 2)
        .unwrap();
    assert_eq!(
        Vec::from_iter(
            graph
                .updates
                .iter()
                .map(|(param, _)| (param.weight, param.part))
        ),
        [(6, Part::Values), (6, Part::State(0)), (7, Part::Values)]
    );
}

#[test]
fn the_models_type_quantizes_only_the_weights_that_can_take_it() {
    let weights = two_blocks("model_tensor_type=Q4_0-FP32").weights;
    let quantized = weights.iter().filter(|spec| spec.dtype != TensorType::Fp32);
    let found: Vec<_> = quantized
        .map(|spec| {
            (
                &*spec.name,
                spec.pretrained.prefix.as_deref(),
                spec.trainable,
            )
        })
        .collect();
    assert_eq!(
        found,
        [
            ("fc/weight", Some("Net.0.fc"), false),
            ("fc1/weight", Some("Net.1.fc"), false)
        ]
    );
}

#[test]
fn each_member_of_an_ensemble_has_its_own_loss() {
    let text = "[Model];loss=mse;[x];type=input;input_shape=1:2:1;[mean];type=ensemble_mean";
    // Their mean is right, and each is wrong by 2.
    assert_near(&[loss(text, 1, &[1.0, 5.0], &[3.0])], &[4.0], 1e-6);
    assert_eq!(outputs(&model(text), Mode::Infer, &[&[1.0, 5.0]])[0], [3.0]);
}
