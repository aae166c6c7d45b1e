"""Turn what a real accelerator raises into the observations that the simulator makes, for the same rules."""

import re

import torch

from torchdoctor.records.device import RefusalKind
from torchdoctor.records.reasons import Reason
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import HOST, REASON
from torchdoctor.worker.tracing.events import Call, Op
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer, failed_calls

_MISMATCH = re.compile(
    r"same device|expected device|two devices|Input type \(.*\) and (weight|bias) type|Placeholder storage"
    r"|expected a CUDA device|is_cuda\(\)|CPU [sS]calar|is on \w+, but expected|with device type|be on GPU"
)
_REFUSALS: tuple[tuple[str, RefusalKind, str], ...] = (
    (r"device type tensor to numpy", "needs-cpu", "call `.cpu()` first, or stay in torch"),
    (r"1D CPU int64|(be|implemented) on (cpu|CPU)|CPU tensors can be pinned", "needs-cpu", "call `.cpu()` on it first"),
    (r"doesn't support float64", "float64", "convert with `.float()` before it reaches mps"),
    (r"not currently implemented for the MPS|Adaptive pool MPS", "missing-kernel", "move this operation to the CPU"),
    (r"RNN backward can only be called in training", "cudnn-eval", "call `.train()` on the RNN first"),
    (r"device type for generator", "unsupported", "make it with `torch.Generator(device)`"),
    (r"unsafe to autocast", "unsupported", "use `binary_cross_entropy_with_logits` on the raw scores"),
    (r"cuda\w*\" not implemented for|cuFFT only supports", "unsupported", "convert with `.float()` first"),
    (r"No available kernel", "unsupported", "run it under autocast, or allow `EFFICIENT_ATTENTION` too"),
    (r"arguments from the 'CUDA' backend", "unsupported", "call it on `.cpu()` tensors"),
    (r"re-initialize CUDA in forked", "unsupported", "keep the data set on the CPU, or start workers with `spawn`"),
)


def refusal_in(text: str) -> tuple[RefusalKind, str] | None:
    """The kind of refusal that an error's text stands for, and its remedy."""
    return next(((kind, remedy) for pattern, kind, remedy in _REFUSALS if re.search(pattern, text)), None)


class RealErrors(Observer):
    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if outputs and outputs[0].is_cpu and not op.info.written and all(tensor.is_cpu for _, tensor in op.inputs):
            violations.note_parent(op, outputs)

    def failed(self, call: Call, error: Exception) -> None:
        if len(failed_calls(error)) > 1:  # the innermost call has been asked
            return
        text = " ".join(str(error).split())
        detail = text.partition(". ")[0].rstrip(".")
        named = [("", tensor) for tensor in call.tensors()]
        if refusal := refusal_in(text):
            doubles = (tensor for _, tensor in named if tensor.dtype is torch.float64 and refusal[0] == "float64")
            violations.refuse(refusal[0], detail, refusal[1], next(doubles, None), call.origin)
        elif _MISMATCH.search(text) and len({facts(tensor).device for _, tensor in named}) > 1:
            first = facts(named[0][1]).device
            stray = max(
                named,
                key=lambda item: (facts(item[1]).device == HOST, item[1].dim() > 0, facts(item[1]).device != first),
            )
            violations.mismatch(named, stray)
        else:
            return
        vars(error)[REASON] = Reason("device-refused", detail=call.origin.describe().title)
