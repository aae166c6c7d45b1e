"""Every private torch API that the worker uses. Tested on torch 2.9.1, 2.13.0 and 2.14.1.

One that a version lacks fails in this file when it is used, so that the probe which needs it is skipped by name.
"""

import collections
import contextlib
import copy
import ctypes
import functools
import importlib
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils._device
import torch.utils._python_dispatch
import torch.utils._pytree

from torchdoctor.worker import patches, unchecked

_C, _Tensor = torch._C, torch.Tensor


def _optional(path: str) -> Any:
    """For what only some probes need."""

    def missing(*args: Any, **kwargs: Any) -> Any:
        raise AttributeError(path, name=f"torch.{path}")

    return functools.reduce(lambda owner, name: getattr(owner, name, missing), path.split("."), torch)


TensorBase = _C.TensorBase
StorageBase = _C.StorageBase
OpOverload = torch._ops.OpOverload
DispatchKey = _C.DispatchKey
DispatchKeySet = _C.DispatchKeySet

functions_off = _C.DisableTorchFunction
functions_on = _C._EnableTorchFunction
dispatch_off = _C._DisableTorchDispatch
autocast_off = _C._DisableAutocast
set_grad_enabled = _C._set_grad_enabled
function_modes = torch.overrides._get_current_function_mode_stack
no_torch_function = _C._disabled_torch_function_impl
key_excluded = _optional("_C._ExcludeDispatchKeyGuard")
include_key = _optional("_C._dispatch_tls_set_dispatch_key_included")
kernels_registered_for = _optional("_C._dispatch_get_registrations_for_dispatch_key")
wrapper_tensor = _optional("Tensor._make_wrapper_subclass")
get_kernel = _optional("library.get_kernel")
reduce_for_process = _optional("multiprocessing.reductions.reduce_tensor")
storage_device = StorageBase.device.__get__

running_node = _optional("_C._current_autograd_node")
next_node_number = _optional("_C._autograd._get_sequence_nr")
tree_map = torch.utils._pytree.tree_map

parse_to = _C._nn._parse_to
pad_packed = _optional("_pad_packed_sequence")
device_constructors = _optional("utils._device._device_constructors")

RNNBase = torch.nn.modules.rnn.RNNBase
RNNCellBase = torch.nn.modules.rnn.RNNCellBase
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
Dropout = torch.nn.modules.dropout._DropoutNd
Convolution = torch.nn.modules.conv._ConvNd
DistributedDataParallel = torch.nn.parallel.DistributedDataParallel
STARTS_CUDA = "_lazy_init"  # in `torch.cuda`, where C++ looks it up too
LoaderIterator = torch.utils.data.dataloader._BaseDataLoaderIter
_schedules = torch.optim.lr_scheduler
# The last three do not call the first one's constructor.
SCHEDULERS = _schedules.LRScheduler, _schedules.SequentialLR, _schedules.ChainedScheduler, _schedules.ReduceLROnPlateau
MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_NO_FORWARD = torch.nn.Module.forward
_PLAIN = {_Tensor, torch.nn.Parameter}


class LightDispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operator imports dynamo


# In 2.9, if only garbage names a storage, the collector wipes its attributes, though a tensor still holds it.
COLLECTOR_WIPES_STORAGES = torch.__version__ < "2.13"
hide_from_collector = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


def _overridable(real: Any) -> Any:
    @functools.wraps(real)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        roots = tuple(tensors) if isinstance(tensors, list | tuple) else (tensors,)
        if torch.overrides.has_torch_function(roots):
            named = dict(
                zip(("grad_tensors", "retain_graph", "create_graph", "grad_variables", "inputs"), args, strict=False)
            )
            return torch.overrides.handle_torch_function(backward, roots, tensors, **named, **kwargs)
        return real(tensors, *args, **kwargs)

    return backward


# In 2.9 no mode sees this function. It is replaced before any of our modules takes a reference to it.
if "has_torch_function" not in torch.autograd.backward.__code__.co_names:
    patches.replace(torch.autograd, backward=_overridable(torch.autograd.backward))


def has_forward(module_class: type) -> bool:
    return getattr(module_class, "forward", _NO_FORWARD) is not _NO_FORWARD


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def in_functorch() -> bool:
    return _C._functorch.peek_interpreter_stack() is not None


def in_custom_function() -> bool:
    """`Function.apply` is the one common place where forward-mode differentiation is switched off."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def version(tensor: torch.Tensor) -> int:
    return int(tensor._version)


def dispatch_as_now() -> Callable[[], Any]:
    """Gives contexts in which modes and autocast are as they are now, whatever has switched them off since."""
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    return lambda: _C._ForceDispatchKeyGuard(*keys)


def inner_schedulers(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


def playable(scheduler: Any, optimizer: Any = None) -> Any:
    """A copy that can be stepped, with an optimizer that has nothing but its settings."""
    groups = [
        {key: float(v) if torch.is_tensor(v) else v for key, v in g.items() if key != "params"}
        for g in scheduler.optimizer.param_groups
    ]
    optimizer = optimizer or types.SimpleNamespace(param_groups=groups, step=None, _opt_called=True)
    twin = object.__new__(type(scheduler))
    shared = {id(scheduler.optimizer): optimizer} | {
        id(inner): playable(inner, optimizer) for inner in inner_schedulers(scheduler)
    }
    vars(twin).update(copy.deepcopy({name: v for name, v in vars(scheduler).items() if name != "step"}, shared))
    return twin


def has_unscaled(scaler: Any) -> bool:
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())


def is_view(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_view())


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def saved_tensor_names(node: Any) -> list[str]:
    return [name for name in dir(node) if name.startswith("_saved_")]


def default_device() -> torch.device | None:
    """`set_default_device` installs its mode below ours, so its effect must be looked up."""
    return torch.utils._device.CURRENT_DEVICE


def schema(operator: Any) -> Any:
    return operator._schema


def is_composite(operator: Any) -> bool:
    name, has_kernel = operator.name(), _C._dispatch_has_kernel_for_dispatch_key
    return bool(
        _C._dispatch_has_kernel(name) and has_kernel(name, "CompositeImplicitAutograd") and not has_kernel(name, "CPU")
    )


def run_composite(operator: Any, args: Any, kwargs: Any) -> Any:
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def storage_of(tensor: torch.Tensor) -> Any:
    """The object that stands for a tensor's memory. Call it with torch functions off."""
    if type(tensor) not in _PLAIN and (inner := wrapped_tensors(tensor)):
        return storage_of(inner[0])
    try:
        return TensorBase.untyped_storage(tensor)
    except (NotImplementedError, RuntimeError):
        if _C._functorch.is_functorch_wrapped_tensor(tensor):
            return storage_of(_C._functorch.get_unwrapped(tensor))
        if tensor.layout == torch.strided or tensor.is_mkldnn:
            return tensor
        with dispatch_off():
            return storage_of(tensor._values() if tensor.is_sparse else tensor.detach().values())


def wrapped_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """What a subclass such as a jagged or distributed tensor really holds: its values first."""
    if not hasattr(type(tensor), "__tensor_flatten__"):
        return []
    return [inner for name in tensor.__tensor_flatten__()[0] if isinstance(inner := getattr(tensor, name), _Tensor)]


def sparse_indices(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    with dispatch_off():
        if tensor.is_sparse:
            return (tensor.detach()._indices(),)
        if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            return tensor.detach().crow_indices(), tensor.detach().col_indices()
        if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
            return tensor.detach().ccol_indices(), tensor.detach().row_indices()
    return ()


def swap_data(storage: Any, other: Any) -> None:
    """Exchange two storages' memory and sizes, and leave each the object that it was."""
    if hasattr(storage, "_swap_data_ptr_"):
        storage._swap_data_ptr_(other)
        return
    # Older versions lack the method. In their `StorageImpl`, the pointer, its deleter and owner, the device and the
    # size are five words that follow the reference counts. That is checked before anything is written.
    ours, theirs = ((ctypes.c_uint64 * 5).from_address(each._cdata + 16) for each in (storage, other))
    for words, each in (ours, storage), (theirs, other):
        if (words[0], words[4]) != (each.data_ptr(), each.nbytes()):
            raise AttributeError("_swap_data_ptr_", name="torch.UntypedStorage._swap_data_ptr_")
    for index in range(len(ours)):
        ours[index], theirs[index] = theirs[index], ours[index]


attention_by_parts = torch._scaled_dot_product_attention_math
_composites: list[Any] = []  # a registration lasts as long as its library


def override_composite(name: str, kernel: Callable[..., Any]) -> None:
    """`kernel` is given the operator's usual implementation, then its arguments."""
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    usual = functools.partial(get_kernel(operator, DispatchKey.CPU).call_boxed, DispatchKeySet(DispatchKey.CPU))
    _composites.append(library := torch.library.Library("aten", "IMPL"))
    library.impl(operator, functools.partial(kernel, usual), "CompositeImplicitAutograd", allow_override=True)


def join_fake_group(ranks: int) -> None:
    """As rank 0. Collectives return at once, and leave their outputs as they are."""
    from torch.distributed.tensor._sharding_prop import ShardingPropagator
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if not _C._dispatch_has_kernel_for_dispatch_key("c10d::_reduce_scatter_base_", "Meta"):
        importlib.import_module("torch.distributed._tools.fake_collectives")  # where 2.9 keeps those kernels

    @patches.around(ShardingPropagator, "_propagate_tensor_meta_non_cached")
    def unseen(real: Any, *args: Any) -> Any:
        with functions_off(), modes_removed():  # DTensor finds shapes by running operators on full-size fake tensors
            return real(*args)

    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def generator_key(generator: torch.Generator) -> int:
    return int(generator._cdata)


def redispatch(function: Any, kinds: Any, args: Any, kwargs: Any) -> Any:
    """Run a torch function that is written in Python, without its first hop back into the function mode."""
    if hasattr(torch.overrides, "redispatch_function"):
        return torch.overrides.redispatch_function(function, kinds, args, kwargs)
    return unchecked.without_override_check(function)(*args, **kwargs)


@contextlib.contextmanager
def modes_removed() -> Iterator[None]:
    """torch's own function for this imports sympy."""
    modes = [_C._pop_torch_dispatch_stack(None) for _ in range(_C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(modes):
            _C._push_on_torch_dispatch_stack(mode)


around_saved_tensor_hooks = patches.around(_C._autograd, "_push_saved_tensors_default_hooks")
around_foreach_grouping = patches.around(_C, "_group_tensors_by_device_and_dtype")
around_initial_gradients = patches.around(torch.autograd, "_make_grads")


def pytree_node(value: Any) -> Any:
    """How torch takes this container apart and puts it together, if it knows the type. Libraries add their own."""
    is_named = issubclass(type(value), tuple) and hasattr(value, "_fields")
    return torch.utils._pytree.SUPPORTED_NODES.get(collections.namedtuple if is_named else type(value))


def has_python_kernel(qualified: str, key: str) -> bool:
    return f"{qualified.replace('::', '/')}/{key}" in torch.library._impls


def replace_library_cast(cast: Callable[..., Any]) -> None:
    """The function with which `torch.library.register_autocast` casts an operator's arguments."""
    for module in torch.library, torch._library.custom_ops:
        patches.replace(module, _cast=cast)


def untyped(storage: Any) -> Any:
    return getattr(storage, "_untyped_storage", storage)


def raw_function_apply() -> Any:
    """Python in torch 2.13 and C in 2.14; either way a descriptor."""
    return inspect.getattr_static(torch.autograd.Function, "apply")


def refuse_cudnn() -> None:
    """Makes `flatten_parameters`, which would call into cuDNN, do nothing."""
    for module in torch.backends.cudnn.m, torch.backends.cudnn:
        patches.replace(module, is_acceptable=lambda tensor: False)


def replace_compiled_forward(forward: Any) -> None:
    from torch._dynamo import OptimizedModule

    patches.replace(OptimizedModule, _initialize=lambda wrapper: None, forward=forward)


def original_of(compiled: torch.nn.Module) -> torch.nn.Module:
    return compiled._orig_mod


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Inside `torch.compile` and the data-parallel wrappers."""
    while isinstance(model, torch.nn.DataParallel | DistributedDataParallel) or "_orig_mod" in model._modules:
        model = next(model.children())
    return model


def stop_reducing(model: torch.nn.Module) -> None:
    """Or a backward through DDP's parameters would start a collective."""
    for module in model.modules():
        if isinstance(module, DistributedDataParallel):
            module._remove_autograd_hooks()


def disable_torchscript() -> None:
    torch.jit._state.disable()


def native_functions_file() -> str:
    return os.path.join(os.path.dirname(torch.__path__[0]), "torchgen/packaged/ATen/native/native_functions.yaml")


def keep_dynamo_out() -> None:
    """Optimizers and checkpointing import dynamo, as slow as torch itself, only to tell it to stay away."""

    def plain_step(step: Any) -> Any:
        @functools.wraps(step)
        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            with torch.set_grad_enabled(self.defaults["differentiable"]):
                return step(self, *args, **kwargs)

        return run

    def unless_loaded(function: Any, name: str, default: Any) -> Any:
        return getattr(function, name, default if "torch._dynamo" in sys.modules else function)

    import torch.utils.checkpoint

    # So do hundreds of meta kernels, which nothing lists. Their wrapper asks `getattr` whether that has been done.
    patches.replace(torch._compile, getattr=unless_loaded)
    owners = [value for value in vars(torch.optim).values() if isinstance(value, type)]
    for owner in (*owners, torch.utils.checkpoint):
        for name, method in list(vars(owner).items()):
            wrapper = getattr(getattr(method, "__code__", None), "co_name", None)
            if wrapper == "_use_grad":
                patches.replace(owner, **{name: plain_step(method.__wrapped__)})
            elif wrapper == "inner":
                with contextlib.suppress(AttributeError):
                    patches.replace(method.__wrapped__, __dynamo_disable=method.__wrapped__)
