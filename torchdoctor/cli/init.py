"""`torchdoctor init`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from torchdoctor import config, diagnosis
from torchdoctor.cli import options, terminal
from torchdoctor.config import pyproject
from torchdoctor.records.common import UsageError
from torchdoctor.records.job import Job, Options, Script, Target
from torchdoctor.reporters import reasons
from torchdoctor.reporters.console import console_for, print_hanging, text
from torchdoctor.source import entry_points, repository, scripts
from torchdoctor.source.call_sites import Project
from torchdoctor.source.paths import shown
from torchdoctor.source.targets import expand
from torchdoctor.supervisor import running
from torchdoctor.supervisor.pool import Pool
from torchdoctor.supervisor.tracing import Outcome, Workers

MOST_SCRIPTS = 3


def init(
    targets: Annotated[
        list[str] | None, typer.Argument(metavar="[TARGET]...", help="Where the models are: this folder by default.")
    ] = None,
    timeout: options.Timeout = None,
    gpu: options.Gpu = None,
    gpu_memory: options.GpuMemory = None,
    workflow: Annotated[
        bool | None, typer.Option(help="Write a GitHub Actions workflow too. A terminal is asked.", show_default=False)
    ] = None,
) -> None:
    """Find the project's models and write their settings into pyproject.toml. Nothing is overwritten.

    \b
    Examples:
      torchdoctor init
      torchdoctor init src --gpu t4 --workflow
    """
    from torchdoctor.config import scaffold

    console, settings, file = console_for(sys.stdout), config.load(), Path.cwd() / pyproject.NAME
    if gpu != "local":
        options.budget(gpu, gpu_memory)
    if settings.file and (settings.file == file or not file.exists()):
        file = settings.file
        _say(console, f"{shown(str(file))} has settings already: left as it is")
    else:
        wanted = targets or ["."]
        with terminal.Destinations("text", ()).progress(settings) as show, Pool() as pool:
            found = Workers(pool, show).find(expand(wanted), Options(("cpu",), timeout=timeout or Options.timeout))
        if not found:
            raise UsageError("no model was found, so nothing was written: name the file or folder that has them")
        explained = [(outcome, reasons.joined([outcome.reason])) for outcome in found]
        scaffold.append(file, scaffold.table(wanted, explained, gpu, gpu_memory))
        _list(found, console)
        _say(console, f"wrote [tool.torchdoctor] in {pyproject.NAME}", "bold green")
    path = repository.root() / scaffold.WORKFLOW
    if path.exists():
        _say(console, f"{shown(str(path))} exists already: left as it is")
    elif workflow or (workflow is None and _asks(f"Write {shown(str(path))}, to check each pull request?")):
        _create(path, scaffold.workflow(file.parent, _green_scripts(file.parent, settings, timeout, console)))
        _say(console, f"wrote {shown(str(path))}", "bold green")
        if not scaffold.source():
            _say(console, "set the repository variable TORCHDOCTOR_SOURCE to git+URL of torchdoctor, which it installs")
    elif workflow is None:
        _say(console, "`torchdoctor init --workflow` writes a workflow for GitHub Actions")
    _say(console, "next: `torchdoctor check`; with --update-baseline it accepts today's findings and memory")


def _green_scripts(project: Path, settings: config.Settings, timeout: float | None, console: Console) -> list[str]:
    """Those that pass with no arguments, on stand-ins for whatever is missing here."""
    found = entry_points.training_scripts(Project(str(project / pyproject.NAME)))[:MOST_SCRIPTS]
    jobs = []
    for target in (Target(file) for file in found if Path(file).is_relative_to(project)):
        named = scripts.accelerators(target, ())
        chosen = Options(
            named[:1] or ("cuda",), simulate=True, steps=running.STEPS_ON_STAND_INS, timeout=timeout or settings.timeout
        )
        jobs.append(
            Job("run", target, chosen, chosen.devices[0], script=Script((), named, folder=str(project), stand_in=True))
        )
    with terminal.Destinations("text", ()).progress(settings) as show:
        gathered = running.gather_each(jobs, progress=show) if jobs else []
    green = []
    for evidence in gathered:
        report = diagnosis.diagnose("run", [evidence], settings.policy())
        (seen,), name = report.targets, shown(evidence.target.file)
        if report.exit_status or not (seen.run and seen.run.steps):
            why = reasons.joined(seen.reasons) or ("it has findings" if report.exit_status else "it trains nothing")
            print_hanging(console, text(f"  {name}  "), text((f"left out of the workflow: {why}", "yellow")))
        else:
            print_hanging(
                console, text(f"  {name}  "), text(("trains" + ", on stand-ins" * bool(seen.stand_ins), "green"))
            )
            green.append(evidence.target.file)
    return green


def _say(console: Console, words: str, style: str = "") -> None:
    print_hanging(console, text(), text((words, style)))


def _list(found: Sequence[Outcome], console: Console) -> None:
    for outcome in found:
        model = outcome.job.target
        state = ("runs as its file says", "green")
        if outcome.reason:
            state = (f"could not be run: {reasons.words(outcome.reason)}", "yellow")
        elif any(given.source == "script" for given in outcome.given):
            state = ("runs as the training script has it", "green")
        elif any(given.source == "guess" for given in outcome.given):
            state = ("runs with guessed sizes: put yours in", "yellow")
        print_hanging(console, text(f"  {shown(model.file)}{f':{model.name}' if model.name else ''}  "), text(state))


def _asks(question: str) -> bool:
    try:
        return sys.stdin.isatty() and sys.stdout.isatty() and typer.confirm(question)
    except typer.Abort:
        raise KeyboardInterrupt from None


def _create(path: Path, content: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"cannot write {shown(str(path))}: {error.strerror}") from None
