"""When a stand-in may answer: the call has really failed, and the project made it. And the list of those that did."""

import contextlib
import functools
import os
import re
import stat
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import nn

from torchdoctor.records.stand_ins import MadeUp, StandIn, latest, made_up
from torchdoctor.source.paths import is_ours, shown
from torchdoctor.worker import channel, patches
from torchdoctor.worker.guards import network
from torchdoctor.worker.script.stand_ins import choices, usage
from torchdoctor.worker.tracing import sites

MOST_FOR_A_LINE = 4
# How a file begins that only says where the data is: a clone without Git LFS, or a download that we answered.
POINTER = b"version https://git-lfs"
_POINTER_BYTES = 400
# These only pass a path on. Any other library may be probing for a file that is meant to be absent.
_GO_BETWEENS = ("pathlib", "codecs", "subprocess", "jsonlines")
IMAGE_FOLDER = "torchvision.datasets.folder"
_SETTINGS = re.compile(
    r"\.(ya?ml|toml|ini|cfg|conf|config|py|env|gin)$|(config|params|args|opts?|setting)\w*\.json$", re.I
)
_PATH_KEYWORD = re.compile(r"f|fp|uri|url|io|name|f_?name|file\w*|path\w*|source")
_SPLIT = re.compile(r"\d+|train(ing)?|val(id(ation)?)?|test(ing)?|dev|eval", re.I)


@dataclass(frozen=True)
class Request:
    what: str
    site: sites.Site
    is_optional: bool = False  # as a rule, a script goes on without it

    @functools.cached_property
    def place(self) -> str:
        return f"{self.site.code.co_filename}:{self.site.line}"

    @functools.cached_property
    def name(self) -> str:
        """For choices. The splits of one data set share it, as do numbered files."""
        return f"{self.place} {_SPLIT.sub('', os.path.basename(self.what))}"

    def gave(self, form: str, level: MadeUp) -> None:
        network.blocked.clear()  # what fails later is not for want of this download
        key = self.site, self.what
        if key not in _given:
            kind = self.site, re.sub(r"\d+", "0", self.what)  # numbered files and folders are listed once
            if kind in _kinds or _counts[self.site] >= MOST_FOR_A_LINE:
                return
            _kinds.add(kind)
            _counts[self.site] += 1
        _given[key] = stand_in = StandIn(self.what, self.site.span, form, level)
        channel.send(stand_in)


@dataclass
class _State:
    may_answer: bool = False
    is_paused: bool = False
    only_constructors: bool = False


class MadeUpFile:
    """What `open` gave for a missing file. The reader that it is handed to says what it holds."""

    request: Request


state = _State()
missed: dict[sites.Site, Request] = {}  # the latest last
_given: dict[tuple[sites.Site, str], StandIn] = {}
_kinds: set[tuple[sites.Site, str]] = set()
_counts: Counter[sites.Site] = Counter()


def given() -> tuple[StandIn, ...]:
    return latest(_given.values())


def level() -> MadeUp:
    return made_up(_given.values())


def is_asked_by_project() -> bool:
    asker = None if state.is_paused else _asker()
    return asker is not None and (sites.is_users(asker.f_code.co_filename) or _is_for_the_project(asker))


def _asker() -> FrameType | None:
    frames = (frame for frame, _ in traceback.walk_stack(usage.caller()) if not is_ours(frame.f_code.co_filename))
    return next((frame for frame in frames if not frame.f_globals.get("__name__", "").startswith(_GO_BETWEENS)), None)


def _is_for_the_project(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__") == IMAGE_FOLDER


def _site_for(what: str) -> sites.Site | None:
    """An `ImageFolder` opens its files wherever it is iterated. The line to name is the one that made it."""
    listings = (each for each in _given if what.startswith(each[1] + os.sep)) if _is_for_the_project(_asker()) else ()
    return next((site for site, _ in listings), None) or sites.here()


def ask(what: Any, is_optional: bool = False, is_likely: bool = False) -> Request | None:
    """For something that is not there. What a script may well do without is refused, until that has proved fatal."""
    if state.is_paused or (site := _site_for(_spelt(what))) is None or (state.only_constructors and not is_building()):
        return None
    is_optional = is_optional or _has_fallback()
    request = Request(_spelt(what), site, is_optional)
    missed.pop(site, None)
    missed[site] = request
    if state.may_answer and (not is_optional or choices.choose(f"answer {request.name}", is_likely, not is_likely)):
        return request
    return None


def is_building(frame: FrameType | None = None) -> bool:
    constructors = (each for each, _ in traceback.walk_stack(frame) if each.f_code.co_name == "__init__")
    return any(isinstance(each.f_locals.get("self"), nn.Module) for each in constructors)


def _has_fallback() -> bool:
    """Further out, a handler is more likely to log every error than to stand ready for this one."""
    inner = sites.user_frame(usage.caller())
    frames = filter(None, (inner, inner and sites.user_frame(inner.f_back)))
    return any(usage.has_fallback(frame.f_code.co_filename, frame.f_lineno) for frame in frames)


def _spelt(what: Any) -> str:
    text = os.fsdecode(what) if isinstance(what, bytes | os.PathLike) else what
    text = "".join(text) if isinstance(text, str) else str(text)  # none of our own subclasses
    return shown(text) if text.startswith(os.getcwd() + os.sep) else text


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """While a library tries for the real thing."""
    before, state.is_paused = state.is_paused, True
    try:
        yield
    finally:
        state.is_paused = before


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def is_settings(path: Any) -> bool:
    return bool(_SETTINGS.search(_spelt(path)))


def is_absent(path: Any) -> bool:
    if not is_path(path):
        return False
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return True
    if not stat.S_ISREG(found.st_mode) or found.st_size > _POINTER_BYTES:
        return False
    with paused(), contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(len(POINTER)) == POINTER
    return False


def reader(owner: Any, *names: str) -> Callable[[Callable[..., Any]], None]:
    """Decorate what answers for these readers. It gets a request in place of the path or file that they are given."""

    def install(make: Callable[..., Any]) -> None:
        @patches.around(owner, *(name for name in names if hasattr(owner, name)))
        def read(real: Any, *args: Any, **kwargs: Any) -> Any:
            keyword = None if args else next(filter(_PATH_KEYWORD.fullmatch, kwargs), None)
            source = args[0] if args else kwargs.get(keyword or "")
            options = {key: value for key, value in kwargs.items() if key != keyword}
            if isinstance(source, MadeUpFile):
                return make(source.request, *args[1:], **options)
            if not (is_asked_by_project() and is_absent(source)) or is_settings(source):
                return real(*args, **kwargs)
            try:
                with paused():  # it may be a URL, or lack an ending that the reader adds
                    result = real(*args, **kwargs)
            except Exception:
                if not (request := ask(source)):
                    raise
            else:
                if result is not None or not (request := ask(source)):  # OpenCV does not raise
                    return result
            return make(request, *args[1:], **options)

    return install
