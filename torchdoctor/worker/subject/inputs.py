"""The arguments of one call of a model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from torchdoctor.records.inputs import DTYPES, InputSpec, TensorSpec
from torchdoctor.worker import compat
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.tracing import containers
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.storages import dtype_name

Change = Callable[[str, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Argument:
    name: str
    value: Any
    by_keyword: bool


@dataclass(frozen=True)
class Inputs:
    arguments: tuple[Argument, ...]
    batch_axis: int | None = None  # of the first tensor
    batch_evidence: str | None = None

    @classmethod
    def of(cls, model: nn.Module, args: Iterable[Any], kwargs: dict[str, Any]) -> "Inputs":
        names = list(signatures.signature_of(model.forward).parameters)
        positional = (Argument(names[i] if i < len(names) else f"input{i}", v, False) for i, v in enumerate(args))
        return cls((*positional, *(Argument(name, value, True) for name, value in kwargs.items())))

    @classmethod
    def from_specs(cls, model: nn.Module, specs: Iterable[InputSpec]) -> "Inputs":
        with compat.functions_off():
            generator = torch.default_generator.clone_state().manual_seed(0)
        specs = list(specs)
        values = [(spec.name, map_leaves(spec.value, lambda leaf: _make(leaf, generator))) for spec in specs]
        # A name is only a label where forward does not know it: `x=` for `nn.Sequential`'s `input`.
        parameters = signatures.signature_of(model.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        kwargs = {name: value for name, value in values if name and (name in parameters or takes_any)}
        inputs = cls.of(model, [value for name, value in values if name not in kwargs], kwargs)
        order = list(parameters)
        ordered = sorted(inputs.arguments, key=lambda a: order.index(a.name) if a.name in order else len(order))
        marks = [spec.value.batch_axis for spec in specs if isinstance(spec.value, TensorSpec)]
        axis = marks[0] if marks else None
        return cls(tuple(ordered), axis, None if axis is None else "`--input` marks it")

    def call(self, model: Callable[..., Any]) -> Any:
        args = [argument.value for argument in self.arguments if not argument.by_keyword]
        return model(*args, **{argument.name: argument.value for argument in self.arguments if argument.by_keyword})

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((a.name, tensor) for a in self.arguments for tensor in tensors_within(a.value))

    def changed(self, change: Change) -> "Inputs":
        """A tensor passed twice, as in `attention(x, x, x)`, stays one tensor."""
        done: dict[int, torch.Tensor] = {}

        def once(name: str, leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and id(leaf) not in done:
                done[id(leaf)] = change(name, leaf)
            return done.get(id(leaf), leaf)

        mapped = (replace(a, value=map_leaves(a.value, lambda leaf, a=a: once(a.name, leaf))) for a in self.arguments)  # type: ignore[misc]
        return replace(self, arguments=tuple(mapped))

    def describe(self) -> tuple[str, ...]:
        def spec(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor):
                return TensorSpec(dtype_name(leaf.dtype), tuple(leaf.shape))
            return leaf if isinstance(leaf, int | float | str | None) else _Named(type(leaf).__name__)

        return tuple(str(InputSpec(a.name, map_leaves(a.value, spec)))[:200] for a in self.arguments)


class _Named(str):
    def __repr__(self) -> str:
        return f"<{self}>"


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    def opens(item: Any) -> bool:
        return isinstance(item, SimpleNamespace) or next(tensors_within(item), None) is not None

    if isinstance(value, PackedSequence):  # its batch sizes are no input, and must stay on the CPU
        return value._replace(data=data) if isinstance(data := change(value.data), torch.Tensor) else change(value)
    return containers.mapped(value, change, opens)


def _make(spec: Any, generator: torch.Generator) -> Any:
    if not isinstance(spec, TensorSpec):
        return spec
    dtype = getattr(torch, DTYPES[spec.dtype])
    if isinstance(spec.fill, tuple):
        return torch.tensor(spec.fill).to(dtype)
    if spec.fill is not None:
        return torch.full(spec.shape, spec.fill).to(dtype)
    if dtype.is_floating_point or dtype.is_complex:
        if spec.below is None:
            return torch.randn(spec.shape, generator=generator, dtype=dtype)
        # Clear of both ends, where a logarithm of the input or of its complement would be infinite.
        return torch.empty(spec.shape, dtype=dtype).uniform_(0.05 * spec.below, 0.95 * spec.below, generator=generator)
    below = int(spec.below or 2)
    return torch.randint(int(below > 4), below, spec.shape, generator=generator).to(dtype)  # 0 is often padding
