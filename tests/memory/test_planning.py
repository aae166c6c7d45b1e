"""Verdicts, searches, cards and the text of a plan, on made-up logs: no worker is needed."""

import io
import sys
import types
from dataclasses import asdict, replace

import pytest

from torchdoctor.planning import batches, cards, changes, judgement, planner, remedies, replay, scenarios, subjects
from torchdoctor.records.allocations import AllocationLog, Assumption, Block, Phase, Traced
from torchdoctor.records.common import Layer, Operation, Span, UsageError
from torchdoctor.records.plan import Plan, PlanReport
from torchdoctor.records.reasons import Reason
from torchdoctor.records.scenario import Card, Scenario
from torchdoctor.records.units import GIB, MIB
from torchdoctor.reporters import plan_text

CARD = Card("card", GIB, 100 * MIB)
OPERATIONS = tuple(
    Operation(name, Span("model.py", line), Layer("Linear", "[red]head\x1b", None, True))
    for line, name in enumerate(("weights", "linear"), 1)
)


def step(batch, weights=100 * MIB, per_sample=4 * MIB, steps=1, leak=0):
    blocks, events, phases = [Block(weights, "parameters", 0, 0)], [1], [Phase(0, 1, "setup")]
    for number in range(1, steps + 1):
        activation, gradient, kept = range(len(blocks) + 1, len(blocks) + 4)
        sizes = (batch * per_sample, "activations"), (weights, "gradients"), (leak + 1, "activations")
        blocks += [Block(size, kind, 1, 1) for size, kind in sizes]
        for name, happening in (
            ("forward", [activation, kept]),
            ("backward", [gradient, -activation]),
            ("optimizer", [-gradient]),
        ):
            phases.append(Phase(len(events), number, name))
            events += happening
    log = AllocationLog(tuple(blocks), tuple(events), OPERATIONS, tuple(phases))
    return Traced("cuda", log, weights // 4, weights, weights, (), batch=batch)


def judged(traced, card=CARD):
    return judgement.of(Plan("Net", "model.py", "cuda", budget=card), traced)


def shown(plan):
    plan_text.write(PlanReport((plan,), 0), stream := io.StringIO())
    return stream.getvalue()


def test_the_parts_add_up_to_what_is_needed():
    memory = judged(step(7)).memory
    assert sum(asdict(memory.breakdown).values()) == memory.needed == memory.reserved + CARD.context
    assert (memory.breakdown.parameters, memory.breakdown.gradients) == (100 * MIB, 100 * MIB)
    assert max(moment.allocated for moment in memory.timeline) == memory.allocated


def test_the_context_counts_towards_the_budget():
    reserved = judged(step(10)).memory.reserved
    assert judged(step(10), replace(CARD, memory=reserved + CARD.context)).fits is True
    tight = judged(step(10), replace(CARD, memory=reserved))
    assert tight.fits is False
    assert tight.short_by == pytest.approx(CARD.context, rel=0.01)
    assert (tight.runs_out.phase, tight.runs_out.operation.at.line) == ("backward", 2)


@pytest.mark.parametrize(
    "open_ended",
    [
        replace(step(1), stopped=Reason("exception", "ValueError")),
        replace(step(1), assumptions=(Assumption("a guessed size", "low", open_ended=True),)),
        step(1, steps=5, leak=4 * MIB),
    ],
)
def test_an_unknown_part_is_never_a_pass(open_ended):
    plan = judged(open_ended)
    assert (plan.fits, plan.confidence, planner.exit_status([plan], allow_unchecked=False)) == (None, "low", 2)
    assert judged(open_ended, replace(CARD, memory=150 * MIB)).fits is False
    assert "may not fit" in shown(plan)


def test_a_steady_loop_is_not_taken_to_grow():
    assert judged(step(1, steps=5)).fits is True


def test_with_no_budget_the_smallest_cards_are_listed():
    traced = step(3000)  # 12,202 MiB: too much for any 12 GB card
    assert [card.name for card in judged(traced, None).cards[:2]] == ["t4", "rtx5080"]
    assert "t4" not in [card.name for card in judged(replace(traced, uses_bfloat16=True), None).cards]


def test_the_text_leads_with_the_verdict_and_keeps_names_as_text():
    text = shown(judged(step(500, weights=1 << 50)))
    assert text.startswith("Net does not fit in card (1.00 GiB): short by")
    assert "[red]head\\x1b" in text
    assert "host RAM" in text
    assert "host RAM" not in shown(judged(step(1)))


@pytest.mark.parametrize("start", [1, 64, 5000])
@pytest.mark.parametrize("grow", [lambda size: step(size), lambda size: step(size, steps=1 + size % 2)])
def test_the_largest_batch_is_traced_and_the_next_does_not_fit(start, grow):
    traced = []
    found = batches.largest(start, grow(start).log, CARD, lambda size: traced.append(size) or grow(size).log)
    assert found in traced
    assert replay.fits(grow(found).log, CARD)
    assert not replay.fits(grow(found + 1).log, CARD)


def test_no_batch_fits_where_the_weights_do_not():
    assert batches.largest(8, step(8, weights=GIB).log, CARD, pytest.fail) == 0


def test_a_batch_that_cannot_change_has_no_largest():
    assert batches.largest(8, step(8).log, CARD, lambda _: None) is None


def test_the_largest_batch_stops_at_the_data_set():
    assert batches.largest(8, step(8).log, CARD, lambda size: step(size).log, limit=20) == 20


def searched(weights, batch):
    def trace(scenario):
        scale = (2 if scenario.dtype else 1) * scenario.gpus
        return step(-(-batch // scenario.accumulate), weights // scale, 4 * MIB // (2 if scenario.autocast else 1))

    situation = changes.Situation(Plan("model", None, "cuda"), trace(Scenario()), CARD, is_script=False)
    return remedies.search(situation, lambda asked: [trace(scenario) for scenario in asked])


def test_only_changes_that_fit_are_offered_the_gentlest_first():
    found, _ = searched(100 * MIB, 300)
    assert [remedy.flags for remedy in found] == ["--accumulate 300", "--autocast bfloat16"]
    assert all(remedy.needed <= CARD.memory and remedy.code for remedy in found)


def test_sharding_is_the_last_resort_and_then_there_is_none():
    assert [remedy.flags for remedy in searched(2 * GIB, 1)[0]] == ["--gpus 8 --strategy fsdp"]
    found, tried = searched(500 * GIB, 1)
    assert not found
    assert any("bfloat16" in change for change in tried)


@pytest.mark.parametrize(
    ("spelt", "name"),
    [("NVIDIA GeForce RTX 4090", "rtx4090"), ("3090", "rtx3090"), ("A100", "a100-40gb"), ("m2-max-32GB", "apple-32gb")],
)
def test_a_card_has_many_spellings(spelt, name):
    assert cards.named(spelt).name == name


def test_a_size_beside_a_card_replaces_its_memory_alone():
    assert cards.card_for("t4", GIB) == replace(cards.named("t4"), memory=GIB)


def test_local_is_the_free_memory_or_a_plain_refusal(monkeypatch):
    driver = types.SimpleNamespace(
        NVMLError=OSError,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda _: "Tesla T4",
        nvmlDeviceGetMemoryInfo=lambda _: types.SimpleNamespace(free=3 * GIB, total=15 * GIB),
        nvmlDeviceGetCudaComputeCapability=lambda _: (7, 5),
    )
    monkeypatch.setitem(sys.modules, "pynvml", driver)
    assert replace(cards.named("local"), name="t4") == replace(cards.named("t4"), memory=3 * GIB)
    driver.nvmlInit = lambda: open("")  # noqa: SIM115
    with pytest.raises(UsageError, match="no NVIDIA driver"):
        cards.named("local")


@pytest.mark.parametrize(
    ("refused", "words"),
    [
        (lambda: cards.named("rtx4091"), "did you mean"),
        (lambda: cards.card_for("apple-16gb", None, "cuda"), "does not go with"),
        (lambda: scenarios.checked(Scenario(dtype="int4"), "cuda"), "unknown --dtype"),
        (lambda: scenarios.checked(Scenario(inference=True, optimizer="sgd"), "cuda"), "--inference"),
        (lambda: scenarios.checked(Scenario(strategy="fsdp"), "cuda"), "--gpus 2"),
        (lambda: scenarios.checked(Scenario(batch=2, accumulate=4), "cuda"), "at most 2"),
        (lambda: scenarios.checked(Scenario(seq_len=2), "cuda", is_script=True), "--run"),
        (lambda: subjects.expression_target("nn.Linear(3,", "."), "neither a file nor an expression"),
    ],
)
def test_wrong_usage_is_refused_in_words(refused, words):
    with pytest.raises(UsageError, match=words):
        refused()
