"""The registry. Each file here holds one experiment: a `Subject` or a `Bench` in, observations out."""

import enum
import functools
import importlib
import math
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Set
from dataclasses import dataclass
from typing import Any

from torchdoctor.records.common import Observation
from torchdoctor.records.job import Options, Task
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel
from torchdoctor.worker.analyses.bench import Bench, lightened
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices.machine import ACCELERATORS, HOST, machine
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.tracer import unobserved
from torchdoctor.worker.weightless.kernel import weightless

Experiment = Callable[[Subject], Iterable[Observation]]
Comparison = Callable[[Bench], Iterable[Observation]]


class Need(enum.Enum):
    VALUES = enum.auto()  # a model too large to compute leaves a gap
    BENCH = enum.auto()  # it compares recorded passes, some of which it shares with others
    NO_LOOP = enum.auto()  # it imitates a training loop, so under `run` the script's own is watched instead
    EACH_DEVICE = enum.auto()
    ACCELERATOR = enum.auto()  # any one
    REAL_ACCELERATOR = enum.auto()
    FIXING = enum.auto()  # it feeds no rule, and runs only while fixes are tried
    FULL_SIZE = enum.auto()  # the inputs as they were given, on simulated cuda, and without values if they are large


class Stop(Exception):
    """The model fails so that no later probe can learn more. The probe has said why."""


@dataclass(frozen=True)
class Probe:
    experiment: Callable[[Any], Iterable[Observation]]
    needs: Set[Need]
    passes: int
    feeds: Set[str]

    @property
    def name(self) -> str:
        return self.experiment.__name__

    @property
    def title(self) -> str:
        return "the faults that raise no error" if Need.BENCH in self.needs else self.name.replace("_", " ")

    @property
    def task(self) -> Task:
        """The job of `check` that runs it."""
        on_devices = self.needs & {Need.EACH_DEVICE, Need.ACCELERATOR, Need.REAL_ACCELERATOR}
        return "size" if Need.FULL_SIZE in self.needs else "train" if on_devices else "examine"

    def suits(self, device: str, options: Options) -> bool:
        if Need.FIXING in self.needs:
            return options.drafts is not None
        if Need.ACCELERATOR in self.needs:
            return device == next((kind for kind in ACCELERATORS if kind in options.devices), None)
        return Need.REAL_ACCELERATOR not in self.needs or device != HOST


_probes: list[Probe] = []


def probe(*, passes: int, feeds: Set[str], needs: Set[Need] = frozenset()) -> Callable[[Experiment], Experiment]:
    """`passes` is about how often it runs forward. `feeds` names every rule that reads what it yields."""

    def register(experiment: Experiment) -> Experiment:
        _probes.append(Probe(experiment, needs, passes, feeds))
        return experiment

    return register


def comparison(*, passes: int, feeds: Set[str]) -> Callable[[Comparison], Comparison]:
    """A probe that is given a `Bench`. `passes` are those of its own, on a model of the kind that it is for."""

    def register(experiment: Comparison) -> Comparison:
        _probes.append(Probe(experiment, {Need.VALUES, Need.BENCH}, passes, feeds))
        return experiment

    return register


@functools.cache
def every() -> tuple[Probe, ...]:
    """The cheapest first, so that a run which is cut short has the most to show."""
    for file in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{file.name}")
    return tuple(sorted(_probes, key=lambda probe: (Need.BENCH in probe.needs, probe.passes, probe.name)))


def wanted(options: Options, device: str, task: Task | None = None) -> list[Probe]:
    selected = (probe for probe in every() if options.rules is None or probe.feeds & options.rules)
    return [probe for probe in selected if task in (None, probe.task) and probe.suits(device, options)]


def run(subject: Subject, chosen: Iterable[Probe]) -> Iterator[Observation]:
    """Each gets the model as it was at first. One's failure is a gap, and does not stop the others."""
    without_values = []
    bench = functools.cache(lambda: _bench_for(subject))
    for probe in chosen:
        if (Need.NO_LOOP in probe.needs and not subject.build) or (
            Need.REAL_ACCELERATOR in probe.needs and machine.simulated
        ):
            continue
        if Need.VALUES in probe.needs and not subject.recipe.fits:
            without_values.append(probe.title)
            continue
        channel.stage(f"running the `{probe.name}` probe")
        with channel.tolerating() as failed:
            blanks = weightless.blanks_made if Need.VALUES in probe.needs else math.inf
            # If it runs out of room, it goes on to compare blanks: neither what it says nor its silence then counts.
            yield from (seen for seen in _results(probe, subject, bench) if weightless.blanks_made <= blanks)
            if weightless.blanks_made > blanks:
                without_values.append(probe.title)
        for error in failed:
            if isinstance(error, Stop):
                return
            # If the model is at fault, training says so, and this is not worth telling beside that.
            yield Gap("probe-failed", detail=f"the `{probe.name}` probe", cause=failures.reason(error), minor=True)
    if without_values:
        yield Gap("no-values", detail=f"no probe of {', '.join(dict.fromkeys(without_values))}")


def _results(probe: Probe, subject: Subject, bench: Callable[[], Bench | Observation]) -> Iterable[Observation]:
    if Need.BENCH not in probe.needs:
        subject.reset()
        return probe.experiment(subject)
    if isinstance(ready := bench(), Observation):
        return [ready]
    with unobserved():
        return list(probe.experiment(ready))


def _bench_for(subject: Subject) -> Bench | Observation:
    """Or why there is none."""
    with channel.tolerating() as failed:
        subject.reset()
        subject.take_loss(subject)
        if not lightened(subject):
            return Remark("its activations are too large to compare: leaks, state and dataflow were not probed")
        subject.reset()
        bench = Bench(subject)
        with unobserved():
            bench.base  # noqa: B018  # if that fails, they all would
        return bench
    return Gap("probe-failed", detail="the probes that compare passes", cause=failures.reason(failed[0]), minor=True)
