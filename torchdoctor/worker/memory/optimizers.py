"""The optimizers that `--optimizer` names."""

from typing import Any

import torch

from torchdoctor.worker.weightless.cuda import quantised

_KINDS: dict[str, tuple[str, dict[str, Any]]] = {
    "adamw": ("AdamW", {}),
    "adamw-fused": ("AdamW", {"fused": True}),
    "adamw-8bit": ("AdamW8bit", {}),
    "adam": ("Adam", {}),
    "sgd": ("SGD", {}),
    "sgd-momentum": ("SGD", {"momentum": 0.9}),
    "adafactor": ("Adafactor", {}),
    "rmsprop": ("RMSprop", {}),
    "adagrad": ("Adagrad", {}),
}


def make(name: str | None, weights: list[torch.Tensor]) -> torch.optim.Optimizer:
    """The rate is tiny, so that weights which have values keep sane ones under a made-up loss."""
    kind, options = _KINDS[name or "adamw"]
    return (getattr(torch.optim, kind, None) or getattr(quantised, kind))(weights, lr=1e-9, **options)


def title(name: str | None) -> str:
    kind, options = _KINDS[name or "adamw"]
    return f"{kind}({', '.join(f'{key}={value}' for key, value in options.items())})" if options else kind
