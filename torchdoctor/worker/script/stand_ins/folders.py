"""Folders that are missing or empty: what they list, and whether a path exists."""

import ast
import functools
import glob
import os
import pathlib
import re
import traceback
from collections.abc import Iterator
from typing import Any

from torchdoctor.records.stand_ins import FILES, MANY_FILES, MadeUp
from torchdoctor.source import reading, syntax
from torchdoctor.worker import patches
from torchdoctor.worker.guards.overlay import Entry, Listing
from torchdoctor.worker.script.stand_ins import asking, choices, usage, values
from torchdoctor.worker.script.stand_ins.asking import Request
from torchdoctor.worker.script.stand_ins.text import Line
from torchdoctor.worker.tracing import sites

MOST_NESTED, MOST_WORDS = 3, 8
_ENDING = re.compile(r"(?:.*\.|)(png|jpe?g|bmp|tiff?|wav|flac|mp3|npy|npz|h5|mat)|.*\.(txt|csv|json|pkl|xml)", re.I)
_CHECKPOINT = re.compile(r"\.(pth?|ckpt|tar|safetensors)$|checkpoint|ckpt", re.I)
_WILDCARD = re.compile(r"\*+|\?|\[.*?\]")
_LISTS = {"listdir", "scandir", "glob", "iglob", "rglob", "iterdir", "walk"}
_NOT_DATA = re.compile(r"\..*|readme.*|.*\.(md|py|sh)", re.I)
_listed: set[str] = set()
_empty: set[str] = set()  # made by us, only to be written into


def install() -> None:
    patches.around(os, "listdir")(lambda real, path=".": _names(path) or real(path))
    patches.around(os, "scandir")(_scandir)
    patches.around(os, "walk")(_walk)
    patches.around(glob, "glob")(lambda real, pathname, **k: real(pathname, **k) or _matches(pathname))
    patches.around(glob, "iglob")(lambda real, pathname, **k: iter([*real(pathname, **k)] or _matches(pathname)))
    patches.around(pathlib.Path, "iterdir")(lambda real, p: iter([p / name for name in _names(p)] or real(p)))
    patches.around(pathlib.Path, "glob", "rglob")(
        lambda real, p, pattern, **k: iter([*real(p, pattern, **k)] or map(type(p), _matches(p / pattern)))
    )
    for owner, names in (os.path, ("exists", "isdir", "isfile")), (pathlib.Path, ("exists", "is_dir", "is_file")):
        for name in names:
            patches.around(owner, name)(functools.partial(_exists, name))


def make_empty(folder: str) -> None:
    _empty.add(os.path.abspath(folder))
    with asking.paused():
        os.makedirs(folder, exist_ok=True)


def is_being_made() -> bool:
    """`Path.mkdir(parents=True)` tries the innermost folder first, and expects that to fail."""
    return any(f.f_code.co_name == "mkdir" and f.f_locals.get("parents") for f, _ in traceback.walk_stack(None))


def _depth(path: Any) -> int:
    """How many of the folders above it were listed by us."""
    return sum(str(above) in _listed for above in pathlib.PurePath(os.path.abspath(path)).parents) if _listed else 0


def _is_asked_directly() -> bool:
    """pathlib lists and tests folders for ends of its own, through the same functions."""
    return asking.is_asked_by_project() and not usage.caller().f_globals.get("__name__", "").startswith("pathlib")


def _request(folder: Any, what: Any = None) -> Request | None:
    """A script looks for checkpoints in a folder that may well be empty."""
    if not (asking.is_path(folder) and _is_asked_directly()):
        return None
    with asking.paused():
        is_there = os.path.isdir(folder) and os.path.abspath(folder) not in _empty
        if is_there and what is None and not all(map(_NOT_DATA.fullmatch, os.listdir(folder))):
            return None
    what = what or folder
    request = asking.ask(what, is_optional=is_there or bool(_CHECKPOINT.search(str(what))))
    if request:
        _listed.add(os.path.abspath(folder))
    return request


@functools.cache
def _habits(file: str, line: int) -> tuple[bool, list[str]]:
    """Whether the code goes on to list what it has listed, and the endings that it mentions, the nearest first."""
    function = usage.function_at(file, line)
    calls = [(syntax.last_name(node.func), node.lineno) for node in ast.walk(function) if isinstance(node, ast.Call)]
    loops = (node for node in ast.walk(function) if isinstance(node, ast.For | ast.ListComp) and node.lineno >= line)
    nests = any(
        name in _LISTS and max(line, n.lineno - 1) < at <= (n.end_lineno or 0) for n in loops for name, at in calls
    )
    nests |= any(name in ("isdir", "is_dir") and 0 <= at - line <= 2 for name, at in calls)
    constants = (
        n.value
        for tree in (function, reading.tree_or_empty(file))
        for n in ast.walk(tree)
        if isinstance(n, ast.Constant)
    )
    found = (_ENDING.fullmatch(text) for text in constants if isinstance(text, str))
    endings = sorted(
        (f".{match[1] or match[2]}" for match in found if match), key=lambda e: not _ENDING.fullmatch(e[1:])
    )
    return nests, list(dict.fromkeys([*endings, ".png"]))[:3]


def _made_names(request: Request, are_folders: bool, ending: str | None = None) -> list[str]:
    if are_folders:
        names = [str(number) for number in range(values.classes())]
    else:
        if ending is None:
            of_images = [".png"] * (usage.caller().f_globals.get("__name__") == asking.IMAGE_FOLDER)
            ending = choices.choose(f"ending in {request.place}", *of_images, *_habits(*_place(request))[1])
        stem = choices.choose(f"names in {request.place}", "{0}", "{1}_{0}_1_1", "words", "{1}-{0}-1-1")
        stem = _with_words() if stem == "words" else stem
        names = [stem.format(number, number % 2) + ending for number in range(choices.size(FILES, 211, MANY_FILES))]
    request.gave(f"{len(names):,} {'folders' if are_folders else 'files'} like `{names[0]}`", MadeUp.SIZES)
    return names


def _with_words() -> str:
    """A script may keep only the names that hold a word, such as that of its split."""
    frame = sites.user_frame(usage.caller())
    given = (*frame.f_locals.values(), *frame.f_code.co_consts) if frame else ()
    words = (word for word in given if type(word) is str and re.fullmatch(r"[A-Za-z]{2,10}", word))
    return "_".join(("{0}", *list(dict.fromkeys(words))[:MOST_WORDS]))


def _place(request: Request) -> tuple[str, int]:
    return request.site.code.co_filename, request.site.line


def _holds_folders(request: Request, folder: Any, is_likely: bool) -> bool:
    depth = _depth(folder)
    return depth < MOST_NESTED and bool(choices.choose(f"folders in {request.place} {depth}", is_likely, not is_likely))


def _names(folder: Any) -> list[str]:
    if not (request := _request(folder)):
        return []
    is_likely = _habits(*_place(request))[0] and _depth(folder) < 2
    names = _made_names(request, _holds_folders(request, folder, is_likely))
    return [Line.of(name, request, request.name) for name in names]


def _scandir(real: Any, path: Any = ".") -> Any:
    if usage.caller().f_code.co_name == "find_classes" and (request := _request(path)):  # of torchvision's ImageFolder
        return Listing([Entry(os.fsdecode(path), name) for name in _made_names(request, are_folders=True)])
    return Listing([Entry(os.fsdecode(path), name) for name in names]) if (names := _names(path)) else real(path)


def _walk(real: Any, top: Any, *args: Any, **kwargs: Any) -> Iterator[tuple[str, list[str], list[str]]]:
    if not (request := _request(top)):
        return real(top, *args, **kwargs)
    top = os.fsdecode(top)
    if not _holds_folders(request, top, is_likely=not _depth(top)):
        return iter([(top, [], _made_names(request, are_folders=False))])
    below, files = _made_names(request, are_folders=True), _made_names(request, are_folders=False)
    return iter([(top, below, []), *((os.path.join(top, name), [], files.copy()) for name in below)])


def _matches(pattern: Any) -> list[str]:
    pattern = str(pattern)
    base = os.path.dirname(_WILDCARD.split(pattern)[0]) or "."
    if not _WILDCARD.search(pattern) or not (request := _request(base, pattern)):
        return []
    folder, leaf = os.path.split(pattern.rstrip("/"))
    above = [_WILDCARD.sub(str(n), folder) for n in range(values.classes() if _WILDCARD.search(folder) else 1)]
    is_open = leaf.endswith("*")
    are_folders = is_open and _holds_folders(request, base, pattern.endswith("/") or _habits(*_place(request))[0])
    names = _made_names(request, are_folders, None if is_open else "")
    leaves = dict.fromkeys(_filled(leaf.replace("*.*", "*"), name) for name in names)
    request.gave(
        f"{len(above) * len(leaves):,} paths like `{os.path.join(above[0], next(iter(leaves)))}`", MadeUp.SIZES
    )
    return [os.path.join(each, name) + "/" * pattern.endswith("/") for each in above for name in leaves]


def _filled(pattern: str, name: str) -> str:
    """The last star takes the name, and every other wildcard the first thing that matches it."""
    head, star, tail = pattern.rpartition("*")

    def plain(part: str) -> str:
        return _WILDCARD.sub(lambda match: match[0][1] if match[0][0] == "[" else "0", part)

    return plain(head) + name * bool(star) + plain(tail)


def _exists(test: str, real: Any, path: Any, **options: Any) -> bool:
    """The same test guards "download it" and "resume from it". So the answer is no, until no has proved fatal."""
    if (answer := real(path, **options)) or not (
        asking.is_path(path) and _is_asked_directly() and asking.is_absent(path)
    ):
        return bool(answer)
    if depth := _depth(path):
        is_file = bool(os.path.splitext(path)[1])
        return test == "exists" or ("file" in test) == is_file or ("file" in test and depth > 1)
    frame = usage.caller()
    is_demanded = _is_demanded(frame.f_code.co_filename, frame.f_lineno)
    if asking.is_settings(path) or not (request := asking.ask(path, is_optional=not is_demanded)):
        return False
    request.gave("taken to exist", MadeUp.NOTHING if is_demanded else MadeUp.SIZES)
    return True


@functools.cache
def _is_demanded(file: str, line: int) -> bool:
    match usage.statement_at(file, line):
        case ast.Assert(test=test):
            return not isinstance(test, ast.UnaryOp)
        case ast.If(test=ast.UnaryOp(op=ast.Not()), body=body):
            return usage.gives_up(body)
    return False
