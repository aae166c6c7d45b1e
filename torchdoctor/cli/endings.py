"""How a command ends early: a mistake, Ctrl+C, or a reader that leaves. Every command imports this, so it is light."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import typer

from torchdoctor.records.common import UsageError, WorkerError
from torchdoctor.reporters.console import console_for, text

INTERRUPTED = 130


def plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            with until_the_reader_leaves():
                command(*args, **kwargs)
        except (UsageError, WorkerError) as error:
            console_for(sys.stderr).print(text(("error: ", "bold red"), str(error)))
            raise typer.Exit(2) from None
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None

    return run


@contextlib.contextmanager
def until_the_reader_leaves() -> Iterator[None]:
    """`| head` closes the pipe early, which changes neither the exit status nor the other reports."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
