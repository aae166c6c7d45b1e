"""Whether what was seen looks deliberate. Only this file decides that, and only from what the code does.

Each function gives the reason why it may be meant, or None. Where behaviour cannot tell a fault from a choice, that
makes the finding a note. No function may read a name that the user chose, nor a comment.
"""

import ast

from torchdoctor.records.batch import Mixing
from torchdoctor.records.common import Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.gradient import GraphCut, UnusedParameters, ZeroGradient
from torchdoctor.records.job import Recipe
from torchdoctor.records.loop import Resampled, RunSummary, Unoptimised, WrongMode
from torchdoctor.records.mode import DropoutInEval
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.records.progress import Resolved
from torchdoctor.source import mentions, switches, syntax

RESHAPES = {"view", "reshape", "view_as", "reshape_as", "unflatten"}
_STATISTICS = {"mean", "sum", "std", "var", "norm", "max"}
_ALONG_AN_AXIS = {*_STATISTICS, "softmax", "log_softmax", "normalize"}
_BY_INDEX = ("index", "scatter", "gather", "roll", "spmm", "sparse")


def of_cut(cut: GraphCut, evidence: Evidence) -> str | None:
    if cut.operation.at is None or cut.kind == "function":
        return "the cut is inside a library, or a custom Function"
    if not cut.others_learn:
        only_predicts = cut.kind in ("discrete", "no_grad") and not evidence.first(RunSummary)
        return "nothing in the model has a gradient, so it may only predict" if only_predicts else None
    if cut.kind not in ("detach", "no_grad", "data"):
        return None
    if not cut.feeds_learners and (cut.has_twin or cut.is_compared):
        return "the result serves as a target for a part that learns"
    if switches.is_switched(cut.operation.at):
        return "a flag is there to turn it on"
    return _held_fixed(cut.are_loaded or "weights" in _recipe(evidence).placeholders, cut.in_eval_mode)


def of_unoptimised(seen: Unoptimised) -> str | None:
    if seen.built_later or seen.holds_others:
        return None
    return "it is a copy of a model that learns" if seen.are_copies else _held_fixed(seen.are_loaded, seen.in_eval_mode)


def _held_fixed(are_loaded: bool, in_eval_mode: bool) -> str | None:
    return "it is held in eval mode" if in_eval_mode else "its weights are loaded" if are_loaded else None


def of_zero_gradient(zero: ZeroGradient, evidence: Evidence) -> str | None:
    recipe = _recipe(evidence)
    if zero.path_varies:
        return "the model picks its path at random, so their turn may come"
    if "module" in recipe.placeholders:
        return "`passthrough()` stands in for a module that may give them a part"
    if "none" in recipe.placeholders:
        return "an input that was guessed as None may be the one that they work on"
    if "number" in recipe.placeholders:
        return "a guessed argument may have a value at which they make no difference"
    if (recipe.init_guessed or recipe.sides) and zero.size_is_fixed:
        return "the size of input that was tried may be too small for them to matter"
    return (
        "it is only in the last of several blocks, of whose result a part may be read" if zero.in_last_block else None
    )


def of_unused(seen: UnusedParameters) -> str | None:
    return "the caller, or a path that was not taken, can use it" if seen.reachable else None


def of_uninitialised(seen: Uninitialised) -> str | None:
    return "a checkpoint is loaded that may fill it" if seen.may_be_loaded else None


def of_mixing(mixing: Mixing, evidence: Evidence) -> str | None:
    name, guessed = mixing.first.name if mixing.first else "", _recipe(evidence).guessed
    if not mixing.evidence and mixing.other_axis_is_batch:
        how = "" if evidence.first(RunSummary) else "; mark yours with --input, as in `f32[B=8,20,64]`"
        return f"it is right if axis 1 is the batch{how}"
    if mixing.sequence_first:
        return None
    if mixing.has_links or mixing.gives_pairs:
        return "the model works on pairs of samples, as graph networks and similarity scores do"
    if name == "batch_norm" or (name in _STATISTICS and mixing.appended):
        return "the batch's own statistics are asked for"
    if name.lstrip("_").startswith(_BY_INDEX):
        return "the other samples are picked by their index"
    if guessed and not mixing.has_weights:
        return "it has no weights, so its inputs need not be batches"
    if guessed and "softmax" in name and mixing.has_environment:
        return "a policy may be given one state at a time"
    is_unknown = not (guessed or mixing.evidence or name in RESHAPES | _ALONG_AN_AXIS)
    return "axis 0 may hold the steps of one sequence, or the members of one set" if is_unknown else None


def is_one_sequence(mixing: Mixing, evidence: Evidence) -> bool:
    """Then there is no batch to mix, and nothing to say."""
    return mixing.lone_sequence and not (mixing.evidence or _recipe(evidence).guessed)


def of_dropout(seen: DropoutInEval, evidence: Evidence) -> str | None:
    if seen.kept_in_training_mode:
        return "the model keeps it in training mode"
    calls = (call for call in _calls_at(seen.operation.at) if "dropout" in syntax.last_name(call.func))
    if any(len(call.args) > 2 or {"training", "train"} & {k.arg for k in call.keywords} for call in calls):
        return "the call asks for it"
    return "the script draws several predictions for one input" if evidence.first(Resampled) else None


def of_mode(seen: WrongMode) -> str | None:
    if seen.in_training_mode:
        return "the script draws several predictions for one input" if seen.resampled else None
    is_chosen = any(syntax.last_name(call.func) in ("eval", "train") for call in _calls_at(seen.switched))
    return "eval mode is chosen for training, and for nothing else" if is_chosen and not seen.mode_serves_both else None


def _calls_at(place: Span | None) -> list[ast.Call]:
    node = mentions.node_at(place) if place else None
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)] if node else []


def _recipe(evidence: Evidence) -> Recipe:
    return resolved.recipe if (resolved := evidence.first(Resolved)) else Recipe()
