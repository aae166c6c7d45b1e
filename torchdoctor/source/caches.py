"""A command reads each file once. A process that lives on, or tries a fix, must be able to read it again."""

import sys
from collections.abc import Iterable

from torchdoctor.source import stored


def forget_sources() -> None:
    read_as(())
    stored.forget()


def read_as(drafts: Iterable[tuple[str, bytes]]) -> None:
    """From now on these files have this content, and the others what they had at first."""
    stored.substitute(drafts)
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}.") and module is not stored:
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
