"""Files that may hold anything: JSON, pickle, HDF5, MATLAB and `torch.load`."""

import json
import pickle
import sys
from typing import Any

import numpy as np
import torch

from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, choices, text
from torchdoctor.worker.script.stand_ins.asking import Request
from torchdoctor.worker.script.stand_ins.text import Line
from torchdoctor.worker.script.stand_ins.unknown import Unknown


def _anything(request: Request, *_: Any, holds_tensors: bool = False, **__: Any) -> Any:
    unknown = Unknown.of(request, holds_tensors=holds_tensors)
    return unknown._as_array() if choices.choose(f"array in {request.name}", False, True) else unknown


def install() -> None:
    for pickler in pickle, sys.modules["_pickle"]:
        asking.reader(pickler, "load")(_anything)
    asking.reader(json, "load")(_anything)
    asking.reader(torch, "load")(lambda request, *_, **__: _anything(request, holds_tensors=True))
    for module, name in (
        ("joblib", "load"),
        ("dill", "load"),
        ("scipy.io", "loadmat"),
        ("safetensors.torch", "load_file"),
    ):
        patches.when_imported(module, lambda library, name=name: asking.reader(library, name)(_anything))  # type: ignore[misc]
    patches.when_imported("h5py", _patch_h5py)
    patches.around(json.JSONDecoder, "decode")(_decode)
    patches.around(torch, "from_numpy")(
        lambda real, data: real(np.asarray(data) if isinstance(data, Unknown) else data)
    )


def _decode(real: Any, decoder: Any, content: Any, *args: Any) -> Any:
    if isinstance(content, Line):
        return Unknown.of(content.request, None if isinstance(content, text.Whole) else content.row or 0)
    return real(decoder, content, *args)


def _patch_h5py(h5py: Any) -> None:
    def new(kind: type, name: Any = None, mode: str = "r", *_: Any, **__: Any) -> Any:
        is_missing = mode in ("r", "r+") and asking.is_asked_by_project() and asking.is_absent(name)
        return Unknown.of(request) if is_missing and (request := asking.ask(name)) else object.__new__(kind)

    patches.replace(h5py.File, __new__=new)
