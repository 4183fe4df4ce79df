//! Declaring a weight: how a layer's keys decide its type, and whether and how it trains.

use std::collections::HashMap;

use anyhow::Result;

use super::Context;
use super::keys::{COMMON, OF_MODEL, WEIGHTS};
use super::rounding::{PRODUCTS, round_weight};
use crate::config::{Key, Word};
use crate::diagnostic::{Diagnostic, Span};
use crate::ir::Id;
use crate::weights::{Initializer, Role, TensorType, WeightSpec};

/// The weights so far. A weight's index is its place in `specs`.
#[derive(Default)]
pub struct Declared {
    pub specs: Vec<WeightSpec>,
    index_of: HashMap<String, usize>,
    /// Where each was first declared. Empty if the list came complete.
    origins: Vec<Span>,
    /// One entry per declaration, in order.
    pub uses: Vec<usize>,
}

impl Declared {
    /// The complete list, as an earlier lowering found it.
    pub fn complete(specs: &[WeightSpec]) -> Self {
        let names = specs.iter().map(|spec| spec.name.clone());
        Self {
            specs: specs.to_vec(),
            index_of: names.zip(0..).collect(),
            ..Self::default()
        }
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.index_of.contains_key(name)
    }

    fn add(&mut self, spec: WeightSpec, cause: &Span) -> Result<usize, Diagnostic> {
        let Some(&index) = self.index_of.get(&spec.name) else {
            self.index_of.insert(spec.name.clone(), self.specs.len());
            self.origins.push(cause.clone());
            self.specs.push(spec);
            return Ok(self.specs.len() - 1);
        };
        let first = &mut self.specs[index];
        let origin = self.origins.get(index);
        let difference = if first.shape != spec.shape {
            format!(
                "is {:?} in one layer and {:?} in another",
                first.file.shape, spec.file.shape
            )
        } else if origin.is_none() {
            return Ok(index);
        } else if first.initializer != spec.initializer {
            "has two different initializers".to_owned()
        } else if first.dtype != spec.dtype {
            format!(
                "is {} in one layer and {} in another",
                first.dtype, spec.dtype
            )
        } else if first.trainable != spec.trainable {
            "is trained by one layer and frozen by another".to_owned()
        } else {
            // The update happens once, so a key that any of its users sets holds for the weight.
            first.update.l2 = first.update.l2.max(spec.update.l2);
            first.update.decay = first.update.decay.max(spec.update.decay);
            first.update.clip = first.update.clip.or(spec.update.clip);
            if first.update.rate_factor == 1.0 {
                first.update.rate_factor = spec.update.rate_factor;
            }
            return Ok(index);
        };
        let error = Diagnostic::new(
            cause,
            format!("the shared weight `{}` {difference}", spec.name),
        );
        Err(match origin {
            Some(origin) if origin != cause => error.related(origin, "also used here"),
            _ => error,
        })
    }
}

impl Context<'_> {
    pub fn initializer(&self, key: &Key<Word>) -> Initializer {
        Initializer::from_name(self.keys.get(key)).expect("the key's choices are the initializers")
    }

    /// A weight with the initializer, regularizer and decay that the weight keys give.
    pub fn weight_spec(&self, name: &str, shape: &[usize], role: Role) -> WeightSpec {
        let mut spec = WeightSpec::new(
            name,
            shape,
            role,
            self.initializer(WEIGHTS.weight_initializer),
        );
        if self.keys.get(WEIGHTS.weight_regularizer) == "l2norm" {
            spec.update.l2 = self.keys.get(WEIGHTS.weight_regularizer_constant);
        }
        spec.update.decay = self.keys.get(WEIGHTS.weight_decay);
        spec
    }

    pub fn bias_spec(&self, name: &str, size: usize) -> WeightSpec {
        let mut spec = WeightSpec::new(
            name,
            &[size],
            Role::Bias,
            self.initializer(WEIGHTS.bias_initializer),
        );
        spec.update.decay = self.keys.get(WEIGHTS.bias_decay);
        spec
    }

    pub fn kernel(&mut self, name: &str, shape: &[usize]) -> Result<Id> {
        self.declare(self.weight_spec(name, shape, Role::Kernel))
    }

    /// `None` under `disable_bias`.
    pub fn bias(&mut self, name: &str, size: usize) -> Result<Option<Id>> {
        let wanted = !self.keys.get(WEIGHTS.disable_bias);
        wanted
            .then(|| self.declare(self.bias_spec(name, size)))
            .transpose()
    }

    /// A bias that NNTrainer's weight files hold even under `disable_bias`.
    pub fn fixed_bias(&mut self, name: &str, size: usize) -> Result<Id> {
        let known = self.effects.weights.specs.len();
        let bias = self.declare(self.bias_spec(name, size))?;
        if self.keys.get(WEIGHTS.disable_bias) && self.effects.weights.specs.len() > known {
            let (line, kind) = (
                self.keys.span_of(WEIGHTS.disable_bias),
                self.layer.kind.name,
            );
            tracing::warn!("{line}: {kind} keeps its bias, as NNTrainer's weight files hold one");
        }
        Ok(bias)
    }

    /// Adds the layer's name and keys to `spec`, and gives the weight's value.
    pub fn declare(&mut self, spec: WeightSpec) -> Result<Id> {
        Ok(self.declare_indexed(spec)?.1)
    }

    /// As `declare`, with the index that `Effects::updates` takes.
    pub fn declare_indexed(&mut self, mut spec: WeightSpec) -> Result<(usize, Id)> {
        crate::ir::element_count(&spec.shape)?;
        if let Some(dtype) = self.stored_type(&spec)? {
            spec.dtype = dtype;
        }
        spec.bin.moments &= self.keys.get(COMMON.trainable) && !spec.dtype.is_quantized();
        spec.trainable &= self.trains(&spec) && !spec.dtype.is_quantized();
        let clip = self.model.keys.get(COMMON.clip_grad_by_norm);
        spec.update.clip = clip
            .or(self.keys.get(COMMON.clip_grad_by_norm))
            .filter(|&norm| norm > 1e-6);
        spec.update.rate_factor = self.keys.get(COMMON.learning_rate_factor);
        spec.per_channel = self.keys.get(COMMON.weight_scales) == "per_channel";
        spec.bin.for_arm = self.model.keys.get(OF_MODEL.bin_cpu) == "arm";
        spec.pretrained.prefix = self.keys.get(COMMON.prefix).map(str::to_owned);
        spec.pretrained.layer_type = self.layer.kind.name.to_owned();
        spec.name = format!("{}/{}", self.layer.owner(), spec.name);

        let (shape, l2) = (
            spec.shape.clone(),
            if spec.trainable { spec.update.l2 } else { 0.0 },
        );
        let is_rounded = self.model.rounds
            && spec.role == Role::Kernel
            && spec.dtype == TensorType::Fp32
            && PRODUCTS.contains(&self.layer.kind.name);
        let index = self
            .effects
            .weights
            .add(spec, self.keys.span_of(COMMON.shared_from))?;
        self.effects.weights.uses.push(index);
        let id = self.ops.param(index, &shape)?;
        if l2 > 0.0 {
            *self.effects.penalties.entry(id).or_default() += l2;
        }
        Ok((
            index,
            if is_rounded {
                round_weight(self, id)?
            } else {
                id
            },
        ))
    }

    /// Whether `trainable` and `train_only` let this weight change.
    pub fn trains(&self, spec: &WeightSpec) -> bool {
        let own = self.keys.is_set(COMMON.train_only);
        let kinds: Vec<&str> = if own { self.keys } else { self.model.keys }.get(COMMON.train_only);
        let chosen = |kind: &&str| match *kind {
            "biases" => spec.role == Role::Bias || spec.name == "beta",
            "norms" => spec.role == Role::Norm,
            "adapters" => spec.role == Role::Adapter,
            _ => true,
        };
        self.keys.get(COMMON.trainable) && (kinds.is_empty() || kinds.iter().any(chosen))
    }

    /// The type that the layer or the model asks for, as far as this weight can take it.
    fn stored_type(&self, spec: &WeightSpec) -> Result<Option<TensorType>> {
        let kind = self.layer.kind;
        let float = self.model.activation_type;
        let written = self
            .keys
            .get(COMMON.weight_dtype)
            .and_then(TensorType::from_name);
        let wanted = match written {
            _ if matches!(kind.name, "fully_connected" | "gated_mlp")
                && spec.role == Role::Bias =>
            {
                float
            }
            Some(dtype) => dtype,
            None if !kind.follows_model_type => return Ok(None),
            None if self.keys.get(COMMON.packed) => self.model.weight_type,
            None => float,
        };
        let mut possible = spec.possible_types();
        possible.retain(|dtype| kind.quantizable || !dtype.is_quantized());
        if possible.contains(&wanted) {
            return Ok(Some(wanted));
        }
        if written.is_none() || !matches!(spec.role, Role::Kernel | Role::Table) {
            return Ok(Some(float));
        }
        let reason = match kind.quantizable {
            true => format!(
                "does not divide into the blocks of {} that {wanted} needs",
                wanted.block_length()
            ),
            false => format!("cannot be {wanted}"),
        };
        let names: Vec<_> = possible.iter().map(|dtype| dtype.name()).collect();
        let message = format!(
            "`{}` of this {} layer, {:?}, {reason}",
            spec.name, kind.name, spec.file.shape
        );
        let error = self.keys.error(COMMON.weight_dtype, message);
        Err(error.help(format!("it can be {}", names.join(", "))).into())
    }

    /// Refuses a `weight_dtype` that none of the weights declared since `first_use` has taken.
    pub fn check_weight_type(&self, first_use: usize) -> Result<()> {
        let Declared {
            specs,
            uses,
            origins,
            ..
        } = &self.effects.weights;
        let used = &uses[first_use..];
        let written = self.keys.get(COMMON.weight_dtype).unwrap_or("FP32");
        // A list that came complete has been checked.
        if written == "FP32"
            || origins.len() < specs.len()
            || used
                .iter()
                .any(|&index| specs[index].dtype.name() == written)
        {
            return Ok(());
        }
        let kind = self.layer.kind.name;
        Err(self.error(
            COMMON.weight_dtype,
            match used {
                [] => format!("a {kind} layer has no weights to store as {written}"),
                _ => format!(
                    "the weights of a {kind} layer cannot be {written}; they can be FP32 or FP16"
                ),
            },
        ))
    }
}
