"""The `# torchdoctor: ignore[rule]` comments of a file, and the lines that each covers."""

import functools
import io
import re
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass

from torchdoctor.records.common import Span
from torchdoctor.source import reading

_IGNORE = re.compile(r"#\s*torchdoctor\s*:\s*ignore\b(?:\s*\[([^\[\]]*)\])?")
_NOT_CODE = {tokenize.COMMENT, tokenize.NL, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


@dataclass(frozen=True)
class Suppression:
    at: Span
    names: tuple[str, ...]
    first_line: int
    last_line: int

    def covers(self, place: Span) -> bool:
        return self.first_line <= max(place.end_line, place.line) and place.line <= self.last_line


@functools.cache
def suppressions(file: str) -> tuple[Suppression, ...]:
    text = "\n".join(reading.lines(file))
    try:
        return tuple(_scan(file, text)) if _IGNORE.search(text) else ()
    except (tokenize.TokenError, SyntaxError):  # the syntax error is reported by itself
        return ()


def _scan(file: str, text: str) -> Iterator[Suppression]:
    """A comment is for its own line, or if it stands alone for the next line of code.

    On a statement's first or last line, where formatters move comments to, it is for the whole statement.
    """
    first = latest = 0  # lines of code in the statement being read
    waiting: list[tokenize.TokenInfo] = []
    placed: list[tuple[tokenize.TokenInfo, int]] = []
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        if token.type == tokenize.COMMENT:
            if token.start[0] == latest:
                placed.append((token, latest))
            else:
                waiting.append(token)
        elif token.type == tokenize.NEWLINE:
            for comment, line in placed:
                yield from _read(file, comment, *((first, latest) if line in (first, latest) else (line, line)))
            first, placed = 0, []
        elif token.type not in _NOT_CODE:
            first, latest = first or token.start[0], token.end[0]
            placed += [(comment, token.start[0]) for comment in waiting]
            waiting = []
    for comment in waiting:
        yield from _read(file, comment, comment.start[0], comment.start[0])


def _read(file: str, comment: tokenize.TokenInfo, first_line: int, last_line: int) -> Iterator[Suppression]:
    line, offset = comment.start
    for match in _IGNORE.finditer(comment.string):
        at = Span(file, line, offset + match.start() + 1, line, offset + match.end() + 1)
        yield Suppression(at, tuple(dict.fromkeys((match[1] or "").replace(",", " ").split())), first_line, last_line)
