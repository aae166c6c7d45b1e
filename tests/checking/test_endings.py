"""What `check` and `memplan` say when something cuts them short."""

import json
import signal
import subprocess

import pytest
from command import COMMAND, heed_interrupts, torchdoctor, write_files

MODEL = """
import time, torch
from torch import nn
class Net(nn.Linear):
    def forward(self, x):
        {forward}
        return super().forward(x)
{call}
"""
PLAIN = MODEL.format(forward="pass", call="model = Net(4, 2)")


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": "code", **cell} for cell in cells]})


@pytest.mark.parametrize(("command", "field"), [("check", "targets"), ("memplan", "plans")])
def test_ctrl_c_still_prints_the_report(command, field, tmp_path):
    write_files(tmp_path, {"model.py": MODEL.format(forward="time.sleep(600)", call="model = Net(4, 2)")})
    flags = ["--format", "json", "--verbose", "--update-baseline"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*COMMAND, command, "model.py", *flags], cwd=tmp_path, preexec_fn=heed_interrupts, **pipes
    ) as it:
        next(line for line in it.stderr if "running forward" in line)
        it.send_signal(signal.SIGINT)
        report = json.loads(it.communicate(timeout=60)[0])
    assert it.returncode == 130 and "interrupted while running forward" in report[field][0]["reason"]
    assert not list(tmp_path.glob("*.json"))


@pytest.mark.lengthy
def test_a_slow_input_is_given_up_where_sigint_is_ignored(tmp_path):
    call = "def slow():\n    while time.time():\n        pass\nmodel = Net(4, 2)\nmodel(slow())"
    write_files(tmp_path, {"model.py": MODEL.format(forward="pass", call=call)})
    done = subprocess.run(
        [*COMMAND, "check", "model.py", "--timeout", "60"],
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "it took over 10 s" in done.stdout


def test_a_bad_cell_is_left_out_and_a_crash_in_torch_under_a_guess_is_no_finding(tmp_path):
    dropping = MODEL.format(forward="x = nn.functional.dropout(x)", call="model = Net(4, 2)")
    in_torch = "compile('lambda: os.abort()', _utils.__file__, 'eval')"
    kills = f"import os\nfrom torch import _utils\n_utils.abort = eval({in_torch}, vars(os) | dict(os=os))"
    files = {
        "prose.ipynb": notebook({"source": "now we train (see below"}, {}, {"source": "  x = 1"}, {"source": dropping}),
        "broken.ipynb": notebook({"source": PLAIN}, {"source": "class Other(nn.Module:"}),
        "needs.ipynb": notebook({"source": "WIDTH = 4\noops("}, {"source": PLAIN.replace("(4,", "(WIDTH,")}),
        "aborts.py": MODEL.format(forward="_utils.abort()", call=f"{kills}\nmodel = Net(4, 2)"),
    }
    write_files(tmp_path, files)
    report = torchdoctor("check", *files, "--format", "json", cwd=tmp_path).json
    prose, broken, needs, aborts = report["targets"]
    assert [(found["file"], found["cell"], found["rule"]) for found in report["findings"]] == [
        ("prose.ipynb", 4, "dropout-in-eval")
    ]
    assert (prose["status"], prose["notes"]) == ("checked", ["cell 1 is not valid Python, so it was left out"])
    assert (broken["status"], broken["reason"]) == ("partial", "cell 2 is not valid Python, so it was left out")
    assert needs["status"] == "checked" and [given["source"] for given in needs["given"]] == ["guess", "guess"]
    assert aborts["status"] == "not_checked" and "SIGABRT" in aborts["reason"]


def test_guessed_arguments_take_the_sizes_of_the_given_input(tmp_path):
    source = (
        "from torch import nn\nclass Net(nn.Sequential):\n  def __init__(self, a, b): super().__init__(nn.Linear(a, b))"
    )
    write_files(tmp_path, {"model.py": source})
    (target,) = torchdoctor("check", "model.py", "--input", "[4,21]", "--format", "json", cwd=tmp_path).json["targets"]
    assert (target["status"], target["given"][0]["values"]) == ("checked", ["a=21, b=32"])
