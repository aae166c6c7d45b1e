"""Each rank notes the collective that it is entering, where the others can read it. Two that differ would hang."""

import mmap
import os
import pickle
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torchdoctor.records.common import Span
from torchdoctor.rules.collective_mismatch import Collective, CollectiveMismatch
from torchdoctor.worker import channel, compat
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.tracer import tracer

SLOTS, SLOT_BYTES = 256, 2048
_OF_PAIRS = ("send", "recv")
_OF_ONE_SIZE = ("allreduce", "broadcast", "reduce_", "allgather")


class Collectives:
    """Make it before the ranks are forked. No rank waits: whichever comes second finds the first one's note."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._count = ranks, 0
        self._memory = mmap.mmap(-1, ranks * SLOTS * SLOT_BYTES)

    def watch(self, rank: int, end: Callable[[], Any]) -> None:
        self._rank, self._end, beneath = rank, end, tracer.kernel
        pid = os.getpid()  # ranks that this one spawns in turn keep notes of their own

        def kernel(op: Op) -> Any:
            is_collective = op.info.namespace == "c10d" and not op.info.name.startswith(_OF_PAIRS)
            if is_collective and os.getpid() == pid and _is_of_all(op, self._ranks):
                name = op.info.name.strip("_")
                sizes = sum(tensor.numel() for _, tensor in op.inputs) if op.info.name.startswith(_OF_ONE_SIZE) else 0
                self.enter("backward" if compat.in_backward() else name, name, sizes, sites.span_of(sites.here()))
            return beneath(op)

        tracer.kernel = kernel

    def enter(self, shown: str, name: str = "", elements: int = 0, at: Span | None = None) -> None:
        self._count += 1
        mine = Collective(self._rank, shown, elements, at)
        start = self._start(self._rank)
        note = pickle.dumps((self._count, name, mine))[:SLOT_BYTES]
        self._memory[start : start + len(note)] = note
        for rank in set(range(self._ranks)) - {self._rank}:
            count = 0
            with channel.tolerating():  # it may be empty, or half written
                count, their_name, theirs = pickle.loads(
                    self._memory[self._start(rank) : self._start(rank) + SLOT_BYTES]
                )
            if count == self._count and (their_name, theirs.elements) != (name, elements):
                channel.send(CollectiveMismatch(*sorted((mine, theirs), key=lambda each: each.rank)))
                self._end()

    def _start(self, rank: int) -> int:
        return (rank * SLOTS + self._count % SLOTS) * SLOT_BYTES


def _is_of_all(op: Op, ranks: int) -> bool:
    """Each group has an order of its own, and only the default one is followed."""
    group = op.argument("process_group")
    return group is not None and dist.ProcessGroup.unbox(group) is dist.group.WORLD and dist.get_world_size() == ranks
