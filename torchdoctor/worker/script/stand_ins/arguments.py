"""Required arguments and environment variables that only name a path get one, which is then found to be missing."""

import argparse
import os
import pathlib
import re
from typing import Any

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking

FOLDER = "stand-in"
_PATH = re.compile(
    r"(\w*_)?(\w*(path|dir|root|file|folder|directory)s?|data|datadir|csv|list|corpus|input|output|out)", re.I
)
_DESCRIBED = re.compile(r"\b(path|directory|folder)\b", re.I)
_SETTINGS = re.compile(r"config|cfg|ya?ml|conf\b|\bopts?\b|hparams", re.I)
_WEIGHTS = re.compile(r"resume|checkpoint|ckpt|pretrain|load|weight|restore", re.I)
numbers: set[int] = set()  # among the script's options: some are sizes of its data
refusals: list[str] = []  # by click, which exits with no word of them


def install() -> None:
    patches.around(argparse.ArgumentParser, "parse_known_args")(_parse)
    patches.around(type(os.environ), "__getitem__")(_variable)
    patches.when_imported("click", _patch_click)


def _names_a_path(name: str, description: str = "", kind: Any = None) -> bool:
    if _SETTINGS.search(f"{name} {description}") or kind in (int, float, bool):
        return False
    return bool(_PATH.fullmatch(name) or _DESCRIBED.search(description)) or kind is pathlib.Path


def _path_for(flag: str, is_optional: bool = False) -> str | None:
    if not (request := asking.ask(flag, is_optional)):
        return None
    request.gave(f"the path `{(path := os.path.join(FOLDER, flag.strip('-$')))}`", MadeUp.NOTHING)
    return path


def _parse(real: Any, parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> Any:
    paths = [
        a for a in parser._actions if a.nargs != 0 and not a.choices and _names_a_path(a.dest, a.help or "", a.type)
    ]
    required = [action for action in paths if action.required]
    for action in required:
        action.required = False
    try:
        parsed, rest = real(parser, args, namespace)
    finally:
        for action in required:
            action.required = True
    numbers.update(value for value in vars(parsed).values() if type(value) is int)
    for action in paths:
        is_wanted = action.required or (action.default is None and not _WEIGHTS.search(action.dest))
        flag = max(action.option_strings, key=len, default=action.dest)
        is_unset = getattr(parsed, action.dest, "") is action.default
        if is_wanted and is_unset and (path := _path_for(flag, not action.required)):
            value = action.type(path) if callable(action.type) else path
            setattr(parsed, action.dest, [value] if action.nargs in ("+", "*", 1) else value)
    if any(getattr(parsed, action.dest, "") is action.default for action in required):
        return real(parser, args, namespace)  # to be refused in its own words
    return parsed, rest


def _variable(real: Any, environ: Any, name: Any) -> Any:
    try:
        return real(environ, name)
    except KeyError:
        if not (asking.is_asked_by_project() and _names_a_path(str(name)) and (path := _path_for(f"${name}"))):
            raise
    return path


def _patch_click(click: Any) -> None:
    @patches.around(click.Parameter, "process_value")
    def process_value(real: Any, parameter: Any, context: Any, value: Any) -> Any:
        try:
            return real(parameter, context, value)
        except click.MissingParameter:
            kind = pathlib.Path if isinstance(parameter.type, click.Path) else None
            is_path = _names_a_path(parameter.name, getattr(parameter, "help", None) or "", kind)
            if not (is_path and (path := _path_for(max(parameter.opts, key=len)))):
                raise
        return real(parameter, context, path)

    @patches.around(click.UsageError, "show")
    def show(real: Any, error: Any, *args: Any, **kwargs: Any) -> None:
        refusals.append(" ".join(error.format_message().split()))
        real(error, *args, **kwargs)

    @patches.around(click.Path, "convert")
    def convert(real: Any, kind: Any, value: Any, *rest: Any) -> Any:
        if kind.exists and asking.is_absent(value) and not asking.is_settings(value) and (request := asking.ask(value)):
            request.gave("taken to exist", MadeUp.NOTHING)
            return kind.coerce_path_result(value)
        return real(kind, value, *rest)
