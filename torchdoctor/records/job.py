"""What the supervisor asks of a worker."""

import os
from dataclasses import dataclass, field, replace
from typing import Literal

from torchdoctor.records.common import Span
from torchdoctor.records.device import DeviceFailed
from torchdoctor.records.lessons import Lesson
from torchdoctor.records.scenario import AS_WRITTEN, Card, Scenario
from torchdoctor.records.stand_ins import Choices

DEVICES = ("cpu", "cuda", "mps")


@dataclass(frozen=True)
class Preset:
    """The arguments and inputs that the settings give one model, or with no name every model of a file."""

    file: str
    name: str | None
    init: str | None
    inputs: tuple[str, ...]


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
    autocast: str | None = None  # `check`: the half precision that must work
    budget: int | None = None
    card: Card | None = None  # the budget, with what else is known of it
    presets: tuple[Preset, ...] = ()
    jobs: int | None = None  # workers at once
    rules: frozenset[str] | None = None  # those that are wanted; None for all
    steps_chosen: bool = False
    notes_reads: bool = False  # for the cache, and for `--watch`
    drafts: tuple[tuple[str, bytes], ...] | None = None  # while fixes are tried: files, and what to read for each

    @property
    def is_timed(self) -> bool:
        return bool(self.card and self.card.rates)

    def of(self, model: "Target") -> "Options":
        """With that model's preset, where no flag overrides it."""
        matching = (p for p in self.presets if p.file == os.path.realpath(model.file) and p.name in (model.name, None))
        if (preset := min(matching, key=lambda preset: preset.name is None, default=None)) is None:
            return self
        return replace(self, init=preset.init if self.init is None else self.init, inputs=self.inputs or preset.inputs)


@dataclass(frozen=True)
class Target:
    """A file or importable module, and one model in it once that is known."""

    file: str
    name: str | None = None
    module: str | None = None
    at: Span | None = None
    searched: bool = False  # found in a folder, so it is no error if it holds no model
    parts: frozenset[str] = frozenset()  # its classes that the folder's other models are built from
    borrowed: frozenset[str] = frozenset()  # what it calls from the folder's other files, which are checked there too
    is_config: bool = False  # the file is a transformers configuration, and no code


# `passthrough()`, an input of None, `pretrained=False`, and a number whose meaning is unknown.
Placeholder = Literal["module", "none", "weights", "number"]


@dataclass(frozen=True)
class Recipe:
    """The guesses that made a model run, spelt as the flags that would replace them. None leaves it to the file."""

    init: str | None = None
    inputs: tuple[str, ...] | None = None
    fits: bool = True  # this machine can hold its weights
    batch: int | None = None  # for the probes, where the file's own is needlessly large, or a single sample
    length: int | None = None  # of sequences, for the probes, where each time step is traced on its own
    sides: tuple[int, ...] | None = None  # of images, for the probes, where the arithmetic would take minutes
    guessed: bool = False
    init_guessed: bool = False
    placeholders: frozenset[Placeholder] = frozenset()
    heavy: bool = False  # a step takes long enough to be worth running without values, where they add nothing
    busy: bool = False  # it makes so many small operations that watching them is most of the cost
    accelerators: tuple[str, ...] = ()  # those that the code names

    @property
    def is_costly(self) -> bool:
        return self.heavy or self.busy


@dataclass(frozen=True)
class Script:
    """How the target is run as a script."""

    arguments: tuple[str, ...] = ()
    accelerators: tuple[str, ...] = ()  # those that its code names
    allow_writes: bool = False
    allow_network: bool = False
    ranks: int | None = None
    cut_loaders: bool = True
    folder: str | None = None  # to work in, where the user has not started it themselves
    stand_in: bool | None = None  # accepted, refused, or neither
    choices: Choices | None = None  # the form of the stand-ins; with None, a read that fails is left to fail


Task = Literal[
    "run", "capture", "attempt", "survey", "examine", "train", "size", "resolve", "trace", "trace-script", "hardware"
]  # fmt: skip


@dataclass(frozen=True)
class Job:
    task: Task
    target: Target
    options: Options = Options()
    device: str = "cpu"
    recipe: Recipe = Recipe()
    script: Script = Script()
    scenario: Scenario = AS_WRITTEN
    depth: int | None = None  # trace only so many blocks of a configured model, if it has many that are alike
    is_spare: bool = False  # and if it has not, nothing: another job traces it whole
    lessons: tuple[Lesson, ...] | None = None  # None until the project's scripts have been asked
    wanted: tuple[Target, ...] = ()  # the models that an attempt is to learn of. It then ends before it trains
    libraries: tuple[str, ...] = ()  # import statements worth running once, before the worker forks
    after_failure: DeviceFailed | None = None  # of the real device, which is now simulated
    working_folder: str = field(default_factory=os.getcwd)  # the command's: a warm worker may have started elsewhere
