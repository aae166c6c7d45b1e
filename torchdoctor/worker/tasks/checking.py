"""The jobs of `check`. Each loads the model afresh, in a process of its own."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.records.batch import NoSpread
from torchdoctor.records.job import Job
from torchdoctor.records.progress import Found, Mentioned, OnDevice, Remark, Resolved, Withdrawn
from torchdoctor.records.reasons import Gap
from torchdoctor.source import mentions, reading, syntax
from torchdoctor.worker import channel
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.probes import (
    batches,
    gradients,
    hardware,
    modes,
    numerics,
    precision,
    sizes,
    structure,
    training,
)
from torchdoctor.worker.probes.stopping import Stopped
from torchdoctor.worker.providers.file.building import Builder, NotAModel
from torchdoctor.worker.providers.file.discovery import Discovery
from torchdoctor.worker.providers.file.session import Session, open_program
from torchdoctor.worker.providers.resolution import Broken, Resolver, Unchecked
from torchdoctor.worker.subject import effort, placement, step
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tasks.setup import prepare
from torchdoctor.worker.weightless import cuda
from torchdoctor.worker.weightless.kernel import weightless

MAX_MODELS = 200
_LOADS_WEIGHTS = r"load_state_dict|from_pretrained|load_\w*(weights|checkpoint)\w*"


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
    elif candidates or target.searched:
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
    sizes.weigh(subject.model)
    for skipped in subject.builder.session.skipped_endings():
        channel.send(Remark("", skipped))
    named = tuple(sorted(set().union(*map(mentions.accelerators, subject.files))))
    channel.send(Mentioned(named))
    numerics.clean_inputs(subject)
    recipe = effort.assess(subject)
    channel.send(Resolved(replace(recipe, accelerators=named)))
    is_finite = with_values = recipe.fits
    if not with_values:
        weightless.ceiling = 0
    subject.rebuild()
    for unfilled in subject.builder.uninitialised:
        channel.send(replace(unfilled, may_be_loaded=mentions.names_any([job.target.file], _LOADS_WEIGHTS)))
    if with_values:
        with _attempting("the search for NaN"):
            is_finite = numerics.probe(subject)
    with _attempting("the gradient probe"):
        gradients.probe(subject)
    subject.rebuild()
    step.perturb(subject.model)
    with _attempting("the activation probe"):
        modes.probe_activations(subject)
        step.settle_statistics(subject)
    with _attempting("the probes of eval mode"):
        modes.probe_dropout(subject)
        if is_finite:
            batches.probe(subject)
        elif with_values:
            channel.send(NoSpread("not-finite"))
    if not with_values:
        channel.send(Gap("no-values", detail="NaN and batches"))


def _resolve(job: Job) -> Subject | None:
    try:
        builder = Builder(job.target, open_program(job.target))
        return Resolver(builder, job.options).resolve()
    except NotAModel as error:
        channel.send(Withdrawn() if job.target.searched else Gap.of(error.reason, total=True))
    except (Unchecked, Broken) as failure:
        if failure.model is not None:
            sizes.weigh(failure.model)
        if isinstance(failure, Broken):
            channel.send(failures.describe(failure.error, failure.during))
        elif syntax.last_name(builder.candidate.callee) in job.target.borrowed:
            channel.send(Withdrawn())
        else:
            channel.send(Gap.of(failure.reason, total=not failure.needs_gpu))
    return None


@contextlib.contextmanager
def _attempting(probe: str) -> Iterator[None]:
    """One probe's failure does not stop the others. If it is the model's fault, training reports it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        channel.debug(error)
        channel.send(Gap("probe-failed", detail=probe, cause=failures.reason(error), minor=True))


def _prepare_device(job: Job, simulate: bool) -> None:
    machine.stands_in = job.device != "cpu" and job.device not in job.recipe.accelerators
    prepare(job.device, simulate, retarget=True)


def train(job: Job) -> None:
    _prepare_device(job, job.options.simulate or not job.recipe.fits)
    channel.send(OnDevice(machine.simulated))
    is_spare = machine.simulated and job.device != job.options.devices[0]
    load = functools.cache(lambda: _load(job, job.recipe.fits))
    if not (job.recipe.heavy and job.recipe.fits and is_spare and _train_without_values(job)):
        training.probe(load(), job.options.steps)
        hardware.probe(load())
    precision.probe(job, load)


def _train_without_values(job: Job) -> bool:
    """The first device does the arithmetic, and here only placement is new. False if the model reads a value."""
    weightless.ceiling = 0
    try:
        with channel.held_back() as held:
            training.probe(_load(job, fits=False), job.options.steps)
    except Stopped:
        held = []
    finally:
        weightless.ceiling = math.inf
    if not held or weightless.values_guessed:
        violations.forget()
        return False
    for observation in held:
        channel.send(observation)
    return True


def size(job: Job) -> None:
    _prepare_device(job, simulate=True)
    try:
        with channel.held_back():
            subject = _load(replace(job, recipe=replace(job.recipe, batch=None, length=None, sides=None)), fits=False)
        cuda.install()
        with structure.recording(subject.model):
            sizes.probe_step(subject)
    except (Exception, SystemExit) as error:
        channel.debug(error)
        channel.send(Gap("probe-failed", detail="the sizing of a step", cause=failures.reason(error), minor=True))


def _load(job: Job, fits: bool) -> Subject:
    channel.stage(f"building the model on {job.device}")
    try:
        subject = Subject.load(Builder(job.target, open_program(job.target)), job.recipe, fits)
        subject.move_to(job.device)
    except (Exception, SystemExit) as error:
        channel.debug(error)
        raise Stopped(Gap("not-built", detail=f" on {job.device}", cause=failures.reason(error))) from error
    with channel.held_back():
        numerics.clean_inputs(subject)
    placement.settle(subject, by_experiment=machine.simulated)
    return subject
