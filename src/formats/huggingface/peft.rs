//! The settings of a PEFT adapter.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::folder::{parse_json, read_text};
use crate::weights::{PEFT_ROOT, PEFT_WEIGHTS, tensor_shapes};

pub const CONFIG: &str = "adapter_config.json";
/// Each changes what an adapter computes, unless it is false or empty.
const VARIANTS: [&str; 12] = [
    "use_dora",
    "use_rslora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "layer_replication",
    "trainable_token_indices",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
];

pub struct Lora {
    pub rank: usize,
    pub alpha: usize,
    /// The adapted modules: each by its name, or by the last parts of that.
    pub targets: Vec<String>,
}

pub fn is_target(module: &str, target: &str) -> bool {
    module
        .strip_suffix(target)
        .is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

impl Lora {
    pub fn read(folder: &Path) -> Result<Self> {
        let (path, weights) = (folder.join(CONFIG), folder.join(PEFT_WEIGHTS));
        let (config, shown) = (parse_json(read_text(&path)?, &path)?, path.display());
        ensure!(
            config.is_object(),
            "{} has no {CONFIG}, so it is no PEFT adapter",
            folder.display()
        );
        ensure!(
            weights.exists(),
            "{} has no {PEFT_WEIGHTS}; pickled weights are refused",
            folder.display()
        );
        ensure!(
            config["peft_type"] == "LORA",
            "`peft_type` in {shown} is {}, and only LORA can be read",
            config["peft_type"]
        );
        for key in VARIANTS {
            let is_off = [Value::Null, json!(false), json!({}), json!([])].contains(&config[key]);
            ensure!(
                is_off,
                "`{key}` in {shown} is not supported; only plain LoRA is"
            );
        }
        let start = config["init_lora_weights"].as_str().unwrap_or("gaussian");
        ensure!(
            ["gaussian", "eva", "orthogonal"].contains(&start),
            "`init_lora_weights` in {shown} is {start}, which changes the base too"
        );
        let whole = |key: &str| {
            let number = config[key]
                .as_f64()
                .filter(|it| *it >= 1.0 && it.fract() == 0.0);
            number
                .map(|it| it as usize)
                .with_context(|| format!("`{key}` in {shown} must be a whole number from 1"))
        };
        let tensors = tensor_shapes(&[weights])?;
        let modules = Vec::from_iter(
            tensors
                .keys()
                .filter_map(|it| it.strip_prefix(PEFT_ROOT)?.strip_suffix(".lora_A.weight")),
        );
        ensure!(
            !modules.is_empty(),
            "{} holds no LoRA pair of a dense layer",
            folder.display()
        );
        let is_all_there_is = ["layers_to_transform", "exclude_modules"]
            .iter()
            .all(|key| config[key].is_null());
        let targets = match config["target_modules"]
            .as_array()
            .filter(|_| is_all_there_is)
        {
            Some(listed) => Vec::from_iter(
                listed
                    .iter()
                    .filter_map(Value::as_str)
                    .filter(|it| modules.iter().any(|module| is_target(module, it))),
            ),
            None => modules,
        };
        let targets = BTreeSet::from_iter(targets)
            .into_iter()
            .map(str::to_owned)
            .collect();
        Ok(Self {
            rank: whole("r")?,
            alpha: whole("lora_alpha")?,
            targets,
        })
    }

    /// `whole` are the modules that were trained without a pair.
    pub fn config(
        &self,
        base: &str,
        task: Option<&str>,
        inputs_first: bool,
        whole: &BTreeSet<String>,
    ) -> Value {
        json!({
            "peft_type": "LORA",
            "base_model_name_or_path": base,
            "task_type": task,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": inputs_first,
            "target_modules": self.targets,
            "modules_to_save": (!whole.is_empty()).then_some(whole),
            "inference_mode": true,
        })
    }
}
