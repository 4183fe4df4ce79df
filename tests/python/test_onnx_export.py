"""`export --onnx`, in ONNX's checker and in ONNX Runtime."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from runtimes import SHARED, export, load, read_case

CASES = sorted(path.parent for path in SHARED.glob("conformance/cases/*/case.json"))


def run_onnx(path, rows):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    shapes = {given.name: given.shape[1:] for given in session.get_inputs()}
    parts = np.split(rows, np.cumsum([np.prod(shape) for shape in shapes.values()])[:-1], axis=1)
    fed = {name: part.reshape(-1, *shapes[name]) for name, part in zip(shapes, parts, strict=True)}
    return np.hstack([output.reshape(len(rows), -1) for output in session.run(None, fed)])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(trainer, tmp_path, case):
    spec, rows, expected = read_case(case)
    weights = ["--weights", case / "init.bin"] if spec["weights"] else []
    trainer("export", case / "model.ini", "--onnx", *weights)
    trainer("predict", "model.onnx", case / "input.dat", "-o", "ours.dat")
    ours = np.fromfile(tmp_path / "ours.dat", "<f4").reshape(len(rows), -1)
    limits = spec["tolerances"]["output_rtol"], spec["tolerances"]["output_atol"]
    for outputs in (ours, *(run_onnx(tmp_path / "model.onnx", it) for it in (rows, rows[:1]))):
        np.testing.assert_allclose(outputs, expected[: len(outputs)], *limits)


def test_a_table_model_takes_raw_rows_and_names_its_classes(trainer, repository, tmp_path):
    trainer("init", repository / "datasets/digits.csv", "--label", "digit")
    trainer("train", "--set", "model.epochs=2")
    trainer("export", "--onnx")
    trainer("predict", "model.ini", repository / "datasets/digits.csv", "-o", "ours.dat")
    rows = np.loadtxt(repository / "datasets/digits.csv", np.float32, delimiter=",", skiprows=1)
    ours = np.fromfile(tmp_path / "ours.dat", "<f4").reshape(-1, 10)
    np.testing.assert_allclose(run_onnx(tmp_path / "model.onnx", rows[:, :64]), ours, atol=1e-5)
    metadata = {
        entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props
    }
    assert json.loads(metadata["output.labels"]) == list("0123456789")


PIXELS_AND_IDS = """
[Model]
loss = mse
[Optimizer]
type = sgd
[train_set]
type = dir
path = pictures
scale = 0.01
[image]
type = conv2d
input_shape = 3:6:6
filters = 2
kernel_size = 3
flatten = true
[out]
type = fully_connected
unit = 2
"""


@pytest.mark.parametrize("kind", [np.uint8, np.int32])
def test_an_app_may_supply_bytes_and_integers(kind, trainer, tmp_path):
    random = np.random.default_rng(0)
    model, shape, most = PIXELS_AND_IDS, (1, 3, 6, 6), 256
    if kind == np.int32:
        model = (
            "[Model]\nloss = mse\n[Optimizer]\ntype = sgd\n[train_set]\ntype = random\nmax = 9\n"
        )
        model += "[ids]\ntype = embedding\ninput_shape = 5\nin_dim = 9\nout_dim = 3\n"
        shape, most = (1, 5), 9
    values = random.integers(0, most, shape).astype(kind)
    # int8 takes its ranges from these.
    for name, pixels in [("a", np.resize(values, (3, 6, 6))), ("b", np.zeros((3, 6, 6)))]:
        (tmp_path / "pictures" / name).mkdir(parents=True)
        picture = Image.fromarray(pixels.astype(np.uint8).transpose(1, 2, 0))
        picture.save(tmp_path / f"pictures/{name}/1.png")
    (tmp_path / "model.ini").write_text(model)
    trainer("train", "--max-steps", 1)
    values.astype("<f4").tofile(tmp_path / "in.dat")
    expected = json.loads(trainer("predict", "model.ini", "in.dat", "--json"))["values"]

    trainer("export", "--onnx", "--integer-inputs")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (answer,) = session.run(None, {session.get_inputs()[0].name: values})
    np.testing.assert_allclose(answer.ravel(), expected, atol=1e-5)
    for options, limit in [([], 1e-5), (["--quantize=int8", "--tolerance=100"], 0.3)]:
        export(trainer, "--integer-inputs", "--layout=nchw", *options)
        interpreter = load(tmp_path / "model.tflite")
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], values)
        interpreter.invoke()
        answer = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
        np.testing.assert_allclose(answer.ravel(), expected, atol=limit)
        ours = json.loads(trainer("predict", "model.tflite", "in.dat", "--json"))["values"]
        np.testing.assert_allclose(ours, expected, atol=limit)
