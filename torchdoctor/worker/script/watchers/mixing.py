"""Whether samples influence one another: `check`'s experiment, on a copy of the model and the script's own batch."""

import contextlib
import copy
import io
import random
import re
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy
import torch
from torch import nn

from torchdoctor.records.batch import Mixing
from torchdoctor.records.job import Recipe
from torchdoctor.records.progress import Remark
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import independence
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.probes import batches
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.script import scopes
from torchdoctor.worker.script.loaders import Loaders
from torchdoctor.worker.script.loop import Forward, Loop, Watcher
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.script.watchers.sources import Sources
from torchdoctor.worker.subject import step, subject
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import holdings, layers
from torchdoctor.worker.tracing.containers import tensors_in
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import Observer, tracer

SAMPLES = (5, 7)  # primes, of which one is no other axis's size
MAX_MODELS = 8
_WRAPPERS = {"DataParallel", "DistributedDataParallel", "OptimizedModule"}
_ALONG_AN_AXIS = {"softmax", "log_softmax", "normalize", "mean", "sum", "std", "var", "norm", "max"}
_LENGTH_WORD = re.compile(
    r"(max_|n_?|num_)?(seq(uence)?_?(len|length|size)|(time_?)steps|look_?back|window(_size|_len)?)|bptt|block_size",
    re.IGNORECASE,
)


class Samples(Watcher):
    def __init__(self, loop: Loop, loaders: Loaders, sources: Sources) -> None:
        super().__init__(loop)
        self._loaders, self._sources = loaders, sources
        self._probed: set[Any] = set()
        self._reshapes: set[Any] = set()
        self._failure: Remark | None = None

    def forward_starting(self, forward: Forward) -> None:
        model = forward.model
        while type(model).__name__ in _WRAPPERS:
            model = next(model.children())
        key = type(model), layers.construction_of(model).site
        is_one_layer = layers.is_builtin(model) and not any(model.children()) and not hasattr(model, "batch_first")
        if key in self._probed or len(self._probed) >= MAX_MODELS or is_one_layer or forward.use.calls > 2:
            return
        given = forward.tensors()
        if (
            not given
            or given[0].dim() == 0
            or len(given[0]) < 2
            or not all(map(is_readable, [*given, *model.parameters()]))
        ):
            return
        self._probed.add(key)
        name = forward.use.name
        if subject.weight_bytes(model) > subject.weights_limit():
            channel.send(Remark(f"`{name}` is too large to copy, so it was not tested for mixing samples"))
            return
        axis, evidence = self._batch_axis(given[0], model)
        try:
            with self._aside(given[0].device):
                inputs = replace(
                    Inputs.of(model, forward.args, forward.kwargs), batch_axis=axis, batch_evidence=evidence
                )
                found = _experiment(model, inputs)
        except Exception as error:
            channel.debug(error)
            self._failure = Remark(f"`{name}` could not be tested for mixing samples", failures.reason(error))
            return
        for mixing in found:
            channel.send(mixing)

    def forward_done(self, forward: Forward, output: Any) -> None:
        if self._failure:  # had the real call failed too, that would be the news
            channel.send(self._failure)
            self._failure = None

    def called(self, call: Call, result: Any) -> None:
        """A reshape in the loop is out of the experiment's sight, but swapping the first two sizes gives it away."""
        if call.name not in ("view", "reshape") or not call.origin.direct or call.origin.in_forward:
            return
        if not isinstance(result, torch.Tensor) or min(result.dim(), call.args[0].dim()) < 2 or result.is_nested:
            return
        (count, steps), (first, second) = call.args[0].shape[:2], result.shape[:2]
        if second != count or first == count or 1 in (first, second) or call.origin.site in self._reshapes:
            return
        self._reshapes.add(call.origin.site)
        evidence = next((words for size, words in self._batch_sizes() if size == count), None)
        if result.dim() > 2 and (evidence or (first == steps and call.args[0].dim() == result.dim())):
            channel.send(Mixing(call.origin.describe(), False, True, 0.0, evidence, False, False))

    def _batch_sizes(self) -> Iterator[tuple[int | None, str]]:
        yield self._loaders.batch_size, f"the DataLoader's batch size is {self._loaders.batch_size}"
        for binding in list(scopes.bindings())[::-1]:
            if type(binding.value) is int and vocabulary.BATCH_WORD.fullmatch(binding.name) and binding.name != "b":
                yield binding.value, f"`{binding.path}` is {binding.value}"

    def _batch_axis(self, lead: torch.Tensor, model: nn.Module) -> tuple[int | None, str | None]:
        has_layout = any(hasattr(module, "batch_first") for module in model.modules())
        axes = range(2 if has_layout and lead.dim() > 1 + lead.is_floating_point() else 1)
        for size, words in self._batch_sizes():
            if len(matching := [axis for axis in axes if lead.shape[axis] == size]) == 1:
                return matching[0], words
        for binding in scopes.bindings() if len(axes) == 2 and lead.shape[0] != lead.shape[1] else ():
            if type(binding.value) is int and binding.value in lead.shape[:2] and _LENGTH_WORD.fullmatch(binding.name):
                return 1 - lead.shape.index(binding.value), f"`{binding.path}` is {binding.value}, like the other axis"
        source = self._sources.of(lead)
        if source and source.gathered and source.gathered.site and source.shape == lead.shape and lead.is_contiguous():
            return 0, f"line {source.gathered.site.line} gathers samples along it"
        return None, None

    @contextlib.contextmanager
    def _aside(self, device: torch.device) -> Iterator[None]:
        """Leave no trace: not in the random numbers to come, the script's output, or what is being watched."""
        resume, states = self.loop.look_away(), (random.getstate(), numpy.random.get_state(), torch.get_rng_state())
        on_gpu = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        quiet = contextlib.redirect_stdout(io.StringIO())
        try:
            with compat.functions_on(), torch.no_grad(), quiet, warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield
        finally:
            random.setstate(states[0])
            numpy.random.set_state(states[1])
            torch.set_rng_state(states[2])
            if on_gpu is not None:
                torch.get_device_module(device).set_rng_state(on_gpu, device)
            torch.clear_autocast_cache()
            violations.forget()
            resume()


def _experiment(model: nn.Module, inputs: Inputs) -> list[Mixing]:
    copies: dict[int, Any] = {}
    twin = _copy(model, copies)
    for module in twin, *(held.value for held in holdings.holdings(twin) if isinstance(held.value, nn.Module)):
        module.eval()
    layers.name_layers(twin, layers.path_of(model))
    step.perturb(twin)
    inputs = inputs.changed(lambda _, tensor: _without_nan(_plain(tensor)))
    lead = independence.lead_of(inputs)
    assert lead is not None
    with channel.held_back() as held, tracer.watching(_Fence(copies)) as fence:
        count = next((size for size in SAMPLES if size not in lead.shape), SAMPLES[0])
        if inputs.batch_evidence and lead.shape[inputs.batch_axis] > count:
            with contextlib.suppress(Exception):  # the model may have its batch size built in
                smaller = subject.for_probes(inputs, Recipe(batch=count))
                independence.outputs_for(twin, smaller)
                inputs = smaller
        batches.probe(_Copy(cast(Any, None), Recipe(), twin, inputs))
    found = [seen for seen in held if isinstance(seen, Mixing)]
    return [_weighed(seen) for seen in found if seen.evidence or not (seen.sequence_first and fence.saw_one_sequence)]


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in full precision, and off a simulated device, since the experiment's own tensors are on the CPU."""
    narrow = tensor.is_floating_point() and tensor.element_size() < 4
    dtype, device = torch.float32 if narrow else tensor.dtype, "cpu" if machine.simulated else tensor.device
    return tensor.detach().to(device, dtype, copy=True)


def _without_nan(tensor: torch.Tensor) -> torch.Tensor:
    is_dense = tensor.is_floating_point() and tensor.layout == torch.strided
    return torch.where(tensor.isnan(), torch.rand_like(tensor), tensor) if is_dense else tensor


def _weighed(seen: Mixing) -> Mixing:
    """With no word on what axis 0 is, it may well be the nodes of a graph or the steps of one sequence."""
    is_slip = seen.evidence or seen.by_reshape or (seen.first and seen.first.name in _ALONG_AN_AXIS)
    return replace(seen, deliberate=seen.deliberate or not is_slip)


class _Copy(subject.Subject):
    """The script has built the model, so there is no builder to ask and nothing to guess."""

    def __post_init__(self) -> None: ...


class _Fence(Observer):
    """A closure may lead from the copy back to the script's own layers, whose state must not change."""

    def __init__(self, copies: dict[int, Any]) -> None:
        self._originals = set(copies)
        self.saw_one_sequence = False

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if id(module) in self._originals:
            raise RuntimeError("a copy of it still calls the original's layers")
        if getattr(module, "batch_first", True) is False and args and isinstance(args[0], torch.Tensor):
            self.saw_one_sequence |= args[0].dim() < 3 or args[0].shape[1] == 1


def _copy(value: Any, copies: dict[int, Any]) -> Any:
    """Modules, tensors, generators and containers. `deepcopy` would refuse a kept graph, and copy a whole trainer."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, nn.Module):
        copies[id(value)] = twin = object.__new__(type(value))
        vars(twin).update({name: _copy(part, copies) for name, part in vars(value).items()})
        for table in compat.HOOK_TABLES:  # the script's own hooks write to its variables
            hooks = getattr(twin, table)
            for key in [key for key, hook in hooks.items() if not type(hook).__module__.startswith("torch.")]:
                del hooks[key]
    elif isinstance(value, torch.Tensor):
        twin = _plain(value)
        copies[id(value)] = twin = nn.Parameter(twin, value.requires_grad) if type(value) is nn.Parameter else twin
    elif isinstance(value, torch.Generator):
        twin = value.clone_state()
    elif isinstance(value, random.Random | numpy.random.Generator | numpy.random.RandomState):
        twin = copy.deepcopy(value)
    elif isinstance(value, dict):
        twin = copy.copy(value)
        dict.update(twin, {key: _copy(part, copies) for key, part in value.items()})
    elif type(value) in holdings.CONTAINERS:
        holds_state = tensors_in([list(value)]) or any(isinstance(part, nn.Module) for part in value)
        twin = type(value)(_copy(part, copies) for part in value) if holds_state else copy.copy(value)
    elif isinstance(getattr(value, "__self__", None), nn.Module) and hasattr(value, "__func__"):
        twin = value.__func__.__get__(_copy(value.__self__, copies))
    else:
        twin = value
    return twin
