"""What is known of each DataLoader that the script has made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from torchdoctor.records.common import Span
from torchdoctor.worker.tracing import sites


@dataclass(eq=False)
class Feed:
    """It does not hold the loader, whose workers end when the script lets go of it."""

    at: Span | None
    dataset: Any
    sampler: Any
    workers: int
    options: dict[str, Any]  # those that decide what its workers draw
    collate: Any
    passes: int = 0
    was_read_whole: bool = False

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "Feed":
        options = {"worker_init_fn": loader.worker_init_fn, "persistent_workers": loader.persistent_workers}
        batches = loader.batch_sampler  # whose truth is its length, which it may not have
        sampler = loader.sampler if batches is None else getattr(batches, "sampler", batches)
        return cls(sites.span_of(sites.here()), loader.dataset, sampler, loader.num_workers, options, loader.collate_fn)

    def is_like(self, other: "Feed") -> bool:
        mine, theirs = (getattr(each.sampler, "indices", type(each.sampler)) for each in (self, other))
        return self.dataset is other.dataset and self.at == other.at and mine is theirs

    @property
    def source(self) -> tuple[Any, Sequence[int] | None]:
        """The data set beneath any subsets, and which of its samples are taken if not all."""
        dataset, indices = self.dataset, self.sampler.indices if isinstance(self.sampler, SubsetRandomSampler) else None
        while type(dataset) is Subset:
            dataset, indices = (
                dataset.dataset,
                dataset.indices if indices is None else [dataset.indices[i] for i in indices],
            )
        return dataset, None if indices is None else list(map(int, indices))
