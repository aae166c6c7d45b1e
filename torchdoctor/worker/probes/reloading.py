"""Save the model, build it again under another seed, load, and compare."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.units import MIB
from torchdoctor.rules.reload_differs import ReloadDiffers
from torchdoctor.worker import channel
from torchdoctor.worker.analyses import attributes
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.comparing import (
    distance,
    outputs_differ,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject import capacity, preparation
from torchdoctor.worker.subject.step import reseed
from torchdoctor.worker.subject.twins import twin_of as rebuilt
from torchdoctor.worker.tracing import holdings, layers, sites

MAX_WEIGHTS = 512 * MIB


@comparison(passes=2, feeds={"reload-differs"})
def reloading(bench: Bench) -> Iterator[Observation]:
    if capacity.weight_bytes(bench.model) > MAX_WEIGHTS or not bench.is_steady or not (fresh := _built(bench, 1)):
        return
    saved = bench.other or bench.base  # of a batch that it did not initialise itself from
    inputs = bench.other_inputs if bench.other else bench.inputs
    bench.restore()
    bench.model.train()
    if _shapes(fresh) != bench.fresh_state:
        return  # it has been altered since it was built
    if not _load(bench, fresh, bench.model):
        loaded = bench.record(inputs, afresh=False, model=fresh)
        if not loaded.error and not outputs_differ(saved, loaded):
            yield bench.proved("survives-reload")
            return
    # The caller may have set something since it was built, so it takes two new ones to be sure.
    if (first := _built(bench, 2)) and (second := _built(bench, 3)):
        preparation.perturb(first, faint_too=True)
        if not bench.record(bench.inputs, training=True, afresh=False, model=first).error:
            yield from _compare(bench, first, second, inputs)


def _built(bench: Bench, seed: int) -> nn.Module | None:
    with bench.observed(with_grad=True), channel.tolerating():
        reseed(seed)
        model = rebuilt(bench.model).to(bench.subject.device)
        layers.name_layers(model)
        return model
    return None


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {
        name: v.shape for name, v in model.state_dict().items() if torch.is_tensor(v) and not nn.parameter.is_lazy(v)
    }


def _load(bench: Bench, into: nn.Module, saved: nn.Module) -> list[BaseException]:
    with bench.observed(), channel.tolerating() as failed:
        into.load_state_dict(saved.state_dict())
    return failed


def _compare(bench: Bench, first: nn.Module, second: nn.Module, inputs: Any) -> Iterator[Observation]:
    fresh = _shapes(second)
    if _load(bench, second, first):
        grown = [name for name, shape in _shapes(first).items() if fresh.get(name) != shape]
        grown = [name for name in grown if name not in fresh or not bench.is_guessed]  # a guess may have the wrong axes
        for name in grown[:1]:
            owner, _, attribute = name.rpartition(".")
            set_at = layers.site_of_attribute(first.get_submodule(owner), attribute)
            yield ReloadDiffers(name, sites.span_of(set_at), "refused")
        return
    states = [attributes.attributes_of(model, with_weights=False) for model in (second, first)]
    unsaved = [each for each in attributes.changed(*states) if not each.is_saved]
    one, other = (bench.record(inputs, afresh=False, model=model) for model in (first, second))
    if one.error or other.error or not outputs_differ(one, other):
        return
    held = {holding.path: holding for holding in holdings.holdings(first)}
    if any(isinstance(each.value, nn.Module) or each.tensor_kind == "parameter" for each in held.values()):
        return  # other rules say that it is not registered
    read = [each for each in unsaved if any(map(each.is_read_by, one.live))]
    change = max(distance(a, b) for a, b in zip(one.outputs, other.outputs, strict=False))
    for cause in (read or unsaved)[:1]:
        is_buffer = cause.name in dict(cause.owner.named_buffers(recurse=False))
        kind = "buffer" if is_buffer else "tensor" if cause.tensors else "value"
        yield ReloadDiffers(cause.path, cause.set_at, kind, min(change, 1))
