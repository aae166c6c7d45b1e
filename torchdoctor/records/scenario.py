"""What `memplan` is asked: how the model would be trained, and on which card."""

from dataclasses import dataclass
from typing import Literal

STEPS = 2  # of the default loop: the optimizer's state is there only from the second
SCRIPT_STEPS = 5
FLOAT_TYPES = ("float32", "bfloat16", "float16", "float64")
AUTOCAST_TYPES = ("bfloat16", "float16")
OPTIMIZERS = ("adamw", "adamw-fused", "adamw-8bit", "adam", "sgd", "sgd-momentum", "adafactor", "rmsprop", "adagrad")
STRATEGIES = ("ddp", "fsdp", "zero1", "zero2", "zero3", "tp")
QUANTISATIONS = ("nf4", "int8")
OFFLOADS = ("optimizer", "parameters")


@dataclass(frozen=True)
class Scenario:
    """None leaves a choice to the user's code, or to the default loop."""

    batch: int | None = None  # on each GPU, before `accumulate` splits it
    seq_len: int | None = None
    dtype: str | None = None
    autocast: str | None = None
    optimizer: str | None = None
    accumulate: int = 1
    checkpointing: bool = False
    inference: bool = False
    gpus: int = 1
    strategy: str = "ddp"
    lora: int | None = None  # the adapters' rank
    lora_targets: str | None = None
    quantize: str | None = None
    generate: int | None = None  # new tokens
    offload: str | None = None
    expandable_segments: bool = False

    @property
    def trains(self) -> bool:
        return not (self.inference or self.generate)

    @property
    def shards_weights(self) -> bool:
        """So that each block gathers them before it runs."""
        return self.strategy in ("fsdp", "zero3") or self.offload == "parameters"

    def flags(self, beyond: "Scenario | None" = None) -> str:
        """The command line that turns `beyond` into this."""
        before = vars(beyond or AS_WRITTEN)
        changed = ((name.replace("_", "-"), value) for name, value in vars(self).items() if value != before[name])
        return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in changed)


AS_WRITTEN = Scenario()


@dataclass(frozen=True)
class Rates:
    """From a card's data sheet: dense TFLOP/s, and GB/s. 16-bit products accumulate in float32."""

    float32: float
    tf32: float
    half: float
    bandwidth: float
    kind: Literal["desktop", "server", "low-power"]


@dataclass(frozen=True)
class Card:
    """A memory budget. The context is what the driver and CUDA's libraries take out of it."""

    name: str | None  # None for a bare size
    memory: int
    context: int
    capability: tuple[int, int] = (8, 0)
    device: str = "cuda"
    rates: Rates | None = None
