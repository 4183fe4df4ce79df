"""Exported files, run in LiteRT."""

import csv
import importlib
import importlib.util
import json
import re
import sys
import types

import numpy as np
import pytest
from PIL import Image
from runtimes import (
    ATTENTION,
    FAMILIES,
    RECURRENT,
    digits,
    export,
    float_operators,
    load,
    operators,
    predict,
    run_litert,
    trained,
)

MODELS = {**FAMILIES, **RECURRENT, "attention": ATTENTION}


def accuracy(outputs, labels):
    return np.mean(outputs.argmax(1) == labels)


def test_the_digits_net_matches_and_survives_int8(trainer, tmp_path, repository):
    model, file = repository / "configs/digits.ini", tmp_path / "digits.tflite"
    trainer("train", model)
    pixels, labels = digits()
    expected = predict(trainer, tmp_path, model, pixels)
    export(trainer, model)
    assert np.abs(run_litert(file, pixels) - expected).max() < 1e-4

    # With all the digits as the test set, the printed accuracy is of the same samples.
    table = repository / "datasets/digits.csv"
    keys = ["type=csv", f"path={table}", "label=digit"]
    report = export(trainer, model, "--quantize=int8", *[f"--set=test_set.{key}" for key in keys])
    assert report["samples"] == len(labels)
    assert report["float_accuracy"] == pytest.approx(accuracy(expected, labels))
    assert not float_operators(file)
    for xnnpack in (True, False):
        measured = accuracy(run_litert(file, pixels, xnnpack), labels)
        assert abs(measured - report["accuracy"]) <= 0.005
        assert abs(measured - report["float_accuracy"]) <= 0.01


def test_a_colour_net_takes_nhwc_and_is_fused(trainer, tmp_path):
    pixels = trained(trainer, tmp_path, *FAMILIES["colour"])[:20]
    expected = predict(trainer, tmp_path, tmp_path / "model.ini", pixels)
    export(trainer, "--batch", 20)
    file = tmp_path / "model.tflite"
    names = [name for name, _ in operators(file)]
    assert names == ["CONV_2D", "MAX_POOL_2D", "RESHAPE", "FULLY_CONNECTED", "SOFTMAX"]
    images = pixels.reshape(20, 4, 4, 4).transpose(0, 2, 3, 1)
    outputs = load(file).get_signature_runner("serving_default")(pixels=images)
    assert np.abs(outputs["digit"] - expected).max() < 1e-5


@pytest.mark.parametrize("name", MODELS)
def test_every_mode_agrees_with_the_model(trainer, tmp_path, name):
    pixels = trained(trainer, tmp_path, *MODELS[name])[:200]
    expected = predict(trainer, tmp_path, tmp_path / "model.ini", pixels)
    file = tmp_path / "model.tflite"
    modes = [
        ([], 1e-6),
        (["--quantize=fp16"], 1e-3),
        (["--quantize=dynamic"], 0.01),
        (["--quantize=int8"], 0.02),
        (["--quantize=int8", "--int8-io"], 0.02),
    ]
    for options, mean_error in modes:
        report = export(trainer, "--layout=nchw", *options)
        ours = predict(trainer, tmp_path, file, pixels)
        for xnnpack in (True, False):
            outputs = run_litert(file, pixels, xnnpack)
            assert np.abs(outputs - expected).mean() < mean_error, options
            assert np.abs(outputs - ours).mean() < mean_error / 2, options
        if "--quantize=int8" in options:
            assert (
                bool(float_operators(file)) == bool(report["float_layers"]) == (name == "attention")
            )
    assert load(file).get_input_details()[0]["dtype"] == np.int8


@pytest.mark.parametrize("name", MODELS)
def test_a_free_batch_can_be_resized(trainer, tmp_path, name):
    pixels = trained(trainer, tmp_path, *MODELS[name])[:5]
    file = tmp_path / "model.tflite"
    for options, tolerance in [([], 1e-5), (["--quantize=int8"], 0.05)]:
        export(trainer, "--batch=free", *options)
        one_by_one = run_litert(file, pixels)
        interpreter = load(file)
        details = interpreter.get_input_details()[0]
        shape = [5, *details["shape"][1:]]
        interpreter.resize_tensor_input(details["index"], shape, strict=True)
        interpreter.allocate_tensors()
        interpreter.set_tensor(details["index"], pixels.reshape(shape))
        interpreter.invoke()
        together = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        assert np.abs(together - one_by_one).max() < tolerance


def test_stepping_equals_the_whole_sequence(trainer, tmp_path):
    layers = "a lstm unit=12 return_sequences=true\nb gru unit=16"
    pixels = trained(trainer, tmp_path, "1:8:8", layers)[:10]
    expected = predict(trainer, tmp_path, tmp_path / "model.ini", pixels)
    export(trainer, "--streaming")
    step = load(tmp_path / "model.tflite").get_signature_runner()
    sizes = {"a/h": 12, "a/c": 12, "b/h": 16}
    for sequence, whole in zip(pixels.reshape(10, 8, 1, 8), expected, strict=True):
        state = {f"{name}_in": np.zeros((1, size), np.float32) for name, size in sizes.items()}
        for row in sequence:
            outputs = step(pixels=row, **state)
            state = {f"{name}_in": outputs[f"{name}_out"] for name in sizes}
        assert np.abs(outputs["digit"] - whole).max() < 1e-5


@pytest.fixture
def penguins(trainer, tmp_path, repository):
    """Trains on the four measurements. Returns them raw, with the species."""
    columns = ["bill_length_mm", "bill_depth_mm", "flipper_length_mm", "body_mass_g", "species"]
    with (repository / "datasets/penguins.csv").open() as table:
        rows = [[row[column] for column in columns] for row in csv.DictReader(table)]
    rows = [row for row in rows if row[0] not in ("", "NA")]
    (tmp_path / "birds.csv").write_text("\n".join(map(",".join, [columns, *rows])))
    trainer("init", "birds.csv", "--label", "species")
    trainer("train")
    return np.array([row[:4] for row in rows], np.float32), np.array([row[4] for row in rows])


def test_standardization_is_in_the_graph_and_survives_int8(trainer, tmp_path, penguins):
    measurements, species = penguins
    classes, labels = np.unique(species, return_inverse=True)
    for options in ([], ["--quantize=int8"]):
        export(trainer, *options)
        assert accuracy(run_litert(tmp_path / "model.tflite", measurements), labels) > 0.97
        lines = trainer("predict", "model.tflite", "birds.csv", "--json").splitlines()
        assert np.mean([json.loads(line)["class"] for line in lines] == classes[labels]) > 0.97


def test_an_app_can_repeat_the_described_image_handling(trainer, tmp_path):
    random = np.random.default_rng(0)
    for name in ("day/0", "day/1", "night/0", "night/1"):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        photo = random.integers(256, size=(45, 60, 3), dtype=np.uint8)
        Image.fromarray(photo).save(tmp_path / f"photos/{name}.png")
    (tmp_path / "model.ini").write_text(
        "[Model]\n[train_set]\ntype = dir\npath = photos\n"
        "[same]\ntype = flatten\ninput_shape = 1:10:16\n"
    )
    export(trainer)
    said = json.loads(trainer("inspect", "model.tflite", "--json"))["metadata"][0]["description"]
    assert "Pillow's BILINEAR" in said and "[batch, 10 rows, 16 columns, 1]" in said
    weights = np.array(re.search(r"grey = (\S+) R \+ (\S+) G \+ (\S+) B", said).groups(), float)
    grey = Image.fromarray((photo @ weights).astype(np.float32))
    repeated = np.ravel(grey.resize((16, 10), Image.Resampling.BILINEAR))
    trainer("predict", "model.tflite", "photos/night/1.png", "-o", "seen.dat")
    assert np.abs(np.fromfile(tmp_path / "seen.dat", "<f4") - repeated).max() <= 1


def googles_metadata_module(monkeypatch):
    """MediaPipe's metadata reader, without the packages above it, which need OpenCV and JAX."""
    [root] = importlib.util.find_spec("mediapipe").submodule_search_locations
    for name in ("mediapipe", "mediapipe.tasks", "mediapipe.tasks.python"):
        package = types.ModuleType(name)
        package.__path__ = ["/".join([root, *name.split(".")[1:]])]
        monkeypatch.setitem(sys.modules, name, package)
    return importlib.import_module("mediapipe.tasks.python.metadata.metadata")


@pytest.mark.usefixtures("penguins")
def test_googles_reader_opens_the_metadata(trainer, tmp_path, monkeypatch):
    export(trainer)
    reader = googles_metadata_module(monkeypatch).MetadataDisplayer
    displayer = reader.with_model_file(str(tmp_path / "model.tflite"))
    [graph] = json.loads(displayer.get_metadata_json())["subgraph_metadata"]
    assert "flipper_length_mm" in graph["input_tensor_metadata"][0]["description"]
    [labels] = graph["output_tensor_metadata"][0]["associated_files"]
    assert labels["type"] == "TENSOR_AXIS_LABELS"
    assert displayer.get_associated_file_buffer(labels["name"]) == b"Adelie\nChinstrap\nGentoo\n"
