//! Model files as people write them, right and wrong.

use crate::passes::project;
use crate::{Project, random_floats, repository};

const START: &str = "[Model];loss=mse;[x];type=input;input_shape=4:6:6";

#[test]
fn a_mistake_is_shown_at_its_line() {
    let project = project(
        "[Model];[fc];type = fully_connected;input_shape = 4;Units = 3  # three",
        &[],
    );
    let expected = "\
error: [fc] takes no key `units`
 --> model.ini:5:1
  |
5 | Units = 3  # three
  | ^^^^^
  |
  = help: did you mean `unit`?
";
    assert_eq!(project.fails(&["inspect"], &[]), expected);
}

#[test]
fn all_mistakes_are_shown_at_once_and_nothing_that_follows_from_them() {
    let project = project(
        "[Model];loss=cross;epochs=many;[Optimizer];type=adan;[x];type=input;input_shape=1:4:4;stray words;\
         [a];type=conv2d;filters=2;kernel_size=9;[b];type=flaten;input_layers=x;[c];type=add;input_layers=a,bb;\
         [d];type=fully_connected;unit=2;activation=softmax",
        &[],
    );
    let causes = [
        "not `many`",
        "did you mean `adam`",
        "expected `key = value`",
        "9x9 does not fit",
        "did you mean `flatten`",
        "no layer `bb`",
    ];
    let shown = project.fails(&["inspect"], &causes);
    assert_eq!(shown.matches("error: ").count(), causes.len(), "{shown}");
}

#[test]
fn each_bad_layer_names_its_cause() {
    for (layers, cause) in [
        (
            "[a];type=add;input_layers=x,b;[b];type=sin",
            "cycle: a -> b -> a",
        ),
        ("[a];backbone=model.ini", "includes itself"),
        ("[a];backbone=absent.ini", "cannot read absent.ini"),
        ("[a];backbone=net.pb", "cannot be a backbone"),
        ("[x];type=sin", "[x] appears twice"),
        ("input_shape=3", "`input_shape` is set twice"),
        ("[a];type=fully_connected;unit=99999999999", "too large"),
        (
            "[a];type=upsample2d;upsample=nearest;kernel_size=9999999",
            "too large",
        ),
        ("[a];type=fully_connected;unit=", "`unit` has no value"),
        (
            "[a];type=fully_connected;unit=2;lora_alpha=4",
            "needs `lora_rank`",
        ),
        (
            "[a];type=fully_connected;unit=2;shared_from=b",
            "no layer `b`",
        ),
        (
            "[a];type=fully_connected;unit=2;[b];type=fully_connected;unit=2;shared_from=a",
            "[6, 2] in one layer and [2, 2]",
        ),
        (
            "[a];type=fully_connected;unit=2;weight_dtype=Q4_0",
            "it can be FP32, FP16, QINT4",
        ),
        (
            "[a];type=batch_normalization;weight_dtype=QINT8",
            "can be FP32 or FP16",
        ),
        (
            "[a];type=fully_connected;unit=2;weight_dtype=BCQ",
            "not `BCQ`",
        ),
        (
            "[a];type=conv2d;filters=6;kernel_size=3;groups=3",
            "3 groups do not divide",
        ),
        (
            "[a];type=conv2d;filters=6;kernel_size=3;padding=causal",
            "no padding `causal`",
        ),
        (
            "[a];type=pooling2d;pooling=global_max;stride=2",
            "takes no stride",
        ),
        (
            "[a];type=reshape;target_shape=5:5",
            "has 144 values, but 1:5:5 has 25",
        ),
        ("[a];type=lstm;unit=2", "must be a sequence"),
        ("[a];type=sin;input_layers=x(1)", "there is no `x(1)`"),
        (
            "[a];type=weight;weight_name=w;dim=2:1:1:3",
            "batch size must be 1",
        ),
        ("[a];type=add", "takes 2 inputs, but [a] has 1"),
        (
            "[a];type=sin;input_layers=x;input_shape=3",
            "is given 4:6:6",
        ),
        ("[a];type=sin;distribute=true", "of the shape 1:T:W"),
        ("[a];type=mse;[b];type=sin", "nothing can follow [a]"),
        ("[Optimiser];type=adam", "did you mean `[optimizer]`"),
    ] {
        project(&format!("{START};{layers}"), &[]).fails(&["inspect"], &[cause, "--> model.ini:"]);
    }
}

#[test]
fn each_bad_setting_names_its_cause() {
    let project = project(START, &[]);
    for (setting, cause) in [
        ("Model.loss=cross", "needs a softmax or a sigmoid"),
        ("Model.label_smoothing=0.1", "needs a cross entropy"),
        ("Model.class_weights=balanced", "needs a cross entropy"),
        (
            "Model.model_tensor_type=QINT16-QINT16",
            "QINT16 activations are not implemented",
        ),
        ("Model.tensor_format=NHWC", "not `NHWC`"),
        ("Model.freeze=y*", "matches no layer"),
        ("Model.input_layers=y", "inputs are: x"),
        ("Optimizer.decay_rate=0.5", "needs `decay_steps`"),
        (
            "LearningRateScheduler.type=cosine",
            "needs the key `decay_steps`",
        ),
    ] {
        project.fails(&["inspect", "--set", setting], &[cause, setting]);
    }
    let warned = project.ok(&["inspect", "--set", "Model.learning_rate=0.1"]);
    assert!(warned.stderr.contains("move it to [Optimizer]"));
}

#[test]
fn backbones_that_double_at_each_level_are_refused() {
    let project = project(
        &format!("{START};[a];backbone=0.ini"),
        &[("30.ini", "[f];type=sin")],
    );
    for level in 0..30 {
        let next = level + 1;
        project.write(
            &format!("{level}.ini"),
            format!("[a]\nbackbone={next}.ini\n[b]\nbackbone={next}.ini"),
        );
    }
    project.fails(&["inspect"], &["more than 100000 layers"]);
}

#[test]
fn other_spellings_give_the_same_model() {
    let spelt_out = |text: &[u8]| {
        let project = Project::new();
        project.write("model.ini", text);
        project.ok(&["export", "--ini", "-o", "out.ini"]);
        project.read_text("out.ini")
    };
    let plain = "[Model]\nloss=mse\n[Optimizer]\ntype=sgd\nlearning_rate=0.5\n[train_set]\ntype=file\npath=a #1.dat\n\
                 [c]\ntype=conv2d\ninput_shape=1:1:8:8\nfilters=2\nkernel_size=3,3\nflatten=true\n";
    let plain = plain.replace("a #1.dat", "'a #1.dat'");
    let older = "\u{feff}; a title\r\n[MODEL] # settings\r\n\tLoss = MSE\r\noptimizer = SGD | learning_rate = 5e-1\r\n\r\n\
                 [DataSet]\r\nTrainData = \"a #1.dat\" # data\r\nLabelData = x\r\n\
                 [ C ]\r\nType = Conv2D\r\nInput_Shape = 8 : 8\r\nfilters = \\\r\n  2\r\nkernel_size = [3, 3];square\r\nflatten = TRUE";
    let utf16: Vec<_> = older.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(spelt_out(older.as_bytes()), spelt_out(plain.as_bytes()));
    assert_eq!(spelt_out(&utf16), spelt_out(plain.as_bytes()));
}

#[test]
fn each_example_learns_and_its_spelt_out_form_takes_the_same_weights() {
    for name in ["resnet", "gru", "custom_cell", "transformer"] {
        let (project, config) = (Project::new(), repository(&format!("configs/{name}.ini")));
        let done = project
            .json(&["train", &config, "--set", "Model.epochs=4"])
            .pop()
            .unwrap();
        assert!(
            done["valid_accuracy"].as_f64().unwrap() > 0.7,
            "{name}: {done}"
        );
        project.ok(&["export", &config, "--bin", "-o", "weights.bin"]);
        project.ok(&["export", &config, "--ini", "-o", "flat.ini"]);
        project.write_floats("input.dat", &random_floats(1, 3 * 64));
        let [original, flat] = [&*config, "flat.ini"].map(|model| {
            project.ok(&[
                "predict",
                model,
                "input.dat",
                "--weights",
                "weights.bin",
                "-o",
                "output.dat",
            ]);
            project.read_floats("output.dat")
        });
        assert_eq!(original, flat, "{name}");
    }
}

#[test]
fn an_id_out_of_range_names_the_layer_the_sample_and_the_value() {
    let project = project(
        "[Model];[words];type=embedding;input_shape=2;in_dim=5;out_dim=1",
        &[],
    );
    project.write_floats("weights.bin", &[0.0; 5]);
    project.write_floats("ids.dat", &[0.0, 4.0, 1.0, 1.0, 2.0, 77.0]);
    project.fails(
        &[
            "predict",
            "model.ini",
            "ids.dat",
            "--weights",
            "weights.bin",
        ],
        &["words", "sample 3", "77"],
    );
}
