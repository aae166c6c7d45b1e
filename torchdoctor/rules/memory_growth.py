"""A training step needs more memory than in the baseline, by more than `--max-growth` allows.

## Why it matters
A model outgrows its GPU a few per cent at a time, and the change that tips it over fails days later, on another
machine. The finding names the modules that grew. If the growth is intended, `--update-baseline` accepts it.

## Example
    self.widen = nn.Linear(width, 8 * width)  # 4 * width in the baseline

## Instead
    torchdoctor check --update-baseline
"""

from collections.abc import Iterator

from torchdoctor.records.baseline import Comparison
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.fault import Family, Fault, Related
from torchdoctor.records.units import format_size
from torchdoctor.rules import rule

MAX_MODULES = 4


@rule(Family.MEMORY)
def memory_growth(evidence: Evidence) -> Iterator[Fault]:
    seen = evidence.first(Comparison)
    if not seen or seen.now.peak - seen.before.peak <= seen.before.peak * seen.allowed:
        return
    before, now = seen.before, seen.now
    old, new = dict(before.modules), dict(now.modules)
    grown = sorted((path for path in new if new[path] > old.get(path, 0)), key=lambda p: (old.get(p, 0) - new[p], p))
    built = dict(seen.built)
    notes = [
        f"`{path or evidence.name}` "
        + (f"grew from {format_size(old[path])} to " if path in old else "is new, with ")
        + format_size(new[path])
        for path in grown[:MAX_MODULES]
    ]
    if len(grown) > MAX_MODULES:
        notes.append(f"{len(grown) - MAX_MODULES} more grew by less")
    changed = before.given != now.given
    if changed:
        notes.append(f"the baseline ran with `{', '.join(before.given)}`, and this with `{', '.join(now.given)}`")
    places = [(built[path], path) for path in grown[:MAX_MODULES] if path and built.get(path)]
    share = f"{(now.peak - before.peak) / max(before.peak, 1):.1%}"
    yield Fault(
        f"a training step of `{evidence.name}` needs {share} more memory than in the baseline",
        at=places[0][0] if places and not changed else None,
        label=f"the tensors' peak went from {format_size(before.peak)} to {format_size(now.peak)}",
        notes=(*notes, f"{'both peaks are simulated; ' * seen.simulated}--max-growth allows {seen.allowed * 100:g}%"),
        related=tuple(Related(at, f"`{path}` is built here") for at, path in places),
        help="undo what grew, or accept the new size with --update-baseline",
        for_any_input=True,
    )
