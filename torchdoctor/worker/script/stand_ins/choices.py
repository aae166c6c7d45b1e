"""Each guess about the missing data is a named choice, so that another attempt can make it differently."""

from collections.abc import Iterator
from typing import Any

from torchdoctor.records.stand_ins import LARGER, Choices

_made: dict[str, Any] = {}
_asked: dict[str, tuple[Any, ...]] = {}  # the latest last
_sizes: dict[str, int] = {}


def adopt(choices: Choices) -> None:
    _made.update(choices)


def choose(name: str, *options: Any) -> Any:
    """The first option, unless the search has picked another."""
    _asked.pop(name, None)
    _asked[name] = options
    return _made.get(name, options[0])


def learned(name: str, default: Any = None) -> Any:
    """What only a repair can set, such as the names of a table's columns."""
    return _made.get(name, default)


def size(name: str, *options: int) -> int:
    """One that a shape error can repair. A prime is the easiest to recognise there."""
    _sizes.pop(name, None)
    _sizes[name] = chosen = choose(name, *options)
    return int(chosen) * (2 if _made.get(LARGER) and name not in _made else 1)


def sizes() -> list[tuple[str, int]]:
    """The latest first."""
    return list(_sizes.items())[::-1]


def others(name: str) -> list[Choices]:
    options = _asked.get(name, ())
    return [((name, option),) for option in dict.fromkeys(options) if option != _made.get(name, options[0])]


def alternatives() -> Iterator[Choices]:
    """Every single change. What was asked last, and the earlier options, are the likeliest to matter."""
    ranked = (
        (age + 2 * place, change)
        for age, name in enumerate([*_asked][::-1])
        for place, change in enumerate(others(name))
    )
    return (change for _, change in sorted(ranked, key=lambda pair: pair[0]))
