"""The script's models: which one each layer and parameter belongs to, and what the script calls it."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Weight
from torchdoctor.worker import patches
from torchdoctor.worker.script import scopes
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import facts

_SWITCHED = "_torchdoctor_switched"


class Models:
    """By identity and weakly: a module may define `__eq__`, and must die when the script drops it."""

    def __init__(self) -> None:
        self._built: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._top_of: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._called: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._switches: list[sites.Site | None] = []
        self.files: set[str] = set()

    def install(self) -> None:
        numbers: dict[sites.Site | None, int] = {}

        @patches.around(nn.Module, "train")
        def train(real_train: Any, module: nn.Module, mode: bool = True) -> Any:
            if (site := sites.here()) not in numbers:
                numbers[site] = len(self._switches)
                self._switches.append(site)
            vars(module)[_SWITCHED] = numbers[site]  # a number, so that the module can still be pickled
            return real_train(module, mode)

    def built(self, module: nn.Module) -> None:
        self._built[id(module)] = module

    def meet(self, module: nn.Module) -> None:
        """The script calls this module, which may be only a part of a model."""
        if id(module) in self._called:
            return
        self._called[id(module)] = top = module
        parents = {id(child): parent for parent in list(self._built.values()) for child in parent.children()}
        while (parent := parents.pop(id(top), None)) is not None:
            top = parent
        self._top_of[id(module)] = top
        layers.name_layers(top, scopes.name_of(top) or type(top).__name__)
        self.files.update(filter(sites.is_users, map(layers.file_of, top.modules())))

    def top_of(self, module: nn.Module) -> nn.Module:
        return self._top_of.get(id(module), module)

    def all(self) -> list[nn.Module]:
        return list({id(top): top for top in map(self.top_of, list(self._called.values()))}.values())

    def named_parameters(self) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
        return ((model, name, parameter) for model in self.all() for name, parameter in model.named_parameters())

    def weights(self, parameters: list[torch.Tensor]) -> tuple[Weight, ...]:
        wanted = set(map(id, parameters))
        known = {id(p): layers.weight(model, name) for model, name, p in self.named_parameters() if id(p) in wanted}
        return tuple(known.get(id(parameter)) or _loose_weight(parameter) for parameter in parameters)

    def switched_at(self, module: nn.Module) -> sites.Site | None:
        number = vars(module).get(_SWITCHED, len(self._switches))
        return self._switches[number] if number < len(self._switches) else None


def _loose_weight(parameter: torch.Tensor) -> Weight:
    return Weight(scopes.name_of(parameter) or f"a tensor of {[*parameter.shape]}", place_of(facts(parameter).origin))
