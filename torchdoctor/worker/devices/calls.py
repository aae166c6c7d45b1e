"""The simulator above autograd: what Python code asks of devices, and what it is told."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchdoctor.worker import compat
from torchdoctor.worker.devices import half_precision, legacy, moves, recurrent, violations
from torchdoctor.worker.devices.machine import HOST, device_of, is_accelerator, machine, place
from torchdoctor.worker.devices.moves import move
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import tracer

_Base = compat.TensorBase
Handler = Callable[..., Any]
_handlers: dict[Any, Handler] = {
    **dict.fromkeys(recurrent.FUNCTIONS, recurrent.run),
    **dict.fromkeys(half_precision.TRANSFORMS, half_precision.transform),
}
_answers: dict[Any, Handler] = {}
_KEEP_SUBCLASS = {_Base.to, _Base.cuda, _Base.cpu, _Base.type, _Base.type_as}
_FACTORIES = {
    *(torch.tensor, torch.zeros, torch.ones, torch.empty, torch.full, torch.eye),
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.arange, torch.linspace, torch.logspace),
}


def install() -> None:
    tracer.answers.update(_answers)
    tracer.place = _place
    tracer.afterwards.update({Tensor.__deepcopy__: _after_deepcopy, torch.autograd.grad: _after_grad})


def _place(call: Call) -> Any:
    function, args, kwargs = call.function, call.args, call.kwargs
    if handler := _handlers.get(function):
        with compat.functions_off():
            result = handler(function, *args, **kwargs)
            if function in _KEEP_SUBCLASS and type(result) is Tensor and _is_subclassed(args[0]):
                result = result.as_subclass(type(args[0]))
            return result
    device, destination = kwargs.get("device"), None
    if device is None and machine.default_device() is not None and _takes_default_device(function, args):
        device = machine.default_device()
    if device is not None:
        with compat.functions_off():
            destination = machine.tag_for(device)
        if destination:
            kwargs = {**kwargs, "device": HOST}
    elif function in _FACTORIES and kwargs.get("out") is None and not (args and _is_copy(function, args[0])):
        destination = HOST
    if not kwargs.get("pin_memory"):
        return moves.run(function, args, kwargs, destination)
    result = moves.run(function, args, {**kwargs, "pin_memory": False}, destination)
    with compat.functions_off():
        _pin(result, result)
    return result


def _takes_default_device(function: Any, args: tuple[Any, ...]) -> bool:
    if function not in compat.device_constructors():
        return False
    return compat.default_device() is not None or not (args and _is_copy(function, args[0]))


def _is_subclassed(tensor: Tensor) -> bool:
    return type(tensor) is not Tensor and type(tensor).__torch_function__ is not compat.no_torch_function


def _is_copy(function: Any, data: Any) -> bool:
    return function is torch.tensor and isinstance(data, Tensor)


def _after_deepcopy(call: Call, result: Tensor) -> None:
    """The copy is made from a bare storage."""
    place(result, device_of(call.args[0]))


def _after_grad(call: Call, result: Any) -> None:
    """The engine may build a gradient from nothing."""
    for gradient, given in zip(result if isinstance(result, tuple) else (), tensors_in(call.args[1:2]), strict=False):
        if gradient is not None:
            place(gradient, device_of(given))


def _register(table: dict[Any, Handler], *functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        table.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _describes(name: str, answer: Callable[[str], Any]) -> None:
    def describe(real: Any, tensor: Tensor) -> Any:
        return answer(tag) if is_accelerator(tag := device_of(tensor)) else real(tensor)

    _answers[getattr(_Base, name).__get__] = describe


_describes("device", torch.device)
_describes("is_cuda", lambda tag: tag.startswith("cuda"))
_describes("is_mps", lambda tag: tag.startswith("mps"))
_describes("is_cpu", lambda tag: False)


@_register(_answers, _Base.get_device, torch.get_device)
def _get_device(_: Any, tensor: Tensor) -> int:
    return int(device_of(tensor).partition(":")[2] or -1)


@_register(_answers, torch.device)
def _device(real: Any, *args: Any, **kwargs: Any) -> torch.device:
    return real(machine.kind, args[0]) if len(args) == 1 and isinstance(args[0], int) else real(*args, **kwargs)


@_register(_answers, compat.parse_to)
def _parse_to(real: Any, *args: Any, **kwargs: Any) -> Any:
    if args and type(args[0]) is int:
        args = (torch.device(machine.kind, args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = torch.device(machine.kind, kwargs["device"])
    parsed = real(*args, **kwargs)
    if args and isinstance(args[0], Tensor) and not args[0].is_meta:
        return (torch.device(device_of(args[0])), *parsed[1:])
    return parsed


@_register(_answers, _Base.grad.__get__)
def _get_grad(real: Any, tensor: Tensor) -> Tensor | None:
    """The engine may build a gradient from nothing: it lives with its owner, unless `.data =` has moved the owner."""
    gradient = real(tensor)
    if gradient is not None and not facts(gradient).left_behind:
        place(gradient, device_of(tensor))
    return gradient


@_register(_answers, _Base.is_pinned)
def _is_pinned(_: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> bool:
    return facts(tensor).pinned


@_register(_handlers, _Base.grad.__set__)
def _set_grad(real: Any, tensor: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None and device_of(gradient) != device_of(tensor):
        violations.mismatch([("self", tensor), ("grad", gradient)], ("grad", gradient))
        gradient = move(gradient, device_of(tensor))
    real(tensor, gradient)


@_register(_handlers, _Base.data.__set__)
def _set_data(real: Any, tensor: Tensor, data: Tensor) -> None:
    gradient = tensor.grad if tensor.is_leaf else None
    if gradient is not None and device_of(tensor) != device_of(data):
        place(gradient, device_of(tensor))
        facts(gradient).left_behind = True
    real(tensor, data)


@_register(_handlers, _Base.to)
def _to(real: Any, tensor: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Tensor:
    if len(args) > 2 and isinstance(args[-1], bool) and isinstance(args[-2], bool):
        args, copy = args[:-1], args[-1]
    device, dtype, _, memory_format = _parse_to(compat.parse_to, *args, **kwargs)
    destination = device_of(tensor) if device is None else machine.tag_for(device)
    if destination is None or (tensor.is_meta and device is None):
        return real(tensor, *args, copy=copy, **kwargs)
    if tensor.is_meta:
        return real(tensor, HOST)  # raises, as it would on the device
    return move(tensor, destination, dtype, copy, **({"memory_format": memory_format} if memory_format else {}))


@_register(_handlers, _Base.cuda)
def _cuda(_: Any, tensor: Tensor, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Tensor:
    return _to(_Base.to, tensor, "cuda" if device is None else device, **kwargs)


@_register(_handlers, _Base.cpu)
def _cpu(_: Any, tensor: Tensor, **kwargs: Any) -> Tensor:
    return _to(_Base.to, tensor, HOST, **kwargs)


@_register(_handlers, _Base.type_as)
def _type_as(_: Any, tensor: Tensor, other: Tensor) -> Tensor:
    return _to(_Base.to, tensor, other)


@_register(_handlers, _Base.type)
def _type(real: Any, tensor: Tensor, dtype: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    kind = device_of(tensor).partition(":")[0]
    if dtype is None:
        return real(tensor) if kind == HOST else real(tensor).replace("torch.", f"torch.{kind}.")
    if isinstance(dtype, torch.dtype):
        return moves.run(real, (tensor, dtype), kwargs)
    wanted, element = legacy.parse_type(dtype)
    return _to(_Base.to, tensor, device_of(tensor) if wanted == kind else wanted, element)


@_register(_handlers, _Base.numpy)
def _numpy(real: Any, tensor: Tensor, force: bool = False) -> Any:
    if device_of(tensor) != HOST:
        if not force:
            detail = f"NumPy cannot read a tensor on {device_of(tensor)}"
            violations.refuse("needs-cpu", detail, "call `.cpu()` first, or stay in torch")
        tensor = move(tensor, HOST)
    return real(tensor, force=force)


@_register(_handlers, _Base.pin_memory)
def _pin_memory(_: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return tensor if facts(tensor).pinned else _pin(tensor, tensor.clone())


def _pin(tensor: Tensor, pinned: Tensor) -> Tensor:
    if device_of(tensor) != HOST:
        violations.refuse("needs-cpu", "only a CPU tensor can be pinned", "keep the data on the CPU, or do not pin it")
    facts(pinned).pinned = True
    return pinned


@_register(_handlers, _Base.apply_, _Base.map_, _Base.map2_)
def _apply(real: Any, tensor: Tensor, *args: Any) -> Tensor:
    if device_of(tensor) != HOST:
        detail = f"`{real.__name__}` works only on the CPU"
        violations.refuse("needs-cpu", detail, "call `.cpu()` first, or write it with tensor operations")
    return real(tensor, *args)


@_register(_handlers, torch.as_tensor, torch.asarray)
def _as_tensor(real: Any, data: Any, dtype: Any = None, device: Any = None, **kwargs: Any) -> Tensor:
    asked = machine.default_device() if device is None else device
    destination = HOST if asked is None else machine.tag_for(asked)
    if destination is None:
        return real(data, dtype=dtype, device=device, **kwargs)
    tensor = moves.run(real, (data,), {"dtype": dtype, "device": HOST, **kwargs})
    if not isinstance(data, Tensor):
        place(tensor, HOST)
    stays = isinstance(data, Tensor) and device is None and compat.default_device() is None
    return tensor if stays else move(tensor, destination)


@_register(_handlers, _Base.new, _Base.new_tensor)
def _new(real: Any, tensor: Tensor, *args: Any, device: Any = None, **kwargs: Any) -> Tensor:
    destination = device_of(tensor) if device is None else machine.tag_for(device)
    if tensor.is_meta or destination is None:
        return real(tensor, *args, device=device, **kwargs)
    return moves.run(real, (tensor, *args), kwargs, destination)


@_register(_handlers, compat.pad_packed)
def _pad_packed(real: Any, data: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    recurrent.check_batch_sizes(args[0])
    padded, lengths = moves.run(real, (data, *args), {})
    place(padded, device_of(data))
    place(lengths, HOST)
    return padded, lengths


@_register(_handlers, torch.tensor_split, _Base.tensor_split)
def _tensor_split(real: Any, *args: Any, **kwargs: Any) -> Any:
    points = args[1] if len(args) > 1 else kwargs.get("tensor_indices_or_sections")
    if isinstance(points, Tensor) and device_of(points) != HOST:
        violations.refuse("needs-cpu", "the split points must be on the CPU", "pass them with `.cpu()`", points)
    return moves.run(real, args, kwargs)


@_register(_handlers, torch.nn.functional.scaled_dot_product_attention)
def _attend(real: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`sdpa_kernel` may allow only kernels that the CPU lacks."""
    backends, query = torch.backends.cuda, args[0] if args else kwargs["query"]
    if backends.math_sdp_enabled() or not device_of(query).startswith("cuda"):
        return moves.run(real, args, kwargs)
    if (
        query.dtype is torch.float32
        and not torch.is_autocast_enabled("cuda")
        and not backends.mem_efficient_sdp_enabled()
    ):
        detail = "the attention kernels that are allowed here take only float16 and bfloat16"
        violations.refuse("unsupported", detail, "run it under autocast, or allow `EFFICIENT_ATTENTION` too")
    backends.enable_math_sdp(True)
    try:
        return moves.run(real, args, kwargs)
    finally:
        backends.enable_math_sdp(False)


@_register(_handlers, torch.ctc_loss)
def _ctc_loss(real: Any, scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`native/LossCTC.cpp` moves its targets and lengths itself, which on the CPU we cannot see."""
    moved = [move(value, device_of(scores)) if isinstance(value, Tensor) else value for value in args]
    return moves.run(real, (scores, *moved), kwargs)
