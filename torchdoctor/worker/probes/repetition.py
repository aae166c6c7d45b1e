"""A list of layers that holds one of them several times."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.rules.repeated_layer import RepeatedLayer
from torchdoctor.worker.probes import probe
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers, sites


@probe(passes=0, feeds={"repeated-layer"})
def repetition(subject: Subject) -> Iterator[Observation]:
    for owner in subject.model.modules():
        is_written = layers.is_builtin(owner) or sites.is_users(layers.file_of(owner))
        for held in (owner, *owner.children()) if owner is subject.model else owner.children():
            if is_written and isinstance(held, nn.ModuleList | nn.Sequential):
                counts = Counter(entry for entry in held if entry is not None and _has_a_matrix(entry))
                for entry, count in counts.most_common(1):
                    if count > 1:
                        built = layers.describe(held).built
                        yield RepeatedLayer(
                            layers.describe(entry),
                            built,
                            count,
                            has_own_name=held is not owner and entry in owner.children(),
                        )


def _has_a_matrix(module: nn.Module) -> bool:
    """An activation is often listed many times, and PReLU's slope is then shared on purpose."""
    return any(nn.parameter.is_lazy(weight) or weight.dim() > 1 for weight in module.parameters())
