"""What people expect of any command."""

import io
import itertools
import os
import re
import subprocess
import sys
from dataclasses import replace

import pytest
import typer
from command import COMMAND, torchdoctor
from projects import MODEL, diagnose, evidence, rendered, write
from rich.cells import cell_len
from typer.testing import CliRunner

from torchdoctor import __version__
from torchdoctor.cli import application, terminal
from torchdoctor.records.common import UsageError
from torchdoctor.records.reasons import Gap
from torchdoctor.reporters.formats import text

app = application()
COMMANDS = typer.main.get_command(app).commands
COLOUR = re.compile(r"\x1b\[[\d;]*?3[0-7]m")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_terminal(project, monkeypatch):
    for name in "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")

    def show(report):
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", screen := Terminal())
            text.write(report, screen)
        return screen.getvalue()

    return show


def test_version():
    assert torchdoctor("--version").out == f"torchdoctor {__version__}\n"


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples_whose_options_exist(name):
    examples = re.findall(r"^ +torchdoctor (\w+)(.*)", CliRunner().invoke(app, [*name.split(), "-h"]).output, re.M)
    assert examples
    for command, rest in examples:
        known = {flag for parameter in COMMANDS[command].params for flag in parameter.opts}
        assert set(re.findall(r"(?<= )--?[a-z][\w-]*", rest.partition(" -- ")[0])) <= known


def test_importing_the_package_and_asking_for_help_stay_light():
    heavy = "{'torch', 'jinja2', 'tomlkit', 'cloudpickle'}"
    code = "import sys, torchdoctor; assert 'rich' not in sys.modules; import torchdoctor.cli;"
    code += f"print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("memp", "memplan"),
        ("explain gradient-c", "gradient-cut"),
        ("check --format sa", "sarif"),
        ("check --ignore mode,gradient-c", "mode,gradient-cut"),
        ("memplan --gpu rtx409", "rtx4090"),
    ],
)
def test_completion(line, offered):
    asked = {"COMP_WORDS": f"torchdoctor {line}", "COMP_CWORD": str(len(line.split()))}
    result = CliRunner().invoke(app, prog_name="torchdoctor", env={"_TORCHDOCTOR_COMPLETE": "complete_bash", **asked})
    assert result.output.split() == [offered]


def test_colour_is_for_terminals_that_want_it(on_terminal, monkeypatch):
    write("model.py", MODEL)
    assert COLOUR.search(on_terminal(diagnose()))
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b" not in rendered(diagnose(), "text")  # as in a report's file
    monkeypatch.setenv("NO_COLOR", "1")
    assert not COLOUR.search(on_terminal(diagnose()))


@pytest.mark.parametrize("width", [30, 44, 80])
def test_a_narrow_terminal_still_shows_the_marked_code(on_terminal, monkeypatch, width):
    write("model.py", MODEL.replace("self.head(hidden", f"self.head({'重み, ' * 20}hidden"))
    monkeypatch.setenv("COLUMNS", str(width))
    rows = re.sub(r"\x1b\[[\d;]*m", "", on_terminal(diagnose())).splitlines()
    assert max(map(cell_len, rows)) <= width
    code, marks = next((above, row) for above, row in itertools.pairwise(rows) if "^^^^^" in row)
    assert cell_len(code.partition(".data")[0]) == marks.index("^")


def test_quiet_prints_only_what_is_wrong(project):
    write("model.py", MODEL.replace(".data", ""))
    assert rendered(replace(diagnose(), detail="quiet"), "text") == ""
    assert "timed out" in rendered(
        replace(diagnose(evidence("model.py", Gap("timeout", detail="after 1 s"))), detail="quiet"), "text"
    )
    write("model.py", MODEL)
    assert rendered(replace(diagnose(), detail="quiet"), "text").startswith("error[gradient-cut]")


@pytest.mark.parametrize(
    ("report", "complaint"),
    [
        ("json", "write it like"),
        ("htm=a", "did you mean `html`"),
        ("json=.", "is a folder"),
        ("json=a.py", "source code"),
        ("json=a.IPYNB", "source code"),
    ],
)
def test_a_bad_report_is_refused_before_any_work(report, complaint):
    with pytest.raises(UsageError, match=complaint):
        terminal.Destinations("text", [report])


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports a closed pipe differently")
def test_a_closed_pipe_changes_neither_the_status_nor_the_other_reports(project):
    write("model.py", "from torch import nn\n\nmodel = nn.Linear(4, 4)\n")
    reader, writer = os.pipe()
    os.close(reader)
    arguments = "check", "--verbose", "--device=cpu", "--report=json=out/report.json"
    done = subprocess.run([*COMMAND, *arguments], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 0 and "Error" not in done.stderr
    assert "settings: none" in done.stderr and "building the model" in done.stderr
    assert (project / "out" / "report.json").exists()
