"""Keys that `load_state_dict(strict=False)` drops without a word."""

import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from torchdoctor.records.common import Observation
from torchdoctor.rules.dropped_keys import DroppedKeys
from torchdoctor.worker import channel, patches
from torchdoctor.worker.script.loop import Loop, Watcher
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.sites import span_of

MOST_IN_A_HEAD = 2  # keys


class Loading(Watcher):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._partial: dict[int, DroppedKeys] = {}
        patches.around(nn.Module, "load_state_dict")(self._load)

    def _load(self, real: Any, module: nn.Module, given: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(module, given, *args, **kwargs)
        missing, unexpected = (list(getattr(result, name, ())) for name in ("missing_keys", "unexpected_keys"))
        if not missing or ((earlier := self._partial.get(id(module))) and not set(earlier.missing) <= set(missing)):
            self._partial.pop(id(module), None)  # a second file has made up for the first
        elif unexpected and sites.is_users(sys._getframe(2).f_code.co_filename):
            with channel.tolerating():
                own = {name: getattr(value, "shape", None) for name, value in module.state_dict().items()}
                offered = {name: getattr(given[name], "shape", None) for name in unexpected}
                renamed = _renamed({name: own[name] for name in missing}, offered)
                # A head that is new, or that is dropped, is the usual reason for `strict=False`.
                if (
                    len(missing) == len(own)
                    or len(renamed) > MOST_IN_A_HEAD
                    or (renamed and len(renamed) == len(missing) == len(unexpected))
                ):
                    example = next(iter(renamed.items()), (missing[0], unexpected[0]))
                    self._partial[id(module)] = DroppedKeys(span_of(sites.here()), tuple(missing), len(own), *example)
        return result

    def conclusions(self) -> Iterator[Observation]:
        return iter(self._partial.values())


def _renamed(missing: dict[str, Any], offered: dict[str, Any]) -> dict[str, str]:
    """For each missing key, an unused one with the same last word and shape."""
    waiting: dict[tuple[str, Any], list[str]] = defaultdict(list)
    for name, shape in offered.items():
        waiting[name.rpartition(".")[2], shape].append(name)
    pairs = ((name, waiting[name.rpartition(".")[2], shape]) for name, shape in missing.items())
    return {name: alike.pop(0) for name, alike in pairs if alike}
