"""Two diagnoses side by side: what a mend has brought, what it has left unchecked, and whether the results moved."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchdoctor.fixes.draft import Draft
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Severity
from torchdoctor.records.fixes import Keeps, Outputs
from torchdoctor.records.report import Finding, Report, TargetReport
from torchdoctor.records.stand_ins import made_up

TOLERANCE = 1e-4
_STATUSES = "checked", "partial", "not_checked"
_STOPPED_BY_A_FAULT = {"raised", "broken-backward", "script-stopped", "untraced-nan"}
Key = tuple[str, str, int]


@dataclass(frozen=True)
class State:
    """A draft, and its diagnosis by every rule."""

    draft: Draft
    evidence: Sequence[Evidence]
    report: Report

    def key(self, finding: Finding) -> Key:
        """The same in every draft."""
        return finding.rule, finding.at.file, self.draft.at_first(finding.at).line

    @property
    def findings(self) -> tuple[Finding, ...]:
        return (*self.report.findings, *self.report.hidden.suppressed)

    def count(self, key: Key) -> int:
        return sum(self.key(finding) == key for finding in self.findings)

    def was_stopped(self, finding: Finding) -> bool:
        """Whether a fault kept its target's probes from the end, so that they may have missed others."""
        targets = (target for target in self.report.targets if target.name == finding.target)
        return any(reason.code in _STOPPED_BY_A_FAULT for target in targets for reason in target.reasons)


def newcomers(before: State, after: State) -> list[Finding]:
    known = Counter(before.key(finding) for finding in before.findings if finding.severity is not Severity.NOTE)
    new = []
    for finding in (finding for finding in after.findings if finding.severity is not Severity.NOTE):
        known[key := after.key(finding)] -= 1
        new += [finding] * (known[key] < 0)
    return new


def shortfalls(before: State, after: State) -> Iterator[str]:
    """Each way in which less was checked."""
    now = {(target.file, target.name): target for target in after.report.targets}
    for old in before.report.targets:
        if (new := now.get((old.file, old.name))) is None:
            yield f"`{old.name}` was no longer found"
        elif _is_less_complete(old, new):
            yield f"less of `{old.name}` could be checked"
        elif old.status == "checked" and _assumed(old) != _assumed(new):
            yield f"`{old.name}` no longer ran with the same arguments and inputs"
        elif lost := {proof.quality for proof in old.proved} - {proof.quality for proof in new.proved}:
            yield f"`{min(lost)}` was no longer proved"


def _assumed(target: TargetReport) -> list[tuple[str, ...]]:
    """The file's own arguments may be what the mend changes."""
    return [given.values for given in target.given if given.what == "input" or given.source == "guess"]


def _is_less_complete(old: TargetReport, new: TargetReport) -> bool:
    def causes(target: TargetReport) -> set[str]:
        reasons = [*target.reasons, *filter(None, (remark.cause for remark in target.remarks))]
        return {str(reason.code) for reason in reasons} - _STOPPED_BY_A_FAULT

    def progress(target: TargetReport) -> tuple[int, ...]:
        run = (len(target.run.steps), target.run.validations, target.run.on_accelerator) if target.run else (0, 0, 0)
        return -_STATUSES.index(target.status), -made_up(target.stand_ins), len(target.verdicts), *run

    is_behind = any(now < then for then, now in zip(progress(old), progress(new), strict=True))
    return is_behind or (old.status == "checked" and not causes(new) <= causes(old)) or "timeout" in causes(new)


def results(state: State, kept: Keeps) -> dict[str, tuple[float, ...]]:
    found: dict[str, tuple[float, ...]] = {}
    for evidence, target in zip(state.evidence, state.report.targets, strict=True):
        for outputs in evidence.of(Outputs) if kept else ():
            sizes = (size for shape in outputs.shapes for size in shape)
            found.setdefault(f"outputs {target.file} {target.name} {outputs.model}", (*sizes, *outputs.samples))
        if kept is Keeps.LOSSES and target.run:
            losses = (step.loss for step in target.run.steps if step.loss is not None)
            found |= {f"losses {number}": (loss,) for number, loss in enumerate(losses)}
    return found


def compare(before: State, after: State, kept: Keeps) -> tuple[bool, list[str]]:
    """Whether the results agree, and of which kinds there were any to compare. A NaN is there to be mended."""
    old, new = results(before, kept), results(after, kept)
    shared = sorted(old.keys() & new.keys())
    agree = all(_agree(old[name], new[name]) for name in shared)
    return agree, list(dict.fromkeys(name.partition(" ")[0] for name in shared))


def _agree(old: Sequence[float], new: Sequence[float]) -> bool:
    pairs = ((one, other) for one, other in zip(old, new, strict=False) if math.isfinite(one))
    return len(old) == len(new) and all(
        math.isclose(*pair, rel_tol=TOLERANCE, abs_tol=TOLERANCE / 10) for pair in pairs
    )
