"""`check` and `init` take a model's arguments and inputs from the project's own script and settings."""

import select
import shlex
import socket

import pytest
import yaml
from command import torchdoctor, write_files
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdoctor.source import entry_points, settings_files

MODEL = """
    from torch import nn
    class Net(nn.Module):
        def __init__(self, options, stem):
            super().__init__()
            assert options.width * 3 == options["tripled"]
            self.stem, self.head = stem, nn.Linear(options.width, 2)
        def forward(self, x, scale):
            return self.head(self.stem(x).tanh()) * scale
"""
SCRIPT = """
    import argparse, os, socket, numpy as np, torch, yaml
    from network import Net
    class Options(dict):
        __getattr__ = dict.get
    parser = argparse.ArgumentParser()
    parser.add_argument("--config", required=True)
    options = Options(yaml.safe_load(open(parser.parse_args().config)))
    assert os.system("exit 1") == 0, "a program was started"
    features = torch.from_numpy(np.load("absent.npy"))
    model = Net(options, torch.nn.Linear(9, options.width))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.utils.data.DataLoader(features, 32):
        model(batch, 0.5).sum().backward()
        socket.create_connection(("127.0.0.1", int(os.environ["WITNESS"])))
        optimizer.step()
"""
PROJECT = {
    "network.py": MODEL,
    "train.py": SCRIPT,
    "runs.yaml": "width: 7\ntripled: 21\nepochs: 3\n",
    "README.md": "Run `python train.py --config <file>`, as in\n\n    python3 train.py \\\n      --config runs.yaml\n",
}


def givens(target):
    return {each["what"]: (each["source"], each["values"]) for each in target["given"]}


def test_the_script_shows_what_no_guess_finds_and_never_trains(tmp_path, monkeypatch):
    write_files(tmp_path, PROJECT)
    with socket.create_server(("127.0.0.1", 0)) as witness:
        monkeypatch.setenv("WITNESS", str(witness.getsockname()[1]))
        result = torchdoctor("check", "network.py", "--format", "json", "--device", "cpu", cwd=tmp_path)
        assert not select.select([witness], [], [], 0)[0]
    (target,) = result.json["targets"]
    assert (result.status, target["parameters"]) == (0, 9 * 7 + 7 + 7 * 2 + 2)
    stem = "stem=nn.Linear(in_features=9, out_features=7, bias=True)"
    assert givens(target) == {
        "init": ("script", [f"options=namespace(width=7, tripled=21), {stem}"]),
        "input": ("script", ["x=f32[32,9]<1", "scale=0.5"]),
    }


@pytest.mark.lengthy
def test_a_crash_that_the_script_meets_too_is_an_error(tmp_path):
    model = "from torch import nn\nclass Net(nn.Module):\n  def __init__(self, a, b):\n    super().__init__()\n"
    model += "    self.one, self.two = nn.Linear(4, a), nn.Linear(b, 1)\n"
    model += "  def forward(self, x): return self.two(self.one(x).tanh())"
    script = "import torch\nfrom network import Net\nsizes = dict(a=5, b={})\n"
    script += "Net(**sizes)(torch.randn(8, 4)).sum().backward()\nprint()"
    for size, findings in (6, [("exception", "error")]), (5, []):
        write_files(tmp_path, {"network.py": model, "train.py": script.format(size)})
        report = torchdoctor("check", "network.py", "--format", "json", "--device", "cpu", cwd=tmp_path).json
        assert [(each["rule"], each["severity"]) for each in report["findings"]] == findings


@pytest.mark.lengthy
def test_the_workflow_that_init_writes_is_green_with_no_data(tmp_path):
    model = """
        import numpy as np, torch
        from torch import nn
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.words = nn.Embedding.from_pretrained(torch.from_numpy(np.load("vectors.npy")))
                self.head = nn.Linear(self.words.embedding_dim, 2)
            def forward(self, ids):
                return self.head(self.words(ids).mean(1))
    """
    script = """
        import json, torch
        from network import Net
        rows = [json.loads(line) for line in open("rows.jsonl")]
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for ids, labels in torch.utils.data.DataLoader([(torch.tensor(r["ids"]), r["label"]) for r in rows], 8):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids), labels).backward()
            optimizer.step()
    """
    broken = "import sys\nif __name__ == '__main__':\n    sys.exit('train on the cluster')\n"
    write_files(tmp_path, {"network.py": model, "my train.py": script, "main.py": broken, ".git/HEAD": ""})
    assert "main.py  left out of the workflow" in torchdoctor("init", "--workflow", cwd=tmp_path).out
    steps = yaml.safe_load((tmp_path / ".github/workflows/torchdoctor.yml").read_text())["jobs"]["check"]["steps"]
    commands = [shlex.split(step["run"]) for step in steps if step.get("run", "").startswith("torchdoctor")]
    assert [command[1] for command in commands] == ["check", "run"] and commands[1][-1] == "my train.py"
    for command in commands:
        result = torchdoctor(*(word.replace("$RUNNER_TEMP", str(tmp_path)) for word in command[1:]), cwd=tmp_path)
        assert result.status == 0, result.out


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_the_section_that_names_a_class_is_its_own(start, tmp_path):
    files = {
        "setup.py": "",
        "conf/a.yaml": "width: 1\n",
        "conf/model/net.yaml": start
        + "seed: 3\r\nnet:\r\n  _target_: pkg.Net\r\n  width: 9\r\n  rate: 1e-3\r\n  depth: ${d}\r\n",
        "conf/broken.yaml": "a: [",
        "conf/loop.yaml": "a: &a\n  b: *a\n",
    }
    write_files(tmp_path, files)
    general, own = settings_files.values_for("Net", str(tmp_path / "pkg" / "net.py"))
    assert (general["seed"], own) == (3, {"_target_": "pkg.Net", "width": 9, "rate": 0.001})
    assert settings_files.values_for("Other", str(tmp_path / "pkg" / "net.py")) == ({"width": 1}, {})


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.text("ab -='\"\\\n<$[]#", max_size=20))
def test_any_readme_gives_whole_arguments_or_none(tmp_path_factory, rest):
    write_files(folder := tmp_path_factory.mktemp("readme"), {"README.md": f"python train.py {rest}", "setup.py": ""})
    for where, arguments in entry_points.documented(str(folder / "train.py")):
        assert where == str(folder) and set("".join(arguments)).isdisjoint("<$\n#")
