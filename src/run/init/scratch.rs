//! A small model that learns a table, a log, pictures or sound: from scratch, or on a backbone.

use super::backbone::Backbone;
use super::convolutions::{image_layers, sensor_layers, sound_layers};
use super::dense::{anomaly_layers, ensemble_layers, forecast_layers};
use super::ini::Ini;
use super::places::Places;
use super::segment::segment_layers;

use crate::data::{Guess, Input, Task, VALIDATION_SHARE};

/// How a kind of model is trained.
struct Regime {
    batch: u64,
    /// About so many in all, within these numbers of epochs.
    steps: u64,
    epochs: [u64; 2],
    rate: f64,
    decay: Option<f64>,
}

impl Regime {
    fn of(guess: &Guess, has_backbone: bool) -> Self {
        let usual = Self {
            batch: 32,
            steps: 1500,
            epochs: [5, 100],
            rate: 0.003,
            decay: None,
        };
        let batch = (guess.samples / 40).next_power_of_two().clamp(32, 256);
        match (guess.input, guess.task) {
            _ if has_backbone => Self {
                steps: 2500,
                epochs: [20, 50],
                rate: 0.002,
                ..usual
            },
            (_, Task::Masks(_)) => Self {
                batch: 8,
                steps: 1500,
                epochs: [5, 200],
                rate: 0.005,
                ..usual
            },
            (_, Task::Anomaly) => Self {
                batch,
                steps: 3000,
                ..usual
            },
            (_, Task::Forecast { .. }) => Self {
                batch: batch.min(64),
                steps: 6000,
                rate: 0.002,
                decay: Some(0.1),
                ..usual
            },
            (Input::Features { .. }, _) => Self {
                batch,
                steps: 2500,
                epochs: [5, 100],
                rate: 0.008,
                decay: Some(0.15),
            },
            (Input::Series { .. }, _) => Self {
                steps: 8000,
                decay: Some(0.05),
                ..usual
            },
            (Input::Sound { .. }, _) => Self {
                steps: 4000,
                epochs: [5, 150],
                decay: Some(0.05),
                ..usual
            },
            (Input::Image(_), _) => usual,
        }
    }
}

pub fn model_file(guess: &Guess, sets: &Places, backbone: Option<&Backbone>) -> String {
    let mut ini = Ini::with_findings(&guess.notes);
    ini.comment("`trainer layers` lists the layer types and their keys.");
    training_sections(&mut ini, guess, sets, backbone.is_some());
    sets.write(
        &mut ini,
        &guess.keys,
        guess.backgrounds.as_deref(),
        VALIDATION_SHARE,
    );

    let count = match (guess.input, guess.task) {
        (
            Input::Series { width, steps },
            Task::Forecast {
                horizon,
                columns,
                is_steady,
            },
        ) => {
            forecast_layers(&mut ini, [steps, width], [horizon, columns], is_steady);
            return ini.0;
        }
        (input, Task::Anomaly | Task::Forecast { .. }) => {
            anomaly_layers(&mut ini, input);
            return ini.0;
        }
        (Input::Image(shape), Task::Masks(classes)) => {
            segment_layers(&mut ini, shape, classes);
            return ini.0;
        }
        (
            _,
            Task::Masks(count) | Task::Classes(count) | Task::Flags(count) | Task::Numbers(count),
        ) => count,
    };
    match guess.input {
        _ if backbone.is_some() => backbone.iter().for_each(|it| it.layers(&mut ini)),
        Input::Features { width, ramps } => ensemble_layers(&mut ini, width, ramps),
        Input::Series { width, steps } => sensor_layers(&mut ini, width, steps),
        Input::Image(shape) => image_layers(&mut ini, shape),
        Input::Sound {
            length,
            sample_rate,
        } => sound_layers(&mut ini, length, sample_rate),
    }
    let is_ensemble = backbone.is_none() && matches!(guess.input, Input::Features { .. });
    ini.layer(
        if is_ensemble { "answers" } else { "output" },
        "fully_connected",
    );
    match guess.task {
        Task::Classes(_) => ini.explained("unit", count, "one per class"),
        _ => ini.explained("unit", count, "one per label column"),
    }
    if is_ensemble {
        ini.layer("output", "ensemble_mean");
    }
    match guess.task {
        Task::Classes(_) => ini.key("activation", "softmax"),
        Task::Flags(_) => ini.key("activation", "sigmoid"),
        _ => {}
    }
    ini.0
}

fn training_sections(ini: &mut Ini, guess: &Guess, sets: &Places, has_backbone: bool) {
    let Regime {
        batch,
        steps,
        epochs: [fewest, most],
        rate,
        decay,
    } = Regime::of(guess, has_backbone);
    let steps_per_epoch =
        ((guess.samples as f64 * (1.0 - sets.share(VALIDATION_SHARE))) as u64 / batch).max(1);
    let epochs = (steps / steps_per_epoch).clamp(fewest, most);
    ini.section("Model");
    match guess.task {
        Task::Anomaly => {}
        Task::Masks(_) => ini.explained(
            "best_metric",
            "iou",
            "with small objects, add `class_weights = balanced`",
        ),
        Task::Numbers(_) | Task::Forecast { .. } => ini.explained(
            "loss",
            "mse",
            "mean squared error; `mae` and `huber` mind outliers less",
        ),
        Task::Classes(_) | Task::Flags(_) => ini.explained(
            "loss",
            "cross",
            "cross-entropy; with rare classes, add `class_weights = balanced`",
        ),
    }
    ini.explained("epochs", epochs, "the best epoch's weights are kept");
    ini.key("batch_size", batch);
    if let (Input::Features { .. }, Task::Classes(_) | Task::Flags(_)) = (guess.input, guess.task) {
        ini.explained(
            "best_metric",
            "loss",
            "the best epoch is that with the truest probabilities",
        );
    }

    if let (Input::Series { .. }, Task::Classes(_)) = (guess.input, guess.task) {
        ini.explained(
            "label_smoothing",
            0.1,
            "against being too sure of the few who were recorded",
        );
    }

    ini.section("Optimizer");
    ini.key("type", if decay.is_some() { "adamw" } else { "adam" });
    decay.inspect(|decay| ini.key("weight_decay", decay));

    ini.section("LearningRateScheduler");
    ini.key("type", "linear");
    ini.key("max_learning_rate", rate);
    ini.key(
        "min_learning_rate",
        if decay.is_some() { 0.00001 } else { 0.0001 },
    );
    ini.explained(
        "decay_steps",
        epochs * steps_per_epoch,
        "about the steps of all epochs",
    );
    if matches!(guess.input, Input::Features { .. }) {
        ini.key("warmup_steps", epochs * steps_per_epoch / 16);
    }
}
