import csv
import json
import math
import os
from contextlib import contextmanager
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
import torch

import gradcli
from gradcli.render import formats, spreadsheet
from tests.cli.conftest import assert_refused

pytestmark = pytest.mark.usefixtures("project")
TEXTS = ["=SUM(A1)", "<script>", "[red]"]


def sheet_of(table):
    formats.write_file(table, Path("out.xlsx"))
    return openpyxl.load_workbook("out.xlsx").active


def test_a_sheet_holds_numbers_and_has_a_frozen_header():
    columns = {
        "name": ["a.rather.long.name.of.a.layer.weight", None, "c"],
        "numel": [1, 2, 2**60],
        "snr": [1.25e-300, math.nan, -math.inf],
        "reached": [True, False, True],
    }
    sheet = sheet_of(pd.DataFrame(columns))
    assert list(sheet.values) == [
        tuple(columns),
        (columns["name"][0], 1, 1.25e-300, True),
        (None, 2, None, False),
        ("c", str(2**60), "-inf", True),
    ]
    assert sheet.freeze_panes == "A2"
    assert 36 < sheet.column_dimensions["A"].width < 45


def test_text_in_a_sheet_is_no_formula_link_number_or_xml():
    texts = [*TEXTS, "{=A1}", "https://example.com", "007", "1e3", "<r><t>&</r>", " a\nb "]
    cells = sheet_of(pd.DataFrame({"id": texts}))["A"][1:]
    assert [(c.value, c.data_type, c.hyperlink) for c in cells] == [(t, "s", None) for t in texts]


@pytest.mark.parametrize("limit", ["MOST_ROWS", "LONGEST_TEXT"])
def test_what_a_sheet_cannot_hold_goes_to_a_new_csv(cli, monkeypatch, limit):
    monkeypatch.setattr(spreadsheet, limit, 1)
    for name in ("g.xlsx", "g.csv"):
        Path(name).write_text("earlier")
    assert_refused(cli("grads", "--out", "g.xlsx"), "g.xlsx", "holds 1 ", "g.2.csv")
    assert Path("g.xlsx").read_text() == Path("g.csv").read_text() == "earlier"
    assert Path("g.2.csv").read_text() == cli("grads").out


def test_the_record_repeats_the_run(cli):
    words = ["sample-grads", "data.scale=0.5", "--limit", 5, "--seed", 7, "--params", "w*"]
    assert cli(*words, "--top", 3, "--out", "s.csv").code == 0
    record = json.loads(Path("s.csv.record.json").read_text())
    assert (record["command"], record["seed"], record["options"]["top"]) == ("sample-grads", 7, 3)
    assert record["versions"]["torch"] == torch.__version__
    Path("elsewhere").mkdir()
    Path("elsewhere/again.yaml").write_text(json.dumps(record["recipe"]))
    assert cli("sample-grads", "elsewhere/again.yaml", "--top", 3).out == Path("s.csv").read_text()


def test_the_record_holds_no_access_token(cli):
    Path("other.py").write_text("import torch\ndef make(token): return torch.nn.Linear(2, 2)\n")
    cli("grads", "model.factory=other.py:make", "model.args.token=hf_secret", "--out", "g.csv")
    assert "hf_secret" not in Path("g.csv.record.json").read_text()


@pytest.mark.parametrize(("name", "start"), [("p.png", b"\x89PNG"), ("p.SVG", b"<svg")])
def test_a_plot_comes_beside_the_rows(cli, name, start):
    assert len(cli("grads", "--plot", name).rows) == 2
    assert start in Path(name).read_bytes()[:400]


@pytest.mark.parametrize(
    ("line", "mention"),
    [
        ("--plot p.pdf", ".png"),
        ("--plot absent/p.png", "folder"),
        ("--save absent/g.npy", "folder"),
        ("--out data.csv", "input"),
        ("--out link.csv", "input"),
        ("--save w.safetensors model.checkpoint=w.safetensors", "input"),
        ("--save w.safetensors --checkpoints w*.safetensors", "input"),
        ("--out g.csv --save ./g.csv", "--out"),
    ],
)
def test_a_bad_file_is_refused_before_loading(cli, monkeypatch, line, mention):
    os.symlink("data.csv", "link.csv")
    Path("w.safetensors").touch()
    Path("w.w.safetensors").touch()
    monkeypatch.setattr(gradcli, "load", None)
    assert_refused(cli("grads", *line.split()), mention)


@contextmanager
def files_at_most(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


FILES = [f"--out old{suffix}" for suffix in formats.SUFFIXES]
FILES += ["--plot old.png", "--plot old.svg", "--save old.npy", "--save old.safetensors"]


@pytest.mark.parametrize("line", FILES)
def test_a_full_disk_leaves_every_file_as_it_was(cli, project, line):
    option, name = line.split()
    Path("data.csv").write_text("label,a,b\n" + "".join(f"{i % 2},{i},1\n" for i in range(999)))
    words = ["sample-grads", "data.scale=0.001", option, name, "--format", "table", "--quiet"]
    assert cli(*words).code == 0
    before = {path: path.read_bytes() for path in project.glob("*.*")}
    with files_at_most(4096):
        outcome = cli(*words, "--seed", 1)
    assert outcome.code == 1
    assert outcome.err == f"Error: {name}: could not write the result (File too large).\n"
    assert {path: path.read_bytes() for path in project.glob("*.*")} == before


def test_an_interrupt_while_writing_names_the_file(cli, project, monkeypatch):
    def write_file(table, path):
        path.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(formats, "write_file", write_file)
    outcome = cli("grads", "--out", "new.csv")
    assert outcome.code == 130
    assert "new.csv was not written" in outcome.err
    assert not list(project.glob("*new*"))


def read_back(suffix):
    name = f"out{suffix}"
    if suffix in (".csv", ".tsv"):
        with open(name, newline="") as file:
            rows = list(csv.reader(file, delimiter="," if suffix == ".csv" else "\t"))
        assert not any(cell.startswith("=") for row in rows for cell in row)
        return pd.DataFrame(rows[1:], columns=rows[0]).map(lambda cell: cell.removeprefix("'"))
    if suffix == ".xlsx":
        sheet = openpyxl.load_workbook(name).active
        assert {cell.data_type for row in sheet for cell in row} <= {"s", "n", "b"}
        return pd.read_excel(name)
    return pd.read_json(name) if suffix == ".json" else pd.read_parquet(name)


@pytest.mark.parametrize("suffix", [*formats.SUFFIXES, "table"])
def test_ids_labels_and_names_stay_text(cli, suffix):
    Path("odd.py").write_text(
        "import torch\nclass Net(torch.nn.ModuleDict):\n"
        f"    def __init__(self): super().__init__({{n: torch.nn.Linear(1, 3) for n in {TEXTS}}})\n"
        "    def forward(self, x): return sum(layer(x) for layer in self.values())\n"
    )
    Path("data.csv").write_text("key,label,a\n" + "".join(f"{t},{t},1\n" for t in TEXTS))
    problem = ["model.factory=odd.py:Net", "data.id=key"]
    state = gradcli.load("recipe.yaml", problem).model.state_dict()
    Path("runs").mkdir()
    for text in TEXTS:
        torch.save(state, f"runs/{text}")
    for words, columns in [
        (["sample-grads", "--checkpoints", "runs/*"], ["checkpoint", "id", "target"]),
        (["grads", "--by", "layer"], ["name"]),
        (["grads", "--by", "model", "--checkpoints", "runs/*"], ["checkpoint"]),
    ]:
        if suffix == "table":
            shown = cli(*words, *problem, "--format", "table").out.partition("─\n")[2].split()
            assert set(TEXTS) <= set(shown)
        else:
            assert cli(*words, *problem, "--out", f"out{suffix}").code == 0
            assert all(set(read_back(suffix)[column]) == set(TEXTS) for column in columns)
