//! A folder's tokenizer, checked against its model.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::Folder;
use super::codec::Codec;
use super::folder::parse_json;
use crate::diagnostic::Input;
use crate::weights::file_digest;

const FILE: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const MARKS: [&str; 7] = [
    "bos_token",
    "eos_token",
    "unk_token",
    "sep_token",
    "pad_token",
    "cls_token",
    "mask_token",
];

pub struct Tokenizer {
    pub codec: Codec,
    /// The text of each of `MARKS` that it has.
    pub marks: Map<String, Value>,
    /// By id, the tokens that are never split, and whether each is special.
    pub added: HashMap<u32, bool>,
    pub template: Option<String>,
    /// Of all that decides the ids.
    pub digest: String,
}

impl Tokenizer {
    /// `vocabulary` is the number of ids that the model takes.
    pub fn open(folder: &Folder, vocabulary: usize) -> Result<Self> {
        let (settings, older) = (
            folder.json(SETTINGS)?,
            folder.json("special_tokens_map.json")?,
        );
        let path = folder.path.join(FILE);
        ensure!(
            settings["auto_map"].is_null(),
            "`auto_map` in {} asks for remote code, which is never run",
            folder.path.join(SETTINGS).display()
        );
        let json = Self::json(folder)?;
        let codec =
            Codec::parse(&json).with_context(|| format!("cannot read {}", path.display()))?;
        let mark = |key: &str| {
            let value = [&settings[key], &older[key]]
                .into_iter()
                .find(|it| !it.is_null())?;
            Some((
                key.to_owned(),
                value.as_str().or(value["content"].as_str())?.into(),
            ))
        };
        let named = settings["chat_template"]
            .as_array()
            .and_then(|all| all.iter().find(|it| it["name"] == "default"));
        let written = named
            .map_or(&settings["chat_template"], |it| &it["template"])
            .as_str();
        let template = folder
            .text("chat_template.jinja")?
            .or(written.map(str::to_owned));
        let both = json + template.as_deref().unwrap_or_default();
        let tokenizer = Self {
            digest: file_digest(Input::in_memory(&path, both.as_bytes()))?,
            marks: MARKS.into_iter().filter_map(mark).collect(),
            added: codec.added().into_iter().collect(),
            codec,
            template,
        };
        let checked = tokenizer.check(&folder.config, vocabulary);
        checked.with_context(|| format!("{} is the tokenizer of another model", path.display()))?;
        Ok(tokenizer)
    }

    /// The text of its file. Older BERTs have only a list of pieces.
    fn json(folder: &Folder) -> Result<String> {
        match (folder.text(FILE)?, folder.text("vocab.txt")?) {
            (Some(json), _) => with_settings(json, folder),
            (None, Some(pieces)) => with_settings(
                word_pieces(&pieces, &folder.json("added_tokens.json")?)?,
                folder,
            ),
            (None, None) => bail!(
                "{} has no {FILE}; download it with the model",
                folder.path.display()
            ),
        }
    }

    pub fn file(folder: &Folder) -> Result<Value> {
        parse_json(Some(Self::json(folder)?), &folder.path.join(FILE))
    }

    pub fn mark(&self, name: &str) -> Option<u32> {
        self.codec.id_of(self.marks.get(name)?.as_str()?)
    }

    fn check(&self, config: &Value, vocabulary: usize) -> Result<()> {
        let size = self
            .codec
            .tokens()
            .iter()
            .map(|(_, id)| *id as usize + 1)
            .max()
            .unwrap_or(0);
        ensure!(
            size <= vocabulary,
            "it has {size} tokens, and the model has a vocabulary of {vocabulary}"
        );
        for (name, text) in &self.marks {
            ensure!(
                self.mark(name).is_some(),
                "it lacks {text}, the `{name}` of {SETTINGS}"
            );
        }
        // A table may have spare rows, but it has many only to reach a round size, and its marks are still the tokenizer's.
        ensure!(
            vocabulary - size < 1000 || vocabulary.is_multiple_of(8),
            "it has {size} tokens, and the model has a vocabulary of {vocabulary}"
        );
        let own = ["eos_token_id", "pad_token_id"]
            .into_iter()
            .find_map(|key| Some((key, config[key].as_u64()?)));
        if let Some((key, id)) = own.filter(|&(_, id)| {
            10 * size < 9 * vocabulary || (size..vocabulary).contains(&(id as usize))
        }) {
            ensure!(
                self.added.contains_key(&(id as u32)),
                "it has {size} tokens where the model has {vocabulary}, and the model's `{key}`, {id}, is no special token in it"
            );
        }
        Ok(())
    }
}

/// In `transformers`, these settings override the file, unless its class is the plain one.
fn with_settings(json: String, folder: &Folder) -> Result<String> {
    let settings = folder.json(SETTINGS)?;
    let adds_space = settings["add_prefix_space"] == true;
    let is_plain = ["PreTrainedTokenizerFast", "TokenizersBackend"]
        .iter()
        .any(|it| settings["tokenizer_class"] == *it);
    if is_plain || !adds_space && !json.contains("BertNormalizer") {
        return Ok(json);
    }
    let mut file = parse_json(Some(json), &folder.path.join(FILE))?;
    for (part, kind, key, setting) in [
        (
            "/normalizer",
            "BertNormalizer",
            "lowercase",
            "do_lower_case",
        ),
        (
            "/normalizer",
            "BertNormalizer",
            "strip_accents",
            "strip_accents",
        ),
        (
            "/normalizer",
            "BertNormalizer",
            "handle_chinese_chars",
            "tokenize_chinese_chars",
        ),
        (
            "/pre_tokenizer",
            "ByteLevel",
            "add_prefix_space",
            "add_prefix_space",
        ),
        (
            "/pre_tokenizer/pretokenizers/1",
            "ByteLevel",
            "add_prefix_space",
            "add_prefix_space",
        ),
    ] {
        if let Some((part, value)) = file
            .pointer_mut(part)
            .filter(|it| it["type"] == kind)
            .zip(settings[setting].as_bool())
        {
            part[key] = value.into();
        }
    }
    Ok(file.to_string())
}

/// `further` are the tokens that were added later, with their ids.
fn word_pieces(pieces: &str, further: &Value) -> Result<String> {
    let vocabulary = Map::from_iter(
        pieces
            .lines()
            .zip(0..)
            .map(|(piece, id)| (piece.to_owned(), json!(id))),
    );
    let id = |mark: &str| {
        vocabulary
            .get(mark)
            .with_context(|| format!("vocab.txt lacks {mark}"))
    };
    let token = |text: &str, id: &Value, special: bool| {
        json!({"id": id, "content": text, "special": special,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": !special})
    };
    let marks =
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"].map(|mark| Ok(token(mark, id(mark)?, true)));
    let further = further
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(text, _)| !vocabulary.contains_key(*text));
    let added = marks
        .into_iter()
        .chain(further.map(|(text, id)| Ok(token(text, id, false))))
        .collect::<Result<Vec<_>>>()?;
    let file = json!({
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "strip_accents": null,
            "handle_chinese_chars": true, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", id("[CLS]")?], "sep": ["[SEP]", id("[SEP]")?]},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocabulary},
    });
    Ok(file.to_string())
}
