"""Every rank writes the same file.

## Why it matters
The writes interleave, so the checkpoint is now and then corrupt, and that is found out when it is needed. On a shared
disk they also wait for one another.

## Example
    torch.save(model.state_dict(), "last.pt")

## Instead
    if dist.get_rank() == 0:
        torch.save(model.state_dict(), "last.pt")
"""

import os
from collections import defaultdict
from collections.abc import Iterator

from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Severity
from torchdoctor.records.ranks import RankWrite
from torchdoctor.rules import rule


@rule(Family.DISTRIBUTED)
def shared_file(evidence: Evidence) -> Iterator[Fault]:
    writers: dict[str, list[RankWrite]] = defaultdict(list)
    for write in evidence.of(RankWrite):
        writers[write.path].append(write)
    for path, writes in writers.items():
        if len(writes) > 1:
            yield Fault(
                f"{len(writes)} ranks write `{os.path.basename(path)}`",
                at=writes[0].at,
                help="write it from rank 0 alone, or put the rank in its name",
                severity=Severity.WARNING,
            )
