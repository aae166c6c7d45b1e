"""How a loop's steps are recognised, how it ends, and what the guards let through."""

import http.server
import os
import textwrap
import threading

import pytest
from command import FIXTURES
from expectations import expected_in
from watched import findings_in, job_for, reason_of, remarks_of, reports_of

from torchdoctor import system
from torchdoctor.records.units import GIB, MIB

pytestmark = pytest.mark.xdist_group("run-loops")
on_linux = pytest.mark.skipif(not system.CAN_FORK, reason="ranks are forks")
HEADER = """
import os, sys, torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
here = os.path.dirname(__file__)
model = nn.Linear(4, 1).cuda()
def loss(): return model(torch.ones(8, 4).cuda()).square().mean()
"""
TRAINING = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def step(): optimizer.zero_grad(); loss().backward(); optimizer.step()
"""
VALIDATING = """
for epoch in range(9):
    for _ in DataLoader(data): step()
    with torch.no_grad():
        for _ in DataLoader(data): nn.functional.l1_loss(loss(), loss())
"""
FETCHING = "import urllib.request; assert urllib.request.urlopen(sys.argv[1]).read() == b'data'"
SCRIPTS = {
    "failed step": TRAINING
    + "try: optimizer.step(lambda: 1 / 0)\nexcept ZeroDivisionError: pass\nfor _ in range(5): step()",
    "accumulation": TRAINING
    + "while True:\n loss().backward(); loss().backward(); optimizer.step(); model.zero_grad()",
    "two optimizers": TRAINING
    + """
        other = nn.Linear(4, 1)
        second = torch.optim.Adam(other.parameters())
        while True: step(); second.zero_grad(); other(torch.ones(4)).backward(); second.step()""",
    "by hand": """
        while True:
            model.zero_grad(); loss().backward()
            for weight in model.parameters(): weight.data = weight.data - 0.01 * weight.grad""",
    "predicting": "torch.set_grad_enabled(False)\nwhile True: loss()",
    "long epochs": TRAINING + "data = range(5000)" + VALIDATING,
    "endless epochs": TRAINING
    + "class Stream(IterableDataset):\n def __iter__(self): return iter(int, 1)\ndata = Stream()"
    + VALIDATING,
    "short epochs": TRAINING + "data = range(7)" + VALIDATING,
    "swallows exceptions": TRAINING
    + """
        try:
            while True:
                try: step()
                except BaseException: pass
        finally:
            open(here + "/finally", "w")""",
    "leak": """
        wide, kept = nn.Sequential(nn.Linear(4, 1024), nn.Tanh(), nn.Linear(1024, 1)).cuda().eval(), []
        x = torch.ones(256, 4).cuda()
        for _ in range(9): kept.append(wide(x))""",
    "over budget": TRAINING + "step(); held = [torch.ones(2**18).cuda() for _ in range(12)]; step()",
    "data set on the host": TRAINING + "data = torch.ones(2**23); step()",
    "absurd request": TRAINING + "step(); step(); torch.ones(2**20, 2**20, device='cuda')",
    "host memory": TRAINING + "step(); step(); bytearray(2**46)",
    "segfault": TRAINING + "import ctypes\nmodel.bias.requires_grad_()\nstep(); step()\nctypes.string_at(0)",
    "hangs": TRAINING + "import time\nstep(); step()\ntime.sleep(600)",
    "exits": "sys.exit('no data here')",
    "lacks a package": "import a_package_that_nobody_has",
    "asks a question": "input()",
    "needs ranks": "os.environ['LOCAL_RANK']",
    "writes": """
        import shutil, tarfile
        os.makedirs(here + "/out"); os.chdir(here + "/out")
        torch.save(model.state_dict(), "model.pt")
        model.load_state_dict(torch.load("model.pt", mmap=True))
        with tarfile.open("all.tar", "w") as archive: archive.add("../precious")
        with open("../precious", "a") as file: file.write(" and more")
        assert open("../precious").read() == "kept and more" and os.getcwd() == here + "/out"
        os.remove("../precious")
        assert sorted(os.listdir("..")) == ["out", "train.py"]""",
    "allowed writes": "log = open(here + '/log', 'w'); log.write('left open')",
    "native write": "import sqlite3; sqlite3.connect(here + '/runs.db').execute('create table t (x)')",
    "fetches": FETCHING,
    "fetches by command": "import subprocess; subprocess.run(['echo', 'wget', sys.argv[1]])",
    "allowed to fetch": FETCHING,
}
SETTINGS = {
    "leak": {"budget": 100 * MIB},
    "over budget": {"budget": 8 * MIB},
    "data set on the host": {"budget": 8 * MIB},
    "hangs": {"timeout": 10},
    "allowed writes": {"allow_writes": True},
    "allowed to fetch": {"allow_network": True},
}
# The only name that resolves leads to the test's own server, so no request can go anywhere else.
RESOLVER = """
import socket
real = socket.getaddrinfo
socket.getaddrinfo = lambda host, *rest, **options: real({"data.test": "127.0.0.1"}[host], *rest, **options)
"""


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"data")


@pytest.fixture(scope="module")
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as serving:
        serving.requests = []
        threading.Thread(target=serving.serve_forever, daemon=True).start()
        yield serving
        serving.shutdown()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("loops").resolve()


@pytest.fixture(scope="module")
def reports(root, server):
    jobs = []
    for name, source in SCRIPTS.items():
        (root / name).mkdir()
        (root / name / "precious").write_text("kept")
        body = source.removeprefix(TRAINING)
        (root / name / "train.py").write_text(HEADER + source.removesuffix(body) + textwrap.dedent(body))
        address = f"http://data.test:{server.server_port}/{name.replace(' ', '-')}"
        jobs.append(job_for(root / name / "train.py", address, steps=10, **SETTINGS.get(name, {})))
    (root / "sitecustomize.py").write_text(RESOLVER)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(root), prepend=os.pathsep)
        for proxy in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(proxy)
        return dict(zip(SCRIPTS, reports_of(jobs), strict=True))


def test_steps_are_still_counted_after_one_has_raised(reports):
    (target,) = reports["failed step"].targets
    assert (target.status, reports["failed step"].findings, len(target.run.steps)) == ("checked", (), 5)


@pytest.mark.parametrize(
    ("name", "kind", "updaters", "backwards"),
    [
        ("accumulation", "update", ("SGD",), 2),
        ("two optimizers", "update", ("SGD", "Adam"), 2),
        ("by hand", "update", ("hand-written updates",), 1),
        ("predicting", "forward", (), 0),
    ],
)
def test_an_endless_loop_stops_at_the_limit(name, kind, updaters, backwards, reports):
    (target,) = reports[name].targets
    run = target.run
    assert (target.status, reports[name].findings, run.ending) == ("checked", (), "limit")
    assert [(step.kind, step.number) for step in run.steps] == [(kind, number) for number in range(1, 11)]
    assert (run.updaters, run.backwards // 10) == (updaters, backwards)


@pytest.mark.parametrize(
    ("name", "epochs", "is_cut"), [("long epochs", 3, True), ("endless epochs", 3, True), ("short epochs", 2, False)]
)
def test_validation_and_the_second_epoch_are_reached(name, epochs, is_cut, reports):
    (target,) = reports[name].targets
    assert (target.status, target.run.epochs, target.run.validations) == ("checked", epochs, epochs - 1)
    assert ("cut short" in remarks_of(target)) == is_cut


def test_the_limit_cannot_be_caught_and_runs_no_closing_save(reports):
    run = reports["swallows exceptions"].targets[0].run
    assert (run.ending, len(run.steps), run.writes) == ("limit", 10, ())


def test_a_leak_is_measured_against_the_budget(reports):
    leak = next(finding for finding in reports["leak"].findings if finding.rule == "memory-leak")
    assert "`kept`" in leak.message and leak.label == "1.00 MiB more after each step"
    assert "at this rate the budget of 100.00 MiB runs out at step 99" in leak.notes


@pytest.mark.parametrize(
    ("name", "rules"), [("over budget", ["over-budget"]), ("data set on the host", [])], ids=["device", "host"]
)
def test_only_the_device_counts_against_the_budget(name, rules, reports):
    assert [finding.rule for finding in reports[name].findings] == rules


@pytest.mark.parametrize(
    ("name", "rules", "reason"),
    [
        ("absurd request", ["oversized-tensor"], f"{4 * 2**40 / GIB:,.2f} GiB"),
        ("host memory", ["exception"], "MemoryError"),
        ("segfault", ["fatal-signal"], "SIGSEGV"),
        ("hangs", [], "train.py:13 (--timeout)"),
    ],
)
def test_a_bad_end_keeps_what_was_seen(name, rules, reason, reports):
    (target,) = reports[name].targets
    assert (target.status, len(target.run.steps)) == ("partial", 2)
    assert [finding.rule for finding in reports[name].findings] == rules and reason in reason_of(target)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("exits", "no data here"),
        ("lacks a package", "`a_package_that_nobody_has`, which is not installed"),
        ("asks a question", "EOFError"),
        ("needs ranks", "--nproc-per-node"),
        ("fetches", "connect to data.test: pass --allow-network"),
        ("fetches by command", "connect to data.test: pass --allow-network"),
    ],
)
def test_an_obstacle_is_neither_a_fault_nor_a_pass(name, reason, reports):
    assert (reports[name].exit_status, reports[name].findings) == (2, ())
    assert reason in reason_of(reports[name].targets[0])


def test_only_the_allowed_script_reaches_the_server(reports, server):
    assert reports["allowed to fetch"].exit_status == 0
    assert server.requests == ["/allowed-to-fetch"]


def test_writes_are_diverted_read_back_and_listed(reports, root):
    (target,), folder = reports["writes"].targets, root / "writes"
    assert target.status == "checked", reason_of(target)
    assert target.run.writes == tuple(str(folder / name) for name in ("out/model.pt", "out/all.tar", "precious"))
    assert sorted(os.listdir(folder)) == ["precious", "train.py"] and (folder / "precious").read_text() == "kept"


def test_allowed_writes_reach_the_disk_even_from_a_file_left_open(reports, root):
    assert (root / "allowed writes" / "log").read_text() == "left open"
    assert reports["allowed writes"].targets[0].run.writes == ()


def test_a_refused_native_write_names_the_flag(reports, root):
    if (root / "native write" / "runs.db").exists():
        pytest.skip("this system cannot stop native writes")
    assert "--allow-writes" in reason_of(reports["native write"].targets[0])


@on_linux
@pytest.mark.lengthy
def test_ranks_give_one_finding_for_each_cause():
    paths = [FIXTURES / "trainers" / f"{name}.py" for name in ("ranks_sound", "ranks_faulty", "spawned_faulty")]
    jobs = [job_for(path, steps=10, ranks=2 if path.stem.startswith("ranks") else None) for path in paths]
    for path, report in zip(paths, reports_of(jobs), strict=True):
        (target,) = report.targets
        assert (findings_in(report), target.status, target.run.ranks) == (expected_in(path), "checked", 2)
