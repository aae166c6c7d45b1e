"""The half precisions in which a file says that it trains."""

import ast
from collections.abc import Iterator

from torchdoctor.source import reading, syntax

_NAMES = {"float16": "float16", "half": "float16", "fp16": "float16", "bfloat16": "bfloat16", "bf16": "bfloat16"}
_TRAINERS = ("Trainer", "Fabric")
_TRAINER_SETTINGS = {**_NAMES, "16": "float16"}


def autocast_in(file: str) -> set[str]:
    """Switching autocast off, or testing a tensor's dtype, asks for nothing."""
    tree = reading.tree_or_empty(file)
    return {dtype for node in ast.walk(tree) if isinstance(node, ast.Call) for dtype in _asked_by(node, tree)}


def _asked_by(call: ast.Call, tree: ast.AST) -> Iterator[str]:
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    for name, value in keywords.items():
        setting = value.value if isinstance(value, ast.Constant) else None
        if name in ("fp16", "bf16") and setting is True:
            yield _NAMES[name]
        elif name == "mixed_precision" or (name == "precision" and syntax.last_name(call.func) in _TRAINERS):
            yield from filter(None, [_TRAINER_SETTINGS.get(str(setting).removesuffix("-mixed"))])
    if syntax.last_name(call.func) != "autocast":
        return
    # `torch.cuda.amp.autocast` begins with `enabled`, and `torch.autocast` with the device.
    constants = (*call.args[:1], *call.args[2:3], keywords.get("enabled"), keywords.get("device_type"))
    if any(isinstance(value, ast.Constant) and value.value in (False, "cpu") for value in constants):
        return
    dtype = keywords.get("dtype") or next(iter(call.args[1:2]), None)
    if dtype is None:
        yield "float16"
    elif isinstance(dtype, ast.Attribute) and syntax.last_name(dtype.value) == "torch":
        yield from _dtypes_in(dtype)
    else:  # a variable: any that the file names
        yield from _dtypes_in(tree)


def _dtypes_in(tree: ast.AST) -> Iterator[str]:
    return (_NAMES[node.attr] for node in ast.walk(tree) if isinstance(node, ast.Attribute) and node.attr in _NAMES)
