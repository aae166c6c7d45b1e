"""What a statement would do if it ran: whether `check` must leave it out, and which objects it changes."""

import ast
import re
from collections.abc import Mapping

from torchdoctor.source.syntax import FUNCTIONS, bound_names, dotted, last_name, root_name, run_now

ENDINGS = ("exits", "loops without a bound")
_LENGTHY = {"backward": "trains", "step": "trains", "fit": "trains", "sleep": "waits", "input": "waits for input"}
_OUTWARD = [
    (re.compile(r"(sys\.|os\._)?(exit|quit)|os\.(abort|kill)"), "exits"),
    (re.compile(r".*\b(save\w*|dump|to_csv|write\w*|export|rmtree|makedirs|mkdir|unlink)|os\.remove"), "writes files"),
    (re.compile(r".*\b(download\w*|urlretrieve|urlopen|load_dataset)|requests\.\w+|wandb\.\w+"), "uses the network"),
    (
        re.compile(r"os\.(system|popen|fork|exec\w+)|subprocess\.\w+|.*\b(spawn|launch|init_process_group)"),
        "starts programs",
    ),
]
_CHANGING_METHOD = re.compile(
    r"append|extend|update|insert|sort|reverse|pop|remove|apply|to|cuda|cpu|half|float|double|bfloat16|type|\w+_|"
    r"_*(add|set|register|init|load|freeze|unfreeze|merge|resize|reset|build|parse|tie|enable|disable|defrost)\w*"
)
_CHANGING_FUNCTION = re.compile(
    r".*(init|freeze|norm|replace|convert|patch|setattr|apply|register|add_|reset|grad).*|.*_"
)
_FILLING = re.compile("load|copy|fill|resize", re.IGNORECASE)
_SETTING = re.compile(
    r"sys\.path\.\w+|os\.(chdir|environ\b.*)|torch\.(set_default_dtype|backends\..*)|(torch|np|numpy|random)\b.*seed"
)


class Hazards:
    """Why a statement must not run. What is lengthy counts through the file's own functions too."""

    def __init__(self, tree: ast.Module) -> None:
        self._functions = {node.name: node for node in ast.walk(tree) if isinstance(node, FUNCTIONS)}
        self._known: dict[str, str | None] = {}

    def of(self, statement: ast.AST) -> str | None:
        for node in run_now(statement):
            if reason := self._lengthy(node) or _outward(node):
                return reason
        return None

    def _lengthy(self, node: ast.AST) -> str | None:
        if isinstance(node, ast.While) and isinstance(node.test, ast.Constant):
            return "loops without a bound"
        if not isinstance(node, ast.Call):
            return None
        name = last_name(node.func)
        if name in _LENGTHY:
            return _LENGTHY[name]
        # `model.train()` only sets a mode, whatever else in the file is called `train`.
        is_mode = isinstance(node.func, ast.Attribute) and name in ("train", "eval") and "model" in ast.unparse(node)
        if name in self._functions and name not in ("forward", "__init__") and not is_mode:
            if name not in self._known:
                self._known[name] = None
                nodes = (inner for part in self._functions[name].body for inner in run_now(part))
                self._known[name] = next(filter(None, map(self._lengthy, nodes)), None)
            return self._known[name]
        return None


def _outward(node: ast.AST) -> str | None:
    if isinstance(node, ast.Raise) and node.exc and root_name(node.exc) == "SystemExit":
        return "exits"
    if not isinstance(node, ast.Call):
        return None
    if any(k.arg == "download" and getattr(k.value, "value", True) is not False for k in node.keywords):
        return "uses the network"
    name = dotted(node.func) or last_name(node.func)
    return next((reason for pattern, reason in _OUTWARD if pattern.fullmatch(name)), None)


def changed_names(statement: ast.AST) -> set[str]:
    """The variables whose objects this changes in place."""
    names: set[str | None] = set()
    for node in run_now(statement):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            names.add(root_name(node))
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            if isinstance(call.func, ast.Attribute) and _CHANGING_METHOD.fullmatch(call.func.attr):
                names.add(root_name(call.func))
            if _CHANGING_FUNCTION.fullmatch(dotted(call.func) or ""):
                names.update(map(root_name, call.args[:1]))
    for loop in [node for node in run_now(statement) if isinstance(node, ast.For)][::-1]:
        if names & bound_names(loop.target):  # `for p in model.parameters(): p.requires_grad = False`
            names.update(node.id for node in ast.walk(loop.iter) if isinstance(node, ast.Name))
    return {name for name in names if name}


def parser_grouped_by(statement: ast.stmt) -> str | None:
    """An option that is added to `group = parser.add_argument_group()` is added to `parser`."""
    match statement:
        case ast.Assign(value=ast.Call(func=ast.Attribute(value=parser, attr=method))):
            return root_name(parser) if method in ("add_argument_group", "add_mutually_exclusive_group") else None
    return None


def may_fill(call: ast.Call, functions: Mapping[str, ast.FunctionDef]) -> set[str | None]:
    """The variables that a call whose result is dropped may be there to change: `data.load()`, `load(image, batch)`."""
    if function := functions.get(dotted(call.func) or ""):
        changed = set().union(*map(changed_names, function.body))
        return {root_name(given) for p, given in zip(function.args.args, call.args, strict=False) if p.arg in changed}
    return {root_name(call.func), *map(root_name, call.args[:1] if _FILLING.search(last_name(call.func)) else ())}


def is_setting(statement: ast.stmt) -> bool:
    """It changes how everything after it behaves, though nothing names it."""
    match statement:
        case ast.ImportFrom(names=[ast.alias(name="*")]):
            return True
        case (
            ast.Expr(value=ast.Call(func=subject))
            | ast.Assign(targets=[ast.Subscript(value=subject)])
            | ast.Assign(targets=[subject])
        ):
            return bool(_SETTING.fullmatch(dotted(subject) or ""))
    return False
