"""Habits of the source that no linter knows."""

import ast

import pytest
from command import ROOT

FILES = sorted(file for file in (ROOT / "torchdoctor").rglob("*.py") if "programs" not in file.parts[-3:])
# Settings that torch offers as attributes, and the interpreter's own state.
_SETTINGS = ("torch.backends.", "sys.", "tempfile.tempdir", "os.environ")


def nodes_of(path, *kinds):
    return [node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, kinds)]


def patches_in(path):
    imports = (node for node in nodes_of(path, ast.Import, ast.ImportFrom) if "torchdoctor" not in ast.unparse(node))
    libraries = {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}
    written = [ast.unparse(node) for node in nodes_of(path, ast.Attribute) if isinstance(node.ctx, ast.Store)]
    written += [ast.unparse(call.args[0]) for call in nodes_of(path, ast.Call) if ast.unparse(call.func) == "setattr"]
    return [name for name in written if name.partition(".")[0] in libraries and not name.startswith(_SETTINGS)]


def swallowed_in(path):
    def is_broad(node):
        return node is None or any(getattr(n, "id", "") in ("Exception", "BaseException") for n in ast.walk(node))

    def is_passed_on(handler):
        return any(isinstance(n, ast.Raise) or getattr(n, "id", 0) == handler.name for n in ast.walk(handler))

    handlers = [node for node in nodes_of(path, ast.ExceptHandler) if is_broad(node.type) and not is_passed_on(node)]
    calls = [call for call in nodes_of(path, ast.Call) if "suppress" in ast.unparse(call.func) and is_broad(call)]
    return [node.lineno for node in (*handlers, *calls)]


@pytest.mark.parametrize("find", [patches_in, swallowed_in])
def test_the_source_has_none(find):
    assert {path.name: found for path in FILES if (found := find(path))} == {}


def test_both_are_found_where_they_are(tmp_path):
    (bad := tmp_path / "bad.py").write_text("import torch\ntry:\n    torch.save = None\nexcept Exception:\n    pass\n")
    assert (patches_in(bad), swallowed_in(bad)) == (["torch.save"], [4])
