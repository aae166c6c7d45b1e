"""Stand-ins in JSON, for reports and plans alike."""

from collections.abc import Iterable
from typing import Any

from torchdoctor.records.stand_ins import StandIn
from torchdoctor.source import places
from torchdoctor.source.paths import shown


def fields(stand_ins: Iterable[StandIn]) -> list[dict[str, Any]]:
    return [
        {
            "what": each.what,
            "file": each.at and shown(each.at.file),
            "line": each.at and places.cell_and_line(each.at)[1],
            "gave": each.gave,
        }
        for each in stand_ins
    ]
