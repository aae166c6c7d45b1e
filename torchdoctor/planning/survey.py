"""`--gpu all`: a plan for each known card, from a few traces for each kind of card."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torchdoctor.planning import batches, cards, judgement, replay, timing
from torchdoctor.records.allocations import Assumption, Traced
from torchdoctor.records.plan import Plan
from torchdoctor.records.scenario import Card

_ESTIMATED = Assumption("the largest batch is drawn out from two traces: name the card to have it confirmed")


def kinds(devices: Sequence[str]) -> list[list[Card]]:
    """Cards that take the same kernels and workspaces."""

    def kind(card: Card) -> tuple[str, int]:
        return card.device, min(card.capability[0], 9)

    known = sorted((card for card in cards.CARDS if card.device in devices), key=kind)
    return [list(group) for _, group in itertools.groupby(known, kind)]


def in_order(plans: Sequence[Plan]) -> list[Plan]:
    return sorted(plans, key=lambda plan: cards.CARDS.index(plan.budget) if plan.budget else 0)


def plans_for(group: Sequence[Card], plan: Plan, traced: Traced, doubled: Traced | None) -> Iterator[Plan]:
    """`plan` has been judged against a card of this kind with room for anything."""
    assert plan.memory
    needed = _needed_by_batch(traced, doubled)
    for card in group:
        room, memory = card.memory - card.context, plan.memory
        fits = memory.reserved <= room or (memory.allocated <= room and replay.fits(traced.log, card))
        batch = needed and _largest(needed, room, traced.most_samples or batches.LIMIT)
        if batch is not None and traced.batch:  # the replay knows best
            batch = max(batch, traced.batch) if fits else min(batch, traced.batch - 1)
        yield replace(
            plan,
            budget=card,
            memory=replace(
                memory,
                reserved=min(memory.reserved, room) if fits else memory.reserved,
                breakdown=replace(memory.breakdown, context=card.context),
            ),
            fits=None if fits and plan.fits is None else fits,
            short_by=None if fits else memory.reserved - room,
            max_batch=batch,
            time=plan.time and timing.of(traced, card, plan.scenario),
            assumptions=(
                *(each for each in plan.assumptions if each != judgement.of_context(memory.breakdown.context)),
                _ESTIMATED,
            ),
        )


def _needed_by_batch(traced: Traced, doubled: Traced | None) -> Callable[[int], int] | None:
    if not (traced.batch and doubled and doubled.log.events == traced.log.events):
        return None
    return functools.cache(
        lambda size: (
            replay.replay(
                batches.stretched(traced.log, doubled.log, size / (traced.batch or 1) - 1), traced.device
            ).peak_reserved
        )
    )


def _largest(needed: Callable[[int], int], room: int, limit: int) -> int:
    """Along a straight line between powers of two, which every card can share."""
    size = 1
    while needed(size) <= room:
        if size >= limit:
            return limit
        size *= 2
    low = size // 2
    return low and min(low + low * (room - needed(low)) // (needed(size) - needed(low)), limit)
