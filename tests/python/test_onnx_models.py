"""What PyTorch's two exporters write: predictions, a training step, LoRA, and conversion."""

import copy
import itertools
import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from runtimes import export, run_litert
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cells = kind(6, 8, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.cells(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 16)
        self.block = nn.TransformerEncoderLayer(16, 4, 32, 0, "gelu", batch_first=True)
        self.head = nn.Linear(16, 3)

    def forward(self, x):
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
        return self.head(self.block(self.first(x), mask, is_causal=True).mean(1))


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.PReLU(4), nn.AvgPool2d(2))
        self.up = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, 2), nn.GroupNorm(2, 4), nn.SiLU())
        self.last = nn.Conv2d(11, 2, 3, padding=1, padding_mode="reflect")

    def forward(self, x):
        small = self.down(x)
        wide = nn.functional.interpolate(small, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([x, self.up(small), wide], 1))


MODELS = {
    "resnet18": (lambda: torchvision.models.resnet18(num_classes=5), (3, 64, 64)),
    "mobilenet_v3": (lambda: torchvision.models.mobilenet_v3_small(num_classes=5), (3, 64, 64)),
    "lstm": (lambda: Recurrent(nn.LSTM), (20, 6)),
    "gru": (lambda: Recurrent(nn.GRU), (7, 6)),
    "transformer": (Encoder, (7, 6)),
    "joined": (Joined, (3, 8, 8)),
}


def made(name):
    """The model in eval mode, with any batch norms measured and folded as exporters fold them."""
    torch.manual_seed(0)
    make, shape = MODELS[name]
    model, x = make(), torch.randn(8, *shape)
    with torch.no_grad():
        for parameter in model.parameters():
            # Exporters store equal weights once, and drop a bias of zeros.
            parameter += 0.02 * torch.randn_like(parameter)
        for module in model.modules():
            module.momentum = 1.0
        model(x)
    for module in model.eval().modules():
        children = list(module.named_children())
        for (first, conv), (second, norm) in itertools.pairwise(children):
            if isinstance(norm, nn.BatchNorm2d):
                setattr(module, first, nn.utils.fuse_conv_bn_eval(conv, norm))
                setattr(module, second, nn.Identity())
    return model.requires_grad_(), far_from_kinks(model, torch.randn(64, *shape))


def far_from_kinks(model, x):
    """Four of the samples. Where a ReLU's input is within rounding of 0, either gradient is right."""
    margins, watched = [torch.ones(len(x))], copy.deepcopy(model)
    for module in watched.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_pre_hook(
                lambda _, inputs: margins.append(inputs[0].abs().flatten(1).amin(1))
            )
    with torch.no_grad():
        watched(x)
    return x[torch.stack(margins).amin(0).topk(4).indices]


def save(model, x, path, dynamo):
    """The newer exporter keeps one sample and writes external data; the older gets a free batch."""
    free = (
        {}
        if dynamo
        else {"dynamic_axes": {"x": {0: "batch"}}, "opset_version": 13 if x.ndim > 3 else 14}
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, (x[:1],), path, input_names=["x"], dynamo=dynamo, verbose=False, **free
        )


def answers(trainer, folder, model, rows):
    np.asarray(rows, "<f4").tofile(folder / "in.dat")
    trainer("predict", model, "in.dat", "-o", "out.dat")
    return np.fromfile(folder / "out.dat", "<f4").reshape(len(rows), -1)


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", MODELS)
def test_answers_and_one_step_match(name, dynamo, trainer, tmp_path):
    model, x = made(name)
    save(model, x, tmp_path / "net.onnx", dynamo)
    before = model(x).detach().flatten(1).numpy()
    np.testing.assert_allclose(answers(trainer, tmp_path, "net.onnx", x), before, atol=1e-4)

    labels, stepped = torch.randn(before.shape), copy.deepcopy(model)
    nn.functional.mse_loss(stepped(x).flatten(1), labels).backward()
    # A rate that moves the outputs by about a tenth.
    rate = 0.1 / sum(float(it.grad.square().sum()) for it in stepped.parameters())
    torch.optim.SGD(stepped.parameters(), rate).step()
    after = stepped(x).detach().flatten(1).numpy()
    assert np.abs(after - before).max() > 0.01
    torch.cat([x.flatten(1), labels], 1).numpy().tofile(tmp_path / "train.dat")
    (tmp_path / "model.ini").write_text(
        f"[Model]\nloss = mse\nepochs = 1\nbatch_size = 4\n[Optimizer]\ntype = sgd\nlearning_rate = {rate}\n"
        "[train_set]\ntype = file\npath = train.dat\n"
        f"[net]\nbackbone = net.onnx\ntrainable = true\ninput_shape = {':'.join(map(str, x.shape[1:]))}\n"
    )
    trainer("train")
    np.testing.assert_allclose(answers(trainer, tmp_path, "model.ini", x), after, atol=1e-4)

    # LoRA starts from the file, learns, and exports.
    lora = ["--set", "net.lora_rank=1", "--set", "net.trainable=", "--set", "optimizer.type=adam"]
    lines = trainer(
        "train", *lora, "--set", "optimizer.learning_rate=1e-4", "--set", "model.epochs=5", "--json"
    )
    losses = [json.loads(line)["train_loss"] for line in lines.splitlines()]
    assert losses[0] == pytest.approx(((before - labels.numpy()) ** 2).mean(), rel=1e-4)
    assert losses[-1] < losses[0]
    report = export(trainer, "--layout=nhwc")
    assert x.ndim < 4 or name == "joined" or "TRANSPOSE" not in report["ops"]
    trainer("export", "--onnx")
    assert (
        x.ndim < 4
        or name == "joined"
        or "Transpose" not in {it.op_type for it in onnx.load(tmp_path / "model.onnx").graph.node}
    )


def test_minilm_agrees_with_onnx_runtime(trainer, attempt, tmp_path):
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (3, 12))
    mask = np.arange(12) < np.array([[12], [7], [3]])
    fed = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": 0 * ids}
    expected = onnxruntime.InferenceSession(path).run(None, fed)[0].reshape(3, -1)
    np.hstack(list(fed.values())).astype("<f4").tofile(tmp_path / "in.dat")
    assert "--size sequence_length=N" in attempt("predict", path, "in.dat").stderr
    trainer("predict", path, "in.dat", "--size", "sequence_length=12", "-o", "out.dat")
    np.testing.assert_allclose(
        np.fromfile(tmp_path / "out.dat", "<f4").reshape(3, -1), expected, atol=1e-4
    )


def test_mobilenet_gets_a_new_head_and_becomes_int8(trainer, tmp_path):
    model, x = made("mobilenet_v3")
    save(model, x, tmp_path / "net.onnx", dynamo=False)
    random, pictures = np.random.default_rng(0), []
    for index in range(60):
        pictures.append(random.normal(128, 58, (64, 64, 3)).clip(0, 255).astype(np.uint8))
        pictures[-1][..., index % 2] //= 4
        (tmp_path / f"photos/{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pictures[-1]).save(tmp_path / f"photos/{index % 2}/{index}.png")
    rows = np.array(pictures, np.float32)

    data = [f"--set=train_set.{it}" for it in ("type=dir", "path=photos/0", "mean=128", "std=58")]
    # Random weights do not survive quantizing as trained ones do.
    report = export(trainer, "net.onnx", "--quantize=int8", "--tolerance=100", *data)
    assert "HARD_SWISH" in report["ops"]
    assert "TRANSPOSE" not in report["ops"] and report["bytes"] < 0.35 * report["float_bytes"]
    expected = model(torch.tensor((rows[::2] - 128) / 58).permute(0, 3, 1, 2)).detach().numpy()
    assert (
        np.corrcoef(run_litert(tmp_path / "net.tflite", rows[::2]).ravel(), expected.ravel())[0, 1]
        > 0.8
    )

    worst = report["layer_losses"][0]["layer"]
    mixed = export(
        trainer, "net.onnx", "--quantize=int8", "--tolerance=100", "--keep-float", worst, *data
    )
    assert (
        ".." in worst
        and mixed["layer_losses"][0]["output_error"] < report["layer_losses"][0]["output_error"]
    )

    assert "a new head reads its `/classifier/classifier.1" in trainer(
        "init", "photos", "--from", "net.onnx"
    )
    trainer("train")
    export(trainer)
    assert (run_litert(tmp_path / "model.tflite", rows).argmax(1) == np.arange(60) % 2).mean() > 0.9


def test_a_conversion_keeps_names_order_and_weights(trainer, attempt, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[1, 2] model, int64[1, 2] X, float[1, 2] x) '
        "=> (float[1, 2] Sum, float[1, 2] network, float[1, 2] a) "
        "{ whole = Cast<to = 1>(X) a = Sub(model, whole) network = Mul(x, w) Sum = Add(a, x) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2, 3]), "w"))
    onnx.save(
        model, tmp_path / "net.onnx", save_as_external_data=True, location="w", size_threshold=0
    )
    report = export(trainer, "net.onnx", "--integer-inputs")
    assert [it["name"] for it in report["inputs"] + report["outputs"]] == [
        "model",
        "X",
        "x",
        "Sum",
        "network",
        "a",
    ]
    assert [it["type"] for it in report["inputs"]] == ["float32", "int32", "float32"]
    assert answers(trainer, tmp_path, "net.tflite", [[10, 20, 1, 2, 5, 6]]).tolist() == [
        [14, 24, 10, 18, 9, 18]
    ]
    assert "would be lost" in attempt("export", "net.onnx", "--tflite", "-o", "w").stderr


def test_unknown_ops_are_all_named_and_weights_come_only_from_the_folder(attempt, tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[1, 2] x) => (float[1, 2] y) <float[2] w = {1, 2}> '
        "{ a = Add(x, w) b = Hardmax(a) y = Acos(b) }"
    )
    onnx.save(model, tmp_path / "net.onnx")
    assert "not supported: Acos, Hardmax" in attempt("inspect", "net.onnx").stderr

    (tmp_path / "inner").mkdir()
    (tmp_path / "secret").write_bytes(bytes(8))
    (tmp_path / "inner/link").symlink_to(tmp_path / "secret")
    for location in ("../secret", str(tmp_path / "secret"), "link"):
        weight = model.graph.initializer[0]
        weight.data_location = onnx.TensorProto.EXTERNAL
        del weight.external_data[:]
        weight.external_data.add(key="location", value=location)
        (tmp_path / "inner/net.onnx").write_bytes(model.SerializeToString())
        assert "only from the model's own folder" in attempt("inspect", "inner/net.onnx").stderr
