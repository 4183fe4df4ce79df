"""Each family gives what `transformers` gives, and so do its exports in their own programs.

The models are small and random. TRAINER_TEST_REAL=1 adds the real ones, which takes some minutes.
TRAINER_TEST_LLAMA names the folder of llama.cpp's programs.
"""

import csv
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import peft
import pytest
import timm
import tiny_models
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from test_pretrained import epochs_of, litert, sets
from tiny_models import TEXTS

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
LLAMA_CPP = os.environ.get("TRAINER_TEST_LLAMA")
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question in TEXTS
    for answer in [TEXTS[1], "It is 12.", TEXTS[2], "No"]
]
CHATS[3] = CHATS[3] + CHATS[6]


def real(*names):
    return list(names) if os.environ.get("TRAINER_TEST_REAL") else []


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """What `--from` takes for a case: a folder that is made once, or a name in the cache."""
    root = tmp_path_factory.mktemp("models")

    def find(case):
        if "/" in case:
            files = ["*.json", "*.txt", "model.safetensors"]
            snapshot_download(case, allow_patterns=files, ignore_patterns=["onnx/*", "coreml/*"])
            return case
        if not (root / case).exists():
            tiny_models.save(case, root / case)
        return str(root / case)

    return find


def last(output):
    return json.loads(output.splitlines()[-1])


def values(output):
    return np.array([json.loads(line)["values"] for line in output.splitlines()])


def assert_close(found, expected):
    expected = expected.detach() if torch.is_tensor(expected) else expected
    np.testing.assert_allclose(np.ravel(found), np.ravel(expected), rtol=0, atol=1e-3)


def load(kind, source):
    return getattr(transformers, f"AutoModel{kind}").from_pretrained(source, dtype="float32").eval()


def init_chats(trainer, folder, source):
    lines = [json.dumps({"messages": chat}) for chat in CHATS]
    (folder / "chats.jsonl").write_text("\n".join(lines))
    trainer("init", "chats.jsonl", "--from", source)
    assert len((folder / "model.ini").read_text().splitlines()) < 40
    return transformers.AutoTokenizer.from_pretrained(source)


def our_logits(trainer, folder, ids):
    np.float32(ids).tofile(folder / "ids.dat")
    length = sets(base__input_shape=len(ids))
    trainer("predict", "model.ini", "ids.dat", "-o", "logits.dat", *length)
    return np.fromfile(folder / "logits.dat", np.float32)


@pytest.mark.parametrize(
    "case", [*tiny_models.DECODERS, *real(SMOLLM, "distilbert/distilgpt2", "openai-community/gpt2")]
)
def test_a_decoder_reads_scores_and_writes_as_transformers(trainer, tmp_path, base, case):
    tokenizer, model = init_chats(trainer, tmp_path, base(case)), load("ForCausalLM", base(case))
    text = " ".join(TEXTS)
    written = last(trainer("generate", "--raw", "--prompt", text, "--max-tokens=1", "--json"))
    ids = tokenizer(text)["input_ids"][:120]
    assert written["prompt_tokens"][:120] == ids
    assert_close(our_logits(trainer, tmp_path, ids), model(torch.tensor([ids])).logits)

    prompt = "Tell me a long story about a train."
    ids = tokenizer(prompt)["input_ids"]
    if tokenizer.chat_template:
        asking = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(asking, add_generation_prompt=True)["input_ids"]
    expected = model.generate(torch.tensor([ids]), max_new_tokens=50, do_sample=False)[0].tolist()
    written = last(trainer("generate", "--prompt", prompt, "--max-tokens=50", "--json"))
    assert written["prompt_tokens"] + written["tokens"] == expected
    wanted = tokenizer.decode(expected[len(ids) :], skip_special_tokens=True)
    assert "/" not in case or written["text"] == wanted


@pytest.mark.parametrize(
    ("case", "kind", "key", "value"),
    [
        ("gpt2", "GPT2Tokenizer", "add_prefix_space", True),
        ("bert", "BertTokenizer", "do_lower_case", False),
    ],
)
def test_the_tokenizers_settings_override_its_file(trainer, tmp_path, base, case, kind, key, value):
    folder = shutil.copytree(base(case), tmp_path / "edited")
    settings = folder / "tokenizer_config.json"
    settings.write_text(
        json.dumps(json.loads(settings.read_text()) | {key: value, "tokenizer_class": kind})
    )
    ids, unedited = (
        transformers.AutoTokenizer.from_pretrained(it)(TEXTS[0])["input_ids"]
        for it in [folder, base(case)]
    )
    assert ids != unedited
    if case == "gpt2":
        init_chats(trainer, tmp_path, folder)
        assert (
            last(trainer("generate", "--raw", "--prompt", TEXTS[0], "--max-tokens=1", "--json"))[
                "prompt_tokens"
            ]
            == ids
        )
    else:
        init_texts(trainer, tmp_path, folder, ["a", "b"])
        assert_close(
            classify(trainer, *sets(base__classes=0))[0],
            load("", folder)(torch.tensor([ids]))[0][0, 0],
        )


def labelled(tokenizer, chat):
    """The ids, and the labels: each answer's tokens, through its end marker."""

    def ids_of(messages, asks=False):
        return tokenizer.apply_chat_template(messages, add_generation_prompt=asks)["input_ids"]

    ids = ids_of(chat)
    labels = [-100] * len(ids)
    for turn in range(1, len(chat), 2):
        start = len(ids_of(chat[:turn], asks=True))
        end = ids.index(tokenizer.eos_token_id, start) + 1
        labels[start:end] = ids[start:end]
    return ids, labels


def mean_loss(model, tokenizer, chats):
    ids, labels = zip(*(labelled(tokenizer, chat) for chat in chats), strict=True)
    longest = max(map(len, ids))
    return model(
        torch.tensor([row + [0] * (longest - len(row)) for row in ids]),
        labels=torch.tensor([row + [-100] * (longest - len(row)) for row in labels]),
    ).loss


@pytest.mark.parametrize(
    ("case", "targets"),
    [("llama", "all-linear"), ("mistral", ["q_proj", "down_proj"])]
    + [(name, "all-linear") for name in real(SMOLLM)],
)
def test_lora_steps_give_pefts_losses(trainer, tmp_path, base, case, targets):
    tokenizer = init_chats(trainer, tmp_path, base(case))
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules=targets, task_type="CAUSAL_LM")
    model = peft.get_peft_model(load("ForCausalLM", base(case)), config)
    model.save_pretrained(tmp_path / "start")
    (tmp_path / "steps.ini").write_text(
        f"[Model]\npretrained = {base(case)}\nbatch_size = 4\nepochs = 4\ntrain_only = adapters\n"
        "clip_grad_by_norm = 1\n"
        "[Optimizer]\ntype = adam\nlearning_rate = 0.001\nepsilon = 1e-8\ntorch_ref = true\n"
        "[train_set]\ntype = text\npath = chats.jsonl\nshuffle = false\n"
        "[base]\nfamily = llama\ninput_shape = 128\n"
    )
    optimizer, expected, found = torch.optim.Adam(model.parameters(), 0.001), [], []
    for step in range(20):
        loss = mean_loss(model, tokenizer, CHATS[4 * (step % 5) :][:4])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        expected.append(loss.item())
        # An epoch's line has the mean of its steps so far.
        options = ["--adapter=start", "--resume", "--json", f"--max-steps={step + 1}"]
        (epoch,) = epochs_of(trainer("train", "steps.ini", *options))
        found.append(epoch["train_loss"] * (step % 5 + 1) - sum(found[step - step % 5 :]))
    print("the largest difference:", np.abs(np.subtract(found, expected)).max())
    assert_close(found, expected)
    assert epoch["tokens"] == sum(len(labelled(tokenizer, chat)[0]) for chat in CHATS)

    scores = last(trainer("eval", "steps.ini", "--json", *sets(test_set__path="chats.jsonl")))
    loss = mean_loss(model, tokenizer, CHATS)
    assert_close([scores["loss"], np.log(scores["perplexity"])], loss.repeat(2))


def tune_decoder(trainer, folder, source, *options):
    tokenizer = init_chats(trainer, folder, source)
    rate = 0.003 if Path(source).is_dir() else 0.0003
    trainer(
        "train", *sets(Model__epochs=2, LearningRateScheduler__max_learning_rate=rate), *options
    )
    return tokenizer


@pytest.mark.parametrize("case", ["llama", "qwen3", "gpt2", *real(SMOLLM, "openai-community/gpt2")])
def test_a_decoders_exports_give_its_logits(trainer, tmp_path, base, case):
    ids = tune_decoder(trainer, tmp_path, base(case))(TEXTS[0], return_tensors="pt")["input_ids"]
    ours, untuned = our_logits(trainer, tmp_path, ids[0]), load("ForCausalLM", base(case))
    assert np.abs(ours - untuned(ids).logits.detach().numpy().ravel()).max() > 0.1
    trainer("export", "--hf")
    trainer("export", "--peft")
    assert_close(ours, load("ForCausalLM", tmp_path / "model-hf")(ids).logits)
    assert_close(ours, peft.PeftModel.from_pretrained(untuned, tmp_path / "model-peft")(ids).logits)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "model-hf").chat_template


@pytest.mark.skipif(not LLAMA_CPP, reason="TRAINER_TEST_LLAMA is not set")
@pytest.mark.parametrize(
    "case",
    ["llama", "llama3", "llama-biased", "mistral", "qwen2", "qwen3", "gpt2"]
    + real(SMOLLM, "distilbert/distilgpt2"),
)
def test_llama_cpp_writes_our_text(trainer, tmp_path, base, case):
    def llama_ids():
        """From its session file, which has all but the last: on a busy machine it drops its printed text."""
        session = tmp_path / "session"
        session.unlink(missing_ok=True)
        command = [
            f"{LLAMA_CPP}/llama-completion",
            "-m",
            "model.gguf",
            "--no-escape",
            "-p",
            prompt,
            "-no-cnv",
        ]
        command += [
            "-n",
            str(count),
            "--temp",
            "0",
            "--prompt-cache",
            session,
            "--prompt-cache-all",
        ]
        command += ["-c", "128", "-t", "1", "-ctk", "f32", "-ctv", "f32", "--no-warmup"]
        subprocess.run(command, cwd=tmp_path, capture_output=True, check=True, input=b"")
        _magic, _version, length = np.fromfile(session, np.int32, 3)
        return np.fromfile(session, np.int32, length, offset=12).tolist()

    tune_decoder(trainer, tmp_path, base(case))
    prompt, count = f"{TEXTS[2]} {TEXTS[3]} {TEXTS[0]}", 51 if "/" in case else 9
    ours = last(trainer("generate", "--raw", "--prompt", prompt, f"--max-tokens={count}", "--json"))
    for quantize in ["q4_0", "q8_0", "fp16"]:
        trainer("export", "--gguf", "--quantize", quantize)
        ids = llama_ids()
        assert ids[: len(ours["prompt_tokens"])] == ours["prompt_tokens"]
    assert ids == ours["prompt_tokens"] + ours["tokens"][:-1]


def init_texts(trainer, folder, source, classes):
    with (folder / "texts.csv").open("w", newline="") as file:
        rows = [[f"{TEXTS[row % 5]} {row}", classes[row % len(classes)]] for row in range(30)]
        csv.writer(file).writerows([["text", "label"], *rows])
    trainer("init", "texts.csv", "--from", source)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)


def classify(trainer, *options):
    texts = [f"--text={text}" for text in TEXTS]
    return values(trainer("predict", "model.ini", "--json", *texts, *options))


@pytest.mark.parametrize(
    "case",
    [
        *tiny_models.ENCODERS,
        MINILM,
        *real("google-bert/bert-base-uncased", "FacebookAI/roberta-base", SST),
    ],
)
def test_an_encoder_gives_the_states_of_transformers(trainer, tmp_path, base, case):
    tokens = init_texts(trainer, tmp_path, base(case), ["a", "b"])
    states, mask = load("", base(case))(**tokens).last_hidden_state, tokens["attention_mask"]
    found = classify(trainer, *sets(base__classes=0, base__pooling="none"))
    found = found.reshape(len(TEXTS), -1, states.shape[2])[:, : mask.shape[1]]
    assert_close(found[mask == 1], states[mask == 1])
    mean = torch.nn.functional.normalize((states * mask[..., None]).sum(1))
    assert_close(
        classify(trainer, *sets(base__classes=0)), mean if case == MINILM else states[:, 0]
    )


@pytest.mark.parametrize("case", [*tiny_models.ENCODERS, *real(SST)])
def test_a_text_classifier_keeps_its_head_and_exports(trainer, tmp_path, base, case):
    model = load("ForSequenceClassification", base(case))
    names = [name.title() for name in model.config.id2label.values()]
    tokens = init_texts(trainer, tmp_path, base(case), names)
    assert_close(classify(trainer), model(**tokens).logits.softmax(1))

    trainer("train", *sets(Model__epochs=2, LearningRateScheduler__max_learning_rate=0.002))
    ours = classify(trainer)
    assert np.abs(ours - model(**tokens).logits.softmax(1).detach().numpy()).max() > 0.01
    for form in ["--hf", "--peft", "--tflite"]:
        trainer("export", form)
    merged = load("ForSequenceClassification", tmp_path / "model-hf")
    assert list(merged.config.id2label.values()) == names
    assert_close(ours, merged(**tokens).logits.softmax(1))
    adapted = peft.PeftModel.from_pretrained(model, tmp_path / "model-peft")
    assert_close(ours, adapted(**tokens).logits.softmax(1))
    ids = np.full(
        int(last(trainer("inspect", "--json"))["inputs"][0]["shape"][2]), model.config.pad_token_id
    )
    ids[: tokens["input_ids"].shape[1]] = tokens["input_ids"][0]
    assert_close(litert(tmp_path / "model.tflite", ids), ours[0])


def load_pictures(source, kind):
    """A function from pictures to the model's outputs, by its own preparation."""
    if "timm" not in str(source):
        model, prepare = (
            load(kind, source),
            transformers.AutoImageProcessor.from_pretrained(source, backend="pil"),
        )
        key = "logits" if kind else "pooler_output"
        return lambda pictures: model(**prepare(pictures, return_tensors="pt"))[key]
    place = "local-dir" if Path(source).is_dir() else "hf-hub"
    model = timm.create_model(f"{place}:{source}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda pictures: model(torch.stack([prepare(picture) for picture in pictures]))


@pytest.mark.parametrize(
    "case",
    [*tiny_models.PICTURES, "timm"]
    + real("microsoft/resnet-50", "timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k")
    + real("google/vit-base-patch16-224", "facebook/dinov2-small"),
)
def test_a_picture_model_sees_as_its_own_program_and_exports(trainer, tmp_path, base, case):
    random, paths = np.random.default_rng(0), []
    for index in range(12):
        paths.append(tmp_path / "photos" / "ab"[index % 2] / f"{index}.png")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(random.integers(0, 256, (6, 7, 3), np.uint8))
        coarse.resize([(300, 200), (90, 180)][index % 2], Image.BICUBIC).save(paths[-1])
    pictures = [Image.open(path) for path in paths[:4]]

    source, has_head = base(case), case != "facebook/dinov2-small"
    trainer("init", "photos", "--from", source)
    family = (tmp_path / "model.ini").read_text().split("[base]")[1].split("classes")[0]
    (tmp_path / "bare.ini").write_text(f"[Model]\npretrained = {source}\n[base]{family}")
    expected = load_pictures(source, "ForImageClassification" if has_head else "")(pictures)
    found = values(trainer("predict", "bare.ini", *paths[:4], "--json"))
    if has_head:
        found, expected = np.log(found), expected.log_softmax(1)
    print("the largest difference:", np.abs(found - expected.detach().numpy()).max())
    assert_close(found, expected)

    trainer("train", *sets(Model__epochs=3))
    folder = tmp_path / ("timm-hf" if "timm" in case else "hf")
    trainer("export", "--hf", "-o", folder)
    trainer("export", "--tflite")
    expected = load_pictures(folder, "ForImageClassification")(pictures).softmax(1)
    assert_close(values(trainer("predict", "model.ini", *paths[:4], "--json")), expected)
    assert_close(values(trainer("predict", "model.tflite", *paths[:4], "--json")), expected)
