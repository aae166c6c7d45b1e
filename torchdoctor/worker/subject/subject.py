"""A model with its inputs, ready to be probed, and how a recipe becomes one."""

from dataclasses import dataclass, field, replace
from typing import Any

import psutil
import torch
from torch import nn

from torchdoctor.records.inputs import parse_input
from torchdoctor.records.job import Recipe
from torchdoctor.records.units import GIB, MIB
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses.uninitialised import Unfilled
from torchdoctor.worker.devices import violations
from torchdoctor.worker.providers.file import examples
from torchdoctor.worker.providers.file.building import Builder
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.snapshot import Snapshot
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.storages import facts, ledger
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.kernel import weightless

FIRST_ALLOWANCE = 128 * MIB  # enough for most models, and quick to fill for one that turns out to be huge


def weights_limit() -> int:
    """The largest model that is probed with values. Several jobs hold it at once, each with its gradients."""
    return min(2 * GIB, int(psutil.virtual_memory().total) // 12)


def working_limit() -> int:
    return min(6 * GIB, int(psutil.virtual_memory().total) // 4)


def has_values(tensors: Any) -> bool:
    with compat.functions_off():
        return not weightless.blanks_made or not any(facts(tensor).blank for tensor in tensors)


def weight_bytes(model: nn.Module) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in holdings.state_of(model))


def build_again(builder: Builder, init: str | None, fits: bool) -> nn.Module:
    """The last model that was built, as it was then."""
    if builder.snapshot and builder.snapshot.restore():
        return builder.snapshot.model
    return build(builder, init, fits, for_reuse=True)


def build(builder: Builder, init: str | None, fits: bool | None, for_reuse: bool = False) -> nn.Module:
    """With real weights if they fit. With None that is not known yet, so the model is first sized without them."""
    weightless.allowance = working_limit() if fits else ledger.real_bytes + FIRST_ALLOWANCE
    blanks_before, builder.snapshot = weightless.blanks_made, None
    with tracer.watching(Unfilled()) as unfilled:
        model = builder.build(init)
    builder.uninitialised = list(unfilled.mend(model))
    if fits is None and weight_bytes(model) <= weights_limit():
        if weightless.blanks_made > blanks_before:
            return build(builder, init, True, for_reuse)
        weightless.allowance = working_limit()
    layers.name_layers(model)
    builder.snapshot = Snapshot(model) if for_reuse else None
    return model


@dataclass
class Subject:
    builder: Builder
    recipe: Recipe
    model: nn.Module
    inputs: Inputs
    device: str = "cpu"
    on_host: set[str] = field(default_factory=set)  # the inputs that are not moved
    files: set[str] = field(default_factory=set)

    @classmethod
    def load(cls, builder: Builder, recipe: Recipe, fits: bool) -> "Subject":
        model = (build_again if builder.snapshot else build)(builder, recipe.init, fits)
        if recipe.inputs is None:
            example = examples.find(builder)
            assert example
            inputs = examples.inputs_of(example, builder, model)
        else:
            inputs = Inputs.from_specs(model, map(parse_input, recipe.inputs))
        return cls(builder, replace(recipe, fits=fits), model, for_probes(inputs, recipe))

    def __post_init__(self) -> None:
        self.files = set(filter(sites.is_users, (self.builder.target.file, *map(layers.file_of, self.model.modules()))))
        self._materialise()

    def _materialise(self) -> None:
        """Lazy layers have no parameters until they have run."""
        if any(map(nn.parameter.is_lazy, self.model.parameters())):
            with channel.held_back():
                self.forward()
            violations.forget()

    def rebuild(self) -> None:
        self.model = nn.Identity()  # or two would be held at once
        self.model = build_again(self.builder, self.recipe.init, self.recipe.fits)
        self._materialise()

    def move_to(self, device: str) -> None:
        self.device = device
        self.model.to(device)

    def batch(self, inputs: Inputs | None = None) -> Inputs:
        """A fresh copy on the device, since a model may change its inputs."""

        def fresh(name: str, tensor: torch.Tensor) -> torch.Tensor:
            moved = tensor.detach().clone() if name in self.on_host else tensor.detach().to(self.device, copy=True)
            return moved.requires_grad_(tensor.requires_grad)

        return (inputs or self.inputs).changed(fresh)

    def forward(self, inputs: Inputs | None = None) -> Any:
        return self.batch(inputs).call(self.model)


def for_probes(inputs: Inputs, recipe: Recipe) -> Inputs:
    """At the recipe's sizes. What had no values because it was too large gets some."""

    def filled(_: str, tensor: torch.Tensor) -> torch.Tensor:
        if has_values([tensor]):
            return tensor
        values = torch.rand_like(tensor) if tensor.is_floating_point() else torch.zeros_like(tensor)
        return values.requires_grad_(tensor.requires_grad)

    axis = inputs.batch_axis or 0
    resized = axes.with_batch(inputs, axis, recipe.batch) if recipe.batch else inputs
    resized = axes.with_length(resized, axis, recipe.length) if recipe.length else resized
    resized = axes.with_sides(resized, recipe.sides) if recipe.sides else resized
    return inputs if resized is inputs else resized.changed(filled)
