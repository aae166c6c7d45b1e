"""Arguments in; a report and an exit status out. One file for each command."""

import importlib
from typing import Annotated

import typer

from torchdoctor import __version__
from torchdoctor.cli.endings import plain_errors

_COMMANDS = ("check", "run", "memplan", "init", "explain", "env", "calibrate")


def application(first_word: str = "") -> typer.Typer:
    """With only the command that is asked for, if there is one: the others' options take long to set up."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_torchdoctor)
    for name in [first_word] if first_word in _COMMANDS else _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        app.command(cls=getattr(module, "Command", None))(plain_errors(getattr(module, name)))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"torchdoctor {__version__}")
        raise typer.Exit


def _torchdoctor(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Find the line at fault in a PyTorch model, in seconds, with no GPU.

    \b
    Examples:
      torchdoctor check model.py
      torchdoctor run train.py -- --lr 3e-4
      torchdoctor memplan model.py --gpu t4
      torchdoctor init
    """
