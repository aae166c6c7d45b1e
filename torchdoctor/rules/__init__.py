"""One file for each rule, which turns `Evidence` into faults. Its name is the rule's, and its docstring is its page.

A rule sees the evidence of one device at a time. It gives the severity that the fault would have with the user's own
inputs on a device that they asked for; `diagnosis` softens that for each assumption. Files that start with an
underscore hold what several rules share.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torchdoctor.records.common import unknown_name
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.stand_ins import MadeUp

Check = Callable[[Evidence], Iterable[Fault]]


@dataclass(frozen=True)
class Rule:
    name: str
    family: Family
    page: str
    check: Check
    rests_on: MadeUp | None = None  # where a stand-in has made this up, the rule has nothing to judge

    @property
    def summary(self) -> str:
        return self.page.partition("\n")[0]

    @property
    def why(self) -> str:
        return " ".join(self.page.partition("## Why it matters")[2].partition("\n## ")[0].split())


_rules: dict[str, Rule] = {}


def rule(family: Family, rests_on: MadeUp | None = None) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        name = check.__module__.rpartition(".")[2].replace("_", "-")
        _rules[name] = Rule(name, family, check.__globals__["__doc__"].strip(), check, rests_on)
        return check

    return register


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(file.name.replace("_", "-") for file in pkgutil.iter_modules(__path__) if file.name[0] != "_")


@functools.cache
def every() -> tuple[Rule, ...]:
    return tuple(sorted(map(named, names()), key=lambda found: (list(Family).index(found.family), found.name)))


def named(name: str) -> Rule:
    if name not in names():
        raise unknown_name("rule", name, names(), "`torchdoctor explain` lists them")
    importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    return _rules[name]
