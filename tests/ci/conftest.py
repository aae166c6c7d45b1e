"""One real run on a project whose names, code and messages try to be markup, for every format to be tested on."""

import functools
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from command import Result, torchdoctor
from projects import FORMATS, HOSTILE_FILE, HOSTILE_MODELS, forget_sources


@dataclass
class Reports:
    folder: Path
    result: Result

    @functools.cached_property
    def text(self):
        return {name: (self.folder / f"report.{name}").read_bytes().decode() for name in (*FORMATS, "summary")}


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("Windows allows no such file name")
    root = tmp_path_factory.mktemp("hostile")
    (root / ".git").mkdir()
    (root / "work").mkdir()
    (root / "work" / HOSTILE_FILE).write_text(HOSTILE_MODELS, encoding="utf-8")
    (root / "work" / "needy.py").write_text("import not_installed\n\nmodel = not_installed.build()\n")
    flags = [f"--report={name}={root / f'report.{name}'}" for name in FORMATS if name != "github"]
    environment = {**os.environ, "GITHUB_STEP_SUMMARY": str(root / "report.summary")}
    arguments = "check", f"./{HOSTILE_FILE}", "needy.py", "--format=github", *flags
    result = torchdoctor(*arguments, cwd=root / "work", env=environment)
    (root / "report.github").write_bytes(result.out.encode())
    return Reports(root, result)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty repository as the working folder."""
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    forget_sources()
    return tmp_path
