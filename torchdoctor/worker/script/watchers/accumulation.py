"""What goes into each step: gradients that are thrown away or not averaged, and those of validation data."""

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from torchdoctor.records.common import Observation
from torchdoctor.rules.accumulation_error import Accumulation
from torchdoctor.rules.step_in_evaluation import StepInEvaluation
from torchdoctor.worker.script.feeds import Feed
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.uses import Use
from torchdoctor.worker.script.values import has_gradient
from torchdoctor.worker.script.watchers.streams import Streams
from torchdoctor.worker.tracing.events import Call, Op, Origin, is_loss
from torchdoctor.worker.tracing.sites import Site, span_of
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import tracer

MIN_STEPS = 3


@dataclass
class _Window:
    """The backward calls from one line since the last update."""

    leaf: weakref.ref[torch.Tensor]
    moved: Origin | None  # what last wrote it
    calls: int = 0
    cleared_at: Site | None = None
    is_a_plain_mean: bool = True
    writer: Origin | None = None
    uses: set[Use] = field(default_factory=set)


class Accumulations(Watcher):
    def __init__(self, loop: Loop, streams: Streams) -> None:
        super().__init__(loop)
        self._streams = streams
        self._windows: dict[tuple[Site | None, int, int], _Window] = {}  # one helper may serve several losses
        self._latest: _Window | None = None
        self._means: weakref.WeakKeyDictionary[Facts, bool] = weakref.WeakKeyDictionary()
        self._cleared_at: Site | None = None
        self._found: Counter[Observation] = Counter()
        self._trained_on: set[Feed | None] = set()
        self._predicted: Use | None = None  # in eval mode, since the last backward

    def calling(self, call: Call) -> None:
        if call.name == "grad=":
            self._cleared_at = call.origin.site

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.name in ("zero_", "_foreach_zero_") and op.origin and not op.origin.in_forward:
            self._cleared_at = op.origin.site

    def called(self, call: Call, result: Any) -> None:
        if call.outermost and is_loss(call) and isinstance(result, torch.Tensor) and result.requires_grad:
            scores = call.tensors()[0]
            self._means[facts(result)] = (
                call.kwargs.get("reduction", "mean") == "mean" and scores.dim() > 0 and len(scores) > 1
            )

    def forward_done(self, forward: Forward, output: Any) -> None:
        self._predicted = None if forward.use.training else forward.use

    def backward_starting(self, backward: Backward) -> None:
        self._predicted = self._latest = None
        owned = self.loop.updates.owned()
        if (
            not backward.accumulates
            or tracer.running.optimizer
            or (leaf := next((each for each in backward.leaves if id(each) in owned), None)) is None
        ):
            return
        is_cleared = self._cleared_at is not None and not any(map(has_gradient, backward.leaves))
        key = backward.site, id(leaf), len(backward.leaves)
        for other_key, other in list(self._windows.items()):
            # Such gradients were for another model, for an attack on the input, or for a step to and fro.
            if other.leaf() is leaf and is_cleared and (other_key != key or facts(leaf).origin is not other.moved):
                del self._windows[other_key]
        window = self._latest = self._windows.setdefault(key, _Window(weakref.ref(leaf), facts(leaf).origin))
        if window.calls and window.leaf() is leaf and is_cleared:
            window.cleared_at = self._cleared_at
        root = facts(backward.roots[0])
        window.is_a_plain_mean &= self._means.get(root, False) and root.origin is root.made
        window.calls += 1
        window.uses.update(backward.uses)

    def backward_done(self, backward: Backward) -> None:
        self._cleared_at = None
        if (window := self._latest) and (leaf := window.leaf()) is not None and leaf.grad is not None:
            window.writer = facts(leaf.grad).origin

    def updating(self, update: Update) -> None:
        stepped, at = set(map(id, update.parameters)), span_of(update.site)
        mine = {key: window for key, window in self._windows.items() if id(window.leaf()) in stepped}
        self._windows = {key: window for key, window in self._windows.items() if key not in mine}
        for (site, _, _), window in mine.items():
            leaf, kind = window.leaf(), type(update.optimizer).__name__
            is_untouched = leaf is not None and leaf.grad is not None and facts(leaf.grad).origin is window.writer
            if window.cleared_at and window.calls > 1:
                self._found[Accumulation("cleared", span_of(window.cleared_at), span_of(site), window.calls, kind)] += 1
            elif window.calls > 1 and window.is_a_plain_mean and is_untouched and len(window.uses) == 1:
                self._found[Accumulation("summed", span_of(site), at, window.calls, kind)] += 1
        self._judge_mode(update, [use for window in mine.values() for use in window.uses if use.with_grad])

    def _judge_mode(self, update: Update, uses: list[Use]) -> None:
        feed, at = self._streams.latest_feed, span_of(update.site)
        if any(use.training for use in uses):
            self._trained_on.add(feed)
        elif not self._trained_on or not update.optimizer or isinstance(update.optimizer, torch.optim.LBFGS):
            return
        elif uses and feed and feed not in self._trained_on and None not in self._trained_on:
            self._found[StepInEvaluation(at, span_of(uses[0].site), feed.at, has_backward=True)] += 1
        elif (
            not uses
            and self._predicted
            and self._predicted.scored
            and any(p.grad is not None for p in update.parameters)
        ):
            self._found[StepInEvaluation(at, span_of(self._predicted.site), None, has_backward=False)] += 1

    def conclusions(self) -> Iterator[Observation]:
        return (seen for seen, steps in self._found.items() if steps >= MIN_STEPS - isinstance(seen, StepInEvaluation))
