"""Small projects, and evidence about them that is made up here, so that most tests need no worker."""

import io
import os
from pathlib import Path

from torchdoctor import diagnosis, reporters
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.common import Operation, Span, Weight
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.gradient import GraphCut
from torchdoctor.records.job import Options, Recipe, Target
from torchdoctor.records.progress import Finished, OnDevice, Resolved
from torchdoctor.records.structure import ModuleTree
from torchdoctor.source import reading
from torchdoctor.source.caches import forget_sources

FORMATS = reporters.FORMATS
HOSTILE_FILE = "::warning::a,b%0A <img src=x> |`[x](y)\n##[error]\x1b[31m é.py"
HOSTILE_MODELS = """\
import torch
from torch import nn


class Cut(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 8))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.body(x).data)  # </div><script>document.title="ran"</script> ``` ]]> ##[error]x \x07


class Raises(nn.Module):
    def forward(self, x):
        raise ValueError(
            "\\n::error::forged <b>bold</b> [link](http://localhost/x) @someone {0} 100% \\x1b[2J\\x00\\uffff [/red] `"
        )


Cut()(torch.randn(4, 8))
Raises()(torch.randn(4, 8))
"""

MODEL = """\
from torch import nn


class Net(nn.Module):
    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden.data)
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(text.encode())
    forget_sources()


def evidence(file="model.py", *more, name="Net", options=None):
    """A finished check of this model, in which each `.data` in the file cuts the gradient."""
    path = os.path.abspath(file)
    places = (
        Span(path, number, row.index(".data") + 1, number, row.index(".data") + 6)
        for number, row in enumerate(reading.lines(path), 1)
        if ".data" in row
    )
    cuts = (GraphCut("data", Operation("data", at), "f32[4,8]", (Weight("body.weight", None),), True) for at in places)
    seen = Resolved(Recipe()), OnDevice(False), *cuts, ModuleTree((), 0, ((path, name),)), *more, Finished()
    observed = tuple(Observed(None, observation) for observation in seen)
    return Evidence(Target(path, name, at=Span(path, 4)), options or Options(), observed)


def diagnose(*gathered, policy=None, command="check"):
    return diagnosis.diagnose(command, gathered or [evidence()], policy or Policy())


def rendered(report, format):
    reporters.named(format)(report, stream := io.StringIO())
    return stream.getvalue()


def rules_and_lines(report):
    return [(finding.rule, finding.at.line) for finding in report.findings]
