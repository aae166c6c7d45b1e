"""Refuse connections that leave this machine."""

import ipaddress
import os
import socket
from typing import Any


class NetworkBlocked(OSError):
    def __init__(self, host: object) -> None:
        super().__init__(f"torchdoctor blocked a connection to {host}")


def is_local(host: Any) -> bool:
    host = os.fsdecode(host) if isinstance(host, bytes) else host
    if host in (None, "", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_loopback or address.is_unspecified


def block() -> None:
    # A proxy on this machine would carry requests out, and the hub's client retries for minutes before giving up.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["HF_HUB_OFFLINE"] = "1"

    def guard_method(name: str) -> None:
        real = getattr(socket.socket, name)

        def guarded(self: socket.socket, *args: Any) -> Any:
            if self.family in (socket.AF_INET, socket.AF_INET6) and not is_local(args[-1][0]):
                raise NetworkBlocked(args[-1][0])
            return real(self, *args)

        setattr(socket.socket, name, guarded)

    def guard_lookup(name: str) -> None:
        real = getattr(socket, name)

        def guarded(host: Any, *args: Any, **kwargs: Any) -> Any:
            if not is_local(host):
                raise NetworkBlocked(host)
            return real(host, *args, **kwargs)

        setattr(socket, name, guarded)

    for method in "connect", "connect_ex", "sendto":
        guard_method(method)
    for lookup in "getaddrinfo", "gethostbyname", "gethostbyname_ex":
        guard_lookup(lookup)
