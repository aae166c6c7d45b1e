"""`torchdoctor.check` and `torchdoctor.memplan`, on live models."""

import copy
import importlib.util
import linecache
import os
import random
import sys
import threading

import command
import psutil
import pytest
import torch
from projects import write
from torch import nn

import torchdoctor

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.xdist_group("ci-api")]

FAULTY = """\
import torch
from torch import nn


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.layers = [nn.Linear(8, 8), nn.Linear(8, 8)]
        self.spare = nn.Linear(8, 8)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.stem(x).data
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def get_inputs():
    return [torch.randn(4, 8)]
"""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Awkward(nn.Module):
    """Sound, and hard to copy."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.recur = nn.GRU(8, 8, batch_first=True)
        self.norm = nn.BatchNorm1d(8)
        self.mix = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.head = nn.Linear(8, 20, bias=False)
        self.head.weight = self.embed.weight
        self.scale = torch.ones(8, device=DEVICE)
        self.squash = lambda x: x.tanh()

    def forward(self, tokens, gain):
        self.last = self.norm(self.recur(self.embed(tokens))[0][:, -1])
        return self.head(self.squash(self.mix(self.last)) * self.scale * gain + torch.ones(8).to(DEVICE))


def loaded_by_path(monkeypatch, name, file):
    spec = importlib.util.spec_from_file_location(name, file)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


def test_the_results_are_the_commands(project, monkeypatch):
    write("model.py", FAULTY)
    model = loaded_by_path(monkeypatch, "not_on_the_path", project / "model.py").Stack()
    result = torchdoctor.check(model, torch.randn(4, 8))
    expected = command.torchdoctor("check", "model.py", "--format=json", cwd=project)
    assert result.to_dict()["findings"] == expected.json["findings"]
    for field in "name", "file", "status", "parameters", "devices", "peak_bytes":
        assert result.to_dict()["targets"][0][field] == expected.json["targets"][0][field]
    assert {(finding.rule, finding.line) for finding in result.findings} >= {
        ("unregistered-module", 9),
        ("gradient-cut", 14),
    }
    assert result.exit_status == expected.status == 1 and not result
    with pytest.raises(AssertionError, match=r"(?s)model\.py:14.*x = self\.stem\(x\)\.data.*help: "):
        result.assert_ok()
    assert result._repr_html_().lstrip().startswith('<div class="torchdoctor">')


def test_a_sound_model_passes_and_nothing_of_the_callers_changes():
    model, inputs = Awkward(), {"tokens": torch.randint(20, (4, 5)), "gain": 2.0}
    model(**inputs).sum().backward()
    model.eval()

    def state():
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters()), torch.get_rng_state()]
        modules = [(module.training, sorted(vars(module))) for module in model.modules()]
        process = dict(os.environ), list(sys.path), os.listdir(), random.getstate(), psutil.Process().children()
        patched = nn.Module.__call__, nn.Module.__init__, torch.cuda.is_available, torch.get_num_threads()
        return [tensor.tolist() for tensor in tensors], modules, process, patched

    before = state()
    result = torchdoctor.check(model, inputs, device="cpu,cuda")
    assert state() == before
    assert (result.findings, result.status) == ((), "checked")
    assert result and result.assert_ok() is None


def test_a_class_in_a_notebook_is_shown_with_its_cell(monkeypatch):
    name, namespace = "<ipython-input-7-0123456789ab>", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(FAULTY), None, FAULTY.splitlines(keepends=True), name))
    exec(compile(FAULTY, name, "exec"), namespace)
    result = torchdoctor.check(namespace["Stack"], "f32[4,8]", device="cpu", select="gradient-cut")
    assert [(finding.file, finding.line) for finding in result.findings] == [("<ipython-input-7>", 14)]
    monkeypatch.setattr("builtins.get_ipython", type("ZMQInteractiveShell", (), {}), raising=False)  # Rich looks for it
    assert "14 |         x = self.stem(x).data" in repr(result)


@pytest.mark.lengthy
def test_memplan_is_the_commands_and_needs_no_weights(project):
    with torch.device("meta"):
        model, inputs = nn.Sequential(nn.Linear(30_000, 30_000)), torch.empty(8, 30_000)
    result = torchdoctor.memplan(copy.deepcopy(model), inputs, dtype=torch.bfloat16, optimizer="sgd")
    flags = "--input=f32[8,30000]", "--dtype=bfloat16", "--optimizer=sgd", "--format=json"
    (expected,) = command.torchdoctor("memplan", "nn.Linear(30000, 30000)", *flags, cwd=project).json["plans"]
    assert result.parameters == 900_030_000 and result.fits is None and result.ok
    assert result.peak_allocated_bytes == expected["peak_allocated_bytes"]
    assert result.peak_reserved_bytes == expected["peak_reserved_bytes"]
    assert "Memory through a step" in result._repr_html_()
    assert "live_model" not in repr(result) + result.render("json")


def test_mistakes_are_refused_at_once():
    model = nn.Linear(2, 2)
    for call, complaint in [
        (lambda: torchdoctor.check(model, "f33[2]"), "cannot read the input"),
        (lambda: torchdoctor.check(model, select=["gradeint"]), "did you mean `gradient`"),
        (lambda: torchdoctor.check(model, steps=0), "`steps` must be above 0"),
        (lambda: torchdoctor.check(model, gpu="t5"), "unknown card"),
        (lambda: torchdoctor.memplan(model, optimizer="adamx"), "adam"),
        (lambda: torchdoctor.memplan(model, batch=0), "`batch` must be above 0"),
    ]:
        with pytest.raises(torchdoctor.UsageError, match=complaint):
            call()
    with pytest.raises(TypeError, match=r"must be an nn\.Module"):
        torchdoctor.check("model.py")
    model.lock = threading.Lock()
    with pytest.raises(torchdoctor.UsageError, match="pass a function that builds it instead"):
        torchdoctor.check(model)
