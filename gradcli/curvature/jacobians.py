"""Each sample's Jacobian, in reverse or forward mode, for as many samples at once as is safe."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradcli.curvature.factors import signs_like
from gradcli.curvature.narrowing import Narrowing
from gradcli.curvature.planning import HOUR, speed
from gradcli.curvature.products import joined, real_size
from gradcli.curvature.structure import operation, work
from gradcli.curvature.taps import JacobianSession
from gradcli.engine.backward import Place, batched, pulled_back, unit_columns
from gradcli.engine.chunks import spans, step_for
from gradcli.engine.engine import Engine
from gradcli.engine.graph import is_opaque, shape_of, walk
from gradcli.engine.loop import plain_gradients
from gradcli.engine.rules.registry import saved
from gradcli.engine.session import Run
from gradcli.engine.tally import Tallies
from gradcli.errors import InputError
from gradcli.precision import tolerance, widened

_LARGEST = 1 << 29  # elements of one sample's Jacobian
_AT_ONCE = 1 << 23


class Block(NamedTuple):
    """The Jacobians of some samples, as (samples, outputs, inputs); fewer columns if narrowed.

    Attributes:
        outputs: The shape of one sample's outputs.
        inputs: The shape of its part of each tap; these are flattened and joined, in order.
    """

    positions: list[int]
    matrices: Tensor
    outputs: tuple[int, ...]
    inputs: dict[str, tuple[int, ...]]

    def parts(self) -> dict[str, Tensor]:
        sizes = [math.prod(shape) for shape in self.inputs.values()]
        return dict(zip(self.inputs, self.matrices.split(sizes, 2)))


class Jacobians:
    """Every sample's Jacobian; with `outputs`, only that of those flat outputs.

    Without `entries`, any matrices with the same singular values may stand in for them.

    Attributes:
        outputs: The shape of the outputs of the first sample, which is the longest known.
        inputs: The shapes of its inputs.
    """

    def __init__(self, engine: Engine, outputs: Sequence[int] | None, entries: bool) -> None:
        session, batches = engine.session, engine.batches
        assert isinstance(session, JacobianSession)
        self._engine, self._chosen, self._wrt = engine, outputs, session.wrt
        self._together = session.wrt == "input" and not batches.behaviour.interacting
        first = batches.plan(session.positions)[0][: 1 + batches.behaviour.in_batch]
        run = session.forward(session.read(first.tolist()))
        self.outputs, self.inputs = _shapes(run, outputs, session.wrt)
        rows = len(session.positions) * math.prod(self.outputs)
        self._narrowing = Narrowing(rows) if self._together and not entries else None
        fitting = self._fitting(run)
        batches.cap = fitting if self._together else 1

    def _fitting(self, run: Run) -> int:
        return max(1, _AT_ONCE // math.prod(_size(self._engine, run, self._chosen)))

    def fold(self, tallies: Tallies, add: Callable[[Block], None]) -> None:
        """Have `add` take the Jacobians into `tallies`, in any order."""
        engine, session = self._engine, self._engine.session

        def add_block(run: Run, sample: int | None = None) -> None:
            at_once = engine.batches.budget.fitting(4 * max(1, run.watch.footprint))
            block = _block(run, sample, self._chosen, self._wrt, at_once, self._narrowing)
            add(block)
            engine.advance(len(block.positions))

        def add_run(run: Run) -> None:
            count, fitting = len(run.group), self._fitting(run)
            step = fitting if self._together and not session.is_ragged(run.group) else 1
            if step >= count:
                add_block(run)
            elif engine.batches.behaviour.in_batch:
                for sample in range(count):
                    add_block(run, sample)
            else:
                for span in spans(count, step):
                    add_block(session.forward(run.group.pick(span)))

        engine.fold("jacobians", session.positions, tallies, add_run)


def _size(engine: Engine, run: Run, outputs: Sequence[int] | None) -> tuple[int, int]:
    """The rows and columns of one sample's Jacobian, if that is feasible."""
    session, count = engine.session, len(run.group)
    rows = run.output.logits.numel() // count if outputs is None else len(outputs)
    columns = sum(map(real_size, run.output.taps.values())) // (1 if session.parameters else count)
    if not columns:
        raise InputError(
            f"wrt: that module gave no floating-point output on sample {run.group.positions[0]}. "
            "Name one that the model calls."
        )
    one_pass = work(walk(run.losses.grad_fn)) / count if run.losses.grad_fn else 0
    hours = min(rows, columns) * one_pass * len(session.positions) / HOUR / speed(session.device)
    if rows * columns > _LARGEST or hours > 1:
        why = (
            "is too large to hold" if hours <= 1 else f"would take about {hours:,.0f} hours in all"
        )
        raise InputError(
            f"One sample's Jacobian has {rows:,} × {columns:,} entries, which {why}. "
            "Choose a few outputs with --outputs, such as --outputs 0,1,2."
        )
    return rows, columns


def _own_shape(tensor: Tensor, count: int) -> tuple[int, ...]:
    return tuple(tensor.shape[1:] if tensor.shape[:1] == (count,) else tensor.shape)


def _shapes(
    run: Run, outputs: Sequence[int] | None, wrt: str
) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
    """The `outputs` and `inputs` of the run's blocks."""
    count, taps = len(run.group), run.output.taps
    shape = _own_shape(run.output.logits, count)
    if outputs is not None:
        size = math.prod(shape)
        if not all(-size <= index < size for index in outputs):
            raise InputError(
                f"outputs: sample {run.group.positions[0]} has outputs of shape {list(shape)}. "
                f"Give flat indices from 0 to {size - 1}."
            )
        shape = (len(outputs),)
    if wrt == "params":
        return shape, {name: (*p.shape, *[2] * p.is_complex()) for name, p in taps.items()}
    if count > 1 and any(tap.shape[:1] != (count,) for tap in taps.values()):
        raise InputError(
            f"wrt: samples interact, and {wrt} has no row for each. Name another module."
        )
    return shape, {name: _own_shape(tap, count) for name, tap in taps.items()}


def _block(
    run: Run,
    sample: int | None,
    outputs: Sequence[int] | None,
    wrt: str,
    at_once: int,
    narrowing: Narrowing | None,
) -> Block:
    """The Jacobians of all of a run's samples, or of one `sample` inside its batch.

    At most `at_once` backward passes are made in one call.
    """
    count, taps = len(run.group), run.output.taps
    shape, inputs = _shapes(run, outputs, wrt)
    output = run.output.logits.reshape(count, -1)
    output = output if outputs is None else output[:, list(outputs)]
    chosen = slice(None) if sample is None else slice(sample, sample + 1)
    wanted, groups = list(taps.values()), 1 if wrt == "params" else count

    def rows_of(grads: Sequence[Tensor | None]) -> Tensor:
        parts = [joined([grad], [tap]).view(groups, -1) for grad, tap in zip(grads, wanted)]
        rows = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
        return rows if wrt == "params" else rows[chosen]

    output, columns = output[chosen], sum(map(math.prod, inputs.values()))
    step = min(64, at_once, step_for(run.watch.footprint // 32 + columns // 8, output.device))
    step = 1 if len(output) >= 128 else step  # the batch alone fills the machine
    matrices = None
    if sample is None and wrt != "params" and 2 * columns < output.shape[1]:
        matrices = _forward(output, wanted, rows_of, step)
    if wrt == "params" and any(map(is_opaque, walk(output.grad_fn))):
        rows = (plain_gradients(value, taps, retain=True) for value in output[0])
        matrices = torch.stack([rows_of([row.get(name) for name in taps]) for row in rows], 1)
    if matrices is None:
        top, like, widening = _narrowest(output, run.output.logits, direct=outputs is None)
        simple = sample is None and len(wanted) == 1 and widening is None and not run.watch.hooked
        layer = narrowing.first_layer(output, wanted[0]) if narrowing and simple else None

        def pulled(seed: Tensor) -> Tensor:
            if narrowing and layer and (grad := pulled_back([top], [seed], [layer])[0]) is not None:
                return narrowing.columns(grad)
            return rows_of(pulled_back([top], [seed], wanted))

        matrices = _on_units(pulled, like, step)
        matrices = matrices if widening is None else widening @ matrices
    return Block(run.group.positions[chosen], matrices, shape, inputs)


def _narrowest(output: Tensor, logits: Tensor, direct: bool) -> tuple[Place, Tensor, Tensor | None]:
    """Where to start backward passes, a matrix of that shape, and the map from there to `output`.

    A last linear layer with more outputs than inputs, as for 1,000 classes, needs a pass per input.
    """
    node = logits.grad_fn
    if direct and node is not None and operation(node) == "Addmm" and output.shape == logits.shape:
        bias, source, weight = node.next_functions
        matrix = saved(node, "mat2") if source[0] and not (bias[0] or weight[0]) else None
        if matrix is not None and len(matrix) < matrix.shape[1]:
            return (
                source,
                output.new_empty(shape_of(source)),
                widened(matrix.T) * saved(node, "alpha"),
            )
    return output, output.detach(), None


def _on_units(function: Callable[[Tensor], Tensor], like: Tensor, step: int) -> Tensor:
    """(samples, k, ...): `function` of the matrix `like` that is 1 in column k and else 0."""
    result = None
    for span, units in unit_columns(like, step):
        values = batched(function, units).transpose(0, 1)
        if len(units) == like.shape[1]:
            return values
        if result is None:
            result = values.new_empty(len(values), like.shape[1], values.shape[2])
        result[:, span] = values
    assert result is not None
    return result


def _forward(
    output: Tensor,
    taps: list[Tensor],
    rows_of: Callable[[Sequence[Tensor | None]], Tensor],
    step: int,
) -> Tensor | None:
    """A pass per input instead of per output: Jv is the derivative in u of v · Jᵀu.

    None if some operation's backward cannot be differentiated, or the result is not that of Jᵀu.
    """
    generator = torch.Generator(output.device).manual_seed(0)
    u = signs_like(output, generator).requires_grad_()

    def column(tangent: Tensor) -> Tensor:
        (result,) = pulled_back([rows], [tangent], [u])
        return widened(torch.zeros_like(u) if result is None else result)

    try:
        rows = rows_of(pulled_back([output], [u], taps, differentiable=True))
        matrices = _on_units(column, rows.detach(), step).mT
    except RuntimeError:
        return None
    error = (widened(u.detach())[:, None] @ matrices)[:, 0] - rows.detach()
    return matrices if error.norm() <= tolerance(output.dtype) * rows.detach().norm() else None
