import io
import math
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from gradcli.render.cells import cells
from gradcli.render.console import PlainConsole
from gradcli.render.sketches import bars, histogram, sparkline
from gradcli.render.terminal import print_table
from gradcli.result import Result

SHORT = ["fc1.weight", "head.weight"]
GPT = ["transformer.h.10.attn.c_attn.weight", "transformer.h.11.attn.c_attn.weight"]
LORA = ["head.bias", "base_model.model.encoder.layers.0.attention.self.query.lora_A.default.weight"]


def shown(table, width=80, rank_by=None, cut=True, analysis=""):
    console = PlainConsole(io.StringIO())
    console.width = width
    print_table(Result(table, rank_by=rank_by, analysis=analysis), console, cut)
    return console.file.getvalue()


def body(text):
    """The lines between the rule and the remarks, which are sentences."""
    lines = text.rpartition("─\n")[2].partition("\n\n")[0].splitlines()
    return [line for line in lines if line and not re.search(r" [a-z]+ .*\.$", line)]


def variance_table(names):
    columns = {
        "numel": [38_597_376, 768],
        "draws": [1797, 1797],
        "draw_size": [1, 1],
        "mean_norm": [0.0123, 1.5],
        "variance": [1.234e-12, 5.678e-3],
        "snr": [0.0042, 0.031],
        "log_snr": [0.0051, 0.027],
        "normalized_variance": [0.995, 0.974],
        "noise_scale": [math.nan, 33.0],
        "zero_fraction": [0.0, 0.25],
    }
    return pd.DataFrame({"name": names} | columns)


@pytest.mark.parametrize("width", [40, 60, 80, 100, 200])
@pytest.mark.parametrize("names", [SHORT, GPT, LORA])
def test_a_wide_table_fits_and_accounts_for_every_column(names, width):
    table = variance_table(names)
    text = shown(table, width, rank_by="variance")
    lines = body(text)
    assert max(map(cell_len, lines)) <= width
    assert {"1.23e-12", "5.68e-3"} <= set(" ".join(lines).split())

    prefix = "".join(re.findall(r"starts with '(.*)'", text))
    assert "".join(line.split()[0] for line in lines) == "".join(
        name.removeprefix(prefix) for name in names
    )
    left_out = re.findall(r"\w+", " ".join(re.findall(r"(?:above:|room for) (.*)", text)))
    for name in table.columns[1:]:
        assert name in left_out or cells(table[name])[1] in " ".join(lines).split()


def test_short_names_lose_only_constant_columns_at_80():
    text = shown(variance_table(SHORT))
    assert "draws 1797, draw_size 1" in text
    assert "No room" not in text


def test_a_wide_single_row_becomes_a_list():
    lines = [line.split() for line in body(shown(variance_table(SHORT).head(1)))]
    assert ["normalized_variance", "0.995"] in lines
    assert len(lines) == 11


def test_a_long_list_of_samples_is_ranked_with_nonfinite_first():
    norms = np.arange(100.0)
    norms[[3, 5]] = math.nan, math.inf
    table = pd.DataFrame({"sample": range(100), "grad_norm": norms})
    text = shown(table, rank_by="grad_norm")
    assert [int(line.split()[0]) for line in body(text)] == [3, 5, *range(99, 81, -1)]
    assert "20 of 100 rows" in text
    assert len(body(shown(table, rank_by="grad_norm", cut=False))) == 100


@pytest.mark.parametrize(("rank_by", "rows"), [("variance", range(30, 50)), (None, range(20))])
def test_a_long_list_of_parameters_keeps_its_order(rank_by, rows):
    table = pd.DataFrame({"name": [f"p{i}" for i in range(50)], "variance": np.arange(50.0)})
    lines = body(shown(table, rank_by=rank_by))
    assert [line.split()[0] for line in lines] == [f"p{i}" for i in rows]


def test_a_parameter_that_is_never_reached_survives_the_cut():
    table = pd.DataFrame({"name": [f"p{i}" for i in range(50)], "grad_norm": np.arange(50.0)})
    table["reached"] = table["grad_norm"] > 0
    assert body(shown(table, rank_by="grad_norm"))[0].split() == ["p0", "0", "false"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1.5, 0.0234, 0.0], ["1.500", "0.023", "0"]),
        ([1234.5, -45.6], ["1234", "-46"]),
        ([2.5, 1.234e-7], ["2.50e+0", "1.23e-7"]),
        ([3e12, math.nan, -math.inf], ["3.00e+12", "", "-inf"]),
        ([True, False], ["true", "false"]),
    ],
)
def test_numbers_are_compact_and_never_rounded_to_zero(values, expected):
    assert cells(pd.Series(values)) == expected


def test_text_stays_text_in_cells_and_messages():
    text, spelled = "[red]:smile:\x1b[2J\x9b\r", r"[red]:smile:\x1b[2J\x9b\r"
    assert spelled in shown(pd.DataFrame({"id": [text]}))
    console = PlainConsole(io.StringIO())
    console.say(text)
    assert console.file.getvalue() == f"{spelled}\n"


@pytest.mark.parametrize(
    ("terminal", "variable", "coloured"),
    [(False, "FORCE_COLOR", False), (True, "NO_COLOR", False), (True, "FORCE_COLOR", True)],
)
def test_colour_needs_a_real_terminal(monkeypatch, terminal, variable, coloured):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv(variable, "1")
    file = io.StringIO()
    file.isatty = lambda: terminal
    PlainConsole(file).say("note", style="yellow")
    assert ("\x1b[" in file.getvalue()) == coloured


def test_bars_are_in_proportion_and_stand_beside_their_column():
    table = pd.DataFrame({"name": list("abc"), "grad_norm": [2.0, 0.5, math.nan], "numel": 1})
    lines = body(shown(table, analysis="grads"))
    assert [line.count("█") for line in lines] == [20, 5, 0]
    assert lines[1].split() == ["b", "0.50", "█████", "1"]


def test_values_that_span_decades_get_a_log_scale():
    table = pd.DataFrame({"name": list("abcd"), "grad_norm": [1e-12, 1e-6, 1, 0]})
    text = shown(table, analysis="grads")
    assert "(log)" in text
    assert [line.count("█") for line in body(text)] == [0, 10, 20, 0]


def test_a_histogram_counts_every_finite_value():
    values = np.array([0.0] * 7 + [2.5] * 3 + [4, math.inf, math.nan])
    assert histogram(values, 4) == ("█ ▄▂", 0, 4)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.floats(width=32), min_size=1, max_size=30))
def test_sketches_take_any_numbers(numbers):
    values = np.array(numbers)
    line = sparkline(values, 30)
    assert [mark != "?" for mark in line] == np.isfinite(values).tolist()
    ranked = [mark for _, mark in sorted(p for p in zip(numbers, line) if p[1] != "?")]
    assert ranked == sorted(ranked)
    assert max(map(len, bars(abs(values), 9))) <= 9
    if np.isfinite(values).any():
        assert len(histogram(values, 9)[0]) == 9


def test_400_long_names_take_a_line_each():
    block = "base_model.encoder.layers.{}.self_attention.query_key_value.weight"
    names = ["embed.weight", *map(block.format, range(399))]
    table = variance_table(SHORT).iloc[[0, 1] * 200].assign(name=names)
    table["variance"] = np.arange(400.0)[::-1] // 2
    text = shown(table, rank_by="variance")
    assert [line.split()[0] for line in body(text)] == [
        name.replace("base_model.encoder.layers.", "…") for name in names[:20]
    ]
    assert re.search("first █[▁-█]{38}▁ last", text)
    assert max(map(cell_len, text.splitlines())) <= 80


def swept(columns, count=8):
    tables = {f"epoch{n}": pd.DataFrame(columns(n)) for n in range(count)}
    return pd.concat(tables, names=["checkpoint"]).reset_index(0).reset_index(drop=True)


def test_a_sweep_gives_each_parameter_one_row_with_its_trend():
    table = swept(lambda n: {"name": ["up", "down"], "grad_norm": [n / 1, 7.0 - n]})
    assert [line.split() for line in body(shown(table, analysis="grads"))] == [
        ["up", "0", "7.00", "▁▂▃▄▅▆▇█"],
        ["down", "7.00", "0", "█▇▆▅▄▃▂▁"],
    ]


def test_a_sweep_of_samples_gives_each_checkpoint_one_row_and_then_the_ranking():
    norms = np.arange(101.0)
    table = swept(lambda n: {"sample": range(101), "grad_norm": norms * n, "self_influence": norms})
    text = shown(table, rank_by="self_influence", analysis="sample-grads")
    assert re.search(r"epoch2 +200 +100 █", text)
    assert [line.split()[0] for line in body(text)] == [str(n) for n in range(100, 90, -1)]
    assert all(line.split()[-1] == "▁▂▃▄▅▆▇█" for line in body(text))


def test_very_many_checkpoints_are_thinned_evenly():
    table = swept(lambda n: {"name": ["model"], "grad_norm": [n + 1.0]}, count=96)
    lines = body(shown(table, analysis="grads"))
    assert [line.split()[0] for line in lines] == [f"epoch{n}" for n in range(0, 96, 5)]


@pytest.mark.parametrize("width", [30, 80])
def test_findings_wrap_and_lose_nothing(width):
    where, advice = f"[red]{'layer.' * 30}weight", "Try this first. " * 20
    finding = {"severity": "error", "check": "dead", "where": where, "value": 0.5, "advice": advice}
    text = shown(pd.DataFrame([finding] * 50), width)
    assert max(map(cell_len, text.splitlines())) <= width
    whole = "".join(f"error: dead where: {where} value: 0.500 {advice}".split())
    assert "".join(text.split()) == whole * 50


def test_long_ids_wrap_before_a_ranking_loses_a_mean():
    ids = [f"{'a/long/folder/' * 4}{n}.jpg" for n in (1, 2)]
    facts = {"sample": [0, 1], "id": ids, "target": [3, 4], "loss": 1.0, "grad_norm": 1.0}
    table = swept(lambda n: facts | {"mean_loss": [7.5, 6.5], "self_influence": [2.0, 1.0]}, 16)
    text = shown(table, cut=False, analysis="sample-grads")
    assert body(text)[0].split()[2:5] == ["3", "7.50", "2.00"]
    assert max(map(cell_len, body(text))) <= 80
