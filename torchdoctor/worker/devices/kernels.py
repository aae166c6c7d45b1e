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
_MPS_FALLBACKS = {"embedding_renorm_", "linalg_svd", "_linalg_svd", "col2im", "upsample_nearest3d"}
# And `torch/backends/mps/__init__.py` these, in the versions that have no native ones.
_MPS_FALLBACKS |= {"native_group_norm", "native_group_norm_backward"}
# What composites choose because the tensors are really on the CPU. On the device they choose something else.
_CHOSEN_FOR_CPU = re.compile(r"mkldnn|_for_cpu|slow_conv|nnpack|^_empty_\w+_quantized")
# Composites that only make an output and pass it to this operator.
_IMPLEMENTED_BY = {
    "frexp.Tensor": "frexp.Tensor_out",
    "linalg_lstsq": "linalg_lstsq.out",
    "logspace": "logspace.out",
    "put": "put_",
}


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


def is_missing(overload: str, kind: str) -> bool:
    """Whether the CPU has a kernel and this kind of accelerator has none."""
    backends, name = kernels_of(_IMPLEMENTED_BY.get(overload, overload)).backends, overload.partition(".")[0]
    if "CPU" not in backends or any(backend.startswith((kind.upper(), "Composite")) for backend in backends):
        return False
    return not _CHOSEN_FOR_CPU.search(name) and not (kind == "mps" and name in _MPS_FALLBACKS)
