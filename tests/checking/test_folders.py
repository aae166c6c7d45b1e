"""Which files a folder gives, and what is read from a project without running it."""

import json
import os

import pytest
from command import write_files

from torchdoctor.records.common import UsageError
from torchdoctor.source import reading, targets
from torchdoctor.source.call_sites import Project

MODEL = "class {}(nn.Module):\n    def forward(self, x): ...\n"


def found_in(folder):
    return {os.path.relpath(target.file, folder): target for target in targets.expand([str(folder)])}


def test_ignored_files_and_environments_are_left_out(tmp_path):
    names = ["a.py", "old_a.py", "old_kept.py", "runs/b.py", "sub/c.py", "sub/d.py", "env/e.py", ".hidden/f.py"]
    write_files(tmp_path, dict.fromkeys(names, MODEL.format("Net")))
    write_files(tmp_path, {".git/HEAD": "", "env/pyvenv.cfg": "", "notes.py": "x = 1"})
    write_files(tmp_path, {".gitignore": "\ufeffold_*\r\n!old_kept.py\nruns/\n/sub/d.py\n", "sub/.gitignore": "e.py"})
    assert set(found_in(tmp_path)) == {"a.py", "old_kept.py", os.path.join("sub", "c.py")}
    assert set(found_in(tmp_path / "sub")) == {"c.py"}
    assert set(found_in(tmp_path / "runs")) == {"b.py"}


def test_a_suffix_in_capitals_hides_no_file(tmp_path):
    notebook = json.dumps({"cells": [{"cell_type": "code", "source": MODEL.format("Net")}]})
    write_files(tmp_path, {"a.PY": MODEL.format("Net"), "b.IPYNB": notebook, "c.TXT": MODEL.format("Net")})
    assert set(found_in(tmp_path)) == {"a.PY", "b.IPYNB"}


def test_a_block_of_another_files_model_is_a_part(tmp_path):
    outer = "from blocks import Block\n" + MODEL.format("Net") + "    def __init__(self): self.block = Block()\n"
    write_files(tmp_path, {"blocks.py": MODEL.format("Block"), "net.py": outer, "other.py": MODEL.format("Block")})
    assert {name: target.parts for name, target in found_in(tmp_path).items()} == {
        "blocks.py": {"Block"},
        "net.py": set(),
        "other.py": set(),
    }


def test_arguments_are_read_from_a_call_in_another_file(tmp_path):
    train = """
        from net import Net
        parser.add_argument("-w", "--hidden-size", default=48)
        depths = [2, 2]
        model = Net(args.hidden_size, len(data), depths=depths)
    """
    write_files(tmp_path, {"setup.py": "", "net.py": MODEL.format("Net"), "scripts/train.py": train})
    assert Project(str(tmp_path / "net.py")).arguments_for("Net") == {0: 48, "depths": [2, 2]}


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(targets, "MAX_FILES", 2)
    write_files(tmp_path, {f"{name}.py": MODEL.format("Net") for name in "abc"})
    with pytest.raises(UsageError, match="over the limit"):
        targets.expand([str(tmp_path)])


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"#" * (reading.MAX_FILE_BYTES + 1), "over the limit"),
        (b"x = " + b"(" * 1000 + b")" * 1000, "too many nested|nested too deeply"),
        (b"x = 1" + b" + 1" * 100_000, "nested too deeply"),
        ("x = 'é'".encode("latin-1"), "not UTF-8"),
        ("x = 1".encode("utf-16"), "not UTF-8"),
    ],
    ids=["large", "brackets", "operators", "latin-1", "utf-16"],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, content, reason):
    (tmp_path / "model.py").write_bytes(content)
    with pytest.raises(reading.Unreadable, match=reason):
        reading.parse(str(tmp_path / "model.py"))
