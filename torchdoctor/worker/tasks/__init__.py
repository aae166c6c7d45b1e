"""What a worker does for each kind of job."""

import contextlib
import importlib
import os
from collections.abc import Callable

from torchdoctor import system
from torchdoctor.records import wire
from torchdoctor.records.job import Job
from torchdoctor.records.progress import Finished
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel, devices, drafts, guards, probes
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import breakdowns, kernels
from torchdoctor.worker.guards import reads
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.script import stand_ins
from torchdoctor.worker.tasks import spawned

# Each file is imported when a job first needs it: `check` should not wait for the watchers of `run`.
_TASKS = {
    **{name: ("checking", name) for name in ("survey", "examine", "train", "size")},
    **dict.fromkeys(("run", "capture", "attempt"), ("running", "run")),
    **{name: ("planning", name.replace("-", "_")) for name in ("resolve", "trace", "trace-script")},
    "hardware": ("hardware", "describe"),
}
_BUILD_A_MODEL = ("examine", "train", "size", "resolve", "trace")


def warm_up() -> None:
    """Fill, once and before the forks, the caches that nearly every job needs."""
    with contextlib.suppress(OSError):  # the job that needs it says so
        kernels.kernels_of("add.Tensor")
    vocabulary.role_of("")
    probes.every()


def function_for(job: Job) -> Callable[[Job], None]:
    file, name = _TASKS[job.task]
    function: Callable[[Job], None] = getattr(importlib.import_module(f"{__name__}.{file}"), name)
    return function


def perform(job: Job, folder: str) -> None:
    task, writer, pid = function_for(job), wire.Writer(folder), os.getpid()
    writer.send(wire.Started(pid))
    channel.connect(writer.send)
    os.chdir(job.script.folder or job.working_folder)
    if job.options.notes_reads:
        reads.install(writer.send)
    guards.install(folder, job.script)
    drafts.install(job.options)
    devices.equip(job.options)
    spawned.follow(job, folder)
    if job.after_failure:
        breakdowns.tell_of(job.after_failure)
    if job.task in _BUILD_A_MODEL:
        stand_ins.install_for_constructors()
    try:
        task(job)
    except (Exception, SystemExit) as error:
        channel.debug(error)
        channel.send(Gap("internal-error", detail="its work", cause=failures.reason(error)))
    if os.getpid() == pid:  # the user's code may have forked
        system.kill_own_children()
        channel.send(Finished())
