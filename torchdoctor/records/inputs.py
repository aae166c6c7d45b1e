"""The notation for inputs: `x=f32[8,3,224,224]`, `i64[8,128]<50257`, `(f32[2,4], f32[2,4])`, `causal=True`."""

import ast
import re
import shlex
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from torchdoctor.records.common import UsageError

DTYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64", "c64": "complex64",
    "c128": "complex128", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64", "u8": "uint8", "bool": "bool",
}  # fmt: skip
_OTHER_NAMES = {
    "half": "f16", "float": "f32", "double": "f64", "cfloat": "c64", "cdouble": "c128", "char": "i8", "short": "i16",
    "int": "i32", "long": "i64", "byte": "u8", "boolean": "bool", "fp16": "f16", "fp32": "f32", "fp64": "f64",
    **{name: short for short, long in DTYPES.items() for name in (short, long)},
}  # fmt: skip
MAX_LENGTH = 10_000
_CROSSED = re.compile(r"""('[^']*'|"[^"]*")|(?<![\w.])([1-9]\d*(?:\s*[xX×]\s*\d+)+)(?![\w.])""")
_NAME = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)(.*)", re.DOTALL)
_BATCH_MARK = re.compile(r"\bB\s*=\s*(\d+)")
_EXAMPLES = "write it like `x=f32[8,3,224,224]`, `i64[8,128]<50257` or `bool[8,128]`"


@dataclass(frozen=True)
class TensorSpec:
    """Floats are normal, or uniform from 0 up to `below`; integers are uniform; `fill` gives the values outright."""

    dtype: str
    shape: tuple[int, ...]
    below: float | None = None
    fill: float | tuple[float, ...] | None = None
    batch_axis: int | None = None

    def __repr__(self) -> str:
        sizes = ",".join(f"B={size}" if axis == self.batch_axis else str(size) for axis, size in enumerate(self.shape))
        sizes = sizes or "()"
        values = ""
        if isinstance(self.fill, tuple):
            values = f"==[{','.join(map(str, self.fill))}]"
        elif self.fill is not None:
            values = f"=={self.fill}"
        elif self.below is not None:
            values = f"<{self.below}"
        return f"{self.dtype}[{sizes}]{values}"


@dataclass(frozen=True)
class InputSpec:
    """One argument of forward: a TensorSpec, a literal, or tuples, lists, dicts and namespaces of them."""

    name: str | None
    value: Any

    def __str__(self) -> str:
        return f"{self.name}={self.value!r}" if self.name else repr(self.value)


def dtype_named(text: str) -> str | None:
    """Our name for `float32`, `torch.float`, `FP32` or `torch.FloatTensor`."""
    return _OTHER_NAMES.get(re.sub(r"^(torch|np|numpy)\.|tensor$", "", text.strip().lower()))


def parse_input(text: str) -> InputSpec:
    named = _NAME.fullmatch(text)
    name, body = (named[1], named[2]) if named else (None, text)
    try:
        if len(text) > MAX_LENGTH:
            raise ValueError(f"it is longer than {MAX_LENGTH} characters")
        body = f"[{body}]" if (crossed := _CROSSED.fullmatch(body.strip())) and crossed[2] else body
        body = _CROSSED.sub(lambda found: found[1] or re.sub("[xX×]", ",", found[2]), body)  # `2x8`
        tree = ast.parse(_BATCH_MARK.sub(r"B(\1)", body).strip(), mode="eval").body
        # Bare brackets are a shape only at the top: further in, they are a list.
        if isinstance(tree, ast.List) and tree.elts and all(map(_is_size, tree.elts)):
            return InputSpec(name, _tensor("f32", tree.elts))
        return InputSpec(name, _value(tree))
    except (SyntaxError, RecursionError, MemoryError):
        raise UsageError(f"cannot read the input `{text[:80]}`: {_EXAMPLES}") from None
    except (ValueError, TypeError) as error:
        why = _EXAMPLES if "malformed node" in str(error) else error
        raise UsageError(f"cannot read the input `{text[:80]}`: {why}") from None


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Subscript(value=ast.Name() | ast.Attribute() as dtype, slice=sizes):
            return _tensor(ast.unparse(dtype), sizes.elts if isinstance(sizes, ast.Tuple) else [sizes])
        case ast.Compare(left=ast.Subscript() as left, ops=[ast.Lt() | ast.Eq() as sign], comparators=[right]):
            return _with_values(_value(left), isinstance(sign, ast.Lt), ast.literal_eval(right))
        case ast.Tuple(elts=items):
            return tuple(map(_value, items))
        case ast.List(elts=items):
            return list(map(_value, items))
        case ast.Dict(keys=keys, values=values):
            return {ast.literal_eval(key): _value(value) for key, value in zip(keys, values, strict=True) if key}
        case ast.Call(func=ast.Name(id="namespace"), args=[], keywords=fields):
            return SimpleNamespace(**{field.arg: _value(field.value) for field in fields if field.arg})
        case ast.Call(func=maker, args=[_, *_] as sizes, keywords=[]) if kind := _made_by(ast.unparse(maker)):
            return _tensor(kind, getattr(sizes[0], "elts", sizes) if len(sizes) == 1 else sizes)
    return ast.literal_eval(node)


def _made_by(maker: str) -> str | None:
    return "f32" if maker.removeprefix("torch.") in ("Size", "randn") else dtype_named(maker)


def _with_values(spec: TensorSpec, is_bound: bool, values: Any) -> TensorSpec:
    if is_bound:
        if not isinstance(values, int | float) or values <= 0:
            raise ValueError("the bound after `<` must be a number above 0")
        return TensorSpec(spec.dtype, spec.shape, below=values, batch_axis=spec.batch_axis)
    numbers = values if isinstance(values, list) else [values]
    if not all(isinstance(number, int | float) for number in numbers):
        raise ValueError("`==` takes a number, or a list of numbers")
    if isinstance(values, list) and spec.shape != (len(values),):
        raise ValueError(f"{len(values)} values do not fill {spec}")
    fill = tuple(values) if isinstance(values, list) else values
    return TensorSpec(spec.dtype, spec.shape, fill=fill, batch_axis=spec.batch_axis)


def _is_size(node: ast.expr) -> bool:
    match node:
        case ast.Call(func=ast.Name(id="B"), args=[size]):
            return _is_size(size)
        case ast.Constant(value=value):
            return type(value) is int
    return False


def _tensor(name: str, sizes: list[ast.expr]) -> TensorSpec:
    if not (dtype := dtype_named(name)):
        raise ValueError(f"`{name}` is not one of {', '.join(DTYPES)}")
    if not all(map(_is_size, sizes)):
        raise ValueError("sizes must be whole numbers")
    marked = [axis for axis, size in enumerate(sizes) if isinstance(size, ast.Call)]
    if len(marked) > 1:
        raise ValueError("only one axis can be the batch")
    shape = tuple(ast.literal_eval(size.args[0] if isinstance(size, ast.Call) else size) for size in sizes)
    if 0 in shape:
        raise ValueError("sizes must be at least 1")
    return TensorSpec(dtype, shape, batch_axis=marked[0] if marked else None)


def as_flag(name: str, value: str) -> str:
    """Ready for a shell. `shlex` alone makes every quote in the value five characters."""
    is_plain = "'" in value and not re.search(r'["$`!\\]', value)
    return f'--{name} "{value}"' if is_plain else f"--{name} {shlex.quote(value)}"
