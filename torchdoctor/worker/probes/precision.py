"""Take one training step under autocast, in float16 and in bfloat16, and name what overflows or is refused."""

from collections.abc import Callable

import torch

from torchdoctor.records.device import Refusal
from torchdoctor.records.job import Job
from torchdoctor.records.precision import Asker, HalfNonFinite, HalfRefused
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.source import precisions
from torchdoctor.worker import channel, patches
from torchdoctor.worker.analyses import finiteness
from torchdoctor.worker.analyses.finiteness import Finiteness, worst_in
from torchdoctor.worker.analyses.graphs import NodeOrigins
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import half_precision, violations
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.providers.file.session import reseed
from torchdoctor.worker.subject import step
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.tracer import failed_calls, tracer

HALF_DTYPES = ("float16", "bfloat16")
Results = list[tuple[str, torch.Tensor]]


def probe(job: Job, load: Callable[[], Subject]) -> None:
    """On one accelerator only. `load` gives a model that has trained there."""
    if job.device != next((kind for kind in ("cuda", "mps") if kind in job.options.devices), None):
        return
    if violations.any_reported():  # what follows from a stray tensor would be reported again, as a fault of dtypes
        if job.options.autocast:
            channel.send(Gap("probe-failed", detail=f"float32 fails on {job.device}, so {job.options.autocast}"))
        return
    subject = load()
    in_file = set().union(*map(precisions.autocast_in, subject.files))
    for dtype in HALF_DTYPES:
        asker: Asker = "user" if dtype == job.options.autocast else "file" if dtype in in_file else "nobody"
        if dtype == "bfloat16" and job.recipe.heavy and asker == "nobody":
            continue  # it has float32's range, and so seldom fails where float16 does not
        channel.stage(f"training in {dtype}")
        with channel.held_back() as held, violations.set_apart():
            found = _try(subject, dtype, asker, is_fresh=dtype == HALF_DTYPES[0] and machine.simulated)
        refusals = [seen for seen in held if isinstance(seen, Refusal) and seen.kind in ("unsupported", "needs-cpu")]
        for seen in refusals:
            channel.send(HalfRefused(dtype, asker, seen.operation, seen.detail, seen.remedy))
        if found and not (refusals and isinstance(found, Gap | Remark)):
            channel.send(found)


def _try(
    subject: Subject, dtype: str, asker: Asker, is_fresh: bool
) -> HalfNonFinite | HalfRefused | Gap | Remark | None:
    try:
        if not is_fresh:  # another probe has changed it, or it has kept tensors in the last dtype
            rebuild_on(subject, machine.kind)
        if _is_finite(_step(subject, dtype)):
            return None
        rebuild_on(subject, machine.kind)
        with tracer.watching(NodeOrigins()) as origins, tracer.watching(Finiteness(origins)):
            results = _step(subject, dtype)
        born = next(filter(None, (finiteness.explain(tensor, name) for name, tensor in results)), None)
        if born is None:
            return None
        rebuild_on(subject, machine.kind)
        with without_autocast():
            in_float32 = dict(_step(subject, dtype))
        is_new = all(worst_in(tensor) != born.value for name, tensor in in_float32.items() if name == born.reached)
        return HalfNonFinite(dtype, asker, born) if is_new else None
    except (Exception, SystemExit) as error:
        channel.debug(error)
        if half_precision.is_refusal(error):
            return HalfRefused(dtype, asker, failed_calls(error)[-1].origin.describe(), failures.text_of(error))
        cause = failures.reason(error)
        return (
            Gap("probe-failed", detail=dtype, cause=cause)
            if asker == "user"
            else Remark(f"{dtype} was not checked", cause)
        )


def rebuild_on(subject: Subject, device: str) -> None:
    with channel.held_back():
        subject.device = "cpu"  # lazy layers run once as they are built, before the move
        subject.rebuild()
        subject.move_to(device)


def _is_finite(results: Results) -> bool:
    return not any(worst_in(tensor) for _, tensor in results)


def _step(subject: Subject, dtype: str) -> Results:
    reseed(0)
    model = subject.model.train()
    model.zero_grad()
    with torch.autocast(subject.device, getattr(torch, dtype)):
        outputs = step.outputs_in(subject.forward())
    # A gradient that is merely too large is for GradScaler to mend. One that is not finite at a scale of 0 is not.
    if (loss := step.loss_of(outputs)) is not None:
        (loss * 0).backward()
    gradients = ((name, parameter.grad) for name, parameter in step.trainable(model).items())
    return [
        *(("the output", output) for output in outputs),
        *((f"the gradient of `{name}`", gradient) for name, gradient in gradients if gradient is not None),
    ]


def without_autocast() -> patches.replace:
    """Not even the model's own."""
    return patches.replace(torch, set_autocast_enabled=lambda *_: None)
