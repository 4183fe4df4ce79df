"""Fixtures for the tests that check `trainer` against outside programs."""

import os
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="session")
def repository() -> Path:
    return REPOSITORY


@pytest.fixture(scope="session")
def trainer_path() -> Path:
    """The binary under test: $TRAINER, else the release build."""
    return Path(os.environ.get("TRAINER", REPOSITORY / "target/release/trainer")).resolve()


@pytest.fixture
def trainer(trainer_path: Path, tmp_path: Path) -> Callable[..., str]:
    """Run a command in the test's `tmp_path`. It must succeed; its stdout is returned."""

    def run(*arguments: object) -> str:
        command = [str(part) for part in (trainer_path, *arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture
def attempt(
    trainer_path: Path, tmp_path: Path
) -> Callable[..., "subprocess.CompletedProcess[str]"]:
    """As `trainer`, for a command that may refuse its input. It must not crash."""

    def run(*arguments: object) -> "subprocess.CompletedProcess[str]":
        command = [str(part) for part in (trainer_path, *arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode in (0, 1) and "internal error" not in done.stderr, done.stderr
        return done

    return run
