"""Run the statements of the user's file that are asked for, and no others."""

import _thread
import ast
import contextlib
import random
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

from torchdoctor.records.job import Target
from torchdoctor.source import effects, reading, syntax
from torchdoctor.source.program import FIRST_ITEM, Program, Scope, Statement, in_order
from torchdoctor.worker import channel
from torchdoctor.worker.loading import environment, pretrained, siblings
from torchdoctor.worker.tracing import sites

PATIENCE_SECONDS = 10


def reseed(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


class Session:
    """A fresh namespace for the file. Making another is how a model is rebuilt."""

    def __init__(self, target: Target, program: Program) -> None:
        self.file, self.program = target.file, program
        self.module = environment.fresh_module(target)
        vars(self.module)[FIRST_ITEM] = lambda items: next(iter(items))
        self._locals: dict[Scope, dict[str, Any]] = defaultdict(dict, {program.top: vars(self.module)})
        self._attempted: set[Statement] = set()
        self.failures: dict[Statement, BaseException] = {}
        reseed(0)
        for statement in program.statements:
            defines = any(isinstance(node, syntax.DEFINITIONS) for node in syntax.run_now(statement.node))
            if statement.scope is program.top and (defines or effects.is_setting(statement.node)):
                self.perform(statement, calls=not defines)

    def perform(self, statement: Statement, calls: bool = True) -> None:
        """Run a statement and what it needs. A failure is kept in `failures`."""
        for each in (*(guard for guard, _ in statement.guards), statement):
            self._run_all([*self.program.needs(each.node, each.scope, each.position, calls), each])

    def prepare(self, node: ast.AST, scope: Scope | None = None, position: int | None = None) -> None:
        self._run_all(self.program.needs(node, scope or self.program.top, position or self.program.end))

    def evaluate(self, node: ast.expr, where: Statement | None = None) -> Any:
        scope = where.scope if where else self.program.top
        self.prepare(node, scope, where.position if where else None)
        return self.peek(node, scope)

    def peek(self, node: ast.expr, scope: Scope) -> Any:
        """Evaluate with what has been run so far."""
        expression = ast.fix_missing_locations(ast.Expression(node))
        return eval(compile(expression, self.file, "eval", dont_inherit=True), self._visible(scope))

    def value_of(self, name: str, scope: Scope | None = None) -> Any:
        return self._visible(scope or self.program.top).get(name)

    def root_cause(self, error: BaseException) -> BaseException:
        """A name is usually missing because the statement that binds it failed."""
        seen = set()
        while isinstance(error := siblings.why_missing(error) or error, NameError) and error.name not in seen:
            seen.add(error.name)
            failed = [s for s in self.failures if error.name in s.binds or "*" in s.binds]
            if not failed:
                break
            error = self.failures[max(failed, key=lambda statement: error.name in statement.binds)]  # type: ignore[attr-defined]
        return error

    def skipped_endings(self) -> list[siblings.Skipped]:
        """Where Python itself would never have got past, had it run the file from the top."""
        last = max((s.position for s in self._attempted if s.scope is self.program.top), default=0)
        unavoidable = (s for s in self.program.statements[:last] if s.scope is self.program.top and not s.guards)
        return [siblings.Skipped(self.file, s.node, str(s.hazard)) for s in unavoidable if s.hazard in effects.ENDINGS][
            :1
        ]

    def _visible(self, scope: Scope) -> dict[str, Any]:
        if scope is self.program.top:
            return self._locals[scope]
        return {name: value for outer in list(scope.chain())[::-1] for name, value in self._locals[outer].items()}

    def _run_all(self, statements: Iterable[Statement]) -> None:
        for statement in in_order(statements):
            if statement in self._attempted:
                continue
            self._attempted.add(statement)
            try:
                self._run(statement)
            except (Exception, SystemExit) as error:
                channel.debug(error)
                self.failures[statement] = error

    def _run(self, statement: Statement) -> None:
        for guard, outcome in statement.guards:
            if guard in self.failures:
                raise self.failures[guard]
            (test,) = (name for name in guard.binds if name.startswith("if@"))
            if test not in self._locals[guard.home] or bool(self._locals[guard.home][test]) != outcome:
                return
        if statement.hazard:
            raise siblings.Skipped(self.file, statement.node, statement.hazard)
        at_top = statement.home is self.program.top
        namespace = self._visible(statement.scope) if at_top else dict(self._visible(statement.scope))
        siblings.execute(statement.node, self.file, namespace)
        if not at_top:
            self._locals[statement.home].update((name, namespace[name]) for name in statement.binds & namespace.keys())


def open_program(target: Target) -> Program:
    sites.adopt(target.file)
    environment.prepare(target)
    siblings.install()
    pretrained.install()
    return Program(reading.parse(target.file))


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """For what would be nice to have, such as a batch of the file's own data."""
    timer = threading.Timer(PATIENCE_SECONDS, _thread.interrupt_main)
    timer.start()
    try:
        yield
    except KeyboardInterrupt:
        raise TimeoutError(f"it took over {PATIENCE_SECONDS} s") from None
    finally:
        timer.cancel()
