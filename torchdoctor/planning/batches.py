"""The largest batch, or prompt, that fits: found from logs stretched to other sizes, and confirmed by a trace."""

import bisect
from collections.abc import Callable
from dataclasses import replace

from torchdoctor.planning import replay
from torchdoctor.records.allocations import AllocationLog
from torchdoctor.records.scenario import Card

MOST_TRACES = 8
LIMIT = 1 << 24
NEIGHBOURS = 4  # fragmentation makes fitting uneven: the answer must hold for these smaller batches too

Trace = Callable[[int], AllocationLog | None]


def largest(batch: int, log: AllocationLog, card: Card, trace: Trace, limit: int = LIMIT) -> int | None:
    """0 if not even one sample fits, and None if no trace could tell. `trace` gives None for a size that fails."""
    logs = {batch: log}
    fitting, failing = (batch, limit + 1) if replay.fits(log, card) else (0, batch)
    if not fitting and replay.fixed_bytes(log) > card.memory - card.context:
        return 0
    size = 2 * batch if fitting else batch // 2
    for _ in range(MOST_TRACES):
        size = min(size, limit)
        if not fitting < size < failing:
            return fitting
        if (traced := trace(size)) is None:  # such as batch norm on one sample, or a size that is written in the model
            return fitting if fitting and size < batch else 0 if size == 1 else None
        logs[size] = traced
        fitting, failing = (size, failing) if replay.fits(traced, card) else (fitting, size)
        nearest = sorted(logs, key=lambda other: abs(other - size))[:2]
        size = _predicted({each: logs[each] for each in nearest}, card, fitting, failing)
    return fitting or None


def _predicted(logs: dict[int, AllocationLog], card: Card, fitting: int, failing: int) -> int:
    (low, small), (high, large) = sorted(logs.items())
    if small.events == large.events:

        def fits(size: int) -> bool:
            return replay.fits(stretched(small, large, (size - low) / (high - low)), card)

        size = _last(fits, fitting, failing)
        while failed := [below for below in range(max(size - NEIGHBOURS, fitting + 1), size) if not fits(below)]:
            size = failed[0] - 1
    else:  # the model takes another path at another size: follow the peaks alone
        first, second = (replay.replay(log, card.device).peak_reserved for log in (small, large))
        room = card.memory - card.context
        size = low + (room - first) * (high - low) // (second - first) if second > first else 2 * high
        size = min(max(size, fitting + 1), failing - 1)
    return max(size, 1)


def _last(fits: Callable[[int], bool], fitting: int, failing: int) -> int:
    reach = 1
    while fitting + reach < failing and fits(fitting + reach):
        fitting, reach = fitting + reach, reach * 4
    sizes = range(fitting + 1, min(fitting + reach, failing))
    return fitting + bisect.bisect_left(sizes, True, key=lambda size: not fits(size))


def stretched(small: AllocationLog, large: AllocationLog, share: float) -> AllocationLog:
    pairs = zip(small.blocks, large.blocks, strict=True)
    sizes = ((a, max(round(a.size + (b.size - a.size) * share), 1)) for a, b in pairs)
    return replace(small, blocks=tuple(a if size == a.size else a._replace(size=size) for a, size in sizes))
