"""Version 1 of the baseline stored a gap as the sentence that was printed. These are that release's words, frozen."""

import re

_PHRASES = {
    "exception": r"\b([A-Z]\w+)(?= at \S|[:;)]|$)",
    "missing-package": r"it needs `(\S+)`, which is not installed",
    "missing-module": r"it imports `(\S+)`",
    "only-a-folder": r"it needs `(\S+)`, and found only",
    "skipped-statement": r"so `check` does not run it",
    "needs-gpu": r"needs a real GPU|takes only CUDA tensors",
    "old-torch": r"torch \S+ lacks `(\S+)`",
    "unwatchable": r"while it is watched|cannot be watched",
    "device-refused": r"the device refused",
    "other-device": r"(\w+) is not available: torchdoctor is simulating",
    "unreadable": r"^(?:syntax error|cannot read)|is (?:not UTF-8|not Python|not a Jupyter|nested too|over the limit)",
    "too-many-models": r"models is over the limit",
    "no-model": r"defines no nn.Module|no model was found",
    "not-a-model": r"defines no `|not an nn.Module|not a model|has n\w+ `forward`",
    "flag-does-not-fit": r"`(--\w+)` does not fit",
    "not-built": r"it could not be built",
    "forward-failed": r"forward could not run:",
    "forward-is-a-stub": r"its forward never returns",
    "no-guess-ran": r"no guess got through",
    "guess-gives-nan": r"the guessed arguments give",
    "untraced-nan": r"could not be traced",
    "no-values": r"too large to compute here|had no room for",
    "probe-failed": r"could not (?:run|be sized|be compared)|16 was not checked",
    "broken-backward": r"backward fails on",
    "raised": r"(\w+) in (?:construction|forward|backward|eval mode|the script|a DataLoader worker)",
    "killed": r"was killed by (\w+)",
    "exited": r"the process exited",
    "unfinished": r"did not finish",
    "timeout": r"\(--timeout\)",
    "internal-error": r"torchdoctor could not finish|a limit of torchdoctor",
    "script-exited": r"the script exited",
    "script-stopped": r"the script stopped with (\w+)",
    "needs-network": r"pass --allow-network",
    "needs-writes": r"pass --allow-writes",
    "needs-ranks": r"expects torchrun",
    "unwatched-processes": r"spawns were not watched|only on Linux",
    "oversized": r"stopped at a tensor",
}


def gap_keys(sentence: str) -> frozenset[str]:
    found = ((code, match) for code, phrase in _PHRASES.items() for match in re.finditer(phrase, sentence))
    return frozenset(": ".join((code, *match.groups())) for code, match in found)
