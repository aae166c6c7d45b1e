"""How the Python API hands a live object to a worker: as files in a folder."""

from dataclasses import dataclass
from typing import Any

MODEL, INPUTS, SEARCH_PATH = "model", "inputs", "path.json"
VALUES = ".pt"  # beside each pickle: the values of its tensors


@dataclass(frozen=True)
class Slot:
    """What stands for a tensor in the pickle. Its values travel apart, or not at all."""

    number: int
    shape: tuple[int, ...]
    dtype: Any
    is_parameter: bool
    requires_grad: bool
    attributes: dict[str, Any]
