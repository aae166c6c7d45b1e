"""What a device does with the cases and the models, as plain data."""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torchdoctor import __version__
from torchdoctor.records.common import WorkerError

VERSION = 1
PROGRAMS = Path(__file__).with_name("programs")
MODELS = sorted((PROGRAMS / "plans").glob("*.py"))
PROGRAM_SECONDS = 900
Recording = dict[str, Any]


def run_program(file: Path, *arguments: object, after: Sequence[str] = ()) -> Any:
    """Each takes over a process, and writes JSON to the file that follows its arguments."""
    path = os.pathsep.join(filter(None, (str(PROGRAMS), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}
    environment.pop("PYTORCH_ENABLE_MPS_FALLBACK", None)
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "outcomes.json")
        command = [sys.executable, str(file), *map(str, arguments), str(output), *after]
        try:
            subprocess.run(
                command, env=environment, capture_output=True, input=b"", timeout=PROGRAM_SECONDS, check=True
            )
        except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
            last = (error.stderr or b"").decode(errors="replace").strip().splitlines()[-3:]
            raise WorkerError(f"{file.name} did not finish: {' '.join(last)}") from None
        return json.loads(output.read_text(encoding="utf-8"))


def outcomes_of(device: str, mode: str) -> Any:
    return run_program(PROGRAMS / "device_driver.py", device, mode)


def fingerprint(file: Path) -> str:
    return hashlib.sha256(file.read_text(encoding="utf-8").encode()).hexdigest()[:12]


def autocast_of(model: Path) -> str | None:
    found = re.match(r"# flags: --autocast (\w+)", model.read_text(encoding="utf-8"))
    return found[1] if found else None


def record(
    machine: dict[str, Any],
    simulated: dict[str, Any],
    progress: Callable[[str], None],
    models: Sequence[Path] = MODELS,
    rehearsal: bool = False,
) -> Recording:
    """A rehearsal puts the simulator in the hardware's place."""
    device, failures, plans = machine["device"], {}, {}

    def attempt(name: str, part: Callable[..., Any], *arguments: Any) -> Any:
        """One part's failure must not cost the others."""
        progress(f"recording {name}")
        try:
            return part(*arguments)
        except WorkerError as error:
            failures[name] = str(error)
            return {}

    cases = {
        mode: _rehearsed(simulated) if rehearsal else attempt(f"the cases, {mode}", outcomes_of, device, mode)
        for mode in ("plain", "watched")
    }
    for file in models:
        arguments = device, "simulated" if rehearsal else "plain", file, autocast_of(file) or "float32"
        if measured := attempt(file.stem, run_program, PROGRAMS / "measure_plan.py", *arguments):
            plans[file.stem] = {"source": fingerprint(file), **measured}
    about = {"version": VERSION, "torchdoctor": __version__, "hardware": not rehearsal, "machine": machine}
    return {**about, "plans": plans, "failures": failures, **cases}


def _rehearsed(simulated: dict[str, Any]) -> dict[str, Any]:
    real = {name: seen for name, seen in simulated.items() if seen["on_hardware"]}
    return {name: {**seen, "outcome": "raised" if seen["faults"] else "ran"} for name, seen in real.items()}


def file_name(recording: Recording) -> str:
    machine = recording["machine"]
    return re.sub(r"[^a-z0-9.]+", "-", f"calibration {machine['name']} torch {machine['torch']}".lower()) + ".json"
