"""The readers of NumPy and SciPy."""

from typing import Any

import numpy as np

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, choices, usage, values
from torchdoctor.worker.script.stand_ins.asking import Request
from torchdoctor.worker.script.stand_ins.unknown import Unknown

TOKENS = 100_003


def install() -> None:
    asking.reader(np, "load")(_loaded)
    asking.reader(np, "loadtxt", "genfromtxt")(_parsed)
    asking.reader(np, "fromfile")(_flat)
    patches.around(np.memmap, "__new__")(_mapped)
    patches.when_imported("scipy.sparse", lambda m: asking.reader(m, "load_npz")(lambda r: Unknown.of(r).tocsr()))


def _array(request: Request, dtype: Any = None) -> Any:
    first = values.first_form(request) if values.kind_of(usage.receiver()) != "label" else "i1"
    made = values.array(request.name, "i2" if dtype and np.dtype(dtype).kind in "iuUS" and first == "f2" else first)
    made = made.astype(dtype or made.dtype)
    request.gave(values.described(made), MadeUp.AXES)
    return made


def _loaded(request: Request, *_: Any, allow_pickle: bool = False, **__: Any) -> Any:
    is_archive = request.what.endswith("z") or allow_pickle
    return (
        Unknown.of(request)
        if choices.choose(f"archive {request.name}", is_archive, not is_archive)
        else _array(request)
    )


def _parsed(request: Request, dtype: Any = None, *_: Any, **__: Any) -> Any:
    return _array(request, dtype or float)


def _flat(request: Request, dtype: Any = float, count: int = -1, *_: Any, shape: Any = None, **__: Any) -> Any:
    """Most often a stream of tokens."""
    shape = shape or (count if count > 0 else TOKENS)
    made = (values.ids(shape) if np.dtype(dtype).kind in "iu" else values.random.random(shape)).astype(dtype)
    request.gave(values.described(made), MadeUp.SIZES)
    return made


def _mapped(
    real: Any, kind: type, filename: Any, dtype: Any = np.uint8, mode: str = "r+", *args: Any, **kwargs: Any
) -> Any:
    is_missing = "w" not in mode and asking.is_asked_by_project() and asking.is_absent(filename)
    if is_missing and (request := asking.ask(filename)):
        return _flat(request, dtype, shape=kwargs.get("shape"))
    return real(kind, filename, dtype, mode, *args, **kwargs)
