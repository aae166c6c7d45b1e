"""Whether what was seen looks deliberate. Only this file decides that, and only from what the code does.

Each function gives the reason why it may be meant, or None. Where behaviour cannot tell a fault from a choice, that
makes the finding a note. No function may read a name that the user chose, nor a comment.
"""

import ast

from torchdoctor.records.batch import Mixing
from torchdoctor.records.common import Operation, Span
from torchdoctor.records.evidence import Evidence
from torchdoctor.records.gradient import GraphCut, LoneStep, UnusedParameters, ZeroGradient
from torchdoctor.records.job import Recipe
from torchdoctor.records.loop import Resampled, RunSummary, Unoptimised, WrongMode
from torchdoctor.records.mode import DropoutInEval
from torchdoctor.records.numerics import Uninitialised
from torchdoctor.records.progress import Resolved
from torchdoctor.records.state import Trace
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
    is_small = (recipe.init_guessed or recipe.sides) and zero.size_is_fixed
    if is_small or (recipe.guessed and evidence.first(LoneStep)):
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


def of_future(evidence: str, how: str, has_encoder: bool) -> str | None:
    if has_encoder:
        return "a separate branch reads the whole sequence, as an autoencoder's encoder does"
    if evidence == "optional mask":
        return "a branch that was not taken applies the mask, so this layer may be set to look both ways"
    if evidence == "convolution" and how in ("attention", "recurrence"):
        return "only the convolutions show that it is to look backwards"
    is_slight = evidence == "convolution" and how == "batch norm"
    return "in eval mode it is causal, and a large batch's statistics tell little" if is_slight else None


def of_padding(told: str, kind: str, side_is_known: bool) -> str | None:
    if told == "index":
        return "the model is given no mask or lengths, so every sequence may be padded to one length"
    if kind == "margin":
        return "only the last few steps see it, which many convolutional models accept"
    return "it is right if you pad on the left" if kind == "last step" and not side_is_known else None


def of_repeated(at: Span | None, has_own_name: bool) -> str | None:
    if has_own_name:
        return "the model also holds it under a name of its own, as a shared layer"
    is_chosen = at and any(isinstance(node, ast.If) for node in mentions.statements_around(at) if not _is_main(node))
    return "a branch chooses this" if is_chosen else None


def of_trace(trace: Trace) -> str | None:
    if trace.is_library:
        return "a library's layer keeps it"
    if trace.is_of_weights:
        return "it depends only on the weights, as the estimate in spectral norm does"
    if trace.is_saved or trace.spoils_training:
        return None
    if trace.reset:
        return "other code resets it"
    return "each batch may continue the sequences of the last" if trace.is_a_stream else None


def of_dead_input(is_unread: bool, may_be_used: bool) -> str | None:
    if is_unread:
        return "the argument may be there so that several models can be called alike"
    return "a branch that was not taken may use it" if may_be_used else None


def of_size(evidence: Evidence, layer: Operation) -> str | None:
    """For what follows from a layer's width, unless that is written as a number."""
    calls = _calls_at(layer.cause)
    is_written = any(isinstance(size, ast.Constant) for call in calls[:1] for size in call.args[1:2])
    return "the layer's size was guessed" if "number" in _recipe(evidence).placeholders and not is_written else None


def of_order(how: str) -> str | None:
    return "the tokens may be a set" if how in ("ids", "bag") else None


def of_targets(is_noise: bool) -> str | None:
    return "the targets come from `randn`, and your real ones may lie within the range" if is_noise else None


def of_first_loss(is_cosine: bool, evidence: Evidence) -> str | None:
    return "the scores are cosines that are scaled up, as a margin loss's are" if is_cosine else of_gain(evidence)


def of_gain(evidence: Evidence) -> str | None:
    recipe = _recipe(evidence)
    if "weights" in recipe.placeholders:
        return "random weights stand in for those that it would load"
    return "its depth or its widths were guessed" if recipe.init_guessed else None


def of_branch(may_be_taken: bool) -> str | None:
    return "a branch that was not taken may do it" if may_be_taken else None


def of_summing(optimizer: str) -> str | None:
    return None if optimizer == "SGD" else f"{optimizer} takes steps of much the same size either way"


def of_overlap(is_all: bool, has_loader: bool) -> str | None:
    return "the script may be scoring a part of its training data on purpose" if is_all and not has_loader else None


def of_resume(part: str, has_only_weights: bool) -> str | None:
    if has_only_weights:
        return "the checkpoint holds only weights, so it may be for fine-tuning"
    return "the scale finds its level again within a few steps" if part == "scaler" else None


def of_sharing(is_alike: bool) -> str | None:
    return None if is_alike else "the batches differ, so only the length of an epoch is changed"


def _is_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__name__" in syntax.names_read_now(node.test)


def _calls_at(place: Span | None) -> list[ast.Call]:
    node = mentions.node_at(place) if place else None
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call)] if node else []


def _recipe(evidence: Evidence) -> Recipe:
    return resolved.recipe if (resolved := evidence.first(Resolved)) else Recipe()
