"""The commands, which register themselves in the order in which `--help` lists them."""

from importlib import import_module

for _family in (
    "init",
    "doctor",
    "report",
    "gradients",
    "curvature",
    "quantization",
    "tract",
    "implicit",
):
    import_module(f"{__name__}.{_family}")
