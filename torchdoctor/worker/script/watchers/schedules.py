"""Whether each scheduler is stepped, and at a rate that fits what it was sized for. It is played to the planned end."""

import itertools
import math
import warnings
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.progress import Remark
from torchdoctor.records.proofs import Proved
from torchdoctor.rules.idle_scheduler import IdleScheduler
from torchdoctor.rules.schedule_rate import ScheduleRate
from torchdoctor.source import mentions
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.script import plans, scopes
from torchdoctor.worker.script.loop import Backward, Loop, Watcher
from torchdoctor.worker.script.updates import Update, parameters_of
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.sites import Site, span_of

MAX_PLAYED = 20_000
MIN_UPDATES, MIN_PER_EPOCH = 8, 4
SPENT = 1e-3  # of the highest rate
_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # a new optimizer may take an old `id`
_counter = itertools.count()


@dataclass
class _Schedule:
    kind: str
    built: Span | None
    key: int
    parameters: set[int]
    name: str | None
    start: Any  # a copy, from before its first step
    outside: list[plans.Round]  # the loops around its construction, such as over folds
    position: int
    first_update: int
    calls: int = 0
    updates_then: tuple[int, int] = 0, 0  # at its last step: its own optimizer's, and all
    is_left_behind: bool = False
    stepped: Span | None = None
    rounds: list[plans.Round] = field(default_factory=list)


def _position(scheduler: Any) -> int:
    inner = compat.inner_schedulers(scheduler)
    return int(getattr(scheduler, "last_epoch", _position(inner[0]) if inner else 0))


class Schedules(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._schedules: dict[Span | None, _Schedule] = {}
        self._known: weakref.WeakKeyDictionary[Any, _Schedule] = weakref.WeakKeyDictionary()
        self._outside: weakref.WeakKeyDictionary[Any, list[plans.Round]] = weakref.WeakKeyDictionary()
        self._updates: Counter[int] = Counter()  # by optimizer
        self._stepping: dict[int, tuple[set[int], Span | None]] = {}
        self._rounds: dict[int, list[plans.Round]] = {}
        self._by_trainer: tuple[int, int] | None = None
        self._backwards: Counter[Site | None] = Counter()
        self._depth = 0
        for kind in {
            each for each in vars(torch.optim.lr_scheduler).values() if isinstance(each, type) and "step" in vars(each)
        }:
            if issubclass(kind, compat.SCHEDULERS):
                patches.around(kind, "step")(self._step)
        for kind in compat.SCHEDULERS:
            patches.around(kind, "__init__")(self._build)

    def _build(self, real: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        self._depth += 1  # a constructor takes the first step
        try:
            real(scheduler, *args, **kwargs)
        finally:
            self._depth -= 1
        self._outside[scheduler] = plans.rounds()

    def _step(self, real: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._depth and (schedule := self._known.get(scheduler)):
            if not schedule.calls:
                schedule.stepped, schedule.rounds = span_of(sites.here()), plans.rounds()
            schedule.calls += 1
            (own, every), schedule.updates_then = (
                schedule.updates_then,
                (self._updates[schedule.key], self._updates.total()),
            )
            if every < schedule.updates_then[1]:
                schedule.is_left_behind = own == schedule.updates_then[0]
            if any(each is not None for each in (*args, *kwargs.values())):
                schedule.start = None  # it is told its place, or follows a metric
        self._depth += 1
        try:
            return real(scheduler, *args, **kwargs)
        finally:
            self._depth -= 1

    def backward_starting(self, backward: Backward) -> None:
        self._backwards[backward.site] += backward.accumulates
        self._adopt()

    def _adopt(self) -> None:
        schedulers = list(self.loop.schedulers)
        inner = {id(each) for scheduler in schedulers for each in compat.inner_schedulers(scheduler)}
        for scheduler in schedulers:
            if scheduler not in self._known and id(scheduler) not in inner and len(self._schedules) < 8:
                optimizer, built, start = (
                    _innermost(scheduler.optimizer),
                    span_of(self.loop.schedulers[scheduler]),
                    None,
                )
                with channel.tolerating():
                    start = compat.playable(scheduler)
                self._known[scheduler] = self._schedules[built] = _Schedule(
                    type(scheduler).__name__,
                    built,
                    _key(optimizer),
                    set(map(id, parameters_of(optimizer))),
                    scopes.name_of(scheduler),
                    start,
                    self._outside.get(scheduler, []),
                    _position(scheduler),
                    self._updates[_key(optimizer)],
                )

    def updated(self, update: Update) -> None:
        if update.optimizer and self._known:
            key = _key(update.optimizer)
            self._updates[key] += 1
            if key not in self._rounds:
                self._rounds[key], self._by_trainer = plans.rounds(), plans.of_trainer()
                self._stepping[key] = (
                    set(map(id, update.parameters)),
                    span_of(self.loop.updates.optimizers.get(update.optimizer)),
                )
            for scheduler, schedule in list(self._known.items()):
                if not schedule.calls and _position(scheduler) != schedule.position:
                    schedule.calls, schedule.start = 1, None  # through a `step` of the script's own

    def skipped(self, update: Update, scale: float) -> None:
        self.updated(update)

    def afterwards(self) -> Iterator[Observation]:
        found = [seen for schedule in self._schedules.values() for seen in self._judge(schedule)]
        yield from (
            seen
            for seen in found
            if not isinstance(seen, Proved) or len(found) == found.count(seen) == len(self._schedules)
        )

    def _judge(self, schedule: _Schedule) -> Iterator[Observation]:
        updates = self._updates[schedule.key] - schedule.first_update
        others = [
            (key, *each)
            for key, each in self._stepping.items()
            if key != schedule.key and self._updates[key] >= MIN_UPDATES
        ]
        scheduled = {each.key for each in self._schedules.values()}
        twins = [each for each in self._schedules.values() if (each.key, each.kind) == (schedule.key, schedule.kind)]
        for key, parameters, built in others:
            is_replaced = (not updates or schedule.is_left_behind) and parameters & schedule.parameters
            if key not in scheduled and (is_replaced or (schedule is twins[-1] and len(twins) > 1 and schedule.calls)):
                yield IdleScheduler(schedule.kind, schedule.built, self._updates[key], other=built)
                return
        if updates < MIN_UPDATES:
            return
        if not schedule.calls:
            if self.loop.ended or self._is_never_read(schedule):  # otherwise its turn may be in a later epoch
                yield IdleScheduler(
                    schedule.kind,
                    schedule.built,
                    updates,
                    may_be_stepped=mentions.calls_step_on(self.loop.models.files, schedule.name),
                )
        elif schedule.start and (plan := self._plan(schedule, updates)):
            yield _verdict(schedule, *plan)

    def _is_never_read(self, schedule: _Schedule) -> bool:
        name, built = schedule.name.rpartition(".")[2] if schedule.name else None, schedule.built
        return built is not None and mentions.is_never_read(built, name, {*self.loop.models.files, built.file})

    def _plan(self, schedule: _Schedule, updates: int) -> tuple[int, int, int] | None:
        """The epochs, the updates and the scheduler's steps of the whole run."""
        rate, outside = schedule.calls / updates, {each.at for each in schedule.outside}
        rate = round(rate) if rate > 0.8 else rate
        if self._by_trainer:
            epochs, planned = self._by_trainer
            return epochs, planned, round(rate * planned) if rate >= 1 else epochs
        around, mine = (
            [each for each in some if each.at not in outside] for some in (self._rounds[schedule.key], schedule.rounds)
        )
        if not (batches := plans.product(around)):
            return None
        planned = round(batches / max(round(max(self._backwards.values()) / self._updates[schedule.key]), 1))
        epochs = plans.product(around[:-1]) or 0
        if [each.at for each in mine] == [each.at for each in around[:-1]]:
            return epochs, planned, epochs
        return epochs, planned, round(rate * planned)


def _innermost(optimizer: Any) -> Any:
    """Trainers wrap them."""
    while isinstance(
        inner := vars(optimizer).get("optimizer", vars(optimizer).get("_optimizer")), torch.optim.Optimizer
    ):
        optimizer = inner
    return optimizer


def _key(optimizer: Any) -> int:
    return _numbers.setdefault(_innermost(optimizer), next(_counter))


def _played(schedule: _Schedule, steps: int) -> list[float]:
    """The highest group's rate at each step, as far as the scheduler will go."""
    rates: list[float] = []
    with channel.tolerating(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(min(steps, MAX_PLAYED)):
            rates.append(max(float(group["lr"]) for group in schedule.start.optimizer.param_groups))
            schedule.start.step()
    return rates


def _verdict(schedule: _Schedule, epochs: int, updates: int, calls: int) -> Observation:
    stated = [getattr(schedule.start, name, None) for name in ("total_steps", "T_max", "total_iters")]
    is_per_epoch, wanted = calls == epochs and updates >= MIN_PER_EPOCH * epochs, 2 * max(calls, updates) + 2
    rates = _played(schedule, wanted)
    if not rates or not (peak := max(rates)):
        return Remark("its schedule could not be played")
    changes = [step for step in range(1, len(rates)) if rates[step] != rates[step - 1]]
    top = next(step for step, rate in enumerate(rates) if math.isclose(rate, peak, rel_tol=1e-6))
    spent = next((step for step in range(top, len(rates)) if rates[step] < SPENT * peak), None)
    is_settled = bool(changes) and changes[-1] < len(rates) / 2 + 2 and rates[-1] < peak
    length = next(filter(None, stated), None) or spent or (changes[-1] if is_settled else None)
    found = ScheduleRate(
        schedule.kind,
        "",
        schedule.built,
        schedule.stepped,
        length or top,
        calls,
        epochs,
        updates,
        rates[min(calls, len(rates)) - 1] / peak,
    )
    if is_per_epoch:
        is_in_warm_up = top >= max(5 * epochs, 20) and found.last_share < 0.5 and top < len(rates) - 1
        if is_in_warm_up or (length and length >= 3 * epochs and 0.7 * updates <= length <= 1.3 * updates):
            return replace(found, how="warm-up" if is_in_warm_up else "slow")
    elif calls >= 2 * updates and length and 0.7 * updates <= length <= 1.3 * updates:
        return replace(found, how="accumulation")
    elif calls >= MIN_PER_EPOCH * epochs > MIN_PER_EPOCH and length and rates[-1] != peak:
        stays_spent = (
            spent
            and spent <= calls / 4
            and max(rates[spent:]) < SPENT * peak
            and rates[min(epochs, len(rates) - 1)] > SPENT * peak
        )
        if (length <= epochs + 1 and (spent or is_settled or stated[1])) or (stays_spent and not any(stated)):
            return replace(found, how="fast")
    if stated[0] and calls > stated[0] + 1 and not is_per_epoch:
        return replace(found, how="overrun")
    return Proved("schedule-fits")
