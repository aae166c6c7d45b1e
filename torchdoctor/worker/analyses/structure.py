"""What a model is made of: its weights, and its modules with the shapes that pass through each."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.memory import LargeTensor, Parameters
from torchdoctor.records.structure import Branch, ModuleTree
from torchdoctor.worker import compat
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.storages import dtype_name, operand
from torchdoctor.worker.tracing.tracer import Observer

MAX_BRANCHES = 3000
MAX_TENSORS = 4


class Shapes(Observer):
    def __init__(self) -> None:
        self.inputs: dict[int, str] = {}
        self.outputs: dict[int, str] = {}

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if id(module) not in self.inputs:
            self.inputs[id(module)] = _spelt((*args, *kwargs.values()))

    def left(self, module: nn.Module, output: Any) -> None:
        if id(module) not in self.outputs:
            self.outputs[id(module)] = _spelt(output)

    def tree_of(self, model: nn.Module) -> ModuleTree:
        named = list(model.named_modules())
        branches = (
            Branch(
                replace(layers.describe(module), path=path),
                sum(p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p)),
                self.inputs.get(id(module)),
                self.outputs.get(id(module)),
            )
            for path, module in named[:MAX_BRANCHES]
        )
        kinds = {kind for _, module in named for kind in type(module).__mro__}
        classes = sorted({(code.co_filename, kind.__name__) for kind in kinds for code in layers.own_code(kind)})
        return ModuleTree(tuple(branches), max(len(named) - MAX_BRANCHES, 0), tuple(classes))


def _spelt(value: Any) -> str:
    tensors = [tensor for tensor in tensors_within(value) if not tensor.is_nested]
    shapes = [f"{dtype_name(t.dtype)}[{','.join(map(str, t.shape))}]" for t in tensors[:MAX_TENSORS]]
    return ", ".join(shapes + ["..."] * (len(tensors) > MAX_TENSORS))


def weigh(model: nn.Module) -> Iterator[Observation]:
    parameters = [p for p in model.parameters() if not nn.parameter.is_lazy(p)]
    yield Parameters(sum(p.numel() for p in parameters), sum(p.nbytes for p in parameters if not p.is_sparse))
    named = [*model.named_parameters(), *model.named_buffers()]
    named = [(name, t) for name, t in named if not nn.parameter.is_lazy(t) and t.layout == torch.strided]
    if named:
        name, tensor = max(named, key=lambda pair: pair[1].nbytes)
        made = Operation(name, layers.weight(model, name).built, layers.describe(layers.owner_of(model, name)))
        with compat.functions_off():
            largest = operand(tensor, name)
        yield LargeTensor(largest, tensor.nbytes, made, is_weight=True)
