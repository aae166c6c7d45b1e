"""Where the memory is at the peak, and how it moves through a step."""

import bisect
import itertools
from collections import Counter
from dataclasses import replace

from torchdoctor.planning.replay import Replay
from torchdoctor.records.allocations import AllocationLog, Block, Phase
from torchdoctor.records.common import Layer, Span
from torchdoctor.records.plan import Breakdown, LineShare, Memory, ModuleShare, Moment, Request
from torchdoctor.source import reading

TIMELINE_POINTS = 120
_NO_PHASE = Phase(0, 1, "setup")


def memory_of(log: AllocationLog, played: Replay, context: int) -> Memory:
    allocated, reserved = played.peak_allocated, played.peak_reserved
    if not allocated:
        return Memory(0, 0, Breakdown(context=context))
    peak = played.allocated.index(allocated)
    live = _live_after(log, peak)
    kinds: Counter[str] = Counter()
    for block in live:
        kinds[block.kind] += block.size
    kinds["temporaries"] += allocated - kinds.total()  # the allocator rounds each request up
    breakdown = Breakdown(**kinds, allocator_slack=reserved - allocated, context=context)
    modules, lines = _modules(log, live), _lines(log, live)
    memory = Memory(allocated, reserved, breakdown, modules, lines, _timeline(log, played, peak), request_at(log, peak))
    return _with_tensors(memory, log)


def _with_tensors(memory: Memory, log: AllocationLog) -> Memory:
    sizes = [0, *(0 if block.scratch else block.size for block in log.blocks)]
    held = list(itertools.accumulate(sizes[event] if event > 0 else -sizes[-event] for event in log.events))
    most = max(held)
    live = [block for block in _live_after(log, held.index(most)) if not block.scratch]
    return replace(memory, tensors=most, tensor_modules=_modules(log, live))


def request_at(log: AllocationLog, position: int) -> Request:
    block, phase = log.blocks[log.events[position] - 1], _phase_at(log, position)
    operation = log.operations[block.asked]
    return Request(block.size, phase.name, phase.step, operation, _source(operation.at))


def _phase_at(log: AllocationLog, position: int) -> Phase:
    following = bisect.bisect_right(log.phases, position, key=lambda phase: phase.start)
    return log.phases[following - 1] if following else _NO_PHASE


def _live_after(log: AllocationLog, position: int) -> list[Block]:
    seen = set(log.events[: position + 1])
    return [log.blocks[event - 1] for event in sorted(seen) if event > 0 and -event not in seen]


def _source(at: Span | None) -> str:
    rows = reading.lines(at.file)[at.line - 1 : at.line] if at else ()
    return rows[0].strip() if rows else ""


def _modules(log: AllocationLog, live: list[Block]) -> tuple[ModuleShare, ...]:
    layers: dict[str, Layer] = {}
    sizes: Counter[str] = Counter()
    transient: Counter[str] = Counter()
    for block in live:
        if layer := log.operations[block.owner].layer:
            layers.setdefault(layer.path, layer)
            sizes[layer.path] += block.size
            transient[layer.path] += block.size if block.kind in ("activations", "temporaries") else 0
    return tuple(
        ModuleShare(path, layers[path].kind, layers[path].built, size, transient[path])
        for path, size in sizes.most_common()
    )


def _lines(log: AllocationLog, live: list[Block]) -> tuple[LineShare, ...]:
    sizes: Counter[Span] = Counter()
    counts: Counter[Span] = Counter()
    for block in live:
        if at := log.operations[block.owner].at:
            line = Span(at.file, at.line)
            sizes[line] += block.size
            counts[line] += 1
    return tuple(LineShare(at, _source(at), size, counts[at]) for at, size in sizes.most_common())


def _timeline(log: AllocationLog, played: Replay, peak: int) -> tuple[Moment, ...]:
    """Time is counted in allocations and frees."""
    at_peak = _phase_at(log, peak)
    ends = [*(phase.start for phase in log.phases[1:]), len(log.events)]
    shown = [
        (phase.start, end)
        for phase, end in zip(log.phases, ends, strict=False)
        if phase.step == at_peak.step and (phase.name != "setup" or phase == at_peak)
    ]
    start, end = (shown[0][0], shown[-1][1]) if shown else (0, len(log.events))
    count = min(TIMELINE_POINTS, end - start)
    edges = [start + (end - start) * index // count for index in range(count + 1)]
    highest = (max(range(edges[i], edges[i + 1]), key=played.allocated.__getitem__) for i in range(count))
    return tuple(Moment(_phase_at(log, at).name, played.allocated[at], played.reserved[at]) for at in highest)
