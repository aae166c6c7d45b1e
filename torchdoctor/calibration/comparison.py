"""Where a recording differs from what the simulator and `memplan` say today."""

import statistics
from collections.abc import Iterator
from typing import Any

from torchdoctor.calibration import recording as recorded
from torchdoctor.calibration.recording import Recording
from torchdoctor.planning import cards, planner
from torchdoctor.records.job import Options
from torchdoctor.records.scenario import STEPS, Card, Scenario

# The median error and the worst that count as agreement. Metal has no count of its peak to hold a plan to.
LIMITS = {"peak_allocated_bytes": (0.03, 0.25), "step_seconds": (0.25, 1.0)}


def surprises(recording: Recording, simulated: dict[str, Any]) -> Iterator[str]:
    """A case that has been edited since is left out."""
    for name, plain in recording["plain"].items():
        if simulated.get(name, {}).get("source") != plain["source"]:
            continue
        faults, watched = simulated[name]["faults"], recording["watched"].get(name)
        if plain["outcome"] != ("raised" if faults else "ran"):
            yield f"{name}: the simulator finds {', '.join(faults) or 'nothing'}; on the device it {_told(plain)}"
        elif watched and (watched["outcome"] != plain["outcome"] or not set(watched["faults"]) <= set(faults)):
            yield f"{name}: under torchdoctor it {_told(watched)}, with {', '.join(watched['faults']) or 'no fault'}"


def _told(seen: dict[str, Any]) -> str:
    return {"ran": "ran", "raised": "raised", "surprised": "failed its own check:"}[seen["outcome"]] + (
        f" {seen['error']}" if "error" in seen else ""
    )


def predictions(recording: Recording) -> dict[str, dict[str, float | None]]:
    """For each model that is as it was."""
    machine, predicted = recording["machine"], {}
    current = [
        m for m in recorded.MODELS if recording["plans"].get(m.stem, {}).get("source") == recorded.fingerprint(m)
    ]
    options = Options((machine["device"],), True, True, STEPS, card=_card(machine))
    for autocast in dict.fromkeys(map(recorded.autocast_of, current)):
        models = [model for model in current if recorded.autocast_of(model) == autocast]
        report = planner.plan([f"{m}:Model" for m in models], options, Scenario(autocast=autocast), lambda _: None)
        for model, plan in zip(models, report.plans, strict=True):
            predicted[model.stem] = {
                "peak_allocated_bytes": plan.memory.allocated if plan.memory else None,
                "peak_reserved_bytes": plan.memory.reserved if plan.memory else None,
                "step_seconds": plan.time.seconds if plan.time else None,
            }
    return predicted


def _card(machine: dict[str, Any]) -> Card | None:
    """A card that we do not know has no rates, and so no step time."""
    if machine["device"] != "cuda":
        return None
    return cards.known(machine["name"]) or Card(machine["name"], machine["memory"], 0, tuple(machine["capability"]))


def errors(recording: Recording, predicted: dict[str, dict[str, float | None]], field: str) -> dict[str, float]:
    pairs = {name: (each[field], recording["plans"][name].get(field)) for name, each in predicted.items()}
    return {name: ours / real - 1 for name, (ours, real) in pairs.items() if ours and real}


def misses(recording: Recording, predicted: dict[str, dict[str, float | None]]) -> Iterator[str]:
    for field, (usual, most) in LIMITS.items():
        if sizes := [abs(error) for error in errors(recording, predicted, field).values()]:
            median, worst = statistics.median(sizes), max(sizes)
            if median > usual or worst > most:
                yield f"{field}: the median error is {median:.0%}, and the worst {worst:.0%}"
