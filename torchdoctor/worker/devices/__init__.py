"""The device that a job runs on: a real one, or CPU tensors whose storages carry a pretend device."""

import torch

from torchdoctor.records.job import Options
from torchdoctor.worker.devices import (
    autocast,
    calls,
    eager,
    gradients,
    legacy,
    limits,
    propagation,
    real,
    shims,
    transfers,
)
from torchdoctor.worker.devices.machine import HOST, machine


def is_present(kind: str) -> bool:
    return kind == HOST or bool(torch.cuda.is_available() if kind == "cuda" else torch.backends.mps.is_available())


def equip(options: Options) -> None:
    """A simulated device has the name, memory and generation that `--gpu` gives it."""
    machine.memory = options.card.memory if options.card else options.budget or machine.memory
    if options.card and options.card.name:
        machine.name, machine.capability = f"simulated {options.card.name}", options.card.capability


def install(kind: str, simulate: bool, retarget: bool) -> None:
    """For the life of the process. With `retarget`, any accelerator that the code names means this one."""
    machine.kind, machine.retarget = kind, retarget
    machine.simulated = simulated = kind != HOST and (simulate or not is_present(kind))
    if simulated:
        for part in calls, propagation, autocast, gradients:
            part.install()
    else:
        if kind != HOST:
            real.watch_accelerator()
        if retarget:
            real.retarget()
    if retarget and kind != HOST:
        autocast.retarget()
    if simulated or retarget:
        transfers.install()
    if simulated or kind != "cuda":
        limits.install()
        if simulated or retarget:
            legacy.install()
    shims.install()
    eager.install()
