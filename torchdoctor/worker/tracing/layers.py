"""Where each module was built and each of its attributes set, and what it is called in its model."""

import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchdoctor.records.common import Layer, Weight
from torchdoctor.worker import patches
from torchdoctor.worker.tracing import containers, sites
from torchdoctor.worker.tracing.sites import Site

# A plain number in the module's `__dict__`: it survives `deepcopy`, and a pickled model does not need us to load.
_KEY = "_torchdoctor_construction"
_LOADED = "_torchdoctor_loaded"
PLAIN = list, tuple, dict, OrderedDict
_constructions: list["Construction"] = []
_paths = WeakIdKeyDictionary()  # a new module often takes the `id` of one that has died


class Construction:
    __slots__ = "arguments", "assigned", "in_forward", "site"

    def __init__(self, site: Site | None, in_forward: bool) -> None:
        self.site, self.in_forward = site, in_forward
        self.assigned: dict[str, Site] = {}
        self.arguments: Any = None  # its constructor's, as (args, kwargs), with weak references to modules and tensors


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


def own_code(kind: type) -> Iterator[CodeType]:
    """The methods that the user wrote in this very class, the constructor first."""
    for name in sorted(vars(kind), key=lambda name: name != "__init__"):
        if inspect.isfunction(method := vars(kind)[name]):
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code and sites.is_users(code.co_filename):
                yield code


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


def owner_of(model: nn.Module, name: str) -> nn.Module:
    return model.get_submodule(name.rpartition(".")[0])


def weight(model: nn.Module, name: str) -> Weight:
    """A script's models are named by their variables, and so are their parts."""
    site = site_of_attribute(owner_of(model, name), name.rpartition(".")[2])
    return Weight(f"{_paths.get(model, '')}.{name}".lstrip("."), sites.span_of(site))


def mark_loaded(module: nn.Module) -> nn.Module:
    for part in module.modules():
        vars(part)[_LOADED] = True
    return module


def is_loaded(model: nn.Module, name: str = "") -> bool:
    """This parameter's values come from a checkpoint. transformers sets them without `load_state_dict`."""
    above = (model.get_submodule(".".join(name.split(".")[:depth])) for depth in range(name.count(".") + 1))
    named = (getattr(vars(part).get("config"), "_name_or_path", None) for part in above)
    return bool(vars(owner_of(model, name)).get(_LOADED) or any(named))


def install(in_forward: Callable[[], bool], built: Callable[[nn.Module], None]) -> None:
    @patches.around(nn.Module, "__init__")
    def init(real: Any, self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        real(self, *args, **kwargs)
        frame: Any = sys._getframe(2)
        # The module was built where its class was called, not at its own `super().__init__()`.
        constructor = None
        while frame.f_back and frame.f_code.co_name == "__init__" and _is_method_of(frame, self):
            constructor, frame = frame, frame.f_back
        frame = sites.user_frame(frame)
        construction = record_construction(self, sites.site_of(frame) if frame else None, in_forward())
        if not construction.in_forward:
            construction.arguments = _arguments_in(constructor) if constructor else ((), {})
        built(self)

    @patches.around(nn.Module, "__setattr__", "register_buffer")
    def assign(real: Any, self: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        real(self, name, *args, **kwargs)
        frame = sys._getframe(2)
        if sites.is_users(frame.f_code.co_filename) and (built := construction_of(self)) is not _UNKNOWN:
            built.assigned[name] = sites.site_of(frame)

    patches.around(nn.Module, "load_state_dict")(lambda real, self, *a, **k: real(mark_loaded(self), *a, **k))
    embed = nn.Embedding.from_pretrained.__func__
    patches.replace(nn.Embedding, from_pretrained=classmethod(lambda *a, **k: mark_loaded(embed(*a, **k))))


def _is_method_of(frame: Any, instance: object) -> bool:
    return any(getattr(vars(kind).get("__init__"), "__code__", None) is frame.f_code for kind in type(instance).__mro__)


def _arguments_in(constructor: Any) -> Any:
    given, code = inspect.getargvalues(constructor), constructor.f_code
    values = given.locals
    args = (*map(values.get, given.args[1 : code.co_argcount]), *values.get(given.varargs or "", ()))
    kwargs = {name: values.get(name) for name in given.args[code.co_argcount :]} | values.get(given.keywords or "", {})
    kept = nn.Module | torch.Tensor
    return containers.mapped(
        (args, kwargs), lambda each: weakref.ref(each) if isinstance(each, kept) else each, only=PLAIN
    )
