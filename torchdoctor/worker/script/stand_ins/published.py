"""A library's data set that cannot be had stays of its own class, and is given samples of the published form."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, choices

_SAMPLES = "_torchdoctor_samples"
FEW = 1009


@dataclass(frozen=True)
class Samples:
    count: int
    form: str
    item: Callable[[int], Any] | None = None  # None where the class's own `__getitem__` now has what it needs
    made_up: MadeUp = MadeUp.VALUES


def length(published: int) -> int:
    """Scripts split a known data set at fixed indices."""
    return int(choices.choose("published length", True, False) and published) or min(published, FEW)


def fill_when_failing(kind: type, fill: Callable[[Any, dict[str, Any]], Samples]) -> None:
    """`fill` gets the half-built data set, and its constructor's arguments."""
    signature = inspect.signature(kind.__init__)  # type: ignore[misc]

    @patches.around(kind, "__init__")
    def init(real: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        try:
            with asking.paused():
                return real(dataset, *args, **kwargs)
        except (OSError, RuntimeError, ImportError):  # a bad argument is a ValueError, and stays one
            (bound := signature.bind(dataset, *args, **kwargs)).apply_defaults()
            given = bound.arguments | bound.arguments.get("kwargs", {})
            part = (
                given.get("split") or given.get("image_set") or {True: "train", False: "test"}.get(given.get("train"))
            )
            if not (request := asking.ask(" ".join(filter(None, (type(dataset).__name__, part))))):
                raise
        vars(dataset).update(
            {key: given[key] for key in ("root", "split") if key in given and key not in vars(dataset)}
        )
        samples = fill(dataset, given)
        vars(dataset)[_SAMPLES] = samples if samples.item else None
        return request.gave(f"{samples.count:,} {samples.form}", samples.made_up)

    @patches.around(kind, "__len__")
    def count(real: Any, dataset: Any) -> Any:
        return samples.count if (samples := vars(dataset).get(_SAMPLES)) else real(dataset)

    @patches.around(kind, "__getitem__")
    def item(real: Any, dataset: Any, index: int) -> Any:
        samples = vars(dataset).get(_SAMPLES)
        return samples.item(range(samples.count)[index]) if samples else real(dataset, index)
