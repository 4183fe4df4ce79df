"""Long recurrences: exported as loops, and imported from the fused LSTM that Keras writes."""

import json

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from runtimes import export, operators, predict, run_litert, sections, trained
from test_micro import assert_all_agree

RECURRENCES = {
    "lstm": "a lstm unit=16",
    "gru": "a gru unit=16 return_sequences=true",
    "stacked": "a rnn unit=6 return_sequences=true\nb lstm unit=12",
    "both ways": "a lstm unit=6 bidirectional=true return_sequences=true",
}


@pytest.mark.parametrize("name", RECURRENCES)
def test_every_runtime_runs_a_loop_and_no_call_sees_the_one_before(trainer, tmp_path, name):
    pixels = trained(trainer, tmp_path, "1:32:2", RECURRENCES[name])[:30]
    file, expected = (
        tmp_path / "model.tflite",
        predict(trainer, tmp_path, tmp_path / "model.ini", pixels),
    )
    for options, tolerance in [
        ([], 1e-6),
        (["--quantize=int8", "--int8-io", "--tolerance=10"], 0.01),
    ]:
        report = export(trainer, *options)
        assert "WHILE" in dict(operators(file))
        rows = json.loads(trainer("inspect", file, "--json"))["layers"]
        ends = [row["output_type"] for row in rows if row["type"] == "WHILE"]
        assert ends and "int32" not in ends
        assert_all_agree(file, pixels, report, tolerance)
        for outputs in (run_litert(file, pixels), predict(trainer, tmp_path, file, pixels)):
            assert np.abs(outputs - expected).mean() < 2 * tolerance
    for mode in ("fp16", "dynamic"):
        export(trainer, f"--quantize={mode}")
        assert np.abs(run_litert(file, pixels) - expected).mean() < 0.01


def test_the_file_does_not_grow_with_the_steps(trainer, tmp_path):
    def size(steps):
        (tmp_path / "model.ini").write_text(
            "[Model]\nloss=mse\n[Optimizer]\ntype=sgd\n[train_set]\ntype=random\nnum_samples=2\n"
            + sections(f"a lstm unit=32 input_shape=1:{steps}:6")
        )
        trainer("train", "--out", f"run{steps}")
        export(trainer, "--weights", f"run{steps}/last.safetensors")
        return (tmp_path / "model.tflite").stat().st_size

    assert size(500) < 2 * size(10)


def write_fused_lstm(path, shape, units, options):
    random = np.random.default_rng(0)
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.subgraphs, model.buffers = 3, [graph], [schema.BufferT()]
    graph.tensors = []

    def add(shape, is_constant=False, is_variable=False):
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.isVariable = f"t{len(graph.tensors)}", shape, is_variable
        if is_constant:
            tensor.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT())
            model.buffers[-1].data = random.normal(0, 0.7, shape).astype("<f4").ravel().view("u1")
        graph.tensors.append(tensor)
        return len(graph.tensors) - 1

    def gates(*shape):
        return [add(list(shape), is_constant=True) for _ in range(4)]

    operator, code = schema.OperatorT(), schema.OperatorCodeT()
    graph.inputs, graph.outputs = [add(shape)], [add([*shape[:2], units])]
    matrices = [*gates(units, shape[2]), *gates(units, units)]
    states = [add([1, units], is_variable=True) for _ in range(2)]
    operator.inputs = [
        *graph.inputs,
        *matrices,
        *[-1] * 3,
        *gates(units),
        -1,
        -1,
        *states,
        *[-1] * 4,
    ]
    operator.outputs = graph.outputs
    operator.builtinOptionsType = schema.BuiltinOptions.UnidirectionalSequenceLSTMOptions
    operator.builtinOptions = schema.UnidirectionalSequenceLSTMOptionsT()
    operator.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.TANH
    vars(operator.builtinOptions).update(options)
    code.builtinCode = schema.BuiltinOperator.UNIDIRECTIONAL_SEQUENCE_LSTM
    code.deprecatedBuiltinCode = code.builtinCode
    graph.operators, model.operatorCodes = [operator], [code]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ([1, 20, 3], {"cellClip": 10.0}),
        ([1, 20, 3], {"cellClip": 0.5}),
        ([20, 1, 3], {"timeMajor": True}),
    ],
)
def test_a_fused_lstm_is_imported(trainer, tmp_path, shape, options):
    file, rows = tmp_path / "fused.tflite", np.random.default_rng(1).normal(0, 1, (3, 60))
    write_fused_lstm(file, shape, 5, options)
    # LiteRT keeps the state from call to call, so each row gets a new interpreter.
    expected = np.vstack([run_litert(file, row[None]) for row in rows])
    assert np.abs(predict(trainer, tmp_path, file, rows) - expected).max() < 1e-5


def test_a_fused_lstm_trains_and_exports(trainer, tmp_path):
    write_fused_lstm(tmp_path / "fused.tflite", [1, 32, 2], 8, {})
    model = tmp_path / "model.ini"
    pixels = trained(trainer, tmp_path, "1:32:2", "a identity")[:10]
    model.write_text(
        model.read_text().replace("type=identity", "backbone=fused.tflite\ntrainable=true")
    )
    trainer("train")
    export(trainer)
    outputs = run_litert(tmp_path / "model.tflite", pixels)
    assert np.abs(outputs - predict(trainer, tmp_path, model, pixels)).max() < 1e-5
