"""Tokenizers whose files cannot be had: real ones of the same library, with a small vocabulary."""

import importlib
import re
from typing import Any

from torchdoctor.records.stand_ins import MadeUp
from torchdoctor.worker import patches
from torchdoctor.worker.script.stand_ins import asking

NUMERALS = 250
_SPECIAL = {
    "pad": "[PAD]",
    "unk": "[UNK]",
    "cls": "[CLS]",
    "sep": "[SEP]",
    "mask": "[MASK]",
    "bos": "<s>",
    "eos": "</s>",
}
_CHAT = "{% for message in messages %}{{ message.role }} {{ message.content }} </s> {% endfor %}"


def install() -> None:
    patches.when_imported("transformers.tokenization_utils_base", lambda module: _patch(module.PreTrainedTokenizerBase))
    patches.when_imported("transformers.models.auto.tokenization_auto", lambda module: _patch(module.AutoTokenizer))
    patches.when_imported("tiktoken", _patch_tiktoken)
    patches.when_imported("nltk.tokenize", lambda module: patches.around(module, "sent_tokenize")(_sentences))
    patches.when_imported("spacy", _patch_spacy)


def _patch(kind: Any) -> None:
    load = kind.from_pretrained.__func__

    def from_pretrained(owner: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        name, failure = pretrained_model_name_or_path, None
        try:
            with asking.paused():
                found = load(owner, name, *args, **kwargs)
        except (OSError, ValueError, TypeError) as error:
            failure = error
        else:
            if len(found) > len(found.all_special_tokens):  # with no files, transformers 5 makes an empty one
                return found
        if request := asking.ask(f"the tokenizer {name}"):
            request.gave(f"one of {NUMERALS + len(_SPECIAL)} words", MadeUp.SIZES)
            return _of_numerals(kwargs)
        if failure:
            raise failure
        return found

    patches.replace(kind, from_pretrained=classmethod(from_pretrained))


def _of_numerals(options: dict[str, Any]) -> Any:
    library, words = importlib.import_module("tokenizers"), [*_SPECIAL.values(), *map(str, range(NUMERALS))]
    core = library.Tokenizer(library.models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    core.pre_tokenizer = library.pre_tokenizers.Whitespace()
    kept = {"model_max_length": 512} | {
        key: options[key] for key in ("model_max_length", "padding_side") if key in options
    }
    special = {f"{role}_token": token for role, token in _SPECIAL.items()}
    fast = importlib.import_module("transformers").PreTrainedTokenizerFast
    return fast(tokenizer_object=core, chat_template=_CHAT, **special, **kept)


def _patch_tiktoken(tiktoken: Any) -> None:
    @patches.around(tiktoken, "get_encoding", "encoding_for_model")
    def encoding(real: Any, name: str) -> Any:
        try:
            return real(name)
        except OSError:
            if not (request := asking.ask(f"the tokenizer {name}")):
                raise
        request.gave("one token for each byte", MadeUp.SIZES)
        ranks = {bytes([byte]): byte for byte in range(256)}
        return tiktoken.Encoding(name, pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 256})


def _sentences(real: Any, text: str, *args: Any, **kwargs: Any) -> Any:
    """`word_tokenize` calls this too."""
    if not any(each.what == "nltk's punkt" for each in asking.given()):  # looking for it is slow
        try:
            return real(text, *args, **kwargs)
        except LookupError:
            if not (request := asking.ask("nltk's punkt")):
                raise
        request.gave("a split at each full stop", MadeUp.SIZES)
    return re.split(r"(?<=[.!?])\s+", text)


def _patch_spacy(spacy: Any) -> None:
    @patches.around(spacy, "load")
    def load(real: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(name, *args, **kwargs)
        except OSError:
            if not (request := asking.ask(f"the spaCy pipeline {name}")):
                raise
        request.gave("its tokenizer alone", MadeUp.SIZES)
        return spacy.blank(str(name)[:2])
