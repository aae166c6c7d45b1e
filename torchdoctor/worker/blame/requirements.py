"""What a failed operation wanted, read from its arguments and never from the wording of its message."""

import ast
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from torchdoctor.source import mentions, syntax
from torchdoctor.worker import channel, compat
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import failed_calls, failed_modules


@dataclass(frozen=True)
class Requirement:
    """`size`: an axis is `got` and must be `want`. `bound`: integers must be below `want`. `grow`: too small."""

    kind: Literal["size", "rank", "bound", "grow", "integers", "floats"]
    got: int = 0
    want: int = 0
    meaning: str = ""  # for a size that a layer fixes: what it counts
    of_state: bool = False  # of a recurrent layer, and not of its input


def requirements_of(error: BaseException) -> list[Requirement]:
    found: list[Requirement] = []
    modules = failed_modules(error)
    with compat.functions_off():
        try:
            if modules:
                found += _of_layer(*modules[0])
            for call in () if isinstance(error, TypeError) else failed_calls(error):
                reader = next(
                    (read for names, read in _READERS if call.name.strip("_").startswith(names)), _elementwise
                )
                found += reader(call)
            if not failed_calls(error):
                found += _of_check(error)
            if type(error).__name__ == "EinopsError":  # most often, an axis that does not divide into windows
                found.append(Requirement("grow"))
        except (AttributeError, IndexError, TypeError):  # it was given something that is no tensor
            pass
    return [
        requirement
        for requirement in dict.fromkeys(found)
        if requirement.kind not in ("size", "rank") or requirement.got != requirement.want
    ]


def _needs_floats(data: torch.Tensor, features: int = 0) -> Iterator[Requirement]:
    if not data.is_floating_point():
        yield Requirement("floats", want=features)


def _of_layer(layer: nn.Module, given: tuple[Any, ...]) -> Iterator[Requirement]:
    is_packed = isinstance(given[0], nn.utils.rnn.PackedSequence)
    data: Any = given[0].data if is_packed else given[0]
    if isinstance(layer, compat.RNNBase | compat.RNNCellBase):
        yield from _needs_floats(data, layer.input_size)
        yield Requirement("size", data.shape[-1], layer.input_size, "input features")
        state = given[1][0] if len(given) > 1 and isinstance(given[1], tuple | list) else (*given, None)[1]
        if isinstance(state, torch.Tensor):
            yield Requirement("size", state.shape[-1], layer.hidden_size, "state features", of_state=True)
            if isinstance(layer, compat.RNNBase) and state.dim() == data.dim() + is_packed == 3:
                samples = int(given[0].batch_sizes[0]) if is_packed else data.shape[0 if layer.batch_first else 1]
                layers = layer.num_layers * (1 + layer.bidirectional)
                yield Requirement("size", state.shape[0], layers, "layers of state", of_state=True)
                yield Requirement("size", state.shape[1], samples, "samples of state", of_state=True)
    elif isinstance(layer, nn.MultiheadAttention):
        for tensor, width in zip(given, (layer.embed_dim, layer.kdim, layer.vdim), strict=False):
            yield Requirement("size", tensor.shape[-1], width, "features")
    elif isinstance(layer, nn.Transformer):
        yield from (Requirement("size", tensor.shape[-1], layer.d_model, "features") for tensor in given[:2])


def _linear(call: Call) -> Iterator[Requirement]:
    data, weight = call.argument(0, "input"), call.argument(1, "weight")
    yield from _needs_floats(data, weight.shape[-1])
    yield Requirement("size", data.shape[-1], weight.shape[-1], "features")


def _bilinear(call: Call) -> Iterator[Requirement]:
    for data, width in zip(call.args[:2], call.args[2].shape[1:], strict=True):
        yield Requirement("size", data.shape[-1], width, "features")


def _convolution(call: Call) -> Iterator[Requirement]:
    data, weight = call.argument(0, "input"), call.argument(1, "weight")
    yield from _needs_floats(data)
    channels = weight.shape[0] if "transpose" in call.name else weight.shape[1] * call.argument(6, "groups", 1)
    if data.dim() != weight.dim():
        yield Requirement("rank", data.dim(), weight.dim())
    elif data.shape[1] != channels:
        yield Requirement("size", data.shape[1], channels, "channels")
    else:
        yield Requirement("grow")


def _channel_norm(call: Call) -> Iterator[Requirement]:
    data, *statistics = call.tensors()
    if statistics and data.dim() > 1 and data.shape[1] != statistics[0].numel():
        yield Requirement("size", data.shape[1], statistics[0].numel(), "channels")
    else:
        yield Requirement("grow")


def _layer_norm(call: Call) -> Iterator[Requirement]:
    data, wanted = call.args[0], call.argument(1, "normalized_shape")
    yield from (Requirement("size", a, b, "features") for a, b in zip(data.shape[::-1], wanted[::-1], strict=False))


def _product(call: Call) -> Iterator[Requirement]:
    left, right = call.tensors()[-2:]
    yield from _either(left.shape[-1], right.shape[-2 if right.dim() > 1 else 0])
    yield from _broadcast([left.shape[:-2], right.shape[:-2]])


def _einsum(call: Call) -> Iterator[Requirement]:
    sizes: dict[str, int] = {}
    for letters, tensor in zip(
        call.args[0].replace(" ", "").partition("->")[0].split(","), call.tensors(), strict=False
    ):
        for letter, size in zip(letters.rpartition("...")[2][::-1], tensor.shape[::-1], strict=False):
            yield from _either(sizes.setdefault(letter, size), size)


def _embedding(call: Call) -> Iterator[Requirement]:
    indices, table = sorted(call.tensors()[:2], key=lambda tensor: isinstance(tensor, nn.Parameter))
    if indices.is_floating_point():
        yield Requirement("integers")
    else:
        yield Requirement("bound", want=table.shape[0])
        yield Requirement("size", indices.shape[-1], min(indices.shape[-1], table.shape[0]))  # they may be positions


def _reshape(call: Call) -> Iterator[Requirement]:
    data, sizes = call.args[0], call.args[1] if isinstance(call.args[1], list | tuple) else call.args[1:]
    if call.name == "unflatten":
        yield Requirement("size", data.shape[call.args[1]], abs(math.prod(call.args[2])))
    elif sizes[0] == -1:
        yield Requirement("size", math.prod(data.shape[1:]), abs(math.prod(sizes)))
    else:
        fixed = abs(math.prod(sizes))
        yield Requirement("size", data.numel(), fixed * (math.ceil(data.numel() / fixed) if -1 in sizes else 1))


def _expand(call: Call) -> Iterator[Requirement]:
    sizes = call.args[1] if isinstance(call.args[1], list | tuple) else call.args[1:]
    pairs = zip(call.args[0].shape[::-1], sizes[::-1], strict=False)
    yield from (Requirement("size", got, want) for got, want in pairs if got != 1 and want != -1)


def _joined(call: Call) -> Iterator[Requirement]:
    shapes, axis = [list(tensor.shape) for tensor in call.args[0]], call.argument(1, "dim", 0)
    for first, second in itertools.pairwise(shapes):
        for position, pair in enumerate(zip(first, second, strict=False)):
            if call.name == "stack" or position != axis % len(first):
                yield from _either(*pair)
    yield Requirement("grow")  # skip connections line up only at sizes that halve evenly


def _elementwise(call: Call) -> Iterator[Requirement]:
    yield from _broadcast([tensor.shape for tensor in call.tensors()])


def _broadcast(shapes: list[torch.Size]) -> Iterator[Requirement]:
    for first, second in itertools.combinations(shapes[:3], 2):
        for pair in zip(first[::-1], second[::-1], strict=False):
            if 1 not in pair:
                yield from _either(*pair)


def _either(first: int, second: int) -> Iterator[Requirement]:
    yield Requirement("size", first, second)
    yield Requirement("size", second, first)


def _of_check(error: BaseException) -> Iterator[Requirement]:
    """An `assert` or `raise` of the model's own: the numbers that its condition compares."""
    frames, places = sites.frames_of(error), sites.raised_at(error)
    frame = next((frame for frame in frames if sites.is_users(frame.f_code.co_filename)), None)
    test = mentions.condition_at(places[0].span) if places else None
    for comparison in ast.walk(test) if test and frame else ():
        if isinstance(comparison, ast.Compare):
            sides = [_number(side, frame) for side in (comparison.left, comparison.comparators[0])]
            if isinstance(comparison.left, ast.BinOp) and isinstance(comparison.left.op, ast.Mod):
                size, divisor = _number(comparison.left.left, frame), _number(comparison.left.right, frame)
                sides = [size, size and divisor and [math.ceil(size[0] / divisor[0]) * divisor[0]]]
            is_rank = any(syntax.last_name(node) in ("dim", "ndim", "len") for node in ast.walk(comparison))
            for pair in zip(sides[0], sides[1], strict=False):
                yield from [Requirement("rank", *pair)] if is_rank else _either(*pair)


def _number(node: ast.expr, frame: Any) -> list[int]:
    value: Any = None
    with channel.tolerating():
        value = eval(compile(ast.Expression(node), "<condition>", "eval"), frame.f_globals, frame.f_locals)
    return [item for item in (value if isinstance(value, tuple | list) else [value]) if type(item) is int and item > 0]


_READERS: list[tuple[tuple[str, ...], Callable[[Call], Iterator[Requirement]]]] = [
    (("linear",), _linear),
    (("bilinear",), _bilinear),
    (("conv",), _convolution),
    (("batch_norm", "instance_norm", "group_norm", "prelu"), _channel_norm),
    (("layer_norm", "rms_norm"), _layer_norm),
    (("matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "mv"), _product),
    (("einsum",), _einsum),
    (("embedding",), _embedding),
    (("view", "reshape", "unflatten"), _reshape),
    (("expand_as",), _elementwise),
    (("expand",), _expand),
    (("cat", "concat", "stack"), _joined),
    (
        ("max_pool", "avg_pool", "lp_pool", "unfold", "pad", "topk", "getitem", "select"),
        lambda _: iter([Requirement("grow")]),
    ),
]
