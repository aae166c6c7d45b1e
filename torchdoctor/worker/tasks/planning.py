"""The jobs of `memplan`."""

from dataclasses import replace

from torchdoctor.records.job import Job
from torchdoctor.records.progress import Gap, Resolved
from torchdoctor.records.units import MIB
from torchdoctor.source import mentions
from torchdoctor.worker import channel
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.loading import failures
from torchdoctor.worker.loading.building import Builder, NotAModel
from torchdoctor.worker.loading.resolution import Broken, Resolver, Unchecked
from torchdoctor.worker.loading.session import open_program
from torchdoctor.worker.loading.subject import FIRST_ALLOWANCE, Subject
from torchdoctor.worker.sizing import resizing, steps
from torchdoctor.worker.tasks.setup import prepare
from torchdoctor.worker.weightless.kernel import weightless

REAL_BYTES = 32 * MIB


def resolve(job: Job) -> None:
    """Find out how to build and call the model."""
    weightless.ceiling = FIRST_ALLOWANCE
    prepare("cpu", simulate=False, retarget=True)
    channel.stage("reading the file")
    try:
        subject = Resolver(Builder(job.target, open_program(job.target)), job.options).resolve()
    except (NotAModel, Unchecked) as error:
        channel.send(Gap(str(error), total=True))
    except Broken as broken:
        channel.send(Gap(f"{broken.during} fails: {failures.summary(broken.error)}", total=True))
    else:
        named = tuple(sorted(set().union(*map(mentions.accelerators, subject.files))))
        channel.send(Resolved(replace(subject.recipe, batch=None, accelerators=named)))


def trace(job: Job) -> None:
    weightless.ceiling = REAL_BYTES
    machine.stands_in = job.device != "cpu" and job.device not in job.recipe.accelerators
    prepare(job.device, simulate=True, retarget=True)
    channel.stage("building the model")
    with channel.held_back():
        subject = Subject.load(Builder(job.target, open_program(job.target)), job.recipe, fits=False)
    channel.stage("tracing a training step")
    try:
        channel.send(steps.trace(subject.model, subject.inputs, job.scenario, job.options.steps))
    except resizing.CannotResize as error:
        channel.send(Gap(str(error), total=True))
