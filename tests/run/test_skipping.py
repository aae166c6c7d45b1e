"""Past the step limit, `run` reaches the first validation and the first save, or names the line that it did not."""

import textwrap

import pytest
from watched import findings_in, job_for, remarks_of, reports_of

pytestmark = [pytest.mark.xdist_group("skipping"), pytest.mark.lengthy]
HEADER = """
import os, time, torch, types
import torch.nn.functional as F
from torch import nn
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.5), nn.Linear(16, 1))
optimizer = torch.optim.SGD(net.parameters(), 0.01)
def loss():
    x = torch.randn(16, 8)
    return F.mse_loss(net(x), x[:, :1])
def learn():
    optimizer.zero_grad(); loss().backward(); optimizer.step()
def score():
    x = torch.randn(16, 8)
    with torch.no_grad():
        return F.mse_loss(net(x), x[:, :1]).item()
def validate():
    net.eval()
    result = score()
    net.train()
    return result
def save():
    torch.save(net.state_dict(), os.path.join(os.path.dirname(__file__), "net.pt"))
"""
STEPS = "for step in range(100000):\n    learn()\n"
# Each evaluates with dropout on, far past the limit.
FAULTY = {
    "remainder": STEPS + "    if step % 2000 == 1999:\n        score()",
    "before the step": "for step in range(10**6):\n    if step % 5000 == 0 and os.getpid(): score()\n    learn()",
    "flag": STEPS + "    is_due = step > 900 and (step + 1) % 300 == 0\n    if is_due:\n        score()",
    "guard": STEPS + "    if (step + 1) % 2000:\n        continue\n    score()",
    "listed": STEPS + "    if step in (4000, 8000):\n        score()",
    "callee": "def now_and_then(n):\n    if n % 700 == 699:\n        score()\n" + STEPS + "    now_and_then(step)",
    "attribute": """
        def main(state):
            while state.count < 2010:
                learn()
                state.count += 1
                if state.count % state.every == 0:
                    score()
        main(types.SimpleNamespace(count=0, every=2000))""",
    "epochs": """
        def main():
            for epoch in range(50):
                for _ in range(5000):
                    learn()
                if epoch % 10 == 9:
                    score()
        main()""",
    "at the end": "for epoch in range(50):\n    for _ in range(5000):\n        learn()\nscore()",
}
OTHERS = {
    "sound": STEPS + "    if step % 2000 == 1999:\n        for _ in range(500):\n            validate()\nsave()",
    "stays in eval": STEPS + "    if step % 2000 == 1999:\n        net.eval()\n        score()",
    "by the clock": STEPS + "    if time.process_time() > 10**6:\n        save()",
    "counts on every step": "seen = []\n" + STEPS + "    seen.append(step)\nseen[5000]\nsave()",
    "starts a program": STEPS + "os.system('echo')\nsave()",
    "writes": STEPS + "save()",
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("skipping"), []
    for name, body in (FAULTY | OTHERS).items():
        (file := folder / f"{name}.py").write_text(HEADER + textwrap.dedent(body) + "\n")
        jobs.append(job_for(file, steps=10, allow_writes=name == "writes"))
    found = dict(zip(FAULTY | OTHERS, reports_of(jobs), strict=True))
    assert not (folder / "net.pt").exists()
    for (target,) in (report.targets for report in found.values()):
        assert (target.status, target.run.ending, len(target.run.steps)) == ("checked", "limit", 10), target
    return found


@pytest.mark.parametrize("name", FAULTY)
def test_a_late_validation_is_reached(reports, name):
    assert [rule for *_, rule in findings_in(reports[name])] == ["eval-in-training-mode"]


def test_training_goes_on_for_long_enough_to_show_its_mode(reports):
    assert [rule for *_, rule in findings_in(reports["stays in eval"])] == ["training-in-eval-mode"]


@pytest.mark.parametrize(
    "name, said",
    [
        ("sound", "ahead to its first validation and save"),
        ("by the clock", "by the clock.py:23 was not reached"),
        ("counts on every step", "did not run to its end: IndexError"),
        ("starts a program", "no save was seen"),
        ("writes", "no save was seen"),
    ],
)
def test_the_report_says_what_was_reached(reports, name, said):
    assert not reports[name].findings and said in remarks_of(reports[name].targets[0])
