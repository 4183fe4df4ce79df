"""PyTorch's weights give PyTorch's results, and fine-tune. Two models come from Hugging Face."""

import gzip
import json
import math
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from ai_edge_litert.interpreter import Interpreter
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from transformers import AutoModel, AutoTokenizer

RESNET = "timm/resnet18.a1_in1k"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture
def predict(trainer, tmp_path):
    def run(model, inputs, *options):
        np.asarray(inputs, np.float32).tofile(tmp_path / "in.dat")
        trainer("predict", model, "in.dat", "-o", "out.dat", *options)
        return np.fromfile(tmp_path / "out.dat", np.float32).reshape(len(inputs), -1)

    return run


def epochs_of(output):
    return [line for line in map(json.loads, output.splitlines()) if line["event"] == "epoch"]


def sets(**values):
    """`--set` options; two underscores stand for the dot."""
    return [f"--set={key.replace('__', '.')}={value}" for key, value in values.items()]


def litert(path, sample):
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (source,), (result,) = interpreter.get_input_details(), interpreter.get_output_details()
    interpreter.set_tensor(source["index"], sample.reshape(source["shape"]).astype(source["dtype"]))
    interpreter.invoke()
    return interpreter.get_tensor(result["index"]).ravel()


def sequence(module, x):
    return module(x)[0]


def self_attention(module, x):
    return module(x, x, x)[0]


def plain(module, x):
    return module(x)


RECURRENT = "unit = 4\nreturn_sequences = true"
# The layers, the module, how to call it, and one sample's shape.
MODULES = {
    "linear": ("type = fully_connected\nunit = 6", lambda: nn.Linear(6, 6), plain, [6]),
    "conv1d": (
        "type = conv1d\nfilters = 3\nkernel_size = 2",
        lambda: nn.Conv1d(3, 3, 2),
        lambda module, x: module(x[:, :, 0]),
        [3, 1, 7],
    ),
    "grouped": (
        "type = conv2d\nfilters = 6\nkernel_size = 2,3\ngroups = 2",
        lambda: nn.Conv2d(4, 6, (2, 3), groups=2),
        plain,
        [4, 5, 5],
    ),
    "depthwise": (
        "type = depthwiseconv2d\nfilters = 6\nkernel_size = 3",
        lambda: nn.Conv2d(3, 6, 3, groups=3),
        plain,
        [3, 5, 5],
    ),
    "transposed": (
        "type = conv2dtranspose\nfilters = 2\nkernel_size = 2,3\nstride = 2",
        lambda: nn.ConvTranspose2d(3, 2, (2, 3), 2),
        plain,
        [3, 4, 4],
    ),
    "grouped_transposed": (
        "type = conv2dtranspose\nfilters = 6\nkernel_size = 2\ngroups = 2",
        lambda: nn.ConvTranspose2d(4, 6, 2, groups=2),
        plain,
        [4, 3, 3],
    ),
    "layer_norm": (
        "type = layer_normalization\naxis = 1,2,3\nepsilon = 1e-5",
        lambda: nn.LayerNorm([2, 3, 4]),
        plain,
        [2, 3, 4],
    ),
    "rnn": (f"type = rnn\n{RECURRENT}", lambda: nn.RNN(3, 4, batch_first=True), sequence, [5, 3]),
    "gru": (f"type = gru\n{RECURRENT}", lambda: nn.GRU(3, 4, batch_first=True), sequence, [5, 3]),
    "stacked_lstm": (
        (
            f"type = lstm\n{RECURRENT}\nbidirectional = true\nintegrate_bias = true\n"
            f"[second]\ntype = lstm\n{RECURRENT}\nbidirectional = true\nprefix = Net.l1"
        ),
        lambda: nn.LSTM(3, 4, 2, batch_first=True, bidirectional=True),
        sequence,
        [5, 3],
    ),
    "attention": (
        "type = multi_head_attention\ninput_layers = x, x, x\nnum_heads = 2",
        lambda: nn.MultiheadAttention(6, 2, batch_first=True),
        self_attention,
        [5, 6],
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_loads_by_name(predict, tmp_path, name, dtype):
    layers, make, call, shape = MODULES[name]
    torch.manual_seed(0)
    module = make()
    tensors = {
        key: (0.5 * torch.randn_like(value)).to(dtype) for key, value in module.state_dict().items()
    }
    module.load_state_dict(tensors)
    save_file({f"Net.{key}": value for key, value in tensors.items()}, tmp_path / "net.safetensors")
    ini = f"[Model]\nbatch_size = 2\n[x]\ntype = input\ninput_shape = {':'.join(map(str, shape))}\n"
    (tmp_path / "model.ini").write_text(f"{ini}[net]\n{layers}\n")
    x = torch.randn(2, *shape)
    expected = call(module, x).detach().flatten(1)
    np.testing.assert_allclose(
        predict("model.ini", x, "--weights=net.safetensors"), expected, atol=1e-5
    )


def write_shoes(folder, each):
    """Fashion-MNIST's sandals, sneakers and ankle boots, as a folder of PNG files for each."""
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / name).read_bytes()), np.uint8, offset=offset)
        for name, offset in [("t10k-images-idx3-ubyte.gz", 16), ("t10k-labels-idx1-ubyte.gz", 8)]
    )
    for label, name in [(5, "sandal"), (7, "sneaker"), (9, "boot")]:
        (folder / name).mkdir(parents=True)
        for index, image in enumerate(images.reshape(-1, 28, 28)[labels == label][:each]):
            Image.fromarray(image).save(folder / name / f"{index}.png")


def test_resnet18_gives_pytorchs_logits(predict, repository, tmp_path):
    trunk = repository / "configs/pretrained/resnet18_trunk.ini"
    ini = f"[Model]\nbatch_size = 2\n[trunk]\nbackbone = {trunk}\ninput_shape = 3:224:224\n"
    (tmp_path / "model.ini").write_text(f"{ini}[fc]\ntype = fully_connected\nunit = 1000\n")
    torch.manual_seed(0)
    images = nn.functional.interpolate(torch.randn(2, 3, 14, 14), size=224, mode="bilinear")
    expected = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()(images).detach()
    logits = predict("model.ini", images, "--weights", hf_hub_download(RESNET, "model.safetensors"))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)


def test_resnet18_learns_a_new_head_and_exports(trainer, predict, repository, tmp_path):
    write_shoes(tmp_path / "photos", 60)
    model, options = repository / "configs/resnet18.ini", sets(train_set__path="photos")
    weights = hf_hub_download(RESNET, "model.safetensors")
    epochs = epochs_of(trainer("train", model, "--weights", weights, "--json", *options))
    assert epochs[-1]["valid_accuracy"] >= 0.8

    trainer("export", model, "--tflite", *options)
    image = np.random.default_rng(0).uniform(0, 255, (1, 3, 7, 7)).repeat(32, 2).repeat(32, 3)
    exported = litert(tmp_path / "resnet18.tflite", image.transpose(0, 2, 3, 1))
    np.testing.assert_allclose(exported, predict(model, image, *options)[0], atol=1e-4)


def token_ids(texts):
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    return tokenizer(
        texts, padding="max_length", truncation=True, max_length=64, return_tensors="pt"
    )


def test_minilm_gives_pytorchs_hidden_states(predict, repository):
    tokens = token_ids(["A short one.", "Fine-tuning on the device keeps data private. " * 9])
    expected = AutoModel.from_pretrained(MINILM).eval()(**tokens).last_hidden_state.detach()
    weights = hf_hub_download(MINILM, "model.safetensors")
    hidden = predict(repository / "configs/minilm.ini", tokens["input_ids"], "--weights", weights)
    np.testing.assert_allclose(hidden, expected.flatten(1), rtol=0, atol=1e-3)


def test_lora_learns_over_q4_0_as_over_floats(trainer, predict, repository, tmp_path):
    # The class is the order of the two words, which the base's sentence embedding hardly shows.
    animals = ["cat", "dog", "horse", "mouse", "goat", "sheep", "fox", "owl"]
    things = ["table", "car", "house", "boat", "wall", "bridge", "lamp", "door"]
    pairs = [
        pair
        for animal in animals
        for thing in things
        for pair in [(animal, thing), (thing, animal)]
    ]
    ids = token_ids([f"the {first} is near the {second}" for first, second in pairs])["input_ids"]
    np.save(tmp_path / "ids.npy", ids.numpy())
    np.save(tmp_path / "labels.npy", np.arange(len(pairs)) % 2)
    model, base = (
        repository / "configs/minilm_lora.ini",
        hf_hub_download(MINILM, "model.safetensors"),
    )
    options = sets(train_set__path="ids.npy", train_set__label_path="labels.npy", classes__unit=2)

    for dtype in ["FP32", "Q4_0"]:
        run = ["--out", dtype, *options, *sets(Model__model_tensor_type=f"{dtype}-FP32")]
        epochs = epochs_of(trainer("train", model, "--weights", base, "--json", *run))
        assert epochs[-1]["valid_loss"] < math.log(2) / 4, dtype
    sizes = [(tmp_path / dtype / "last.safetensors").stat().st_size for dtype in ["FP32", "Q4_0"]]
    assert sizes[1] < sizes[0] / 3

    tuned = predict(model, ids[:2], *run)
    trainer("export", model, "--adapter-only", "-o", "adapter.safetensors", *run)
    assert (tmp_path / "adapter.safetensors").stat().st_size < 1e6
    adapted = predict(model, ids[:2], "--weights", base, "--adapter=adapter.safetensors", *options)
    np.testing.assert_array_equal(adapted, tuned)
    trainer("export", model, "--tflite", "-o", "merged.tflite", *run)
    np.testing.assert_allclose(
        litert(tmp_path / "merged.tflite", ids[0].numpy()), tuned[0], atol=1e-4
    )
