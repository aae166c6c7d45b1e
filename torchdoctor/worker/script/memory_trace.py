"""Trace a script's own loop, with the changes that `memplan` was asked to make in it."""

import functools
import itertools
import os
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils.data import DataLoader

from torchdoctor.records.allocations import Assumption, Pass, Traced, Work
from torchdoctor.records.job import Job
from torchdoctor.records.reasons import CannotPlan, Gap, Reason
from torchdoctor.records.scenario import STEPS, Scenario
from torchdoctor.records.units import MIB, count_of
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices.machine import HOST, device_of, machine
from torchdoctor.worker.memory import optimizers, tracing, transforms, workload
from torchdoctor.worker.memory.assumptions import Assumptions
from torchdoctor.worker.memory.transforms import parallel
from torchdoctor.worker.script import endings, execution, want_of_data
from torchdoctor.worker.script.stand_ins import asking
from torchdoctor.worker.script.updates import Update, Updates, parameters_of
from torchdoctor.worker.subject.step import autocast_to
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.storages import ledger
from torchdoctor.worker.tracing.tracer import Observer, tracer
from torchdoctor.worker.weightless.recorder import Recorder
from torchdoctor.worker.weightless.work import kernels

STEPS_PER_EPOCH = 3  # then validation, if there is any, and the next epoch
PREDICTIONS_PER_PASS = 3
MOST_FORWARDS = 1000  # with no change of the weights
WORTH_SAVING = 64 * MIB


class ScriptTrace(Observer):
    def __init__(self, job: Job) -> None:
        self._job, self._scenario = job, job.scenario
        self._recorder, self._implied = Recorder(), Assumptions()
        self._updates = Updates(lambda _: None, self._updated)
        self._loaders = _Loaders(job.scenario, lambda: (self._updates.step, self._forwards, self._backwards))
        self._forwards = self._backwards = self._forwards_at_update = 0
        self._changed: list[nn.Module] = []
        self._assumptions: list[Assumption] = []
        self._code: str | None = None
        self._stopped: Reason | None = None
        self._batch: tuple[int | None, int | None] = None, None
        self._length: int | None = None  # of the ids in the latest forward that trains
        self._steps: list[tuple[Pass, int]] = []  # each with its backward passes

    def run(self) -> NoReturn:
        self._updates.install()
        self._loaders.install()
        _skip_large_saves()
        if torch.distributed.is_available():
            parallel.act_as_first_rank(self._scenario.gpus, self._recorder, self._assumptions.append)
        if self._scenario.optimizer or self._scenario.accumulate > 1:
            _change_optimizers(self._scenario)
        with (
            self._recorder.recording(),
            tracer.watching(self._implied),
            tracer.watching(self),
            tracing.timing(self._job.options.is_timed),
        ):
            try:
                execution.execute(self._job.target, self._job.script.arguments)
            except (Exception, SystemExit) as error:
                self._failed(endings.beneath(error))
            self._finish()

    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if tracer.running.modules or compat.in_backward() or not any(module is m for m in self._recorder.models):
            return
        self._forwards += 1
        ids = (each for each in tensors_within((args, kwargs)) if each.dim() == 2 and each.dtype == torch.int64)
        if torch.is_grad_enabled():
            self._length = next((each.shape[1] for each in ids), None)
        if self._forwards - self._forwards_at_update > MOST_FORWARDS:
            stopped = f"the trace stopped after {MOST_FORWARDS:,} forwards with no optimizer step"
            self._assumptions.append(Assumption(stopped, "low", open_ended=bool(self._updates.optimizers)))
            self._finish()
        if not any(module is changed for changed in self._changed):
            self._changed.append(module)
            try:
                with compat.functions_on():
                    self._change(module)
            except CannotPlan as error:
                self._refuse(error.reason.detail)

    def calling(self, call: Any) -> None:
        if call.function is torch.autograd.backward and not compat.in_backward():
            self._backwards += 1
            self._batch = self._loaders.latest

    def _change(self, model: nn.Module) -> None:
        scenario = self._scenario
        remaining = replace(scenario, checkpointing=scenario.checkpointing and not self._code)
        if len(self._changed) > 1:  # the first model to run is the one that is adapted
            remaining = replace(remaining, lora=None, quantize=None)
        old = set(model.parameters())
        self._code = transforms.apply(model, remaining, self._assumptions.append) or self._code
        for optimizer in self._updates.optimizers if remaining.lora else ():
            _hand_over(optimizer, old, model)
        if scenario.dtype or remaining.quantize:
            del old
            self._recorder.restart()  # the user would convert it before moving it
        if scenario.dtype or scenario.autocast:
            model.forward = functools.partial(_in_other_precision, model.forward, scenario)
        is_trained = any(weight.requires_grad for weight in model.parameters())
        if scenario.gpus > 1 and is_trained and not torch.distributed.is_initialized():
            self._assumptions.append(parallel.replicate(model, self._recorder))

    def _updated(self, update: Update) -> None:
        self._forwards_at_update = self._forwards
        kernels.end_pass()
        self._steps += [(kernels.passes.pop(), self._backwards)] if kernels.passes else []
        if update.optimizer is None:
            self._recorder.end_step()
        if update.step >= self._job.options.steps:
            self._finish()

    def _failed(self, error: BaseException) -> None:
        reason = want_of_data.misfit(error) or endings.refused_arguments(error) or failures.reason(error)
        if missed := want_of_data.missed(error, bool(self._updates.step)):
            channel.send(missed)
        if not self._forwards and not self._updates.step:
            advice = " (for a torchrun script, give --gpus)" * bool(re.search("RANK|WORLD_SIZE", str(error)))
            self._refuse(f"the script stopped before its first forward{advice}", reason)
        if self._loaders.has_cut and self._updates.step >= STEPS:
            self._assumptions.append(
                Assumption("the trace ends after an epoch that was cut short", "low", cause=reason)
            )
        else:
            self._stopped = reason

    def _refuse(self, why: str, cause: Reason | None = None) -> NoReturn:
        channel.send(Gap("no-plan", detail=why, cause=cause, total=True))
        execution.end_job()

    def _finish(self) -> NoReturn:
        models, scenario, (batch, samples) = self._recorder.models, self._scenario, self._batch
        with compat.functions_off():
            log = replace(
                self._recorder.log(), expandable=scenario.expandable_segments or _asks_for_expandable_segments()
            )
            is_used = any(device_of(weight) != HOST for model in models for weight in model.parameters())
        if not self._forwards and not self._updates.step:
            if missed := want_of_data.missed(None):
                channel.send(missed)
            self._refuse("the script ran no model and took no optimizer step")
        if machine.kind != HOST and not (is_used if models else log.blocks):
            self._refuse(f"the script's model never moves to {machine.kind}: plan it with --device cpu")
        if (scenario.batch or scenario.accumulate > 1) and batch is None:
            self._refuse("--batch and --accumulate need the script's batches to come from a DataLoader")
        assumptions = tuple(dict.fromkeys((*self._described(), *self._assumptions, *self._implied.assumptions())))
        sizes = *tracing.weigh(models), self._recorder.host_peak()
        traced = Traced(machine.kind, log, *sizes, assumptions, self._implied.saw_bfloat16)
        traced = replace(tracing.with_traits(traced, models), work=self._work(batch))
        channel.send(
            replace(traced, stopped=self._stopped, batch=batch, most_samples=samples, checkpointing=self._code)
        )
        execution.end_job()

    def _work(self, batch: int | None) -> Work | None:
        """Of the shortest step after the first, since others may hold a validation. It takes one optimizer."""
        steps = [(step, backwards - before) for (_, before), (step, backwards) in itertools.pairwise(self._steps)]
        if not steps or len(self._updates.optimizers) > 1:
            return None
        step, backwards = min(steps, key=lambda pair: len(pair[0].kernels))
        parts = self._scenario.accumulate
        traced = min(parts, workload.MICRO_BATCHES)
        return tracing.work_of(
            [step._replace(times=parts / traced)], batch and batch * backwards // traced, self._length
        )

    def _described(self) -> Iterator[Assumption]:
        if step := self._updates.step:
            yield Assumption(f"the script's own loop, for {count_of(step, 'step')}: what comes later was not seen")
        else:
            yield Assumption("the script took no optimizer step, so this is the memory of what it did run")
        if self._loaders.has_cut:
            yield Assumption("long DataLoaders were cut short, to reach what follows them; later batches are no larger")
        if asking.level() and self._batch[0] and self._batch[0] == self._batch[1]:
            yield Assumption("the stand-in data has fewer samples than one batch", "low", open_ended=True)
        if self._scenario.dtype or self._scenario.autocast:
            yield Assumption("the change of precision covers the model's forward; its outputs return to float32")


def _in_other_precision(forward: Callable[..., Any], scenario: Scenario, *args: Any, **kwargs: Any) -> Any:
    def cast(dtype: torch.dtype) -> Callable[[Any], Any]:
        return lambda value: value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    if scenario.dtype:
        args, kwargs = compat.tree_map(cast(getattr(torch, scenario.dtype)), (args, kwargs))
    with autocast_to(scenario.autocast):
        output = forward(*args, **kwargs)
    return output if getattr(output, "loss", None) is not None else compat.tree_map(cast(torch.float32), output)


def _asks_for_expandable_segments() -> bool:
    settings = (os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))
    return any("expandable_segments:True" in each.replace(" ", "") for each in settings)


def _hand_over(optimizer: torch.optim.Optimizer, old: set[nn.Parameter], model: nn.Module) -> None:
    """An optimizer of the model's weights becomes one of its adapters."""
    if not old.isdisjoint(parameters_of(optimizer)):
        for group in optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in old]
        optimizer.param_groups[0]["params"] += [weight for weight in model.parameters() if weight.requires_grad]


def _change_optimizers(scenario: Scenario) -> None:
    """The script keeps its own optimizer object, which schedulers hold too, but another may step in its place."""

    @patches.around(torch.optim.Optimizer, "__init__")
    def init(real_init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        real_init(optimizer, *args, **kwargs)

        @functools.cache
        def acting() -> torch.optim.Optimizer:
            with patches.replace(torch.optim.Optimizer, __init__=real_init):
                return (
                    optimizers.make(scenario.optimizer, parameters_of(optimizer)) if scenario.optimizer else optimizer
                )

        turns = itertools.cycle([False] * (min(scenario.accumulate, workload.MICRO_BATCHES) - 1) + [True])
        has_stepped = True

        def step(_: Any, closure: Any = None) -> Any:
            nonlocal has_stepped
            if has_stepped := next(turns):
                return type(acting()).step(acting(), closure)
            return closure and closure()

        def zero_grad(_: Any, *args: Any, **kwargs: Any) -> None:
            if has_stepped:
                type(optimizer).zero_grad(optimizer, *args, **kwargs)

        optimizer.step, optimizer.zero_grad = (types.MethodType(method, optimizer) for method in (step, zero_grad))


def _skip_large_saves() -> None:
    """`torch.save` would write a blank's zeros out in full."""

    @patches.around(torch, "save")
    def save(real_save: Any, *args: Any, **kwargs: Any) -> None:
        if ledger.bytes - ledger.real_bytes < WORTH_SAVING:
            real_save(*args, **kwargs)


class _Loaders:
    """Sets each DataLoader's batch size, and ends a pass over one once it can show nothing new."""

    def __init__(self, scenario: Scenario, progress: Callable[[], tuple[int, int, int]]) -> None:
        self._scenario, self._progress = scenario, progress
        self.latest: tuple[int | None, int | None] = None, None  # the batch size, and the size of the data set
        self.has_cut = False

    def install(self) -> None:
        @patches.around(DataLoader, "__iter__")
        def start(real_iter: Any, loader: Any) -> Any:
            sizes = self._resize(loader)
            batches = real_iter(loader)
            batches._torchdoctor_start = sizes, self._progress()
            return batches

        @patches.around(compat.LoaderIterator, "__next__")
        def fetch(real_next: Any, batches: Any) -> Any:
            self.latest, before = getattr(batches, "_torchdoctor_start", (self.latest, self._progress()))
            steps, forwards, backwards = (now - then for now, then in zip(self._progress(), before, strict=True))
            if steps >= STEPS_PER_EPOCH or (not backwards and forwards >= PREDICTIONS_PER_PASS):
                self.has_cut = True
                raise StopIteration
            return real_next(batches)

    def _resize(self, loader: Any) -> tuple[int | None, int | None]:
        if (own := loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)) is None:
            return None, None
        samples = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
        size = self._scenario.batch or vars(loader).setdefault("_torchdoctor_batch", own)
        loader.batch_sampler.batch_size = -(-size // self._scenario.accumulate)
        return min(size, samples or size), samples
