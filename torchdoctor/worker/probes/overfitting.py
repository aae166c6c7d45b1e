"""Train on one small batch, whose targets any sound model can learn by heart."""

import math
from collections.abc import Iterator

import torch

from torchdoctor.records.common import Observation
from torchdoctor.rules.cannot_overfit import CannotOverfit
from torchdoctor.worker import channel
from torchdoctor.worker.analyses import targets
from torchdoctor.worker.analyses.bench import Bench
from torchdoctor.worker.analyses.comparing import (
    SAME_SHAPE,
    distance,
    twin_of,
)
from torchdoctor.worker.analyses.recording import (
    Node,
    Recording,
    reach,
)
from torchdoctor.worker.probes import comparison
from torchdoctor.worker.subject.step import trainable

STEPS, RATE = 30, 3e-3
FITTED = 0.5  # of the loss of the best prediction that ignores the input


@comparison(passes=3 * STEPS, feeds={"cannot-overfit"})
def overfitting(bench: Bench) -> Iterator[Observation]:
    train = bench.train
    if bench.subject.recipe.heavy or not train.losses or not trainable(bench.model) or not bench.signals:
        return
    loss = train.losses[0]
    if not (floor := _best_constant(loss)):
        return
    with bench.as_built():
        bench.restore()
    start, least = _train(bench, loss, FITTED * floor)
    if least <= FITTED * floor:
        yield bench.proved("fits-one-batch")
    elif least < math.inf and (where := _collapse(bench.train, bench.attempt(bench.other_inputs, training=True))):
        # Training can kill units too, but then that is our learning rate's doing.
        yield CannotOverfit(where.describe(), _why(where), start, least, STEPS)


def _mean_loss(loss: Node, prediction: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    options = {name: value for name, value in loss.call.kwargs.items() if name == "ignore_index"}
    return loss.call.function(prediction, target, **options)


def _best_constant(loss: Node) -> float | None:
    target = targets.target_of(loss)
    if loss.name in ("cross_entropy", "nll_loss") and not target.is_floating_point():
        shares = target[target != loss.call.kwargs.get("ignore_index", -100)].unique(return_counts=True)[1].float()
        return float(torch.distributions.Categorical(shares).entropy()) if len(shares) > 1 else None
    is_plain = loss.name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
    if (
        not (is_plain or loss.name == "binary_cross_entropy_with_logits")
        or target.shape != loss.ins[0].shape
        or not target.dim()
    ):
        return None
    mean = target.mean(0).expand_as(target)
    return float(_mean_loss(loss, mean if is_plain else mean.logit(1e-6), target))


def _train(bench: Bench, loss: Node, goal: float) -> tuple[float, float]:
    """The first loss and the least. The steps are like Adam's, whose own would spend seconds on imports."""
    weights = list(trainable(bench.model).values())
    moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in weights]
    values: list[float] = []
    with channel.tolerating() as failed:
        for step in range(1, STEPS + 1):
            recording = bench.record(training=True, afresh=False, with_grad=True)
            scored = recording.by_key[loss.key]
            with bench.observed(with_grad=True):
                value = _mean_loss(scored, scored.ins[0], scored.ins[1])
                gradients = torch.autograd.grad(value, weights, allow_unused=True)
            values.append(float(value))
            if values[-1] <= goal:
                break
            for weight, gradient, (mean, square) in zip(weights, gradients, moments, strict=True):
                if gradient is not None:
                    gradient = gradient.to_dense()
                    mean.lerp_(gradient, 0.5)
                    square.lerp_(gradient.square(), 1 / step)
                    weight.addcdiv_(mean, square.sqrt() + 1e-8, value=-RATE)
    return (math.inf, math.inf) if failed else (values[0], min(values))


def _collapse(one: Recording, other: Recording | None) -> Node | None:
    """The call after which the prediction is the same for any input."""

    def change(node: Node) -> float:
        return distance(node.value, twin.value) if (twin := twin_of(node, other)) else math.nan

    if not one.head or not change(one.head) < SAME_SHAPE:
        return None
    stuck = reach(
        [one.head],
        lambda node: [parent for parent in node.parents if parent.sources and not change(parent) > SAME_SHAPE],
    )
    return next((node for node in stuck if any(change(parent) > 1e-3 for parent in node.parents)), None)


def _why(where: Node) -> str:
    if "norm" in where.name:
        return "norm"
    if "dropout" in where.name:
        return "dropout"
    return "dead" if where.name in ("relu", "relu6", "clamp", "hardtanh", "sigmoid", "tanh") else "other"
