//! The keys that many layer types share.

use crate::config::{Kind, Property, Table};
use crate::weights::{Initializer, TensorType};

pub const INITIALIZER: Kind = Kind::Choice(Initializer::NAMES);

/// C, H or W; 0 would be the batch.
pub const AXIS: Kind = Kind::Between(1, 3);

const TENSOR_TYPES: [&str; TensorType::ALL.len()] = {
    let mut names = [""; TensorType::ALL.len()];
    let mut index = 0;
    while index < names.len() {
        names[index] = TensorType::ALL[index].name();
        index += 1;
    }
    names
};

pub const TRAINABLE: Property =
    Property::new("trainable", Kind::Bool, "False freezes the weights.").default("true");

pub const TRAIN_ONLY: Property = Property::new(
    "train_only",
    Kind::List(&Kind::Choice(&["biases", "norms", "adapters", "all"])),
    "Train only these kinds of weight. A layer's own value beats the one in [Model].",
)
.added();

pub const PREFIX: Property = Property::new(
    "prefix",
    Kind::Text,
    "The module that holds this layer's tensors in a PyTorch file, if that is not the \
         layer's name.",
)
.added();

pub const INPUT_LAYERS: Property = Property::new(
    "input_layers",
    Kind::List(&Kind::Connection),
    "What it reads. Left out, the layer above it.",
);

pub const INPUT_SHAPE: Property = Property::new(
    "input_shape",
    Kind::List(&Kind::Shape),
    "Without input_layers, makes it an input of the model. With them, the shapes to check.",
);

pub const RATE_FACTOR: Property = Property::new(
    "learning_rate_factor",
    Kind::NonNegative,
    "Multiplies the learning rate for its weights.",
)
.default("1")
.added();

pub const COMMON_KEYS: Table = &[
    Property::new("type", Kind::Text, "The layer's type."),
    Property::new(
        "name",
        Kind::Text,
        "No effect: the section names the layer.",
    ),
    INPUT_LAYERS,
    INPUT_SHAPE,
    Property::new(
        "activation",
        super::activation::KIND,
        "Applied to the first output.",
    )
    .default("none"),
    Property::new(
        "flatten",
        Kind::Bool,
        "Flatten the first output, after the activation.",
    )
    .default("false"),
    Property::new(
        "distribute",
        Kind::Bool,
        "Apply the layer to each row of a 1:T:W input.",
    )
    .default("false"),
    TRAINABLE,
    TRAIN_ONLY,
    RATE_FACTOR,
    Property::new(
        "shared_from",
        Kind::Text,
        "Use the weights of this layer. A fully_connected can take an embedding's, transposed.",
    ),
    Property::new(
        "clip_grad_by_norm",
        Kind::NonNegative,
        "The largest joint norm of the gradients of all layers that set it; 0 is off.",
    ),
    PREFIX,
    Property::new(
        "weight_dtype",
        Kind::Choice(&TENSOR_TYPES),
        "How its weights are stored. Quantized weights are frozen.",
    ),
    Property::new(
        "weight_scales",
        Kind::Choice(&["per_channel", "per_tensor"]),
        "How many scales an integer weight has.",
    )
    .default("per_channel")
    .added(),
    Property::new(
        "packed",
        Kind::Bool,
        "False stores its weights in the model's activation type.",
    )
    .default("true"),
    Property::new(
        "loss_scale",
        Kind::AboveZero,
        "The model's first loss scale, if [Model] gives none.",
    ),
    Property::new("engine", Kind::Choice(&["cpu"]), "Where it runs.").default("cpu"),
];

pub const PRINT: Table = &[Property::new("print", Kind::Bool, "No effect.")];

pub const WEIGHT_DECAY: Property = Property::new(
    "weight_decay",
    Kind::NonNegative,
    "Adds this times the weight to its gradient.",
)
.default("0");

pub const BIAS_DECAY: Property = Property::new(
    "bias_decay",
    Kind::NonNegative,
    "Adds this times the bias to its gradient.",
)
.default("0");

pub const WEIGHT_KEYS: Table = &[
    Property::new(
        "weight_initializer",
        INITIALIZER,
        "The weights' first values.",
    )
    .default("xavier_uniform"),
    Property::new("bias_initializer", INITIALIZER, "The biases' first values.").default("zeros"),
    Property::new(
        "weight_regularizer",
        Kind::Choice(&["none", "l2norm"]),
        "l2norm adds k/2 times each weight's squared norm to the loss.",
    )
    .default("none"),
    Property::new("weight_regularizer_constant", Kind::NonNegative, "That k.").default("1"),
    WEIGHT_DECAY,
    BIAS_DECAY,
    Property::new("disable_bias", Kind::Bool, "Leave out the biases.").default("false"),
    PRINT[0],
];

pub const DROPOUT: Table = &[Property::new(
    "dropout_rate",
    Kind::Probability,
    "In training, the share of values set to 0; the rest are scaled up to make up for it.",
)
.default("0")];

pub const TENSOR_DTYPE: Table = &[Property::new(
    "tensor_dtype",
    Kind::Choice(&["FP32", "FP16"]),
    "The element type.",
)
.default("FP32")];
