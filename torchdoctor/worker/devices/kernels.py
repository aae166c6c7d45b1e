"""Which backends implement an operator, read from the `native_functions.yaml` that every torch build ships."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from torchdoctor.worker import compat

_COMMENT = re.compile(r"#.*")
_DISPATCH = re.compile(r"^  dispatch: *\n((?:    .*\n| *\n)+)", re.MULTILINE)
_DELEGATE = re.compile(r"structured_delegate: *(\S+)")
# `mps/MPSFallback.mm` registers these by hand, so the file does not list them.
_MPS_FALLBACKS = {"embedding_renorm_", "linalg_svd", "_linalg_svd", "col2im", "_slow_conv2d_forward"}
_MPS_FALLBACKS |= {"upsample_nearest3d"}


@dataclass(frozen=True)
class Kernels:
    backends: frozenset[str] = frozenset()
    checks_devices: bool = False


@functools.cache
def _entries() -> dict[str, str]:
    text = Path(compat.native_functions_file()).read_text(encoding="utf-8")
    return {entry.partition("(")[0]: entry for entry in text.split("\n- func: ")[1:]}


@functools.cache
def kernels_of(overload: str) -> Kernels:
    entry = _COMMENT.sub("", _entries().get(overload, "")) + "\n"
    table = _DISPATCH.search(entry)
    rows = table[1].splitlines() if table else []
    backends = {key.strip() for row in rows if ":" in row for key in row.partition(":")[0].split(",")}
    if "ufunc_inner_loop" in entry:
        backends |= {"CPU", "CUDA"}
    if delegate := _DELEGATE.search(entry):
        backends |= kernels_of(delegate[1]).backends
    return Kernels(frozenset(backends), "CUDA" in backends and "device_check: NoCheck" not in entry)


@functools.cache
def is_missing_on_mps(overload: str) -> bool:
    backends = kernels_of(overload).backends
    served = "MPS" in backends or any(backend.startswith("Composite") for backend in backends)
    return {"CPU", "CUDA"} <= backends and not served and overload.partition(".")[0] not in _MPS_FALLBACKS
