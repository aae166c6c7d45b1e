"""`torchdoctor calibrate`."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from torchdoctor.calibration import comparison, recording
from torchdoctor.records.common import UsageError
from torchdoctor.records.progress import Hardware
from torchdoctor.records.units import count_of
from torchdoctor.reporters.console import printable
from torchdoctor.supervisor import launcher
from torchdoctor.supervisor.hardware import inspect_hardware

_COLUMNS = {"peak_allocated_bytes": "allocated", "peak_reserved_bytes": "reserved", "step_seconds": "step time"}


def calibrate(
    output: Annotated[
        Path, typer.Option("--output", metavar="PATH", help="The file to write, or a folder for it.")
    ] = Path(),
) -> None:
    """Compare the simulator's rules, memory plans and step times with this machine's GPU, and write one file.

    \b
    Example:
      torchdoctor calibrate
    """
    if not os.access(output if output.is_dir() else output.parent, os.W_OK):
        raise UsageError(f"cannot write {output}: its folder is missing or read-only")
    with launcher.kept_warm():
        machine = _machine(inspect_hardware())
        _say("running the cases on the simulator")
        simulated = recording.outcomes_of(machine["device"], "simulated")
        recorded = recording.record(machine, simulated, _say)
        _say("planning the same models")
        predicted = comparison.predictions(recorded)
    differences = [*recorded["failures"].values(), *comparison.surprises(recorded, simulated)]
    differences += comparison.misses(recorded, predicted)
    file = output / recording.file_name(recorded) if output.is_dir() else output
    text = json.dumps(recorded | {"predicted": predicted, "differences": differences}, indent=1)
    file.write_text(text + "\n", encoding="utf-8")
    _print_errors(recorded, predicted)
    for difference in differences:
        print(printable(difference))
    counts = count_of(len(recorded["plain"]), "case"), count_of(len(differences), "difference")
    print(f"{machine['name']}: {', '.join(counts)}; wrote {printable(str(file))}")
    raise typer.Exit(bool(differences))


def _machine(hardware: Hardware) -> Any:
    if not (devices := [device for device in hardware.real_devices if device != "cpu"]):
        why = hardware.failures[0].explanation if hardware.failures else "torch finds no GPU here"
        raise UsageError(f"{why}, so there is nothing to compare with")
    return recording.run_program(recording.PROGRAMS / "describe_machine.py", devices[0])


def _say(stage: str) -> None:
    print(stage, file=sys.stderr, flush=True)


def _print_errors(recorded: recording.Recording, predicted: dict[str, dict[str, float | None]]) -> None:
    columns = [comparison.errors(recorded, predicted, field) for field in _COLUMNS]
    print(f"{'error of the plan for':<32}" + "".join(f"{title:>11}" for title in _COLUMNS.values()))
    for name in sorted(predicted):
        cells = (f"{column[name]:+.1%}" if name in column else "-" for column in columns)
        print(f"{name:<32}" + "".join(f"{cell:>11}" for cell in cells))
