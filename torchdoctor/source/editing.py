"""Edits that touch no more text than they must. One that the code's layout rules out is None, and so is no mend."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchdoctor.records.common import Span
from torchdoctor.records.fixes import Edit, Keeps, Mend
from torchdoctor.source import reading, syntax
from torchdoctor.source.code import Code, imports, text_of

Edits = Sequence[Edit] | None
_REFERENCE = re.compile("\0([^\0]+)\0")  # no source file holds a NUL
_OPERATORS = (ast.BinOp, ast.UnaryOp, ast.Attribute, ast.Subscript, ast.Compare, ast.BoolOp, ast.IfExp, ast.Starred)


def mend(
    message: str, *parts: Edits, keeps: Keeps = Keeps.NOTHING, caution: str = "", is_a_guess: bool = False
) -> Iterator[Mend]:
    """None at all if a part cannot be written, or if a comment would be lost from a line that stays."""
    edits = [edit for part in parts for edit in part or ()]
    written = "".join(edit.text for edit in edits)
    replaced_texts = (old for edit in edits if not (old := text_of(edit.at)).startswith("\n"))
    loses_comment = any(found not in written for old in replaced_texts for found in re.findall("#.*", old))
    if edits and None not in parts and not loses_comment:
        added: dict[Edit, None] = {}
        spelt = [_with_names(edit, added) for edit in edits]
        yield Mend(message, (*added, *spelt), keeps, caution, is_a_guess)


def ref(name: str) -> str:
    """For an edit's text: `torch.nn.Linear` as the file's own imports spell it. One is added if there is none."""
    return f"\0{name}\0"


def _with_names(edit: Edit, added: dict[Edit, None]) -> Edit:
    return replace(edit, text=_REFERENCE.sub(lambda found: _spelt(found[1], edit.at, added), edit.text))


def _spelt(name: str, at: Span, added: dict[Edit, None]) -> str:
    module = Code(at.file, reading.tree_or_empty(at.file))
    known = {alias: full for alias, (full, node) in imports(at.file).items() if node in module.node.body}
    fitting = [(full, alias) for alias, full in known.items() if f"{name}.".startswith(f"{full}.")]
    if fitting:
        full, alias = max(fitting, key=lambda pair: len(pair[0]))
        return alias + name.removeprefix(full)
    body, root = module.node.body, name.partition(".")[0]
    is_import = (node for node in body if isinstance(node, ast.Import | ast.ImportFrom))
    ordinary = (node for node in is_import if getattr(node, "module", "") != "__future__" and node.lineno <= at.line)
    anchor = next((node for node in ordinary if root != "torch" or "torch" in ast.unparse(node)), None)
    anchor = anchor or next((n for n in body if n.end_lineno >= at.line), body[-1])
    line = min([anchor.lineno, *(each.lineno for each in getattr(anchor, "decorator_list", ()))])
    added[Edit(Span(at.file, line, 1, line, 1), f"import {root}\n")] = None
    return name


def quoted(code: Code, text: str) -> str:
    """In the quotes that the file prefers."""
    marks = [each.text[-1] for each in code.module.within(ast.Constant) if isinstance(each.node.value, str)]
    mark = "'" if marks.count("'") > marks.count('"') else '"'
    return mark + text + mark


def _start(at: Span) -> Span:
    return Span(at.file, at.line, at.column, at.line, at.column)


def _end(at: Span) -> Span:
    return Span(at.file, at.end_line, at.end_column, at.end_line, at.end_column)


def _between(first: Span, second: Span) -> Span:
    return Span(first.file, first.end_line, first.end_column, second.line, second.column)


def _end_of_line(file: str, line: int) -> Span:
    return Span(file, line, column := len(reading.lines(file)[line - 1]) + 1, line, column)


def replaced(code: Code, text: str) -> Edits:
    return [Edit(code.span, text)]


def wrapped(code: Code, opening: str, closing: str = ")") -> Edits:
    return [Edit(at, text) for at, text in ((_start(code.span), opening), (_end(code.span), closing)) if text]


def followed_by(code: Code, suffix: str) -> Edits:
    return wrapped(code, "", suffix) if code.as_operand == code.text else wrapped(code, "(", f"){suffix}")


def reduced_to(outer: Code, inner: Code) -> Edits:
    """`x`, for `f(x)` or `x.data`. A line that would be left as `x = x` goes."""
    if (pair := outer.assigned) and pair[1] == outer and pair[0].text == inner.text:
        return removed(outer.statement)
    needs_brackets = isinstance(outer.parent.node, _OPERATORS) or "\n" in inner.text
    return replaced(outer, inner.as_operand if needs_brackets else inner.text)


def renamed(call: Code, name: str) -> Edits:
    """Of a method, or of a function that is reached through its module."""
    if not isinstance(call.node.func, ast.Attribute):
        return None
    at = _end(call.of(call.node.func).span)
    return [Edit(replace(at, column=at.column - len(call.callee)), name)]


def with_argument(call: Code, name: str, value: str, position: int | None = None) -> Edits:
    if given := call.argument(position, name):
        return replaced(given, value)
    arguments = _arguments(call)
    if not arguments:
        closing = _end(call.span)
        return [Edit(replace(closing, column=closing.column - 1, end_column=closing.column - 1), f"{name}={value}")]
    last = arguments[-1]
    rest = text_of(_between(last.span, _end(call.span)))
    if rest.lstrip().startswith(",") and "\n" in rest and (indent := _indent(last)) is not None:
        return [Edit(_end_of_line(call.file, last.span.end_line), f"\n{indent}{name}={value},")]
    if isinstance(last.node, ast.GeneratorExp) and not rest:
        return None
    brackets = len(rest[:-1]) - len(rest[:-1].lstrip(")"))  # the argument's own
    at = _end(last.span)
    return [Edit(replace(at, column=at.column + brackets, end_column=at.column + brackets), f", {name}={value}")]


def without_keyword(call: Code, name: str) -> Edits:
    found = (call.of(keyword) for keyword in call.node.keywords if keyword.arg == name)
    return without_item(keyword, _arguments(call)) if (keyword := next(found, None)) else None


def without_item(item: Code, items: Sequence[Code]) -> Edits:
    """One of a call's arguments."""
    position, at = items.index(item), item.span
    after = reading.lines(at.file)[at.end_line - 1][at.end_column - 1 :]
    if _indent(item) is not None and re.fullmatch(r"\s*,\s*(#.*)?", after):
        return _without_lines(item)
    if position + 1 < len(items):
        return [Edit(_between(_start(at), items[position + 1].span), "")]
    return [Edit(_between(items[position - 1].span, _end(at)) if position else at, "")]


def _arguments(call: Code) -> list[Code]:
    return sorted(map(call.of, [*call.node.args, *call.node.keywords]), key=lambda argument: argument.span)


def _indent(code: Code) -> str | None:
    """None unless it starts its line."""
    lead = reading.lines(code.file)[code.span.line - 1][: code.span.column - 1]
    return None if lead.strip() else lead


def _own_indent(statement: Code) -> str | None:
    """None unless the statement has its lines to itself."""
    at = statement.span
    rest = reading.lines(at.file)[at.end_line - 1][at.end_column - 1 :].strip()
    is_alone = rest[:1] in ("", "#") and not isinstance(statement.node, syntax.DEFINITIONS)
    return _indent(statement) if is_alone and not statement.text.startswith("elif") else None


def before(statement: Code, line: str) -> Edits:
    indent = _own_indent(statement)
    return None if indent is None else [Edit(_start(statement.span), f"{line}\n{indent}")]


def after(statement: Code, line: str) -> Edits:
    indent = _own_indent(statement)
    return (
        None if indent is None else [Edit(_end_of_line(statement.file, statement.span.end_line), f"\n{indent}{line}")]
    )


def removed(statement: Code) -> Edits:
    is_removable = _own_indent(statement) is not None and len(statement.block) > 1 and statement.span.line > 1
    return _without_lines(statement) if is_removable else None


def _without_lines(code: Code) -> Edits:
    at = code.span
    return [Edit(_between(_end_of_line(at.file, at.line - 1), _end_of_line(at.file, at.end_line)), "")]


def with_comment(statement: Code) -> str:
    """Its text, for moving it."""
    return text_of(_between(_start(statement.span), _end_of_line(statement.file, statement.span.end_line)))


def under(header: str, statements: Sequence[Code]) -> Edits:
    """Neighbours, as the body of a new block."""
    first, file, indent = statements[0], statements[0].file, _own_indent(statements[0])
    strings = (each for statement in statements for each in statement.within(ast.Constant, ast.JoinedStr))
    if indent is None or _own_indent(statements[-1]) is None or any(re.search("\"\"\"|'''", s.text) for s in strings):
        return None
    indents = (_indent(each) for each in first.module.within(ast.stmt))
    unit = next(filter(None, indents), "    ")
    later = range(first.span.line + 1, statements[-1].span.end_line + 1)
    deeper = (Edit(Span(file, line, 1, line, 1), unit) for line in later if reading.lines(file)[line - 1].strip())
    return [Edit(_start(first.span), f"{header}\n{indent}{unit}"), *deeper]
