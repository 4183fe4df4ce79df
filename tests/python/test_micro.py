"""Exported files in the real TFLite Micro, and their C headers."""

import subprocess

import numpy as np
import pytest
from runtimes import FAMILIES, RECURRENT, export, predict, run_litert, run_micro, trained

MODELS = {**FAMILIES, **RECURRENT}


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_within_the_stated_arena(trainer, tmp_path, name):
    pixels = trained(trainer, tmp_path, *MODELS[name])[:50]
    file = tmp_path / "model.tflite"
    for options, tolerance in [([], 1e-6), (["--quantize=int8", "--int8-io"], 0.01)]:
        report = export(trainer, "--header=model.h", *options)
        outputs = run_micro(file, pixels, report["arena_bytes"])
        assert np.abs(outputs - run_litert(file, pixels)).mean() < tolerance


@pytest.mark.parametrize(
    ("options", "tolerance"), [([], 1e-6), (["--quantize=int8", "--int8-io"], 0.01)]
)
def test_a_streaming_gru_equals_the_whole_sequence(trainer, tmp_path, options, tolerance):
    pixels = trained(trainer, tmp_path, *RECURRENT["gru"])[:50]
    expected = predict(trainer, tmp_path, tmp_path / "model.ini", pixels)
    report = export(trainer, "--streaming", "--header=model.h", *options)
    state_in, state_out = report["inputs"][1], report["outputs"][1]
    assert {**state_in, "name": "a/h_out"} == state_out
    state = np.zeros((50, 24), np.float32)
    for rows in np.split(pixels, 8, axis=1):
        inputs = np.hstack([rows, state])
        outputs = run_micro(tmp_path / "model.tflite", inputs, report["arena_bytes"])
        state = outputs[:, 10:]
    assert np.abs(outputs[:, :10] - expected).mean() < tolerance


PROGRAM = """
#include <stdio.h>
#include "8-bit net.h"
#include "8-bit net.h"

static int registered;
static void add(void) { registered++; }

int main(void) {
  struct { void (*AddFullyConnected)(void), (*AddSoftmax)(void); } resolver = {add, add};
  MODEL_8_BIT_NET_REGISTER_OPS(resolver);
  printf("%d %d %d %d\\n", registered, MODEL_8_BIT_NET_OP_COUNT, MODEL_8_BIT_NET_ARENA_SIZE,
         (int)((size_t)model_8_bit_net_tflite % 16));
  for (int i = 0; i < MODEL_8_BIT_NET_LABEL_COUNT; i++) puts(model_8_bit_net_labels[i]);
  fwrite(model_8_bit_net_tflite, 1, MODEL_8_BIT_NET_TFLITE_SIZE, stdout);
  return 0;
}
"""


@pytest.mark.parametrize("language", [["gcc", "-std=c11"], ["g++", "-std=c++11", "-xc++"]])
def test_the_header_compiles_and_holds_the_file(trainer, tmp_path, language):
    labels = ['*/ "a" \\ ??/', "é1"]
    quoted = [label.replace('"', '""') for label in labels]
    rows = [f'{index % 2 + index / 100},"{quoted[index % 2]}"' for index in range(20)]
    (tmp_path / "data.csv").write_text("\n".join(["x,kind", *rows]))
    (tmp_path / "model.ini").write_text(
        "[Model]\nloss = cross\n[Optimizer]\ntype = sgd\nlearning_rate = 0.1\n"
        "[train_set]\ntype = csv\npath = data.csv\nlabel = kind\n"
        "[out]\ntype = fully_connected\ninput_shape = 1:1:1\nunit = 2\nactivation = softmax\n"
    )
    trainer("train")
    report = export(trainer, "--quantize=int8", "--int8-io", "--header", "8-bit net.h")
    (tmp_path / "main.c").write_text(PROGRAM)
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run([*language, *strict, "main.c", "-o", "main"], cwd=tmp_path, check=True)
    printed = subprocess.run([tmp_path / "main"], capture_output=True, check=True).stdout
    text = "\n".join([f"2 2 {report['arena_bytes']} 0", *labels, ""])
    assert printed == text.encode() + (tmp_path / "model.tflite").read_bytes()
