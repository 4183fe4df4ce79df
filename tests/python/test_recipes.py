"""Each recipe's commands, on a little made-up data, and the C that they write."""

import json
import os
import re
import subprocess
import wave

import numpy as np
import pytest
from PIL import Image
from runtimes import export, run_micro

WARNINGS = ["-Wall", "-Wextra", "-Wconversion", "-pedantic", "-Werror"]
random = np.random.default_rng(0)


def write_table(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(header + "\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))


def write_clip(path, samples):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as clip:
        clip.setparams((1, 2, 8000, 0, "NONE", ""))
        clip.writeframes(samples.astype("<i2").tobytes())


def swings(rate, rows):
    angles = 2 * np.pi * (rate * np.arange(rows)[:, None] + random.random(3))
    return (np.sin(angles) + 0.1 * random.normal(size=(rows, 3))).round(3)


def chirp(start, end):
    hertz = np.linspace(start, end, 2400) * random.uniform(0.9, 1.1)
    return 8000 * np.hanning(2400) * np.sin(2 * np.pi * np.cumsum(hertz) / 8000)


def sensors(folder):
    for name, rate in [("walk", 0.04), ("run", 0.13)]:
        for take in range(5):
            write_table(folder / f"moves/{name}/{take}.csv", "ax,ay,az", swings(rate, 400))
    write_table(folder / "day.csv", "ax,ay,az", [*swings(0.04, 300), *swings(0.13, 300)])


def anomalies(folder):
    write_table(folder / "pump.csv", "x,y,z", swings(0.11, 1100))
    rows = [(*row, "ok") for row in swings(0.11, 300)] + [
        (*row, "worn") for row in swings(0.3, 200)
    ]
    write_table(folder / "faults.csv", "x,y,z,state", rows)


def forecasts(folder):
    write_table(folder / "demand.csv", "demand,temperature,wind", swings(1 / 24, 400))


def sound(folder):
    for word, ends in [("up", (400, 1600)), ("down", (1600, 400))]:
        for take in range(25):
            write_clip(folder / f"words/{word}/{take}.wav", chirp(*ends))
    pause = 30 * random.normal(size=8000)
    write_clip(folder / "meeting.wav", np.concatenate([pause, chirp(400, 1600), pause]))


def tables(folder):
    values = random.normal(size=(300, 3)).round(2)
    rows = [(a, b, "web" if c > 0 else "shop", "yes" if a > 0.8 else "no") for a, b, c in values]
    for name in ("orders", "new"):
        write_table(folder / f"{name}.csv", "amount,age,channel,fraud", rows)


def picture(path, bright):
    """Noise, which is brighter where `bright` is true."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((random.integers(0, 100, (16, 16)) + 150 * bright).astype(np.uint8)).save(path)


def pictures(folder):
    stripes = np.arange(16) % 4 < 2
    for take in range(30):
        picture(folder / f"photos/upright/{take}.png", stripes)
        picture(folder / f"photos/level/{take}.webp", stripes[:, None])
    picture(folder / "new.jpg", stripes)


def segmentation(folder):
    (folder / "roads/masks").mkdir(parents=True)
    for take in range(30):
        road = np.tile(np.abs(np.arange(16) - take % 16) < 4, (16, 1))
        picture(folder / f"roads/images/{take}.jpg", road)
        Image.fromarray(road).save(folder / f"roads/masks/{take}.png")
    picture(folder / "new.jpg", road)


# What makes each page's data, and what its commands must print.
RECIPES = {
    sensors: r"day.csv:2-\d+: walk .*-601: run",
    anomalies: r"auc +(1\.0|0\.99).*normal \(score.*anomaly \(score",
    forecasts: r"last value.*demand\+12 = ",
    sound: r"0\.0-[\d.]+s: silence.*s: up .*-2\.3s: silence",
    tables: r"new.csv:2: (yes|no) .*5 folds.*`yes` from",
    pictures: r"rotate.*uint8.*new.jpg: upright",
    segmentation: r"\niou +(1\.0|0\.9).*uint8",
}


def compile_example(folder):
    for name in (
        "micro/micro_interpreter",
        "micro/micro_mutable_op_resolver",
        "schema/schema_generated",
    ):
        stand_in = folder / f"tensorflow/lite/{name}.h"
        stand_in.parent.mkdir(parents=True, exist_ok=True)
        stand_in.write_text('#include "micro.h"\n')
    methods = re.findall(r"\.(Add\w+)\(\)", (folder / "model.h").read_text())
    ops = "-DOPS=" + "".join(f"TfLiteStatus {method}();" for method in methods)
    includes = f"-I{os.path.dirname(__file__)}/../c"
    command = [
        "g++",
        "-std=c++17",
        "-c",
        "-Wall",
        "-Wextra",
        "-Werror",
        includes,
        ops,
        "model_example.cc",
    ]
    subprocess.run(command, cwd=folder, check=True)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.__name__)
def test_a_recipe_runs(recipe, trainer_path, repository, tmp_path, monkeypatch):
    recipe(tmp_path)
    (tmp_path / "trainer").symlink_to(trainer_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    page = (repository / f"docs/recipes/{recipe.__name__}.md").read_text()
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)
    assert re.search(RECIPES[recipe], printed, re.DOTALL), printed
    if "--header" in script:
        compile_example(tmp_path)


@pytest.mark.parametrize(("window", "hop"), [(256, 160), (200, 80), (154, 300)])
def test_the_front_end_in_c_gives_our_features(window, hop, trainer, repository, tmp_path):
    sound(tmp_path)
    trainer("init", "words")
    frames = ["--set", f"spectrogram.window={window}", "--set", f"spectrogram.hop={hop}"]
    trainer("train", "--set", "model.epochs=40", *frames)
    report = export(trainer, "--quantize", "int8", "--int8-io", "--header", "model.h")
    assert report["float_layers"] == [] and not {"QUANTIZE", "DEQUANTIZE"} & set(report["ops"])
    source = repository / "tests/c/front_end.c"
    subprocess.run(["gcc", "-std=c11", "-O2", *WARNINGS, "-I.", source], cwd=tmp_path, check=True)

    # On a board it needs nothing but the compiler's own division, and no more flash than is reported.
    (tmp_path / "use.c").write_text(
        '#include "model.h"\nconst void *use[] = {model_front_end_reset, model_front_end_push, model_tflite};'
    )
    subprocess.run(
        ["arm-linux-gnueabihf-gcc", "-Os", "-ffreestanding", "-fno-stack-protector", "-c", "use.c"],
        cwd=tmp_path,
        check=True,
    )
    needed = subprocess.check_output(["nm", "-uj", "use.o"], cwd=tmp_path, text=True).split()
    assert all(name.startswith(("__aeabi", "_GLOBAL", "memset")) for name in needed), needed
    sizes = subprocess.check_output(["size", "use.o"], cwd=tmp_path, text=True).splitlines()[1]
    assert int(sizes.split()[3]) <= report["flash_bytes"]

    (tmp_path / "mel.ini").write_text(
        "[Model]\n[mel]\ntype = log_mel\ninput_shape = 2400\nsample_rate = 8000\n"
        f"window = {window}\nhop = {hop}\nbands = 24\nepsilon = 1e-6\n"
    )
    for ends, word in [((400, 1600), 1), ((1600, 400), 0)]:
        samples = (chirp(*ends) + 100 * random.normal(size=2400)).astype("<i2")
        write_clip(tmp_path / "clip.wav", samples)
        ours = np.array(json.loads(trainer("predict", "mel.ini", "clip.wav", "--json"))["values"])
        written = subprocess.check_output([tmp_path / "a.out"], input=samples.tobytes())
        bands = np.frombuffer(written[: 4 * len(ours)], np.float32)
        np.testing.assert_allclose(bands, ours, atol=2e-3)
        (given,) = report["inputs"]
        features = given["scale"] * (
            np.frombuffer(written[4 * len(ours) :], np.int8) - float(given["zero_point"])
        )
        assert np.median(np.abs(features - ours)) < given["scale"] / 2

        arena = report["arena_bytes_without_esp_nn"]
        (heard,) = run_micro(tmp_path / "model.tflite", features[None], arena)
        predicted = json.loads(trainer("predict", "model.tflite", "clip.wav", "--json"))
        assert heard.argmax() == word
        np.testing.assert_allclose(heard, predicted["values"], atol=0.05)


def test_a_table_with_a_threshold_runs_in_micro(trainer, tmp_path):
    tables(tmp_path)
    trainer("init", "orders.csv")
    trainer("train", "--set", "model.epochs=20")
    report = export(trainer, "--quantize", "int8", "--threshold", "yes=0.2")
    rows = np.array([[amount, 0, 0, 1] for amount in np.linspace(-2, 2, 41)], np.float32)
    for older in (False, True):
        answers = run_micro(tmp_path / "model.tflite", rows, report["arena_bytes"], older)
        assert list(answers[:, 2]) == list(answers[:, 1] >= 0.2)
        assert list(answers[[0, -1], 2]) == [0, 1]
