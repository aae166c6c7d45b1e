"""One untidy project, checked once: each test looks at one of its files."""

import json

import pytest
from command import torchdoctor, write_files

pytestmark = pytest.mark.xdist_group("projects")
NET = """
import torch
from torch import nn
{top}
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}
    def forward(self, x):
        {forward}
"""
DROPS = "return nn.functional.dropout(self.layer(x)) if 'é' else x"


def net(top="", layer="nn.Linear(4, 2)", forward="return self.layer(x)"):
    return NET.format(top=top, layer=layer, forward=forward)


def notebook(*cells):
    return json.dumps(
        {"cells": [{"cell_type": "markdown", "source": ""}, *({"cell_type": "code", "source": c} for c in cells)]}
    )


FILES = {
    "pyproject.toml": "",
    "src/shop/__init__.py": "import absent_logger\nraise SystemExit",
    "src/shop/sizes.py": "import absent_logger\nwhile True: pass\nWIDTH = 4\ndef plot(): return absent_logger.plot()",
    "src/shop/models/__init__.py": "",
    "src/shop/models/relative.py": net("from ..sizes import WIDTH", "nn.Linear(WIDTH, 2)"),
    "experiments/rooted.py": net("from shop.sizes import WIDTH", "nn.Linear(WIDTH, 2)"),
    "experiments/needs_package.py": net("from shop.sizes import plot", "plot()"),
    "widths.py": "WIDTH = 'of the outer project'",
    "baseline/widths.py": "WIDTH = 4",
    "baseline/nets/vendored.py": net("from widths import WIDTH", "nn.Linear(WIDTH, 2)"),
    "schedule.py": net(layer="nn.Linear(4, 2); self.kept = (1 - torch.tensor(top)).sqrt()")
    .replace("(self):", "(self, top):")
    .replace("layer(x)", "layer(x) * self.kept"),
    "tracker/run.log": "",
    "shadowed.py": net("import tracker", "nn.Linear(tracker.config.width, 2)"),
    "foreign.py": net("import tensorflow as tf\nmodel = tf.matmul(1, 2)"),
    "nested.py": net(forward="return self.layer(torch.nested.as_nested_tensor([x[:1], x[1:]])).unbind()"),
    "main.py": "parser.add_argument('--horizon', type=int, default=2 * 6 - 1)\nzoo[args.model](args)",
    "zoo/forecaster.py": net(layer="nn.Linear(4, configs.horizon)").replace("(self):", "(self, configs):"),
    "from_a_list.py": net(
        layer="nn.Embedding(9, width); self.head = nn.Linear(sizes[0], 2)",
        forward="return self.head(torch.cat([self.layer(x)] * 2, -1))",
    ).replace("(self):", "(self, width, sizes):"),
    "from_a_number.py": net(
        layer="nn.Embedding(9, width); self.head = nn.Linear(joined, 2)",
        forward="return self.head(torch.cat([self.layer(x)] * 2, -1))",
    ).replace("(self):", "(self, width, joined):"),
    "from_a_constant.py": net(
        layer="nn.Embedding(9, 120); self.head = nn.Linear(width, width); self.tail = nn.Linear(width, 2)",
        forward="return self.tail(self.head(self.layer(x)))",
    ).replace("(self):", "(self, width):"),
    "from_the_same_number.py": net(
        layer="nn.Embedding(9, width); self.head = nn.Linear(width, 2)",
        forward="return self.head(torch.cat([self.layer(x)] * 2, -1))",
    ).replace("(self):", "(self, width):"),
    "tied.py": net(layer="nn.Linear(4, 2); self.decoder = nn.Linear(2, 9)"),
    "train_tied.py": "import tied\nmodel = tied.Net()\nloss = split_loss(model.decoder.weight)",
    "odd_width.py": net(
        layer="nn.Linear(4, 2); self.taps = taps",
        forward="return self.layer(x) * (torch.ones((self.taps - 1) // 2 * 2 + 1) * torch.ones(self.taps)).sum()",
    ).replace("(self):", "(self, taps):"),
    "from_an_unset_flag.py": net(
        "import argparse\ncli = argparse.ArgumentParser()\ncli.add_argument('--width')\nargs = cli.parse_args()",
        "nn.Linear(2 * args.width, 2)",
    )
    + "model = Net()",
    "exits.py": net("import os\nos._exit(3)"),
    "writes.py": net(forward="torch.save(x, 'kept.pt'); open('new.txt', 'w').write('x'); return self.layer(x)"),
    "kept.pt": "precious",
    "broken.py": net(forward="return (x"),
    "hangs.py": net(forward="while True: pass"),
    "unguessable.py": net(forward="assert x.shape[0] == x.shape[1] == x.sum(); return x"),
    "lab/__init__.py": "",
    "lab/widths.py": "WIDTH = 4",
    "lab/trial.IPYNB": notebook("from widths import *", net(layer="nn.Linear(WIDTH, 2)"), "model = Net()"),
    "audio.py": "import absent_audio\nBINS = absent_audio.bins()",
    "from_a_star.py": net("from audio import *", "nn.Linear(BINS, 2)") + "model = Net()",
    "extras.py": "try:\n    from absent_extra import Head\nexcept ImportError:\n    pass\ndef head(): return Head()",
    "from_an_extra.py": net("from extras import head", "head()") + "model = Net()",
    "from_a_branch.py": net(
        layer="nn.Linear(size, Absent.width)", top="try: import Absent\nexcept ImportError: pass"
    ).replace("(self):", "(self, size):")
    + "def train(kind='a'):\n    if kind == 'b':\n        size = len(kind) * 1.0\n        model = Net(size)",
    "from_a_cache.py": net(top="def cached(name): return None")
    + "def restore():\n    open(cached('net'))\n    return Net()\nmodel = restore()",
    "shared.py": "from types import SimpleNamespace\ncfg = SimpleNamespace(widths=[4])",
    "from_shared_settings.py": net("from shared import cfg", "nn.Linear(cfg.widths[0], cfg.widths[1])"),
    "agent.py": net(forward="raise NotImplementedError"),
    "markup.py": net(
        forward="raise ValueError('[/bold] \\x1b[31m \\ud800')", top="def get_inputs(): return [torch.ones(2, 4)]"
    ),
    "clean.py": net(forward=DROPS),
    "with bom (1).py": "\ufeff" + net(forward=DROPS).replace("\n", "\r\n"),
    "coded.py": ("# coding: latin-1" + net(forward=DROPS)).encode("latin-1"),
    "study.ipynb": notebook("!pip install torch\n%matplotlib inline", net(forward=DROPS)),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write_files(folder, FILES)
    return folder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def outcome(project, tmp_path_factory):
    before, report = contents(project), tmp_path_factory.mktemp("reports") / "report.json"
    named = [
        name
        for name in FILES
        if name.lower().endswith((".py", ".ipynb")) and name != "hangs.py" and "class Net" in str(FILES[name])
    ]
    result = torchdoctor("check", *named, "--device", "cpu", "--report", f"json={report}", cwd=project)
    return result, json.loads(report.read_text()), before


@pytest.fixture
def target(outcome):
    return {target["file"]: target for target in outcome[1]["targets"]}.get


@pytest.mark.parametrize(
    "file",
    [
        *("src/shop/models/relative.py", "experiments/rooted.py", "baseline/nets/vendored.py"),
        *("exits.py", "writes.py", "lab/trial.IPYNB"),
    ],
)
def test_it_loads(target, file):
    assert target(file)["status"] == "checked", target(file)["reason"]


def test_a_skipped_exit_is_named(target):
    assert "exits.py:5 exits" in target("exits.py")["notes"][0]


def test_a_package_that_the_model_needs_is_named(target):
    assert target("experiments/needs_package.py")["status"] == "not_checked"
    assert "pip install absent_logger" in target("experiments/needs_package.py")["reason"]


def test_a_package_behind_a_star_import_is_named(target):
    assert "pip install absent_audio" in target("from_a_star.py")["reason"]


def test_a_folder_is_not_taken_for_the_package_of_its_name(target, outcome):
    assert "it needs `tracker`, and found only a folder" in target("shadowed.py")["reason"]
    assert "shadowed.py" not in {finding["file"] for finding in outcome[1]["findings"]}


def test_a_strided_nested_tensor_is_no_finding(target, outcome):
    assert "nested tensor" in target("nested.py")["reason"]
    assert "nested.py" not in {finding["file"] for finding in outcome[1]["findings"]}


def test_another_frameworks_model_is_no_target(outcome):
    assert [target["name"] for target in outcome[1]["targets"] if target["file"] == "foreign.py"] == ["Net"]


def test_a_syntax_error_is_placed(target):
    assert "syntax error at broken.py:10" in target("broken.py")["reason"]


def test_a_failed_guess_gives_a_command_and_no_finding(target, outcome):
    assert target("unguessable.py")["status"] == "not_checked"
    assert "torchdoctor check unguessable.py:Net --input" in target("unguessable.py")["notes"][0]
    assert "unguessable.py" not in {finding["file"] for finding in outcome[1]["findings"]}


def test_a_forward_that_only_raises_is_left_to_run(target):
    assert target("agent.py")["status"] == "not_checked"
    assert "NotImplementedError at agent.py:10" in target("agent.py")["reason"]
    assert "try `torchdoctor run`" in target("agent.py")["reason"] and not target("agent.py")["notes"]


def test_a_nan_from_a_guessed_argument_is_no_finding(target, outcome):
    assert target("schedule.py")["status"] == "partial"
    assert "the guessed arguments give NaN in the constructor at schedule.py:8" in target("schedule.py")["reason"]
    assert "schedule.py" not in {finding["file"] for finding in outcome[1]["findings"]}


def test_a_projects_command_line_gives_the_settings_of_a_model_that_it_picks_by_name(target):
    assert target("zoo/forecaster.py")["status"] == "checked"
    assert target("zoo/forecaster.py")["parameters"] == (4 + 1) * 11


def test_guesses_that_disagree_and_what_is_missing_here_are_no_finding(outcome):
    blamed = {finding["file"] for finding in outcome[1]["findings"] if finding["file"].startswith(("from_", "odd"))}
    assert blamed == {"from_the_same_number.py"}


def test_a_layer_that_another_file_reads_is_only_noted(outcome):
    assert [finding["severity"] for finding in outcome[1]["findings"] if finding["file"] == "tied.py"] == ["note"]


def test_no_file_changes(project, outcome):
    assert contents(project) == outcome[2]


def test_an_exception_is_shown_as_text(outcome):
    assert "[/bold] \\x1b[31m \\ud800" in outcome[0].out
    assert "\x1b" not in outcome[0].out


def test_how_a_file_was_saved_makes_no_difference(outcome):
    dropouts = [finding for finding in outcome[1]["findings"] if finding["rule"] == "dropout-in-eval"]
    places = {f["file"]: (f.get("cell"), f["line"], f["column"], f["end_column"]) for f in dropouts}
    assert places == {
        **dict.fromkeys(["clean.py", "with bom (1).py", "coded.py"], (None, 10, 16, 52)),
        "study.ipynb": (3, 10, 16, 52),
    }
    assert "study.ipynb:cell 3:10:16" in outcome[0].out
    assert outcome[0].status == 1


def test_a_hang_is_placed(project):
    result = torchdoctor("check", "hangs.py", "--timeout", "3", cwd=project)
    assert result.status == 2
    assert "timed out" in result.out and "hangs.py:10" in result.out
