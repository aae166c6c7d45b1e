"""The loss that a file makes of its model's output, with the targets that it gives it."""

import ast
import re
from dataclasses import replace
from typing import Any

from torch import nn

from torchdoctor.source import syntax
from torchdoctor.source.program import Statement
from torchdoctor.worker import channel
from torchdoctor.worker.providers.captured import Captured
from torchdoctor.worker.providers.file import examples
from torchdoctor.worker.providers.file.building import Builder
from torchdoctor.worker.providers.file.session import impatient
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing.tracer import Observer, tracer

_LOSS = re.compile("loss|entropy", re.IGNORECASE)


def lend(builder: Builder, subject: Subject) -> None:
    """Only the statements that the loss needs are run, so nothing is trained."""
    recipe = subject.recipe
    if recipe.inputs is not None or recipe.init is not None or recipe.heavy or not (found := _loss_in(builder)):
        return
    listener = _FirstCall(subject.model)
    with channel.tolerating(), channel.held_back(), impatient(), tracer.watching(listener):
        try:
            loss = builder.session.evaluate(*found)
        finally:
            if listener.captured:
                tracer.remove(listener.captured)
        if listener.captured:
            listener.captured.differentiated(loss)
            subject.reset()
            subject.use(replace(listener.captured.inputs, clues=subject.given.clues))
            listener.captured.lend_loss(subject)


def _loss_in(builder: Builder) -> tuple[ast.expr, Statement] | None:
    """What the file differentiates, else the first of torch's losses that it gives the output to."""
    example = examples.find(builder)
    if not example or not example.statement:
        return None
    derived: set[str] = set()
    losses, differentiated = [], []
    for statement in builder.session.program.statements[example.statement.position :]:
        if statement.scope is not example.statement.scope or not statement.is_simple:
            continue
        if statement is example.statement or not derived.isdisjoint(syntax.names_read_now(statement.node)):
            derived |= statement.binds
            for call in syntax.plain_calls(statement.node):
                if isinstance(call.func, ast.Attribute) and call.func.attr == "backward":
                    differentiated.append((call.func.value, statement))
                elif _is_a_loss(call, statement, builder, derived):
                    losses.append((call, statement))
    return next(iter(differentiated or losses), None)


def _is_a_loss(call: ast.Call, statement: Statement, builder: Builder, derived: set[str]) -> bool:
    """To look at a method of the output would call the model too soon."""
    is_fixed = derived.isdisjoint(syntax.names_read_now(call.func)) and len(call.args) > 1
    return is_fixed and bool(_LOSS.search(examples.torch_name(call, statement, builder)))


class _FirstCall(Observer):
    def __init__(self, model: nn.Module) -> None:
        self._model, self._has_returned = model, False
        self.captured: Captured | None = None

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if type(module) is type(self._model) and not self.captured:  # `Net()(x)` builds another
            self.captured = Captured(module, Inputs.of(module, args, kwargs))

    def left(self, module: nn.Module, output: Any) -> None:
        if self.captured and module is self.captured.model and not self._has_returned:
            self._has_returned = True
            self.captured.returned(output)
            tracer.add(self.captured)
