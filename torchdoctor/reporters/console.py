"""Rich, set up so that the user's text stays text."""

import io
import re
import sys
from collections.abc import Sequence
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

# Controls, lone surrogates, the marks that reorder a line, and the two characters that XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_BARS = "▁▂▃▄▅▆▇█"
_INDENT = "    "
MIN_ROOM = 24


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with status 1, which here means findings


def console_for(stream: TextIO) -> Console:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="replace")  # a Windows pipe cannot encode every character
    # FORCE_COLOR is for what is printed, not for a report's file.
    forced = None if stream in (sys.stdout, sys.stderr) else False
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False, "soft_wrap": True}
    # In a notebook Rich would display each line itself, and leave the stream empty.
    return _Console(file=stream, force_terminal=forced, force_jupyter=False, **plain)


def printable(raw: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), raw)


def text(*parts: str | tuple[str, str]) -> Text:
    """One line, from strings and (string, style) pairs."""
    pairs = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(raw), style) for raw, style in pairs))


def sparkline(values: Sequence[float], width: int = 20) -> str:
    """Scaled from zero, so that a flat series looks flat."""
    shown = [values[index * len(values) // width] for index in range(width)] if len(values) > width else values
    top = max(shown, default=0) or 1
    return "".join(_BARS[round(value / top * (len(_BARS) - 1))] for value in shown)


def print_hanging(console: Console, lead: Text, body: Text) -> None:
    """On a terminal, wrap the body under itself. Elsewhere a line stays whole, for grep."""
    if console.is_terminal and console.width - lead.cell_len < MIN_ROOM and lead.cell_len > len(_INDENT):
        if lead.plain.strip():  # too narrow for two columns: the body goes beneath
            console.print(lead[: len(lead.plain.rstrip())])
        lead = Text(_INDENT)
    rows = list(body.wrap(console, max(console.width - lead.cell_len, 1))) if console.is_terminal else [body]
    for number, row in enumerate(rows):
        row.rstrip()
        console.print(Text(" " * lead.cell_len) if number else lead, row, sep="")


def changed_row(row: str) -> Text:
    """One of a patch."""
    return text((row.expandtabs(4), {"+": "green", "-": "red", "@": "cyan"}.get(row[:1], "")))


def print_patch(patch: bytes, stream: TextIO) -> None:
    """Byte for byte, unless a person reads it."""
    if stream.isatty():
        for row in patch.decode(errors="replace").replace("\r\n", "\n").split("\n")[:-1]:
            console_for(stream).print(changed_row(row))
    else:
        stream.buffer.write(patch)
