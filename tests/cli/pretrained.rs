//! `--from`: a pretrained model's folder, the checkpoints that stand on it, and writing with it.

use std::fs;
use std::ops::ControlFlow;

use serde_json::{Value, json};
use trainer::{Event, GenerateOptions, Options, Purpose, Trainer};

use crate::tiny_models::{
    END, VOCABULARY, chatting, decoder, edit_json, encoder, losses, tensor_file, tokenizer,
};
use crate::{Project, assert_close, repository, words};

const INIT: &str = "init chats.jsonl --from base";

fn generate(project: &Project, prompt: &str, options: &str) -> Value {
    let lines = project.json(&[&["generate", "--prompt", prompt], &words(options)[..]].concat());
    let (last, pieces) = lines.split_last().unwrap();
    assert_eq!(
        String::from_iter(pieces.iter().map(|it| it["text"].as_str().unwrap())),
        last["text"]
    );
    last.clone()
}

#[test]
fn three_commands_teach_a_decoder_and_its_checkpoint_names_its_base() {
    let project = chatting();
    assert_ne!(
        generate(&project, "what colour is the sky ?", "")["text"],
        "blue"
    );
    project.ok(&["train"]);
    let answer = generate(&project, "what colour is the sky ?", "");
    assert_eq!(
        (&answer["text"], &answer["tokens"][1]),
        (&json!("blue"), &json!(END))
    );
    assert_eq!(
        project
            .ok(&["generate", "--prompt", "what colour is the grass ?"])
            .stdout,
        "green\n"
    );

    let elsewhere = project
        .command(&words("generate ../model.ini --prompt sky"))
        .current_dir(project.path("base"))
        .output()
        .unwrap();
    assert!(
        crate::Finished::from(elsewhere)
            .stderr
            .contains("add `--out ../runs/model`")
    );

    let checkpoint = project.read("runs/model/best.safetensors");
    let names = safetensors::SafeTensors::deserialize(&checkpoint).unwrap();
    assert!(names.names().len() == 14 && names.names().iter().all(|name| name.contains("lora")));

    fs::rename(project.path("base"), project.path("moved")).unwrap();
    project.ok(&words("eval --set Model.pretrained=moved"));
    project.ok(&words("export --ini --set Model.pretrained=moved"));
    project.ok(&words(
        "eval model.full.ini --weights runs/model/best.safetensors",
    ));
    let mut shard = project.read("moved/second.safetensors");
    *shard.iter_mut().nth_back(3).unwrap() ^= 1;
    project.write("moved/second.safetensors", shard);
    project.fails(
        &words("eval --set Model.pretrained=moved"),
        &["trained over another base"],
    );
}

#[test]
fn a_stored_checkpoint_still_finds_its_layers_and_its_base() {
    let project = chatting();
    let stored = repository("tests/cli/over_base_version_2.safetensors");
    assert_eq!(
        generate(
            &project,
            "what colour is the sea ?",
            &format!("--weights {stored}")
        )["text"],
        "blue"
    );
    edit_json(
        &project,
        "base/tokenizer_config.json",
        "chat_template",
        json!("{{ messages[0].content }}"),
    );
    project.fails(
        &["generate", "--prompt", "what", "--weights", &stored],
        &["not the one that these weights were trained with"],
    );
}

#[test]
fn a_run_resumes_to_the_same_bytes_and_a_long_epoch_saves_by_time() {
    let project = chatting();
    project.ok(&words("train --out whole --max-steps 15"));
    project.ok(&words("train --max-steps 4"));
    project.ok(&words("train --max-steps 15 --resume"));
    assert!(project.read("whole/last.safetensors") == project.read("runs/model/last.safetensors"));

    let mut job = trainer::commands::Job::default();
    (job.model, job.out) = (project.path("model.ini"), Some(project.path("timed")));
    job.options.overrides = ["Model.save_every_seconds=1", "Model.epochs=1"]
        .map(|it| it.parse().unwrap())
        .into();
    let mut was_saved = Vec::new();
    let mut listener = |event: Event| {
        if let Event::Progress { loss: Some(_), .. } = event {
            was_saved.push(project.path("timed/last.safetensors").exists());
            if was_saved.len() == 1 {
                std::thread::sleep(std::time::Duration::from_secs(1));
            }
        }
        ControlFlow::Continue(())
    };
    trainer::commands::train(&job, &Default::default(), &mut listener).unwrap();
    assert_eq!(was_saved[..2], [false, true]);
}

#[test]
fn the_cache_gives_the_logits_of_the_whole_text() {
    let project = chatting();
    edit_json(&project, "base/config.json", "model_type", json!("mistral"));
    edit_json(&project, "base/config.json", "sliding_window", json!(70));
    // The prompt comes in two pieces, and the cache then has to grow.
    let prompt = "the sky is very blue . what colour is grass ".repeat(25);
    let written = generate(&project, &prompt, "--raw --max-tokens 20");
    let ids = |key: &str| {
        Vec::from_iter(
            written[key]
                .as_array()
                .unwrap()
                .iter()
                .map(|id| id.as_f64().unwrap() as f32),
        )
    };
    let (asked, new) = (ids("prompt_tokens"), ids("tokens"));
    assert_eq!((asked.len(), new.len()), (250, 20));
    project.write_floats("ids.dat", &[&asked[..], &new].concat());
    project.ok(&words(
        "predict model.ini ids.dat -o logits.dat --set base.input_shape=270",
    ));
    let likeliest = |row: &[f32]| {
        (0..VOCABULARY)
            .max_by(|&a, &b| row[a].total_cmp(&row[b]))
            .unwrap() as f32
    };
    assert_eq!(
        Vec::from_iter(
            project
                .read_floats("logits.dat")
                .chunks(VOCABULARY)
                .map(likeliest)
        )[249..269],
        new
    );

    let drawn = |seed| {
        generate(
            &project,
            "the",
            &format!("--raw --max-tokens 30 --temperature 3 --seed {seed}"),
        )["tokens"]
            .clone()
    };
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2));
    project.fails(
        &["generate", "--prompt", &prompt.repeat(2)],
        &["takes at most 400"],
    );
}

#[test]
fn a_folder_that_cannot_be_used_names_its_cause() {
    let refuses = |damage: &dyn Fn(&Project), causes: &[&str]| {
        let project = decoder();
        damage(&project);
        project.fails(&words(INIT), causes);
        assert!(!project.path("model.ini").exists());
    };
    refuses(
        &|it| fs::remove_file(it.path("base/second.safetensors")).unwrap(),
        &["second.safetensors is missing"],
    );
    refuses(
        &|it| {
            it.write(
                "base/second.safetensors",
                &it.read("base/second.safetensors")[..2000],
            )
        },
        &["second.safetensors", "truncated"],
    );
    refuses(
        &|it| it.write("base/tokenizer.json", tokenizer(9).to_string()),
        &["tokenizer of another model", "32 tokens"],
    );
    refuses(
        &|it| edit_json(it, "base/tokenizer_config.json", "eos_token", json!("</s>")),
        &["tokenizer of another model", "</s>"],
    );
    refuses(
        &|it| {
            edit_json(
                it,
                "base/config.json",
                "eos_token_id",
                json!(VOCABULARY - 1),
            )
        },
        &["tokenizer of another model", "eos_token_id"],
    );
    refuses(
        &|it| fs::remove_file(it.path("base/tokenizer.json")).unwrap(),
        &["has no tokenizer.json"],
    );
    refuses(
        &|it| {
            fs::rename(
                it.path("base/model.safetensors.index.json"),
                it.path("base/pytorch_model.bin"),
            )
            .unwrap()
        },
        &["pickled"],
    );
    let second_layer = |it: &Project| {
        it.write(
            "base/third.safetensors",
            tensor_file(&[("model.layers.1.mlp.up_proj.weight".to_owned(), vec![1])]),
        );
        edit_json(
            it,
            "base/model.safetensors.index.json",
            "weight_map",
            json!({"a": "first.safetensors", "b": "second.safetensors", "c": "third.safetensors"}),
        );
    };
    refuses(
        &second_layer,
        &["no layer takes its tensor `model.layers.1.mlp.up_proj.weight`"],
    );
    for (key, value, cause) in [
        (
            "model_type",
            json!("mamba"),
            "`mamba`, which is of no known family",
        ),
        ("auto_map", json!({"AutoModel": "own.Model"}), "remote code"),
        (
            "rope_scaling",
            json!({"rope_type": "longrope"}),
            "`rope_scaling` in config.json is \"longrope\"",
        ),
        ("hidden_act", json!("relu2"), "`hidden_act`"),
        ("hidden_size", json!(null), "hidden_size"),
        ("num_hidden_layers", json!(2), "model.layers.1"),
        ("intermediate_size", json!(64), "weights of another model"),
        ("tie_word_embeddings", json!(false), "lm_head"),
    ] {
        refuses(
            &|it| edit_json(it, "base/config.json", key, value.clone()),
            &[cause],
        );
    }
}

#[test]
fn a_name_is_looked_up_in_the_users_cache() {
    let project = decoder();
    let init = || {
        crate::Finished::from(
            project
                .command(&words("init chats.jsonl --from maker/tiny"))
                .env("HF_HUB_CACHE", "hub")
                .output()
                .unwrap(),
        )
    };
    assert!(init().stderr.contains("`hf download maker/tiny`"));
    project.write("hub/models--maker--tiny/refs/main", "abc");
    fs::create_dir(project.path("hub/models--maker--tiny/snapshots")).unwrap();
    fs::rename(
        project.path("base"),
        project.path("hub/models--maker--tiny/snapshots/abc"),
    )
    .unwrap();
    let near = project
        .command(&words("init chats.jsonl --from Tiny"))
        .env("HF_HUB_CACHE", "hub")
        .output()
        .unwrap();
    assert!(
        crate::Finished::from(near)
            .stderr
            .contains("did you mean maker/tiny")
    );
    assert_eq!(init().code, Some(0));
    assert!(
        project
            .read_text("model.ini")
            .contains("pretrained = maker/tiny\n")
    );
}

#[test]
fn a_user_can_add_a_family_whose_mistakes_show_their_own_lines() {
    let project = decoder();
    edit_json(&project, "base/config.json", "model_type", json!("own"));
    let family = fs::read_to_string(repository("families/llama.ini")).unwrap();
    project.write(
        "own.ini",
        family.replace("type = gated_mlp", "type = gated_mpl"),
    );
    let line = family
        .lines()
        .position(|it| it == "type = gated_mlp")
        .unwrap()
        + 1;
    let init = words("init chats.jsonl --from base --family own.ini");
    project.fails(
        &init,
        &[&format!("own.ini:{line}:"), "did you mean `gated_mlp`"],
    );
    project.write(
        "own.ini",
        family.replace("{{ vocab_size }}", "{{ vocab_sze }}"),
    );
    project.fails(&init, &["own.ini:", "vocab_sze"]);
    project.write("own.ini", family);
    project.ok(&init);
    project.ok(&words("train --max-steps 1"));
}

#[test]
fn exports_come_back_and_replace_only_exports() {
    let project = chatting();
    let quantized = "--set Model.model_tensor_type=Q4_0-FP32";
    losses(
        &project,
        "runs/model",
        &format!("--set Model.epochs=1 {quantized}"),
    );
    let loss = |options: &str| {
        project.json(&words(&format!("eval {options}")))[0]["loss"]
            .as_f64()
            .unwrap() as f32
    };
    for form in ["--hf", "--hf", "--peft", "--adapter-only", "--tflite"] {
        project.ok(&["export", form]);
    }
    let others = [
        loss("--out none --set Model.pretrained=model-hf"),
        loss(&format!(
            "--adapter model-peft --set Model.lora_rank=2 {quantized}"
        )),
        loss(&format!("--adapter model.adapter.safetensors {quantized}")),
    ];
    assert_close(&others, &[loss(""); 3], 1e-4);

    project.write("mine/notes.txt", "");
    project.fails(
        &words("export --hf -o mine"),
        &["neither an empty folder nor an earlier export"],
    );
    project.fails(&words("export --hf -o base"), &["would be lost"]);
    project.fails(
        &words("export --hf -o model-hf --out none --set Model.pretrained=model-hf"),
        &["would be lost"],
    );
    project.fails(&words("export --gguf"), &["only a BPE tokenizer"]);
    edit_json(
        &project,
        "model-peft/adapter_config.json",
        "use_dora",
        json!(true),
    );
    project.fails(&words("eval --adapter model-peft"), &["`use_dora`"]);
    assert!(
        fs::read_dir(project.path("")).unwrap().all(|it| !it
            .unwrap()
            .file_name()
            .to_string_lossy()
            .starts_with('.'))
    );
}

#[test]
fn exports_keep_a_classifiers_classes_and_pooling() {
    let project = encoder();
    project.ok(&words("init texts.csv --from base"));
    project.ok(&words("train --max-steps 3 --set base.pooling=max --set Model.lora=*.query --set Model.lora_rank=2"));
    assert!(
        project
            .ok(&words("export --hf"))
            .stdout
            .contains("`pooling`")
    );
    project.ok(&words("export --peft"));
    let answer = |options: &str| {
        project
            .json(&words(&format!("predict model.ini --text sky {options}")))
            .remove(0)
    };
    let expected = answer("");
    project.write("new.jsonl", r#"{"message": "sky"}"#);
    assert_eq!(
        project.json(&words("predict model.ini new.jsonl"))[0]["values"],
        expected["values"]
    );
    assert_eq!(project.json(&words("predict --text sky"))[0], expected);
    let merged = answer("--out none --set Model.pretrained=model-hf");
    fs::remove_file(project.path("texts.csv")).unwrap();
    assert_eq!(
        answer("--adapter model-peft --set base.pooling=max"),
        expected
    );
    let scores = [merged, expected].map(|it| it["values"][0].as_f64().unwrap() as f32);
    assert_close(&scores[..1], &scores[1..], 1e-5);
}

#[test]
fn an_app_tunes_writes_and_classifies() {
    let (project, mut streamed) = (chatting(), String::new());
    let mut model = Trainer::open(&project.path("model.ini"), &Options::default()).unwrap();
    model
        .fit(None, None, &mut |_| ControlFlow::Continue(()))
        .unwrap();
    model.save(project.path("app.safetensors")).unwrap();
    model
        .load(&project.path("app.safetensors"), Purpose::Use)
        .unwrap();
    let mut listener = |event: Event| {
        if let Event::Text(text) = event {
            streamed += text;
        }
        ControlFlow::Continue(())
    };
    let written = model
        .generate(
            "what colour is the leaf ?",
            &GenerateOptions::default(),
            &mut listener,
        )
        .unwrap();
    assert_eq!([written.text, streamed], ["green"; 2]);

    let (project, mut outputs) = (encoder(), [0.0; 2]);
    project.ok(&words("init texts.csv --from base"));
    let mut model = Trainer::open(&project.path("model.ini"), &Options::default()).unwrap();
    assert!(
        model
            .predict_text(&["sky"], &mut outputs)
            .unwrap_err()
            .to_string()
            .contains("still random")
    );
    project.ok(&words("train --set Model.epochs=2"));
    model
        .load(&project.path("runs/model/best.safetensors"), Purpose::Use)
        .unwrap();
    for text in [
        "sky",
        "what colour is the very very very very very green grass ?",
    ] {
        model.predict_text(&[text], &mut outputs).unwrap();
        let printed = project.json(&["predict", "model.ini", "--text", text]);
        assert_close(
            &outputs,
            &serde_json::from_value::<Vec<f32>>(printed[0]["values"].clone()).unwrap(),
            1e-6,
        );
    }
}
