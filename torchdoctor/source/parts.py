"""Across the files of a folder: which classes are only parts of other models, and which models are another file's."""

import ast
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torchdoctor.records.job import Target
from torchdoctor.source import reading, syntax
from torchdoctor.source.call_sites import imports_from


def marked(targets: Sequence[Target]) -> list[Target]:
    trees = {target.file: reading.tree_or_empty(target.file) for target in targets}
    homes: dict[str, list[str]] = defaultdict(list)
    for file, tree in trees.items():
        for node in tree.body:
            if isinstance(node, syntax.DEFINITIONS):
                homes[node.name].append(file)
    parts: dict[str, set[str]] = defaultdict(set)
    borrowed: dict[str, set[str]] = defaultdict(set)
    for file, tree in trees.items():
        in_models = {name for node in tree.body if _is_model(node) for name in _built_on(node)}
        for name in (_built_on(tree) - {getattr(node, "name", "") for node in tree.body}) & homes.keys():
            for home in homes[name]:
                if imports_from(tree, name, home):
                    borrowed[file].add(name)
                    parts[home] |= {name} & in_models
    return [replace(t, parts=frozenset(parts[t.file]), borrowed=frozenset(borrowed[t.file])) for t in targets]


def _is_model(node: ast.stmt) -> bool:
    return isinstance(node, ast.ClassDef) and any(getattr(part, "name", None) == "forward" for part in node.body)


def _built_on(code: ast.AST) -> set[str]:
    """What it calls or inherits from."""
    called = (node.func for node in ast.walk(code) if isinstance(node, ast.Call))
    bases = (base for node in ast.walk(code) if isinstance(node, ast.ClassDef) for base in node.bases)
    return set(map(syntax.last_name, (*called, *bases)))
