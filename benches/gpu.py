"""Train the race models on the GPU engine: what a step asks of any device, and its time beside PyTorch.

A software device gives no times. PyTorch runs eagerly on CUDA or Metal, if it has either.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from models import STANDARD
from race import HERE, MODELS, measure, prepare, step_ms

COUNTS = ("dispatches", "bytes_moved", "bytes_uploaded", "bytes_read_back")


def torch_device() -> str | None:
    import torch

    return "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=lambda path: Path(path).resolve())
    parser.add_argument("models", nargs="*", default=list(STANDARD), help=f"of: {', '.join(MODELS)}")
    parser.add_argument("--device", type=int, default=0)
    args = parser.parse_intermixed_args()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (listing,), _ = measure([args.trainer, "devices", "--json"], folder)
        device = listing["devices"][args.device]
        is_timed = device["kind"] != "software"
        peer = torch_device() if is_timed else None
        print(f"{device['name']}, {device['driver']}")
        times = ["ms/step"] * is_timed + ["PyTorch", "speed-up"] * bool(peer)
        print(f"{'model':16}" + "".join(f"{title:>17}" for title in [*COUNTS, *times]))
        for model_name in args.models:
            model, steps = prepare(model_name, folder)
            train = [args.trainer, "train", model, "--json", "--device", args.device]
            events, _ = measure([*train, "--profile", "--max-steps", 1], folder)
            (profile,) = (event for event in events if event["event"] == "profile")
            line = f"{model_name:16}" + "".join(f"{profile[key]:17,}" for key in COUNTS)
            if is_timed:
                events, _ = measure(train, folder)
                ours = step_ms([e["train_seconds"] for e in events if e["event"] == "epoch"], steps)
                line += f"{ours:17.2f}"
            if peer:
                twin = [sys.executable, HERE / "twin.py", model, "train.dat", "eager", 2, peer]
                theirs = step_ms(measure(twin, folder)[0][0]["seconds"], steps)
                line += f"{theirs:17.2f}{theirs / ours:16.2f}x"
            print(line, flush=True)


if __name__ == "__main__":
    main()
