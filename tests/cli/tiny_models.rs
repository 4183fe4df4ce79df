//! Hugging Face folders with small random models, and some text for them.

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};

use crate::{Project, words};

const WIDTH: usize = 32;
const WORDS: &str = "[PAD] [UNK] [CLS] [SEP] [MASK] <end> user assistant system is the sky sea grass leaf blue green what colour ? : . very";
pub const END: u64 = 5;
pub const VOCABULARY: usize = 24;

/// Checkpoints of these are kept as tests, so the values must never change.
pub fn tensor_file(tensors: &[(String, Vec<usize>)]) -> Vec<u8> {
    let bytes = tensors.iter().map(|(name, shape)| {
        let centre = f32::from(name.ends_with("orm.weight"));
        let value = |index: usize| {
            centre
                + (xxhash_rust::xxh3::xxh3_64(format!("{name}{index}").as_bytes()) % 1024) as f32
                    / 2048.0
                - 0.25
        };
        Vec::from_iter(
            (0..shape.iter().product())
                .map(value)
                .flat_map(f32::to_le_bytes),
        )
    });
    let bytes = Vec::from_iter(bytes);
    let views = tensors.iter().zip(&bytes).map(|((name, shape), bytes)| {
        (
            name,
            TensorView::new(Dtype::F32, shape.clone(), bytes).unwrap(),
        )
    });
    safetensors::serialize(views, None).unwrap()
}

pub fn tokenizer(more_words: usize) -> Value {
    let all = words(WORDS)
        .into_iter()
        .map(str::to_owned)
        .chain((0..more_words).map(|it| format!("word{it}")));
    let vocabulary = Map::from_iter(all.zip(0..).map(|(word, id)| (word, json!(id))));
    let special = |(word, id): (&String, &Value)| json!({"id": id, "content": word, "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter(vocabulary.iter().take(6).map(special)),
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": false},
        "model": {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": vocabulary},
    })
}

pub fn edit_json(project: &Project, name: &str, key: &str, value: Value) {
    let mut file: Value = serde_json::from_slice(&project.read(name)).unwrap();
    file[key] = value;
    project.write(name, file.to_string());
}

/// Questions of many lengths, each with its colour.
pub fn questions() -> Vec<(String, &'static str)> {
    let things = [
        ("sky", "blue"),
        ("grass", "green"),
        ("sea", "blue"),
        ("leaf", "green"),
    ];
    let question = |index: usize| {
        let (thing, colour) = things[index % 4];
        (
            format!(
                "what colour is the {}{thing} ?",
                "very ".repeat(index / 4 * (index % 3))
            ),
            colour,
        )
    };
    (0..48).map(question).collect()
}

pub fn json_lines_of(record: impl Fn(&str, &str) -> Value) -> String {
    String::from_iter(
        questions()
            .iter()
            .map(|(question, colour)| format!("{}\n", record(question, colour))),
    )
}

/// A Llama of two shards in `base/`, and `chats.jsonl`.
pub fn decoder() -> Project {
    let project = Project::new();
    let mut layer = Vec::new();
    for (module, shape) in [
        ("self_attn.q_proj", &[WIDTH, WIDTH][..]),
        ("self_attn.k_proj", &[WIDTH / 2, WIDTH]),
        ("self_attn.v_proj", &[WIDTH / 2, WIDTH]),
        ("self_attn.o_proj", &[WIDTH, WIDTH]),
        ("mlp.gate_proj", &[WIDTH, WIDTH]),
        ("mlp.up_proj", &[WIDTH, WIDTH]),
        ("mlp.down_proj", &[WIDTH, WIDTH]),
        ("input_layernorm", &[WIDTH]),
        ("post_attention_layernorm", &[WIDTH]),
    ] {
        layer.push((format!("model.layers.0.{module}.weight"), shape.to_vec()));
    }
    let ends = vec![
        (
            "model.embed_tokens.weight".to_owned(),
            vec![VOCABULARY, WIDTH],
        ),
        ("model.norm.weight".to_owned(), vec![WIDTH]),
    ];
    let mut places = Map::new();
    for (file, tensors) in [("first.safetensors", ends), ("second.safetensors", layer)] {
        project.write(&format!("base/{file}"), tensor_file(&tensors));
        places.extend(tensors.into_iter().map(|(name, _)| (name, json!(file))));
    }
    let template = "{% for it in messages %}{{ it.role }} : {{ it.content }} <end> {% endfor %}{{ 'assistant : ' if add_generation_prompt }}";
    let config = json!({"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": true,
        "max_position_embeddings": 400, "eos_token_id": END});
    for (name, file) in [
        (
            "model.safetensors.index.json",
            json!({"weight_map": places}),
        ),
        ("config.json", config),
        ("tokenizer.json", tokenizer(0)),
        (
            "tokenizer_config.json",
            json!({"eos_token": "<end>", "chat_template": template}),
        ),
    ] {
        project.write(&format!("base/{name}"), file.to_string());
    }
    project.write(
        "chats.jsonl",
        json_lines_of(|question, colour| json!({"prompt": question, "completion": colour})),
    );
    project
}

/// A sentence encoder in `base/`, and `texts.csv`.
pub fn encoder() -> Project {
    let project = Project::new();
    let mut tensors = Vec::new();
    for (table, rows) in [("word", VOCABULARY), ("position", 64), ("token_type", 2)] {
        tensors.push((
            format!("embeddings.{table}_embeddings.weight"),
            vec![rows, WIDTH],
        ));
    }
    let of_layer = "attention.self.query attention.self.key attention.self.value attention.output.dense intermediate.dense output.dense \
        attention.output.LayerNorm output.LayerNorm";
    for module in words(of_layer)
        .iter()
        .map(|it| format!("encoder.layer.0.{it}"))
        .chain(["embeddings.LayerNorm".to_owned()])
    {
        tensors.push((
            format!("{module}.weight"),
            vec![WIDTH; if module.ends_with("Norm") { 1 } else { 2 }],
        ));
        tensors.push((format!("{module}.bias"), vec![WIDTH]));
    }
    project.write("base/model.safetensors", tensor_file(&tensors));
    project.write("base/vocab.txt", words(WORDS).join("\n"));
    let config = json!({"model_type": "bert", "vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 4, "max_position_embeddings": 64});
    for (name, file) in [
        ("config.json", config),
        (
            "modules.json",
            json!([{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]),
        ),
        (
            "1_Pooling/config.json",
            json!({"pooling_mode_cls_token": false, "pooling_mode_mean_tokens": true}),
        ),
    ] {
        project.write(&format!("base/{name}"), file.to_string());
    }
    let rows = questions()
        .into_iter()
        .map(|(question, colour)| format!("{question},{colour}\n"));
    project.write(
        "texts.csv",
        format!("text,label\n{}", String::from_iter(rows)),
    );
    project
}

/// The decoder with a model file that learns its chats in a few steps.
pub fn chatting() -> Project {
    let project = decoder();
    project.ok(&words("init chats.jsonl --from base"));
    let ini = project
        .read_text("model.ini")
        .replace("max_learning_rate = 0.0001", "max_learning_rate = 0.005");
    project.write("model.ini", ini);
    project
}

/// Of the run in `out`, after these options.
pub fn losses(project: &Project, out: &str, options: &str) -> Vec<f32> {
    losses_in(&project.json(&words(&format!("train --out {out} {options}"))))
}

/// Each epoch's, in training and in validation.
pub fn losses_in(lines: &[Value]) -> Vec<f32> {
    let epochs = lines.iter().filter(|line| line["event"] == "epoch");
    let found = Vec::from_iter(epochs.flat_map(|line| {
        ["train_loss", "valid_loss"].map(|key| line[key].as_f64().unwrap() as f32)
    }));
    assert!(!found.is_empty());
    found
}
