"""Reading a column at once must give what reading cell by cell gives, messages included."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

import gradcli
from gradcli import InputError
from gradcli.loading.sources import delimited, records
from gradcli.loading.sources.table import Table
from tests.recipe.test_limits import quick
from tests.sources.conftest import contents, ids

quick = settings(quick, max_examples=120)
TABLES = (delimited.DelimitedTable, records.JsonLinesTable, records.ParquetTable)


def outcome(load, source, content, **keys):
    try:
        problem = load(source, content, target="y", **keys)
        problem.samples.check_outputs(2)
        return contents(problem), ids(problem), problem.samples.features, problem.notes
    except InputError as error:
        return str(error)


def assert_both_ways_agree(load, source, content, **keys):
    with pytest.MonkeyPatch.context() as patch:
        # With a head of one row, whatever is odd in the others is left to Arrow to notice.
        patch.setattr(delimited, "CHUNK_ROWS", 1)
        patch.setattr(records, "CHUNK_ROWS", 1)
        fast = outcome(load, source, content, **keys)
        patch.setattr(records.columnar, "parse_json_lines", lambda *_: None)
        for table in TABLES:
            patch.setattr(table, "read_whole", lambda *_: None)
        assert fast == outcome(load, source, content, **keys)


def mostly(usual, odd):
    return st.sampled_from(usual * (3 * len(odd)) + odd)


ODD = [
    "",
    " ",
    '"',
    '""',
    '"1"',
    '"1" ',
    '"a\nb"',
    "1,5",
    "1.234",
    '"1,234"',
    "2.5",
    " 1",
    "1 ",
    "é",
]
ODD += [
    "nan",
    "inf",
    "1e999",
    "+1",
    "1_0",
    "0x1",
    "1d2",
    "True",
    "Total",
    "\ufeff1",
    "\n",
    ";",
    "7",
]


@quick
@given(
    st.lists(st.lists(mostly(["1"], ODD), min_size=3, max_size=3), min_size=2, max_size=4),
    st.sampled_from([",", ";", "\t", ", "]),
    st.sampled_from([{}, {}, {"decimal": ","}, {"quotes": False}, {"loss": "mse"}]),
)
def test_csv(load, rows, delimiter, keys):
    text = "\n".join(map(delimiter.join, [["id", "x", "y"], *rows]))
    assert_both_ways_agree(load, "csv", text, **keys)


VALUES = ["null", "true", "1.10", '"1"', "[1]", "[[1], []]", "{}", "NaN", "1e999", "9" * 30, '"é"']
VALUES += [
    '"\\ud800"',
    '"2020-01-01"',
    "1}\n{",
    '1, "z": 1',
    '1, "x": 2',
    "1}\n\n[",
    "[" * 2000,
    "7",
]


@quick
@given(
    st.lists(st.tuples(*[mostly(["1"], VALUES)] * 3), min_size=1, max_size=3),
    st.sampled_from(["{}", "[{}, 0.5]"]),
    st.sampled_from([None, "mse"]),
)
def test_json_lines(load, rows, form, loss):
    text = "".join(f'{{"id": {i}, "x": {form.format(x)}, "y": {y}}}\n' for i, x, y in rows)
    assert_both_ways_agree(load, "jsonl", text, loss=loss)


COLUMNS = [
    [1, 0],
    [1, None],
    [0.5, float("nan")],
    ["1", "a"],
    [True, False],
    [[1], [2]],
    [{"a": 1}] * 2,
]
COLUMNS += [[[1], [2, 3]], [[None], [1]], [[], []], [b"1", b"\xff"], [None, None], [1.0, 0.0]]
COLUMNS += [pd.to_datetime(["2020", "2021"]), pd.Categorical(["b", "a"]), pa.array([0.1, 1], "f4")]


@quick
@given(st.tuples(*[st.sampled_from(COLUMNS[:1] * 8 + COLUMNS)] * 3), st.sampled_from([None, "mse"]))
def test_parquet(load, tmp_path, columns, loss):
    table = pa.table(dict(zip(["id", "x", "y"], columns)))
    pyarrow.parquet.write_table(table, tmp_path / "data.parquet")
    assert_both_ways_agree(load, "parquet", None, loss=loss)


FRAME = pd.DataFrame({"id": ["a", "b"], "x": [0.1, 1 / 3], "on": [True, False], "y": [1, 0]})
CLEAN = {
    "plain": ("csv", FRAME.to_csv(index=False)),
    "quoted": ("csv", FRAME.to_csv(index=False, quoting=1)),
    "european": ("csv", FRAME.to_csv(index=False, sep=";", decimal=",")),
    "spaced": ("csv", f"id, x, on, y\r\n\r\na, 0.1, 1, 1\r\n\r\nb, {1 / 3}, 0, 0"),
    "jsonl": ("jsonl", "\n".join(map(json.dumps, FRAME.to_dict("records")))),
    "parquet": ("parquet", FRAME.to_parquet()),
}


@pytest.mark.parametrize(("source", "content"), CLEAN.values(), ids=CLEAN)
def test_a_clean_file_is_not_read_cell_by_cell(load, monkeypatch, source, content):
    monkeypatch.delattr(Table, "_read_chunks")
    assert contents(load(source, content, target="y")) == ([[0.1, 1], [1 / 3, 0]], [1, 0])


@quick
@given(st.sampled_from(list(CLEAN.values())), st.floats(0, 1), st.binary(max_size=4))
def test_a_mangled_file_is_read_or_refused(load, file, where, noise):
    source, content = file
    raw = content.encode() if isinstance(content, str) else content
    cut = int(where * len(raw))
    try:
        problem = load(source, raw[:cut] + noise + raw[cut + len(noise) :], target="y")
    except InputError as error:
        assert f"data.{source}" in str(error)
    else:
        assert len(problem.samples)


class Calls(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_a_batch_is_one_lookup_for_each_tensor(load):
    pair = torch.randn(50, 2), torch.zeros(50)
    problems = [gradcli.Problem(torch.nn.PReLU(), data) for data in (pair, TensorDataset(*pair))]
    for problem in [*problems, load("csv", "x,y\n" + "1,0\n" * 50, target="y")]:
        with Calls() as calls:
            problem.samples.collate(problem.samples.read(range(50), 0))
        assert calls.names.count("index_select") == 2 and len(calls.names) < 10
