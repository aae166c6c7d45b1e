"""What the user's code says about a name or a place, where running it cannot tell."""

import ast
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from torchdoctor.records.common import Span
from torchdoctor.source import reading, syntax

_GROWING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "appendleft", "put"}
_EMPTYING_METHODS = {"clear", "pop", "popleft", "popitem"}
_ADDS_HOOK = re.compile(r"register_\w*hook")
_ACCELERATOR = re.compile(r"(cuda|mps)(:.*)?")
_ONLY_LOOKING = {"get_last_lr", "get_lr", "state_dict", "load_state_dict", "last_epoch"}


def accelerators(file: str) -> set[str]:
    """Those that the code names, in a string or as an attribute. Comments and prose do not count."""
    words = (
        node.attr if isinstance(node, ast.Attribute) else node.value
        for node in ast.walk(reading.tree_or_empty(file))
        if isinstance(node, ast.Attribute) or (isinstance(node, ast.Constant) and isinstance(node.value, str))
    )
    return {match[1] for word in words if (match := _ACCELERATOR.fullmatch(str(word)))}


@functools.cache
def _nodes(file: str) -> list[tuple[str, ast.AST]]:
    """Every node, with the name of the function that it is in."""
    found = []
    pending: list[tuple[str, ast.AST]] = [("", reading.tree_or_empty(file))]
    while pending:
        function, node = pending.pop()
        found.append((function, node))
        inside = node.name if isinstance(node, syntax.FUNCTIONS) else function
        pending += [(inside, child) for child in ast.iter_child_nodes(node)][::-1]
    return found


def _named(node: ast.AST, name: str) -> bool:
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else getattr(node.func, "value", node.func)
    return syntax.last_name(node) == name


def _outside_init(files: Iterable[str]) -> Iterator[tuple[str, ast.AST]]:
    return ((file, node) for file in files for function, node in _nodes(file) if function != "__init__")


def growing_lines(files: Iterable[str], name: str) -> list[Span]:
    """Where something is added to a variable or attribute of this name."""
    found = []
    for file, node in _outside_init(files):
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr=verb)) if verb in _GROWING_METHODS and _named(
                owner, name
            ):
                found.append(reading.span_of(file, node))
            case ast.AugAssign(target=target) | ast.Assign(targets=[ast.Subscript() as target]) if _named(target, name):
                found.append(reading.span_of(file, node))
            case ast.Assign(targets=[target], value=value) if _named(target, name) and _reads(value, name):
                found.append(reading.span_of(file, node))
    return found


def emptying_lines(files: Iterable[str], name: str) -> list[Span]:
    """Where an attribute of this name is emptied or replaced, other than in a constructor."""
    found = []
    for file, node in _outside_init(files):
        match node:
            case ast.Call(func=ast.Attribute(value=owner, attr=verb)) if verb in _EMPTYING_METHODS and _named(
                owner, name
            ):
                found.append(reading.span_of(file, node))
            case ast.Delete(targets=targets) if any(_named(target, name) for target in targets):
                found.append(reading.span_of(file, node))
            case ast.Assign(targets=targets, value=value) if not _reads(value, name):
                written = (part for target in targets for part in getattr(target, "elts", [target]))
                if any(isinstance(part, ast.Attribute) and part.attr == name for part in written):
                    found.append(reading.span_of(file, node))
    return found


def hook_lines(files: Iterable[str]) -> list[Span]:
    """Where hooks are added, other than in a constructor."""
    calls = ((file, node) for file, node in _outside_init(files) if isinstance(node, ast.Call))
    return [reading.span_of(file, call) for file, call in calls if _ADDS_HOOK.fullmatch(syntax.last_name(call.func))]


def names_any(files: Iterable[str], pattern: str) -> bool:
    """Whether the code uses something of this name from a library."""
    names = (syntax.last_name(node) for file in files for _, node in _nodes(file))
    return any(re.fullmatch(pattern, name) for name in names)


def _reads(node: ast.AST, name: str) -> bool:
    return any(syntax.last_name(inner) == name for inner in ast.walk(node))


def is_attribute_read(files: Iterable[str], name: str, owner: type, tensors_have_it: bool) -> bool:
    """Whether code outside construction may read this attribute. `self.name` counts only in the owner's classes."""
    classes = {kind.__name__ for kind in owner.__mro__}
    for file in files:
        others = [node for _, node in _nodes(file) if isinstance(node, ast.ClassDef) and node.name not in classes]
        imports = (node for _, node in _nodes(file) if isinstance(node, ast.Import | ast.ImportFrom))
        imported = {bound for node in imports for bound in syntax.bound_names(node)}
        for function, node in _nodes(file):
            if function in _constructing(file):
                continue
            if isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Load):
                if syntax.dotted(node.value) == "self":
                    if not any(_spans(other, node.lineno) for other in others):
                        return True
                elif not tensors_have_it and syntax.root_name(node) not in imported:
                    return True
            elif isinstance(node, ast.Call) and _looks_up_by_name(node):
                return True
    return False


@functools.cache
def _constructing(file: str) -> set[str]:
    """`__init__`, and the functions that nothing else uses."""
    users = defaultdict(set)
    for function, node in _nodes(file):
        users[syntax.last_name(node)].add(function)
    defined = {function for function, _ in _nodes(file)} - {"", "forward"}
    return {"__init__"} | {name for name in defined if users[name] == {"__init__"}}


def loads_weights_into(files: Iterable[str], attributes: Collection[str]) -> bool:
    """Whether some `self.attribute.load_state_dict` is written, run or not."""
    methods = (node for file in files for _, node in _nodes(file) if isinstance(node, ast.Attribute))
    return any(m.attr == "load_state_dict" and syntax.last_name(m.value) in attributes for m in methods)


def uses_distributed(files: Iterable[str]) -> bool:
    return names_any(files, "init_process_group|DistributedDataParallel|DistributedSampler")


def imports_any(files: Iterable[str], *packages: str) -> bool:
    nodes = (node for file in files for _, node in _nodes(file) if isinstance(node, ast.Import | ast.ImportFrom))
    modules = (getattr(node, "module", None) or alias.name for node in nodes for alias in node.names)
    return any(module.partition(".")[0] in packages for module in modules)


def _looks_up_by_name(call: ast.Call) -> bool:
    return syntax.last_name(call.func) == "getattr" and bool(call.args) and syntax.dotted(call.args[0]) == "self"


def statements_around(place: Span) -> list[ast.stmt]:
    """The outermost first."""
    return [node for _, node in _nodes(place.file) if isinstance(node, ast.stmt) and _spans(node, place.line)]


def is_never_read(made: Span, name: str | None, files: Iterable[str]) -> bool:
    """Whether what is built here is assigned to a name that nothing steps, returns or hands on."""
    statement = next(iter(statements_around(made)[-1:]), None)
    if not isinstance(statement, ast.Assign) or statement.value is not node_at(made):
        return isinstance(statement, ast.Expr) and statement.value is node_at(made)
    names = {syntax.last_name(statement.targets[0]), name}
    for file in files:
        nodes = [node for _, node in _nodes(file)]
        looks = {
            id(n.value)
            for n in nodes
            if isinstance(n, ast.Attribute) and (n.attr in _ONLY_LOOKING or n.attr[:1].isupper())
        }
        reads = (n for n in nodes if isinstance(n, ast.Name | ast.Attribute) and isinstance(n.ctx, ast.Load))
        if any(syntax.last_name(node) in names and id(node) not in looks for node in reads):
            return False
    return True


def calls_step_on(files: Iterable[str], name: str | None) -> bool:
    calls = (node.func for file in files for _, node in _nodes(file) if isinstance(node, ast.Call))
    owners = (call.value for call in calls if isinstance(call, ast.Attribute) and call.attr == "step")
    return name is not None and any(syntax.last_name(owner) == name.rpartition(".")[2] for owner in owners)


def source_of_argument(call: Span | None, keyword: str | None = None) -> Span | None:
    """The last assignment, above a call, to the name that it is given: by this keyword, or else first."""
    if not call or not isinstance(node := node_at(call), ast.Call):
        return None
    given = [each.value for each in node.keywords if each.arg == keyword] if keyword else syntax.arguments_of(node)
    name = syntax.dotted(given[0]) if given else None
    found = [each for each in _assignments(call.file, name) if each.lineno < call.line]
    return reading.span_of(call.file, found[-1]) if found else None


def keyword_in(file: str, *names: str) -> Span | None:
    """Where a call is given the first of these that any is given."""
    given = (node for name in names for _, node in _nodes(file) if isinstance(node, ast.keyword) and node.arg == name)
    return next((reading.span_of(file, node.value) for node in given), None)


def assignment_of(file: str, attribute: str, from_line: int) -> Span | None:
    found = (each for each in _assignments(file, f"self.{attribute}") if each.lineno >= from_line)
    return next((reading.span_of(file, each) for each in found), None)


def _assignments(file: str, name: str | None) -> list[ast.Assign]:
    assignments = (node for _, node in _nodes(file) if isinstance(node, ast.Assign))
    return [node for node in assignments if name and name in map(syntax.dotted, ast.walk(node.targets[0]))]


def is_within(place: Span, functions: Collection[tuple[str, int]]) -> bool:
    """Each function is given by its file, and its first line as its code has it."""
    around = (node for node in statements_around(place) if isinstance(node, syntax.FUNCTIONS))
    return any((place.file, min(part.lineno for part in (node, *node.decorator_list))) in functions for node in around)


def _spans(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def may_be_used_in_a_branch(place: Span) -> bool:
    """Whether what is computed here might be wanted by a branch further down its function, or by another method."""
    nodes = [node for _, node in _nodes(place.file)]
    if any(isinstance(node, ast.Expr) and reading.span_of(place.file, node) == place for node in nodes):
        return False
    functions = [node for node in nodes if isinstance(node, syntax.FUNCTIONS) and _spans(node, place.line)]
    branches = (n for f in functions[-1:] for n in ast.walk(f) if isinstance(n, ast.If | ast.IfExp))
    return any((branch.end_lineno or 0) >= place.line for branch in branches)


def node_at(place: Span) -> ast.AST | None:
    """The expression or simple statement that a span covers."""
    for _, node in _nodes(place.file):
        if isinstance(node, ast.expr | ast.stmt) and node.lineno == place.line and not hasattr(node, "body"):
            found = reading.span_of(place.file, node)
            if not place.column or found == place:
                return node
    return None


def condition_at(place: Span) -> ast.expr | None:
    """What an `assert`, a guarded `raise` or a call such as `_assert(...)` on this line tests."""
    found = None
    for _, node in _nodes(place.file):
        if isinstance(node, ast.Assert | ast.If) and _spans(node, place.line):
            found = node.test
        elif isinstance(node, ast.Expr) and _spans(node, place.line) and "assert" in ast.unparse(node):
            found = node.value
    return found


def is_attribute_set(files: Iterable[str], name: str) -> bool:
    """Whether any code sets an attribute of this name, perhaps in a branch or a method that has not run."""
    return any(
        (isinstance(node, ast.Attribute) and node.attr == name and isinstance(node.ctx, ast.Store))
        or (isinstance(node, ast.Constant) and node.value == name)
        or (isinstance(node, ast.Call) and syntax.last_name(node.func) in ("setattr", "add_module"))
        for file in files
        for _, node in _nodes(file)
    )
