"""Refuse connections that leave this machine."""

import ipaddress
import os
import re
import socket
import subprocess
from typing import Any

from torchdoctor.worker import patches

blocked: list[str] = []  # libraries often swallow the refusal, and fail later in words of their own
_DOWNLOAD = re.compile(r"\b(?:wget|curl|git|gdown|aria2c|gsutil|aws|rclone)\b.*?\b\w+://(?:[^\s/@]*@)?([\w.-]+)")
# These log from a process of their own, which the guard does not reach.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "NEPTUNE_MODE": "offline", "CLEARML_OFFLINE_MODE": "1"}


class NetworkBlocked(OSError):
    def __init__(self, host: object) -> None:
        super().__init__(f"torchdoctor blocked a connection to {host}")
        blocked.append(str(host))


def is_local(host: Any) -> bool:
    host = os.fsdecode(host) if isinstance(host, bytes) else host
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def go_offline() -> None:
    """Libraries read these variables once, as they are imported."""
    # A proxy on this machine would carry requests out, and the hub's client retries for minutes before giving up.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(_OFFLINE)


def block() -> None:
    go_offline()

    @patches.around(socket.socket, "connect", "connect_ex", "sendto")
    def connect(real: Any, self: socket.socket, *args: Any) -> Any:
        if self.family in (socket.AF_INET, socket.AF_INET6) and not is_local(args[-1][0]):
            raise NetworkBlocked(args[-1][0])
        return real(self, *args)

    @patches.around(socket, "getaddrinfo", "gethostbyname", "gethostbyname_ex")
    def look_up(real: Any, host: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_local(host):
            raise NetworkBlocked(host)
        return real(host, *args, **kwargs)

    @patches.around(subprocess.Popen, "__init__")
    def popen(real: Any, self: Any, args: Any, *rest: Any, **options: Any) -> None:
        real(self, _vetted(args), *rest, **options)

    patches.around(os, "system")(lambda real, command: real(_vetted(command)))


def _vetted(command: Any) -> Any:
    """A program that the script starts is out of reach, so one that is plainly a download is not started."""
    words = command if isinstance(command, list | tuple) else [command]
    if (download := _DOWNLOAD.search(" ".join(map(str, words))[:4096])) and not is_local(download[1]):
        raise NetworkBlocked(download[1])
    return command
