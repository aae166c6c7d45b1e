"""Recognise each change of the weights, by an optimizer or by hand, and number the steps that they make up."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchdoctor.worker import compat, patches
from torchdoctor.worker.analyses.graphs import leaves_of
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.events import Call, Op
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer, tracer

DIFFERENTIATIONS = (torch.autograd.backward, torch.autograd.grad)  # `Tensor.backward` calls the first


@dataclass(frozen=True)
class Update:
    step: int  # from 1; the optimizers of a GAN share one
    optimizer: torch.optim.Optimizer | None  # None for one that is written by hand
    parameters: list[torch.Tensor]
    site: sites.Site | None


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def roots_of(call: Call) -> list[torch.Tensor]:
    """What a call of backward differentiates. Nothing for any other call, nor for one that checkpointing makes."""
    is_outer = call.function in DIFFERENTIATIONS and not compat.in_backward()
    return tensors_in(call.args[:1]) if is_outer else []


class Updates(Observer):
    """An update by hand is known only at its first write, so for that both callbacks come then."""

    def __init__(self, before: Callable[[Update], None], after: Callable[[Update], None]) -> None:
        self._before, self._after = before, after
        self.step = 0
        self.era = 0  # an optimizer that is built after training has begun starts a new fold, or a new phase
        self.optimizers: weakref.WeakKeyDictionary[Any, sites.Site | None] = weakref.WeakKeyDictionary()
        self._in_this_step: set[int] = set()
        self._under_way: Update | None = None
        self._awaiting: dict[int, weakref.ref[torch.Tensor]] = {}  # by storage: leaves that a hand may update

    def install(self) -> None:
        @patches.around(torch.optim.Optimizer, "__init__")
        def init(real: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            real(optimizer, *args, **kwargs)
            self.optimizers[optimizer] = sites.here()
            self.era += bool(self.step)

        tracer.add(self)

    def owned(self) -> set[int]:
        """The identities of the tensors that some optimizer holds."""
        return {id(parameter) for optimizer in list(self.optimizers) for parameter in parameters_of(optimizer)}

    def begin(self, optimizer: Any, parameters: list[torch.Tensor], site: sites.Site | None) -> Update:
        """A step ends when something that has had its turn comes again."""
        turn = id(parameters[0]) if optimizer and parameters else 0
        if turn in self._in_this_step or not self.step:
            self.step += 1
            self._in_this_step.clear()
        self._in_this_step.add(turn)
        return Update(self.step, optimizer, parameters, site)

    def stepping(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.setdefault(optimizer, None)  # a copy is made without `__init__`
        self._under_way = self.begin(optimizer, parameters_of(optimizer), sites.here())
        self._before(self._under_way)

    def stepped(self, optimizer: torch.optim.Optimizer, completed: bool) -> None:
        update, self._under_way = self._under_way, None
        self._awaiting.clear()
        if update and completed:
            self._after(update)

    def calling(self, call: Call) -> None:
        if call.name == "data=" and self._awaiting:
            self._written(call.args[0], call.origin.site)
        elif roots := roots_of(call):
            owned = self.owned()
            leaves = leaves_of(roots)
            # Beside an optimizer, a plain tensor that is changed by its gradient is an input under attack.
            free = (leaf for leaf in leaves if id(leaf) not in owned and (not owned or isinstance(leaf, nn.Parameter)))
            self._awaiting = {facts(leaf).number: weakref.ref(leaf) for leaf in free}

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if self._awaiting and op.info.written and op.origin and not op.origin.in_forward:
            for tensor in op.written():
                self._written(tensor, op.origin.site)

    def _written(self, tensor: torch.Tensor, site: sites.Site | None) -> None:
        if facts(tensor).number in self._awaiting and not self._under_way:
            leaves = [leaf for reference in self._awaiting.values() if (leaf := reference()) is not None]
            self._awaiting = {}
            update = self.begin(None, leaves, site)
            self._before(update)
            self._after(update)
