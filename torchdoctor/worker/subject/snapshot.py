"""Put a model back as it was built, which is much quicker than initialising its weights again."""

from typing import Any

import torch
from torch import nn

from torchdoctor.records.units import MIB
from torchdoctor.worker import compat
from torchdoctor.worker.tracing import containers, holdings
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import unobserved

WORTH_COPYING = MIB // 4


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        held = [holding.value for holding in holdings.holdings(model)]
        modules = [module for root in (model, *held) if isinstance(root, nn.Module) for module in root.modules()]
        self._attributes = {module: dict(vars(module)) for module in modules}
        self._outline = self._contents()
        tensors = [t for module in modules for t in (*module.parameters(False), *module.buffers(False))]
        tensors += [value for value in held if isinstance(value, torch.Tensor)]
        self._buffers = {module: dict(compat.buffers_of(module)) for module in modules}
        self._is_plain = not any(nn.parameter.is_lazy(tensor) or tensor.is_inference() for tensor in tensors)
        with unobserved():
            self._tensors = [(t, _mark(t), t.clone() if _is_small(t) else None) for t in tensors if self._is_plain]

    def _contents(self) -> list[Any]:
        """What the attributes hold, by identity: a list that has grown, or a new child, cannot be undone."""
        values = [value for attributes in self._attributes.values() for value in attributes.values()]
        return [
            [id(part) for part in containers.split(value, holdings.is_users_object)[0]]
            for value in values
            if not isinstance(value, nn.Module)
        ]

    def restore(self) -> bool:
        """False if only building it again will do."""
        for module, attributes in self._attributes.items():
            vars(module).clear()
            vars(module).update(attributes)
            compat.buffers_of(module).update(self._buffers[module])
        with unobserved():
            for tensor, mark, copy in self._tensors:
                now = _mark(tensor)
                if now != mark if copy is None else now[0] != mark[0]:
                    return False
            for tensor, _, copy in self._tensors:
                tensor.grad = None
                if copy is not None:
                    tensor.data.copy_(copy)
        return self._is_plain and self._contents() == self._outline


def _mark(tensor: torch.Tensor) -> tuple[Any, ...]:
    known = facts(tensor)
    identity = known.number, known.blank, tensor.requires_grad, tensor.is_leaf, len(compat.tensor_hooks(tensor))
    return identity, known.origin, compat.version(tensor)


def _is_small(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_meta and 0 not in tensor.stride()
    return is_dense and tensor.nbytes <= WORTH_COPYING and not facts(tensor).blank
