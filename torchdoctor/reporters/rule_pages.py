"""The rules' own documentation, for `explain` and for `docs/rules.md`."""

import itertools
from collections.abc import Sequence

from rich.console import Console

from torchdoctor.reporters.console import print_hanging, text
from torchdoctor.rules import Rule, every


def print_list(rules: Sequence[Rule], console: Console) -> None:
    width = max(len(rule.name) for rule in rules) + 2
    for family, members in itertools.groupby(rules, lambda rule: rule.family):
        console.print(text((family.value, "bold")))
        for rule in members:
            print_hanging(console, text((f"  {rule.name:<{width}}", "cyan")), text(rule.summary))


def print_page(rule: Rule, console: Console) -> None:
    console.print(text((rule.name, "bold cyan"), (f"  ({rule.family.value})", "dim")))
    for block in rule.page.replace("\n## ", "\n\n## ").split("\n\n"):
        lines = block.strip("\n").split("\n")
        if lines[0].startswith("## "):
            console.print()
            console.print(text((lines.pop(0).removeprefix("## "), "bold")))
        if lines and lines[0].startswith("    "):
            console.print("\n".join(lines), style="green")
        elif lines:
            print_hanging(console, text(), text(" ".join(lines)))


def as_markdown(rules: Sequence[Rule]) -> str:
    pages = [
        "# Rules\n\nGenerated from the rules' docstrings by `make docs`. `torchdoctor explain RULE` shows the same."
    ]
    for family, members in itertools.groupby(rules, lambda rule: rule.family):
        pages.append(f"## {family.value}")
        for rule in members:
            sections = (section.partition("\n") for section in rule.page.split("\n## ")[1:])
            pages += [
                f"### {rule.name}",
                rule.summary,
                *(f"**{name}**\n\n{body.rstrip()}" for name, _, body in sections),
            ]
    return "\n\n".join(pages) + "\n"


if __name__ == "__main__":
    print(as_markdown(every()), end="")
