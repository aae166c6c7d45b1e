"""The jobs of `check`. Each loads the model afresh, in a process of its own."""

import math
from collections.abc import Iterable
from dataclasses import replace

from torchdoctor.records.common import Observation
from torchdoctor.records.crash import Raised
from torchdoctor.records.device import Mismatch, Refusal
from torchdoctor.records.job import Job, Task
from torchdoctor.records.lessons import WouldGuess
from torchdoctor.records.progress import Found, Mentioned, OnDevice, Remark, Resolved, Withdrawn
from torchdoctor.records.reasons import Gap, Unchecked
from torchdoctor.source import mentions, reading, syntax
from torchdoctor.worker import channel, probes
from torchdoctor.worker.analyses import structure
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.providers import project, resolution
from torchdoctor.worker.providers.file.building import NotAModel
from torchdoctor.worker.providers.file.discovery import Discovery
from torchdoctor.worker.providers.file.session import Session, open_program
from torchdoctor.worker.script.stand_ins import asking
from torchdoctor.worker.subject import effort, placement
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tasks.setup import prepare
from torchdoctor.worker.weightless import cuda
from torchdoctor.worker.weightless.kernel import weightless

MAX_MODELS = 200
_OF_THE_DEVICE = ("needs-gpu", "old-torch", "unwatchable")  # forward has started, and met a limit of ours


def survey(job: Job) -> None:
    """Name the file's models."""
    prepare("cpu", simulate=False, retarget=True)
    channel.stage("reading the file")
    target = job.target
    session = Session(target, open_program(target))
    discovery = Discovery(session)
    candidates = (
        list(filter(None, [discovery.named(target.name)])) if target.name else discovery.outermost(target.parts)
    )
    if len(candidates) > MAX_MODELS:
        channel.send(Gap("too-many-models", detail=str(MAX_MODELS), total=True))
    elif candidates or (target.searched and not any("nn." in text for _, text in reading.rejected_cells(target.file))):
        places = (reading.span_of(target.file, candidate.definition) for candidate in candidates)
        models = (replace(target, name=c.name, at=at) for c, at in zip(candidates, places, strict=True))
        channel.send(Found(tuple(models)))
    elif session.failures and not target.name:
        why = failures.reason(session.root_cause(next(iter(session.failures.values()))))
        channel.send(Gap("no-model", cause=why, total=True))
    elif target.name:
        channel.send(Gap("not-a-model", detail=f"the file defines no `{target.name}`", total=True))
    else:
        channel.send(Gap("no-model", total=True))


def examine(job: Job) -> None:
    """Find out how to run the model, then make the experiments whose result is the same on every device."""
    prepare("cpu", simulate=False, retarget=True)
    channel.stage("reading the file")
    if (subject := _resolve(job)) is None:
        return
    named = tuple(sorted(set().union(*map(mentions.accelerators, subject.files))))
    _send([Mentioned(named), *subject.nans_given])
    if cut := effort.assess(subject):
        channel.send(Remark(f"{cut} for the probes, and sized as they were given"))
    sized_on = job.options.card.device if job.options.card else "cuda"
    jobs: list[tuple[Task, str]] = [("size", sized_on), *(("train", device) for device in job.options.devices)]
    needed = tuple((task, device) for task, device in jobs if probes.wanted(job.options, device, task))
    channel.send(Resolved(replace(subject.recipe, accelerators=named), needed))
    if not subject.recipe.fits:
        weightless.ceiling = 0
    _send(probes.run(subject, probes.wanted(job.options, job.device, "examine")))


def _resolve(job: Job) -> Subject | None:
    subject = resolver = None
    try:
        subject = (resolver := resolution.Resolver(job, asking.level)).resolve()
        if resolver.builder.uninitialised and resolver.is_filled_by_script():
            resolver.builder.uninitialised.clear()
    except project.Unasked as unasked:
        channel.send(WouldGuess(unasked.scripts))
        return None
    except resolution.Broken as broken:
        channel.send(failures.describe(broken.error, broken.during))
    except Unchecked as error:
        is_borrowed = resolver and syntax.last_name(resolver.builder.candidate.callee) in job.target.borrowed
        is_total = not (
            error.reason.cause and error.reason.cause.code in _OF_THE_DEVICE and resolver and resolver.model
        )
        is_withdrawn = job.target.searched if isinstance(error, NotAModel) else is_borrowed
        channel.send(Withdrawn() if is_withdrawn else Gap.of(error.reason, total=is_total))
    if resolver and (model := subject.model if subject else resolver.model) is not None:
        _send(structure.weigh(model))
    if resolver and subject:
        _send(Remark("", skipped) for skipped in resolver.builder.session.skipped_endings())
        loads = mentions.names_any([job.target.file], "load_state_dict") and not mentions.names_any(
            [job.target.file], "backward"
        )
        _send(replace(unfilled, may_be_loaded=loads) for unfilled in resolver.builder.uninitialised)
    return subject


def train(job: Job) -> None:
    _prepare_device(job, job.options.simulate or not job.recipe.fits)
    channel.send(OnDevice(machine.simulated))
    chosen = probes.wanted(job.options, job.device, "train")
    if job.recipe.heavy and job.recipe.fits and machine.simulated and job.device != job.options.devices[0]:
        chosen = _after_placement(job, chosen)
    if any(probes.Need.REAL_ACCELERATOR not in probe.needs or not machine.simulated for probe in chosen):
        _probe(job, chosen, job.recipe.fits)


def _after_placement(job: Job, chosen: list[probes.Probe]) -> list[probes.Probe]:
    """The first device does the arithmetic, and here only placement is new. Gives what is left to do with values."""
    everywhere = [probe for probe in chosen if probes.Need.EACH_DEVICE in probe.needs]
    weightless.ceiling = 0
    with violations.collected() as held:
        _probe(job, everywhere, fits=False)
    weightless.ceiling = math.inf
    if weightless.values_guessed or any(isinstance(seen, Gap | Raised) for seen in held):
        return chosen
    _send(held)
    return [probe for probe in chosen if probe not in everywhere]


def size(job: Job) -> None:
    _prepare_device(job, simulate=True)
    cuda.install()
    with channel.held_back() as held:
        _probe(job, probes.wanted(job.options, job.device, "size"), fits=False)
    _send(
        replace(seen, minor=True) if isinstance(seen, Gap) else seen
        for seen in held
        if not isinstance(seen, Mismatch | Refusal)
    )


def _prepare_device(job: Job, simulate: bool) -> None:
    machine.stands_in = job.device != "cpu" and job.device not in job.recipe.accelerators
    prepare(job.device, simulate, retarget=True)


def _probe(job: Job, chosen: list[probes.Probe], fits: bool) -> None:
    channel.stage(f"building the model on {job.device}")
    with channel.tolerating() as failed:
        (subject := resolution.load(job, fits)).set_up(job.device)
        placement.settle(subject)
    if failed:
        channel.send(Gap("not-built", detail=f" on {job.device}", cause=failures.reason(failed[0])))
    else:
        _send(probes.run(subject, chosen))


def _send(observations: Iterable[Observation]) -> None:
    for observation in observations:
        channel.send(observation)
