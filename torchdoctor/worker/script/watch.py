"""Watch a script from its start to whichever end it comes to."""

import os
import threading
import time
from collections.abc import Callable
from typing import Literal, NoReturn

from torchdoctor import system
from torchdoctor.records.common import Observation
from torchdoctor.records.job import Job
from torchdoctor.records.loop import FailedAfterCut, Interim
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.records.units import count_of
from torchdoctor.source import mentions, reading, scripts
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses.activations import Activations
from torchdoctor.worker.blame import failures
from torchdoctor.worker.script import endings, execution, want_of_data
from torchdoctor.worker.script.loaders import MIN_PREDICTIONS, Loaders
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.ranks import ranks
from torchdoctor.worker.script.skipping import Skipping
from torchdoctor.worker.script.stand_ins import batches
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.script.watchers.accumulation import Accumulations
from torchdoctor.worker.script.watchers.averages import Averages
from torchdoctor.worker.script.watchers.best import Best
from torchdoctor.worker.script.watchers.broadcasts import Broadcasts
from torchdoctor.worker.script.watchers.capture import TIME_SHARE, Capture, can_fork
from torchdoctor.worker.script.watchers.checkpoints import Checkpoints, spare_for
from torchdoctor.worker.script.watchers.clearing import Clearing
from torchdoctor.worker.script.watchers.clipping import Clipping
from torchdoctor.worker.script.watchers.copies import Copies
from torchdoctor.worker.script.watchers.draws import Draws
from torchdoctor.worker.script.watchers.failed_backward import FailedBackward
from torchdoctor.worker.script.watchers.gradients import Gradients
from torchdoctor.worker.script.watchers.leaks import Leaks
from torchdoctor.worker.script.watchers.loading import Loading
from torchdoctor.worker.script.watchers.metrics import Metrics
from torchdoctor.worker.script.watchers.modes import Modes
from torchdoctor.worker.script.watchers.moves import Moves
from torchdoctor.worker.script.watchers.numerics import Numerics
from torchdoctor.worker.script.watchers.optimizers import Optimizers
from torchdoctor.worker.script.watchers.rates import Rates
from torchdoctor.worker.script.watchers.replicas import Replicas
from torchdoctor.worker.script.watchers.samples import Samples
from torchdoctor.worker.script.watchers.schedules import Schedules
from torchdoctor.worker.script.watchers.shuffles import Shuffles
from torchdoctor.worker.script.watchers.sizes import Sizes
from torchdoctor.worker.script.watchers.sources import Sources
from torchdoctor.worker.script.watchers.splits import Splits
from torchdoctor.worker.script.watchers.streams import Streams
from torchdoctor.worker.script.watchers.syncs import Reads
from torchdoctor.worker.script.watchers.terms import Terms
from torchdoctor.worker.script.watchers.timing import Timing
from torchdoctor.worker.script.watchers.uninitialised import Initialisation
from torchdoctor.worker.script.watchers.vitals import Vitals
from torchdoctor.worker.tracing.tracer import failed_calls

MAX_ACCUMULATION = 256  # backward passes from one line, with an optimizer that has not stepped
ROLLOUT = 100  # forward passes for each allowed step, in a script that may be about to train
EARLY_STEPS = 4
PUBLISH_SECONDS = 1.0
_TRAINS = r"backward|autograd|optim|fit|Trainer"


class Watch(Watcher):
    """The first of the watchers, so that it can end the run before the others see a step past the limit."""

    def __init__(self, job: Job) -> None:
        super().__init__(loop := Loop(job.options))
        self._job, self._limit = job, job.options.steps
        self._deadline = time.monotonic() + TIME_SHARE * job.options.timeout
        self._spare = spare_for(job) if _may_resume(job) else None  # before anything of this watch is installed
        self._at_the_end: list[Observation] = []
        self._pid, self._published = os.getpid(), 0.0
        self._may_train = mentions.names_any(scripts.own_files(job.target), _TRAINS)
        self._loaders, self._sources = Loaders(loop, job.script.cut_loaders), Sources(loop)
        self._timing = Timing(loop)
        self._vitals = Vitals(loop, self._loaders, self._timing)
        self._samples = Samples(loop, self._loaders, self._sources)
        self._capture = Capture(loop, self._samples, job)
        self._skipping = Skipping(loop, job, lambda: self._end("limit"))
        loop.models.files.add(job.target.file)

    def install(self) -> None:
        loop, gradients = self.loop, Gradients(self.loop)
        kinds = Numerics, FailedBackward, Clearing, Copies, Initialisation, Leaks, Modes, Broadcasts, Moves, Terms
        first = self, Sizes(loop, lambda: self._end("stopped")), self._sources, self._samples, self._capture
        loud = *(kind(loop) for kind in kinds), gradients, Optimizers(loop, gradients)
        loop.install([*first, *loud, *self._of_silent_faults(), self._timing, self._vitals])
        loop.attach(Activations())
        self._loaders.install()
        ranks.adopt_spawned(self._follow_rank)
        system.in_each_fork(self._look_away)  # a DataLoader's workers only fetch

    def _of_silent_faults(self) -> list[Watcher]:
        loop = self.loop
        streams, metrics = Streams(loop), Metrics(loop)
        alone = Clipping, Schedules, Rates, Averages, Shuffles, Loading, Reads
        with_streams = Accumulations, Draws, Replicas
        others = (
            Splits(loop, streams, self._loaders),
            Best(loop, metrics),
            Checkpoints(loop, self._spare, self._deadline),
        )
        return [
            streams,
            metrics,
            *(kind(loop) for kind in alone),
            *(kind(loop, streams) for kind in with_streams),
            *others,
        ]

    def follow(self, script: Callable[[], None]) -> None:
        """Returns only if the script does."""
        channel.stage("running the script, before its first step")
        for number, _ in reading.rejected_cells(self._job.target.file):
            channel.send(Gap("skipped-cell", detail=str(number)))
        if ranks.collectives:
            ranks.collectives.watch(ranks.rank, self._end_for_a_hang)
        try:
            script()
            self._skipping.stop()
            if ranks.collectives and os.getpid() == self._pid:
                ranks.collectives.enter("end")
            threading._shutdown()  # type: ignore[attr-defined]  # Python waits for the script's threads
        except BaseException as error:
            if os.getpid() == self._pid:
                channel.debug(error)
                self._skipping.stop()
                if self._skipping.has_begun and not self._is_surely_its_own(error):  # it may come of what was skipped
                    self._skipping.failure = None if isinstance(error, KeyboardInterrupt) else failures.reason(error)
                    self._end("limit")
                self._report(endings.beneath(error))
                self._end("stopped")
            os._exit(1)
        if os.getpid() == self._pid:
            self.loop.is_past_training = True
            if self._skipping.has_begun:
                self._end("limit")
            self.loop.ended = True
            if not (self.loop.uses.all() or ranks.has_forked) and (missed := want_of_data.missed(None)):
                channel.send(missed)
            self._conclude("finished")
            self._capture.finish()

    def _look_away(self) -> None:
        self._skipping.stop()
        self._resume = self.loop.look_away()

    def _follow_rank(self, work: Callable[[], None]) -> None:
        self._pid = os.getpid()
        self._resume()
        self.follow(work)

    def forward_starting(self, forward: Forward) -> None:
        loop, calls = self.loop, forward.use.calls_this_step
        if loop.step >= self._limit:
            allowed = max(self._limit, MIN_PREDICTIONS)
        else:
            allowed = max(self._limit, ROLLOUT) * ROLLOUT if self._may_train or loop.step else self._limit
        if calls > allowed:
            self._end("limit")
        may_hurry = self._skipping.has_begun and calls > MIN_PREDICTIONS // 2 and not forward.use.trains
        if may_hurry and not any(0 < step <= self._limit for step in forward.use.steps):
            self._skipping.hurry()
        self._publish_if_due()

    def backward_starting(self, backward: Backward) -> None:
        allowed = max(self._limit, MAX_ACCUMULATION) if self.loop.updates.optimizers else self._limit
        if self.loop.backwards_this_step[backward.site] > allowed:
            self._end("limit")

    def updating(self, update: Update) -> None:
        if update.step > self._limit and not self._skipping.goes_on(update.step, self._deadline):
            self._end("limit")
        if update.step <= EARLY_STEPS:
            self._published = 0
        if not ranks.rank:
            channel.stage(f"running step {update.step}")

    def skipped(self, update: Update, scale: float) -> None:
        self.updating(update)

    def backward_done(self, backward: Backward) -> None:
        self._publish_if_due()

    def _publish_if_due(self) -> None:
        if time.monotonic() - self._published > PUBLISH_SECONDS:
            self._publish("stopped")

    def _publish(self, ending: Literal["finished", "limit", "stopped"]) -> None:
        with compat.functions_off():
            seen: list[Observation] = [each for watcher in self.loop.watchers for each in watcher.conclusions()]
            if self.loop.uses.all() or self.loop.backwards or not ranks.has_forked:
                channel.send(Interim(ranks.rank, (*seen, *self._at_the_end, self._vitals.summary(ending))))
        self._published = time.monotonic()

    def _conclude(self, ending: Literal["finished", "limit", "stopped"]) -> None:
        """What holds is sent first, in case an experiment on the script's data never returns."""
        self._skipping.stop()
        for remark in self._skipping.remarks():
            channel.send(remark)
        self._publish(ending)
        if ranks.count == 1 and not ranks.has_forked and mentions.uses_distributed(self.loop.models.files):
            channel.send(
                Remark("it uses torch.distributed, and ran as one process: --nproc-per-node 2 checks the ranks too")
            )
        watchers, resume = self.loop.watchers, self.loop.look_away()
        with (
            compat.functions_on(),
            channel.held_back() as sent,
        ):  # what the device makes of our calls is not the script's
            self._at_the_end = [seen for watcher in watchers for seen in watcher.afterwards()]
        resume()
        self._at_the_end += [seen for seen in sent if isinstance(seen, Gap) and seen.code == "internal-error"]
        self._publish(ending)

    def _end_for_a_hang(self) -> NoReturn:
        channel.send(Gap("script-stopped", "a mismatch of collectives", count_of(self.loop.step, "step")))
        self._publish("stopped")
        execution.end_job()

    def _end(self, ending: Literal["limit", "stopped"]) -> NoReturn:
        self._conclude(ending)
        execution.flush()
        if ending == "limit" and ranks.wait_for_the_others() and ranks.rank:
            os._exit(0)  # the first rank ends the job, when its probes are done
        self._capture.finish()
        execution.end_job()

    def _report(self, error: BaseException) -> None:
        loop = self.loop
        with compat.functions_off():
            if any(watcher.explains(error) for watcher in loop.watchers):
                channel.send(Gap("script-stopped", type(error).__name__, count_of(loop.step, "step")))
                return
        if missed := want_of_data.missed(error, bool(loop.step)):
            channel.send(missed)
        gap = endings.obstacle(error, self._job.target.file, self._job.script)
        is_own = want_of_data.is_own_fault(error, loop) and not batches.capped
        if (
            gap := gap
            if is_own or (gap and gap.code in want_of_data.BEYOND_DATA)
            else want_of_data.misfit(error) or gap
        ):
            channel.send(gap)
            return
        if self._loaders.has_cut and not self._is_surely_its_own(error):
            channel.send(FailedAfterCut())
        channel.send(endings.describe(error, loop, self._sources))

    def _is_surely_its_own(self, error: BaseException) -> bool:
        """And not for want of the batches or steps that were left out."""
        in_a_model = self.loop.failed_backward or (self.loop.forward and failed_calls(error))
        return isinstance(error, Exception) and (bool(in_a_model) or want_of_data.holds_for_any_data(error))


def _may_resume(job: Job) -> bool:
    """A second start needs a fork, and must be unable to change the user's files."""
    files = scripts.own_files(job.target)
    is_possible = job.task == "run" and can_fork() and not job.script.allow_writes and ranks.count == 1
    is_wanted = job.options.rules is None or "resume-differs" in job.options.rules
    return (
        is_possible and is_wanted and mentions.names_any(files, "load_state_dict") and mentions.names_any(files, "save")
    )
