"""Finding z* = f(z*), and giving it the implicit or the phantom gradient."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gradcli.arguments import require_choice, require_count
from gradcli.errors import InputError
from gradcli.layers.adjoint import attached
from gradcli.layers.linearised import Linearised
from gradcli.layers.solvers import Solution, Solver
from gradcli.layers.updates import UPDATES, row_norms
from gradcli.precision import widened

Step = Callable[[Tensor], Tensor]
SOLVERS = tuple(UPDATES)


@dataclass(frozen=True)
class Method:
    """How an equilibrium is solved and differentiated. `FixedPoint` describes the fields."""

    backward: str = "ift"
    solver: str = "anderson"
    steps: int = 5
    tau: float = 1.0
    supervise_all: bool = False
    tolerance: float | None = None
    max_steps: int = 5000

    def __post_init__(self) -> None:
        require_choice("backward", self.backward, ("ift", "phantom"))
        require_choice("solver", self.solver, SOLVERS)
        require_count("steps", self.steps)
        require_count("max_steps", self.max_steps)
        if not (isinstance(self.tau, Real) and 0 < self.tau <= 1):
            raise InputError(f"tau: got {self.tau!r}. Give a number above 0 and at most 1.")
        tolerance = self.tolerance
        if not (tolerance is None or (isinstance(tolerance, Real) and 0 < tolerance < 1)):
            raise InputError(f"tolerance: got {tolerance!r}. Give a number between 0 and 1.")
        if self.supervise_all and self.backward != "phantom":
            raise InputError(
                "supervise_all: only the phantom backward has states to supervise. "
                "Set backward to phantom, or leave supervise_all out."
            )

    def described(self) -> str:
        """Such as "anderson, with the ift backward"."""
        every = ", every state supervised" if self.supervise_all else ""
        phantom = f" (steps {self.steps}, tau {self.tau:g}{every})" * (self.backward == "phantom")
        return f"{self.solver}, with the {self.backward} backward{phantom}"


def rewinder(device: torch.device, buffers: Iterable[Tensor]) -> Callable[[], None]:
    """A function that puts torch's generators and the buffers back as they are now."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [(generator, generator.get_state()) for generator in generators]
    contents = [(buffer, buffer.detach().clone()) for buffer in buffers]

    def rewind() -> None:
        for generator, state in states:
            generator.set_state(state)
        for buffer, values in contents:
            buffer.data.copy_(values)

    return rewind


class Equilibrium:
    """Solves by `method`. An analysis overrides `solving` and `reporter` to follow the solves.

    Attributes:
        supervised: Under `supervise_all`, the number of the state that the loss is being taken at.
        residual: The relative residual of each sample in the last forward solve.
    """

    def __init__(self, method: Method) -> None:
        self.method = method
        self.supervised: int | None = None
        self.residual: Tensor | None = None

    def __call__(self, cell: Step, start: Tensor, buffers: Iterable[Tensor]) -> Tensor:
        """The fixed point of `cell`, which may write to `buffers`, found from `start`."""
        if not start.is_floating_point():
            raise InputError(
                f"cell: the state must be a real floating-point tensor, not {start.dtype}. "
                "It starts as zeros like the layer's first input, so embed that input first."
            )
        method = self.method
        solver = Solver.of(method.solver, method.max_steps, method.tolerance, start)
        step = _repeatable(cell, start, buffers)
        with self.solving(), torch.no_grad():
            solution = _solved(solver, step, torch.atleast_1d(start.detach()))
            point = solution.image.to(start.dtype).reshape(torch.atleast_1d(start).shape)
        solver.require(solution, "forward")
        self.reporter("forward")(solution)
        self.residual = solution.residual
        # Weights that autocast converted during the solve are cached without their gradient.
        torch.clear_autocast_cache()
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            point = self._differentiable(step, point, solver)
        return point if start.ndim else point[0]

    def solving(self) -> AbstractContextManager[object]:
        """Surrounds the evaluations that take no part in the graph."""
        return nullcontext()

    def reporter(self, stage: str) -> Callable[[Solution], None]:
        """What to tell of the `forward` or `backward` solves for the present batch."""
        return lambda solution: None

    def linearised(self, step: Step, point: Tensor, solver: Solver) -> Linearised:
        return Linearised(step, point, solver, self.reporter("backward"))

    def _differentiable(self, step: Step, point: Tensor, solver: Solver) -> Tensor:
        method = self.method
        if method.backward == "ift":
            return attached(step, point, self.linearised(step, point, solver))
        for _ in range(min(method.steps, self.supervised or method.steps)):
            image = step(point)
            point = image if method.tau == 1 else point.lerp(image, method.tau)
        return point


def _repeatable(cell: Step, start: Tensor, buffers: Iterable[Tensor]) -> Step:
    """`cell` as one fixed function: each call has the same dropout masks and the same buffers."""
    rewind, shape, dtype = rewinder(start.device, buffers), start.shape, start.dtype

    def step(state: Tensor) -> Tensor:
        rewind()
        image = cell(state.clone() if shape else state[0].clone())  # a cell may work in place
        if not isinstance(image, Tensor) or image.shape != shape:
            got = list(image.shape) if isinstance(image, Tensor) else type(image).__name__
            raise InputError(
                f"cell: given a state of shape {list(shape)}, it returned {got}. "
                "It must return the next state, of the same shape."
            )
        return (image if shape else image[None]).to(dtype)

    return step


def _solved(solver: Solver, step: Step, start: Tensor) -> Solution:
    """Each row alone; or the batch as one system, if a row turns out to depend on the others."""
    device = start.device.type
    autocast = torch.autocast(
        device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    )

    def function(rows: Tensor) -> Tensor:
        with autocast:
            image = step(rows.to(start.dtype).reshape(start.shape))
        return image.detach().to(rows.dtype).reshape(rows.shape)

    rows = widened(start).reshape(len(start), -1)
    with torch.autocast(device, enabled=False):
        solution = solver(function, rows)
        if len(rows) == 1:
            return solution
        drift = row_norms(function(solution.point) - solution.image)
        allowed = solver.tolerance or 8 * solver.epsilon
        if (drift > allowed * row_norms(solution.image)).any():
            return solver(function, rows.reshape(1, -1))
    return solution
