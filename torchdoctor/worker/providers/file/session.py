"""Run the statements of the user's file that are asked for, and no others."""

import ast
import builtins
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torchdoctor import system
from torchdoctor.records.job import Target
from torchdoctor.records.progress import Given
from torchdoctor.records.reasons import Reason
from torchdoctor.source import effects, notebooks, reading, syntax
from torchdoctor.source.program import FIRST_ITEM, Program, Scope, Statement, in_order
from torchdoctor.worker import channel
from torchdoctor.worker.providers.file import environment, pretrained, siblings
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.subject.step import reseed
from torchdoctor.worker.tracing import sites

PATIENCE_SECONDS = 10
_COUNTS = re.compile(r"^len\(|\.shape\[-?\d\]$|_space\.n$|(vocab_size|n_words|num_classes|num_features)$")
_BOUNDS = re.compile(r"_space\.high(\[0\])?\)?$")
_FROM_TORCHRUN = re.compile(r"(?P<rank>RANK'\]\)|get_rank\(\))$|(WORLD_SIZE'\]\)|get_world_size\(\))$")


class Session:
    """A fresh namespace for the file. Making another is how a model is rebuilt."""

    def __init__(self, target: Target, program: Program) -> None:
        self.file, self.program = target.file, program
        self.module = environment.fresh_module(target)
        vars(self.module).update(notebooks.predefined(target.file))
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
        self._refuse_builtins(node, scope, where.position if where else self.program.end)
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

    def may_have_caused(self, error: BaseException) -> bool:
        """Whether this could come of running only a part of the file."""
        if isinstance(error, NameError) and error.name:
            left_out = " ".join(text for _, text in reading.rejected_cells(self.file))
            return (
                "@" in error.name
                or error.name in re.findall(r"\w+", left_out)
                or self._is_bound_somewhere(error.name, error)
            )
        unset = (s.node for s in self.failures if isinstance(s.node, ast.Assign | ast.AugAssign) and not s.binds)
        return next(unset, None) is not None

    def _is_bound_somewhere(self, name: str, error: BaseException) -> bool:
        """In a branch that was not taken, say, or by an import that the file lets fail."""
        code = next((site.code for site in sites.raised_at(error)), None)
        if code and code.co_filename != self.file:
            return name in syntax.bound_names(reading.tree_or_empty(code.co_filename))
        in_preview = code is None or code.co_name == "<module>"
        return any(name in s.binds for s in self.program.statements if in_preview or s.scope.function is None)

    def failed_before(self, nodes: Iterable[ast.expr], where: Statement) -> list[Statement]:
        """The statements that should have made or changed these values, and failed."""
        needed = {each for node in nodes for each in self.program.needs(node, where.scope, where.position, calls=False)}
        return [
            each
            for each in in_order(needed & self.failures.keys())
            if not (each.is_import or isinstance(each.node, syntax.DEFINITIONS))
        ]

    def lacks_data(self, nodes: list[ast.expr], where: Statement | None) -> bool:
        """As `dataset.vocab` does, if `dataset.load()` failed or was left out."""
        return where is not None and bool(self.was_never_filled(nodes, where) or self.failed_before(nodes, where))

    def was_never_filled(self, nodes: list[ast.expr], where: Statement) -> bool:
        """Whether a call that may have changed one of these values was left out."""
        names = {
            name
            for node in nodes
            for name in syntax.names_read_now(node)
            if not any(writer.is_import for writer in self.program.writers(name, where.scope, where.position))
        }
        earlier = (each for each in self.program.statements[: where.position] if each.scope is where.scope)
        left_out = (each.node for each in earlier if each not in self._attempted)
        calls = (node.value for node in left_out if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
        return any(not names.isdisjoint(effects.may_fill(call, self.program.functions)) for call in calls)

    def skipped_endings(self) -> list[Reason]:
        """Where Python itself would never have got past, had it run the file from the top."""
        last = max((s.position for s in self._attempted if s.scope is self.program.top), default=0)
        unavoidable = (s for s in self.program.statements[:last] if s.scope is self.program.top and not s.guards)
        endings = [s for s in unavoidable if s.hazard in effects.ENDINGS]
        return [siblings.skipped(self.file, s.node, str(s.hazard)).reason for s in endings[:1]]

    def _visible(self, scope: Scope) -> dict[str, Any]:
        if scope is self.program.top:
            return self._locals[scope]
        return {name: value for outer in list(scope.chain())[::-1] for name, value in self._locals[outer].items()}

    def _run_all(self, statements: Iterable[Statement]) -> None:
        fresh = [statement for statement in in_order(set(statements)) if statement not in self._attempted]
        for statement in fresh:
            self._attempted.add(statement)
            try:
                self._run(statement)
            except (Exception, SystemExit) as error:
                channel.debug(error)
                self.failures[statement] = error
                self._stand_in(statement, _guessed_size(statement.node))
            else:
                if self._counted_nothing(statement):
                    self._stand_in(statement, _guessed_size(statement.node))
        for statement in fresh:  # set in every branch of an `if`, none of which was taken
            if statement.guards and statement.binds and statement.binds.isdisjoint(self._visible(statement.home)):
                value = getattr(statement.node, "value", None)
                self._stand_in(statement, value.value if isinstance(value, ast.Constant) else None)

    def _counted_nothing(self, statement: Statement) -> bool:
        """A vocabulary is empty if the statement that would have filled it was left out."""
        match statement.node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=ast.Name(id="len"))):
                return bool(self.value_of(name, statement.home) == 0)
        return False

    def _stand_in(self, statement: Statement, size: object) -> None:
        """Assign this instead of what cannot be had, such as the size of a vocabulary."""
        if isinstance(size, int) and isinstance(statement.node, ast.Assign):
            replacement = ast.copy_location(ast.Assign(statement.node.targets, ast.Constant(size)), statement.node)
            with channel.tolerating():
                self._execute(ast.fix_missing_locations(replacement), statement)
                self.failures.pop(statement, None)
                channel.send(Given("variables", (f"{ast.unparse(statement.node.targets[0])}={size}",), "guess"))

    def _run(self, statement: Statement) -> None:
        for guard, outcome in statement.guards:
            if guard in self.failures:
                raise self.failures[guard]
            (test,) = (name for name in guard.binds if name.startswith("if@"))
            if test not in self._locals[guard.home] or bool(self._locals[guard.home][test]) != outcome:
                return
        if statement.hazard:
            raise siblings.skipped(self.file, statement.node, statement.hazard)
        self._refuse_builtins(statement.node, statement.scope, statement.position)
        self._execute(statement.node, statement)

    def _refuse_builtins(self, node: ast.AST, scope: Scope, position: int) -> None:
        """`input` is still defined after the statement that should have set it has failed."""
        for name in filter(vars(builtins).__contains__, syntax.names_read_now(node)):
            for writer in self.program.writers(name, scope, position)[-1:]:
                if writer in self.failures:
                    raise self.failures[writer]

    def _execute(self, node: ast.stmt, statement: Statement) -> None:
        at_top = statement.home is self.program.top
        namespace = self._visible(statement.scope) if at_top else dict(self._visible(statement.scope))
        siblings.execute(node, self.file, namespace)
        if not at_top:
            self._locals[statement.home].update((name, namespace[name]) for name in statement.binds & namespace.keys())


def _guessed_size(node: ast.stmt) -> object:
    match node:
        case ast.Assign(targets=[ast.Name() | ast.Attribute() as target], value=value):
            if launch := _FROM_TORCHRUN.search(text := ast.unparse(value)):
                return 0 if launch["rank"] else 1
            if _BOUNDS.search(text):
                return 1
            if _COUNTS.search(text):
                return vocabulary.number_for(syntax.last_name(target), vocabulary.SCALES[0])
    return None


def open_program(target: Target) -> Program:
    sites.adopt(target.file)
    environment.prepare(target)
    siblings.install()
    pretrained.install()
    return Program(reading.parse(target.file))


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """For what would be nice to have, such as a batch of the file's own data."""
    try:
        with system.interrupting_after(PATIENCE_SECONDS):
            yield
    except KeyboardInterrupt:
        raise TimeoutError(f"it took over {PATIENCE_SECONDS} s") from None
