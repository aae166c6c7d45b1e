"""The order of work for `run`: the script once on each device, and what it sends merged into one account."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchdoctor.records.common import Observation
from torchdoctor.records.crash import Died, Raised
from torchdoctor.records.device import DeviceFailed
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.job import Job, Options, Script, Target
from torchdoctor.records.loop import CannotFork, Diverted, FailedAfterCut, Interim, Printed, Probed, RunSummary, Step
from torchdoctor.records.progress import OnDevice, Remark, Stage
from torchdoctor.records.reasons import Gap
from torchdoctor.records.stand_ins import Chosen, Missed, StandIn, latest, made_up
from torchdoctor.supervisor import interrupts, stand_ins
from torchdoctor.supervisor.pool import Pool

Progress = Callable[[str], None]
Echo = Callable[[bytes], None]
STEPS_ON_STAND_INS = 20
FEWEST_STEPS, STEPPING_SECONDS = 3, 20
_RUN_AGAIN = Remark("the script failed after a DataLoader was cut short, so it was run again with whole epochs")


@dataclass
class _Account:
    """Of one job."""

    seen: list[Observation] = field(default_factory=list)
    interim: dict[int, tuple[Observation, ...]] = field(default_factory=dict)
    steps: dict[int, Step] = field(default_factory=dict)
    writes: dict[str, None] = field(default_factory=dict)
    on_own_data: list[Observation] = field(default_factory=list)  # from the run that ended for want of data

    @property
    def missed(self) -> Missed | None:
        return next((seen for seen in self.seen if isinstance(seen, Missed)), None)

    @property
    def needs_network(self) -> bool:
        return any(isinstance(seen, Gap) and seen.code == "needs-network" for seen in self.seen)

    def add(self, observation: Observation) -> None:
        if isinstance(observation, Probed):
            self.seen.append(observation.observation)
        elif isinstance(observation, Interim):
            self.interim[observation.rank] = observation.observations
        elif isinstance(observation, Step):
            if self.steps and next(iter(self.steps.values())).kind != observation.kind:
                self.steps.clear()  # it has turned out to train after all
            self.steps[observation.number] = observation
        elif isinstance(observation, Diverted):
            self.writes[observation.path] = None
        elif not isinstance(observation, Stage):
            self.seen.append(observation)

    def summary(self) -> RunSummary:
        interim = self.interim[min(self.interim)] if self.interim else ()
        run = next((seen for seen in interim if isinstance(seen, RunSummary)), RunSummary())
        return replace(run, steps=tuple(self.steps.values()), writes=tuple(self.writes))

    def observations(self) -> Iterator[Observation]:
        yield self.summary()
        yield from self.seen
        if len(self.steps) > 1 and any(isinstance(seen, Gap) and seen.code == "timeout" for seen in self.seen):
            yield Remark(f"--steps {len(self.steps) - 1} would end in time")
        for rank in sorted(self.interim):
            yield from (seen for seen in self.interim[rank] if not isinstance(seen, RunSummary))


def gather(target: Target, script: Script, options: Options, progress: Progress, echo: Echo) -> Evidence:
    jobs = [Job("run", target, options, device, script=script) for device in options.devices]
    accounts = {job: _Account() for job in jobs}
    _perform(accounts, 1, progress, echo)
    return _evidence(accounts)


def gather_each(jobs: Sequence[Job], width: int | None = None, progress: Progress = lambda _: None) -> list[Evidence]:
    """Many scripts from one warm worker, with their output dropped."""
    accounts = {job: _Account() for job in jobs}
    _perform(accounts, width, progress, lambda _: None)
    return [_evidence({job: account}) for job, account in accounts.items()]


def _perform(accounts: dict[Job, _Account], width: int | None, progress: Progress, echo: Echo) -> None:
    with Pool(width) as pool:
        _watch(accounts, {job: job for job in accounts}, pool, progress, echo)
        wanting = {job: missed for job, account in accounts.items() if (missed := account.missed)}
        searches = {job: stand_ins.Search(job, wanting[job]) for job in wanting if job.script.stand_in is not False}
        for job in searches:
            if wanting[job].as_cause != "perhaps":
                echo(
                    f"torchdoctor: {wanting[job].what!a} is missing, so the script starts again on stand-ins\n".encode()
                )
        stand_ins.carry_out(searches.values(), pool, progress)
        helped = {job: search for job, search in searches.items() if _is_worth_watching(search, accounts[job])}
        for job, missed in wanting.items():
            if job in helped:
                accounts[job] = _Account(on_own_data=list(accounts[job].observations()) if accounts[job].steps else [])
            else:
                _stop_for(missed, accounts[job], searches.get(job))
        again = {_on_stand_ins(job, search, accounts[job]): job for job, search in helped.items()}
        _watch(accounts, again, pool, progress, echo)
        for job, search in helped.items():
            _conclude(job, search, accounts[job])


def _is_worth_watching(search: stand_ins.Search, account: _Account) -> bool:
    """Where nothing comes of passing over a download, --allow-network is the better advice."""
    only_downloads = account.needs_network and all("://" in each.what for each in search.best.stand_ins)
    is_futile = only_downloads and not (search.best.reach.has_run_forward or search.best.is_final)
    return search.has_helped and not is_futile and not interrupts.requested.is_set()


def _stop_for(missed: Missed, account: _Account, search: stand_ins.Search | None) -> None:
    """What the script raises for want of its data is no finding."""
    if not account.needs_network and (gap := stand_ins.gap(missed, search, total=not account.steps)):
        account.seen = [*(seen for seen in account.seen if not isinstance(seen, Raised | Gap)), gap]


def _on_stand_ins(job: Job, search: stand_ins.Search, account: _Account) -> Job:
    """Made-up data has little to show after the first epochs. A slow model takes fewer steps still."""
    steps = job.options.steps
    if made_up(search.best.stand_ins) and not job.options.steps_chosen:
        affordable = int(STEPPING_SECONDS / max(search.best.step_seconds, 0.001))
        steps = min(steps, max(min(STEPS_ON_STAND_INS, affordable), FEWEST_STEPS))
    if job.script.allow_writes:
        account.add(Remark("a run on stand-ins changes no file, even with --allow-writes"))
    return replace(job, script=search.script(job.script), options=replace(job.options, steps=steps))


def _conclude(job: Job, search: stand_ins.Search, account: _Account) -> None:
    given = latest(seen for seen in account.seen if isinstance(seen, StandIn))
    seen = [each for each in account.seen if not isinstance(each, StandIn)]
    account.seen = [*given, *(search.explained(each) if isinstance(each, Gap) else each for each in seen)]
    if not account.steps and not any(isinstance(each, Gap | Raised | Died) for each in seen):
        account.add(search.explained(search.misfit()))
    account.seen += [Chosen(search.script(job.script).choices or ()), *stand_ins.unaccepted(given, job.script)]


def _watch(accounts: dict[Job, _Account], asked_as: dict[Job, Job], pool: Pool, progress: Progress, echo: Echo) -> None:
    for job in asked_as:
        pool.submit(job)
    for job, observation in pool.results():
        if isinstance(observation, Printed):
            echo(observation.data)
        elif isinstance(observation, FailedAfterCut) and job in asked_as:
            whole = replace(job, script=replace(job.script, cut_loaders=False))
            asked_as[whole] = asked_as.pop(job)
            accounts[asked_as[whole]] = _Account([_RUN_AGAIN])
            pool.submit(whole)
        elif isinstance(observation, DeviceFailed):
            if job.task == "run" and job in asked_as:
                echo(f"torchdoctor: {observation.explanation}, so the script starts again\n".encode())
                accounts[asked_as[job]] = _Account(on_own_data=accounts[asked_as[job]].on_own_data)
        elif isinstance(observation, CannotFork):
            probing = replace(job, task="capture", script=replace(job.script, allow_writes=False))
            asked_as[probing] = asked_as[job]
            pool.submit(probing)
        elif job in asked_as:
            for seen in _of_probes(observation) if job.task == "capture" else [observation]:
                accounts[asked_as[job]].add(seen)
        if isinstance(observation, Stage):
            progress(observation.name)


def _of_probes(observation: Observation) -> Iterator[Observation]:
    """The job that only probes has nothing to add about the script."""
    if isinstance(observation, Probed):
        yield observation
    elif isinstance(observation, Died | Gap):
        yield Remark("the probes did not finish", observation.reason if isinstance(observation, Died) else observation)


def _evidence(accounts: dict[Job, _Account]) -> Evidence:
    observed, on_own_data, devices = [], [], []
    for job, account in accounts.items():
        device, observations = job.device, list(account.observations())
        if not account.interim and not account.seen:
            observations.append(Gap("timeout", detail=f"before the script could run on {device}"))
        elif not account.summary().on_accelerator and account.summary().ending != "stopped" and device != "cpu":
            if job.options.devices_chosen:
                observations.append(Remark(f"the script never moves anything to {device}, so it ran on the CPU"))
            device = "cpu"
            observations = [OnDevice(False) if isinstance(seen, OnDevice) else seen for seen in observations]
        devices.append(device)
        observed += [Observed(device, observation) for observation in observations]
        on_own_data += [Observed(device, observation) for observation in account.on_own_data]
    options = replace(job.options, devices=tuple(dict.fromkeys(devices)))
    return Evidence(job.target, options, tuple(observed), tuple(on_own_data))
