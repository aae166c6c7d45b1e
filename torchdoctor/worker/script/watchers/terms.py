"""A loss that the script adds to the one that it differentiates, in a sum that it then does not use."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from torchdoctor.records.common import Observation
from torchdoctor.records.gradient import UnoptimisedTerm
from torchdoctor.worker import compat
from torchdoctor.worker.script.loop import Backward, Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.tracing.events import Call, Origin, is_loss

MAX_CALLS = 200  # in one step
_ADDING = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_SCALING = {"mul", "div", "__mul__", "__rmul__", "__truediv__", "mean", "sum"}


class Terms(Watcher):
    """Autograd's nodes are known by their numbers, so that no graph is kept alive."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._within: dict[int, dict[int, Origin]] = {}  # for a loss or a sum of them, each term
        self._sums: list[tuple[dict[int, Origin], Origin]] = []
        self._differentiated: set[int] = set()
        self._left_out: dict[Any, tuple[Origin, Origin]] = {}
        self._earlier: dict[int, Any] = {}  # the sites of the terms that were summed before the last update
        self._optimised: set[Any] = set()
        self._steps: Counter[Any] = Counter()

    def called(self, call: Call, result: Any) -> None:
        is_term = is_loss(call)
        if not call.outermost or not (is_term or (self._within and call.name in _ADDING | _SCALING)):
            return
        if (
            self.loop.forward
            or not isinstance(result, torch.Tensor)
            or not result.grad_fn
            or len(self._within) > MAX_CALLS
        ):
            return
        number = compat.node_number(result.grad_fn)
        parts = [self._within.get(compat.node_number(node), {}) for node, _ in result.grad_fn.next_functions if node]
        if (
            terms := {number: call.origin}
            if is_term
            else {key: origin for part in parts for key, origin in part.items()}
        ):
            self._within[number] = terms
            if call.name in _ADDING and len(terms) > 1:
                self._sums.append((terms, call.origin))

    def backward_starting(self, backward: Backward) -> None:
        numbers = set(map(compat.node_number, backward.nodes)) if self._within or self._earlier else set()
        self._differentiated |= numbers & self._within.keys()
        self._optimised.update(site for number, site in self._earlier.items() if number in numbers)

    def updated(self, update: Update) -> None:
        for number in self._differentiated:
            self._optimised.update(origin.site for origin in self._within[number].values())
        left_out = {
            origin.site: (origin, added)
            for terms, added in self._sums
            if self._differentiated & terms.keys()
            for number, origin in terms.items()
            if number not in self._differentiated
        }
        self._left_out |= left_out
        self._steps.update(left_out.keys())
        self._earlier = {number: origin.site for terms, _ in self._sums for number, origin in terms.items()}
        self._within, self._sums, self._differentiated = {}, [], set()

    def conclusions(self) -> Iterator[Observation]:
        """Not of a term that is differentiated later, or by a second optimizer."""
        for site, (term, added) in self._left_out.items():
            if site not in self._optimised and self._steps[site] > 1:
                yield UnoptimisedTerm(term.describe(), added.describe(), "left out")
