"""The "best" state of a model: it must be a copy, and be chosen in the direction in which its metric improves."""

import ast
import sys
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Observation, Span
from torchdoctor.rules.live_snapshot import LiveSnapshot
from torchdoctor.rules.wrong_direction import WrongDirection
from torchdoctor.source import mentions, reading, settings_files, syntax
from torchdoctor.worker import channel, patches
from torchdoctor.worker.script import plans, scopes
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.watchers.metrics import Metrics
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.sites import Site, span_of
from torchdoctor.worker.tracing.tracer import unobserved

MIN_UPDATES = 2
_GREATER, _LESS = ast.Gt | ast.GtE, ast.Lt | ast.LtE


@dataclass
class _Snapshot:
    site: Site
    tensor: weakref.ref[torch.Tensor]  # alive for as long as the dict is, or a shallow copy of it
    step: int
    is_stale: bool = False


class Best(Watcher):
    def __init__(self, loop: Loop, metrics: Metrics) -> None:
        super().__init__(loop)
        self._metrics = metrics
        self._snapshots: dict[int, _Snapshot] = {}  # by the tensor's `id`, until something reads it
        self._found: dict[Span | None, Observation] = {}
        self._looked_at = 0
        self._callbacks: weakref.WeakKeyDictionary[Any, Span | None] = weakref.WeakKeyDictionary()
        patches.around(nn.Module, "state_dict")(self._state_dict)
        patches.around(torch, "save")(self._save)
        patches.around(torch.optim.lr_scheduler.ReduceLROnPlateau, "step")(self._plateau)
        for library in "lightning.pytorch", "pytorch_lightning":
            patches.when_imported(f"{library}.callbacks", self._patch_callbacks)

    def _state_dict(self, real: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = real(module, *args, **kwargs)
        if sites.is_users(sys._getframe(2).f_code.co_filename) and not args and (site := sites.here()):
            owned = self.loop.updates.owned()
            name = next((name for name, weight in module.named_parameters() if id(weight) in owned), None)
            if name in state and not self.loop.forward:
                self._snapshots[id(state[name])] = _Snapshot(site, weakref.ref(state[name]), self.loop.step)
        return state

    def _save(self, real: Any, saved: Any, *args: Any, **kwargs: Any) -> Any:
        self._read(tensors_within(saved))
        return real(saved, *args, **kwargs)

    def calling(self, call: Call) -> None:
        if self._snapshots and call.outermost and call.name not in ("detach", "cpu", "to", "data"):
            self._read(call.tensors(), is_loaded=call.name == "copy_")

    def _read(self, tensors: Iterable[torch.Tensor], is_loaded: bool = True) -> None:
        """At once, that makes a copy. Later, it is either taken for one, or wanted for the live values."""
        for tensor in tensors:
            snapshot = self._snapshots.pop(id(tensor), None)
            if snapshot and snapshot.tensor() is tensor and snapshot.is_stale and is_loaded:
                self._found[snapshot.site.span] = LiveSnapshot(snapshot.site.span, span_of(sites.here()))

    def updated(self, update: Update) -> None:
        self._snapshots = {key: each for key, each in self._snapshots.items() if each.tensor() is not None}
        for snapshot in self._snapshots.values():
            snapshot.is_stale = update.step >= snapshot.step + MIN_UPDATES
            if snapshot.is_stale and snapshot.step and _is_chosen(snapshot.site.span):
                self._found.setdefault(snapshot.site.span, LiveSnapshot(snapshot.site.span, None))

    def forward_starting(self, forward: Forward) -> None:
        """The first batch after a validation: the script has done with its scores, and still has them."""
        if forward.use.training and self._looked_at != self._metrics.round:
            self._looked_at = self._metrics.round
            for frame in scopes.user_frames():
                self._look_at(frame)
            self._look_at_trainer()

    def _look_at(self, frame: Any) -> None:
        scope = frame.f_globals | scopes.locals_of(frame)
        place = Span(frame.f_code.co_filename, frame.f_lineno)
        loops = [node for node in mentions.statements_around(place) if isinstance(node, ast.For | ast.While)]
        for choice in (node for node in ast.walk(loops[0]) if isinstance(node, ast.If)) if loops else ():
            if record := _record_test(choice):
                with channel.tolerating():
                    metric, wants_more = record
                    self._judge(reading.span_of(place.file, choice.test), plans.value_of(metric, scope), wants_more)
                for alias in (
                    node for node in choice.body if isinstance(node, ast.Assign) and syntax.dotted(node.value)
                ):
                    with channel.tolerating():
                        if any(plans.value_of(alias.value, scope) is model for model in self.loop.models.all()):
                            at = reading.span_of(place.file, alias)
                            self._found[at] = LiveSnapshot(at, None, is_model=True)

    def _judge(self, at: Span | None, value: Any, wants_more: bool, what: str = "") -> None:
        with unobserved():
            kind, made = self._metrics.kind_of(float(value))
        if kind and wants_more != (kind == "accuracy"):
            self._found.setdefault(at, WrongDirection(at, made, kind, what))

    def _plateau(self, real: Any, scheduler: Any, metrics: Any, *args: Any, **kwargs: Any) -> Any:
        with channel.tolerating():
            built = settings_files.source_of(span_of(self.loop.schedulers.get(scheduler)), "mode", scheduler.mode)
            self._judge(built, metrics, scheduler.mode == "max", "ReduceLROnPlateau")
        return real(scheduler, metrics, *args, **kwargs)

    def _patch_callbacks(self, callbacks: Any) -> None:
        def init(real: Any, callback: Any, *args: Any, **kwargs: Any) -> None:
            real(callback, *args, **kwargs)
            self._callbacks[callback] = span_of(sites.here())

        for kind in callbacks.ModelCheckpoint, callbacks.EarlyStopping:
            patches.around(kind, "__init__")(init)

    def _look_at_trainer(self) -> None:
        library, trainer = plans.trainer()
        for callback, built in list(self._callbacks.items()) if library == "lightning" else ():
            if callback in trainer.callbacks and (value := trainer.callback_metrics.get(callback.monitor)) is not None:
                at = settings_files.source_of(built, "mode", callback.mode)
                self._judge(at, value, callback.mode == "max", type(callback).__name__)
        if library == "transformers" and (name := trainer.args.metric_for_best_model):
            logged = (entry.get(key) for entry in reversed(trainer.state.log_history) for key in (name, f"eval_{name}"))
            if (value := next(filter(None, logged), None)) and (here := span_of(sites.here())):
                at = mentions.keyword_in(here.file, "greater_is_better", "metric_for_best_model") or here
                self._judge(at, value, bool(trainer.args.greater_is_better), "Trainer")

    def conclusions(self) -> Iterator[Observation]:
        return iter(self._found.values())


def _record_test(choice: ast.If) -> tuple[ast.expr, bool] | None:
    """Of `if score > best: best = score`, with something kept: the score, and whether more is taken for better."""
    tests = (
        node
        for node in ast.walk(choice.test)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], _GREATER | _LESS)
    )
    assigned = [(ast.unparse(target), ast.unparse(value)) for node in choice.body for target, value in _pairs(node)]
    keeps = len(assigned) > 1 or any(
        syntax.last_name(call.func) not in ("print", "format", "item")
        for node in choice.body
        for call in ast.walk(node)
        if isinstance(call, ast.Call)
    )
    for test in tests if keeps else ():
        left, right = test.left, test.comparators[0]
        for score, best, is_left in (left, right, True), (right, left, False):
            if any(
                value in (ast.unparse(score), f"{ast.unparse(score)}.item()")
                and target in map(syntax.dotted, ast.walk(best))
                for target, value in assigned
            ):
                return score, isinstance(test.ops[0], _GREATER) == is_left
    return None


def _pairs(statement: ast.stmt) -> list[tuple[ast.expr, ast.expr]]:
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)], value=ast.Tuple(elts=values)):
            return list(zip(targets, values, strict=False))
        case ast.Assign(targets=[target], value=value):
            return [(target, value)]
    return []


def _is_chosen(place: Span) -> bool:
    """It is kept only when some score has been beaten."""
    tests = (node.test for node in mentions.statements_around(place) if isinstance(node, ast.If))
    return any(
        isinstance(node, ast.Compare) and isinstance(node.ops[0], _GREATER | _LESS)
        for test in tests
        for node in ast.walk(test)
    )
