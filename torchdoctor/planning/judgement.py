"""One trace against one budget. `check`, `run` and `memplan` all get their verdict here."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import get_args

import psutil

from torchdoctor.planning import attribution, cards, replay, timing
from torchdoctor.records.allocations import Assumption, Confidence, Traced
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.plan import Host, Plan, StepTime
from torchdoctor.records.reasons import Reason
from torchdoctor.records.scenario import Card
from torchdoctor.records.units import MIB, format_size

SMALLEST_CARDS = 4
GROWING_STEPS = 3


def of(plan: Plan, traced: Traced) -> Plan:
    """Fill in a plan that has its target and budget."""
    log, card = traced.log, plan.budget
    bounded = replay.replay_on(log, card) if card else None
    played = bounded if bounded and bounded.refused is None else replay.replay(log, traced.device)
    context = (card or cards.of_size(played.peak_reserved, traced.device)).context
    time = None if unknown_part(traced) else timing.of(traced, card, plan.scenario)
    assumptions = (*_of_the_trace(traced), *_of_the_model(plan, traced, context), *_of_the_time(plan, time))
    plan = replace(
        plan,
        memory=replace(attribution.memory_of(log, played, context), device=traced.device),
        reason=unknown_part(traced),
        time=time,
        inputs=traced.inputs,
        batch=traced.batch,
        parameters=traced.parameters,
        parameter_bytes=traced.parameter_bytes,
        host=Host(played.peak_allocated if plan.device == "cpu" else traced.host_bytes, psutil.virtual_memory().total),
        assumptions=assumptions,
        confidence=max((each.confidence for each in assumptions), key=get_args(Confidence).index, default="high"),
    )
    if card is None or bounded is None:
        return plan if plan.reason else replace(plan, cards=_smallest_cards(traced, played))
    if bounded.refused is None:
        return replace(plan, fits=None if plan.reason else True)
    runs_out = attribution.request_at(log, bounded.refused)
    return replace(plan, fits=False, short_by=replay.shortfall(log, card, played), runs_out=runs_out)


def of_evidence(evidence: Evidence) -> Plan | None:
    """For `check` and `run`. None where no step was traced."""
    if (traced := evidence.first(Traced)) is None:
        return None
    card, size = evidence.options.card, evidence.options.budget
    return _remembered(traced, card or (cards.of_size(size, traced.device) if size else None))


@functools.lru_cache(maxsize=1)  # the rules ask once for each device, and the summary again
def _remembered(traced: Traced, card: Card | None) -> Plan:
    return of(Plan("", None, traced.device, budget=card), traced)


def unknown_part(traced: Traced) -> Reason | None:
    return next(
        (Reason("no-plan", detail=each.text, cause=each.cause) for each in _of_the_trace(traced) if each.open_ended),
        None,
    )


def _of_the_trace(traced: Traced) -> Iterator[Assumption]:
    if traced.stopped:
        yield Assumption("the trace stopped early", "low", open_ended=True, cause=traced.stopped)
    yield from traced.assumptions
    yield from _growth(traced)


def _growth(traced: Traced) -> Iterator[Assumption]:
    """A loop that holds more after every step has no peak. Batches that only happen to get longer add no tensors."""
    log = traced.log
    starts = [phase.start for before, phase in itertools.pairwise(log.phases) if phase.step > before.step]
    if len(starts) <= GROWING_STEPS:
        return
    held = [0, *replay.replay(log, "cpu").allocated]
    steps = list(itertools.pairwise(starts[-GROWING_STEPS - 1 :]))
    rises = [held[end] - held[start] for start, end in steps]
    added = [sum((event > 0) - (event < 0) for event in log.events[start:end]) for start, end in steps]
    if min(rises) > max(MIB // 16, max(held) // 10_000) and (min(added) > 0 or len(set(rises)) == 1):
        grows = f"memory grows by {format_size(min(rises))} with each step: `torchdoctor run` finds what holds it"
        yield Assumption(grows, "low", open_ended=True)


def _of_the_model(plan: Plan, traced: Traced, context: int) -> Iterator[Assumption]:
    context_length = (traced.length or 0) + (plan.scenario.generate or 0)
    if traced.most_positions and context_length > traced.most_positions:
        yield Assumption(
            f"a context of {context_length:,} is past the {traced.most_positions:,} positions of its configuration",
            "low",
        )
    if any(given.source == "guess" for given in plan.given):
        yield Assumption("sizes were guessed, so this is not your own step: give --init and --input", "low")
    if traced.device == "cpu":
        yield Assumption("tensors only: Python, torch itself and the BLAS library's buffers come on top")
    elif traced.device == "mps":
        yield Assumption("simulated: Metal's allocator and kernels are not modelled, nor compared with a Mac", "low")
    else:
        major, minor = (plan.budget or cards.of_size(0, "cuda")).capability
        allocator = "`expandable_segments`" if traced.log.expandable else "the allocator's default settings"
        yield Assumption(f"simulated: eager mode, compute capability {major}.{minor}, {allocator}")
        yield of_context(context)


def of_context(size: int) -> Assumption:
    return Assumption(f"the CUDA context takes about {size // MIB} MiB, and nothing else uses the card")


def _of_the_time(plan: Plan, time: StepTime | None) -> Iterator[Assumption]:
    if time:
        left_out = "loading the data" + " and the traffic between cards" * (plan.scenario.gpus > 1)
        yield Assumption(f"the time is an estimate that leaves out {left_out}: {timing.ERROR}")


def _smallest_cards(traced: Traced, played: replay.Replay) -> tuple[Card, ...]:
    def fits(card: Card) -> bool:
        room = card.memory - card.context
        if card.device != traced.device or (traced.uses_bfloat16 and card.capability < (8, 0)):
            return False
        return played.peak_reserved <= room or (played.peak_allocated <= room and replay.fits(traced.log, card))

    return tuple(itertools.islice(filter(fits, cards.CARDS), SMALLEST_CARDS))
