"""The simulator beneath autograd: carry tags from each operator's inputs to its outputs, and apply the rules."""

import re
from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.worker import compat
from torchdoctor.worker.devices import placement, violations
from torchdoctor.worker.devices.machine import ADRIFT, HOST, is_accelerator, machine, place, prevailing
from torchdoctor.worker.devices.placement import Placed
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import tracer

MAX_GENERATIONS = 32
_SHARE_MEMORY = (torch.as_tensor, torch.asarray)
_NO_CPU_KERNEL = re.compile(r"not implemented for '(Half|BFloat16|Long|Int)'")


def install() -> None:
    beneath = tracer.kernel
    tracer.kernel = lambda op: _run(op, beneath)


def _run(op: Op, kernel: Callable[[Op], Any]) -> Any:
    operands = [Placed(name, tensor, facts(tensor).device) for name, tensor in op.inputs]
    if op.info.name == "lift_fresh":
        if machine.thread.call is not None and machine.thread.call not in _SHARE_MEMORY:
            place(op.args[0], ADRIFT)
        return kernel(op)
    mixed = any(operand.device != operands[0].device for operand in operands)
    if mixed and op.info.is_foreach:
        return _run_each(op, kernel)
    device = _result_device(op, operands, mixed)
    _check_generator(op, device)
    placement.check_support(op, operands, device)
    result = _compute(op, kernel) if is_accelerator(device) else kernel(op)
    if device != ADRIFT:
        machine.thread.last = device
        if mixed and op.info.name not in placement.CROSSES_DEVICES:
            for operand in operands:
                if operand.device == ADRIFT and operand.name in op.info.written:
                    place(operand.tensor, device)
    outputs = op.fresh(result)
    if op.info.name == "_pack_padded_sequence":
        outputs = outputs[:1]  # the batch sizes stay on the CPU
    for tensor in outputs:
        if device == HOST:
            _note_parent(tensor, operands)
        else:
            place(tensor, device)
    return result


def _result_device(op: Op, operands: list[Placed], mixed: bool) -> str:
    for_python = machine.thread.call is not None
    if not operands:
        return ADRIFT if for_python or compat.in_backward() else HOST
    if not mixed:
        return operands[0].device
    device = prevailing(operand.device for operand in operands)
    # Built-in backward formulas move what they need themselves, so they propagate and are never judged.
    if for_python and device != HOST:
        _judge(op, operands, device)
    if op.info.name in placement.READS_BY_INDEX and operands[0].device != ADRIFT:
        return operands[0].device
    if device == HOST and all(operand.device == ADRIFT or not operand.tensor.dim() for operand in operands):
        return ADRIFT  # a CPU scalar decides nothing
    return device


def _judge(op: Op, operands: list[Placed], device: str) -> None:
    for stray in placement.misplaced(op, operands, device)[:2] if machine.thread.judging else ():
        violations.mismatch([operand[:2] for operand in operands], stray[:2])


def _run_each(op: Op, kernel: Callable[[Op], Any]) -> Any:
    """A foreach operator pairs its lists up, item by item."""
    named = zip(op.info.arguments, op.args, strict=False)
    lists = [(name, v) for name, v in named if isinstance(v, list) and v and isinstance(v[0], torch.Tensor)]
    devices = []
    for position in range(len(lists[0][1])):
        row = [Placed(name, items[position], facts(items[position]).device) for name, items in lists]
        devices.append(prevailing(operand.device for operand in row))
        if machine.thread.call is not None and is_accelerator(devices[-1]):
            _judge(op, row, devices[-1])
    result = kernel(op)
    for tensor, device in zip(op.fresh(result), devices, strict=False):
        place(tensor, device)
    return result


def _check_generator(op: Op, device: str) -> None:
    if "generator" not in op.info.arguments or (generator := op.argument("generator")) is None:
        return
    device = machine.thread.destination if device == ADRIFT and machine.thread.destination else device
    its_own = machine.generators.get(compat.generator_key(generator), HOST)
    if device != ADRIFT and its_own.partition(":")[0] != device.partition(":")[0]:
        detail = f"the generator is on {its_own} and the tensor on {device}"
        violations.refuse("unsupported", detail, "make it with `torch.Generator(device)`")


def _compute(op: Op, kernel: Callable[[Op], Any]) -> Any:
    """The CPU lacks some kernels that accelerators have: those run in float32."""
    try:
        return kernel(op)
    except RuntimeError as error:
        lacking = _NO_CPU_KERNEL.search(str(error))
        if not lacking or op.info.written or (lacking[1] in ("Long", "Int") and op.info.name != "histc"):
            raise
    narrow = getattr(torch, lacking[1].lower())

    def cast(old: torch.dtype, new: torch.dtype) -> Callable[[Any], Any]:
        return lambda value: value.to(new) if isinstance(value, torch.Tensor) and value.dtype == old else value

    widened = compat.tree_map(cast(narrow, torch.float32), op.args)
    return compat.tree_map(cast(torch.float32, narrow), op.operator(*widened, **op.kwargs))


def _note_parent(tensor: torch.Tensor, operands: list[Placed]) -> None:
    """Remember the oldest CPU tensor that this came from, to trace a stray back to its cause."""
    sources = [facts(operand.tensor) for operand in operands if operand.tensor.dim()]
    if sources and (child := facts(tensor)) not in sources:
        parent = min(sources, key=lambda known: known.number)
        if parent.generation >= MAX_GENERATIONS and parent.parent:  # a running total would chain for ever
            parent = parent.parent
        child.parent, child.generation = parent, parent.generation + 1
