"""Where the script's time goes, with ours left out."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator

from torchdoctor.records.loop import Phase
from torchdoctor.worker.tracing.overhead import overhead


class Clock:
    def __init__(self) -> None:
        self.current: Phase = "rest"
        self._spent: dict[Phase, float] = defaultdict(float)
        self._since = overhead.script_time()

    def switch(self, phase: Phase) -> None:
        now = overhead.script_time()
        self._spent[self.current] += max(now - self._since, 0)
        self.current, self._since = phase, now

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        outer = self.current
        self.switch(phase)
        try:
            yield
        finally:
            self.switch(outer)

    def lap(self) -> dict[Phase, float]:
        """The seconds since the last lap."""
        self.switch(self.current)
        spent, self._spent = self._spent, defaultdict(float)
        return dict(spent)
