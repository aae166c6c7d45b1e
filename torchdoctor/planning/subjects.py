"""The targets that only `memplan` takes: an expression, and `hf:NAME_OR_FOLDER`."""

import ast
import importlib.util
import json
import os
import re
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any

from torchdoctor.records.common import Span, UsageError
from torchdoctor.records.job import Target
from torchdoctor.records.plan import LineShare, Plan

HUB = "hf:"
MAX_EXPRESSION = 10_000


def is_expression(argument: str) -> bool:
    is_path = os.path.exists(argument) or os.path.exists(argument.rpartition(":")[0]) or argument.startswith(HUB)
    return "(" in argument and not is_path and not re.search(r"\.(py|ipynb)(:\w+)?$", argument)


def expression_target(expression: str, folder: str) -> Target:
    """Written to a file, which is then loaded like any other. A name before a dot is taken to be a package."""
    try:
        tree = ast.parse(expression.strip()[: MAX_EXPRESSION + 1], mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        tree = None
    if tree is None or len(expression) > MAX_EXPRESSION:
        raise UsageError(f'`{expression[:80]}` is neither a file nor an expression such as "nn.Linear(64, 10)"')
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    bound = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    packages = {owner.id for owner in owners if isinstance(owner, ast.Name)} - {"torch", "nn"} - bound
    imports = ["import torch", "from torch import nn", *(f"import {package}" for package in sorted(packages))]
    file = Path(folder, f"expression{len(os.listdir(folder))}.py")
    file.write_text("\n".join([*imports, "def model():", f"    return {ast.unparse(tree)}", ""]), encoding="utf-8")
    return Target(str(file), "model")


def config_target(argument: str) -> Target:
    """A worker has no network, so a name is fetched here. Only `config.json` is ever read."""
    name = argument.removeprefix(HUB)
    if importlib.util.find_spec("transformers") is None:
        raise UsageError(f"`{argument}` needs transformers: pip install 'torchdoctor[hf]'")
    local = os.path.expanduser(name)
    file = os.path.join(local, "config.json") if os.path.isdir(local) else local
    file = file if os.path.exists(local) else _fetched(name)
    try:
        config = json.loads(Path(file).read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except ValueError:
        config = None
    if not isinstance(config, dict) or "model_type" not in config:
        raise UsageError(f"{file} is not a transformers configuration: that is JSON with a `model_type`")
    return Target(os.path.abspath(file), argument, is_config=True)


def _fetched(name: str) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return str(hf_hub_download(name, "config.json"))
    except Exception as error:  # the client raises many kinds, and each says what to do
        why = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
        raise UsageError(f"`{name}` is no folder here, and its config.json could not be fetched: {why}") from None


def as_expression(plan: Plan, expression: str) -> Plan:
    """Take the file that stood for an expression out of its plan."""
    file = plan.file

    def cleaned(value: Any) -> Any:
        if isinstance(value, Span):
            return None if value.file == file else value
        if isinstance(value, str):
            return re.sub(rf" at \S*{re.escape(os.path.basename(file or ''))}:\d+", "", value)
        if isinstance(value, tuple):
            return tuple(cleaned(part) for part in value if not (isinstance(part, LineShare) and part.at.file == file))
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{name: cleaned(part) for name, part in vars(value).items()})
        return value

    return replace(cleaned(plan), target=expression, file=None)
