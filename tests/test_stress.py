"""A kill or a full disk in the middle of the work, and faults that show only now and then."""

import shutil
import subprocess
import time
import types

import psutil
import pytest
from command import COMMAND, FIXTURES, ROOT, torchdoctor, write_files

from torchdoctor import system

pytestmark = pytest.mark.lengthy
RESUMING = (FIXTURES / "run" / "resume-differs" / "mended.py").read_text(encoding="utf-8")
on_linux = pytest.mark.skipif(not system.CAN_FORK, reason="the resume test needs a fork")
# It has enough operators for the probes to spare their passes.
BUSY = """
    import random, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.calls, self.kept = nn.GRUCell(4, 4), 0, []

        def forward(self, x):
            state = torch.zeros_like(x)
            for _ in range(100):
                state = self.cell(x, state)
            {}
            return state

    def get_inputs():
        return [torch.randn(3, 4)]
"""


def report_of(*arguments, cwd):
    return torchdoctor(*arguments, "--format", "json", cwd=cwd).json


@pytest.mark.parametrize(
    "line, rules, steps",
    [
        ("pass", [], 1),
        ("if random.random() < 0.24: state = state + torch.ones(4)", ["device-mismatch"], 5),
        ("self.calls += 1; state = state + (torch.ones(4) if self.calls % 4 == 0 else 0)", ["device-mismatch"], 5),
        ("self.kept.append(state)", ["memory-leak"], 5),
        ("state = state - state.mean(0)", ["batch-mixing"], 1),
        ("state = state / x.norm(dim=1, keepdim=True)", ["fragile-input"], 1),
    ],
    ids=["sound", "by chance", "by count", "leak", "mixing", "edge"],
)
def test_a_busy_model_is_spared_only_the_steps_that_could_not_differ(line, rules, steps, tmp_path):
    write_files(tmp_path, {"model.py": BUSY.format(line)})
    report = report_of("check", "model.py", "--device", "cuda", cwd=tmp_path)
    assert [found["rule"] for found in report["findings"] if found["severity"] != "note"] == rules
    assert len(report["targets"][0]["iterations"]["tensor_bytes"]) == steps


def test_one_steady_step_shows_that_growth_in_forward_is_no_leak(tmp_path):
    write_files(tmp_path, {"model.py": BUSY.format("pass").replace("randn(3, 4)", "randn(300, 4)")})
    report = report_of("check", "model.py", "--device", "cpu", "--report", "html=report.html", cwd=tmp_path)
    assert "activation-growth" in {found["rule"] for found in report["findings"]}
    assert len(report["targets"][0]["iterations"]["tensor_bytes"]) == 1


@pytest.mark.parametrize("command", ["run", "check"])
def test_a_full_disk_is_no_finding_no_pass_and_no_fix(command, tmp_path, monkeypatch):
    source = RESUMING if command == "run" else (ROOT / "scenarios/autoencoder/bug.py").read_text(encoding="utf-8")
    write_files(tmp_path, {"file.py": source})

    def usage(folder):
        """Full once the script has saved, or a mend is being tried."""
        has_saved = any(tmp_path.joinpath(folder).rglob("last.pt"))
        is_a_trial = b"ModuleList" in tmp_path.joinpath(folder, "job").read_bytes()
        return types.SimpleNamespace(free=0 if has_saved or is_a_trial else 10**9)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    report = report_of(command, "file.py", "--fix", cwd=tmp_path)
    assert (tmp_path / "file.py").read_text(encoding="utf-8") == source and not report["fixed"]
    if command == "run":
        assert (report["exit_status"], report["findings"]) == (2, []) and "is full" in report["targets"][0]["reason"]
    else:
        assert report["exit_status"] == 1


@on_linux
@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"])
def test_a_kill_in_the_resume_test_proves_nothing_and_blames_nothing(victim, tmp_path):
    killing = f"if settings.resume:\n    import os\n    os.kill({victim}, 9)\n    os._exit(0)\n"
    write_files(tmp_path, {"train.py": RESUMING.replace("if settings.resume:\n", killing)})
    report = report_of("run", "train.py", cwd=tmp_path)
    assert not report["findings"] and "resumes" not in report["targets"][0]["proved"]


@on_linux
def test_a_kill_in_the_middle_of_fix_leaves_the_file_whole_and_nothing_running(tmp_path):
    source = (ROOT / "scenarios/autoencoder/bug.py").read_bytes()
    write_files(tmp_path, {"model.py": source})
    command = [*COMMAND, "check", "model.py", "--fix", "--verbose"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("trying" in line for line in process.stderr)
        workers = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    deadline = time.monotonic() + 20
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert workers and not any(map(is_alive, workers))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [source]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
