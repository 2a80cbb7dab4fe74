"""Time gradcli, through its public API and with default settings, beside its peers.

Everyone is checked against float64 autograd first, and each peer runs at its best batch size. The
peers come with the `peers` extra. The exit status is 1 if gradcli is wrong in any cell.
"""

import argparse
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from tests.benchmarks.peers import printing
from tests.benchmarks.peers.cell import measured
from tests.benchmarks.peers.quantities import QUANTITIES
from tests.benchmarks.peers.roster import PEERS
from tests.benchmarks.timing import now
from tests.benchmarks.workloads import FEW, WORKLOADS, cases

_REPEATS, _PATIENCE = 3, 6.0


def _arguments(words):
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.peers", description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"quantities ({', '.join(QUANTITIES)}) and workloads ({', '.join(WORKLOADS)}); "
        "all of either if none is named",
    )
    parser.add_argument("--peers", nargs="+", choices=[*PEERS, "none"], default=list(PEERS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--shapes", type=int, metavar="SEED", help="draw widths, depths and lengths"
    )
    parser.add_argument(
        "--repeats",
        type=int,
        help=f"rounds of timings (default: {_REPEATS}, starting none after {_PATIENCE:.0f} s)",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sample counts")
    args = parser.parse_intermixed_args(words)
    if unknown := set(args.names) - {*QUANTITIES, *WORKLOADS}:
        parser.error(f"no quantity or workload is named {', '.join(sorted(unknown))}")
    return args


def _chosen(known, names):
    return [name for name in known if name in names] or list(known)


def _cell(quantity, workload, args):
    peers = {n: PEERS[n][quantity] for n in args.peers if quantity in PEERS.get(n, ())}
    count = max(FEW + 1, round(args.scale * QUANTITIES[quantity].samples[workload]))
    rounds = (args.repeats,) if args.repeats else (_REPEATS, _PATIENCE)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        case, path = (
            cases(workload, Path(folder), args.shapes, args.device),
            Path(folder, "out.npy"),
        )
        batch = WORKLOADS[workload].batch
        return measured(QUANTITIES[quantity], peers, case(FEW), case(count), batch, path, *rounds)


def main(words=None):
    args, start, results = _arguments(words), now(), {}
    printing.print_setting(args.device, args.shapes)
    for quantity in _chosen(QUANTITIES, args.names):
        workloads = [w for w in _chosen(WORKLOADS, args.names) if w in QUANTITIES[quantity].samples]
        if workloads:
            printing.print_heading(quantity)
            cells = results[quantity] = {}
            for workload in workloads:
                cells[workload] = _cell(quantity, workload, args)
                printing.print_cell(workload, cells[workload])
            printing.print_others(cells)
    printing.print_means(results)
    print(f"The run took {now() - start:.0f} s.")
    return any(cell.wrong for cells in results.values() for cell in cells.values())


if __name__ == "__main__":
    torch.backends.cudnn.allow_tf32 = False  # as in gradcli
    sys.exit(main())
