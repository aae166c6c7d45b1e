"""The user's files with edits made in memory. Every character knows where it came from, so edits can pile up."""

import bisect
import difflib
import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from torchdoctor.records.common import Span
from torchdoctor.records.fixes import Edit
from torchdoctor.source import reading, rewriting


@dataclass(frozen=True)
class _Text:
    text: str

    @functools.cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(len(row) + 1 for row in self.text.split("\n"))]

    def range(self, at: Span) -> tuple[int, int]:
        start, end = ((at.line, at.column), (at.end_line or at.line, at.end_column or at.column))
        return self._offset(*start), self._offset(*end)

    def _offset(self, line: int, column: int) -> int:
        return min(self._starts[min(line, len(self._starts)) - 1] + max(column - 1, 0), len(self.text))

    def span(self, file: str, start: int, end: int) -> Span:
        first, last = (bisect.bisect_right(self._starts, offset) for offset in (start, end))
        return Span(file, first, start - self._starts[first - 1] + 1, last, end - self._starts[last - 1] + 1)


@dataclass(frozen=True)
class _File:
    name: str
    original: _Text
    now: _Text
    origins: Sequence[int]  # each character's offset in the original, or minus the number of the step that wrote it
    cuts: tuple[tuple[int, int], ...] = ()  # an offset in the original, and the step that removed text there

    def edited(self, edits: Iterable[Edit], step: int) -> "_File":
        text, origins, cuts = self.now.text, list(self.origins), self.cuts
        for edit in sorted(edits, key=lambda edit: edit.at, reverse=True):  # insertions at one place keep their order
            start, end = self.now.range(edit.at)
            cuts += tuple((origin, step) for origin in origins[start:end][:1] if origin >= 0)
            text, origins[start:end] = text[:start] + edit.text + text[end:], [-step] * len(edit.text)
        return _File(self.name, self.original, _Text(text), origins, cuts)

    def first_kept(self, offset: int) -> int:
        kept = (self.origins[index] for index in range(offset, len(self.origins)) if self.origins[index] >= 0)
        return next(kept, len(self.original.text))

    def edits(self) -> Iterator[tuple[int, Edit]]:
        """Of the original. Where two steps touch, the first has the edit."""
        start, written = 0, 0
        for index, origin in enumerate([*self.origins, len(self.original.text)]):
            if origin < 0:
                written += 1
                continue
            if written or origin > start:
                steps = [-each for each in self.origins[index - written : index]]
                steps += [step for offset, step in self.cuts if start <= offset < origin]
                at = self.original.span(self.name, start, origin)
                yield min(steps or [self.cuts[-1][1]]), Edit(at, self.now.text[index - written : index])
            start, written = origin + 1, 0


@dataclass(frozen=True)
class Draft:
    steps: int = 0
    files: dict[str, _File] = field(default_factory=dict)  # by real path
    contents: dict[str, bytes] = field(default_factory=dict)

    def edited(self, edits: Iterable[Edit]) -> "Draft":
        """One step more. It raises `rewriting.Unwritable`."""
        by_file, files, contents = defaultdict(list), dict(self.files), dict(self.contents)
        for edit in edits:
            by_file[os.path.realpath(edit.at.file)].append(edit)
        for path, own in by_file.items():
            text = _Text(reading.read(name := own[0].at.file))
            file = files.get(path) or _File(name, text, text, range(len(text.text)))
            files[path] = file = file.edited(own, self.steps + 1)
            contents[path] = rewriting.with_edits(name, [edit for _, edit in file.edits()], file.now.text)
        return Draft(self.steps + 1, files, contents)

    def edits_of(self, step: int) -> tuple[Edit, ...]:
        return tuple(edit for file in self.files.values() for owner, edit in file.edits() if owner == step)

    def at_first(self, at: Span) -> Span:
        """Where a place in this draft lies in the original."""
        if not (file := self.files.get(os.path.realpath(at.file))):
            return at
        return replace(file.original.span(at.file, *map(file.first_kept, file.now.range(at))), file=at.file)

    def has_just_written(self, at: Span) -> bool:
        """Whether the last step wrote any code there."""
        file = self.files.get(os.path.realpath(at.file))
        indices = range(*file.now.range(at)) if file else ()
        return any(file and file.origins[i] == -self.steps and not file.now.text[i].isspace() for i in indices)

    def changes_since(self, earlier: "Draft") -> tuple[str, ...]:
        rows: list[str] = []
        for path, file in self.files.items():
            before = earlier.files[path].now if path in earlier.files else file.original
            hunks = list(difflib.unified_diff(before.text.split("\n"), file.now.text.split("\n"), n=0, lineterm=""))
            rows += (row for row in hunks[2:] if not row.startswith("@@"))
        return tuple(rows)
