"""Replay what `torchdoctor calibrate` recorded on hardware, and rehearse that with the simulator in its place."""

import copy
import json

import pytest
import torch
from command import torchdoctor
from device_outcomes import HERE, outcomes_of

from torchdoctor.calibration import comparison, recording

pytestmark = pytest.mark.xdist_group("device-cases")
STAND_IN = {"device": "cuda", "name": "NVIDIA A100-SXM4-40GB", "torch": "2.11.0+cu128"}


def surprises(recorded):
    return list(comparison.surprises(recorded, outcomes_of(recorded["machine"]["device"])))


@pytest.mark.parametrize("file", sorted((HERE / "recordings").glob("*.json")), ids=lambda file: file.stem)
def test_the_simulator_and_memplan_say_what_the_hardware_did(file):
    recorded = json.loads(file.read_text())
    assert (recorded["version"], recorded["hardware"], recorded["failures"]) == (recording.VERSION, True, {})
    assert [*surprises(recorded), *comparison.misses(recorded, comparison.predictions(recorded))] == []


@pytest.fixture(scope="module")
def rehearsal():
    models = [model for model in recording.MODELS if model.stem == "transformer_feed_forward"]
    return json.loads(json.dumps(recording.record(STAND_IN, outcomes_of("cuda"), print, models, rehearsal=True)))


@pytest.mark.lengthy
def test_a_rehearsal_replays_and_a_plan_that_is_off_is_named(rehearsal):
    assert (rehearsal["hardware"], rehearsal["failures"], surprises(rehearsal)) == (False, {}, [])
    assert recording.file_name(rehearsal) == "calibration-nvidia-a100-sxm4-40gb-torch-2.11.0-cu128.json"
    assert len(rehearsal["plain"]) > 150
    predicted, recorded = comparison.predictions(rehearsal), copy.deepcopy(rehearsal)
    assert abs(*comparison.errors(rehearsal, predicted, "peak_allocated_bytes").values()) < 0.25
    (planned,), (measured,) = predicted.values(), recorded["plans"].values()
    measured |= planned
    assert not list(comparison.misses(recorded, predicted))
    measured["step_seconds"] *= 2
    assert list(comparison.misses(recorded, predicted)) == ["step_seconds: the median error is 50%, and the worst 50%"]


@pytest.mark.lengthy
def test_the_command_prints_what_differs_and_writes_one_file(rehearsal, tmp_path, monkeypatch):
    recorded = copy.deepcopy(rehearsal)
    recorded["plain"]["one device: gpu(2) + cpu(2)"]["outcome"] = "ran"
    simulated = outcomes_of("cuda")
    monkeypatch.setattr("torchdoctor.cli.calibrate._machine", lambda _: STAND_IN)
    monkeypatch.setattr(recording, "outcomes_of", lambda *_: simulated)
    monkeypatch.setattr(recording, "record", lambda *_: recorded)
    result = torchdoctor("calibrate", cwd=tmp_path)
    (written,) = (json.loads(file.read_text()) for file in tmp_path.iterdir())
    assert result.status == 1 and "the simulator finds mismatch; on the device it ran" in written["differences"][0]
    assert written["differences"][0] in result.out and written["predicted"]["transformer_feed_forward"]["step_seconds"]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="there is a GPU")
def test_with_no_gpu_there_is_nothing_to_calibrate(tmp_path):
    result = torchdoctor("calibrate", cwd=tmp_path)
    assert result.status == 2 and "no GPU" in result.err and not [*tmp_path.iterdir()]


@pytest.mark.parametrize(
    ("mode", "name", "change"),
    [
        ("plain", "one device: gpu(2) + cpu(2)", {"outcome": "ran"}),
        ("plain", "one device: on(gpu(2) + gpu(2))", {"outcome": "raised"}),
        ("plain", "default_devices", {"outcome": "surprised"}),
        ("watched", "default_devices", {"outcome": "raised"}),
        ("watched", "one device: gpu(2) + cpu(2)", {"faults": ["needs-cpu"]}),
    ],
)
@pytest.mark.lengthy
def test_the_replay_notices_hardware_that_differs(rehearsal, mode, name, change):
    recorded = copy.deepcopy(rehearsal)
    recorded[mode][name] |= change
    assert [surprise.startswith(name) for surprise in surprises(recorded)] == [True]
    recorded["plain"][name]["source"] = "edited since"
    assert surprises(recorded) == []
