"""Notice a softmax or sigmoid whose result goes into something that applies its own."""

from typing import Any

import torch

from torchdoctor.records.common import Operation
from torchdoctor.records.mode import DoubleActivation
from torchdoctor.worker import channel, compat
from torchdoctor.worker.tracing.events import Call, Op
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer

_SQUASHES = {"softmax": "softmax", "sigmoid": "sigmoid", "sigmoid_": "sigmoid"}
_NEVER_SQUASHED = {"cross_entropy", "nll_loss", "binary_cross_entropy_with_logits"}
_WRONG_AFTER = {
    "softmax": {*_NEVER_SQUASHED, "kl_div", "ctc_loss", "log_softmax", "softmax"},
    "sigmoid": {*_NEVER_SQUASHED, "multilabel_soft_margin_loss", "sigmoid"},
}
_FUNCTION_OF = {
    "CrossEntropyLoss": "cross_entropy",
    "NLLLoss": "nll_loss",
    "KLDivLoss": "kl_div",
    "CTCLoss": "ctc_loss",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
    "MultiLabelSoftMarginLoss": "multilabel_soft_margin_loss",
}


class Activations(Observer):
    def calling(self, call: Call) -> None:
        scores = call.argument(0, "input")
        if call.outermost and isinstance(scores, torch.Tensor) and scores.requires_grad and facts(scores).activation:
            meet(scores, call.name, call.origin.describe())

    def called(self, call: Call, result: Any) -> None:
        if call.outermost and call.name in _SQUASHES and isinstance(result, torch.Tensor):
            facts(result).activation = _SQUASHES[call.name], call.origin

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.name in ("clone", "_to_copy"):
            facts(outputs[0]).activation = facts(op.args[0]).activation
        elif op.info.written:
            for tensor in op.written():
                facts(tensor).activation = None


def meet(scores: torch.Tensor, function: str, operation: Operation) -> None:
    """`scores` are handed to this function, or to a loss class of this name."""
    with compat.functions_off():
        activation = facts(scores).activation
    if activation and _FUNCTION_OF.get(function, function) in _WRONG_AFTER[activation[0]]:
        channel.send(DoubleActivation(activation[1].describe(), activation[0], operation))


def is_squashed(tensor: torch.Tensor) -> bool:
    with compat.functions_off():
        return facts(tensor).activation is not None
