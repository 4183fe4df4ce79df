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
