"""What the ranks of data-parallel training must share, and what they must not."""

import builtins
import itertools
import os
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import IterableDataset

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.ranks import RankData, RankWeights, RankWrite
from torchdoctor.source.paths import is_ours
from torchdoctor.worker import compat, patches
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.ranks import ranks
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.values import checksum, is_readable
from torchdoctor.worker.script.watchers.streams import Streams
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.sites import span_of

MAX_STEPS, MAX_BATCHES = 40, 40


@dataclass
class _Replica:
    model: weakref.ref[nn.Module]
    seen: RankWeights


class Replicas(Watcher):
    def __init__(self, loop: Loop, streams: Streams) -> None:
        super().__init__(loop)
        self._streams = streams
        self._replicas: dict[Span | None, _Replica] = {}
        self._is_sharded = False
        self._writes: dict[str, RankWrite] = {}
        patches.around(torch, "save")(lambda real, saved, f, *a, **k: real(saved, self._written(f), *a, **k))
        patches.around(builtins, "open")(self._open)

    def _open(self, real: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return real(self._written(file) if "w" in mode else file, mode, *args, **kwargs)

    def _written(self, file: Any) -> Any:
        if ranks.count > 1 and isinstance(file, str | os.PathLike) and self.loop.step and (site := sites.here()):
            callers = (frame for frame, _ in traceback.walk_stack(None) if not is_ours(frame.f_code.co_filename))
            if sites.is_users(next(callers).f_code.co_filename) and os.fspath(file) != os.devnull:
                self._writes[os.path.abspath(file)] = RankWrite(ranks.rank, os.path.abspath(file), site.span)
        return file

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        """A rank that gathers weights, or sends activations, holds only its part of the model."""
        if ranks.count > 1 and "c10d" in op.info.namespace and op.origin:
            module = op.origin.module
            is_of_a_layer = self.loop.forward and not isinstance(
                module, compat.DistributedDataParallel | nn.SyncBatchNorm
            )
            self._is_sharded |= bool(is_of_a_layer) or op.info.name.startswith(("send", "recv"))

    def forward_starting(self, forward: Forward) -> None:
        if ranks.count == 1 or not (forward.use.training and forward.use.with_grad) or forward.use.calls > 1:
            return
        top = self.loop.models.top_of(forward.model)
        is_wrapped = any(isinstance(part, compat.DistributedDataParallel) for part in top.modules())
        weights, built = list(top.parameters()), layers.describe(compat.unwrapped(top)).built
        if built not in self._replicas and all(map(is_readable, weights)) and "FullySharded" not in type(top).__name__:
            is_bypassed = isinstance(top, compat.DistributedDataParallel) and forward.model is not top
            form = hash(tuple(weight.shape for weight in weights))
            seen = RankWeights(
                ranks.rank,
                forward.use.name,
                form,
                (sum(checksum(weights)),),
                is_wrapped,
                is_bypassed,
                span_of(forward.use.site),
            )
            self._replicas[built] = _Replica(weakref.ref(top), seen)

    def updated(self, update: Update) -> None:
        stepped = set(map(id, update.parameters))
        for replica in self._replicas.values() if update.step <= MAX_STEPS else ():
            weights = list(model.parameters()) if (model := replica.model()) else []
            if not stepped.isdisjoint(map(id, weights)):
                replica.seen = replace(replica.seen, checksums=(*replica.seen.checksums, sum(checksum(weights))))

    def conclusions(self) -> Iterator[Observation]:
        yield from self._writes.values()
        if ranks.count == 1 or self._is_sharded or not self._replicas:
            return
        yield from (replica.seen for replica in self._replicas.values() if self.loop.values_are_sound)
        for stream in [stream for stream in self._streams.all() if stream.use.trains and stream.use.training][:1]:
            first_pass = (
                batch for batch, number in zip(stream.batches, stream.passes, strict=True) if number == stream.passes[0]
            )
            feed = stream.feed
            is_unsharded = bool(
                feed
                and not isinstance(feed.dataset, IterableDataset)
                and type(feed.sampler).__name__ in ("RandomSampler", "SequentialSampler")
            )
            yield RankData(
                ranks.rank, stream.at, tuple(map(tuple, itertools.islice(first_pass, MAX_BATCHES))), is_unsharded
            )
