import io
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure
from PIL import Image
from torch import nn

import gradcli
from gradcli import InputError, Result
from gradcli.render.figures import drawn, panels_of
from gradcli.render.figures.scales import Scale
from gradcli.render.plotting import write_plot

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

DRAWS = {"draws": 4, "draw_size": 4}
VIEWS = [
    ("sample_grads", {"cosine": True}),
    ("sample_grads", {"by": "layer", "cosine": True}),
    ("sample_grads", {"clip": [0.1, 1]}),
    *(("variance", {"by": by}) for by in ("param", "model", "bucket", "snr")),
    ("grads", {}),
    ("hessian_diag", {"method": "estimate", "probes": 2}),
    *(("jacobian", {"by": by}) for by in ("sample", "feature", "param")),
    ("spectrum", {"top": 2, "bottom": 1}),
    ("spectrum", {"density": True, "steps": 8}),
    *(("buckets", {"by": by, **DRAWS}) for by in ("bucket", "model")),
    *(("quantize", {"by": by, "bits": [2, 3], **DRAWS}) for by in ("setting", "level")),
    ("tract", {"trial": True, "trial_steps": 1}),
    ("tract", {"by": "eigenvalue"}),
    ("implicit", {"steps": [1, 2], "limit": 4}),
    ("check", {"samples": 2}),
    ("doctor", {}),
]


def analysed(name, options):
    if name == "implicit":
        return gradcli.implicit(
            gradcli.load(Path(__file__).parents[2] / "recipes" / "digits_deq.yaml"), **options
        )
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    if name == "doctor":
        model.append(nn.Softmax(1))
    problem = gradcli.Problem(model, (torch.randn(16, 3), torch.arange(16) % 2))
    return getattr(gradcli, name)(problem, **options)


def texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).findall(".//{*}text")]


def axes_of(panel):
    axes = Figure().add_subplot()
    panel.draw(axes)
    return axes


def layers(names, norms):
    table = pd.DataFrame({"name": names, "numel": 4, "grad_norm": norms, "weight_norm": 1.0})
    return Result(table, analysis="grads")


@pytest.mark.parametrize(("name", "options"), VIEWS, ids=str)
def test_every_view_draws_alone_and_over_checkpoints_of_any_values(name, options):
    result = analysed(name, options)
    for panel in panels_of(result):
        assert axes_of(panel).has_data() and panel.reading.endswith(".")

    table = result.table
    measures = [c for c in table.select_dtypes("float") if c not in ("clip", "lambda", "tau")]
    tables = {"a": table}
    for value in (0.0, np.nan, np.inf):
        tables[str(value)] = table.assign(**dict.fromkeys(measures, value))
        for panel in panels_of(replace(result, table=tables[str(value)])):
            with np.errstate(all="ignore"):
                axes_of(panel)
    sweep = pd.concat(tables, names=["checkpoint"]).reset_index(0).reset_index(drop=True)
    panels = panels_of(replace(result, table=sweep))
    written = texts(drawn(panels[:1], "svg"))
    assert panels[0].title.endswith("over training") and {"a", "nan", "inf"} <= set(written)
    assert panels[-1].title.endswith("Findings" if name == "doctor" else ", at inf")
    assert len(panels_of(replace(result, table=table.iloc[:0]))) == 1


def test_each_layers_dot_is_at_its_value_and_one_that_is_not_finite_is_marked():
    axes = axes_of(panels_of(layers(["a", "b", "c", "d"], [2e-6, 0, np.nan, 2.0]))[0])
    dots, _, crosses = axes.lines
    value_at = axes.xaxis.get_major_formatter()
    assert [value_at(x) for x in dots.get_xdata()] == ["1e-6", "0", "1"]
    assert dots.get_ydata().tolist() == [0, 1, 3] and crosses.get_ydata().tolist() == [2]
    assert [tick.get_text() for tick in axes.get_yticklabels()] == ["a", "b", "c", "d"]


def test_long_names_keep_their_numbers():
    names = [f"model.encoder.layers.{n}.self_attention.query_projection.weight" for n in (7, 12)]
    ticks = axes_of(panels_of(layers(names, 1.0))[0]).get_yticklabels()
    assert [tick.get_text() for tick in ticks] == [
        f"mod.enc.lay.{n}.sel_att.que_pro.wei" for n in (7, 12)
    ]


def test_a_trend_keeps_the_order_of_the_checkpoints():
    table = layers(["a", "b"] * 3, [5.0, 1, 4, 2, 3, 3]).table
    table.insert(0, "checkpoint", np.repeat(["epoch2", "epoch9", "epoch10"], 2))
    axes = axes_of(panels_of(Result(table, analysis="grads"))[0])
    assert [line.get_ydata().tolist() for line in axes.lines] == [[5, 4, 3], [1, 2, 3]]
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["epoch2", "epoch9", "epoch10"]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.floats(), max_size=8))
def test_a_scale_keeps_the_order_of_any_numbers(values):
    places = Scale(values)(values)
    finite = np.isfinite(values)
    assert np.isfinite(places).tolist() == finite.tolist()
    ordered = places[finite][np.argsort(np.array(values)[finite])]
    assert (ordered[1:] >= ordered[:-1]).all()


@pytest.mark.parametrize("norms", [[5e-324, 1.7e308], [1.7e308] * 2, [1e-310] * 2, [1, 1 + 1e-15]])
def test_extreme_numbers_draw(norms):
    table = pd.DataFrame({"sample": [7, 8], "loss": norms, "grad_norm": norms})
    assert "8" in texts(drawn(panels_of(Result(table, analysis="sample-grads")), "svg"))


def test_a_million_samples_and_400_layers_make_small_files(tmp_path):
    losses = np.random.default_rng(0).lognormal(size=1_000_000)
    table = pd.DataFrame({"sample": range(len(losses)), "loss": losses, "grad_norm": losses[::-1]})
    deep = layers([f"block.{n}" for n in range(400)], 1 + (np.arange(400) == 123))
    for result, outlier in (
        (Result(table, analysis="sample-grads"), str(losses[::-1].argmax())),
        (deep, "largest of 400: block.123"),
    ):
        write_plot(result, tmp_path / "plot.svg")
        svg = (tmp_path / "plot.svg").read_bytes()
        assert len(svg) < 300_000 and outlier in texts(svg) and len(texts(svg)) < 100


def test_names_stay_text_whatever_the_callers_settings(tmp_path, caplog):
    names = [r"$\frac{$", "$x$", "<b>&</b>", "埋め込み", "_hidden", "a\x00\x1b"]
    with matplotlib.rc_context({"text.usetex": True, "font.size": 31}):
        before = dict(matplotlib.rcParams.copy())
        for suffix in ("svg", "PNG"):
            write_plot(layers(names, 1.0), tmp_path / f"plot.{suffix}")
        assert dict(matplotlib.rcParams.copy()) == before
    assert {*names[:-1], r"a\x00\x1b"} <= set(texts((tmp_path / "plot.svg").read_bytes()))
    assert Image.open(io.BytesIO((tmp_path / "plot.PNG").read_bytes())).format == "PNG"
    assert not caplog.records


def test_another_suffix_is_refused_without_matplotlib(tmp_path):
    with pytest.raises(InputError, match=r"plot\.jpg: .*\.png or \.svg"):
        write_plot(layers(["a"], 1.0), tmp_path / "plot.jpg")
    code = "import sys, gradcli.render.plotting; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
