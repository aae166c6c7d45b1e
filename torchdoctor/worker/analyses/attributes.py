"""All that a model holds, saved or not, in a form that shows what has changed. Call it unobserved."""

from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import nn

from torchdoctor.records.common import Span
from torchdoctor.worker.analyses.recording import Node, is_plain
from torchdoctor.worker.tracing import containers, holdings, layers, sites
from torchdoctor.worker.tracing.storages import facts

SAMPLED = 4096  # elements of each tensor


@dataclass(frozen=True)
class Attribute:
    owner: nn.Module
    name: str
    path: str
    is_saved: bool
    tensors: list[torch.Tensor]
    mark: list[Any]

    @property
    def set_at(self) -> Span | None:
        return sites.span_of(layers.site_of_attribute(self.owner, self.name))

    def is_read_by(self, node: Node) -> bool:
        return any(facts(mine) is facts(tensor) for mine in self.tensors for tensor in node.ins)


def attributes_of(model: nn.Module, with_weights: bool = True) -> dict[str, Attribute]:
    saved, found = set(model.state_dict()), {}
    for prefix, owner in model.named_modules():
        weights = owner.named_parameters(recurse=False) if with_weights else ()
        plain = () if layers.is_builtin(owner) and not with_weights else holdings.plain_attributes(owner)
        for name, value in *weights, *owner.named_buffers(recurse=False), *plain:
            if not name.startswith("_torchdoctor"):
                path, items = f"{prefix}.{name}".lstrip("."), _items_in(value)
                tensors = [item for item in items if isinstance(item, torch.Tensor)]
                found[path] = Attribute(owner, name, path, path in saved, tensors, list(map(_mark, items)))
    return found


def changed(before: dict[str, Attribute], after: dict[str, Attribute]) -> list[Attribute]:
    return [now for path, now in after.items() if path not in before or before[path].mark != now.mark]


def _items_in(value: Any) -> list[Any]:
    """`walk` leaves out the numbers in a container."""
    opened = list(containers.walk(value, holdings.is_users_object, holdings.MAX_DEPTH, holdings.MAX_ITEMS))
    parts = (
        part for item in opened for part in containers.split(item, holdings.is_users_object)[0][: holdings.MAX_ITEMS]
    )
    return opened + [part for part in parts if isinstance(part, int | float | str)]


def _mark(item: Any) -> Any:
    if isinstance(item, torch.Tensor) and is_plain(item) and not nn.parameter.is_lazy(item):
        sample = item.detach().flatten()[:: item.numel() // SAMPLED + 1].cpu()
        return item.shape, sample.resolve_conj().contiguous().clone().view(torch.uint8).numpy().tobytes()
    if isinstance(item, numpy.ndarray | numpy.generic):
        return item.ravel()[:: item.size // SAMPLED + 1].tobytes()
    return repr(item) if isinstance(item, int | float | str) else type(item)
