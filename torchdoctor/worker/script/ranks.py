"""Several ranks of one script, as forks of one job, so that they share its guards and its scratch folder."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.distributed as dist

from torchdoctor import system
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel, patches
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.script.collectives import Collectives

PATIENCE_SECONDS = 10


def _seeds() -> tuple[int, int]:
    return torch.initial_seed(), int(numpy.random.get_state()[1][1])


class Ranks:
    def __init__(self) -> None:
        self.rank, self.count = 0, 1
        self.has_forked = False
        self._unseeded = _seeds()
        self._all_done: Any = None
        self.collectives: Collectives | None = None

    def fork(self, count: int, work: Callable[[int], None]) -> list[Any]:
        context: Any = multiprocessing.get_context("fork")
        all_done, collectives = context.Barrier(count), Collectives(count)

        def begin(rank: int) -> None:
            self.rank, self.count, self._all_done = rank, count, all_done
            self.collectives, self.has_forked = collectives, False
            machine.count, machine.initialised_in = max(count, machine.count), None
            torch.set_num_threads(1)  # as torchrun does; and a fork cannot use its parent's threads
            # A new process would draw other numbers than its siblings, unless the script has seeded it.
            for before, now, reseed in zip(
                self._unseeded, _seeds(), (torch.default_generator.seed, numpy.random.seed), strict=True
            ):
                if now == before:
                    reseed()
            work(rank)

        self.has_forked = True
        processes = [context.Process(target=begin, args=(rank,)) for rank in range(count)]
        for process in processes:
            process.start()
        return processes

    def launch(self, count: int, work: Callable[[], None]) -> None:
        """What torchrun does. Under torchrun itself, its variables for the first local rank are already set."""
        first = int(os.environ.get("RANK", 0))
        defaults = {"WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": _free_port(), "GROUP_RANK": 0}
        for name, value in (defaults | {"LOCAL_WORLD_SIZE": count, "TORCHELASTIC_RUN_ID": "none"}).items():
            os.environ.setdefault(name, str(value))

        def as_rank(rank: int) -> None:
            os.environ.update(RANK=str(first + rank), ROLE_RANK=str(first + rank), LOCAL_RANK=str(rank))
            work()

        _join(self.fork(count, as_rank))

    def wait_for_the_others(self) -> bool:
        """A rank that left early would break the collective that another is still in. True if they all came."""
        with contextlib.suppress(threading.BrokenBarrierError):
            return self._all_done is None or self._all_done.wait(PATIENCE_SECONDS) is not None
        return False

    def adopt_spawned(self, watch: Callable[[Callable[[], None]], None]) -> None:
        """A process that `torch.multiprocessing.spawn` starts afresh would be neither watched nor guarded."""

        @patches.around(torch.multiprocessing, "spawn", "start_processes")
        def spawn(
            real: Any, fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *rest: Any, **options: Any
        ) -> Any:
            if not (join and system.CAN_FORK and (machine.simulated or machine.kind == "cpu")):
                channel.send(Gap("unwatched-processes"))
                return real(fn, args, nprocs, join, *rest, **options)
            return _join(self.fork(nprocs, lambda rank: watch(lambda: fn(rank, *args))))


ranks = Ranks()


def _join(processes: list[Any]) -> None:
    waiting = {process.sentinel: process for process in processes}
    while waiting:
        for sentinel in multiprocessing.connection.wait(list(waiting)):
            process = waiting.pop(sentinel)
            process.join()
            if process.exitcode < 0:  # die the same way: the stack that it left tells where
                os.kill(os.getpid(), -process.exitcode)
            if process.exitcode:
                raise SystemExit(process.exitcode)


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])


def stand_in_for_nccl() -> None:
    """gloo carries the collectives of simulated GPUs."""

    def init_process_group(real: Any, backend: Any = None, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
        if backend is None or "nccl" in backend.lower():
            channel.send(Remark("gloo stands in for NCCL, since the GPUs are simulated"))
        real("gloo", *args, **kwargs)

    patches.replace(dist, is_nccl_available=lambda: True)
    for module in dist, dist.distributed_c10d:
        patches.around(module, "init_process_group")(init_process_group)
        patches.around(module, "new_group")(lambda real, *a, backend=None, device_id=None, **k: real(*a, **k))
