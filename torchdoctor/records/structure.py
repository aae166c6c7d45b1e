"""Observations about how a model is put together."""

from dataclasses import dataclass

from torchdoctor.records.common import Layer, Observation


@dataclass(frozen=True)
class Branch:
    """One module. Its shapes are those of its first call; one that was never called has none."""

    layer: Layer
    parameters: int  # with those of the modules inside it
    inputs: str | None
    outputs: str | None

    @property
    def depth(self) -> int:
        return self.layer.path.count(".") + 1 if self.layer.path else 0


@dataclass(frozen=True)
class ModuleTree(Observation):
    """Each module before those inside it. The model itself has an empty path."""

    branches: tuple[Branch, ...]
    left_out: int
    classes: tuple[tuple[str, str], ...]  # the file and name of each class of the user's own that it is made of
