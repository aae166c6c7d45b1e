"""Whether each model's mode, and autograd's, fits what the script does with the result."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.loop import Resampled, UnusedGraph, WrongMode
from torchdoctor.worker import compat
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.uses import Use
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import Call, dropout_probability, place_of
from torchdoctor.worker.tracing.storages import ledger

DROPOUT, BATCH_NORM = "dropout", "batch norm"
SAMPLES = 3  # calls on one input, from which they count as sampling


@dataclass
class _Behaviour:
    """What one use of a model did."""

    model: int = 0
    active: set[str] = field(default_factory=set)  # kinds of layer that behaved as in training
    dormant: set[str] = field(default_factory=set)
    switched: sites.Site | None = None
    was_trained: bool = False
    last_input: weakref.ref[torch.Tensor] | None = None
    repeats: int = 0
    is_sampling: bool = False
    rereads_batch: bool = False
    graph_bytes: int = 0
    updated_at: list[sites.Site | None] = field(default_factory=list)


class Modes(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._behaviour: dict[Use, _Behaviour] = defaultdict(_Behaviour)
        self._differentiated: set[Use] = set()  # since the last update
        self._trained: set[int] = set()
        self._bytes_before = 0

    def forward_starting(self, forward: Forward) -> None:
        use, top = forward.use, self.loop.models.top_of(forward.model)
        behaviour, lead = self._behaviour[use], next(iter(forward.tensors()), None)
        behaviour.model, behaviour.switched = id(top), self.loop.models.switched_at(forward.model)
        behaviour.was_trained |= id(top) in self._trained or layers.is_loaded(forward.model)
        if lead is not None:
            is_same = behaviour.last_input is not None and behaviour.last_input() is lead
            behaviour.repeats = behaviour.repeats + 1 if is_same and use.calls_this_step > 1 else 1
            behaviour.is_sampling |= behaviour.repeats >= SAMPLES
            if use.calls == 2 and not is_same:
                batches = (other.last_input for key, other in self._behaviour.items() if key.trains)
                behaviour.rereads_batch = any(batch and batch() is lead for batch in batches)
            behaviour.last_input = weakref.ref(lead)
        self._bytes_before = ledger.bytes

    def forward_done(self, forward: Forward, output: Any) -> None:
        if forward.use.with_grad and any(tensor.grad_fn is not None for tensor in tensors_within(output)):
            behaviour = self._behaviour[forward.use]
            behaviour.graph_bytes = max(behaviour.graph_bytes, ledger.bytes - self._bytes_before, 1)

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if isinstance(module, compat.RNNBase) and module.dropout and module.num_layers > 1:
            self._note(DROPOUT, module.training)

    def calling(self, call: Call) -> None:
        forward = self.loop.forward
        if forward is None:
            return
        if call.name == "batch_norm" and "training" in call.kwargs and call.argument(1, "running_mean") is not None:
            self._note(BATCH_NORM, call.kwargs["training"])
        elif dropout_probability(call):
            self._note(DROPOUT, True)
        elif "dropout" in call.name and call.kwargs.get("p"):
            self._note(DROPOUT, False)

    def _note(self, kind: str, is_active: bool) -> None:
        if self.loop.forward:
            behaviour = self._behaviour[self.loop.forward.use]
            (behaviour.active if is_active else behaviour.dormant).add(kind)

    def backward_starting(self, backward: Backward) -> None:
        self._differentiated.update(use for use in backward.uses if use.with_grad)

    def updated(self, update: Update) -> None:
        changed = {id(parameter) for parameter in update.parameters if parameter.grad is not None}
        self._trained.update(id(m) for m in self.loop.models.all() if any(id(p) in changed for p in m.parameters()))
        uses, self._differentiated = self._differentiated, set()
        # An attack or a critic may run in eval mode, beside the pass that trains.
        training = {self._behaviour[use].model for use in uses if use.training}
        for use in uses:
            behaviour, model = self._behaviour[use], use.model()
            if not use.training and behaviour.model not in training and model is not None:
                parts = model.modules() if next(model.parameters(), None) is not None else ()
                learners = (p for part in parts for p in part.parameters(recurse=False) if id(p) in changed)
                if isinstance(model, compat.Dropout) or next(learners, None) is not None:
                    behaviour.updated_at.append(update.site)

    def conclusions(self) -> Iterator[Observation]:
        trained_normally = {
            behaviour.model for use, behaviour in self._behaviour.items() if use.training and use.trains
        }
        evaluated_after = {behaviour.switched for use, behaviour in self._behaviour.items() if not use.trains}
        for use, behaviour in self._behaviour.items():
            if behaviour.is_sampling and not use.training:
                yield Resampled()
            at, switched = sites.span_of(use.site), sites.span_of(behaviour.switched)
            if use.trains:
                if len(behaviour.updated_at) > 1 and behaviour.dormant and not behaviour.active:
                    serves_both = behaviour.model in trained_normally or behaviour.switched in evaluated_after
                    kinds, used = tuple(sorted(behaviour.dormant)), sites.span_of(behaviour.updated_at[0])
                    yield WrongMode(use.name, False, kinds, at, switched, used, mode_serves_both=serves_both)
                continue
            is_test = not use.with_grad or not use.training or behaviour.model in trained_normally
            if not is_test or self._may_yet_train(use):
                continue
            # A GAN's generator is often sampled in training mode, with each batch's own statistics.
            is_generator = len(self._trained) > 1 and len(self.loop.updates.optimizers) > 1
            used_by = use.scored or (None if is_generator else use.read)
            if use.training and behaviour.active and behaviour.was_trained and used_by and not behaviour.rereads_batch:
                kinds = tuple(sorted(behaviour.active))
                yield WrongMode(use.name, True, kinds, at, switched, place_of(used_by), behaviour.is_sampling)
            is_validation = use.scored and behaviour.was_trained and not behaviour.rereads_batch
            if behaviour.graph_bytes and (not use.training or is_validation) and not self._is_acting(use):
                # Where the script has not asked for eval mode, only a loop over batches is plainly an evaluation.
                repeated = use.calls > (len(use.steps) if use.training else 1)
                yield UnusedGraph(use.name, at, repeated, behaviour.graph_bytes)

    def _may_yet_train(self, use: Use) -> bool:
        """Its backward may be still to come."""
        is_new = use.steps == {self.loop.step} and not self.loop.is_past_training
        return is_new and use.training and bool(self.loop.updates.optimizers)

    def _is_acting(self, use: Use) -> bool:
        """An agent runs its network between most updates, and has no answers to compare with."""
        return (use.scored is None or use.only_picks) and len(use.steps) > max(self.loop.step / 2, SAMPLES)
