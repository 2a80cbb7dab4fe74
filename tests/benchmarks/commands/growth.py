"""How time and memory answer to more samples, a budget, and more processes."""

from tests.benchmarks.commands import inputs
from tests.benchmarks.markdown import heading

_BASE = 8
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_TWO_RANKS = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def _run(shell, command, workload, count, **options):
    return shell.gradcli(command, inputs.generated(shell.folder, workload, count), **options)


def samples(shell):
    """Ten times the samples, made as they are read. The time ratio leaves out start-up"""

    def figures(command, workload, count):
        base, few, many = (_run(shell, command, workload, n) for n in (_BASE, count, 10 * count))
        ratio = (many.seconds - base.seconds) / (few.seconds - base.seconds)
        return few.seconds, many.seconds, ratio, few.megabytes, many.megabytes

    columns = "Time (s)", "At 10x", "Ratio", "Peak (MB)", "At 10x"
    heading("Workload", "Samples", "Command", *columns)
    for command, workload, usual in [
        ("sample-grads --params '*bias' --save g.npy", "mlp", 10_000),
        ("variance", "cnn", 800),
    ]:
        count = shell.count(usual)
        shell.row((workload, count, f"`{command}`"), figures, command, workload, count)


def gpt2(shell):
    """GPT-2's variance, which should fit in 6 GB"""
    count = shell.count(32)
    heading("Lines", "Time (s)", "Peak (MB)")
    shell.row([count], shell.gradcli, "variance", inputs.gpt2(shell.folder, count))


def budget(shell):
    """The peak under `--memory`"""
    heading("Workload", "Command", "Time (s)", "Peak (MB)")
    for name, workload, usual in [("variance", "resnet18", 96), ("hessian-diag", "cnn", 128)]:
        for command in (name, f"{name} --memory 1.2GB"):
            arguments = shell, command, workload, shell.count(usual)
            shell.row((workload, f"`{command}`"), _run, *arguments)


def ranks(shell):
    """Two one-thread ranks on loopback against one one-thread process (target: 1.7x)"""

    def times(count):
        launches = (), _TWO_RANKS.split()
        options = {"GLOO_SOCKET_IFNAME": "lo", **_ONE_THREAD}
        return [
            _run(shell, "variance", "cnn", count, launch=x, **options).seconds for x in launches
        ]

    def figures(count):
        (start_one, start_two), (one, two) = times(_BASE), times(count)
        return one, two, one / two, (one - start_one) / (two - start_two)

    count = shell.count(24576)
    heading("Command", "Samples", "One (s)", "Two (s)", "Speed-up", "Without start-up")
    shell.row(("`variance` of cnn", count), figures, count)
