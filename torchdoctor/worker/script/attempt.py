"""One short run on stand-ins, to see how far these choices get the script and what to change."""

import os
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

from torchdoctor.records.job import Job
from torchdoctor.records.reasons import Reason
from torchdoctor.records.stand_ins import BATCH_CAP, VALUES, Attempted, Choices, Reach
from torchdoctor.worker import channel
from torchdoctor.worker.blame import failures
from torchdoctor.worker.script import endings, execution, want_of_data
from torchdoctor.worker.script.loaders import Loaders
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.ranks import ranks
from torchdoctor.worker.script.stand_ins import asking, batches, choices, last_resort, removed, repairs
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.tracer import tracer

STEP_LIMIT = 5  # so that a loader is cut after two steps
ENOUGH_STEPS = 3  # the third follows the first validation, and the first save
MOST_FORWARDS = 2000
SLOW_STEP_SECONDS = 3
PATIENCE_SECONDS = 8  # of this process's own time, with no new line reached


class Attempt(Watcher):
    def __init__(self, job: Job) -> None:
        super().__init__(Loop(replace(job.options, steps=STEP_LIMIT)))
        self._job, self._pid = job, os.getpid()
        self._lines: set[tuple[str, int]] = set()
        self._forwards, self._forwards_at_step = 0, 0
        self._step_started, self._step_seconds = 0.0, 0.0
        self._ending = threading.Lock()

    def install(self) -> None:
        self.loop.install([self])
        Loaders(self.loop, may_cut=True).install()
        ranks.adopt_spawned(self._follow_rank)

    def follow(self, script: Callable[[], None]) -> None:
        threading.Thread(target=self._guard_time, args=(threading.get_ident(),), daemon=True).start()
        sys.settrace(self._trace)
        try:
            script()
        except BaseException as error:
            sys.settrace(None)
            channel.debug(error)
            self._fail(endings.beneath(error))
        if os.getpid() != self._pid:
            os._exit(0)
        if self.loop.step or (self._forwards and not self.loop.updates.optimizers):
            self._end(Attempted(self._reach(is_done=True)))
        self._end(Attempted(self._reach(), Reason("no-step"), changes=repairs.changes(StopIteration())))

    def _follow_rank(self, work: Callable[[], None]) -> None:
        self._pid = os.getpid()
        self.follow(work)

    def _trace(self, frame: FrameType, *_: Any) -> Any:
        return self._note_line if sites.is_users(frame.f_code.co_filename) else None

    def _note_line(self, frame: FrameType, *_: Any) -> Any:
        self._lines.add((frame.f_code.co_filename, frame.f_lineno))
        return self._note_line

    def forward_starting(self, forward: Forward) -> None:
        if self._forwards == self._forwards_at_step or (forward.use.with_grad and not self.loop.backwards):
            self._step_started = time.process_time()
        self._forwards += 1
        if self._forwards > MOST_FORWARDS:
            self._end(Attempted(self._reach(is_done=True)))

    def backward_done(self, backward: Backward) -> None:
        if self.loop.backwards > MOST_FORWARDS // 10:
            self._end(Attempted(self._reach(is_done=True)))

    def updated(self, update: Update) -> None:
        if self._forwards > self._forwards_at_step:
            self._step_seconds, self._forwards_at_step = time.process_time() - self._step_started, self._forwards
        if update.step >= ENOUGH_STEPS or self._step_seconds > SLOW_STEP_SECONDS:
            self._end(Attempted(self._reach(is_done=True)))

    def skipped(self, update: Update, scale: float) -> None:
        self.updated(update)

    def _reach(self, is_done: bool = False) -> Reach:
        return Reach(is_done, self.loop.step, bool(self.loop.backwards), bool(self._forwards), len(self._lines))

    def _fail(self, error: BaseException) -> NoReturn:
        self._ending.acquire()  # working out the repairs may take a while
        reach, is_own = self._reach(), want_of_data.is_own_fault(error, self.loop)
        obstacle = endings.obstacle(error, self._job.target.file, self._job.script)
        is_final = want_of_data.holds_for_any_data(error) or (is_own and not batches.capped and not obstacle)
        is_final |= bool(obstacle and obstacle.code in want_of_data.BEYOND_DATA)
        is_final &= not any(removed.repairs(error))
        self.loop.look_away()
        changes: tuple[Choices, ...] = (((BATCH_CAP, None),),) if is_own and not obstacle else ()
        changes = (*removed.repairs(error), *changes, *repairs.changes(error))
        resort = () if reach.steps else last_resort.offer(error)
        self._send(Attempted(reach, obstacle or failures.reason(error), is_final, (), changes, resort))

    def _guard_time(self, thread: int) -> None:
        """Made-up data may send a script into a loop that never ends, and a model may be too heavy for a CPU."""
        seen, since, asleep_since = None, 0.0, 0.0
        while True:
            time.sleep(0.2)
            # Importing a library is progress too, and may take longer than our patience.
            if (now := (len(self._lines), self.loop.step, len(sys.modules))) != seen or ranks.has_forked:
                seen, since, asleep_since = now, time.process_time(), time.monotonic()
            is_heavy = self._forwards > self._forwards_at_step or bool(tracer.running.modules)
            is_building = time.process_time() - since > PATIENCE_SECONDS and asking.is_building(
                sys._current_frames()[thread]
            )
            patience = PATIENCE_SECONDS * (6 if is_building else 2 if is_heavy else 1)
            if max(time.process_time() - since, (time.monotonic() - asleep_since) / 4) > patience:
                break
        frame = sites.user_frame(sys._current_frames()[thread])
        lighter = [((VALUES, False),)] if is_heavy else choices.others("published length")
        failure = Reason("stuck", detail=str(patience), at=frame and sites.site_of(frame).span)
        changes = (*lighter, *(() if is_heavy else repairs.changes(None)))
        self._end(Attempted(self._reach(), failure, changes=changes, last_resort=last_resort.offer(None)))

    def _end(self, attempted: Attempted) -> NoReturn:
        self._ending.acquire()
        self._send(attempted)

    def _send(self, attempted: Attempted) -> NoReturn:
        channel.send(replace(attempted, stand_ins=asking.given(), step_seconds=self._step_seconds))
        execution.end_job()
