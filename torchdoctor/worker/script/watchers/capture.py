"""Capture each model that the script calls, and apply the probes to it where the script cannot notice.

That is in a fork, beside the script. Where there can be none, as on macOS or with a real GPU, a second job runs the
script as far as its first backward, probes there, and ends.
"""

import gc
import math
import os
import threading
import time
from dataclasses import replace
from typing import Any

import psutil
import torch

from torchdoctor import system
from torchdoctor.records.job import Job
from torchdoctor.records.loop import CannotFork, Probed
from torchdoctor.records.progress import Finished, Remark
from torchdoctor.records.reasons import Gap, Reason, Unchecked
from torchdoctor.worker import channel, compat, guards, probes
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.providers.captured import Captured
from torchdoctor.worker.script.loop import Backward, Forward, Loop, Watcher
from torchdoctor.worker.script.ranks import ranks
from torchdoctor.worker.script.values import is_readable
from torchdoctor.worker.script.watchers.samples import Samples
from torchdoctor.worker.subject import axes, capacity
from torchdoctor.worker.subject.inputs import Inputs
from torchdoctor.worker.tracing import layers
from torchdoctor.worker.tracing.events import Op
from torchdoctor.worker.tracing.storages import facts, ledger
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless.kernel import weightless

MAX_MODELS = 8
TIME_SHARE = 0.8  # of `--timeout`: a script that has ended in time must not fail for waiting on the probes


def can_fork() -> bool:
    return system.CAN_FORK and (machine.simulated or machine.kind == HOST)


class Capture(Watcher):
    def __init__(self, loop: Loop, samples: Samples, job: Job) -> None:
        super().__init__(loop)
        self._samples, self._job = samples, job
        self._probes = [p for p in probes.wanted(job.options, job.device) if probes.Need.NO_LOOP not in p.needs]
        self._deadline = time.monotonic() + TIME_SHARE * job.options.timeout
        self._worth: dict[Any, tuple[bool, bool]] = {}  # of the best call so far, for each model
        self._waiting: dict[Any, Captured] = {}
        self._starting: tuple[Any, Captured] | None = None
        self._forks: list[psutil.Process] = []

    def forward_starting(self, forward: Forward) -> None:
        self._starting, model = None, compat.unwrapped(forward.model)
        key = type(model), layers.construction_of(model).site
        is_one_layer = layers.is_builtin(model) and not any(model.children()) and not hasattr(model, "batch_first")
        is_due = key in self._waiting or (key not in self._worth and len(self._worth) < MAX_MODELS)
        if ranks.rank or not self._probes or is_one_layer or not is_due or forward.use.calls > 1:
            return
        if not all(map(is_readable, [*forward.tensors(), *model.parameters()])):
            return
        if not can_fork() and self._job.task == "run":
            channel.send(CannotFork())
            return
        inputs = Inputs.of(model, forward.args, forward.kwargs)
        inputs = axes.located(model, replace(inputs, clues=self._samples.clues(inputs.lead)))
        # A call that trains has a loss, and one that is not square can show its batch axis.
        worth = forward.use.training and forward.use.with_grad, not axes.is_square(inputs)
        if key not in self._worth or worth > self._worth[key]:
            self._starting, self._worth[key] = (key, captured := Captured(model, inputs)), worth
            for (_, given), (_, copy) in zip(inputs.tensors(), captured.inputs.tensors(), strict=True):
                if source := self._samples.sources.of(given):
                    facts(copy).filled = source.assembled

    def forward_done(self, forward: Forward, output: Any) -> None:
        if self._starting:
            (key, captured), self._starting = self._starting, None
            if key in self._waiting:
                self.loop.detach(self._waiting[key])
            self._waiting[key] = captured
            if forward.use.with_grad:
                captured.returned(output)
                self.loop.attach(captured)

    def backward_starting(self, backward: Backward) -> None:
        if not self.loop.forward and (backward.accumulates or not backward.keeps_graph):
            for captured in self._waiting.values():
                captured.differentiated(backward.roots[0])
            self._start()

    def finish(self) -> None:
        """As the script ends, however it does."""
        self._start()
        for fork in self._forks:
            try:
                cause = Reason("exited", detail=str(status)) if (status := fork.wait(self._time_left())) else None
            except psutil.TimeoutExpired:
                system.kill_tree(fork.pid)
                cause = Reason("timeout", detail="beside the script")
            if cause:
                channel.send(Remark("the probes did not finish", cause))

    def _time_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def _start(self) -> None:
        waiting, self._waiting = list(self._waiting.values()), {}
        for captured in waiting:
            self.loop.detach(captured)
        if waiting and can_fork():
            self._forks.append(psutil.Process(system.fork(lambda: self._probe_and_exit(waiting))[0]))
        elif waiting:
            self.loop.look_away()
            self._probe_and_exit(waiting)

    def _probe_and_exit(self, waiting: list[Captured]) -> None:
        """A new thread has none of the script's modes, such as `no_grad` and autocast, nor its lines on the stack."""
        try:
            guards.silence()
            gc.freeze()  # the script's garbage is not ours to finalise
            machine.initialised_in = None  # the simulator would refuse CUDA to a fork
            torch.set_num_threads(1)  # a fork cannot use its parent's threads
            send, kernel = channel.mute(), tracer.kernel  # the script's own steps tell what the device refuses
            tracer.kernel = lambda op: _refuse_collective(op) if "c10d" in op.info.namespace else kernel(op)
            (thread := threading.Thread(target=self._probe, args=(waiting, send))).start()
            thread.join()
            if self._job.task == "capture":
                send(Finished())
        finally:
            os._exit(0)

    def _probe(self, waiting: list[Captured], send: Any) -> None:
        loop, models = self.loop, self.loop.models.all()
        for captured in waiting:
            lead = f"`{layers.path_of(captured.model)}` was not wholly probed"
            weightless.allowance, weightless.ceiling = ledger.real_bytes + capacity.working_limit(), math.inf
            with channel.tolerating() as failed:
                top = next(
                    (model for model in models if any(part is captured.model for part in model.modules())),
                    captured.model,
                )
                compat.stop_reducing(top)
                others, optimizers = [model for model in models if model is not top], list(loop.updates.optimizers)
                subject = captured.subject(
                    self._job.target.file, loop.options, loop.values_are_sound, optimizers, others
                )
                weightless.ceiling = math.inf if subject.recipe.fits else 0
                for seen in probes.run(subject, self._probes):
                    send(Probed(Remark(lead, seen) if isinstance(seen, Gap) else seen))
            for error in failed:
                send(Probed(Remark(lead, failures.reason(error))))


def _refuse_collective(op: Op) -> None:
    raise Unchecked(Reason("unwatchable", detail="a collective in a copy of one rank"))
