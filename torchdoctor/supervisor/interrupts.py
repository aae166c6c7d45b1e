"""Ctrl+C ends the workers, and the command still reports what they had seen."""

import contextlib
import signal
import threading
from collections.abc import Iterator

requested = threading.Event()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The first Ctrl+C is raised only as this ends, and a second at once."""

    def note(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, before)

    if (before := signal.getsignal(signal.SIGINT)) is signal.default_int_handler:
        signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if requested.is_set():
        raise KeyboardInterrupt
