"""Gradients are to be clipped once they are complete and unscaled, and before the step."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.rules.misplaced_clipping import MisplacedClipping
from torchdoctor.worker import compat, patches
from torchdoctor.worker.script.loop import Backward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.values import has_gradient, is_readable
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Origin
from torchdoctor.worker.tracing.sites import Site, span_of
from torchdoctor.worker.tracing.storages import facts

MIN_STEPS = 2


@dataclass
class _Clip:
    site: Site | None
    parameters: set[int]
    fault: str | None
    limit: float
    scale: float | None


class Clipping(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._fresh: dict[int, Origin | None] = {}  # parameters whose gradients no step has applied, and their writers
        self._waiting: list[_Clip] = []
        self._faults: Counter[tuple[Site | None, str]] = Counter()
        self._details: dict[Site | None, MisplacedClipping] = {}
        self._sound: set[Site | None] = set()
        for owner in nn.utils, nn.utils.clip_grad:
            patches.around(owner, "clip_grad_norm_", "clip_grad_value_")(self._clip)

    def _clip(self, real: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        limit = next(iter(args), kwargs.get("max_norm", kwargs.get("clip_value", 0)))
        if self in self.loop.watchers and math.isfinite(limit := float(limit)) and len(self._waiting) < 1000:
            with compat.functions_off():
                fault = self._fault_of(listed, limit) if all(map(is_readable, listed)) else None
            self._waiting.append(_Clip(sites.here(), set(map(id, listed)), fault, limit, self.loop.loss_scale))
        return real(listed, *args, **kwargs)

    def _fault_of(self, parameters: list[torch.Tensor], limit: float) -> str | None:
        fresh = [parameter for parameter in parameters if id(parameter) in self._fresh and parameter.grad is not None]
        if not fresh:
            return "empty" if not parameters else "after" if any(map(has_gradient, parameters)) else "before"
        scale, scaler = self.loop.loss_scale or 1, self.loop.scaler
        is_untouched = all(facts(parameter.grad).origin is self._fresh[id(parameter)] for parameter in fresh)
        return (
            "scaled" if scale > 100 * limit and scale > 1 and is_untouched and not compat.has_unscaled(scaler) else None
        )

    def backward_starting(self, backward: Backward) -> None:
        adding = (
            {
                id(leaf)
                for leaf in backward.leaves
                if backward.accumulates and id(leaf) in self._fresh and has_gradient(leaf)
            }
            if self._waiting
            else set()
        )
        for clip in self._waiting:
            if clip.fault is None and adding & clip.parameters:
                clip.fault = "early"

    def backward_done(self, backward: Backward) -> None:
        if backward.accumulates:
            self._fresh.update((id(leaf), facts(leaf.grad).origin) for leaf in backward.leaves if leaf.grad is not None)

    def updated(self, update: Update) -> None:
        stepped = set(map(id, update.parameters))
        mine = [clip for clip in self._waiting if clip.parameters & stepped or not clip.parameters]
        self._waiting = [clip for clip in self._waiting if clip not in mine]
        is_clipped = any(clip.fault is None for clip in mine)
        for clip in mine:
            if clip.fault in ("early", "scaled") or (clip.fault and not is_clipped):
                self._faults[clip.site, clip.fault] += 1
                self._details[clip.site] = MisplacedClipping(
                    "", span_of(clip.site), span_of(update.site), clip.limit, clip.scale
                )
            elif all(other.fault is None for other in mine):
                self._sound.add(clip.site)
        self._fresh = {key: writer for key, writer in self._fresh.items() if key not in stepped}

    def skipped(self, update: Update, scale: float) -> None:
        self.updated(update)

    def conclusions(self) -> Iterator[Observation]:
        for (site, fault), steps in self._faults.most_common():
            if steps >= MIN_STEPS and (site not in self._sound or fault == "early"):
                yield replace(self._details[site], how=fault)
