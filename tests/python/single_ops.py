"""Files of one operator, as another converter might write them, for each op and type."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

IMAGE = [1, 4, 4, 2]
TYPES = ("float32", "int8", "uint8", "int16", "int32")
# Scales and zero points in int8: of most tensors, and of the results that have fixed ones.
USUAL = (0.07, -10)
FIXED = {
    "LOGISTIC": (1 / 256, -128),
    "SOFTMAX": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (1 / 16, 127),
}


@dataclass
class Op:
    """An operand is the shape of an input, an int32 array, or a role and a constant's shape."""

    name: str
    operands: list[Any]
    results: list[list[int]]
    table: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    result_type: str = ""


def ints(*values: Any) -> Any:
    return np.array(values, np.int32)


STEPS = {"strideW": 1, "strideH": 1}
POOL = {"strideW": 2, "strideH": 2, "filterWidth": 2, "filterHeight": 2}
UNARY = """ABS COS ELU EXP FLOOR GELU HARD_SWISH L2_NORMALIZATION LOG LOGISTIC LOG_SOFTMAX NEG RELU
           RELU6 RELU_N1_TO_1 RSQRT SIN SQRT SQUARE TANH"""
COMPARISONS = "EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL"
BIAS, MARGIN = ("bias", [2]), ints([0, 0], [1, 1], [1, 1], [0, 0])
HALVES = [[1, 4, 4, 1]] * 2

OPS = [
    *(Op(name, [IMAGE], [IMAGE]) for name in UNARY.split()),
    *(Op(name, [IMAGE] * 2, [IMAGE], name.title()) for name in ("ADD", "SUB", "MUL", "DIV")),
    *(
        Op(name, [IMAGE] * 2, [IMAGE])
        for name in ("ADD_N", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE")
    ),
    *(Op(name, [IMAGE] * 2, [IMAGE], result_type="bool") for name in COMPARISONS.split()),
    *(
        Op(name, [IMAGE, ints(1, 2)], [[1, 1, 1, 2]], "Reducer", {"keepDims": True})
        for name in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    ),
    *(
        Op(name, [IMAGE], [[1, 2, 2, 2]], "Pool2D", POOL)
        for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D")
    ),
    Op("CONV_2D", [IMAGE, ("filter", [2, 3, 3, 2]), BIAS], [IMAGE], "Conv2D", STEPS),
    Op(
        "DEPTHWISE_CONV_2D",
        [IMAGE, ("filter", [1, 3, 3, 2]), BIAS],
        [IMAGE],
        "DepthwiseConv2D",
        {**STEPS, "depthMultiplier": 1},
    ),
    Op(
        "TRANSPOSE_CONV",
        [ints(*IMAGE), ("filter", [2, 3, 3, 2]), IMAGE, BIAS],
        [IMAGE],
        "TransposeConv",
        STEPS,
    ),
    Op("FULLY_CONNECTED", [[1, 8], ("filter", [2, 8]), BIAS], [[1, 2]], "FullyConnected"),
    Op("BATCH_MATMUL", [[1, 3, 4], [1, 4, 2]], [[1, 3, 2]], "BatchMatMul"),
    Op("SOFTMAX", [IMAGE], [IMAGE], "Softmax", {"beta": 1.0}),
    Op("LEAKY_RELU", [IMAGE], [IMAGE], "LeakyRelu", {"alpha": 0.25}),
    Op("PRELU", [IMAGE, ("values", [1, 1, 2])], [IMAGE]),
    Op("CONCATENATION", [IMAGE] * 2, [[1, 4, 4, 4]], "Concatenation", {"axis": 3}),
    Op("RESHAPE", [IMAGE, ints(1, 32)], [[1, 32]]),
    Op("SQUEEZE", [IMAGE], [[4, 4, 2]], "Squeeze"),
    Op("EXPAND_DIMS", [[1, 8], ints(0)], [[1, 1, 8]]),
    Op("TRANSPOSE", [IMAGE, ints(0, 3, 1, 2)], [[1, 2, 4, 4]]),
    Op("BROADCAST_TO", [[1, 1, 4, 2], ints(*IMAGE)], [IMAGE]),
    Op("PAD", [IMAGE, MARGIN], [[1, 6, 6, 2]]),
    Op("PADV2", [IMAGE, MARGIN, ("values", [])], [[1, 6, 6, 2]]),
    Op("SLICE", [IMAGE, ints(0, 1, 1, 0), ints(1, 2, 2, 2)], [[1, 2, 2, 2]]),
    Op(
        "STRIDED_SLICE",
        [IMAGE, ints(0, 0, 0, 0), ints(*IMAGE), ints(1, 2, 2, 1)],
        [[1, 2, 2, 2]],
        "StridedSlice",
    ),
    Op("REVERSE_V2", [IMAGE, ints(1)], [IMAGE]),
    Op("SPLIT", [ints(3), IMAGE], HALVES, "Split", {"numSplits": 2}),
    Op("SPLIT_V", [IMAGE, ints(1, 1), ints(3)], HALVES, "SplitV", {"numSplits": 2}),
    Op("PACK", [[1, 8]] * 2, [[1, 2, 8]], "Pack", {"valuesCount": 2, "axis": 1}),
    Op("UNPACK", [IMAGE], [[1, 4, 4]] * 2, "Unpack", {"num": 2, "axis": 3}),
    Op("GATHER", [IMAGE, ints(3, 0)], [[1, 2, 4, 2]], "Gather", {"axis": 1}),
    Op("EMBEDDING_LOOKUP", [ints(3, 0), [4, 8]], [[2, 8]]),
    Op("FILL", [ints(1, 8), []], [[1, 8]]),
    Op("SELECT_V2", [("flags", IMAGE), IMAGE, IMAGE], [IMAGE]),
    Op("SHAPE", [IMAGE], [[4]], "Shape", {"outType": schema.TensorType.INT32}, "int32"),
    Op("RESIZE_BILINEAR", [IMAGE, ints(8, 8)], [[1, 8, 8, 2]], "ResizeBilinear"),
    Op("RESIZE_NEAREST_NEIGHBOR", [IMAGE, ints(8, 8)], [[1, 8, 8, 2]], "ResizeNearestNeighbor"),
    Op("DEQUANTIZE", [IMAGE], [IMAGE], result_type="float32"),
    *(Op(name, [IMAGE], [IMAGE], result_type=it) for name in ("CAST", "QUANTIZE") for it in TYPES),
]


def grid(kind: str, scale: float, zero: int) -> tuple[float, int] | None:
    """The grid of this type that covers the same range as one of int8."""
    grids = {"int8": (scale, zero), "uint8": (scale, zero + 128), "int16": (scale / 256, 0)}
    return grids.get(kind)


def write(
    path: Path,
    op: Op,
    kind: str,
    scales: tuple[float, ...] = (0.02,),
    result_on: tuple[float, int] = USUAL,
) -> None:
    """Write `op` on values of this type, with these scales for an integer filter."""
    random = np.random.default_rng(0)
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    graph.tensors, graph.inputs = [], []
    usual = None if op.name == "CAST" else grid(kind, *USUAL)

    def add(shape: Any, dtype: str, on: Any = None, values: Any = None) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape = f"t{len(graph.tensors)}", list(shape)
        tensor.type = getattr(schema.TensorType, dtype.upper())
        if on:
            tensor.quantization = schema.QuantizationParametersT()
            tensor.quantization.scale = np.atleast_1d(on[0]).tolist()
            tensor.quantization.zeroPoint = [on[1]] * np.size(on[0])
        if values is not None:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = np.frombuffer(np.array(values, dtype).tobytes(), np.uint8)
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def operand(given: Any) -> int:
        if isinstance(given, np.ndarray):
            return add(given.shape, "int32", values=given)
        if isinstance(given, list):
            graph.inputs.append(add(given, kind, usual))
            return int(graph.inputs[-1])
        role, shape = given
        steps = random.integers(-50, 50, shape)
        if role == "flags":
            return add(shape, "bool", values=steps > 0)
        if not usual:
            return add(shape, kind, values=steps / 50)
        if role == "bias":
            wide = "int64" if kind == "int16" else "int32"
            return add(shape, wide, (usual[0] * np.array(scales), 0), steps)
        zero = 128 * (kind == "uint8")
        if role == "filter":
            return add(shape, kind.replace("16", "8"), (scales, zero), steps + zero)
        return add(shape, kind, usual, steps + zero)

    result_type = op.result_type or kind
    fixed = FIXED.get(op.name, result_on)
    result_grid = grid(result_type, *fixed) if op.name != "CAST" else None
    if result_grid and op.name in FIXED and kind == "int16":
        result_grid = (max(fixed[0] / 256, 2**-15), 0)
    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    operator.inputs = [operand(given) for given in op.operands]
    operator.outputs = graph.outputs = [add(it, result_type, result_grid) for it in op.results]
    if op.table:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{op.table}Options")
        operator.builtinOptions = getattr(schema, f"{op.table}OptionsT")()
        vars(operator.builtinOptions).update(op.options)
    code.builtinCode = getattr(schema.BuiltinOperator, op.name)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = 2 if op.name == "BROADCAST_TO" else 1
    graph.operators, model.operatorCodes = [operator], [code]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
