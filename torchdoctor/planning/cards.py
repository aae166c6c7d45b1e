"""The cards that `--gpu` knows. docs/memory.md gives the source of each figure."""

import re
from dataclasses import replace

from torchdoctor.planning import local_gpus
from torchdoctor.records.common import UsageError, unknown_name
from torchdoctor.records.scenario import Card, Rates
from torchdoctor.records.units import GIB, KIB, MIB

# Usable MiB as torch reports it on Linux, which is less than the name says; capability; multiprocessors; rates.
_NVIDIA = {
    "rtx3070": (7753, (8, 6), 46, Rates(20.3, 20.3, 40.6, 448, "desktop")),
    "rtx4060": (7807, (8, 9), 24, Rates(15.1, 15.1, 30.2, 272, "desktop")),
    "rtx3080": (10014, (8, 6), 68, Rates(29.8, 29.8, 59.5, 760, "desktop")),
    "rtx2080ti": (10997, (7, 5), 68, Rates(13.4, 13.4, 53.8, 616, "desktop")),
    "rtx3060": (11931, (8, 6), 28, Rates(12.7, 12.7, 25.5, 360, "desktop")),
    "rtx4070": (11994, (8, 9), 46, Rates(29.1, 29.1, 58.3, 504, "desktop")),
    "t4": (15095, (7, 5), 40, Rates(8.1, 8.1, 65, 320, "low-power")),
    "rtx5080": (15840, (12, 0), 84, Rates(56.3, 56.3, 112.6, 960, "desktop")),
    "rtx4080": (16049, (8, 9), 76, Rates(48.7, 48.7, 97.5, 717, "desktop")),
    "v100-16gb": (16130, (7, 0), 80, Rates(14, 14, 112, 900, "server")),
    "p100": (16280, (6, 0), 56, Rates(9.3, 9.3, 9.3, 732, "desktop")),
    "a10": (22515, (8, 6), 72, Rates(31.2, 62.5, 125, 600, "server")),
    "l4": (22563, (8, 9), 58, Rates(30.3, 60, 121, 300, "low-power")),
    "a10g": (22587, (8, 6), 80, Rates(35, 35, 70, 600, "desktop")),
    "rtx3090": (24115, (8, 6), 82, Rates(35.6, 35.6, 71, 936, "desktop")),
    "a5000": (24138, (8, 6), 64, Rates(27.8, 55.6, 111.1, 768, "server")),
    "rtx4090": (24207, (8, 9), 128, Rates(82.6, 82.6, 165.2, 1008, "desktop")),
    "rtx5090": (32199, (12, 0), 170, Rates(104.8, 104.8, 209.5, 1792, "desktop")),
    "v100-32gb": (32510, (7, 0), 80, Rates(14, 14, 112, 900, "server")),
    "a100-40gb": (40326, (8, 0), 108, Rates(19.5, 156, 312, 1555, "server")),
    "a40": (45416, (8, 6), 84, Rates(37.4, 74.8, 149.7, 696, "server")),
    "l40s": (45589, (8, 9), 142, Rates(91.6, 183, 362, 864, "server")),
    "rtx6000ada": (48622, (8, 9), 142, Rates(91.1, 182.1, 364.2, 960, "server")),
    "a6000": (48676, (8, 6), 84, Rates(38.7, 77.4, 154.8, 768, "server")),
    "a100-80gb": (81049, (8, 0), 108, Rates(19.5, 156, 312, 2039, "server")),
    "h100": (81079, (9, 0), 132, Rates(67, 494.7, 989.4, 3350, "server")),
    "h200": (143156, (9, 0), 132, Rates(67, 494.7, 989.4, 4800, "server")),
    "b200": (182631, (10, 0), 148, Rates(75, 1125, 2250, 7700, "server")),
}
_APPLE_GIB = (8, 16, 18, 24, 32, 36, 48, 64, 96, 128, 192, 256, 512)
_THREADS_PER_MULTIPROCESSOR = {(7, 5): 1024, (8, 6): 1536, (8, 7): 1536, (8, 9): 1536, (12, 0): 1536}  # else 2048
_ALIASES = {"a100": "a100-40gb", "v100": "v100-16gb", "h100-80gb": "h100", "rtxa5000": "a5000", "rtxa6000": "a6000"}


def _nvidia(name: str, mebibytes: int, capability: tuple[int, int], multiprocessors: int, rates: Rates) -> Card:
    """The driver sets memory aside for each thread that can be resident, so a larger chip has a larger context."""
    threads = multiprocessors * _THREADS_PER_MULTIPROCESSOR.get(capability, 2048)
    return Card(name, mebibytes * MIB, 30 * MIB + threads * 12 * KIB // 5, capability, rates=rates)


def _apple(gibibytes: int) -> Card:
    """Metal's recommended working set."""
    return Card(f"apple-{gibibytes}gb", gibibytes * GIB * (8 if gibibytes <= 32 else 9) // 12, 0, device="mps")


CARDS = (*(_nvidia(name, *facts) for name, facts in _NVIDIA.items()), *map(_apple, _APPLE_GIB))
NAMES = tuple(card.name or "" for card in CARDS)


def _plain(name: str) -> str:
    """`NVIDIA GeForce RTX 4090`, `rtx-4090` and `4090` are one card; so are `m2-16gb` and `apple-16gb`."""
    bare = re.sub(r"nvidia|geforce|tesla|generation|pcie|sxm\d?|hbm\de?|[\s_-]", "", name.lower())
    return re.sub(r"^(mac|(apple)?m\d(pro|max|ultra)?)(?=\d+gb$)", "apple", re.sub(r"^(?=\d{4})", "rtx", bare))


_BY_NAME = {_plain(card.name or ""): card for card in CARDS}
_BY_NAME |= {_plain(alias): _BY_NAME[_plain(name)] for alias, name in _ALIASES.items()}


def known(name: str) -> Card | None:
    """A size that the name adds must be the card's own: a 6 GB RTX 3060 is another."""
    if (card := _BY_NAME.get(_plain(name))) or not (size := re.search(r"\b(\d{1,3}) ?gb\b", name, re.IGNORECASE)):
        return card
    card = _BY_NAME.get(_plain(name.replace(size[0], "")))
    return card if card and 0.9 < card.memory / GIB / max(int(size[1]), 1) < 1.02 else None


def named(name: str) -> Card:
    if name.lower() == "local":
        return _local()
    if (card := known(name)) is None:
        raise unknown_name("card", name, NAMES, f"choose among local, {', '.join(NAMES)}; or give --gpu-memory")
    return card


def _local() -> Card:
    if not (gpus := local_gpus.find()):
        raise UsageError("`--gpu local` found no NVIDIA driver: name a card, or give --gpu-memory")
    gpu = max(gpus, key=lambda gpu: gpu.free)
    like = known(gpu.name) or of_size(gpu.total, "cuda")
    return Card(f"{gpu.name}'s free memory", gpu.free, like.context, gpu.capability, rates=like.rates)


def of_size(memory: int, device: str) -> Card:
    """A card that is known only by its size gets the largest context of any that is no larger."""
    contexts = [card.context for card in CARDS if card.device == "cuda" and card.memory <= memory]
    return Card(None, memory, max(contexts, default=named("rtx4060").context) if device == "cuda" else 0, device=device)


def card_for(name: str | None, memory: int | None, device: str | None = None) -> Card | None:
    """With both, the size replaces the card's own. The device is the card's, unless one is given."""
    if name is None:
        return None if memory is None else of_size(memory, device or "cuda")
    card = named(name)
    if device not in (None, card.device):
        raise UsageError(f"`--gpu {name}` is a {card.device} device, so it does not go with `--device {device}`")
    return card if memory is None else replace(card, memory=memory)
