"""What the shell offers for an option's value."""

from collections.abc import Callable, Iterable


def completing(choices: Callable[[], Iterable[str]]) -> Callable[[str], list[str]]:
    """Complete the last word of a list."""

    def complete(incomplete: str) -> list[str]:
        done, comma, last = incomplete.rpartition(",")
        return [f"{done}{comma}{choice}" for choice in choices() if choice.startswith(last)]

    return complete
