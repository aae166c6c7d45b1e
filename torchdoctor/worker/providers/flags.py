"""What `--init` and `--input` say. Settings and guesses are spelt in the same way."""

import ast
import pkgutil
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from torchdoctor.records.inputs import DTYPES, InputSpec, TensorSpec, parse_input
from torchdoctor.source import reading
from torchdoctor.worker import compat
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.subject.inputs import Clue, Inputs, map_leaves


class Passthrough(nn.Module):
    """Stands in for a module that the constructor wants to be given: `passthrough()` in `--init`."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return next(iter((*args, *kwargs.values())))


class Namespace(SimpleNamespace):
    """`namespace(a=1)` in `--init`. Classes of settings let a value be read by attribute or by key."""

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __contains__(self, name: str) -> bool:
        return name in vars(self)

    def keys(self) -> Iterable[str]:
        return vars(self).keys()

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)


def arguments(init: str, names: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    helpers = {
        "torch": torch,
        "nn": nn,
        "namespace": Namespace,
        "passthrough": Passthrough,
        "imported": pkgutil.resolve_name,
    }
    namespace = {**helpers, **names, "arguments": lambda *args, **kwargs: (args, kwargs)}
    return eval(compile(ast.Expression(reading.parse_arguments(init)), "<--init>", "eval"), namespace)


def inputs(model: nn.Module, given: Iterable[str | InputSpec]) -> Inputs:
    with compat.functions_off():
        generator = torch.default_generator.clone_state().manual_seed(0)
    specs = [parse_input(spec) if isinstance(spec, str) else spec for spec in given]
    values = [(spec.name, map_leaves(spec.value, lambda leaf: make(leaf, generator))) for spec in specs]
    # A name is only a label where forward does not know it: `x=` for `nn.Sequential`'s `input`.
    parameters = signatures.signature_of(model.forward).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    kwargs = {name: value for name, value in values if name and (name in parameters or takes_any)}
    made, order = Inputs.of(model, [value for name, value in values if name not in kwargs], kwargs), list(parameters)
    ordered = sorted(made.arguments, key=lambda a: order.index(a.name) if a.name in order else len(order))
    marks = [spec.value.batch_axis for spec in specs if isinstance(spec.value, TensorSpec)]
    return Inputs(tuple(ordered), tuple(Clue("`--input` marks it", axis) for axis in marks[:1]))


def make(spec: Any, generator: torch.Generator) -> Any:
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
