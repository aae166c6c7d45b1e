"""`torch.cuda`, `torch.mps` and their kin, answering for the machine that the job is on."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchdoctor.records.units import GIB
from torchdoctor.worker import compat
from torchdoctor.worker.devices import recurrent, violations
from torchdoctor.worker.devices.machine import ACCELERATORS, ADRIFT, HOST, is_accelerator, machine
from torchdoctor.worker.tracing.events import tensors_in
from torchdoctor.worker.tracing.storages import facts, storage_facts

MEMORY = 16 * GIB
_LEGACY_TYPES = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")


def install() -> None:
    kind, simulated = machine.kind, machine.simulated
    if simulated or kind != "cuda":
        _shim_cuda(available=kind == "cuda" or machine.stands_in)
    if simulated or kind != "mps":
        _shim_mps(available=kind == "mps" or machine.stands_in)
    if simulated or kind == HOST:
        _shim_accelerator()
        _shim_generator()
        _shim_serialisation()
        _shim_data_parallel()
    if simulated:
        compat.replace_foreach_grouping(_grouping_by_tag)
        _check_custom_backwards()


def _constant(value: Any) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        return value

    answer.__wrapped__ = lambda: value  # type: ignore[attr-defined]  # dynamo looks inside those it thinks are cached
    return answer


def _set(module: Any, **replacements: Any) -> None:
    for name, replacement in replacements.items():
        setattr(module, name, replacement)


class _Inert(contextlib.nullcontext):
    """A stream or an event: on the CPU, everything has always already happened."""

    device = None
    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _constant({"elapsed_time": 1.0, "query": True}.get(name))


def _index(device: Any) -> int | None:
    return device if device is None or isinstance(device, int) else torch.device(device).index


def _set_device(device: Any) -> None:
    if (index := _index(device)) is not None and index >= 0:
        machine.thread.index = index


class _CurrentDevice:
    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._outer = machine.thread.index
        _set_device(self._device)

    def __exit__(self, *_: object) -> None:
        machine.thread.index = self._outer


def _common(available: bool) -> dict[str, Any]:
    return {
        "is_available": _constant(available),
        "device_count": _constant(machine.count if available else 0),
        **dict.fromkeys(("synchronize", "empty_cache"), _constant(None)),
    }


def _random_state() -> dict[str, Any]:
    """Pretend devices draw from the CPU's generator."""
    return {
        **dict.fromkeys(("manual_seed", "manual_seed_all", "seed"), _constant(None)),
        "get_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
        "set_rng_state": lambda state, *args, **kwargs: torch.set_rng_state(state),
    }


def _shim_cuda(available: bool) -> None:
    properties = types.SimpleNamespace(
        name="simulated", major=8, minor=0, total_memory=MEMORY, multi_processor_count=108,
        memory_clock_rate=1215000, memory_bus_width=5120,
    )  # fmt: skip
    counters = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    _set(
        torch.cuda,
        **_common(available),
        **_random_state(),
        **dict.fromkeys(("Stream", "Event", "stream", "current_stream", "default_stream", "device_of"), _Inert),
        **dict.fromkeys(counters, _constant(0)),
        **dict.fromkeys(("init", "reset_peak_memory_stats"), _constant(None)),
        current_device=lambda: machine.thread.index,
        set_device=_set_device,
        device=_CurrentDevice,
        is_bf16_supported=_constant(True),
        is_current_stream_capturing=_constant(False),
        get_device_name=_constant(properties.name),
        get_device_capability=_constant((properties.major, properties.minor)),
        get_device_properties=_constant(properties),
        mem_get_info=_constant((MEMORY, MEMORY)),
    )
    compat.refuse_cudnn()

    class LegacyType(type):
        dtype: torch.dtype

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, torch.Tensor) and value.is_cuda and value.dtype == cls.dtype

        def __call__(cls, *args: Any, device: Any = None) -> Any:
            return getattr(torch, cls.__name__)(*args).cuda(device)

    for name in (f"{element}Tensor" for element in _LEGACY_TYPES):
        members = {"dtype": getattr(torch, name).dtype, "is_cuda": True, "__module__": "torch.cuda"}
        setattr(torch.cuda, name, LegacyType(name, (), members))


def _shim_mps(available: bool) -> None:
    questions = ("is_available", "is_built", "is_macos_or_newer", "is_macos13_or_newer")
    _set(torch.backends.mps, **dict.fromkeys(questions, _constant(available)))
    _set(torch.mps, **_common(available), **_random_state(), current_allocated_memory=_constant(0))


def _shim_accelerator() -> None:
    _set(
        torch.accelerator,
        **_common(machine.simulated),
        current_accelerator=_constant(torch.device(machine.kind) if machine.simulated else None),
        current_device_index=lambda: machine.thread.index,
        set_device_index=_set_device,
        current_stream=_Inert,
    )


def _tag_for(device: Any) -> str:
    return (machine.tag_for(device) or HOST) if machine.simulated else HOST


def _shim_generator() -> None:
    real = torch.Generator

    class AnyGenerator(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    class Generator(real, metaclass=AnyGenerator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = HOST) -> Any:
            generator = real.__new__(cls, HOST)
            machine.generators[compat.generator_key(generator)] = _tag_for(device)
            return generator

        def __init__(self, device: Any = HOST) -> None: ...

        @property
        def device(self) -> torch.device:
            return torch.device(machine.generators[compat.generator_key(self)])

    torch.Generator = Generator


def _shim_serialisation() -> None:
    def location(storage: Any) -> str | None:
        return tag if is_accelerator(tag := storage_facts(storage).device) else None

    def restore(storage: Any, saved_on: str) -> Any:
        if not saved_on.startswith(ACCELERATORS):
            return None
        storage_facts(storage).device = _tag_for(saved_on)
        return storage

    torch.serialization.register_package(1, location, restore)


def _shim_data_parallel() -> None:
    """One replica, on the first device."""

    def init(self: Any, module: nn.Module, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        nn.Module.__init__(self)
        self.dim, self.device_ids = dim, [_index(device) or 0 for device in device_ids or range(machine.count)]
        self.src_device_obj = torch.device(_tag_for(self.device_ids[0]))
        self.output_device = self.device_ids[0] if output_device is None else output_device
        self.module = module.to(self.src_device_obj) if len(self.device_ids) == 1 else module

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = compat.tree_map(
            lambda value: value.to(self.src_device_obj) if isinstance(value, torch.Tensor) else value, (args, kwargs)
        )
        return self.module(*args, **kwargs)

    _set(nn.DataParallel, __init__=init, forward=forward)


def _grouping_by_tag(real: Any) -> Any:
    """Optimizers group tensors by device in C++, which sees only the CPU."""

    def group(lists: Any, with_indices: bool = False) -> dict[Any, Any]:
        groups: dict[Any, Any] = {}
        for (_, dtype), (columns, indices) in real(lists, True).items():
            for row, tensor in enumerate(columns[0]):
                grouped, kept = groups.setdefault((tensor.device, dtype), ([[] for _ in columns], []))
                for column, source in zip(grouped, columns, strict=True):
                    column += source[row : row + 1]
                if with_indices:
                    kept.append(indices[row])
        return groups

    return group


def _check_custom_backwards() -> None:
    """The engine demands that a custom Function return each gradient on its input's device."""
    real = compat.raw_function_apply()

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        result = real.__get__(None, cls)(*args, **kwargs)
        if cls is recurrent.CudnnNode or kwargs:
            return result
        with compat.functions_off():
            wanted = [facts(value).device for value in args if isinstance(value, torch.Tensor)]
            node = next((tensor.grad_fn for tensor in tensors_in((result,)) if tensor.grad_fn is not None), None)

        def check(gradients: Any, _: Any) -> None:
            with compat.functions_off():
                for gradient, device in zip(gradients, wanted, strict=False):
                    if gradient is None or not gradient.dim() or device == ADRIFT:
                        continue
                    if facts(gradient).device not in (device, ADRIFT):
                        violations.mismatch([("gradient", gradient)], ("gradient", gradient))

        if node is not None and type(node).__name__ == f"{cls.__name__}Backward":
            node.register_hook(check)
        return result

    torch.autograd.Function.apply = classmethod(apply)
