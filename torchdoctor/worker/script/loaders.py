"""Follow each pass over a DataLoader, and cut a long one short so that validation and the next epoch are reached."""

import sys
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, default_collate
from torch.utils.weak import WeakIdKeyDictionary

from torchdoctor.records.progress import Remark
from torchdoctor.source import places
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.script import plans
from torchdoctor.worker.script.feeds import Feed
from torchdoctor.worker.script.loop import Loop
from torchdoctor.worker.tracing import sites

SHARE = 0.4  # of the step limit for one epoch: room for two, and the start of a third
MIN_PREDICTIONS, MAX_FEEDS = 20, 8
_PASS = "_torchdoctor_pass"


@dataclass
class _Pass:
    feed: Feed
    length: int | None
    batch_size: int | None
    stacks: bool
    step: int
    backwards: int
    forwards: int
    batches: int = 0
    is_epoch: bool = False


class Loaders:
    def __init__(self, loop: Loop, may_cut: bool) -> None:
        self._loop, self._may_cut = loop, may_cut
        self._epochs = 0
        self.feeds: list[Feed] = []
        self._feeds = WeakIdKeyDictionary()
        self._latest: _Pass | None = None
        self._cut_at: set[sites.Site | None] = set()

    def install(self) -> None:
        @patches.around(DataLoader, "__init__")
        def build(real_init: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
            real_init(loader, *args, **kwargs)
            self._feed_of(loader)

        @patches.around(DataLoader, "__iter__")
        def start(real_iter: Any, loader: Any) -> Any:
            loop, feed = self._loop, self._feed_of(loader)
            feed.passes += 1
            loop.tell("batches_starting", feed)
            with loop.clock.phase("data"):
                batches = real_iter(loader)
            size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
            stacks = loader.collate_fn is default_collate
            setattr(
                batches, _PASS, _Pass(feed, _length(loader), size, stacks, loop.step, loop.backwards, self._forwards())
            )
            return batches

        @patches.around(compat.LoaderIterator, "__next__")
        def fetch(real_next: Any, batches: Any) -> Any:
            if (current := getattr(batches, _PASS, None)) is None:
                return real_next(batches)
            if self._loop.step > current.step and current.batches and not current.is_epoch:
                current.is_epoch = True
                self._epochs += 1
            try:
                if self._is_long_enough(current):
                    self._announce(current)
                    if not (current.is_epoch and _end_lightning_epoch_after(current.batches + 1)):
                        raise StopIteration
                with self._loop.clock.phase("data"):
                    batch = real_next(batches)
            except StopIteration:
                self._loop.tell("batches_ended")
                raise
            current.batches += 1
            self._latest = current
            current.feed.was_read_whole |= current.batches == current.length
            self._loop.tell("fetched", current.feed, batch)
            if current.stacks:
                self._loop.tell("collated", batch)
            return batch

    def _feed_of(self, loader: Any) -> Feed:
        """A loader that is made anew for each epoch, or copied by a trainer, is the same feed."""
        if loader not in self._feeds:
            new = Feed.of(loader)
            same = filter(new.is_like, self.feeds)
            is_by_a_library = not sites.is_users(sys._getframe(3).f_code.co_filename)
            unused = (
                feed for feed in self.feeds if is_by_a_library and feed.dataset is new.dataset and not feed.passes
            )
            feed = self._feeds[loader] = next(same, None) or next(unused, new)
            feed.sampler = new.sampler
            self.feeds = [*(each for each in self.feeds if each is not feed), feed][-MAX_FEEDS:]
        return self._feeds[loader]

    @property
    def epochs(self) -> int:
        return self._epochs

    @property
    def has_cut(self) -> bool:
        return bool(self._cut_at)

    @property
    def batch_size(self) -> int | None:
        """Of the loader that gave the latest batch."""
        return self._latest.batch_size if self._latest else None

    def _forwards(self) -> int:
        return sum(use.calls for use in self._loop.uses.all())

    def _is_long_enough(self, current: _Pass) -> bool:
        loop, limit = self._loop, self._loop.options.steps
        if not self._may_cut or current.batches == current.length:
            return False
        if steps := loop.step - current.step:
            whole = steps * current.length / max(current.batches, 1) if current.length else limit
            return steps >= int(limit * SHARE) and whole >= limit and not loop.backwards_this_step
        if loop.backwards > current.backwards or self._forwards() == current.forwards:
            return False  # gradients are being accumulated, or the data is only being read
        is_long = current.length is None or current.length > max(limit, MIN_PREDICTIONS)
        return is_long and current.batches >= max(limit * SHARE, MIN_PREDICTIONS / 4)

    def _announce(self, current: _Pass) -> None:
        if (site := sites.here()) not in self._cut_at:
            self._cut_at.add(site)
            where = f" at {places.file_and_line(site.span)}" if site else ""
            out_of = f" of {current.length:,}" if current.length else ""
            cut = f"the DataLoader{where} was cut short after {current.batches:,}{out_of} batches"
            channel.send(Remark(f"{cut}, to reach what follows it within --steps"))


def _end_lightning_epoch_after(count: int) -> bool:
    """Lightning validates after the batch that it knows to be the last, and not when its loader runs dry."""
    library, trainer = plans.trainer()
    if library != "lightning":
        return False
    if trainer.val_check_batch == trainer.fit_loop.max_batches > count:
        trainer.val_check_batch = trainer.fit_loop.max_batches = count
    return bool(trainer.fit_loop.max_batches == count)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
