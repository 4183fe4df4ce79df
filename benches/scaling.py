"""Estimate how the race models would scale over a network, from what one rank is measured to do.

Each machine is taken to be one core of this one, with the model's own batch as its share.
"""

import argparse
import math
import tempfile
from pathlib import Path

from models import STANDARD
from race import MODELS, measure, prepare, run_trainer, step_ms

MACHINES = (4, 16, 64)
# Bytes per second, and seconds for one message.
NETWORKS = {"1 Gb/s": (125e6, 100e-6), "10 Gb/s": (1250e6, 30e-6), "100 Gb/s": (12500e6, 2e-6)}


def speed_up(seconds: float, sums: int, size: int, machines: int, rate: float, delay: float) -> float:
    """Each sum over ranks halves and then doubles its values; nothing overlaps with computing."""
    waiting = sums * 2 * math.log2(machines) * delay + 2 * (1 - 1 / machines) * size / rate
    return machines * seconds / (seconds + waiting)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", type=lambda path: Path(path).resolve())
    parser.add_argument("models", nargs="*", default=list(STANDARD), help=f"of: {', '.join(MODELS)}")
    parser.add_argument("--mpirun", default="mpirun")
    args = parser.parse_intermixed_args()

    counts = " / ".join(map(str, MACHINES))
    print(f"| Model | ms | Exchanges | MB | {' | '.join(NETWORKS)} |   (on {counts} machines)")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            model, steps = prepare(name, Path(folder))
            seconds = step_ms(run_trainer(args.trainer, "f32", model, 1), steps) / 1000
            train = [args.trainer, "train", model, "--json", "--profile", "--max-steps", 2]
            events, _ = measure([args.mpirun, "-n", 2, *train], model.parent)
        (profile,) = (event for event in events if event["event"] == "profile")
        sums, size = profile["exchanges"], profile["bytes_exchanged"]
        # One more sum decides whether to stop.
        estimates = (
            " / ".join(f"{speed_up(seconds, sums + 1, size, count, *network):.1f}" for count in MACHINES)
            for network in NETWORKS.values()
        )
        measured = f"{1000 * seconds:.1f} | {sums} | {size / 2**20:.2f}"
        print(f"| `{name}` | {measured} | {' | '.join(estimates)} |", flush=True)


if __name__ == "__main__":
    main()
