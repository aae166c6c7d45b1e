"""The changes that would make a model fit. Each is tried by a trace; if none is enough alone, they are combined."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchdoctor.planning import replay
from torchdoctor.records.allocations import Traced
from torchdoctor.records.plan import Remedy
from torchdoctor.records.scenario import Card, Scenario
from torchdoctor.records.units import format_size

MOST_SHOWN = 5
MOST_GPUS = 64
Trace = Callable[[Sequence[Scenario]], list[Traced | None]]


@dataclass(frozen=True)
class Change:
    title: str
    settings: dict[str, Any]
    code: str = ""
    activations_only: bool = False


@dataclass(frozen=True)
class Situation:
    scenario: Scenario
    traced: Traced
    card: Card
    max_batch: int | None
    is_script: bool

    @property
    def room(self) -> int:
        return self.card.memory - self.card.context


def search(situation: Situation, trace: Trace) -> tuple[tuple[Remedy, ...], tuple[str, ...]]:
    """Those that fit, the least intrusive first; and in words, those that were not enough."""
    found: list[Remedy] = []
    failed: list[str] = []

    def attempt(combinations: Sequence[Sequence[Change]]) -> None:
        scenarios = [_applied(situation.scenario, changes) for changes in combinations]
        for changes, scenario, traced in zip(combinations, scenarios, trace(scenarios), strict=True):
            if traced is None:
                continue
            title, card = " + ".join(change.title for change in changes), situation.card
            needed = replay.settled(traced.log, card).peak_reserved + card.context
            if replay.fits(traced.log, card):
                code = "\n".join(change.code or traced.checkpointing or "" for change in changes)
                by_formula = scenario.gpus > 1 and scenario.strategy == "ddp"
                found.append(Remedy(title, scenario.flags(situation.scenario), code, needed, by_formula))
            else:
                failed.append(f"{title} ({format_size(needed)})")

    singles = list(_changes(situation))
    weights_fit = replay.fixed_bytes(situation.traced.log) <= situation.room
    attempt([[change] for change in singles if weights_fit or not change.activations_only])
    for combinations in _combinations(singles), _sharded(situation, singles):
        for combination in combinations:
            if not found:
                attempt([combination])
    return tuple(found[:MOST_SHOWN]), () if found else tuple(failed)


def _applied(scenario: Scenario, changes: Sequence[Change]) -> Scenario:
    return functools.reduce(lambda so_far, change: replace(so_far, **change.settings), changes, scenario)


def _changes(situation: Situation) -> Iterator[Change]:
    """First what leaves the mathematics alone, then what changes the rounding, then what changes the training."""
    scenario, traced, card = situation.scenario, situation.traced, situation.card
    half = "bfloat16" if card.capability >= (8, 0) else "float16"
    is_half = traced.parameter_bytes <= 2 * traced.parameters
    if scenario.inference:
        if size := situation.max_batch:
            yield Change(f"a batch of {size:,}", {"batch": size}, f"for part in x.split({size}): model(part)")
    else:
        if traced.batch and traced.batch > scenario.accumulate:
            yield _accumulation(traced.batch, situation.max_batch, scenario.accumulate)
        if not scenario.checkpointing:
            yield Change("activation checkpointing", {"checkpointing": True}, activations_only=True)
        if scenario.optimizer in (None, "adamw") and card.device == "cuda" and not situation.is_script:
            yield _optimizer("fused AdamW", "adamw-fused", "AdamW(model.parameters(), fused=True)")
        if not scenario.autocast and not is_half:
            scaler = "  # with torch.amp.GradScaler" * (half == "float16")
            code = f'with torch.autocast("{card.device}", torch.{half}): loss = ...{scaler}'
            yield Change(f"autocast to {half}", {"autocast": half}, code, activations_only=True)
    if not is_half and (half == "bfloat16" or scenario.inference):  # float16 weights do not train
        yield Change(f"weights in {half}", {"dtype": half}, f"model.to(torch.{half})  # and the inputs")
    has_state = any(block.kind == "optimizer_state" for block in traced.log.blocks)
    if has_state and scenario.optimizer != "adafactor":
        yield _optimizer("Adafactor", "adafactor", "Adafactor(model.parameters())")


def _optimizer(title: str, name: str, call: str) -> Change:
    return Change(title, {"optimizer": name}, f"optimizer = torch.optim.{call}")


def _accumulation(batch: int, max_batch: int | None, so_far: int) -> Change:
    """Gradients now outlive a forward, so a micro-batch must be smaller than the largest batch."""
    micro = max((max_batch or 0) // so_far * 3 // 4, 1)
    parts = -(-batch // micro)
    parts = next((more for more in range(parts, 2 * parts) if batch % more == 0), parts)
    code = f"for part in x.chunk({parts}): (loss_of(model(part)) / {parts}).backward()  # then one optimizer.step()"
    return Change(f"{parts:,} micro-batches of {-(-batch // parts):,}", {"accumulate": parts}, code, True)


def _with(changes: Sequence[Change], *settings: str) -> list[Change]:
    """The last change for each setting, which is the strongest."""
    chosen = {next(iter(change.settings)): change for change in changes}
    return [chosen[name] for name in settings if name in chosen]


def _combinations(singles: Sequence[Change]) -> Iterator[list[Change]]:
    seen = []
    for settings in (
        ("accumulate", "checkpointing", "autocast"),
        ("dtype", "optimizer"),
        ("accumulate", "checkpointing", "dtype", "optimizer"),
    ):
        if len(changes := _with(singles, *settings)) > 1 and changes not in seen:
            seen.append(changes)
            yield changes


def _sharded(situation: Situation, singles: Sequence[Change]) -> Iterator[list[Change]]:
    """From the fewest GPUs that could hold the weights, their gradients and the optimizer's state."""
    scenario = situation.scenario
    if situation.is_script or situation.card.device != "cuda" or situation.room <= 0:
        return
    shards = scenario.gpus if scenario.strategy == "fsdp" else 1
    least = replay.fixed_bytes(situation.traced.log) * shards * 5 // 4 // situation.room + 1
    gpus = max(1 << (least - 1).bit_length(), 2 * shards)
    code = "for block in (*blocks, model): torch.distributed.fsdp.fully_shard(block)"
    savings = _with(singles, "accumulate", "checkpointing")
    for count, extra in (gpus, []), *[(gpus, savings)] * bool(savings), (2 * gpus, savings):
        if count <= MOST_GPUS:
            yield [Change(f"FSDP over {count} GPUs", {"gpus": count, "strategy": "fsdp"}, code), *extra]
