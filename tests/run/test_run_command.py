"""`torchdoctor run` as a user meets it, beside plain Python."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from command import COMMAND, FIXTURES, heed_interrupts, torchdoctor

from torchdoctor.records.loop import RunSummary, Step
from torchdoctor.reporters import run_summary
from torchdoctor.source import scripts

SURROUNDINGS = """
import json, pickle, sys
import helper
class Own: pass
seen = [__name__, __file__, __package__, __spec__ and __spec__.name, sys.argv, sys.path[0], helper.__file__]
print(json.dumps([*seen, type(pickle.loads(pickle.dumps(Own()))).__module__]))
"""
SEEDED = """
import random, numpy, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 6, max_norm=1.0)
        self.layers = nn.Sequential(nn.LazyLinear(8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))
        self.own, self.calls = torch.Generator().manual_seed(1), 0

    def forward(self, ids):
        self.calls += 1
        noise = random.random() + numpy.random.rand() + torch.rand((), generator=self.own) + torch.rand(())
        return self.layers(self.table(ids).flatten(1) + noise / self.calls)


model, norms = Net().to(device), []
model.layers.register_forward_hook(lambda _, __, output: norms.append(output.norm().item()))
model(torch.zeros(2, 4, dtype=torch.long, device=device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, foreach=False)
data = TensorDataset(torch.randint(20, (32, 4)), torch.randint(3, (32,)))
for epoch in range(2):
    for training in True, False:
        model.train(training)
        for x, y in DataLoader(data, batch_size=8, shuffle=True, num_workers=epoch):
            with torch.set_grad_enabled(training):
                loss = nn.functional.cross_entropy(model(x.to(device)), y.to(device))
            if training:
                optimizer.zero_grad(), loss.backward(), optimizer.step()
            print("loss", loss.item(), sum(norms))
"""
WAITING = """
import os, subprocess, sys, time, torch
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
for _ in range(4):
    model(torch.ones(8, 4)).mean().backward()
    optimizer.step()
print(os.getpid(), child.pid)
time.sleep(600)
"""


def python(*arguments, cwd):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("launch", [["my project/train.py"], ["-m", "package.train"]], ids=["file", "module"])
def test_the_script_sees_what_python_would_show_it(launch, tmp_path):
    for folder in tmp_path, tmp_path / "my project", tmp_path / "package":
        folder.mkdir(exist_ok=True)
        (folder / "helper.py").touch()
        (folder / "train.py").write_text(SURROUNDINGS, encoding="utf-8-sig", newline="\r\n")
    result = torchdoctor("run", *launch, "--format", "json", "--", "--steps", "a b", cwd=tmp_path)
    assert json.loads(result.err) == json.loads(python(*launch, "--steps", "a b", cwd=tmp_path))
    assert (result.status, result.json["targets"][0]["status"]) == (0, "checked")
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.lengthy
def test_a_seeded_script_has_the_same_losses_watched_and_unwatched(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # sums depend on it
    (tmp_path / "train.py").write_text(SEEDED)
    result = torchdoctor("run", "train.py", "--simulate", "--format", "json", cwd=tmp_path)
    plain = python("train.py", cwd=tmp_path).splitlines()
    assert len(plain) == 16 and [line for line in result.err.splitlines() if line.startswith("loss")] == plain
    (target,) = result.json["targets"]
    trained = [float(line.split()[1]) for line in plain[:4] + plain[8:12]]
    assert [step["loss"] for step in target["run"]["steps"]] == trained and target["notes"] == []


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_reports_what_was_seen_and_leaves_no_process(tmp_path):
    (tmp_path / "train.py").write_text(WAITING)
    command = [*COMMAND, "run", "train.py", "--format", "json"]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed_interrupts
    ) as running:
        started = [psutil.Process(int(pid)) for pid in running.stderr.readline().split()]
        running.send_signal(signal.SIGINT)
        report = json.loads(running.communicate(timeout=60)[0])
    (target,) = report["targets"]
    assert (running.returncode, target["status"], len(target["run"]["steps"])) == (130, "partial", 4)
    assert "interrupted" in target["reason"] and [f["rule"] for f in report["findings"]] == ["uncleared-gradient"]
    survivors = psutil.wait_procs(started, timeout=3)[1]
    assert len(started) == 2 and all(process.status() == psutil.STATUS_ZOMBIE for process in survivors)


def test_the_text_report_plots_the_run_and_traces_the_nan():
    result = torchdoctor("run", FIXTURES / "run" / "non-finite" / "faulty.py")
    assert result.status == 1
    for words in "5 steps of Adam", "grad norm", "! ", "memory", "`sqrt` at step 3", "it reaches `model.weight`":
        assert words in result.out
    assert result.out.partition("\n")[0].count("faulty.py") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name the script"), (["gone.py"], "no such file"), (["-m", "gone"], "no module"), (["torchrun"], "--nproc")],
)
def test_wrong_usage(arguments, message, tmp_path):
    result = torchdoctor("run", *arguments, cwd=tmp_path)
    assert (result.status, result.out) == (2, "") and message in result.err


@pytest.mark.parametrize(
    ("script", "sibling", "arguments", "expected"),
    [
        ("", "", [], ()),
        ("import settings", "DEVICE = 'mps'", [], ("mps",)),
        ("x.cuda()", "DEVICE = 'mps'", [], ("cuda",)),
        ("x.cuda()", "", ["--device=mps"], ("mps", "cuda")),
    ],
)
def test_the_device_is_the_one_that_the_script_asks_for(script, sibling, arguments, expected, tmp_path):
    (tmp_path / "train.py").write_text(script)
    (tmp_path / "settings.py").write_text(sibling)
    assert scripts.accelerators(*scripts.locate([str(tmp_path / "train.py"), *arguments])) == expected


def test_a_nan_stands_out_in_the_plot_and_keeps_the_json_valid():
    losses = [-3.0, -1.0, float("nan"), float("inf")]
    run = RunSummary(steps=tuple(Step("update", number, 64, loss) for number, loss in enumerate(losses, 1)))
    assert dict(run_summary.rows(run))["loss"].plain == "▁█!! -3 to Inf"
    written = json.loads(json.dumps(run_summary.fields(run), allow_nan=False))
    assert [step["loss"] for step in written["steps"]] == [-3, -1, "NaN", "Inf"]


def test_a_notebook_has_the_names_that_ipython_defines(tmp_path):
    cells = [
        "!pip install torch\nimport torch\nget_ipython().run_line_magic('matplotlib', 'inline')",
        "%%time\nmodel = torch.nn.Linear(4, 1)\nmodel(torch.ones(2, 4)).sum().backward()\ndisplay('shown')",
    ]
    (tmp_path / "a.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]}))
    result = torchdoctor("run", "a.ipynb", cwd=tmp_path)
    assert (result.status, result.err) == (0, "shown\n"), result.out
