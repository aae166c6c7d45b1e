"""What the autograd engine and the optimizers decide about devices in C++, which sees only the CPU."""

from typing import Any

import torch

from torchdoctor.worker import compat, patches
from torchdoctor.worker.devices import recurrent, violations
from torchdoctor.worker.devices.machine import ADRIFT, device_of
from torchdoctor.worker.devices.moves import move
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.storages import facts


def install() -> None:
    compat.around_foreach_grouping(_grouping_by_tag)
    compat.around_initial_gradients(_on_their_outputs_devices)
    _check_custom_backwards()


def _on_their_outputs_devices(real: Any, outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """`validate_outputs`, in `torch/csrc/autograd/engine.cpp`, moves a scalar and rejects any other gradient."""
    made = list(real(outputs, gradients, *args, **kwargs))
    with compat.functions_off():
        for position, (output, gradient) in enumerate(zip(outputs, made, strict=False)):
            if isinstance(output, torch.Tensor) and gradient is not None and device_of(gradient) != device_of(output):
                if gradient.dim():
                    violations.mismatch([("output", output), ("gradient", gradient)], ("gradient", gradient))
                made[position] = move(gradient, device_of(output))
    return tuple(made)


def _grouping_by_tag(real: Any, lists: Any, with_indices: bool = False) -> dict[Any, Any]:
    groups: dict[Any, Any] = {}
    for (_, dtype), (columns, indices) in real(lists, True).items():
        for row, tensor in enumerate(columns[0]):
            grouped, kept = groups.setdefault((tensor.device, dtype), ([[] for _ in columns], []))
            for column, source in zip(grouped, columns, strict=True):
                column += source[row : row + 1]
            if with_indices:
                kept.append(indices[row])
    return groups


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

    patches.replace(torch.autograd.Function, apply=classmethod(apply))
