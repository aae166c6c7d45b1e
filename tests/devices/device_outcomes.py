"""Run the scripts that take over a process, once for all the tests that ask."""

import functools
from pathlib import Path

from torchdoctor.calibration import recording

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def run_script(name, *arguments, after=()):
    return recording.run_program(HERE / name, *arguments, after=after)


@functools.cache
def outcomes_of(device):
    return recording.outcomes_of(device, "simulated")
