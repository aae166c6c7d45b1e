"""Arguments in; a report and an exit status out. One file for each command."""

from typing import Annotated

import typer

from torchdoctor import __version__
from torchdoctor.cli import check, env, explain, init, memplan, run
from torchdoctor.cli.terminal import plain_errors

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in check.check, run.run, memplan.memplan, init.init, explain.explain, env.env:
    app.command()(plain_errors(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"torchdoctor {__version__}")
        raise typer.Exit


@app.callback()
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
