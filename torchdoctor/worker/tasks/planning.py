"""The jobs of `memplan`."""

import ast
from dataclasses import replace

from torchdoctor.records.allocations import Traced
from torchdoctor.records.job import Job
from torchdoctor.records.lessons import WouldGuess
from torchdoctor.records.progress import Resolved
from torchdoctor.records.reasons import CannotPlan, Gap, Unchecked
from torchdoctor.records.units import MIB
from torchdoctor.source import mentions, reading
from torchdoctor.worker import channel
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.memory import tracing
from torchdoctor.worker.memory.transforms import adapters
from torchdoctor.worker.providers import flags, hub, project, resolution
from torchdoctor.worker.providers.resolution import Broken, Resolver
from torchdoctor.worker.script import stand_ins
from torchdoctor.worker.script.memory_trace import ScriptTrace
from torchdoctor.worker.script.stand_ins import asking
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.capacity import FIRST_ALLOWANCE
from torchdoctor.worker.tasks.setup import prepare
from torchdoctor.worker.weightless import cuda
from torchdoctor.worker.weightless.kernel import weightless

REAL_BYTES = 32 * MIB


def resolve(job: Job) -> None:
    """Find out how to build and call the model."""
    weightless.ceiling = FIRST_ALLOWANCE
    prepare("cpu", simulate=False, retarget=True)
    channel.stage("reading the file")
    try:
        subject = Resolver(job, asking.level).resolve()
    except project.Unasked as unasked:
        channel.send(WouldGuess(unasked.scripts))
    except Unchecked as error:
        channel.send(Gap.of(error.reason, total=True))
    except Broken as broken:
        channel.send(Gap("no-plan", detail=f"{broken.during} fails", cause=failures.reason(broken.error), total=True))
    else:
        named = tuple(sorted(set().union(*map(mentions.accelerators, subject.files))))
        channel.send(Resolved(replace(subject.recipe, batch=None, accelerators=named)))


def _prepare(job: Job, named: tuple[str, ...], real_bytes: int) -> None:
    weightless.ceiling = real_bytes
    machine.stands_in = job.device != "cpu" and job.device not in named
    prepare(job.device, simulate=True, retarget=True)
    cuda.install()


def trace(job: Job) -> None:
    _prepare(job, job.recipe.accelerators, REAL_BYTES)
    channel.stage("building the model")
    try:
        with channel.held_back():
            traced = _trace_configured(job) if job.target.is_config else _trace_written(job)
    except CannotPlan as error:
        channel.send(Gap.of(error.reason, total=True))
    except (Exception, SystemExit) as error:
        channel.debug(error)
        channel.send(Gap("not-built", cause=failures.reason(error), total=True))
    else:
        channel.send(traced)


def _trace_written(job: Job) -> Traced:
    subject = resolution.load(job, fits=False)
    subject.materialise()
    channel.stage("tracing")
    return tracing.trace(subject.model, subject.given, job.scenario, job.options.steps, job.options.is_timed)


def _trace_configured(job: Job) -> Traced:
    call = reading.parse_arguments(job.options.init or "")
    overrides = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords if keyword.arg}
    config = hub.configuration(job.target.file, overrides)
    blocks = hub.shorten(config, job.depth) if job.depth else None
    if job.is_spare and not blocks:
        raise CannotPlan("it is traced whole")
    model, assumption = hub.build(config)
    if adapters.is_quantised(model) and job.scenario.trains and not job.scenario.lora:
        raise CannotPlan(
            "its `quantization_config` makes weights that cannot train: add --lora, --inference or --generate"
        )
    given = job.options.inputs
    inputs = axes.located(
        model, flags.inputs(model, given) if given else hub.inputs_for(model, job.scenario.generate or 0)
    )
    channel.stage("tracing")
    traced = tracing.trace(model, inputs, job.scenario, job.options.steps, job.options.is_timed)
    return replace(
        traced, assumptions=(assumption, *traced.assumptions), blocks=blocks, most_positions=hub.positions_of(model)
    )


def trace_script(job: Job) -> None:
    _prepare(job, job.script.accelerators, REAL_BYTES)
    stand_ins.install(job.script, at_any_size=False)
    channel.stage("running the script")
    ScriptTrace(job).run()
