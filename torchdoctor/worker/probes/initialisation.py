"""Whether weights that start at zero can ever leave it."""

from collections.abc import Iterator

from torchdoctor.records.common import Observation
from torchdoctor.rules.dead_initialisation import DeadInitialisation
from torchdoctor.worker import compat
from torchdoctor.worker.analyses.learning import Learning
from torchdoctor.worker.probes import Need, probe
from torchdoctor.worker.subject import preparation
from torchdoctor.worker.subject.step import trainable
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import facts


@probe(needs={Need.VALUES}, passes=3, feeds={"dead-initialisation", "zero-gradient"})
def initialisation(subject: Subject) -> Iterator[Observation]:
    """From the real starting values, give noise to whatever gets a gradient, until nothing more does."""
    zeroed = preparation.perturb(subject.model)
    if not (matrices := [name for name in zeroed if subject.model.get_parameter(name).dim() > 1]):
        return
    (from_noise := Learning()).step(subject)
    stuck = [name for name, parameter in trainable(subject.model).items() if from_noise.learns(parameter)]
    subject.reset()
    learning, parameters = Learning(), trainable(subject.model)
    for seed in range(len(zeroed) + 1):
        learning.step(subject, seed)
        before, stuck = stuck, [name for name in stuck if not learning.learns(parameters[name])]
        if not stuck or (seed and stuck == before):
            break
        for name in set(zeroed).difference(stuck):
            preparation.add_noise(parameters[name])
    if causes := [name for name in matrices if name in stuck]:
        with compat.functions_off():
            origin = facts(parameters[causes[-1]]).filled
        yield DeadInitialisation(tuple(layers.weight(subject.model, name) for name in stuck), place_of(origin))
