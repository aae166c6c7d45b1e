"""The step and the operation where the first NaN or Inf that matters is born, and how it reaches the weights."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.numerics import NonFinite, NonFiniteInput
from torchdoctor.worker import compat
from torchdoctor.worker.analyses import finiteness
from torchdoctor.worker.analyses.finiteness import Finiteness, NonFiniteSource, worst_in
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import Call, Op, place_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import failed_calls, unobserved

DIVERGED = 1e4  # times the first loss
_TESTS = {"item", "isnan", "isfinite", "isinf", "__float__", "__format__"}
_CANNOT_OVERFLOW = {"log", "log2", "log10", "_log_softmax"}


class Numerics(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._tracing = Finiteness(loop.origins)
        self._in_data: NonFiniteInput | None = None
        self._bad_batch: NonFiniteInput | None = None  # the same, in this step
        self._found: NonFinite | NonFiniteInput | None = None
        self._unconfirmed: NonFinite | NonFiniteInput | None = None  # the script may yet discard it
        self._aside: NonFinite | NonFiniteInput | None = None  # one that does harm without reaching a loss
        self._losses: list[float] = []
        self._is_done = self._awaits_backward = False
        self._step = 1

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if self._is_done or not self.loop.values_are_sound:
            return
        self._tracing.ran(op, outputs)
        if outputs and outputs[0].dtype is torch.float16 and facts(outputs[0]).non_finite and not self._aside:
            self._note_overflow(op, outputs[0])

    def _note_overflow(self, op: Op, output: torch.Tensor) -> None:
        """It counts even if a later operation absorbs it. A mask that overflows towards -inf still masks."""
        source: NonFiniteSource = facts(output).non_finite
        is_born_here = source.origin is op.origin and source.kernel == op.info.name and not source.written
        is_forward = op.origin and (op.origin.in_forward or op.origin.direct) and not compat.in_backward()
        if is_born_here and is_forward and op.info.name not in _CANNOT_OVERFLOW:
            with unobserved():
                overflows = bool(output.isposinf().any())
            self._aside = (
                self._traced(output, "no loss, since a later operation absorbs it and goes on with a wrong value")
                if overflows
                else None
            )

    def forward_starting(self, forward: Forward) -> None:
        if self._is_done or not any(is_readable(tensor) and worst_in(tensor) for tensor in forward.tensors()):
            return
        for position, (name, tensor) in enumerate(Inputs.of(forward.model, forward.args, forward.kwargs).tensors()):
            source = facts(tensor).non_finite
            is_computed = source and not source.is_data
            value = None if is_computed else worst_in(tensor)
            if value == "NaN" or (value and position == 0):  # a mask may hold infinities
                with unobserved():
                    count = int((~tensor.isfinite()).sum())
                handed = sites.span_of(forward.use.site)
                seen = NonFiniteInput(name, count, tensor.numel(), _made_at(source) or handed, value, handed)
                self._bad_batch = replace(seen, step=self._step)
                self._in_data = self._in_data or (self._bad_batch if value == "NaN" else None)
                return

    def forward_done(self, forward: Forward, output: Any) -> None:
        self._awaits_backward = True
        if not (self._is_done or self._unconfirmed or self._bad_batch):
            results = (tensor for tensor in tensors_within(output) if facts(tensor).non_finite)
            traced = (self._traced(tensor, f"the output of `{forward.use.name}`") for tensor in results)
            self._unconfirmed = next((seen for seen in traced if seen and seen.value == "NaN"), None)
            if self._unconfirmed and not forward.use.training:  # no later step can make up for it
                self._aside = self._aside or self._unconfirmed

    def calling(self, call: Call) -> None:
        """A script that tests its loss may stop before backward."""
        if call.name in _TESTS:
            self.loop.tested_nan = is_readable(tested := call.tensors()[0]) and worst_in(tested) is not None
        if call.name in _TESTS and self._awaits_backward and not (self._found or self._unconfirmed or self._is_done):
            loss = call.tensors()[0]
            if loss.requires_grad and loss.numel() == 1 and facts(loss).non_finite:
                self._unconfirmed = self._cause(loss, "the loss", call.origin.site)

    def backward_starting(self, backward: Backward) -> None:
        loss, self._awaits_backward = backward.roots[0], False
        if self._found or not self.loop.values_are_sound or not is_readable(loss):
            return
        if worst_in(loss) and not self._is_scaling_overflow(loss):
            self._found = self._cause(loss, "the loss", backward.site)
        elif loss.numel() == 1 and loss.is_floating_point():
            with unobserved():
                self._losses[1:] = [abs(float(loss)) / (self.loop.loss_scale or 1)]

    def _is_scaling_overflow(self, loss: torch.Tensor) -> bool:
        source = facts(loss).non_finite
        return bool(self.loop.loss_scale and source and source.kernel == "mul" and not source.origin.direct)

    def backward_done(self, backward: Backward) -> None:
        if not self._found and not self.loop.loss_scale:
            spoilt = self._spoilt([leaf for leaf in backward.leaves if leaf.grad is not None], gradients=True)
            self._unconfirmed = self._traced(spoilt[0], f"the gradient of {spoilt[1]}") if spoilt else None

    def updated(self, update: Update) -> None:
        if self._is_done:
            return
        spoilt = self._spoilt(update.parameters, gradients=False)
        if not spoilt and update.optimizer is None:  # only its first write has been made
            spoilt = self._spoilt([p for p in update.parameters if p.grad is not None], gradients=True)
        if spoilt and not self._found:
            self._found = self._cause(spoilt[0], spoilt[1], update.site)
        elif spoilt and self._found:
            self._found = replace(self._found, reached=f"{self._found.reached}, and from there {spoilt[1]}")
        if spoilt:
            self._is_done, self.loop.values_are_sound = True, False
        self._step, self._unconfirmed, self._bad_batch = update.step + 1, None, None

    def skipped(self, update: Update, scale: float) -> None:
        """An overflow that a smaller scale cures is routine. One that float16 had no part in never ends."""
        spoilt = self._spoilt([p for p in update.parameters if p.grad is not None], gradients=True)
        if spoilt and not self._found and (scale <= 1 or _is_undefined(facts(spoilt[0]).non_finite)):
            self._found = self._cause(
                spoilt[0], f"the gradient of {spoilt[1]}, so the GradScaler skips the step", update.site
            )
        self._step, self._unconfirmed, self._bad_batch = update.step + 1, None, None

    def explains(self, error: BaseException) -> bool:
        """Sampling and `binary_cross_entropy` refuse a NaN, and so does a script's own assertion."""
        given = (tensor for call in failed_calls(error) for tensor in call.tensors() if is_readable(tensor))
        if not self._found and (spoilt := next((t for t in given if worst_in(t) == "NaN"), None)) is not None:
            origin = failed_calls(error)[-1].origin
            if "nan" in str(error).lower() or "between 0 and 1" in str(error):
                self._found = self._cause(spoilt, f"`{origin.describe().title}`, which raises", origin.site)
        is_own = any(sites.is_users(frame.f_code.co_filename) for frame in sites.frames_of(error)[:1])
        is_refused = any(word in str(error).lower() for word in ("nan", "finite", "between 0 and 1"))
        is_about_values = self.loop.tested_nan if is_own and not failed_calls(error) else is_refused
        return is_about_values and bool(self._found or self._unconfirmed)

    def _spoilt(self, parameters: list[torch.Tensor], gradients: bool) -> tuple[torch.Tensor, str] | None:
        for parameter in parameters:
            tensor = parameter.grad if gradients else parameter
            source = facts(tensor).non_finite
            if source and not (source.written and source.value == "Inf") and worst_in(tensor):
                return tensor, f"`{self.loop.models.weights([parameter])[0].name}`"
        return None

    def _cause(self, tensor: torch.Tensor, reached: str, site: sites.Site | None) -> NonFinite | NonFiniteInput | None:
        source: NonFiniteSource | None = facts(tensor).non_finite
        if self._bad_batch:
            return replace(self._bad_batch, reached=reached)
        if source and source.is_data and source.value == "NaN":  # in the targets
            first = place_of(source.path[0]) if source.path else sites.span_of(site)
            return NonFiniteInput("", 0, 0, _made_at(source) or first, "NaN", first, self._step, reached)
        return self._traced(tensor, reached, even_if_written=True)

    def _traced(self, tensor: torch.Tensor, reached: str, even_if_written: bool = False) -> NonFinite | None:
        if (seen := finiteness.explain(tensor, reached, even_if_written)) is None:
            return None
        has_diverged = len(self._losses) > 1 and self._losses[1] > DIVERGED * max(self._losses[0], 1)
        optimizers = list(self.loop.updates.optimizers.values())
        return replace(
            seen,
            step=self._step,
            losses=(self._losses[0], self._losses[1]) if has_diverged else None,
            optimizer=sites.span_of(optimizers[0]) if has_diverged and optimizers else None,
        )

    def conclusions(self) -> Iterator[Observation]:
        if first := self._found or self._unconfirmed or self._aside:
            yield first
        if self._in_data and not isinstance(first, NonFiniteInput):
            yield self._in_data


def _made_at(source: NonFiniteSource | None) -> Span | None:
    """The script's own line that planted it, or that brought it in from NumPy."""
    origin = source.origin if source else None
    return place_of(origin) if origin and (origin.direct or origin.name == "lift_fresh") else None


def _is_undefined(source: NonFiniteSource) -> bool:
    return source.dtype != "f16" and source.kernel in ("div", "pow", "sqrt", "rsqrt", "reciprocal", "log")
