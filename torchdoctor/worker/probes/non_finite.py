"""NaN and Inf in the outputs and the gradients, on ordinary inputs."""

from collections.abc import Iterator

from torchdoctor.records.common import Observation
from torchdoctor.records.numerics import NonFinite
from torchdoctor.records.reasons import Gap
from torchdoctor.worker.analyses import finiteness
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject.subject import Subject


@probe(needs={Need.VALUES, Need.NO_LOOP}, passes=1, feeds={"non-finite", "half-overflow"})
def non_finite(subject: Subject) -> Iterator[Observation]:
    found = finiteness.in_a_step(subject, subject.step)
    if isinstance(found, NonFinite) and subject.recipe.init_guessed and not (found.born.layer or found.in_backward):
        yield Gap("guess-gives-nan", detail=found.value, at=found.born.at)
    elif found:
        yield found
