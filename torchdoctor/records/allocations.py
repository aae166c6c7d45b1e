"""What a traced training step asked of the device's allocator, in order."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torchdoctor.records.common import Observation, Operation
from torchdoctor.records.reasons import Reason

Kind = Literal["parameters", "gradients", "optimizer_state", "activations", "temporaries"]
PhaseName = Literal["setup", "forward", "backward", "optimizer"]
Confidence = Literal["high", "medium", "low"]
EMPTY_CACHE = 0


class Block(NamedTuple):
    size: int
    kind: Kind
    asked: int  # the operation that asked for it, as an index
    owner: int  # the same, except for what belongs to a parameter: then the making of that parameter
    optional: bool = False  # a workspace that its kernel does without, if there is no room
    scratch: bool = False  # a library's own, which no tensor stands for


class Phase(NamedTuple):
    start: int  # its first event
    step: int
    name: PhaseName


@dataclass(frozen=True)
class AllocationLog:
    """Event `n` allocates `blocks[n - 1]`, and `-n` frees it."""

    blocks: tuple[Block, ...]
    events: tuple[int, ...]
    operations: tuple[Operation, ...] = ()
    phases: tuple[Phase, ...] = ()
    expandable: bool = False  # the allocator's `expandable_segments`


KernelKind = Literal["product", "convolution", "transposing", "grouped", "attention", "stream", "strided", "reduce"]
Precision = Literal["float32", "tf32", "half"]


class Kernel(NamedTuple):
    """A `transposing` one is a convolution whose channels do not come last."""

    kind: KernelKind
    moved: int  # bytes
    operations: int = 0
    precision: Precision = "float32"


class Pass(NamedTuple):
    kernels: tuple[Kernel, ...]
    times: float = 1


@dataclass(frozen=True)
class Work:
    """What one step asks of a card, and what it gets through on that card."""

    passes: tuple[Pass, ...]
    samples: int | None = None
    tokens: int | None = None


@dataclass(frozen=True)
class Assumption:
    text: str
    confidence: Confidence = "high"  # the most that a plan which rests on it deserves
    open_ended: bool = False  # a part of the peak is unknown, so the plan is a lower bound
    cause: Reason | None = None


@dataclass(frozen=True)
class Traced(Observation):
    repeatable = True
    device: str
    log: AllocationLog
    parameters: int
    parameter_bytes: int
    host_bytes: int  # the most that tensors hold in the host's RAM
    assumptions: tuple[Assumption, ...]
    uses_bfloat16: bool = False
    stopped: Reason | None = None  # the error that ended it early
    batch: int | None = None  # None where it cannot be changed
    inputs: tuple[str, ...] = ()
    checkpointing: str | None = None  # the code that `--checkpointing` stood for
    most_samples: int | None = None  # in the script's data set
    work: Work | None = None  # None where its time cannot be estimated, or is not wanted
    length: int | None = None  # of the prompt, under `--generate`
    most_positions: int | None = None  # that the model's configuration allows
    is_pretrained: bool = False
    is_quantised: bool = False
    has_adapters: bool = False
    blocks: tuple[str, int] | None = None  # where only a few were traced: the path of their list, and its real length
