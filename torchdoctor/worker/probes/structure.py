"""The tree of modules, with the shapes that pass through each. It rides on another probe's forward."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from torchdoctor.records.structure import Branch, ModuleTree
from torchdoctor.worker import channel, compat
from torchdoctor.worker.providers.live_sites import own_code
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.storages import dtype_name
from torchdoctor.worker.tracing.tracer import Observer, tracer

MAX_BRANCHES = 3000
MAX_TENSORS = 4


class _Shapes(Observer):
    def __init__(self) -> None:
        self.inputs: dict[int, str] = {}
        self.outputs: dict[int, str] = {}

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if id(module) not in self.inputs:
            self.inputs[id(module)] = _spelt((*args, *kwargs.values()))

    def left(self, module: nn.Module, output: Any) -> None:
        if id(module) not in self.outputs:
            self.outputs[id(module)] = _spelt(output)


def _spelt(value: Any) -> str:
    tensors = [tensor for tensor in tensors_within(value) if not tensor.is_nested]
    shapes = [f"{dtype_name(t.dtype)}[{','.join(map(str, t.shape))}]" for t in tensors[:MAX_TENSORS]]
    return ", ".join(shapes + ["..."] * (len(tensors) > MAX_TENSORS))


@contextlib.contextmanager
def recording(model: nn.Module) -> Iterator[None]:
    """The tree is sent even if forward fails, when it shows how far the shapes got."""
    try:
        with tracer.watching(_Shapes()) as shapes:
            yield
    finally:
        with compat.functions_off():
            channel.send(_tree(model, shapes))


def _tree(model: nn.Module, shapes: _Shapes) -> ModuleTree:
    named = list(model.named_modules())
    branches = (
        Branch(
            replace(layers.describe(module), path=path),
            sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p)),
            shapes.inputs.get(id(module)),
            shapes.outputs.get(id(module)),
        )
        for path, module in named[:MAX_BRANCHES]
    )
    kinds = {kind for _, module in named for kind in type(module).__mro__}
    classes = sorted({(code.co_filename, kind.__name__) for kind in kinds for code in own_code(kind)})
    return ModuleTree(tuple(branches), max(len(named) - MAX_BRANCHES, 0), tuple(classes))
