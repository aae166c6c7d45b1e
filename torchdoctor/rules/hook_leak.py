"""A hook is added on every call and never removed.

## Why it matters
Every earlier hook still runs, so each step is slower than the last, and whatever the hooks keep piles up.

## Example
    def forward(self, x):
        self.body.register_forward_hook(self.remember)

## Instead
    def __init__(self):
        self.body.register_forward_hook(self.remember)
"""

from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.memory import HookGrowth
from torchdoctor.rules import rule


@rule(Family.MEMORY)
def hook_leak(evidence: Evidence) -> Iterator[Fault]:
    for growth in evidence.of(HookGrowth):
        yield Fault(
            f"`{growth.owner}` gains a hook on every call",
            at=growth.at,
            label=f"hooks after each step: {', '.join(map(str, growth.counts))}",
            help="register it once in `__init__`, or keep the handle and call its `.remove()`",
            for_any_input=True,
        )
