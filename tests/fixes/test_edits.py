"""From edits to bytes and patches. No model runs here."""

import ast
import errno
import json
import os
import subprocess

import pytest
from command import FIXTURES
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdoctor.fixes import writing
from torchdoctor.fixes.draft import Draft
from torchdoctor.records.common import Operation, Span, UsageError
from torchdoctor.records.fixes import Edit
from torchdoctor.rules import _mends
from torchdoctor.source import caches, editing, reading, rewriting
from torchdoctor.source.code import Code

SOURCE = "import torch\n# caf\u00e9\nif True:\n\t\u00e9 = f(x)  # why\n\ty = 2"
MENDED = "import copy\nimport torch\n# caf\u00e9\nif True:\n\t\u00e9 = copy.deepcopy(f(x))  # why\n\tg()\n\ty = 2"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    caches.forget_sources()


def saved(content, name="my model.py"):
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    caches.forget_sources()
    return Code(os.path.abspath(name), reading.parse(os.path.abspath(name)))


def copying(module):
    (call,) = module.calls("f")
    parts = editing.wrapped(call, f"{editing.ref('copy.deepcopy')}("), editing.after(call.statement, "g()")
    (mend,) = editing.mend("copy", *parts)
    return Draft().edited(mend.edits).contents


def result_of(source, edit):
    mends = list(editing.mend("", edit(saved(source))))
    return next(iter(Draft().edited(mends[0].edits).contents.values())).decode() if mends else None


@pytest.mark.parametrize(
    "stored",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}\n".encode("latin-1"),
    ],
)
def test_a_file_keeps_its_form_and_git_takes_the_patch(stored, tmp_path):
    contents = copying(saved(stored(SOURCE)))
    assert list(contents.values()) == [stored(MENDED)]
    subprocess.run(["git", "apply"], input=writing.patch(contents), check=True, capture_output=True)
    assert (tmp_path / "my model.py").read_bytes() == stored(MENDED)


@pytest.mark.parametrize("layout", [{"indent": 1, "ensure_ascii": False}, {"separators": (",", ":")}])
@pytest.mark.parametrize("as_list", [True, False])
def test_a_notebook_changes_only_in_the_cells_source(layout, as_list):
    def notebook(source):
        cells = [("markdown", '"source": [x]'), ("code", "%matplotlib inline"), ("code", source)]
        rows = [(kind, text.splitlines(keepends=True) if as_list else text) for kind, text in cells]
        cells = [{"cell_type": kind, "metadata": {"source": 1.50}, "source": text} for kind, text in rows]
        return json.dumps({"cells": cells, "nbformat": 4}, **layout).encode()

    assert list(copying(saved(notebook(SOURCE), "study.ipynb")).values()) == [notebook(MENDED)]


def test_an_edit_that_a_cell_cannot_hold_is_refused():
    cells = [{"cell_type": "code", "source": "%time x = f(1)"}]
    with pytest.raises(rewriting.Unwritable):
        Draft().edited(editing.before(saved(json.dumps({"cells": cells}), "a.ipynb").calls("f")[0].statement, "g()"))


@pytest.mark.parametrize(
    "imports, spelt",
    [
        ("import torch.nn.functional as fn\nimport torch\n", "fn.relu"),
        ("from torch import nn as layers\n", "layers.functional.relu"),
        ("import torch as th\n", "th.nn.functional.relu"),
        ("from torch.nn.functional import relu\n", "relu"),
    ],
)
def test_names_follow_the_files_imports(imports, spelt):
    name = editing.ref("torch.nn.functional.relu")
    assert result_of(f"{imports}f()", lambda m: editing.replaced(m.calls("f")[0], name)) == imports + spelt


@pytest.mark.parametrize(
    "source, expected",
    [
        ("f()", "f(a=1)"),
        ("f((x + y))", "f((x + y), a=1)"),
        ("f(x, a=0)", "f(x, a=1)"),
        ("f(\n    x,  # why\n)", "f(\n    x,  # why\n    a=1,\n)"),
        ("f(x for x in y)", None),
    ],
)
def test_an_argument_is_added_in_the_calls_own_layout(source, expected):
    assert result_of(source, lambda module: editing.with_argument(module.calls("f")[0], "a", "1")) == expected


def test_no_mend_loses_a_comment_or_splits_a_shared_line():
    assert result_of("f(  # why\n x)", lambda m: editing.reduced_to(call := m.calls("f")[0], call.operands[0])) is None
    assert result_of("if x: f()", lambda module: editing.before(module.calls("f")[0].statement, "g()")) is None


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 4), st.text("XY\n", max_size=3)), min_size=1, max_size=6))
def test_edits_that_pile_up_are_told_as_edits_of_the_original(tmp_path_factory, changes):
    text = first = "a = 1\nbb = 22\n\nccc = 333\n"
    file, draft = saved(text, tmp_path_factory.mktemp("piled") / "m.py").file, Draft()

    def offset(of, line, column):
        return sum(len(row) + 1 for row in of.split("\n")[: line - 1]) + column - 1

    def place(at):
        return text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)

    for where, length, new in changes:
        start = where % (len(text) + 1)
        end = min(start + length, len(text))
        draft = draft.edited([Edit(Span(file, *place(start), *place(end)), new)])
        text = text[:start] + new + text[end:]
    told, edits = first, [edit for step in range(1, draft.steps + 1) for edit in draft.edits_of(step)]
    for at, new in sorted(((edit.at, edit.text) for edit in edits), reverse=True):
        told = told[: offset(first, at.line, at.column)] + new + told[offset(first, at.end_line, at.end_column) :]
    assert told == text == draft.contents[os.path.realpath(file)].decode()


def test_shared_mends_give_python_wherever_they_are_pointed():
    count = 0
    for path in sorted(FIXTURES.glob("check/sound/*.py"))[::8]:
        for code in Code(str(path), reading.parse(str(path))).within(ast.Call, ast.Attribute, ast.AugAssign):
            operation = Operation("softmax", at := code.span, direct=True)
            by_place = _mends.as_buffer, _mends.assigned, _mends.uncut, _mends.lowest_mask_value, _mends.in_float32
            mends = [mend for propose in by_place for mend in propose(at)]
            mends += [*_mends.out_of_place(operation), *_mends.without_activation(operation, "")]
            for mend in [*mends, *_mends.in_containers(at, "ModuleList", "ModuleDict", "")]:
                count += all(map(ast.parse, Draft().edited(mend.edits).contents.values()))
    assert count > 100


def test_writing_keeps_the_mode_and_the_link(tmp_path):
    saved(SOURCE, "real.py")
    os.chmod("real.py", 0o750)
    os.symlink("real.py", "link.py")
    writing.write(copying(Code(str(tmp_path / "link.py"), reading.parse(str(tmp_path / "link.py")))))
    assert (tmp_path / "link.py").is_symlink() and (tmp_path / "real.py").read_text(encoding="utf-8") == MENDED
    assert os.stat("real.py").st_mode & 0o777 == 0o750 and len(os.listdir()) == 2


def test_a_file_that_has_changed_is_left_alone(tmp_path):
    contents = copying(saved(SOURCE))
    (tmp_path / "my model.py").write_text("newer")
    with pytest.raises(UsageError, match="changed since it was read"):
        writing.write(contents)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["newer"]


def test_a_full_disk_changes_no_file(tmp_path, monkeypatch):
    contents, room = copying(saved(SOURCE, "a.py")) | copying(saved(SOURCE, "b.py")), [None]

    def fsync(_):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(UsageError, match=r"b\.py: No space left"):
        writing.write(contents)
    assert [file.read_text(encoding="utf-8") for file in tmp_path.iterdir()] == [SOURCE] * 2
