"""Predict for one input, then for another: the first call must leave no trace on the second, nor on training."""

from collections.abc import Iterator
from dataclasses import replace

from torchdoctor.records.common import Observation, Span
from torchdoctor.records.state import Trace
from torchdoctor.source import mentions
from torchdoctor.worker.analyses import attributes, sequences
from torchdoctor.worker.analyses.attributes import Attribute
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.comparing import (
    differ,
    distance,
    outputs_differ,
    twin_of,
    wrong_chain,
)
from torchdoctor.worker.analyses.recording import (
    RECURRENT,
    Node,
    Recording,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.tracing.storages import facts


@comparison(passes=2, feeds={"state-between-calls", "evaluation-changes-model"})
def traces(bench: Bench) -> Iterator[Observation]:
    base, train = bench.base, bench.train
    bench.restore()
    bench.model.eval()
    before = attributes.attributes_of(bench.model)
    first = bench.attempt(bench.other_inputs, afresh=False) or bench.attempt(bench.inputs)
    changed = attributes.changed(before, attributes.attributes_of(bench.model))
    if not first or not (second := bench.attempt(bench.inputs, afresh=False)) or not base.head:
        return
    if outputs_differ(base, second):
        if trace := _trace(bench, changed, first, second, base):
            yield trace
        return
    if changed:
        bench.attempt(bench.other_inputs)
        later = bench.attempt(bench.inputs, training=True, afresh=False)
        if later and outputs_differ(train, later) and (again := bench.attempt(bench.inputs, training=True)):
            if not outputs_differ(train, again) and (trace := _trace(bench, changed, first, later, train)):
                yield replace(trace, spoils_training=True)
            return
    yield bench.proved("stateless")


def _trace(
    bench: Bench, changed: list[Attribute], first: Recording, later: Recording, clean: Recording
) -> Trace | None:
    ends = (node for node in later.returned if (twin := twin_of(node, clean)) and differ(node.value, twin.value))
    if not (end := next(ends, None)):
        return None
    wrong = wrong_chain(end, clean)[0]
    change = min(distance(end.value, clean.by_key[end.key].value), 1)
    if not changed:
        # A generator of the model's own, or a clock, is no state that a call leaves.
        is_kept = any(
            first.maker_of(t) or any(facts(t) is facts(n.ins[0]) for n in first.nodes if n.in_place) for t in wrong.ins
        )
        return Trace(None, wrong.describe().at, wrong.describe(), change) if is_kept and not wrong.draws else None

    def rank(attribute: Attribute) -> tuple[bool, ...]:
        makers = list(filter(None, map(first.maker_of, attribute.tensors)))
        is_read = attribute.is_read_by(wrong) or any(
            facts(t) is facts(m.value) for m in makers for t in wrong.ins if m.value is not None
        )
        return is_read, attribute.owner is wrong.origin.module, bool(attribute.tensors)

    cause = max(changed, key=rank)
    writers = [node for node in first.nodes if node.ins and _writes(node, cause)]
    made = writers or list(filter(None, map(first.maker_of, cause.tensors)))
    ran = {(node.site.code.co_filename, node.site.code.co_firstlineno) for node in first.nodes if node.site}
    written = writers[0].describe().at if writers else _last_set(bench, cause, ran) or wrong.describe().at
    resets = (
        line for line in mentions.emptying_lines(bench.subject.files, cause.name) if not mentions.is_within(line, ran)
    )
    timeline = next((sequences.timeline_of(bench, axis) for axis in sequences.axes_of_steps(bench)), None)
    return Trace(
        cause.path,
        written,
        wrong.describe(),
        change,
        is_saved=cause.is_saved,
        reset=next(resets, None),
        is_of_weights=bool(made) and all(node.is_weighted and not node.sources for node in made),
        is_a_stream=wrong.name in RECURRENT and timeline is not None and timeline.is_output,
        is_library=not wrong.is_own or type(cause.owner).__module__.startswith("torch.ao."),
    )


def _writes(node: Node, attribute: Attribute) -> bool:
    """Batch norm and its like update their statistics with no mark in their name."""
    written = node.ins[:1] if node.in_place else node.ins[1:] if node.name.endswith("_norm") else []
    return any(facts(tensor) is facts(mine) for tensor in written for mine in attribute.tensors)


def _last_set(bench: Bench, attribute: Attribute, ran: set[tuple[str, int]]) -> Span | None:
    lines = [attribute.set_at, *mentions.growing_lines(bench.subject.files, attribute.name)]
    return next((line for line in lines if line and mentions.is_within(line, ran)), attribute.set_at)
