"""`--fix` and `--diff`: what is verified, what is refused, and what each report says."""

import json
import py_compile
import subprocess

import pytest
from command import FIXTURES, torchdoctor, write_files

CPU = "--device", "cpu"
# For each fixture, a line that its mend writes.
MODELS = {
    "unregistered-module/faulty_dict": 'self.heads = nn.ModuleDict({"age"',
    "unregistered-parameter/faulty_product": "self.offset = nn.Parameter(torch.randn(8) * 0.02)",
    "unregistered-tensor/faulty": ".view(3, 1, 1), persistent=False)",
    "device-mismatch/faulty": "torch.arange(tokens.size(1), device=tokens.device)",
    "needs-cpu/faulty": "lengths.cpu(), True, False)",
    "cudnn-output-changed/faulty": "F.relu(self.rnn(x)[0])",
    "sequence-first/faulty": "nn.LSTM(4, 8, batch_first=True)",
    "gradient-cut/faulty_scalars": "torch.stack([self.angle.cos(), self.angle.sin()])",
    "unoptimised-term/faulty": "+ 0.1 * sparsity  #",
    "dropout-in-eval/faulty_attention": "dropout_p=0.1 if self.training else 0.0",
    "dropped-result/faulty": "x = x.tanh()",
    "graph-carried-over/faulty": "self.state = self.state.detach()",
    "double-activation/faulty": "return self.layer(x)  #",
    "unreachable-target/faulty": "rebuilt = self.layers(pixels)  #",
    "fragile-input/faulty": "x.std(-1, keepdim=True).clamp(min=1e-8)",
    "exception/faulty_dtype": "torch.tensor(np.hanning(8), dtype=torch.float32)",
    "reload-differs/faulty": 'self.register_buffer("directions", torch.randn(4, 16))',
    "softmax-of-one/faulty": ".softmax(1)",
    "scrambled-axes/faulty": "x = x.permute(0, 2, 1)",
    "repeated-layer/faulty": "[nn.Linear(4, 4) for _ in range(3)]",
}
SCRIPTS = {
    "dropped-move/faulty": "x, y = x.cuda(), y.cuda()",
    "device-mismatch/faulty_labels": 'y = y.to("cuda")',
    "eval-in-training-mode/faulty": "model.eval()",
    "training-in-eval-mode/faulty": "model.train()",
    "eval-with-autograd/faulty": "with torch.no_grad():\n    for x, y in data:",
    "uncleared-gradient/faulty": "optimizer.zero_grad()",
    "idle-optimizer/faulty": "optimizer.step()\n    optimizer.zero_grad()",
    "memory-leak/faulty_meter": "self.total += value.detach()",
    "loss-broadcast/faulty": "model(x).squeeze(-1) - y",
    "non-finite/faulty": ".sum(1).clamp(min=1e-12).sqrt()",
    "misplaced-clipping/faulty": "scaler.unscale_(optimizer)\n    nn.utils.clip_grad_norm_",
    "same-order/faulty": "sampler.set_epoch(epoch)",
    "mps-float64/faulty": "torch.from_numpy(np.ones((8, 1))).float()",
    "uninitialised-parameter/faulty": "nn.init.xavier_uniform_(self.weight)",
    "live-snapshot/faulty": "copy.deepcopy(model.state_dict())",
    "sorted-classes/faulty": "16, shuffle=True)",
    "wrong-direction/faulty_plateau": 'ReduceLROnPlateau(optimizer, "min")',
}
NET = """
import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        {}

    def forward(self, x):
        y = self.first(x)
        {}
        return self.last(y)


Net()(torch.randn(3, 5, 4))
"""
TWO_FAULTS = NET.format(
    "self.steps = nn.ModuleList([nn.Linear(4, 4), nn.Tanh()])", "y = F.dropout(self.steps(y.tanh()))"
)


def fixed(source, folder, *flags, command="check"):
    write_files(folder, {"model.py": source})
    result = torchdoctor(command, "model.py", "--fix", "--format", "json", *flags, cwd=folder)
    return result.json, (folder / "model.py").read_text(encoding="utf-8")


@pytest.mark.lengthy
@pytest.mark.parametrize("command, name", [*(("check", name) for name in MODELS), *(("run", name) for name in SCRIPTS)])
def test_each_rules_mend_is_verified(command, name, tmp_path):
    source = (FIXTURES / command / f"{name}.py").read_text(encoding="utf-8")
    flags = ("--device", "cuda") if command == "check" else ("--steps", 30)
    report, text = fixed(source, tmp_path, *flags, command=command)
    assert (MODELS if command == "check" else SCRIPTS)[name] in text != source, report["findings"]
    assert report["exit_status"] == 0 and name.partition("/")[0] in {each["rule"] for each in report["fixed"]}


def test_one_fault_behind_another_is_mended_and_every_report_carries_the_same_edits(tmp_path):
    write_files(tmp_path, {"model.py": TWO_FAULTS})
    reports = (f"--report={kind}=out/{kind}" for kind in ("json", "sarif", "markdown", "html"))
    result = torchdoctor("check", "model.py", "--diff", *CPU, *reports, cwd=tmp_path)
    assert (result.status, (tmp_path / "model.py").read_text()) == (1, TWO_FAULTS)
    assert "would apply 2 verified mends" in result.err
    written = {file.name: file.read_text(encoding="utf-8") for file in (tmp_path / "out").iterdir()}
    rows, findings = TWO_FAULTS.split("\n"), json.loads(written["json"])["findings"]
    edits = [edit for finding in findings for edit in finding["fix"]["edits"]]
    for edit in sorted(edits, key=lambda edit: -edit["column"]):
        row = rows[edit["line"] - 1]
        rows[edit["line"] - 1] = row[: edit["column"] - 1] + edit["text"] + row[edit["end_column"] - 1 :]
    subprocess.run(["git", "apply"], input=result.out.encode(), cwd=tmp_path, check=True)
    assert [finding["rule"] for finding in findings] == ["exception", "dropout-in-eval"]
    assert "\n".join(rows) == (tmp_path / "model.py").read_text() != TWO_FAULTS
    changes = (each["fixes"][0]["artifactChanges"][0] for each in json.loads(written["sarif"])["runs"][0]["results"])
    texts = [each["insertedContent"]["text"] for change in changes for each in change["replacements"]]
    assert texts == [edit["text"] for edit in edits]
    assert all(
        "+        y = F.dropout(self.steps(y.tanh()), training" in written[kind] for kind in ("markdown", "html")
    )


def test_a_plain_report_counts_the_mends_and_fix_says_what_it_did(tmp_path):
    write_files(
        tmp_path, {"model.py": NET.format("self.extra = [nn.Linear(4, 4)]", "y = self.extra[0](y.tanh()).tanh()")}
    )
    assert "--fix has a mend to try for 1 finding" in torchdoctor("check", "model.py", *CPU, cwd=tmp_path).out
    result = torchdoctor("check", "model.py", "--fix", *CPU, cwd=tmp_path)
    assert result.status == 0 and "+        self.extra = nn.ModuleList([nn.Linear(4, 4)])" in result.out
    assert all(
        said in result.out for said in ("outputs are the same", "old checkpoints", "fixed 1 finding in model.py")
    )


@pytest.mark.parametrize(
    "built, computed, why",
    [
        ("pass", "z = y = y.tanh()\n        y += x\n        y = y * z", "it changes the results"),
        ("self.kept = []", "y = y.tanh()\n        self.kept.append(y)", "the finding remains"),
        ("self.parts = {0: nn.Linear(4, 4)}", "y = self.parts[0](y.tanh()).tanh()", "it brings `exception`"),
        ("pass", "y = y.softmax(0)", "two mends pass, and differ"),
    ],
)
def test_a_mend_that_fails_its_test_is_not_applied(built, computed, why, tmp_path):
    report, text = fixed(source := NET.format(built, computed), tmp_path, *CPU, "--input", "f32[B=3,5,4]")
    fixes = [finding["fix"] for finding in report["findings"] if finding["fix"]]
    assert (text, report["fixed"], report["exit_status"]) == (source, [], 1)
    assert [(fix["verified"], fix["edits"], why in fix["message"]) for fix in fixes] == [(False, [], True)], fixes


def test_a_notebook_is_mended_in_its_cell(tmp_path):
    first, rest = NET.format("pass", "y = F.dropout(y.tanh())").split("\n\n\n", 1)
    cells = [{"cell_type": "code", "metadata": {}, "outputs": [], "source": text} for text in ("%time\n" + first, rest)]
    notebook = {"nbformat": 4, "nbformat_minor": 5, "metadata": {}, "cells": cells}
    write_files(tmp_path, {"study.ipynb": json.dumps(notebook, indent=1)})
    assert torchdoctor("check", "study.ipynb", "--fix", *CPU, cwd=tmp_path).status == 0
    cells[1]["source"] = rest.replace("y.tanh())", "y.tanh(), training=self.training)")
    assert (tmp_path / "study.ipynb").read_text(encoding="utf-8") == json.dumps(notebook, indent=1)


def test_what_is_ignored_or_suppressed_is_left(tmp_path):
    source = NET.format("pass", "y = F.dropout(y.tanh())\n        y = y.data  # torchdoctor: ignore[gradient-cut]")
    report, text = fixed(source, tmp_path, *CPU, "--ignore", "mode")
    assert (text, report["exit_status"]) == (source, 0)


@pytest.mark.parametrize("home, is_mended", [("project", True), ("elsewhere", False)])
def test_an_imported_file_is_mended_only_inside_the_project(home, is_mended, tmp_path):
    library = NET.format("pass", "y = y.tanh().data").replace("Net()(torch.randn(3, 5, 4))", "")
    script = "import sys, torch\nsys.path.append('../elsewhere')\nfrom net import Net\n"
    script += "optimizer = torch.optim.SGD((net := Net()).parameters(), 0.1)\nfor _ in range(4):\n"
    script += "    net(torch.randn(3, 4)).square().mean().backward(), optimizer.step(), optimizer.zero_grad()"
    write_files(tmp_path, {f"{home}/net.py": library, "project/pyproject.toml": ""})
    py_compile.compile(tmp_path / home / "net.py")  # stale bytecode must not be what is verified
    report, _ = fixed(script, tmp_path / "project", command="run")
    assert (".data" not in (tmp_path / home / "net.py").read_text()) == is_mended
    assert is_mended or "outside the project" in report["findings"][0]["fix"]["message"]


@pytest.mark.parametrize("flags", [("--fix", "--diff"), ("--fix", "--allow-writes")])
def test_flags_that_do_not_go_together(flags, tmp_path):
    write_files(tmp_path, {"train.py": ""})
    result = torchdoctor("run", "train.py", *flags, cwd=tmp_path)
    assert result.status == 2 and flags[1] in result.err
