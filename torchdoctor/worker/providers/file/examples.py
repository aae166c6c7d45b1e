"""How the file itself uses its model: the inputs of its own calls, their batch axis, and the loss that follows."""

import ast
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import nn

from torchdoctor.records.common import Operation, Span
from torchdoctor.source import reading, syntax
from torchdoctor.source.program import FIRST_ITEM, Statement
from torchdoctor.worker import channel
from torchdoctor.worker.providers.file.building import Builder
from torchdoctor.worker.providers.file.discovery import unchained
from torchdoctor.worker.providers.file.session import impatient
from torchdoctor.worker.subject.axes import BATCH_WORD
from torchdoctor.worker.subject.inputs import Clue, Inputs

CONVENTION = "get_inputs"
_FACTORIES = {"randn", "rand", "zeros", "ones", "empty", "randint", "full"}
_REORDERING = {"transpose", "permute", "t", "T", "view", "reshape", "swapaxes", "movedim", "rearrange", "pad_sequence"}
_RESHAPING = _REORDERING | {"flatten", "squeeze", "unsqueeze", "contiguous", "float"}


@dataclass(frozen=True)
class Example:
    call: ast.Call
    statement: Statement | None  # None for `get_inputs()`

    def span(self, builder: Builder) -> Span:
        node = self.call if self.statement else builder.session.program.functions[CONVENTION]
        return reading.span_of(builder.target.file, node)


def find(builder: Builder) -> Example | None:
    if CONVENTION in builder.session.program.functions:
        call = ast.Call(
            ast.Name("model"), [ast.Starred(ast.Call(ast.Name(CONVENTION, ast.Load()), [], []), ast.Load())], []
        )
        return Example(call, None)
    return next(_calls(builder), None)


def _calls(builder: Builder) -> Iterator[Example]:
    candidate, program = builder.candidate, builder.session.program
    if not candidate.statement:
        return
    aliases = {candidate.variable}

    def is_model(node: ast.expr, statement: Statement) -> bool:
        node = unchained(node.value if isinstance(node, ast.Attribute) and node.attr == "forward" else node)
        if isinstance(node, ast.Name):
            return program.variable(node.id, statement.scope, statement.position) in aliases
        return node is candidate.call

    for statement in program.statements[candidate.statement.position :]:
        if not statement.is_simple:
            continue
        calls = syntax.plain_calls(statement.node)
        yield from (Example(call, statement) for call in calls if is_model(call.func, statement))
        if isinstance(statement.node, ast.Assign) and statement is not candidate.statement:
            bound = {(statement.home, name) for name in statement.binds}
            aliases = aliases | bound if is_model(statement.node.value, statement) else aliases - bound


def inputs_of(example: Example, builder: Builder, model: nn.Module) -> Inputs:
    collect = ast.parse("lambda *args, **kwargs: (args, kwargs)", mode="eval").body
    with impatient() if example.statement else contextlib.nullcontext():
        args, kwargs = builder.session.evaluate(
            ast.Call(collect, example.call.args, example.call.keywords), example.statement
        )
    session, where = builder.session, example.statement
    for failed in session.failed_before(syntax.arguments_of(example.call), where) if where else ():
        if failed.binds:  # the name still holds an earlier value, such as a list that was to be stacked
            raise session.failures[failed]
    if where and session.was_never_filled(syntax.arguments_of(example.call), where):
        raise ValueError("they are filled from data that was not loaded")
    inputs = Inputs.of(model, args, kwargs).changed(
        lambda _, tensor: tensor.detach().requires_grad_(tensor.requires_grad)
    )
    # A square input cannot show its batch axis, and a later call may.
    is_square = inputs.lead is not None and inputs.lead.dim() > 1 and inputs.lead.shape[0] == inputs.lead.shape[1]
    calls = list(_calls(builder)) if is_square and where else [example]
    return replace(inputs, clues=tuple(filter(None, (_clue(call, builder) for call in calls))))


def _clue(example: Example, builder: Builder) -> Clue | None:
    """Only the caller knows which axis it means: follow the first argument back through the file."""
    program, where = builder.session.program, example.statement
    given = syntax.arguments_of(example.call)
    if where is None:
        return _stated_axis(program.functions[CONVENTION])
    node = given[0] if given else None
    while node is not None:
        if any(syntax.last_name(inner) in _REORDERING for inner in ast.walk(node)):
            return None
        if stated := _stated_axis(node):
            return stated
        if FIRST_ITEM in syntax.names_read_now(node):
            text = "\n".join(ast.unparse(s.node) for s in program.needs(node, where.scope, where.position + 1))
            from_loader = "DataLoader(" in text + ast.unparse(node) and "collate_fn" not in text + ast.unparse(node)
            return Clue("the batches come from a DataLoader", 0) if from_loader else None
        value = unchained(node)
        if isinstance(value, ast.Call) and syntax.dotted(value.func) == "torch.cat" and _joins_first_axis(value):
            return Clue("`torch.cat` joins samples along it", 0)
        writers = program.writers(value.id, where.scope, where.position) if isinstance(value, ast.Name) else []
        writers = [writer for writer in writers if isinstance(writer.node, ast.Assign)]
        if not writers:
            return None
        where = writers[-1]
        node = where.node.value  # type: ignore[attr-defined]
    return None


def _joins_first_axis(call: ast.Call) -> bool:
    axes = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    return not axes or ast.unparse(axes[0]) == "0"


def _stated_axis(node: ast.AST) -> Clue | None:
    for call in syntax.run_now(ast.Module(node.body, []) if isinstance(node, ast.FunctionDef) else node):
        if isinstance(call, ast.Call) and syntax.last_name(call.func) in _FACTORIES:
            sizes = next(
                (argument.elts for argument in call.args if isinstance(argument, ast.Tuple | ast.List)), call.args
            )
            for axis, size in enumerate(sizes):
                if BATCH_WORD.fullmatch(syntax.last_name(size)):
                    return Clue(f"the file sizes it with `{ast.unparse(size)}`", axis, is_name=True)
            return None
    return None


def losses_after(builder: Builder) -> Iterator[Operation]:
    """The torch losses that the file hands the model's output to."""
    program = builder.session.program
    for example in _calls(builder):
        assert example.statement
        outputs: set[str] = set()
        for statement in program.statements[example.statement.position :]:
            if statement.scope is not example.statement.scope or not statement.is_simple:
                continue
            for call in syntax.plain_calls(statement.node):
                if (
                    call.args
                    and _is_output(call.args[0], example, outputs)
                    and (name := torch_name(call, statement, builder))
                ):
                    yield Operation(name, reading.span_of(builder.target.file, call), direct=True)
            if isinstance(statement.node, ast.Assign):
                holds = _is_output(statement.node.value, example, outputs) and len(statement.binds) == 1
                outputs = outputs | statement.binds if holds else outputs - statement.binds


def _is_output(node: ast.expr, example: Example, outputs: set[str]) -> bool:
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _RESHAPING:
        node = node.func.value
    return node is example.call or syntax.dotted(node) in outputs


def torch_name(call: ast.Call, statement: Statement, builder: Builder) -> str:
    """Of the function or layer that is called, if it is one of torch's."""
    loss = None
    with channel.tolerating(), impatient():
        loss = builder.session.evaluate(call.func, statement)
    named = type(loss) if isinstance(loss, nn.Module) else loss
    return getattr(named, "__name__", "") if str(getattr(named, "__module__", "")).startswith("torch.") else ""
