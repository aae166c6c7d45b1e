"""The words for each reason why something was not checked."""

from collections.abc import Sequence

from torchdoctor.records.allocations import Assumption
from torchdoctor.records.progress import Remark
from torchdoctor.records.reasons import Code, Reason
from torchdoctor.source import places

MOST_SHOWN = 3
WORDS: dict[Code, str] = {
    "exception": "{subject}{at}: {detail}",
    "missing-package": "it needs `{subject}`, which is not installed (pip install {detail})",
    "missing-module": "it imports `{subject}`, which was not found: add its folder to PYTHONPATH",
    "only-a-folder": "it needs `{subject}`, and found only a folder of that name",
    "skipped-statement": "the statement{at} {detail}, so `check` does not run it",
    "needs-gpu": "{detail} needs a real GPU{at}",
    "old-torch": "torch {detail} lacks `{subject}`",
    "unwatchable": "{detail} cannot be watched{at}",
    "device-refused": "the device refused `{detail}`{at}",
    "other-device": "{subject} is wanted{at}, and {detail} is being simulated: choose another with --device",
    "unreadable": "{detail}",
    "skipped-cell": "cell {detail} is not valid Python, so it was left out",
    "too-many-models": "it has more than {detail} models, which is the limit for one file",
    "no-model": "the file defines no nn.Module with a forward, and builds no model",
    "not-a-model": "{detail}",
    "flag-does-not-fit": "`{subject}` does not fit {detail}",
    "not-built": "it could not be built{detail}",
    "forward-failed": "forward could not run",
    "forward-is-a-stub": "its forward never returns ({cause}): if other methods are used, try `torchdoctor run`",
    "no-guess-ran": "no guess got through forward; the nearest raised {cause}",
    "guess-gives-nan": "the guessed arguments give {detail} in the constructor{at}: give your own with --init",
    "untraced-nan": "a NaN came out, and where it was born could not be traced",
    "no-values": "too large to compute here, so values were not checked: {detail}{at}",
    "probe-failed": "{detail} could not run",
    "broken-backward": "backward fails on {detail}",
    "raised": "{subject} in {detail}",
    "killed": "the process was killed by {subject} while {detail}",
    "exited": "the process exited with status {detail}",
    "unfinished": "{detail} did not finish",
    "timeout": "timed out {detail}{at} (--timeout)",
    "interrupted": "interrupted while {detail}",
    "internal-error": "torchdoctor could not finish {detail}, which is no fault of the code's",
    "script-exited": "the script exited with {detail}",
    "script-stopped": "the script stopped with {subject}, after {detail}",
    "needs-network": "the script needs {detail}: pass --allow-network ({cause})",
    "needs-writes": "the script may write from native code, which cannot be diverted: pass --allow-writes ({cause})",
    "needs-ranks": "the script expects torchrun: pass --nproc-per-node ({cause})",
    "unwatched-processes": "the script's other processes were not watched: on Linux, try --nproc-per-node",
    "oversized": "stopped at a tensor of {detail}, as the device would have",
    "no-plan": "{detail}",
    "needs-data": "the script needs `{subject}`{at}: supply it, or drop --no-stand-in ({cause})",
    "stood-in": "the script would not run as it is, without `{detail}`{at}: --stand-in accepts the stand-ins",
    "no-stand-in-fits": "no stand-in got past {cause}{detail}. If that is for want of `{subject}`{at}, supply it",
    "needs-arguments": "the script refuses its arguments, which go after `--`: {detail}",
    "needs-settings": "the script needs the settings file `{subject}`{at}, which is never made up",
    "no-step": "the script ended with no training step",
    "device-assertion": "a kernel failed an assertion on the real {subject} device, and none did on the simulated one",
    "disk-full": "the disk of the scratch folder {detail} is full: make room, or set TMPDIR",
    "stuck": "it made no headway in {detail} s{at}",
}
NO_SPREAD = {
    "no-batch": "the inputs are no batch of samples",
    "not-finite": "the output is not finite to begin with",
    "reshaped": "the rows of the output are not the samples",
    "stateful": "the model keeps state, so two calls on the same input differ",
    "refused": "the model refuses a NaN",
    "integers": "the inputs are integers, and no embedding takes them as they are",
    "no-sample-axis": "the output has no axis for the samples",
}


def words(said: Reason | Remark | Assumption) -> str:
    """A cause follows a colon, unless the words have a place for it."""
    cause = words(said.cause) if said.cause else ""
    if not isinstance(said, Reason):
        return ": ".join(filter(None, (said.text, cause)))
    template, at = WORDS[said.code], f" at {places.file_and_line(said.at)}" if said.at else ""
    template += ": {cause}" * ("{cause}" not in template)
    return template.format(subject=said.subject, detail=said.detail, at=at, cause=cause).rstrip(": ")


def joined(reasons: Sequence[Reason | None]) -> str | None:
    texts = list(dict.fromkeys(words(reason) for reason in reasons if reason))
    return "; ".join(texts[:MOST_SHOWN] + [f"and {len(texts) - MOST_SHOWN} more"] * (len(texts) > MOST_SHOWN)) or None
