"""Try each finding's mends in turn, until none that can be verified is left."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torchdoctor import diagnosis
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.fixes import verdict
from torchdoctor.fixes.draft import Draft
from torchdoctor.fixes.verdict import Key, State
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family
from torchdoctor.records.fixes import Fix, Keeps, Mend
from torchdoctor.records.report import Finding
from torchdoctor.records.structure import ModuleTree
from torchdoctor.source import caches, folders, places, reading, rewriting, scripts
from torchdoctor.source.paths import is_library, shown
from torchdoctor.supervisor import interrupts

MAX_TRIALS = 100
MAX_HIDDEN = 8  # faults, one behind the other

# Diagnose with these drafts: the targets in these files, or with None all of them.
Gather = Callable[[tuple[tuple[str, bytes], ...], Collection[str] | None], Sequence[Evidence]]


class Refused(Exception):
    """Why a mend is not verified."""


@dataclass(frozen=True)
class Step:
    finding: Finding
    mend: Mend
    before: State
    after: State
    compared: Sequence[str]  # the kinds of result that stayed the same


class Search:
    def __init__(self, command: str, gather: Gather, policy: Policy, progress: Callable[[str], None]) -> None:
        self._command, self._gather, self._progress = command, gather, progress
        self._policy = replace(policy, update_baseline=False)
        self._trials = 0
        self.first = self.state = self._judged(Draft(), gather((), None))
        self.steps: list[Step] = []
        self.refusals: dict[Key, Fix] = {}

    def carry_out(self) -> None:
        """A mend that failed is tried again once another has passed, since that fault may have been in its way."""
        tried_at: dict[Key, int] = {}
        while not interrupts.requested.is_set():
            due = (finding for finding in self._wanted(self.state) if finding.mends)
            finding = min(due, key=lambda each: tried_at.get(self.state.key(each), -1), default=None)
            if finding is None or tried_at.get(key := self.state.key(finding)) == len(self.steps):
                break
            try:
                self.steps += self._mend(finding, self.state, self.state, 0)
                self.state = self.steps[-1].after
            except Refused as refusal:
                tried_at[key], self.refusals[key] = len(self.steps), Fix(False, str(refusal))
        self.enter(self.state)

    def enter(self, state: State) -> None:
        caches.read_as(state.draft.contents.items())

    def _wanted(self, state: State) -> Sequence[Finding]:
        self.enter(state)
        return diagnosis.diagnose(self._command, state.evidence, self._policy).findings

    def _mend(self, finding: Finding, state: State, start: State, depth: int) -> list[Step]:
        refusals, guesses = [], []
        for mend in finding.mends:
            try:
                steps = list(self._steps(finding, mend, state, start, depth))
            except Refused as refusal:
                refusals.append(f"{mend.message}, but {refusal}")
                continue
            if not mend.is_a_guess:
                return steps
            guesses.append(steps)
        if not guesses:
            raise Refused(f"tried to {refusals[0]}")
        for other in guesses[1:]:
            agree, compared = verdict.compare(guesses[0][0].after, other[0].after, Keeps.OUTPUTS)
            if not (agree and compared):
                raise Refused(f"two mends pass, and differ: {guesses[0][0].mend.message}, or {other[0].mend.message}")
        return guesses[0]

    def _steps(self, finding: Finding, mend: Mend, before: State, start: State, depth: int) -> Iterator[Step]:
        """The mend's own, and those for the faults that it brings to light."""
        after = self._try(mend, finding, before)
        if after.count(key := before.key(finding)) >= before.count(key):
            raise Refused("the finding remains")
        for new in verdict.newcomers(before, after):
            if after.draft.has_just_written(new.at):
                raise Refused(f"it brings `{new.rule}` on the same line")
        yield Step(finding, mend, before, after, self._same_results(mend, before, after))
        while blocking := [new for new in verdict.newcomers(start, after) if not _was_hidden(new, start)]:
            new = blocking[0]
            brought = Refused(f"it brings `{new.rule}` at {places.file_and_line(after.draft.at_first(new.at))}")
            if depth >= MAX_HIDDEN or not new.mends or not self._policy.selects(new.rule):
                raise brought
            try:
                steps = self._mend(new, after, start, depth + 1)
            except Refused:
                raise brought from None
            yield from steps
            after = steps[-1].after
        for shortfall in verdict.shortfalls(before, after):
            raise Refused(shortfall)

    def _same_results(self, mend: Mend, before: State, after: State) -> Sequence[str]:
        agree, compared = verdict.compare(before, after, mend.keeps)
        if agree:
            return compared
        again = self._diagnosed(before.draft, before, {evidence.target.file for evidence in before.evidence})
        if verdict.compare(before, again, mend.keeps)[0]:
            raise Refused("it changes the results, and should not")
        raise Refused("the results differ from run to run, so it cannot be shown to keep them")

    def _try(self, mend: Mend, finding: Finding, before: State) -> State:
        files = {edit.at.file for edit in mend.edits}
        projects = {folders.project_of(evidence.target.file).resolve() for evidence in before.evidence}
        for file in files:
            if is_library(file) or projects.isdisjoint(Path(file).resolve().parents):
                raise Refused(f"{shown(os.path.realpath(file))} lies outside the project")
        self._progress(f"trying to {mend.message}")
        self.enter(before)
        try:
            draft = before.draft.edited(mend.edits)
            affected = {e.target.file for e in before.evidence if e.name == finding.target or files & _files_of(e)}
            caches.read_as(draft.contents.items())
            for file in files:
                reading.parse(file)
        except (rewriting.Unwritable, reading.Unreadable):
            raise Refused("it cannot be written into the code as that is laid out") from None
        return self._diagnosed(draft, before, affected)

    def _diagnosed(self, draft: Draft, before: State, files: Collection[str]) -> State:
        self._trials += 1
        if self._trials > MAX_TRIALS:
            raise Refused(f"one command tries at most {MAX_TRIALS} mends")
        caches.read_as(draft.contents.items())
        fresh = {} if interrupts.requested.is_set() else _by_file(self._gather(tuple(draft.contents.items()), files))
        if interrupts.requested.is_set():
            raise Refused("interrupted")
        known = _by_file(before.evidence)
        return self._judged(
            draft, [e for file in known for e in (fresh.get(file, ()) if file in files else known[file])]
        )

    def _judged(self, draft: Draft, evidence: Sequence[Evidence]) -> State:
        return State(draft, evidence, diagnosis.diagnose(self._command, evidence, Policy()))


def _was_hidden(finding: Finding, start: State) -> bool:
    """A crash never counts as one: it is what a wrong mend most often brings."""
    return start.was_stopped(finding) and finding.family is not Family.CRASH


def _files_of(evidence: Evidence) -> set[str]:
    tree = evidence.first(ModuleTree)
    return {*scripts.own_files(evidence.target), *(file for file, _ in (tree.classes if tree else ()))}


def _by_file(gathered: Sequence[Evidence]) -> dict[str, list[Evidence]]:
    files: dict[str, list[Evidence]] = {}
    for evidence in gathered:
        files.setdefault(evidence.target.file, []).append(evidence)
    return files
