"""What forward uses that the model does not own, and so no optimizer trains and no `.to()` moves."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchdoctor.records.common import Layer, Observation
from torchdoctor.records.device import Unregistered
from torchdoctor.records.gradient import BuiltInForward
from torchdoctor.worker import compat
from torchdoctor.worker.analyses.graphs import leaves_of
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.events import Call, Op, place_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer, tracer

CALLS = 2  # enough to tell a layer that is built once from one that is built every time
_SEEN = "_torchdoctor_ran"  # on the module, as a new one often takes the `id` of the last


@probe(
    needs={Need.EACH_DEVICE},  # `nn.Parameter(...).to(device)` is still a parameter on the CPU
    passes=CALLS,
    feeds={"unregistered-module", "unregistered-parameter", "unregistered-tensor", "layer-in-forward"}
    | {"device-mismatch", "graph-carried-over"},
)
def ownership(subject: Subject) -> Iterator[Observation]:
    """A script may hand its optimizer the strays itself, or train them as a model of their own."""
    held = [p for optimizer in subject.optimizers for group in optimizer.param_groups for p in group["params"]]
    subject.model.train()
    with tracer.watching(_Uses()) as uses:
        for _ in range(CALLS):
            subject.forward()
            if subject.recipe.is_costly and not uses.has_built:
                break
    with compat.functions_off():
        adopted = {place_of(facts(parameter).made) for parameter in held}
        models = subject.model, *subject.other_models
        strays = list(
            uses.unregistered(subject.model, set(map(id, [*held, *(p for m in models for p in m.parameters())])))
        )
    yield from strays
    yield from (seen for seen in uses.built_in_forward() if seen.layer.built not in adopted)


class _Uses(Observer):
    def __init__(self) -> None:
        self._read: set[int] = set()  # storages that need a gradient
        self._ran: set[int] = set()
        self._constructions: Counter[sites.Site | None] = Counter()
        self._parameters = WeakIdKeyDictionary()
        self._wraps: Counter[sites.Site | None] = Counter()
        self._built: dict[sites.Site | None, BuiltInForward] = {}

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if tracer.running.modules:
            self._read.update(facts(tensor).number for _, tensor in op.inputs if tensor.requires_grad)

    def calling(self, call: Call) -> None:
        """`nn.Parameter(...)` in forward reaches no mode: it shows as a new parameter over memory made there."""
        for tensor in call.tensors() if call.outermost and call.origin.in_forward else ():
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad and tensor not in self._parameters:
                self._parameters[tensor], made = None, facts(tensor).made
                if made and made.in_forward and made.direct and made.site and made.site.code.co_name != "__init__":
                    self._wraps[made.site] += 1

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        built = layers.construction_of(module)
        if not built.in_forward:
            self._ran.add(id(module))
        elif built.site and any(p.requires_grad for p in module.parameters()) and not vars(module).get(_SEEN):
            outer = tracer.running.modules[-1:]
            if not (outer and layers.construction_of(outer[0]).in_forward):
                vars(module)[_SEEN] = True
                self._constructions[built.site] += 1
                self._built[built.site] = BuiltInForward(layers.describe(module), every_call=False)

    @property
    def has_built(self) -> bool:
        return bool(self._built or self._wraps)

    def built_in_forward(self) -> Iterator[BuiltInForward]:
        for site, seen in self._built.items():
            yield BuiltInForward(seen.layer, every_call=self._constructions[site] >= CALLS)
        for site, count in self._wraps.items():
            if count >= CALLS:
                yield BuiltInForward(Layer("Parameter", "", sites.span_of(site), builtin=True), every_call=True)

    def unregistered(self, model: nn.Module, owned: set[int]) -> Iterator[Unregistered]:
        strays: list[Unregistered] = []
        for holding in holdings.holdings(model):
            if isinstance(holding.value, nn.Module):
                strays += self._stray_module(holding, owned)
            elif facts(holding.value).number in self._read:
                strays += _stray_tensor(holding, owned)
        # Like layers in one list give equal observations, of which only one would be sent.
        for stray, count in Counter(strays).items():
            yield replace(stray, trainable=stray.trainable * count)

    def _stray_module(self, holding: holdings.Holding, owned: set[int]) -> Iterator[Unregistered]:
        module = holding.value
        used = [p for p in module.parameters() if id(p) not in owned and facts(p).number in self._read]
        has_mode = any(
            isinstance(m, compat.Dropout | compat.BatchNorm) and id(m) in self._ran for m in module.modules()
        )
        is_cared_for = not owned.isdisjoint(map(id, module.parameters()))
        if (used or (has_mode and module.training and not is_cared_for)) and not layers.construction_of(
            module
        ).in_forward:
            yield Unregistered(holding.holder("module"), sum(p.numel() for p in used), has_mode)


def _stray_tensor(holding: holdings.Holding, owned: set[int]) -> Iterator[Unregistered]:
    tensor, origin = holding.value, facts(holding.value).origin
    if (origin and origin.in_forward) or not tensor.requires_grad:
        return
    if strays := [leaf for leaf in leaves_of([tensor]) if id(leaf) not in owned]:
        made_by = origin.describe().name if origin and not tensor.is_leaf else None
        yield Unregistered(holding.holder(holding.tensor_kind), sum(leaf.numel() for leaf in strays), made_by=made_by)
