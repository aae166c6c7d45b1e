"""How long the script means to run: from the loops around the line that is running, or from its trainer."""

import ast
import math
import traceback
from dataclasses import dataclass
from typing import Any

from torchdoctor.records.common import Span
from torchdoctor.source import syntax
from torchdoctor.source.milestones import nest_at
from torchdoctor.worker import channel
from torchdoctor.worker.script import scopes

_PASSING_ON = {"tqdm", "enumerate", "track", "progress_bar", "iter"}
_HARMLESS = {"len", "int", "min", "max", "range"}


@dataclass(frozen=True)
class Round:
    """One `for` or `while`."""

    at: Span
    count: int | None


def rounds() -> list[Round]:
    """The outermost first."""
    found = []
    for frame in reversed(scopes.user_frames()):
        for loop in (each.node for each in reversed(nest_at(Span(frame.f_code.co_filename, frame.f_lineno)))):
            if isinstance(loop, ast.For | ast.While):
                count = (
                    _count(loop.iter, frame.f_globals | scopes.locals_of(frame)) if isinstance(loop, ast.For) else None
                )
                found.append(Round(Span(frame.f_code.co_filename, loop.lineno), count))
    return found


def _count(items: ast.expr, scope: dict[str, Any]) -> int | None:
    while isinstance(items, ast.Call) and syntax.last_name(items.func) in _PASSING_ON and items.args:
        items = items.args[0]
    if isinstance(items, ast.Call) and syntax.last_name(items.func) == "trange":
        items = ast.Call(ast.Name("range", ast.Load()), items.args, [])
    with channel.tolerating():
        return len(value_of(items, scope))
    return None


def value_of(expression: ast.expr, scope: dict[str, Any]) -> Any:
    """Raises, rather than call anything of the script's."""
    if any(syntax.dotted(node.func) not in _HARMLESS for node in ast.walk(expression) if isinstance(node, ast.Call)):
        raise ValueError("it makes a call")
    return eval(compile(ast.fix_missing_locations(ast.Expression(expression)), "<plan>", "eval"), scope)


def product(some: list[Round]) -> int | None:
    counts = [each.count for each in some if each.count]
    return math.prod(counts) if some and len(counts) == len(some) else None


def trainer() -> tuple[str, Any]:
    """The library whose loop is running, and its trainer."""
    for frame, _ in traceback.walk_stack(None):
        library = frame.f_globals.get("__name__", "").partition(".")[0].removeprefix("pytorch_")
        if (library, frame.f_code.co_name) in (("lightning", "fit"), ("transformers", "train")):
            return library, frame.f_locals["self"]
    return "", None


def of_trainer() -> tuple[int, int] | None:
    """Its epochs and its updates."""
    library, running = trainer()
    if library == "transformers":
        return running.state.num_train_epochs, running.state.max_steps
    if library == "lightning" and math.isfinite(each := running.num_training_batches / running.accumulate_grad_batches):
        updates = running.max_steps if running.max_steps > 0 else math.ceil(each) * running.max_epochs
        return (math.ceil(updates / math.ceil(each)), updates) if updates > 0 else None
    return None


def make_trainer_validate() -> bool:
    """After this step, if it means to at all."""
    library, running = trainer()
    if library == "transformers" and running.args.eval_strategy != "no":
        running.control.should_evaluate = True
        return True
    if library == "lightning" and running.enable_validation:
        running.val_check_batch = running.check_val_every_n_epoch = 1
        return True
    return False
