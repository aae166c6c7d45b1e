"""A `# torchdoctor: ignore[...]` comment silences nothing.

## Why it matters
A comment that has outlived its fault would hide the next one on that line, and one with a misspelt rule never worked.
It is only a note, and is given only where the run could have raised the finding: the target was wholly checked, and
the comment lies in code that the command ran.

## Example
    return self.head(features)  # torchdoctor: ignore[gradient-cut]

## Instead
    return self.head(features)
"""

from collections import defaultdict
from collections.abc import Iterator

from torchdoctor.records.baseline import IdleSuppression
from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.units import listing
from torchdoctor.rules import rule


@rule(Family.SUPPRESSION)
def unused_suppression(evidence: Evidence) -> Iterator[Fault]:
    by_comment: dict[Span, list[IdleSuppression]] = defaultdict(list)
    for idle in evidence.of(IdleSuppression):
        by_comment[idle.at].append(idle)
    for at, names in by_comment.items():
        message, help = _words(names)
        yield Fault(message, at, help, label="silences nothing", severity=Severity.NOTE)


def _words(names: list[IdleSuppression]) -> tuple[str, str]:
    unknown = next((idle for idle in names if not idle.known), None)
    if unknown is None:
        message = f"the suppression of {listing([idle.name for idle in names])} no longer applies"
        other = "run" if names[0].command == "check" else "check"
        return message, f"remove it, unless `torchdoctor {other}` or other inputs need it"
    if not unknown.name:
        return "this suppression names no rule", "write it like `# torchdoctor: ignore[gradient-cut]`"
    advice = f"did you mean `{unknown.nearest}`?" if unknown.nearest else "`torchdoctor explain` lists the rules"
    return f"this suppression names `{unknown.name}`, which is no rule", advice
