"""Start a script only to see how it builds and calls its models. It ends before its first backward."""

import inspect
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from types import FrameType
from typing import Any, NoReturn

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from torchdoctor.records.inputs import InputSpec
from torchdoctor.records.job import Job, Target
from torchdoctor.records.lessons import Lesson
from torchdoctor.records.stand_ins import BATCH_CAP, Attempted, MadeUp
from torchdoctor.source import folders, reading
from torchdoctor.worker import channel, patches
from torchdoctor.worker.analyses.uninitialised import Unfilled
from torchdoctor.worker.providers import spelling
from torchdoctor.worker.script.attempt import Attempt
from torchdoctor.worker.script.loop import Backward, Forward
from torchdoctor.worker.script.stand_ins import asking, batches, choices
from torchdoctor.worker.script.updates import Update
from torchdoctor.worker.tracing import layers, sites
from torchdoctor.worker.tracing.tracer import unobserved

MOST_FORWARDS = 20
Key = tuple[str, str]  # a file, and a class or a function in it


class Learning(Attempt):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._wanted = set(map(_key, job.wanted))
        # A model that a script makes with an imported class or factory is known by the line that makes it.
        self._lines_wanted = {(target.at.file, target.at.line): _key(target) for target in job.wanted if target.at}
        self._names = {name for _, name in self._wanted}
        self._arguments = WeakIdKeyDictionary()  # of each module of the user's
        self._made: dict[nn.Module, list[Key]] = {}  # each wanted model, and the names that it is wanted by
        self._lessons: dict[tuple[Key, bool], Lesson] = {}
        self._called: set[Key] = set()
        self._files: set[str] = set()
        self._unfilled = Unfilled(poison=False)

    def install(self) -> None:
        """Nobody asked for this script to be run, so it starts no program, which the guards would not reach."""
        super().install()
        self.loop.attach(self._unfilled)
        patches.replace(os, system=lambda _: 0)
        patches.around(subprocess.Popen, "__init__")(_refuse_the_projects)
        sys.path.append(str(folders.project_of(self._job.target.file)))

    def _trace(self, frame: FrameType, *_: Any) -> Any:
        if (follow := super()._trace(frame)) is None:
            return None
        name = frame.f_code.co_name
        if name in ("__init__", "forward", "training_step") and isinstance(module := _receiver(frame), nn.Module):
            with channel.tolerating(), unobserved():
                (self._building if name == "__init__" else self._calling)(module, frame)
        elif keys := self._wanted_as(frame.f_code.co_filename, name, frame):
            return self._until_it_returns(keys, _arguments(frame), frame)
        return follow

    def _wanted_as(self, file: str, name: str, frame: FrameType) -> list[Key]:
        own = (os.path.realpath(file), name) if name in self._names else None
        by_line = frame.f_back and self._lines_wanted.get((frame.f_back.f_code.co_filename, frame.f_back.f_lineno))
        return [key for key in self._wanted if key in (own, by_line)] if own or by_line else []

    def _until_it_returns(self, keys: list[Key], arguments: dict[str, Any], start: FrameType) -> Any:
        def note(frame: FrameType, event: str, result: Any) -> Any:
            self._note_line(frame)
            if event == "return" and isinstance(result, nn.Module):
                with channel.tolerating(), unobserved():
                    self._built(keys, result, arguments, start)
            return note

        return note

    def _building(self, module: nn.Module, frame: FrameType) -> None:
        self._files.add(frame.f_code.co_filename)
        if module not in self._arguments:  # else it is the constructor of a base class
            self._arguments[module] = dict(list(_arguments(frame).items())[1:])
            file = getattr(sys.modules.get(type(module).__module__), "__file__", frame.f_code.co_filename)
            keys = self._wanted_as(file, type(module).__name__, frame)
            if not keys and not asking.is_building(
                frame.f_back
            ):  # models that a script picks among are built and called alike
                keys = [(os.path.realpath(file), type(module).__name__)]
            self._built(keys, module, self._arguments[module], frame)

    def _built(self, keys: list[Key], module: nn.Module, arguments: dict[str, Any], frame: FrameType) -> None:
        for key in (key for key in keys if (key, False) not in self._lessons):
            self._made.setdefault(module, []).append(key)
            files = {*self._files, *(file for file, _ in self._wanted), *_imported_beside(frame)}
            speller = spelling.Speller(
                {word for file in files for word in re.findall(r"\w+", _text(file))}, self._arguments.get
            )
            self._learn(key, False, speller.keywords(arguments), frame, speller.is_exact, speller.kept)

    def _calling(self, module: Any, frame: FrameType) -> None:
        is_entry = frame.f_code.co_name == "forward" or not sites.is_users(layers.file_of(module))
        for key in (key for key in self._made.get(module, ()) if is_entry and key not in self._called):
            self._called.add(key)
            cap = choices.learned(BATCH_CAP, batches.CAPS[0])
            batch = (cap, batches.capped[0]) if batches.capped else None
            given = list(_arguments(frame).items())[1:]
            specs = [str(InputSpec(name, spelling.input_of(name, value, batch))) for name, value in given]
            self._learn(key, True, specs, frame, True, {})

    def _learn(
        self, key: Key, is_forward: bool, values: list[str], frame: FrameType, is_exact: bool, kept: dict[str, bytes]
    ) -> None:
        caller = sites.user_frame(frame.f_back)
        at = sites.site_of(caller).span if caller else None
        is_exact = is_exact and asking.level() < MadeUp.SIZES
        self._lessons[key, is_forward] = Lesson(
            *key, is_forward, tuple(values), at, is_exact, tuple(kept.items()), os.path.dirname(self._job.target.file)
        )

    def forward_done(self, forward: Forward, output: Any) -> None:
        built = {key for keys in self._made.values() for key in keys}
        if self._called.issuperset(built & self._wanted or built) or self._forwards > MOST_FORWARDS:
            self._end(Attempted(self._reach(is_done=True)))

    def backward_starting(self, backward: Backward) -> None:
        self._end(Attempted(self._reach(is_done=True)))

    def updating(self, update: Update) -> None:
        self._end(Attempted(self._reach(is_done=True)))

    def _send(self, attempted: Attempted) -> NoReturn:
        raised = attempted.failure.subject if attempted.failure else None
        filled = {key for module, keys in self._made.items() if not list(self._unfilled.mend(module)) for key in keys}
        lessons = tuple(
            replace(each, raised=raised, is_filled=key in filled) for (key, _), each in self._lessons.items()
        )
        super()._send(replace(attempted, lessons=lessons))


def _key(target: Target) -> Key:
    return os.path.realpath(target.file), target.name or ""


def _refuse_the_projects(real: Any, *args: Any, **kwargs: Any) -> None:
    """Libraries ask the system about itself as they are imported, and still may."""
    if asking.is_asked_by_project():
        raise PermissionError("`check` starts no program for a script")
    real(*args, **kwargs)


def _receiver(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _arguments(frame: FrameType) -> dict[str, Any]:
    """By name, less those that are left at their defaults."""
    names, _, more, values = inspect.getargvalues(frame)
    function = getattr(type(_receiver(frame)), frame.f_code.co_name, None) or frame.f_globals.get(frame.f_code.co_name)
    parameters = inspect.signature(function).parameters if callable(function) else {}
    given = {
        name: values[name] for name in names if name not in parameters or values[name] is not parameters[name].default
    }
    return given | (values[more] if more else {})


def _text(file: str) -> str:
    return "\n".join(reading.lines(file))


def _imported_beside(frame: FrameType) -> Iterator[str]:
    """Where the model's parts are written, which may be handed its settings."""
    for value in list(frame.f_globals.values()):
        owner = (
            value
            if inspect.ismodule(value)
            else inspect.getmodule(value)
            if inspect.isclass(value) or inspect.isfunction(value)
            else None
        )
        if sites.is_users(file := getattr(owner, "__file__", None) or "<"):
            yield file
