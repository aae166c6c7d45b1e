"""What is random in the data: it should be in training, anew for each worker and epoch, and not in validation."""

import hashlib
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, SequentialSampler

from torchdoctor.records.common import Observation, Span
from torchdoctor.rules.random_validation import RandomValidation
from torchdoctor.rules.repeated_randomness import Repeated
from torchdoctor.rules.same_order import SameOrder
from torchdoctor.source import mentions
from torchdoctor.worker import channel, patches
from torchdoctor.worker.script.feeds import Feed
from torchdoctor.worker.script.loop import Loop, Watcher
from torchdoctor.worker.script.ranks import ranks
from torchdoctor.worker.script.watchers.streams import Stream, Streams
from torchdoctor.worker.tracing import containers, layers, sites
from torchdoctor.worker.tracing.sites import Site, span_of
from torchdoctor.worker.tracing.tracer import unobserved

DRAWS = 16  # of one sample: a coin's tosses agree so often by chance once in 65,000 times


class Draws(Watcher):
    def __init__(self, loop: Loop, streams: Streams) -> None:
        super().__init__(loop)
        self._streams = streams
        self._seeded: Counter[Site | None] = Counter()  # during training
        self._settings: dict[Feed, set[str]] = defaultdict(set)  # of its data set, as each pass began
        self._epochs: dict[Feed, list[int]] = defaultdict(list)  # that its sampler was told
        for owner, name in (torch, "manual_seed"), (numpy.random, "seed"), (random, "seed"):
            patches.around(owner, name)(self._seed)

    def _seed(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        self._seeded[sites.here()] += bool(self.loop.step)
        return real(*args, **kwargs)

    def batches_starting(self, feed: Feed) -> None:
        held = getattr(feed.source[0], "__dict__", {}).values()
        self._settings[feed].add(repr([each if isinstance(each, int | float) else id(each) for each in held]))
        if isinstance(feed.sampler, DistributedSampler) and feed.sampler.shuffle:
            self._epochs[feed].append(feed.sampler.epoch + feed.sampler.seed)

    def afterwards(self) -> Iterator[Observation]:
        streams = {stream.feed: stream for stream in self._streams.all() if stream.feed and stream.use.trains}
        for feed, stream in streams.items():
            assert feed
            if len(epochs := self._epochs[feed]) > 1 and len(set(epochs)) == 1 and len(set(stream.passes)) > 1:
                yield SameOrder(
                    mentions.source_of_argument(feed.at, "sampler") or feed.at, span_of(stream.use.site), len(epochs)
                )
            elif not ranks.rank:
                yield from self._repeats(feed, stream)
        for stream in self._streams.all() if not ranks.rank else ():
            if stream.is_evaluation and stream.feed and stream.feed not in streams and _augments(stream.feed):
                yield RandomValidation(mentions.source_of_argument(stream.at) or stream.at, stream.at)

    def _repeats(self, feed: Feed, stream: Stream) -> Iterator[Repeated]:
        passes = [
            [batch for batch, at in zip(stream.batches, stream.passes, strict=True) if at == number]
            for number in sorted(set(stream.passes))
        ]
        if isinstance(feed.dataset, IterableDataset):
            first = passes[0]
            if feed.workers > 1 and len(first) >= 4 and first[0] == first[1] != first[feed.workers % len(first)]:
                yield Repeated("workers", feed.at, mentions.source_of_argument(feed.at), is_data=True)
            return
        reseeding = next((site for site, count in self._seeded.most_common(1) if count and site), None)
        is_replayed = len(passes) > 1 and len(passes[-1]) > 1 and passes[-1][:2] == passes[-2][:2]
        if is_replayed and reseeding and (type(feed.sampler) is not SequentialSampler or _is_random(feed.dataset)):
            yield Repeated("epochs", reseeding.span, feed.at, is_reseeded=True)
        elif feed.workers and _is_random(feed.dataset):
            with channel.tolerating():
                workers = min(feed.workers, 2)
                loader = DataLoader(
                    feed.dataset,
                    None,
                    sampler=[0] * workers * DRAWS,
                    num_workers=workers,
                    collate_fn=_digest,
                    **feed.options,
                )
                first, second = list(loader), list(loader)
                source = _generator_in(feed.source[0]) or feed.at
                if workers > 1 and first[::2] == first[1::2] and len(set(first)) > 1:
                    yield Repeated("workers", source, feed.at)
                elif first == second and feed.passes > 1 and len(self._settings[feed]) == 1:
                    yield Repeated("epochs", source, feed.at)


def _digest(sample: Any) -> bytes:
    parts = (
        each
        for each in containers.walk(sample)
        if isinstance(each, torch.Tensor | numpy.ndarray) or hasattr(each, "tobytes")
    )
    with unobserved():
        return hashlib.blake2b(
            b"".join((each.float().cpu().numpy() if torch.is_tensor(each) else each).tobytes() for each in parts)
        ).digest()


def _is_random(dataset: Any) -> bool:
    with channel.tolerating():  # its files may be gone
        first = _digest(dataset[0])
        return any(_digest(dataset[0]) != first for _ in range(DRAWS))
    return False


def _augments(feed: Feed) -> bool:
    """It changes data that it holds, and leaves the label. A data set may also make its samples up, or mask them."""
    dataset = feed.source[0]
    if isinstance(dataset, IterableDataset) or not _is_random(feed.dataset):
        return False
    with channel.tolerating():
        inputs, *rest = zip(*(containers.split(feed.dataset[0])[0] for _ in range(DRAWS)), strict=True)
        has_one_label = bool(rest) and all(
            len({_digest(each) if hasattr(each, "shape") else repr(each) for each in part}) == 1 for part in rest
        )
        held = itertools.chain.from_iterable(
            [part, *getattr(part, "__dict__", {}).values()] for part in vars(dataset).values()
        )
        stored = (part for part in held if isinstance(part, list) or getattr(part, "ndim", 0) > 1)
        is_float = torch.as_tensor(inputs[0]).is_floating_point()
        return has_one_label and is_float and any(len(part) >= len(dataset) for part in stored)
    return False


def _generator_in(dataset: Any) -> Span | None:
    """Where it, or one of its transforms, makes a generator of its own."""
    kinds = random.Random | numpy.random.Generator | numpy.random.RandomState | torch.Generator
    for holder in containers.walk(
        dataset, lambda item: hasattr(item, "__dict__") and not isinstance(item, type), 4, 100
    ):
        for name, value in getattr(holder, "__dict__", {}).items() if not isinstance(holder, type) else ():
            if isinstance(value, kinds):
                for code in layers.own_code(type(holder)):
                    return mentions.assignment_of(code.co_filename, name, code.co_firstlineno)
    return None
