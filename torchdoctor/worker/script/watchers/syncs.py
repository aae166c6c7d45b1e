"""A line of the loop that reads one value after another from the device."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from torchdoctor.records.common import Observation
from torchdoctor.rules.sync_per_sample import Syncs
from torchdoctor.worker.analyses.recording import READS
from torchdoctor.worker.devices.machine import HOST
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.tracing.events import Call, Origin
from torchdoctor.worker.tracing.storages import facts

MIN_READS, MIN_BATCHES = 4, 3


class Reads(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._reads: Counter[tuple[str, int]] = Counter()  # since the last training batch
        self._first: dict[tuple[str, int], Origin] = {}
        self._counts: dict[tuple[str, int], list[int]] = defaultdict(list)
        self._samples = 0

    def forward_starting(self, forward: Forward) -> None:
        for line, count in self._reads.items():
            if count >= max(self._samples, MIN_READS):
                self._counts[line].append(count)
        self._reads.clear()
        lead = next(iter(forward.tensors()), None)
        self._samples = len(lead) if forward.use.training and lead is not None and lead.dim() > 1 else 0

    def calling(self, call: Call) -> None:
        site = call.origin.site
        if call.name in READS and self._samples > 1 and call.origin.direct and site and not self.loop.forward:
            tensor = call.args[0]
            is_computed = facts(tensor).device != HOST or not tensor.is_cpu or self.loop.uses.behind([tensor])
            is_fetched = facts(tensor).device == HOST and getattr(facts(tensor).origin, "name", "") in ("cpu", "to")
            if is_computed and not is_fetched:
                self._reads[line := (site.code.co_filename, site.line)] += 1
                self._first.setdefault(line, call.origin)

    def conclusions(self) -> Iterator[Observation]:
        for line, counts in self._counts.items():
            if len(counts) >= MIN_BATCHES:
                yield Syncs(self._first[line].describe(), max(counts))
