"""Train for a few steps on one device, then predict. The simulator reports what the device would refuse as it goes."""

import gc

import psutil
import torch

from torchdoctor.records.gradient import CarriedGraph
from torchdoctor.records.memory import Iterations
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import growth
from torchdoctor.worker.analyses.graphs import NodeOrigins, is_freed_graph_error, is_inplace_error
from torchdoctor.worker.probes.ownership import Ownership
from torchdoctor.worker.probes.stopping import Stopped, reporting_failures
from torchdoctor.worker.providers.file.session import reseed
from torchdoctor.worker.subject import step
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.events import place_of
from torchdoctor.worker.tracing.storages import ledger
from torchdoctor.worker.tracing.tracer import tracer


class _Loop:
    def __init__(self, subject: Subject, backward: bool) -> None:
        self._subject, self._backward = subject, backward
        self._origins, self._census = NodeOrigins(), growth.Census(subject.files)
        self.tensor_bytes: list[int] = []
        self.process_bytes: list[int] = []

    def run(self, steps: int, stage: str) -> None:
        model, process = self._subject.model.train(), psutil.Process()
        with tracer.watching(self._origins):
            for number in range(steps):
                channel.stage(f"{stage}, step {number + 1}")
                reseed(number)
                self._step()
                gc.collect()
                self.tensor_bytes.append(ledger.bytes)
                self.process_bytes.append(process.memory_info().rss)
                self._census.take(growth.variables_of(model), [model])

    def report_growth(self) -> bool:
        """Whether a graph is being kept."""
        found = list(self._census.growth(self.tensor_bytes, self._backward))
        for seen in *found, *self._census.hook_growth():
            channel.send(seen)
        return any(seen.nodes_per_step for seen in found)

    def _step(self) -> None:
        subject = self._subject
        self._origins.start_step()
        names = self._names_of_kept_graphs()
        with reporting_failures(subject, "forward"):
            loss = step.loss_of(step.outputs_in(subject.forward()))
        if loss is None or not self._backward:
            return
        with reporting_failures(subject, "backward"):
            try:
                loss.backward()
            except RuntimeError as error:
                self._explain(error, loss, names)
                raise
        subject.model.zero_grad()

    def _names_of_kept_graphs(self) -> dict[int, tuple[str, str, torch.nn.Module | None]]:
        with compat.functions_off():
            return {
                id(item): (variable.path, variable.name, variable.owner)
                for variable in growth.variables_of(self._subject.model)
                for item in holdings.contents(variable.value)
                if isinstance(item, torch.Tensor) and item.grad_fn
            }

    def _explain(
        self, error: RuntimeError, loss: torch.Tensor, names: dict[int, tuple[str, str, torch.nn.Module | None]]
    ) -> None:
        if is_inplace_error(error):
            channel.send(self._origins.inplace_break([loss]))
            raise Stopped(Gap("broken-backward", detail="a tensor that was changed in place")) from error
        if is_freed_graph_error(error) and self._origins.carried:
            key, made, used, from_init = self._origins.carried[0]
            path, name, owner = names.get(key, (None, "", None))
            stored = layers.construction_of(owner).assigned.get(name) if owner is not None else None
            if stored is None or (stored.code.co_name == "__init__") != from_init:
                stored = made.site if made else None
            channel.send(CarriedGraph(path, sites.span_of(stored), place_of(used), from_init))
            raise Stopped(Gap("broken-backward", detail="a graph that the last one freed")) from error


def probe(subject: Subject, steps: int) -> None:
    loop = _Loop(subject, backward=True)
    try:
        with tracer.watching(Ownership()) as ownership:
            loop.run(steps, f"training on {subject.device}")
    finally:
        for seen in *ownership.unregistered(subject.model), *ownership.built_in_forward(len(loop.tensor_bytes)):
            channel.send(seen)
        if loop.tensor_bytes:
            channel.send(Iterations(tuple(loop.tensor_bytes), tuple(loop.process_bytes)))
    if loop.report_growth():  # backward frees most of a kept graph, which hides what it costs in validation
        forward_only = _Loop(subject, backward=False)
        forward_only.run(growth.MIN_CENSUSES, f"running without backward on {subject.device}")
        forward_only.report_growth()
    channel.stage(f"predicting on {subject.device}")
    with reporting_failures(subject, "eval mode"):
        subject.model.eval()
        subject.forward()
