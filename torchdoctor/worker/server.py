"""The warm worker: import torch once, then start a process for each job whose folder is named on standard input."""

import contextlib
import gc
import os
import pickle
import shutil
import subprocess
import sys
import threading
import warnings

from torchdoctor import system
from torchdoctor.records import wire
from torchdoctor.records.job import Job
from torchdoctor.worker import channel

SPARE, MOST_SPARES = "spare", 6


def main(scratch: str, role: str | None = None) -> None:
    if role == SPARE or system.CAN_FORK:
        _warm_up()
    workers: set[int] = set()
    spares = None if role == SPARE or system.CAN_FORK else _Spares(workers)
    # Unbuffered, because a fork must not inherit a reader that holds its lock or the next job's name.
    for name in open(0, "rb", buffering=0, closefd=False):  # noqa: SIM115
        folder = os.path.join(scratch, os.fsdecode(name).strip())
        if role == SPARE:
            _import_libraries(_job_in(folder))
            _work(folder)
        _start(folder, workers, spares)
    # Standard input has closed: the command was killed, and could not tidy up.
    for pid in list(workers):
        system.kill_tree(pid)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def _warm_up() -> None:
    gc.disable()  # a third of the import is otherwise spent collecting
    warnings.simplefilter("ignore")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # page faults are otherwise half the cost of a large step
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or asking whether there is a GPU spoils it for forks
    import torch

    from torchdoctor.worker import compat, tasks

    torch.set_num_threads(1)  # a fork hangs after a threaded operation
    compat.keep_dynamo_out()
    tasks.warm_up()
    sys.dont_write_bytecode = True  # no `__pycache__` among the user's files
    gc.freeze()
    gc.enable()


class _Spares:
    """Where there is no fork, processes import torch before there is a job for them."""

    def __init__(self, workers: set[int]) -> None:
        self._workers = workers
        self._ready = [self._new() for _ in range(min(system.affordable_workers(), MOST_SPARES))]

    def _new(self) -> subprocess.Popen[bytes]:
        # In a virtual environment on macOS or Windows, `orig_argv[0]` may be the base interpreter, which has no torch.
        process = subprocess.Popen([sys.executable, *sys.orig_argv[1:], SPARE], stdin=subprocess.PIPE, bufsize=0)
        self._workers.add(process.pid)
        return process

    def give(self, folder: str) -> subprocess.Popen[bytes]:
        process = self._ready.pop(0)
        assert process.stdin
        with contextlib.suppress(OSError):  # it has died, and its status will say so
            process.stdin.write(os.fsencode(os.path.basename(folder)) + b"\n")
        self._ready.append(self._new())
        return process


def _start(folder: str, workers: set[int], spares: _Spares | None) -> None:
    writer = wire.Writer(folder)
    if spares is None:
        _import_libraries(_job_in(folder))
        pid, wait = system.fork(lambda: _work(folder))
    else:
        process = spares.give(folder)
        pid, wait = process.pid, process.wait

    def reap() -> None:
        writer.send(wire.Exited(wait()))
        writer.close()
        workers.discard(pid)

    workers.add(pid)
    threading.Thread(target=reap, daemon=True).start()


_imported: set[str] = set()


def _import_libraries(job: Job) -> None:
    from torchdoctor.worker import tasks
    from torchdoctor.worker.guards import network

    gc.disable()
    sys.dont_write_bytecode = False
    tasks.function_for(job)
    sys.dont_write_bytecode = True
    if not job.script.allow_network:
        network.go_offline()
    for statement in job.libraries:
        if statement not in _imported:
            _imported.add(statement)
            with channel.tolerating():  # the job reports it, if the model needs it
                exec(statement, {})
    gc.freeze()
    gc.enable()


def _job_in(folder: str) -> Job:
    with open(os.path.join(folder, wire.JOB), "rb") as file:
        job: Job = pickle.load(file)
    return job


def _work(folder: str) -> None:
    status = 1
    try:
        from torchdoctor.worker import tasks

        system.lead_process_group()
        tasks.perform(_job_in(folder), folder)
        status = 0
    finally:
        os._exit(status)  # skips the user's exit handlers, and torch's slow teardown
