"""The rest of what scripts call: torch.cuda and its kin, defaults, checkpoints, loaders and compilers."""

import copy
import gc
import io
import os
import pickle
import threading
from unittest import mock

import numpy
import torch
from device_cases import DEVICE, case, cpu, gpu, on, on_cpu
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CUDA, MPS = ("cuda",), ("mps",)
MIB = 2**20


@case()
def the_accelerator_is_this_device():
    assert torch.accelerator.is_available() and torch.accelerator.current_accelerator().type == DEVICE
    assert torch.get_device_module() is getattr(torch, DEVICE)
    assert (torch.cuda.is_available(), torch.backends.mps.is_available()) == (DEVICE == "cuda", DEVICE == "mps")
    torch.accelerator.synchronize()


@case(devices=CUDA)
def memory_figures_follow_the_tensors():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    small, large = gpu(1), gpu(MIB // 8)
    assert torch.cuda.memory_allocated() - before == 512 + MIB // 2
    on_host = large.cpu()
    del large
    assert torch.cuda.memory_allocated() - before == 512
    assert torch.cuda.max_memory_allocated() - before == 512 + on_host.nbytes
    assert torch.cuda.memory_stats()["allocated_bytes.all.current"] == torch.accelerator.memory_allocated(small.device)
    free, total = torch.cuda.mem_get_info()
    assert torch.cuda.memory_allocated() <= torch.cuda.memory_reserved() <= total - free
    assert total == torch.cuda.get_device_properties(0).total_memory
    assert "memory" in torch.cuda.memory_summary()
    torch.cuda.empty_cache()


@case(devices=MPS)
def memory_figures_on_mps():
    gc.collect()
    before = torch.mps.current_allocated_memory()
    held = gpu(MIB)
    assert torch.mps.current_allocated_memory() - before == held.nbytes <= torch.mps.driver_allocated_memory()
    assert torch.mps.recommended_max_memory() > held.nbytes
    torch.mps.empty_cache()


@case(devices=CUDA)
def streams_and_events():
    side, start, end = torch.cuda.Stream(), torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side), torch.cuda.nvtx.range("copy"):
        x = cpu(2).pin_memory().cuda(non_blocking=True)
    torch.cuda.current_stream().wait_event(side.record_event())
    x.record_stream(torch.cuda.current_stream())
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0 and end.query() and side.device == x.device
    with torch.Stream(device="cuda") as stream:
        torch.Event(device="cuda").record(stream)


@case(devices=CUDA, on_hardware=False)
def the_profiler_times_the_cpu():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        gpu(2).relu()
    assert "aten::relu" in profile.key_averages().table(sort_by="cuda_time_total")


@case(devices=CUDA)
def properties_agree_with_each_other():
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    assert torch.cuda.get_device_name("cuda:0") == properties.name
    assert torch.cuda.get_device_capability() == (properties.major, properties.minor)
    assert torch.cuda.is_bf16_supported(including_emulation=False) == (properties.major >= 8)
    assert torch.cuda.device_count() >= 1 and torch.cuda.is_initialized()


@case()
def seeds_and_random_states_repeat_draws():
    module = getattr(torch, DEVICE)
    torch.manual_seed(3)
    module.manual_seed(3)
    state, first = module.get_rng_state(), gpu(4)
    module.set_rng_state(state)
    with torch.random.fork_rng([0], device_type=DEVICE):
        assert torch.equal(gpu(4), first)
    assert torch.equal(gpu(4), first)
    generator = torch.Generator(DEVICE).manual_seed(1)
    assert generator.device.type == DEVICE and isinstance(generator, torch.Generator)
    assert copy.deepcopy(generator).device.type == DEVICE


@case(devices=CUDA)
def the_states_of_all_gpus():
    states = torch.cuda.get_rng_state_all()
    assert len(states) == torch.cuda.device_count()
    torch.cuda.set_rng_state_all(states)


@case()
def default_devices():
    with torch.device(DEVICE):
        on(torch.ones(2), nn.Linear(2, 2).weight, torch.tensor([1]), torch.as_tensor([1]))
    torch.set_default_device(DEVICE)
    try:
        on(torch.ones(2), torch.arange(2))
        on_cpu(torch.ones(2, device="cpu"), torch.from_numpy(numpy.ones(2)))
        assert torch.get_default_device().type == DEVICE
    finally:
        torch.set_default_device(None)
    on_cpu(torch.ones(2))


@case(devices=CUDA)
def tensor_types():
    x = torch.cuda.FloatTensor(2, 2).fill_(0)
    on(x, cpu(2).type(torch.cuda.FloatTensor), cpu(2).type("torch.cuda.LongTensor"), torch.cuda.LongTensor([1]))
    on_cpu(x.type(torch.FloatTensor), torch.FloatTensor(2), torch.Tensor([1, 2]), torch.LongTensor([1]))
    assert x.type() == "torch.cuda.FloatTensor" and isinstance(x, torch.cuda.FloatTensor)
    assert not isinstance(x, torch.FloatTensor) and isinstance(x.cpu(), torch.FloatTensor)
    assert x.untyped_storage().device == x.storage().device == x.device


@case(devices=CUDA)
def default_tensor_type():
    torch.set_default_tensor_type(torch.cuda.FloatTensor)
    try:
        on(torch.ones(2), torch.Tensor(2), torch.Tensor([1, 2]), torch.tensor([1]), nn.Linear(2, 2)(torch.ones(2)))
        on(torch.Tensor(numpy.ones(2)), torch.Tensor(numpy.ones(2, "f4")))
        on_cpu(torch.FloatTensor(2), torch.LongTensor([1]), torch.from_numpy(numpy.ones(2)))
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    on_cpu(torch.ones(2), torch.Tensor(2))


@case(devices=CUDA)
def pinned_memory():
    assert cpu(2).pin_memory().is_pinned() and torch.ones(2, pin_memory=True).is_pinned() and not cpu(2).is_pinned()
    for workers in 0, 1:
        for (batch,) in DataLoader(TensorDataset(cpu(4, 2)), 2, shuffle=True, num_workers=workers, pin_memory=True):
            assert batch.is_pinned()
            on(batch.cuda(non_blocking=True))


@case()
def copies_and_checkpoints():
    model, file, first = nn.BatchNorm1d(2).to(DEVICE), io.BytesIO(), f"{DEVICE}:0"
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        on(twin.weight, twin.running_mean)
    torch.save({**model.state_dict(), "host": cpu(2)}, file)
    for location, weight, host in [
        (None, first, "cpu"),
        ("cpu", "cpu", "cpu"),
        (DEVICE, first, first),
        (torch.device(first), first, first),
        ({first: "cpu"}, "cpu", "cpu"),
        (lambda storage, _: storage, "cpu", "cpu"),
        *([(lambda storage, _: storage.cuda(0), first, first)] if DEVICE == "cuda" else []),
    ]:
        file.seek(0)
        state = torch.load(file, map_location=location)
        on(state["weight"], device=weight)
        on(state.pop("host"), device=host)
        model.load_state_dict(state)
        on(model.weight)


def _read_all(data, **options):
    return list(DataLoader(data, 2, num_workers=1, **options))


@case("unsupported", devices=CUDA)
def a_forked_worker_cannot_use_cuda_tensors():
    _read_all(TensorDataset(gpu(2, 2)), multiprocessing_context="fork", timeout=60)


@case()
def threads_see_the_device():
    results = []
    thread = threading.Thread(target=lambda: results.append(gpu(2) + cpu(2).to(DEVICE)))
    thread.start()
    thread.join()
    on(results[0])


@case(devices=CUDA)
def data_parallel_moves_its_inputs():
    output = nn.DataParallel(nn.Linear(2, 2), device_ids=[0])(cpu(4, 2))
    on(output)
    output.sum().backward()


@case("mismatch", devices=CUDA, gpus=2)
def data_parallel_wants_the_module_on_its_first_device():
    nn.DataParallel(nn.Linear(2, 2), device_ids=[0, 1])(gpu(4, 2))


def _adds_on_device(x):
    return x + torch.ones(2, device=x.device)


def _adds_on_cpu(x):
    return x + torch.ones(2)


@case(on_hardware=False)
def compiled_code_runs():
    on(torch.jit.script(_adds_on_device)(gpu(2)), torch.compile(_adds_on_device)(gpu(2)))
    on(torch.compile(mode="max-autotune")(_adds_on_device)(gpu(2)), torch.jit.trace(_adds_on_device, gpu(2))(gpu(2)))


@case(devices=CUDA, on_hardware=False)
def a_compiled_module_keeps_its_wrapper():
    layer = nn.Linear(2, 2).to(DEVICE)
    compiled = torch.compile(layer, fullgraph=True)
    compiled(gpu(2)).sum().backward()
    on(layer.weight.grad)
    assert compiled._orig_mod is layer and "_orig_mod.weight" in compiled.state_dict()


@case("mismatch")
def scripted_code_is_still_judged():
    torch.jit.script(_adds_on_cpu)(gpu(2))


@case("mismatch", on_hardware=False)
def compiled_code_is_still_judged():
    torch.compile(_adds_on_cpu)(gpu(2))


@case()
def a_scripted_module_is_saved_and_loaded():
    layer, file, x = nn.Linear(2, 2).to(DEVICE).eval(), io.BytesIO(), gpu(2)
    torch.jit.save(torch.jit.script(layer), file)
    file.seek(0)
    assert torch.equal(torch.jit.load(file)(x), layer(x))
    assert callable(torch.jit.trace(layer, x).save)


@case("gap", devices=CUDA, on_hardware=False)
def a_cuda_graph_is_captured_but_not_replayed():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        on(gpu(2) * 2)
    graph.replay()


@case("gap", devices=CUDA, on_hardware=False)
def an_operator_with_only_a_cuda_kernel():
    library = torch.library.Library("device_cases", "DEF")
    library.define("fused(Tensor x) -> Tensor")
    library.impl("fused", torch.relu, "CUDA")
    torch.ops.device_cases.fused(gpu(2))


@case(devices=CUDA)
def a_librarys_operator_has_its_own_autocast():
    library = torch.library.Library("device_cases_amp", "DEF")
    library.define("gram(Tensor x) -> Tensor")
    library.impl("gram", lambda x: x @ x.T, "CompositeExplicitAutograd")
    torch.library.register_autocast("device_cases_amp::gram", "cuda", torch.float32, lib=library)
    with torch.autocast("cuda"):
        assert torch.ops.device_cases_amp.gram(gpu(2, 2).half()).dtype == torch.float32


@case(devices=MPS, on_hardware=False)
def the_fallback_serves_missing_operators():
    with mock.patch.dict(os.environ, PYTORCH_ENABLE_MPS_FALLBACK="1"):
        on(*torch.linalg.eig(gpu(2, 2)))


@case("missing-kernel", devices=MPS, on_hardware=False)
def the_fallback_does_not_lift_limits_on_sizes():
    with mock.patch.dict(os.environ, PYTORCH_ENABLE_MPS_FALLBACK="1"):
        nn.functional.adaptive_avg_pool2d(gpu(1, 1, 7, 7), 3)
