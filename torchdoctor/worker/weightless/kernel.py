"""Size before allocating: past an allowance, results are blank, and so is whatever is computed from a blank."""

import math
from typing import Any

import torch

from torchdoctor.records.units import MIB
from torchdoctor.worker import compat
from torchdoctor.worker.tracing.events import Op, Origin
from torchdoctor.worker.tracing.storages import facts, ledger
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless import blanks, estimates

# Lengths, masks and indices keep their values whatever the allowance, so `.item()` and packing work.
ALWAYS_REAL = MIB
_OUT_OF_MEMORY = ("can't allocate memory", "not enough memory")


class Weightless:
    def __init__(self) -> None:
        self.allowance = 0  # bytes of real tensors that may be alive at once
        self.ceiling = math.inf  # `memplan` holds the allowance down, whatever the loader would grant
        self.blanks_made = 0
        self.values_guessed: list[Origin | None] = []
        self._shapes: dict[Any, Any] = {}

    def install(self, allowance: int) -> None:
        """Before the simulator, so as to lie beneath it."""
        self.allowance = allowance
        tracer.kernel = self._run
        blanks.copy_by_size()

    def _run(self, op: Op) -> Any:
        if self.blanks_made and not op.info.ignores_values and any(facts(tensor).blank for _, tensor in op.inputs):
            return self._run_on_blanks(op)
        size = estimates.result_bytes(op)
        if size > ALWAYS_REAL and ledger.real_bytes + size > min(self.allowance, self.ceiling) and _is_ordinary(op):
            try:
                return self._blank_result(op)
            except NotImplementedError:  # its shape depends on values, and there are some
                return op.run()
        try:
            return op.run()
        except RuntimeError as error:  # the estimate was too low
            if op.info.written or not any(text in str(error) for text in _OUT_OF_MEMORY):
                raise
        return self._blank_result(op)

    def _run_on_blanks(self, op: Op) -> Any:
        name = op.info.name
        if torch.Tag.inplace_view in op.operator.tags:  # touches no data
            return op.run()
        if op.info.written:
            targets = [op.argument(argument) for argument in op.info.arguments if argument in op.info.written]
            for tensor in op.written():
                blanks.release(tensor)
            if not op.info.fresh_results:
                return None
            if not any(op.info.fresh_results):
                return targets[0] if len(targets) == 1 else tuple(targets)
        if name in ("_local_scalar_dense", "equal", "allclose"):
            self.values_guessed.append(op.origin)
            return op.run() if name == "_local_scalar_dense" else False
        if name == "_pack_padded_sequence":  # has no meta kernel, and the lengths are real
            data, lengths, batch_first = op.args
            sizes = op.operator(torch.empty(*data.shape[:2], 1), lengths, batch_first)[1]
            packed = torch.empty(int(lengths.sum()), *data.shape[2:], dtype=data.dtype, device="meta")
            return blanks.blank_like(packed), sizes
        return self._blank_result(op)

    def _blank_result(self, op: Op) -> Any:
        key = op.operator, _signature(op.args), _signature(tuple(op.kwargs.items()))
        if key not in self._shapes:
            args, kwargs = compat.tree_map(_to_meta, (op.args, op.kwargs))
            if not op.inputs:
                kwargs = {**kwargs, "device": "meta"}
            self._shapes[key] = op.operator(*args, **kwargs)
        self.blanks_made += 1
        return compat.tree_map(lambda v: blanks.blank_like(v) if isinstance(v, torch.Tensor) else v, self._shapes[key])


weightless = Weightless()


def _is_ordinary(op: Op) -> bool:
    on_host = op.kwargs.get("device") is None or op.kwargs["device"].type == "cpu"
    return (
        on_host and op.info.name != "lift_fresh" and all(t.is_cpu and t.layout == torch.strided for _, t in op.inputs)
    )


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
