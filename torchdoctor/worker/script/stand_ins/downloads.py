"""A download that fails is passed over, with the unpacking that follows it. Its files are then missing."""

import io
import os
import shutil
import subprocess
import tarfile
import urllib.request
import zipfile
from collections.abc import Callable
from email.message import Message
from typing import Any
from urllib.response import addinfourl

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.guards.network import NetworkBlocked
from torchdoctor.worker.script.stand_ins import asking, text
from torchdoctor.worker.script.stand_ins.asking import Request

_OF_TORCHVISION = ("download_url", "download_and_extract_archive", "download_file_from_google_drive")
_passed_over: list[Request] = []


def install() -> None:
    _when_failing(urllib.request, "urlretrieve")(lambda url, filename=None, *_, **__: (filename, Message()))
    _when_failing(urllib.request, "urlopen")(lambda url, *_, **__: addinfourl(_body(), _headers(), str(url), 200))
    _when_failing(os, "system", errors=NetworkBlocked)(lambda *_: 0)
    _when_failing(subprocess, "run", "call", "check_call", errors=NetworkBlocked)(lambda *_, **__: 0)
    patches.when_imported("requests", _patch_requests)
    for module, names in (
        ("gdown", ["download"]),
        ("wget", ["download"]),
        ("torchvision.datasets.utils", _OF_TORCHVISION),
    ):
        patches.when_imported(module, lambda m, names=names: _when_failing(m, *names)(lambda *_, **__: None))  # type: ignore[misc]
    patches.around(zipfile.ZipFile, "__init__")(_open_zip)
    patches.around(tarfile, "open")(_open_tar)
    patches.around(shutil, "unpack_archive", "move", "copy", "copyfile", "rmtree")(_tidy)
    patches.around(os, "remove", "unlink", "rename", "rmdir")(_tidy)


def _when_failing(owner: Any, *names: str, errors: Any = OSError) -> Callable[[Callable[..., Any]], None]:
    def install(answer: Callable[..., Any]) -> None:
        @patches.around(owner, *names)
        def download(real: Any, *args: Any, **kwargs: Any) -> Any:
            if not asking.is_asked_by_project():
                return real(*args, **kwargs)
            try:
                with asking.paused():
                    return real(*args, **kwargs)
            except errors:
                source = (*args, *kwargs.values())[0]
                if not (request := asking.ask(getattr(source, "full_url", source))):
                    raise
            _passed_over.append(request)
            request.gave("nothing: the download was passed over", MadeUp.SIZES)
            return answer(*args, **kwargs)

    return install


def _body() -> io.BytesIO:
    return io.BytesIO(asking.POINTER)


def _headers() -> Any:
    (headers := Message())["Content-Length"] = str(len(asking.POINTER))
    return headers


def _patch_requests(requests: Any) -> None:
    class Response(requests.Response):
        @property
        def text(self) -> Any:
            return text.whole(_passed_over[-1])

    @_when_failing(requests, "get")
    def get(*_: Any, **__: Any) -> Any:
        response = Response()
        response.status_code, response.raw = 200, _body()
        response.headers.update(_headers())
        return response


def _is_passed_over(path: Any) -> bool:
    if not (asking.is_asked_by_project() and asking.is_absent(path) and (request := asking.ask(path))):
        return False
    request.gave("an empty archive", MadeUp.SIZES)
    return True


def _open_zip(real: Any, archive: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    is_missing = mode == "r" and _is_passed_over(file)
    real(archive, io.BytesIO(), "w") if is_missing else real(archive, file, mode, *args, **kwargs)


def _open_tar(real: Any, name: Any = None, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    is_missing = mode.startswith("r") and _is_passed_over(name)
    return real(fileobj=io.BytesIO(bytes(tarfile.RECORDSIZE))) if is_missing else real(name, mode, *args, **kwargs)


def _tidy(real: Any, *args: Any, **kwargs: Any) -> Any:
    is_missing = _passed_over and args and asking.is_asked_by_project() and asking.is_absent(args[0])
    return None if is_missing else real(*args, **kwargs)
