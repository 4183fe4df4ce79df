//! The `[Model]` section.

use std::path::PathBuf;

use crate::config::{FromValue, Kind, Properties, Property, Table};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::formats::Backbones;
use crate::layers::{ClassWeights, LORA, Loss, ModelOptions, TRAIN_ONLY};
use crate::weights::{TensorType, WeightSpec};

const NAMES: Kind = Kind::List(&Kind::Connection);
const PATTERNS: Kind = Kind::List(&Kind::Text);
/// Too high a scale costs a few attempts at the first step; too low a one loses small gradients.
const FIRST_LOSS_SCALE: f32 = 65536.0;

pub const MODEL_KEYS: Table = &[
    Property::new("type", Kind::Text, "No effect."),
    Property::new("epochs", Kind::Positive, "Passes over the training set.").default("1"),
    Property::new("batch_size", Kind::Positive, "Samples per step.").default("1"),
    Property::new(
        "loss",
        Kind::Choice(&["mse", "cross", "kld", "mae", "huber"]),
        "The loss of each output that has none. cross needs a final softmax or sigmoid.",
    ),
    Loss::LABEL_SMOOTHING,
    Loss::HUBER_DELTA,
    Property::new(
        "class_weights",
        Kind::Text,
        "How much each class counts in training: balanced, or a number per class.",
    )
    .added(),
    Property::new(
        "input_layers",
        NAMES,
        "The order of the inputs. Left out, the execution order: usually the file's, reversed.",
    ),
    Property::new(
        "label_layers",
        NAMES,
        "The order of the labels, by their losses or outputs. Left out, the execution order.",
    ),
    Property::new(
        "save_path",
        Kind::Path,
        "A copy of the weights, written after each epoch.",
    ),
    Property::new(
        "save_best_path",
        Kind::Path,
        "A copy of the best weights so far.",
    ),
    Property::new(
        "continue_train",
        Kind::Bool,
        "Go on from the epoch, step and optimizer state of the loaded weights.",
    )
    .default("false"),
    Property::new(
        "clip_grad_by_norm",
        Kind::NonNegative,
        "The largest joint norm of all gradients; 0 is off. It overrides each layer's.",
    ),
    Property::new(
        "freeze",
        PATTERNS,
        "Freeze the layers whose name, prefix or backbone section matches; * stands for any \
         text.",
    )
    .added(),
    TRAIN_ONLY,
    Property::new(
        "lora",
        PATTERNS,
        "Give lora_rank and lora_alpha to the dense and attention layers that match, as for \
         freeze.",
    )
    .added(),
    LORA[0].added(),
    LORA[1].added(),
    Property::new(
        "model_tensor_type",
        Kind::Text,
        "The weights' type, a dash, and the activations' type, which is FP32 or FP16.",
    )
    .default("FP32-FP32"),
    Property::new(
        "loss_scale",
        Kind::AboveZero,
        "With FP16, the first factor by which gradients are kept from underflowing. Left out, 65536.",
    ),
    Property::new(
        "share_by_name",
        Kind::Bool,
        "As in NNTrainer, shared_from shares only weights of the same name, which may be none.",
    )
    .added(),
    Property::new(
        "bin_cpu",
        Kind::Choice(&["x86_64", "arm"]),
        "The CPU that a .bin file's Q4_0 blocks are arranged for.",
    )
    .default("x86_64")
    .added(),
    Property::new(
        "tensor_type",
        Kind::Choice(&["FP32"]),
        "No effect; see model_tensor_type.",
    ),
    Property::new(
        "tensor_format",
        Kind::Choice(&["NCHW"]),
        "The order of the axes in shapes.",
    ),
    Property::new(
        "memory_limit",
        Kind::Bytes,
        "The most memory that the process may use.",
    )
    .added(),
    Property::new(
        "memory_optimization",
        Kind::Bool,
        "Reuse buffers whose values are no longer needed.",
    )
    .default("true"),
    Property::new("fsu", Kind::Bool, "Allow swapping to storage.").default("false"),
    Property::new(
        "fsu_path",
        Kind::Path,
        "The folder to swap to. Left out, the working directory.",
    ),
    Property::new("fsu_lookahead", Kind::Count, "No effect."),
];

pub struct Settings {
    pub epochs: usize,
    pub batch_size: usize,
    pub save_path: Option<PathBuf>,
    pub save_best_path: Option<PathBuf>,
    pub continue_train: bool,
    pub memory_optimization: bool,
    pub memory_limit: Option<u64>,
    /// Set under `fsu`.
    pub swap_folder: Option<PathBuf>,
    pub half_activations: bool,
    pub loss_scale: f32,
    pub class_weights: ClassWeights,
    /// The whole section, with the keys that `Extensions` adds.
    pub keys: Properties,
    weight_type: TensorType,
}

impl Settings {
    pub(super) fn new(keys: Properties, errors: &mut Diagnostics) -> Self {
        let types = errors.check(tensor_types(&keys));
        let [weight_type, activation_type] = types.unwrap_or([TensorType::Fp32; 2]);
        let swap_folder = keys
            .get::<Option<PathBuf>>("fsu_path")
            .unwrap_or(".".into());
        Self {
            epochs: keys.get("epochs"),
            batch_size: keys.get("batch_size"),
            save_path: keys.get("save_path"),
            save_best_path: keys.get("save_best_path"),
            continue_train: keys.get("continue_train"),
            memory_optimization: keys.get("memory_optimization"),
            memory_limit: keys.get("memory_limit"),
            swap_folder: keys.get::<bool>("fsu").then_some(swap_folder),
            half_activations: activation_type == TensorType::Fp16,
            loss_scale: keys
                .get::<Option<f32>>("loss_scale")
                .unwrap_or(FIRST_LOSS_SCALE),
            class_weights: errors
                .check(class_weights(&keys))
                .unwrap_or(ClassWeights::Equal),
            keys,
            weight_type,
        }
    }

    pub(super) fn shares_by_name(&self) -> bool {
        self.keys.get::<Option<bool>>("share_by_name") == Some(true)
    }

    pub(super) fn for_layers<'a>(&'a self, backbones: &'a Backbones) -> ModelOptions<'a> {
        ModelOptions {
            backbones,
            keys: &self.keys,
            weight_type: self.weight_type,
            activation_type: if self.half_activations {
                TensorType::Fp16
            } else {
                TensorType::Fp32
            },
            class_weights: &self.class_weights,
            shares_by_name: self.shares_by_name(),
        }
    }

    /// Refuses a quantized `model_tensor_type` that would leave every weight as it is.
    pub(super) fn check_weight_type(&self, weights: &[WeightSpec]) -> Result<(), Diagnostic> {
        let wanted = self.weight_type;
        let takes = |dtype: TensorType| {
            weights
                .iter()
                .any(|spec| spec.possible_types().contains(&dtype))
        };
        if !wanted.is_quantized() || takes(wanted) {
            return Ok(());
        }
        let possible: Vec<_> = TensorType::ALL
            .into_iter()
            .filter(|&dtype| takes(dtype))
            .map(TensorType::name)
            .collect();
        let error = self.keys.error(
            "model_tensor_type",
            format!("no weight of this model can be {wanted}"),
        );
        Err(if possible.is_empty() {
            error
        } else {
            error.help(format!("they can be {}", possible.join(", ")))
        })
    }
}

fn tensor_types(keys: &Properties) -> Result<[TensorType; 2], Diagnostic> {
    let text: &str = keys.get("model_tensor_type");
    let refuse = |message: String| {
        let names = TensorType::ALL.map(TensorType::name).join(", ");
        let error = keys.error("model_tensor_type", message);
        error.help(format!("write one of {names}, then -FP32 or -FP16"))
    };
    let pair = text
        .split_once('-')
        .map(|(weights, activations)| (weights.trim(), activations.trim()));
    let (weights, activations) = pair.ok_or_else(|| {
        refuse(format!(
            "expected two types, such as FP16-FP32, not `{text}`"
        ))
    })?;
    match [weights, activations].map(TensorType::from_name) {
        [Some(weights), Some(activations)] if !activations.is_quantized() => {
            Ok([weights, activations])
        }
        [Some(_), _] => Err(refuse(format!(
            "{activations} activations are not implemented"
        ))),
        [None, _] => Err(refuse(format!("{weights} weights are not implemented"))),
    }
}

fn class_weights(keys: &Properties) -> Result<ClassWeights, Diagnostic> {
    match keys.get::<Option<&str>>("class_weights") {
        None => Ok(ClassWeights::Equal),
        Some(text) if text.eq_ignore_ascii_case("balanced") => Ok(ClassWeights::Balanced),
        Some(text) => {
            let list = Kind::List(&Kind::NonNegative).parse(text, keys.span_of("class_weights"));
            let list =
                list.map_err(|error| error.help("write `balanced`, or a number for each class"))?;
            Ok(ClassWeights::Given(
                Vec::from_value(&list).unwrap_or_default(),
            ))
        }
    }
}
