"""What would make a model fit. Each change is tried by a trace; if none is enough alone, they are combined."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torchdoctor.planning import changes, replay, timing
from torchdoctor.planning.changes import Change, Price, Situation
from torchdoctor.records.allocations import Traced
from torchdoctor.records.plan import Remedy
from torchdoctor.records.scenario import Scenario
from torchdoctor.records.units import format_size

MOST_SHOWN = 6
MOST_GPUS = 64
Trace = Callable[[Sequence[Scenario]], list[Traced | None]]


def search(situation: Situation, trace: Trace) -> tuple[tuple[Remedy, ...], tuple[str, ...]]:
    """Those that fit, the least intrusive first; and in words, those that were not enough."""
    trials, singles = _Trials(situation, trace), changes.possible(situation)
    weights_fit = replay.fixed_bytes(situation.traced.log) <= situation.room
    alone = [[change] for change in singles if weights_fit or not change.activations_only]
    found = [each for each, remedy in zip(alone, trials.of(alone), strict=True) if remedy]
    # A single change that gives up much must not hide a combination that gives up less.
    # Nor must one that changes the method hide adapters, which many would rather have.
    for price in Price:
        if any(_price_of(each) == price or _price_of(each) <= min(price, Price.ROUNDING) for each in found):
            continue
        combination = _cheapest(_strongest([change for change in singles if change.price <= price]), trials)
        if combination and combination not in found:
            found.append(combination)
    found.sort(key=_price_of)
    if all(_price_of(each) > Price.ROUNDING for each in found):
        found = found[: MOST_SHOWN - 1] + _over_cards(situation, singles, trials)
    return tuple(filter(None, trials.of(found[:MOST_SHOWN]))), () if found else tuple(trials.failed)


def _price_of(combination: Sequence[Change]) -> Price:
    return max(change.price for change in combination)


def _strongest(singles: Sequence[Change]) -> list[Change]:
    """The last for each choice. 16-bit weights need no autocast, and adapters no other optimizer."""
    chosen = {change.choice: change for change in singles}
    moot = {"autocast"} if "dtype" in chosen else set()
    moot |= {"optimizer", "offload"} if "lora" in chosen else {"optimizer"} if "offload" in chosen else set()
    return [change for choice, change in chosen.items() if choice not in moot]


def _cheapest(combination: list[Change], trials: "_Trials") -> list[Change] | None:
    """If all of them fit: without each that can be spared, starting with the one whose loss leaves the fastest step."""
    if len(combination) < 2 or not trials.of([combination])[0]:
        return None
    while len(combination) > 2:
        smaller = [[change for change in combination if change is not spared] for spared in reversed(combination)]
        fitting = [(remedy, each) for each, remedy in zip(smaller, trials.of(smaller), strict=True) if remedy]
        if not fitting:
            break
        combination = min(fitting, key=lambda pair: pair[0].time_ratio or 1)[1]
    return combination


def _over_cards(situation: Situation, singles: Sequence[Change], trials: "_Trials") -> list[list[Change]]:
    """From the fewest GPUs that could hold the weights, their gradients and the optimizer's state."""
    scenario = situation.plan.scenario
    if situation.is_script or situation.card.device != "cuda" or situation.room <= 0 or scenario.offload:
        return []
    shards = 1 if scenario.strategy == "ddp" else scenario.gpus
    least = replay.fixed_bytes(situation.traced.log) * shards * 5 // 4 // situation.room + 1
    gpus = max(1 << (least - 1).bit_length(), 2 * shards)
    savings = [change for change in singles if change.choice in ("accumulate", "checkpointing")]
    for count, extra in (gpus, []), (gpus, savings), (2 * gpus, savings):
        if count <= MOST_GPUS and trials.of([combination := [changes.over_cards(situation, count), *extra]])[0]:
            return [combination]
    return []


class _Trials:
    def __init__(self, situation: Situation, trace: Trace) -> None:
        self._situation, self._trace = situation, trace
        self._known: dict[Scenario, Remedy | None] = {}
        self.failed: list[str] = []

    def of(self, combinations: Sequence[Sequence[Change]]) -> list[Remedy | None]:
        """None for one that does not fit."""
        wanted = [self._applied(each) for each in combinations]
        new = {
            scenario: each for scenario, each in zip(wanted, combinations, strict=True) if scenario not in self._known
        }
        for scenario, traced in zip(new, self._trace(list(new)) if new else (), strict=True):
            self._known[scenario] = self._judged(new[scenario], scenario, traced) if traced else None
        return [self._known[scenario] for scenario in wanted]

    def _applied(self, combination: Sequence[Change]) -> Scenario:
        return functools.reduce(
            lambda so_far, change: replace(so_far, **change.settings), combination, self._situation.plan.scenario
        )

    def _judged(self, combination: Sequence[Change], scenario: Scenario, traced: Traced) -> Remedy | None:
        plan, card, title = self._situation.plan, self._situation.card, " + ".join(c.title for c in combination)
        needed = replay.settled(traced.log, card).peak_reserved + card.context
        if not replay.fits(traced.log, card):
            self.failed.append(f"{title} ({format_size(needed)})")
            return None
        title += f", with {format_size(traced.host_bytes)} of RAM" * bool(scenario.offload)
        code = "\n".join(change.code or traced.checkpointing or "" for change in combination)
        before, after, ratio = plan.time, timing.of(traced, card, scenario), None
        if before and after:
            paces = before.samples_per_second, after.samples_per_second
            ratio = paces[0] / paces[1] if paces[0] and paces[1] else after.seconds / before.seconds
        by_formula, saves = (
            scenario.gpus > 1 and scenario.strategy == "ddp",
            plan.memory.needed - needed if plan.memory else 0,
        )
        return Remedy(title, scenario.flags(plan.scenario), code, needed, by_formula, saves, ratio)
