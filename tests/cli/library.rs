//! The Rust API on samples in memory, against the command line on the same samples in files.

use std::ops::ControlFlow;

use trainer::{
    ErrorKind, Event, Input, List, Options, Purpose, Quantization, Samples, TfliteOptions, Trainer,
    Values,
};

use crate::{Project, assert_close, random_floats, words};

const COUNT: usize = 44;
const MODEL: &str = "\
[Model]\nloss = cross\nepochs = 3\nbatch_size = 8\n[Optimizer]\ntype = adam\nlearning_rate = 0.01
[train_set]\ntype = file\npath = train.dat\nstandardize = true\ndrop_last = false\nflip = horizontal
[body]\ntype = conv2d\ninput_shape = 3:4:4\nfilters = 4\nkernel_size = 3
[norm]\ntype = batch_normalization\nactivation = relu\nflatten = true
[drop]\ntype = dropout\ndropout_rate = 0.2
[head]\ntype = fully_connected\nunit = 3\nactivation = softmax\n";

struct Data {
    project: Project,
    planes: Vec<u8>,
    classes: Vec<i32>,
}

impl Data {
    fn new() -> Self {
        let classes = Vec::from_iter((0..COUNT as i32).map(|index| index % 3));
        let shade = |(index, noise): (usize, f32)| {
            (100.0 + 50.0 * noise) as u8 + 90 * u8::from(index / 16 % 3 == index / 48 % 3)
        };
        let planes = Vec::from_iter(
            random_floats(0, COUNT * 48)
                .into_iter()
                .enumerate()
                .map(shade),
        );
        let sample = |(pixels, &class): (&[u8], &i32)| {
            let label = (0..3).map(|it| f32::from(it == class));
            Vec::from_iter(pixels.iter().map(|&it| f32::from(it)).chain(label))
        };
        let project = Project::with_model(MODEL);
        project.write_floats(
            "train.dat",
            &Vec::from_iter(planes.chunks(48).zip(&classes).flat_map(sample)),
        );
        project.write_floats(
            "new.dat",
            &Vec::from_iter(planes.iter().map(|&it| f32::from(it))),
        );
        Self {
            project,
            planes,
            classes,
        }
    }

    fn with<T>(&self, work: impl FnOnce(&Samples) -> T) -> T {
        work(&Samples::new(
            COUNT,
            &[Values::Bytes(&self.planes)],
            &[Values::Classes(&self.classes)],
        ))
    }

    fn open(&self, overrides: &str) -> Trainer {
        let mut options = Options::default();
        options.overrides = words(overrides)
            .iter()
            .map(|it| it.parse().unwrap())
            .collect();
        Trainer::open(&self.project.path("model.ini"), &options).unwrap()
    }

    fn loaded(&self, file: &str, purpose: Purpose) -> Trainer {
        let mut model = self.open("");
        model.load(&self.project.path(file), purpose).unwrap();
        model
    }

    fn fit(&self, model: &mut Trainer) {
        self.with(|samples| model.fit(Some(samples), None, &mut go_on))
            .unwrap();
    }

    fn answers(&self, model: &mut Trainer) -> Vec<f32> {
        let mut answers = vec![0.0; COUNT * 3];
        self.with(|samples| model.predict(samples, &mut answers))
            .unwrap();
        answers
    }
}

fn go_on(_: Event) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn weights(model: &mut Trainer) -> Vec<Vec<f32>> {
    let each = |index| {
        let tensor = model_tensor(model, index);
        let mut values = vec![0.0; tensor.1];
        model.get_weight(&tensor.0, &mut values).unwrap();
        values
    };
    (0..8).map(each).collect()
}

fn model_tensor(model: &Trainer, index: usize) -> (String, usize) {
    let tensor = model.describe(List::Weights, index).unwrap();
    (tensor.name, tensor.shape.iter().product())
}

#[test]
fn buffers_files_and_the_command_line_give_the_same_bits() {
    let data = Data::new();
    data.project.ok(&["train"]);
    let (mut from_buffers, mut from_files) = (data.open(""), data.open(""));
    data.fit(&mut from_buffers);
    from_files.fit(None, None, &mut go_on).unwrap();
    let expected = weights(&mut data.loaded("runs/model/last.safetensors", Purpose::Use));
    assert_eq!(weights(&mut from_buffers), expected);
    assert_eq!(weights(&mut from_files), expected);

    from_buffers
        .save(data.project.path("app.safetensors"))
        .unwrap();
    data.project.ok(&words(
        "predict model.ini new.dat --weights app.safetensors -o out.dat",
    ));
    assert_eq!(
        data.answers(&mut from_buffers),
        data.project.read_floats("out.dat")
    );
    let printed = &data.project.json(&words("eval --split train"))[0];
    let scores = data.with(|samples| from_buffers.evaluate(samples)).unwrap();
    assert_eq!(
        (Some(scores.loss), scores.accuracy),
        (printed["loss"].as_f64(), printed["accuracy"].as_f64())
    );
}

#[test]
fn a_cancelled_run_goes_on_from_memory_to_the_same_bits() {
    let data = Data::new();
    let (mut whole, mut stopped, mut batches) = (data.open(""), data.open(""), 0);
    data.fit(&mut whole);
    let mut stop = |event: Event| {
        batches += usize::from(matches!(event, Event::Progress { .. }));
        if batches == 8 {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    let error = data
        .with(|samples| stopped.fit(Some(samples), None, &mut stop))
        .unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    stopped.save(data.project.path("half.safetensors")).unwrap();
    let (bytes, mut resumed) = (data.project.read("half.safetensors"), data.open(""));
    resumed
        .load(
            Input::in_memory("half.safetensors", &bytes),
            Purpose::Resume,
        )
        .unwrap();
    for model in [&mut stopped, &mut resumed] {
        data.fit(model);
        assert_eq!(weights(model), weights(&mut whole));
    }
}

#[test]
fn steps_are_the_batches_of_a_run_in_order() {
    let (data, plain) = (
        Data::new(),
        "train_set.shuffle=false train_set.flip= train_set.standardize= train_set.scale=0.01",
    );
    let (mut stepped, mut fitted) = (data.open(plain), data.open(plain));
    data.fit(&mut fitted);
    for _ in 0..3 {
        for (planes, classes) in data.planes.chunks(8 * 48).zip(data.classes.chunks(8)) {
            let batch = ([Values::Bytes(planes)], [Values::Classes(classes)]);
            stepped
                .step(&Samples::new(classes.len(), &batch.0, &batch.1))
                .unwrap();
        }
    }
    assert_eq!(weights(&mut stepped), weights(&mut fitted));
    // One batch must not decide the scaling of all later ones.
    let error = data
        .with(|samples| data.open("").step(samples))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("`standardize` needs the training set")
    );
}

#[test]
fn every_form_of_buffer_means_the_same() {
    let data = Data::new();
    let mut model = data.open("");
    data.fit(&mut model);
    let expected = data.answers(&mut model);
    let floats = Vec::from_iter(data.planes.iter().map(|&it| f32::from(it)));
    let integers = Vec::from_iter(data.planes.iter().map(|&it| i32::from(it)));
    let pixels = Vec::from_iter(
        (0..COUNT * 48).map(|at| data.planes[at / 48 * 48 + at % 3 * 16 + at % 48 / 3]),
    );
    let mut answers = |values| {
        let mut answers = vec![0.0; COUNT * 3];
        model
            .predict(&Samples::new(COUNT, &[values], &[]), &mut answers)
            .unwrap();
        answers
    };
    for values in [
        Values::Floats(&floats),
        Values::Integers(&integers),
        Values::Pixels(&pixels),
    ] {
        assert_eq!(answers(values), expected);
    }
    let (sound, half) = (vec![-16384; COUNT * 48], vec![-0.5; COUNT * 48]);
    assert_eq!(
        answers(Values::Sound(&sound)),
        answers(Values::Floats(&half))
    );
}

#[test]
fn a_new_head_is_not_used_until_it_is_trained() {
    let data = Data::new();
    data.project.ok(&["train"]);
    let (file, mut model) = (
        data.project.path("runs/model/last.safetensors"),
        data.open("head.unit=5"),
    );
    assert!(
        model
            .load(&file, Purpose::Use)
            .unwrap_err()
            .to_string()
            .contains("another model")
    );
    let error = data
        .open("norm.activation=tanh")
        .load(&file, Purpose::Use)
        .unwrap_err();
    assert!(error.to_string().contains("activation was relu"));
    model.load(&file, Purpose::FineTune).unwrap();
    model.save(data.project.path("early.safetensors")).unwrap();
    for model in [
        &mut model,
        &mut data.loaded("early.safetensors", Purpose::Use),
    ] {
        let error = data.with(|samples| model.evaluate(samples)).unwrap_err();
        assert!(error.to_string().contains("still random"));
    }
    data.with(|samples| model.step(samples)).unwrap();
    assert!(
        data.with(|samples| model.evaluate(samples))
            .unwrap()
            .loss
            .is_finite()
    );
}

#[test]
fn weights_go_in_and_out_in_the_order_of_a_checkpoint() {
    let data = Data::new();
    let (mut model, values) = (
        data.open("train_set.standardize="),
        random_floats(1, 4 * 27),
    );
    model.set_weight("body/filter", &values).unwrap();
    model.save(data.project.path("set.safetensors")).unwrap();
    let bytes = data.project.read("set.safetensors");
    let file = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    let stored: Vec<f32> = bytemuck::pod_collect_to_vec(file.tensor("body/filter").unwrap().data());
    assert_eq!((&stored, &weights(&mut model)[0]), (&values, &values));
}

#[test]
fn an_export_gives_the_same_answers_and_serves_as_a_backbone_from_memory() {
    let data = Data::new();
    let (mut model, mut options) = (data.open(""), TfliteOptions::default());
    data.fit(&mut model);
    std::fs::remove_file(data.project.path("train.dat")).unwrap();
    model
        .export(data.project.path("float.tflite"), &options, None)
        .unwrap();
    options.quantize = Some(Quantization::Int8);
    let int8 = data.project.path("int8.tflite");
    assert!(
        model
            .export(&int8, &options, None)
            .is_err_and(|it| it.to_string().contains("calibrate"))
    );
    assert!(
        data.with(|samples| model.export(&int8, &options, Some(samples)))
            .unwrap()
            .to_string()
            .contains("44 samples")
    );

    let (ini, bytes) = (
        "[Model]\n[net]\nbackbone = asset.tflite\ninput_shape = 3:4:4",
        data.project.read("float.tflite"),
    );
    let (ini, backbone) = (
        Input::in_memory("app.ini", ini.as_bytes()),
        Input::in_memory("asset.tflite", &bytes),
    );
    let mut outer = Trainer::open_with(ini, &[backbone], &Options::default()).unwrap();
    assert_close(&data.answers(&mut outer), &data.answers(&mut model), 1e-4);
}

#[test]
fn a_loss_that_is_not_finite_changes_nothing() {
    let ini = "[Model]\nloss = mse\n[Optimizer]\ntype = sgd\n[y]\ntype = fully_connected\ninput_shape = 1\nunit = 1";
    let mut model = Trainer::open(
        Input::in_memory("y.ini", ini.as_bytes()),
        &Options::default(),
    )
    .unwrap();
    let (huge, mut weight) = ([Values::Floats(&[1e30])], [0.0]);
    model.set_weight("y/weight", &[3.0]).unwrap();
    assert_eq!(
        model
            .step(&Samples::new(1, &huge, &huge))
            .unwrap_err()
            .kind(),
        ErrorKind::Diverged
    );
    model.get_weight("y/weight", &mut weight).unwrap();
    assert_eq!(weight, [3.0]);
}

#[test]
fn the_loss_scale_backs_off_until_gradients_fit() {
    let data = Data::new();
    let mut model = data.open("model.model_tensor_type=FP32-FP16 model.loss_scale=16777216");
    data.fit(&mut model);
    model.save(data.project.path("half.safetensors")).unwrap();
    let bytes = data.project.read("half.safetensors");
    let (_, header) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    let saved: serde_json::Value =
        serde_json::from_str(&header.metadata().as_ref().unwrap()["trainer.metadata"]).unwrap();
    assert_eq!(saved["steps"], 18);
    assert!((2.0..=262144.0).contains(&saved["resume"]["loss_scale"]["scale"].as_f64().unwrap()));
}

const REGRESSION: &str = "\
[Model]\nloss = mse\nepochs = 2\nbatch_size = 4\n[Optimizer]\ntype = sgd\nlearning_rate = 0.05
[train_set]\ntype = csv\npath = rows.csv\nlabel = y\nstandardize = true\nstandardize_labels = true
[body]\ntype = fully_connected\ninput_shape = 1:2:2\nunit = 2\nflatten = true
[out]\ntype = fully_connected\nunit = 1\n";

/// Rows whose columns and label are all far from mean 0 and deviation 1.
struct Rows {
    data: Data,
    inputs: Vec<f32>,
    labels: Vec<f32>,
}

impl Rows {
    fn new() -> Self {
        let noise = random_floats(2, COUNT * 4).into_iter().enumerate();
        let inputs =
            Vec::from_iter(noise.map(|(at, it)| (at % 4 * 300) as f32 + (90.0 * it).round()));
        let labels = Vec::from_iter(inputs.chunks(4).map(|it| 7000.0 + it[0] - it[3]));
        let (data, mut text) = (Data::new(), "a,b,c,d,y\n".to_owned());
        for (x, y) in inputs.chunks(4).zip(&labels) {
            text += &format!("{},{},{},{},{y}\n", x[0], x[1], x[2], x[3]);
        }
        let first_rows = Vec::from_iter(text.lines().take(9)).join("\n");
        for (name, text) in [
            ("model.ini", REGRESSION),
            ("rows.csv", &text),
            ("few.csv", &first_rows),
        ] {
            std::fs::write(data.project.path(name), text).unwrap();
        }
        Self {
            data,
            inputs,
            labels,
        }
    }

    fn with<T>(&self, work: impl FnOnce(&Samples) -> T) -> T {
        work(&Samples::new(
            COUNT,
            &[Values::Floats(&self.inputs)],
            &[Values::Floats(&self.labels)],
        ))
    }

    fn error(&self, model: &mut Trainer) -> f64 {
        self.with(|samples| model.evaluate(samples))
            .unwrap()
            .mae
            .unwrap()
    }

    fn error_after_fit(&self, model: &mut Trainer) -> f64 {
        self.with(|samples| model.fit(Some(samples), None, &mut go_on))
            .unwrap();
        self.error(model)
    }
}

#[test]
fn scaling_is_measured_on_the_samples_that_first_train_the_model() {
    let rows = Rows::new();
    let (data, mut from_file) = (&rows.data, rows.data.open(""));
    from_file.fit(None, None, &mut go_on).unwrap();
    let expected = rows.error(&mut from_file);
    assert!(expected < 30.0, "{expected}");
    assert_eq!(rows.error_after_fit(&mut data.open("")), expected);

    data.open("")
        .save(data.project.path("early.safetensors"))
        .unwrap();
    for purpose in [Purpose::Use, Purpose::Resume] {
        let mut model = data.loaded("early.safetensors", purpose);
        assert_eq!(rows.error_after_fit(&mut model), expected);
    }

    let (mut model, zeros) = (
        data.open(""),
        [[0.0; 4].as_slice(), &[0.0]].map(Values::Floats),
    );
    let others = Samples::new(1, &zeros[..1], &zeros[1..]);
    assert!(
        model
            .fit(Some(&others), None, &mut |_| ControlFlow::Break(()))
            .is_err()
    );
    assert_eq!(rows.error_after_fit(&mut model), expected);
}

#[test]
fn scaling_from_memory_stays_for_a_file_and_a_new_head_waits_for_its_own() {
    let rows = Rows::new();
    let (data, mut model) = (&rows.data, rows.data.open(""));
    let (expected, file) = (
        rows.error_after_fit(&mut model),
        data.project.path("app.safetensors"),
    );
    model.save(&file).unwrap();
    std::fs::rename(data.project.path("few.csv"), data.project.path("rows.csv")).unwrap();
    let mut tuned = data.open("optimizer.learning_rate=1e-12");
    tuned.load(&file, Purpose::FineTune).unwrap();
    tuned.fit(None, None, &mut go_on).unwrap();
    assert!((rows.error(&mut tuned) - expected).abs() < 1e-3);

    let mut wider = data.open("out.unit=2");
    // The text that was opened counts, whatever becomes of its file.
    std::fs::remove_file(data.project.path("model.ini")).unwrap();
    wider.load(&file, Purpose::FineTune).unwrap();
    let batch = [&rows.inputs[..4], &rows.labels[..2]].map(Values::Floats);
    let error = wider
        .step(&Samples::new(1, &batch[..1], &batch[1..]))
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("`standardize_labels` needs the training set")
    );
}

#[test]
fn what_would_lose_weights_or_pass_the_limit_is_refused() {
    let data = Data::new();
    let (mut model, options) = (
        data.open("model.memory_limit=20MB body.filters=4000"),
        TfliteOptions::default(),
    );
    let (many, classes) = (vec![0; 48 << 18], vec![0; 1 << 18]);
    let (inputs, labels) = ([Values::Bytes(&many)], [Values::Classes(&classes)]);
    let error = model
        .fit(
            Some(&Samples::new(1 << 18, &inputs, &labels)),
            None,
            &mut go_on,
        )
        .unwrap_err();
    assert!(
        error
            .to_string()
            .contains("the weights and the samples already")
    );

    let mut model = data.open("model.memory_limit=20MB body.filters=8000 train_set.standardize=");
    model.set_weight("head/bias", &[0.0; 3]).unwrap();
    let mut refusal = |name| {
        model
            .export(data.project.path(name), &options, None)
            .err()
            .unwrap()
    };
    assert!(
        refusal("saved.safetensors")
            .to_string()
            .contains("end it in .tflite")
    );
    assert_eq!(refusal("large.tflite").kind(), ErrorKind::Memory);
}

#[test]
fn a_step_refuses_labels_that_are_no_probabilities_and_reports_ruined_weights() {
    let ini = "[Model]\nloss = cross\n[Optimizer]\ntype = adam
        [y]\ntype = fully_connected\ninput_shape = 1\nunit = 1\nactivation = sigmoid";
    let mut model = Trainer::open(
        Input::in_memory("y.ini", ini.as_bytes()),
        &Options::default(),
    )
    .unwrap();
    model.set_weight("y/weight", &[0.0]).unwrap();
    let mut refusal = |label| {
        model
            .step(&Samples::new(1, &[Values::Floats(&[1e30])], &[label]))
            .unwrap_err()
    };
    for label in [Values::Integers(&[2]), Values::Bytes(&[255])] {
        assert!(refusal(label).to_string().contains("only 0 and 1"));
    }
    // The loss is finite, and the gradient's square is not.
    assert_eq!(refusal(Values::Bytes(&[1])).kind(), ErrorKind::Diverged);
}
