"""Inputs worth trying first, from the names of forward's parameters and from the model's layers."""

import ast
import inspect
import itertools
import keyword
import re
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from torchdoctor.records.inputs import TensorSpec
from torchdoctor.source import reading
from torchdoctor.source.uses import Names, Uses
from torchdoctor.worker import channel, compat
from torchdoctor.worker.providers.guess import repairs, vocabulary
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.subject.axes import BATCH_WORD
from torchdoctor.worker.tracing import layers, sites

# Distinct, so that a size in an error identifies its axis, and an accidental broadcast fails.
BATCH, STEPS, FEATURES, SIDE, FRAMES = 3, 7, 16, 32, 8
FIRST_BOUND = 5
_MARKED_BATCH = 13
_MAKES_STATE = re.compile(r"(init|initial|begin|zero|get_init|get_initial)_?(hidden|state)\w*", re.IGNORECASE)


def _floats(*sizes: int) -> TensorSpec:
    return TensorSpec("f32", (BATCH, *sizes), batch_axis=0)


def _integers(*sizes: int, below: int = FIRST_BOUND) -> TensorSpec:
    return TensorSpec("i64", (BATCH, *sizes), below=below, batch_axis=0)


FLAT, SEQUENCE, IMAGE = _floats(FEATURES), _floats(STEPS, FEATURES), _floats(3, SIDE, SIDE)
VIDEO, TOKENS, IDS, SCALARS = _floats(3, FRAMES, SIDE, SIDE), _integers(STEPS), _integers(), _floats()
LATENT = _floats(FEATURES, 1, 1)  # a generator would multiply an image's sides
CELL_STATE, LAYERED_STATE = _floats(FEATURES + 2), TensorSpec("f32", (1, BATCH, FEATURES + 2), batch_axis=1)
_SHAPE_IN_WORDS = re.compile(r"[(\[]\s*((?:[\w*]+\s*[,x×]\s*)+[\w*]+)\s*[)\]]")


def slots_of(model: nn.Module) -> list[inspect.Parameter]:
    """The parameters of forward to fill: those required, else the first. Then what it reads from its `**kwargs`."""
    parameters = list(signatures.signature_of(model.forward).parameters.values())
    slots = signatures.required(model.forward) or [p for p in parameters[:1] if p.kind is not p.VAR_KEYWORD]
    if parameters and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD and sites.is_users(layers.file_of(model)):
        keys = Uses(parameters[-1].name, signatures.source_tree(type(model).forward)).keys
        names = (key for key in keys if key.isidentifier() and not keyword.iskeyword(key))
        slots += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    return slots


def documented_axes(model: nn.Module) -> list[str]:
    """The first shape with a batch axis that the model's docstrings or comments spell out."""
    tree, code = signatures.source_tree(type(model)), getattr(model.forward, "__code__", None)
    if not isinstance(tree, ast.ClassDef) or code is None or not sites.is_users(code.co_filename):
        return []
    rows = reading.lines(code.co_filename)
    forward = next((node for node in tree.body if getattr(node, "name", None) == "forward"), None)
    if not isinstance(forward, ast.FunctionDef):
        return []
    first = next((node for node in forward.body if not isinstance(getattr(node, "value", None), ast.Constant)), forward)
    # Comments further down describe what the input has become.
    opening = [*rows[forward.lineno - 1 : first.lineno - 1], *rows[tree.lineno : tree.body[0].lineno - 1]]
    for shape in _SHAPE_IN_WORDS.findall("\n".join([*opening, ast.get_docstring(tree) or ""])):
        axes = re.split(r"\s*,\s*|\s+[x×]\s+", shape)
        if "self" not in axes and any(BATCH_WORD.fullmatch(axis) for axis in axes):
            return axes
    return []


def first_inputs(model: nn.Module, name: str) -> list[Any]:
    """Values for the first parameter, likeliest first."""
    likely: list[TensorSpec] = []
    role = vocabulary.role_of(name)
    likely += {"tokens": [TOKENS, IDS], "image": [IMAGE]}.get(role, [])
    rank = len(documented_axes(model))
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            likely.append(TOKENS)
        elif (
            isinstance(layer, nn.ConvTranspose2d) and not likely and layer.padding == (0, 0) and layer.stride == (1, 1)
        ):
            likely.append(LATENT)
        elif isinstance(layer, compat.Convolution):
            likely.append((SEQUENCE, IMAGE, VIDEO)[len(layer.kernel_size) - 1])
        elif isinstance(layer, compat.RNNBase | nn.MultiheadAttention) or "attention" in type(layer).__name__.lower():
            likely.append(SEQUENCE)
    if any(vocabulary.role_of(slot.name) in ("mask", "lengths") for slot in slots_of(model)[1:]):
        likely.append(SEQUENCE)
    plain = list(dict.fromkeys([*likely, FLAT, SEQUENCE, IMAGE, TOKENS, IDS, VIDEO, SCALARS, _integers(STEPS, FRAMES)]))
    if IMAGE in plain and (sides := _stated_sides(model)):
        plain.insert(plain.index(IMAGE), _floats(3, *sides))
    plain.sort(key=lambda spec: bool(rank) and len(spec.shape) != rank)
    pyramid = [IMAGE, _floats(3, 16, 16), _floats(3, 8, 8)]
    return [*_bundles(model, name, plain[:3]), *plain, *((spec, spec) for spec in plain[:3]), pyramid]


def steps_first(model: nn.Module, lead: Any) -> list[TensorSpec]:
    """With the batch on the second axis, where a recurrent layer that is also given a state needs it."""
    wanted = any(isinstance(layer, compat.RNNBase) and not layer.batch_first for layer in model.modules())
    if not wanted or lead not in (TOKENS, SEQUENCE):
        return []
    return [replace(lead, shape=(STEPS, BATCH, *lead.shape[2:]), batch_axis=1)]


def _stated_sides(model: nn.Module) -> tuple[int, ...] | None:
    """The size of image that the model, its config or one of its layers says that it was built for."""
    for holder in getattr(model, "config", None), *model.modules():
        for name in "img_size", "image_size":
            size = getattr(holder, "__dict__", {}).get(name)
            sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
            if len(sides) == 2 and all(type(side) is int and 0 < side <= 1024 for side in sides):
                return sides
    return None


def _bundles(model: nn.Module, name: str, leads: list[TensorSpec]) -> list[Any]:
    """Where forward reads `batch["image"]`, `batch.text` or `batch[0]`, or unpacks it. A tensor may pass for one."""
    uses = Uses(name, signatures.source_tree(type(model).forward), until_rebound=True)
    fields = [
        attribute for attribute in uses.attributes if not hasattr(Tensor, attribute) and not hasattr(dict, attribute)
    ]
    if uses.keys or fields:
        first, *others = sorted(
            uses.keys or fields, key=lambda key: vocabulary.role_of(key) not in ("image", "tokens", "any")
        )
        leads = {"tokens": [TOKENS], "image": [IMAGE]}.get(vocabulary.role_of(first), []) + leads
        bundles = [{first: lead, **{key: _member(model, key, lead) for key in others}} for lead in leads]
        return bundles if uses.keys else [SimpleNamespace(**bundle) for bundle in bundles]
    if uses.attributes or not (uses.length or uses.indexed):
        return []
    names: list[Names] = uses.unpacked_into[1:] or [""] * max(uses.length - 1, 1)
    named = [(lead, *(_member(model, name, lead) for name in names)) for lead in leads]
    alike = [(lead,) * (1 + len(names)) for lead in leads]
    return list(dict.fromkeys(itertools.chain.from_iterable(zip(named, alike, strict=True))))


def _member(model: nn.Module, key: Names, lead: TensorSpec) -> Any:
    """No alternatives are tried inside a bundle, so a state is made to suit the model's layers."""
    if isinstance(key, tuple):
        return tuple(_member(model, inner, lead) for inner in key)
    role = vocabulary.role_of(key)
    return CELL_STATE if role == "state" and _has_cell(model) else next(_for_role(role, lead), lead)


def own_states(model: nn.Module) -> list[Any]:
    """Like what the model's `init_hidden(batch_size)` gives, if it has one; else what a cell takes."""

    def spec(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(spec, value))
        shape = tuple(value.shape)
        axis = shape.index(_MARKED_BATCH)
        return TensorSpec("f32", (*shape[:axis], BATCH, *shape[axis + 1 :]), batch_axis=axis)

    for name in filter(_MAKES_STATE.fullmatch, dir(type(model))):
        with channel.tolerating():
            return [spec(getattr(model, name)(_MARKED_BATCH))]
    return [CELL_STATE] if _has_cell(model) else []


def _has_cell(model: nn.Module) -> bool:
    return any(isinstance(layer, compat.RNNCellBase) for layer in model.modules())


def companions(parameter: inspect.Parameter, first: Any, states: list[Any]) -> list[Any]:
    """Values for a later parameter that suit the first, likeliest first."""
    lead = repairs.specs_in((first,))[0]
    annotation = str(parameter.annotation).lower()
    role = vocabulary.role_of(parameter.name)
    batch = lead.shape[lead.batch_axis or 0]
    counts = [batch, *(size for axis, size in enumerate(lead.shape[:2]) if axis != (lead.batch_axis or 0))]
    if "tensor" not in annotation:
        if "bool" in annotation or vocabulary.is_flag(parameter.name):
            return [False, True]
        if BATCH_WORD.fullmatch(parameter.name) and parameter.name.lower() not in ("b", "batch"):
            return [batch]
        if role == "number" or (re.search(r"\b(int|float)\b", annotation) and "[" not in annotation):
            is_share = "float" in annotation or re.search("ratio|alpha|temp", parameter.name)
            return [0.5, 2, 0] if is_share else [2, 0, 0.5, *counts]
    general = [lead, FLAT, SEQUENCE, TOKENS, IDS, IMAGE, SCALARS, 2, None, *counts, *_for_role("lengths", lead)]
    return list(dict.fromkeys([*(states if role == "state" else ()), *_for_role(role, lead), *general]))


def _for_role(role: vocabulary.Role, lead: TensorSpec) -> Iterator[Any]:
    sizes = lead.shape[1:]
    steps = sizes[0] if sizes else STEPS
    if role == "mask":
        shapes = [(steps,), (1, steps), (1, 1, steps), (steps, steps), (1, steps, steps), (steps, 1)]
        for shape in [(1, *sizes[1:]), *shapes] if len(sizes) > 2 else shapes:
            yield TensorSpec("bool", (BATCH, *shape), fill=True, batch_axis=0)
        yield replace(_floats(steps), fill=1)
        yield TensorSpec("bool", (steps, steps), fill=True)
    elif role == "lengths":
        yield TensorSpec("i64", (BATCH,), fill=tuple(max(steps - n, 1) for n in range(BATCH)), batch_axis=0)
        yield TensorSpec("i64", (BATCH, 1), fill=steps, batch_axis=0)
    elif role == "labels":
        classes = [_integers(below=2), _integers(steps, below=2), _integers(*sizes[1:], below=2)]
        yield from [lead] if lead.dtype == "i64" else []
        yield from (*classes, replace(lead, dtype="f32", below=1), replace(SCALARS, below=1), _floats(1))
    elif role == "time":
        yield from (IDS, replace(SCALARS, below=1), _floats(1))
    elif role == "state":
        yield from (LAYERED_STATE, (LAYERED_STATE,) * 2, CELL_STATE, (CELL_STATE,) * 2)
    elif role == "adjacency":
        yield from (TensorSpec("f32", (BATCH, BATCH), below=1), replace(_floats(steps, steps), below=1))
    elif role == "edges":
        yield TensorSpec("i64", (2, STEPS), below=BATCH)
    elif role == "tokens":
        yield from (TOKENS, IDS)
    elif role == "image":
        yield IMAGE
