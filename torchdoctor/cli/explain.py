"""`torchdoctor explain`."""

import sys
from typing import Annotated

import typer

from torchdoctor import rules
from torchdoctor.cli.completion import completing
from torchdoctor.reporters import rule_pages
from torchdoctor.reporters.console import console_for

_RULES = completing(rules.names)


def explain(
    rule: Annotated[
        str | None, typer.Argument(metavar="[RULE]", help="Such as gradient-cut.", autocompletion=_RULES)
    ] = None,
) -> None:
    """Show one rule's page, or the list of rules.

    \b
    Examples:
      torchdoctor explain
      torchdoctor explain gradient-cut
    """
    console = console_for(sys.stdout)
    if rule is None:
        rule_pages.print_list(rules.every(), console)
    else:
        rule_pages.print_page(rules.named(rule), console)
