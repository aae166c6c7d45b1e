"""What the script shows of its batch axis, and a reshape in its loop that scrambles the samples."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from torchdoctor.records.batch import Mixing
from torchdoctor.worker import channel
from torchdoctor.worker.script import scopes
from torchdoctor.worker.script.loaders import Loaders
from torchdoctor.worker.script.loop import Loop, Watcher
from torchdoctor.worker.script.watchers.sources import Sources
from torchdoctor.worker.subject.axes import BATCH_WORD
from torchdoctor.worker.subject.inputs import Clue
from torchdoctor.worker.tracing.events import Call

_LENGTH_WORD = re.compile(
    r"(max_|n_?|num_)?(seq(uence)?_?(len|length|size)|(time_?)steps|look_?back|window(_size|_len)?)|bptt|block_size",
    re.IGNORECASE,
)


class Samples(Watcher):
    def __init__(self, loop: Loop, loaders: Loaders, sources: Sources) -> None:
        super().__init__(loop)
        self._loaders, self.sources = loaders, sources
        self._reshapes: set[Any] = set()

    def called(self, call: Call, result: Any) -> None:
        """A reshape in the loop is out of the experiment's sight, but swapping the first two sizes gives it away."""
        if call.name not in ("view", "reshape") or not call.origin.direct or call.origin.in_forward:
            return
        if not isinstance(result, torch.Tensor) or min(result.dim(), call.args[0].dim()) < 2 or result.is_nested:
            return
        (count, steps), (first, second) = call.args[0].shape[:2], result.shape[:2]
        if second != count or first == count or 1 in (first, second) or call.origin.site in self._reshapes:
            return
        self._reshapes.add(call.origin.site)
        evidence = next((clue.words for clue in self._sizes() if clue.samples == count), None)
        if result.dim() > 2 and (evidence or (first == steps and call.args[0].dim() == result.dim())):
            channel.send(Mixing(call.origin.describe(), False, 0.0, evidence))

    def clues(self, lead: Any) -> tuple[Clue, ...]:
        source = None if lead is None else self.sources.of(lead)
        if source and source.gathered and source.shape == lead.shape and lead.is_contiguous():
            return *self._sizes(), Clue(f"{source.gathered} gathers samples along it", 0)
        return tuple(self._sizes())

    def _sizes(self) -> Iterator[Clue]:
        if size := self._loaders.batch_size:
            yield Clue(f"the DataLoader's batch size is {size}", samples=size)
        numbers = [binding for binding in scopes.bindings() if type(binding.value) is int][::-1]
        for named in numbers:
            if BATCH_WORD.fullmatch(named.name) and named.name != "b":
                yield Clue(f"`{named.path}` is {named.value}", samples=named.value, is_name=True)
        for named in numbers:
            if _LENGTH_WORD.fullmatch(named.name):
                yield Clue(f"`{named.path}` is {named.value}, like the other axis", steps=named.value, is_name=True)
