"""What CUDA's kernels allocate where the CPU's differ. Only sizes matter here: never install these for a probe."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.devices.machine import HOST, device_of, machine
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.weightless.cuda import attention, fused, recurrent
from torchdoctor.worker.weightless.kernel import weightless

_Choice = Callable[..., Any]  # it returns NotImplemented where CUDA would do as the CPU does
_CUDA: dict[str, _Choice] = {
    "dropout": fused.dropout,
    "rms_norm": fused.rms_norm,
    "scaled_dot_product_attention": attention.on_cuda,
    **{
        f"{kind}.{overload}": functools.partial(recurrent.on_cudnn, kind, overload == "data")
        for kind in recurrent.GATES
        for overload in ("input", "data")
    },
}
_MPS: dict[str, _Choice] = {"scaled_dot_product_attention": attention.unfused}


def install() -> None:
    """At the dispatcher, which also catches the calls that torch makes from C++, and comes after autocast."""
    weightless.only_sizes = True
    for name, choice in {"cuda": _CUDA, "mps": _MPS}.get(machine.kind, {}).items():
        compat.override_composite(name, functools.partial(_choose, choice))


def _choose(choice: _Choice, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with compat.functions_off():
        lead = tensors_in(args)[0]
        is_plain = lead.layout == torch.strided and not lead.is_nested and lead.numel()
        result = choice(*args, **kwargs) if is_plain and device_of(lead) != HOST else NotImplemented
        return usual(*args, **kwargs) if result is NotImplemented else result
