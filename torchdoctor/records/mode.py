"""Observations about training and evaluation modes, and what losses are given."""

from dataclasses import dataclass

from torchdoctor.records.common import Observation, Operation


@dataclass(frozen=True)
class DropoutInEval(Observation):
    operation: Operation
    probability: float
    kept_in_training_mode: bool  # the module is the model's own, and `.eval()` left it so


@dataclass(frozen=True)
class DoubleActivation(Observation):
    """The result of a softmax or sigmoid went into something that expects raw scores or logarithms."""

    first: Operation
    activation: str
    second: Operation
