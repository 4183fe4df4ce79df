"""The installed C library, as an app outside the checkout builds against it."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest
import tiny_models
from safetensors.numpy import load_file


def run(*command, **options):
    done = subprocess.run(
        [str(it) for it in command], capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def prefix(repository, trainer_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run(repository / "install-library", folder, trainer_path.parent)
    return folder


def build(prefix, source, program, static=False):
    """With AddressSanitizer, which ends a program that has leaked with an error."""
    environment = {**os.environ, "PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = run(
        "pkg-config", "--cflags", "--libs", *["--static"] * static, "trainer", env=environment
    ).stdout
    flags = (
        flags.replace("-ltrainer", "-l:libtrainer.a")
        if static
        else f"{flags} -Wl,-rpath,{prefix}/lib"
    )
    strict = [
        "-std=c11",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Wno-unused-value",
        "-g",
        "-fsanitize=address",
    ]
    run("cc", *strict, source, "-o", program, *flags.split(), "-lm")
    return program


def drawing(sign, variant):
    y, x = np.mgrid[:8, :8]
    down, across = abs(y - 3 - variant % 2), abs(x - 3 - variant // 2 % 2)
    reach = np.maximum(down, across)
    on = [(down == 0) | (across == 0), down == across, reach == 2 + variant // 4 % 2][sign]
    return (on & (reach <= 3)).ravel() * (10 + variant % 7)


def write_table(path, cases):
    header = ",".join([f"p{index}" for index in range(64)] + ["digit"])
    rows = [[*drawing(sign, variant), sign] for sign, variant in cases]
    np.savetxt(path, rows, fmt="%d", delimiter=",", header=header, comments="")


@pytest.mark.parametrize("static", [False, True])
def test_the_example_gets_the_bits_of_the_command_line(
    repository, prefix, trainer, tmp_path, static
):
    source = repository / "examples/personalize.c"
    assert len(source.read_text().splitlines()) < 100
    trainer("train", repository / "configs/digits.ini", "--out", "shipped")
    shutil.copy(repository / "configs/digits.ini", tmp_path)
    shutil.copy(tmp_path / "shipped/best.safetensors", tmp_path / "digits.safetensors")
    program = build(prefix, source, tmp_path / "personalize", static)
    done = run(program, "digits.ini", "digits.safetensors", cwd=tmp_path)
    assert done.stderr == ""

    write_table(tmp_path / "signs.csv", [(index % 3, index // 3) for index in range(36)])
    changes = [
        "digit.unit=3",
        "model.freeze=conv1,norm,conv2",
        "model.batch_size=12",
        "model.epochs=30",
    ]
    changes += ["train_set.path=signs.csv", "train_set.validation_split=0"]
    trainer(
        "train", "digits.ini", "--weights", "digits.safetensors", *[f"--set={it}" for it in changes]
    )
    theirs, ours = (
        load_file(tmp_path / "runs/digits/last.safetensors"),
        load_file(tmp_path / "signs.safetensors"),
    )
    assert {name: it.tobytes() for name, it in ours.items()} == {
        name: it.tobytes() for name, it in theirs.items()
    }

    for sign, (name, line) in enumerate(
        zip(["plus", "cross", "box"], done.stdout.splitlines()[-3:], strict=True)
    ):
        write_table(tmp_path / "new.csv", [(sign, 13)])
        answer = json.loads(
            trainer("predict", "digits.ini", "new.csv", "--weights", "signs.safetensors", "--json")
        )
        assert line == f"a new {name} is read as {name} ({answer['values'][sign]:.9g})"


@pytest.mark.parametrize("arguments", [[], ["no-code"]])
def test_it_is_a_good_guest(repository, prefix, tmp_path, arguments):
    program = build(prefix, repository / "tests/c/guest.c", tmp_path / "guest")
    done = subprocess.run(
        [program, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    if done.returncode == 77:
        pytest.skip("this kernel has no PR_SET_MDWE")
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_text_goes_in_and_comes_out_as_on_the_command_line(repository, prefix, trainer, tmp_path):
    rows = [
        {"text": f"{text} {row}", "label": "ab"[row % 2]}
        for row, text in enumerate(tiny_models.TEXTS * 6)
    ]
    (tmp_path / "texts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for case, name in [("distilbert", "classifier.ini"), ("llama", "decoder.ini")]:
        tiny_models.save(case, tmp_path / case)
        trainer("init", "texts.jsonl", "--from", case, "-o", name)
    trainer("train", "classifier.ini", "--max-steps=4")
    program, text = (
        build(prefix, repository / "tests/c/text.c", tmp_path / "text"),
        tiny_models.TEXTS[0],
    )
    scores, written = run(
        program, "classifier.ini", "decoder.ini", text, cwd=tmp_path
    ).stdout.split("\n", 1)
    expected = json.loads(trainer("predict", "classifier.ini", "--text", text, "--json"))["values"]
    assert list(np.float32(scores.split())) == list(np.float32(expected))
    assert written and written + "\n" == trainer(
        "generate", "decoder.ini", "--prompt", text, "--max-tokens=12"
    )


def test_the_header_is_c99_and_cpp_and_names_all_that_is_exported(prefix):
    header = prefix / "include/trainer.h"
    for language in [["cc", "-xc", "-std=c99"], ["c++", "-xc++"]]:
        run(*language, "-pedantic", "-Wall", "-Werror", "-fsyntax-only", header)
    symbols = run("nm", "-D", "--defined-only", "-j", prefix / "lib/libtrainer.so").stdout.split()
    assert symbols
    assert [
        name
        for name in symbols
        if not name.startswith("trainer_") or f"{name}(" not in header.read_text()
    ] == []
