"""Train models on random data, and print each one's peak memory beside what `inspect` predicts."""

import argparse
import json
import math
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from race import measure

SAMPLES = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=lambda path: Path(path).resolve())
    parser.add_argument("models", nargs="+", type=Path, help="files with one input and one output")
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    args = parser.parse_intermixed_args()
    keys = ["model.epochs=2", "train_set.type=file", "train_set.path=train.dat", *args.set]
    options = ["--json", "--threads", "2", *(word for key in keys for word in ("--set", key))]

    print(f"{'model':16} {'peak MB':>8} {'predicted':>9} {'ms/step':>9}")
    for model in (path.resolve() for path in args.models):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            inspect = [args.trainer, "inspect", model, *options]
            plan = json.loads(subprocess.check_output(inspect, cwd=folder))
            ends = (plan["layers"][0], plan["layers"][-1])
            width = sum(math.prod(layer["output_shapes"][0][-3:]) for layer in ends)
            np.random.default_rng(0).random((SAMPLES, width), np.float32).tofile(folder / "train.dat")
            events, peak = measure([args.trainer, "train", model, *options], folder)
        step_ms = 1000 * events[1]["train_seconds"] / events[0]["steps"]
        predicted = plan["training_memory_bytes"] / 2**20
        print(f"{model.stem:16} {peak:8.1f} {predicted:9.1f} {step_ms:9.1f}", flush=True)


if __name__ == "__main__":
    main()
