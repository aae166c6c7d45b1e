"""Processes that `multiprocessing` starts afresh, such as DataLoader workers on macOS, join the job's machine."""

import multiprocessing.spawn
from typing import Any

from torchdoctor.records import wire
from torchdoctor.records.job import Job
from torchdoctor.worker import channel, compat, devices, drafts, guards, patches
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.script import stand_ins
from torchdoctor.worker.tasks.setup import prepare


def follow(job: Job, folder: str) -> None:
    """A child unpickles what its parent has prepared before it imports the user's script."""

    class Joining:
        def __reduce__(self) -> tuple[Any, ...]:
            return _join, (job, folder, machine.kind, machine.simulated, machine.retarget, machine.stands_in)

    patches.around(multiprocessing.spawn, "get_preparation_data")(lambda real, name: real(name) | {__name__: Joining()})


def _join(job: Job, folder: str, kind: str, simulated: bool, retarget: bool, stands_in: bool) -> None:
    channel.connect(wire.Writer(folder).send)
    guards.install(folder, job.script)
    if job.task == "run":
        guards.keep_output()
    compat.keep_dynamo_out()
    drafts.install(job.options)
    devices.equip(job.options)
    machine.stands_in = stands_in
    prepare(kind, simulated, retarget, is_scripts=True)
    if job.script.choices is not None:
        stand_ins.install(job.script)
    follow(job, folder)
