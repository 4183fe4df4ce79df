"""Every conformance case in every mode, in current and older runtimes, and read back."""


import numpy as np
import pytest
from runtimes import SHARED, export, predict, read_case, run_litert, run_micro, run_older_lite

CASES = sorted(path.parent for path in SHARED.glob("conformance/cases/*/case.json"))
if not CASES:
    pytest.skip(f"there is no {SHARED}/conformance", allow_module_level=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(trainer, tmp_path, case):
    spec, rows, expected = read_case(case)
    largest = np.abs(expected).max()
    weights = ["--weights", case / "init.bin"] if spec["weights"] else []
    arguments = [case / "model.ini", *weights, "--layout=nchw", "--header=model.h"]
    file = tmp_path / "model.tflite"

    for mode in (None, "fp16", "dynamic", "int8"):
        # Random weights on a few samples need not survive quantizing; runtimes must still agree.
        options = [f"--quantize={mode}", "--tolerance=100"] if mode else []
        report = export(trainer, *arguments, *options)
        ours = predict(trainer, tmp_path, file, rows)
        results = [run_litert(file, rows, xnnpack) for xnnpack in (True, False)]
        if not report["micro_obstacles"]:
            assert not report["older_micro_obstacles"]
            arena = report["arena_bytes_without_esp_nn"]
            results += [run_micro(file, rows, arena, older) for older in (False, True)]
        results.append(run_older_lite(file, rows))
        if mode is None:
            tolerances = spec["tolerances"]
            for outputs in (ours, *results):
                np.testing.assert_allclose(
                    outputs, expected, tolerances["output_rtol"], tolerances["output_atol"]
                )
        # Runtimes round differently from each other, by a step or two in each operator.
        for outputs in results:
            assert np.abs(outputs - ours).mean() <= 0.02 * largest, mode
