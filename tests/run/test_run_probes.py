"""The probes, on what `run` has captured: the script must not notice them."""

import pytest
from command import torchdoctor, with_site, write_files
from watched import findings_in, job_for, reason_of, remarks_of, reports_of

from torchdoctor import system

pytestmark = pytest.mark.xdist_group("run-probes")
SCRIPT = """
import os, time, torch
from torch import nn
torch.manual_seed(0)
calls, pid = [], os.getpid()
class Net(nn.Linear):
    def forward(self, x):
        calls.append(1)
        {forward}
        return super().forward(x / x.norm(dim=1, keepdim=True))
model = Net(4, 2).share_memory()
nn.init.zeros_(model.bias)
optimizer = torch.optim.SGD([dict(params=model.weight), dict(params=model.bias, lr=0)], lr=0.1)
for step in range(4):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).square().mean().backward()
    optimizer.step()
    time.sleep(0.2)
assert len(calls) == 4 and not model.bias.any()
"""
FRAGILE = [(10, "warning", "fragile-input")]
FORWARDS = {
    "plain": "pass",
    "raises": "assert os.getpid() == pid",
    "crashes": "os.getpid() == pid or os.abort()",
    "hangs": "os.getpid() == pid or time.sleep(600)",
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    write_files(folder, {f"{name}.py": SCRIPT.format(forward=line) for name, line in FORWARDS.items()})
    jobs = [job_for(folder / f"{name}.py", timeout=15 if name == "hangs" else 300) for name in FORWARDS]
    return dict(zip(FORWARDS, reports_of(jobs), strict=True))


def test_the_probes_find_a_fault_and_touch_nothing_of_the_scripts(reports):
    assert (findings_in(reports["plain"]), reason_of(reports["plain"].targets[0])) == (FRAGILE, "")


@pytest.mark.skipif(not system.CAN_FORK, reason="the script tells a fork by its pid")
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("raises", "`model` was not wholly probed: AssertionError"),
        ("crashes", "did not finish"),
        ("hangs", "timed out"),
    ],
)
def test_probes_that_fail_are_mentioned_and_fail_no_script(name, said, reports):
    (target,) = reports[name].targets
    assert (target.status, reports[name].findings) == ("checked", ()) and said in remarks_of(target)


@pytest.mark.lengthy
def test_where_there_is_no_fork_a_second_job_probes(tmp_path):
    write_files(tmp_path, {"train.py": SCRIPT.format(forward="print('forward')")})
    env = with_site(tmp_path, "import os\ndel os.fork")
    result = torchdoctor("run", "train.py", "--format", "json", cwd=tmp_path, env=env)
    assert [(found["line"], found["severity"], found["rule"]) for found in result.json["findings"]] == FRAGILE
    assert result.json["targets"][0]["status"] == "checked" and result.err.count("forward") == 4
