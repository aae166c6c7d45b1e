"""Findings that a comment silences, and comments that silence nothing."""

import difflib
from collections.abc import Iterator, Sequence

from torchdoctor import rules
from torchdoctor.diagnosis.policy import known_names
from torchdoctor.records.baseline import IdleSuppression
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.job import DEVICES
from torchdoctor.records.report import Finding
from torchdoctor.records.structure import ModuleTree
from torchdoctor.source import anchors, comments
from torchdoctor.source.comments import Suppression

_NEED_A_BUDGET = {"memory", "over-budget", "oversized-tensor", "memory-growth"}

Use = tuple[Suppression, str]


def uses_of(finding: Finding) -> list[Use]:
    """The comments that silence it, each with the name that does."""
    covering = (comment for comment in comments.suppressions(finding.at.file) if comment.covers(finding.at))
    return [(comment, name) for comment in covering for name in comment.names if name in (finding.rule, finding.family)]


def idle(command: str, evidence: Evidence, complete: bool, used: set[Use]) -> Iterator[IdleSuppression]:
    """A comment is called idle only if this run would have raised its finding, or its name is no rule's."""
    tree = evidence.first(ModuleTree)
    classes = tree.classes if tree else ()
    known = known_names()
    for file in dict.fromkeys((evidence.target.file, *(file for file, _ in classes))):
        for comment in comments.suppressions(file):
            judged = complete and _was_run(command, evidence, classes, comment)
            for name in comment.names or ("",):
                if name not in known:
                    nearest = difflib.get_close_matches(name, known, n=1)
                    yield IdleSuppression(comment.at, name, command, False, *nearest)
                elif judged and (comment, name) not in used and _could_fire(name, known[name], command, evidence):
                    yield IdleSuppression(comment.at, name, command, True)


def _was_run(command: str, evidence: Evidence, classes: Sequence[tuple[str, str]], comment: Suppression) -> bool:
    """`check` answers for the model's classes, and `run` for the rest of the script."""
    scope, file = anchors.scope_of(comment.at), comment.at.file
    if command == "run":
        return file == evidence.target.file and not anchors.is_in_a_class(comment.at)
    return any((file, name) in classes for name in scope)


def _could_fire(name: str, family: str, command: str, evidence: Evidence) -> bool:
    wanted = evidence.options.rules
    if wanted is not None and not wanted.issuperset(r.name for r in rules.every() if name in (r.name, r.family)):
        return False  # its probe may have been skipped
    if name in _NEED_A_BUDGET:
        return name != "memory-growth" and evidence.options.budget is not None
    return family != "device" or (command == "check" and set(evidence.options.devices) == set(DEVICES))
