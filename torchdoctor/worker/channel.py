"""Send observations to the supervisor as they are made, so that a worker that dies loses only the probe in flight."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator

from torchdoctor.records.common import Observation
from torchdoctor.records.progress import Stage

_sinks: list[Callable[[Observation], None]] = []
_debug_descriptor = os.dup(2) if os.environ.get("TORCHDOCTOR_DEBUG") else None


def connect(sink: Callable[[Observation], None]) -> None:
    sent: set[Observation] = set()

    def once(observation: Observation) -> None:
        if not observation.repeatable:
            if observation in sent:
                return
            sent.add(observation)
        sink(observation)

    _sinks[:] = [once]


def send(observation: Observation) -> None:
    _sinks[-1](observation)


def amend(change: Callable[[Observation], Observation]) -> None:
    """Pass whatever is sent from now on through `change`, for a caller that knows more than the sender."""
    sink = _sinks[0]
    _sinks[0] = lambda observation: sink(change(observation))


def mute() -> Callable[[Observation], None]:
    """From now on nothing is sent, but through the result."""
    sink, _sinks[:] = _sinks[0], [lambda _: None]
    return sink


def stage(name: str) -> None:
    """Say what is under way, to be read after "while"."""
    _sinks[0](Stage(name))


@contextlib.contextmanager
def held_back() -> Iterator[list[Observation]]:
    """Collect what an attempt sends, for the caller to pass on or to drop."""
    held: list[Observation] = []
    _sinks.append(held.append)
    try:
        yield held
    finally:
        _sinks.pop()


@contextlib.contextmanager
def tolerating() -> Iterator[list[BaseException]]:
    """For an attempt at the user's code that has an alternative. Its failure is kept in the list."""
    failed: list[BaseException] = []
    try:
        yield failed
    except (Exception, SystemExit) as error:
        debug(error)
        failed.append(error)


def debug(error: BaseException) -> None:
    """With TORCHDOCTOR_DEBUG set, show an exception that is about to be summarised or dropped."""
    if _debug_descriptor is not None:
        os.write(_debug_descriptor, "".join(traceback.format_exception(error)).encode(errors="replace"))
