"""Which call made each autograd node, and so which line a failure of backward belongs to."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from torchdoctor.records.common import Operand
from torchdoctor.records.gradient import InplaceBreak
from torchdoctor.worker import compat
from torchdoctor.worker.tracing.events import Call, Op, Origin, describe
from torchdoctor.worker.tracing.storages import dtype_name, facts
from torchdoctor.worker.tracing.tracer import BACKWARDS, Observer

MAX_NODES = 200_000


class Carried(NamedTuple):
    """A tensor that this step used, and whose graph is older."""

    identity: int
    made: Origin | None
    used: Origin
    from_init: bool


class NodeOrigins(Observer):
    """Holds storages' numbers and never tensors, so it keeps no graph alive."""

    def __init__(self) -> None:
        self._nodes: dict[int, tuple[Origin, tuple[int, ...]]] = {}
        self._writes: deque[tuple[int, int, Origin, torch.dtype, tuple[int, ...]]] = deque(maxlen=MAX_NODES)
        self._step_start = compat.next_node_number()
        self._first_step_start = self._step_start
        self.carried: list[Carried] = []

    def start_step(self) -> None:
        self._step_start = compat.next_node_number()
        self.carried.clear()
        for number in list(self._nodes)[:-MAX_NODES] if len(self._nodes) > 2 * MAX_NODES else ():
            del self._nodes[number]

    def calling(self, call: Call) -> None:
        if call.outermost and not self.carried and call.function not in BACKWARDS and torch.is_grad_enabled():
            for tensor in call.tensors() if call.name not in ("detach", "detach_", "data", "item") else ():
                if tensor.grad_fn and (number := compat.node_number(tensor.grad_fn)) < self._step_start:
                    from_init = number < self._first_step_start
                    self.carried.append(Carried(id(tensor), facts(tensor).origin, call.origin, from_init))

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.origin is None or compat.in_backward():
            return
        number = compat.next_node_number() - 1  # an operator's node is made just before it runs
        if number not in self._nodes:
            touched = (*(tensor for _, tensor in op.inputs), *outputs)
            self._nodes[number] = op.origin, tuple(facts(tensor).number for tensor in touched)
        for tensor in op.written() if op.origin.site else ():
            self._writes.append((facts(tensor).number, number, op.origin, tensor.dtype, tuple(tensor.shape)))

    def origin_of(self, node: Any) -> Origin | None:
        made = self._nodes.get(compat.node_number(node)) if node is not None else None
        return made[0] if made else None

    def inplace_break(self, roots: Iterable[torch.Tensor]) -> InplaceBreak:
        """After backward has refused a changed tensor: who saved it, and who changed it."""
        for node in graph_of(roots, set()):
            if (made := self._nodes.get(compat.node_number(node))) and _holds_changed_tensor(node):
                for storage, number, origin, dtype, shape in self._writes:
                    if storage in made[1] and number >= compat.node_number(node) and origin is not made[0]:
                        tensor = str(Operand("", dtype_name(dtype), shape))
                        return InplaceBreak(origin.describe(), made[0].describe(), tensor)
                return InplaceBreak(None, describe(made[0]), "a tensor")
        return InplaceBreak(None, None, "a tensor")


def graph_of(roots: Iterable[torch.Tensor], seen: set[Any]) -> Iterator[Any]:
    """The autograd nodes behind these tensors, less those in `seen`, which grows."""
    pending = [tensor.grad_fn for tensor in roots]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            pending += [following for following, _ in node.next_functions]


def leaves_of(roots: list[torch.Tensor]) -> list[torch.Tensor]:
    """The tensors that a backward from these would give gradients to."""
    behind = (node.variable for node in graph_of(roots, set()) if hasattr(node, "variable"))
    return [*(root for root in roots if root.is_leaf), *behind]


def _holds_changed_tensor(node: Any) -> bool:
    for name in compat.saved_tensor_names(node) or ["saved_tensors"]:
        try:
            getattr(node, name, None)
        except RuntimeError as error:
            if is_inplace_error(error):
                return True
    return False


def is_inplace_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error)


def is_freed_graph_error(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "backward through the graph a second time" in str(error)
