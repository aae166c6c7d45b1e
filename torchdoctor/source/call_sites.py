"""What the rest of a project passes to a class, read without running it."""

import ast
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torchdoctor.source import folders, reading, settings_files, syntax

MAX_FILES, MAX_SCRIPTS = 300, 10
_UNKNOWN: Any = object()
_SETTINGS_CLASS = re.compile("config|args|params|settings", re.I)
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}
Arguments = dict[int | str, Any]  # by position or keyword; only those that are literals, or lead back to one


class Project:
    """The files nearest to one, nearest first."""

    def __init__(self, file: str) -> None:
        self._file = file

    @functools.cached_property
    def texts(self) -> dict[str, str]:
        found = itertools.islice(folders.source_files(str(folders.project_of(self._file))), 20 * MAX_FILES)
        by_depth = sorted({self._file, *found}, key=lambda other: (len(Path(other).parts), other))
        nearest = sorted(by_depth, key=lambda other: -_shared_folders(self._file, other))
        return {file: "\n".join(reading.lines(file)) for file in nearest[:MAX_FILES]}

    def callers(self, name: str) -> list[str]:
        """Other files that import this one and mention the name."""
        mentioning = (file for file, text in self.texts.items() if file != self._file and name in text)
        return [file for file in mentioning if imports_from(reading.tree_or_empty(file), name, self._file)]

    def arguments_for(self, name: str) -> Arguments:
        for file in self._file, *self.callers(name):
            tree = reading.tree_or_empty(file)
            for node in ast.walk(tree):
                if isinstance(node, ast.Call) and syntax.last_name(node.func) == name:
                    plain = itertools.takewhile(lambda argument: not isinstance(argument, ast.Starred), node.args)
                    given: list[tuple[Any, ast.expr]] = [*enumerate(plain), *((k.arg, k.value) for k in node.keywords)]
                    values = {key: _value(value, tree) for key, value in given if key is not None}
                    if known := {key: value for key, value in values.items() if value is not _UNKNOWN}:
                        return known
        return {}

    def settings_for(self, name: str) -> dict[str, Any]:
        """From settings files, and the constants and defaults of this file and of those that use the name."""
        found, for_the_name = settings_files.values_for(name, self._file)
        for file in [self._file, *self.callers(name)][::-1]:
            tree = reading.tree_or_empty(file)
            found |= {key: value for key, value in _class_defaults(tree) if value}  # 0 often means "set later"
            found.update(_constants(tree))
            found.update(_argparse_defaults(tree))
        return found | for_the_name

    def command_line_defaults(self) -> dict[str, Any]:
        """Of every script, the nearest prevailing: a model that is picked by name has no caller to be found."""
        scripts = [file for file, text in self.texts.items() if "add_argument" in text][:MAX_SCRIPTS]
        return {key: value for file in scripts[::-1] for key, value in _argparse_defaults(reading.tree_or_empty(file))}


def _shared_folders(first: str, second: str) -> int:
    pairs = zip(first.replace("\\", "/").split("/")[:-1], second.replace("\\", "/").split("/"), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def imports_from(tree: ast.Module, name: str, file: str) -> bool:
    """Whether the name, in this code, is likely to be that file's: the code imports the file or its package."""
    modules = Path(file).stem, Path(file).parent.name
    if any(isinstance(node, ast.ClassDef) and node.name == name for node in tree.body):
        return False
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom))
    dotted = (text for node in statements for text in (getattr(node, "module", None), *(a.name for a in node.names)))
    return any(text and not set(text.split(".")).isdisjoint(modules) for text in dotted)


def _argparse_defaults(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and syntax.last_name(call.func) == "add_argument" and call.args:
            options = {keyword.arg: _literal(keyword.value) for keyword in call.keywords}
            flag = options.get("dest") or max((str(_literal(argument)) for argument in call.args), key=len)
            default = options.get("default", {"store_true": False, "store_false": True}.get(options.get("action", "")))
            if default is not None and default is not _UNKNOWN:
                yield str(flag).lstrip("-").replace("-", "_"), default


def _constants(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    """`HIDDEN_SIZE = 128` is what `hidden_size` is given. 0 often means "set later"."""
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name | ast.Tuple):
            names, value = getattr(target, "elts", None), _literal(node.value)
            pairs = zip(names, value, strict=False) if names and type(value) is tuple else [(target, value)]
            yield from ((syntax.last_name(n).lower(), v) for n, v in pairs if type(v) in (int, float) and v)


def _class_defaults(tree: ast.Module) -> Iterator[tuple[str, Any]]:
    for kind in tree.body:
        for node in ast.walk(kind) if isinstance(kind, ast.ClassDef) and _SETTINGS_CLASS.search(kind.name) else ():
            if isinstance(node, ast.Assign) and (value := _literal(node.value)) is not _UNKNOWN:
                yield syntax.last_name(node.targets[0]), value
            elif isinstance(node, ast.AnnAssign) and node.value and (value := _literal(node.value)) is not _UNKNOWN:
                yield syntax.last_name(node.target), value


def _literal(node: ast.expr) -> Any:
    """Sizes are often written as a sum or a product, such as `24 * 7`."""
    try:
        if isinstance(node, ast.BinOp) and (operate := _ARITHMETIC.get(type(node.op))):
            sides = _literal(node.left), _literal(node.right)
            return operate(*sides) if all(isinstance(side, int | float) for side in sides) else _UNKNOWN
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError, ArithmeticError):
        return _UNKNOWN


def _value(node: ast.expr, tree: ast.Module, depth: int = 3) -> Any:
    """A literal, a variable that is assigned one, or an argparse default."""
    if isinstance(node, ast.Attribute):
        return dict(_argparse_defaults(tree)).get(node.attr, _UNKNOWN)
    if isinstance(node, ast.Name) and depth:
        assigned = (
            n.value for n in ast.walk(tree) if isinstance(n, ast.Assign) and syntax.dotted(n.targets[0]) == node.id
        )
        return next((_value(value, tree, depth - 1) for value in assigned), _UNKNOWN)
    return _literal(node)
