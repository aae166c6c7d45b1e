"""The training data against the validation data, and the order and the labels that training is given."""

import ast
import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, SequentialSampler, TensorDataset

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.proofs import Proved
from torchdoctor.rules.label_shift import ShiftInData
from torchdoctor.rules.scaling_mismatch import ScalingMismatch
from torchdoctor.rules.shuffled_apart import ShuffledApart
from torchdoctor.rules.sorted_classes import SortedClasses
from torchdoctor.rules.target_in_input import TargetInInput
from torchdoctor.rules.unseen_classes import UnseenClasses
from torchdoctor.rules.validation_overlap import Overlap
from torchdoctor.source import mentions, reading, settings_files
from torchdoctor.worker.script import scopes
from torchdoctor.worker.script.feeds import Feed
from torchdoctor.worker.script.loaders import Loaders
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.watchers.streams import MAX_SAMPLES, Stream, Streams, fingerprints
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.tracing import containers, sites

MIN_SAMPLES = 16
SOME, NEARLY_ALL = 0.05, 0.95
SCALE_RATIO = 5
SURE_TO_SEE = 20  # samples of each class, had they been equally common


class Splits(Watcher):
    def __init__(self, loop: Loop, streams: Streams, loaders: Loaders) -> None:
        super().__init__(loop)
        self._streams, self._loaders = streams, loaders
        self._datasets: list[Any] = []  # in the script's variables

    def forward_starting(self, forward: Forward) -> None:
        if forward.use.calls == 1 and not self._datasets and self._loaders.feeds:
            self._datasets = [each.value for each in scopes.bindings() if isinstance(each.value, Dataset)]

    def _has_idle_data(self) -> bool:
        """A data set that no loader reads, and that is no part of one."""
        inside = (
            part
            for feed in self._loaders.feeds
            for part in containers.walk(feed.dataset, lambda item: isinstance(item, Dataset), 4, 20)
        )
        return not set(map(id, self._datasets)) <= set(map(id, inside))

    def afterwards(self) -> Iterator[Observation]:
        streams = [stream for stream in self._streams.all() if stream.count >= MIN_SAMPLES]
        training = [stream for stream in streams if stream.use.trains and stream.use.training and stream.use.with_grad]
        for stream in training:
            yield from _order(stream)
            yield from _shifts(stream.feed) if stream.feed and not stream.is_float else ()
            yield from _conflicts(stream)
            if stream.answers and stream.count >= 4 * MIN_SAMPLES and len(set(stream.all_labels)) > 1:
                given, scored = Operation("forward", stream.at), Operation("loss", stream.scored_at)
                yield TargetInInput("input", (min(stream.answers),), given, scored)
        checks = [
            stream
            for stream in streams
            if stream.is_evaluation and all(stream.feed is not t.feed or not t.feed for t in training)
        ]
        alike = {
            check: [
                each
                for each in training
                if (each.era, each.is_float, len(each.shape)) == (check.era, check.is_float, len(check.shape))
            ]
            for check in checks
        }
        alike = {check: trained for check, trained in alike.items() if trained}
        yield from self._overlaps(alike)
        for check, trained in alike.items():
            if len(trained) == 1:
                yield from _scales(trained[0], check)
                yield from _classes(trained[0], check)

    def _overlaps(self, alike: dict[Stream, list[Stream]]) -> Iterator[Observation]:
        shares = {check: _overlap(check, trained) for check, trained in alike.items()}
        is_held_out = any(share and share[0] < SOME for share in shares.values())
        may_be_held_out = is_held_out or any(not feed.passes for feed in self._loaders.feeds)
        for check, found in shares.items():
            if found and found[0] >= SOME:
                share, is_exact = found
                is_all = share > NEARLY_ALL or not is_exact
                # Beside data that is held out, scoring the training data shows how far the model has overfitted.
                is_the_same = check.feed is not None and _size(check.feed) in map(
                    _size, (each.feed for each in alike[check])
                )
                if not (is_all and (may_be_held_out or (is_the_same and not self._has_idle_data()))):
                    yield Overlap(check.at, alike[check][0].at, share, is_exact, is_all, check.feed is not None)
        if any(share == (0, True) for share in shares.values()):
            yield Proved("held-out")


def _size(feed: Feed | None) -> int | None:
    return len(feed.sampler) if feed and hasattr(feed.dataset, "__len__") and hasattr(feed.sampler, "__len__") else None


def _whole(stream: Stream) -> set[int] | None:
    """All the samples that it has, if they can be known."""
    if stream.feed is None:
        return stream.samples if stream.is_evaluation or stream.count >= 3 * len(stream.samples) else None
    dataset, indices = stream.feed.source
    if type(dataset) is TensorDataset and len(dataset) <= MAX_SAMPLES and dataset.tensors[0].dim() > 1:
        rows = fingerprints(dataset.tensors[0])
        stored = set(rows) if indices is None else {rows[index] for index in indices}
        if stream.samples <= stored:
            return stored
    return stream.samples if stream.feed.was_read_whole else None


def _overlap(check: Stream, trained: list[Stream]) -> tuple[float, bool] | None:
    """The share of its samples that training has too, and whether that counts all of both."""
    if check.feed and len(trained) == 1 and trained[0].feed:
        (mine, my_indices), (theirs, their_indices) = check.feed.source, trained[0].feed.source
        if mine is theirs and hasattr(mine, "__len__"):
            checked, taken = (
                set(range(len(mine)) if indices is None else indices) for indices in (my_indices, their_indices)
            )
            if checked & taken:
                return len(checked & taken) / len(checked), True
    wholes = [_whole(stream) for stream in (check, *trained)]
    checked, *parts = (whole or stream.samples for whole, stream in zip(wholes, (check, *trained), strict=True))
    taken, is_exact = set().union(*parts), None not in wholes
    first_pass = [
        batch
        for batch, number in zip(trained[0].batches, trained[0].passes, strict=True)
        if number == trained[0].passes[0]
    ]
    listed = list(itertools.chain.from_iterable(first_pass))
    # Tokens and rounded features repeat by chance.
    repeats = trained[0].feed is not None and len(set(listed)) < (1 - SOME / 5) * len(listed)
    if len(checked) < MIN_SAMPLES or (repeats and (not check.is_float or len(taken) < 4 * MIN_SAMPLES)):
        return None
    if check.feed is None and (not check.is_float or not is_exact or taken <= checked):
        return None  # windows of a text, or the whole of the data
    return len(checked & taken) / len(checked), is_exact


def _scales(trained: Stream, check: Stream) -> Iterator[ScalingMismatch]:
    if not trained.is_float or trained.shape[:1] != check.shape[:1] or not trained.squares or not check.squares:
        return
    ratio = math.sqrt((check.squares / len(check.batches)) / (trained.squares / len(trained.batches)))
    is_unit = [each.low >= 0 and 0.5 < each.high <= 1 for each in (trained, check)]
    is_centred = [each.negatives / len(each.batches) > 0.1 for each in (trained, check)]
    is_normalised_once = math.prod(check.shape) >= MIN_SAMPLES and any(is_unit[n] and is_centred[1 - n] for n in (0, 1))
    if is_normalised_once or not 1 / SCALE_RATIO < ratio < SCALE_RATIO:
        at = mentions.source_of_argument(check.at) or check.at
        yield ScalingMismatch(at, trained.at, (check.low, check.high), (trained.low, trained.high))


def _classes(trained: Stream, check: Stream) -> Iterator[UnseenClasses]:
    known, asked = set(trained.all_labels), check.all_labels
    if (
        not trained.classes
        or not asked
        or not all(label == int(label) and 0 <= label < trained.classes for label in asked)
    ):
        return
    is_whole = trained.feed.was_read_whole if trained.feed else trained.count >= 3 * len(trained.samples)
    is_a_fair_sample = len(trained.all_labels) >= SURE_TO_SEE * trained.classes and not _is_sorted(trained)
    unseen = [label for label in asked if label not in known]
    if len(unseen) >= max(SOME * len(asked), 4) and (
        is_whole or (is_a_fair_sample and len(unseen) >= 2 * SOME * len(asked))
    ):
        yield UnseenClasses(
            trained.at, check.at, tuple(sorted({int(label) for label in unseen})), len(unseen) / len(asked)
        )


def _runs(stream: Stream) -> list[int]:
    return [len(list(run)) for _, run in itertools.groupby(stream.all_labels)]


def _is_sorted(stream: Stream) -> bool:
    """The runs of one class are as long as a batch, and far longer than its share would make them."""
    labels, runs = stream.all_labels, _runs(stream)
    if not labels:
        return False
    by_chance = len(labels) * (1 - sum((count / len(labels)) ** 2 for count in Counter(labels).values()))
    length = max(len(stream.batches[0]) * (1 if stream.feed else 2), 8)
    return len(runs) == 1 or (statistics.median(runs) >= length and len(runs) < by_chance / 6)


def _order(stream: Stream) -> Iterator[SortedClasses]:
    labels, feed = stream.all_labels, stream.feed
    if (
        not stream.classes
        or len(labels) < 4 * MIN_SAMPLES
        or not _is_sorted(stream)
        or len(stream.batches[0]) == len(stream.samples)
    ):
        return
    if feed and type(feed.sampler) is not SequentialSampler:
        return
    if len(set(labels)) > 1 or (feed and not feed.was_read_whole):
        at = settings_files.source_of(stream.at, "shuffle", False)
        yield SortedClasses(at, len(labels), len(_runs(stream)), len(set(labels)), feed is not None)


def _shifts(feed: Feed) -> Iterator[ShiftInData]:
    for maker in type(feed.source[0]), feed.collate:
        if sites.is_users(file := signatures.file_of(maker)):
            for taken in (node for node in ast.walk(signatures.source_tree(maker)) if isinstance(node, ast.Subscript)):
                starts = (part.lower for part in ast.walk(taken.slice) if isinstance(part, ast.Slice) and part.lower)
                if any(re.fullmatch(r"(.* \+ )?1", ast.unparse(start)) for start in starts):
                    yield ShiftInData(reading.span_of(file, taken))


def _conflicts(stream: Stream) -> Iterator[ShuffledApart]:
    """The same input comes again with another label."""
    first: dict[int, float] = {}
    pairs = (
        pair
        for batch, labels in zip(stream.batches, stream.labels, strict=True)
        if labels
        for pair in zip(batch, labels, strict=False)
    )
    again = [first[sample] != label for sample, label in pairs if sample in first or first.update({sample: label})]
    if (
        stream.classes
        and stream.is_float
        and len(first) >= 2 * MIN_SAMPLES
        and len(again) >= MIN_SAMPLES
        and sum(again) > 0.3 * len(again)
    ):
        yield ShuffledApart(stream.at, stream.scored_at, sum(again) / len(again))
