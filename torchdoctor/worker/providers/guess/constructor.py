"""Guess a constructor's arguments, as the text of an `--init` flag, from how it uses them and what they are called."""

import ast
import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import nn

from torchdoctor.records.job import Placeholder
from torchdoctor.source import mentions, reading, syntax
from torchdoctor.source.call_sites import Project
from torchdoctor.source.uses import Uses
from torchdoctor.worker.blame.requirements import Requirement
from torchdoctor.worker.providers.file.discovery import is_module_class
from torchdoctor.worker.providers.guess import destinations, vocabulary
from torchdoctor.worker.providers.guess.vocabulary import Scale
from torchdoctor.worker.subject import signatures
from torchdoctor.worker.tracing import sites

MAX_NESTING = 3
MAX_LESSONS = 12
WITHOUT_WEIGHTS = "pretrained=False"
Kind = Literal["list", "number", "whole", "tensor", "array", "text", "layer", "callable", "settings"]
_SEQUENCE = re.compile(r".*(sizes|dims|widths|depths|_list|strides|mults|filters_per\w+)")
_MODULE = re.compile(r"(\w+_)?(model|module|net|backbone|encoder|decoder|fn|layer|sublayer|base|head|embed)")
_CHECKPOINT = re.compile(r"(\w+_)?((model|bert|pretrained|encoder)_(name|path|id|dir)\w*|name_or_path|checkpoint)")
_TABLE = re.compile(r"(\w+_)?(emb\w*|weights?|words?)_(matrix|vectors|weights?|table)|pretrained_(emb|vec)[a-z]*")
_EMBEDDING_WIDTH = re.compile(r"(word_)?emb[a-z]*_?(dim|size)")
_LINEAR_PARTS = {"weight", "bias", "in_features", "out_features"}


@dataclass
class _Lessons:
    """What failures have taught, for every later guess."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    tried: set[tuple[str, Kind]] = field(default_factory=set)
    sizes: dict[str, int] = field(default_factory=dict)  # that the given inputs call for
    avoid_own_settings: bool = False
    without_weights: bool = False  # `pretrained=True` wants a file that is not here
    passed_through: list[str] = field(default_factory=list)  # required by whatever receives the `**kwargs`


class Guesses:
    """Alternatives, likeliest first. One empty string if nothing needs guessing."""

    def __init__(self, callee: Callable[..., Any], known: set[str], file: str) -> None:
        self._callee, self._known, self._file = callee, known, file
        self._lessons = _Lessons()
        self._last: _Guesser | None = None

    def __iter__(self) -> Iterator[str]:
        tried = set()
        for scale, stated in (vocabulary.SCALES[0], self._stated()), *((scale, {}) for scale in vocabulary.SCALES):
            while True:
                self._last = _Guesser(scale, self._file, stated, self._lessons)
                guess = self._last.call(self._callee, self._known)
                if self._lessons.without_weights and "pretrained=" not in guess:
                    guess = ", ".join(filter(None, (guess, WITHOUT_WEIGHTS)))
                if guess in tried:
                    break
                tried.add(guess)
                yield guess

    @property
    def placeholders(self) -> dict[Placeholder, bool]:
        return {"weights": self._lessons.without_weights, "number": bool(self._last and self._last.is_arbitrary)}

    def _stated(self) -> dict[str, Any]:
        if all(parameter.name in self._known for parameter in signatures.required(self._callee)):
            return {}
        project, name = Project(self._file), getattr(self._callee, "__name__", "")
        names: dict[int | str, str] = dict(enumerate(signatures.signature_of(self._callee).parameters))
        passed = {names.get(key, str(key)): value for key, value in project.arguments_for(name).items()}
        takes_settings = any(vocabulary.is_settings(parameter) for parameter in names.values())
        return (project.command_line_defaults() if takes_settings else {}) | project.settings_for(name) | passed

    def learn(self, error: BaseException) -> None:
        """If the error shows that a guess was the wrong kind of thing, the next one is made with another."""
        places, lessons = sites.raised_at(error), self._lessons
        if self._last is None or len(lessons.tried) >= MAX_LESSONS:
            return
        if isinstance(error, FileNotFoundError) and "pretrained" in signatures.signature_of(self._callee).parameters:
            lessons.without_weights = True
            return
        if self._learn_optional(error):
            return
        if missing := [name for name in self._passed_through(error) if name not in lessons.passed_through]:
            lessons.passed_through += missing
            return
        if self._last.own_settings and not any(site.code.co_name == "forward" for site in places):
            lessons.avoid_own_settings = True
            return
        for site in places:
            node = mentions.node_at(site.span)
            named = [syntax.last_name(inner) for inner in ast.walk(node)] if node else []
            for name in filter(self._last.guessed.__contains__, named):
                if (kind := _kind_wanted(error, self._last.guessed[name])) and (name, kind) not in lessons.tried:
                    lessons.tried.add((name, kind))
                    lessons.kinds[name] = kind
                    return

    def fit(self, requirements: list[Requirement]) -> None:
        """The user's own inputs were refused: the guess that fixed the size which they miss takes theirs."""
        guessed, sizes = self._last.guessed if self._last else {}, self._lessons.sizes
        for required in requirements:
            size = required.got if required.kind == "size" else 0
            names = [name for name, guess in guessed.items() if guess == str(required.want) and name not in sizes]
            if size and names:
                sizes[names[0]] = size
                return

    @property
    def numbers(self) -> list[int]:
        return [int(guess) for guess in (self._last.guessed.values() if self._last else ()) if guess.isdecimal()]

    def left_out(self, error: BaseException) -> bool:
        """Whether the error asks for an argument that did not seem to be needed."""
        kinds = {parameter.kind for parameter in signatures.signature_of(self._callee).parameters.values()}
        by_position = inspect.Parameter.VAR_POSITIONAL in kinds and " required " in str(error)
        return bool(by_position or self._passed_through(error) or self._needed_optional(error))

    def _passed_through(self, error: BaseException) -> list[str]:
        """The arguments that `def resnet(**kwargs)` was not known to need."""
        kinds = {parameter.kind for parameter in signatures.signature_of(self._callee).parameters.values()}
        if inspect.Parameter.VAR_KEYWORD in kinds and isinstance(error, TypeError):
            return re.findall(r"'(\w+)'", str(error).partition(" required ")[2])
        return []

    def _needed_optional(self, error: BaseException) -> list[str]:
        """`width=None` may be something that the model cannot do without."""
        places = [site.span for site in sites.raised_at(error)]
        if "NoneType" in str(error):
            suspects = [mentions.node_at(place) for place in places]
        else:
            is_check = isinstance(error, AssertionError) or any(
                isinstance(mentions.node_at(p), ast.Raise) for p in places[:1]
            )
            suspects = [mentions.condition_at(place) for place in places[:1] if is_check]
        named = {syntax.last_name(inner) for node in suspects if node for inner in ast.walk(node)}
        parameters = signatures.signature_of(self._callee).parameters.values()
        unset = (p.name for p in parameters if p.default is None and p.name not in {*self._known, *self._lessons.kinds})
        return [name for name in unset if name in named]

    def _learn_optional(self, error: BaseException) -> bool:
        needed = self._needed_optional(error)[:1]
        self._lessons.kinds |= dict.fromkeys(needed, "callable" if "not callable" in str(error) else "number")
        return bool(needed)


def _kind_wanted(error: BaseException, guess: str) -> Kind | None:
    text, is_list, is_number = str(error), guess.startswith(("[", "(")), guess[0].isdigit()
    if isinstance(error, AttributeError) and error.name:
        if error.name in _LINEAR_PARTS:
            return "layer"
        owners: dict[Kind, type] = {"tensor": torch.Tensor, "text": str, "callable": nn.Module}
        return next((kind for kind, owner in owners.items() if hasattr(owner, error.name)), "settings")
    if isinstance(error, TypeError):
        if is_list and re.search(r'but got (list|tuple)|concatenate \w+ \(not "(int|float)"', text):
            return "number"
        if "expected np.ndarray" in text:
            return "array"
        if re.search("no len|not iterable|support iteration|not subscriptable|unpack|concatenate|iterable, not", text):
            return None if is_list else "list"
        if "not callable" in text or "Module subclass" in text:
            return "callable"
        if is_number and "." in guess and re.search("float|integer", text):
            return "whole"
        if "'str'" in text or "str," in text:
            return "text" if is_number else "number"
        return None if is_number else "number"
    return None


class _Guesser:
    def __init__(self, scale: Scale, file: str, stated: dict[str, Any], lessons: _Lessons) -> None:
        self._scale, self._stated, self._lessons = scale, stated, lessons
        self._file, self._file_tree, self._depth = file, reading.tree_or_empty(file), 0
        self.guessed: dict[str, str] = {}
        self.is_arbitrary = False  # a number was made up that is neither a known thing nor the size of a layer
        self.own_settings = False  # a class of the file's stands in for a config

    def call(self, callee: Callable[..., Any], known: set[str]) -> str:
        namespace = vars(sys.modules.get(callee.__module__, sys))
        tree = signatures.source_tree(callee)
        optional = (p for p in signatures.signature_of(callee).parameters.values() if p.default is None)
        wanted = [*signatures.required(callee), *(p for p in optional if p.name in self._lessons.kinds)]
        passed_through = [] if self._depth else self._lessons.passed_through
        wanted += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in passed_through]
        missing = [parameter for parameter in wanted if parameter.name not in known]
        return ", ".join(f"{p.name}={self._value(p.name, _annotation(p), tree, namespace)}" for p in missing)

    def _instance(self, kind: type, name: str) -> str:
        self._depth += 1
        try:
            return f"{name}({self.call(kind, set())})" if self._depth <= MAX_NESTING else "None"
        finally:
            self._depth -= 1

    def _value(self, name: str, annotation: str, tree: ast.AST, namespace: dict[str, Any]) -> str:
        uses, learned = Uses(name, _where_it_means_the_same(name, tree)), self._lessons.kinds.get(name)
        guess = (
            self._of_kind(learned, name, uses, namespace) if learned else self._first(name, annotation, uses, namespace)
        )
        is_mere_width = guess == str(self._scale.width) and vocabulary.known_number(name, self._scale) is None
        if is_mere_width and name not in self._stated:
            reached = destinations.reached(name, tree, namespace)
            use = next((parameter for parameter in destinations.TELLING if parameter in reached), None)
            guess = repr(vocabulary.number_for(use, self._scale)) if use else guess
            self.is_arbitrary |= not reached
        self.guessed[name] = guess = str(self._lessons.sizes.get(name, guess))
        return guess

    def _first(self, name: str, annotation: str, uses: Uses, namespace: dict[str, Any]) -> str:
        lowered = name.lower()
        if (kind := _own_classes(namespace).get(annotation)) and not self._lessons.avoid_own_settings:
            self.own_settings |= not is_module_class(kind)
            return self._instance(kind, annotation)
        if lowered == "device":
            return "'cuda'"  # stands for whichever device is being probed
        if _TABLE.fullmatch(lowered) and not uses.optional and annotation in ("", "Tensor", "ndarray"):
            return self._of_kind("tensor", name, uses, namespace)
        if name in self._stated and not uses.called and not vocabulary.is_settings(name):
            return repr(self._stated[name])
        if lowered == "dtype":
            return "torch.float32"
        if _CHECKPOINT.fullmatch(lowered) and mentions.names_any([self._file], "from_pretrained"):
            return repr("bert-base-uncased")  # transformers knows its architecture without a download
        if uses.optional and not uses.called:
            return "None"
        if uses.equal_to and re.search(r"(\b|_)(type|mode|kind|version|option|variant)$", lowered):
            return repr(uses.equal_to[0])
        if uses.compared_with:
            return repr(uses.compared_with[0])
        if annotation in ("int", "float"):
            return self._of_kind("whole" if annotation == "int" else "number", name, uses, namespace)
        if annotation == "bool" or (vocabulary.is_flag(name) and not uses.attributes):
            return "False" if re.search("pretrained|verbose|inplace|cuda|return", lowered) else "True"
        if described := self._object(name, annotation, uses, namespace):
            return described
        if lowered.endswith("shape"):
            return f"(3, {self._scale.image}, {self._scale.image})"
        is_list = uses.iterated or _SEQUENCE.fullmatch(lowered) or re.match("list|tuple|sequence", annotation.lower())
        return self._of_kind("list" if is_list else "text" if annotation == "str" else "number", name, uses, namespace)

    def _of_kind(self, kind: Kind, name: str, uses: Uses, namespace: dict[str, Any]) -> str:
        scale, number = self._scale, vocabulary.number_for(name.removesuffix("_list"), self._scale)
        if kind == "list":
            if vocabulary.is_interval(name) and uses.length in (0, 2):
                return "(0.1, 0.5)"
            step = "kernel" in name and scale is vocabulary.SCALES[0]
            items = [number + index * step for index in range(uses.length or scale.list_length)]
            return repr(tuple(items) if uses.may_be_tuple else items)
        if kind in ("tensor", "array"):
            shape = str(scale.width)
            if re.search("emb|weights|vectors|matrix", name):
                widths = (v for key, v in self._stated.items() if _EMBEDDING_WIDTH.fullmatch(key) and type(v) is int)
                shape = f"{vocabulary.VOCABULARY}, {next(widths, scale.width)}"
            is_kept = kind == "tensor" and uses.stored  # as it is, so its caller will have moved it
            return f"torch.randn({shape})" + (".cpu().numpy()" if kind == "array" else ".cuda()" * is_kept)
        if kind == "settings":
            return self._config(name, namespace) or "None"
        others = {"text": repr(name), "layer": f"nn.Linear({scale.width}, {scale.width})", "callable": "passthrough()"}
        return others.get(kind) or repr(number if kind == "number" or isinstance(number, int) else 2)

    def _object(self, name: str, annotation: str, uses: Uses, namespace: dict[str, Any]) -> str | None:
        lowered, modules = name.lower(), {k: v for k, v in _own_classes(namespace).items() if is_module_class(v)}
        if re.fullmatch(r"(\w+_)?(act|activation|nonlinearity|nonlin)(_\w+)?", lowered):
            if not uses.called and not uses.stored:
                return "'relu'"
            return "nn.ReLU" if uses.called_bare or re.search("layer|cls|class", lowered) else "nn.ReLU()"
        if re.fullmatch(r"norm(_layer|_cls)?", lowered) and uses.called:
            return "nn.Identity"
        if re.fullmatch(r"block(_?(cls|class|type))?", lowered):
            return next((key for key in modules if re.search("block|neck", key, re.IGNORECASE)), None)
        if vocabulary.is_settings(name):
            return self._config(name, namespace)
        if offering := [key for key, kind in modules.items() if _offers(kind, uses.attributes)]:
            return self._instance(modules[offering[-1]], offering[-1])
        if uses.called or "Module" in annotation or (_MODULE.fullmatch(lowered) and uses.stored_only):
            twins = [key for key in modules if key.lower().endswith(lowered.replace("_", ""))]
            return self._instance(modules[twins[0]], twins[0]) if twins else "passthrough()"
        return None

    def _config(self, name: str, namespace: dict[str, Any]) -> str | None:
        """The file's own class of settings, else an object with whatever the file reads from one of this name."""
        uses = Uses(name, self._file_tree)
        for key, kind in () if self._lessons.avoid_own_settings or uses.keys else _own_classes(namespace).items():
            if re.search("Config|Args|Params|Settings|Options|Cfg", key) and not is_module_class(kind):
                self.own_settings = True
                return self._instance(kind, key)
        if not (uses.keys or uses.attributes) or self._depth >= MAX_NESTING:
            return None
        self._depth += 1
        attributes = [key for key in uses.attributes if not (uses.keys and hasattr(dict, key))]
        fields = {key: self._value(key, "", self._file_tree, namespace) for key in (*uses.keys, *attributes)}
        self._depth -= 1
        if not attributes or not all(str(key).isidentifier() for key in fields):
            return "{" + ", ".join(f"{key!r}: {value}" for key, value in fields.items()) + "}"
        return f"namespace({', '.join(f'{key}={value}' for key, value in fields.items())})"


def _offers(kind: type, attributes: Collection[str]) -> bool:
    """Whether this class adds to nn.Module all the methods that are called on an argument."""
    special = [name for name in attributes if not hasattr(nn.Module, name)]
    return bool(special) and all(callable(getattr(kind, name, None)) for name in special)


def _where_it_means_the_same(name: str, tree: ast.AST) -> ast.AST:
    """A class, less a forward that takes an argument of its own by this name."""

    def has_its_own(node: ast.stmt) -> bool:
        is_forward = isinstance(node, ast.FunctionDef) and node.name == "forward"
        return is_forward and any(isinstance(inner, ast.arg) and inner.arg == name for inner in ast.walk(node))

    return ast.Module([n for n in tree.body if not has_its_own(n)], []) if isinstance(tree, ast.ClassDef) else tree


def _own_classes(namespace: dict[str, Any]) -> dict[str, type]:
    """Those of the file, then those that it imports from the user's other files."""
    classes = {key: value for key, value in namespace.items() if isinstance(value, type)}
    files = {key: getattr(sys.modules.get(kind.__module__), "__file__", None) or "<" for key, kind in classes.items()}
    ours = [key for key in classes if sites.is_users(files[key])]
    return {key: classes[key] for key in sorted(ours, key=lambda key: files[key] != namespace.get("__file__"))}


def _annotation(parameter: inspect.Parameter) -> str:
    if parameter.annotation is parameter.empty:
        return ""
    given = parameter.annotation
    text = (given if isinstance(given, str) else inspect.formatannotation(given)).strip("'\"")
    return text.rpartition(".")[2] if re.fullmatch(r"[\w.]+", text) else text.removeprefix("typing.")
