"""Inputs and labels that are each put in an order of their own."""

import functools
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import TensorDataset

from torchdoctor.records.common import Observation
from torchdoctor.rules.shuffled_apart import ShuffledApart
from torchdoctor.worker import patches
from torchdoctor.worker.script.feeds import Feed
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Call, Op, is_loss
from torchdoctor.worker.tracing.sites import Site, span_of
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import unobserved

MIN_ROWS, NEARBY_LINES = 16, 3
_CARRYING = {"_to_copy", "clone", "stack", "cat", "index", "index_select"}


class Shuffles(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._orders: weakref.WeakKeyDictionary[Facts, tuple[int, int, Site | None]] = weakref.WeakKeyDictionary()
        self._given: tuple[int, int, Site | None] | None = None  # the order of the last model's input
        self._last: tuple[Site, tuple[int, ...], Any] | None = None  # shuffle in place
        self._found: dict[Site | None, ShuffledApart] = {}
        for owner, state in (numpy.random, lambda: numpy.random.get_state()[1:3]), (random, random.getstate):
            patches.around(owner, "shuffle")(functools.partial(self._shuffle, state))

    def _shuffle(self, state: Callable[[], Any], real: Any, items: Any, *args: Any, **kwargs: Any) -> Any:
        site, shape = (
            sites.here(),
            getattr(items, "shape", None) or (len(items), *getattr(items[0] if len(items) else 0, "shape", ())),
        )
        if site and shape[0] >= MIN_ROWS and sites.is_users(sys._getframe(2).f_code.co_filename):
            last, self._last = self._last, (site, tuple(shape), hash(pickle.dumps(state())))
            is_next = last and last[0].code is site.code and 0 < site.line - last[0].line <= NEARBY_LINES
            # Two unpaired sets of images have one form. Labels have fewer axes, and a reseeding keeps them in step.
            if last and is_next and last[1][0] == shape[0] and len(last[1]) != len(shape) and last[2] != self._last[2]:
                self._found[site] = ShuffledApart(site.span, last[0].span)
        return real(items, *args, **kwargs)

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        name = op.info.name
        if not op.origin or op.origin.in_forward or not (name == "randperm" or (self._orders and name in _CARRYING)):
            return
        if name == "randperm":
            if op.origin.direct and len(outputs[0]) >= MIN_ROWS:
                with unobserved():  # two that a reseeding has made alike are one order
                    self._orders[facts(outputs[0])] = (
                        hash(tuple(outputs[0][:MIN_ROWS].tolist())),
                        len(outputs[0]),
                        op.origin.site,
                    )
        elif order := next(filter(None, (self._orders.get(facts(tensor)) for _, tensor in op.inputs)), None):
            self._orders[facts(outputs[0])] = order

    def batches_starting(self, feed: Feed) -> None:
        if isinstance(dataset := feed.source[0], TensorDataset):
            self._compare(
                *[self._orders.get(facts(tensor)) for tensor in dataset.tensors[:2] if isinstance(tensor, torch.Tensor)]
            )

    def forward_starting(self, forward: Forward) -> None:
        self._given = next((self._orders.get(facts(tensor)) for tensor in forward.tensors()), None)

    def calling(self, call: Call) -> None:
        if (
            self._given
            and call.outermost
            and is_loss(call)
            and len(tensors := call.tensors()) > 1
            and not tensors[1].requires_grad
        ):
            self._compare(self._given, self._orders.get(facts(tensors[1])))

    def _compare(self, inputs: Any = None, labels: Any = None) -> None:
        if inputs and labels and inputs[0] != labels[0] and inputs[1] == labels[1]:
            self._found[labels[2]] = ShuffledApart(span_of(labels[2]), span_of(inputs[2]))

    def conclusions(self) -> Iterator[Observation]:
        return iter(self._found.values())
