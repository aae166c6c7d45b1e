"""Run jobs side by side, each in a process of its own, under a time limit for each target."""

import os
import pickle
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from torchdoctor import system
from torchdoctor.records import wire
from torchdoctor.records.common import Observation, WorkerError
from torchdoctor.records.crash import Died
from torchdoctor.records.device import DeviceFailed
from torchdoctor.records.job import Job, Target
from torchdoctor.records.loop import Printed
from torchdoctor.records.progress import Finished, Stage
from torchdoctor.records.reasons import Gap
from torchdoctor.records.units import MIB
from torchdoctor.source import environment
from torchdoctor.supervisor import interrupts, launcher
from torchdoctor.supervisor.stacks import innermost_user_frame, is_in_torch

POLL_SECONDS = 0.004
STACK_SECONDS = 0.2
MAX_OUTPUT, LEAST_ROOM = 64 * MIB, MIB // 8


@dataclass
class _Running:
    job: Job
    worker: launcher.Launcher
    folder: str
    reader: wire.Reader
    pid: int | None = None
    stage: str = "starting"
    printed: int = 0  # how far its output has been read


class Pool:
    """Jobs may be submitted while `results` is being read. Those of earlier targets go first.

    After `DeviceFailed` a job starts again, and what it has sent so far is to be dropped.
    """

    def __init__(self, width: int | None = None) -> None:
        self._launcher = launcher.obtain()
        self._is_shared = launcher.is_kept(self._launcher)
        self._others: dict[environment.Variables, launcher.Launcher] = {}
        self._failures: dict[Job | str, DeviceFailed] = {}  # for one job, or for all on a device
        self.consulted: set[str] = set()
        self._width = width or system.affordable_workers()
        self._waiting: dict[Target, list[Job]] = {}
        self._order: dict[Target, int] = {}
        self._running: list[_Running] = []
        self._spent: Counter[Target] = Counter()

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for running in list(self._running):
            self._retire(running)
        if not self._is_shared:
            self._launcher.close()
        for other in self._others.values():
            other.close()

    def submit(self, job: Job) -> None:
        self._order.setdefault(job.target, len(self._order))
        self._waiting.setdefault(job.target, []).append(job)

    def results(self) -> Iterator[tuple[Job, Observation]]:
        clock = time.monotonic_ns()
        while self._waiting or self._running:
            if interrupts.requested.is_set():
                yield from self._abandon()
            self._fill()
            time.sleep(POLL_SECONDS)
            now = time.monotonic_ns()
            # A target pays only while it runs: not for importing torch, nor for its place in the queue.
            for target in {running.job.target for running in self._running if running.pid}:
                self._spent[target] += now - clock
            clock = now
            for running in list(self._running):
                yield from ((running.job, seen) for seen in self._attend(running))
            if failure := next(filter(None, (running.worker.failure() for running in self._running)), None):
                raise WorkerError(f"the worker could not start: {failure}")

    def _abandon(self) -> Iterator[tuple[Job, Observation]]:
        for running in list(self._running):
            yield from ((running.job, seen) for seen in self._attend(running))
            if running in self._running:
                self._retire(running)
                yield running.job, Gap("interrupted", detail=running.stage)
        for target in list(self._waiting):
            yield from ((job, Gap("interrupted", detail="waiting", minor=True)) for job in self._waiting.pop(target))

    def _fill(self) -> None:
        while self._waiting and len(self._running) < self._width:
            target = min(self._waiting, key=self._order.__getitem__)
            job = self._waiting[target].pop(0)
            if not self._waiting[target]:
                del self._waiting[target]
            try:
                folder = (worker := self._worker_for(job)).new_folder()
                with open(os.path.join(folder, wire.JOB), "wb") as file:
                    pickle.dump(self._as_sent(job), file)
                self._running.append(_Running(job, worker, folder, wire.Reader(folder)))
            except OSError as error:
                raise WorkerError(f"cannot write in {self._launcher.scratch}: {error.strerror} (TMPDIR)") from None
            worker.launch(folder)

    def _worker_for(self, job: Job) -> launcher.Launcher:
        """What a file sets before it imports torch comes too late for a worker that has imported it already."""
        if not (variables := environment.set_before_torch(job.target.file)):
            return self._launcher
        if variables not in self._others:
            self._others[variables] = launcher.Launcher(dict(variables))
        return self._others[variables]

    def _as_sent(self, job: Job) -> Job:
        failure = self._failures.get(job) or self._failures.get(job.device)
        return replace(job, options=replace(job.options, simulate=True), after_failure=failure) if failure else job

    def _attend(self, running: _Running) -> Iterator[Observation]:
        records = running.reader.receive()
        if shutil.disk_usage(running.folder).free < LEAST_ROOM:  # what it says now is no fault of the code's
            self._retire(running)
            yield Gap("disk-full", detail=os.path.dirname(running.worker.scratch))
            return
        yield from _output(running)  # after the records, so that all that was printed before the last one is there
        for record in records:
            if isinstance(record, wire.Started):
                running.pid = record.pid
                continue
            if isinstance(record, wire.Consulted):
                self.consulted.update(record.paths)
                continue
            if isinstance(record, Stage):
                running.stage = record.name
            if isinstance(record, wire.Exited):
                record = _death(running, record.code)
            yield record
            if isinstance(record, DeviceFailed):
                self._failures[record.device if record.cause == "unusable" else running.job] = record
                self._retire(running)
                self.submit(running.job)
                return
            if isinstance(record, Finished | Died):  # it has ended its own children, or they are orphans
                self._retire(running, system.kill_group)
                return
        if running.pid and self._spent[running.job.target] > running.job.options.timeout * 1e9:
            yield _time_out(running, running.pid)
            self._waiting.pop(running.job.target, None)
            self._retire(running)

    def _retire(self, running: _Running, kill: Callable[[int], None] = system.kill_tree) -> None:
        if running.pid:
            kill(running.pid)
        running.reader.close()
        self._running.remove(running)
        shutil.rmtree(running.folder, ignore_errors=True)


def _output(running: _Running) -> Iterator[Printed]:
    path = os.path.join(running.folder, wire.OUTPUT)
    if running.job.task == "run" and os.path.exists(path) and os.path.getsize(path) > running.printed:
        with open(path, "r+b") as file:
            file.seek(running.printed)
            data = file.read(MAX_OUTPUT)
            running.printed += len(data)
            if running.printed >= MAX_OUTPUT:  # a script that prints for ever must not fill the disk
                running.printed = file.truncate(0)
        yield Printed(data)


def _death(running: _Running, code: int) -> Died:
    name = system.cause_of_death(code)
    place = innermost_user_frame(running.folder, running.job.target)
    return Died(name, None if name else code, running.stage, place, is_in_torch(running.folder))


def _time_out(running: _Running, pid: int) -> Gap:
    system.ask_for_stack(pid)
    time.sleep(STACK_SECONDS)
    place = innermost_user_frame(running.folder, running.job.target)
    return Gap("timeout", detail=f"after {running.job.options.timeout:g} s while {running.stage}", at=place)
