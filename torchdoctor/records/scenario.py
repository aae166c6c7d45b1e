"""What `memplan` is asked: how the model would be trained, and on which card."""

from dataclasses import dataclass

STEPS = 2  # of the default loop: the optimizer's state is there only from the second
SCRIPT_STEPS = 5
FLOAT_TYPES = ("float32", "bfloat16", "float16", "float64")
AUTOCAST_TYPES = ("bfloat16", "float16")
OPTIMIZERS = ("adamw", "adamw-fused", "adam", "sgd", "sgd-momentum", "adafactor", "rmsprop", "adagrad")
STRATEGIES = ("ddp", "fsdp")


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

    def flags(self, beyond: "Scenario | None" = None) -> str:
        """The command line that turns `beyond` into this."""
        before = vars(beyond or AS_WRITTEN)
        changed = ((name.replace("_", "-"), value) for name, value in vars(self).items() if value != before[name])
        return " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in changed)


AS_WRITTEN = Scenario()


@dataclass(frozen=True)
class Card:
    """A memory budget. The context is what the driver and CUDA's libraries take out of it."""

    name: str | None  # None for a bare size
    memory: int
    context: int
    capability: tuple[int, int] = (8, 0)
    device: str = "cuda"
