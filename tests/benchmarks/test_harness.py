from types import SimpleNamespace

import pytest
import torch

from tests.benchmarks import networks
from tests.benchmarks.peers import builtin, libraries, runner
from tests.benchmarks.peers.cell import Cell, Standing, measured
from tests.benchmarks.peers.printing import print_cell, print_means
from tests.benchmarks.peers.quantities import QUANTITIES
from tests.benchmarks.peers.roster import PEERS, Peer
from tests.benchmarks.peers.search import Entrant, ladder, race
from tests.benchmarks.peers.tallies import Tally
from tests.benchmarks.workloads import FEW, classifier


def tiny(shapes):
    return networks.mlp([6, 8], torch.nn.Tanh), lambda count: torch.randn(count, 6)


def run(quantity, peers, folder):
    case = classifier(tiny, None, "cpu", folder)
    return measured(quantity, peers, case(FEW), case(8), 4, folder / "out.npy", repeats=1)


@pytest.mark.parametrize("name", QUANTITIES)
def test_gradcli_and_the_peers_within_torch_pass_their_checks(name, tmp_path):
    peers = {peer: PEERS[peer][name] for peer in ("loop", "torch.func") if name in PEERS[peer]}
    cell = run(QUANTITIES[name], peers, tmp_path)
    assert (cell.wrong, cell.rejected) == (None, {})
    assert {*cell.finalists, *cell.others} == set(peers)
    assert cell.products > 0
    assert (cell.ratio is not None) == bool(peers)


def averaging(case):
    """Forgets that a batch's mean loss divides each gradient by the batch size."""
    step = builtin.func_gradients(case)

    class Divided:
        def __init__(self, tally):
            self.add_gradients = lambda rows, parts: tally.add_gradients(
                rows, [part / len(rows) for part in parts]
            )

    return lambda tally, batch: step(Divided(tally), batch)


@pytest.mark.parametrize("name", ["norms", "variance", "save"])
def test_a_peer_that_is_wrong_crashes_or_leaves_out_parameters_does_not_count(name, tmp_path):
    peers = {
        "wrong": Peer(averaging),
        "crashing": Peer(lambda case: 1 / 0),
        "partial": Peer(lambda case: libraries.fields(case, case.model, "grad_sample")),
        "loop": PEERS["loop"][name],
    }
    cell = run(QUANTITIES[name], peers, tmp_path)
    assert cell.rejected["wrong"].startswith("wrong by")
    assert cell.rejected["crashing"].startswith("fails (ZeroDivisionError")
    assert cell.rejected["partial"] == "leaves out 4 of 4 parameters"
    assert (list(cell.finalists), cell.others) == (["loop"], {})


def test_a_wrong_gradcli_gets_no_speed_up(tmp_path, capsys):
    norms = QUANTITIES["norms"]
    off = norms._replace(figures=lambda *a: {"grad_norm": 1.01 * norms.figures(*a)["grad_norm"]})
    cell = run(off, {"loop": PEERS["loop"]["norms"]}, tmp_path)
    print_cell("tiny", cell)
    assert cell.ratio is None
    assert "gradcli is wrong by 1.0e-02" in capsys.readouterr().out


def test_only_the_batches_of_a_partial_run_are_scaled(tmp_path, monkeypatch):
    clock = []
    monkeypatch.setattr(runner, "now", lambda device: sum(clock))

    class Slow(Tally):
        def _open(self):
            clock.append(100)

        def result(self):
            clock.append(10)

    case = classifier(tiny, None, "cpu", tmp_path)(20)
    timed = runner.Runner(case, lambda *_: clock.append(1), Slow, tmp_path / "out.npy")
    assert timed.timing(size=4, count=2) == (100 + 5 + 10, True, 2)


def test_curvature_cells_count_for_ten_at_most(capsys):
    cells = {
        name: Cell(
            8, ours=1.0, plain=1.0, products=0.5, finalists={"loop": Standing(seconds, 1, False)}
        )
        for name, seconds in {"fast": 1000.0, "slow": 0.4}.items()
    }
    print_means({"norms": cells, "ggn": cells})
    printed = capsys.readouterr().out
    assert "| Norms and variance | 2 | 20.0 | 2 | norms/slow | 40.0 |" in printed
    assert "capped at 10x | 2 | 2.00 | 2 | ggn/slow | 2.83 |" in printed


def test_the_search_finds_the_best_size_and_drops_what_is_hopeless_or_too_large():
    def entrant(per_batch, per_sample, room=4096):
        def timing(size, count):
            if size > room:
                raise RuntimeError("can't allocate memory")
            spent = per_batch + per_sample * size
            return runner.Timing(spent * 4096 / size, True, spent)

        return Entrant(
            SimpleNamespace(timing=timing, case=SimpleNamespace(device="cpu")), ladder(4096)
        )

    slow_starter, steady, hopeless = entrant(1, 1e-4, room=1024), entrant(0, 1e-2), entrant(0, 1)
    race([slow_starter, steady, hopeless])
    assert slow_starter.size == 1024
    assert slow_starter.seconds < steady.seconds
    assert list(hopeless.timings) == [2, 4]
