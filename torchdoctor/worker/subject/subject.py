"""A model with its inputs, ready to be probed, wherever the two came from."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Operation
from torchdoctor.records.job import Options, Recipe
from torchdoctor.records.numerics import NonFiniteInput
from torchdoctor.worker import compat
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.subject import axes, capacity
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.snapshot import WORTH_COPYING, Snapshot
from torchdoctor.worker.subject.step import Loss, Step, random_projection, reseed
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved


@dataclass
class Subject:
    """A provider fills in what it knows, and then calls `use`."""

    model: nn.Module
    file: str
    options: Options = field(default_factory=Options)
    recipe: Recipe = field(default_factory=Recipe)
    device: str = HOST
    build: Callable[[], nn.Module] | None = None  # None where a script has built it, and has a loop of its own
    loss: Loss | None = None  # the user's own, for `inputs`
    optimizers: Sequence[torch.optim.Optimizer] = ()
    other_models: Sequence[nn.Module] = ()
    loss_calls: Callable[[], Iterable[Operation]] = tuple  # of a file that is read and not run: what gets the output
    take_loss: Callable[["Subject"], None] = lambda _: None  # from such a file, with the inputs that go with it
    root_cause: Callable[[BaseException], BaseException] = lambda error: error
    on_host: set[str] = field(default_factory=set)  # the inputs that are not moved
    nans_given: list[NonFiniteInput] = field(default_factory=list, init=False)
    given: Inputs = field(default=Inputs(()), init=False)
    inputs: Inputs = field(default=Inputs(()), init=False)  # the same, at the sizes that the probes use

    def __post_init__(self) -> None:
        self.remember()

    @property
    def files(self) -> set[str]:
        return set(filter(sites.is_users, (self.file, *map(layers.file_of, self.model.modules()))))

    def use(self, inputs: Inputs) -> None:
        """Their own NaN would hide the model's, and every probe's result, so other values take its place."""

        def clean(name: str, tensor: torch.Tensor) -> torch.Tensor:
            with unobserved():
                is_readable = tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested
                if not is_readable or facts(tensor).blank or not (holes := tensor.isnan()).any():
                    return tensor
                made = place_of(facts(tensor).origin)
                self.nans_given.append(NonFiniteInput(name, int(holes.sum()), tensor.numel(), made))
                return torch.where(holes, torch.randn_like(tensor), tensor)

        self.given = axes.located(self.model, inputs.changed(clean), self.recipe.guessed)
        self.inputs = self.sized(self.recipe)

    def sized(self, recipe: Recipe) -> Inputs:
        """What had no values because it was too large gets some."""

        def filled(_: str, tensor: torch.Tensor) -> torch.Tensor:
            if capacity.has_values([tensor]):
                return tensor
            values = torch.rand_like(tensor) if tensor.is_floating_point() else torch.zeros_like(tensor)
            return values.requires_grad_(tensor.requires_grad)

        resized = axes.with_batch(self.given, recipe.batch) if recipe.batch else self.given
        resized = axes.with_length(resized, recipe.length) if recipe.length else resized
        resized = axes.with_sides(resized, recipe.sides) if recipe.sides else resized
        return resized if resized is self.given else resized.changed(filled)

    def remember(self) -> None:
        """From now on, `reset` leads back to the model as it is."""
        is_only_copy = self.build is None and self.recipe.fits
        self._home = self.device
        self._snapshot = Snapshot(self.model, capacity.weights_limit() if is_only_copy else WORTH_COPYING)

    def reset(self) -> None:
        self.device = self._home
        if not self._snapshot.restore() and self.build:
            self.rebuild(self._home)

    def rebuild(self, device: str) -> None:
        """A constructor may put things on the device itself, where no move reaches them."""
        if self.build is None:
            self.reset()
            self.move_to(device)
            return
        self.model = nn.Identity()  # or two would be held at once
        self.remember()
        self.model = self.build()
        self.set_up(device)

    def set_up(self, device: str) -> None:
        """Of a model that has just been built."""
        self.device = HOST
        self.materialise()
        self.move_to(device)
        self.remember()

    def materialise(self) -> None:
        """Lazy layers have no parameters until they have run."""
        if self.inputs.arguments and any(map(nn.parameter.is_lazy, self.model.parameters())):
            with violations.collected():
                self.forward()

    def move_to(self, device: str) -> None:
        """Until the next `reset`."""
        self.device = device
        self.model.to(device)

    def batch(self, inputs: Inputs | None = None) -> Inputs:
        """A fresh copy on the device, since a model may change its inputs."""

        def fresh(name: str, tensor: torch.Tensor) -> torch.Tensor:
            moved = tensor.detach().to(HOST if name in self.on_host else self.device, copy=True)
            return moved.requires_grad_(tensor.requires_grad)

        return (inputs or self.inputs).changed(fresh)

    def lightly(self) -> contextlib.AbstractContextManager[None]:
        """For a pass whose operators no observer needs. A busy model on the CPU then runs with only its calls seen."""
        is_safe = self.recipe.fits and not self.recipe.heavy and machine.kind == HOST  # no blanks, and no pretence
        return compat.modes_removed() if self.recipe.busy and is_safe else contextlib.nullcontext()

    def forward(self, inputs: Inputs | None = None) -> Any:
        return self.batch(inputs).call(self.model)

    def step(
        self, inputs: Inputs | None = None, seed: int = 0, loss_of: Loss | None = None, autocast: str | None = None
    ) -> Step:
        reseed(seed)
        self.model.train()  # an override may return nothing
        with compat.functions_off():
            self.model.zero_grad()
        return Step(self.model, self.batch(inputs), loss_of or self.loss or random_projection, autocast)
