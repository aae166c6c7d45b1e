"""Each stream of batches that a model is given: each sample's fingerprint and label, and the range of the values."""

import itertools
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from torchdoctor.records.common import Span
from torchdoctor.worker.script.feeds import Feed
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.uses import Use
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import Call, place_of
from torchdoctor.worker.tracing.sites import span_of
from torchdoctor.worker.tracing.tracer import unobserved

MAX_SAMPLES, MAX_STREAMS = 50_000, 32
FETCHED_AHEAD = 256  # batches: accelerate and `Trainer` fetch some before the model has had the last
HASHED = 2048  # elements of each sample
_CLASSIFYING = {"cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"}


def fingerprints(batch: torch.Tensor) -> list[int]:
    """In whole numbers, since a sum of floats is rounded differently in a batch of another size."""
    with unobserved():
        rows = batch.reshape(len(batch), -1)
        rows = rows[:, :: rows.shape[1] // HASHED + 1].cpu()
        bits = rows.float().contiguous().view(torch.int32) if rows.is_floating_point() else rows
        factors = torch.randint(2**62, rows.shape[1:], generator=torch.Generator().manual_seed(0))
        return (bits.long() * factors).sum(1).tolist()


@dataclass(eq=False)
class Stream:
    use: Use
    feed: Feed | None
    era: int
    shape: tuple[int, ...]  # of a sample
    is_float: bool
    batches: list[list[int]] = field(default_factory=list)
    labels: list[list[float] | None] = field(default_factory=list)  # one for each sample of each batch
    steps: list[int] = field(default_factory=list)
    passes: list[int] = field(default_factory=list)  # over the feed
    classes: int = 0  # that the model tells apart, if it does
    scored_at: Span | None = None
    count: int = 0
    answers: set[int] | None = None  # the columns that have equalled the label in every sample
    squares: float = 0  # the sum of each batch's mean square
    negatives: float = 0  # and of its share of clearly negative values
    low: float = math.inf
    high: float = -math.inf

    @property
    def samples(self) -> set[int]:
        return set(itertools.chain.from_iterable(self.batches))

    @property
    def all_labels(self) -> list[float]:
        return [label for labels in self.labels for label in labels or ()]

    @property
    def is_evaluation(self) -> bool:
        return not self.use.trains and self.use.scored is not None

    @property
    def at(self) -> Span | None:
        return self.feed.at if self.feed else span_of(self.use.site)


class Streams(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._streams: dict[tuple[Use, Feed | None, int], Stream] = {}
        self._fetched: tuple[Feed, int, list[list[float]]] | None = None  # the batch's size, and what may be its labels
        self._recent: deque[list[float]] = deque(maxlen=FETCHED_AHEAD)
        self._is_open = False
        self._table: torch.Tensor | None = None
        self._latest: Stream | None = None

    def all(self) -> list[Stream]:
        return list(self._streams.values())

    @property
    def latest_feed(self) -> Feed | None:
        return self._latest.feed if self._latest else None

    def fetched(self, feed: Feed, batch: Any) -> None:
        tensors = [
            tensor for tensor in tensors_within(batch) if is_readable(tensor) and tensor.dim() and not tensor.is_sparse
        ]
        if tensors:
            size = len(tensors[0])
            with unobserved():
                labels = [t.flatten().tolist() for t in tensors if t.numel() == len(t) == size and not t.is_complex()]
            self._fetched, self._is_open = (feed, size, labels), True
            self._recent += labels if len(labels) == 1 else []

    def batches_ended(self) -> None:
        self._is_open = False

    def forward_starting(self, forward: Forward) -> None:
        lead, use = next(iter(forward.tensors()), None), forward.use
        if (
            lead is None
            or not is_readable(lead)
            or lead.dim() < 2
            or not lead.numel()
            or lead.is_sparse
            or lead.is_complex()
        ):
            return
        if lead.grad_fn is not None or self.loop.uses.behind([lead]):
            return  # another model has made it
        (feed, size, labels), era = self._fetched or (None, 0, []), self.loop.updates.era
        if size not in lead.shape[:2] or not (self._is_open or (use, feed, era) in self._streams):
            feed, labels = None, []
        if (use, feed, era) not in self._streams and len(self._streams) < MAX_STREAMS:
            self._streams[use, feed, era] = Stream(use, feed, era, tuple(lead.shape[1:]), lead.is_floating_point())
        self._latest = stream = self._streams.get((use, feed, era))
        if stream and stream.count < MAX_SAMPLES:
            self._note(stream, lead, labels[0] if len(labels) == 1 and size == len(lead) else None)

    def _note(self, stream: Stream, lead: torch.Tensor, labels: list[float] | None) -> None:
        stream.batches.append(fingerprints(lead[:MAX_SAMPLES] if len(lead) > MAX_SAMPLES else lead))
        stream.labels.append(labels)
        stream.steps.append(self.loop.step)
        stream.passes.append(stream.feed.passes if stream.feed else 0)
        stream.count += len(lead)
        is_a_table = stream.is_float and lead.dim() == 2 and lead.shape[1] <= HASHED and stream.answers != set()
        with unobserved():
            self._table = lead.detach().to("cpu", copy=True) if is_a_table else None
        if stream.is_float:
            with unobserved():
                values = lead.flatten()[:: lead.numel() // (16 * HASHED) + 1].float().nan_to_num(0, 0, 0)
                low, high = map(float, values.aminmax())
                stream.squares += float(values.square().mean())
                stream.negatives += float((values < -0.05).float().mean())
            stream.low, stream.high = min(stream.low, low), max(stream.high, high)

    def calling(self, call: Call) -> None:
        stream = self._latest
        if (
            not (stream and stream.batches and call.outermost and call.name in _CLASSIFYING)
            or len(tensors := call.tensors()) < 2
        ):
            return
        scores, target = tensors[:2]
        if target.numel() != len(stream.batches[-1]) or not is_readable(target) or self.loop.uses.behind([target]):
            return
        with unobserved():
            labels = target.flatten().tolist()
        # Without a loader, only whole numbers are taken for labels: a GAN makes its own floats.
        is_given = (
            labels in self._recent
            if stream.feed
            else not target.is_floating_point() and labels != list(range(len(labels)))
        )
        if is_given:
            stream.labels[-1], stream.scored_at = labels, place_of(call.origin)
            stream.classes = max(scores.shape[1] if scores.dim() > 1 else 0, 2)
            with unobserved():
                alike = [] if self._table is None else (self._table == target.reshape(-1, 1).cpu()).all(0).tolist()
            columns = {column for column, is_alike in enumerate(alike) if is_alike}
            stream.answers = columns if stream.answers is None else stream.answers & columns
