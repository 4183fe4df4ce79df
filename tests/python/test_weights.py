"""Weight files and tensor types, against the `gguf` and `safetensors` packages."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

INPUTS, UNITS = 512, 16
# The bytes of a block at which its f16 scales start.
SCALE_OFFSETS = {"Q4_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}
LAYERS = {
    "dense": f"type = fully_connected\ninput_shape = {INPUTS}\nunit = {UNITS}\ndisable_bias = true",
    "embedding": f"type = embedding\ninput_shape = 1\nin_dim = {UNITS}\nout_dim = {INPUTS}",
}


@pytest.fixture
def expanded(trainer, tmp_path):
    """The matrix that a layer computes with, a row per unit or id, read out through `predict`."""

    def run(layer, dtype, weights, *options):
        ini = f"[Model]\nbatch_size = 8\n[layer]\n{LAYERS[layer]}\nweight_dtype = {dtype}\n"
        (tmp_path / "model.ini").write_text(ini)
        probes = np.eye(INPUTS) if layer == "dense" else np.arange(UNITS)
        probes.astype(np.float32).tofile(tmp_path / "in.dat")
        trainer("predict", "model.ini", "in.dat", "--weights", weights, "-o", "out.dat", *options)
        values = np.fromfile(tmp_path / "out.dat", np.float32).reshape(len(probes), -1)
        return values.T if layer == "dense" else values

    return run


def random_blocks(dtype):
    """[unit, block, byte], with every bit random but for the scales, which are finite."""
    length, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    random = np.random.default_rng(1)
    blocks = random.integers(0, 256, (UNITS, INPUTS // length, size), np.uint8)
    for offset in SCALE_OFFSETS[dtype]:
        shape = (*blocks.shape[:2], 1)
        scales = random.normal(size=shape) * 10 ** random.uniform(-7, 0, shape)
        blocks[..., offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks


def dequantized(blocks, dtype):
    return gguf.dequantize(blocks.reshape(UNITS, -1), gguf.GGMLQuantizationType[dtype])


def regrouped_scales(packed):
    """Q4_K's [unit, 12] scale bytes of eight units, as [sub-block, 12]."""
    parts = gguf.quants.Q4_K.get_scale_min(np.ascontiguousarray(packed))
    scale, minimum = (part.T for part in parts)
    early = [part[:, :4] | part[:, 4:] >> 4 << 6 for part in (scale, minimum)]
    return np.hstack([*early, scale[:, 4:] & 15 | minimum[:, 4:] << 4])


def repacked(blocks, dtype, count):
    """NNTrainer's layout, in which `count` units share each record."""
    if count == 1:
        return blocks.tobytes()
    parts = [np.array([3, 0], np.uint8)] if dtype == "Q4_K" else []
    for group in blocks.reshape(-1, count, *blocks.shape[1:]):
        for record in group.swapaxes(0, 1):
            if dtype == "Q4_0":
                heads, codes = [record[:, :2]], record[:, 2:] ^ 0x88
            else:
                heads = [record[:, :2], record[:, 2:4], regrouped_scales(record[:, 4:16])]
                codes = record[:, 16:]
            parts += [*heads, codes.reshape(count, -1, 8).swapaxes(0, 1)]
    return b"".join(part.tobytes() for part in parts)


@pytest.mark.parametrize(
    ("layer", "dtype", "count"),
    [
        ("dense", "Q4_0", 8),
        ("dense", "Q4_0", 4),
        ("dense", "Q4_K", 8),
        ("dense", "Q6_K", 1),
        ("embedding", "Q4_0", 1),
        ("embedding", "Q6_K", 1),
    ],
)
def test_blocks_in_a_bin_decode_as_gguf_does(trainer, expanded, tmp_path, layer, dtype, count):
    blocks = random_blocks(dtype)
    content = repacked(blocks, dtype, count)
    (tmp_path / "blocks.bin").write_bytes(content)
    cpu = ["--set", "Model.bin_cpu=arm"] if count == 4 else []
    values = expanded(layer, dtype, "blocks.bin", *cpu)
    np.testing.assert_array_equal(values, dequantized(blocks, dtype))

    trainer("export", "--bin", "--weights", "blocks.bin", "-o", "again.bin", *cpu)
    assert (tmp_path / "again.bin").read_bytes()[: len(content)] == content


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("dtype", SCALE_OFFSETS)
def test_checkpoints_hold_plain_ggml_blocks(trainer, expanded, tmp_path, layer, dtype):
    floats = np.random.default_rng(2).normal(size=(UNITS, INPUTS)).astype(np.float32)
    save_file({"layer.weight": floats}, tmp_path / "torch.safetensors")
    values = expanded(layer, dtype, "torch.safetensors")
    assert np.linalg.norm(values - floats) < 0.1 * np.linalg.norm(floats)

    with (tmp_path / "model.ini").open("a") as ini:
        ini.write("[head]\ntype = fully_connected\nunit = 2\n[loss]\ntype = mse\n")
        ini.write("[Optimizer]\ntype = adam\n[train_set]\ntype = random\nnum_samples = 8\n")
    trainer("train", "--weights", "torch.safetensors")
    saved = load_file(tmp_path / "runs/model/last.safetensors")
    blocks = saved["layer/weight" if layer == "dense" else "layer/Embedding"]
    np.testing.assert_array_equal(values, dequantized(blocks, dtype))
    assert saved["head/weight"].shape == saved["head/weight:m"].shape
    if dtype == "Q4_0":
        np.testing.assert_array_equal(blocks, gguf.quantize(floats, gguf.GGMLQuantizationType.Q4_0))


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("dtype", "element", "channels"),
    [
        ("QINT8", np.int8, (1, UNITS)),
        ("QINT16", np.int16, (INPUTS, 1)),
        ("UINT4", np.uint8, (INPUTS, 1)),
        ("UINT8", np.uint8, (1, UNITS)),
        ("UINT16", np.uint16, (1, UNITS)),
        ("UINT32", np.uint32, (1, UNITS)),
    ],
)
def test_integer_matrices_in_a_bin(expanded, tmp_path, dtype, element, channels, per_channel):
    random = np.random.default_rng(3)
    shape = channels if per_channel else (1, 1)
    lowest, highest = np.iinfo(element).min, 15 if dtype == "UINT4" else np.iinfo(element).max
    codes = random.integers(lowest, highest, (INPUTS, UNITS), element, endpoint=True)
    scales = (random.uniform(0.5, 1, shape) / highest).astype(np.float32)
    signed = lowest < 0
    zeros = random.integers(0, 1 if signed else highest, shape, np.uint32)
    stored = codes[:, ::2] << 4 | codes[:, 1::2] if dtype == "UINT4" else codes
    parts = [np.uint16(per_channel), stored, scales] + ([] if signed else [zeros])
    (tmp_path / "integers.bin").write_bytes(b"".join(part.tobytes() for part in parts))
    expected = scales * (codes.astype(np.float64) - zeros)
    np.testing.assert_allclose(expanded("dense", dtype, "integers.bin").T, expected, atol=3e-7)
