"""What the supervisor asks of a worker."""

from dataclasses import dataclass
from typing import Literal

from torchdoctor.records.common import Span
from torchdoctor.records.scenario import AS_WRITTEN, Card, Scenario

DEVICES = ("cpu", "cuda", "mps")


@dataclass(frozen=True)
class Options:
    """What the user chose for one command."""

    devices: tuple[str, ...] = DEVICES
    devices_chosen: bool = False
    simulate: bool = False
    steps: int = 5
    timeout: float = 300
    init: str | None = None
    inputs: tuple[str, ...] = ()
    budget: int | None = None
    card: Card | None = None  # the budget, with what else is known of it


@dataclass(frozen=True)
class Target:
    """A file or importable module, and one model in it once that is known."""

    file: str
    name: str | None = None
    module: str | None = None
    at: Span | None = None
    searched: bool = False  # found in a folder, so it is no error if it holds no model


@dataclass(frozen=True)
class Recipe:
    """The guesses that made a model run, spelt as the flags that would replace them. None leaves it to the file."""

    init: str | None = None
    inputs: tuple[str, ...] | None = None
    fits: bool = True  # this machine can hold its weights
    batch: int | None = None  # for the probes, where the file's own is needlessly large, or a single sample
    guessed: bool = False
    heavy: bool = False  # a step takes long enough to be worth running without values, where they add nothing
    accelerators: tuple[str, ...] = ()  # those that the code names


@dataclass(frozen=True)
class Script:
    """How the target is run as a script."""

    arguments: tuple[str, ...] = ()
    accelerators: tuple[str, ...] = ()  # those that its code names
    allow_writes: bool = False
    allow_network: bool = False
    ranks: int | None = None
    cut_loaders: bool = True


Task = Literal["run", "survey", "examine", "train", "size", "resolve", "trace", "hardware"]


@dataclass(frozen=True)
class Job:
    task: Task
    target: Target
    options: Options = Options()
    device: str = "cpu"
    recipe: Recipe = Recipe()
    script: Script = Script()
    scenario: Scenario = AS_WRITTEN
    libraries: tuple[str, ...] = ()  # import statements worth running once, before the worker forks
