"""configs/minilm_lora.ini in PyTorch, with a float base: prints the time of a training step.

Run it in the folder that holds ids.npy and labels.npy, under `/usr/bin/time -v` for peak memory.
"""

import time

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModel

RANK, ALPHA, BATCH, STEPS = 8, 16, 16, 20


class Lora(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.zeros(base.in_features, RANK))
        self.up = nn.Parameter(torch.randn(RANK, base.out_features) / RANK**0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + x @ self.down @ self.up * (ALPHA / RANK)


def main() -> None:
    ids, labels = (torch.from_numpy(np.load(name)) for name in ("ids.npy", "labels.npy"))
    # Evaluation mode only switches dropout off, which the INI file leaves out too.
    encoder = AutoModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
    ).eval()
    encoder.requires_grad_(False)
    for layer in encoder.encoder.layer:
        for name in ("query", "key", "value"):
            setattr(layer.attention.self, name, Lora(getattr(layer.attention.self, name)))
        layer.attention.output.dense = Lora(layer.attention.output.dense)
    head = nn.Linear(384, int(labels.max()) + 1)
    adapters = [weight for weight in encoder.parameters() if weight.requires_grad]
    groups = [{"params": adapters, "lr": 0.0005}, {"params": head.parameters(), "lr": 0.02}]
    optimizer = torch.optim.Adam(groups, fused=True)

    def step() -> None:
        rows = torch.randint(len(ids), (BATCH,))
        real = ids[rows] != 0
        hidden = encoder(ids[rows], attention_mask=real).last_hidden_state
        sentence = nn.functional.normalize((hidden * real[..., None]).sum(1))
        optimizer.zero_grad()
        nn.functional.cross_entropy(head(sentence), labels[rows]).backward()
        optimizer.step()

    step()
    start = time.perf_counter()
    for _ in range(STEPS):
        step()
    print(f"{1000 * (time.perf_counter() - start) / STEPS:.0f} ms a step")


if __name__ == "__main__":
    main()
