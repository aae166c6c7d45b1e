"""The warm worker, seen from outside. This module imports little, so the worker can start before the command line."""

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

# `-c` puts the working folder on the path, where a user's `random.py` would shadow the real one.
_BOOT = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]];"
    "from torchdoctor.worker.server import main; main(*sys.argv[2:])"
)
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_early: list["Launcher"] = []
_kept: list["Launcher"] = []


class Launcher:
    def __init__(self, variables: dict[str, str] | None = None) -> None:
        self.scratch = os.path.realpath(tempfile.mkdtemp(prefix="td"))  # short: a socket's path holds 108 bytes
        self._log = os.path.join(self.scratch, "log")
        with open(self._log, "wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, _PACKAGE_PARENT, self.scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=None if os.environ.get("TORCHDOCTOR_DEBUG") else log,
                bufsize=0,
                env=os.environ | (variables or {}),
                # Ctrl+C is for the command, which then ends the workers itself. Each system ignores one of these.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        atexit.register(self.close)
        self._jobs = 0

    def new_folder(self) -> str:
        self._jobs += 1
        os.mkdir(folder := os.path.join(self.scratch, str(self._jobs)))
        return folder

    def launch(self, folder: str) -> None:
        """Run the job that lies in this folder of the scratch space."""
        assert self._process.stdin
        with contextlib.suppress(OSError):  # `failure` tells why
            self._process.stdin.write(os.fsencode(os.path.basename(folder)) + b"\n")

    def failure(self) -> str | None:
        """The warm worker's last words, if it has died."""
        if self._process.poll() is None:
            return None
        with open(self._log, errors="replace") as log:
            lines = log.read().strip().splitlines()
        return lines[-1] if lines else f"it exited with status {self._process.returncode}"

    def close(self) -> None:
        from torchdoctor.system import kill_tree

        atexit.unregister(self.close)
        if self._process.poll() is None:
            kill_tree(self._process.pid)
            self._process.wait()
        assert self._process.stdin
        self._process.stdin.close()
        shutil.rmtree(self.scratch, ignore_errors=True)


def start_early() -> None:
    _early.append(Launcher())


def obtain() -> Launcher:
    return _kept[-1] if _kept else _early.pop() if _early else Launcher()


def is_kept(launcher: Launcher) -> bool:
    return launcher in _kept


@contextlib.contextmanager
def kept_warm() -> Iterator[None]:
    """One worker serves every pool in here, so that torch is imported once."""
    _kept.append(obtain())
    try:
        yield
    finally:
        if not is_kept(launcher := _kept.pop()):
            launcher.close()
