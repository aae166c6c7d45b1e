"""The vocabulary that observations and findings share."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar


class UsageError(Exception):
    """A mistake in what the user asked for. Its text is the whole message."""


class WorkerError(Exception):
    """No job can run, most often because torch cannot be imported."""


def unknown_name(kind: str, name: str, known: Iterable[str], advice: str) -> UsageError:
    close = difflib.get_close_matches(name, list(known), n=1)
    return UsageError(f"unknown {kind} `{name}`: " + (f"did you mean `{close[0]}`?" if close else advice))


@dataclass(frozen=True, order=True)
class Span:
    """A place in a source file. Lines and columns start at 1, and 0 means unknown. The end column is exclusive."""

    file: str
    line: int
    column: int = 0
    end_line: int = 0
    end_column: int = 0


@dataclass(frozen=True)
class Layer:
    """A module of the user's model."""

    kind: str
    path: str
    built: Span | None
    builtin: bool


@dataclass(frozen=True)
class Operation:
    """A call into torch, the user's line that led to it, and the innermost module that was running."""

    name: str
    at: Span | None
    layer: Layer | None = None
    direct: bool = False  # written in the user's own code, not inside a library

    @property
    def title(self) -> str:
        if self.layer and self.layer.builtin and not self.direct:
            return f"nn.{self.layer.kind}"
        return self.name

    @property
    def cause(self) -> Span | None:
        """Where what it does was chosen: for one of torch's layers, that is where the layer was built."""
        is_layer = self.layer and self.layer.builtin and not self.direct
        return self.layer.built or self.at if self.layer and is_layer else self.at


@dataclass(frozen=True)
class Operand:
    """A tensor that an operation was given."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    device: str = "cpu"
    made: Operation | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Weight:
    """A parameter, and the line that made it or its layer."""

    name: str
    built: Span | None


@dataclass(frozen=True)
class Observation:
    """Something that a worker saw."""

    repeatable: ClassVar[bool] = False  # otherwise a job sends equal ones only once
