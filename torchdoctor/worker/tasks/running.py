"""The job of `run`."""

import atexit
import functools
import gc
import os
import sys
from typing import Any

import psutil
import torch

from torchdoctor import system
from torchdoctor.records.job import Job
from torchdoctor.records.progress import Mentioned, OnDevice
from torchdoctor.records.reasons import Gap
from torchdoctor.records.stand_ins import VALUES
from torchdoctor.worker import channel, guards
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.script import execution, stand_ins
from torchdoctor.worker.script.attempt import Attempt
from torchdoctor.worker.script.learning import Learning
from torchdoctor.worker.script.ranks import ranks, stand_in_for_nccl
from torchdoctor.worker.script.watch import Watch
from torchdoctor.worker.tasks.setup import USUAL_THREADS, prepare
from torchdoctor.worker.tracing.tracer import Observer, tracer
from torchdoctor.worker.weightless.kernel import weightless

MEMORY_SHARE = 0.75


class _WithoutValues(Observer):
    """For a model that is too heavy for a CPU. Its constructor, and the loading of its data, may need theirs."""

    def entering(self, *_: Any) -> None:
        weightless.ceiling = 0


def run(job: Job) -> None:
    if job.task == "run":
        guards.keep_output()
    os.environ["MPLBACKEND"] = "agg"  # `plt.show()` would wait for a window to be closed
    if job.script.ranks is None:
        torch.set_num_threads(USUAL_THREADS)  # sums depend on it, and the script's losses must be its own
        _watch(job)
    elif system.CAN_FORK:
        ranks.launch(job.script.ranks, lambda: _watch(job))
    else:
        channel.send(Gap("unwatched-processes", total=True))


def _watch(job: Job) -> None:
    # A device that the user asks for, and the script does not name, stands in for the one that it does.
    retarget = job.options.devices_chosen and job.device not in job.script.accelerators
    machine.stands_in = retarget and job.device != "cpu"
    prepare(job.device, job.options.simulate, retarget, is_scripts=True)
    weightless.allowance = int(psutil.virtual_memory().available * MEMORY_SHARE) // ranks.count
    channel.send(OnDevice(machine.simulated))
    channel.send(Mentioned((job.device,)))
    if torch.distributed.is_available() and (machine.simulated or job.device == "cpu"):
        stand_in_for_nccl()
    stand_ins.install(job.script)
    if not dict(job.script.choices or ()).get(VALUES, True):
        tracer.add(_WithoutValues())
    watch = Learning(job) if job.wanted else Attempt(job) if job.task == "attempt" else Watch(job)
    watch.install()
    watch.follow(functools.partial(execution.execute, job.target, job.script.arguments))
    if job.script.allow_writes:
        _close_files()
    execution.flush()


def _close_files() -> None:
    """As Python does on its way out. The worker's own exit would lose what is still in their buffers."""
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()
    gc.collect()
