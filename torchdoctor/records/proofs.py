"""What the experiments on silent faults have shown to hold, and the picture of a leak."""

from dataclasses import dataclass

from torchdoctor.records.common import Observation


@dataclass(frozen=True)
class Quality:
    words: str
    rules: tuple[str, ...]  # those that would deny it


QUALITIES = {
    "causal": Quality("causal", ("future-leak",)),
    "ignores-padding": Quality("padding has no effect", ("padding-leak",)),
    "cache-matches": Quality("cached decoding matches", ("cache-mismatch",)),
    "stateless": Quality("evaluation leaves no trace", ("state-between-calls", "evaluation-changes-model")),
    "survives-reload": Quality("survives save and load", ("reload-differs",)),
    "uses-inputs": Quality("every input counts", ("dead-input",)),
    "fits-one-batch": Quality("can fit one batch", ("cannot-overfit",)),
    "schedule-fits": Quality("the schedule fits the run", ("schedule-rate", "idle-scheduler")),
    "held-out": Quality("validation shares no sample with training", ("validation-overlap",)),
    "resumes": Quality("a resumed run starts where it stopped", ("resume-differs",)),
    "replicas-agree": Quality("the replicas stay equal", ("replica-drift",)),
}


@dataclass(frozen=True)
class Proved(Observation):
    quality: str
    model: str = ""  # none for a quality of the loop


@dataclass(frozen=True)
class Grid:
    """Which steps of an input change which steps of the output. There is a row for each of the output's."""

    source: str
    reached: tuple[tuple[bool, ...], ...]
