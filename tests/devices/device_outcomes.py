"""Run the scripts that take over a process, once for all the tests that ask."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def run_script(name, *arguments, after=()):
    """Each script writes JSON to the file that follows its arguments."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))}
    environment.pop("PYTORCH_ENABLE_MPS_FALLBACK", None)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "outcomes.json")
        command = [sys.executable, HERE / name, *map(str, arguments), output, *after]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        if done.returncode:
            raise RuntimeError(f"{name} {arguments} ended with status {done.returncode}:\n{done.stderr[-3000:]}")
        return json.loads(output.read_text())


def outcomes_of(device, mode="simulated"):
    return _outcomes(device, mode)


@functools.cache
def _outcomes(device, mode):
    return run_script("device_driver.py", device, mode)
