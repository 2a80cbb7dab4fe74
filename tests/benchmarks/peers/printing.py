"""The benchmark's tables and means."""

from importlib.metadata import distributions
from statistics import geometric_mean

from tests.benchmarks.markdown import heading, number, row, section
from tests.benchmarks.peers.roster import PACKAGES
from tests.benchmarks.timing import machine

# title: (the quantities, the most that a cell counts for, the target)
_MEANS = {
    "Norms and variance": (("norms", "variance"), float("inf"), 2),
    "Curvature and Jacobians, capped at 10x": (("ggn", "hessian", "jacobian"), 10, 2),
    "Saving": (("save",), float("inf"), 1),
}


def print_setting(device, seed):
    found = [f"{d.name} {d.version}" for name in PACKAGES for d in distributions(name=name)]
    shapes = "the usual shapes" if seed is None else f"shapes drawn from seed {seed}"
    print(f"{machine(device)}; float32; {shapes}.\n{', '.join(found)}.\n")
    print(
        "Passes: gradcli's time in plain forward-and-backward passes. Products: the share of it in "
        "matrix products and convolutions. A peer's time that is marked ~ was measured on fewer "
        "samples and scaled. Bold: gradcli is the slower."
    )


def print_heading(quantity):
    section(quantity)
    ours = "Workload", "Samples", "gradcli (s)", "Passes", "Products"
    heading(*ours, "Fastest peer", "Batch", "Peer (s)", "Speed-up")


def _seconds(standing):
    return f"{'~' * standing.scaled}{number(standing.seconds)}"


def print_cell(workload, cell):
    peer, verdict = ["none", "", ""], f"**gradcli is {cell.wrong}**" if cell.wrong else ""
    if cell.fastest:
        peer = [cell.fastest, cell.best.size, _seconds(cell.best)]
    if cell.ratio:
        verdict = f"**{number(cell.ratio)}**" if cell.ratio < 1 else cell.ratio
    share = f"{cell.products / cell.ours:.0%}"
    row(workload, cell.samples, cell.ours, cell.ours / cell.plain, share, *peer, verdict)


def print_others(cells):
    """Below a quantity's table: for each workload, every peer but the fastest."""
    print()
    for workload, cell in cells.items():
        timed = [
            f"{name} {_seconds(standing)} s at batch {standing.size}"
            for name, standing in (cell.finalists | cell.others).items()
            if name != cell.fastest
        ]
        remarks = timed + [f"{name} {reason}" for name, reason in cell.rejected.items()]
        if remarks:
            print(f"- {workload}: {'; '.join(remarks)}", flush=True)


def print_means(results):
    """`results` holds the cells by quantity and workload."""
    section("Geometric means")
    if any(cell.ratio for cells in results.values() for cell in cells.values()):
        heading("Quantities", "Cells", "Speed-up", "Target", "Cells under 1x", "Products alone")
    for title, (quantities, cap, target) in _MEANS.items():
        cells = {
            f"{quantity}/{workload}": cell
            for quantity in quantities
            for workload, cell in results.get(quantity, {}).items()
            if cell.ratio
        }
        if cells:
            slower = ", ".join(name for name, cell in cells.items() if cell.ratio < 1) or "none"
            mean = geometric_mean(min(cell.ratio, cap) for cell in cells.values())
            bound = geometric_mean(min(c.best.seconds / c.products, cap) for c in cells.values())
            row(title, len(cells), mean, target, slower, bound)
    passes = [
        f"{quantity} {number(geometric_mean(cell.ours / cell.plain for cell in cells.values()))}"
        for quantity, cells in results.items()
    ]
    print(f"\nIn plain passes: {', '.join(passes)}.")
