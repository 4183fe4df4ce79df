"""Race LoRA beside PEFT, and `generate` beside llama.cpp, on SmolLM2-135M. Figures are tokens a second.

It needs the packages of tests/python/requirements.txt, and the model in the Hugging Face cache.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from race import HERE, measure
from transformers import AutoModelForCausalLM

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, BATCH, STEPS, NEW_TOKENS = 256, 4, 3, 128
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj"]
MODEL = f"""
[Model]
pretrained = {NAME}
epochs = 2
batch_size = {BATCH}
train_only = adapters
lora = {", ".join(f"*.{target}" for target in TARGETS)}
lora_rank = 8
[Optimizer]
type = adam
learning_rate = 0.0001
[train_set]
type = text
path = text.txt
[base]
family = llama
input_shape = {TOKENS}
"""
# Our tensor types, and those of GGUF.
TYPES = {"FP16": [], "QINT8": ["--quantize", "q8_0"], "Q4_0": ["--quantize", "q4_0"]}


def settings(precision: str, weights: str) -> list[str]:
    return [f"--set=Model.precision={precision}", f"--set=Model.model_tensor_type={weights}-FP32"]


def train(trainer: list[object], folder: Path, precision: str, weights: str) -> float:
    command = [*trainer, "train", "--json", "--out", "trained", *settings(precision, weights)]
    last = measure(command, folder)[0][-1]
    return float(last["tokens"] / last["train_seconds"])


def train_peft(dtype: torch.dtype) -> float:
    base = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    model = get_peft_model(base, LoraConfig(r=8, target_modules=TARGETS)).train()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, seconds = torch.optim.Adam(trained, 1e-4, fused=True), []
    for ids in torch.randint(base.config.vocab_size, (1 + STEPS, BATCH, TOKENS)):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return BATCH * TOKENS / statistics.median(seconds[1:])


def generate(trainer: list[object], folder: Path, weights: str) -> float:
    command = [*trainer, "generate", "--json", "--raw", "--prompt", "1, 2, 3, 4, 5,"]
    done = measure([*command, "--max-tokens", NEW_TOKENS, *settings("bf16", weights)], folder)[0][-1]
    return float(done["tokens_per_second"])


def generate_llama(programs: Path, file: Path, threads: int) -> float:
    options = f"-p 0 -n {NEW_TOKENS} -r 1 -t {threads} -o json".split()
    done = subprocess.run([programs / "llama-bench", "-m", file, *options], capture_output=True, check=True)
    return float(json.loads(done.stdout)[0]["avg_ts"])


def report(contestants: dict[str, Callable[[], float]], runs: int) -> None:
    rounds = [[run() for run in contestants.values()] for _ in range(runs)]
    for name, rates in zip(contestants, zip(*rounds, strict=True), strict=True):
        print(f"{name:28}{statistics.median(rates):8.1f}  ({min(rates):.1f} to {max(rates):.1f})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=lambda path: Path(path).resolve())
    parser.add_argument("race", choices=["lora", "generate"])
    parser.add_argument("--llama", type=Path, default=HERE.parent / "target/ci/llama/bin")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    trainer: list[object] = [args.trainer, "--threads", args.threads]
    torch.set_num_threads(args.threads)

    with tempfile.TemporaryDirectory() as name:
        folder, contestants = Path(name), dict[str, Callable[[], float]]()
        (folder / "model.ini").write_text(MODEL)
        # Each word is one token, and windows overlap by one.
        (folder / "text.txt").write_text(" word" * (STEPS * BATCH * (TOKENS - 1)))
        if args.race == "lora":
            for precision, weights in [("f32", "FP32"), ("bf16", "FP32"), ("bf16", "Q4_0")]:
                run = partial(train, trainer, folder, precision, weights)
                contestants[f"trainer, {precision} over {weights}"] = run
            for dtype in (torch.float32, torch.bfloat16):
                contestants[f"PEFT, {dtype}"] = partial(train_peft, dtype)
        else:
            for weights, options in TYPES.items():
                file = folder / f"{weights}.gguf"
                measure([*trainer, "export", "--json", "--gguf", "-o", file, *options], folder)
                contestants[f"trainer, {weights}"] = partial(generate, trainer, folder, weights)
                contestants[f"llama.cpp, {weights}"] = partial(generate_llama, args.llama, file, args.threads)
        report(contestants, args.runs)


if __name__ == "__main__":
    main()
