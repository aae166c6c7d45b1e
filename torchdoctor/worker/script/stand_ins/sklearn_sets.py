"""The data sets that scikit-learn downloads. The small ones come with it."""

import functools
import importlib
from typing import Any

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking, choices, published, values

_HOUSING = ["MedInc", "HouseAge", "AveRooms", "AveBedrms", "Population", "AveOccup", "Latitude", "Longitude"]
# Samples, features and classes, as its user guide gives them. No features means text, and no classes a regression.
_FORMS = {
    "fetch_california_housing": (20_640, 8, 0),
    "fetch_covtype": (published.FEW, 54, 7),
    "fetch_olivetti_faces": (400, 4096, 40),
    "fetch_lfw_people": (published.FEW, 2914, 7),
    "fetch_20newsgroups": (published.FEW, 0, 20),
    "fetch_openml": (70_000, 784, 10),  # MNIST and its like; any other is guessed
}


def install() -> None:
    patches.when_imported("sklearn.datasets", _patch)


def _patch(datasets: Any) -> None:
    for name in _FORMS:
        patches.around(datasets, name)(functools.partial(_fetch, name))


def _fetch(fetcher: str, real: Any, *args: Any, **options: Any) -> Any:
    which = str((*args, options.get("name") or options.get("data_id") or "")[0]) if fetcher == "fetch_openml" else ""
    try:
        with asking.paused():
            return real(*args, **{"n_retries": 1, "delay": 0.01} | options)  # or it waits, and tries again
    except OSError:
        if not (request := asking.ask(f"{fetcher} {which}".strip())):
            raise
    count, features, classes = _FORMS[fetcher]
    if is_guessed := bool(which) and "mnist" not in which.lower():
        count, features, classes = values.rows(), choices.size(f"features of {which}", 13), values.classes()
    count = published.length(count)
    data = values.random.random((count, features)) if features else [values.words() for _ in range(count)]
    target = values.random.permutation(count) % classes if classes else values.random.uniform(0.15, 5, count)
    form = values.described(data) if features else f"{count:,} texts"
    request.gave(
        form + f" in {classes} classes" * bool(classes), MadeUp.SIZES if is_guessed or not features else MadeUp.VALUES
    )
    target = (target + (fetcher == "fetch_covtype")).astype(str if which else target.dtype)
    return _packed(fetcher, data, target, classes, options)


def _packed(fetcher: str, data: Any, target: Any, classes: int, options: dict[str, Any]) -> Any:
    width = 0 if isinstance(data, list) else data.shape[1]
    names = _HOUSING if width == len(_HOUSING) else [f"feature{number}" for number in range(width)]
    rest = {"feature_names": names, "target_names": list(map(str, range(classes))), "DESCR": "", "frame": None}
    if "faces" in fetcher or "people" in fetcher:
        rest["images"] = data.reshape((-1, 64, 64) if "faces" in fetcher else (-1, 62, 47))
    if options.get("as_frame", fetcher == "fetch_openml"):
        pandas = importlib.import_module("pandas")
        data, target = (
            pandas.DataFrame(data, columns=names),
            pandas.Series(target, name="class" if classes else "MedHouseVal"),
        )
        rest["frame"] = pandas.concat([data, target], axis=1)
    bunch = importlib.import_module("sklearn.utils").Bunch(data=data, target=target, **rest)
    return (data, target) if options.get("return_X_y") else bunch
