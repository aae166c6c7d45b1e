"""Where a step spends its time, and the line that keeps a GPU waiting."""

import _thread
import statistics
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.loop import Phase
from torchdoctor.rules.starved_device import Starved
from torchdoctor.worker.script.loop import Loop, Watcher
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Call, Op
from torchdoctor.worker.tracing.overhead import overhead

PHASES: tuple[Phase, ...] = ("data", "forward", "backward", "optimizer", "rest")
WARM_UP, MIN_STEPS = 2, 5
LONG, MOST = 0.01, 0.5  # seconds in a step, and their share of it
SAMPLE_SECONDS = 0.004
_CONVERTING = ("tensor", "as_tensor")


class Timing(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._steps: list[dict[Phase, float]] = []
        self._step = 0
        self._lines: dict[Phase, Counter[Span]] = defaultdict(Counter)
        self._is_sampling = False
        self._converting: float | None = None

    def calling(self, call: Call) -> None:
        if call.name in _CONVERTING and call.args and isinstance(call.args[0], list):
            self._converting = time.perf_counter()

    def called(self, call: Call, result: Any) -> None:
        """torch reads a list with no kernel, and holds the lock that the sampler needs."""
        if (since := self._converting) and call.name in _CONVERTING and (site := call.origin.site):
            self._converting, samples = None, int((time.perf_counter() - since) / SAMPLE_SECONDS)
            if samples:
                overhead.hand_back(since)
                self._lines[self.loop.clock.current][Span(site.code.co_filename, site.line)] += (
                    samples * self._is_sampling
                )

    def updated(self, update: Update) -> None:
        lap = self.loop.clock.lap()
        if update.step == self._step and self._steps:  # another optimizer of the same step
            self._steps[-1] = {phase: self._steps[-1].get(phase, 0) + lap.get(phase, 0) for phase in PHASES}
        elif WARM_UP < update.step <= self.loop.options.steps:
            self._steps.append(lap)
        self._step = update.step
        if not self._is_sampling and len(self._steps) > 1 and self._slowest():
            self._is_sampling = True
            _thread.start_new_thread(self._sample, (threading.get_ident(),))  # Python does not wait for such a thread

    def _sample(self, thread: int) -> None:
        while sum(map(Counter.total, list(self._lines.values()))) < 1000:
            time.sleep(SAMPLE_SECONDS)
            frame, phase = sys._current_frames().get(thread), self.loop.clock.current
            is_ours = overhead.depth and frame and frame.f_code is not Op.run.__code__
            if phase in ("data", "rest") and not is_ours and (frame := sites.user_frame(frame)):
                self._lines[phase][Span(frame.f_code.co_filename, frame.f_lineno)] += 1
            del frame  # or its tensors would outlive the step

    @property
    def seconds(self) -> tuple[tuple[Phase, float], ...]:
        """Medians, so that a validation or a busy machine changes little."""
        steps = self._steps[-200:]
        return tuple((phase, statistics.median(step.get(phase, 0) for step in steps)) for phase in PHASES if steps)

    def _slowest(self) -> Phase | None:
        seconds = dict(self.seconds)
        idle: tuple[Phase, ...] = ("data", "rest")
        slowest = max(idle, key=seconds.__getitem__)
        return slowest if seconds[slowest] > max(LONG, MOST * sum(seconds.values())) else None

    def conclusions(self) -> Iterator[Observation]:
        if (
            len(self._steps) >= MIN_STEPS
            and (phase := self._slowest())
            and (lines := +Counter(dict(self._lines[phase])))
        ):
            seconds, (line, count) = dict(self.seconds), lines.most_common(1)[0]
            yield Starved(phase, line, seconds[phase], sum(seconds.values()), count / lines.total())
