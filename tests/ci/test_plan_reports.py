"""Settings, the baseline and the formats, as `memplan` and `run` use them."""

import json
import subprocess

import junitparser
import pytest
from command import COMMAND, torchdoctor
from projects import FORMATS, write

MODEL = """\
from torch import nn


class Wide(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(64, width)

    def forward(self, x):
        return self.layer(x).relu()
"""
SCRIPT = """\
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(6):
    print("::error::forged")
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
"""


@pytest.mark.lengthy
def test_memplan_follows_the_settings_and_the_baseline_in_every_format(project):
    write("model.py", MODEL)
    entry = '{ target = "model.py:Wide", init = "width=4096", inputs = ["f32[1024,64]"] }'
    write("pyproject.toml", f"[tool.torchdoctor]\ntargets = [{entry}]\n")
    first = torchdoctor("memplan", "--update-baseline", "--quiet", cwd=project)
    assert first.status == 0 and first.out.startswith("Wide needs ") and len(first.out.splitlines()) == 2

    flags = [f"--report={name}=report.{name}" for name in FORMATS]
    grown = torchdoctor(
        "memplan", "--init", "width=8192", "--max-growth", "10%", "--gpu-memory=1MB", *flags, cwd=project
    )
    reports = {name: (project / f"report.{name}").read_text(encoding="utf-8") for name in FORMATS}
    assert grown.status == 1
    document = json.loads(reports["json"])
    assert [given["source"] for given in document["plans"][0]["given"]] == ["flag", "settings"]
    assert {finding["rule"] for finding in document["findings"]} == {"over-budget", "memory-growth"}
    assert all(
        "more memory than in the baseline" in text and "does not fit" in text
        for text in reports.values()
        if text != reports["json"]
    )
    assert "Memory through a step" in reports["html"] and "| optimizer state |" in reports["markdown"]
    assert junitparser.JUnitXml.fromstring(reports["junit"].encode()).failures == 2


def test_run_has_its_plots_in_html_and_its_output_is_no_command(project):
    write("train.py", SCRIPT)
    words = *COMMAND, "run", "train.py", "--format=github", "--report=html=report.html"
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="utf-8")
    lines = result.stdout.splitlines()
    token = lines[0].removeprefix("::stop-commands::")
    assert result.returncode == 1 and lines[-1].startswith("::") and "file=train.py" in lines[-1]
    assert lines[: lines.index(f"::{token}::")].count("::error::forged") == 6
    assert all(title in (project / "report.html").read_text(encoding="utf-8") for title in ("Loss", "Gradient norm"))
