"""Autocast on a pretend device. Every build ships the real CUDA and MPS autocast kernels, so they are asked.

They cast only tensors that claim their device, so each is shown data-free stand-ins, and its choice is then applied.
"""

import functools
import sys
import warnings
from typing import Any, NamedTuple

import torch

from torchdoctor.worker import compat, patches
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import ACCELERATORS, HOST, device_of, machine
from torchdoctor.worker.tracing.containers import map_tensors, tensors_in


class _Plan(NamedTuple):
    dtypes: list[torch.dtype]
    refusal: str | None = None
    result: torch.dtype | None = None  # torchvision's kernels cast their result back


class _Chosen(Exception):
    """The real kernel has made its casts, and passed the call on."""


class _StandIn(torch.Tensor):
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: Any, dtype: torch.dtype, device: Any) -> Any:
        return compat.wrapper_tensor(cls, (1,), dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, *args: Any) -> Any:
        return NotImplemented


class _Listening(compat.LightDispatchMode):
    """Answers for the stand-ins: before it asks a subclass itself, torch imports DTensor and with it sympy."""

    passed_on: list[Any]

    def __torch_dispatch__(self, operator: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.to.dtype:
            return _StandIn(args[1], args[0].device)
        if operator is torch.ops.aten._to_copy.default:
            return _StandIn(kwargs["dtype"], args[0].device)
        self.passed_on = [*args, *(kwargs or {}).values()]
        if operator.namespace == "aten" or [str(r.type) for r in compat.schema(operator).returns] != ["Tensor"]:
            raise _Chosen
        first = tensors_in(self.passed_on)[0]
        return _StandIn(first.dtype, first.device)


# As `autocast_mode.cpp` does, a weight is cast once until the outermost autocast ends. Each entry holds its weight.
_cast_weights: dict[tuple[int, torch.dtype], tuple[torch.Tensor, torch.Tensor]] = {}


def install() -> None:
    """Most models never use autocast, so its hundred kernels are replaced on first use."""

    @patches.around(torch, "set_autocast_enabled")
    def set_enabled(enable: Any, *args: Any) -> None:
        kind, enabled = args if len(args) == 2 else ("cuda", *args)
        if enabled and kind in (machine.kind, HOST):
            _replace_kernels(kind, len(sys.modules))
            if kind != HOST:
                compat.include_key(_key(kind), True)  # a real device's tensors would bring the key themselves
        enable(*args)

    @patches.around(torch, "clear_autocast_cache")
    def clear_cache(clear: Any) -> None:
        _cast_weights.clear()
        clear()

    compat.replace_library_cast(_cast_for_library)


def _cast_for_library(args: Any, device_type: str, dtype: torch.dtype) -> Any:
    def cast(tensor: torch.Tensor) -> torch.Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
        return tensor.to(dtype) if eligible and device_of(tensor).startswith(device_type) else tensor

    with compat.functions_off():
        return map_tensors(args, cast)


def retarget() -> None:
    """`autocast("cuda")` means the accelerator that is being probed."""

    @patches.around(torch.amp.autocast, "__init__")
    def init_retargeted(init: Any, self: Any, device_type: Any, *args: Any, **kwargs: Any) -> None:
        init(self, machine.kind if device_type in ACCELERATORS else device_type, *args, **kwargs)


def without_autocast() -> patches.replace:
    """Not even the model's own."""
    return patches.replace(torch, set_autocast_enabled=lambda *_: None)


def _key(kind: str) -> Any:
    return getattr(compat.DispatchKey, f"Autocast{kind.upper()}")


@functools.cache
def _replace_kernels(kind: str, modules_imported: int) -> None:
    """Again after each import, which may have brought operators with autocast kernels of their own."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for qualified in compat.kernels_registered_for(_key(kind).name):
            if not compat.has_python_kernel(qualified, _key(kind).name):  # as ours are
                namespace, _, name = qualified.partition("::")
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
                kernel = (_HostKernel if kind == HOST else _Kernel)(operator, kind)
                _library(namespace).impl(operator, kernel, _key(kind).name, allow_override=True)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")  # the cache keeps it alive, and with it the registrations


class _HostKernel:
    """CPU autocast must leave alone the tensors that only happen to be on the CPU."""

    def __init__(self, operator: Any, kind: str) -> None:
        self._operator, self._real = operator, compat.get_kernel(operator, _key(kind))
        self._keys = compat.DispatchKeySet(_key(kind))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with compat.functions_off():
            if all(device_of(tensor) == HOST for tensor in tensors_in((*args, *kwargs.values()))):
                return self._real.call_boxed(self._keys, *args, **kwargs)
            with compat.key_excluded(self._keys):
                return self._operator(*args, **kwargs)


class _Kernel(_HostKernel):
    def __init__(self, operator: Any, kind: str) -> None:
        super().__init__(operator, kind)
        self._plans: dict[Any, _Plan] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with compat.functions_off(), compat.key_excluded(self._keys):
            values = (*args, *kwargs.values())
            given = tuple((tensor.dtype, device_of(tensor)) for tensor in tensors_in(values))
            if all(device == HOST for _, device in given):
                return self._operator(*args, **kwargs)
            asked = tuple(value for value in values if isinstance(value, torch.dtype))
            signature = given, asked, torch.get_autocast_dtype(machine.kind)
            if signature not in self._plans:
                self._plans[signature] = self._ask(args, kwargs, bool(asked))
            plan = self._plans[signature]
            if plan.refusal:
                remedy = "use `binary_cross_entropy_with_logits` on the raw scores"
                violations.refuse("unsupported", plan.refusal, remedy)
            dtypes = iter(plan.dtypes)
            args = map_tensors(args, lambda tensor: _cast(tensor, next(dtypes)))
            values = map_tensors([*kwargs.values()], lambda tensor: _cast(tensor, next(dtypes)))
            result = self._operator(*args, **dict(zip(kwargs, values, strict=True)))
            return result.to(plan.result) if plan.result and result.is_floating_point() else result

    def _ask(self, args: Any, kwargs: Any, dtype_given: bool) -> _Plan:
        tensors, result = tensors_in((*args, *kwargs.values())), None
        with _Listening() as listening, torch.inference_mode():
            args, kwargs = compat.tree_map(
                lambda v: _StandIn(v.dtype, device_of(v)) if isinstance(v, torch.Tensor) else v, (args, kwargs)
            )
            listening.passed_on = [*args, *kwargs.values()]
            try:
                result = self._real.call_boxed(self._keys, *args, **kwargs).dtype
            except _Chosen:
                pass
            except RuntimeError as error:
                if "unsafe to autocast" not in str(error):
                    raise
                widened = [torch.float32 if tensor.is_floating_point() else tensor.dtype for tensor in tensors]
                return _Plan(widened, str(error).partition("\n")[0].rstrip("."))
        dtypes = [tensor.dtype for tensor in tensors_in(listening.passed_on)]
        # "Compute in this dtype" is the same as casting the input to it.
        computed_in = [value for value in listening.passed_on if isinstance(value, torch.dtype) and not dtype_given][:1]
        return _Plan([*computed_in, *dtypes[len(computed_in) :]], result=result)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if tensor.dtype is dtype:
        return tensor
    is_weight = tensor.dtype is torch.float32 and tensor.requires_grad and tensor.is_leaf and not compat.is_view(tensor)
    if not is_weight or not torch.is_autocast_cache_enabled() or torch.is_inference_mode_enabled():
        return tensor.to(dtype)
    if (id(tensor), dtype) not in _cast_weights:
        with torch.enable_grad():  # the cast may be used again outside `no_grad`
            _cast_weights[id(tensor), dtype] = tensor, tensor.to(dtype)
    return _cast_weights[id(tensor), dtype][1]
