import csv
import errno
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from playwright.sync_api import sync_playwright
from torch import nn

import gradcli
from gradcli import InputError, RunError, reporting
from gradcli.render.report import folder as folders
from gradcli.render.report import page as pages
from tests.cli.conftest import cli, project  # noqa: F401

TABLES = [
    "doctor",
    "grads",
    "hessian-diag",
    "jacobian",
    "noise-scale",
    "sample-grads",
    "snr",
    "variance",
]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
OFFLINE = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
MARKED_UP = """\
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module("<i>$x$</i>", nn.Embedding(256, 2))
        self.add_module("<u>unused</u>", nn.Linear(1, 1))

    def forward(self, tokens):
        return next(self.children())(tokens[:, 0])
"""


@pytest.fixture
def quick(monkeypatch):
    """Leave the plots blank: drawing them takes most of a small report's time."""
    monkeypatch.setattr(pages, "drawn", lambda *_: b"")


@pytest.fixture
def problem():
    torch.manual_seed(0)
    return gradcli.Problem(nn.Linear(3, 2), (torch.randn(20, 3), torch.arange(20) % 2))


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def without_jacobian(monkeypatch):
    def survey(problem, real=reporting.survey, **options):
        found = real(problem, **options)
        del found.results["jacobian"]
        found.failures["jacobian"] = "It is <too> large."
        return found

    monkeypatch.setattr(reporting, "survey", survey)


def test_the_command_writes_each_analysis_as_its_own_command_does(cli, project, quick):  # noqa: F811
    outcome = cli("report", "--seed", 3)
    assert outcome.code == 0 and str(Path("report", "index.html")) in outcome.err
    assert outcome.out == Path("report/doctor.csv").read_text()
    assert set(files(Path("report"))) == {
        "index.html",
        "record.json",
        *(f"{t}.csv" for t in TABLES),
    }
    assert json.loads(Path("report/record.json").read_text())["seed"] == 3
    problem = gradcli.load("recipe.yaml", seed=3)
    for name, result in {
        "sample-grads": gradcli.sample_grads(problem),
        "variance": gradcli.variance(problem, by="layer"),
    }.items():
        written = pd.read_csv(f"report/{name}.csv")
        columns = result.table.select_dtypes("float").columns
        pd.testing.assert_frame_equal(
            written[columns], result.table[columns], check_dtype=False, rtol=1e-4
        )


def test_a_sweep_shows_trends_and_ranks_by_the_means(problem, tmp_path, quick):
    for epoch in (2, 10):
        torch.save(nn.Linear(3, 2).state_dict(), tmp_path / f"epoch{epoch}.pt")
    gradcli.report(problem, tmp_path / "a" / "b", checkpoints=tmp_path.glob("*.pt"))
    html = (tmp_path / "a/b/index.html").read_text("utf-8")
    assert html.index('id="findings"') < html.index("Noise scale over training")
    table = pd.read_csv(tmp_path / "a/b/sample-grads.csv")
    hardest = (table["grad_norm"] ** 2).groupby(table["sample"]).mean().idxmax()
    assert html.partition("<b>Sample ")[2].startswith(f"{hardest}<")


def test_an_analysis_that_cannot_run_leaves_a_note_and_no_stale_table(
    problem, tmp_path, monkeypatch, quick
):
    (tmp_path / "mine.csv").write_text("mine")
    gradcli.report(problem, tmp_path)
    without_jacobian(monkeypatch)
    result = gradcli.report(problem, tmp_path)
    assert "jacobian could not run: It is <too> large." in result.notes
    after = files(tmp_path)
    assert b"It is &lt;too&gt; large." in after["index.html"]
    assert "jacobian.csv" not in after and after["mine.csv"] == b"mine"

    (tmp_path / "jacobian.csv").write_text("mine too")
    gradcli.report(problem, tmp_path)
    assert (tmp_path / "jacobian.csv").read_text() == "mine too"


def test_a_nonfinite_sample_is_a_finding_and_comes_first(tmp_path, quick):
    inputs = torch.randn(20, 3).index_fill(0, torch.tensor(13), torch.nan)
    problem = gradcli.Problem(nn.Linear(3, 2), (inputs, torch.arange(20) % 2))
    assert "nonfinite" in gradcli.report(problem, tmp_path).table["check"].tolist()
    assert (tmp_path / "index.html").read_text("utf-8").partition("<b>Sample ")[2][:3] == "13<"


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), RunError)],
)
def test_a_fault_while_writing_leaves_the_earlier_report(
    problem, tmp_path, monkeypatch, quick, fault, seen
):
    gradcli.report(problem, tmp_path)
    before = files(tmp_path)

    def write_file(table, path, real=folders.write_file):
        real(table, path)
        if "jacobian" in path.name:
            raise fault

    monkeypatch.setattr(folders, "write_file", write_file)
    with pytest.raises(seen):
        gradcli.report(problem, tmp_path, limit=10)
    assert files(tmp_path) == before


def test_a_failed_run_makes_no_folder(tmp_path):
    problem = gradcli.Problem(nn.Linear(3, 2), (torch.randn(4, 3), torch.full([4], 7)))
    with pytest.raises(InputError):
        gradcli.report(problem, tmp_path / "report")
    assert not files(tmp_path)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("model.py", "not a folder"),
        ("model.py/inside", "cannot write here"),
        ("page.html", "a report is a folder"),
        (".", "grads.csv: this file is an input"),
    ],
)
def test_a_bad_folder_is_refused(cli, project, out, message):  # noqa: F811
    Path("data.csv").rename("grads.csv")
    outcome = cli("report", "data.csv=grads.csv", "--out", out)
    assert outcome.code == 2 and message in outcome.err


@pytest.mark.skipif(CHROMIUM is None, reason="there is no chromium on PATH")
def test_in_a_browser_the_page_is_offline_and_users_text_stays_text(cli, project):  # noqa: F811
    texts = ["<script>document.title='run'</script>", "<img src=x onerror=alert(1)>", "{{ 7*7 }}"]
    labels, ids = ["</dd><u>=SUM(A1)", "[red]&amp;"], [f'"><i>{n}' for n in range(3)]
    with open("data.csv", "w", newline="") as file:
        csv.writer(file).writerows([("id", "text", "label"), *zip(ids, texts, labels * 2)])
    Path("marked_up.py").write_text(MARKED_UP)
    keys = "model.factory=marked_up.py:Net", "data.text_column=text", "data.tokenizer=bytes"
    outcome = cli("report", *keys)
    assert outcome.code == 0, outcome.err
    alone = Path(shutil.copy("report/index.html", project))

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)
        page, complaints, requests = browser.new_page(), [], []
        for event in ("console", "pageerror", "dialog", "requestfailed"):
            page.on(event, lambda what: complaints.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(alone.as_uri())

        assert complaints == []
        assert [url for url in requests if not url.startswith("data:")] == [alone.as_uri()]
        assert page.title() == "Gradient report: Net"
        assert page.locator("script, i, u").count() == 0
        assert sorted(page.locator("blockquote").all_inner_texts()) == sorted(texts)
        assert all(text in page.inner_text("main") for text in (*labels, *ids))
        assert page.locator("h2").first.inner_text().startswith("Findings")
        assert "<u>unused</u>" in " ".join(page.locator(".finding").all_inner_texts())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == page.locator("figcaption").count() >= 8 and all(widths)
        page.set_viewport_size({"width": 380, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
        browser.close()
