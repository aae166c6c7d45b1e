"""The process is killed by a segmentation fault or an abort.

## Why it matters
Native code has crashed, so Python prints no traceback. The finding gives the last line of your code that was running.

## Example
    ctypes.string_at(0)

## Instead
    ctypes.string_at(tensor.data_ptr(), tensor.nbytes)
"""

from collections.abc import Iterator

from torchdoctor.records.crash import Died
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault
from torchdoctor.records.progress import Guessing
from torchdoctor.rules import rule

_CRASHES = {"SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE"}


@rule(Family.CRASH)
def fatal_signal(evidence: Evidence) -> Iterator[Fault]:
    for died in evidence.of(Died):
        # torch checks only some of its arguments, and a guess may break the rest.
        if died.signal in _CRASHES and not (died.in_torch and evidence.first(Guessing)):
            yield Fault(
                f"the process was killed by {died.signal}",
                at=died.at,
                label=f"while {died.during}",
                help="look at the native code that this line calls, and at the versions that it was built for",
            )
