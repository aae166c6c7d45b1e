"""The most that the device holds, and any one tensor that is too large for it or for this machine."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from torchdoctor.records.common import Observation, Operand
from torchdoctor.records.memory import LargeTensor, StepPeak
from torchdoctor.records.reasons import Gap
from torchdoctor.records.units import GIB, format_size
from torchdoctor.worker import channel
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.script import scopes
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.tracing.events import Call, Op, Origin, describe, place_of
from torchdoctor.worker.tracing.storages import dtype_name, facts, ledger
from torchdoctor.worker.tracing.tracer import failed_calls, tracer
from torchdoctor.worker.weightless.kernel import weightless

LIMIT_WITHOUT_BUDGET = 16 * GIB
STEPS_WITHOUT_VALUES = 3


def device_bytes() -> int:
    """On the fullest simulated GPU; without one, in all tensors."""
    return max(usage.now for usage in machine.usage.values()) if machine.usage else ledger.bytes


class Sizes(Watcher):
    def __init__(self, loop: Loop, stop: Callable[[], NoReturn]) -> None:
        super().__init__(loop)
        self._stop, self._allowance = stop, weightless.allowance
        self._limit = loop.options.budget or LIMIT_WITHOUT_BUDGET
        self._reached: Origin | None = None
        self._large: list[tuple[LargeTensor, torch.Tensor]] = []
        self._is_on_device = False
        self._over_in = 0
        self._blank_since: int | None = None

    def forward_starting(self, forward: Forward) -> None:
        """What is far over the budget need not be computed to be reported."""
        weightless.allowance = min(self._allowance, ledger.real_bytes + max(4 * self._limit, GIB))

    def forward_done(self, forward: Forward, output: Any) -> None:
        weightless.allowance = self._allowance

    def updated(self, update: Update) -> None:
        if self._blank_since is not None and update.step >= self._blank_since + STEPS_WITHOUT_VALUES:
            self._stop()

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        for tensor in outputs:
            known = facts(tensor)
            if known.size > self._limit and op.origin and not op.info.written:
                self._large.append((_described(tensor, known.size, op.origin), tensor))
            elif known.blank and self._blank_since is None:
                self._go_on_without_values(known.size, op.origin)
        if machine.usage and not self._is_on_device:  # what the host held until now is no burden to the GPU
            self._is_on_device, self.loop.peak, self._over_in = True, 0, 0
        if (size := device_bytes()) > self.loop.peak:
            self.loop.peak = size
            self._over_in = self._over_in or (self.loop.step + 1) * (size > self._limit)
            self._reached = op.origin if op.origin and op.origin.site else self._reached

    def called(self, call: Call, result: Any) -> None:
        """Only now is it known where the tensor lives: a data set on the host is no burden to the GPU."""
        if not (self._large and call.outermost):
            return
        large, self._large = self._large, []
        for seen, tensor in large:
            on_device = facts(tensor).device != HOST or not tensor.is_cpu
            in_a_model = seen.is_weight or tracer.running.modules or tensor.requires_grad
            if on_device or in_a_model or (facts(tensor).blank and seen.size > LIMIT_WITHOUT_BUDGET):
                channel.send(seen)
                channel.send(Gap("oversized", detail=format_size(seen.size)))
                self._stop()
            if facts(tensor).blank and self._blank_since is None:
                self._go_on_without_values(seen.size, call.origin)

    def _go_on_without_values(self, size: int, origin: Origin | None) -> None:
        self._blank_since, self.loop.values_are_sound = self.loop.step, False
        channel.send(Gap("no-values", detail=f"no room for {format_size(size)} more", at=place_of(origin)))

    def explains(self, error: BaseException) -> bool:
        """Made-up values may break anything."""
        if (like := getattr(error, "like", None)) is not None and isinstance(error, MemoryError):
            channel.send(_described(like, like.numel() * like.element_size(), failed_calls(error)[-1].origin))
            return True
        return self._blank_since is not None

    def conclusions(self) -> Iterator[Observation]:
        if self.loop.peak > (self.loop.options.budget or self.loop.peak):
            yield StepPeak(self.loop.peak, describe(self._reached), self._over_in)


def _described(tensor: torch.Tensor, size: int, origin: Origin) -> LargeTensor:
    frames = scopes.user_frames()
    is_weight = not origin.in_forward and (not origin.direct or any(f.f_code.co_name == "__init__" for f in frames))
    shape = Operand("", dtype_name(tensor.dtype), tuple(tensor.shape))
    return LargeTensor(shape, size, origin.describe(), is_weight and origin.name.startswith("empty"))
