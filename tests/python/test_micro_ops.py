"""What `inspect` says of TFLite Micro, for each op and type, against two real releases."""

import json
from dataclasses import replace

import numpy as np
import pytest
from runtimes import CannotRun, run_litert, run_micro
from single_ops import IMAGE, OPS, TYPES, Op, ints, write

FUSING = "Add Sub Mul Div Pool2D Conv2D DepthwiseConv2D TransposeConv FullyConnected Concatenation"
KEEP = {"keepDims": True}
DEEP = [2, 2, 2, 2, 2]
AWKWARD = [
    Op("SUM", [IMAGE, ints(1, 2, 3)], [[1, 1, 1, 1]], "Reducer", KEEP),
    Op("CONCATENATION", [[1, 2]] * 11, [[1, 22]], "Concatenation", {"axis": 1}),
    Op(
        "STRIDED_SLICE", [DEEP, ints(*[0] * 5), ints(*DEEP), ints(*[1] * 5)], [DEEP], "StridedSlice"
    ),
    Op("TRANSPOSE", [[*DEEP, 2], ints(5, 4, 3, 2, 1, 0)], [[*DEEP, 2]]),
    Op("LESS", [DEEP, [2, 1]], [DEEP], result_type="bool"),
    Op(
        "RESIZE_NEAREST_NEIGHBOR",
        [IMAGE, ints(7, 7)],
        [[1, 7, 7, 2]],
        "ResizeNearestNeighbor",
        {"halfPixelCenters": True},
    ),
]


def check(trainer, file, op, kind, **quantization):
    """Each release must run the file rightly if `inspect` says so, and else must not."""
    write(file, op, kind, **quantization)
    report = json.loads(trainer("inspect", file, "--json"))
    width = sum(np.prod(shape, dtype=int) for shape in op.operands if isinstance(shape, list))
    is_signed = op.name not in ("CAST", "DIV", "LOG", "POW", "RSQRT", "SQRT")
    rows = np.random.default_rng(0).uniform(-8 if is_signed else 1, 8, (3, width))

    def is_right(older):
        try:
            outputs = run_micro(file, rows, report["arena_bytes_without_esp_nn"] or 1 << 17, older)
        except CannotRun:
            return False
        try:
            expected = run_litert(file, rows, xnnpack=False)
        except RuntimeError:
            # LiteRT lacks a few of Micro's kernels.
            return True
        return np.abs(outputs - expected).max() < 0.15

    current = is_right(older=False)
    assert (report["arena_bytes"] is not None) == current, (kind, op.options, report)
    if current:
        assert (not report["older_micro_obstacles"]) == is_right(older=True), (kind, op.options)


# SHAPE runs, but only a file whose shapes are free has a use for it.
@pytest.mark.parametrize("op", [op for op in OPS if op.name != "SHAPE"], ids=lambda op: op.name)
def test_each_type(trainer, tmp_path, op):
    for kind in TYPES:
        check(trainer, tmp_path / "op.tflite", op, kind)


@pytest.mark.parametrize(
    "op", [op for op in OPS if op.table in FUSING.split()], ids=lambda op: op.name
)
def test_each_fused_activation(trainer, tmp_path, op):
    for code in (1, 2, 3):
        fused = replace(op, options={**op.options, "fusedActivationFunction": code})
        for kind in ("float32", "int8"):
            check(trainer, tmp_path / "op.tflite", fused, kind)


@pytest.mark.parametrize("op", AWKWARD, ids=lambda op: op.name)
def test_limits_of_shape(trainer, tmp_path, op):
    check(trainer, tmp_path / "op.tflite", op, "float32")


def test_scales(trainer, tmp_path):
    for op in OPS:
        if op.name in ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"):
            check(trainer, tmp_path / "op.tflite", op, "int8", scales=(0.02, 0.005))
        if op.name in ("RELU", "RELU6", "MAX_POOL_2D", "DIV", "ELU", "HARD_SWISH", "LEAKY_RELU"):
            check(trainer, tmp_path / "op.tflite", op, "int8", result_on=(0.03, -128))
