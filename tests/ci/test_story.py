"""A team adopts torchdoctor, from `init` to a new baseline."""

import json
import subprocess

import pytest
from command import torchdoctor
from projects import write

MODEL = """\
from torch import nn


class Tagger(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.embed = nn.Linear(features, 256)
        self.block = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
        self.head = nn.Linear(256, 4)

    def forward(self, x):
        hidden = self.block(self.embed(x))
        return self.head(hidden)
"""


@pytest.mark.lengthy
def test_from_init_to_a_new_baseline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def git(*arguments):
        identity = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
        return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout

    def commit_and_check(model, *flags):
        write("src/model.py", model)
        git("add", ".")
        git("commit", "--allow-empty", "-m", "change")
        result = torchdoctor("check", "--format", "github", *flags, cwd=tmp_path)
        return result, [line for line in result.out.splitlines() if line.startswith("::error")]

    git("init")
    write("src/model.py", MODEL)
    write("pyproject.toml", '[project]\nname = "tagger"\n')
    started = torchdoctor("init", "--workflow", "--gpu", "t4", cwd=tmp_path)
    settings, workflow = (tmp_path / "pyproject.toml").read_text(), tmp_path / ".github/workflows/torchdoctor.yml"
    assert started.status == 0 and "torchdoctor check --format github" in workflow.read_text()
    assert settings.startswith('[project]\nname = "tagger"\n')
    assert '{ target = "src/model.py:Tagger", init = "features=' in settings

    workflow.write_text("# ours\n")
    assert torchdoctor("init", "--workflow", cwd=tmp_path).out.count("left as it is") == 2
    assert ((tmp_path / "pyproject.toml").read_text(), workflow.read_text()) == (settings, "# ours\n")

    write("pyproject.toml", settings.replace("# max-growth", "max-growth"))
    green, errors = commit_and_check(MODEL, "--update-baseline")
    assert (green.status, errors) == (0, [])
    assert "(from pyproject.toml)" in green.out and "no findings in 1 target" in green.out

    faulty = MODEL.replace("self.head(hidden)", "self.head(hidden.data)")
    red, (error,) = commit_and_check(faulty)
    assert red.status == 1
    assert error.startswith("::error file=src/model.py,line=13,") and "gradient-cut" in error
    assert not git("status", "--porcelain")

    doubled = MODEL.replace("1024", "2048")
    red, (error,) = commit_and_check(doubled)
    assert red.status == 1
    assert error.startswith("::error file=src/model.py,line=8,") and "memory-growth" in error
    assert "`block.0` grew from" in error and "`block.2` grew from" in error

    accepted = doubled.replace("self.head(hidden)", "self.head(hidden.data)  # torchdoctor: ignore[gradient-cut]")
    commit_and_check(accepted, "--update-baseline")
    assert json.loads((tmp_path / "torchdoctor-baseline.json").read_text())["targets"][0]["findings"] == []
    green, errors = commit_and_check(f'"""Tags things."""\n\n{accepted}')
    assert (green.status, errors) == (0, [])
    assert "1 finding suppressed by comments" in green.out
