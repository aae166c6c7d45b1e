"""`torch.compile` and TorchScript run eagerly: compiled code would hide its operations, and their lines."""

import copy
import functools
import os
import sys
from typing import Any

import torch
from torch import nn

from torchdoctor.records.progress import Remark
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.devices.machine import HOST, machine
from torchdoctor.worker.tracing import sites

_saved: dict[Any, nn.Module] = {}

_COMPILE = "`torch.compile`"


def install() -> None:
    compat.disable_torchscript()
    _replace_compile()
    _replace_torchscript()
    for module in "torch.utils.tensorboard.writer", "tensorboardX.writer":
        patches.when_imported(module, _draw_no_graph)


def _draw_no_graph(writer: Any) -> None:
    """It would need a real trace."""
    patches.replace(writer.SummaryWriter, add_graph=lambda *_, **__: None)


def _say(compiler: str, subject: Any) -> None:
    """Libraries compile helpers of their own as they are imported, which is of no interest."""
    if isinstance(subject, nn.Module) or sites.is_users(
        getattr(getattr(subject, "__code__", None), "co_filename", "<")
    ):
        machine.has_compiled |= compiler == _COMPILE
        channel.send(Remark(f"{compiler} was left out and the code ran eagerly: whether it compiles was not checked"))


class _PassOn:
    """The wrapper's `forward`. It has the model's signature, which trainers read, and follows a copy of the wrapper."""

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None:
            return nn.Module.forward
        model = compat.original_of(wrapper)
        return functools.wraps(model.forward, updated=())(lambda *args, **kwargs: model(*args, **kwargs))


def _replace_compile() -> None:
    real = torch.compile

    def compile_nothing(model: Any = None, **_: Any) -> Any:
        if model is None:
            return compile_nothing
        _say(_COMPILE, model)
        if machine.retarget or not isinstance(model, nn.Module):
            return model
        # A script may count on the wrapper: on `_orig_mod`, and on the prefix that it gives a checkpoint's keys.
        compat.replace_compiled_forward(_PassOn())
        return real(model, backend="eager")

    patches.replace(torch, compile=compile_nothing)
    patches.replace(nn.Module, compile=lambda self, *args, **kwargs: _say(_COMPILE, self))


_Scripted = torch.jit.ScriptModule


class _PassesForScripted(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _Scripted) if cls is _EagerBase else super().__instancecheck__(instance)


class _EagerBase(nn.Module, metaclass=_PassesForScripted):
    """In place of `torch.jit.ScriptModule`, whose subclasses compile themselves as they are built."""

    def __init__(self) -> None:
        super().__init__()
        _say("TorchScript", self)

    def save(self, file: Any, *args: Any, **kwargs: Any) -> None:
        _save(self, file)


def _replace_torchscript() -> None:
    patches.replace(torch.jit, ScriptModule=_EagerBase)

    @patches.around(torch.jit, "script", "trace", "trace_module", "freeze", "optimize_for_inference")
    def unchanged(_: Any, subject: Any = None, *args: Any, **kwargs: Any) -> Any:
        subject = (
            subject if subject is not None else next(kwargs[key] for key in ("obj", "func", "mod") if key in kwargs)
        )
        _say("TorchScript", subject)
        if isinstance(subject, nn.Module) and not hasattr(subject, "save"):
            vars(subject)["save"] = functools.partial(_save, subject)
        return subject

    @patches.around(torch.jit, "save")
    def save(real_save: Any, module: Any, file: Any, *args: Any, **kwargs: Any) -> None:
        real_save(module, file, *args, **kwargs) if isinstance(module, torch.jit.ScriptModule) else _save(module, file)

    @patches.around(torch.jit, "load")
    def load(real_load: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _key(file) in _saved:
            module = copy.deepcopy(_saved[_key(file)])
        elif machine.kind != HOST and not machine.simulated:
            return real_load(file, map_location, *args, **kwargs)
        else:
            module = real_load(file, HOST, *args, **kwargs)
            if machine.simulated and sites.is_users(sys._getframe(2).f_code.co_filename):
                channel.send(Remark("devices were not checked inside the TorchScript module that was loaded"))
        return module if map_location is None else module.to(map_location)


def _save(module: Any, file: Any, *args: Any, **kwargs: Any) -> None:
    """There is no archive to write, so the module is kept for `torch.jit.load`."""
    _saved[_key(file)] = copy.deepcopy(module)
    torch.save(module.state_dict() if isinstance(module, nn.Module) else {}, file)


def _key(file: Any) -> Any:
    return os.path.abspath(file) if isinstance(file, str | os.PathLike) else id(file)
