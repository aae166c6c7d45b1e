"""Note the state of training at each save. When a run resumes from that file, it must start from the same."""

import argparse
import math
import os
import re
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torchdoctor import system
from torchdoctor.records.common import Observation, Span
from torchdoctor.records.job import Job
from torchdoctor.records.proofs import Proved
from torchdoctor.rules.resume_differs import ResumeDiffers
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.script import execution
from torchdoctor.worker.script.loop import Loop, Watcher
from torchdoctor.worker.script.resumption import Spare
from torchdoctor.worker.script.updates import Update, parameters_of
from torchdoctor.worker.script.values import checksum
from torchdoctor.worker.tracing import containers, layers, sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.sites import span_of
from torchdoctor.worker.tracing.tracer import unobserved

MAX_ROUTES = 2
_ROUTES = tuple(re.compile(each, re.IGNORECASE) for each in ("resume|restore|continue", "checkpoint|ckpt|load"))
_MARKS = {"optimizer": "param_groups", "scheduler": "last_epoch", "scaler": "_growth_tracker"}
State = dict[tuple[str, Any], Any]  # by part, and the line that built it


@dataclass(frozen=True)
class Saved:
    path: str
    at: Span | None
    step: int
    state: State
    initial: State
    holds: frozenset[str]
    has_only_weights: bool


class Checkpoints(Watcher):
    def __init__(
        self, loop: Loop, spare: Spare | None = None, deadline: float = 0, expected: Saved | None = None
    ) -> None:
        super().__init__(loop)
        self._spare, self._deadline = spare, deadline
        self._saved = {expected.path: expected} if expected else {}
        self._initial: State = {}
        self._loaded: tuple[Saved, Span | None] | None = None
        self._trained: weakref.WeakSet[Any] = weakref.WeakSet()
        self.copies: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._options: list[argparse.Action] = []
        self.found: list[Observation] | None = None
        patches.around(torch, "save")(self._save)
        patches.around(torch, "load")(self._load)
        patches.around(nn.Module, "__setstate__")(self._copy)
        patches.around(argparse.ArgumentParser, "parse_known_args")(self._parse)

    def _copy(self, real: Any, module: nn.Module, state: Any) -> None:
        real(module, state)
        self.copies[id(module)] = module

    def _parse(self, real: Any, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> Any:
        parsed, rest = real(parser, *args, **kwargs)
        unset = (
            action for action in parser._actions if action.option_strings and not getattr(parsed, action.dest, True)
        )
        self._options += [action for action in unset if action.type not in (int, float, bool)]
        return parsed, rest

    def _save(self, real: Any, saved: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if (
            isinstance(f, str | os.PathLike)
            and isinstance(saved, dict)
            and self._initial
            and self in self.loop.watchers
        ):
            with channel.tolerating(), compat.functions_off():
                keys = {key for item in containers.walk(saved, depth=3) if isinstance(item, dict) for key in item}
                holds = frozenset(part for part, mark in _MARKS.items() if mark in keys)
                has_only_weights = not holds and not any(type(value) is int for value in saved.values())
                path = os.path.abspath(f)
                self._saved.pop(path, None)
                self._saved[path] = Saved(
                    path, span_of(sites.here()), self.loop.step, self.state(), self._initial, holds, has_only_weights
                )
        return real(saved, f, *args, **kwargs)

    def _load(self, real: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(f, str | os.PathLike) and (saved := self._saved.get(os.path.abspath(f))):
            self._loaded = saved, span_of(sites.here())
        return real(f, *args, **kwargs)

    def state(self) -> State:
        """Of the newest that each line has built."""
        loop, state = self.loop, {}
        owned = loop.updates.owned()
        for optimizer, site in list(loop.updates.optimizers.items()):
            moments = [tensor for entry in optimizer.state.values() for tensor in tensors_within(entry) if tensor.dim()]
            state["weights", span_of(site)] = sum(checksum(parameters_of(optimizer)))
            state["optimizer", span_of(site)] = sum(checksum(moments))
        for scheduler, site in list(loop.schedulers.items()):
            state["scheduler", span_of(site)] = getattr(scheduler, "last_epoch", 0)
        if loop.scaler is not None and loop.scaler.is_enabled():
            with unobserved():
                state["scaler", None] = loop.scaler.state_dict().get("_growth_tracker", 0) + round(
                    math.log2(loop.loss_scale or 1) * 1e6
                )
        copies = list(self.copies.values())
        inner = {id(child) for module in copies for child in module.children()}
        for module in copies:
            if (
                id(module) not in inner
                and (weights := list(module.parameters()))
                and owned.isdisjoint(map(id, weights))
            ):
                state["average", layers.describe(module).built] = sum(checksum(weights))
        return state

    def updating(self, update: Update) -> None:
        if not update.optimizer or update.optimizer in self._trained:
            return
        self._trained.add(update.optimizer)
        if self._loaded:  # an optimizer that goes on as it was has only had its weights rolled back
            self.compare()
        self._initial = self.state() | self._initial

    def compare(self) -> None:
        if not self._loaded:
            return
        (saved, loaded_at), self._loaded, now = self._loaded, None, self.state()
        changed = [key for key, value in saved.state.items() if key in now and value != saved.initial.get(key, value)]
        lost = [
            key
            for key in changed
            if (now[key] <= saved.initial[key] if key[0] == "scheduler" else now[key] != saved.state[key])
        ]
        weights = [key for key in changed if key[0] == "weights"]
        if not weights or all(key in lost for key in weights):
            return  # it is another model's, or was read for something else
        self.found = [
            ResumeDiffers(
                part,
                saved.at,
                loaded_at,
                built,
                saved.step,
                part not in _MARKS or part in saved.holds,
                saved.has_only_weights,
            )
            for part, built in lost
        ] or [Proved("resumes")]

    def conclusions(self) -> Iterator[Observation]:
        return iter(self.found or ())

    def afterwards(self) -> Iterator[Observation]:
        """A name may suggest the option that resumes. That it does is seen from what the script then loads."""
        if self._spare and self._saved and self.found is None:
            saved = min(reversed(self._saved.values()), key=lambda each: (each.has_only_weights, -len(each.holds)))
            options = [action for route in _ROUTES for action in self._options if route.search(action.dest)]
            routes = [
                [action.option_strings[-1], *[saved.path] * (action.nargs != 0)] for action in dict.fromkeys(options)
            ]
            answers = (self._spare.ask(route, saved, self._deadline) for route in [*routes[:MAX_ROUTES], []])
            yield from next(filter(None, answers), ())
        if self._spare:
            self._spare.dismiss()


class _Resumed(Watcher):
    """Ends the second run at its first update, or where it would end without one."""

    def __init__(self, checkpoints: Checkpoints, answer: Callable[[list[Observation] | None], None]) -> None:
        super().__init__(checkpoints.loop)
        self._checkpoints, self._answer = checkpoints, answer
        self._held: list[Any] = []  # a run that has no epoch left frees them all before it can be asked
        patches.around(torch, "load")(self._load)

    def _load(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        self._held += [*self.loop.updates.optimizers, *self.loop.schedulers, *self._checkpoints.copies]
        return real(*args, **kwargs)

    def updating(self, update: Update) -> None:
        self._answer(self._checkpoints.found)


def spare_for(job: Job) -> Spare:
    def rerun(arguments: Any, expected: Saved, answer: Callable[[list[Observation] | None], None]) -> None:
        loop = Loop(job.options)
        checkpoints = Checkpoints(loop, expected=expected)
        loop.install([checkpoints, _Resumed(checkpoints, answer)])
        system.in_each_fork(loop.look_away)
        execution.execute(job.target, (*job.script.arguments, *arguments))
        with compat.functions_off():
            checkpoints.compare()
        answer(checkpoints.found)

    return Spare(rerun)
