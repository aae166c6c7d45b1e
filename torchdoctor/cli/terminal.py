"""What a diagnosing command does with the terminal: progress, and where reports go."""

import contextlib
import io
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from torchdoctor import reporters
from torchdoctor.cli.endings import until_the_reader_leaves
from torchdoctor.config import Settings
from torchdoctor.records.common import UsageError
from torchdoctor.records.plan import PlanReport
from torchdoctor.records.report import Detail, Report
from torchdoctor.reporters.console import console_for, print_patch, text
from torchdoctor.source.paths import is_source, shown


class Destinations:
    """Standard output's format, and the files of `--report`. Checked before any work is done."""

    def __init__(
        self, format: str, reports: Sequence[str], function: str = "write", quiet: bool = False, verbose: bool = False
    ) -> None:
        if quiet and verbose:
            raise UsageError("give --quiet or --verbose, not both")
        self._detail: Detail = "quiet" if quiet else "verbose" if verbose else "normal"
        self._format, self._write = format, reporters.named(format, function)
        self._files = []
        for wanted in reports:
            name, _, path = wanted.partition("=")
            if not path:
                raise UsageError(f"cannot read `--report {wanted}`: write it like --report json=report.json")
            self._files.append((reporters.named(name, function), _writable(path)))

    @contextlib.contextmanager
    def progress(self, settings: Settings) -> Iterator[Callable[[str], None]]:
        """On standard error: a line for each stage if verbose, else a spinner if it is a terminal."""
        console, start = console_for(sys.stderr), time.monotonic()
        with reporters.shield(self._format, sys.stdout):
            if self._detail == "verbose":
                console.print(text((f"settings: {shown(str(settings.file)) if settings.file else 'none'}", "dim")))
                yield lambda stage: console.print(text((f"{time.monotonic() - start:6.2f} s  {stage}", "dim")))
            elif self._detail == "quiet" or not sys.stderr.isatty():
                yield lambda _: None
            else:
                with console.status("importing torch") as status:
                    yield lambda stage: status.update(text(stage))

    def deliver(self, report: Report | PlanReport, patch: bytes | None = None) -> None:
        """A patch takes the place of the text report, which then goes to standard error."""
        if self._format != "text" and isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        with until_the_reader_leaves():
            if patch is not None and self._format == "text":
                self._write(replace(report, detail="verbose" if self._detail == "verbose" else "quiet"), sys.stderr)
                print_patch(patch, sys.stdout)
            else:
                self._write(replace(report, detail=self._detail), sys.stdout)
        for write, path in self._files:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("w", encoding="utf-8") as file:
                    write(report, file)
            except OSError as error:
                raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _writable(name: str) -> Path:
    path = Path(os.path.expanduser(name))  # the shell leaves a `~` after `=` alone
    if is_source(path.name):
        raise UsageError(f"will not write a report over source code: {path}")
    if os.path.isdir(path):
        raise UsageError(f"cannot write {path}: it is a folder")
    return path
