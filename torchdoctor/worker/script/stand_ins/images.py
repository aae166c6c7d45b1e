"""Pictures of noise, for each reader of images."""

import importlib
import io
import re
from typing import Any

import numpy as np
import torch

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, choices, usage, values
from torchdoctor.worker.script.stand_ins.asking import Request

ENDING = re.compile(r"\.(png|jpe?g|bmp|tiff?|webp)$", re.I)
SIDE = "side of images"
_MASK = re.compile(r"mask|label|lbl|seg|annot|trimap|(\b|_)gts?(\b|_)|target", re.I)


def install() -> None:
    patches.when_imported("PIL.Image", lambda module: asking.reader(module, "open")(_opened))
    patches.when_imported("cv2", lambda module: asking.reader(module, "imread")(_read_by_opencv))
    for name in (
        "imageio",
        "imageio.v2",
        "imageio.v3",
        "skimage.io",
        "matplotlib.image",
        "matplotlib.pyplot",
        "tifffile",
    ):
        patches.when_imported(name, lambda module: asking.reader(module, "imread")(_read))
    patches.when_imported("torchvision.io", lambda m: asking.reader(m, "read_image", "decode_image")(_read_as_tensor))


def noise(height: int, width: int, colours: str = "RGB") -> Any:
    shape = (height, width, 3) if colours == "RGB" else (height, width)
    return values.random.integers(2 if colours == "mask" else 256, size=shape, dtype=np.uint8)


def picture(pixels: Any) -> Any:
    return importlib.import_module("PIL.Image").fromarray(pixels)


def _pixels(request: Request, colours: str | None = None) -> Any:
    folder_and_file = "/".join(re.split(r"[/\\]", request.what)[-2:])
    first = "mask" if _MASK.search(f"{usage.receiver()} {folder_and_file}") else "RGB"
    side = choices.size(SIDE, 256, 64, 544, 32)
    chosen = choices.choose(f"colours at {request.place} {first}", first, "RGB", "grey", "mask")
    colours = chosen if colours is None or (colours == "grey" and chosen == "mask") else colours
    request.gave(f"{colours} images of {side}×{side}", MadeUp.SIZES)
    return noise(side, side, colours)


def encoded(request: Request) -> bytes:
    picture(_pixels(request)).save(content := io.BytesIO(), "BMP")
    return content.getvalue()


def _opened(request: Request, *_: Any, **__: Any) -> Any:
    return picture(_pixels(request))


def _read(request: Request, *_: Any, as_gray: bool = False, **__: Any) -> Any:
    return _pixels(request, "grey" if as_gray else None)


def _read_by_opencv(request: Request, flags: int = 1) -> Any:
    return _pixels(request, {0: "grey", 1: "RGB"}.get(flags))


def _read_as_tensor(request: Request, *_: Any, **__: Any) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(_pixels(request)).transpose(2, 0, 1))
