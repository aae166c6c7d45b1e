"""The memory of the cards that `--gpu` knows."""

from torchdoctor.planning import local_gpus
from torchdoctor.records.common import UsageError
from torchdoctor.records.scenario import Card
from torchdoctor.records.units import MIB

# Total MiB, as `nvidia-smi` prints it.
_CARDS = {"t4": 15360, "l4": 23034, "rtx3090": 24576, "rtx4090": 24564, "a100-40gb": 40960, "a100-80gb": 81920}


def usable_memory(name: str) -> int:
    if name == "local":
        if not (gpus := local_gpus.find()):
            raise UsageError("`--gpu local` found no NVIDIA driver: name a card, or give --gpu-memory")
        return gpus[0].free
    if name.lower() not in _CARDS:
        raise UsageError(f"unknown card `{name}`: choose among {', '.join(_CARDS)}, or give --gpu-memory")
    return _CARDS[name.lower()] * MIB


def usual_context(device: str) -> int:
    return 500 * MIB if device == "cuda" else 0


def card_for(name: str | None, memory: int | None, device: str) -> Card | None:
    if name is None and memory is None:
        return None
    return Card(name, memory or usable_memory(name or ""), usual_context(device), device=device)
