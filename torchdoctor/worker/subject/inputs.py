"""The arguments of one call of a model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from torchdoctor.records.inputs import InputSpec, TensorSpec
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
class Clue:
    """What a provider has seen of the batch: its axis, or how many samples or steps there are."""

    words: str
    axis: int | None = None
    samples: int | None = None
    steps: int | None = None
    is_name: bool = False  # only a name in the code says so


@dataclass(frozen=True)
class Inputs:
    arguments: tuple[Argument, ...]
    clues: tuple[Clue, ...] = ()  # the best first
    batch_axis: int | None = None  # of the first tensor, once `axes.located` has found it
    batch_evidence: str | None = None

    @classmethod
    def of(cls, model: nn.Module, args: Iterable[Any], kwargs: dict[str, Any]) -> "Inputs":
        names = list(signatures.signature_of(model.forward).parameters)
        positional = (Argument(names[i] if i < len(names) else f"input{i}", v, False) for i, v in enumerate(args))
        return cls((*positional, *(Argument(name, value, True) for name, value in kwargs.items())))

    @property
    def lead(self) -> Any:
        """The first tensor, if there is one."""
        return next((tensor for _, tensor in self.tensors()), None)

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

    def copied(self) -> "Inputs":
        return self.changed(lambda _, tensor: tensor.detach().clone().requires_grad_(tensor.requires_grad))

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
