"""The loops of Lightning, transformers and accelerate, and the real torchrun. `make trainers` installs them."""

import json
import subprocess
import sys

import pytest
from command import FIXTURES, torchdoctor
from expectations import expected_in, found_in

TRAINERS = FIXTURES / "trainers"
LIBRARIES = "lightning", "transformers", "accelerate"
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [f"{name}_{kind}" for name in LIBRARIES for kind in ("sound", "faulty")])
def test_trainer(name, tmp_path):
    path = tmp_path / "train.py"
    path.write_bytes((TRAINERS / f"{name}.py").read_bytes())
    report = torchdoctor("run", path.name, "--steps", 20, "--format", "json", cwd=tmp_path).json
    (target,) = report["targets"]
    assert found_in(report, path.name) == expected_in(path)
    assert target["status"] == "checked", target["reason"]
    assert target["run"]["epochs"] >= 2 and target["run"]["validations"] >= 3
    assert target["run"]["diverted_writes"] and [*tmp_path.iterdir()] == [path]


@pytest.mark.parametrize("name", ["lightning_late.py", "transformers_overlap.py"])
def test_a_trainers_late_validation_is_reached(name):
    report = torchdoctor("run", name, "--steps", 20, "--format", "json", cwd=TRAINERS).json
    assert found_in(report, name) == expected_in(TRAINERS / name)


def test_torchrun_gives_one_report_for_all_its_ranks():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*launcher, "--nproc-per-node=2", "-m", "torchdoctor", "run", "ranks_faulty.py", "--format", "json"]
    report = json.loads(subprocess.run(command, cwd=TRAINERS, capture_output=True, timeout=600).stdout)
    assert found_in(report, "ranks_faulty.py") == expected_in(TRAINERS / "ranks_faulty.py")
    assert report["targets"][0]["run"]["ranks"] == 2
