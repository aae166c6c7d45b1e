"""Import the user's other files with the same care as the one being checked.

Their statements run one by one. One that trains, saves or downloads is left out, and one that fails, most often for
want of a package, matters only if the model then needs what it would have defined.
"""

import __future__

import ast
import importlib.machinery
from types import ModuleType
from typing import Any

from torchdoctor.records.common import Span
from torchdoctor.records.reasons import Reason, Unchecked
from torchdoctor.source import effects, reading, syntax
from torchdoctor.source.paths import is_library
from torchdoctor.worker import channel, patches

# For each file, why each of its names is missing. `*` stands for those that a failed `import *` would have bound.
_missing: dict[str, dict[str, BaseException]] = {}


def skipped(file: str, statement: ast.stmt, hazard: str) -> Unchecked:
    """For when a statement that `check` does not run is needed."""
    return Unchecked(Reason("skipped-statement", detail=hazard, at=Span(file, statement.lineno)))


def execute(statement: ast.stmt, file: str, namespace: dict[str, Any]) -> None:
    # Annotations stay unevaluated: they often name what has not been imported.
    flags = __future__.annotations.compiler_flag
    exec(compile(ast.Module([statement], []), file, "exec", flags, dont_inherit=True), namespace)


def install() -> None:
    @patches.around(importlib.machinery.SourceFileLoader, "exec_module")
    def exec_module(real: Any, loader: Any, module: ModuleType) -> Any:
        return real(loader, module) if is_library(loader.path) else _run_tolerantly(loader.path, module)


def why_missing(error: BaseException) -> BaseException | None:
    """The failure behind a NameError in one of these files."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        entry = entry.tb_next
    if not isinstance(error, NameError) or entry is None:
        return None
    file, name = entry.tb_frame.f_code.co_filename, error.name or ""
    takes_all = "*" in syntax.bound_names(reading.tree_or_empty(file))
    sources = [_missing.get(file, {}), *(_missing.values() if takes_all else ())]
    return next((missing[key] for key in (name, "*") for missing in sources if key in missing), None)


def _run_tolerantly(file: str, module: ModuleType) -> None:
    try:
        tree = reading.parse(file)
    except reading.Unreadable as error:
        raise ImportError(str(error)) from None
    hazards, missing = effects.Hazards(tree), _missing.setdefault(file, {})
    for statement in (part for whole in tree.body for part in syntax.single_imports(whole)):
        try:
            if not isinstance(statement, syntax.DEFINITIONS) and (hazard := hazards.of(statement)):
                raise skipped(file, statement, hazard)
            execute(statement, file, vars(module))
        except (Exception, SystemExit) as error:
            channel.debug(error)
            missing.update(dict.fromkeys(syntax.bound_names(statement), why_missing(error) or error))

    def explain_absence(name: str) -> Any:
        raise missing[name] if name in missing else AttributeError(f"module {module.__name__!r} has no {name!r}")

    if missing:
        vars(module).setdefault("__getattr__", explain_absence)
