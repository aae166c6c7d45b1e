"""The search for stand-ins that get a script furthest: one short attempt for each set of choices, best first."""

import heapq
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from torchdoctor.records.crash import Died
from torchdoctor.records.job import Job, Script
from torchdoctor.records.progress import Finished
from torchdoctor.records.reasons import Gap, Reason
from torchdoctor.records.stand_ins import (
    BATCH_CAP,
    Attempted,
    Choices,
    MadeUp,
    Missed,
    Reach,
    StandIn,
    changed,
    made_up,
    to_blame,
)
from torchdoctor.records.units import count_of
from torchdoctor.supervisor.pool import Pool

TIME_SHARE = 0.5  # of `--timeout`
MOST_ATTEMPTS = 120
PATIENCE = 24  # attempts that get no further
PATIENCE_WITH_RESORT = 12  # where a last resort is at hand, or the script already trains
LINES_FOR_A_PLACE = 3  # what a change's place among its siblings weighs, against lines reached


class Search:
    def __init__(self, job: Job, missed: Missed | None = None, seconds: float | None = None) -> None:
        libraries = (*job.libraries, *(missed.libraries if missed else ()))
        script = replace(job.script, allow_writes=False, ranks=job.script.ranks and 1)
        self._job, self._missed = replace(job, task="attempt", script=script, libraries=libraries), missed
        self._seconds, self._spent = seconds or TIME_SHARE * job.options.timeout, 0.0
        self._order = itertools.count()
        self._queue: list[tuple[tuple[int, ...], int, int, Choices]] = [((), 0, 0, ())]
        self._tried: dict[Choices, Attempted] = {}
        self._failures: set[Reason | None] = set()
        self._running: tuple[Choices, int, float] = (), 0, 0
        self._record, self._stalled = Reach(), 0
        self._resort: Choices = ()
        self.choices: Choices = ()
        self.best = Attempted()

    @property
    def attempts(self) -> int:
        return len(self._tried)

    @property
    def has_helped(self) -> bool:
        """Whether the script failed for want of data. Otherwise its own failure is the thing to report."""
        missed, best = self._missed, self.best
        if missed is None or (best.failure and best.failure.code == "no-step" and not best.reach.has_run_forward):
            return False
        if not best.stand_ins:
            return (
                missed.as_cause == "surely" and best.reach.is_done and best.reach.steps > 0
            )  # it asks later than an attempt goes
        first = self._tried[()]
        if missed.as_cause != "perhaps" or first.stand_ins:
            return not best.failure or _place(best.failure) != _place(missed.failure)
        return best.reach[:-1] > first.reach[:-1]  # more lines alone may be those that resume from a checkpoint

    def script(self, asked: Script) -> Script:
        """What is trained on made-up data must never take the place of the user's own files."""
        keeps_batch = made_up(self.best.stand_ins) is MadeUp.NOTHING
        choices = changed(self.choices, ((BATCH_CAP, None),) * keeps_batch)
        return replace(asked, allow_writes=False, choices=choices)

    def misfit(self) -> Gap:
        blamed = to_blame(self.best.stand_ins)
        return Gap("no-stand-in-fits", blamed.what, at=blamed.at, cause=self.best.failure)

    def explained(self, gap: Gap) -> Gap:
        return (
            replace(gap, detail=f" ({count_of(self.attempts, 'form')} tried)")
            if gap.code == "no-stand-in-fits"
            else gap
        )

    def next_job(self) -> Job | None:
        if (
            self.best.reach.is_done
            or self.best.is_final
            or self.attempts >= MOST_ATTEMPTS
            or self._spent > self._seconds
        ):
            return None
        while self._queue and self._queue[0][-1] in self._tried:
            heapq.heappop(self._queue)
        is_stalled = self._stalled >= (PATIENCE_WITH_RESORT if self._resort or self.best.reach.steps else PATIENCE)
        if self._resort and (is_stalled or not self._queue or self._spent > self._seconds / 2):
            # It runs fewer of the project's lines, so it could never get to the front of the queue.
            self._queue, self._resort = [((), 0, 0, self._resort)], ()
            self._record, self._stalled = Reach(), 0
        elif is_stalled or not self._queue:
            return None
        _, _, debt, choices = heapq.heappop(self._queue)
        self._running = choices, debt, time.monotonic()
        return replace(self._job, script=replace(self._job.script, choices=choices))

    def learn(self, attempted: Attempted) -> None:
        choices, debt, started = self._running
        self._spent += (time.monotonic() - started) * bool(self._tried)  # the first waits for the imports
        self._tried[choices] = attempted
        is_the_same_end = attempted.failure == self.best.failure and attempted.reach[:-1] == self.best.reach[:-1]
        is_better = attempted.is_final if is_the_same_end else attempted.reach > self.best.reach
        if is_better or len(self._tried) == 1:
            self.best, self.choices = attempted, choices
        is_further, self._stalled = attempted.reach > self._record, self._stalled + 1
        if is_further:
            self._record, self._stalled, debt = attempted.reach, 0, 0
            is_new_resort = attempted.last_resort and attempted.last_resort[0][0] not in dict(choices)
            self._resort = changed(choices, attempted.last_resort) if is_new_resort else ()
        if is_further or attempted.failure not in self._failures:
            self._failures.add(attempted.failure)
            *stages, lines = attempted.reach
            for owed, change in enumerate(attempted.changes, debt):
                rank = (*(-stage for stage in stages), LINES_FOR_A_PLACE * owed - lines)
                heapq.heappush(self._queue, (rank, next(self._order), owed + 1, changed(choices, change)))


def gap(missed: Missed, search: Search | None, total: bool) -> Gap | None:
    """For a script that stops where it first did. None if that is its own fault, as stand-ins may have shown."""
    if missed.as_cause == "perhaps" or (search and missed.as_cause == "probably"):
        return None
    if search is None:
        return Gap("needs-data", missed.what, at=missed.at, cause=missed.failure, total=total)
    return search.explained(Gap("no-stand-in-fits", missed.what, at=missed.at, cause=missed.failure, total=total))


def unaccepted(given: Sequence[StandIn], script: Script) -> list[Gap]:
    return [Gap("stood-in", detail=first.what, at=first.at) for first in given[:1] if not script.stand_in]


def _place(failure: Reason | None) -> object:
    return failure and (failure.subject, failure.at)


def carry_out(searches: Iterable[Search], pool: Pool, progress: Callable[[str], None]) -> None:
    """The attempts of one search follow each other, so that it ends the same on every machine."""
    running: dict[Job, Search] = {}

    def advance(search: Search) -> None:
        if job := search.next_job():
            progress(f"looking for stand-ins that fit, attempt {search.attempts + 1}")
            running[job] = search
            pool.submit(job)

    for search in searches:
        advance(search)
    for job, attempted, may_go_on in _endings(pool):
        if job in running:
            (search := running.pop(job)).learn(attempted)
            if may_go_on:
                advance(search)


def _endings(pool: Pool) -> Iterator[tuple[Job, Attempted, bool]]:
    for job, observation in pool.results():
        match observation:
            case Attempted():
                yield job, observation, True
            case Died():
                yield job, Attempted(failure=observation.reason), True
            case Gap(code="timeout" | "interrupted" | "disk-full"):
                yield job, Attempted(failure=observation), False
            case Finished():
                yield job, Attempted(failure=Reason("unfinished", detail="the attempt")), True
