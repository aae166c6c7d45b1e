"""Where no file's stand-in gets a Dataset to work, its loader yields batches of what the model and the loss ask for."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset, Dataset

from torchdoctor.records.inputs import TensorSpec, parse_input
from torchdoctor.records.stand_ins import Choices, MadeUp
from torchdoctor.worker import channel, compat, patches
from torchdoctor.worker.blame.requirements import requirements_of
from torchdoctor.worker.providers import flags
from torchdoctor.worker.providers.guess import repairs as guesses
from torchdoctor.worker.providers.guess import vocabulary
from torchdoctor.worker.providers.guess.search import Search
from torchdoctor.worker.script.stand_ins import asking, choices, usage, values
from torchdoctor.worker.script.stand_ins.asking import Request
from torchdoctor.worker.script.stand_ins.unknown import Unknown
from torchdoctor.worker.subject.subject import Subject
from torchdoctor.worker.tracing import sites
from torchdoctor.worker.tracing.containers import tensors_within
from torchdoctor.worker.tracing.events import is_loss
from torchdoctor.worker.tracing.storages import dtype_name
from torchdoctor.worker.tracing.tracer import failed_calls, failed_modules

REPLACED = "replaced data sets"
SEARCH_SECONDS = 5
_REQUEST = "_torchdoctor_request"
_LABELS = TensorSpec("i64", (1,), below=2, batch_axis=0)
_PICTURES = TensorSpec("f32", (1, 3, 64, 64), below=1, batch_axis=0)
_TOKENS = TensorSpec("i64", (1, 11), below=5, batch_axis=0)
_loaded: list[type] = []  # the classes of the user's own that DataLoaders were given
_fields: dict[str, TensorSpec] = {}


def install() -> None:
    def subclassed(kind: type, *args: Any, **kwargs: Any) -> None:
        super(Dataset, kind).__init_subclass__(*args, **kwargs)
        if _name(kind) in choices.learned(REPLACED, ()):
            _replace(kind)

    if choices.learned(REPLACED):
        patches.replace(Dataset, __init_subclass__=classmethod(subclassed))


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _replace(kind: Any) -> None:
    @patches.around(kind, "__init__")
    def init(real: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        with channel.tolerating():  # it may have set what the script reads from it, such as the number of classes
            real(dataset, *args, **kwargs)
        site = sites.here()
        assert site
        vars(dataset)[_REQUEST] = Request(kind.__name__, site)
        vars(dataset)[_REQUEST].gave("batches of what the model asks for", MadeUp.AXES)

    patches.replace(
        kind, __len__=lambda _: values.rows(), __getitem__=lambda self, _: _sample(self), __getattr__=_attribute
    )


def _sample(dataset: Any) -> Any:
    return Batch(vars(dataset)[_REQUEST], None)


def _attribute(dataset: Any, name: str) -> Any:
    if name.startswith("_") or _REQUEST not in vars(dataset) or not asking.is_asked_by_project():
        raise AttributeError(name)
    if values.kind_of(name) == "count":
        return int(vocabulary.number_for(name, vocabulary.SCALES[0]))
    if values.kind_of(name) == "label":
        return list(range(10)) if "class" in name else values.labels(values.rows()).tolist()
    return Unknown.of(Request(f"{type(dataset).__name__}.{name}", vars(dataset)[_REQUEST].site))


def _within(dataset: Any) -> Iterator[Any]:
    yield dataset
    for part in dataset.datasets if isinstance(dataset, ConcatDataset) else [vars(dataset).get("dataset")]:
        yield from _within(part) if isinstance(part, Dataset) else ()


def take_over(arguments: dict[str, Any]) -> None:
    """Change those of a DataLoader."""
    parts = list(_within(arguments["dataset"])) if hasattr(arguments["dataset"], "__dict__") else []
    _loaded.extend(type(part) for part in parts if _is_users(type(part)))
    if request := next(filter(None, (vars(part).get(_REQUEST) for part in parts)), None):
        is_sampled = arguments.get("batch_sampler") is not None
        size = choices.choose("samples in a batch", 6, 60) if is_sampled else arguments["batch_size"]
        arguments.update(batch_size=size, batch_sampler=None, sampler=None, shuffle=False)
        arguments["collate_fn"] = lambda samples: Batch(request, len(samples))


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "<"
    return issubclass(kind, Dataset) and sites.is_users(file)


class Batch:
    """It has whichever fields the script takes from it. With no size, it is one sample."""

    def __init__(self, request: Request, size: int | None, device: Any = "cpu") -> None:
        self._request, self._size, self._device = request, size, device
        self._made: dict[Any, Any] = {}

    def __new__(cls, request: Request, size: int | None, device: Any = "cpu") -> Any:
        cls.__init__(batch := super().__new__(cls), request, size, device)
        return batch[0] if choices.choose("a batch is one tensor", False, True) else batch

    def _field(self, key: Any, name: str) -> Any:
        if key not in self._made:
            kind = values.kind_of(name)
            is_target = kind == "label" or (kind is None and isinstance(key, int) and key > 0)
            first = _LABELS if is_target or kind == "id" else _TOKENS if kind in ("tokens", "text") else _PICTURES
            spec = _fields[f"field {key}"] = choices.choose(f"field {key}", first, _PICTURES, _LABELS, _TOKENS)
            (sized,) = guesses.rebatched((spec,), self._size or 1)
            made = flags.make(sized, torch.Generator().manual_seed(int(values.random.integers(1 << 30))))
            self._made[key] = (made if self._size else made[0]).to(self._device)
            shapes = (
                f"{guesses.rebatched((each,), self._size or 1)[0]}".replace("B=", "") for each in _fields.values()
            )
            self._request.gave(f"batches of {', '.join(shapes)}", MadeUp.AXES)
        return self._made[key]

    def __getitem__(self, key: Any) -> Any:
        return self._field(key, key if isinstance(key, str) else usage.receiver())

    def __setitem__(self, key: Any, value: Any) -> None:
        self._made[key] = value

    def __len__(self) -> int:
        return int(choices.choose("fields in a batch", 2, 3, 4, 5))

    def __iter__(self) -> Iterator[Any]:
        return (self._field(place, name) for place, name in enumerate(usage.unpacked() or [""] * len(self)))

    def __contains__(self, _: Any) -> bool:
        return True

    def keys(self) -> list[str]:
        return ["input_ids", "attention_mask", "labels"]

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self.keys()]

    def to(self, device: Any, **_: Any) -> Any:
        return Batch(self._request, self._size, device)


def offer(error: BaseException | None) -> Choices:
    """The data set that has failed, else those that the script's batches came from."""
    owners = (frame.f_locals.get("self") for frame in (sites.frames_of(error) if error else ()))
    failing = [type(owner) for owner in owners if _is_users(type(owner))]
    known = choices.learned(REPLACED, ())
    new = tuple(dict.fromkeys(name for name in map(_name, failing[-1:] or _loaded) if name not in known))
    return ((REPLACED, (*known, *new)),) if new and (asking.missed or isinstance(error, OSError)) else ()


def repairs(error: BaseException) -> Iterator[Choices]:
    if not choices.learned(REPLACED):
        return
    yield from filter(None, [offer(error)])
    calls, modules = failed_calls(error), failed_modules(error)
    with channel.tolerating():
        if calls and is_loss(calls[-1]) and len(tensors := calls[-1].tensors()) > 1:
            yield from _for_the_loss(calls[-1].name, *tensors[:2])
        elif modules and next(modules[-1][0].parameters(), None) is not None:
            yield from filter(None, [_for_the_model(*modules[-1])])
    for repaired in guesses.repaired(tuple(_fields.values()), requirements_of(error), None):
        yield tuple(zip(_fields, repaired, strict=True))


def _field_like(tensor: torch.Tensor, among: list[str]) -> str | None:
    with compat.functions_off():
        form = dtype_name(tensor.dtype), tuple(tensor.shape[1:])
    return next((name for name in among if (_fields[name].dtype, _fields[name].shape[1:]) == form), None)


def _for_the_loss(loss: str, output: torch.Tensor, target: torch.Tensor) -> Iterator[Choices]:
    takes_classes = loss in ("cross_entropy", "nll_loss")
    spec = (
        replace(_LABELS, shape=(1, *output.shape[2:]))
        if takes_classes
        else replace(_PICTURES, shape=(1, *output.shape[1:]))
    )
    yield ((_field_like(target, [*_fields][::-1]) or [*_fields][-1], spec),)


def _for_the_model(model: nn.Module, given: tuple[Any, ...]) -> Choices:
    """The search that `check` makes for a model's inputs."""
    with channel.held_back():
        found = Search(Subject(model.cpu(), inspect.getfile(type(model))), SEARCH_SECONDS, []).run()
    wanted = guesses.specs_in(tuple(parse_input(text).value for text in found or ()))
    changes: dict[str, TensorSpec] = {}
    for tensor, spec in zip(tensors_within(given), wanted, strict=False):
        free = [name for name in _fields if name not in changes]
        if name := _field_like(tensor, free) or next(iter(free), None):
            changes[name] = replace(spec, batch_axis=0)
    return tuple(changes.items())
