"""`--fix` and `--diff`, for the commands that diagnose."""

from collections.abc import Callable
from typing import Literal

from torchdoctor.cli.terminal import Destinations
from torchdoctor.config import Settings
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.fixes import outcome, writing
from torchdoctor.fixes.search import Gather, Search
from torchdoctor.records.report import Report
from torchdoctor.supervisor import interrupts, launcher


def carry_out(
    mode: Literal["fix", "diff"],
    command: str,
    gather_with: Callable[[Callable[[str], None]], Gather],
    policy: Policy,
    settings: Settings,
    destinations: Destinations,
) -> Report:
    """After Ctrl+C nothing is written, and the report is that of `--diff`."""
    with destinations.progress(settings) as show, launcher.kept_warm():
        search = Search(command, gather_with(show), policy, show)
        search.carry_out()
    contents = search.state.draft.contents
    if mode == "fix" and not interrupts.requested.is_set():
        writing.write(contents)
        destinations.deliver(report := outcome.as_left(search, policy))
    else:
        report = outcome.as_found(search, policy)
        destinations.deliver(report, writing.patch(contents) if mode == "diff" else None)
    return report
