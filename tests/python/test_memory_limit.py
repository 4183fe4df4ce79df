"""The limit that a refusal names holds for the whole process, as GNU time measures it."""

import os
import re
import subprocess

import pytest

RECURRENCE = """
[Model]
loss = mse
batch_size = {batch}
[Optimizer]
type = adam
[train_set]
type = random
num_samples = {samples}
drop_last = false
[x]
type = input
input_shape = 1:600:3
[steps]
type = {layer}
unit = 16
"""

VOCABULARY = """
[Model]
loss = mse
batch_size = 64
[Optimizer]
type = sgd
[train_set]
type = csv
path = users.csv
label = score
columns = user
ids = user
group = user
validation_split = 0.2
[table]
type = embedding
input_shape = 1
in_dim = 200001
out_dim = 1
"""


def assert_holds(trainer_path, folder, *arguments):
    def run(megabytes):
        command = [trainer_path, *arguments, "--memory-limit", f"{megabytes}MB"]
        timed = ["/usr/bin/time", "-f", "%M", *command]
        return subprocess.run(timed, cwd=folder, capture_output=True, text=True, check=False)

    smallest = int(re.search(r"smallest that can is (\d+)MB", run(2).stderr)[1])
    done = run(smallest)
    assert done.returncode == 0, done.stderr
    assert int(done.stderr.split()[-1]) <= smallest * 1024
    return smallest


@pytest.mark.parametrize(
    ("layer", "batch", "samples"), [("lstm", 8, 8), ("gru", 7, 7), ("lstm", 7, 10)]
)
def test_a_long_recurrence_is_compiled_within_the_limit(
    trainer_path, tmp_path, layer, batch, samples
):
    text = RECURRENCE.format(layer=layer, batch=batch, samples=samples)
    (tmp_path / "model.ini").write_text(text)
    assert_holds(trainer_path, tmp_path, "train")


def test_vocabularies_and_groups_count(trainer_path, tmp_path):
    rows = (f"someone_with_a_long_name_{row},{row % 7}\n" for row in range(200_000))
    (tmp_path / "users.csv").write_text("user,score\n" + "".join(rows))
    (tmp_path / "model.ini").write_text(VOCABULARY)
    assert_holds(trainer_path, tmp_path, "train", "--max-steps", "2")
    assert_holds(trainer_path, tmp_path, "predict", "model.ini", "users.csv", "-o", "out.dat")


@pytest.mark.skipif("TRAINER_TEST_GPU" not in os.environ, reason="TRAINER_TEST_GPU is not set")
def test_a_software_gpu_compiles_its_shaders_within_the_limit(trainer_path, tmp_path, monkeypatch):
    monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
    (tmp_path / "model.ini").write_text(RECURRENCE.format(layer="gru", batch=7, samples=10))
    assert_holds(trainer_path, tmp_path, "train", "--engine", "gpu")


def test_a_base_larger_than_the_limit_trains_from_its_files(trainer_path, tmp_path):
    layers = "".join(f"[l{it}]\ntype=fully_connected\nunit=1024\nlora_rank=4\n" for it in range(24))
    (tmp_path / "model.ini").write_text(
        "[Model]\nloss=mse\nbatch_size=8\nfsu=true\n[Optimizer]\ntype=adam\n"
        f"[train_set]\ntype=random\nnum_samples=16\n[x]\ntype=input\ninput_shape=1:1:1024\n{layers}"
    )
    assert assert_holds(trainer_path, tmp_path, "train") < 24 * 4 / 2
