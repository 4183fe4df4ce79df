"""Run `.tflite` files for another Python, whose numpy the runtimes here may not accept.

Each line of stdin holds the arguments of `serve`, as JSON. The answer is the exit status of a child
process, because TFLite Micro aborts on some files that it cannot run.
"""

import json
import os
import sys
import traceback
from typing import Any
from unittest.mock import MagicMock

import numpy as np

# The older Micro wheel imports all of TensorFlow, for file helpers that running a model never calls.
for name in ("tensorflow", "tensorflow.python.util", "tensorflow.python.platform"):
    sys.modules[name] = MagicMock()

from tflite_micro.python.tflite_micro import runtime


def in_micro(path: str, arena: int, calls: list[Any], outputs: int) -> list[Any]:
    micro = runtime.Interpreter.from_file(path, arena_size=arena)
    results = []
    for inputs in calls:
        for index, values in enumerate(inputs):
            micro.set_input(values, index)
        micro.invoke()
        results.append([micro.get_output(index) for index in range(outputs)])
    return results


def in_lite(path: str, calls: list[Any]) -> list[Any]:
    from tflite_runtime.interpreter import Interpreter

    lite = Interpreter(path, num_threads=1)
    lite.allocate_tensors()
    results = []
    for inputs in calls:
        for details, values in zip(lite.get_input_details(), inputs, strict=True):
            lite.set_tensor(details["index"], values)
        lite.invoke()
        results.append([lite.get_tensor(it["index"]) for it in lite.get_output_details()])
    return results


def serve(path: str, arena: int | None, arrays: str, outputs: int) -> None:
    """Replace the inputs in the `.npz` file `arrays` by the outputs. An arena means Micro."""
    calls = list(zip(*np.load(arrays).values(), strict=True))
    results = in_lite(path, calls) if arena is None else in_micro(path, arena, calls, outputs)
    np.savez(arrays, *map(np.array, zip(*results, strict=True)))


if __name__ == "__main__":
    for line in sys.stdin:
        if os.fork() == 0:
            os.dup2(2, 1)
            try:
                serve(**json.loads(line))
            except (RuntimeError, ValueError):
                traceback.print_exc(limit=0)
                os._exit(1)
            os._exit(0)
        print(os.wait()[1], flush=True)
