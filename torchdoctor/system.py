"""Every call that differs between operating systems."""

import _thread
import contextlib
import ctypes
import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import IO

import psutil

# macOS forbids using its system frameworks, Metal among them, in a fork.
CAN_FORK = sys.platform == "linux" and hasattr(os, "fork")
_SET_SPARSE = 0x900C4  # FSCTL_SET_SPARSE
_STACK_SIGNAL = getattr(signal, "SIGUSR1", None)
# Windows has no signals for these: a process ends with the exception's code.
_WINDOWS_DEATHS = {0xC0000005: "SIGSEGV", 0xC00000FD: "SIGSEGV", 0xC0000409: "SIGABRT", 0xC0000094: "SIGFPE"}


def cause_of_death(status: int) -> str | None:
    """The signal behind an exit status."""
    return _WINDOWS_DEATHS.get(status) or {number.value: number.name for number in signal.Signals}.get(-status)


def usable_cores() -> int:
    if sys.platform == "linux" and hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def affordable_workers() -> int:
    """One for each core, so long as each can have 2 GiB."""
    return max(min(usable_cores(), int(psutil.virtual_memory().total) >> 31), 1)


def outline() -> tuple[object, ...]:
    """What a result may depend on, apart from files: the memory, and whether a GPU's driver is there."""
    drivers = "/dev/nvidiactl", "/dev/kfd", "/dev/dxg", r"C:\Windows\System32\nvcuda.dll"
    return psutil.virtual_memory().total >> 30, *map(os.path.exists, drivers)


def fork(work: Callable[[], None]) -> tuple[int, Callable[[], int]]:
    """Where `CAN_FORK`. `work` ends the child itself. Gives its pid, and a function that waits for its exit status."""
    pid = 0
    if sys.platform == "linux" and (pid := os.fork()) == 0:
        work()
    return pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def in_each_fork(prepare: Callable[[], object]) -> None:
    if sys.platform != "win32" and hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=prepare)


def lead_process_group() -> None:
    if sys.platform != "win32":
        with contextlib.suppress(PermissionError):
            os.setpgid(0, 0)


def kill_tree(pid: int) -> None:
    """End a process and all that it started, with a signal that cannot be ignored."""
    doomed = _descendants(pid)
    kill_group(pid)
    _kill(doomed)


def kill_group(pid: int) -> None:
    """Much quicker than `kill_tree`, which lists every process of the machine. It misses those that left the group."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # reaches orphans too, which are nobody's children
            os.killpg(pid, signal.SIGKILL)
    with contextlib.suppress(psutil.Error):
        psutil.Process(pid).kill()


def kill_own_children() -> None:
    with contextlib.suppress(ChildProcessError):
        if sys.platform != "win32":
            os.waitpid(-1, os.WNOHANG)  # raises if there are none
        _kill(_descendants(os.getpid()))


def _descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def write_stacks_to(descriptor: int) -> None:
    """On a fatal signal, or `ask_for_stack`. The handlers are native, so they work while Python is stuck."""
    faulthandler.enable(descriptor, all_threads=False)
    if sys.platform != "win32" and _STACK_SIGNAL:
        faulthandler.register(_STACK_SIGNAL, descriptor, all_threads=True)


def ask_for_stack(pid: int) -> None:
    if _STACK_SIGNAL:
        with contextlib.suppress(OSError):
            os.kill(pid, _STACK_SIGNAL)


@contextlib.contextmanager
def interrupting_after(seconds: float) -> Iterator[None]:
    """Raise KeyboardInterrupt in the main thread, even where SIGINT is ignored, as under `nohup` and `&`."""

    def interrupt() -> None:
        if sys.platform == "win32":
            _thread.interrupt_main()
        else:  # a real signal also ends a sleep, or a read that waits
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    before, timer = signal.signal(signal.SIGINT, signal.default_int_handler), threading.Timer(seconds, interrupt)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, before)


def limit_memory(extra: int) -> None:
    """Make an absurd request fail at once, instead of sending the machine into swap."""
    if sys.platform == "linux" and CAN_FORK:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # RLIMIT_AS would also count the read-only mappings behind tensors without data.
        limit, ceiling = psutil.Process().memory_info().data + extra, resource.getrlimit(resource.RLIMIT_DATA)[1]
        if ceiling == resource.RLIM_INFINITY or limit < ceiling:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, ceiling))


def map_zeros(size: int) -> object:
    """A buffer that reads as zeros and costs no RAM. Read-only, since a stray write would quietly take some."""
    import mmap

    if sys.platform == "win32":
        # An anonymous mapping is charged to the page file in full. One of a sparse file is not.
        if size > os.fstat((file := _sparse_file()).fileno()).st_size:
            file.seek(size - 1)
            file.write(b"\0")
        return mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)
    return mmap.mmap(-1, size, mmap.MAP_PRIVATE, mmap.PROT_READ)


@functools.cache
def _sparse_file() -> IO[bytes]:
    import tempfile

    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    if sys.platform == "win32" and os.name == "nt":
        import msvcrt

        handle, returned = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), ctypes.byref(ctypes.c_ulong())
        if not ctypes.windll.kernel32.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, returned, None):
            raise ctypes.WinError()  # or the zeros would be written out
    return file


_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_NO_NEW_PRIVILEGES = 38


def confine_writes(*writable: str) -> bool:
    """Landlock: this thread and its descendants may change files only under these folders. False if unavailable."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)

    def syscall(*arguments: int | bytes | None) -> int:
        return int(libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))

    version = syscall(_CREATE_RULESET, None, 0, 1)
    if version < 2:  # the first version refuses every move between folders, even allowed ones
        return False
    rights = (_WRITE_FILE | _REMOVE_AND_MAKE | _REFER | (_TRUNCATE if version >= 3 else 0)).to_bytes(8, sys.byteorder)
    ruleset = syscall(_CREATE_RULESET, rights, len(rights), 0)
    # NVIDIA's driver names its threads through /proc, and fails to start if it may not.
    for folder in *writable, *(["/proc"] if os.path.exists("/dev/nvidiactl") else []):
        handle = os.open(folder, os.O_PATH)
        syscall(_ADD_RULE, ruleset, 1, rights + handle.to_bytes(4, sys.byteorder), 0)
        os.close(handle)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    confined = syscall(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return confined
