"""A model's repeated blocks, and activation checkpointing applied to them."""

import functools
import math
from collections.abc import Iterator

from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from torchdoctor.records.reasons import CannotPlan
from torchdoctor.worker import compat


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def repeated(module: nn.Module, path: str = "model") -> Iterator[tuple[str, list[nn.Module]]]:
    """The outermost containers that hold several layers made of others, each with those layers."""
    blocks = [child for child in module.children() if _has_weights(child) and next(child.children(), None) is not None]
    blocks = [block for block in blocks if compat.has_forward(type(block))]
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict) and len(blocks) > 1:
        yield path, blocks
    else:
        for name, child in module.named_children():
            yield from repeated(child, f"{path}[{name}]" if name.isdigit() else f"{path}.{name}")


def apply_checkpointing(model: nn.Module) -> str:
    """Returns the code that would do the same."""
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        return 'model.gradient_checkpointing_enable({"use_reentrant": False})'
    if containers := list(repeated(model)):
        for block in {id(block): block for _, blocks in containers for block in blocks}.values():
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        paths = [path for path, _ in containers]
        each = paths[0] if len(paths) == 1 else f"({', '.join(f'*{path}' for path in paths)})"
        wrapped = "functools.partial(torch.utils.checkpoint.checkpoint, block.forward, use_reentrant=False)"
        return f"for block in {each}:\n    block.forward = {wrapped}"
    chains = {name: chain for name, chain in model.named_modules() if type(chain).forward is nn.Sequential.forward}
    name = max(chains, key=lambda name: len(chains[name]), default=None)
    if name is None or not (segments := _segments(chains[name])):
        raise CannotPlan("--checkpointing found no repeated blocks and no long `nn.Sequential` to apply to")
    chains[name].forward = functools.partial(checkpoint_sequential, chains[name], segments, use_reentrant=False)
    path = f"model.{name}".rstrip(".")
    return f"x = torch.utils.checkpoint.checkpoint_sequential({path}, {segments}, x, use_reentrant=False)"


def _segments(chain: nn.Sequential) -> int | None:
    """Near the square root of the length. None may begin in place, as that would spoil the input that it saves."""
    for count in sorted(range(2, len(chain) // 2 + 1), key=lambda count: abs(count - math.sqrt(len(chain)))):
        stride = len(chain) // count
        if not any(getattr(chain[stride * index], "inplace", False) for index in range(count - 1)):
            return count
    return None
