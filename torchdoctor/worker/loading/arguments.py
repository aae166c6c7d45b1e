"""Guess a constructor's arguments, as the text of an `--init` flag, from how it uses them and what they are called."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torchdoctor.source import reading, syntax
from torchdoctor.source.call_sites import Project
from torchdoctor.worker.loading import vocabulary
from torchdoctor.worker.loading.discovery import is_module_class
from torchdoctor.worker.loading.vocabulary import Scale

_CONFIG = re.compile(r"(\w+_)?(config|cfg|conf|args|opts?|options|params|hparams|hps|hp|settings)")
_SEQUENCE = re.compile(r".*(sizes|dims|widths|depths|_list|strides|mults|filters_per\w+)")
_SHAPE = re.compile(r".*shape")
_MODULE = re.compile(r"(\w+_)?(model|module|net|backbone|encoder|decoder|fn|layer|sublayer|base|head|embed)")
_ITERATING = {"len", "enumerate", "zip", "list", "tuple", "sum", "reversed", "sorted", "prod", "pairwise"}
_Parameter = inspect.Parameter
MAX_NESTING = 3


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return inspect.Signature()


def required(function: Callable[..., Any]) -> list[_Parameter]:
    variadic = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
    return [p for p in signature_of(function).parameters.values() if p.default is p.empty and p.kind not in variadic]


def _code_of(value: Any) -> Any:
    function = value if inspect.isroutine(value) else next(_own_functions(value), None)
    return getattr(inspect.unwrap(function), "__code__", None) if function else None


def file_of(value: Any) -> str:
    return str(code.co_filename) if (code := _code_of(value)) else "<native>"


def source_tree(value: Any) -> ast.AST:
    """A class's or function's definition, or an empty tree."""
    if (code := _code_of(value)) is None:
        return ast.Module([], [])
    wanted = ast.ClassDef if isinstance(value, type) else syntax.FUNCTIONS
    enclosing = [
        node
        for node in ast.walk(reading.tree_or_empty(code.co_filename))
        if isinstance(node, wanted) and _first_line(node) <= code.co_firstlineno <= (node.end_lineno or 0)
    ]
    return enclosing[-1] if enclosing else ast.Module([], [])


def _first_line(node: Any) -> int:
    return int(min(part.lineno for part in (node, *node.decorator_list)))


def _own_functions(kind: type) -> Iterator[Any]:
    return (
        member for member in vars(kind).values() if inspect.isfunction(member) and member.__module__ == kind.__module__
    )


def guesses(callee: Callable[..., Any], known: set[str], file: str) -> list[str]:
    """Alternatives, likeliest first. One empty string if nothing needs guessing."""
    guessers = [_Guesser(scale, file) for scale in vocabulary.SCALES]
    if any(parameter.name not in known for parameter in required(callee)):
        project, name = Project(file), getattr(callee, "__name__", "")
        names = list(signature_of(callee).parameters)
        passed = project.arguments_for(name).items()
        stated = {
            key if isinstance(key, str) else names[key]: v for key, v in passed if key in (*names, *range(len(names)))
        }
        guessers.insert(0, _Guesser(vocabulary.SCALES[0], file, project.settings_for(name) | stated))
    return list(dict.fromkeys(guesser.call(callee, known) for guesser in guessers))


class _Guesser:
    def __init__(self, scale: Scale, file: str, stated: dict[str, Any] | None = None) -> None:
        self._stated = stated or {}  # by the project's other files
        self._scale, self._file_tree = scale, reading.tree_or_empty(file)
        self._depth = 0

    def call(self, callee: Callable[..., Any], known: set[str]) -> str:
        namespace = vars(sys.modules.get(callee.__module__, sys))
        tree = source_tree(callee)
        missing = [parameter for parameter in required(callee) if parameter.name not in known]
        return ", ".join(f"{p.name}={self._value(p.name, _annotation(p), tree, namespace)}" for p in missing)

    def _instance(self, kind: type, name: str) -> str:
        self._depth += 1
        try:
            return f"{name}({self.call(kind, set())})" if self._depth <= MAX_NESTING else "None"
        finally:
            self._depth -= 1

    def _value(self, name: str, annotation: str, tree: ast.AST, namespace: dict[str, Any]) -> str:
        uses, lowered = _Uses(name, tree), name.lower()
        if isinstance(kind := namespace.get(annotation), type) and kind.__module__ == namespace.get("__name__"):
            return self._instance(kind, annotation)
        if lowered == "device":
            return "'cuda'"  # stands for whichever device is being probed
        if name in self._stated and not uses.called and not _CONFIG.fullmatch(lowered):
            return repr(self._stated[name])
        if lowered == "dtype":
            return "torch.float32"
        if uses.compared_with:
            return repr(uses.compared_with[0])
        if annotation == "bool" or (vocabulary.is_flag(name) and annotation not in ("int", "float")):
            return "False" if re.search("pretrained|verbose|inplace|cuda|return", lowered) else "True"
        if annotation not in ("int", "float"):
            if described := self._object(name, annotation, uses, namespace):
                return described
            if _SHAPE.fullmatch(lowered):
                return f"(3, {self._scale.image}, {self._scale.image})"
            if uses.iterated or _SEQUENCE.fullmatch(lowered) or re.match("list|tuple|sequence", annotation.lower()):
                return repr([self._item(name, index) for index in range(uses.length or self._scale.list_length)])
        number = vocabulary.number_for(name, self._scale)
        return repr(float(number) if annotation == "float" else number)

    def _item(self, name: str, index: int) -> float:
        number = vocabulary.number_for(name.removesuffix("_list"), self._scale)
        return number + index if "kernel" in name and self._scale is vocabulary.SCALES[0] else number

    def _object(self, name: str, annotation: str, uses: "_Uses", namespace: dict[str, Any]) -> str | None:
        lowered = name.lower()
        local = {
            k: v for k, v in namespace.items() if isinstance(v, type) and v.__module__ == namespace.get("__name__")
        }
        if re.fullmatch(r"(\w+_)?(act|activation|nonlinearity|nonlin)(_\w+)?", lowered):
            if not uses.called and not uses.stored:
                return "'relu'"
            return "nn.ReLU" if uses.called_bare or re.search("layer|cls|class", lowered) else "nn.ReLU()"
        if re.fullmatch(r"norm(_layer|_cls)?", lowered) and uses.called:
            return "nn.Identity"
        if re.fullmatch(r"block(_?(cls|class|type))?", lowered):
            blocks = [
                key for key, kind in local.items() if is_module_class(kind) and re.search("block|neck", key, re.I)
            ]
            return blocks[0] if blocks else None
        if _CONFIG.fullmatch(lowered):
            return self._config(name, local, namespace)
        if uses.called or "Module" in annotation or (_MODULE.fullmatch(lowered) and uses.stored_only):
            twins = [key for key, kind in local.items() if is_module_class(kind) and key.lower().endswith(lowered)]
            return self._instance(local[twins[0]], twins[0]) if twins else "nn.Identity()"
        return None

    def _config(self, name: str, local: dict[str, type], namespace: dict[str, Any]) -> str | None:
        """The file's own class of settings, else an object with whatever the file reads from one of this name."""
        uses = _Uses(name, self._file_tree)
        if uses.keys:
            return "{" + ", ".join(f"{k!r}: {self._value(k, '', self._file_tree, namespace)}" for k in uses.keys) + "}"
        for key, kind in local.items():
            if re.search("Config|Args|Params|Settings|Options|Cfg", key) and not is_module_class(kind):
                return self._instance(kind, key)
        if not uses.attributes or self._depth >= MAX_NESTING:
            return None
        self._depth += 1
        fields = [f"{key}={self._value(key, '', self._file_tree, namespace)}" for key in uses.attributes]
        self._depth -= 1
        return f"namespace({', '.join(fields)})"


def _annotation(parameter: _Parameter) -> str:
    if parameter.annotation is parameter.empty:
        return ""
    text = (
        parameter.annotation
        if isinstance(parameter.annotation, str)
        else inspect.formatannotation(parameter.annotation)
    )
    text = text.strip("'\"")
    return text.rpartition(".")[2] if re.fullmatch(r"[\w.]+", text) else text.removeprefix("typing.")


class _Uses:
    """How a name is used in some code: bare, as an attribute, or as a string key."""

    def __init__(self, name: str, tree: ast.AST) -> None:
        self.called = self.called_bare = self.iterated = self.stored = False
        self.length = 0
        self.compared_with: list[str] = []
        self.attributes: dict[str, None] = {}
        self.keys: dict[str, None] = {}
        others = 0
        for parent in ast.walk(tree):
            for child in ast.iter_child_nodes(parent):
                if _refers_to(child, name) and isinstance(getattr(child, "ctx", None), ast.Load):
                    others += not self._note(parent, child)
        self.stored_only = self.stored and not others

    def _note(self, parent: ast.AST, use: ast.AST) -> bool:
        match parent:
            case ast.Call(func=function, args=arguments) if function is use:
                self.called = True
                self.called_bare |= not arguments
            case ast.Call(func=function) if syntax.last_name(function) in _ITERATING:
                self.iterated = True
            case ast.Subscript(value=value, slice=ast.Constant(value=str(key))) if value is use:
                self.keys[key] = None
            case ast.Subscript(value=value, slice=index) if value is use:
                self.iterated = True
                if isinstance(index, ast.Constant) and isinstance(index.value, int) and index.value > 1:
                    self.length = max(self.length, index.value + 1)
            case ast.For(iter=value) | ast.comprehension(iter=value) | ast.Starred(value=value) if value is use:
                self.iterated = True
            case ast.BinOp(op=ast.Add(), left=ast.List()) | ast.BinOp(op=ast.Add(), right=ast.List()):
                self.iterated = True
            case ast.Assign(targets=[ast.Tuple(elts=parts)]):
                self.iterated, self.length = True, len(parts)
            case ast.Assign(targets=[ast.Attribute()]):
                self.stored = True
            case ast.Compare(comparators=[other]):
                texts = (node.value for node in ast.walk(other) if isinstance(node, ast.Constant))
                self.compared_with += [text for text in texts if isinstance(text, str)]
            case ast.Attribute(attr=attribute):
                self.attributes[attribute] = None
            case _:
                return False
        return True


def _refers_to(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.slice, ast.Constant) and node.slice.value == name
    return syntax.last_name(node) == name
