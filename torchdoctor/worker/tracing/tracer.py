"""The two modes, and the observers that they serve."""

import contextlib
import functools
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from torchdoctor.source.paths import is_ours
from torchdoctor.worker import compat, patches
from torchdoctor.worker.tracing import elements, layers, sites
from torchdoctor.worker.tracing.events import Call, Op, Origin, info_of, sparse_info_of
from torchdoctor.worker.tracing.overhead import overhead
from torchdoctor.worker.tracing.storages import facts, ledger

_Tensor, _Base = torch.Tensor, compat.TensorBase
_PROPERTIES = "shape ndim dtype requires_grad grad_fn is_leaf layout is_sparse is_nested is_meta is_quantized _version"
_METHODS = "size dim numel stride is_floating_point is_complex is_contiguous element_size storage_offset"
# Questions about a tensor that are the same on every device, and very frequent.
_INERT = {
    *(getattr(_Base, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(_Base, name) for name in _METHODS.split()),
    torch.is_complex,
    torch.is_floating_point,
    _Tensor.__hash__,
    _Tensor.__len__,
}
# These call back into the user's code, whose calls are then outermost ones again.
BACKWARDS = {_Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_FAILED_CALLS, _FAILED_MODULES = "_torchdoctor_calls", "_torchdoctor_modules"


class Observer:
    """Override what is needed. Methods run with torch functions off; compute on tensors under `unobserved`."""

    def calling(self, call: Call) -> None: ...
    def called(self, call: Call, result: Any) -> None: ...
    def failed(self, call: Call, error: Exception) -> None: ...
    def ran(self, op: Op, outputs: list[torch.Tensor]) -> None:
        """`outputs` are the tensors that the operator made or wrote."""

    def viewed(self, name: str, base: torch.Tensor) -> None: ...
    def built(self, module: nn.Module) -> None: ...
    def entering(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None: ...
    def left(self, module: nn.Module, output: Any) -> None: ...

    def stepping(self, optimizer: torch.optim.Optimizer) -> None:
        """Only of the outermost, where one optimizer wraps another."""

    def stepped(self, optimizer: torch.optim.Optimizer, completed: bool) -> None:
        """Also when the step has raised, since the script may catch that and go on."""


Watcher = TypeVar("Watcher", bound=Observer)
_EVENTS = [name for name in vars(Observer) if not name.startswith("_")]


class _Running(threading.local):
    def __init__(self) -> None:
        self.origin: Origin | None = None
        self.python_function: Any = None
        self.modules: list[nn.Module] = []
        self.optimizer: torch.optim.Optimizer | None = None  # whose step is under way


class Tracer:
    """One for the process. The layers above plug in through `place`, `kernel` and the tables here."""

    def __init__(self) -> None:
        self.running = _Running()
        self.answers: dict[Any, Callable[..., Any]] = {}  # calls that are answered with no observer told
        self.handled: set[Any] = set()  # Python functions that `place` wants whole
        self.afterwards: dict[Any, Callable[[Call, Any], None]] = {}  # Python functions whose result needs mending
        self.place: Callable[[Call], Any] = lambda call: call.function(*call.args, **call.kwargs)
        self.kernel: Callable[[Op], Any] = lambda op: op.run()
        # Runs an operator that takes functions, such as flex attention. No observer sees inside it.
        self.opaque: Callable[..., Any] = lambda operator, args, kwargs: operator(*args, **kwargs)
        self._observers: list[Observer] = []
        self.listeners: dict[str, list[Any]] = {event: [] for event in _EVENTS}

    def add(self, observer: Watcher) -> Watcher:
        self.replace_observers([*self._observers, observer])
        return observer

    def remove(self, observer: Observer) -> None:
        self.replace_observers([other for other in self._observers if other is not observer])

    def replace_observers(self, observers: list[Observer]) -> list[Observer]:
        previous, self._observers = self._observers, observers
        self.listeners = {
            event: [getattr(o, event) for o in observers if getattr(type(o), event) is not getattr(Observer, event)]
            for event in _EVENTS
        }
        return previous

    @contextlib.contextmanager
    def watching(self, observer: Watcher) -> Iterator[Watcher]:
        try:
            yield self.add(observer)
        finally:
            self.remove(observer)

    def tell(self, event: str, *details: Any) -> None:
        if listeners := self.listeners[event]:
            with overhead, compat.functions_off():
                for listener in listeners:
                    listener(*details)

    def origin_here(self, name: str, depth: int = 2) -> Origin:
        caller = sys._getframe(depth)
        frame = sites.user_frame(caller)
        # A function written in Python reaches the mode through two frames of torch's own.
        while caller.f_back and caller is not frame and _is_entry(caller, name):
            caller = caller.f_back
        modules = self.running.modules
        return Origin(name, sites.site_of(frame) if frame else None, caller is frame, modules[-1] if modules else None)


tracer = Tracer()


def _is_entry(frame: types.FrameType, name: str) -> bool:
    is_legacy_type = frame.f_code.co_name == "__call__" and is_ours(frame.f_code.co_filename)  # `torch.FloatTensor`
    return is_legacy_type or frame.f_code.co_name in ("handle_torch_function", "wrapped", "fn", name)


class unobserved:
    """Our own arithmetic: no mode sees it and no graph records it. It is entered for nearly every operator."""

    __slots__ = "_guards", "_had_grad"

    def __enter__(self) -> None:
        self._guards = compat.functions_off(), compat.dispatch_off(), compat.autocast_off()
        for guard in self._guards:
            guard.__enter__()
        self._had_grad = torch.is_grad_enabled()
        compat.set_grad_enabled(False)

    def __exit__(self, *_: object) -> None:
        compat.set_grad_enabled(self._had_grad)
        for guard in reversed(self._guards):
            guard.__exit__(None, None, None)


def failed_calls(error: BaseException) -> list[Call]:
    """The torch calls that an exception passed through, innermost first."""
    return getattr(error, _FAILED_CALLS, [])


def failed_modules(error: BaseException) -> list[tuple[nn.Module, tuple[Any, ...]]]:
    """The modules that an exception passed through, with their arguments, innermost first."""
    return getattr(error, _FAILED_MODULES, [])


def release_tensors(error: BaseException) -> None:
    """Keep an exception's text and places, and free what its frames and calls hold."""
    traceback.clear_frames(error.__traceback__)
    for name in _FAILED_CALLS, _FAILED_MODULES:
        vars(error).pop(name, None)


def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "?")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "?") + ("=" if name == "__set__" else "")
    return name


class _Calls(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _INERT:
            return function(*args, **kwargs)
        with overhead:
            return self._watch(function, kinds, args, kwargs)

    def _watch(self, function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
        if not tracer.running.modules and not tracer.running.origin and elements.is_routine(function, args, kwargs):
            with compat.functions_off(), compat.dispatch_off():
                return function(*args, **kwargs)
        if answer := tracer.answers.get(function):
            with compat.functions_off():
                return answer(function, *args, **kwargs)
        running, name = tracer.running, _name_of(function)
        outer = running.origin
        call = Call(function, name, args, kwargs, outer or tracer.origin_here(name, depth=3), outer is None)
        running.origin = None if function in BACKWARDS else call.origin
        try:
            if tracer.listeners["calling"]:
                tracer.tell("calling", call)
            if type(function) is not types.FunctionType:
                result = tracer.place(call)
            else:
                result = self._enter(call, kinds) if self._can_enter(function, kinds) else tracer.place(call)
                if mend := tracer.afterwards.get(function):
                    with compat.functions_off():
                        mend(call, result)
            if tracer.listeners["called"]:
                tracer.tell("called", call, result)
        except Exception as error:
            vars(error).setdefault(_FAILED_CALLS, []).append(call)
            tracer.tell("failed", call, error)
            raise
        finally:
            running.origin = outer
        return result

    @staticmethod
    def _can_enter(function: Any, kinds: Any) -> bool:
        if function in tracer.handled:
            return False
        if function not in BACKWARDS and any(kind is not _Tensor for kind in kinds):
            return False  # a subclass has its own say
        # The `super()` call inside `Tensor.unflatten` and its like arrives here as the same function.
        return not (tracer.running.python_function is function and hasattr(_Base, function.__name__))

    def _enter(self, call: Call, kinds: Any) -> Any:
        """A mode is off inside the function that it handles: switch it on again."""
        running = tracer.running
        outer, running.python_function = running.python_function, call.function
        try:
            with self:
                return compat.redispatch(call.function, kinds, call.args, call.kwargs)
        finally:
            running.python_function = outer


class _Ops(compat.LightDispatchMode):
    supports_higher_order_operators = True

    def __torch_dispatch__(self, operator: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for kind in kinds:
            if kind.__torch_dispatch__ is not _Tensor.__torch_dispatch__:
                return NotImplemented  # let the subclass unwrap itself first
        with compat.functions_off():
            if not isinstance(operator, compat.OpOverload):
                return tracer.opaque(operator, args, kwargs)
            info = info_of(operator)
            if info.is_composite:  # arrives whole only under `inference_mode`: open it up, as autograd would
                with self:
                    return compat.run_composite(operator, args, kwargs)
            if info.is_view and args[0].is_sparse:
                info = sparse_info_of(operator)
            if info.is_view:
                for listener in tracer.listeners["viewed"]:
                    listener(info.name, args[0])
                return operator(*args, **kwargs)
            op = Op(operator, info, args, kwargs, tracer.running.origin)
            if op.origin is None and not compat.in_backward():  # `torch.Tensor(3)` and its like skip the other mode
                op.origin = tracer.origin_here(info.name)
            result = tracer.kernel(op)
            outputs = op.fresh(result)
            for tensor in op.written():
                outputs.append(tensor)
                if tensor.layout == torch.strided and not tensor.is_meta:  # `resize_` and `out=` may grow it
                    ledger.resize(facts(tensor), compat.storage_of(tensor).nbytes())
            for listener in tracer.listeners["ran"]:
                listener(op, outputs)
            for tensor in outputs:
                known = facts(tensor)
                known.origin, known.made = op.origin, known.made or op.origin
                known.filled = facts(args[0]).filled if info.name == "_to_copy" else op.origin
            return result


_MODES = _Calls(), _Ops()  # torch 2.9 frees a mode that only its stack holds, when `repr` sets the modes aside


def install() -> None:
    """For the life of the process."""
    layers.install(lambda: bool(tracer.running.modules), lambda module: tracer.tell("built", module))
    compat.around_saved_tensor_hooks(lambda push, *hooks: push(*map(_with_calls_watched, hooks)))
    hook_step = torch.optim.Optimizer.profile_hook_step  # applied to each class's `step`, as its first one is built
    patches.replace(torch.optim.Optimizer, profile_hook_step=staticmethod(lambda step: hook_step(_watched_step(step))))
    real_call = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with running_module(module, args, kwargs) as finish:
            return finish(real_call(module, *args, **kwargs))

    patches.replace(nn.Module, __call__=call)

    @patches.around(threading.Thread, "_bootstrap_inner")
    def bootstrap(real: Any, thread: threading.Thread) -> None:  # modes belong to one thread
        with _Calls(), _Ops():
            real(thread)

    for mode in _MODES:
        mode.__enter__()


def _watched_step(real: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(real)
    def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if tracer.running.optimizer is not None:
            return real(optimizer, *args, **kwargs)
        tracer.running.optimizer, completed = optimizer, False
        try:
            tracer.tell("stepping", optimizer)
            result, completed = real(optimizer, *args, **kwargs), True
            return result
        finally:
            tracer.running.optimizer = None
            tracer.tell("stepped", optimizer, completed)

    return step


class running_module:
    """Marks a module as running, for `__call__` and for a model that is entered through another method."""

    def __init__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._module, self._args, self._kwargs = module, args, kwargs

    def __enter__(self) -> Callable[[Any], Any]:
        try:
            tracer.tell("entering", self._module, self._args, self._kwargs)
        except Exception as error:  # an observer may refuse the call, as the module itself would
            self._blame(error)
            raise
        tracer.running.modules.append(self._module)
        return self._finish

    def _finish(self, output: Any) -> Any:
        tracer.tell("left", self._module, output)
        return output

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        tracer.running.modules.pop()
        if isinstance(error, Exception):
            self._blame(error)

    def _blame(self, error: Exception) -> None:
        vars(error).setdefault(_FAILED_MODULES, []).append((self._module, (*self._args, *self._kwargs.values())))


def _with_calls_watched(hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Checkpointing's hooks are called from C++, where the function mode is off."""

    def run(value: Any) -> Any:
        active = any(isinstance(mode, _Calls) for mode in compat.function_modes())
        with compat.functions_on(), contextlib.nullcontext() if active else _Calls():
            return hook(value)

    return run
