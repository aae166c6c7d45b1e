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
    reach,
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
    if trace := _updated_statistics(changed, first) or _kept_for_good(bench):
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


def _updated_statistics(changed: list[Attribute], recording: Recording) -> Trace | None:
    """A norm that is told that it is training does not read what it writes, so only the checkpoint shows it."""
    for node in recording.named({"batch_norm", "instance_norm"}):
        for attribute in changed:
            if attribute.is_saved and attribute.is_read_by(node):
                return Trace(
                    attribute.path, node.describe().at, node.describe(), 0, is_saved=True, is_library=not node.is_own
                )
    return None


def _kept_for_good(bench: Bench) -> Trace | None:
    """Something that the very first call made of its input, which no later call makes again."""
    if not bench.kept_from_first_call:
        return None
    bench.restore()
    before = attributes.attributes_of(bench.model)
    later = bench.attempt(bench.other_inputs, training=True, afresh=False)
    after = attributes.attributes_of(bench.model)
    for path in sorted(bench.kept_from_first_call & before.keys()) if later else ():
        kept = before[path]
        is_a_collection = isinstance(getattr(kept.owner, kept.name), list | dict)
        is_still_there = path in after and set(map(id, kept.tensors)) <= set(map(id, after[path].tensors))
        reader = next(filter(kept.is_read_by, reach(bench.base.returned)), None)
        if reader and is_still_there and (is_a_collection or kept.mark == after[path].mark):
            files = bench.subject.files
            written = next(iter(mentions.growing_lines(files, kept.name)), kept.set_at)
            resets = (
                line for line in mentions.emptying_lines(files, kept.name) if written and line.line != written.line
            )
            found = Trace(path, written, reader.describe(), 0, reset=next(resets, None), is_library=not reader.is_own)
            return replace(found, is_a_collection=is_a_collection)
    return None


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
        is_a_collection=isinstance(getattr(cause.owner, cause.name), list | dict),
        is_library=not wrong.is_own or type(cause.owner).__module__.startswith("torch.ao."),
    )


def _writes(node: Node, attribute: Attribute) -> bool:
    """Batch norm and its like update their statistics with no mark in their name."""
    written = node.ins[:1] if node.in_place else node.ins[1:] if node.name.endswith("_norm") else []
    return any(facts(tensor) is facts(mine) for tensor in written for mine in attribute.tensors)


def _last_set(bench: Bench, attribute: Attribute, ran: set[tuple[str, int]]) -> Span | None:
    lines = [attribute.set_at, *mentions.growing_lines(bench.subject.files, attribute.name)]
    return next((line for line in lines if line and mentions.is_within(line, ran)), attribute.set_at)
