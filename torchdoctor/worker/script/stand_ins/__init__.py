"""Made-up data of the right form, for a read or a download that has failed. One file for each kind of source."""

from torchdoctor.records.job import Script
from torchdoctor.worker.script.stand_ins import (
    arguments,
    arrays,
    asking,
    audio,
    audio_sets,
    batches,
    choices,
    downloads,
    files,
    folders,
    hub_sets,
    images,
    last_resort,
    loggers,
    records,
    removed,
    sklearn_sets,
    tables,
    tokenizers,
    vision_sets,
    weights,
)

_SOURCES = (
    *(folders, files, downloads, images, audio, arrays, records, tables, weights),
    *(vision_sets, audio_sets, sklearn_sets, hub_sets, tokenizers, loggers, arguments),
)


def install(script: Script, at_any_size: bool = True) -> None:
    """With no choices, what is missing is only noted. `at_any_size`: a small network may replace an unknown one."""
    for source in _SOURCES:
        source.install()
    weights.install_pretrained(at_any_size)
    if script.choices is not None:
        asking.state.may_answer = True
        choices.adopt(script.choices)
        batches.install()
        last_resort.install()
        removed.install()


def install_for_constructors() -> None:
    """For `check`, which reads no data set. A constructor may still read word vectors, or a checkpoint."""
    for source in files, arrays, records, tables, weights:
        source.install()
    asking.state.may_answer = asking.state.only_constructors = True
