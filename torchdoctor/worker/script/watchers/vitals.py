"""The loss, the gradient norm and the memory of each step, and what kind of loop it is."""

import math
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.loop import RunSummary, Step
from torchdoctor.records.memory import Parameters
from torchdoctor.worker import channel
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.script import scopes
from torchdoctor.worker.script.loaders import Loaders
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.ranks import ranks
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.values import gradients_of, is_readable
from torchdoctor.worker.script.watchers.sizes import device_bytes
from torchdoctor.worker.script.watchers.timing import Timing
from torchdoctor.worker.tracing.tracer import unobserved


class Vitals(Watcher):
    def __init__(self, loop: Loop, loaders: Loaders, timing: Timing) -> None:
        super().__init__(loop)
        self._loaders, self._timing = loaders, timing
        self._losses: list[float] = []
        self._last = Step("forward", 0, 0)
        self._updaters: dict[Any, str] = {}
        self._epoch_values: set[int] = set()
        self._on_real_accelerator = False
        self._parameters: Parameters | None = None

    def forward_done(self, forward: Forward, output: Any) -> None:
        if forward.use.calls == 1:
            self._on_real_accelerator |= any(not parameter.is_cpu for parameter in forward.model.parameters())
        if self._last.kind == "forward" and self._last.number < forward.use.calls <= self.loop.options.steps:
            self._send(Step("forward", forward.use.calls, device_bytes()))

    def backward_done(self, backward: Backward) -> None:
        loss = backward.roots[0]
        self._on_real_accelerator |= not loss.is_cpu
        if loss.numel() == 1 and is_readable(loss) and (backward.accumulates or not backward.keeps_graph):
            with unobserved():
                self._losses.append(float(loss.real) / (self.loop.loss_scale or 1))
        if self._last.kind != "update" and not backward.keeps_graph:
            number = self.loop.backwards_this_step[backward.site]
            self._send(Step("backward", number, device_bytes(), self._losses[-1] if self._losses else None))

    def updated(self, update: Update) -> None:
        self._record(update, skipped=False)

    def skipped(self, update: Update, scale: float) -> None:
        self._record(update, skipped=True)

    def _record(self, update: Update, skipped: bool) -> None:
        if update.step > self.loop.options.steps:
            return
        optimizer = update.optimizer
        key = id(update.parameters[0]) if optimizer and update.parameters else None
        self._updaters[key] = type(optimizer).__name__ if optimizer else "hand-written updates"
        is_search = isinstance(optimizer, torch.optim.LBFGS)  # it tries many points in one step
        losses, self._losses = self._losses[:1] if is_search else self._losses, []
        with unobserved():
            norms = [torch.linalg.vector_norm(gradient).float().cpu() for gradient in gradients_of(update.parameters)]
            norm = float(torch.stack(norms).norm()) if norms and not skipped else None
        if (self._last.kind, self._last.number) == ("update", update.step):  # another optimizer of the same step
            losses += [] if self._last.loss is None else [self._last.loss]
            norm = math.hypot(norm or 0, self._last.gradient_norm or 0)
        self._send(Step("update", update.step, device_bytes(), sum(losses) if losses else None, norm, skipped))
        for frame in scopes.user_frames():  # without a DataLoader, only the script's own counter tells
            if "epoch" in (*frame.f_code.co_varnames, *frame.f_code.co_names):
                epoch = scopes.locals_of(frame).get("epoch")
                self._epoch_values.update([epoch] if type(epoch) is int else [])

    def _send(self, step: Step) -> None:
        self._last = step
        if not ranks.rank:
            channel.send(step)

    def conclusions(self) -> Iterator[Observation]:
        """The models may be gone by the time that the script returns."""
        weights = {id(p): p for _, _, p in self.loop.models.named_parameters() if not nn.parameter.is_lazy(p)}.values()
        count = sum(weight.numel() for weight in weights)
        if count > (self._parameters.count if self._parameters else 0):
            self._parameters = Parameters(count, sum(weight.numel() * weight.element_size() for weight in weights))
        yield from filter(None, [self._parameters])

    def summary(self, ending: Literal["finished", "limit", "stopped"]) -> RunSummary:
        loop = self.loop
        return RunSummary(
            ending,
            epochs=len(self._epoch_values) or self._loaders.epochs,
            validations=len(loop.uses.validated_at()),
            backwards=loop.backwards,
            updaters=tuple(self._updaters.values()),
            peak=loop.peak,
            on_accelerator=self._on_real_accelerator or machine.initialised_in is not None,
            ranks=ranks.count,
            seconds=self._timing.seconds,
        )
