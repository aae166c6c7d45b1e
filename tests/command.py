"""Run the command as a user would."""

import contextlib
import functools
import io
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from torchdoctor.cli import application
from torchdoctor.source import caches
from torchdoctor.supervisor import launcher

os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run side by side
_CACHE = tempfile.TemporaryDirectory()  # not the user's own
os.environ["XDG_CACHE_HOME"] = _CACHE.name
ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "torchdoctor"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def _environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


_AT_FIRST = _environment()
_worker = functools.cache(launcher.Launcher)


@contextlib.contextmanager
def warm_worker():
    """Importing torch costs more than most tests do, so they share one worker, unless the environment has changed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launcher, "_kept", [_worker()] if _environment() == _AT_FIRST else [])
        yield


def torchdoctor(*arguments, cwd=ROOT, env=None):
    """In this process, unless the worker would have to start in another way."""
    words = list(map(str, arguments))
    if env or "--allow-network" in words or _environment() != _AT_FIRST:
        return as_a_process(*words, cwd=cwd, env=env)
    out, err = (io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True) for _ in range(2))
    with warm_worker(), pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.chdir(cwd)
        for name, stream in {"stdout": out, "stderr": err, "stdin": io.StringIO()}.items():
            patch.setattr(sys, name, stream)
        patch.setattr(sys, "argv", ["torchdoctor", *words])
        caches.forget_sources()
        application(*words[:1])(prog_name="torchdoctor")
    caches.forget_sources()
    return _result(ending.value.code or 0, out.buffer.getvalue(), err.buffer.getvalue())


def as_a_process(*arguments, cwd=ROOT, env=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=cwd, env=env, capture_output=True, stdin=subprocess.DEVNULL, timeout=900
    )
    return _result(done.returncode, done.stdout, done.stderr)


def _result(status, out, err):
    result = Result(status, out.decode(errors="surrogateescape"), err.decode())
    assert "Traceback (most recent call last)" not in result.out + result.err, result.err
    return result


def with_site(folder, code):
    """An environment in which every Python starts by running this."""
    write_files(folder, {".site/sitecustomize.py": code})
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(folder / ".site"), *filter(None, [os.getenv("PYTHONPATH")])]),
    }


def heed_interrupts():
    """For `preexec_fn`: a suite that a shell started in the background hands down an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_indented = isinstance(content, str) and content.startswith("\n ")
        text = textwrap.dedent(content) if is_indented else content
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
