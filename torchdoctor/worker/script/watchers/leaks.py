"""A variable that keeps the graphs of many steps alive.

Autograd numbers its nodes in order, so one look at a variable tells how many steps its graph reaches back. What a
later backward uses, as with an episode's log-probabilities, was kept for a reason.
"""

import bisect
import itertools
import math
import re
import statistics
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.memory import Growth
from torchdoctor.source import anchors, mentions
from torchdoctor.worker import compat
from torchdoctor.worker.analyses import growth
from torchdoctor.worker.analyses.graphs import graph_of
from torchdoctor.worker.script import scopes
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.scopes import Binding
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.uses import Use
from torchdoctor.worker.tracing import containers, holdings, layers, sites
from torchdoctor.worker.tracing.storages import facts, ledger

MIN_GRAPHS = 3
EARLY = 6
MAX_ITEMS, MAX_VISITS = 64, 512  # the newest of a collection, and in all for one variable: it may be a data set
_LEAVES_THE_GRAPH = re.compile(r"\.item\(|\.detach\(|\bfloat\(\w|\.data\b|\.tolist\(")


class _Start(NamedTuple):
    """The moment when a model was called, or with no `use`, when a step ended."""

    node: int
    use: Use | None
    number: int
    step: int
    size: int


@dataclass(frozen=True)
class _Suspect:
    growth: Growth
    witness: int  # one of its nodes
    is_settled: bool  # no backward is still to come that could use it


class Leaks(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._starts: list[_Start] = []
        self._suspects: dict[Any, _Suspect] = {}
        self._needed: set[Any] = set()
        self._last_look: tuple[int, int] | None = None
        self._passes = 0
        self._census: growth.Census | None = None
        self._sizes: list[int] = []

    def forward_starting(self, forward: Forward) -> None:
        use = forward.use
        if use.with_grad:
            if use.calls > MIN_GRAPHS and _is_due(use.calls) and self._last_look != (self.loop.step, use.calls):
                self._last_look = self.loop.step, use.calls
                self._look()
            self._starts.append(_Start(compat.next_node_number(), use, use.calls, self.loop.step, ledger.bytes))

    def backward_starting(self, backward: Backward) -> None:
        if self._suspects and not backward.keeps_graph:
            used = set(map(compat.node_number, backward.nodes))
            self._needed.update(key for key, suspect in self._suspects.items() if suspect.witness in used)
            kept = ((key, suspect) for key, suspect in self._suspects.items() if key not in self._needed)
            self._suspects = {key: replace(suspect, is_settled=True) for key, suspect in kept}

    def updated(self, update: Update) -> None:
        if self._starts and (self._starts[-1].use, self._starts[-1].step) == (None, update.step):
            return
        self._starts.append(_Start(compat.next_node_number(), None, update.step, update.step, ledger.bytes))
        if update.step >= MIN_GRAPHS and (_is_due(update.step) or update.step == self.loop.options.steps):
            self._look()
        if update.step == len(self._sizes) + 1 <= EARLY:
            models = self.loop.models.all()
            self._census = self._census or growth.Census(self.loop.models.files)
            self._census.take(self._attributes(models), models)
            self._sizes.append(ledger.bytes)

    def batches_ended(self) -> None:
        self._passes += 1
        if _is_due(self._passes):
            self._look()

    def conclusions(self) -> Iterator[Observation]:
        if self.loop.ended:
            self._look()
        by_line = {s.growth.at: s.growth for s in self._suspects.values() if s.is_settled or self.loop.ended}
        yield from by_line.values()
        if self._census:
            yield from (seen for seen in self._census.growth(self._sizes, True) if not seen.nodes_per_step)
            yield from self._census.hook_growth()

    @staticmethod
    def _attributes(models: list[nn.Module]) -> Iterator[growth.Variable]:
        for model in models:
            for variable in growth.variables_of(model):
                if variable.owner is not None:
                    yield replace(variable, path=f"{layers.path_of(model)}.{variable.path}")

    def _look(self) -> None:
        if not self._starts:
            return
        attributes = (Binding(variable.path, variable.value) for variable in self._attributes(self.loop.models.all()))
        files = sorted({*self.loop.models.files, *(frame.f_code.co_filename for frame in scopes.user_frames())})
        holders = []
        for binding in itertools.chain(scopes.bindings(), attributes):
            if (binding.code, binding.path) not in self._needed and (tensors := _with_graphs(binding.value)):
                holders.append((binding, tensors, _growing_line(binding, tensors, files)))
        seen: set[Any] = set()  # an average that is computed from a total is not a second leak
        for binding, tensors, line in sorted(holders, key=lambda holder: holder[2] is None):
            nodes = (node for node in graph_of(tensors, seen) if not hasattr(node, "variable"))
            self._weigh(binding, tensors, line, sorted(map(compat.node_number, nodes)))

    def _weigh(self, binding: Binding, tensors: list[torch.Tensor], line: Span | None, numbers: list[int]) -> None:
        indices = {bisect.bisect(self._starts, number, key=lambda start: start.node) - 1 for number in numbers}
        starts = [self._starts[index] for index in sorted(indices) if index >= 0]
        if len(starts) < MIN_GRAPHS:
            return
        use, graphs = Counter(start.use for start in starts).most_common(1)[0]
        across_steps = len({start.step for start in starts}) >= MIN_GRAPHS
        if not across_steps and (graphs < MIN_GRAPHS or line is None):  # one long sequence is one graph
            return
        pairs = itertools.pairwise(start for start in starts if start.use is use)
        rises = [(after.size - before.size) / max(after.number - before.number, 1) for before, after in pairs]
        is_tensor, made = isinstance(binding.value, torch.Tensor), facts(tensors[-1]).origin
        kind = "collection" if not is_tensor else "total" if tensors[0].numel() == 1 else "buffer"
        seen = Growth(
            binding.path,
            kind,  # type: ignore[arg-type]
            at=line or sites.span_of(made.site if made else None),
            bytes_per_step=max(int(statistics.median_low(rises or [0])), 0),
            nodes_per_step=max(len(numbers) // graphs, 1),
            with_backward=use is None or use.trains,
            steps=len(binding.value) if type(binding.value) is list else graphs,
            peak=self.loop.peak,
        )
        key = binding.code, binding.path
        if key not in self._suspects or seen.steps > self._suspects[key].growth.steps:
            is_settled = across_steps or not (use and use.training)
            self._suspects[key] = _Suspect(seen, numbers[len(numbers) // 2], is_settled)


def _is_due(count: int) -> bool:
    """Early on and then ever more rarely, so that looking costs no more than the graphs that it walks."""
    return count <= EARLY or not count & (count - 1)


def _with_graphs(value: Any) -> list[torch.Tensor]:
    """Newest first. A short window stops growing at once; a replay buffer does not."""
    items = list(itertools.islice(containers.walk(value, holdings.is_users_object, newest=MAX_ITEMS), MAX_VISITS))
    windows = (item for item in items if type(item) is deque and (item.maxlen or math.inf) <= MAX_VISITS)
    bounded = {id(item) for window in windows for item in containers.walk(window)}
    tensors = (item for item in items[::-1] if issubclass(type(item), torch.Tensor) and id(item) not in bounded)
    return [tensor for tensor in tensors if tensor.grad_fn is not None]


def _growing_line(binding: Binding, tensors: list[torch.Tensor], files: list[str]) -> Span | None:
    lines = mentions.growing_lines([binding.code.co_filename] if binding.code else files, binding.name)
    if binding.code:
        own = {line for _, _, line in binding.code.co_lines()}
        lines = [place for place in lines if place.line in own]
    made = facts(tensors[0]).origin
    made_at = made.site.line if made and made.site else 0

    def likelihood(place: Span) -> tuple[bool, bool, int]:
        """The line that keeps the graph, and comes soonest after the tensor was made."""
        is_harmless = bool(_LEAVES_THE_GRAPH.search(anchors.code_of(place)))
        return is_harmless, place.line < made_at, abs(place.line - made_at)

    return min(lines, key=likelihood, default=None)
