"""What the model computes, so that a fix which should not change it can be held to that."""

from collections.abc import Iterator
from typing import Any

import torch

from torchdoctor.records.common import Observation
from torchdoctor.records.fixes import Outputs
from torchdoctor.worker import channel
from torchdoctor.worker.devices import violations
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.step import outputs_in, reseed
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.containers import map_tensors
from torchdoctor.worker.tracing.tracer import unobserved

SAMPLES = 64


class _SameWeights(torch.overrides.TorchFunctionMode):
    """Each depends on its shape alone: once layers are registered, `apply` rightly gives them other first values."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_a_question = function.__name__ in ("__get__", "__set__", "data_ptr", "size", "dim")
        args, kwargs = (args, kwargs) if is_a_question else map_tensors((args, kwargs), _replaced)
        return function(*args, **kwargs or {})


def _replaced(tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_leaf and tensor.requires_grad and tensor.numel()):
        return tensor
    values = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()), device="cpu")
    if tensor.dim() > 1:
        values = (values - 0.5) * (12 * len(tensor) / tensor.numel()) ** 0.5  # keeps the size of what passes through
    return values.to(tensor)


@probe(needs={Need.VALUES, Need.FIXING}, passes=1, feeds=set())
def outputs(subject: Subject) -> Iterator[Observation]:
    with channel.tolerating() as failed, violations.collected():
        reseed(0)
        subject.model.train()
        batch = subject.batch().changed(lambda _, tensor: tensor.detach())
        with _SameWeights():
            results = outputs_in(batch.call(subject.model))
        with unobserved():
            flat = [result.flatten() for result in results]
            samples = tuple(float(value) for each in flat for value in each[:: len(each) // SAMPLES + 1].tolist())
    if not failed:  # other probes say why
        yield Outputs(layers.path_of(subject.model), tuple(tuple(result.shape) for result in results), samples)
