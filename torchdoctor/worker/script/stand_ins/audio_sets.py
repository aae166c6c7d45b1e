"""The data sets of torchaudio."""

import functools
from typing import Any

import torch

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import audio, published, values
from torchdoctor.worker.script.stand_ins.published import Samples

_SAID = "THE QUICK BROWN FOX"
# The sample rate, seconds, and what follows the waveform and the rate in a sample, as each `__getitem__` documents it.
_FORMS: dict[str, tuple[int, int, tuple[Any, ...]]] = {
    "SPEECHCOMMANDS": (16000, 1, (("yes", "no", "up", "down"), "speaker", 0)),
    "LIBRISPEECH": (16000, 3, (_SAID, 1, 1, 0)),
    "LibriLightLimited": (16000, 3, (_SAID, 1, 1, 0)),
    "LIBRITTS": (24000, 3, (_SAID, _SAID, 1, 1, "0")),
    "LJSPEECH": (22050, 3, (_SAID, _SAID)),
    "YESNO": (8000, 6, ([0, 1] * 4,)),
    "GTZAN": (22050, 30, (("blues", "jazz", "pop", "rock"),)),
    "VCTK_092": (48000, 3, (_SAID, ("p225", "p226"), "001")),
    "COMMONVOICE": (48000, 3, ({"client_id": "0", "path": "0.mp3", "sentence": _SAID},)),
    "CMUARCTIC": (16000, 3, (_SAID, "a0001")),
    "TEDLIUM": (16000, 3, (_SAID, "0", "0", "0")),
    "VoxCeleb1Identification": (16000, 3, ((1, 2), "0")),
}


def install() -> None:
    patches.when_imported("torchaudio.datasets", _patch)


def _patch(datasets: Any) -> None:
    for name in filter(vars(datasets).__contains__, _FORMS):
        published.fill_when_failing(getattr(datasets, name), functools.partial(_fill, *_FORMS[name]))


def _fill(rate: int, seconds: int, rest: tuple[Any, ...], dataset: Any, _: dict[str, Any]) -> Samples:
    def item(index: int) -> Any:
        others = (each[index % len(each)] if isinstance(each, tuple) else each for each in rest)
        return torch.from_numpy(audio.noise(rate * seconds))[None], rate, *others

    vars(dataset).setdefault("_path", "")
    return Samples(values.rows(), f"recordings of {seconds} s at {rate:,} Hz", item, MadeUp.SIZES)
