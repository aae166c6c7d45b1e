"""One forward pass as a graph of calls, each with its line, its value and the inputs that it depends on."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from torchdoctor.records.common import Operation, Span
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.containers import tensors_in, tensors_within
from torchdoctor.worker.tracing.events import Call, Op, Origin, is_loss
from torchdoctor.worker.tracing.storages import Facts, facts
from torchdoctor.worker.tracing.tracer import Observer, tracer, unobserved

CASTS = {"to", "float", "half", "double", "bfloat16", "long", "int", "bool", "byte", "type", "type_as", "cpu", "cuda"}
REGROUPS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}
# Each keeps the values, and at most moves them.
VIEWS = CASTS | REGROUPS | {"contiguous", "clone", "transpose", "permute", "movedim", "swapaxes", "t", "T", "mT"}
VIEWS |= {"squeeze", "unsqueeze", "expand", "expand_as"}
READS = {"item", "tolist", "numpy", "array", "__bool__", "__int__", "__float__", "__index__"}
RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"}
LINEAR = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "matmul", "mm", "addmm"}
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "matmul", "pow", "and", "or")
_SPELLINGS = {form + name: name.removeprefix("true") for name in _ARITHMETIC for form in ("", "r", "i")}
_ASSIGNING = {"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC)}
MAX_COPIES = 16  # of one tensor, which a loop may fill an element at a time


@dataclass(eq=False, slots=True)
class Node:
    name: str  # the same for `a + b`, `a += b` and `a.add_(b)`
    call: Call
    ins: list[torch.Tensor]
    makers: "list[Node | None]"  # one for each of `ins`
    parents: "list[Node]"  # the makers of what it reads, and whatever has written there since
    value: Any  # its first result, as it was then; None if there is none that can be compared
    sources: frozenset[str]  # the inputs that it depends on
    is_weighted: bool  # it depends on a parameter
    is_random: bool  # it depends on a draw
    draws: bool
    in_place: bool
    is_own: bool  # the user's model makes this call, and not a library's
    position: int
    key: tuple[Any, ...]  # the same in another pass
    users: "list[Node]" = field(default_factory=list)

    @property
    def origin(self) -> Origin:
        return self.call.origin

    @property
    def site(self) -> sites.Site | None:
        return self.call.origin.site

    @property
    def is_activation(self) -> bool:
        return self.is_weighted and bool(self.sources)

    def describe(self) -> Operation:
        return self.origin.describe()

    def first_through(self, names: set[str]) -> "Node":
        """Back along the first operand, for as long as the calls have one of these names."""
        node = self
        while node.name in names and node.makers and node.makers[0]:
            node = node.makers[0]
        return node


def reach(starts: Iterable[Node], step: Callable[[Node], Iterable[Node]] = lambda node: node.parents) -> list[Node]:
    """The starts and all that the steps lead to, by default their ancestors. The earliest comes first."""
    pending = list(found := set(starts))
    while pending:
        fresh = set(step(pending.pop())) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda node: node.position)


def initialised_at(weight: torch.Tensor) -> Span | None:
    """The line that gave it its values, which may be the one that built its layer."""
    origin = facts(weight).filled
    return sites.span_of(origin.site) if origin and not origin.in_forward else None


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


class Recording(Observer):
    def __init__(self, inputs: dict[str, torch.Tensor]) -> None:
        self.nodes: list[Node] = []
        self.by_key: dict[tuple[Any, ...], Node] = {}
        self.result: Any = None
        self.error: BaseException | None = None  # the nodes before it are still good
        self.scored: torch.Tensor | None = None  # by the caller's loss
        self._inputs = inputs
        self._labels: dict[Facts, str] = {facts(tensor): label for label, tensor in inputs.items()}
        self._made: dict[int, tuple[Node, torch.Tensor]] = {}
        self._sharing: dict[Facts, list[Node]] = defaultdict(list)  # whose values a write there would change
        self._written: dict[Facts, Node] = {}
        self._counts: Counter[Any] = Counter()
        self._depth, self._draws = 0, False

    def label_of(self, tensor: torch.Tensor) -> str | None:
        """If it is an input, or a view of one."""
        return self._labels.get(facts(tensor))

    def maker_of(self, tensor: torch.Tensor) -> Node | None:
        if made := self._made.get(id(tensor)):
            return made[0]
        sharing = self._sharing.get(facts(tensor))  # a custom Function returns another object for the same data
        return sharing[0] if sharing and not sharing[0].in_place and not _is_view(sharing[0]) else None

    def calling(self, call: Call) -> None:
        self._depth += 1
        if self._depth == 1:
            self._draws = False
            if _writes(call) and (tensors := call.tensors()):
                self._save_values(facts(tensors[0]))

    def failed(self, call: Call, error: Exception) -> None:
        self._depth -= 1

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        # Attention is tagged so whether or not it drops anything.
        self._draws |= torch.Tag.nondeterministic_seeded in op.operator.tags and "attention" not in op.info.name

    def called(self, call: Call, result: Any) -> None:
        self._depth -= 1
        if self._depth:
            return
        ins = call.tensors()
        in_place = bool(ins) and _writes(call)
        outs, name = ins[:1] if in_place else tensors_in((result,)), _plain_name(call.name)
        if outs or name in READS:
            self._add(name, call, ins, outs, in_place)

    def _add(self, name: str, call: Call, ins: list[torch.Tensor], outs: list[torch.Tensor], in_place: bool) -> None:
        takes_form = name.endswith("_as") or name == "to"
        read = [] if name.endswith("_like") or name.startswith("new_") else ins[:1] if takes_form else ins
        makers = list(map(self.maker_of, ins))
        writers = (self._written.get(facts(tensor)) for tensor in read)
        parents = list(dict.fromkeys(filter(None, (*makers[: len(read)], *writers))))
        place = id(call.origin.module), call.origin.site, name
        self._counts[place] += 1
        with unobserved():
            value = outs[0].detach() if outs and is_plain(outs[0]) else None
        node = Node(
            name=name,
            call=call,
            ins=ins,
            makers=makers,
            parents=parents,
            value=value,
            sources=frozenset(filter(None, map(self.label_of, read))).union(*(each.sources for each in parents)),
            is_weighted=any(isinstance(t, nn.Parameter) for t in read) or any(each.is_weighted for each in parents),
            is_random=self._draws or any(each.is_random for each in parents),
            draws=self._draws,
            in_place=in_place,
            is_own=call.origin.direct or _is_in_own_module(),
            position=len(self.nodes),
            key=(*place, self._counts[place]),
        )
        for parent in parents:
            parent.users.append(node)
        for tensor in outs:
            if not isinstance(tensor, nn.Parameter):
                self._made[id(tensor)] = node, tensor  # held, so that no other takes its `id`
        if outs:
            self._sharing[facts(outs[0])].append(node)
        if in_place:
            self._written[facts(ins[0])] = node
        self.nodes.append(node)
        self.by_key[node.key] = node

    def _save_values(self, storage: Facts) -> None:
        self._counts[storage] += 1
        with unobserved():
            for node in self._sharing.pop(storage, ()):
                is_kept = node.value is not None and self._counts[storage] <= MAX_COPIES
                node.value = node.value.clone() if is_kept else None

    @functools.cached_property
    def outputs(self) -> list[torch.Tensor]:
        return [tensor for tensor in tensors_within(self.result) if is_plain(tensor) and tensor.numel()]

    @functools.cached_property
    def returned(self) -> list[Node]:
        tensors = [*tensors_within(self.result), *([] if self.scored is None else [self.scored])]
        nodes = (node for tensor in tensors for node in (self._written.get(facts(tensor)), self.maker_of(tensor)))
        return list(dict.fromkeys(filter(None, nodes)))

    @functools.cached_property
    def live(self) -> set[Node]:
        """All that reaches the result."""
        return set(reach(self.returned))

    @functools.cached_property
    def losses(self) -> list[Node]:
        """Calls of torch's own losses that compare a prediction with a target, and count."""
        pairs = (node for node in self.nodes if is_loss(node.call) and len(node.ins) > 1 and node in self.live)
        return [node for node in pairs if node.makers[0] and node.makers[0].is_activation]

    @functools.cached_property
    def head(self) -> Node | None:
        """The prediction, as it was before it was laid out for the loss or the caller."""
        if self.losses and (node := self.losses[0].makers[0]):
            while (node.name in VIEWS or _keeps_most(node)) and node.makers[0]:
                node = node.makers[0]
            return node if node.value is not None else None
        made = (node for node in self.returned if node.sources and node.value is not None)
        arrays = [node for node in made if node.value.is_floating_point() and node.value.numel() > 1]
        layers_behind = [node for node in reach(self.returned) if node.name in LINEAR and node.is_activation]
        return next((node for node in (*arrays, *layers_behind[-1:]) if node.value is not None), None)

    def named(self, names: set[str]) -> list[Node]:
        return [node for node in self.nodes if node.name in names]


@functools.cache
def _plain_name(name: str) -> str:
    return name if name in READS else _SPELLINGS.get(name.strip("_"), name.strip("_"))


def _writes(call: Call) -> bool:
    is_marked = call.name.endswith("_") and not call.name.endswith("__") and call.name != "requires_grad_"
    return is_marked or call.name in _ASSIGNING or call.kwargs.get("inplace") is True


def _is_view(node: Node) -> bool:
    return node.value is not None and any(facts(tensor) is facts(node.value) for tensor in node.ins)


def _keeps_most(node: Node) -> bool:
    """`logits[:, :-1]` and `logits[wanted]`, but not `logits[:, -1]`."""
    if node.name != "getitem" or node.value is None:
        return False
    return len(node.ins) > 1 or 2 * node.value.numel() >= node.ins[0].numel()


def _is_in_own_module() -> bool:
    written = next((module for module in reversed(tracer.running.modules) if not layers.is_builtin(module)), None)
    return written is None or _is_users(type(written))  # type: ignore[arg-type]


@functools.cache
def _is_users(kind: type) -> bool:
    return any(True for base in kind.__mro__ for code in layers.own_code(base) if code.co_name != "__init__")
