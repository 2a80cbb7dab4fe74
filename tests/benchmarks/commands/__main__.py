"""Time whole gradcli commands, and measure their peak memory.

The exit status is 1 if any command failed or was stopped.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.commands import batch_sizes, growth, times
from tests.benchmarks.commands.shell import Shell
from tests.benchmarks.markdown import section
from tests.benchmarks.timing import machine, now

# A part's docstring is its title.
_USUAL = [
    *(times.start, times.small, times.table, times.images, batch_sizes.batch),
    *(growth.samples, growth.gpt2, growth.budget, growth.ranks),
]
_SLOW = [times.accuracy, times.curvature]
PARTS = {part.__name__: part for part in _USUAL + _SLOW}


def _arguments(words):
    prog = "python -m tests.benchmarks.commands"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"{', '.join(PARTS)}; the last {len(_SLOW)} run only when named"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=3, help="for start and batch")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sample counts")
    parser.add_argument(
        "--timeout", type=float, help="seconds per command (default: 60; 1800 for the slow parts)"
    )
    args = parser.parse_intermixed_args(words)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part is named {', '.join(sorted(unknown))}")
    return args


def main(words=None):
    args, start, failures = _arguments(words), now(), 0
    print(f"{machine(args.device)}. Peaks are of the host's memory.")
    for part in [PARTS[name] for name in args.parts] or _USUAL:
        section(part.__doc__)
        timeout = args.timeout or (1800 if part in _SLOW else 60)
        with tempfile.TemporaryDirectory() as folder:
            shell = Shell(Path(folder), args.device, args.scale, args.repeats, timeout)
            part(shell)
        failures += shell.failures
    print(f"\nThe run took {now() - start:.0f} s.")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
