"""Published architectures train on the simulator as they do on the CPU. `make architectures` runs this."""

import functools
import math

import pytest
from device_outcomes import run_script

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("architectures")]


@functools.cache
def trained_on(device):
    for library in "torchvision", "timm", "transformers":
        pytest.importorskip(library)
    return run_script("architectures.py", device)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_sixteen_architectures_train_with_no_finding_and_the_cpus_losses(device):
    expected, got = trained_on("cpu"), trained_on(device)
    assert len(got) == 16
    for name, outcome in got.items():
        assert (outcome.get("error"), outcome["faults"]) == (None, []), name
        assert outcome["losses"] == pytest.approx(expected[name]["losses"], rel=1e-6), name
        assert (device, name) == ("mps", "Faster R-CNN") or math.isfinite(outcome["under autocast"]), name
