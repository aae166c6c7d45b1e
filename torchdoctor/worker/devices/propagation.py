"""The simulator beneath autograd: carry tags from each operator's inputs to its outputs, and apply the rules."""

from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.devices import half_precision, limits, placement, support, violations
from torchdoctor.worker.devices.machine import ADRIFT, HOST, is_accelerator, machine, place, prevailing, release
from torchdoctor.worker.devices.placement import Placed
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.storages import facts, ledger
from torchdoctor.worker.tracing.tracer import tracer

_SHARE_MEMORY = (torch.as_tensor, torch.asarray)
Kernel = Callable[[Op], Any]


def install() -> None:
    beneath = tracer.kernel
    tracer.kernel = lambda op: _run(op, beneath)
    tracer.opaque = _run_opaque
    ledger.on_free.append(release)


def _run(op: Op, kernel: Kernel) -> Any:
    """Every operator comes through here, and nearly always with all its tensors on one device."""
    info, thread = op.info, machine.thread
    if info.name == "lift_fresh":
        return _run_lift(op, kernel)
    tags = [facts(tensor).device for _, tensor in op.inputs]
    if not tags:
        device = ADRIFT if thread.call is not None or compat.in_backward() else machine.default_type_device or HOST
    elif tags.count(device := tags[0]) < len(tags):
        if info.is_foreach:
            return _run_each(op, kernel)
        device = _settle(op, [Placed(*given, tag) for given, tag in zip(op.inputs, tags, strict=True)])
    bound_for = thread.destination or device
    if "generator" in info.arguments and (generator := op.argument("generator")) is not None and bound_for != ADRIFT:
        support.check_generator(generator, bound_for)
    if is_accelerator(device) or (device == ADRIFT and is_accelerator(bound_for)):
        result = _run_on_accelerator(op, kernel)
    else:
        result = kernel(op)
    if device != ADRIFT:
        thread.last = device
    outputs = op.fresh(result)
    if info.name == "_pack_padded_sequence":
        outputs = outputs[:1]  # the batch sizes stay on the CPU
    if device == HOST:
        violations.note_parent(op, outputs)
    else:
        # A copy to another device never counts against the memory of the one that it leaves.
        device = bound_for if info.name == "_to_copy" else device
        for tensor in outputs:
            place(tensor, device)
    return result


def _run_on_accelerator(op: Op, kernel: Kernel) -> Any:
    support.check_process()
    if op.info.namespace != "aten":
        return limits.run_extension(op, kernel)
    for check in support.checks_for(op.info.overload, machine.kind):
        check(op)
    return half_precision.compute(op, kernel)


def _run_opaque(operator: Any, args: Any, kwargs: Any) -> Any:
    device, result = prevailing(facts(tensor).device for tensor in tensors_in(args)), operator(*args, **kwargs)
    for tensor in tensors_in((result,)) if is_accelerator(device) else ():
        place(tensor, device)
    return result


def _run_lift(op: Op, kernel: Kernel) -> Any:
    """A tensor has just been made from Python's or NumPy's data."""
    call, tensor = machine.thread.call, op.args[0]
    if call is not None and call not in _SHARE_MEMORY:
        place(tensor, ADRIFT)
    elif call is None and machine.default_type_device:
        place(tensor, machine.default_type_device)
    return kernel(op)


def _settle(op: Op, operands: list[Placed]) -> str:
    """Where the result of an operator on several devices goes."""
    device, first = prevailing(operand.device for operand in operands), operands[0]
    # Built-in backward formulas move what they need themselves, so they propagate and are never judged.
    if machine.thread.call is not None and device != HOST:
        _judge(op, operands, device)
    if op.info.name == "_pack_padded_sequence":
        support.check_lengths(op)
    if op.info.name in placement.FOLLOWS_FIRST and first.device != ADRIFT:
        return first.device
    if device == HOST and all(operand.device == ADRIFT or not operand.tensor.dim() for operand in operands):
        return ADRIFT  # a CPU scalar decides nothing
    if op.info.name not in placement.CROSSES_DEVICES:
        for operand in operands:
            if operand.device == ADRIFT and operand.name in op.info.written:
                place(operand.tensor, device)
    return device


def _judge(op: Op, operands: list[Placed], device: str) -> None:
    for stray in placement.misplaced(op, operands, device)[:2] if machine.thread.judging else ():
        violations.mismatch([operand[:2] for operand in operands], stray[:2])


def _run_each(op: Op, kernel: Kernel) -> Any:
    """A foreach operator pairs its lists up, item by item."""
    named = zip(op.info.arguments, op.args, strict=False)
    lists = [(name, v) for name, v in named if isinstance(v, list) and v and isinstance(v[0], torch.Tensor)]
    devices = []
    for position in range(min(len(items) for _, items in lists)):
        row = [Placed(name, items[position], facts(items[position]).device) for name, items in lists]
        devices.append(prevailing(operand.device for operand in row))
        if machine.thread.call is not None and is_accelerator(devices[-1]):
            _judge(op, row, devices[-1])
    result = kernel(op)
    for tensor, device in zip(op.fresh(result), devices, strict=False):
        place(tensor, device)
    return result
