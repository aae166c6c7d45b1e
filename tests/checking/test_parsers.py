"""Properties of what reads the user's text, with no worker."""

import ast
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchdoctor.records import wire
from torchdoctor.records.common import UsageError
from torchdoctor.records.inputs import DTYPES, InputSpec, TensorSpec, parse_input
from torchdoctor.records.units import format_size, parse_size
from torchdoctor.source import notebooks
from torchdoctor.source.reading import parse_arguments

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


@st.composite
def tensors(draw):
    shape = tuple(draw(st.lists(st.integers(1, 10**6), max_size=5)))
    axis = draw(st.none() | st.integers(0, len(shape) - 1)) if shape else None
    values = draw(st.sampled_from([{}, {"below": 50257}, {"below": 0.5}, {"fill": True}, {"fill": -1.5}]))
    return TensorSpec(draw(st.sampled_from(list(DTYPES))), shape, batch_axis=axis, **values)


nested = st.recursive(
    tensors() | st.none() | st.booleans() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.dictionaries(st.sampled_from("abc"), inner, max_size=2),
    max_leaves=5,
)


@quick
@given(st.none() | st.sampled_from(["x", "input_ids", "größe"]), nested)
def test_an_input_reads_back_as_it_is_printed(name, value):
    spec = InputSpec(name, value)
    assert parse_input(str(spec)) == spec


@quick
@given(st.text("fi326[](),=<B x-.'\0\n", max_size=20) | st.text(max_size=10))
@pytest.mark.parametrize("parse", [parse_input, parse_size, parse_arguments])
def test_any_text_is_read_or_refused_with_advice(parse, text):
    try:
        assert parse(text) is not None
    except UsageError as error:
        assert "cannot read" in str(error) or "is not a size" in str(error)


def test_bare_brackets_are_floats():
    assert parse_input("[8, 10]") == InputSpec(None, TensorSpec("f32", (8, 10)))


@quick
@given(st.integers(0, 2**45))
def test_a_size_reads_back_within_its_rounding(size):
    assert parse_size(format_size(size).replace(",", "")) == pytest.approx(size, rel=0.005)


def test_decimal_and_binary_sizes_differ():
    assert (parse_size("24GB"), parse_size("24GiB"), parse_size("24")) == (24 * 10**9, 24 * 2**30, 24)


CODE = ["x = 1", "y = (7\n  % 2)", "z = (x\n  != 2)", "text = '''\n!not a magic\n'''", "if x:\n    y = 2"]
MAGICS = [
    "%matplotlib inline",
    "!pip install torch",
    "!echo it's \\\n  long",
    "files = !ls",
    "torch.nn?",
    "pip install x",
]
MAGICS += ["%time x = 3", "if x:\n    !ls"]


def notebook(*cells):
    return json.dumps({"cells": [{"cell_type": kind, "source": source} for kind, source in cells]}).encode()


@quick
@given(st.lists(st.lists(st.sampled_from(CODE + MAGICS), max_size=5), max_size=4), st.sampled_from(["\n", "\r\n"]))
def test_a_notebook_becomes_python_line_for_line(cells, newline):
    sources = ["\n".join(cell) for cell in cells]
    flat = notebooks.flatten(notebook(*(("code", source.replace("\n", newline)) for source in sources)))
    ast.parse(flat.text)
    assert len(flat.places) == sum(source.count("\n") + 1 for source in sources)
    for statement in CODE:
        assert flat.text.count(statement) == sum(cell.count(statement) for cell in cells)


def test_cells_in_other_languages_are_left_out():
    flat = notebooks.flatten(notebook(("markdown", "# a"), ("code", "%%bash\nls -l"), ("code", ["%%time\n", "x = 1"])))
    assert [ast.unparse(node) for node in ast.parse(flat.text).body] == ["x = 1"]
    assert flat.places[-1] == (3, 2)


@quick
@given(st.binary(max_size=30) | st.sampled_from([b"[]", b'{"cells": 1}', b'{"cells": [{}]}', b"[" * 100_000]))
def test_anything_else_is_no_notebook(document):
    with pytest.raises(notebooks.NotANotebook):
        notebooks.flatten(document)


def test_a_record_is_received_only_once_it_is_whole(tmp_path):
    writer = wire.Writer(tmp_path)
    writer.send(wire.Started(7))
    writer.close()
    whole = (tmp_path / wire.RECORDS).read_bytes()
    for cut in range(1, len(whole)):
        (tmp_path / wire.RECORDS).write_bytes(whole + whole[:cut])
        reader = wire.Reader(tmp_path)
        assert reader.receive() == [wire.Started(7)]
        with (tmp_path / wire.RECORDS).open("ab") as file:
            file.write(whole[cut:])
        assert reader.receive() == [wire.Started(7)]
        reader.close()
