"""The ways to name a device that skip the function mode: tensor types, generators and storages."""

import sys
from typing import Any

import torch

from torchdoctor.worker import compat, patches
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import ACCELERATORS, HOST, is_accelerator, machine, place, place_storage
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.storages import storage_facts

_ELEMENTS = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
_REAL_TYPES = {f"{element}Tensor": getattr(torch, f"{element}Tensor") for element in _ELEMENTS}


def install() -> None:
    for name, real in _REAL_TYPES.items():
        for package in (torch, torch.cuda) if machine.simulated else (torch.cuda,):
            members = {"dtype": real.dtype, "layout": real.layout, "is_sparse": False, "is_cuda": package is torch.cuda}
            patches.replace(package, **{name: _TensorType(name, (), {**members, "__module__": package.__name__})})
    patches.replace(torch, set_default_tensor_type=_set_default_type)
    _replace_generator()
    if machine.simulated:
        _answer_storage_devices()
        patches.replace(torch.UntypedStorage, __new__=_new_storage)


def parse_type(legacy: Any) -> tuple[str, torch.dtype]:
    """The device and dtype that `torch.cuda.FloatTensor`, or its name, stands for."""
    parts = (legacy if isinstance(legacy, str) else f"{legacy.__module__}.{legacy.__name__}").split(".")
    if parts[-1] != "Tensor" and parts[-1] not in _REAL_TYPES:
        raise ValueError(f"invalid type: {legacy!r}")
    element = torch.get_default_dtype() if parts[-1] == "Tensor" else _REAL_TYPES[parts[-1]].dtype
    return parts[1] if parts[1] in ACCELERATORS else HOST, element


def tag_for(device: Any) -> str:
    """On a real device, the device itself."""
    if machine.simulated:
        return machine.tag_for(device) or HOST
    return machine.kind if isinstance(device, int) or torch.device(device).type in ACCELERATORS else HOST


class _TensorType(type):
    dtype: torch.dtype
    is_cuda: bool

    def __instancecheck__(cls, value: Any) -> bool:
        if not isinstance(value, torch.Tensor) or value.dtype != cls.dtype or value.layout != torch.strided:
            return False
        return bool(value.device.type in ACCELERATORS if cls.is_cuda else value.is_cpu)

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        given = args[0] if len(args) == 1 and isinstance(args[0], torch.Tensor) and args[0].dim() else None
        tensor = _REAL_TYPES[cls.__name__](*args, **kwargs)
        if cls.is_cuda:
            return tensor.cuda(device)
        if given is not None and not given.is_cpu:
            detail = f"`torch.{cls.__name__}` takes only a tensor on the CPU"
            with compat.functions_off():
                violations.refuse("needs-cpu", detail, "convert with `.to(dtype)`, which keeps the device")
        elif given is None:
            with compat.functions_off():
                place(tensor, HOST)  # whatever the default type
        return tensor


def _set_default_type(legacy: Any) -> None:
    device, dtype = parse_type(legacy)
    torch.set_default_dtype(dtype)
    machine.default_type_device = None if device == HOST else tag_for(device)
    if machine.default_type_device and machine.simulated:
        patches.around(torch, "from_numpy")(_on_the_host)


def _on_the_host(real: Any, array: Any) -> Any:
    """Beneath, this looks just like `torch.Tensor(array)`, which follows the default type."""
    tensor = real(array)
    with compat.functions_off():
        place(tensor, HOST)
    return tensor


def _replace_generator() -> None:
    real = torch.Generator
    is_pretence = machine.simulated or machine.kind == HOST

    class AnyGenerator(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, real)

    class Generator(real, metaclass=AnyGenerator):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = HOST) -> Any:
            tag = tag_for(device)
            if not is_pretence or tag == HOST:
                generator = real(HOST if is_pretence else tag)
                machine.generators.pop(compat.generator_key(generator), None)  # the address may be a dead one's
                return generator
            generator = real.__new__(cls, HOST)
            machine.generators[compat.generator_key(generator)] = tag
            return generator

        def __init__(self, device: Any = HOST) -> None: ...

        def __reduce__(self) -> Any:
            return _rebuild_generator, (str(self.device), self.get_state())

        @property
        def device(self) -> torch.device:
            return torch.device(machine.generators[compat.generator_key(self)])

    patches.replace(torch, Generator=Generator)


def _rebuild_generator(device: str, state: torch.Tensor) -> Any:
    return torch.Generator(device).set_state(state)


def _new_storage(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
    tag = HOST if device is None else machine.tag_for(device)
    if tag is None:
        return compat.StorageBase.__new__(cls, *args, device=device, **kwargs)
    storage = compat.StorageBase.__new__(cls, *args, **kwargs)
    if tag != HOST:
        place_storage(storage_facts(storage), tag)
    return storage


def _answer_storage_devices() -> None:
    """Only the user's code is told the pretend device: torch's own must reach the real bytes."""

    def answering(real: Any) -> property:
        def device(storage: Any) -> torch.device:
            if sites.is_users(sys._getframe(1).f_code.co_filename):
                tag = storage_facts(compat.untyped(storage)).device
                if is_accelerator(tag):
                    return torch.device(tag)
            return real.__get__(storage)

        return property(device)

    for kind in torch.UntypedStorage, torch.TypedStorage:
        patches.replace(kind, device=answering(kind.device))
