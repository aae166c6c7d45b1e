"""Noise, for each reader of sound."""

import io
import re
import wave
from types import SimpleNamespace
from typing import Any

import torch

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, choices, values
from torchdoctor.worker.script.stand_ins.asking import Request

ENDING = re.compile(r"\.(wav|flac|mp3|ogg)$", re.I)


def install() -> None:
    asking.reader(wave, "open")(lambda request, *_, **__: wave.Wave_read(io.BytesIO(encoded(request))))
    patches.when_imported("soundfile", _patch_soundfile)
    patches.when_imported("torchaudio", _patch_torchaudio)
    patches.when_imported("librosa.core.audio", lambda module: asking.reader(module, "load")(_resampled))
    patches.when_imported("scipy.io.wavfile", lambda module: asking.reader(module, "read")(_as_integers))


def noise(samples: int) -> Any:
    return values.random.normal(0, 0.1, samples).astype("f4")


def _sound(request: Request, rate: int | None = None) -> tuple[Any, int]:
    rate = rate or choices.size("sample rate", 16000, 22050, 44100)
    seconds = choices.choose("seconds of sound", 3, 11, 1)
    request.gave(f"{seconds} s of sound at {rate:,} Hz", MadeUp.SIZES)
    return noise(seconds * rate), rate


def _as_integers(request: Request, *_: Any, **__: Any) -> tuple[int, Any]:
    samples, rate = _sound(request)
    return rate, (samples * 32767).astype("i2")


def _resampled(request: Request, *_: Any, sr: int | None = 22050, **__: Any) -> tuple[Any, int]:
    return _sound(request, sr)


def encoded(request: Request) -> bytes:
    rate, samples = _as_integers(request)
    with wave.Wave_write(content := io.BytesIO()) as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return content.getvalue()


def _patch_soundfile(soundfile: Any) -> None:
    for name in "read", "info":
        real = getattr(soundfile, name)
        asking.reader(soundfile, name)(lambda request, *a, real=real, **k: real(io.BytesIO(encoded(request)), *a, **k))


def _patch_torchaudio(torchaudio: Any) -> None:
    @asking.reader(torchaudio, "load")
    def load(request: Request, frame_offset: int = 0, num_frames: int = -1, *_: Any, **__: Any) -> tuple[Any, int]:
        samples, rate = _sound(request)
        return torch.from_numpy(noise(num_frames) if num_frames > 0 else samples)[None], rate

    @asking.reader(torchaudio, "info")
    def info(request: Request, *_: Any, **__: Any) -> Any:
        samples, rate = _sound(request)
        return SimpleNamespace(sample_rate=rate, num_frames=len(samples), num_channels=1)
