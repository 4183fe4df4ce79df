"""ONNX's own node tests: each passes, or is refused with the name of its op."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def is_plain(value):
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub"


def outcome(case, attempt, folder):
    model, (inputs, outputs) = onnx.ModelProto(), case.data_sets[0]
    model.CopyFrom(case.model)
    inputs, outputs = [as_array(it) for it in inputs], [as_array(it) for it in outputs]
    if not all(map(is_plain, inputs + outputs)) or all(
        it.dtype != np.float32 for it in inputs + outputs
    ):
        return "not of floats"
    # The first input is data. Exporters store the others, and data must be finite.
    fed = (
        [0]
        if inputs
        and inputs[0].size
        and np.isfinite(inputs[0]).all()
        and inputs[0].dtype == np.float32
        else []
    )
    for index, (given, value) in enumerate(zip(case.model.graph.input, inputs, strict=False)):
        if index not in fed:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.asarray(value), given.name)
            )
    # It keeps `predict` from taking a first axis for the batch.
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("unused", onnx.TensorProto.FLOAT, [1])
    )
    onnx.save(model, folder / "model.onnx")
    np.concatenate([inputs[index].ravel() for index in fed] + [[0]]).astype("<f4").tofile(
        folder / "in.dat"
    )

    done = attempt("predict", "model.onnx", "in.dat", "-o", "out.dat")
    if done.returncode:
        ops = set(re.findall(r'op_type: "(\w+)"', str(case.model)))
        assert any(op in done.stderr for op in ops), (case.name, done.stderr)
        return "op not accepted" if "uses ops that are not" in done.stderr else "refused"
    expected = np.concatenate([output.ravel().astype(np.float32) for output in outputs])
    ours = np.fromfile(folder / "out.dat", "<f4")
    # The cases' own tolerance, but for the rounding of float32 beside 0.
    is_right = ours.shape == expected.shape and np.allclose(
        ours, expected, case.rtol, max(case.atol, 1e-6), True
    )
    return "passes" if is_right else f"wrong: {case.name}"


def test_no_case_is_silently_wrong(attempt, repository, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    counts = Counter(outcome(case, attempt, tmp_path) for case in cases)
    assert [name for name in counts if name.startswith("wrong")] == []
    page = (repository / "docs/onnx.md").read_text()
    stated = re.search(r"(\d+) pass, and (\d+) are refused", page)
    assert [counts["passes"], counts["refused"]] == [int(it) for it in stated.groups()], counts
