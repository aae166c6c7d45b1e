"""Keep a diagnosis from changing the user's files or calling out. These stop accidents: they are no sandbox."""

import os
import sys
import tempfile

import psutil

from torchdoctor import system
from torchdoctor.records import wire
from torchdoctor.records.job import Script
from torchdoctor.records.loop import Diverted
from torchdoctor.worker import channel
from torchdoctor.worker.guards import network
from torchdoctor.worker.guards.overlay import Overlay

_confined: list[bool] = []


def install(folder: str, script: Script) -> None:
    """Call before any thread starts."""
    system.write_stacks_to(os.open(os.path.join(folder, wire.STACK), os.O_WRONLY | os.O_CREAT))
    silence()
    os.environ["TMPDIR"] = tempfile.tempdir = folder
    if not script.allow_network:
        network.block()
    if not script.allow_writes:
        Overlay(folder, lambda path: channel.send(Diverted(path))).install()
        _confined.append(system.confine_writes(folder, "/dev"))  # shared memory, and a GPU's driver


def keep_output() -> None:
    """From now on, what is printed goes to a file that the supervisor passes on."""
    output = os.open(os.path.join(tempfile.gettempdir(), wire.OUTPUT), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in 1, 2:
        os.dup2(output, descriptor)
    os.close(output)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


def native_writes_are_stopped() -> bool:
    return any(_confined)


def limit_memory() -> None:
    """Not for a real GPU, whose driver maps far more than it uses."""
    system.limit_memory(psutil.virtual_memory().available)


def silence() -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in 0, 1, 2:
        os.dup2(nothing, descriptor)
    os.close(nothing)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
