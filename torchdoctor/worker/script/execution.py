"""Execute a script as Python would, and end it at a step limit."""

import builtins
import importlib.machinery
import io
import os
import runpy
import sys
import types
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from torchdoctor import system
from torchdoctor.records.job import Target
from torchdoctor.records.progress import Finished
from torchdoctor.source import notebooks, reading
from torchdoctor.source.paths import is_ours
from torchdoctor.worker import channel, patches
from torchdoctor.worker.tracing import sites


def execute(target: Target, arguments: Sequence[str]) -> None:
    """`python FILE ARGS`, or `python -m MODULE ARGS`. It raises what the script raises, but for a successful exit."""
    sites.adopt(target.file)
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    vars(main).update(notebooks.predefined(target.file), __builtins__=builtins)
    _restore_warnings()
    patches.around(os, "popen")(_popen)
    try:
        if target.module:
            sys.argv = ["-m", *arguments]
            sys.path.insert(0, os.getcwd())
            runpy._run_module_as_main(target.module)  # type: ignore[attr-defined]  # the very function behind `-m`
        else:
            sys.argv = [_as_typed(target.file), *arguments]
            sys.path.insert(0, os.path.dirname(os.path.realpath(target.file)))
            main.__file__, main.__loader__ = target.file, importlib.machinery.SourceFileLoader("__main__", target.file)
            exec(compile(reading.parse(target.file), target.file, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code:
            raise


def end_job() -> NoReturn:
    """An exception would not do: the script could catch it, and its `finally` blocks would save a half-made model."""
    flush()
    system.kill_own_children()
    channel.send(Finished())
    os._exit(0)


def flush() -> None:
    for stream in sys.stdout, sys.stderr:
        with channel.tolerating():  # the script may have closed or replaced it
            stream.flush()


def _popen(real: Any, command: str, *args: Any, **kwargs: Any) -> Any:
    """Hand-written progress bars ask for the size of a terminal, which we have taken from the script."""
    return io.StringIO("24 80\n") if command == "stty size" else real(command, *args, **kwargs)


def _as_typed(file: str) -> str:
    return os.path.relpath(file) if file.startswith(os.getcwd() + os.sep) else file


def _restore_warnings() -> None:
    """The warm worker ignores them all."""
    warnings.resetwarnings()
    for category in DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning:
        warnings.simplefilter("ignore", category)
    warnings.filterwarnings("default", category=DeprecationWarning, module="__main__")

    @patches.around(warnings, "showwarning")
    def show_at_users_line(show: Any, message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        """torch's C++ blames its nearest Python caller, which is now a frame of ours."""
        if (is_ours(filename) or filename == torch.overrides.__file__) and (site := sites.here()):
            filename, lineno = site.code.co_filename, site.line
        show(message, category, filename, lineno, *rest)
