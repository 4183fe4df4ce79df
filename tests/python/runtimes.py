"""Run `.tflite` files in LiteRT and TFLite Micro, and find the models to test them with."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from numpy.typing import NDArray

Array = NDArray[Any]
Trainer = Callable[..., str]

REPOSITORY = Path(__file__).resolve().parents[2]
# NNTrainer's files and the conformance cases are kept beside the repository.
SHARED = Path(os.environ.get("TRAINER_SHARED", REPOSITORY.parent / "shared"))
# A Python with the packages of `requirements-older.txt`.
OLDER_PYTHON = Path(os.environ.get("OLDER_PYTHON", REPOSITORY / "target/ci/older/bin/python"))

OP_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}


def export(trainer: Trainer, *arguments: object) -> dict[str, Any]:
    report: dict[str, Any] = json.loads(trainer("export", "--tflite", "--json", *arguments))
    return report


def load(path: Path, xnnpack: bool = True) -> Any:
    resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver, num_threads=1)
    interpreter.allocate_tensors()
    return interpreter


def stored(values: Array, details: dict[str, Any]) -> Array:
    """Real values as an input takes them."""
    scale, zero = details["quantization"]
    if scale:
        limits = np.iinfo(details["dtype"])
        values = np.clip(np.round(values / scale) + zero, limits.min, limits.max)
    return np.asarray(values, details["dtype"]).reshape(details["shape"])


def real(values: Array, details: dict[str, Any]) -> Array:
    scale, zero = details["quantization"]
    flat: Array = values.astype(np.float32).ravel()
    return (flat - zero) * scale if scale else flat


def split_inputs(row: Array, inputs: Sequence[dict[str, Any]]) -> list[Array]:
    ends = np.cumsum([np.prod(details["shape"]) for details in inputs])
    return [stored(*pair) for pair in zip(np.split(row, ends[:-1]), inputs, strict=True)]


def run_litert(path: Path, rows: Array, xnnpack: bool = True) -> Array:
    """One call per row. A row holds the inputs back to back, and so does a result the outputs."""
    interpreter = load(path, xnnpack)
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    results = []
    for row in rows.reshape(len(rows), -1):
        for details, values in zip(inputs, split_inputs(row, inputs), strict=True):
            interpreter.set_tensor(details["index"], values)
        interpreter.invoke()
        parts = [real(interpreter.get_tensor(details["index"]), details) for details in outputs]
        results.append(np.concatenate(parts))
    return np.array(results)


class CannotRun(Exception):
    pass


@functools.cache
def worker(older: bool) -> "subprocess.Popen[str]":
    command = [OLDER_PYTHON if older else sys.executable, Path(__file__).with_name("worker.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_in_worker(path: Path, rows: Array, arena: int | None, older: bool) -> Array:
    described = Interpreter(str(path))
    inputs, outputs = described.get_input_details(), described.get_output_details()
    calls = [split_inputs(row, inputs) for row in rows.reshape(len(rows), -1)]
    arrays = path.with_suffix(".npz")
    np.savez(arrays, *map(np.array, zip(*calls, strict=True)))
    child = worker(older)
    assert child.stdin and child.stdout
    job = {"path": str(path), "arena": arena, "arrays": str(arrays), "outputs": len(outputs)}
    print(json.dumps(job), file=child.stdin, flush=True)
    if int(child.stdout.readline()):
        raise CannotRun(f"{path.name}, with {arena=} and {older=}")
    results = zip(np.load(arrays).values(), outputs, strict=True)
    return np.hstack([real(*pair).reshape(len(rows), -1) for pair in results])


def run_micro(path: Path, rows: Array, arena: int, older: bool = False) -> Array:
    """As `run_litert`, in TFLite Micro with an arena of this many bytes."""
    return run_in_worker(path, rows, arena, older)


def run_older_lite(path: Path, rows: Array) -> Array:
    """As `run_litert`, in TensorFlow Lite 2.14."""
    return run_in_worker(path, rows, None, older=True)


def predict(trainer: Trainer, folder: Path, model: Path, rows: Array, *options: object) -> Array:
    """As `run_litert`, with `trainer predict`."""
    rows.astype("<f4").tofile(folder / "inputs.dat")
    trainer("predict", model, folder / "inputs.dat", "-o", folder / "outputs.dat", *options)
    return np.fromfile(folder / "outputs.dat", "<f4").reshape(len(rows), -1)


def operators(path: Path) -> list[tuple[str, bool]]:
    """Each operator's name, and whether it touches a float32 tensor."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
    graph = model.subgraphs[0]

    def describe(operator: Any) -> tuple[str, bool]:
        types = [graph.tensors[i].type for i in [*operator.inputs, *operator.outputs] if i >= 0]
        code = model.operatorCodes[operator.opcodeIndex].builtinCode
        return OP_NAMES[code], schema.TensorType.FLOAT32 in types

    return [describe(operator) for operator in graph.operators]


def float_operators(path: Path) -> list[str]:
    conversions = ("QUANTIZE", "DEQUANTIZE")
    return [name for name, is_float in operators(path) if is_float and name not in conversions]


def digits() -> tuple[Array, Array]:
    """The raw pixels and the labels of the digits in `datasets/`."""
    table = np.loadtxt(REPOSITORY / "datasets/digits.csv", delimiter=",", skiprows=1)
    return table[:, :-1].astype(np.float32), table[:, -1].astype(int)


def trained(trainer: Trainer, folder: Path, shape: str, layers: str) -> Array:
    """Train `model.ini` briefly on the digits, seen in this shape. Returns their raw pixels."""
    (folder / "model.ini").write_text(
        f"[Model]\nloss = cross\nepochs = 3\nbatch_size = 32\n"
        f"[Optimizer]\ntype = adam\nlearning_rate = 0.01\n"
        f"[train_set]\ntype = csv\npath = {REPOSITORY / 'datasets/digits.csv'}\n"
        f"label = digit\nscale = 0.0625\n"
        f"[pixels]\ntype = input\ninput_shape = {shape}\n{sections(layers)}"
        f"[flat]\ntype = flatten\n[digit]\ntype = fully_connected\nunit = 10\nactivation = softmax\n"
    )
    trainer("train")
    return digits()[0]


def sections(layers: str) -> str:
    """Layers written one to a line, as `name type key=value ...`, in INI form."""
    lines = [line.split() for line in layers.strip().splitlines()]
    return "".join(
        "\n".join([f"[{name}]", f"type={kind}", *keys, ""]) for name, kind, *keys in lines
    )


# Input shapes and layers of the families that int8 leaves no float op in.
FAMILIES = {
    "dense": ("1:1:64", "a fully_connected unit=32\nb batch_normalization activation=leaky_relu"),
    "colour": (
        "4:4:4",
        """a conv2d filters=8 kernel_size=3 padding=same
           b batch_normalization activation=relu
           c pooling2d pooling=max pool_size=2 stride=2""",
    ),
    "conv1d": ("8:1:8", "a conv1d filters=12 kernel_size=3 padding=causal activation=swish"),
    "depthwise": (
        "1:8:8",
        """a conv2d filters=6 kernel_size=3 stride=2 padding=1 activation=relu6
           b depthwiseconv2d filters=12 kernel_size=3 padding=same activation=hard_swish
           c conv2d filters=16 kernel_size=1 groups=2 activation=elu
           d pooling2d pooling=average pool_size=3 stride=2 padding=1""",
    ),
    "residual": (
        "1:8:8",
        """a conv2d filters=16 kernel_size=3 padding=same activation=relu
           b conv2d filters=16 kernel_size=3 padding=same
           c addition input_layers=a,b activation=relu
           d concat input_layers=a,c axis=1
           e pooling2d pooling=global_average""",
    ),
    "decoder": (
        "1:8:8",
        """a conv2d filters=4 kernel_size=3 stride=2 activation=tanh
           b conv2dtranspose filters=4 kernel_size=3 stride=2 padding=1 activation=relu
           c upsample2d upsample=bilinear kernel_size=2""",
    ),
}

RECURRENT = {
    "gru": ("1:8:8", "a gru unit=24"),
    "lstm": ("1:16:4", "a lstm unit=12 return_sequences=true\nb lstm unit=16"),
}

ATTENTION = (
    "1:8:8",
    """a fully_connected unit=16
       b multi_head_attention num_heads=2 input_layers=a,a,a causal_mask=true
       c layer_normalization axis=3 activation=gelu""",
)


def read_case(case: Path) -> tuple[Any, np.ndarray, np.ndarray]:
    """A conformance case's description, its input rows and their known outputs."""
    spec = json.loads((case / "case.json").read_text())
    width = sum(np.prod(tensor["shape"]) for tensor in spec["inputs"])
    rows = np.fromfile(case / "input.dat", "<f4").reshape(-1, width)
    expected = np.fromfile(case / "output.dat", "<f4").reshape(len(rows), -1)
    return spec, rows, expected
