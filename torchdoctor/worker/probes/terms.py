"""A term of the loss that forward computes, and that the gradient never passes through."""

from collections.abc import Iterator

from torchdoctor.records.common import Observation
from torchdoctor.records.gradient import UnoptimisedTerm
from torchdoctor.source import mentions
from torchdoctor.worker.analyses import attributes
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.recording import (
    READS,
    Node,
    reach,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.tracing.events import is_loss

_TOTALS = {"sum", "mean", "norm"}


@comparison(passes=0, feeds={"unoptimised-term"})
def terms(bench: Bench) -> Iterator[Observation]:
    train = bench.train
    scalars = [node for node in train.nodes if node.is_weighted and node.value is not None and not node.value.dim()]
    learning = set(reach(train.returned, lambda node: () if node.name in ("detach", "data") else node.parents))
    if not any(node in learning for node in scalars):
        return  # it makes no loss of its own
    for term in scalars:
        if term in learning or not term.is_own or not (is_loss(term.call) or term.name in _TOTALS):
            continue
        after = reach([term], lambda node: node.users)
        joined = [
            node
            for node in after
            if node.name == "add"
            and learning & {node, *node.parents}
            and node.value is not None
            and not node.value.dim()
        ]
        reads = [node for node in after if node.name in READS]
        added = [read for read in reads for node in learning if node.name == "add" and _adds_the_number(node, read)]
        cuts = [
            node
            for node in after
            if node.name in ("detach", "data")
            and any(node.position < each.position for each in joined if each in learning)
        ]
        if added or cuts:
            yield UnoptimisedTerm(term.describe(), (added or cuts)[0].describe(), "cut")
        elif not term.origin.in_forward:
            continue  # what the script does with it after backward is not seen here
        elif not reads and not any(node in train.live for node in after) and not _is_kept(bench, after):
            if (at := term.describe().at) and not mentions.may_be_used_in_a_branch(at):
                yield UnoptimisedTerm(term.describe(), term.describe(), "unused")
        elif joined and not any(node in train.live for node in after) and not _is_kept(bench, after):
            yield UnoptimisedTerm(term.describe(), joined[0].describe(), "left out")


def _adds_the_number(addition: Node, read: Node) -> bool:
    is_of_a_loss = len(addition.ins) == 1 and addition.is_weighted and not addition.ins[0].dim()
    is_alongside = (
        addition.site and read.site and addition.site.code is read.site.code and addition.site.line == read.site.line
    )
    return bool(is_of_a_loss and is_alongside)


def _is_kept(bench: Bench, nodes: list[Node]) -> bool:
    """In an attribute, from which the training loop may take it."""
    bench.attempt(bench.inputs, training=True)
    held = (
        tensor for each in attributes.attributes_of(bench.model, with_weights=False).values() for tensor in each.tensors
    )
    values = {float(tensor) for tensor in held if not tensor.dim() and tensor.is_floating_point()}
    return any(node.value is not None and not node.value.dim() and float(node.value) in values for node in nodes)
