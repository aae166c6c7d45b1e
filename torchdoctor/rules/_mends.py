"""Mends that several rules propose. They follow torch's own names, and never those that the user chose."""

import ast
from collections.abc import Iterator

from torchdoctor.records.common import Operation, Span
from torchdoctor.records.fixes import Keeps, Mend
from torchdoctor.source import editing
from torchdoctor.source.code import Code, calls_at, code_at
from torchdoctor.source.editing import Edits, mend, ref

NEW_KEYS = "`state_dict` gains keys, so old checkpoints will load only with `strict=False`, and lack these values"
_CUTS = ("detach", "item", "requires_grad_", "tensor", "Tensor", "FloatTensor", "Variable")


def as_buffer(at: Span | None) -> Iterator[Mend]:
    """Left out of checkpoints, as it was, unless it is random."""
    for target, value in filter(None, (code.assigned for code in code_at(at))):
        if not isinstance(target.node, ast.Attribute) or getattr(target.scope.node, "name", "") != "__init__":
            continue
        owner, name = target.of(target.node.value).text, editing.quoted(target, target.node.attr)
        call = f"{owner}.register_buffer({name}, {value.text}"
        if not any(made.callee.startswith(("rand", "normal", "uniform")) for made in value.value.within(ast.Call)):
            unsaved = editing.replaced(target.statement, f"{call}, persistent=False)")
            yield from mend("register it as a buffer", unsaved, keeps=Keeps.OUTPUTS)
        saved = editing.replaced(target.statement, f"{call})")
        yield from mend("register it as a buffer that is saved", saved, keeps=Keeps.OUTPUTS, caution=NEW_KEYS)


def in_containers(at: Span | None, sequence: str, mapping: str, message: str) -> Iterator[Mend]:
    def wrap(value: Code) -> list[Edits]:
        node, kind = value.node, mapping if _is_mapping(value.value) else sequence
        opening = f"{ref(f'torch.nn.{kind}')}("
        if value.text in ("[]", "{}", "list()", "dict()"):
            return [editing.replaced(value, f"{opening})")]
        is_bare = isinstance(node, ast.Tuple) and not value.text.startswith("(")
        items = getattr(node, "elts", None) or getattr(node, "values", None) or [getattr(node, "elt", None)]
        nested = (value.of(item) for item in items if isinstance(item, ast.List | ast.ListComp | ast.Dict))
        return [
            editing.wrapped(value, opening + "[" * is_bare, "]" * is_bare + ")"),
            *(e for each in nested for e in wrap(each)),
        ]

    for code in code_at(at):
        if pair := code.assigned:
            yield from mend(message, *wrap(pair[1]), keeps=Keeps.OUTPUTS, caution=NEW_KEYS)


def _is_mapping(value: Code) -> bool:
    return isinstance(value.node, ast.Dict | ast.DictComp) or value.callee in ("dict", "OrderedDict")


def assigning(call: Code) -> Edits:
    """Of a call whose result is dropped: give it to the variable that it was computed from."""
    source = call
    while source.operands and not source.path:
        source = source.operands[0]
    if not isinstance(call.parent.node, ast.Expr) or not (source.path or isinstance(source.node, ast.Subscript)):
        return None
    if isinstance(source.node, ast.Attribute) and source.node.attr == "data":
        packed = source.of(source.node.value).text
        return editing.wrapped(call, f"{packed} = {packed}._replace(data=")
    return editing.wrapped(call, f"{source.text} = ", "")


def assigned(at: Span | None) -> Iterator[Mend]:
    for call in calls_at(at):
        yield from mend("assign the result", assigning(call))


def out_of_place(change: Operation | None, built: Span | None = None) -> Iterator[Mend]:
    """Other names for the tensor would no longer see the change, so the outputs are compared."""
    message, layer = "make a new tensor", built or (change.layer.built if change and change.layer else None)
    for code in code_at(change.at if change else None):
        kept = assigning(code) if isinstance(code.parent.node, ast.Expr) else []
        if isinstance(node := code.statement.node, ast.AugAssign) and not isinstance(node.target, ast.Subscript):
            target, value = code.of(node.target), code.of(node.value)
            operator = ast.unparse(ast.BinOp(ast.Name(""), node.op, ast.Name(""))).strip()
            binds = operator == "+" and not isinstance(node.value, ast.IfExp | ast.BoolOp | ast.Compare)
            is_plain = binds or isinstance(node.value, ast.Constant)
            text = f"{target.text} = {target.text} {operator} {value.text if is_plain else value.as_operand}"
            yield from mend(message, editing.replaced(code.statement, text), keeps=Keeps.OUTPUTS)
        if code.argument(None, "inplace"):
            yield from mend("drop `inplace=True`", editing.without_keyword(code, "inplace"), kept, keeps=Keeps.OUTPUTS)
        elif code.callee.endswith("_"):
            yield from mend(message, editing.renamed(code, code.callee[:-1]), kept, keeps=Keeps.OUTPUTS)
        for call in calls_at(layer):
            if call.argument(None, "inplace"):
                yield from mend(
                    "drop `inplace=True`", editing.without_keyword(call, "inplace"), kept, keeps=Keeps.OUTPUTS
                )
            elif [each.text for each in call.operands] == ["True"]:
                yield from mend(
                    "drop `inplace=True`", editing.replaced(call.operands[0], ""), kept, keeps=Keeps.OUTPUTS
                )


def uncut(at: Span | None) -> Iterator[Mend]:
    """Cuts often come in a chain, as in `torch.tensor(loss.item(), requires_grad=True)`."""
    for outer in code_at(at):
        while (user := next(outer.around(ast.Call), None)) and _beneath_a_cut(user) == outer:
            outer = user
        inner = outer
        while beneath := _beneath_a_cut(inner):
            inner = beneath
        if inner == outer or outer.statement.calls("numpy"):
            continue
        if isinstance(inner.node, ast.List | ast.ListComp):
            stacked = editing.replaced(outer, f"{ref('torch.stack')}({inner.text})")
            yield from mend("join them with `torch.stack`", stacked, keeps=Keeps.OUTPUTS)
        else:
            yield from mend("use the tensor itself", editing.reduced_to(outer, inner), keeps=Keeps.OUTPUTS)


def _beneath_a_cut(code: Code) -> Code | None:
    if isinstance(code.node, ast.Attribute) and code.node.attr == "data":
        return code.of(code.node.value)
    return code.argument(0) if code.callee in _CUTS or (code.callee == "float" and not code.receiver) else None


def without_activation(activation: Operation, caution: str) -> Iterator[Mend]:
    message = f"remove `{activation.title}`"
    for call in calls_at(activation.at) if activation.direct else ():
        if call.operands:
            yield from _bypassed(call, message, caution)
    for built in calls_at(activation.layer.built) if activation.layer and not activation.direct else ():
        holder = built.parent
        items = (
            holder.operands if holder.callee == "Sequential" else list(map(holder.of, getattr(holder.node, "elts", ())))
        )
        if items[-1:] == [built]:  # or later layers would be saved under other numbers
            yield from mend(message, editing.without_item(built, items), caution=caution)
        for call in calls_at(activation.at):
            if call.of(call.node.func).value == built and len(call.node.args) == 1:
                is_only_use = len(call.module.reads(call.of(call.node.func).path)) == 1
                yield from _bypassed(call, message, caution, editing.removed(built.statement) if is_only_use else [])


def _bypassed(call: Code, message: str, caution: str, also: Edits = ()) -> Iterator[Mend]:
    scores = call.receiver if call.receiver and not call.of(call.node.func).value.callee else call.of(call.node.args[0])
    yield from mend(message, editing.reduced_to(call, scores), also, caution=caution)


def along(softmax: Operation | None, axes: tuple[int, ...]) -> Iterator[Mend]:
    """Each axis is a guess."""
    for call in calls_at(softmax.cause) if softmax and "softmax" in softmax.name else ():
        position = 1 if softmax and softmax.direct else 0
        for axis in axes:
            edits = editing.with_argument(call, "dim", str(axis), position)
            yield from mend(f"take the softmax along axis {axis}", edits, is_a_guess=True)


def lowest_mask_value(at: Span | None) -> Iterator[Mend]:
    for call in calls_at(at):
        if call.callee.startswith("masked_fill") and (value := call.argument(2, "value")) and "-" in value.value.text:
            scores = call.operands[0]
            while scores.operands and not scores.path:
                scores = scores.operands[0]
            lowest = editing.replaced(value, f"{ref('torch.finfo')}({scores.path}.dtype).min") if scores.path else None
            yield from mend("mask with the lowest number of the scores' dtype", lowest, keeps=Keeps.OUTPUTS)


def in_float32(at: Span | None) -> Iterator[Mend]:
    for code in code_at(at):
        dtype = code.argument(None, "dtype")
        if dtype and dtype.text.endswith(("float64", "double")):
            yield from mend("make it in float32", editing.replaced(dtype, ref("torch.float32")), keeps=Keeps.OUTPUTS)
        elif code.callee == "double":
            yield from mend("make it in float32", editing.renamed(code, "float"), keeps=Keeps.OUTPUTS)
        elif code.callee in ("tensor", "as_tensor", "from_numpy"):
            edits = (
                editing.followed_by(code, ".float()")
                if code.callee == "from_numpy"
                else editing.with_argument(code, "dtype", ref("torch.float32"))
            )
            yield from mend("convert it to float32", edits, keeps=Keeps.OUTPUTS)


def optimizer_of(step: Code) -> Code | None:
    """Of `optimizer.step()` or `scaler.step(optimizer)`."""
    if step.callee != "step" or not step.receiver:
        return None
    is_scaled = len(step.operands) > 1 and step.module.calls("GradScaler")
    return step.operands[1 if is_scaled else 0]


def end_of_step(step: Code) -> Code:
    """A scaler's `update()` belongs to it."""
    later = step.block[step.block.index(step.statement) + 1 :]
    return next((each for each in later[:1] if len(step.operands) > 1 and each.calls("update")), step.statement)
