//! What a layer declares about one of its weights.

use std::collections::HashSet;

use super::{Initializer, TensorType};

#[derive(Clone, Debug, PartialEq)]
pub struct WeightSpec {
    /// `layer/weight`, with NNTrainer's name for the weight.
    pub name: String,
    /// The shape that the ops see.
    pub shape: Vec<usize>,
    pub role: Role,
    pub initializer: Initializer,
    /// Whether the optimizer updates it. Never true for a statistic or an encoded weight.
    pub trainable: bool,
    pub dtype: TensorType,
    /// Whether an integer type has a scale per channel, not one for the whole tensor.
    pub per_channel: bool,
    /// The folder of a file that holds it in place of memory.
    pub streams_from: Option<std::sync::Arc<std::path::Path>>,
    pub update: Update,
    pub file: InFile,
    pub bin: InBin,
    pub pretrained: InPretrained,
}

/// For the graph of a training step.
#[derive(Clone, Debug, PartialEq)]
pub struct Update {
    pub l2: f32,
    pub decay: f32,
    pub clip: Option<f32>,
    pub rate_factor: f32,
}

/// For every weight file.
#[derive(Clone, Debug, PartialEq)]
pub struct InFile {
    /// The values are transposed so that their axis `i` is axis `axes[i]` of the weight.
    pub axes: Vec<usize>,
    /// Any reshape of that transpose. It also gives the fans.
    pub shape: Vec<usize>,
}

/// For NNTrainer's `.bin`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InBin {
    /// The weights are sorted by this; ties keep their order.
    pub position: usize,
    /// Whether Adam's state has moments for it.
    pub moments: bool,
    /// Whether Q4_0 blocks are interleaved for Arm, not for x86-64.
    pub for_arm: bool,
}

/// For finding it in a file of another model.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct InPretrained {
    /// The `type` of its layer, which decides how PyTorch names and lays out the tensor.
    pub layer_type: String,
    /// The module that holds it, if that is not the layer's name.
    pub prefix: Option<String>,
    /// No other layer with weights reads its layer, so the file may have another size.
    pub in_head: bool,
    /// The file's matrix has a row for each input, unlike most of PyTorch's.
    pub inputs_first: bool,
    /// Of an adapter: its pair is scaled by this over its rank.
    pub lora_alpha: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A dense matrix or a filter: the last axis counts outputs, and the others are summed over.
    Kernel,
    /// An embedding, which is read a row at a time.
    Table,
    Bias,
    /// The gamma or beta of a normalization.
    Norm,
    /// One of LoRA's two matrices.
    Adapter,
    /// Changed by the forward pass and not by the optimizer.
    Statistic,
    Other,
}

impl WeightSpec {
    /// A float weight that files hold in the order of `shape`, trainable unless it is a statistic.
    pub fn new(
        name: impl Into<String>,
        shape: &[usize],
        role: Role,
        initializer: Initializer,
    ) -> Self {
        let trainable = role != Role::Statistic;
        Self {
            name: name.into(),
            shape: shape.to_vec(),

            role,
            initializer,
            trainable,
            dtype: TensorType::Fp32,
            per_channel: true,
            streams_from: None,
            update: Update {
                l2: 0.0,
                decay: 0.0,
                clip: None,
                rate_factor: 1.0,
            },
            file: InFile {
                axes: (0..shape.len()).collect(),
                shape: shape.to_vec(),
            },
            bin: InBin {
                moments: trainable,
                ..InBin::default()
            },
            pretrained: InPretrained::default(),
        }
    }

    /// Sets the shape in a file to match.
    pub fn with_file_axes(mut self, axes: &[usize]) -> Self {
        self.file.shape = axes.iter().map(|&axis| self.shape[axis]).collect();
        self.file.axes = axes.to_vec();
        self
    }

    /// The layer's name and the weight's own.
    pub fn name_parts(&self) -> (&str, &str) {
        self.name.rsplit_once('/').unwrap_or(("", &self.name))
    }

    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// The weight as a matrix: the product of the leading axes, and the last axis.
    pub fn matrix_shape(&self) -> [usize; 2] {
        match self.shape.split_last() {
            Some((&columns, leading)) => [leading.iter().product(), columns],
            None => [1, 1],
        }
    }

    /// Whether the store holds it as `Values::Encoded`. Any other FP16 weight is held as its float
    /// master copy.
    pub fn is_encoded(&self) -> bool {
        self.dtype != TensorType::Fp32 && !self.trainable && self.is_matrix()
    }

    /// The memory that its values take in the store, without optimizer state.
    pub fn stored_bytes(&self) -> u64 {
        if self.is_encoded() {
            super::Encoded::bytes_for(self)
        } else {
            4 * self.size() as u64
        }
    }

    /// The types that this weight can take.
    pub fn possible_types(&self) -> Vec<TensorType> {
        let [rows, columns] = self.matrix_shape();
        let blocked_length = if self.role == Role::Table {
            columns
        } else {
            rows
        };
        let fits = |dtype: &TensorType| {
            !dtype.is_quantized() || self.is_matrix() && blocked_length % dtype.block_length() == 0
        };
        TensorType::ALL.into_iter().filter(fits).collect()
    }

    fn is_matrix(&self) -> bool {
        matches!(self.role, Role::Kernel | Role::Table)
    }
}

/// The trainable weights, and the statistics of the layers that are not frozen.
pub fn changing_weights<'a>(
    specs: impl Iterator<Item = &'a WeightSpec> + Clone,
) -> HashSet<&'a str> {
    let frozen = specs
        .clone()
        .filter(|spec| !spec.trainable && spec.role != Role::Statistic);
    let frozen_layers: HashSet<_> = frozen.map(|spec| spec.name_parts().0).collect();
    let changes = |spec: &&WeightSpec| {
        spec.trainable
            || spec.role == Role::Statistic && !frozen_layers.contains(spec.name_parts().0)
    };
    specs.filter(changes).map(|spec| &*spec.name).collect()
}
