"""One training step under autocast, in float16 and in bfloat16: what overflows, or is refused."""

from collections.abc import Iterator
from typing import Any

from torchdoctor.records.common import Observation
from torchdoctor.records.device import Mismatch, Refusal
from torchdoctor.records.numerics import NonFinite
from torchdoctor.records.precision import Asker, HalfNonFinite, HalfRefused
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.source import precisions
from torchdoctor.worker import channel
from torchdoctor.worker.analyses import finiteness
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import half_precision, violations
from torchdoctor.worker.devices.autocast import without_autocast
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.step import Step, random_projection
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.tracer import failed_calls


@probe(needs={Need.ACCELERATOR}, passes=8, feeds={"half-overflow", "half-unsupported"})
def precision(subject: Subject) -> Iterator[Observation]:
    in_file = set().union(*map(precisions.autocast_in, subject.files))
    for dtype in "float16", "bfloat16":
        asker: Asker = "user" if dtype == subject.options.autocast else "file" if dtype in in_file else "nobody"
        if dtype == "bfloat16" and subject.recipe.is_costly and asker == "nobody":
            continue  # it has float32's range, and so seldom fails where float16 does not
        channel.stage(f"training in {dtype}")
        yield from _in_half(subject, dtype, asker)


def _in_half(subject: Subject, dtype: str, asker: Asker) -> Iterator[Observation]:
    born = None
    with violations.collected() as held, channel.tolerating() as failed:
        born = finiteness.in_a_step(subject, lambda: _step(subject, dtype))
    refusals = [seen for seen in held if isinstance(seen, Refusal) and seen.kind in ("unsupported", "needs-cpu")]
    if not (refusals or failed or isinstance(born, NonFinite)):
        return
    with violations.collected() as held, channel.tolerating() as also_failed, without_autocast():
        in_float32 = _step(subject, dtype).backward().results()
    if also_failed or any(isinstance(seen, Mismatch | Refusal) for seen in held):  # then the dtype is not the cause
        if asker == "user":
            yield Gap("probe-failed", detail=f"float32 fails on {machine.kind}, so {dtype}")
        return
    yield from (HalfRefused(dtype, asker, seen.operation, seen.detail, seen.remedy) for seen in refusals)
    if isinstance(born, NonFinite) and finiteness.worst_in(in_float32[born.reached]) != born.value:
        yield HalfNonFinite(dtype, asker, born)
    for error in failed:
        if half_precision.is_refusal(error):
            yield HalfRefused(dtype, asker, failed_calls(error)[-1].origin.describe(), failures.text_of(error))
        elif not refusals:
            gap = Gap("probe-failed", detail=dtype, cause=failures.reason(error))
            yield gap if asker == "user" else Remark("", gap)


def _step(subject: Subject, dtype: str) -> Step:
    subject.reset()  # it may have kept tensors in the last dtype
    if subject.device != machine.kind:  # a script that stays on the CPU
        subject.move_to(machine.kind)
    return subject.step(loss_of=_scaled_to_zero, autocast=dtype)


def _scaled_to_zero(output: Any) -> Any:
    """A gradient that is merely too large is for GradScaler to mend. One that is not finite at a scale of 0 is not."""
    return None if (loss := random_projection(output)) is None else loss * 0
