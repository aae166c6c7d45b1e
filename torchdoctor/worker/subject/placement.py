"""Which inputs a caller would leave on the CPU. Nothing says so, and a caller would do what works."""

from torchdoctor.source import mentions
from torchdoctor.worker import channel
from torchdoctor.worker.devices import violations
from torchdoctor.worker.devices.machine import HOST
from torchdoctor.worker.subject import axes
from torchdoctor.worker.subject.subject import Subject

_CONSTRUCTOR = r"(Float|Double|Long|Int|Byte|Bool)?Tensor"


def settle(subject: Subject) -> None:
    """Packing wants lengths on the CPU, and masking wants them on the device. A forward that begins with
    `torch.FloatTensor(state).to(device)` expects all its inputs there."""
    tensors = list(subject.inputs.tensors())
    lengths = [{name} for name, tensor in tensors if axes.is_lengths(subject.inputs, tensor)]
    may_convert = subject.recipe.guessed and mentions.names_any(subject.files, _CONSTRUCTOR)
    if subject.device == HOST or not (lengths or may_convert) or not (fewest := _violations(subject, set())):
        return
    best: set[str] = set()
    for names in lengths:
        if (count := _violations(subject, best | names)) <= fewest:
            best, fewest = best | names, count
    everything = {name for name, _ in tensors}
    subject.on_host = everything if may_convert and fewest and not _violations(subject, everything) else best


def _violations(subject: Subject, on_host: set[str]) -> int:
    subject.on_host = on_host
    with violations.collected() as seen, channel.tolerating():  # a real device raises as well
        subject.forward()
    subject.reset()
    return len(seen)
