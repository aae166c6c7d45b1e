"""Places in the user's code. They are cheap to take, and turned into lines and columns only when reported."""

import functools
import itertools
import os
import sys
import traceback
from types import CodeType, FrameType
from typing import NamedTuple

from torchdoctor.records.common import Span
from torchdoctor.source import reading
from torchdoctor.source.paths import is_library, is_ours

_adopted: list[str] = []


class Site(NamedTuple):
    code: CodeType
    offset: int
    line: int

    @property
    def span(self) -> Span:
        return _span(self.code.co_filename, self)


@functools.lru_cache(maxsize=4096)
def _span(file: str, site: Site) -> Span:  # `file` is part of the key, as code objects compare equal across files
    if sys.version_info < (3, 11):
        return Span(file, site.line)
    line, end_line, column, end_column = next(itertools.islice(site.code.co_positions(), site.offset // 2, None))
    return reading.span(file, line or site.line, column, end_line, end_column)


def span_of(site: Site | None) -> Span | None:
    return site.span if site else None


def adopt(file: str) -> None:
    """Count an installed file as the user's, with its folder, because they asked for it by name."""
    if is_library(file) and f"{os.sep}torch{os.sep}" not in file:
        _adopted.append(os.path.dirname(file) + os.sep)
        is_users.cache_clear()


@functools.cache
def is_users(file: str) -> bool:
    return not is_library(file) or file.startswith(tuple(_adopted))


def site_of(frame: FrameType) -> Site:
    return Site(frame.f_code, frame.f_lasti, frame.f_lineno)


def user_frame(frame: FrameType | None) -> FrameType | None:
    while frame is not None and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def here() -> Site | None:
    """The innermost line of the user's code that is running."""
    frame = user_frame(sys._getframe(1))
    return site_of(frame) if frame else None


def raised_at(error: BaseException) -> list[Site]:
    """The user's frames in a traceback, innermost first."""
    sites, entry = [], error.__traceback__
    while entry:
        if is_users(entry.tb_frame.f_code.co_filename):
            sites.append(Site(entry.tb_frame.f_code, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    return sites[::-1]


def frames_of(error: BaseException) -> list[FrameType]:
    """Every frame in a traceback but ours, innermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__) if not is_ours(frame.f_code.co_filename)][::-1]
