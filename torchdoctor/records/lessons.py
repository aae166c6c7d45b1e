"""What `check` learns of a model from the project's own training script."""

from dataclasses import dataclass

from torchdoctor.records.common import Observation, Span


@dataclass(frozen=True)
class WouldGuess(Observation):
    """The model's own file does not say how to build and call it, and one of these scripts may."""

    scripts: tuple[str, ...]


@dataclass(frozen=True)
class Lesson(Observation):
    """One call that the script made, spelt as flags: of a class or a factory, or of the class's forward."""

    file: str
    name: str
    is_forward: bool
    values: tuple[str, ...]
    at: Span | None
    is_exact: bool = True  # every value could be spelt, and no size in it may have come from a stand-in
    kept: tuple[tuple[str, bytes], ...] = ()  # what no text could make again, pickled, for `from_script(name)`
    folder: str = ""  # the script's, from which its modules are imported
    raised: str | None = None  # the type of the exception that the script ended with
    is_filled: bool = False  # by then, every parameter had been written to
