"""The data sets of torchvision. `ImageFolder` needs nothing here: it lists a folder and opens images."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import images, published, values
from torchdoctor.worker.script.stand_ins.published import Samples


class _Arrays(NamedTuple):
    train: int
    test: int
    shape: tuple[int, ...]
    classes: int
    labels: str = "targets"


# From each class's documentation and source. A subclass, such as FashionMNIST, takes its parent's row.
_IN_MEMORY = {
    "MNIST": _Arrays(60_000, 10_000, (28, 28), 10),
    "CIFAR10": _Arrays(50_000, 10_000, (32, 32, 3), 10),
    "SVHN": _Arrays(73_257, 26_032, (3, 32, 32), 10, "labels"),
    "STL10": _Arrays(5_000, 8_000, (3, 96, 96), 10, "labels"),
    "USPS": _Arrays(7_291, 2_007, (16, 16), 10),
    "SEMEION": _Arrays(1_593, 1_593, (16, 16), 10, "labels"),
}
_PHOTOGRAPHS = {
    "ImageNet": 1000, "Imagenette": 10, "Caltech101": 101, "Caltech256": 257, "Country211": 211, "DTD": 47,
    "EuroSAT": 10, "FGVCAircraft": 100, "Flowers102": 102, "Food101": 101, "GTSRB": 43, "INaturalist": 10_000,
    "LFWPeople": 5749, "LSUN": 1, "LSUNClass": 1, "OxfordIIITPet": 37, "PCAM": 2, "Places365": 365,
    "RenderedSST2": 2, "StanfordCars": 196, "SUN397": 397, "Omniglot": 964, "FER2013": 7, "CelebA": 2,
}  # fmt: skip
_FIXED = {"EuroSAT": (64, 64, "RGB"), "PCAM": (96, 96, "RGB"), "CelebA": (218, 178, "RGB")}
_FIXED |= {"Omniglot": (105, 105, "grey"), "FER2013": (48, 48, "grey")}
_USUAL = 375, 500, "RGB"


def _mask(*_: Any) -> Any:
    return images.picture(images.noise(*_USUAL[:2], "mask"))


def _voc_objects(_: int) -> Any:
    box = {"xmin": "10", "ymin": "20", "xmax": "110", "ymax": "120"}
    size = {"width": str(_USUAL[1]), "height": str(_USUAL[0]), "depth": "3"}
    return {
        "annotation": {"filename": "0.jpg", "size": size, "object": [{"name": "dog", "difficult": "0", "bndbox": box}]}
    }


def _coco_objects(index: int) -> Any:
    return [{"image_id": index, "id": index, "category_id": 1, "bbox": [10, 20, 100, 100], "area": 1e4, "iscrowd": 0}]


def _captions(_: int) -> list[str]:
    return [values.words() for _ in range(5)]


_TARGETS: dict[str, Callable[[int], Any]] = {
    **dict.fromkeys(("VOCSegmentation", "Cityscapes", "SBDataset"), _mask),
    **dict.fromkeys(("CocoCaptions", "Flickr8k", "Flickr30k"), _captions),
    "VOCDetection": _voc_objects,
    "CocoDetection": _coco_objects,
}


def install() -> None:
    patches.when_imported("torchvision.datasets", _patch)


def _patch(datasets: Any) -> None:
    for name, form in _IN_MEMORY.items():
        published.fill_when_failing(getattr(datasets, name), functools.partial(_fill_arrays, form))
    for name in filter(vars(datasets).__contains__, (*_PHOTOGRAPHS, *_TARGETS)):
        published.fill_when_failing(getattr(datasets, name), functools.partial(_fill_photographs, name))


def _fill_arrays(form: _Arrays, dataset: Any, given: dict[str, Any]) -> Samples:
    family = {kind.__name__ for kind in type(dataset).__mro__}
    count = published.length(form.test if given.get("train") is False or given.get("split") == "test" else form.train)
    classes = 100 if "CIFAR100" in family else form.classes
    classes = len(dataset.classes_split_dict[dataset.split]) if "EMNIST" in family else classes
    data = np.resize(
        values.random.integers(256, size=(published.FEW, *form.shape), dtype=np.uint8), (count, *form.shape)
    )
    labels = values.random.permutation(count) % classes
    if "MNIST" in family:
        data, labels = (
            torch.from_numpy(data),
            torch.from_numpy(np.tile(labels, (8, 1)).T if "QMNIST" in family else labels),
        )
    else:
        _name_classes(dataset, classes)
    vars(dataset).update(
        {"data": data, form.labels: labels.tolist() if form.labels == "targets" and "MNIST" not in family else labels}
    )
    return Samples(count, f"images, u8[{','.join(map(str, form.shape))}], in {classes} classes")


def _name_classes(dataset: Any, count: int) -> None:
    names = list(map(str, range(count)))
    vars(dataset).update(classes=names, class_to_idx={name: int(name) for name in names})


def _fill_photographs(name: str, dataset: Any, given: dict[str, Any]) -> Samples:
    size, classes, count = _FIXED.get(name, _USUAL), _PHOTOGRAPHS.get(name, 1), published.FEW
    targets = [index % classes for index in range(count)]
    samples = [(f"{index}.jpg", label) for index, label in enumerate(targets)]
    vars(dataset).update(targets=targets, _labels=targets, samples=samples, imgs=samples, ids=list(range(count)))
    vars(dataset).update(
        {
            key: given.get(key)
            for key in ("transform", "target_transform", "transforms")
            if not getattr(dataset, key, None)
        }
    )
    if name not in _TARGETS:
        _name_classes(dataset, classes)

    def item(index: int) -> Any:
        image, kind = images.picture(images.noise(*size)), given.get("target_type", given.get("target_types"))
        target = _TARGETS.get(name, _mask if kind == "segmentation" else targets.__getitem__)(index)
        target = torch.from_numpy(values.random.integers(2, size=40)) if kind == "attr" else target
        if dataset.transforms:
            return dataset.transforms(image, target)
        changes = dataset.transform, dataset.target_transform
        return tuple(change(value) if change else value for change, value in zip(changes, (image, target), strict=True))

    form = f"{size[2]} images of {size[1]}×{size[0]}" + f" in {classes} classes" * (classes > 1)
    return Samples(count, form, item, MadeUp.VALUES if name in _FIXED else MadeUp.SIZES)
