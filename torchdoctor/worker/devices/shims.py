"""`torch.cuda`, `torch.mps` and `torch.accelerator`, answering for the machine that the job is on."""

import collections
import contextlib
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from torchdoctor.records.units import MIB, format_size
from torchdoctor.worker import compat, patches
from torchdoctor.worker.devices import limits
from torchdoctor.worker.devices.machine import HOST, Usage, machine

_SEGMENT = 2 * MIB
_MOST_GPUS = 16


def install() -> None:
    kind, simulated = machine.kind, machine.simulated
    if simulated or kind != "cuda":
        _shim_cuda(available=kind == "cuda" or machine.stands_in)
    if simulated or kind != "mps":
        _shim_mps(available=kind == "mps" or machine.stands_in)
    if simulated or kind == HOST:
        _shim_accelerator()


def _constant(value: Any) -> Callable[..., Any]:
    def answer(*args: Any, **kwargs: Any) -> Any:
        return value

    return answer


def _ignored(names: str) -> dict[str, Any]:
    return {name: _constant(None) for name in names.split()}


def _is_class(package: Any, name: str) -> bool:
    return isinstance(getattr(package, name, None), type)


def _named(name: str, answer: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo, which libraries import, wants each name to be a function of its own, and looks inside some."""

    def function(*args: Any, **kwargs: Any) -> Any:
        return answer(*args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__wrapped__ = lambda: answer()  # type: ignore[attr-defined]
    return function


def _replace(package: Any, **replacements: Any) -> None:
    """In its submodules too, where torch's own code looks. What this version of torch lacks stays missing."""
    inner = [getattr(package, name) for name in ("memory", "random", "graphs") if hasattr(package, name)]
    for name, given in replacements.items():
        replacement = given if _is_class(package, name) else _named(name, given)
        for module in package, *inner:
            if hasattr(module, name):
                patches.replace(module, **{name: replacement})


class _Event:
    """On the CPU, everything has always already happened."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time = time.perf_counter()

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event._time - self._time) * 1000

    query = _constant(True)
    synchronize = wait = _constant(None)


class _Stream:
    cuda_stream = stream_id = priority = 0

    def __init__(self, device: Any = None, *args: Any, **kwargs: Any) -> None:
        self.device_index = _index(device)
        self.device = torch.device(HOST) if machine.kind == HOST else torch.device(machine.kind, self.device_index)

    def record_event(self, event: Any = None) -> Any:
        event = event or _Event()
        event.record()
        return event

    def __enter__(self) -> "_Stream":
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Stream) and other.device == self.device

    def __hash__(self) -> int:
        return hash(self.device)

    query, is_capturing = _constant(True), _constant(False)
    __exit__ = synchronize = wait_event = wait_stream = _constant(None)


class _Graph:
    """What is captured runs eagerly, once."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def replay(self) -> None:
        limits.stop("replaying a CUDA graph")

    capture_begin = capture_end = instantiate = reset = pool = register_generator_state = _constant(None)


class _Nothing(contextlib.nullcontext):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


def _index(device: Any) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return machine.thread.index if index is None or index < 0 else index


def _set_device(device: Any) -> None:
    machine.thread.index = _index(device)


class _CurrentDevice:
    def __init__(self, device: Any) -> None:
        self._device = device.device if isinstance(device, torch.Tensor) else device

    def __enter__(self) -> None:
        self._outer = machine.thread.index
        _set_device(self._device)

    def __exit__(self, *_: object) -> None:
        machine.thread.index = self._outer


def _usage(device: Any = None) -> Usage:
    return machine.usage[f"{machine.kind}:{0 if machine.retarget else _index(device)}"]


def _segments(size: int) -> int:
    return -(-size // _SEGMENT) * _SEGMENT


def _reserved(device: Any = None) -> int:
    return _segments(_usage(device).cached)


def _peak_reserved(device: Any = None) -> int:
    return max(_reserved(device), _segments(_usage(device).peak))


def _reset_peak(device: Any = None) -> None:
    _usage(device).peak = _usage(device).now


def _empty_cache() -> None:
    for usage in machine.usage.values():
        usage.cached = usage.now


def _statistics(device: Any = None) -> dict[str, int]:
    """Every other counter reads as zero."""
    usage, statistics = _usage(device), collections.defaultdict[str, int](int)
    for name in "allocated_bytes", "active_bytes", "requested_bytes":
        statistics |= {f"{name}.all.current": usage.now, f"{name}.all.peak": usage.peak}
    statistics |= {"reserved_bytes.all.current": _reserved(device), "reserved_bytes.all.peak": _peak_reserved(device)}
    return statistics


def _summary(device: Any = None, abbreviated: bool = False) -> str:
    usage = _usage(device)
    return f"Simulated CUDA memory: {format_size(usage.now)} allocated, {format_size(usage.peak)} at the peak\n"


def _free_and_total(device: Any = None) -> tuple[int, int]:
    return max(machine.memory - _reserved(device), 0), machine.memory


def _set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.shape == torch.get_rng_state().shape:  # a real GPU's state, from a checkpoint, means nothing here
        torch.set_rng_state(new_state)


def _common(available: bool) -> dict[str, Any]:
    """Pretend devices draw from the CPU's generator, which `torch.manual_seed` seeds."""
    return {
        **_ignored("synchronize set_stream manual_seed manual_seed_all seed seed_all set_per_process_memory_fraction"),
        **_ignored("reset_accumulated_memory_stats empty_host_cache"),
        **dict.fromkeys(("reset_peak_memory_stats", "reset_max_memory_allocated"), _reset_peak),
        **dict.fromkeys(("Stream", "current_stream", "default_stream"), _Stream),
        "Event": _Event,
        "is_available": _constant(available),
        "device_count": lambda: machine.device_count() if available else 0,
        "initial_seed": lambda: torch.initial_seed(),
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": _set_rng_state,
        "empty_cache": _empty_cache,
        "memory_stats": _statistics,
        "memory_allocated": lambda device=None: _usage(device).now,
        "max_memory_allocated": lambda device=None: _usage(device).peak,
        "memory_reserved": _reserved,
        "max_memory_reserved": _peak_reserved,
    }


def _properties(device: Any = None) -> Any:
    """Apart from the card's name, memory and generation, an A100's."""
    return types.SimpleNamespace(
        name=machine.name, total_memory=machine.memory, major=machine.capability[0], minor=machine.capability[1],
        gcnArchName=machine.name, uuid="00000000-0000-0000-0000-000000000000", is_integrated=0, is_multi_gpu_board=0,
        multi_processor_count=108, max_threads_per_multi_processor=2048, max_threads_per_block=1024, warp_size=32,
        regs_per_multiprocessor=65536, shared_memory_per_block=49152, shared_memory_per_block_optin=166912,
        shared_memory_per_multiprocessor=167936, L2_cache_size=40 * MIB, clock_rate=1410000,
        memory_clock_rate=1215000, memory_bus_width=5120, pci_bus_id=0, pci_device_id=0, pci_domain_id=0,
    )  # fmt: skip


def _shim_cuda(available: bool) -> None:
    _replace(
        torch.cuda,
        **_common(available),
        **_ignored("init ipc_collect set_sync_debug_mode reset_max_memory_cached graph_pool_handle"),
        **_ignored("_record_memory_history _dump_snapshot _set_allocator_settings"),
        **dict.fromkeys(("stream", "graph", "StreamContext"), _Nothing),
        **dict.fromkeys(("device", "device_of"), _CurrentDevice),
        **{name: _constant(0) for name in ("utilization", "memory_usage", "temperature", "power_draw", "clock_rate")},
        current_device=lambda: machine.thread.index,
        set_device=_set_device,
        is_initialized=lambda: machine.initialised_in is not None,
        is_bf16_supported=lambda including_emulation=True: including_emulation or machine.capability >= (8, 0),
        is_tf32_supported=lambda: machine.capability >= (8, 0),
        is_current_stream_capturing=_constant(False),
        can_device_access_peer=_constant(True),
        get_arch_list=lambda: ["sm_{}{}".format(*machine.capability)],
        get_device_name=lambda device=None: machine.name,
        get_device_capability=lambda device=None: machine.capability,
        get_device_properties=_properties,
        get_allocator_backend=_constant("native"),
        mem_get_info=_free_and_total,
        device_memory_used=_reserved,
        list_gpu_processes=_constant("no processes are running"),
        get_per_process_memory_fraction=_constant(1.0),
        memory_summary=_summary,
        memory_snapshot=lambda *args, **kwargs: [],
        CUDAGraph=_Graph,
        make_graphed_callables=lambda *args, **kwargs: limits.stop("replaying a CUDA graph"),
    )
    _replace(torch.cuda.nvtx, **_ignored("range_push range_pop range_start range_end mark"))
    _replace(torch.cuda.profiler, **_ignored("start stop"))
    patches.replace(torch.cuda, default_generators=(torch.default_generator,) * _MOST_GPUS)
    patches.replace(torch.Tensor, record_stream=_constant(None))
    compat.refuse_cudnn()

    @patches.around(torch.autograd.profiler.profile, "__init__")
    def on_the_cpu(real: Any, *args: Any, use_cuda: bool = False, use_device: Any = None, **kwargs: Any) -> None:
        real(*args, **kwargs | {"use_cpu": True})  # it would ask the driver to time every operator


def _shim_mps(available: bool) -> None:
    questions = ("is_available", "is_built", "is_macos_or_newer", "is_macos13_or_newer")
    _replace(torch.backends.mps, **dict.fromkeys(questions, _constant(available)), get_name=lambda: machine.name)
    _replace(
        torch.mps,
        **_common(available),
        current_allocated_memory=lambda: _usage().now,
        driver_allocated_memory=_reserved,
        recommended_max_memory=lambda: machine.memory,
        compile_shader=lambda source: limits.stop("a Metal shader"),
    )
    _replace(torch.mps.profiler, **_ignored("start stop"))


def _shim_accelerator() -> None:
    _replace(
        torch.accelerator,
        **_common(machine.simulated),
        **dict.fromkeys(("current_device_index", "current_device_idx"), lambda: machine.thread.index),
        **dict.fromkeys(("set_device_index", "set_device_idx"), _set_device),
        current_accelerator=_constant(torch.device(machine.kind) if machine.simulated else None),
        device_index=_CurrentDevice,
        get_memory_info=_free_and_total,
        Graph=_Graph,
    )
    patches.around(torch, "get_device_module")(lambda real, device=None: real(device or machine.kind))
    if machine.simulated:
        patches.replace(torch, Stream=_Stream, Event=_Event)
