"""Hugging Face `datasets`: a real `Dataset` of made-up rows, which gains each column that the script misses."""

import importlib
import re
from collections.abc import Iterator
from typing import Any

from torchdoctor.records.stand_ins import Choices, MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, audio, choices, images, values
from torchdoctor.worker.script.stand_ins.asking import Request

COLUMNS = "columns from the hub"
_SPLITS = ("train", "validation", "test")
# From the cards of the data sets that tutorials use most.
_KNOWN = {
    r"mrpc|rte|stsb|wnli": ("sentence1", "sentence2", "label", "idx"),
    r"sst2|cola": ("sentence", "label", "idx"),
    r"[msx]nli": ("premise", "hypothesis", "label"),
    r"wikitext|openwebtext|tinystories|fineweb|shakespeare|\bc4\b|pile": ("text",),
    r"opus|wmt|iwslt": ("translation",),
    r"alpaca": ("instruction", "input", "output", "text"),
    r"cifar": ("img", "label"),
    r"mnist|image|food|beans|flowers|celeb": ("image", "label"),
}
_MISSING = re.compile(
    r"[Cc]olumns?(?: name| to remove)? \[?(.+?)\]? (?:not in the dataset|doesn't exist|does not exist)"
)
_given: list[Request] = []


def install() -> None:
    patches.when_imported("datasets", _patch)


def _patch(datasets: Any) -> None:
    if hasattr(datasets, "IterableDatasetDict"):  # many a project has a module of this name
        patches.around(datasets, "load_dataset", "load_from_disk")(_load)


def _load(real: Any, *args: Any, **options: Any) -> Any:
    try:
        with asking.paused():
            return real(*args, **options)
    except OSError:
        names = (*args[:2], *map(options.get, ("path", "dataset_path", "name", "data_files")))
        if not (request := asking.ask(" ".join(str(name) for name in names if name))):
            raise
    _given.append(request)
    datasets, split = importlib.import_module("datasets"), options.get("split")
    made = _dataset(datasets, request)
    made = made.to_iterable_dataset() if options.get("streaming") else made
    if split:
        return [made] * len(split) if isinstance(split, list) else made
    splits = options["data_files"] if isinstance(options.get("data_files"), dict) else _SPLITS
    kind = datasets.IterableDatasetDict if options.get("streaming") else datasets.DatasetDict
    return kind(dict.fromkeys((*splits, *choices.learned("splits from the hub", ())), made))


def _dataset(datasets: Any, request: Request) -> Any:
    known = next((columns for pattern, columns in _KNOWN.items() if re.search(pattern, request.what, re.I)), None)
    first = choices.choose(f"columns of {request.name}", known or ("text", "label"), ("text",), ("image", "label"), ())
    names = list(dict.fromkeys((*first, *choices.learned(COLUMNS, ()))))
    kinds = {name: _kind(name) for name in names}
    made = datasets.Dataset.from_dict(
        {name: [_cell(kind, row, request) for row in range(values.rows())] for name, kind in kinds.items()}
    )
    for name in (name for name, kind in kinds.items() if kind == "label"):
        made = made.cast_column(
            name, datasets.ClassLabel(num_classes=values.classes() + 1 * (max(made[name]) >= values.classes()))
        )
    request.gave(f"{len(made):,} rows, with the columns {', '.join(names)}", MadeUp.SIZES)
    return made


def _kind(name: str) -> Any:
    first = name if name in ("translation", "audio", "messages") else values.kind_of(name) or "text"
    return choices.choose(f"kind of column {name}", first, *values.KINDS, "words")


def _cell(kind: Any, row: int, request: Request) -> Any:
    match kind:
        case "image":
            side, colours = (
                (28, "grey") if "mnist" in request.what.lower() else (choices.size(images.SIDE, 32, 256), "RGB")
            )
            return images.picture(images.noise(side, side, colours))
        case "translation":
            return {language: values.words() for language in ("en", *re.findall(r"\b[a-z]{2}\b", request.what))}
        case "audio":
            return {"array": audio.noise(16000), "sampling_rate": 16000}
        case "messages":
            return [{"role": role, "content": values.words()} for role in ("user", "assistant")]
        case "words":
            return values.words().split()
    return values.cell(kind, row)


def repairs(error: BaseException) -> Iterator[Choices]:
    if not _given:
        return
    said = _MISSING.search(str(error))
    names = re.findall(r"\w+", said[1]) if said else error.args[:1] if isinstance(error, KeyError) else ()
    known = choices.learned(COLUMNS, ())
    if new := [name for name in names if isinstance(name, str) and name not in known]:
        is_split = new[0].startswith(("train", "val", "test", "dev"))
        yield (("splits from the hub", tuple(new)) if is_split else (COLUMNS, (*known, *new)),)
