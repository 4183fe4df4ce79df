"""The snippets of the deployment page, in order."""

import os
import re
import subprocess


def test_the_snippets_run(trainer_path, repository, tmp_path, monkeypatch):
    for folder in ("configs", "datasets"):
        (tmp_path / folder).symlink_to(repository / folder)
    (tmp_path / "trainer").symlink_to(trainer_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    page = (repository / "docs/deployment.md").read_text()
    variables = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "python":
            exec(code, variables)  # noqa: S102
        else:
            subprocess.run(["bash", "-ec", code], check=True)
    assert (tmp_path / "head.tflite").exists()
