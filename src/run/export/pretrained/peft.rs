//! `--peft`: the LoRA pairs, and the modules that were trained whole.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::{Tuned, write_json};
use crate::formats::huggingface::peft::{CONFIG, Lora, is_target};
use crate::model::FACTS;
use crate::run::record::Metadata;
use crate::weights::{Foreign, PEFT_ROOT, PEFT_WEIGHTS, Role, Weight, save_tensors};

/// `metadata` goes with them, since PEFT has no place for classes.
pub fn write(
    folder: &Path,
    Tuned { base, family, .. }: Tuned,
    foreign: &Foreign,
    metadata: &Metadata,
) -> Result<()> {
    let module_of = |weight: &Weight| {
        foreign.name(weight).map(|name| {
            name.rsplit_once('.')
                .map_or(name.clone(), |(module, _)| module.to_owned())
        })
    };
    let (mut tensors, mut sizes, mut inputs_first) = (Vec::new(), BTreeSet::new(), false);
    let [mut adapted, mut whole, mut plain] = [const { BTreeSet::new() }; 3];
    for weight in foreign.weights() {
        let module = module_of(weight)?;
        if let Some(pair @ [a, _]) = foreign.pair(weight) {
            ensure!(
                weight.is_of_base,
                "`{module}` was trained both whole and by LoRA, which an adapter cannot hold; use --hf"
            );
            for (matrix, side) in pair.into_iter().zip(["A", "B"]) {
                tensors.push((
                    format!("{module}.lora_{side}.weight"),
                    foreign.tensor(matrix)?,
                ));
            }
            sizes.insert((a.spec.shape[1], a.spec.pretrained.lora_alpha));
            inputs_first |= weight.spec.pretrained.inputs_first;
            adapted.insert(module);
        } else if !weight.is_of_base {
            ensure!(
                matches!(weight.spec.role, Role::Kernel | Role::Bias | Role::Norm)
                    && !adapted.contains(&module),
                "`{}` was trained, which an adapter cannot hold; use --hf",
                weight.spec.name
            );
            whole.insert(module);
        } else if !adapted.contains(&module) {
            plain.insert(module);
        }
    }
    for weight in foreign.weights() {
        if whole.contains(&module_of(weight)?) {
            tensors.push((foreign.name(weight)?, foreign.tensor(weight)?));
        }
    }
    let (rank, alpha) = match Vec::from_iter(sizes)[..] {
        [only] => only,
        [] => bail!(
            "the model has no LoRA pairs, so it has no PEFT adapter; --hf writes the whole model"
        ),
        _ => bail!(
            "the LoRA pairs differ in `lora_rank` or `lora_alpha`, and an adapter takes one of each; use --hf"
        ),
    };
    // A last part stands for all modules that end in it, if they are all adapted.
    let short = |module: &String| {
        let last = module.rsplit('.').next().filter(|last| {
            !plain
                .iter()
                .chain(&whole)
                .any(|other| is_target(other, last))
        });
        last.unwrap_or(module).to_owned()
    };
    let targets = BTreeSet::from_iter(adapted.iter().map(short))
        .into_iter()
        .collect();
    // PEFT wraps a head as a whole, with all that is in it.
    let outermost = |module: &String| {
        module
            .split_once('.')
            .filter(|_| !module.starts_with(&base.weights.root))
            .map(|(head, _)| head.to_owned())
    };
    let is_headed = family.facts.get(FACTS.task).is_some();
    let whole = whole
        .iter()
        .map(|it| {
            outermost(it)
                .filter(|_| is_headed)
                .unwrap_or_else(|| it.clone())
        })
        .collect();
    let name = match base.folder.path.ends_with(&base.folder.name) {
        true => std::path::absolute(&base.folder.path)?
            .display()
            .to_string(),
        false => base.folder.name.clone(),
    };
    write_json(
        &folder.join(CONFIG),
        &Lora {
            rank,
            alpha,
            targets,
        }
        .config(&name, family.facts.get(FACTS.task), inputs_first, &whole),
    )?;
    let named = tensors.into_iter().map(|(name, mut tensor)| {
        tensor.name = format!("{PEFT_ROOT}{name}");
        tensor
    });
    let note = serde_json::to_string(&Metadata {
        recipe: None,
        ..metadata.clone()
    })?;
    save_tensors(&folder.join(PEFT_WEIGHTS), named.collect(), Some(&note))
}
