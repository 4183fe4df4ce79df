"""The limit that a refusal names holds for the whole process, as GNU time measures it."""

import re
import subprocess

import pytest

MODEL = """
[Model]
loss = mse
batch_size = {batch}
[Optimizer]
type = adam
[train_set]
type = random
num_samples = {batch}
[x]
type = input
input_shape = 1:600:3
[steps]
type = {layer}
unit = 16
"""


@pytest.mark.parametrize(("layer", "batch"), [("lstm", 8), ("gru", 7)])
def test_a_long_recurrence_is_compiled_within_the_limit(trainer_path, tmp_path, layer, batch):
    (tmp_path / "model.ini").write_text(MODEL.format(layer=layer, batch=batch))

    def train(megabytes):
        command = [trainer_path, "train", "model.ini", "--memory-limit", f"{megabytes}MB"]
        timed = ["/usr/bin/time", "-f", "%M", *command]
        return subprocess.run(timed, cwd=tmp_path, capture_output=True, text=True, check=False)

    smallest = int(re.search(r"smallest that can is (\d+)MB", train(2).stderr)[1])
    done = train(smallest)
    assert done.returncode == 0, done.stderr
    assert int(done.stderr.split()[-1]) <= smallest * 1024
