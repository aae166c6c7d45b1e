"""Which inputs a caller would leave on the CPU. Nothing says so, and a caller would do what works."""

import contextlib

from torchdoctor.records.common import Observation
from torchdoctor.records.device import Refusal
from torchdoctor.source import mentions
from torchdoctor.worker import channel
from torchdoctor.worker.devices import violations
from torchdoctor.worker.probes.precision import rebuild_on
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.subject.subject import Subject

_CONSTRUCTOR = r"(Float|Double|Long|Int|Byte|Bool)?Tensor"


def settle(subject: Subject, by_experiment: bool) -> None:
    """Packing wants lengths on the CPU, and masking wants them on the device. A forward that begins with
    `torch.FloatTensor(state).to(device)` expects all its inputs there."""
    names = {name for name, _ in subject.inputs.tensors()}
    subject.on_host = lengths = {name for name in names if vocabulary.role_of(name) == "lengths"}
    may_convert = subject.recipe.guessed and mentions.names_any(subject.files, _CONSTRUCTOR)
    if not by_experiment or not (lengths or may_convert):
        return
    complaints = _complaints(subject, lengths)
    converts = may_convert and any(isinstance(seen, Refusal) and "Tensor`" in seen.detail for seen in complaints)
    if converts and not _complaints(subject, names):
        subject.on_host = names
    elif lengths and len(_complaints(subject, set())) < len(complaints):
        subject.on_host = set()
    else:
        subject.on_host = lengths
    rebuild_on(subject, subject.device)  # the probes must see its first forward


def _complaints(subject: Subject, on_host: set[str]) -> list[Observation]:
    subject.on_host = on_host
    with channel.held_back() as held, contextlib.suppress(Exception):
        subject.forward()
    violations.forget()
    return held
