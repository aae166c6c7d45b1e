"""Whether samples influence one another, and where a NaN planted in one of them comes out."""

import ast
import re
from typing import Any

import torch
from torch import nn

from torchdoctor.records.batch import BatchReshaped, Mixing, NoSpread, Spread
from torchdoctor.source import mentions, syntax
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import first_mixing, independence
from torchdoctor.worker.analyses.trial import attempt
from torchdoctor.worker.providers.guess import templates, vocabulary
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.snapshot import Snapshot
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.events import Call, Origin
from torchdoctor.worker.tracing.tracer import Observer, tracer, unobserved

MAX_CELLS = 16
_MIXES_BY_DESIGN = re.compile(
    r"graph|gcn|gnn|\bgat(\b|conv|layer)|\badj(\b|_|ac)|\bnodes?\b|_nodes?\b|edge_|instances?\b|\bbag\b|pairwise|contrast|mini_?batch|std_?dev|"
    r"loss|mixup|mix_?style|shuffle|sinkhorn|batch.?(re)?norm|batch.?stat|queue|capacity|quantiz|prototyp|support",
    re.IGNORECASE,
)


def probe(subject: Subject) -> None:
    """The model is in eval mode, where not even batch norm may mix samples."""
    channel.stage("replacing one sample")
    model, inputs = _forgetful(subject.model), subject.inputs
    lead = independence.lead_of(inputs)
    axis, evidence = _stated_axis(subject)
    if lead is None or lead.dim() <= axis or lead.shape[axis] < 2 or (lead.dim() == 1 and lead.is_floating_point()):
        channel.send(NoSpread("no-batch"))
        return
    trial = attempt(model, inputs, thrift=False)
    if trial.error:
        raise trial.error
    base = independence.comparable(trial.outputs)
    if trial.refolded and trial.refolded_by and base and all(lead.shape[axis] not in output.shape for output in base):
        channel.send(BatchReshaped(trial.refolded_by.describe(), trial.refolded.got, trial.refolded.want))
        channel.send(NoSpread("reshaped"))
        return
    effect = independence.effect_of_replacing(model, inputs, axis, base)
    if effect.mixed and not _is_repeatable(base, independence.outputs_for(model, inputs)):
        channel.send(NoSpread("stateful"))
        return
    other_is_batch = effect.mixed is not False and axis == 0 and _is_batch(model, inputs, 1, base)
    if effect.mixed:
        channel.stage("finding where samples mix")
        origin, by_reshape = first_mixing.find(model, inputs, axis)
        layer = origin.module if origin else None
        channel.send(
            Mixing(
                first=origin.describe() if origin else None,
                sequence_first=getattr(layer, "batch_first", True) is False,
                by_reshape=by_reshape,
                change=effect.change,
                evidence=evidence,
                other_axis_is_batch=other_is_batch,
                deliberate=_is_deliberate(subject, origin, base, lead.shape[axis]),
            )
        )
    channel.send(_spread(subject, 1 if other_is_batch and not evidence else axis))


def _forgetful(model: nn.Module) -> Any:
    """Calls it from the same state every time."""
    snapshot = Snapshot(model)

    def call(*args: Any, **kwargs: Any) -> Any:
        snapshot.restore()
        return model(*args, **kwargs)

    return call


def _is_repeatable(first: list[torch.Tensor], second: list[torch.Tensor]) -> bool:
    pairs = list(zip(first, second, strict=False))
    return all(a.shape == b.shape and not (a.numel() and independence.moved(a, b).any()) for a, b in pairs)


def _stated_axis(subject: Subject) -> tuple[int, str | None]:
    """Only the user's own words can tell a batch-first caller from a sequence-first one."""
    inputs, lead = subject.inputs, independence.lead_of(subject.inputs)
    if inputs.batch_axis is not None:
        return inputs.batch_axis, inputs.batch_evidence
    documented = templates.documented_axes(subject.model)
    if lead is not None and len(documented) == lead.dim():
        axis = next(axis for axis, word in enumerate(documented) if vocabulary.BATCH_WORD.fullmatch(word))
        return axis, f"the model's own comment gives the shape as ({', '.join(documented)})"
    name = inputs.arguments[0].name if inputs.arguments else ""
    return _unpacked_axis(signatures.source_tree(type(subject.model).forward), name) or (0, None)


def _unpacked_axis(forward: ast.AST, name: str) -> tuple[int, str] | None:
    """`batch, steps, width = x.shape`, before `x` becomes something else."""
    for statement in getattr(forward, "body", []):
        if isinstance(statement, ast.Assign):
            source = re.fullmatch(
                rf"{name}\.(?:shape|size\(\))(?:\[:\d\])?|{name}\.(?:shape\[|size\()(\d)[])]",
                ast.unparse(statement.value),
            )
            for position, part in enumerate(getattr(statement.targets[0], "elts", statement.targets) if source else ()):
                if source and vocabulary.BATCH_WORD.fullmatch(syntax.last_name(part)):
                    return int(source[1] or position), f"forward calls its size `{ast.unparse(part)}`"
        if name in syntax.bound_names(statement):
            break
    return None


def _is_batch(model: nn.Module, inputs: Inputs, axis: int, base: list[torch.Tensor]) -> bool:
    """Its slices are independent, and reversing them reverses the output."""
    lead = independence.lead_of(inputs)
    assert lead is not None
    if lead.dim() < axis + 1 + lead.is_floating_point() or lead.shape[axis] < 2:
        return False
    effect = independence.effect_of_replacing(model, inputs, axis, base)
    if effect.mixed is not False or not effect.responds:
        return False
    count = lead.shape[axis]
    if any(tensor.shape[:2] != lead.shape[:2] for _, tensor in inputs.tensors()):
        return True  # we cannot tell how to reverse the others
    reversed_outputs = independence.outputs_for(model, inputs.changed(lambda _, tensor: tensor.flip(axis)))
    before, after = base[0], reversed_outputs[0]
    axes = [along for along, size in enumerate(before.shape) if size == count]
    return not axes or any(not independence.moved(before.flip(along), after).any() for along in axes)


def _is_deliberate(subject: Subject, origin: Origin | None, outputs: list[torch.Tensor], count: int) -> bool:
    if any(vocabulary.role_of(name) in ("adjacency", "edges") for name, _ in subject.inputs.tensors()):
        return True
    if subject.recipe.guessed and not any(True for _ in subject.model.parameters()):
        return True  # a loss or a bare formula, whose inputs need not be batches at all
    if origin is None or origin.site is None:
        return False
    if "softmax" in origin.name and subject.recipe.guessed and mentions.names_any(subject.files, r"gym(nasium)?|env"):
        return True  # a policy that is given one state at a time
    is_product = origin.name.strip("_") in ("matmul", "mm", "einsum", "cdist")
    if origin.name == "batch_norm" or (is_product and any(output.shape == (count, count) for output in outputs)):
        return True
    is_layout = getattr(origin.module, "batch_first", True) is False
    return not is_layout and bool(_MIXES_BY_DESIGN.search(mentions.surroundings(origin.site.span)))


class _Planter(Observer):
    """Tokens cannot be NaN, so it goes into their embedding."""

    def __init__(self, shape: torch.Size, axis: int) -> None:
        self._shape, self._axis, self.planted = shape, axis, False

    def called(self, call: Call, result: Any) -> None:
        if call.outermost and call.name == "embedding" and not self.planted and result.shape[:-1] == self._shape:
            self.planted = True
            with unobserved():
                result.data.select(self._axis, 0).fill_(torch.nan)


def _spread(subject: Subject, axis: int) -> Spread | NoSpread:
    channel.stage("planting a NaN")
    lead = independence.lead_of(subject.inputs)
    assert lead is not None
    count, name, poisoned = lead.shape[axis], next(subject.inputs.tensors())[0], lead.detach().clone()
    if lead.is_floating_point():
        poisoned.select(axis, 0).fill_(torch.nan)
    planter = _Planter(lead.shape, axis)
    planter.planted = lead.is_floating_point()
    try:
        with tracer.watching(planter):
            outputs = independence.outputs_for(
                subject.model, subject.inputs.changed(lambda _, t: poisoned if t is lead else t)
            )
    except Exception as error:
        channel.debug(error)
        return NoSpread("refused")
    if not planter.planted:
        return NoSpread("integers")
    with compat.functions_off():
        layouts = [layout for output in outputs[:1] for layout in independence.samples_touched(output.isnan(), count)]
    if not layouts:
        return NoSpread("no-sample-axis")
    reached = next((layout for layout in layouts if not layout[1:].any()), layouts[0])
    where = f"`{name}`" if lead.is_floating_point() else f"the embedding of `{name}`"
    planted = tuple(sample == 0 for sample in range(min(count, MAX_CELLS)))
    return Spread(planted, tuple(reached[:MAX_CELLS].tolist()), axis, where)
