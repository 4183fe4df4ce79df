"""Seeded damage to each kind of file ends in a result or an error, within a cap on memory and time.

`TRAINER_FUZZ_ROUNDS` sets the rounds for each.
"""

import io
import os
import random
import resource
import subprocess
import zipfile

import onnx
import pandas as pd
import pytest

ROUNDS = int(os.environ.get("TRAINER_FUZZ_ROUNDS", "100"))
MEMORY = 2 << 30

LAYERS = """[Model]
loss = mse
[Optimizer]
type = sgd
[train_set]
type = random
num_samples = 4
[conv]
type = conv2d
input_shape = 2:6:6
filters = 3
kernel_size = 3
activation = gelu
[pool]
type = pooling2d
pooling = max
pool_size = 2
[rows]
type = reshape
target_shape = 1:3:9
[memory]
type = gru
unit = 2
"""

# The ops that our own exports lack, with attributes and shape arithmetic.
GRAPH = """<ir_version: 8, opset_import: ["": 18]> g (float[N, 2, 6, 6] x) => (float[N, 2] y)
<float[2, 2, 1, 1] w = {1, 2, 3, 4}, float[4] scales = {1, 1, 2, 1.5}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1},
 int64[1] first = {0}, int64[2] rest = {2, -1}, int64[3] repeats = {1, 2, 1}, int64[1] one = {1}, int64[1] last = {2},
 float[1, 8, 1] input = {1, 2, 3, 4, 5, 6, 7, 8}, float[1, 8, 2] state = {1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3, 4, 5, 6, 7, 8}> {
  a = ConvTranspose<strides = [2, 2], output_padding = [1, 1]>(x, w)
  b = Pad<mode = "reflect">(a, pads)
  c = AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(b)
  d = Resize<mode = "linear">(c, "", scales)
  shape = Shape(d)
  rows = Gather(shape, first)
  target = Concat<axis = 0>(rows, rest)
  e = Reshape(d, target)
  f = Tile(e, repeats)
  g = Slice(f, one, last, last)
  h = Transpose<perm = [1, 0, 2]>(g)
  all, i = LSTM<hidden_size = 2>(h, input, state)
  y = Squeeze(i, first)
}"""


def damaged(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data))
        match rng.randrange(8):
            case 0:
                data[at : at + 4] = rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4)])
            case 1:
                data[at:at] = data[rng.randrange(len(data)) :][: rng.randrange(40)]
            case 2:
                del data[at + 1 : at + rng.choice([2, 20, len(data)])]
            case _:
                data[at] = rng.choice([0, 1, 2, 0x39, 0x7F, 0xFF, rng.randrange(256)])
    return bytes(data)


def damaged_within(data, rng):
    """A zip's checksums would turn every change into the same error."""
    old, new = zipfile.ZipFile(io.BytesIO(data)), io.BytesIO()
    chosen = rng.choice(
        [name for name in old.namelist() if name.startswith("xl/") and "theme" not in name]
    )
    with zipfile.ZipFile(new, "w") as book:
        for name in old.namelist():
            book.writestr(name, damaged(old.read(name), rng) if name == chosen else old.read(name))
    return new.getvalue()


@pytest.mark.parametrize(
    "name",
    [
        "ours.onnx",
        "other.onnx",
        "a.tflite",
        "a.csv",
        "a.xlsx",
        "none.parquet",
        "snappy.parquet",
        "zstd.parquet",
    ],
)
def test_damage_is_no_crash(name, trainer, trainer_path, repository, tmp_path):
    table = pd.read_csv(repository / "datasets/penguins.csv")[::12]
    table["day"] = pd.date_range("2024-01-01", periods=len(table))
    file, command = tmp_path / name, ["init", name, "--label", "species", "--force"]
    if file.suffix in (".onnx", ".tflite"):
        (tmp_path / "model.ini").write_text(LAYERS)
        trainer("train", "--max-steps", 1)
        trainer("export", "--" + file.suffix[1:], "-o", name)
        if name == "other.onnx":
            onnx.save(onnx.parser.parse_model(GRAPH), file)
        (tmp_path / "in.dat").write_bytes(bytes(4 * 72 * 3))
        command = ["predict", name, "in.dat", "--memory-limit", "1GB"]
    elif file.suffix == ".parquet":
        table.to_parquet(file, compression=file.stem, store_schema=False)
    else:
        (table.to_csv if file.suffix == ".csv" else table.to_excel)(file, index=False)
    trainer(*command)

    whole, rng, failures = file.read_bytes(), random.Random(name), []
    for turn in range(ROUNDS):
        file.write_bytes(
            (damaged_within if file.suffix == ".xlsx" and turn % 4 else damaged)(whole, rng)
        )
        done = subprocess.run(
            [trainer_path, *command],
            cwd=tmp_path,
            capture_output=True,
            timeout=20,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY)),
            check=False,
        )
        if (
            done.returncode not in (0, 1)
            or b"panicked" in done.stderr
            or b"internal error" in done.stderr
        ):
            failures.append((turn, done.stderr[:300]))
    assert failures == []
