"""Past the step limit, reach the first validation and the first save without the steps between.

A debugger's means serve: a trace function moves the counter that a test reads, and jumps out of a loop.
"""

import contextlib
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import nn

from torchdoctor import system
from torchdoctor.records.common import Span
from torchdoctor.records.job import Job
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Reason
from torchdoctor.source import milestones, places, scripts
from torchdoctor.source.code import LOOPS, Code
from torchdoctor.source.milestones import Gate, Milestone
from torchdoctor.worker import channel, patches
from torchdoctor.worker.script import counters, plans, scopes
from torchdoctor.worker.script.loop import Loop
from torchdoctor.worker.script.ranks import ranks
from torchdoctor.worker.tracing import sites

STEPS_AFTER = 3  # each skip: enough to see in which mode training goes on
MOST_SECONDS = 30
_PROGRAMS = ("os.system", "subprocess.Popen")  # a script may end by shutting its machine down


class Skipping:
    def __init__(self, loop: Loop, job: Job, end: Callable[[], NoReturn]) -> None:
        self._loop, self._job, self._end = loop, job, end
        self.has_begun = self._is_tracing = self._has_saved = self._has_skipped = False
        self.failure: Reason | None = None
        self._route: milestones.Route | None = None
        self._ahead: list[Milestone] = []
        self._lacked: list[str] = []
        self._tried: set[Gate] = set()
        self._leaving: set[Code] = set()
        self._moved: list[tuple[FrameType, Code, Callable[[], None]]] = []
        self._level = self._last_step = 0
        self._timer, self._deadline = contextlib.ExitStack(), 0.0
        patches.around(torch, "save")(self._save)
        patches.when_imported("safetensors.torch", lambda module: patches.around(module, "save_file")(self._save))

    def _save(self, real: Any, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs)
        self._has_saved |= bool(self._loop.step)
        if self._is_tracing and self._loop.is_past_training and self._has_validated_all():
            self._end()
        return result

    def _has_validated_all(self) -> bool:
        return not any(each.kind == "validation" for each in self._wanted())

    def _unseen(self) -> list[str]:
        """What comes before the first step does not count."""
        return ["validation"] * (not any(self._loop.uses.validated_at())) + ["save"] * (not self._has_saved)

    def _wanted(self) -> list[Milestone]:
        unseen = self._unseen()
        return [each for each in self._ahead if each.kind in unseen]

    def goes_on(self, step: int, deadline: float) -> bool:
        """Asked at each update past the limit."""
        if self._route is None:
            with channel.tolerating():  # the run must end even if the way ahead cannot be read
                return self._begin(step, deadline)
            return False
        if step <= self._last_step:
            return True
        further = [each.loops_to_leave for each in self._wanted() if each.loops_to_leave > self._level]
        if further:
            self._level, self._last_step = min(further), step + STEPS_AFTER
            self._leaving = set(self._route.loops[: self._level])
        return bool(further)

    def _begin(self, step: int, deadline: float) -> bool:
        frames, script = scopes.user_frames(), self._job.script
        models = {each.name for each in scopes.bindings() if isinstance(each.value, nn.Module) and _learns(each.value)}
        stack = [Span(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
        self._route = milestones.Route(stack, scripts.own_files(self._job.target), models)
        self._ahead, self._lacked = self._route.milestones, self._unseen()
        # Half-trained weights must not be kept or sent anywhere, and ranks would part ways.
        if script.allow_writes or script.allow_network or ranks.count > 1 or time.monotonic() > deadline:
            return False
        self._has_skipped = "validation" in self._lacked and plans.make_trainer_validate()
        if not (self._has_skipped or self._wanted()):
            return False
        is_near = self._has_skipped or any(not each.loops_to_leave for each in self._wanted())
        self._last_step = step + STEPS_AFTER - 1 if is_near else step - 1
        self._deadline = min(deadline, time.monotonic() + MOST_SECONDS)
        if threading.current_thread() is threading.main_thread():
            self._timer.enter_context(system.interrupting_after(self._deadline - time.monotonic()))
        self.has_begun = self._is_tracing = True
        sys.addaudithook(lambda event, _: self._end() if self._is_tracing and event in _PROGRAMS else None)
        for frame in frames:
            frame.f_trace = self._trace
        sys.settrace(lambda frame, *_: self._trace if sites.is_users(frame.f_code.co_filename) else None)
        return self.goes_on(step, deadline)

    def hurry(self) -> None:
        """Leave the loop that is running, which is a long evaluation's."""
        nests = (milestones.nest_at(Span(each.f_code.co_filename, each.f_lineno)) for each in scopes.user_frames())
        loop = next((each for nest in nests for each in nest if isinstance(each.node, LOOPS)), None)
        if loop and self._route and loop not in self._route.loops:
            self._leaving.add(loop)

    def stop(self) -> None:
        if self._is_tracing:
            self._is_tracing = False
            sys.settrace(None)
            with channel.tolerating():  # only the main thread may
                self._timer.close()

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if not self._is_tracing:
            return None
        if time.monotonic() > self._deadline:
            self._end()
        with channel.tolerating():
            self._put_back(frame, event)
            if event == "line":
                self._at(frame, self._leave(frame))
        return self._trace

    def _put_back(self, frame: FrameType, event: str) -> None:
        while self._moved and self._moved[-1][0] is frame:
            node = self._moved[-1][1].node
            if event != "return" and node.lineno <= frame.f_lineno <= node.end_lineno:
                return
            self._moved.pop()[2]()

    def _leave(self, frame: FrameType) -> int:
        """Gives the line that runs next: one that is jumped to has no event of its own."""
        here = frame.f_code.co_filename, frame.f_lineno
        for loop in self._leaving:
            if (loop.file, loop.node.body[0].lineno) == here and (line := milestones.exit_of(loop)):
                self._leaving.remove(loop)
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")  # since Python 3.12, a jump binds every unbound variable
                    frame.f_lineno = line  # type: ignore[misc]
                self._has_skipped = True
                self._loop.is_past_training |= self._route is not None and [loop] == self._route.loops[-1:]
                return line
        return here[1]

    def _at(self, frame: FrameType, line: int) -> None:
        assert self._route
        here = frame.f_code.co_filename, line
        for gate in dict.fromkeys(gate for each in self._wanted() for gate in each.gates if gate not in self._tried):
            statement = gate.test.statement
            if gate.test.file == here[0] and line in (statement.node.lineno, gate.test.node.lineno):
                self._tried.add(gate)
                if put_back := counters.advance(frame, gate, self._route.counters):
                    self._moved.append((frame, statement, put_back))
                    self._has_skipped, self._last_step = True, self._loop.step + STEPS_AFTER
                    break
        self._ahead = [each for each in self._ahead if not _is_at(each, here)]

    def remarks(self) -> Iterator[Remark]:
        missed = {each.kind: each for each in reversed(self._wanted()) if each.is_certain}
        reached = [kind for kind in self._lacked if kind not in self._unseen()]
        if self._has_skipped and reached:
            yield Remark(f"after the last step, the script was taken ahead to its first {' and '.join(reached)}")
        for kind, each in sorted(missed.items(), reverse=True):
            yield Remark(f"no {kind} was seen: {places.file_and_line(each.statement.span)} was not reached")
        if self.failure:
            yield Remark("what follows the last step was tried early, and did not run to its end", self.failure)


def _is_at(milestone: Milestone, here: tuple[str, int]) -> bool:
    """The line of `if due: save()` is passed whether or not it saves."""
    statement = milestone.statement
    is_alone = getattr(statement.parent.node, "lineno", 0) != statement.node.lineno
    return is_alone and (statement.file, statement.node.lineno) == here


def _learns(model: nn.Module) -> bool:
    return next(model.parameters(), None) is not None
