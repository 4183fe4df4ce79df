//! A tokenizer as llama.cpp's settings. It has each way of splitting text built in, under a name.

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::Setting::{self, Flag, List, Number, Signed, Text, Whole};
use crate::formats::huggingface::Chat;

/// llama.cpp's kinds of token.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// Llama 3 and Qwen split alike, but for how many digits stay together.
fn words_and_digits(digits: &str) -> String {
    format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
}

/// llama.cpp's name for what comes before a byte-level BPE.
fn splitting(file: &Value) -> Result<&'static str> {
    let first = &file["pre_tokenizer"];
    let steps = first["pretokenizers"]
        .as_array()
        .map_or(std::slice::from_ref(first), Vec::as_slice);
    let is_bytes = |step: &Value, splits: bool| {
        step["type"] == "ByteLevel"
            && (step["use_regex"] != false) == splits
            && step["add_prefix_space"] != true
    };
    Ok(match steps {
        [bytes] if is_bytes(bytes, true) => "gpt-2",
        [digits, bytes] if digits["individual_digits"] == true && is_bytes(bytes, true) => "smollm",
        [split, bytes]
            if split["pattern"]["Regex"] == words_and_digits("") && is_bytes(bytes, false) =>
        {
            "qwen2"
        }
        [split, bytes]
            if split["pattern"]["Regex"] == words_and_digits("{1,3}") && is_bytes(bytes, false) =>
        {
            "llama-bpe"
        }
        _ => bail!(
            "llama.cpp has no equal of the `pre_tokenizer` in tokenizer.json, and would give other ids"
        ),
    })
}

/// `file` is its `tokenizer.json`, and `vocabulary` the number of the model's ids.
pub fn describe_tokenizer(
    chat: &Chat,
    file: &Value,
    vocabulary: usize,
) -> Result<Vec<(String, Setting)>> {
    let (tokenizer, model) = (&chat.tokenizer, &file["model"]);
    ensure!(
        model["merges"].is_array(),
        "only a BPE tokenizer can be written to GGUF, and this is a {}",
        model["type"]
    );
    let merge = |it: &Value| match (it[0].as_str(), it[1].as_str()) {
        (Some(left), Some(right)) => format!("{left} {right}"),
        _ => it.as_str().unwrap_or_default().to_owned(),
    };
    let merges = Vec::from_iter(model["merges"].as_array().into_iter().flatten().map(merge));
    let has_bytes = model["byte_fallback"] == true;

    let mut tokens = Vec::from_iter((0..vocabulary).map(|id| (format!("[PAD{id}]"), UNUSED)));
    for (text, id) in tokenizer.codec.tokens() {
        let kind = match tokenizer.added.get(&id) {
            _ if has_bytes && Some(id) == tokenizer.mark("unk_token") => UNKNOWN,
            _ if has_bytes && text.len() == 6 && text.starts_with("<0x") => BYTE,
            Some(true) => CONTROL,
            Some(false) => USER_DEFINED,
            None => NORMAL,
        };
        tokens[id as usize] = (text, kind);
    }
    let start = tokenizer.codec.encode("", true, None)?.first().copied();
    let mut settings = vec![
        (
            "tokens",
            List(tokens.iter().map(|(text, _)| Text(text.clone())).collect()),
        ),
        (
            "token_type",
            List(tokens.iter().map(|&(_, kind)| Signed(kind)).collect()),
        ),
        (
            "bos_token_id",
            Whole(start.or(tokenizer.mark("bos_token")).unwrap_or(chat.end)),
        ),
        ("eos_token_id", Whole(chat.end)),
        ("eot_token_id", Whole(chat.end_of_turn)),
        ("add_bos_token", Flag(start.is_some())),
        ("add_eos_token", Flag(false)),
    ];
    if has_bytes {
        // It merges the pair whose result has the best score, so the scores keep the order of the merges.
        let ranks: HashMap<_, _> = merges
            .iter()
            .map(|it| it.replacen(' ', "", 1))
            .zip(0..merges.len())
            .rev()
            .collect();
        let score =
            |(text, _): &(String, i32)| Number(-(*ranks.get(text).unwrap_or(&merges.len()) as f32));
        let first_piece = tokenizer
            .codec
            .encode("a", false, None)?
            .first()
            .map(|&id| &tokens[id as usize].0);
        settings.extend([
            ("model", Text("llama".to_owned())),
            ("scores", List(tokens.iter().map(score).collect())),
            (
                "add_space_prefix",
                Flag(first_piece.is_some_and(|it| it.starts_with('▁'))),
            ),
        ]);
    } else {
        settings.extend([
            ("model", Text("gpt2".to_owned())),
            ("pre", Text(splitting(file)?.to_owned())),
            ("merges", List(merges.into_iter().map(Text).collect())),
        ]);
    }
    Ok(settings
        .into_iter()
        .map(|(key, value)| (format!("tokenizer.ggml.{key}"), value))
        .collect())
}
