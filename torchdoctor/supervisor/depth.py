"""The trace of a deep model whose blocks are all alike, drawn out from two shallow ones.

The deeper log is the other with one more copy of each run of events that a block causes. More go beside it.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torchdoctor.records.allocations import EMPTY_CACHE, AllocationLog, Assumption, Block, Phase, Traced

TRACED = 4, 5  # blocks: the first and the last are like no other
LOOKAHEAD = 4
_LINEAR = "parameters", "parameter_bytes", "host_bytes"


class Irregular(Exception):
    """The logs differ by more than repeats."""


def drawn_out(shallow: Traced, deeper: Traced) -> Traced:
    assert deeper.blocks
    path, count = deeper.blocks
    more = count - TRACED[1]
    linear = {name: getattr(deeper, name) + more * (getattr(deeper, name) - getattr(shallow, name)) for name in _LINEAR}
    work = deeper.work
    if work and shallow.work:
        weighted = ((work, 1 + more), (shallow.work, -more))
        work = replace(work, passes=tuple(p._replace(times=p.times * w) for each, w in weighted for p in each.passes))
    said = Assumption(
        f"its {count} blocks are alike, so the trace is drawn out from {TRACED[0]} and {TRACED[1]} of them"
    )
    log = _Extension(shallow.log, deeper.log, path, more).log()
    return replace(deeper, log=log, work=work, assumptions=(*deeper.assumptions, said), **linear)


class _Extension:
    def __init__(self, shallow: AllocationLog, deeper: AllocationLog, path: str, more: int) -> None:
        self._log, self._more, self._index = deeper, more, re.compile(rf"(?<=^{re.escape(path)}\.)\d+")
        self._sorts: dict[Any, int] = {}
        self._items, self._tokens = self._spelt(deeper)
        self._order = list(_with_repeats(self._spelt(shallow)[1], self._tokens, more))
        self._operations = list(deeper.operations)
        self._moved: dict[tuple[int, int], int] = {}

    def _spelt(self, log: AllocationLog) -> tuple[list[Phase | int], list[int]]:
        """Its phases and events; and a number for each, which is the same for their like in any block."""
        places = [(each.name, each.at, each.layer and self._index.sub("", each.layer.path)) for each in log.operations]

        def token(item: Phase | int) -> int:
            if isinstance(item, Phase) or item == EMPTY_CACHE:
                return self._sorts.setdefault(item and item[1:], len(self._sorts) + 1)  # type: ignore[index]
            block = log.blocks[abs(item) - 1]
            sort = self._sorts.setdefault((block.size, block.kind, places[block.owner]), len(self._sorts) + 1)
            return sort if item > 0 else -sort

        items: list[Phase | int] = list(log.events)
        for phase in reversed(log.phases):
            items.insert(phase.start, phase)
        return items, list(map(token, items))

    def _ranks(self) -> dict[int, int]:
        """Which of its sort each free takes: counted from the oldest, or if it is nearer from the newest."""
        live, ranks = defaultdict(list), {}
        for position, (item, token) in enumerate(zip(self._items, self._tokens, strict=True)):
            if isinstance(item, int) and item > 0:
                live[token].append(item)
            elif isinstance(item, int) and item < 0:
                rank, count = live[-token].index(-item), len(live[-token])
                ranks[position] = rank if 2 * rank < count - 1 else rank - count
                del live[-token][rank]
        return ranks

    def log(self) -> AllocationLog:
        ranks, live = self._ranks(), defaultdict(list)
        blocks: list[Block] = []
        events: list[int] = []
        phases: list[Phase] = []
        made = defaultdict(list)  # in each phase, of each sort
        for position in self._order:
            item, token = self._items[position], self._tokens[position]
            if isinstance(item, Phase):
                phases.append(item._replace(start=len(events)))
            elif item > 0:
                made[len(phases), token].append((len(blocks), position))
                blocks.append(self._log.blocks[item - 1])
                events.append(len(blocks))
                live[token].append(len(blocks))
            elif item == EMPTY_CACHE:
                events.append(item)
            elif -len(live[-token]) <= ranks[position] < len(live[-token]):
                events.append(-live[-token].pop(ranks[position]))
            else:
                raise Irregular
        for alike in made.values():
            self._renumber(blocks, alike)
        return replace(
            self._log,
            blocks=tuple(blocks),
            events=tuple(events),
            operations=tuple(self._operations),
            phases=tuple(phases),
        )

    def _renumber(self, blocks: list[Block], alike: list[tuple[int, int]]) -> None:
        """Allocations of one sort pass through the model's blocks in order, forwards or backwards."""
        first, last = (self._index_of(blocks[alike[end][0]].owner) for end in (0, -1))
        if first is None or last is None:
            return
        is_repeated = len({position for _, position in alike}) < len(alike)
        if is_repeated:
            first, last = (first, last + self._more) if first <= last else (first + self._more, last)
        elif first == last == TRACED[1] - 1:
            first = last = first + self._more
        span, direction = abs(last - first) + 1, 1 if first <= last else -1
        for turn, (number, _) in enumerate(alike):
            index, block = first + direction * (turn * span // len(alike)), blocks[number]
            blocks[number] = Block(
                block.size,
                block.kind,
                self._in_block(block.asked, index),
                self._in_block(block.owner, index),
                *block[4:],
            )

    def _index_of(self, operation: int) -> int | None:
        layer = self._operations[operation].layer
        return int(found[0]) if layer and (found := self._index.search(layer.path)) else None

    def _in_block(self, operation: int, index: int) -> int:
        if (operation, index) not in self._moved:
            old = self._operations[operation]
            layer = old.layer and replace(old.layer, path=self._index.sub(str(index), old.layer.path))
            self._moved[operation, index] = len(self._operations)
            self._operations.append(replace(old, layer=layer))
        return self._moved[operation, index]


def _with_repeats(short: Sequence[int], long: Sequence[int], more: int) -> Iterator[int]:
    """Positions in the longer. Where the shorter leaves it, the longer repeats a run once: `more` copies go there."""
    there = here = 0
    while here < len(long):
        if there < len(short) and short[there] == long[here]:
            yield here
            there, here = there + 1, here + 1
            continue
        lengths = (length for length in range(1, here + 1) if long[here - length] == long[here])
        for length in lengths:
            end = here + length
            if (
                long[end : end + LOOKAHEAD] == short[there : there + LOOKAHEAD]
                and long[here - length : here] == long[here:end]
            ):
                break
        else:
            raise Irregular
        for _ in range(more):
            yield from range(here - length, here)
        yield from range(here, end)
        here = end
    if there < len(short):
        raise Irregular
