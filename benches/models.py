"""The benchmark's models, as model files: seven standard ones, and other sizes and large ones of their families."""

from collections.abc import Callable, Sequence
from typing import Self


class Model:
    def __init__(self, shape: str, batch: int, optimizer: str = "adam") -> None:
        self.text = ""
        self.last = ""
        self.section("Model", epochs=1, loss="cross", batch_size=batch)
        self.section("Optimizer", type=optimizer)
        rate = 0.001 if optimizer == "adam" else 0.01
        self.section("LearningRateScheduler", type="constant", learning_rate=rate)
        self.section("train_set", type="file", path="train.dat")
        self.layer("input", "x", input_shape=shape)

    def section(self, name: str, **keys: object) -> None:
        self.text += f"[{name}]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items())

    def layer(self, kind: str, name: str = "", **keys: object) -> Self:
        self.last = name or f"{kind}{self.text.count('[')}"
        self.section(self.last, type=kind, **keys)
        return self

    def dense(self, unit: int, **keys: object) -> Self:
        return self.layer("fully_connected", "", unit=unit, **keys)

    def conv_norm(self, filters: int, size: int, stride: int = 1, relu: bool = True, source: str = "", kind: str = "conv2d") -> Self:
        window = {"kernel_size": size, "stride": stride, "padding": size // 2}
        pairs = {key: f"{value},{value}" for key, value in window.items()}
        self.layer(kind, "", input_layers=source or self.last, filters=filters, disable_bias="true", **pairs)
        return self.layer("batch_normalization", "", **({"activation": "relu"} if relu else {}))

    def average(self) -> Self:
        return self.layer("pooling2d", pooling="global_average", flatten="true")

    def classify(self, classes: int) -> str:
        return self.layer("fully_connected", "out", unit=classes, activation="softmax").text


def mlp(inputs: int, units: Sequence[int], batch: int) -> str:
    model = Model(f"1:1:{inputs}", batch)
    for unit in units:
        model.dense(unit, activation="relu")
    return model.classify(10)


def lenet(shape: str, filters: Sequence[int], size: int, batch: int) -> str:
    model = Model(shape, batch)
    for count in filters:
        model.layer("conv2d", filters=count, kernel_size=f"{size},{size}", activation="relu")
        model.layer("pooling2d", pooling="max", pool_size="2,2", stride="2,2")
    return model.layer("flatten").dense(120, activation="relu").dense(84, activation="relu").classify(10)


def dscnn(channels: int, size: int, batch: int) -> str:
    model = Model("1:49:10", batch)
    model.layer("conv2d", filters=channels, kernel_size="10,4", stride="2,2", padding="5,1", disable_bias="true")
    model.layer("batch_normalization", activation="relu")
    for _ in range(4):
        model.conv_norm(channels, size, kind="depthwiseconv2d").conv_norm(channels, 1)
    return model.average().classify(12)


def resnet(shape: str, widths: Sequence[int], batch: int, optimizer: str, classes: int) -> str:
    model = Model(shape, batch, optimizer).conv_norm(widths[0], 3)
    for before, width in zip([widths[0], *widths], widths, strict=False):
        skip, stride = model.last, 1 if width == before else 2
        main = model.conv_norm(width, 3, stride).conv_norm(width, 3, relu=False).last
        if stride > 1:
            skip = model.conv_norm(width, 1, stride, relu=False, source=skip).last
        model.layer("addition", input_layers=f"{main}, {skip}", activation="relu")
    return model.average().classify(classes)


def recurrent(kind: str, shape: str, unit: int, batch: int, layers: int = 1) -> str:
    model = Model(shape, batch)
    for _ in range(layers - 1):
        model.layer(kind, unit=unit, return_sequences="true")
    return model.layer(kind, unit=unit).classify(6)


def transformer(steps: int, width: int, heads: int, batch: int, activation: str) -> str:
    model = Model(f"1:{steps}:32", batch).dense(width)
    for _ in range(2):
        skip = model.last
        model.layer("multi_head_attention", input_layers=f"{skip}, {skip}, {skip}", num_heads=heads)
        model.layer("addition", input_layers=f"{model.last}, {skip}")
        skip = model.layer("layer_normalization", axis=3).last
        model.dense(2 * width, activation=activation).dense(width)
        model.layer("addition", input_layers=f"{model.last}, {skip}").layer("layer_normalization", axis=3)
    return model.layer("flatten").classify(10)


def conv1d(shape: str, filters: Sequence[int], size: int, batch: int) -> str:
    model = Model(shape, batch)
    for count in filters:
        model.layer("conv1d", filters=count, kernel_size=size, stride=2, activation="relu")
    return model.average().classify(6)


# Each with its steps per epoch.
Family = dict[str, tuple[Callable[[], str], int]]

STANDARD: Family = {
    "mlp": (lambda: mlp(784, [512, 256], 64), 150),
    "lenet": (lambda: lenet("1:28:28", [6, 16], 5, 32), 150),
    "dscnn": (lambda: dscnn(64, 3, 64), 12),
    "resnet8": (lambda: resnet("3:32:32", [16, 32, 64], 32, "adam", 10), 12),
    "lstm": (lambda: recurrent("lstm", "1:128:9", 128, 32), 12),
    "transformer": (lambda: transformer(64, 128, 4, 32, "relu"), 12),
    "resnet18": (lambda: resnet("3:32:32", [64, 64, 128, 128, 256, 256, 512, 512], 32, "sgd", 100), 2),
}

OTHER_SIZES: Family = {
    "tabular": (lambda: mlp(37, [100, 50], 24), 300),
    "odd_lenet": (lambda: lenet("3:45:37", [13, 27], 3, 20), 40),
    "odd_dscnn": (lambda: dscnn(44, 5, 25), 12),
    "odd_resnet": (lambda: resnet("3:30:30", [20, 36, 72], 17, "sgd", 10), 12),
    "gru": (lambda: recurrent("gru", "1:100:13", 75, 20), 12),
    "odd_transformer": (lambda: transformer(50, 96, 6, 12, "gelu"), 12),
    "conv1d": (lambda: conv1d("6:1:500", [24, 48, 48], 7, 32), 40),
}

LARGE: Family = {
    "wide_mlp": (lambda: mlp(2048, [2048, 2048], 256), 6),
    "deep_mlp": (lambda: mlp(300, [300] * 16, 128), 20),
    "stacked_lstm": (lambda: recurrent("lstm", "1:100:64", 384, 32, layers=2), 3),
    "long_attention": (lambda: transformer(1024, 128, 4, 4, "relu"), 3),
    "wide_transformer": (lambda: transformer(128, 512, 8, 8, "gelu"), 3),
    "large_images": (lambda: resnet("3:96:96", [32, 64, 128, 256], 8, "sgd", 10), 3),
    "mlp_of_one": (lambda: mlp(784, [1024, 512], 1), 200),
    "lstm_of_one": (lambda: recurrent("lstm", "1:300:16", 256, 1), 12),
}
