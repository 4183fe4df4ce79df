//! `--hf`: the base's folder with the tuned weights in it.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::{Map, json};
use wildmatch::WildMatch;

use super::{Tuned, write_json, write_text};
use crate::formats::huggingface::CONFIG;
use crate::model::{FACTS, FAMILY, Family};
use crate::run::generate::{chat_of, takes_chats};
use crate::weights::{Foreign, WHOLE_MODEL, save_tensors};

/// Of the tokenizer, the preparation of pictures, and sentence-transformers.
pub const COPIED: [&str; 14] = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "generation_config.json",
    "preprocessor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
];

pub fn write(
    folder: &Path,
    Tuned {
        model,
        base,
        family,
        fitted,
    }: Tuned,
    foreign: &Foreign,
) -> Result<()> {
    let mut tensors = foreign
        .weights()
        .map(|weight| foreign.tensor(weight))
        .collect::<Result<Vec<_>>>()?;
    let (kept, root) = (family.facts.get(FACTS.keep), &base.weights.root);
    let has_root = tensors.iter().any(|it| it.name.starts_with(root));
    for name in foreign
        .base_names()
        .iter()
        .filter(|name| kept.iter().any(|it| WildMatch::new(it).matches(name)))
    {
        let mut tensor = foreign.unchanged(name)?;
        tensor.name.insert_str(0, if has_root { root } else { "" });
        tensors.push(tensor);
    }
    save_tensors(&folder.join(WHOLE_MODEL), tensors, None)?;

    let mut config = base.folder.config.as_object().cloned().unwrap_or_default();
    let mut replace = |key: &str, value| config.get_mut(key).map(|old| *old = value);
    replace("dtype", json!("float32"));
    replace("torch_dtype", json!("float32"));
    if let Some(classes) = model
        .labels
        .first()
        .and_then(|label| fitted.classes(&label.port.name))
    {
        for key in ["num_classes", "num_labels", "_num_labels"] {
            replace(key, json!(classes.len()));
        }
        replace("problem_type", json!("single_label_classification"));
        let numbered = classes.iter().enumerate();
        let names = Map::from_iter(
            numbered
                .clone()
                .map(|(id, name)| (id.to_string(), json!(name))),
        );
        let ids = Map::from_iter(numbered.map(|(id, name)| (name.clone(), json!(id))));
        match config.contains_key("pretrained_cfg") {
            true => config.extend([("label_names".to_owned(), json!(classes))]),
            false => config.extend([
                ("id2label".to_owned(), names.into()),
                ("label2id".to_owned(), ids.into()),
            ]),
        }
    }
    config.extend(
        family
            .facts
            .get(FACTS.architecture)
            .map(|it| ("architectures".to_owned(), json!([it]))),
    );

    config.extend(
        family
            .keys
            .get(FAMILY.pooling)
            .map(|it| (Family::POOLING.to_owned(), json!(it))),
    );
    write_json(&folder.join(CONFIG), &config.into())?;

    for name in COPIED {
        if let Some(text) = base.folder.text(name)? {
            fs::create_dir_all(folder.join(name).with_file_name(""))?;
            write_text(&folder.join(name), &text)?;
        }
    }
    if model.language_model().is_ok() {
        let chat = chat_of(model, fitted)?;
        if chat.tokenizer.template.is_none() && takes_chats(&chat, fitted) {
            write_text(&folder.join("chat_template.jinja"), &chat.template_text)?;
        }
    }
    Ok(())
}
