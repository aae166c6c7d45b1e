"""Print what small computations keep and take on simulated cuda, all in one process."""

import json

import torch
from torch import nn
from torch.nn import functional

from torchdoctor.planning import replay
from torchdoctor.worker import channel, compat
from torchdoctor.worker.devices.machine import machine
from torchdoctor.worker.memory.assumptions import Assumptions
from torchdoctor.worker.tasks.setup import prepare
from torchdoctor.worker.tracing.storages import facts
from torchdoctor.worker.tracing.tracer import tracer
from torchdoctor.worker.weightless import cuda
from torchdoctor.worker.weightless.kernel import weightless
from torchdoctor.worker.weightless.recorder import Recorder

channel.connect(lambda _: None)
prepare("cuda", simulate=True, retarget=True)
cuda.install()
weightless.ceiling = 0


def data(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=True)


def measured(compute, *inputs):
    """Bytes that outlive forward; the peak with backward; and what was assumed."""
    recorder = Recorder()
    with recorder.recording(), tracer.watching(Assumptions()) as implied:
        output = compute(*inputs)
        kept = replay.replay(recorder.log(), "cpu").allocated[-1]
        output.sum().backward()
        peak = replay.replay(recorder.log(), "cpu").peak_allocated
    assumed = [[each.text, each.open_ended] for each in implied.assumptions()]
    return {"kept": kept, "peak": peak, "shape": list(output.shape), "assumed": assumed}


def attention(dtype, heads=4, capability=(8, 0), **options):
    machine.capability = capability
    inputs = [data(2, count, 2048, 64, dtype=dtype) for count in (4, heads, heads)]
    result = measured(lambda *qkv: functional.scaled_dot_product_attention(*qkv, **options), *inputs)
    machine.capability = (8, 0)
    return result


def agrees_with_the_host(layer, *shape):
    """A small model keeps real values under the imitated kernels."""
    sample = torch.randn(shape)
    first = (lambda output: output[0]) if isinstance(layer, compat.RNNBase) else (lambda output: output)
    expected = first(layer.eval()(sample)).detach()
    actual = first(layer.train().cuda()(sample.cuda())).detach().cpu()
    with compat.functions_off():
        assert not facts(actual).blank
    return torch.allclose(expected, actual, atol=1e-5)


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def forward(self, x):
        return self.read(x * 2)


def convolution(layout):
    layer = nn.Conv2d(16, 16, 3, padding=1).cuda()
    return measured(layer, data(8, 16, 128, 128).contiguous(memory_format=layout))


real_mask = torch.arange(1024, device="cuda") < 10
lstm = nn.LSTM(256, 512, 2).cuda()
packed = nn.utils.rnn.pack_padded_sequence(data(100, 32, 256), torch.arange(100, 68, -1))
results = {
    "dropout": measured(lambda x: functional.dropout(x, 0.5), data(1024, 1024)),
    "rms_norm": measured(lambda x: functional.rms_norm(x, [1024]), data(1024, 1024)),
    "flash": attention(torch.bfloat16, is_causal=True),
    "efficient": attention(torch.float32, dropout_p=0.1),
    "grouped flash": attention(torch.bfloat16, heads=2, enable_gqa=True),
    "grouped float32": attention(torch.float32, heads=2, enable_gqa=True),
    "bfloat16 before Ampere": attention(torch.bfloat16, capability=(7, 5)),
    "lstm": measured(lambda sequence: lstm(sequence)[0].data, packed),
    "channels first": convolution(torch.contiguous_format),
    "channels last": convolution(torch.channels_last),
    "known mask": measured(lambda x: x[real_mask], data(1024, 1024)),
    "unknown mask": measured(Reader(lambda x: x[x > 0]), data(1024, 1024)),
    "branch": measured(Reader(lambda x: x if x.mean() > 0 else -x), data(1024, 1024)),
    "size": measured(Reader(lambda x: x[: x.argmax().tolist() + 1]), data(1024, 1024)),
    "values": [
        agrees_with_the_host(nn.TransformerEncoderLayer(16, 2, 16, dropout=0), 5, 3, 16),
        agrees_with_the_host(nn.GRU(4, 6, batch_first=True, bidirectional=True), 3, 5, 4),
        agrees_with_the_host(nn.RMSNorm(8), 3, 8),
    ],
}
print(json.dumps(results))
