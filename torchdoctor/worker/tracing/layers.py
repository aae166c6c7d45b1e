"""Where each module was built and each of its attributes set, and what it is called in its model."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchdoctor.records.common import Layer, Weight
from torchdoctor.worker import patches
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.sites import Site

# A plain number in the module's `__dict__`: it survives `deepcopy`, and a pickled model does not need us to load.
_KEY = "_torchdoctor_construction"
_constructions: list["Construction"] = []
_paths = WeakIdKeyDictionary()  # a new module often takes the `id` of one that has died


class Construction:
    __slots__ = "assigned", "in_forward", "site"

    def __init__(self, site: Site | None, in_forward: bool) -> None:
        self.site, self.in_forward = site, in_forward
        self.assigned: dict[str, Site] = {}


_UNKNOWN = Construction(None, False)


def construction_of(module: nn.Module) -> Construction:
    number = vars(module).get(_KEY, len(_constructions))
    return _constructions[number] if number < len(_constructions) else _UNKNOWN


def record_construction(module: nn.Module, site: Site | None, in_forward: bool) -> Construction:
    vars(module)[_KEY] = len(_constructions)
    _constructions.append(Construction(site, in_forward))
    return _constructions[-1]


def is_builtin(module: nn.Module) -> bool:
    return bool(type(module).__module__.startswith("torch."))


def file_of(module: nn.Module) -> str:
    """Where its forward is written."""
    forward = inspect.unwrap(type(module).forward)
    return forward.__code__.co_filename if hasattr(forward, "__code__") else "<native>"


def name_layers(model: nn.Module, prefix: str = "") -> None:
    _paths.update((module, path) for path, module in model.named_modules(prefix=prefix))


def path_of(module: nn.Module) -> str:
    return _paths.get(module) or type(module).__name__


def describe(module: nn.Module) -> Layer:
    return Layer(
        type(module).__name__, path_of(module), sites.span_of(construction_of(module).site), is_builtin(module)
    )


def site_of_attribute(module: nn.Module, name: str) -> Site | None:
    built = construction_of(module)
    return built.assigned.get(name) or built.site


def weight(model: nn.Module, name: str) -> Weight:
    owner, _, attribute = name.rpartition(".")
    return Weight(name, sites.span_of(site_of_attribute(model.get_submodule(owner), attribute)))


def install(in_forward: Callable[[], bool], built: Callable[[nn.Module], None]) -> None:
    @patches.around(nn.Module, "__init__")
    def init(real: Any, self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        frame: Any = sys._getframe(2)
        # The module was built where its class was called, not at its own `super().__init__()`.
        while frame.f_back and frame.f_code.co_name == "__init__" and _is_method_of(frame, self):
            frame = frame.f_back
        frame = sites.user_frame(frame)
        record_construction(self, sites.site_of(frame) if frame else None, in_forward())
        built(self)

    @patches.around(nn.Module, "__setattr__", "register_buffer")
    def assign(real: Any, self: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        real(self, name, *args, **kwargs)
        frame = sys._getframe(2)
        if sites.is_users(frame.f_code.co_filename) and (built := construction_of(self)) is not _UNKNOWN:
            built.assigned[name] = sites.site_of(frame)


def _is_method_of(frame: Any, instance: object) -> bool:
    return any(getattr(vars(kind).get("__init__"), "__code__", None) is frame.f_code for kind in type(instance).__mro__)
