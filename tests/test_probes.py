"""The registry: what each probe declares, and what selecting rules skips."""

import ast
import importlib
from types import SimpleNamespace

import pytest
from command import FIXTURES, ROOT, torchdoctor, warm_worker, write_files
from expectations import expected_in, flags_of
from watched import findings_in

from torchdoctor import diagnosis, rules
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.common import Observation
from torchdoctor.records.job import Options, Recipe
from torchdoctor.records.progress import Remark
from torchdoctor.source import targets
from torchdoctor.supervisor import checking
from torchdoctor.worker import channel, probes
from torchdoctor.worker.weightless.kernel import weightless

ALONE = [path for path in sorted(FIXTURES.glob("check/*/faulty.py")) if flags_of(path) in ((), ("--device", "cpu"))]
COUNTING = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.calls = nn.Linear(4, 4), []
        self.register_buffer("seen", torch.zeros(()))
    def forward(self, x):
        self.calls.append(1)
        self.seen += 1
        self.latest = len(self.calls)
        assert self.latest == self.seen < 8
        return self.layer(x)
Net()(torch.randn(3, 4))
"""


def chosen(**policy):
    options = Options(
        rules=Policy.parse(policy.get("select", ()), policy.get("ignore", ()), "warning", False).wanted_rules()
    )
    return {probe.name for probe in probes.wanted(options, "cuda")}


def test_probes_feed_rules_that_exist_and_take_only_observations_from_them():
    assert set().union(*(probe.feeds for probe in probes.every())) <= set(rules.names())
    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in (ROOT / "torchdoctor/worker").rglob("*.py"))
    imports = [
        n for tree in trees for n in ast.walk(tree) if isinstance(n, ast.ImportFrom) and ".rules" in (n.module or "")
    ]
    taken = [getattr(importlib.import_module(node.module), alias.name) for node in imports for alias in node.names]
    assert taken and all(issubclass(kind, Observation) for kind in taken)


def test_a_probe_that_feeds_no_wanted_rule_is_skipped():
    assert chosen(select=["dropout-in-eval"]) == {"dropout"}
    assert chosen(select=["batch"]) == {"batches"}
    assert chosen() - chosen(ignore=["numerics"]) == {"non_finite", "precision"}
    assert chosen(select=["unused-suppression"]) == chosen() == {probe.name for probe in probes.every()} - {"outputs"}


def test_each_probe_gets_a_model_that_no_other_has_changed(tmp_path):
    write_files(tmp_path, {"model.py": COUNTING})
    report = torchdoctor("check", "model.py", "--format", "json", cwd=tmp_path).json
    assert [(target["status"], target["reason"]) for target in report["targets"]] == [("checked", None)]


def test_a_probe_that_runs_out_of_room_leaves_a_gap_and_no_verdict(monkeypatch):
    def experiment(_):
        yield Remark("with values")
        monkeypatch.setattr(weightless, "blanks_made", weightless.blanks_made + 1)
        yield Remark("without")

    monkeypatch.setattr(channel, "stage", lambda _: None)
    subject = SimpleNamespace(recipe=Recipe(fits=True), reset=lambda: None)
    first, gap = probes.run(subject, [probes.Probe(experiment, {probes.Need.VALUES}, 1, set())])
    assert (first, gap.code) == (Remark("with values"), "no-values")


def test_a_skipped_probe_leaves_no_gap_and_no_unused_suppression(tmp_path):
    source = (
        (FIXTURES / "check/gradient-cut/faulty.py")
        .read_text()
        .replace("error: gradient-cut", "torchdoctor: ignore[gradient-cut]")
    )
    write_files(tmp_path, {"model.py": source})
    result = torchdoctor("check", "model.py", "--ignore", "gradient,device,crash", "--format", "json", cwd=tmp_path)
    assert (result.status, result.json["findings"], result.json["suppressed"]) == (0, [], 0)


@pytest.mark.lengthy
@pytest.mark.parametrize("path", ALONE, ids=lambda path: path.parent.name)
def test_a_rule_that_is_selected_alone_finds_the_same(path):
    policy = Policy.parse([rule := path.parent.name], (), "warning", False)
    with warm_worker():
        evidence = checking.gather(targets.expand([str(path)]), Options(rules=policy.wanted_rules()), lambda _: None)
    assert findings_in(diagnosis.diagnose("check", evidence, policy)) == [
        mark for mark in expected_in(path) if mark[2] == rule
    ]
