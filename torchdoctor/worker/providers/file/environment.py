"""Make the worker look, to the user's file, like a place where it can be imported."""

import argparse
import importlib.machinery
import importlib.util
import re
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torchdoctor.records.job import Target
from torchdoctor.records.progress import Given
from torchdoctor.source import notebooks
from torchdoctor.source.folders import project_of
from torchdoctor.worker import channel, patches
from torchdoctor.worker.providers.guess import vocabulary


def prepare(target: Target) -> None:
    folders = _packages(Path(target.file))
    root = folders[0].parent if folders else Path(target.file).parent
    # Inside a package, a sibling such as `types.py` must not shadow a real module, so it comes last.
    # A project inside the working folder means its own `utils`, and not the outer one.
    between = [folder for folder in root.parents if Path.cwd() in folder.parents]
    sys.path[:0] = [str(folder) for folder in (root, *between, Path.cwd())]
    project = project_of(target.file)
    above = [folder for folder in Path(target.file).parents if folder.is_relative_to(project)]
    sys.path += [str(folder) for folder in (*above, project / "src", root.parent, project.parent)]
    sys.argv = [target.file]
    patches.replace(
        argparse.ArgumentParser, parse_known_args=_defaults, parse_args=lambda *a, **k: _defaults(*a, **k)[0]
    )


def fresh_module(target: Target) -> ModuleType:
    """An empty module, registered as dataclasses and pickle expect, in packages whose `__init__` is not run."""
    file = Path(target.file)
    folders, name = _packages(file) or [file.parent], ""
    for folder in folders:
        name = f"{name}.{_identifier(folder.name)}".lstrip(".")
        if not (folder / "__init__.py").exists():
            name = f"_{name}_folder"  # only relative imports may see it
        if name not in sys.modules:
            sys.modules[name] = _package(name, folder)
    if file.stem != "__init__":
        name = f"{name}.{_identifier(file.stem)}"
    locations = [str(file.parent)] if file.stem == "__init__" else None
    loader = importlib.machinery.SourceFileLoader(name, target.file)
    spec = importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=locations)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    return module


def _packages(file: Path) -> list[Path]:
    """The packages that a file is in, outermost first. A notebook runs from its own folder, and is in none."""
    folders: list[Path] = []
    for folder in () if notebooks.is_notebook(file.name) else file.parents:
        if not (folder / "__init__.py").exists():
            break
        folders.insert(0, folder)
    return folders


def _package(name: str, folder: Path) -> ModuleType:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    package, initialiser = importlib.util.module_from_spec(spec), folder / "__init__.py"
    package.__file__ = str(initialiser)

    def on_demand(attribute: str) -> Any:
        """`__init__.py` often imports the whole project: run it only for a name that is no submodule."""
        is_submodule = (folder / f"{attribute}.py").exists() or (folder / attribute).is_dir()
        if is_submodule or not initialiser.exists() or (attribute.startswith("__") and attribute != "__version__"):
            raise AttributeError(attribute)
        del package.__getattr__
        importlib.machinery.SourceFileLoader(name, str(initialiser)).exec_module(package)
        return getattr(package, attribute)

    package.__getattr__ = on_demand  # type: ignore[method-assign]
    return package


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name)


unset_options: set[str] = set()  # those with no default, which a real command line may always give
_parse = argparse.ArgumentParser.parse_known_args


def _defaults(parser: argparse.ArgumentParser, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
    """Parse as if with no flags, guessing those that are required."""
    guesses = {}
    for group in parser._mutually_exclusive_groups:
        group.required = False
    for action in parser._actions:
        if action.required and not args:
            action.required, guesses[action.dest] = False, _guess(action)
    parsed, rest = _parse(parser, args or [], namespace)
    vars(parsed).update(guesses)
    unset_options.update(name for name, value in vars(parsed).items() if value is None)
    if numbers := tuple(f"{name}={value!r}" for name, value in guesses.items() if isinstance(value, int | float)):
        channel.send(Given("variables", numbers, "guess"))
    return parsed, rest


def _guess(action: argparse.Action) -> Any:
    if action.choices:
        value = next(iter(action.choices))
    elif action.type in (int, float):
        value = action.type(vocabulary.number_for(action.dest, vocabulary.SCALES[0]))
    else:
        value = action.dest
    return [value] if action.nargs in ("+", "*") else value
