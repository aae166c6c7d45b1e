"""Keep a diagnosis from changing the user's files or calling out. These stop accidents: they are no sandbox."""

import os
import sys
import tempfile

import psutil

from torchdoctor import system
from torchdoctor.records import wire
from torchdoctor.worker.guards import network
from torchdoctor.worker.guards.overlay import Overlay

_confined: list[bool] = []


def install(folder: str) -> None:
    """Call before any thread starts."""
    system.write_stacks_to(os.open(os.path.join(folder, wire.STACK), os.O_WRONLY | os.O_CREAT))
    _silence()
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    Overlay(folder).install()
    network.block()
    _confined.append(system.confine_writes(folder, "/dev"))  # shared memory, and a GPU's driver


def native_writes_are_stopped() -> bool:
    return any(_confined)


def limit_memory() -> None:
    """Not for a real GPU, whose driver maps far more than it uses."""
    system.limit_memory(psutil.virtual_memory().available)


def _silence() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in 0, 1, 2:
        os.dup2(nothing, descriptor)
    os.close(nothing)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
