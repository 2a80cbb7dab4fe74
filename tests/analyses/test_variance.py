import numpy as np
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import gradcli
from gradcli.engine import chunks
from tests import oracle
from tests.analyses.given import drawn
from tests.engine import hazards
from tests.models import Net


def given(gradients, dtype=torch.float64, rows=1, **options):
    """A problem with these per-sample gradients, each spread over `rows` steps."""
    x = torch.as_tensor(np.array(gradients), dtype=dtype)
    model = nn.Linear(x.shape[1], 1, bias=False, dtype=dtype)
    inputs = x[:, None].expand(-1, rows, -1)
    return gradcli.Problem(model, (inputs, x[:, 0]), lambda out, _: out.mean((1, 2)), **options)


def by_formula(draws, draw_size=1):
    count = len(draws)
    m, v, q = draws.mean(0), draws.var(0, ddof=1), (draws**2).mean(0)
    live = q > 0
    share = v[live] * (count - 1) / (count * q[live])
    signal = m @ m - v.sum() / count
    return {
        "numel": draws.shape[1],
        "draws": count,
        "mean_norm": np.linalg.norm(m),
        "variance": v.mean(),
        "snr": m @ m / v.sum() if v.any() else np.nan,
        "normalized_variance": share.mean() if live.any() else np.nan,
        "log_snr": -np.log(np.maximum(share, 1e-6)).mean() if live.any() else np.nan,
        "zero_fraction": 1 - live.mean(),
        "noise_scale": draw_size * v.sum() / signal if signal > 0 else np.nan,
    }


def assert_row(row, expected, tolerance=1e-9):
    assert {key: row[key] for key in expected} == pytest.approx(
        expected, rel=tolerance, abs=0, nan_ok=True
    )


def test_check_values():
    row = gradcli.variance(given([(1, 2), (3, 0), (2, 4)])).table.iloc[0]
    expected = {"mean_norm": 2.828427, "variance": 2.5, "snr": 1.6, "normalized_variance": 0.271429}
    assert_row(row, {**expected, "log_snr": 1.431100, "noise_scale": 0.789474}, 2e-6)


@pytest.mark.parametrize("batch_size", [1, 7, 20])
@pytest.mark.parametrize(
    "name", ["mlp", "frozen_and_unused", "late_branch", "embedding_padding_repeats"]
)
def test_every_view_follows_the_formulas(name, batch_size):
    model, data = hazards.model(name), hazards.data(name)
    problem = gradcli.Problem(model, data, batch_size=batch_size)
    each = {key: g.numpy() for key, g in oracle.loop(model, data).items()}
    layers = dict.fromkeys(key.rpartition(".")[0] for key in each)
    views = {
        "param": list(each.values()),
        "layer": [
            np.hstack([g for key, g in each.items() if key.startswith(f"{layer}.")])
            for layer in layers
        ],
        "model": [np.hstack(list(each.values()))],
        "bucket": [g[:, i : i + 4] for g in each.values() for i in range(0, g.shape[1], 4)],
    }
    for by, groups in views.items():
        table = gradcli.variance(problem, by=by, bucket_size=4).table
        assert len(table) == len(groups)
        for (_, row), draws in zip(table.iterrows(), groups):
            expected = by_formula(draws)
            if draws.any(1).sum() == 1:  # one draw alone leaves a signal of exactly zero
                del expected["noise_scale"]
            assert_row(row, expected)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("batch_size", [1, 7, "auto"])
def test_float32_where_the_mean_is_1000_times_the_spread(rows, batch_size, tmp_path):
    draws = (1000 + torch.randn(200, 6)).numpy()
    problem = given(draws, torch.float32, rows, batch_size=batch_size)
    gradcli.variance(problem, save=tmp_path / "m.safetensors")
    saved = load_file(tmp_path / "m.safetensors")
    np.testing.assert_allclose(
        saved["weight.variance"][0], draws.astype(float).var(0, ddof=1), 1e-3
    )
    np.testing.assert_allclose(saved["weight.mean"][0], draws.astype(float).mean(0), 1e-6)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("scale", [1e-25, 1e-5, 1e22])
def test_nothing_depends_on_the_scale_of_the_loss(scale, rows):
    model, x, y = nn.Linear(4, 3), 1 + torch.randn(30, rows, 4), torch.randn(30, rows, 3)

    def tables(factor):
        problem = gradcli.Problem(
            model, (x, y), lambda out, y: factor * (out - y).square().mean((1, 2))
        )
        return gradcli.variance(problem, "model").table, gradcli.sample_grads(
            problem, cosine=True
        ).table

    (plain, samples), (scaled, scaled_samples) = tables(1), tables(scale)
    unitless = [
        "snr",
        "log_snr",
        "normalized_variance",
        "noise_scale",
        "noise_scale_low",
        "zero_fraction",
    ]
    np.testing.assert_allclose(scaled[unitless], plain[unitless], 1e-4)
    np.testing.assert_allclose(scaled["variance"], plain["variance"] * scale**2, 1e-4)
    np.testing.assert_allclose(scaled_samples["grad_norm"], samples["grad_norm"] * scale, 1e-4)
    np.testing.assert_allclose(scaled_samples["cosine"], samples["cosine"], atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equal_gradients_have_no_variance(dtype):
    row = gradcli.variance(given([(0.1, 0.7, 0)] * 13, dtype, batch_size=5), "model").table.iloc[0]
    assert row["variance"] == 0 and np.isnan(row["snr"])
    assert row["zero_fraction"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("batch_size", [2, "auto"])
def test_minibatches_are_disjoint_and_a_short_one_is_left_out(batch_size, tmp_path):
    problem = given(np.eye(23), batch_size=batch_size)
    row = gradcli.variance(problem, draw_size=5, save=tmp_path / "m.npy").table.iloc[0]
    mean, _ = np.load(tmp_path / "m.npy")
    np.testing.assert_allclose(np.sort(mean), [0] * 3 + [1 / 20] * 20)
    draws = np.pad(np.kron(np.eye(4), np.full(5, 1 / 5)), ((0, 0), (0, 3)))
    expected = by_formula(draws, 5)
    del expected["noise_scale"]
    assert_row(row, {**expected, "draw_size": 5})


def test_draws_follow_the_seed(tmp_path):
    def chosen(seed):
        table = gradcli.variance(
            given(np.eye(23)), draws=6, seed=seed, save=tmp_path / "m.npy"
        ).table
        assert table["draws"][0] == 6
        return np.load(tmp_path / "m.npy")[0].nonzero()[0].tolist()

    assert len(chosen(0)) == 6
    assert chosen(0) == chosen(0) != chosen(1)


@pytest.mark.parametrize(("offset", "dtype"), [(0.5, torch.float64), (1000, torch.float32)])
def test_interval_equals_a_jackknife_done_by_hand(offset, dtype):
    draws = (offset + torch.randn(60, 8)).double().numpy()
    reciprocals = np.array(
        [1 / by_formula(np.delete(draws, k, 0))["noise_scale"] for k in range(60)]
    )
    error = 1.96 * np.sqrt(59 * reciprocals.var())
    centre = 1 / by_formula(draws)["noise_scale"]
    row = gradcli.variance(given(draws, dtype), "model").table.iloc[0]
    expected = {"noise_scale_low": 1 / (centre + error), "noise_scale_high": 1 / (centre - error)}
    assert_row(row, expected, 1e-9 if dtype == torch.float64 else 5e-2)


@pytest.mark.parametrize("draw_size", [1, 4])
def test_interval_covers_the_true_noise_scale(draw_size):
    rows = [
        gradcli.variance(
            given(0.2 + torch.randn(128, 20).numpy()), "model", draw_size=draw_size
        ).table.iloc[0]
        for _ in range(40)
    ]
    covered = [row["noise_scale_low"] <= 25 and not row["noise_scale_high"] < 25 for row in rows]
    assert sum(covered) >= 35


def test_an_unbounded_interval_says_so():
    draws = torch.randn(10, 50).numpy()
    result = gradcli.variance(given(draws - 0.2 * draws.mean(0)), "model")
    assert np.isnan(result.table["noise_scale_high"][0])
    assert "not resolved with 10 draws" in result.summary[1]


def test_by_snr_counts_decades():
    draws = [(0, 1, -1, 9, 1.0), (0, 1, 1, 11, 2.0)]  # dead, constant, 0, 50 and 4.5
    table = gradcli.variance(given(draws), "snr").table
    np.testing.assert_array_equal(table["snr_low"], [0, 1, 10, np.inf, np.nan])
    np.testing.assert_array_equal(table["snr_high"], [0, 10, 100, np.inf, np.nan])
    np.testing.assert_allclose(table["fraction"], 0.2)
    np.testing.assert_allclose(table["signal_fraction"], np.array([0, 2.25, 100, 1, 0]) / 103.25)
    np.testing.assert_allclose(table["noise_fraction"], np.array([2, 0.5, 2, 0, 0]) / 4.5)


@pytest.mark.parametrize("draw_size", [1, 2])
@pytest.mark.parametrize("bad", [0.0, -1.0])
def test_nonfinite_samples_stop_the_run_unless_skipped(bad, draw_size, tmp_path, float64):
    """The root of 0 has a finite loss and an infinite gradient; the root of −1 has neither."""
    model = Net(lambda net, x: (x @ net.weight).sqrt(), weight=torch.ones(2, 1))
    x, y = 1 + torch.rand(12, 2), torch.rand(12)
    x[[3, 7]] = bad
    problem = gradcli.Problem(model, (x, y), "mse", batch_size=5)
    with pytest.raises(gradcli.RunError, match=r"2 samples: 3, 7\."):
        gradcli.variance(problem, draw_size=draw_size, save=tmp_path / "m.npy")
    assert not list(tmp_path.iterdir())
    result = gradcli.variance(problem, draw_size=draw_size, skip_nonfinite=True)
    kept = [(x[i], y[i, None]) for i in range(12) if i not in (3, 7)]
    expected = by_formula(oracle.joined(oracle.loop(model, kept, torch.nn.functional.mse_loss)))
    assert_row(
        result.table.iloc[0], expected if draw_size == 1 else {"mean_norm": expected["mean_norm"]}
    )
    assert "3, 7" in result.notes[-1]


@pytest.mark.parametrize(
    "options",
    [
        {"by": "lyer"},
        {"draw_size": 0},
        {"draw_size": 2},
        {"draws": 1},
        {"save": "m.txt"},
        {"batch_size": 0},
        {"params": "nothing"},
    ],
)
def test_bad_options(options):
    with pytest.raises(gradcli.InputError):
        gradcli.variance(given(np.eye(3)), **options)


LATE_CHANGES = {
    "none": lambda draws: draws,
    "steady": lambda draws: 1e4 + draws,
    "huge": lambda draws: 1e15 * draws,
}


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("change", LATE_CHANGES)
def test_gradients_that_change_after_the_first_batches(change, rows, tmp_path):
    """The first 20 allow plain sums, in which the others would cancel or overflow."""
    draws = torch.randn(20_000, 3).numpy()
    draws[20:, 1] = LATE_CHANGES[change](draws[20:, 1])
    gradcli.variance(given(draws, torch.float32, rows, batch_size=20), save=tmp_path / "m.npy")
    mean, variance = np.load(tmp_path / "m.npy")
    draws = draws.astype(float)
    np.testing.assert_allclose(variance, draws.var(0, ddof=1), 1e-5)
    np.testing.assert_array_less(abs(mean - draws.mean(0)), 1e-5 * draws.std(0))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("scale", [1e-18, 1e-9, 1, 1e9, 1e18])
def test_every_coordinate_of_later_batches_at_any_scale(scale, rows, tmp_path):
    draws = (scale * torch.randn(300, 4) * torch.tensor([1, 1e-3, 1e-6, 0])).numpy()
    table = gradcli.variance(
        given(draws, torch.float32, rows, batch_size=20), "bucket", bucket_size=1
    ).table
    np.testing.assert_allclose(table["variance"], draws.astype(float).var(0, ddof=1), 1e-5)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("name", hazards.CASES)
def test_minibatches_that_share_a_batch(name, chunked, tmp_path, monkeypatch):
    if chunked:
        monkeypatch.setattr(chunks, "BUDGETS", dict.fromkeys(chunks.BUDGETS, 40))
    model, data = hazards.model(name), hazards.data(name)
    size = 2 + chunked
    draws = drawn(oracle.joined(oracle.loop(model, data)), size)
    problem = gradcli.Problem(model, data, batch_size=4 * size)
    gradcli.variance(problem, draw_size=size, save=tmp_path / "m.npy")
    mean, variance = np.load(tmp_path / "m.npy")
    oracle.assert_close(mean, draws.mean(0))
    oracle.assert_close(variance, draws.var(0, ddof=1))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("share", [0.5, 0.85, 0.97, 0.995])
def test_many_samples_with_the_same_few_values(share, rows, tmp_path):
    """Equal terms round alike, so their errors do not average out."""
    model, x = nn.Linear(20, 3), 0.9 * (torch.rand(200_000, 1, 20) < share)
    data = x.expand(-1, rows, -1), torch.zeros(len(x))
    problem = gradcli.Problem(model, data, lambda out, _: out.mean((1, 2)), params="weight")
    gradcli.variance(problem, save=tmp_path / "m.npy")
    expected = (x[:, 0].double() / 3).var(0).repeat(3)
    np.testing.assert_allclose(np.load(tmp_path / "m.npy")[1], expected, 1e-3)
