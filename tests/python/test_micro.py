"""Exported files in the real TFLite Micro, and their C headers."""

import json
import subprocess

import numpy as np
import pytest
from runtimes import (
    FAMILIES,
    RECURRENT,
    export,
    predict,
    run_litert,
    run_micro,
    run_older_lite,
    sections,
    trained,
)

MODELS = {
    **FAMILIES,
    **RECURRENT,
    "three axes": ("1:8:8", "a conv2d filters=3 kernel_size=3\nb layer_normalization axis=1,2,3"),
}
ACTIVATIONS = "relu relu6 leaky_relu elu tanh sigmoid swish hard_swish softmax tanh_gelu"
# Layers that an activation is fused into, and layers that it must follow as an op of its own.
BEFORE_ACTIVATIONS = {
    "conv": "b conv2d filters=4 kernel_size=3",
    "transposed": "b conv2dtranspose filters=2 kernel_size=2",
    "maximum": "b pooling2d pooling=max pool_size=2",
    "average": "b pooling2d pooling=average pool_size=2",
    "sum": "b addition input_layers=a,a",
    "joined": "b concat input_layers=a,a axis=1",
}


@pytest.mark.parametrize("name", MODELS)
def test_it_runs_within_the_stated_arena(trainer, tmp_path, name):
    pixels = trained(trainer, tmp_path, *MODELS[name])[:50]
    file = tmp_path / "model.tflite"
    for options, tolerance in [([], 1e-6), (["--quantize=int8", "--int8-io"], 0.01)]:
        report = export(trainer, "--header=model.h", *options)
        assert_all_agree(file, pixels, report, tolerance)


def assert_all_agree(file, rows, report, tolerance):
    assert not report["micro_obstacles"] and not report["older_micro_obstacles"]
    expected, arena = run_litert(file, rows), report["arena_bytes_without_esp_nn"]
    micros = [run_micro(file, rows, arena, older) for older in (False, True)]
    for outputs in (*micros, run_older_lite(file, rows)):
        assert np.abs(outputs - expected).mean() < tolerance


@pytest.mark.parametrize("before", BEFORE_ACTIVATIONS)
@pytest.mark.parametrize("activation", ACTIVATIONS.split())
def test_every_activation_after_every_kind_of_layer(trainer, tmp_path, before, activation):
    random = np.random.default_rng(0)
    rows = random.normal(0, 5, (40, 36)).astype("<f4")
    rows.tofile(tmp_path / "rows.dat")
    layers = f"""a conv2d input_shape=1:6:6 filters=2 kernel_size=2
                 {BEFORE_ACTIVATIONS[before]} activation={activation}"""
    data = "[train_set]\ntype = file\npath = rows.dat\n"
    (tmp_path / "model.ini").write_text(f"[Model]\n{data}{sections(layers)}")
    count = json.loads(trainer("inspect", "--json"))["parameters"]
    random.normal(0, 0.3, count).astype("<f4").tofile(tmp_path / "weights.bin")
    file = tmp_path / "model.tflite"
    for options, share in [([], 1e-5), (["--quantize=int8"], 0.02)]:
        report = export(trainer, "--weights=weights.bin", *options)
        assert_all_agree(file, rows, report, share * run_litert(file, rows).std())


@pytest.mark.parametrize("name", ["dense", "depthwise", "gru"])
def test_the_older_lite_runs_the_other_modes(trainer, tmp_path, name):
    pixels = trained(trainer, tmp_path, *MODELS[name])[:50]
    file = tmp_path / "model.tflite"
    for mode in ("fp16", "dynamic"):
        export(trainer, f"--quantize={mode}")
        assert np.abs(run_older_lite(file, pixels) - run_litert(file, pixels)).mean() < 0.005


def test_a_scale_for_each_unit_is_said_to_need_a_newer_micro(trainer, tmp_path):
    pixels = trained(trainer, tmp_path, *MODELS["dense"])[:50]
    file = tmp_path / "model.tflite"
    report = export(trainer, "--quantize=int8", "--per-channel-dense")
    assert report["older_micro_obstacles"] == ["its FULLY_CONNECTED reads one scale per tensor"]
    newer, older = (run_micro(file, pixels, report["arena_bytes"], it) for it in (False, True))
    expected = run_litert(file, pixels)
    assert np.abs(newer - expected).mean() < 0.002 < np.abs(older - expected).mean()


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


LANGUAGES = [["gcc", "-std=c11"], ["g++", "-std=c++11", "-xc++"]]


def output_of(program, language, folder, given=b""):
    (folder / "main.c").write_text(program)
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    subprocess.run([*language, *strict, "main.c", "-o", "main"], cwd=folder, check=True)
    return subprocess.run([folder / "main"], input=given, capture_output=True, check=True).stdout


@pytest.mark.parametrize("language", LANGUAGES)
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
    printed = output_of(PROGRAM, language, tmp_path)
    text = "\n".join([f"2 2 {report['arena_bytes']} 0", *labels, ""])
    assert printed == text.encode() + (tmp_path / "model.tflite").read_bytes()


PREPARING = """
#include <stdio.h>
#include "pump.h"

int main(void) {
  float values[PUMP_INPUT_SIZE];
  int8_t tensor[PUMP_INPUT_SIZE];
  while (fread(values, sizeof values, 1, stdin)) {
    printf("%ld", pump_prepare_input(values, tensor));
    for (int i = 0; i < PUMP_INPUT_SIZE; i++) printf(" %d", tensor[i]);
    puts("");
  }
  return 0;
}
"""


@pytest.mark.parametrize(("language", "layout"), list(zip(LANGUAGES, ["nhwc", "nchw"])))
def test_the_header_prepares_columns_of_unlike_size(trainer, tmp_path, language, layout):
    signals = np.random.default_rng(0).normal(size=(300, 4, 3))
    windows = (signals * [0.002, 1, 700] + [0, -40, 90000]).astype("<f4")
    rows = [[*step, it.sum() > 0] for raw, it in zip(windows, signals) for step in raw]
    lines = ["strain,celsius,pascals,fault", *(",".join(map(str, row)) for row in rows)]
    (tmp_path / "log.csv").write_text("\n".join(lines))
    layers = """a conv1d input_shape=3:1:4 filters=6 kernel_size=2 flatten=true
                b fully_connected unit=2 activation=softmax"""
    (tmp_path / "model.ini").write_text(
        "[Model]\nloss = cross\nepochs = 5\nbatch_size = 20\n"
        "[Optimizer]\ntype = adam\nlearning_rate = 0.01\n[train_set]\ntype = csv\n"
        f"path = log.csv\nlabel = fault\nwindow = 4\nstandardize = true\n{sections(layers)}"
    )
    trainer("train")
    planar = windows.transpose(0, 2, 1)
    expected = predict(trainer, tmp_path, tmp_path / "model.ini", planar)
    report = export(trainer, "--quantize=int8", "--int8-io", "--header=pump.h", "--layout", layout)

    inputs = (windows if layout == "nhwc" else planar).reshape(300, -1)
    wild = np.array([np.nan, np.inf, -1e30, *inputs[0, 3:]], "<f4")
    printed = output_of(PREPARING, language, tmp_path, inputs.tobytes() + wild.tobytes())
    results = np.array([line.split() for line in printed.splitlines()], int)
    assert results[-1, :4].tolist() == [3, -128, 127, -128]
    assert results[:-1, 0].sum() <= 2
    [port] = report["inputs"]
    on_grid = (results[:-1, 1:] - port["zero_point"]) * port["scale"]
    outputs = run_micro(tmp_path / "model.tflite", on_grid, report["arena_bytes"], older=True)
    assert np.abs(outputs - expected).mean() < 0.01
