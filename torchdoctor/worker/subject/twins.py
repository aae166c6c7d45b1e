"""Build a model again from the arguments that its constructor was given, as whoever loads a checkpoint does."""

import weakref
from typing import Any

from torch import nn

from torchdoctor.worker.tracing import containers, layers


def twin_of(model: nn.Module) -> nn.Module:
    """Modules among the arguments are built again too. Raises if an argument is gone, or was never seen."""
    twins: dict[int, nn.Module] = {}

    def again(value: Any) -> Any:
        if not isinstance(value, weakref.ref):
            return value
        if (held := value()) is None:
            raise LookupError("an argument of the constructor has been freed")
        return build(held) if isinstance(held, nn.Module) else held

    def build(module: nn.Module) -> nn.Module:
        if (arguments := layers.construction_of(module).arguments) is None:
            raise LookupError("it was built in another process")
        if id(module) not in twins:
            args, kwargs = containers.mapped(arguments, again, only=layers.PLAIN)
            twins[id(module)] = type(module)(*args, **kwargs)
        return twins[id(module)]

    return build(model)
