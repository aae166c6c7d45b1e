"""The jobs of `memplan`: find the models, work out how to call each, and trace one under any number of scenarios."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torchdoctor.records.allocations import Traced
from torchdoctor.records.common import Observation
from torchdoctor.records.crash import Died
from torchdoctor.records.job import Job, Options, Target
from torchdoctor.records.progress import Found, Given, Resolved, Stage
from torchdoctor.records.reasons import Gap, Reason
from torchdoctor.records.scenario import Scenario
from torchdoctor.records.stand_ins import Missed, StandIn, at_full_size, latest
from torchdoctor.source.reading import Unreadable, heavy_imports, parse
from torchdoctor.supervisor import depth, learning, stand_ins
from torchdoctor.supervisor.checking import Progress
from torchdoctor.supervisor.claims import Claims
from torchdoctor.supervisor.pool import Pool

# Meta kernels import these. Once is enough, for all the traces that follow the first.
_SHAPE_LIBRARIES = ("import torch._dynamo", "import torch.fx.experimental.symbolic_shapes")
_TRANSFORMERS = ("from transformers import AutoConfig, AutoModel, PreTrainedModel",)


@dataclass
class Outcome:
    """What one job came to. For a model that was found, `job` is the one that would trace it."""

    job: Job
    given: list[Given] = field(default_factory=list)
    traced: Traced | None = None
    reason: Reason | None = None
    missed: Missed | None = None
    stand_ins: tuple[StandIn, ...] = ()

    def note(self, observation: Observation) -> None:
        match observation:
            case Given():
                self.given.append(observation)
            case Resolved(recipe=recipe):
                self.job = replace(self.job, task="trace", recipe=recipe)
            case Traced():
                self.traced = observation
            case Missed():
                self.missed = observation
            case StandIn():
                self.stand_ins = latest((*self.stand_ins, observation))
            case Gap():
                self.reason = self.reason or observation
            case Died():
                self.reason = self.reason or observation.reason


class Workers:
    def __init__(self, pool: Pool, progress: Progress) -> None:
        self._pool, self._progress = pool, progress

    def find(self, targets: Sequence[Target], options: Options) -> list[Outcome]:
        """Each model, in the order asked for. A file that yields none stands in for them."""
        outcomes = {target: Outcome(Job("survey", target, options, options.devices[0])) for target in targets}
        models: dict[Target, list[Target]] = {}
        claims = Claims(targets)
        for target, outcome in outcomes.items():
            if target.is_config:
                outcome.job = replace(outcome.job, task="trace", libraries=_TRANSFORMERS)
                continue
            try:
                self._pool.submit(replace(outcome.job, libraries=heavy_imports(parse(target.file))))
            except Unreadable as error:
                outcome.reason = Reason("unreadable", detail=str(error))
        for job, observation in learning.results(self._pool, self._progress):
            if isinstance(observation, Found):
                jobs = claims.jobs(job, observation.targets, "resolve")
                models[job.target] = [resolution.target for resolution in jobs]
                for resolution in jobs:
                    outcomes[resolution.target] = Outcome(resolution)
                    self._pool.submit(resolution)
            else:
                self._note(outcomes[job.target], observation)
        return [outcomes[model] for target in targets for model in models.get(target, [target])]

    def trace(self, job: Job, scenarios: Sequence[Scenario], again: bool = False) -> list[Outcome]:
        libraries = job.libraries + (_SHAPE_LIBRARIES if again else ())
        if again and job.task == "trace-script":
            libraries += heavy_imports(parse(job.target.file))
        jobs = [replace(job, scenario=scenario, libraries=libraries) for scenario in scenarios]
        if not job.target.is_config:
            return self._perform(jobs)
        shallow = self._perform(
            [replace(each, depth=n, is_spare=n != depth.TRACED[1]) for each in jobs for n in depth.TRACED]
        )
        return [self._joined(*arguments) for arguments in zip(jobs, shallow[::2], shallow[1::2], strict=True)]

    def _joined(self, job: Job, shallow: Outcome, deeper: Outcome) -> Outcome:
        if not (deeper.traced and deeper.traced.blocks):
            return replace(deeper, job=job)
        if shallow.traced and not (shallow.traced.stopped or deeper.traced.stopped):
            with contextlib.suppress(depth.Irregular):
                return replace(deeper, job=job, traced=depth.drawn_out(shallow.traced, deeper.traced))
        return self._perform([job])[0]

    def _perform(self, jobs: Sequence[Job]) -> list[Outcome]:
        outcomes = {job: Outcome(job) for job in jobs}
        for job in outcomes:
            self._pool.submit(job)
        for finished, observation in self._pool.results():
            self._note(outcomes[finished], observation)
        return [outcomes[job] for job in jobs]

    def trace_on_stand_ins(self, stopped: Outcome, missed: Missed) -> Outcome:
        """For a script whose trace has ended, perhaps for want of data."""
        job, search = stopped.job, None
        if job.script.stand_in is not False:
            stand_ins.carry_out([search := stand_ins.Search(job, missed)], self._pool, self._progress)
        if not (search and search.has_helped):
            gap = None if stopped.traced else stand_ins.gap(missed, search, total=True)
            return replace(stopped, reason=gap or stopped.reason)
        script = replace(job.script, choices=at_full_size(search.choices))
        (outcome,) = self.trace(replace(job, script=script), [job.scenario], again=True)
        return outcome

    def _note(self, outcome: Outcome, observation: Observation) -> None:
        if isinstance(observation, Stage):
            job = outcome.job
            self._progress(f"{job.target.name or 'file'}: {observation.name} {job.scenario.flags()}")
        outcome.note(observation)
