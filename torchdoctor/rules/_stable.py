"""Stable forms of arithmetic that gives NaN or Inf. None hides a value that is really outside its domain."""

import ast
from collections.abc import Iterator

from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.records.numerics import NonFinite
from torchdoctor.rules import _mends
from torchdoctor.source import editing
from torchdoctor.source.code import Code, code_at
from torchdoctor.source.editing import Edits, mend, ref

_NEVER_NEGATIVE = ("norm", "vector_norm", "std", "sqrt", "abs")
_KEEP_THE_SIGN = ("unsqueeze", "view", "float", "clone")


def mends(seen: NonFinite) -> Iterator[Mend]:
    if seen.mask:
        yield from _mends.lowest_mask_value(seen.mask.at)
    for code in code_at(seen.born.at):
        if code.callee == "exp":  # its overflow is mended in the formula around it
            for outer in code.around(ast.Call, ast.BinOp):
                yield from _fused(outer)
        yield from _fused(code)
        if seen.dtype != "f16":  # which has no number small enough to go unnoticed
            yield from _floored(code, seen.in_backward)


def _floored(code: Code, in_backward: bool) -> Iterator[Mend]:
    if code.callee == "sqrt" and in_backward and code.operands:
        floor = "clamp(min=1e-12)"
        edits = (
            editing.renamed(code, f"{floor}.sqrt")
            if code.receiver
            else editing.followed_by(code.operands[0], f".{floor}")
        )
        yield from mend("keep what is under the root above zero", edits, keeps=Keeps.OUTPUTS)
    if isinstance(code.node, ast.BinOp) and isinstance(code.node.op, ast.Div):
        divisor = made = code.of(code.node.right)
        while (made := made.value).callee in _KEEP_THE_SIGN and made.receiver:
            made = made.receiver
        # In a model, a sum that can be negative shows in the outputs.
        if made.callee in _NEVER_NEGATIVE or (made.callee == "sum" and code.this):
            edits = editing.followed_by(divisor, ".clamp(min=1e-8)")
            yield from mend("keep the divisor above zero", edits, keeps=Keeps.OUTPUTS)


def _fused(code: Code) -> Iterator[Mend]:
    if code.callee == "log" and (given := code.argument(0)) and (form := _log_of(given.value)):
        yield from mend(f"use `{form[0]}`", *_as_call(code, given, *form), keeps=Keeps.OUTPUTS)
    if code.callee == "log1p" and (given := code.argument(0)) and (scores := _exponent(given.value)):
        yield from mend("use `softplus`", *_as_call(code, given, "softplus", [scores]), keeps=Keeps.OUTPUTS)
    if isinstance(code.node, ast.BinOp) and isinstance(code.node.op, ast.Div):
        above, below = code.of(code.node.left), code.of(code.node.right).value
        axis, scores = below.argument(1, "dim"), _exponent(above.value)
        if scores and below.callee == "sum" and axis and below.operands[0].value.text == above.value.text:
            yield from mend(
                "use `softmax`", *_as_call(code, above, "softmax", [scores, f"dim={axis.text}"]), keeps=Keeps.OUTPUTS
            )


def _log_of(value: Code) -> tuple[str, list[str]] | None:
    """The function that gives its logarithm, and the arguments."""
    arguments = [each.text for each in value.operands] + [value.of(k).text for k in getattr(value.node, "keywords", ())]
    if value.callee in ("softmax", "sigmoid") and value.of(value.node.func).value.callee == "":
        return "log_softmax" if value.callee == "softmax" else "logsigmoid", arguments
    if value.callee == "sum" and len(arguments) > 1 and (scores := _exponent(value.operands[0].value)):
        return "logsumexp", [scores, *arguments[1:]]
    match value.node:
        case ast.BinOp(ast.Constant(1), ast.Add(), other) | ast.BinOp(other, ast.Add(), ast.Constant(1)):
            return ("softplus", [scores]) if (scores := _exponent(value.of(other).value)) else None
        case ast.BinOp(ast.Constant(1), ast.Sub(), other) if (inner := value.of(other).value).callee == "sigmoid":
            return ("logsigmoid", [f"-{inner.operands[0].as_operand}"]) if inner.operands else None
    return None


def _exponent(code: Code) -> str | None:
    return code.operands[0].text if code.callee == "exp" and code.operands else None


def _as_call(whole: Code, given: Code, name: str, arguments: list[str]) -> list[Edits]:
    """A variable that only this used goes too."""
    function = ref(f"torch.{name}" if name in ("logsumexp", "softmax") else f"torch.nn.functional.{name}")
    is_spent = given.value != given and all(whole.holds(read) for read in whole.scope.reads(given.path))
    unused = editing.removed(given.value.statement) if is_spent else []
    return [unused, editing.replaced(whole, f"{function}({', '.join(arguments)})")]
