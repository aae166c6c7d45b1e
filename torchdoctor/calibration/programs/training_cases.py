"""Devices through modules, autograd, optimizers and autocast."""

import copy
import gc

import numpy
import torch
from device_cases import DEVICE, case, cpu, gpu, on, on_cpu
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint

CUDA = ("cuda",)


@case()
def results_follow_their_source():
    x = gpu(2)
    on(x.new_zeros(2), x.new(2), x.new_tensor([1]), torch.zeros_like(x), torch.tensor(x), x.detach(), x.data, x[:1])
    on(cpu(2).type_as(x), cpu(2).to(x), cpu(2).to(0), torch.as_tensor([1], device=DEVICE))
    on(functional.one_hot(x.argmax()), torch.distributions.Normal(x, 1.0).rsample())
    on(functional.scaled_dot_product_attention(*gpu(3, 1, 2, 4), is_causal=True))
    on(torch.func.vmap(torch.func.grad(lambda row: (row * torch.ones(2, device=row.device)).sum()))(gpu(3, 2)))
    on(*torch.meshgrid(x, x, indexing="ij"), x.unique(), *torch.unique_consecutive(x, return_counts=True))
    on(functional.interpolate(gpu(1, 1, 2), scale_factor=2.0, mode="area"))
    on_cpu(torch.zeros_like(x, device="cpu"), torch.tensor([gpu(), gpu()]), torch.from_numpy(numpy.ones(2)))
    assert (x.is_cuda, x.is_mps, x.is_cpu, x.get_device()) == (DEVICE == "cuda", DEVICE == "mps", False, 0)
    assert f"device='{DEVICE}:0'" in repr(x)


@case()
def moving_copies_only_when_it_must():
    x, weight, array = gpu(2), nn.Parameter(cpu(2)), numpy.ones(2, "f")
    assert x.to(DEVICE) is x and x.to(x.device) is x and x.to(DEVICE, copy=True) is not x
    moved = weight.to(DEVICE)
    assert not moved.is_leaf and type(moved) is torch.Tensor
    moved.sum().backward()
    on_cpu(weight, weight.grad)
    torch.as_tensor(array, device=DEVICE).add_(1)
    assert array[0] == 1


@case()
def modules_move_with_their_gradients():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    weight = model[0].weight
    model(cpu(3, 2)).sum().backward()
    assert model.to(DEVICE)[0].weight is weight
    on(weight.grad, *model.state_dict().values())
    on_cpu(*model.cpu().parameters(), weight.grad)
    on(nn.Linear(2, 2, device="meta").to_empty(device=DEVICE).weight, nn.LazyLinear(2).to(DEVICE)(gpu(1, 2)))


@case()
def a_tensor_keeps_its_device_when_garbage_held_its_storage():
    x = gpu(2)
    cycle = [x.untyped_storage()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    on(x)


@case()
def subclasses_keep_their_type():
    class Image(torch.Tensor): ...

    image = cpu(2).as_subclass(Image).to(DEVICE)
    assert type(image) is Image
    on(image + 1, functional.normalize(image, dim=0), image**2)


def _step(model, optimizer, device=DEVICE):
    def closure():
        optimizer.zero_grad()
        loss = model(cpu(3, 2).to(device)).square().sum()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        return loss

    optimizer.step(closure)


@case()
def every_optimizer_steps_and_reloads():
    names = ["SGD", "Adam", "RMSprop", "Adagrad", "Adadelta", "NAdam", "RAdam", "Adamax", "ASGD", "Rprop", "LBFGS"]
    for name, options in *((name, {}) for name in names), ("AdamW", {"fused": True}):
        model = nn.Linear(2, 2).to(DEVICE)
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        _step(model, optimizer)
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        _step(model, optimizer)
        if name == "Adam":
            on(optimizer.state[model.weight]["exp_avg"])
            on_cpu(optimizer.state[model.weight]["step"])


@case("mismatch")
def optimizer_state_stays_behind():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    _step(model, optimizer, "cpu")
    _step(model.to(DEVICE), optimizer)


@case()
def gradients_live_with_their_owners():
    scale, x, row = cpu(requires_grad=True), gpu(4, 3, requires_grad=True), cpu(3, requires_grad=True)
    y = x.clone()
    y[0] = row
    (y[1:3].max(0)[0].sum() * scale + y[torch.tensor([0, 0])].sum() + x.split(1)[1].sign().sum()).backward()
    (second,) = torch.autograd.grad(x[1].pow(3).sum(), x, create_graph=True)
    second.sum().backward()
    on(x.grad, second)
    on_cpu(scale.grad, row.grad)


@case(devices=CUDA)
def sparse_gradients():
    table = nn.Embedding(4, 2, sparse=True).cuda()
    table(torch.tensor([1], device=DEVICE)).sum().backward()
    on(table.weight.grad)
    torch.optim.SparseAdam(table.parameters()).step()


@case(devices=CUDA)
def sparse_products():
    links = torch.eye(3, device=DEVICE).to_sparse()
    for matrix in links, links.to_sparse_csr():
        on(matrix.t(), matrix.transpose(0, 1), matrix.detach(), matrix.values(), matrix[0], matrix.to_dense())
        on(matrix.t() @ torch.ones(3, 2, device=DEVICE))
    on(links.unsqueeze(0), links.permute(1, 0), links.t().coalesce().indices(), torch.sparse.sum(links, 0))


def _backward_through(gradient_of):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            on(gradient)
            return gradient_of(gradient)

    Double.apply(gpu(2, requires_grad=True))[0].backward()


@case()
def custom_backward():
    _backward_through(lambda gradient: gradient * torch.ones(2, device=gradient.device))


@case("mismatch")
def custom_backward_mixes_devices():
    _backward_through(lambda gradient: gradient * torch.ones(2))


@case("mismatch")
def custom_backward_returns_a_cpu_gradient():
    _backward_through(lambda gradient: torch.ones(2))


@case()
def checkpointing_and_offloading():
    layer, x = nn.Linear(2, 2).to(DEVICE), gpu(2, 2, requires_grad=True)

    def block(x):
        return functional.dropout(layer(x)) + torch.ones(2, device=x.device)

    for reentrant in True, False:
        with torch.autocast(DEVICE):
            y = checkpoint(block, x, use_reentrant=reentrant)
        y.sum().backward()
    with torch.autograd.graph.save_on_cpu(pin_memory=DEVICE == "cuda"):
        y = layer(x).exp()
    y.sum().backward()
    on(x.grad)


@case()
def inference_mode():
    with torch.inference_mode():
        x, sequence = gpu(2, 3), rnn.pack_padded_sequence(gpu(3, 2, 2), [3, 2])
        on(x.half(), x.t().reshape(-1), cpu(2).to(DEVICE), functional.linear(x, x), x[:, cpu(3) > 0])
        on(rnn.pad_packed_sequence(nn.GRU(2, 2).to(DEVICE)(sequence)[0])[0], gpu(3).expand_as(cpu(3)))
        on_cpu(cpu(3).reshape_as(gpu(3)))


@case(devices=CUDA)
def transformers_train_and_predict():
    model, x = nn.Transformer(8, 2, 1, 1, 8, batch_first=True).cuda(), gpu(3, 2, 8)
    model(x, x, tgt_mask=model.generate_square_subsequent_mask(2, device=DEVICE)).sum().backward()
    with torch.inference_mode():
        on(model.eval()(x, x, src_key_padding_mask=gpu(3, 2) > 9))


@case(devices=CUDA)
def jagged_tensors():
    rows, layer = [cpu(2, 3), cpu(1, 3)], nn.Linear(3, 2).cuda()
    made_there = torch.nested.nested_tensor([row.cuda() for row in rows], layout=torch.jagged)
    for jagged in made_there, torch.nested.nested_tensor(rows, layout=torch.jagged).cuda():
        on(jagged, jagged.offsets(), layer(jagged).values())


@case(devices=CUDA, on_hardware=False)
def flex_attention():
    from torch.nn.attention import flex_attention

    mask = flex_attention.create_block_mask(lambda b, h, query, key: query >= key, None, None, 8, 8, device="cuda")
    on(torch.compile(flex_attention.flex_attention)(*gpu(3, 1, 1, 8, 16), block_mask=mask))


@case()
def packed_sequences():
    for kind in nn.LSTM, nn.GRU, nn.RNN:
        layer = kind(2, 2, 2, bidirectional=True).to(DEVICE)
        layer.flatten_parameters()
        sequence = rnn.pack_padded_sequence(gpu(3, 2, 2), torch.tensor([2, 3]), enforce_sorted=False)
        output, lengths = rnn.pad_packed_sequence(layer(sequence)[0])
        output.sum().backward()
        on(output, layer.weight_ih_l0.grad)
        on_cpu(lengths)


@case(devices=CUDA, gpus=2)
def a_model_split_over_two_gpus():
    first, second = nn.Linear(2, 2).cuda(0), nn.Linear(2, 2).cuda(1)
    parameters = [*first.parameters(), *second.parameters()]
    second(first(gpu(2)).to("cuda:1")).sum().backward()
    nn.utils.clip_grad_norm_(parameters, 1)
    torch.optim.AdamW(parameters).step()
    on(first.weight.grad)
    with torch.cuda.device(1):
        on(second.weight.grad, cpu(2).cuda(), torch.ones(1, device="cuda"), device="cuda:1")


@case()
def autocast_makes_the_devices_own_choices():
    layer = nn.Conv1d(2, 2, 1).to(DEVICE)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast(DEVICE, dtype=dtype):
            y = layer(gpu(2, 2, 3))
            assert {y.dtype, y.relu().dtype, y.sum(dtype=dtype).dtype} == {dtype}
            widened = y.softmax(-1), y.sum(), y.exp(), functional.layer_norm(y, (3,)), y.norm(), cpu(2, 2) @ cpu(2, 2)
            assert {tensor.dtype for tensor in widened} == {torch.float32}
            with torch.autocast(DEVICE, enabled=False):
                assert layer(gpu(2, 2, 3)).dtype == torch.float32
    assert layer(gpu(2, 2, 3)).dtype == torch.float32


@case()
def float16_overflows_and_bfloat16_does_not():
    large = torch.full((1, 1), 300.0, device=DEVICE)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast(DEVICE, dtype=dtype):
            assert (large @ large).isinf().item() == (dtype == torch.float16)


@case(devices=CUDA)
def autocast_runs_recurrent_layers_in_float16():
    with torch.autocast("cuda"):
        assert nn.LSTM(3, 2).cuda()(gpu(2, 1, 3))[0].dtype == torch.float16
        assert nn.GRUCell(3, 2).cuda()(gpu(2, 3)).dtype == torch.float16


@case()
def autocast_casts_a_weight_once():
    layer, x = nn.Linear(1, 1, bias=False).to(DEVICE), torch.ones(1, device=DEVICE)
    with torch.autocast(DEVICE):
        before = layer(x).item()
        layer.weight.data += 1
        assert layer(x).item() == before
    with torch.autocast(DEVICE):
        assert layer(x).item() > before


@case()
def cpu_autocast_leaves_the_device_alone():
    with torch.autocast("cpu"):
        assert (gpu(2, 2) @ gpu(2, 2)).dtype == torch.float32
        assert (cpu(2, 2) @ cpu(2, 2)).dtype == torch.bfloat16


@case(devices=CUDA)
def the_scaler_skips_a_step_that_overflows():
    layer = nn.Linear(2, 2).cuda()
    optimizer, scaler = (
        torch.optim.AdamW(layer.parameters()),
        torch.amp.GradScaler(init_scale=2.0**20, backoff_factor=2**-16),
    )
    changed = []
    for _ in range(2):
        before = layer.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = layer(gpu(4, 2)).sum()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        changed.append(not torch.equal(before, layer.weight))
    assert changed == [False, True] and scaler.get_scale() == 16 and layer.weight.grad.dtype == torch.float32
