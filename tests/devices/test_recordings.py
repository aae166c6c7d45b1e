"""Replay what `make calibrate` recorded on hardware, and rehearse all of that with the simulator in its place."""

import copy
import json
import statistics
from collections import defaultdict

import calibrate
import pytest
from command import torchdoctor
from expectations import flags_of

from torchdoctor.planning import cards

pytestmark = pytest.mark.xdist_group("device-cases")
RECORDED = sorted(calibrate.RECORDINGS.glob("*.json"))
MEDIAN_ERROR, WORST_ERROR = 0.03, 0.25
STAND_IN = {"device": "cuda", "name": "Stand-in GPU", "capability": [8, 0], "gpus": 2, "torch": "2.11.0+cu128"}


def plan_errors(recording):
    """For each plan whose file is as it was, how far `memplan` is from the measured peak."""
    by_flags, errors = defaultdict(list), {}
    for file in calibrate.PLANS.glob("*.py"):
        if recording["plans"].get(file.stem, {}).get("source") == calibrate.fingerprint(file):
            by_flags[flags_of(file)].append(file)
    for flags, files in by_flags.items():
        capability = tuple(recording["machine"]["capability"])
        card = next((card for card in cards.CARDS if card.capability == capability), cards.named("a100-80gb"))
        targets = (f"{file}:Model" for file in files)
        plans = torchdoctor("memplan", *targets, *flags, "--gpu", card.name, "--format", "json").json["plans"]
        for file, plan in zip(files, plans, strict=True):
            measured = recording["plans"][file.stem]["peak_allocated_bytes"]
            errors[file.stem] = abs(plan["peak_allocated_bytes"] - measured) / measured
    return errors


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.stem)
def test_the_simulator_does_what_the_hardware_did(file):
    recording = json.loads(file.read_text())
    assert (recording["version"], recording["hardware"], recording["failures"]) == (calibrate.VERSION, True, {})
    assert calibrate.current_cases(recording)
    assert list(calibrate.surprises(recording)) == []


@pytest.mark.parametrize("file", RECORDED, ids=lambda file: file.stem)
def test_memplan_predicts_what_the_hardware_took(file):
    if not (errors := plan_errors(json.loads(file.read_text()))):
        pytest.skip("it holds no current plan")
    assert statistics.median(errors.values()) <= MEDIAN_ERROR and max(errors.values()) <= WORST_ERROR, errors


@pytest.fixture(scope="module")
def rehearsal(tmp_path_factory):
    recording = calibrate.record(STAND_IN, [calibrate.PLANS / "transformer_feed_forward.py"], rehearsal=True)
    file = calibrate.save(recording, tmp_path_factory.mktemp("recordings"))
    assert file.name == "stand-in-gpu-torch-2.11.0-cu128.json"
    return json.loads(file.read_text())


@pytest.mark.lengthy
def test_a_rehearsal_replays_and_says_that_it_is_no_hardware(rehearsal):
    assert (rehearsal["hardware"], rehearsal["failures"]) == (False, {})
    assert len(calibrate.current_cases(rehearsal)) > 150
    assert list(calibrate.surprises(rehearsal)) == []
    assert plan_errors(rehearsal)["transformer_feed_forward"] < WORST_ERROR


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
    recording = copy.deepcopy(rehearsal)
    recording[mode][name] |= change
    assert [surprise.startswith(name) for surprise in calibrate.surprises(recording)] == [True]
    recording["plain"][name]["source"] = "edited since"
    assert list(calibrate.surprises(recording)) == []
