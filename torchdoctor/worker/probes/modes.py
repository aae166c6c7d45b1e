"""What stays on in eval mode, and what the model hands to its loss."""

import re

import torch

from torchdoctor.records.mode import DropoutInEval
from torchdoctor.source import mentions
from torchdoctor.worker import channel
from torchdoctor.worker.analyses import activations
from torchdoctor.worker.providers.file import examples
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.events import Call
from torchdoctor.worker.tracing.tracer import Observer, tracer

_ON_PURPOSE = re.compile(r"\bmc|mc_?drop|monte|bayes|uncertain|pre_?net|always|test.time|inference", re.IGNORECASE)


def dropout_probability(call: Call) -> float:
    """0 for any other call, and for dropout that is switched off."""
    if call.name == "scaled_dot_product_attention":
        return float(call.argument(4, "dropout_p", 0))
    if "dropout" in call.name and call.argument(2, "training", call.kwargs.get("train", False)):
        return float(call.argument(1, "p", 0))
    return 0


class _Dropouts(Observer):
    def __init__(self, subject: Subject) -> None:
        self._owned = set(subject.model.modules())

    def calling(self, call: Call) -> None:
        module, site = call.origin.module, call.origin.site
        if not (probability := dropout_probability(call)) or module is None or site is None:
            return
        if (
            module in self._owned or layers.construction_of(module).in_forward
        ):  # otherwise the fault is that it is not owned
            # A module of the model's that is still in training mode has been kept so.
            kept_on = module in self._owned and module.training
            deliberate = kept_on or bool(_ON_PURPOSE.search(mentions.surroundings(site.span)))
            channel.send(DropoutInEval(call.origin.describe(), probability, deliberate))


def probe_dropout(subject: Subject) -> None:
    channel.stage("running in eval mode")
    subject.model.eval()
    with tracer.watching(_Dropouts(subject)):
        subject.forward()


def probe_activations(subject: Subject) -> None:
    channel.stage("following activations")
    subject.model.train()
    with tracer.watching(activations.Activations()):
        output = subject.forward()
    if isinstance(output, torch.Tensor) and activations.is_squashed(output):
        for loss in examples.losses_after(subject.builder):
            activations.meet(output, loss.name, loss)
