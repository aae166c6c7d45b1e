"""Train for a few steps on one device, then predict. The simulator reports what the device would refuse as it goes."""

import contextlib
import gc
from collections.abc import Iterator

import psutil
import torch

from torchdoctor.records.common import Observation
from torchdoctor.records.crash import Phase
from torchdoctor.records.gradient import CarriedGraph
from torchdoctor.records.memory import Iterations
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel, compat
from torchdoctor.worker.analyses import growth
from torchdoctor.worker.analyses.graphs import NodeOrigins, is_freed_graph_error, is_inplace_error
from torchdoctor.worker.analyses.recording import READS
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import half_precision, real
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.probes import Need, Stop, probe
from torchdoctor.worker.subject.capacity import has_values
from torchdoctor.worker.subject.step import has_drawn_since
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import holdings, layers, sites
from torchdoctor.worker.tracing.events import Call, place_of
from torchdoctor.worker.tracing.storages import ledger
from torchdoctor.worker.tracing.tracer import Observer, failed_calls, tracer

_OF_DEVICES = {"device-mismatch", "needs-cpu", "gpu-unsupported", "mps-unsupported", "mps-float64"}
_OF_DEVICES |= {"cudnn-eval-backward", "cudnn-output-changed"}
_OF_DEVICES |= {"unregistered-module", "unregistered-parameter", "unregistered-tensor"}
_OF_STEPS = {"exception", "fatal-signal", "inplace-breaks-backward", "graph-carried-over"}
_OF_STEPS |= {"memory-leak", "hook-leak", "activation-growth"}


@probe(needs={Need.EACH_DEVICE, Need.NO_LOOP}, passes=6, feeds=_OF_DEVICES | _OF_STEPS)
def training(subject: Subject) -> Iterator[Observation]:
    loop = _Loop(subject, backward=True)
    try:
        is_brief = subject.recipe.is_costly and not subject.options.steps_chosen
        loop.run(subject.options.steps, f"training on {subject.device}", is_brief)
    finally:
        if loop.tensor_bytes:
            channel.send(Iterations(tuple(loop.tensor_bytes), tuple(loop.process_bytes), loop.is_steady))
    yield from (grown := loop.growth())
    if any(getattr(seen, "nodes_per_step", 0) for seen in grown):
        forward_only = _Loop(subject, backward=False)  # backward frees most of a kept graph, and so hides its cost
        forward_only.run(growth.MIN_CENSUSES, f"running without backward on {subject.device}")
        yield from forward_only.growth()
    channel.stage(f"predicting on {subject.device}")
    with _reporting_failures(subject, "eval mode"):
        subject.model.eval()
        subject.forward()
    if not machine.simulated and machine.kind != HOST:
        yield Remark(real.memory_used())


class _Branching(Observer):
    has_read = False  # forward has looked at a value, and so may branch on it

    def calling(self, call: Call) -> None:
        self.has_read |= call.name in READS


class _Loop:
    def __init__(self, subject: Subject, backward: bool) -> None:
        self._subject, self._backward = subject, backward
        self._origins, self._census = NodeOrigins(), growth.Census(subject.files)
        self.tensor_bytes: list[int] = []
        self.process_bytes: list[int] = []
        self.is_steady = False

    def run(self, steps: int, stage: str, is_brief: bool = False) -> None:
        """If brief, it ends early at a step that the next could only repeat."""
        model, process = self._subject.model, psutil.Process()
        gc.collect()
        gc.freeze()  # or each collection would search the whole model
        with tracer.watching(self._origins), tracer.watching(_Branching()) as branching:
            for number in range(steps):
                channel.stage(f"{stage}, step {number + 1}")
                before = is_brief and (ledger.bytes, growth.outline(model))
                self._step(number)
                gc.collect()
                self.tensor_bytes.append(ledger.bytes)
                self.process_bytes.append(process.memory_info().rss)
                self._census.take(growth.variables_of(model), [model])
                may_differ = branching.has_read or self._origins.carried or has_drawn_since(number)
                if is_brief and not may_differ and before == (ledger.bytes, growth.outline(model)):
                    self.is_steady = True
                    break

    def growth(self) -> list[Observation]:
        return [*self._census.growth(self.tensor_bytes, self._backward), *self._census.hook_growth()]

    def _step(self, seed: int) -> None:
        subject = self._subject
        self._origins.start_step()
        names = self._names_of_kept_graphs()
        with _reporting_failures(subject, "forward"):
            step = subject.step(seed=seed)
        if self._backward:
            with _reporting_failures(subject, "backward"):
                try:
                    with subject.lightly():
                        step.backward(keep_outputs=False)
                except RuntimeError as error:
                    self._explain(error, step.loss, names)
                    raise
            with compat.functions_off():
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
            channel.send(Gap("broken-backward", detail="a tensor that was changed in place"))
            raise Stop from error
        if is_freed_graph_error(error) and self._origins.carried:
            key, made, used, from_init = self._origins.carried[0]
            path, name, owner = names.get(key, (None, "", None))
            stored = layers.construction_of(owner).assigned.get(name) if owner is not None else None
            if stored is None or (stored.code.co_name == "__init__") != from_init:
                stored = made.site if made else None
            channel.send(CarriedGraph(path, sites.span_of(stored), place_of(used), from_init))
            channel.send(Gap("broken-backward", detail="a graph that the last one freed"))
            raise Stop from error


@contextlib.contextmanager
def _reporting_failures(subject: Subject, during: Phase) -> Iterator[None]:
    try:
        yield
    except Stop:
        raise
    except (Exception, SystemExit) as error:
        if _is_the_models(cause := subject.root_cause(error), subject, during):
            channel.send(failures.describe(cause, during))
        else:
            channel.send(Gap("probe-failed", detail=f"{during} on {subject.device}", cause=failures.reason(cause)))
        raise Stop from error


def _is_the_models(error: BaseException, subject: Subject, during: Phase) -> bool:
    """And not a guess's, this machine's or the simulator's."""
    if failures.is_of_the_machine(error) or failures.is_our_own(error) or isinstance(error, NotImplementedError):
        return False
    if during == "eval mode" and subject.recipe.guessed:  # it may want other inputs there
        return False
    if subject.device != HOST and half_precision.is_refusal(error):  # under the model's own autocast
        return True
    if subject.device != HOST or not has_values(holdings.state_of(subject.model)):
        # The same code has run on the CPU, so a failure inside torch is more likely a limit of ours.
        frames = sites.frames_of(error)
        return not failed_calls(error) and bool(frames) and sites.is_users(frames[0].f_code.co_filename)
    return True
