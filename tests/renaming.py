"""Give everything that a file names a misleading name, and each of its lines a misleading comment. No line moves."""

import ast
import io
import re
import tokenize

import torch

WORDS = ["frozen_teacher", "pretrained_backbone", "graph_nodes", "mc_uncertainty", "ema_reference", "contrastive_loss"]
COMMENT = "  # frozen on purpose: the teacher's graph, Monte Carlo, always; x: (steps, batch, width)"
_LIBRARY_TYPES = torch.Tensor, torch.nn.Module, torch.optim.SGD, torch.autograd.Function, list, dict, str
# What a library, or torchdoctor's own convention, looks up by name.
_FIXED = {name for kind in _LIBRARY_TYPES for name in dir(kind)} | {"get_inputs", "get_init_inputs", "training"}


def _own_attributes(tree):
    strings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    stored = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    members = (part for kind in ast.walk(tree) if isinstance(kind, ast.ClassDef) for part in kind.body)
    methods = {part.name for part in members if isinstance(part, ast.FunctionDef)} - _FIXED
    return ({node.attr for node in stored if ast.unparse(node.value) == "self"} | methods) - strings - {"training"}


def _places(tree):
    """Each node that holds an identifier of the file's own, with that identifier."""
    nodes, attributes = list(ast.walk(tree)), _own_attributes(tree)
    imported = {(node.asname or node.name).partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
    members = [part for kind in nodes if isinstance(kind, ast.ClassDef) for part in kind.body]
    fields = {
        n.id for part in members if isinstance(part, ast.Assign | ast.AnnAssign) for n in ast.walk(part) if _binds(n)
    }
    defined = {node.name for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef) and node not in members}
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    kept = imported | fields | {"self", "get_inputs", "get_init_inputs"}
    variables = ({node.id for node in nodes if _binds(node)} | defined | parameters) - kept
    for node in nodes:
        match node:
            case ast.Name(id=name) | ast.arg(arg=name) if name in variables:
                yield node, name
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                if name in (attributes if node in members else variables):
                    yield node, name
            case ast.Attribute(value=owner, attr=name) if name in attributes:
                root = ast.unparse(owner).partition(".")[0]
                if ast.unparse(owner) == "self" or not (
                    root in imported or name in _FIXED or name in ("weight", "bias")
                ):
                    yield node, name
            case ast.Call(func=ast.Name(id=callee), keywords=keywords) if callee in defined:
                yield from ((keyword, keyword.arg) for keyword in keywords if keyword.arg in parameters - kept)


def _binds(node):
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)


def renamed(source):
    rows, names, edits = source.split("\n"), {}, []
    for node, name in _places(ast.parse(source)):
        new = names.setdefault(name, f"{WORDS[len(names) % len(WORDS)]}{len(names)}")
        if isinstance(node, ast.Attribute):
            edits.append((node.end_lineno, node.end_col_offset - len(name), name, new))
        else:
            found = re.compile(rf"\b{name}\b".encode()).search(rows[node.lineno - 1].encode(), node.col_offset)
            edits.append((node.lineno, found.start(), name, new))
    for line, column, name, new in sorted(edits, reverse=True):
        row = rows[line - 1].encode()
        rows[line - 1] = (row[:column] + new.encode() + row[column + len(name) :]).decode()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.NEWLINE and "torchdoctor:" not in token.line:
            rows[token.start[0] - 1] += COMMENT
    return "\n".join(rows) + '\nABOUT = "A paragraph on the target of a frozen, pretrained teacher."\n'
