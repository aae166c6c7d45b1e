"""A live model as a target: its pickle, and a few lines that open it, so that the commands' own jobs can run it."""

import ast
import dataclasses
import inspect
import json
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from torchdoctor.api import packing
from torchdoctor.config import values
from torchdoctor.records import live_model
from torchdoctor.records.common import Span, UsageError
from torchdoctor.records.evidence import Evidence, Observed
from torchdoctor.records.job import Target
from torchdoctor.records.plan import Plan
from torchdoctor.records.progress import Given
from torchdoctor.source import reading
from torchdoctor.source.caches import forget_sources
from torchdoctor.source.paths import is_library, shown

Record = TypeVar("Record")


class Shipment:
    """The files last until the `with` ends."""

    def __init__(self, model: Any, inputs: Any, caller: FrameType, with_values: bool) -> None:
        if not callable(model):
            raise TypeError(f"`model` must be an nn.Module or a function that builds one, not {type(model).__name__}")
        self._model, self._with_values = _unwrapped(model), with_values
        self.specs, self._example = _split(inputs)
        values.check_spelling(None, self.specs)
        self._caller = caller.f_globals.get("__name__", ""), caller.f_code.co_filename, caller.f_lineno

    def __enter__(self) -> "Shipment":
        forget_sources()
        self._scratch = tempfile.TemporaryDirectory(prefix="torchdoctor")
        try:
            self._write(Path(self._scratch.name).resolve())
        except BaseException:
            self._scratch.cleanup()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._scratch.cleanup()

    def _write(self, folder: Path) -> None:
        caller, file, line = self._caller
        self._cells = packing.Cells(folder)
        for name, value in (live_model.MODEL, self._model), (live_model.INPUTS, self._example):
            try:
                packing.pack(value, folder / name, self._cells, caller, self._with_values)
            except (pickle.PickleError, TypeError, RuntimeError, AttributeError, ValueError) as error:
                advice = "; pass a function that builds it instead" * isinstance(value, torch.nn.Module)
                raise UsageError(f"the {name} cannot be copied to a worker: {error}{advice}") from error
        (folder / live_model.SEARCH_PATH).write_text(json.dumps([os.path.abspath(entry) for entry in sys.path]))
        self._lines = [
            *_library_imports(self._model),
            "from torchdoctor.worker.providers import live",
            f"model = live.restored({str(folder)!a})",
        ]
        if self._example is not None:
            stars = "**" if isinstance(self._example, dict) else "*"
            self._lines.append(f"model({stars}live.example({str(folder)!a}))")
        self.target = Target(str(folder / "live_model.py"), "model")
        Path(self.target.file).write_text("\n".join(self._lines) + "\n")
        self._call = Span(self._cells.file_for(file), line)
        is_class = isinstance(self._model, type)
        kind = type(self._model) if isinstance(self._model, torch.nn.Module) else self._model
        name = getattr(kind, "__name__", "")
        at = self._definition(kind) if is_class or kind is not self._model else None
        self._real = Target((at or self._call).file, name if name.isidentifier() else "model", at=at or self._call)

    def _definition(self, kind: type) -> Span | None:
        """`inspect` cannot find a class of a notebook, and its methods know where they are."""
        for method in filter(inspect.isfunction, vars(kind).values()):
            code = inspect.unwrap(method).__code__
            if is_library(file := self._cells.file_for(code.co_filename)):
                continue
            for node in ast.walk(reading.tree_or_empty(file)):
                is_it = isinstance(node, ast.ClassDef) and node.name == kind.__name__
                if is_it and node.lineno <= code.co_firstlineno <= node.end_lineno:  # type: ignore[attr-defined]
                    return Span(file, node.lineno)  # type: ignore[attr-defined]
        return None

    def evidence_of(self, evidence: Evidence) -> Evidence:
        """As if the model's own file had been the target."""
        kept = [seen for seen in evidence.observed if not _is_our_construction(seen.observation)]
        return Evidence(
            self._real, evidence.options, tuple(Observed(s.device, self._moved(s.observation)) for s in kept)
        )

    def plan_of(self, plan: Plan) -> Plan:
        given = tuple(given for given in plan.given if not _is_our_construction(given))
        moved = self._moved(replace(plan, given=given))
        return replace(moved, target=self._real.name or "", file=self._real.file, at=self._real.at)

    def _moved(self, record: Record) -> Record:
        """What happened in the stand-in file happened where the API was called."""
        stand_in, call = self.target.file, self._call
        source = "".join(reading.lines(call.file)[call.line - 1 : call.line]).strip()

        def move(leaf: Any) -> Any:
            if isinstance(leaf, Span):
                return call if leaf.file == stand_in else leaf
            return source if leaf in self._lines else leaf

        return _mapped(record, move)

    def with_cell_names(self, report: Record) -> Record:
        """The files that stood for a notebook's cells are about to go."""

        def rename(leaf: Any) -> Any:
            if isinstance(leaf, Span):
                return replace(leaf, file=rename(leaf.file))
            for file, title in self._cells.names.items():
                leaf = os.path.abspath(title) if leaf == file else leaf.replace(shown(file), title)
            return leaf

        return _mapped(report, rename) if self._cells.names else report


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a record, with each place and each string changed."""
    if type(value) in (Span, str):
        return change(value)
    if type(value) is tuple:
        return tuple(_mapped(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{f.name: _mapped(getattr(value, f.name), change) for f in dataclasses.fields(value)})
    return value


def _is_our_construction(observation: object) -> bool:
    return isinstance(observation, Given) and observation.what == "init"


def _unwrapped(model: Any) -> Any:
    """As the command does, look through `torch.compile` and the data-parallel wrappers."""
    while isinstance(model, torch.nn.Module):
        if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
            model = model.module
        elif type(model).__name__ == "OptimizedModule":
            model = next(model.children())
        else:
            break
    return model


def _split(inputs: Any) -> tuple[tuple[str, ...], tuple[Any, ...] | dict[str, Any] | None]:
    """Into text in the notation of `--input`, or else live arguments."""
    if inputs is None:
        return (), None
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    arguments = tuple(inputs) if several else (inputs,)
    if arguments and all(isinstance(argument, str) for argument in arguments):
        return arguments, None
    return (), arguments


def _library_imports(model: Any) -> list[str]:
    """Named in the stand-in file, the big ones are imported once for all the jobs."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    statements = "\n".join(sorted({f"import {type(module).__module__}" for module in modules}))
    try:
        return list(reading.heavy_imports(ast.parse(statements)))
    except SyntaxError:  # a module that was loaded under a name of its file
        return []
