"""What every command does with the terminal: progress, errors, and where reports go."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from torchdoctor import reporters
from torchdoctor.records.common import UsageError
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Report
from torchdoctor.reporters.console import console_for, text
from torchdoctor.supervisor.pool import WorkerError

INTERRUPTED = 130


def plain_errors(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (UsageError, WorkerError) as error:
            console_for(sys.stderr).print(text(("error: ", "bold red"), str(error)))
            raise typer.Exit(2) from None
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None

    return run


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """A spinner on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with console_for(sys.stderr).status("importing torch") as status:
        yield lambda stage: status.update(text(stage))


class Destinations:
    """Standard output's format, and the files of `--report`. Checked before any work is done."""

    def __init__(self, format: str, reports: Sequence[str], function: str = "write") -> None:
        self._write = reporters.named(format, function)
        self._files = []
        for wanted in reports:
            name, _, path = wanted.partition("=")
            if not path:
                raise UsageError(f"cannot read `--report {wanted}`: write it like --report json=report.json")
            self._files.append((reporters.named(name, function), Path(path)))

    def deliver(self, report: Report | PlanReport) -> None:
        self._write(report, sys.stdout)
        for write, path in self._files:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("w", encoding="utf-8") as file:
                    write(report, file)
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from None
