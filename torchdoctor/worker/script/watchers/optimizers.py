"""Parameters that get gradients and that nothing updates, and optimizers whose steps change nothing."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation, Span, Weight
from torchdoctor.records.loop import IdleOptimizer, IdleReason, Unoptimised
from torchdoctor.worker.analyses.graphs import leaves_of
from torchdoctor.worker.script.loop import Backward, Loop, Watcher
from torchdoctor.worker.script.updates import Update, parameters_of
from torchdoctor.worker.script.values import checksum, has_gradient, is_readable
from torchdoctor.worker.script.watchers.gradients import Gradients
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.events import Call, Op, Origin
from torchdoctor.worker.tracing.storages import facts

MIN_STEPS = 2
MIN_BACKWARDS = 3
WARM_UP_STEPS = 50  # a schedule may start at a rate of zero, but does not stay there


@dataclass
class _Record:
    """One optimizer's history."""

    kind: str
    built: sites.Site | None
    parameters: list[int]
    newest: int  # the last storage that existed when it was built
    stepped: sites.Site | None = None
    steps: int = 0
    is_effective: bool = False
    before: list[int] = field(default_factory=list)
    had_gradient: bool = False
    reason: IdleReason = "unreached"
    cause: sites.Site | None = None
    is_scheduled: bool = False
    backwards: int = 0  # that reached it
    fresh_starts: int = 0  # of those, how many found its gradients cleared


@dataclass
class _Orphan:
    parameter: weakref.ref[torch.Tensor]
    stamp: tuple[int, Origin | None]
    seen: Unoptimised  # of this one alone
    steps: int = 0


class Optimizers(Watcher):
    def __init__(self, loop: Loop, gradients: Gradients) -> None:
        super().__init__(loop)
        self._gradients = gradients
        self._records: dict[int, _Record] = {}  # by first parameter, so one that is rebuilt every step has one
        self._leaves: dict[int, weakref.ref[torch.Tensor]] = {}  # reached since the last update
        self._fed: set[int] = set()
        self._settled: set[int] = set()  # something updates these, or another rule speaks for them
        self._orphans: dict[int, _Orphan] = {}
        self._cleared_at: sites.Site | None = None  # since the last backward
        self._backward_at: Counter[sites.Site | None] = Counter()

    def _record_of(self, optimizer: Any) -> _Record:
        parameters = parameters_of(optimizer)
        key = id(parameters[0]) if parameters else 0
        if key not in self._records:
            newest = max((facts(p).number for p in parameters if is_readable(p)), default=0)
            built = self.loop.updates.optimizers.get(optimizer)
            self._records[key] = _Record(type(optimizer).__name__, built, [], newest)
        self._records[key].parameters = list(map(id, parameters))
        return self._records[key]

    def calling(self, call: Call) -> None:
        if call.name == "grad=":
            self._cleared_at = call.origin.site

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.name in ("zero_", "_foreach_zero_") and op.origin:
            self._cleared_at = op.origin.site

    def backward_starting(self, backward: Backward) -> None:
        if not backward.accumulates:
            return
        leaves = {id(leaf): leaf for leaf in backward.leaves}
        self._fed.update(leaves)
        self._leaves.update((key, weakref.ref(leaf)) for key, leaf in leaves.items())
        self._backward_at[backward.site] += 1
        for record in map(self._record_of, list(self.loop.updates.optimizers)):
            self._settled.update(record.parameters)
            if not record.steps and (reached := [leaves[key] for key in record.parameters if key in leaves]):
                record.backwards += 1
                record.fresh_starts += not any(map(has_gradient, reached))

    def backward_done(self, backward: Backward) -> None:
        self._cleared_at = None

    def updating(self, update: Update) -> None:
        if update.optimizer and not (record := self._record_of(update.optimizer)).is_effective:
            record.before, record.had_gradient = checksum(update.parameters), any(map(has_gradient, update.parameters))

    def skipped(self, update: Update, scale: float) -> None:
        self._record_of(update.optimizer).is_effective = True

    def updated(self, update: Update) -> None:
        record = self._record_of(update.optimizer) if update.optimizer else None
        if record:
            record.steps, record.stepped = record.steps + 1, update.site
            self._settled.update(record.parameters)
            if not record.is_effective:
                self._judge_step(record, update)
        self._find_orphans(record, update)
        self._leaves = {key: leaf for key, leaf in self._leaves.items() if record and key not in record.parameters}

    def _judge_step(self, record: _Record, update: Update) -> None:
        assert update.optimizer
        groups, parameters = update.optimizer.param_groups, update.parameters
        has_changed = checksum(parameters) != record.before
        if record.had_gradient or any(map(has_gradient, parameters)):
            record.is_effective = has_changed or not all(map(is_readable, parameters))
            record.reason = "zero-rate" if all(group.get("lr") == 0 for group in groups) else "rounded"
            record.is_scheduled = any(group.get("initial_lr") for group in groups)
        elif has_changed and all(parameter.grad is None for parameter in parameters):
            record.is_effective = True  # it needs no gradient, or clears them itself
        elif any(key in self._leaves for key in record.parameters):
            record.reason, record.cause = "cleared", self._cleared_at
            record.is_effective = self._cleared_at is None  # a gradient that is zero by itself has a rule of its own
        elif not any(parameter.requires_grad for parameter in parameters):
            record.reason = "frozen"
        elif record.reason != "cleared":
            record.reason = "unreached" if self.loop.backwards else "no-backward"

    def _find_orphans(self, record: _Record | None, update: Update) -> None:
        waiting = {
            key: leaf for key, ref in self._leaves.items() if key not in self._settled and (leaf := ref()) is not None
        }
        new = {
            key: leaf for key, leaf in waiting.items() if key not in self._orphans and isinstance(leaf, nn.Parameter)
        }
        if new:
            self._adopt(new, record, sites.span_of(record.built if record else update.site))
        for key, leaf in waiting.items():
            if orphan := self._orphans.get(key):
                orphan.steps += 1
                if orphan.parameter() is not leaf or _stamp(leaf) != orphan.stamp:
                    self._settled.add(key)

    def _adopt(self, leaves: dict[int, torch.Tensor], record: _Record | None, updater: Span | None) -> None:
        models = self.loop.models
        homes = {id(p): (model, name) for model, name, p in models.named_parameters() if id(p) in leaves}
        for model in models.all():
            for held in holdings.holdings(model):  # the rules for what is unregistered have these
                if isinstance(held.value, nn.Module):
                    self._settled.update(map(id, held.value.parameters()))
                elif len(sources := leaves_of([held.value])) == 1:  # a parameter or its copy, and no kept loss
                    self._settled.update({id(sources[0])} - homes.keys())
        for key, leaf in leaves.items():
            built_later = bool(record and facts(leaf).number > record.newest and self._holds_others(record))
            weights = (layers.weight(*homes[key]),) if key in homes else models.weights([leaf])
            seen = Unoptimised(weights, updater, built_later)
            if key in homes:
                model, name = homes[key]
                owner, built = layers.owner_of(model, name), layers.construction_of(model)
                if layers.construction_of(owner).in_forward:
                    continue
                is_copy = any(other is not model and layers.construction_of(other) is built for other in models.all())
                seen = replace(
                    seen, are_loaded=layers.is_loaded(model, name), in_eval_mode=not owner.training, are_copies=is_copy
                )
            self._orphans[key] = _Orphan(weakref.ref(leaf), _stamp(leaf), seen)

    def _holds_others(self, record: _Record) -> bool:
        """Parameters of no model that has run: those of a layer or a model that has since been replaced."""
        current = {id(parameter) for _, _, parameter in self.loop.models.named_parameters()}
        return any(key not in current and key not in self._fed for key in record.parameters)

    def conclusions(self) -> Iterator[Observation]:
        records = list(self._records.values())
        orphans = [o for key, o in self._orphans.items() if key not in self._settled and o.steps >= MIN_STEPS]
        misdirected = any(r.steps and not r.is_effective and r.reason == "unreached" for r in records)
        alike: dict[Unoptimised, list[Weight]] = defaultdict(list)
        for orphan in orphans:
            alike[replace(orphan.seen, weights=(), holds_others=misdirected)] += orphan.seen.weights
        yield from (replace(seen, weights=tuple(weights)) for seen, weights in alike.items())
        for record in records if self.loop.values_are_sound else ():
            built, stepped = sites.span_of(record.built), sites.span_of(record.stepped)
            if self._is_forgotten(record):
                backward = sites.span_of(self._backward_at.most_common(1)[0][0])
                yield IdleOptimizer(record.kind, "never-stepped", record.backwards, built, None, backward)
            elif self._is_idle(record) and not (record.reason == "unreached" and orphans):
                cause = sites.span_of(record.cause) if record.reason == "cleared" else None
                yield IdleOptimizer(record.kind, record.reason, record.steps, built, stepped, cause)

    def _is_forgotten(self, record: _Record) -> bool:
        """With other optimizers at work, one may be waiting for its phase: that is given longer."""
        if record.steps or record.is_effective or record.backwards < MIN_BACKWARDS:
            return False
        mine = set(record.parameters)
        if any(other.steps and not mine.isdisjoint(other.parameters) for other in self._records.values()):
            return False
        return self.loop.ended or record.fresh_starts >= (WARM_UP_STEPS if self.loop.step else MIN_BACKWARDS)

    def _is_idle(self, record: _Record) -> bool:
        if record.is_effective or record.steps < MIN_STEPS or self._gradients.is_cut(record.parameters):
            return False
        others_work = any(other.is_effective for other in self._records.values())
        if record.reason in ("frozen", "unreached") and others_work and not self.loop.ended:
            return False  # its phase may be still to come
        is_warming_up = record.reason in ("zero-rate", "rounded") and record.is_scheduled
        return not is_warming_up or record.steps >= WARM_UP_STEPS


def _stamp(parameter: torch.Tensor) -> tuple[int, Origin | None]:
    """Changes when anything writes to it, or replaces its data."""
    return facts(parameter).number, facts(parameter).origin
