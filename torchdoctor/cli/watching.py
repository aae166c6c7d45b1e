"""`check --watch`: check again whenever something that was read has changed."""

import sys
import time
from collections.abc import Callable
from typing import NoReturn

from torchdoctor.records.common import UsageError
from torchdoctor.reporters.console import console_for, text
from torchdoctor.source import caches, marks
from torchdoctor.source.paths import is_library
from torchdoctor.supervisor import launcher
from torchdoctor.supervisor.cache import Checked

POLL_SECONDS, IDLE_SHARE = 0.03, 5  # looking at a large project takes time too


def watch(check: Callable[[], Checked], settings: list[str]) -> NoReturn:
    """`settings` are further paths to watch. A mistake ends it only at the start: later, a file may be half saved."""
    console, own = console_for(sys.stderr), marks.of(())
    while True:
        with launcher.kept_warm():
            installed: marks.Marks = {}
            while marks.still_hold(installed):  # or the worker holds a library as it no longer is
                caches.forget_sources()
                watched = marks.of([*settings, *own])
                try:
                    checked = check()
                except UsageError as error:
                    if not own:
                        raise
                    console.print(text(("error: ", "bold red"), str(error)))
                else:
                    if not checked.is_current:
                        continue
                    installed = {path: mark for path, mark in checked.marks.items() if is_library(path)}
                    own = {path: mark for path, mark in checked.marks.items() if not is_library(path)}
                    watched = {path: watched[path] for path in settings} | own
                console.print(text(("watching for changes; Ctrl+C ends it", "dim")))
                _wait_for_a_change(watched)
                if console.is_terminal:
                    console.clear()


def _wait_for_a_change(watched: marks.Marks) -> None:
    start = time.monotonic()
    while marks.still_hold(watched):
        time.sleep(max(POLL_SECONDS, IDLE_SHARE * (time.monotonic() - start)))
        start = time.monotonic()
    time.sleep(POLL_SECONDS)  # an editor may save in two writes
