//! The keys that many layer types share.

use crate::config::{Connection, Kind, Word, keys};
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

keys! { pub COMMON:
    /// The layer's type.
    r#type: Option<Word> = Text;
    /// No effect: the section names the layer.
    name: Option<Word> = Text;
    /// What it reads. Left out, the layer above it.
    input_layers: Vec<Connection> = List(&Connection);
    /// Without input_layers, makes it an input of the model. With them, the shapes to check.
    input_shape: Vec<[usize; 3]> = List(&Shape);
    /// Applied to the first output.
    activation: Word = super::activation::KIND, default("none");
    /// Flatten the first output, after the activation.
    flatten: bool = Bool, default("false");
    /// Apply the layer to each row of a 1:T:W input.
    distribute: bool = Bool, default("false");
    /// False freezes the weights.
    trainable: bool = Bool, default("true");
    /// Train only these kinds of weight. A layer's own value beats the one in [Model].
    train_only: Vec<Word> = List(&Choice(&["biases", "norms", "adapters", "all"])), added;
    /// Multiplies the learning rate for its weights.
    learning_rate_factor: f32 = NonNegative, default("1"), added;
    /// Use the weights of this layer. A fully_connected can take an embedding's, transposed.
    shared_from: Option<Word> = Text;
    /// The largest joint norm of the gradients of all layers that set it; 0 is off.
    clip_grad_by_norm: Option<f32> = NonNegative;
    /// The module that holds this layer's tensors in a PyTorch file, if that is not the layer's name.
    prefix: Option<Word> = Text, added;
    /// How its weights are stored. Quantized weights are frozen.
    weight_dtype: Option<Word> = Choice(&TENSOR_TYPES);
    /// How many scales an integer weight has.
    weight_scales: Word = Choice(&["per_channel", "per_tensor"]), default("per_channel"), added;
    /// False stores its weights in the model's activation type.
    packed: bool = Bool, default("true");
    /// The model's first loss scale, if [Model] gives none.
    loss_scale: Option<f32> = AboveZero;
    /// gpu on any layer moves the whole model there.
    engine: Word = Choice(&["cpu", "gpu"]), default("cpu");
}

keys! { pub PRINT:
    /// No effect.
    print: Option<bool> = Bool;
}

keys! { pub WEIGHTS:
    /// The weights' first values.
    weight_initializer: Word = INITIALIZER, default("xavier_uniform");
    /// The biases' first values.
    bias_initializer: Word = INITIALIZER, default("zeros");
    /// l2norm adds k/2 times each weight's squared norm to the loss.
    weight_regularizer: Word = Choice(&["none", "l2norm"]), default("none");
    /// That k.
    weight_regularizer_constant: f32 = NonNegative, default("1");
    /// Adds this times the weight to its gradient.
    weight_decay: f32 = NonNegative, default("0");
    /// Adds this times the bias to its gradient.
    bias_decay: f32 = NonNegative, default("0");
    /// Leave out the biases.
    disable_bias: bool = Bool, default("false");
    use PRINT.print.property;
}

keys! { pub DROPOUT:
    /// In training, the share of values set to 0; the rest are scaled up to make up for it.
    dropout_rate: f32 = Probability, default("0");
}

keys! { pub TENSOR_DTYPE:
    /// The element type.
    tensor_dtype: Word = Choice(&["FP32", "FP16"]), default("FP32");
}

// Those of [Model] that formulas read.
keys! { pub OF_MODEL:
    /// Samples per step.
    batch_size: usize = Positive, default("1");
    /// How much each class counts in training: balanced, or a number per class.
    class_weights: Option<Word> = Text, added;
    /// The CPU that a .bin file's Q4_0 blocks are arranged for.
    bin_cpu: Word = Choice(&["x86_64", "arm"]), default("x86_64"), added;
}
