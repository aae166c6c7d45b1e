"""Autocast on a pretend device. Every build ships the real CUDA and MPS autocast kernels, so they are asked.

They cast only tensors that claim their device, so each is shown data-free stand-ins, and its choice is then applied.
"""

import functools
import warnings
from typing import Any, NamedTuple

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import HOST, device_of, machine
from torchdoctor.worker.tracing.events import tensors_in


class _Plan(NamedTuple):
    dtypes: list[torch.dtype]
    refusal: str | None = None


class _Chosen(Exception):
    """Carries the arguments that the real kernel passed on, after its casts."""


class _StandIn(torch.Tensor):
    __torch_function__ = compat.no_torch_function

    @staticmethod
    def __new__(cls: Any, dtype: torch.dtype, device: Any) -> Any:
        return compat.wrapper_tensor(cls, (1,), dtype=dtype, device=device)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten.to.dtype:
            return cls(args[1], args[0].device)
        if operator is torch.ops.aten._to_copy.default:
            return cls(kwargs["dtype"], args[0].device)
        raise _Chosen(*args, *(kwargs or {}).values())


def install() -> None:
    """Most models never use autocast, so its hundred kernels are replaced on first use."""
    enter = torch.amp.autocast.__enter__

    def enter_simulated(context: Any) -> Any:
        if context.device == machine.kind:
            _replace_kernels()
            compat.include_key(_key(), True)  # a real device's tensors would bring the key themselves
        return enter(context)

    torch.amp.autocast.__enter__ = enter_simulated


def _key() -> Any:
    return getattr(compat.DispatchKey, f"Autocast{machine.kind.upper()}")


@functools.cache
def _replace_kernels() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")  # the cache keeps it alive, and with it the registrations
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for qualified in compat.kernels_registered_for(_key().name):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten":
                packet, _, overload = name.partition(".")
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                kernel = _Kernel(operator, torch.library.get_kernel(operator, _key()))
                library.impl(operator, kernel, _key().name, allow_override=True)
    return library


class _Kernel:
    def __init__(self, operator: Any, real: Any) -> None:
        self._operator, self._real = operator, real
        self._keys = compat.DispatchKeySet(_key())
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
            args, kwargs = compat.tree_map(
                lambda value: value.to(next(dtypes)) if isinstance(value, torch.Tensor) else value, (args, kwargs)
            )
            return self._operator(*args, **kwargs)

    def _ask(self, args: Any, kwargs: Any, dtype_given: bool) -> _Plan:
        tensors = tensors_in((*args, *kwargs.values()))
        with compat.modes_removed(), torch.inference_mode():
            args, kwargs = compat.tree_map(
                lambda v: _StandIn(v.dtype, device_of(v)) if isinstance(v, torch.Tensor) else v, (args, kwargs)
            )
            try:
                self._real.call_boxed(self._keys, *args, **kwargs)
            except _Chosen as chosen:
                dtypes = [tensor.dtype for tensor in tensors_in(chosen.args)]
                # "Compute in this dtype" is the same as casting the input to it.
                computed_in = [value for value in chosen.args if isinstance(value, torch.dtype) and not dtype_given]
                return _Plan([*computed_in[:1], *dtypes[len(computed_in[:1]) :]])
            except RuntimeError as error:
                widened = [torch.float32 if tensor.is_floating_point() else tensor.dtype for tensor in tensors]
                return _Plan(widened, str(error).partition("\n")[0].rstrip("."))
        return _Plan([tensor.dtype for tensor in tensors])
