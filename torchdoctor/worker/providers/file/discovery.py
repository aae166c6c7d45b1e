"""Find a file's models: the instances that it builds, then the factories and classes that nothing else exercises."""

import ast
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

from torchdoctor.source import syntax
from torchdoctor.source.program import FIRST_ITEM, Statement, Variable
from torchdoctor.worker import channel, compat
from torchdoctor.worker.providers.file.session import Session

_CHAINED = {"to", "cuda", "cpu", "half", "float", "double", "bfloat16", "train", "eval", "apply", "requires_grad_"}
_WRAPPERS = {
    "DataParallel",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "AveragedModel",
    "compile",
    "script",
}
_COPIES = {"deepcopy", "prepare", "load", "trace"}
_MODEL_LAYERS: tuple[type, ...] = (nn.Sequential, nn.Linear, nn.Bilinear, nn.Embedding, nn.MultiheadAttention)
_MODEL_LAYERS += (compat.RNNBase, compat.RNNCellBase, nn.Transformer, nn.TransformerEncoder, nn.TransformerDecoder)
_MODEL_LAYERS += (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, compat.Convolution)
_MODEL_VARIABLE = re.compile(r"(\w+_)?(model|net|network)\d*", re.IGNORECASE)
_OTHER_FRAMEWORK = re.compile(r"(import|from) (tensorflow|keras|jax|flax|paddle|mxnet|sklearn|xgboost|lightgbm)\b")


@dataclass(frozen=True)
class Candidate:
    """`callee` makes the model. With `call`, the file does so itself, in `statement`."""

    name: str
    callee: ast.expr
    definition: ast.stmt | ast.expr
    call: ast.Call | None = None
    statement: Statement | None = None
    variable: Variable | None = None


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def unchained(node: ast.expr) -> ast.expr:
    """`Net()`, of `torch.compile(Net().cuda())`."""
    while isinstance(node, ast.Call):
        if isinstance(node.func, ast.Attribute) and node.func.attr in _CHAINED:
            node = node.func.value
        elif syntax.last_name(node.func) in _WRAPPERS and node.args:
            node = node.args[0]
        else:
            break
    return node


class Discovery:
    def __init__(self, session: Session) -> None:
        self._session, self._program = session, session.program
        self._definitions = {
            node.name: (node, statement)
            for statement in self._program.statements
            if statement.scope is self._program.top
            for node in syntax.run_now(statement.node)
            if isinstance(node, ast.ClassDef) and node.name in statement.binds
        }
        self._classes = {name: node for name, (node, _) in self._definitions.items() if self._is_model_class(name)}
        self._factories: dict[str, bool] = {}
        self._used_by_classes = {
            used for name, node in self._classes.items() for used in self._names_behind(node) if used != name
        }

    def outermost(self, parts: frozenset[str]) -> list[Candidate]:
        """`parts` are exercised by other files' models."""
        chosen: dict[str, Candidate] = {}
        covered = self._used_by_classes.union(parts, *(self._names_behind(ast.Name(p, ast.Load())) for p in parts))
        for candidate in {_kind_of(instance): instance for instance in self._instances()[::-1]}.values():
            if candidate.name not in chosen:
                chosen[candidate.name] = candidate
                covered |= self._names_behind(candidate.call or candidate.callee, candidate.statement)
        factories = [name for name in self._program.functions if self._is_factory(name)]
        helpers = {used for name in factories for used in self._names_behind(self._program.functions[name]) - {name}}
        for name in sorted(factories, key=lambda name: _required_count(self._program.functions[name]) > 0):
            reached = self._names_behind(self._program.functions[name]) & self._classes.keys()
            if name not in covered | helpers and (not reached or reached - covered):
                chosen[name] = self._by_definition(name)
                covered |= reached
        for name in self._classes:
            if name not in covered and name not in chosen and self._can_run(name):
                chosen[name] = self._by_definition(name)
        if "get_inputs" in self._program.functions and "Model" in self._classes:  # KernelBench's convention
            chosen = {"Model": chosen.get("Model") or self._by_definition("Model")}
        return sorted(chosen.values(), key=lambda candidate: candidate.definition.lineno)

    def named(self, name: str) -> Candidate | None:
        for candidate in self._constructions():
            if name in (candidate.name, candidate.variable and candidate.variable[1]):
                return candidate
        is_bound = self._program.writers(name, self._program.top, self._program.end) or self._session.value_of(name)
        return self._by_definition(name) if is_bound else None

    def _by_definition(self, name: str) -> Candidate:
        writers = self._program.writers(name, self._program.top, self._program.end)
        definition = writers[0].node if writers else ast.Pass(lineno=1, col_offset=0, end_lineno=1, end_col_offset=0)
        return Candidate(name, ast.Name(name, ast.Load()), definition)

    def _is_model_class(self, name: str) -> bool:
        """A class that could not be defined counts if it looks like one, so that the reason gets reported."""
        node, statement = self._definitions[name]
        if statement in self._session.failures:
            return any(getattr(part, "name", None) == "forward" for part in node.body)
        return is_module_class(self._session.value_of(name))

    def _can_run(self, name: str) -> bool:
        value = self._session.value_of(name)
        if value is None:
            return True
        return compat.has_forward(value) and not inspect.isabstract(value) and not issubclass(value, nn.DataParallel)

    def _names_behind(self, node: ast.AST, where: Statement | None = None) -> set[str]:
        scope, position = (where.scope, where.position) if where else (self._program.top, self._program.end)
        needed = self._program.needs(node, scope, position)
        return {name for statement in needed for name in statement.binds}

    def _instances(self) -> list[Candidate]:
        """The file's own constructions, less those that become part of another."""
        built = list(self._constructions())
        consumed = {
            statement
            for candidate in built
            if candidate.statement and candidate.call
            for statement in self._program.needs(
                candidate.call, candidate.statement.scope, candidate.statement.position
            )
        }
        return [candidate for candidate in built if candidate.statement not in consumed]

    def _constructions(self) -> Iterator[Candidate]:
        for statement in self._program.statements:
            function = statement.scope.function
            if not statement.is_simple or statement.home is not statement.scope:
                continue
            if function and (function in self._used_by_classes or self._is_factory(function)):
                continue
            variable, value = _assigned(statement)
            if variable and isinstance(value, ast.Call) and self._makes_model(value, statement, variable[1]):
                yield self._by_call(value, statement, variable)
            elif not self._changes_another(statement):
                inner = (call for call in syntax.plain_calls(statement.node) if self._makes_model(call, statement))
                yield from (self._by_call(call, statement, None) for call in list(inner)[:1])

    def _changes_another(self, statement: Statement) -> bool:
        """`model.fc = nn.Linear(...)` and `layers.append(nn.Linear(...))` make parts."""
        node = statement.node
        if isinstance(node, ast.Expr):
            return isinstance(node.value, ast.Call) and isinstance(node.value.func, ast.Attribute)
        return not statement.binds or not isinstance(getattr(node, "value", None), ast.Call)

    def _by_call(self, call: ast.Call, statement: Statement, variable: Variable | None) -> Candidate:
        callee = syntax.last_name(call.func)
        if definition := self._classes.get(callee) or self._program.functions.get(callee):
            return Candidate(callee, call.func, definition, call, statement, variable)
        return Candidate(variable[1] if variable else callee, call.func, call, call, statement, variable)

    def _makes_model(self, call: ast.Call, where: Statement | None, variable: str = "") -> bool:
        name, last = syntax.dotted(call.func), syntax.last_name(call.func)
        if not name or last in _WRAPPERS | _COPIES:
            return False
        if name in self._classes:
            return self._can_run(name)
        if name in self._program.functions:
            return self._is_factory(name)
        value = self._torch_attribute(call.func, where)
        if value is not None:
            return is_module_class(value) and issubclass(value, _MODEL_LAYERS)
        if name in self._definitions or (last.startswith("from_") and not _MODEL_VARIABLE.fullmatch(variable)):
            return False
        return bool(variable) and self._is_imported(call.func, where) and self._used_as_model(variable)

    def _writers_of_root(self, node: ast.expr, where: Statement | None) -> list[Statement]:
        scope, position = (where.scope, where.position) if where else (self._program.top, self._program.end)
        return self._program.writers(syntax.root_name(node) or "", scope, position)

    def _is_imported(self, callee: ast.expr, where: Statement | None) -> bool:
        writers = self._writers_of_root(callee, where)  # none after `import *`
        is_foreign = any(_OTHER_FRAMEWORK.match(ast.unparse(writer.node)) for writer in writers)
        return syntax.dotted(callee) != FIRST_ITEM and not is_foreign and all(writer.is_import for writer in writers)

    def _torch_attribute(self, callee: ast.expr, where: Statement | None) -> Any:
        """Other libraries are not imported just to ask."""
        imports = [ast.unparse(writer.node) for writer in self._writers_of_root(callee, where) if writer.is_import]
        if not any(re.search(r"(import|from) torch\b(?!\.hub)", text) for text in imports):
            return None
        with channel.tolerating():
            return self._session.evaluate(callee, where)
        return None

    def _used_as_model(self, variable: str) -> bool:
        if _MODEL_VARIABLE.fullmatch(variable):
            return True
        wanted = f"{variable}.parameters"
        return any(syntax.dotted(n) == wanted for s in self._program.statements for n in syntax.run_now(s.node))

    def _is_factory(self, name: str) -> bool:
        """A function that returns a model which it has built, and does not train."""
        if name not in self._factories:
            self._factories[name] = False
            body = [node for part in self._program.functions[name].body for node in syntax.run_now(part)]
            assigned = {
                target.id
                for node in body
                if isinstance(node, ast.Assign) and isinstance(value := unchained(node.value), ast.Call)
                for target in node.targets
                if isinstance(target, ast.Name) and self._makes_model(value, None, target.id)
            }
            returned = [unchained(node.value) for node in body if isinstance(node, ast.Return) and node.value]
            trains = any(isinstance(n, ast.Call) and syntax.last_name(n.func) in ("backward", "fit") for n in body)
            self._factories[name] = not trains and any(
                self._makes_model(value, None) if isinstance(value, ast.Call) else syntax.dotted(value) in assigned
                for value in returned
            )
        return self._factories[name]


def _kind_of(instance: Candidate) -> str:
    """One instance of a class stands for the others. What `nn.Sequential` or a factory makes may differ each time."""
    callee = ast.unparse(instance.callee)
    is_class = syntax.last_name(instance.callee)[:1].isupper() and not callee.startswith(("nn.", "torch."))
    return callee if is_class else ast.unparse(instance.call or instance.callee)


def _assigned(statement: Statement) -> tuple[Variable | None, ast.expr | None]:
    match statement.node:
        case (
            ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(target=ast.Name(id=name), value=value)
        ):
            return (statement.home, name), value and unchained(value)
    return None, None


def _required_count(function: ast.FunctionDef) -> int:
    return len(function.args.args) - len(function.args.defaults)
