//! Every layer type as its keys and a formula over ops; also losses, optimizers and schedules.

mod activation;
mod arithmetic;
mod attention;
mod backbone_tflite;
mod catalog;
mod centroid;
mod context;
mod convolution;
mod dense;
mod keys;
mod log_mel;
mod loss;
mod mol_attention;
mod normalization;
mod optimizer;
mod padding;
mod pooling;
mod preprocess;
mod recurrent;
mod recurrent_cell;
mod routing;
mod schedule;
mod shape;
mod source;
mod tensor;
mod variant;
mod weight;

pub use catalog::{LayerType, TYPES, find_type};
pub use context::{Context, Effects, Layer, Mode, ModelOptions};
pub use dense::LORA;
pub use keys::{
    COMMON_KEYS, INPUT_LAYERS, INPUT_SHAPE, PREFIX, RATE_FACTOR, TRAIN_ONLY, TRAINABLE, WEIGHT_KEYS,
};
pub use loss::{ClassWeights, Loss};
pub use optimizer::{OPTIMIZERS, Optimizer};
pub use recurrent::{MAX_TIMESTEP, TIMESTEP};
pub use schedule::SCHEDULES;
pub use tensor::{Order, Shape, Tensor, spell};
pub use weight::Declared;
