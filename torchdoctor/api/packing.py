"""Pickle a live model or its inputs for a worker, and change neither."""

import contextlib
import copyreg
import linecache
import marshal
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, BinaryIO

import cloudpickle
import torch
from torch.nn.utils import parametrize

from torchdoctor.records import live_model
from torchdoctor.records.units import GIB, MIB
from torchdoctor.source.paths import is_library

ALWAYS_SENT = MIB  # lengths, masks and indices steer the code
MAX_VALUES = 2 * GIB  # a worker would not hold more


class Cells:
    """Code that has no file, as in a notebook, gets one: a worker reads source from files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, str] = {}
        self.names: dict[str, str] = {}  # what to call each of these files

    def file_for(self, name: str) -> str:
        if os.path.isfile(name) or name.startswith("<frozen "):
            return os.path.abspath(name) if os.path.isfile(name) else name
        if name not in self._files:
            file = self._files[name] = str(self._folder / f"cell_{len(self._files) + 1}_.py")
            Path(file).write_text("".join(linecache.getlines(name)), encoding="utf-8", errors="replace")
            self.names[file] = _title_of(name)
        return self._files[name]


def _title_of(name: str) -> str:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    label = shell.compile.format_code_name(name) if shell and hasattr(shell.compile, "format_code_name") else None
    return " ".join(label) if label else re.sub(r"-[0-9a-f]+>$", ">", os.path.basename(name))


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: BinaryIO, cells: Cells) -> None:
        super().__init__(file)
        self._cells = cells
        self.tensors: dict[int, torch.Tensor] = {}

    def persistent_id(self, value: Any) -> live_model.Slot | None:
        if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout != torch.strided:
            return None
        if value.is_nested or value.is_quantized:
            return None
        self.tensors[id(value)] = value
        # What an earlier forward left behind would otherwise arrive as a weight that nobody trains.
        trains = value.requires_grad and value.is_leaf
        is_parameter = isinstance(value, torch.nn.Parameter)
        return live_model.Slot(id(value), tuple(value.shape), value.dtype, is_parameter, trains, vars(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop its file's name
            return marshal.loads, (marshal.dumps(_in_file(value, self._cells.file_for(value.co_filename))),)
        if isinstance(value, torch.nn.Module) and parametrize.is_parametrized(value):  # refuses to be pickled
            return copyreg.__newobj__, (type(value),), dict(vars(value))  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _in_file(code: CodeType, file: str) -> CodeType:
    constants = tuple(_in_file(inner, file) if isinstance(inner, CodeType) else inner for inner in code.co_consts)
    return code.replace(co_filename=file, co_consts=constants)


def pack(value: Any, path: Path, cells: Cells, caller: str, with_values: bool) -> None:
    with path.open("wb") as file, _by_value(caller):
        pickler = _Pickler(file, cells)
        pickler.dump(value)
    tensors = {number: tensor for number, tensor in pickler.tensors.items() if not tensor.is_meta}
    if not with_values or sum(tensor.nbytes for tensor in tensors.values()) > MAX_VALUES:
        tensors = {number: tensor for number, tensor in tensors.items() if tensor.nbytes <= ALWAYS_SENT}
    torch.save({number: _alone(tensor) for number, tensor in tensors.items()}, f"{path}{live_model.VALUES}")


def _alone(tensor: torch.Tensor) -> torch.Tensor:
    """A slice would take its whole data set along."""
    is_slice = tensor.untyped_storage().nbytes() > tensor.nbytes
    return tensor.detach().to("cpu", copy=is_slice)


@contextlib.contextmanager
def _by_value(caller: str) -> Iterator[None]:
    """A worker must not import the caller, which would call us again, and cannot import what is not on the path."""
    registered = cloudpickle.list_registry_pickle_by_value()
    modules = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name and name not in registered
        if name == caller or _is_out_of_reach(module)
    ]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_out_of_reach(module: ModuleType) -> bool:
    """Loaded from its path, as pytest's importlib mode does. An installed package has a finder of its own."""
    file = vars(module).get("__file__")
    if not isinstance(file, str) or not file.endswith(".py") or is_library(file):
        return False
    top = module.__name__.partition(".")[0]
    finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
    return not any(finder.find_spec(top, None) for finder in finders)
