"""What `check`, `explain` and `env` print, and how they end."""

import signal
import subprocess
import sys
import time

import psutil
import pytest
from command import COMMAND, ROOT, as_a_process, heed_interrupts, torchdoctor, write_files

from torchdoctor import rules
from torchdoctor.reporters.rule_pages import as_markdown

MODEL = """
import sys
from torch import nn

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, 2)

    def forward(self, x):
        {}
        return self.layer(x)
"""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "absent.py"], "no such file or folder: absent.py"),
        (["check", "--input", "f33[2]"], "`f33` is not one of"),
        (["check", "--device", "tpu"], "choose among cpu,cuda,mps"),
        (["check", "--ignore", "gradient-cat"], "did you mean `gradient-cut`"),
        (["explain", "nonsense"], "unknown rule"),
    ],
)
def test_wrong_usage(arguments, message):
    result = torchdoctor(*arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_healthy_model_shows_its_vital_signs_and_needs_no_slow_import(tmp_path):
    write_files(tmp_path, {"model.py": MODEL.format("assert not {'torch._dynamo', 'sympy'} & sys.modules.keys()")})
    result = as_a_process("check", "model.py", "--init", "width=5", "--input", "x=f32[4,5]", "--simulate", cwd=tmp_path)
    assert result.status == 0, result.out
    for shown in "12 parameters", "flat at", "cpu (real)", "mps (simulated)", "out ■ · · ·", "no findings":
        assert shown in result.out
    assert "guessed" not in result.out


@pytest.mark.lengthy
def test_the_wide_mlp_is_sized_and_never_allocated():
    report = torchdoctor("check", "scenarios/wide_mlp/bug.py", "--device", "cpu", "--format", "json").json
    (target,), (finding,) = report["targets"], report["findings"]
    assert (target["status"], target["parameters"]) == ("partial", 378_631_022_894)
    assert finding["label"] == "347904 × 317644 f32 = 411.68 GiB"
    assert "1,410.51 GiB" in finding["notes"][0]
    assert max(target["iterations"]["process_bytes"]) < 2**30


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_an_interrupt_ends_even_a_model_that_ignores_it(tmp_path):
    stubborn = "import signal; [signal.signal(s, signal.SIG_IGN) for s in (2, 15)]; __import__('time').sleep(999)"
    write_files(tmp_path, {"model.py": MODEL.format(stubborn)})
    process = psutil.Popen(
        [*COMMAND, "check", "model.py", "--verbose"],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_interrupts,
    )
    next(line for line in process.stderr if "running forward" in line)
    workers = process.children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert len(workers) >= 2
    for _ in range(600):  # an orphan lingers until it is reaped
        if not (alive := [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]):
            break
        time.sleep(0.1)
    assert not alive


@pytest.mark.parametrize("arguments", [["--help"], ["explain", "gradient-cut"]])
def test_help_imports_no_torch(arguments):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "typer" in imported and not imported & {"torch", "numpy"}


def test_every_rule_has_a_whole_page():
    for rule in rules.every():
        assert all(f"\n## {heading}\n" in rule.page for heading in ("Why it matters", "Example", "Instead")), rule.name
    assert (ROOT / "docs" / "rules.md").read_text(encoding="utf-8") == as_markdown(rules.every()), "run `make docs`"


def test_env_names_each_device():
    rows = dict(line.split(maxsplit=1) for line in torchdoctor("env").out.splitlines())
    assert rows["cpu"] == "real"
    assert all(rows[device].startswith(("real", "simulated")) for device in ("cuda", "mps"))
