"""A learning rate that kills the units, or moves nothing."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchdoctor.records.common import Observation, Span
from torchdoctor.rules.learning_rate import LearningRate
from torchdoctor.source import settings_files
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.tracing.events import Call, Origin
from torchdoctor.worker.tracing.sites import span_of
from torchdoctor.worker.tracing.tracer import unobserved

FIRST_STEPS, SAMPLED = 4, 512
LOOK_EVERY, LOOKS = 5, 3
ALIVE_AT_FIRST, DEAD = 0.3, 0.05  # shares of a layer's units
LARGE_STEP, TINY_STEP, TINY_RATE = 0.1, 1e-6, 1e-6  # the first two are shares of the weights' norm


@dataclass
class _Steps:
    built: Span | None
    kind: str
    rate: float = 0
    is_scheduled: bool = False
    sizes: list[float] = field(default_factory=list)


class Rates(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._steps: dict[int, _Steps] = {}
        self._before: torch.Tensor | None = None
        self._alive: dict[Any, tuple[Origin, list[float]]] = {}
        self._calls: Counter[Any] = Counter()

    def forward_starting(self, forward: Forward) -> None:
        self._calls.clear()

    def called(self, call: Call, result: Any) -> None:
        forward = self.loop.forward
        if call.name not in ("relu", "relu_") or not call.outermost or not forward or self.loop.step % LOOK_EVERY:
            return
        if (
            forward.use.training
            and forward.use.calls_this_step == 1
            and result.dim() > 1
            and len(result) > 1
            and is_readable(result)
        ):
            self._calls[place := (forward.use, id(call.origin.module), call.origin.site)] += 1
            with unobserved():
                units = (
                    result.movedim(1 if result.dim() > 3 else -1, 0).flatten(1).amax(1) if result.numel() else result
                )
                share = float((units > 0).float().mean())
            self._alive.setdefault((place, self._calls[place]), (call.origin, []))[1].append(share)

    def updating(self, update: Update) -> None:
        self._before = _sample(update.parameters) if update.optimizer and update.step <= FIRST_STEPS else None

    def updated(self, update: Update) -> None:
        if not update.optimizer or not update.parameters:
            return
        groups, built = update.optimizer.param_groups, span_of(self.loop.updates.optimizers.get(update.optimizer))
        steps = self._steps.setdefault(id(update.parameters[0]), _Steps(built, type(update.optimizer).__name__))
        rate = max(float(group.get("lr") or 0) for group in groups)
        steps.is_scheduled |= any("initial_lr" in group for group in groups) or steps.rate not in (0, rate)
        steps.rate = max(steps.rate, rate)
        if (
            self._before is not None
            and (after := _sample(update.parameters)) is not None
            and after.shape == self._before.shape
        ):
            with unobserved():
                steps.sizes.append(float((after - self._before).norm() / self._before.norm().clamp(min=1e-12)))

    def conclusions(self) -> Iterator[Observation]:
        for steps in self._steps.values() if self.loop.values_are_sound else ():
            size = max(steps.sizes, default=0)
            killed = [(origin, shares) for origin, shares in self._alive.values() if _has_died(shares)]
            if killed and size > LARGE_STEP:
                origin, shares = killed[0]
                yield LearningRate(
                    steps.kind, steps.rate, _set_at(steps), size, origin.describe(), shares[0], shares[-1]
                )
            elif (
                len(steps.sizes) == FIRST_STEPS
                and 0 < size < TINY_STEP
                and steps.rate < TINY_RATE
                and not steps.is_scheduled
            ):
                yield LearningRate(steps.kind, steps.rate, _set_at(steps), size)


def _has_died(shares: list[float]) -> bool:
    return len(shares) > LOOKS and shares[0] >= ALIVE_AT_FIRST and max(shares[-LOOKS:]) <= DEAD


def _set_at(steps: _Steps) -> Span | None:
    return settings_files.source_of(steps.built, r"\w*(?:lr|rate)", steps.rate)


def _sample(parameters: list[torch.Tensor]) -> torch.Tensor | None:
    with unobserved():
        plain = (
            p for p in parameters if p.grad is not None and is_readable(p) and p.is_floating_point() and not p.is_sparse
        )
        parts = [parameter.flatten()[:SAMPLED].cpu().double() for parameter in plain]
        return torch.cat(parts) if parts else None
