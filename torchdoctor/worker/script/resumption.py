"""Start the script a second time, to see it resume from its own checkpoint.

By the time that there is one, the process is no place to start a script in. So a copy is forked before the first start,
and waits to be told with which arguments.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import psutil
import torch

from torchdoctor import system
from torchdoctor.records.common import Observation
from torchdoctor.worker import channel, guards

Rerun = Callable[[Sequence[str], Any, Callable[[list[Observation] | None], None]], None]


class Spare:
    """`rerun` is given the arguments to add, what to expect, and a function that ends it with its answer."""

    def __init__(self, rerun: Rerun) -> None:
        self._line, theirs = multiprocessing.Pipe()
        self._pid = system.fork(lambda: self._serve(theirs, rerun))[0]
        theirs.close()

    def _serve(self, line: Any, rerun: Rerun) -> None:
        try:
            self._line.close()
            guards.silence()
            channel.mute()
            while True:
                arguments, expected = line.recv()
                if system.fork(lambda: _attempt(line, rerun, arguments, expected))[1]():  # noqa: B023
                    line.send(None)
        finally:
            os._exit(0)

    def ask(self, arguments: Sequence[str], expected: Any, deadline: float) -> list[Observation] | None:
        """None if the script did not load the checkpoint, or not in time."""
        self._line.send((arguments, expected))
        return self._line.recv() if self._line.poll(max(deadline - time.monotonic(), 0)) else None

    def dismiss(self) -> None:
        if psutil.pid_exists(self._pid):
            system.kill_tree(self._pid)


def _attempt(line: Any, rerun: Rerun, arguments: Sequence[str], expected: Any) -> None:
    def answer(found: list[Observation] | None) -> None:
        line.send(found)
        system.kill_own_children()
        os._exit(0)

    try:
        torch.set_num_threads(1)  # a fork cannot use its parent's threads
        rerun(arguments, expected, answer)
    finally:
        os._exit(1)
