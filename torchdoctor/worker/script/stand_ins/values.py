"""The raw material. A numeral is at once a word, a label, an id and a file name."""

import functools
import re
from typing import Any, Literal

import numpy as np

from torchdoctor.records.stand_ins import MANY_ROWS, ROWS
from torchdoctor.worker.script.stand_ins import choices
from torchdoctor.worker.script.stand_ins.asking import Request

Kind = Literal["label", "id", "number", "text", "path", "date", "image", "tokens", "box", "count"]
KINDS: tuple[Kind, ...] = ("number", "id", "label", "text", "path", "tokens")
_NAMES: dict[Kind, str] = {
    "count": r"(\w+_)?(epochs?|steps?|iter\w*|version)|(n|num|nb)_\w+|\w+_(size|num|count|dim)",
    "tokens": r"(\w+_)?(ids|tokens|mask|indices|seq|sequence|history)",
    "path": r"(\w+_)?(paths?|files?|filenames?|fname|filepath|url|dir|name|wav)|(image|img)_?id",
    "label": r"(\w+_)?(labels?|lbls?|lab|targets?|class(es)?|cls|categor\w+|tags?|sentiment|emotion|gt)(_\w+)?|"
    r"y(_\w+)?|\w+_y",
    "date": r"(\w+_)?(date|datetime|time|timestamp|ds)",
    "box": r"(\w+_)?b?box(es)?",
    "image": r"(\w+_)?(image|img|pixel)s?",
    "id": r"\w*(_id|idx|index)|[ui]?id|(user|item|movie|session|speaker)(id)?|len|length|width|height|start|end",
    "text": r"(\w+_)?(texts?|sentence|sent|prompt|response|question|answer|content|review|title|caption|instruction|"
    r"input|output|src|tgt|source|summary|document|article|premise|hypothesis|comment|tweet|context|query|word|code|"
    r"message|completion|description|body|abstract|highlights|dialogue|chosen|rejected|role|transcript\w*)_?\d?",
}  # fmt: skip
_FORMS = ("f2", "f3", "f1", "i1", "i2", "f4", "pictures", "square", "pairs", "f0", "names")
random = np.random.default_rng(0)  # the script's own generators are left as they are


@functools.cache
def kind_of(name: str) -> Kind | None:
    """A name is a first guess, which the search may overturn."""
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, snake)), None)


def rows() -> int:
    return choices.size(ROWS, 211, MANY_ROWS, 70001)


def length() -> int:
    """Of a text in words, or of any other sequence within a row."""
    return choices.size("length", 11, 131)


def classes() -> int:
    """Two suit every classifier."""
    return choices.size("classes", 2, 10, 101)


def labels(shape: Any = None) -> Any:
    return random.integers(classes(), size=shape) + choices.choose("first label", 0, 1)


def ids(shape: Any = None) -> Any:
    """0 is often padding."""
    return random.integers(1, max(choices.size("ids", 97, 2, 5), 2), size=shape)


def words() -> str:
    return " ".join(map(str, ids(length())))


def cell(kind: Kind, row: int = 0) -> Any:
    """One value of a row, of a plain type."""
    match kind:
        case "label":
            return int(labels())
        case "id":
            return int(ids())
        case "text":
            return words()
        case "path":
            return f"{row}.png"
        case "date":
            return str(np.datetime64("2020-01-01T00:00:00") + np.timedelta64(row, "h")).replace("T", " ")
        case "tokens":
            return ids(length()).tolist()
        case "box":
            return [10, 20, 110, 120]
        case "count":
            return 1
    return float(random.uniform(0.05, 1))


def array(name: str, first_form: str = "f2", is_in_a_row: bool = False) -> Any:
    """Nothing tells an array's form, so that is searched for. `f3` has three axes of floats, `i1` one of labels."""
    form = choices.choose(f"form of {name}", first_form, *_FORMS)
    if form == "pictures":
        side = choices.size(f"side of {name}", 32, 28)
        return random.integers(256, size=(rows(), side, side, 3)[is_in_a_row:], dtype=np.uint8)
    if form == "square":
        side = choices.size(f"side of {name}", 13, rows())
        return np.maximum(random.random((side, side)) < 0.3, np.eye(side)).astype("f4")
    if form == "names":
        return np.array([cell("path", row) for row in range(rows())], "S")
    if form == "pairs":
        return ids((rows(), 2))
    primes = (length() if is_in_a_row else 13, 131, 137)[: max(int(form[1]) - (not is_in_a_row), 0)]
    shape = [choices.size(f"axis {axis} of {name}", prime, 1009) for axis, prime in enumerate(primes)]
    shape = [rows()] * (not is_in_a_row and form != "f0") + shape
    if form[0] == "f":
        return random.random(shape, "f4")
    return np.asarray(labels(shape) if len(shape) < 2 else ids(shape))


def first_form(request: Request, *names: str) -> str:
    stem = re.split(r"[/\\]", request.what)[-1].partition(".")[0]
    if any(re.search(r"(\b|_)adj", name, re.I) for name in (*names, stem)):
        return "square"
    kinds = list(map(kind_of, names or [stem]))
    return "i1" if "label" in kinds else "names" if names and kinds[-1] == "path" else "f2"


def described(made: Any) -> str:
    return f"{made.dtype.kind}{8 * made.dtype.itemsize}[{','.join(map(str, made.shape))}]"
