"""Other people's `.tflite` files, against LiteRT."""

import importlib.metadata
import json
import subprocess

import numpy as np
import pytest
from ai_edge_litert._pywrap_tensorflow_lite_calibration_wrapper import CalibrationWrapper
from runtimes import FAMILIES, SHARED, digits, export, load, predict, run_litert, sections, trained

CONV4 = SHARED / "nntrainer-examples/SimpleShot/conv4_60classes.tflite"
needs_conv4 = pytest.mark.skipif(not CONV4.exists(), reason="NNTrainer's examples are not here")

MEDIAPIPE = [
    "iris_landmark",
    "hand_recrop",
    "face_detection_short_range",
    "face_landmark",
    "hand_landmark_lite",
    "hand_landmark_full",
    "palm_detection_lite",
    "palm_detection_full",
    "pose_landmark_full",
]

REFUSED = {
    "pose_detection": ["DENSIFY", "DEPTH_TO_SPACE"],
    "face_detection_full_range_sparse": ["DENSIFY", "DEPTH_TO_SPACE"],
    "selfie_segmentation": ["Convolution2DTransposeBias"],
    "selfie_segmentation_landscape": ["Convolution2DTransposeBias"],
    "face_landmark_with_attention": ["Landmarks2TransformMatrix", "TransformTensorBilinear"],
}


def packaged(package, name):
    files = importlib.metadata.files(package)
    return next(file for file in files if file.name == f"{name}.tflite").locate()


def check_against_litert(trainer, folder, file):
    interpreter = load(file)
    [details] = interpreter.get_input_details()
    rows = np.random.default_rng(0).random((2, np.prod(details["shape"])), np.float32)
    ends = np.cumsum([np.prod(output["shape"]) for output in interpreter.get_output_details()])
    ours = np.split(predict(trainer, folder, file, rows), ends[:-1], axis=1)
    theirs = np.split(run_litert(file, rows), ends[:-1], axis=1)
    for actual, expected in zip(ours, theirs, strict=True):
        assert np.abs(actual - expected).max() <= 1e-3 * np.abs(expected).max()


@pytest.mark.parametrize("name", MEDIAPIPE)
def test_mediapipe_models_match(trainer, tmp_path, name):
    check_against_litert(trainer, tmp_path, packaged("mediapipe", name))


@needs_conv4
def test_conv4_matches(trainer, tmp_path):
    check_against_litert(trainer, tmp_path, CONV4)


@pytest.mark.parametrize("name", REFUSED)
def test_unsupported_ops_are_all_named(trainer_path, name):
    command = [trainer_path, "inspect", packaged("mediapipe", name)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert all(op in done.stderr for op in REFUSED[name]), done.stderr


@pytest.mark.parametrize("name", ["residual", "depthwise"])
def test_files_from_googles_quantizer_match(trainer, tmp_path, name):
    pixels = trained(trainer, tmp_path, *FAMILIES[name])[:100]
    export(trainer)
    # The wrapper reads these bytes in place, and keeps no reference to them.
    content = (tmp_path / "model.tflite").read_bytes()
    calibrator = CalibrationWrapper(content, [], [])
    calibrator.Prepare()
    for image in pixels.reshape(-1, 1, 8, 8, 1):
        calibrator.FeedTensor([image])
    uint8, int8, int32 = (np.dtype(kind).num for kind in (np.uint8, np.int8, np.int32))
    file = tmp_path / "google.tflite"
    file.write_bytes(calibrator.QuantizeModel(uint8, int8, True, int8, int32, False, False))
    assert load(file).get_input_details()[0]["dtype"] == np.uint8
    difference = predict(trainer, tmp_path, file, pixels) - run_litert(file, pixels)
    assert np.abs(difference).mean() < 0.002


def conv4_model(folder, settings, head, train, test):
    """A model over the conv4 backbone, on these digits enlarged to its 32x32 colour input."""
    pixels, labels = digits()
    grid = np.arange(32) // 4
    for name, chosen in [("train", train), ("test", test)]:
        images = pixels[chosen].reshape(-1, 1, 8, 8)[:, :, grid][:, :, :, grid].repeat(3, axis=1)
        np.save(folder / f"{name}.npy", images)
        np.save(folder / f"{name}_labels.npy", labels[chosen])
    data = "[{0}_set]\ntype=npy\npath={0}.npy\nlabel_path={0}_labels.npy\nscale=0.0625\n"
    (folder / "model.ini").write_text(
        f"{settings}\n{data.format('train')}{data.format('test')}"
        f"[image]\ntype=input\ninput_shape=3:32:32\n[conv4]\nbackbone={CONV4}\n{sections(head)}"
    )
    return np.load(folder / "test.npy")


@needs_conv4
def test_conv4_fine_tunes_frozen_and_unfrozen(trainer, tmp_path):
    settings = "[Model]\nloss=cross\nepochs=4\nbatch_size=20\n[Optimizer]\ntype=adam"
    head = """flat flatten
              norm batch_normalization momentum=0.5
              digit fully_connected unit=10 activation=softmax learning_rate_factor=20"""
    images = conv4_model(tmp_path, settings, head, slice(200), slice(200, 300))
    counts, losses = [], []
    for trainable in ("false", "true"):
        option = f"--set=conv4.trainable={trainable}"
        counts.append(json.loads(trainer("inspect", option, "--json"))["trainable_parameters"])
        done = json.loads(trainer("train", option, "--json").splitlines()[-1])
        losses.append(done["train_loss"])
        assert json.loads(trainer("eval", option, "--json"))["accuracy"] > 0.7
        export(trainer, option)
        expected = predict(trainer, tmp_path, tmp_path / "model.ini", images[:4], option)
        outputs = run_litert(tmp_path / "model.tflite", images[:4].transpose(0, 2, 3, 1))
        assert np.abs(outputs - expected).max() < 1e-4
    assert counts[1] > counts[0] + 100_000
    assert losses[1] < losses[0]


@needs_conv4
def test_conv4_learns_from_five_shots(trainer, tmp_path):
    labels = digits()[1]
    shots = np.concatenate([np.flatnonzero(labels == digit)[:5] for digit in range(10)])
    head = "flat flatten\nunit preprocess_l2norm\nnearest centroid_knn num_class=10"
    conv4_model(tmp_path, "[Model]\nbatch_size=10", head, shots, slice(200, 400))
    trainer("train")
    assert json.loads(trainer("eval", "--json"))["accuracy"] > 0.5
    assert export(trainer)["largest_difference"] < 1e-4
