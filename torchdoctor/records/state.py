"""What a call leaves in a model, which three rules speak of."""

from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation, Span


@dataclass(frozen=True)
class Trace(Observation):
    """A call in eval mode changes what a later call gives."""

    attribute: str | None  # None if it is kept outside the model
    written: Span | None
    first: Operation  # to differ in the later call
    change: float
    is_saved: bool = False
    spoils_training: bool = False  # and not the next prediction
    reset: Span | None = None  # by code that forward did not run
    is_of_weights: bool = False  # it depends on no input
    is_a_stream: bool = False  # the state of a recurrence that predicts for each step
    is_a_collection: bool = False
    is_library: bool = False
