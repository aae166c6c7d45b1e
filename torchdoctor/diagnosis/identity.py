"""What makes a finding the same one in another run: its rule, file, scope and code, and never its line number."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from torchdoctor.records.common import Span
from torchdoctor.records.report import Finding
from torchdoctor.source import anchors, repository

Cause = tuple[str, Span]


@dataclass(frozen=True, order=True)
class Identity:
    file: str
    scope: str
    rule: str
    code: str
    occurrence: int = 1  # among findings that agree in all the rest

    def plain(self) -> "Identity":
        return replace(self, code=anchors.unformatted(self.code))

    def fingerprint(self) -> str:
        parts = repository.path_of(self.file), self.scope, self.rule, self.plain().code, str(self.occurrence)
        return hashlib.sha256("\n".join(parts).encode(errors="replace")).hexdigest()[:32]


def cause_of(finding: Finding) -> Cause:
    """Several models may share one faulty block."""
    return finding.rule, finding.at


def identify(findings: Iterable[Finding]) -> dict[Cause, Identity]:
    counts: Counter[Identity] = Counter()
    identities = {}
    for rule, at in sorted(set(map(cause_of, findings))):
        first = Identity(at.file, ".".join(anchors.scope_of(at)), rule, anchors.code_of(at))
        counts[first.plain()] += 1
        identities[rule, at] = replace(first, occurrence=counts[first.plain()])
    return identities
