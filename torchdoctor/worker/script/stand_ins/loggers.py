"""Loggers and trackers that are not installed: every call is accepted, and nothing happens."""

import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.source.paths import is_ours
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking
from torchdoctor.worker.tracing import sites

# Each module, and the package that it needs.
_LOGGERS = {"torch.utils.tensorboard": "tensorboard"} | {
    name: name
    for name in (
        "aim", "clearml", "comet_ml", "dvclive", "mlflow", "neptune", "swanlab", "tensorboard", "tensorboardX",
        "tensorboard_logger", "trackio", "visdom", "wandb",
    )
}  # fmt: skip
_OF_LIGHTNING = ("TensorBoardLogger", "WandbLogger", "MLFlowLogger", "CometLogger", "NeptuneLogger")


class _Settings(dict[str, Any]):
    """Scripts read their own settings back from `wandb.config`."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def update(self, settings: Any = None, **_: Any) -> None:  # type: ignore[override]
        super().update(settings if isinstance(settings, Mapping) else getattr(settings, "__dict__", {}))


_settings = _Settings()


class _Silent:
    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _settings if name == "config" else str(self) if name.endswith(("dir", "name", "id")) else _Silent()

    def __call__(self, *_: Any, config: Any = None, **__: Any) -> Any:
        _settings.update(config)
        return self

    def __mro_entries__(self, _: Any) -> tuple[type]:
        return (_Silent,)

    def __getitem__(self, _: Any) -> Any:
        return self

    def __setitem__(self, *_: Any) -> None: ...

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None: ...

    def __str__(self) -> str:
        return tempfile.gettempdir()


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self) -> None:
        self._silenced: set[str] = set()

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name.rpartition(".")[0] not in self._silenced:
            if name not in _LOGGERS or _is_installed(_LOGGERS[name]) or not _is_imported_by_project():
                return None
            if not (request := asking.ask(_LOGGERS[name])):
                return None
            request.gave("a logger that does nothing", MadeUp.NOTHING)
        self._silenced.add(name)
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(__getattr__=_Silent().__getattr__, __all__=[], __version__="0")


def _is_installed(package: str) -> bool:
    """A folder of logs, such as `wandb/`, imports as an empty package."""
    found = (finder.find_spec(package, None) for finder in sys.meta_path if not isinstance(finder, _Finder))
    return any(spec and spec.origin for spec in found)


def _is_imported_by_project() -> bool:
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return sites.is_users(next(file for file in files if not (is_ours(file) or file.startswith("<frozen"))))


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    for package in "lightning.pytorch", "pytorch_lightning":
        patches.when_imported(f"{package}.loggers", _patch_lightning)
    patches.when_imported("transformers.trainer", _patch_trainer)


def _patch_lightning(loggers: Any) -> None:
    """Its loggers look for their package's metadata, which no module can stand in for."""

    def init(name: str, real: Any, logger: Any, *args: Any, **kwargs: Any) -> None:
        try:
            return real(logger, *args, **kwargs)
        except ModuleNotFoundError:
            if not (request := asking.ask(name)):
                raise
        request.gave("a logger that does nothing", MadeUp.NOTHING)
        logger.__class__ = loggers.logger.DummyLogger
        return type(logger).__init__(logger)

    for name in filter(vars(loggers).__contains__, _OF_LIGHTNING):
        patches.around(getattr(loggers, name), "__init__")(functools.partial(init, name))


def _patch_trainer(trainer: Any) -> None:
    @patches.around(trainer, "get_reporting_integration_callbacks")
    def callbacks(real: Any, report_to: Any) -> Any:
        names = [report_to] if isinstance(report_to, str) else list(report_to or ())
        for name in [name for name in names if name in _LOGGERS and not _is_installed(name)]:
            if request := asking.ask(name):
                request.gave("a logger that does nothing", MadeUp.NOTHING)
                report_to = names = [other for other in names if other != name]
        return real(report_to)
