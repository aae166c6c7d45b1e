"""Spell a script's own values as `--init` and `--input` would give them."""

import dataclasses
import inspect
import io
import math
import operator
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import nn

from torchdoctor.records.inputs import TensorSpec
from torchdoctor.records.units import MIB
from torchdoctor.worker import channel
from torchdoctor.worker.devices.machine import HOST
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.storages import dtype_name, facts

MOST_ITEMS, MOST_NESTED = 64, 6
LARGEST_KEPT = 16 * MIB
Arguments = Callable[[Any], dict[str, Any] | None]  # that a module of the user's was built with


class Unspellable(Exception):
    """No text would make this value again."""


class Speller:
    def __init__(self, read: Collection[str], arguments_of: Arguments) -> None:
        """`read` holds every name that the models' code uses. Settings have many more, which are left out."""
        self._read, self._arguments_of = read, arguments_of
        self.is_exact = True
        self.kept: dict[str, bytes] = {}

    def keywords(self, values: Mapping[str, Any], depth: int = 0) -> list[str]:
        spelt = []
        for name, value in values.items():
            try:
                spelt.append(f"{name}={self._value(value, depth + 1)}")
            except Unspellable:
                self.is_exact = False
                if pickled := _pickled(value):
                    self.kept[label := name if name not in self.kept else f"{name}{len(self.kept)}"] = pickled
                    spelt.append(f"{name}=from_script({label!r})")
        return spelt

    def _value(self, value: Any, depth: int) -> str:
        value = value.item() if isinstance(value, np.generic) else value
        if depth > MOST_NESTED:
            raise Unspellable
        if isinstance(value, torch.device):
            return "torch.device('cuda')"  # whichever is probed
        if isinstance(value, str | os.PathLike):
            return repr("cuda" if value == "cpu" else "".join(os.fspath(value)))
        if value is None or type(value) in (bool, int, float, range) or isinstance(value, torch.dtype):
            return repr(value) if not isinstance(value, float) or math.isfinite(value) else f"float('{value}')"
        if isinstance(value, torch.Tensor | np.ndarray):
            return self._array(value)
        if inspect.isclass(value) or inspect.isroutine(value):
            return _named(value)
        if isinstance(value, nn.Module):
            return self._module(value, depth)
        if isinstance(value, Sequence):
            return self._sequence(value, depth)
        return self._object(value, depth)

    def _array(self, value: Any) -> str:
        self.is_exact = False
        tensor = torch.as_tensor(value) if isinstance(value, torch.Tensor) or value.dtype.kind in "biuf" else None
        if tensor is None or tensor.layout != torch.strided or not tensor.numel():
            raise Unspellable
        shape = list(tensor.shape)
        made = (
            f"torch.rand({shape})" if tensor.is_floating_point() else f"torch.randint({int(tensor.max()) + 1}, {shape})"
        )
        made += f".to({tensor.dtype})" * (tensor.dtype not in (torch.float32, torch.int64))
        return made + (".numpy()" if isinstance(value, np.ndarray) else ".cuda()" * _is_on_device(value))

    def _module(self, module: nn.Module, depth: int) -> str:
        if (arguments := self._arguments_of(module)) is not None:
            return (
                f"{_named(type(module))}({', '.join(f'{k}={self._value(v, depth + 1)}' for k, v in arguments.items())})"
            )
        if isinstance(module, nn.Sequential | nn.ModuleList):
            parts = ", ".join(self._value(part, depth + 1) for part in module)
            return f"nn.Sequential({parts})" if isinstance(module, nn.Sequential) else f"nn.ModuleList([{parts}])"
        if layers.is_builtin(module) and not any(module.children()):
            return f"nn.{module!r}"
        raise Unspellable

    def _sequence(self, items: Sequence[Any], depth: int) -> str:
        if len(items) > MOST_ITEMS:
            self.is_exact = False
            return f"[{self._value(items[0], depth + 1)}] * {len(items)}"
        spelt = [self._value(item, depth + 1) for item in items]
        return f"({', '.join(spelt)}{',' * (len(spelt) == 1)})" if isinstance(items, tuple) else f"[{', '.join(spelt)}]"

    def _object(self, value: Any, depth: int) -> str:
        if type(value) is dict and len(value) <= MOST_ITEMS:
            known = {key: item for key, item in value.items() if key in self._read or len(value) <= MOST_ITEMS // 4}
            return (
                "{" + ", ".join(f"{self._value(k, depth)}: {self._value(v, depth + 1)}" for k, v in known.items()) + "}"
            )
        if dataclasses.is_dataclass(type(value)) and type(value).__module__ != "__main__":
            fields = {each.name: getattr(value, each.name) for each in dataclasses.fields(value) if each.init}
            return f"{_named(type(value))}({', '.join(self.keywords(fields, depth))})"
        if hasattr(type(value), "to_diff_dict"):  # a configuration of transformers
            return f"{_named(type(value))}(**{value.to_diff_dict()!r})"
        names = [str(key) for key in value] if isinstance(value, Mapping) else dir(value)
        fields = {
            name: _field(value, name) for name in names if name in self._read and name.isidentifier() and name[0] != "_"
        }
        if isinstance(value, Mapping) and len(value) > MOST_ITEMS and len(fields) < MOST_ITEMS // 16:  # a vocabulary
            self.is_exact = False
            return f"{{str(n): n for n in range({len(value)})}}"
        has_behaviour = not isinstance(value, Mapping) and any(map(inspect.ismethod, fields.values()))
        if not fields or (has_behaviour and _pickled(value)):
            raise Unspellable
        fields = {name: each for name, each in fields.items() if not inspect.ismethod(each)}
        return f"namespace({', '.join(self.keywords(fields, depth))})"


def _is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu or facts(tensor).device != HOST


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A simulated device is no part of a tensor's pickle."""
        if type(value) is torch.Tensor and _is_on_device(value):
            return operator.methodcaller("cuda"), (value.detach().clone(),)
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes | None:
    with channel.tolerating():
        _Pickler(stream := io.BytesIO()).dump(value)
        return stream.getvalue() if stream.tell() <= LARGEST_KEPT else None
    return None


def _field(owner: Any, name: str) -> Any:
    return owner[name] if isinstance(owner, Mapping) else getattr(owner, name, None)


def _named(thing: Any) -> str:
    name, module = getattr(thing, "__qualname__", "<"), getattr(thing, "__module__", None) or "torch"
    for prefix, owner in ("nn", nn), ("nn.functional", nn.functional), ("torch", torch):
        if getattr(owner, short := getattr(thing, "__name__", ""), None) is thing:
            return f"{prefix}.{short}"
    if "<" in name or module == "__main__" or inspect.ismethod(thing):
        raise Unspellable
    return f"imported('{module}:{name}')"


def input_of(name: str, value: Any, batch: tuple[int, int] | None) -> Any:
    """The value of an `InputSpec`. `batch` is the size that the script was held to, and its own."""
    if isinstance(value, torch.Tensor):
        spec = _tensor(value, vocabulary.role_of(name))
        axis = spec.shape.index(batch[0]) if batch and batch[0] in spec.shape[:2] else None
        if batch and axis is not None and not isinstance(spec.fill, tuple):
            return replace(spec, shape=(*spec.shape[:axis], batch[1], *spec.shape[axis + 1 :]), batch_axis=axis or None)
        return spec
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Mapping):
        return {key: input_of(str(key), item, batch) for key, item in value.items()}
    if type(value) in (list, tuple) and len(value) <= MOST_ITEMS:
        return type(value)(input_of(name, item, batch) for item in value)
    if isinstance(value, SimpleNamespace) or sites.is_users(
        inspect.getfile(type(value)) if hasattr(value, "__dict__") else "<"
    ):
        return SimpleNamespace(**{key: input_of(key, item, batch) for key, item in vars(value).items()})
    raise Unspellable


def _tensor(tensor: torch.Tensor, role: vocabulary.Role) -> TensorSpec:
    """Its values keep their range. A mask hides nothing, and lengths are all the longest."""
    if tensor.layout != torch.strided or not tensor.numel():
        raise Unspellable
    spec = TensorSpec(dtype_name(tensor.dtype), tuple(tensor.shape))
    if facts(tensor).blank or tensor.is_complex():
        return spec
    low, high = tensor.min().item(), tensor.max().item()
    if role == "mask" or (role == "lengths" and not tensor.is_floating_point()):
        return replace(spec, fill=tensor.flatten()[0].item() if role == "mask" else high)
    if low == high and (not tensor.is_floating_point() or low == 1):
        return replace(spec, fill=low)
    if tensor.is_floating_point():
        return replace(spec, below=1) if low >= 0 else spec
    return replace(spec, below=int(high) + 1)
