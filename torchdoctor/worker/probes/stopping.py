"""Whose fault an exception in a probe is: the model's, a guess's, this machine's or the simulator's."""

import contextlib
from collections.abc import Iterator

from torchdoctor.records.crash import Phase
from torchdoctor.records.reasons import Gap
from torchdoctor.worker import channel
from torchdoctor.worker.blame import failures
from torchdoctor.worker.devices import half_precision
from torchdoctor.worker.subject.subject import Subject, has_values
from torchdoctor.worker.tracing import holdings, sites
from torchdoctor.worker.tracing.tracer import failed_calls


class Stopped(Exception):
    """A probe cannot go on. Its text is the reason, or empty if a finding has said it all."""


@contextlib.contextmanager
def reporting_failures(subject: Subject, during: Phase) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except (Exception, SystemExit) as error:
        channel.debug(error)
        cause = subject.builder.session.root_cause(error)
        if not _is_the_models(cause, subject, during):
            raise Stopped(
                Gap("probe-failed", detail=f"{during} on {subject.device}", cause=failures.reason(cause))
            ) from error
        channel.send(failures.describe(cause, during))
        raise Stopped from error


def _is_the_models(error: BaseException, subject: Subject, during: Phase) -> bool:
    if failures.is_of_the_machine(error) or failures.is_our_own(error) or isinstance(error, NotImplementedError):
        return False
    if during == "eval mode" and subject.recipe.guessed:  # it may want other inputs there
        return False
    if subject.device != "cpu" and half_precision.is_refusal(error):  # under the model's own autocast
        return True
    if subject.device != "cpu" or not has_values(holdings.state_of(subject.model)):
        # The same code has run on the CPU, so a failure inside torch is more likely a limit of ours.
        frames = sites.frames_of(error)
        return not failed_calls(error) and bool(frames) and sites.is_users(frames[0].f_code.co_filename)
    return True
