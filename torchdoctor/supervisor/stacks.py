"""Read the stack that faulthandler wrote for a worker that crashed or hung."""

import re
from pathlib import Path

from torchdoctor.records import wire
from torchdoctor.records.common import Span
from torchdoctor.records.job import Target
from torchdoctor.source.paths import is_library, is_ours

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in ', re.MULTILINE)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})")


def _frames(folder: str) -> list[Span]:
    """Innermost first."""
    stack = Path(folder, wire.STACK)
    found = _FRAME.findall(stack.read_text("latin-1") if stack.exists() else "")
    return [Span(_ESCAPE.sub(lambda match: chr(int(match[1][1:], 16)), file), int(line)) for file, line in found]


def innermost_user_frame(folder: str, target: Target) -> Span | None:
    return next((frame for frame in _frames(folder) if frame.file == target.file or not is_library(frame.file)), None)


def is_in_torch(folder: str) -> bool:
    """Every call into torch passes through a mode of ours."""
    return any(is_ours(frame.file) or "torch" in Path(frame.file).parts for frame in _frames(folder)[:1])
