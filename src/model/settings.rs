//! The `[Model]` section.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::config::{Connection, FilePath, FromValue, Kind, Properties, Word, keys};
use crate::diagnostic::{Diagnostic, Diagnostics};
use crate::formats::Backbones;
use crate::layers::{
    COMMON, ClassWeights, HUBER_DELTA, LABEL_SMOOTHING, LORA, ModelOptions, OF_MODEL,
};
use crate::weights::{Role, TensorType, WeightSpec};

const NAMES: Kind = Kind::List(&Kind::Connection);
const PATTERNS: Kind = Kind::List(&Kind::Text);
/// Too high a scale costs a few attempts at the first step; too low a one loses small gradients.
const FIRST_LOSS_SCALE: f32 = 65536.0;

keys! { pub MODEL:
    /// No effect.
    r#type: Option<Word> = Text;
    /// Passes over the training set.
    epochs: usize = Positive, default("1");
    use OF_MODEL.batch_size.property;
    /// The loss of each output that has none. cross needs a final softmax or sigmoid.
    loss: Option<Word> = Choice(&["mse", "cross", "kld", "mae", "huber"]);
    use LABEL_SMOOTHING.label_smoothing.property;
    use HUBER_DELTA.huber_delta.property;
    use OF_MODEL.class_weights.property;
    /// The order of the inputs. Left out, the execution order: usually the file's, reversed.
    input_layers: Vec<Connection> = NAMES;
    /// The order of the labels, by their losses or outputs. Left out, the execution order.
    label_layers: Vec<Connection> = NAMES;
    /// The model to start from: a Hugging Face folder, or a name in the user's cache of those.
    pretrained: Option<Word> = Text, added;
    /// A first part of its tensors' names, which the file or the layers may lack. A family knows its own.
    pretrained_root: Option<Word> = Text, added;
    /// A copy of the weights, written after each epoch.
    save_path: Option<FilePath> = Path;
    /// A copy of the best weights so far.
    save_best_path: Option<FilePath> = Path;
    /// Go on from the epoch, step and optimizer state of the loaded weights.
    continue_train: bool = Bool, default("false");
    /// The largest joint norm of all gradients; 0 is off. It overrides each layer's.
    clip_grad_by_norm: Option<f32> = NonNegative;
    /// Freeze the layers whose name, prefix or backbone section matches; * stands for any text.
    freeze: Vec<Word> = PATTERNS, added;
    use COMMON.train_only.property;
    /// Give lora_rank and lora_alpha to the dense and attention layers that match, as for freeze.
    lora: Vec<Word> = PATTERNS, added;
    use LORA.lora_rank.property.added();
    use LORA.lora_alpha.property.added();
    /// The weights' type, a dash, and the activations' type, which is FP32 or FP16.
    model_tensor_type: Word = Text, default("FP32-FP32");
    /// With bf16, the products of training round their operands to bfloat16, or to 8 bits beside a quantized weight.
    precision: Word = Choice(&["f32", "bf16"]), default("f32"), added;
    /// Round weights and activations as int8 will, and keep their ranges for the export.
    quantize_aware: Option<bool> = Bool, added;
    /// With FP16, the first factor by which gradients are kept from underflowing. Left out, 65536.
    loss_scale: Option<f32> = AboveZero;
    /// As in NNTrainer, shared_from shares only weights of the same name, which may be none.
    share_by_name: Option<bool> = Bool, added;
    use OF_MODEL.bin_cpu.property;
    /// No effect; see model_tensor_type.
    tensor_type: Option<Word> = Choice(&["FP32"]);
    /// The order of the axes in shapes.
    tensor_format: Option<Word> = Choice(&["NCHW"]);
    /// What the model runs on. Left out, the CPU.
    engine: Option<Word> = Choice(&["cpu", "gpu"]), added;
    /// The most memory that the process may use, together with a GPU's.
    memory_limit: Option<u64> = Bytes, added;
    /// Reuse buffers whose values are no longer needed.
    memory_optimization: bool = Bool, default("true");
    /// Keep frozen weights and waiting activations in files. A GPU never swaps.
    fsu: bool = Bool, default("false");
    /// The folder to swap to. Left out, the working directory.
    fsu_path: Option<FilePath> = Path;
    /// No effect.
    fsu_lookahead: Option<usize> = Count;
}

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
    pub narrow_products: bool,
    pub on_gpu: bool,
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
        if keys.get(MODEL.quantize_aware) == Some(true)
            && [weight_type, activation_type] != [TensorType::Fp32; 2]
        {
            errors.push(keys.error(
                MODEL.quantize_aware,
                "`quantize_aware` needs `model_tensor_type = FP32-FP32`",
            ));
        }
        let swap_folder = keys
            .get(MODEL.fsu_path)
            .unwrap_or(Path::new("."))
            .to_owned();
        Self {
            epochs: keys.get(MODEL.epochs),
            batch_size: keys.get(OF_MODEL.batch_size),
            save_path: keys.get(MODEL.save_path).map(Path::to_owned),
            save_best_path: keys.get(MODEL.save_best_path).map(Path::to_owned),
            continue_train: keys.get(MODEL.continue_train),
            memory_optimization: keys.get(MODEL.memory_optimization),
            memory_limit: keys.get(MODEL.memory_limit),
            swap_folder: keys.get(MODEL.fsu).then_some(swap_folder),
            half_activations: activation_type == TensorType::Fp16,
            narrow_products: keys.get(MODEL.precision) == "bf16",
            on_gpu: keys.get(MODEL.engine) == Some("gpu"),
            loss_scale: keys.get(MODEL.loss_scale).unwrap_or(FIRST_LOSS_SCALE),
            class_weights: errors
                .check(class_weights(&keys))
                .unwrap_or(ClassWeights::Equal),
            keys,
            weight_type,
        }
    }

    pub fn is_quantize_aware(&self) -> bool {
        self.keys.get(MODEL.quantize_aware) == Some(true)
    }

    pub(super) fn shares_by_name(&self) -> bool {
        self.keys.get(MODEL.share_by_name) == Some(true)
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
            rounds: self.is_quantize_aware(),
        }
    }

    /// Under `fsu`, the large matrices that never change.
    pub(super) fn choose_streamed(&self, weights: &mut [WeightSpec]) {
        /// A smaller one would mostly stay, in the pages that are read around it.
        const SMALLEST_BYTES: u64 = 64 << 10;
        // A trained model must still open where that folder is not to be had.
        let usable = self
            .swap_folder
            .as_deref()
            .filter(|it| tempfile::tempfile_in(it).is_ok());
        let Some(folder) = usable.map(Arc::<Path>::from) else {
            return;
        };
        for spec in weights {
            let is_frozen_matrix =
                !spec.trainable && matches!(spec.role, Role::Kernel | Role::Table);
            spec.streams_from =
                (is_frozen_matrix && spec.stored_bytes() >= SMALLEST_BYTES).then(|| folder.clone());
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
            MODEL.model_tensor_type,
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
    let text: &str = keys.get(MODEL.model_tensor_type);
    let refuse = |message: String| {
        let names = TensorType::ALL.map(TensorType::name).join(", ");
        let error = keys.error(MODEL.model_tensor_type, message);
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
    match keys.get(OF_MODEL.class_weights) {
        None => Ok(ClassWeights::Equal),
        Some(text) if text.eq_ignore_ascii_case("balanced") => Ok(ClassWeights::Balanced),
        Some(text) => {
            let list =
                Kind::List(&Kind::NonNegative).parse(text, keys.span_of(OF_MODEL.class_weights));
            let list =
                list.map_err(|error| error.help("write `balanced`, or a number for each class"))?;
            Ok(ClassWeights::Given(
                Vec::from_value(&list).unwrap_or_default(),
            ))
        }
    }
}
