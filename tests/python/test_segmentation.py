"""Masks in each form that programs save them, from `init` to the masks that `predict` writes."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from runtimes import export, run_litert

COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def scene(random):
    """A red disc of class 1 and a green box of class 2, on noise."""
    mask = Image.new("L", (60, 40))
    for value, shape in [(1, "ellipse"), (2, "rectangle")]:
        x, y = random.integers(0, 40), random.integers(0, 22)
        getattr(ImageDraw.Draw(mask), shape)([x, y, x + 18, y + 16], value)
    classes = np.array(mask)
    return Image.fromarray(
        COLOURS[classes] + random.integers(0, 120, (40, 60, 3), np.uint8)
    ), classes


def with_palette(classes):
    mask = Image.fromarray(classes).convert("P")
    mask.putpalette(COLOURS.ravel().tolist() + [0] * 756 + [224, 224, 192])
    return mask


def with_border(classes):
    classes = classes.copy()
    classes[:2] = 255
    return classes


# How a mask is saved, and what a predicted one holds for each class.
FORMS = {
    "index": (".png", lambda it: Image.fromarray(with_border(it)), [0, 1, 2]),
    "palette": ("_mask.png", lambda it: with_palette(with_border(it)), [0, 1, 2]),
    "colours": (".bmp", lambda it: Image.fromarray(COLOURS[it]), COLOURS),
    "one bit": (".png", lambda it: Image.fromarray(it > 0), [0, 255, 255]),
    "soft edges": (
        ".jpg",
        lambda it: Image.fromarray(255 * (it > 0).astype(np.uint8)).filter(ImageFilter.SMOOTH),
        [0, 255, 255],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_masks_are_learnt_and_written_in_their_own_form(form, trainer, attempt, tmp_path):
    (ending, save, values), random = FORMS[form], np.random.default_rng(0)
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for index in range(40):
        picture, classes = scene(random)
        picture.save(tmp_path / f"data/images/{index}.png")
        save(classes).save(tmp_path / f"data/masks/{index}{ending}")
    assert ("255 (5.0%) is taken for" in trainer("init", "data", "--task", "segment")) == (
        form in ("index", "palette")
    )
    trainer("train", "--set", "model.epochs=15")
    scores = json.loads(trainer("eval", "--json"))
    matrix = np.array(scores["confusion"])
    both = matrix.diagonal()
    assert [it["iou"] for it in scores["classes"]] == pytest.approx(
        both / (matrix.sum(0) + matrix.sum(1) - both)
    )
    assert scores["iou"] > 0.9

    picture, classes = scene(random)
    picture.resize((120, 80)).save(tmp_path / "new.jpg")
    for model in ("model.ini", "model.tflite"):
        report = export(trainer)
        trainer("predict", model, "new.jpg", "-o", "found")
        found = Image.open(tmp_path / "found/new.png")
        assert found.size == (120, 80) and (found.mode == "P") == (form == "palette")
        assert (np.array(found)[::2, ::2] == np.array(values)[classes]).mean() > 0.95
    assert (
        report["outputs"][0]["shape"] == [1, 40, 64, len(matrix)]
        and "TRANSPOSE" not in report["ops"]
    )
    scores = run_litert(tmp_path / "model.tflite", np.array([picture.resize((64, 40))], np.float32))
    assert (scores.reshape(40, 64, -1).argmax(2) > 0).mean() == pytest.approx(
        (classes > 0).mean(), abs=0.03
    )
    (tmp_path / "drawn").mkdir()
    picture.save(tmp_path / "drawn/1.png")
    assert (
        "is no predicted mask"
        in attempt("predict", "model.ini", "drawn/1.png", "-o", "drawn").stderr
    )


def test_a_mask_of_16_bits_merges_no_classes(attempt, tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / "data" / folder).mkdir(parents=True)
    for index in range(5):
        scene(np.random.default_rng(index))[0].save(tmp_path / f"data/images/{index}.png")
        mask = np.tile(np.array([0, 1, 65535, 300], np.uint16), (40, 15))
        Image.fromarray(mask).save(tmp_path / f"data/masks/{index}.png")
    assert "holds the value 300" in attempt("init", "data", "--task", "segment").stderr
