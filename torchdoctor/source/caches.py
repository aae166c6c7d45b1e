"""A command reads each file once. A process that lives on, such as a notebook's, must be able to read it again."""

import sys


def forget_sources() -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{__package__}."):
            for value in vars(module).values():
                if hasattr(value, "cache_clear"):
                    value.cache_clear()
