"""The contents of a file that may hold anything. Each part becomes what it is used as."""

import importlib
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker.script.stand_ins import choices, tables, usage, values
from torchdoctor.worker.script.stand_ins.asking import Request
from torchdoctor.worker.script.stand_ins.text import Line

MOST_SHOWN = 6
ITEM = "[]"
_OF_SPARSE = {"tocsr", "tocsc", "tocoo", "tolil", "todense", "toarray", "nonzero", "multiply"}
_OF_TABLES = {"iloc", "loc", "columns", "iterrows", "itertuples", "groupby", "dropna", "reset_index", "to_numpy"}
_OF_TEXT = set(dir(str)) - {"count", "index", "title", "format", "center"}
_IN_PLACE = {"append", "extend", "sort", "update", "close", "add", "remove", "insert", "reverse"}


@dataclass
class _Source:
    """What the parts of one file share."""

    request: Request
    forms: dict[str, str] = field(default_factory=dict)
    level: MadeUp = MadeUp.SIZES

    def shows(self, path: tuple[str, ...], form: str, level: MadeUp) -> None:
        if (where := "".join(path)) not in self.forms:
            self.forms[where], self.level = f"{where.lstrip('.')} {form}".strip(), max(self.level, level)
            self.request.gave(", ".join(list(self.forms.values())[:MOST_SHOWN]), self.level)


_sources: dict[Request, _Source] = {}


class Unknown:
    """`_path` leads to it from the top of the file: `.key`, `#0` for a fixed place, `[]` for one of many alike."""

    def __init__(self, source: _Source, path: tuple[str, ...] = (), row: int = 0) -> None:
        self._source, self._path, self._row = source, path, row
        self._parts: dict[Any, Any] = {}
        self._array: Any = None
        self._length: int | None = None

    @staticmethod
    def of(request: Request, row: int | None = None, holds_tensors: bool = False) -> Any:
        if request not in _sources:
            _sources[request] = _Source(request)
            request.gave("contents that take their form from how they are used", MadeUp.SIZES)
        return (_Tensors if holds_tensors else Unknown)(_sources[request], () if row is None else (ITEM,), row or 0)

    def stands_for(self, form: str) -> None:
        self._source.request.gave(form, MadeUp.VALUES)

    @property
    def _name(self) -> str:
        return f"{self._source.request.name} {''.join(self._path)}"

    def _part(self, step: str, key: Any, name: str = "", first: str | None = None) -> Any:
        if key not in self._parts:
            row = key if step == ITEM and isinstance(key, int) and ITEM not in self._path else self._row
            self._parts[key] = type(self)(self._source, (*self._path, step), row)._settled(name, first)
        return self._parts[key]

    def _settled(self, name: str, first: str | None) -> Any:
        """Within a row, a name tells what a value is. Elsewhere it may as well be that of a whole column."""
        named, depth = values.kind_of(name), self._path.count(ITEM)
        is_plural = name.endswith("s") and name != "class" and named in (None, "label", "box", "text", "path")
        is_single = depth and not is_plural
        if self._path[-1] == ITEM:
            named = values.kind_of(self._path[-2][1:]) if len(self._path) > 1 else None
            named = named if named in ("label", "box", "text", "path") else "id" if depth > 1 else None
        first = first or (named if named != "image" and (is_single or named == "count") else None) or "open"
        kind = choices.choose(
            f"kind of {self._name}", first, "open", "array", "text", "label", "tokens", "id", "number"
        )
        if kind in ("open", "array"):
            return self if kind == "open" else self._as_array()
        self._source.shows(self._path, kind, MadeUp.AXES if self._path[-1] == ITEM else MadeUp.SIZES)
        value = values.cell(kind, self._row)
        return Line.of(value, self._source.request, self._name) if isinstance(value, str) else value

    def _as_array(self, first: str | None = None) -> Any:
        is_in_a_row, name = ITEM in self._path, "".join(self._path[-1:])[1:]
        if self._array is None and is_in_a_row and name.endswith("s") and values.kind_of(name) in ("label", "box"):
            self._array = np.array(list(self))  # one for each object in a picture
        if self._array is None:
            first = first or values.first_form(self._source.request, *(s[1:] for s in self._path if s != ITEM))
            self._array = values.array(
                self._name, {"f2": "f1"}.get(first, first) if is_in_a_row else first, is_in_a_row
            )
            self._source.shows(self._path, values.described(self._array), MadeUp.AXES)
            self._array = torch.from_numpy(self._array) if isinstance(self, _Tensors) else self._array
        return self._array

    def _as_text(self) -> Any:
        self._source.shows(self._path, "text", MadeUp.SIZES)
        return Line.of(self._row, self._source.request, self._name)

    def __len__(self) -> int:
        if self._array is not None:
            return len(self._array)
        return self._length or (values.length() if ITEM in self._path else values.rows())

    def __iter__(self) -> Iterator[Any]:
        if self._array is not None:
            return iter(self._array)
        if names := usage.unpacked():
            return (
                self._part(f".{name}" if name else f"#{place}", f"#{place}", name) for place, name in enumerate(names)
            )
        return (self._part(ITEM, index) for index in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Line | Unknown) or (isinstance(key, str) and not (key[:1].isalpha() and len(key) > 1)):
            return self._looked_up(key)
        if isinstance(key, str):
            return self._part(f".{key}", key, key)
        if self._array is None and isinstance(key, slice) and key != slice(None):
            part = type(self)(self._source, self._path, self._row)
            part._length = len(range(len(self))[key]) or None
            return part
        if self._array is not None or not isinstance(key, int | np.integer):
            return self._as_array(f"f{min(len(key), 4)}" if isinstance(key, tuple) and len(key) > 2 else None)[key]
        if usage.subscript_is_constant() and self._path[-1:] == (ITEM,):
            return self._part(f"#{key}", f"#{key}", usage.receiver())
        return self._part(ITEM, int(key))

    def _looked_up(self, key: Any) -> Any:
        """A word in a vocabulary, or a sample by its name. A single letter is an array's name."""
        if isinstance(key, str) and not isinstance(key, Line) and key.isalpha():
            return self._part(f".{key}", key, key)
        return self._part(ITEM, str(key), first="id" if isinstance(key, str) else None)

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, str | int) and self._array is None:
            self._parts[key] = value
        else:
            self._as_array()[key] = value

    def __delitem__(self, key: Any) -> None: ...

    def keys(self) -> list[Any]:
        return [Line.of(index, self._source.request, self._name) for index in range(len(self))]

    def items(self) -> list[tuple[Any, Any]]:
        return [(key, self._part(ITEM, int(key))) for key in self.keys()]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key]

    pop = setdefault = get

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _IN_PLACE:
            return lambda *_, **__: None
        if name in ("copy", "item") and self._array is None:
            return lambda *_, **__: self
        if name == "values":
            return lambda: [value for _, value in self.items()]
        if name in _OF_SPARSE:
            return getattr(
                importlib.import_module("scipy.sparse").csr_matrix(np.asarray(self._as_array("square"))), name
            )
        if name in _OF_TABLES:
            return getattr(tables.table(self._source.request), name)
        if name in _OF_TEXT and not isinstance(self, _Tensors):
            return getattr(self._as_text(), name)
        if hasattr(np.ndarray, name) or hasattr(torch.Tensor, name):
            return getattr(self._as_array(), name)
        return self._part(f".{name}", name, name)

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self._part(ITEM, len(self._parts), first="id")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self._as_array(), dtype)

    def __int__(self) -> int:
        return self._row if self._path[-1:] == (ITEM,) else int(values.labels())

    def __float__(self) -> float:
        return float(int(self))

    def __str__(self) -> str:
        return str(self._row)

    def __format__(self, spec: str) -> str:
        return format(self._row, spec.rstrip("s"))

    __fspath__ = __repr__ = __str__

    def __eq__(self, other: Any) -> Any:
        """`record["split"] == "train"` must let some through."""
        return isinstance(other, str) or self is other or (isinstance(other, int) and other == self._row % 2)

    def __hash__(self) -> int:
        return hash((self._path, self._row))

    def __contains__(self, _: Any) -> bool:
        return bool(choices.choose(f"has it all {self._name}", True, False))

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> "Unknown":
        return self

    def __exit__(self, *_: object) -> None: ...

    def __deepcopy__(self, _: Any) -> "Unknown":
        return self

    def __reduce__(self) -> Any:
        return dict, ()

    def _beside(self, other: Any) -> Any:
        """What it must be to meet this in arithmetic."""
        if isinstance(other, str):
            return self._as_text()
        if isinstance(other, list):
            return list(self)
        is_scalar = isinstance(other, int | float) and ITEM in self._path and self._array is None
        return int(self) if is_scalar else self._as_array()


class _Tensors(Unknown):
    """From `torch.load`. No other may have this hook, with which `torch.FloatTensor` refuses a sequence."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        def tensors(value: Any) -> Any:
            if isinstance(value, list | tuple):
                return type(value)(map(tensors, value))
            return torch.as_tensor(value._as_array()) if isinstance(value, Unknown) else value

        return function(*tensors(args), **{key: tensors(value) for key, value in (kwargs or {}).items()})


def _arithmetic(operate: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Unknown, Any], Any]:
    def method(self: Unknown, other: Any) -> Any:
        other = other._beside(self) if isinstance(other, Unknown) else other
        return operate(other, self._beside(other)) if is_reflected else operate(self._beside(other), other)

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "lt", "le", "gt", "ge":
    setattr(Unknown, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(Unknown, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))
