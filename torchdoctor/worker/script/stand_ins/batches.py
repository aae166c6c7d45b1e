"""Small batches, fetched in the script's own process: a real one may take minutes on a CPU."""

import argparse
import inspect
import re
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from torchdoctor.records.progress import Remark
from torchdoctor.records.stand_ins import BATCH_CAP
from torchdoctor.worker import channel, patches
from torchdoctor.worker.script.stand_ins import asking, choices, last_resort

CAPS = 6, None, 2  # more than the five of a top-5 accuracy
_OPTION = re.compile(r"(\w+_)?(batch(_?size)?|bs|bsz)", re.I)
_SIGNATURE = inspect.signature(DataLoader.__init__)
_IN_PROCESS = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "timeout": 0}
capped: list[int] = []  # the sizes that the script asked for


def install() -> None:
    patches.around(argparse.ArgumentParser, "parse_known_args")(_parse)
    patches.around(DataLoader, "__init__")(_make_loader)


def _capped(size: Any) -> Any:
    if type(size) is not int or size <= CAPS[-1] or size <= (cap := choices.choose(BATCH_CAP, *CAPS) or size):
        return size
    capped.append(size)
    channel.send(Remark(f"batches were cut to {cap} samples, so the memory shown is not that of your own"))
    return cap


def _parse(real: Any, *args: Any, **kwargs: Any) -> Any:
    """A script often reshapes by its own option, so that must agree with its loaders."""
    parsed, rest = real(*args, **kwargs)
    sizes = {
        name: size for name, size in vars(parsed).items() if _OPTION.fullmatch(name) and not re.match("n(um)?_", name)
    }
    vars(parsed).update({name: _capped(size) for name, size in sizes.items()})
    return parsed, rest


def _make_loader(real: Any, *args: Any, **kwargs: Any) -> None:
    bound = _SIGNATURE.bind(*args, **kwargs)
    if asking.level():
        given = bound.arguments
        given.update(_IN_PROCESS, multiprocessing_context=None, batch_size=_capped(given.get("batch_size", 1)))
        if isinstance(sampler := given.get("batch_sampler"), BatchSampler):
            sampler.batch_size = _capped(sampler.batch_size)
        last_resort.take_over(given)
    real(*bound.args, **bound.kwargs)
