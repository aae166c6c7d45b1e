"""Read the stack that faulthandler wrote for a worker that crashed or hung."""

import re
from pathlib import Path

from torchdoctor.records import wire
from torchdoctor.records.common import Span
from torchdoctor.records.job import Target
from torchdoctor.source.paths import is_library

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def innermost_user_frame(folder: str, target: Target) -> Span | None:
    stack = Path(folder, wire.STACK)
    for escaped, line in _FRAME.findall(stack.read_text("latin-1") if stack.exists() else ""):
        file = _ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), escaped)
        if file == target.file or not is_library(file):
            return Span(file, int(line))
    return None
