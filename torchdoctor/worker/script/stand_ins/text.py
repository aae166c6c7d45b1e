"""Text in a format that is private to the project: a line splits into as many fields as the script expects."""

import ast
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from torchdoctor.records.stand_ins import Choices, MadeUp
from torchdoctor.source import syntax
from torchdoctor.worker import channel
from torchdoctor.worker.script.stand_ins import choices, usage, values
from torchdoctor.worker.script.stand_ins.asking import MadeUpFile, Request
from torchdoctor.worker.tracing import sites

MOST_WORDS = 20
_SEPARATORS = {"words": " ", "tabs": "\t", "commas": ","}


class Line(str):
    """A line, or a field of one. `origin` names the place that it was cut from."""

    request: Request
    origin: str
    row: int | None = None  # of a whole line

    @classmethod
    def of(cls, content: Any, request: Request, origin: str, row: int | None = None) -> Any:
        line = cls(content)
        line.request, line.origin, line.row = request, origin, row
        return line

    def _like(self, content: str) -> Any:
        return self.of(content, self.request, self.origin, self.row)

    def split(self, sep: Any = None, maxsplit: Any = -1) -> Any:
        if len(parts := str.split(self, sep, maxsplit)) > 1 or sep == "\n":
            return Fields(self, sep, [Line.of(part, self.request, self.origin) for part in parts])
        count = maxsplit + 1 if maxsplit > 0 else choices.size(f"fields of {self.origin}{sep!r}", values.length(), 2, 3)
        return Fields(self, sep, [field(self, sep, place) for place in range(count)])

    rsplit = split

    def __getitem__(self, key: Any) -> Any:
        return self._like(str.__getitem__(self, key) or self) if isinstance(key, slice) else str.__getitem__(self, key)

    def __int__(self) -> int:
        first = (*str.split(self), "")[0]
        return int(first) if first.isdecimal() else 1

    def __float__(self) -> float:
        return float(int(self))

    def __reduce__(self) -> Any:
        return str, ("".join(self),)


def _keeping_the_class(name: str) -> Any:
    return lambda line, *args: line._like(getattr(str, name)(line, *args))


for _name in "strip", "rstrip", "lstrip", "lower", "upper", "replace":
    setattr(Line, _name, _keeping_the_class(_name))


def field(line: Line, sep: Any, place: int, name: str = "") -> Any:
    origin = f"{line.origin}{sep!r}{place}"
    style = choices.choose(f"style of {line.origin}{sep!r}", "ids", "labels", "words", "rising", "literal")
    if known := choices.learned(f"words of {origin}"):
        content = known[values.random.integers(len(known))]
    elif values.kind_of(name) == "label" or style == "labels":
        content = values.labels()
    elif values.kind_of(name) == "text" or (style == "words" and place):
        content = values.words()
    elif style == "literal" and place == 0:
        content = tuple(values.ids(2).tolist())
    elif place == 0 and line.row is not None:
        content = _word(origin, line.row)
    else:
        content = 10 * place if style == "rising" else values.ids()
    return Line.of(content, line.request, origin)


def _word(origin: str, row: int) -> str:
    """A vocabulary begins with the special words that the script has looked for in it."""
    special = choices.learned(f"first words of {origin}", ())
    return special[row] if row < len(special) else str(row)


class Fields(list[Any]):
    def __init__(self, line: Line, sep: Any, fields: list[Line]) -> None:
        super().__init__(fields)
        self._line, self._sep = line, sep

    def __iter__(self) -> Iterator[Any]:
        if (names := usage.unpacked()) is None:
            return super().__iter__()
        return (field(self._line, self._sep, place, name) for place, name in enumerate(names))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return Fields(self._line, self._sep, super().__getitem__(key))
        name = usage.receiver()
        if values.kind_of(name) in ("label", "text") or not -len(self) <= key < len(self):
            return field(self._line, self._sep, key, name)
        return super().__getitem__(key)

    def __reduce__(self) -> Any:
        return list, (self.copy(),)


class Whole(Line):
    """All of a file."""

    def split(self, sep: Any = None, maxsplit: Any = -1) -> Any:
        return self.splitlines() if sep and not sep.strip("\r\n") else str.split(self, sep, maxsplit)

    def splitlines(self, keepends: bool = False) -> Any:
        return list(lines(self.request, "\n" * keepends))


def lines(request: Request, ending: str = "\n") -> Iterator[Line]:
    count = values.rows()
    style = choices.choose(f"lines of {request.name}", "numerals", "paragraphs", *_SEPARATORS)
    request.gave(f"{count:,} lines of numerals", MadeUp.SIZES)
    known = choices.learned(f"words of {request.name}", ())
    for row in range(count):
        content = values.words().replace(" ", _SEPARATORS[style]) if style in _SEPARATORS else _word(request.name, row)
        yield Line.of((known[row % len(known)] if known else content) + ending, request, request.name, row)
        if style == "paragraphs" and row % 5 == 4:  # as in CoNLL, where an empty line ends a sentence
            yield ending  # type: ignore[misc]


def whole(request: Request) -> Any:
    request.gave(f"{values.rows():,} lines of numerals", MadeUp.SIZES)
    return Whole.of("".join(f"{values.words()}\n" for _ in range(values.rows())), request, request.name)


class TextFile(io.TextIOBase, MadeUpFile):
    def __init__(self, request: Request) -> None:
        self.request, self.name = request, request.what
        self.seek(0)

    def seek(self, *_: Any) -> int:
        self._lines, self._is_read = lines(self.request), False
        return 0

    def readable(self) -> bool:
        return True

    def readline(self, *_: Any) -> Any:
        return "" if self._is_read else next(self._lines, "")

    def read(self, *_: Any) -> Any:
        was_read, self._is_read = self._is_read, True
        return "" if was_read else whole(self.request)


def repairs(error: BaseException) -> Iterator[Choices]:
    """A field that is looked up in one of the script's own tables takes its keys, and the other way about."""
    unlisted = re.fullmatch("'(.*)' is not in list", str(error)) if isinstance(error, ValueError) else None
    key = error.args[0] if isinstance(error, KeyError) and error.args else unlisted and unlisted[1]
    for table in _tables_in(error, key) if isinstance(key, str) else ():
        made_up = next((word for word in table if isinstance(word, Line)), None)
        if isinstance(key, Line):
            known = tuple("".join(str(word)) for word in itertools.islice(table, MOST_WORDS))
            yield ((f"words of {key.origin}", known),)
        elif made_up is not None:
            name = f"first words of {made_up.origin}"
            yield ((name, (*choices.learned(name, ()), key)),)


def _tables_in(error: BaseException, key: str) -> Iterator[Any]:
    """The dictionaries and lists that the failing statement names, and that lack the key."""
    for site in sites.raised_at(error)[:1]:
        frame = next(frame for frame in sites.frames_of(error) if frame.f_code is site.code)
        for node in ast.walk(usage.statement_at(site.code.co_filename, site.line) or ast.Pass()):
            if isinstance(node, ast.Subscript | ast.Attribute) and syntax.dotted(node.value):
                with channel.tolerating():
                    table = eval(ast.unparse(node.value), frame.f_globals, frame.f_locals)
                    yield from [table] * (isinstance(table, dict | list) and bool(table) and key not in table)
