"""Notice where a trace rests on a weak part of the model, or on a value that it had to guess."""

from collections.abc import Iterable, Iterator

import torch

from torchdoctor.records.allocations import Assumption
from torchdoctor.source.paths import shown
from torchdoctor.worker.devices import recurrent
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.tracing.events import Call, Op, Origin
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import Observer
from torchdoctor.worker.weightless.kernel import Guess, weightless

MAX_PLACES = 3
_BULK_READS = {"tolist", "numpy"}
_WEAK = {
    ("cuda", "convolution"): Assumption(
        "cuDNN's workspaces for convolutions are estimated: the library picks its algorithms, and may take more",
        "medium",
    ),
    ("cuda", "recurrent"): Assumption("cuDNN's buffers for RNNs follow a formula that no measurement confirms", "low"),
    ("cuda", "attention"): Assumption("attention runs on the flash or memory-efficient kernel wherever torch allows"),
    ("cpu", "convolution"): Assumption("oneDNN's scratch memory for convolutions is not counted", "medium"),
    ("cpu", "recurrent"): Assumption("oneDNN's scratch memory for RNNs is not counted", "low"),
}


class Assumptions(Observer):
    def __init__(self) -> None:
        self._seen: dict[str, None] = {}
        self.saw_bfloat16 = False
        self._earlier_guesses = len(weightless.values_guessed)

    def calling(self, call: Call) -> None:
        if call.function in recurrent.FUNCTIONS:
            self._seen["recurrent"] = None
        elif call.name == "scaled_dot_product_attention":
            self._seen["attention"] = None
        elif call.name in _BULK_READS and facts(call.args[0]).blank:  # these go through no operator
            weightless.note_read(call.args[0], call.origin)

    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        if op.info.name == "convolution":
            self._seen["convolution"] = None
        self.saw_bfloat16 |= bool(outputs) and outputs[0].dtype == torch.bfloat16

    def assumptions(self) -> Iterator[Assumption]:
        yield from filter(None, (_WEAK.get((machine.kind, seen)) for seen in self._seen))
        if machine.has_compiled:
            yield Assumption(
                "`torch.compile` was left out: it usually saves memory and time, so take these as upper bounds",
                "medium",
            )
        groups: dict[str, list[Guess]] = {}
        for guess in weightless.values_guessed[self._earlier_guesses :]:
            in_forward = guess.origin is not None and guess.origin.in_forward
            groups.setdefault(guess.what if in_forward or guess.what == "size" else "outside", []).append(guess)
        for group, guesses in groups.items():
            yield _worded(group, _places(guess.origin for guess in guesses))


def _worded(group: str, where: str) -> Assumption:
    if group == "size":
        return Assumption(f"a size that depends on values was taken at its largest{where}", "low")
    if group == "integer":
        return Assumption(f"forward reads an integer that had to be guessed{where}, and it may be a size", "low", True)
    if group == "value":
        return Assumption(f"forward reads a value that had to be guessed{where}: another branch may need more", "low")
    return Assumption(f"values that are read outside forward were made up{where}")


def _places(origins: Iterable[Origin | None]) -> str:
    places = list(dict.fromkeys(f"{shown(o.site.code.co_filename)}:{o.site.line}" for o in origins if o and o.site))
    more = f" and {len(places) - MAX_PLACES} more" if len(places) > MAX_PLACES else ""
    return f" ({', '.join(places[:MAX_PLACES])}{more})" if places else ""
