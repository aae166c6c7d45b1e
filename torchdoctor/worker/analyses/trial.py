"""One forward pass on trial inputs: how far it got, and whether a success was only an accident."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchdoctor.worker import compat
from torchdoctor.worker.blame.requirements import Requirement, requirements_of
from torchdoctor.worker.subject.capacity import thrifty
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.step import reseed
from torchdoctor.worker.tracing.containers import tensors_in, tensors_within
from torchdoctor.worker.tracing.events import Call, Origin
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer, failed_calls, tracer, unobserved


@dataclass
class Trial:
    inputs: Inputs
    progress: int = 0
    error: BaseException | None = None
    requirements: list[Requirement] = field(default_factory=list)
    outputs: list[torch.Tensor] = field(default_factory=list)
    unbatched: bool = False  # convolutions, RNNs and attention accept a lone sample, and so a wrong rank
    refolded: Requirement | None = None  # `view(-1, n)` made up another batch size
    refolded_by: Origin | None = None
    tables: dict[int, int] = field(default_factory=dict)  # an input's storage -> the smallest table that it indexes
    refused: str | None = None  # the input that the failing operation was given, if it was given one itself
    consumed: set[int] = field(default_factory=set)  # storages that some operation accepted

    @property
    def is_finite(self) -> bool:
        with unobserved():
            return all(facts(t).blank or not t.is_floating_point() or not t.isnan().any() for t in self.outputs)

    @property
    def overflows(self) -> bool:
        with unobserved():
            return any(not facts(t).blank and t.is_floating_point() and t.isinf().any() for t in self.outputs)


class _Watcher(Observer):
    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(module, compat.RNNBase) and args and isinstance(args[0], nn.utils.rnn.PackedSequence):
            # torch checks no state against a packed sequence, and reads past the end of one that is too small.
            states = tensors_in((*args[1:], *kwargs.values()))
            if any(state.dim() != 3 or state.shape[1] < int(args[0].batch_sizes[0]) for state in states):
                raise RuntimeError("the state has fewer samples than the packed sequence")
        if args and isinstance(args[0], torch.Tensor):
            if isinstance(module, compat.RNNBase | nn.MultiheadAttention):
                self._trial.unbatched |= args[0].dim() == 2
            elif isinstance(module, compat.Convolution):
                self._trial.unbatched |= args[0].dim() == len(module.kernel_size) + 1

    def called(self, call: Call, result: Any) -> None:
        trial = self._trial
        if not call.outermost:
            return
        tensors = call.tensors()
        trial.progress += 1 + 3 * any(isinstance(tensor, nn.Parameter) for tensor in tensors)
        trial.consumed.update(facts(tensor).number for tensor in tensors)
        if call.name == "embedding":
            number = facts(tensors[0]).number
            trial.tables[number] = min(len(tensors[1]), trial.tables.get(number, len(tensors[1])))
        elif call.name in ("view", "reshape") and result.dim() == 2 and call.args[1:2] == (-1,):
            data = tensors[0]
            whole_axes = {math.prod(data.shape[first:]) for first in range(1, data.dim())}
            if not trial.refolded and data.dim() > 2 and result.shape[1] not in whole_axes:
                trial.refolded = Requirement("size", math.prod(data.shape[1:]), result.shape[1])
                # Boxes and their like are cut from the last axis on purpose.
                trial.refolded_by = call.origin if result.shape[1] > data.shape[-1] else None


def attempt(model: nn.Module, inputs: Inputs, thrift: bool = True) -> Trial:
    trial = Trial(inputs.copied())
    reseed(0)
    try:
        with thrifty() if thrift else contextlib.nullcontext(), tracer.watching(_Watcher(trial)):
            output = trial.inputs.call(model)
        trial.outputs = [tensor.detach() for tensor in tensors_within(output)]
    except (Exception, SystemExit) as error:
        trial.error, trial.requirements = error, requirements_of(error)
        with compat.functions_off():
            given = {facts(tensor).number for call in failed_calls(error)[:1] for tensor in call.tensors()[:1]}
            trial.refused = next((name for name, t in trial.inputs.tensors() if facts(t).number in given), None)
    return trial
