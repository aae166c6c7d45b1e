"""A model made ready for experiments that compare whole passes, and the passes that several of them need.

Such experiments run unobserved, and only the model's own calls are watched. Each pass starts from the same state.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from torchdoctor.records.proofs import Proved
from torchdoctor.records.units import MIB
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses.comparing import is_masklike, outputs_differ, shaken
from torchdoctor.worker.analyses.recording import Recording, is_plain
from torchdoctor.worker.subject import axes, capacity, effort, preparation
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.snapshot import WORTH_COPYING, Snapshot
from torchdoctor.worker.subject.step import reseed
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings, layers
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.tracer import tracer, unobserved

SMALL_MODEL = 64 * MIB
HELD_AT_ONCE = 8
Answer = TypeVar("Answer")


def labelled(inputs: Inputs) -> dict[str, torch.Tensor]:
    """Each tensor once, by the name that a finding gives it."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for argument in inputs.arguments:
        parts = argument.value.items() if isinstance(argument.value, dict) else ()
        keys = {id(part): repr(key) for key, part in parts}
        for number, tensor in enumerate(tensors_within(argument.value)):
            label = argument.name if tensor is argument.value else f"{argument.name}[{keys.get(id(tensor), number)}]"
            if is_plain(tensor) and tensor.numel():
                found.setdefault(id(tensor), (label, tensor))
    return dict(found.values())


def with_values(inputs: Inputs, values: dict[str, torch.Tensor]) -> Inputs:
    new = {
        id(old): values[label].requires_grad_(old.requires_grad)
        for label, old in labelled(inputs).items()
        if label in values
    }
    return inputs.changed(lambda _, tensor: new.get(id(tensor), tensor))


def shared(question: Callable[["Bench"], Answer]) -> Callable[["Bench"], Answer]:
    """For what several probes ask of one bench, and costs passes."""

    @functools.wraps(question)
    def ask(bench: "Bench") -> Answer:
        if question not in bench.answers:
            bench.answers[question] = question(bench)
        return bench.answers[question]

    return ask


class Bench:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.model = subject, subject.model
        self.answers: dict[Any, Any] = {}
        self._dispatch, self._needs_grad = compat.dispatch_as_now(), False
        self._draws: dict[bool, bool] = {}  # in training and in eval mode, once a pass has shown it
        self._as_built = self._noisy = self._snapshot()
        with unobserved():
            self.inputs = subject.inputs.changed(lambda _, t: t.detach().cpu().requires_grad_(t.requires_grad))
            self.tensors = labelled(self.inputs)
            self.fresh_state = {
                name: value.shape
                for name, value in self.model.state_dict().items()
                if torch.is_tensor(value) and not nn.parameter.is_lazy(value)
            }
            self._prime()
            self._noisy = self._snapshot()

    def _snapshot(self) -> Snapshot:
        return Snapshot(self.model, SMALL_MODEL if self.is_small else WORTH_COPYING)

    def _prime(self) -> None:
        """Some layers initialise themselves from their first batch. Batch norm gets real statistics, without which
        many networks ignore their input."""
        norms = {norm: norm.momentum for norm in self.model.modules() if isinstance(norm, compat.BatchNorm)}

        def first_pass() -> Recording:
            preparation.perturb(self.model, faint_too=True)
            for norm in norms:
                norm.momentum = 1.0
            return self.record(training=True, afresh=False)

        if (first := first_pass()).error:
            self._as_built.restore()
            self._needs_grad = True  # forward may differentiate
            first = self._must(first_pass())
        held = (holding for holding in holdings.holdings(self.model) if isinstance(holding.value, torch.Tensor))
        self.kept_from_first_call = {
            each.path for each in held if (maker := first.maker_of(each.value)) and maker.sources
        }
        for norm, momentum in norms.items():
            norm.momentum = momentum

    @contextlib.contextmanager
    def observed(self, with_grad: bool = False) -> Iterator[None]:
        """For the user's code. What it sends is not for these experiments to tell."""
        with (
            self._dispatch(),
            compat.functions_on(),
            torch.set_grad_enabled(with_grad or self._needs_grad),
            channel.held_back(),
        ):
            yield

    @contextlib.contextmanager
    def as_built(self) -> Iterator[None]:
        """Passes start from the model's own initialisation, with no noise added."""
        noisy, self._noisy = self._noisy, self._as_built
        try:
            yield
        finally:
            self._noisy = noisy

    def restore(self) -> None:
        self._noisy.restore()

    def record(
        self,
        inputs: Inputs | None = None,
        training: bool = False,
        afresh: bool = True,
        model: nn.Module | None = None,
        with_grad: bool = False,
    ) -> Recording:
        """With no inputs, those of the subject, and then its loss too. A failure is kept in the recording."""
        if afresh:
            self.restore()
        model = self.model if model is None else model
        with self.observed(with_grad):
            batch = self.subject.batch(inputs or self.inputs)
            with unobserved():
                recording = Recording(labelled(batch))
            with channel.tolerating() as failed:
                model.train(training)
                reseed(0)
                draws = self._draws.get(training, self._draws.get(True, True))  # only operators show which call does
                with contextlib.nullcontext() if draws else self.subject.lightly(), tracer.watching(recording):
                    recording.result = batch.call(model)
                    if self.subject.loss and inputs is None:
                        with channel.tolerating():  # it was captured in one mode, and the other may return less
                            recording.scored = self.subject.loss(recording.result)
        recording.error = next(iter(failed), None)
        if not failed:
            self._draws.setdefault(training, any(node.draws for node in recording.nodes))
        return recording

    def attempt(self, inputs: Inputs, training: bool = False, afresh: bool = True) -> Recording | None:
        """None if the model refuses these inputs."""
        recording = self.record(inputs, training, afresh)
        return None if recording.error else recording

    @staticmethod
    def _must(recording: Recording) -> Recording:
        if recording.error:
            raise recording.error
        return recording

    @functools.cached_property
    def base(self) -> Recording:
        return self._must(self.record())

    @functools.cached_property
    def train(self) -> Recording:
        return self._must(self.record(training=True))

    @functools.cached_property
    def signals(self) -> dict[str, torch.Tensor]:
        """The inputs that carry what the prediction is made from: no masks, lengths or labels."""
        reaching = self.base.head.sources if self.base.head else ()
        used = {label: tensor for label, tensor in self.tensors.items() if label in reaching and tensor.dim() > 1}
        data = {label: tensor for label, tensor in used.items() if not is_masklike(tensor)}
        return data or {label: tensor for label, tensor in used.items() if tensor is self.inputs.lead}

    @functools.cached_property
    def other_inputs(self) -> Inputs:
        return with_values(self.inputs, {label: shaken(tensor) for label, tensor in self.signals.items()})

    @functools.cached_property
    def other(self) -> Recording | None:
        """Of other values in every signal."""
        return self.attempt(self.other_inputs) if self.signals else None

    @functools.cached_property
    def is_steady(self) -> bool:
        """If the same inputs give another result, no comparison of passes means anything."""
        base, again = self.base, self.attempt(self.inputs)
        return again is not None and not outputs_differ(base, again)

    @functools.cached_property
    def other_batch(self) -> Recording | None:
        """Of another number of samples, which no other axis has if that can be helped."""
        if not (count := axes.batch_of(self.inputs)):
            return None
        sizes = {size for tensor in self.tensors.values() for size in tensor.shape}
        size = next((size for size in (2, 5, 7) if size not in sizes), count + 1)
        return self.record(axes.with_batch(self.inputs, size))

    @property
    def is_small(self) -> bool:
        return capacity.weight_bytes(self.model) <= SMALL_MODEL

    @property
    def is_guessed(self) -> bool:
        return self.subject.recipe.guessed

    def proved(self, quality: str) -> Proved:
        return Proved(quality, layers.path_of(self.model))


def lightened(subject: Subject) -> bool:
    """Several recordings are held at once. Shrinks the subject's inputs until they fit, or says that they cannot."""
    recipe = subject.recipe
    sides = axes.sides_of(subject.inputs) or ()
    smaller = [replace(recipe, batch=2), replace(recipe, batch=2, sides=tuple(min(side, 64) for side in sides) or None)]
    for each in (recipe, *smaller) if recipe.heavy else ():
        with channel.tolerating():
            inputs = subject.sized(each)
            if effort.bytes_made(subject, inputs) <= capacity.working_limit() // HELD_AT_ONCE:
                if each is not recipe:
                    subject.inputs, subject.loss = inputs, None
                return True
    return not recipe.heavy
