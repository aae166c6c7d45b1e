"""Size before allocating: past an allowance, results are blank, and so is whatever is computed from a blank."""

import contextlib
import math
import warnings
from typing import Any, Literal, NamedTuple

import torch

from torchdoctor.records.units import MIB
from torchdoctor.worker import compat
from torchdoctor.worker.tracing.containers import map_tensors
from torchdoctor.worker.tracing.events import Op, Origin
from torchdoctor.worker.tracing.storages import facts, ledger
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless import blanks, bounds, estimates, layouts

# Lengths, masks and indices keep their values whatever the allowance, so `.item()` and packing work.
ALWAYS_REAL = MIB
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory")
_SANITY_CHECKS = {"all", "isfinite", "_is_all_true"}


class Guess(NamedTuple):
    """A value that was read from a blank, or a size that depends on one and was taken at its largest."""

    origin: Origin | None
    what: Literal["value", "integer", "size"]


class Weightless:
    def __init__(self) -> None:
        self.allowance = 0  # bytes of real tensors that may be alive at once
        self.ceiling = math.inf  # holds the allowance down, whatever the loader would grant
        self.only_sizes = False  # memory is being traced, and no value will be judged
        self.blanks_made = 0
        self.values_guessed: list[Guess] = []
        self._shapes: dict[Any, Any] = {}

    def install(self, allowance: int) -> None:
        """Before the simulator, so as to lie beneath it."""
        self.allowance = allowance
        tracer.kernel = self._run
        blanks.copy_by_size()
        with warnings.catch_warnings():  # torch warns once of a read-only buffer: not in the user's code
            warnings.simplefilter("ignore")
            blanks.blank_storage(1)

    def note_read(self, tensor: torch.Tensor, origin: Origin | None) -> None:
        is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)
        self.values_guessed.append(Guess(origin, "integer" if is_integer else "value"))

    def _run(self, op: Op) -> Any:
        # The state of many small weights, such as adapters, would otherwise add up to gigabytes.
        follows_inputs = not op.info.ignores_values or (
            self.only_sizes and op.info.name == "zeros_like" and tracer.running.optimizer
        )
        if self.blanks_made and follows_inputs and any(facts(tensor).blank for _, tensor in op.inputs):
            return self._run_on_blanks(op)
        size = estimates.result_bytes(op)
        if size > ALWAYS_REAL and ledger.real_bytes + size > min(self.allowance, self.ceiling) and _is_ordinary(op):
            # Failing that, its shape depends on values, and there are some; or the real kernel will say what is wrong.
            with contextlib.suppress(RuntimeError):
                return self._blank_result(op)
        try:
            return op.run()
        except RuntimeError as error:  # the estimate was too low
            if op.info.written or not any(text in str(error) for text in _OUT_OF_MEMORY):
                raise
        return self._blank_result(op)

    def _run_on_blanks(self, op: Op) -> Any:
        name = op.info.name
        if torch.Tag.inplace_view in op.operator.tags:  # touches no data
            return self._resize(op) if name == "resize_" else op.run()
        if op.info.written:
            targets = [op.argument(argument) for argument in op.info.arguments if argument in op.info.written]
            for argument, tensor in op.inputs:
                if argument in op.info.written and argument != "found_inf":  # GradScaler then finds nothing amiss
                    blanks.release(tensor)
            if not op.info.fresh_results:
                return None
            if not any(op.info.fresh_results):
                return targets[0] if len(targets) == 1 else tuple(targets)
        if name == "_local_scalar_dense":
            self.note_read(op.args[0], op.origin)
            return _likely_value(op.args[0])
        if name in ("equal", "allclose"):
            self.values_guessed.append(Guess(op.origin, "value"))
            return False
        if rule := bounds.RULES.get(name):
            shapes = rule(op, lambda: self.values_guessed.append(Guess(op.origin, "size")))
            if shapes is not NotImplemented:
                return _blanks_for(shapes)
        return self._blank_result(op)

    @staticmethod
    def _resize(op: Op) -> Any:
        tensor = op.args[0]
        size = (tensor.storage_offset() + math.prod(op.args[1])) * tensor.element_size()
        if size > facts(tensor).size:
            blanks.resize(compat.storage_of(tensor), size)
        return op.run()

    def _blank_result(self, op: Op) -> Any:
        self.blanks_made += 1
        if op.info.is_foreach and op.info.name not in ("_foreach_norm", "_foreach_max", "_foreach_powsum"):
            return [self._blank_like(tensor) for tensor in op.args[isinstance(op.args[0], int | float)]]
        key = op.operator, _signature(op.args), _signature(tuple(op.kwargs.items()))
        if (shapes := self._shapes.get(key)) is None:
            shapes = self._shapes[key] = layouts.corrected(op, _on_meta(op))
        return _blanks_for(shapes)

    def _blank_like(self, tensor: torch.Tensor) -> torch.Tensor:
        if (shape := self._shapes.get(key := _signature(tensor))) is None:
            shape = self._shapes[key] = torch.empty_like(_to_meta(tensor))
        return blanks.blank_like(shape)


weightless = Weightless()


def _likely_value(scalar: torch.Tensor) -> Any:
    """One that keeps a script going: a loss that can be divided by, a passing sanity check, a valid index."""
    if scalar.dtype == torch.bool:
        origin = facts(scalar).origin
        return origin is not None and origin.name in _SANITY_CHECKS
    return 1.0 if scalar.is_floating_point() or scalar.is_complex() else 0


def _blanks_for(shapes: Any) -> Any:
    return map_tensors(shapes, lambda shape: blanks.blank_like(shape) if shape.is_meta else shape)


def _is_ordinary(op: Op) -> bool:
    on_host = op.kwargs.get("device") is None or op.kwargs["device"].type == "cpu"
    return (
        on_host and op.info.name != "lift_fresh" and all(t.is_cpu and t.layout == torch.strided for _, t in op.inputs)
    )


def _on_meta(op: Op) -> Any:
    args, kwargs = compat.tree_map(_to_meta, (op.args, op.kwargs))
    return op.operator(*args, **(kwargs if op.inputs else {**kwargs, "device": "meta"}))


def _to_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.device):
        return torch.device("meta")
    return None if isinstance(value, torch.Generator) else value


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
