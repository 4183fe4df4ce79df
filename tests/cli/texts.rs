//! `type = text`: the forms of its files, and results that padding and parts do not change.

use serde_json::{Value, json};

use crate::tiny_models::{
    chatting, edit_json, encoder, json_lines_of, losses, losses_in, questions,
};
use crate::{Project, assert_close, words};

const SHORT: &str = "--set Model.epochs=2";

fn chat(question: &str, answer: &str) -> Value {
    json!({"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]})
}

/// Also gives what it has said.
fn first_epoch(project: &Project, options: &str) -> (Value, String) {
    let finished = project.ok(&words(&format!(
        "train --json --set Model.epochs=1 --set train_set.validation_split= {options}"
    )));
    (
        crate::json_lines(&finished.stdout)
            .into_iter()
            .find(|it| it["event"] == "epoch")
            .unwrap(),
        finished.stderr,
    )
}

#[test]
fn every_form_of_a_chat_gives_the_same_run() {
    let project = chatting();
    let instruction = |question: &str, colour: &str| {
        let (first, rest) = question.split_once(' ').unwrap();
        json!({"Instruction": first, "Input": rest, "Output": colour, "id": 7})
    };
    let passage = |question: &str, colour: &str| {
        let (first, rest) = question.split_once(' ').unwrap();
        json!({"question": first, "input": "", "context": rest, "answer": colour})
    };
    let array = Value::from_iter(
        questions()
            .iter()
            .map(|(question, colour)| chat(question, colour)),
    );
    let rows = String::from_iter(
        questions()
            .iter()
            .map(|(question, colour)| format!("{colour};{question}\r\n")),
    );
    let expected = losses(&project, "run", SHORT);
    for (name, text) in [
        (
            "messages.jsonl",
            format!("\u{feff}{}", json_lines_of(chat).replace('\n', "\r\n\r\n")),
        ),
        ("instructions.txt", json_lines_of(instruction)),
        ("passages.jsonl", json_lines_of(passage)),
        ("array.json", format!("{array:#}")),
        ("table.csv", format!("Completion;Prompt\r\n{rows}")),
        ("labelled.csv", format!("label;text\r\n{rows}blue;\r\n")),
    ] {
        project.write(name, text);
        assert_eq!(
            losses(
                &project,
                "run",
                &format!("{SHORT} --set train_set.path={name}")
            ),
            expected,
            "{name}"
        );
    }
    let named =
        format!("{SHORT} --set train_set.path=instructions.txt --set train_set.label=output");
    assert_eq!(losses(&project, "run", &named), expected);
}

#[test]
fn an_answer_is_not_taken_from_its_question_and_the_system_message_is_kept() {
    let project = chatting();
    let turns = |before: &str| {
        format!(
            "{{% for it in messages if it.role != 'system' %}}{{{{ it.role }}}} : {before}{{{{ it.content }}}} <end> {{% endfor %}}{{{{ 'assistant : ' if add_generation_prompt }}}}"
        )
    };
    let run = |template: String, record: Value| {
        edit_json(
            &project,
            "base/tokenizer_config.json",
            "chat_template",
            json!(template),
        );
        project.write("chats.jsonl", format!("{record}\n"));
        losses(
            &project,
            "run",
            &format!("{SHORT} --set train_set.validation_split=0 --set valid_set.path=chats.jsonl"),
        )
    };
    let asked = |prompt: &str| json!({"prompt": prompt, "completion": "blue"});
    let while_last = "{{ messages[0].content ~ '\\n\\n' if loop.last and it.role == 'user' and messages[0].role == 'system' }}";
    let expected = run(turns(""), asked("very blue or green ?"));
    assert_eq!(
        run(
            turns(while_last),
            json!({"system": "very", "prompt": "blue or green ?", "completion": "blue"})
        ),
        expected
    );
    let once_answered =
        "{{ 'very ' if it.role == 'user' and not loop.last and strftime_now('%Y') }}";
    assert_eq!(
        run(turns(once_answered), asked("blue or green ?")),
        expected
    );
}

#[test]
fn a_broken_chat_names_its_line_and_its_cause() {
    let project = chatting();
    for (line, cause) in [
        (
            r#"{"messages": [{"role": "user", "content": "wh"#,
            "this is not JSON",
        ),
        (
            r#"{"messages": [{"role": "user", "content": "what"}]}"#,
            "no message with the role `assistant`",
        ),
        (
            r#"{"messages": [{"role": "user"}]}"#,
            "in message 1: there is no `content`",
        ),
        (
            r#"{"messages": [{"role": "robot", "content": "?"}]}"#,
            "the role `robot`",
        ),
        (r#"{"messages": "what"}"#, "must be a list"),
        (r#"{"prompt": "what"}"#, "no answer"),
        (
            r#"{"prompt": "what", "completion": "sky", "tools": [{}]}"#,
            "`tools`",
        ),
        (
            r#"{"messages": [{"role": "assistant", "weight": 0}]}"#,
            "`weight`",
        ),
        (
            r#"{"prompt": "what", "completion": {}}"#,
            "`completion` must be text",
        ),
        (r#"{"title": "what"}"#, "this has `title`"),
        ("7", "no JSON object"),
    ] {
        project.write("bad.jsonl", format!("{}\n\n{line}\n", chat("what", "sky")));
        project.fails(
            &words("init bad.jsonl --from base -o bad.ini"),
            &["bad.jsonl, line 3", cause],
        );
    }
}

#[test]
fn the_loss_is_a_mean_over_the_answers_tokens_however_they_are_batched() {
    let project = chatting();
    let (short, long) = (
        chat("what ?", "blue"),
        chat(&"very ".repeat(40), &"green sea ".repeat(9)),
    );
    for (name, text) in [
        ("short", format!("{short}")),
        ("long", format!("{long}")),
        ("both", format!("{short}\n{long}")),
    ] {
        project.write(&format!("{name}.jsonl"), text);
    }
    let scores = |name: &str, batch: usize| {
        let line = format!(
            "eval --out none --set test_set.path={name}.jsonl --set Model.batch_size={batch}"
        );
        let scores = project.json(&words(&line)).remove(0);
        let [loss, perplexity] =
            ["loss", "perplexity"].map(|key| scores[key].as_f64().unwrap() as f32);
        assert_close(&[perplexity.ln()], &[loss], 1e-5);
        loss
    };
    // With their end markers, the answers have 2 and 19 tokens.
    let expected = (2.0 * scores("short", 1) + 19.0 * scores("long", 1)) / 21.0;
    let (epoch, _) = first_epoch(
        &project,
        "--set train_set.path=both.jsonl --set Model.precision=f32",
    );
    assert_close(
        &[
            scores("both", 1),
            scores("both", 2),
            epoch["train_loss"].as_f64().unwrap() as f32,
        ],
        &[expected; 3],
        1e-5,
    );
    assert_eq!(epoch["tokens"], 9 + 64);

    let (epoch, said) = first_epoch(
        &project,
        "--set train_set.path=both.jsonl --set base.input_shape=16",
    );
    assert_eq!(epoch["tokens"], 9 + 16);
    assert!(
        said.contains("1 of 2 samples were truncated to 16 tokens")
            && said.contains("both.jsonl, line 2")
    );
}

#[test]
fn a_batch_in_parts_trains_as_a_whole_one() {
    let project = chatting();
    let answer =
        |question: &str, colour: &str| chat(question, &format!("{} {colour}", question.repeat(12)));
    project.write("chats.jsonl", json_lines_of(answer));
    let options = format!("{SHORT} --set base.input_shape=256 --set Model.batch_size=16");
    let run = |more: &str, is_whole: bool| {
        let finished = project.ok(&words(&format!("train --json -v {options} {more}")));
        assert_eq!(
            finished
                .stderr
                .contains("of 16 samples: Strategy { rows: 16"),
            is_whole,
            "{}",
            finished.stderr
        );
        losses_in(&crate::json_lines(&finished.stdout))
    };
    // Parts never run side by side where memory may be swapped.
    assert_close(&run("", false), &run("--set Model.fsu=true", true), 1e-4);
}

#[test]
fn plain_text_is_cut_so_that_every_token_is_asked_for() {
    let project = chatting();
    project.write("books/a.txt", "the sky is blue .\n".repeat(2000));
    project.write("books/more/b.md", "the sea");
    project.ok(&words("init books --from base --force"));
    let (epoch, _) = first_epoch(&project, "--set base.input_shape=101");
    // Each file has an end marker, and each seam repeats a token.
    assert_eq!(epoch["tokens"], 100 * 101 + 3);
}

#[test]
fn an_encoder_learns_classes_in_short_programs_that_change_no_result() {
    let project = encoder();
    project.ok(&words("init texts.csv --from base"));
    project.fails(
        &words("predict model.ini --text sky"),
        &["has no head for these classes"],
    );
    let uncached = project.ok(&words(&format!(
        "train --json -v {SHORT} --set Model.cache_frozen_layers=false"
    )));
    assert!(
        uncached.stderr.matches("of 16 samples").count() > 1,
        "{}",
        uncached.stderr
    );
    let expected = losses_in(&crate::json_lines(&uncached.stdout));
    assert_close(&losses(&project, "cached", SHORT), &expected, 1e-4);

    project.ok(&["train"]);
    project.write(
        "new.txt",
        "what colour is the sea ?\n\nwhat colour is the leaf ?\n",
    );
    let answers = project.json(&words("predict model.ini new.txt"));
    assert_eq!(
        [&answers[0]["class"], &answers[1]["class"]],
        ["blue", "green"]
    );
    let mut padded = vec![2.0, 17.0, 18.0, 9.0, 10.0, 12.0, 19.0, 3.0];
    padded.resize(64, 0.0);
    project.write_floats("ids.dat", &padded);
    project.ok(&words("predict model.ini ids.dat -o out.dat"));
    assert_close(
        &project.read_floats("out.dat"),
        &serde_json::from_value::<Vec<f32>>(answers[0]["values"].clone()).unwrap(),
        1e-5,
    );

    project.write("test.csv", "text,label\nsky,Blue\nleaf,red\n");
    project.fails(
        &words("eval --set test_set.path=test.csv"),
        &["test.csv, line 3", "did not have the class `red`"],
    );
    project.fails(
        &words("generate --prompt sky"),
        &["no pretrained language model"],
    );
}

#[test]
fn labelled_texts_as_users_save_them_give_the_same_run() {
    let project = encoder();
    let mut rows = questions();
    rows.extend([
        ("# the sky".to_owned(), "blue"),
        ("Total".to_owned(), "green"),
        ("sea, \"blue\"\nsky".to_owned(), "blue"),
    ]);
    let table = |head: &str, row: &dyn Fn(usize, String, &str) -> String| {
        let quoted = |(index, (text, colour)): (usize, &(String, &str))| {
            row(index, format!("\"{}\"", text.replace('"', "\"\"")), colour)
        };
        head.to_owned() + &String::from_iter(rows.iter().enumerate().map(quoted))
    };
    let cased = |index: usize, colour: &str| {
        if index.is_multiple_of(7) {
            colour.to_uppercase()
        } else {
            colour.to_owned()
        }
    };
    let objects = rows
        .iter()
        .map(|(text, colour)| format!("{}\n", json!({"sentence": text, "intent": colour})));
    let mut runs = Vec::new();
    for (name, text) in [
        ("objects.jsonl", String::from_iter(objects)),
        (
            "clean.csv",
            table("text,label\n", &|_, text, colour| {
                format!("{text},{colour}\n")
            }),
        ),
        (
            "titled.csv",
            table("Export\r\n\r\nID;Label;Text\r\n", &|index, text, colour| {
                format!("{index};{};{text}\r\n;;\r\n", cased(index, colour))
            }),
        ),
        (
            "unusual.tsv",
            table("Frage\tFarbe\n", &|_, text, colour| {
                format!("{text}\t{colour}\n")
            }),
        ),
        (
            "headless.csv",
            table("", &|_, text, colour| format!("{colour},{text}\n")),
        ),
    ] {
        project.write(name, text);
        assert!(
            project
                .ok(&["init", name, "--from", "base", "--force"])
                .stdout
                .contains("has 51 texts"),
            "{name}"
        );
        runs.push(losses(&project, "run", SHORT));
        assert_eq!(runs.last(), runs.first(), "{name}");
    }
}

#[test]
fn a_test_set_is_read_as_the_training_set_and_pairs_are_refused() {
    let project = encoder();
    let rows = String::from_iter(
        questions()
            .iter()
            .map(|(text, colour)| format!("{text},{colour}\n")),
    );
    project.write(
        "old.csv",
        [b"text,label\ncaf\xe9,blue\n", rows.as_bytes()].concat(),
    );
    project.ok(&words(
        "init old.csv --from base --encoding windows-1252 --force",
    ));
    losses(
        &project,
        "run",
        &format!("{SHORT} --set test_set.path=old.csv"),
    );
    project.write(
        "pairs.csv",
        "sentence1,sentence2,label\nsky,sea,blue\nleaf,grass,green\n",
    );
    project.fails(
        &words("init pairs.csv --from base --force"),
        &["pairs.csv", "`sentence2`"],
    );
}
