"""The log of what a run allocates and frees on its device, and of what each block is for."""

import bisect
import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from torchdoctor.records.allocations import EMPTY_CACHE, AllocationLog, Block, Kind, Phase, PhaseName
from torchdoctor.records.common import Operation
from torchdoctor.worker import compat, patches
from torchdoctor.worker.devices.machine import ADRIFT, HOST, machine
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import Call, Op, Origin
from torchdoctor.worker.tracing.storages import Facts, facts, ledger
from torchdoctor.worker.tracing.tracer import BACKWARDS, Observer, tracer
from torchdoctor.worker.weightless.cuda import scratch

# Under a dispatch mode torch writes these out of place; without one it reuses the first operand, if nothing else does.
_IN_PLACE_IN_BACKWARD = {"add", "scatter_add", "scatter", "index_add", "index_put", "masked_scatter"}


class _Entry:
    """`known` is None for memory that no tensor stands for, such as a kernel's scratch."""

    __slots__ = "asked", "freed", "kind", "known", "made", "on_host", "optional", "owner", "size"

    def __init__(self, size: int, kind: Kind, asked: int, known: Facts | None, made: int) -> None:
        self.size, self.kind, self.asked, self.owner, self.known = size, kind, asked, asked, known
        self.made = made
        self.freed: int | None = None
        self.on_host = self.optional = False


class Recorder(Observer):
    """A tensor is placed on its device only after it is made, so all are logged, and the host's are dropped later."""

    def __init__(self) -> None:
        self.models: list[nn.Module] = []
        self.step = 1
        self._built: list[weakref.ref[nn.Module]] = []
        self._events: list[_Entry | None] = []  # an entry's first appearance allocates it, and its second frees it
        self._live: dict[int, _Entry] = {}
        self._phases = [Phase(0, 1, "setup")]
        self._backwards: list[int] = []  # the event at which each backward pass began
        self._places: dict[Any, int] = {}
        self._operations: list[Origin | Operation] = []
        self._nodes: list[int] = []  # with `_node_places`: which call made each autograd node
        self._node_places: list[int] = []
        self._overwritten: tuple[_Entry, _Entry] | None = None
        self._optimizing: Origin | None = None
        self._kept: set[Any] = set()

    @contextlib.contextmanager
    def recording(self) -> Iterator["Recorder"]:
        with contextlib.ExitStack() as undo:
            for package in torch.cuda, torch.accelerator:
                undo.enter_context(patches.replace(package, empty_cache=lambda: self._events.append(None)))
            ledger.on_free.append(self._freed)
            undo.callback(ledger.on_free.remove, self._freed)
            yield undo.enter_context(tracer.watching(self))

    def adopt(self, tensors: Iterable[torch.Tensor]) -> None:
        """Count tensors that are older than the log."""
        with compat.functions_off():
            for tensor in tensors:
                known = facts(compat.local_part(tensor))
                if known.number not in self._live:
                    self._enter(known, "activations", self._place(known.origin))

    def restart(self) -> None:
        """Forget the past: the log now begins with what is alive."""
        self._events = [*self._live.values()]
        for position, entry in enumerate(self._live.values()):
            entry.made = position
        self._phases, self._backwards, self._kept = [Phase(0, self.step, "setup")], [], set()

    @contextlib.contextmanager
    def skipping(self) -> Iterator[None]:
        """Of what is allocated in here, only what outlives it counts."""
        start = len(self._events)
        yield
        for entry in self._events[start:]:
            if entry and entry.made >= start and entry.freed is not None:
                entry.size = 0

    def end_step(self) -> None:
        self.step += 1

    def _take(self, size: int, kind: Kind = "temporaries") -> _Entry:
        """Memory that a kernel takes for itself, until `_release`."""
        entry = _Entry(size, kind, self._place_now(tracer.running.origin), None, len(self._events))
        self._events.append(entry)
        return entry

    def _release(self, entry: _Entry) -> None:
        entry.freed = len(self._events)
        self._events.append(entry)

    def keep(self, name: Any, size: int, kind: Kind = "temporaries") -> None:
        """Memory that is taken the first time that it is needed, and never given back."""
        if name not in self._kept:
            self._kept.add(name)
            self._take(size, kind).owner = self._place(None)

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if tracer.running.modules or compat.in_backward() or next(module.parameters(), None) is None:
            return
        if not any(module is known or module in known.modules() for known in self.models):
            self.models = [*(known for known in self.models if known not in module.modules()), module]
            self._name(module)
        self._enter_phase("forward")

    def built(self, module: nn.Module) -> None:
        self._built.append(weakref.ref(module))

    def _name(self, model: nn.Module) -> None:
        """By its path in the whole, if it is a part that is called directly, as in Lightning's `training_step`."""
        alive = [module for reference in self._built if (module := reference()) is not None]
        parents = {id(child): module for module in alive for child in module.children()}
        whole = model
        while (parent := parents.pop(id(whole), None)) is not None:
            whole = parent
        layers.name_layers(whole, "" if self.models[0] in whole.modules() else type(whole).__name__)

    def calling(self, call: Call) -> None:
        self._overwritten = None
        if call.function in BACKWARDS:
            self._backwards.append(len(self._events))
            self._enter_phase("backward")
        elif call.outermost and torch.is_grad_enabled() and not compat.in_backward():
            number = compat.next_node_number()
            if self._nodes and self._nodes[-1] == number:  # the last call made no node
                self._node_places[-1] = self._place(call.origin)
            else:
                self._nodes.append(number)
                self._node_places.append(self._place(call.origin))

    def called(self, call: Call, result: Any) -> None:
        if call.function in BACKWARDS:
            self._label_weights()

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        self._overwritten = None
        in_backward, entry = compat.in_backward(), None
        on_cuda = machine.kind == "cuda" and bool(op.inputs) and facts(op.inputs[0][1]).device != HOST
        if on_cuda and scratch.is_skipped(op):
            return
        extra = scratch.of(op, outputs) if on_cuda else None
        taken = [self._take(size) for size in extra.before] if extra else []
        for tensor in outputs:
            known = facts(tensor)
            old = self._live.get(known.number)
            if (old.size if old else 0) == known.size or (not old and op.info.name != "set_" and op.info.written):
                continue
            recomputed = op.origin is not None and op.origin.in_forward and torch.is_grad_enabled()
            transient = self._optimizing or (in_backward and not recomputed)
            entry = self._enter(known, "temporaries" if transient else "activations", self._place_now(op.origin))
            entry.on_host = known.device == ADRIFT and machine.thread.last == HOST
            if old:  # resized
                self._release(old)
        if entry and len(outputs) == 1 and op.inputs and self._would_be_in_place(op, in_backward):
            first = self._live.get(facts(op.inputs[0][1]).number)
            if first and first is not entry and first.size == entry.size:
                self._overwritten = first, entry
        if on_cuda and op.info.name in scratch.PRODUCTS:  # one for each thread, and backward has its own
            self.keep(("cuBLAS", in_backward), scratch.blas_workspace())
        if extra:
            taken += [*map(self._take, extra.after), self._take(extra.wanted)]
            taken[-1].optional = True
            for entry in reversed(taken):
                self._release(entry)

    def resized(self, known: Facts) -> None:
        """A storage changed its size with no operator."""
        old = self._live.pop(known.number, None)
        if known.size:
            self._enter(known, "parameters", self._place_now(tracer.running.origin))
        if old:
            self._release(old)

    @staticmethod
    def _would_be_in_place(op: Op, in_backward: bool) -> bool:
        if op.origin is None:
            return in_backward and op.info.name in _IN_PLACE_IN_BACKWARD
        return op.info.name == "add" and op.origin.name == "linear"  # the bias, where the input is not contiguous

    def _enter(self, known: Facts, kind: Kind, place: int) -> _Entry:
        entry = self._live[known.number] = _Entry(known.size, kind, place, known, len(self._events))
        self._events.append(entry)
        return entry

    def _freed(self, known: Facts) -> None:
        if (entry := self._live.pop(known.number, None)) is None:
            return
        if self._overwritten and self._overwritten[0] is entry and self._overwritten[1].freed is None:
            result, self._overwritten = self._overwritten[1], None
            assert result.known
            result.size, entry.known, self._live[result.known.number] = 0, result.known, entry
        else:
            self._release(entry)

    def _enter_phase(self, name: PhaseName) -> None:
        if self._phases[-1][1:] != (self.step, name):
            self._phases.append(Phase(len(self._events), self.step, name))

    def stepping(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizing = Origin(f"{type(optimizer).__name__}.step", sites.here(), False, None)
        self._enter_phase("optimizer")

    def stepped(self, optimizer: torch.optim.Optimizer, completed: bool) -> None:
        self._optimizing = None
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            weight = self._label(parameter, "parameters", None)
            owner = weight.owner if weight else None
            self._label(parameter.grad, "gradients", owner)
            for tensor in tensors_within(optimizer.state.get(parameter)):
                self._label(tensor, "optimizer_state", owner)
        self.end_step()

    def _label_weights(self, models: Iterable[nn.Module] = ()) -> None:
        for module in (module for model in (*self.models, *models) for module in model.modules()):
            for name, tensor in *module.named_parameters(recurse=False), *module.named_buffers(recurse=False):
                if not nn.parameter.is_lazy(tensor):
                    site = layers.site_of_attribute(module, name)
                    made = self._numbered(
                        ("weights", id(module), site), lambda m=module, s=site: Origin("weights", s, False, m)
                    )
                    self._label(tensor, "parameters", made)
                    self._label(tensor.grad if tensor.is_leaf else None, "gradients", made)

    def _label(self, tensor: torch.Tensor | None, kind: Kind, owner: int | None) -> _Entry | None:
        entry = None if tensor is None else self._live.get(facts(compat.local_part(tensor)).number)
        if entry:
            entry.kind, entry.owner = kind, entry.owner if owner is None else owner
            if kind == "parameters" and entry.made < self._setup_end():
                entry.asked = entry.owner
        return entry

    def _setup_end(self) -> int:
        return self._phases[1].start if len(self._phases) > 1 else len(self._events)

    def _place_now(self, origin: Origin | None) -> int:
        """Backward's allocations are charged to the forward call that they differentiate."""
        if origin is None and (node := compat.running_node()) is not None:
            following = bisect.bisect_right(self._nodes, compat.node_number(node))
            if following:
                return self._node_places[following - 1]
        return self._place(self._optimizing if self._optimizing and not (origin and origin.in_forward) else origin)

    def _place(self, origin: Origin | None) -> int:
        key = origin and (origin.name, origin.site, id(origin.module))
        return self._numbered(key, lambda: origin or Operation("backward", None))

    def _numbered(self, key: Any, make: Any) -> int:
        if (number := self._places.get(key)) is None:
            number = self._places[key] = len(self._operations)
            self._operations.append(make())
        return number

    def host_peak(self) -> int:
        now = most = 0
        for position, entry in enumerate(self._events):
            if entry and self._is_on_host(entry):
                now += entry.size if position == entry.made else -entry.size
                most = max(most, now)
        return most

    @staticmethod
    def _is_on_host(entry: _Entry) -> bool:
        device = entry.known.device if entry.known else machine.kind
        return device == HOST or (device == ADRIFT and entry.on_host)

    def log(self, idle_models: Iterable[nn.Module] = ()) -> AllocationLog:
        """`idle_models` hold weights and were never called, like a running average of the model."""
        with compat.functions_off():
            self._label_weights(idle_models)
        blocks: list[Block] = []
        events: list[int] = []
        numbers: dict[int, int] = {}
        kept_before = []  # for each event, how many earlier ones are kept
        for entry in list(self._events):
            kept_before.append(len(events))
            if entry is None:
                events.append(EMPTY_CACHE)
            elif id(entry) in numbers:
                events.append(-numbers[id(entry)])
            elif entry.size and (machine.kind == HOST or not self._is_on_host(entry)):
                is_scratch = entry.known is None and entry.kind == "temporaries"
                kind = self._kind_of(entry)
                blocks.append(Block(entry.size, kind, entry.asked, entry.owner, entry.optional, is_scratch))
                numbers[id(entry)] = len(blocks)
                events.append(len(blocks))
        kept_before.append(len(events))
        phases = tuple(phase._replace(start=kept_before[phase.start]) for phase in self._phases)
        return AllocationLog(tuple(blocks), tuple(events), tuple(map(_described, self._operations)), phases)

    def _kind_of(self, entry: _Entry) -> Kind:
        """What forward drops before backward begins was no activation."""
        following = bisect.bisect_right(self._backwards, entry.made)
        if entry.kind != "activations" or entry.freed is None or following == len(self._backwards):
            return entry.kind
        phase = self._phases[bisect.bisect_right(self._phases, entry.made, key=lambda phase: phase.start) - 1]
        return "temporaries" if phase.name != "backward" and entry.freed < self._backwards[following] else entry.kind


def _described(made: Origin | Operation) -> Operation:
    operation = made.describe() if isinstance(made, Origin) else made
    if operation.at is None and operation.layer:  # such as a layer of a bare `nn.Sequential`
        return Operation(operation.name, operation.layer.built, operation.layer)
    return operation
