"""Each rule of the table in docs/devices.md, with expressions that it accepts and expressions that it refuses."""

import functools

import device_cases
import numpy
import torch
from device_cases import BOTH, DEVICE, Case, cpu, gpu
from torch import nn
from torch.nn import attention
from torch.nn.utils import rnn

RULES = {}
CUDA, MPS = ("cuda",), ("mps",)


def rule(name, accepts, refuses, fault="mismatch", devices=BOTH, gpus=1):
    RULES[name] = accepts, refuses
    for expressions, expected in (accepts, None), (refuses, fault):
        for text in expressions:
            run = functools.partial(eval, compile(text, __file__, "eval"), NAMES)
            device_cases.add(Case(f"{name}: {text}", run, text, dict.fromkeys(devices, expected), gpus))


def put(tensor, index, value):
    tensor[index] = value
    return tensor


def ids(*values, device="cpu"):
    return torch.tensor(values, device=device)


def second(*shape):
    return torch.randn(shape, device="cuda:1")


def packed(sizes_on="cpu"):
    return tuple.__new__(rnn.PackedSequence, (gpu(3, 2), ids(2, 1, device=sizes_on), None, None))


def gru_with_sizes_on(device):
    weights = list(nn.GRU(2, 2).to(DEVICE).parameters())
    return torch.gru(*packed(device)[:2], gpu(1, 2, 2), weights, True, 1, 0.0, False, False)


def after_dropout(layer, inplace):
    output = layer.to(DEVICE)(rnn.pack_padded_sequence(gpu(3, 2, 2), [3, 2]))[0].data
    nn.functional.dropout(output, inplace=inplace).sum().backward()


def under_autocast(function, *args, dtype=torch.float16):
    with torch.autocast(DEVICE, dtype=dtype):
        return function(*args)


def attend_with(backend, dtype):
    with attention.sdpa_kernel(getattr(attention.SDPBackend, backend)):
        return nn.functional.scaled_dot_product_attention(*gpu(3, 1, 2, 8, 16, dtype=dtype), dropout_p=0.1)


def ctc(device):
    scores = gpu(5, 1, 3, requires_grad=True).log_softmax(2)
    return nn.functional.ctc_loss(scores, torch.tensor([[1, 2]], device=device), ids(5), ids(2))


def leaf(*shape):
    return gpu(*shape, requires_grad=True)


NAMES = {**vars(device_cases), **globals(), "F": nn.functional, "D": DEVICE, "np": numpy, "cpu": cpu}

rule(
    "one device",
    ["on(gpu(2) + gpu(2))", "on(nn.Linear(2, 2).to(D)(gpu(1, 2)))", "on(torch.cat([gpu(2), gpu(0)]))"],
    [
        "gpu(2) + cpu(2)",
        "gpu() + cpu(2)",
        "gpu(2) * cpu(1)",
        "torch.cat([gpu(2), cpu(2)])",
        "torch.stack([gpu(), cpu()])",
        "nn.Linear(2, 2)(gpu(1, 2))",
        "nn.Linear(2, 2).to(D)(cpu(1, 2))",
        "nn.Conv1d(1, 1, 1)(gpu(1, 1, 2))",
        "nn.BatchNorm1d(2)(gpu(3, 2))",
        "nn.LayerNorm(2)(gpu(3, 2))",
        "nn.Embedding(3, 2).to(D)(ids(1))",
        "gpu(3).gather(0, ids(0))",
        "gpu(3).index_select(0, ids(0))",
        "torch.add(gpu(2), gpu(2), out=cpu(2))",
        "F.cross_entropy(gpu(2, 3), ids(0, 1))",
        "F.cross_entropy(gpu(2, 3), ids(0, 1, device=D), weight=cpu(3))",
        "F.scaled_dot_product_attention(*gpu(3, 1, 1, 2, 8), attn_mask=cpu(2, 2) > 0)",
    ],
)
rule(
    "generated check",
    ["on(gpu(2).clamp(min=gpu()))", "on(gpu(2).clamp(min=0.5))"],
    [
        "gpu(2).clamp(min=cpu())",
        "torch.logaddexp(gpu(2), cpu())",
        "torch.equal(gpu(), cpu())",
        "torch.cat([gpu(2), cpu(0)])",
        "gpu(3).index_select(0, torch.tensor(0))",
        "nn.Embedding(3, 2).to(D)(torch.tensor(1))",
        "torch.complex(gpu(2), cpu())",
    ],
    devices=CUDA,
)
rule(
    "CPU scalar",
    [
        "on(gpu(2) + cpu(), cpu() * gpu(2), cpu() / gpu(), gpu(2) > cpu())",
        "on(gpu(2) ** cpu(), torch.maximum(gpu(2), cpu()))",
        "on(gpu(2).add_(cpu()))",
        "on(gpu(2) * torch.tensor(2.0, dtype=torch.double))",
    ],
    ["cpu().add_(gpu())", "cpu(2).mul_(gpu())", "torch.add(gpu(), gpu(), out=cpu())"],
)
rule(
    "scalar in one place",
    ["on(torch.addcmul(gpu(2), gpu(2), cpu()))", "on(torch.lerp(gpu(2), gpu(2), cpu()))"],
    [
        "torch.addcmul(gpu(2), cpu(), gpu(2))",
        "torch.addcmul(cpu(), gpu(2), gpu(2))",
        "torch.addcdiv(gpu(2), gpu(2), cpu())",
        "torch.lerp(gpu(2), cpu(), gpu(2))",
        "F.mse_loss(gpu(), cpu())",
    ],
    devices=CUDA,
)
rule(
    "where",
    [
        "on(torch.where(gpu(2) > 0, cpu(), cpu()), torch.where(gpu(2) > 0, 1.0, 0.0))",
        "on(torch.where(cpu() > 0, gpu(2), gpu(2)))",
    ],
    ["torch.where(cpu(2) > 0, gpu(2), gpu(2))", "torch.where(gpu(2) > 0, gpu(2), cpu(2))"],
)
rule(
    "fills",
    ["on(gpu(3).masked_fill(gpu(3) > 0, cpu()))", "on(gpu(3).fill_(cpu()))", "on_cpu(cpu(3).fill_(gpu()))"],
    [
        "gpu(3).masked_fill(cpu(3) > 0, 0)",
        "gpu(3).masked_fill(cpu() > 0, 0)",
        "cpu(3).masked_fill(gpu(3) > 0, 0)",
        "gpu(3).index_fill(0, ids(1), 0)",
    ],
)
rule(
    "reading by index",
    ["on(gpu(3)[ids(0, 1)], gpu(3)[cpu(3) > 0], gpu(3)[[0, 1]], gpu(3)[ids(0, device=D)])", "on_cpu(cpu(3)[[0, 1]])"],
    ["cpu(3)[gpu(3) > 0]", "cpu(3)[ids(0, 1, device=D)]", "cpu(3, 3)[:, ids(0, 1, device=D)]"],
)
rule(
    "integer index",
    ["on_cpu(cpu(3)[gpu(3).argmax()])", "on(gpu(3)[cpu(3).argmax()])", "on_cpu(cpu(3)[: gpu(3).argmax()])"],
    ["cpu(3)[gpu(1, 3).argmax(1)]"],
)
rule(
    "copies",
    [
        "on(gpu(2).copy_(cpu(2)))",
        "on_cpu(cpu(2).copy_(gpu(2)))",
        "on(put(gpu(2, 2), 0, cpu(2)))",
        "on_cpu(put(cpu(4), slice(2), gpu(2)))",
        "on_cpu(torch.slice_scatter(cpu(4), gpu(2), end=2))",
        "on(rnn.pad_sequence([gpu(2), cpu(1)]))",
    ],
    ["gpu(2, 2)[0].add_(cpu(2))"],
)
rule(
    "writing by index",
    [
        "on(put(gpu(3), ids(0, 1), gpu(2)), put(gpu(3), cpu(3) > 0, 1.0), put(gpu(3), ids(0, 1), cpu()))",
        "on(gpu(3).index_put_((gpu(3) > 0,), cpu(1)))",
        "on_cpu(put(cpu(3), ids(0, 1, device=D), cpu(2)))",
    ],
    ["put(gpu(3), ids(0, 1), cpu(2))", "put(gpu(3), [0, 1], cpu(2))", "put(cpu(3), ids(0, 1), gpu(2))"],
)
rule(
    "packing",
    [
        "on_cpu(rnn.pack_padded_sequence(gpu(3, 2, 2), ids(3, 2)).batch_sizes)",
        "on(rnn.pad_packed_sequence(packed())[0])",
    ],
    [
        "rnn.pack_padded_sequence(gpu(3, 2, 2), ids(3, 2, device=D))",
        "rnn.pack_padded_sequence(cpu(3, 2, 2), ids(3, 2, device=D))",
        "rnn.pad_packed_sequence(packed(sizes_on=D))",
        "gru_with_sizes_on(D)",
    ],
    "needs-cpu",
)
rule(
    "ctc_loss",
    ["on(ctc('cpu'))", "ctc(D).backward()"],
    ["F.nll_loss(gpu(2, 3), ids(0, 1))"],
    devices=CUDA,
)
rule(
    "recurrent layers",
    ["on(nn.LSTM(2, 2).to(D)(gpu(3, 1, 2), (gpu(1, 1, 2), gpu(1, 1, 2)))[0])", "on(nn.GRUCell(2, 2).to(D)(gpu(1, 2)))"],
    [
        "nn.LSTM(2, 2).to(D)(gpu(3, 1, 2), (gpu(1, 1, 2), cpu(1, 1, 2)))",
        "nn.GRU(2, 2)(gpu(3, 1, 2))",
        "nn.RNN(2, 2).to(D)(cpu(3, 1, 2))",
        "nn.GRUCell(2, 2).to(D)(gpu(1, 2), cpu(1, 2))",
    ],
)
rule(
    "cuDNN saves its output",
    ["after_dropout(nn.LSTM(2, 2), inplace=False)"],
    ["after_dropout(nn.LSTM(2, 2), inplace=True)", "after_dropout(nn.GRU(2, 2), inplace=True)"],
    "cudnn-output",
    CUDA,
)
rule(
    "cuDNN backward",
    ["nn.GRU(2, 2).cuda()(gpu(3, 1, 2))[0].sum().backward()", "nn.GRU(2, 2).cuda().eval()(gpu(3, 1, 2))"],
    ["nn.GRU(2, 2).cuda().eval()(gpu(3, 1, 2))[0].sum().backward()"],
    "cudnn-eval",
    CUDA,
)
rule(
    "generators",
    [
        "on(torch.randn(2, device=D, generator=torch.Generator(D).manual_seed(1)))",
        "torch.randperm(2, generator=torch.Generator())",
    ],
    [
        "torch.randn(2, device=D, generator=torch.Generator())",
        "torch.randperm(2, generator=torch.Generator(D))",
        "gpu(2).normal_(generator=torch.Generator())",
    ],
    "unsupported",
)
rule(
    "only on the CPU",
    [
        "gpu(2).cpu().numpy(), gpu(2).tolist(), gpu().item(), gpu(2).numpy(force=True)",
        "on(*gpu(4).tensor_split(ids(1, 3)))",
        "on_cpu(torch.FloatTensor(cpu(2)), cpu(2).apply_(abs))",
    ],
    [
        "gpu(2).numpy()",
        "np.asarray(gpu(2))",
        "np.mean([gpu(), gpu()])",
        "gpu(2).pin_memory()",
        "gpu(2).apply_(abs)",
        "gpu(4).tensor_split(ids(1, 3, device=D))",
        "torch.FloatTensor(gpu(2))",
    ],
    "needs-cpu",
)
rule(
    "gradients",
    ["setattr(leaf(2), 'grad', gpu(2))", "(leaf(2) * 2).backward(gpu(2))", "leaf(2).sum().backward(cpu())"],
    [
        "setattr(leaf(2), 'grad', cpu(2))",
        "(leaf(2) * 2).backward(cpu(2))",
        "torch.autograd.grad((x := leaf(2)) * 2, x, cpu(2))",
    ],
)
rule(
    "integers",
    ["on(gpu(2, 2).long() * gpu(2, 2).long())", "on(torch.histc(ids(1, 2, device=D), 2))"],
    [
        "gpu(2, 2).long() @ gpu(2, 2).long()",
        "torch.einsum('bij,bjk->bik', *gpu(2, 2, 2, 2).int())",
        "F.conv2d(gpu(1, 1, 2, 2).long(), gpu(1, 1, 1, 1).long())",
        "F.max_pool2d(gpu(1, 1, 2, 2).long(), 2)",
        "F.interpolate(gpu(1, 1, 2, 2).byte(), 4, mode='bilinear')",
    ],
    "unsupported",
    CUDA,
)
rule("CPU-only operators", ["on(torch.histc(gpu(4), 2))"], ["torch.histogram(gpu(4), 2)"], "unsupported", CUDA)
rule(
    "half precision",
    [
        "on(F.avg_pool3d(gpu(1, 1, 2, 2, 2).half(), 2))",
        "on(torch.fft.rfft(gpu(8).half()))",
        "on(under_autocast(torch.cdist, gpu(2, 2).half(), gpu(2, 2).half()))",
        "on(under_autocast(F.binary_cross_entropy_with_logits, gpu(2), gpu(2).sigmoid()))",
    ],
    [
        "torch.cdist(gpu(2, 2).half(), gpu(2, 2).half())",
        "torch.linalg.qr(gpu(2, 2).bfloat16())",
        "torch.fft.rfft(gpu(6).half())",
        "under_autocast(F.binary_cross_entropy, gpu(2).sigmoid(), gpu(2).sigmoid())",
    ],
    "unsupported",
    CUDA,
)
rule(
    "attention kernels",
    ["on(attend_with('FLASH_ATTENTION', torch.float16))", "on(attend_with('EFFICIENT_ATTENTION', torch.float32))"],
    ["attend_with('FLASH_ATTENTION', torch.float32)"],
    "unsupported",
    CUDA,
)
rule(
    "two GPUs",
    [
        "on(second(2) + gpu(2).to(1), second(2) * cpu(), second(3)[ids(0)], second(2).copy_(gpu(2)), device='cuda:1')",
        "on(put(second(3), ids(0, device='cuda:0'), 1.0), torch.zeros_like(second(2)), device='cuda:1')",
    ],
    [
        "gpu(2) + second(2)",
        "gpu(2) * second()",
        "torch.cat([gpu(2), second(2)])",
        "gpu(3)[ids(0, device='cuda:1')]",
        "nn.Linear(2, 2).cuda(1)(gpu(1, 2))",
        "nn.GRU(2, 2).cuda(1)(gpu(3, 1, 2))",
    ],
    devices=CUDA,
    gpus=2,
)
rule(
    "float64",
    ["on(torch.from_numpy(np.ones(2)).to(D, torch.float))", "on_cpu(gpu(2).cpu().double())"],
    [
        "gpu(2).double()",
        "torch.from_numpy(np.ones(2)).to(D)",
        "torch.tensor(np.ones(2), device=D)",
        "gpu(2).sum(dtype=torch.float64)",
        "torch.ones(2, dtype=torch.complex128, device=D)",
    ],
    "float64",
    MPS,
)
rule(
    "missing on mps",
    ["on(*torch.linalg.svd(gpu(2, 2)))", "on(nn.Embedding(3, 2, max_norm=1).to(D)(ids(1, device=D)))"],
    ["torch.linalg.eig(gpu(2, 2))", "F.fractional_max_pool2d(gpu(1, 1, 4, 4), 2, 2)"],
    "missing-kernel",
    MPS,
)
rule(
    "sizes on mps",
    [
        "on(F.adaptive_avg_pool2d(gpu(1, 1, 6, 6), 3), F.adaptive_avg_pool2d(gpu(1, 1, 2, 2), 4))",
        "on(F.adaptive_avg_pool2d(gpu(1, 1, 7, 5), 1), F.adaptive_max_pool2d(gpu(1, 1, 7, 5), 3))",
    ],
    [
        "F.adaptive_avg_pool2d(gpu(1, 1, 7, 7), 3)",
        "F.adaptive_avg_pool1d(gpu(1, 1, 7), 3)",
        "F.adaptive_max_pool2d(gpu(1, 1, 4, 2), (2, 4))",
    ],
    "missing-kernel",
    MPS,
)
