"""The script's loop as a stream of events: a model is called, a loss is differentiated, the weights change."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.records.job import Options
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.analyses.graphs import NodeOrigins, graph_of
from torchdoctor.worker.blame import failures
from torchdoctor.worker.script.clock import Clock
from torchdoctor.worker.script.feeds import Feed
from torchdoctor.worker.script.models import Models
from torchdoctor.worker.script.updates import Update, Updates, parameters_of, roots_of
from torchdoctor.worker.script.uses import Use, Uses
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import Call, is_loss
from torchdoctor.worker.tracing.overhead import overhead
from torchdoctor.worker.tracing.tracer import Observer, tracer


@dataclass(frozen=True)
class Forward:
    """An outermost call of a model."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    use: Use

    def tensors(self) -> list[torch.Tensor]:
        return list(tensors_within((self.args, self.kwargs)))


@dataclass(frozen=True)
class Backward:
    roots: list[torch.Tensor]
    nodes: list[Any]
    leaves: list[torch.Tensor]
    uses: list[Use]
    site: sites.Site | None
    accumulates: bool  # into `.grad`, as `autograd.grad` does not
    keeps_graph: bool


class Watcher(Observer):
    """Looks for one kind of fault. Override what is needed; methods run with torch functions off."""

    def __init__(self, loop: "Loop") -> None:
        self.loop = loop

    def forward_starting(self, forward: Forward) -> None: ...
    def forward_done(self, forward: Forward, output: Any) -> None: ...
    def backward_starting(self, backward: Backward) -> None: ...
    def backward_done(self, backward: Backward) -> None: ...
    def updating(self, update: Update) -> None: ...
    def updated(self, update: Update) -> None: ...
    def skipped(self, update: Update, scale: float) -> None:
        """A GradScaler found an overflow, and left the weights alone."""

    def collated(self, batch: Any) -> None:
        """A DataLoader has stacked its samples along axis 0, as it does by default."""

    def batches_starting(self, feed: Feed) -> None: ...
    def fetched(self, feed: Feed, batch: Any) -> None: ...
    def batches_ended(self) -> None: ...
    def afterwards(self) -> Iterable[Observation]:
        """Experiments that would disturb the script. They are made once, when it has ended."""
        return ()

    def explains(self, error: BaseException) -> bool:
        """Whether it has sent the cause of the exception that ended the script."""
        return False

    def conclusions(self) -> Iterable[Observation]:
        """What holds if the run ends here. Asked for again and again, so that a run that is killed has a report."""
        return ()

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if not name.startswith("_") and hasattr(Watcher, name):
                setattr(cls, name, _shielded(method))


def _shielded(method: Callable[..., Any]) -> Callable[..., Any]:
    """An observer that fails must not fail the script, nor pass for one that saw nothing wrong."""
    is_generator = method.__name__ in ("conclusions", "afterwards")

    @functools.wraps(method)
    def call(watcher: Any, *details: Any) -> Any:
        try:
            return list(method(watcher, *details)) if is_generator else method(watcher, *details)
        except Exception as error:
            channel.debug(error)
            part = type(watcher).__name__.lower()
            channel.send(Gap("internal-error", detail=f"watching the {part}", cause=failures.reason(error)))
            if isinstance(watcher, Watcher):
                watcher.loop.dismiss(watcher)
            return ()

    return call


class Loop(Observer):
    def __init__(self, options: Options) -> None:
        self.options = options
        self.models, self.uses, self.origins = Models(), Uses(), NodeOrigins()
        self.updates, self.clock = Updates(self._updating, self._updated), Clock()
        self.schedulers: weakref.WeakKeyDictionary[Any, sites.Site | None] = weakref.WeakKeyDictionary()
        self.scaler: Any = None  # the GradScaler that last scaled a loss
        self.watchers: list[Watcher] = []
        self.forward: Forward | None = None
        self.backwards = 0
        self.backwards_this_step: Counter[sites.Site | None] = Counter()
        self.loss_scale: float | None = None  # under a GradScaler
        self.peak = 0
        self.values_are_sound = True  # until a NaN has spoilt them, or a tensor was too large to compute
        self.tested_nan = False  # the last tensor that the script looked at held NaN or Inf
        self.ended = False  # the script has returned
        self.is_past_training = False  # it has returned, or been taken out of its loops
        self._backward: Backward | None = None
        self._observers: list[Observer] = []
        self._updates_made = 0

    def install(self, watchers: Iterable[Watcher]) -> None:
        self.models.install()
        self.updates.install()
        self._watch_scalers()
        self._watch_schedulers()
        self._observers.append(self.updates)
        self.watchers = list(watchers)
        for observer in self.origins, self.uses, self, *self.watchers:
            self.attach(observer)

    def attach(self, observer: Observer) -> None:
        self._observers.append(tracer.add(observer))

    def detach(self, observer: Observer) -> None:
        self._observers = [other for other in self._observers if other is not observer]
        tracer.remove(observer)

    def dismiss(self, watcher: Watcher) -> None:
        self.watchers = [other for other in self.watchers if other is not watcher]
        self.detach(watcher)

    def look_away(self) -> Callable[[], None]:
        """Stop watching, until the result is called."""
        watchers, self.watchers = self.watchers, []
        everyone = tracer.replace_observers([])
        tracer.replace_observers([other for other in everyone if all(other is not o for o in self._observers)])

        def resume() -> None:
            self.watchers = watchers
            tracer.replace_observers(everyone)

        return resume

    def tell(self, event: str, *details: Any) -> None:
        with overhead, compat.functions_off():
            for watcher in self.watchers:
                getattr(watcher, event)(*details)

    @property
    def step(self) -> int:
        return self.updates.step

    def built(self, module: nn.Module) -> None:
        self.models.built(module)

    @_shielded
    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.forward and any(running is self.forward.model for running in tracer.running.modules):
            return
        self.forward = None  # one that raised has not been seen to leave
        self._backward = self._backward if compat.in_backward() else None  # the script has caught its failure
        is_model = isinstance(module, compat.Dropout) or next(module.parameters(), None) is not None
        if not is_model and not layers.is_builtin(module):  # all its layers may be in a plain list
            is_model = any(isinstance(held.value, nn.Module | nn.Parameter) for held in holdings.holdings(module))
        if is_model and not compat.in_backward() and not compat.in_functorch():
            self.models.meet(module)
            use = self.uses.of(module)
            use.calls_this_step = use.calls_this_step + 1 if self.step in use.steps else 1
            use.calls += 1
            use.steps.add(self.step)
            self.forward = Forward(module, args, kwargs, use)
            self.clock.switch("forward")
            self.tell("forward_starting", self.forward)

    @_shielded
    def left(self, module: nn.Module, output: Any) -> None:
        if (forward := self.forward) and module is forward.model:
            self.forward = None
            self.clock.switch("rest")
            self.uses.returned(forward.use, (forward.args, forward.kwargs), output)
            self.tell("forward_done", forward, output)

    @_shielded
    def calling(self, call: Call) -> None:
        if self.forward and is_loss(call):  # the model scores itself
            self.forward.use.scored = call.origin
        if not (roots := roots_of(call)) or compat.in_functorch():
            return
        uses = self.uses.behind(roots) + ([self.forward.use] if self.forward else [])
        for use in uses:
            use.trains = True
        nodes = list(graph_of(roots, set()))
        leaves = [node.variable for node in nodes if hasattr(node, "variable")]
        if inputs := call.kwargs.get("inputs"):
            chosen = set(map(id, tensors_within(inputs)))
            leaves = [leaf for leaf in leaves if id(leaf) in chosen]
        accumulates = call.function is torch.autograd.backward
        keeps_graph = bool(call.kwargs.get("retain_graph") or call.kwargs.get("create_graph"))
        self._backward = Backward(roots, nodes, leaves, uses, call.origin.site, accumulates, keeps_graph)
        self.backwards += accumulates
        self.backwards_this_step[call.origin.site] += 1
        self.clock.switch("backward")
        self.tell("backward_starting", self._backward)

    def called(self, call: Call, result: Any) -> None:
        if self._backward and roots_of(call):
            backward, self._backward = self._backward, None
            self.clock.switch("forward" if self.forward else "rest")
            self.tell("backward_done", backward)

    @property
    def failed_backward(self) -> Backward | None:
        """After an exception: the backward that never returned."""
        return self._backward

    def _updating(self, update: Update) -> None:
        self.clock.switch("optimizer")
        self.tell("updating", update)

    def _updated(self, update: Update) -> None:
        self.clock.switch("rest")
        self._updates_made += 1
        self.tell("updated", update)
        self.backwards_this_step.clear()
        self.origins.start_step()

    def _watch_schedulers(self) -> None:
        def init(real_init: Any, scheduler: Any, *args: Any, **kwargs: Any) -> None:
            real_init(scheduler, *args, **kwargs)
            self.schedulers[scheduler] = sites.here()

        for kind in compat.SCHEDULERS:
            patches.around(kind, "__init__")(init)

    def _watch_scalers(self) -> None:
        @patches.around(torch.amp.GradScaler, "scale")
        def scale(real_scale: Any, scaler: Any, outputs: Any) -> Any:
            scaled = real_scale(scaler, outputs)
            self.scaler = scaler
            self.loss_scale = scaler.get_scale() if scaler.is_enabled() else None
            return scaled

        @patches.around(torch.amp.GradScaler, "step")
        def step(real_step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            before = self._updates_made
            result = real_step(scaler, optimizer, *args, **kwargs)
            if self._updates_made == before:
                update = self.updates.begin(optimizer, parameters_of(optimizer), sites.here())
                self.tell("skipped", update, scaler.get_scale())
                self.backwards_this_step.clear()
            return result
