"""Play an allocation log through a device's allocator."""

import itertools
from dataclasses import dataclass, field

from torchdoctor.planning.allocator import CachingAllocator, ExactAllocator, ExpandableAllocator, OutOfMemory, Piece
from torchdoctor.records.allocations import EMPTY_CACHE, AllocationLog
from torchdoctor.records.scenario import Card


@dataclass
class Replay:
    """The allocator's counters after each event, up to the one that was refused."""

    allocated: list[int] = field(default_factory=list)
    reserved: list[int] = field(default_factory=list)
    refused: int | None = None

    @property
    def peak_allocated(self) -> int:
        return max(self.allocated, default=0)

    @property
    def peak_reserved(self) -> int:
        return max(self.reserved, default=0)


def replay(log: AllocationLog, device: str, capacity: int | None = None) -> Replay:
    allocator = (ExactAllocator if device != "cuda" else ExpandableAllocator if log.expandable else CachingAllocator)(
        capacity
    )
    result, blocks = Replay(), log.blocks
    pieces: dict[int, Piece] = {}
    for event in log.events:
        if event > 0:
            try:
                pieces[event] = allocator.allocate(blocks[event - 1].size)
            except OutOfMemory:
                if not blocks[event - 1].optional:
                    result.refused = len(result.allocated)
                    break
        elif event == EMPTY_CACHE:
            allocator.empty_cache()
        elif piece := pieces.pop(-event, None):
            allocator.free(piece)
        result.allocated.append(allocator.allocated)
        result.reserved.append(allocator.reserved)
    return result


def replay_on(log: AllocationLog, card: Card) -> Replay:
    """A full card gives back its cache and tries again, so it can fit what reserves more on an empty one."""
    return replay(log, card.device, card.memory - card.context)


def fits(log: AllocationLog, card: Card) -> bool:
    return replay_on(log, card).refused is None


def shortfall(log: AllocationLog, card: Card, unbounded: Replay) -> int:
    """How much more memory the card would need, to within a thousandth of the peak."""
    room = card.memory - card.context
    too_little, enough = room, max(unbounded.peak_reserved, room + 1)
    while enough - too_little > max(1, enough // 1000):
        middle = (too_little + enough) // 2
        if replay(log, card.device, middle).refused is None:
            enough = middle
        else:
            too_little = middle
    return enough - room


def settled(log: AllocationLog, card: Card) -> Replay:
    """On the card if it fits there, and otherwise on one without a limit."""
    bounded = replay_on(log, card)
    return bounded if bounded.refused is None else replay(log, card.device)


def fixed_bytes(log: AllocationLog) -> int:
    """The most that weights, their gradients and the optimizer's state hold at once: no batch size changes it."""
    fixed = [block.size * (block.kind not in ("activations", "temporaries")) for block in log.blocks]
    changes = (fixed[event - 1] if event > 0 else -fixed[-event - 1] for event in log.events if event != EMPTY_CACHE)
    return max(itertools.accumulate(changes), default=0)
