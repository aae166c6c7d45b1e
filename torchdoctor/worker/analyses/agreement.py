"""Run the same weights and inputs in two places, and name the first operation whose results part."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from torchdoctor.records.common import Operation
from torchdoctor.records.precision import Disagreement
from torchdoctor.worker import compat
from torchdoctor.worker.devices.autocast import without_autocast
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.subject import preparation
from torchdoctor.worker.subject.step import Step, random_projection, reseed
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.events import Call, Origin
from torchdoctor.worker.tracing.tracer import Observer, tracer, unobserved

# Rounding alone is a thousand times smaller. A gradient also moves when it tips a ReLU or a maximum the other way.
OUTPUT_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.05
# A model may amplify rounding: it is allowed this many times what a nudge of its weights does on the reference.
AMPLIFICATION, NUDGE = 10, 8
# A gradient that is zero in theory, like that of a bias before a normalisation, is all rounding.
NEGLIGIBLE = 0.001
MAX_SAMPLE = 4096
Values = dict[Any, torch.Tensor]


class Side(NamedTuple):
    device: str
    dtype: torch.dtype | None = None  # None leaves the model's own

    def __str__(self) -> str:
        return self.device + (f" in {str(self.dtype).removeprefix('torch.')}" if self.dtype else "")


class Results(NamedTuple):
    outputs: Values
    gradients: Values


class Unsteady(Exception):
    """The model does not agree with itself."""


def compare(subject: Subject, reference: Side, other: Side) -> Disagreement | None:
    runs = _Runs(subject)
    expected, nudged = runs.run(reference), runs.run(reference, nudge=True)
    if max(_differences(expected.outputs, nudged.outputs, 0).values(), default=0) > OUTPUT_TOLERANCE:
        raise Unsteady
    got, floors = runs.run(other), (0, NEGLIGIBLE * max(map(_size, expected.gradients.values()), default=0))
    for part, least in enumerate((OUTPUT_TOLERANCE, GRADIENT_TOLERANCE)):
        noise = _differences(expected[part], nudged[part], floors[part])
        for name, difference in _differences(expected[part], got[part], floors[part]).items():
            if difference > (tolerance := max(least, AMPLIFICATION * noise.get(name, math.inf))):
                first, in_backward = _first_to_part(runs, (reference, other), tolerance, floors)
                return Disagreement(str(reference), str(other), name, difference, tolerance, first, in_backward)
    return None


def _first_to_part(
    runs: "_Runs", sides: tuple[Side, Side], tolerance: float, floors: tuple[float, float]
) -> tuple[Operation | None, bool]:
    traces = _Trace(), _Trace()
    for side, trace in zip(sides, traces, strict=True):
        runs.run(side, observer=trace)
    for in_backward in False, True:
        expected, got = (trace.results[in_backward] for trace in traces)
        for (call, _), difference in _differences(expected, got, floors[in_backward]).items():
            if difference > tolerance:
                return traces[1].origins[call].describe(), in_backward
    return None, False


def _differences(expected: Values, got: Values, floor: float) -> dict[Any, float]:
    with unobserved():
        shared = ((key, value) for key, value in expected.items() if key in got)
        return {key: _gap(value, got[key]) / (max(_size(value), floor) or 1) for key, value in shared}


def _size(values: torch.Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).square().mean().sqrt())


def _gap(expected: torch.Tensor, got: torch.Tensor) -> float:
    if expected.shape != got.shape:
        return math.inf
    same = (expected == got) | (expected.isnan() & got.isnan())
    return float((expected - got).masked_fill(same, 0).square().mean().sqrt().nan_to_num(math.inf, math.inf))


def _kept(tensor: torch.Tensor | None, limit: int | None = None) -> torch.Tensor | None:
    if tensor is None or not tensor.is_floating_point() or tensor.is_nested or not tensor.numel():
        return None
    with unobserved():
        values = (tensor if tensor.layout == torch.strided else tensor.to_dense()).flatten()
        return values[:: values.numel() // limit + 1 if limit else 1].cpu().to(torch.float64, copy=True)


class _Runs:
    """Each builds the model afresh, with the first one's weights."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._weights: list[torch.Tensor] | None = None

    def run(self, side: Side, nudge: bool = False, observer: Observer | None = None) -> Results:
        subject = self._subject

        def cast(_: str, tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(side.dtype) if side.dtype and tensor.is_floating_point() else tensor

        with _meaning(side.device), without_autocast():
            model = self._prepare(side, nudge)
            reseed(int(nudge))  # so that a model which draws random numbers gives itself away
            generator = torch.Generator().manual_seed(0)  # the same directions on every device
            loss_of = functools.partial(
                random_projection, draw=lambda like: torch.randn(like.shape, generator=generator, device="cpu").to(like)
            )
            with tracer.watching(observer or Observer()):
                step = Step(model, subject.batch(subject.inputs.changed(cast)), loss_of)
            results = [(name, _kept(tensor)) for name, tensor in step.backward().results().items()]
        parts = results[: len(step.outputs)], results[len(step.outputs) :]
        return Results(*({name: tensor for name, tensor in part if tensor is not None} for part in parts))

    def _prepare(self, side: Side, nudge: bool) -> nn.Module:
        self._subject.rebuild(side.device)
        model = self._subject.model.to(dtype=side.dtype).eval()
        for layer in model.modules():
            if isinstance(layer, compat.RNNBase):  # cuDNN has no backward in eval mode
                layer.train().dropout = 0.0
        loose = [holding.value for holding in holdings.holdings(model) if isinstance(holding.value, torch.Tensor)]
        if self._weights is None:
            preparation.perturb(model)
        with unobserved():
            tensors = [tensor for tensor in (*holdings.state_of(model), *loose) if tensor.is_floating_point()]
            self._weights = self._weights or [tensor.to("cpu", copy=True) for tensor in tensors]
            for tensor, weight in zip(tensors, self._weights, strict=True):
                noise = NUDGE * torch.finfo(weight.dtype).eps * torch.randn_like(weight) if nudge else 0
                tensor.data = (weight * (1 + noise)).to(tensor)
        return model


@contextlib.contextmanager
def _meaning(device: str) -> Iterator[None]:
    """For the while, an accelerator that the code names is this device."""
    outer, machine.kind = machine.kind, device
    try:
        yield
    finally:
        machine.kind = outer


class _Trace(Observer):
    """A sample of what each call gives, and of what its backward gives to each input.

    Calls are matched by their line, since devices break one call into different operators.
    """

    def __init__(self) -> None:
        self.results = Results({}, {})
        self.origins: dict[Any, Origin] = {}
        self._counts = Counter[Any]()
        self._first_node = 0
        self._edges: list[Any] = []

    def calling(self, call: Call) -> None:
        if call.outermost:
            self._first_node = compat.next_node_number()
            self._edges = [(t.grad_fn, t.output_nr) if t.grad_fn else id(t) for t in call.tensors()]

    def called(self, call: Call, result: Any) -> None:
        if not call.outermost or not call.origin.in_forward:
            return
        self._counts[place := (call.origin.site, call.name)] += 1
        key = place, self._counts[place]
        self.origins[key] = call.origin
        outputs = tensors_in((call.args[0] if call.name == "__setitem__" else result,))
        for position, output in enumerate(outputs):
            if "empty" not in call.name and (sample := _kept(output, MAX_SAMPLE)) is not None:
                self.results.outputs[key, position] = sample
        pending, seen = [output.grad_fn for output in outputs], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen or hasattr(node, "variable") or compat.node_number(node) < self._first_node:
                continue
            seen.add(node)
            for slot, edge in enumerate(node.next_functions):
                source = id(edge[0].variable) if hasattr(edge[0], "variable") else edge
                if source in self._edges:
                    node.register_hook(self._adding((key, self._edges.index(source)), slot))
                pending.append(edge[0])

    def _adding(self, key: Any, slot: int) -> Any:
        def add(gradients: tuple[torch.Tensor | None, ...], _: Any) -> None:
            if (sample := _kept(gradients[slot], MAX_SAMPLE)) is not None:
                with unobserved():
                    self.results.gradients[key] = self.results.gradients.get(key, 0) + sample

        return add
