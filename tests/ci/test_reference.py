"""docs/commands.md names every command, option, setting and JSON field, and no option that is not there."""

import ast
import re

import typer
from command import ROOT

from torchdoctor.cli import application
from torchdoctor.config import pyproject
from torchdoctor.reporters import FORMATS

PAGE = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
NAMED = set(re.findall(r"`([\w-]+)`", PAGE))


def test_every_command_and_option():
    group = typer.main.get_command(application())
    parameters = [parameter for command in (group, *group.commands.values()) for parameter in command.params]
    options = {flag for p in parameters for flag in (*p.opts, *p.secondary_opts) if flag.startswith("-")}
    assert set(re.findall(r"`(--?[a-z][\w-]*)", PAGE)) == options | {"-h", "--help"}
    assert set(re.findall(r"\| `torchdoctor (\w+)", PAGE)) == set(group.commands)


def test_every_setting_and_format():
    assert {*pyproject._SETTINGS, *pyproject._LISTED, *FORMATS} <= NAMED


def test_every_json_field():
    files = (
        ROOT / "torchdoctor" / "reporters" / name for name in ("formats/json.py", "plan_json.py", "run_summary.py")
    )
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
    keys = {
        key.value for node in nodes if isinstance(node, ast.Dict) for key in node.keys if isinstance(key, ast.Constant)
    }
    assert len(keys) > 50 and keys - NAMED == set()
