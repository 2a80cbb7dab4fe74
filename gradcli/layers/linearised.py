"""J = ∂f/∂z at an equilibrium: its products, its linear solves and its spectral radius."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from gradcli.layers.solvers import Solution, Solver
from gradcli.layers.updates import combination, coordinates, over, row_norms
from gradcli.precision import widened

_POWER_STEPS, _KRYLOV = 100, 24


def _pulled(output: Tensor, source: Tensor, vector: Tensor, create_graph: bool = False) -> Tensor:
    """The vector-Jacobian product, which is zero where `output` does not depend on `source`."""
    grad = None
    if output.requires_grad:
        (grad,) = torch.autograd.grad(
            output, source, vector, retain_graph=True, create_graph=create_graph, allow_unused=True
        )
    return torch.zeros_like(vector) if grad is None else grad


class Linearised:
    """One recorded step of the cell from its equilibrium.

    Attributes:
        image: f(z*), with the graph through which the weights and inputs get their gradient.
    """

    def __init__(
        self,
        step: Callable[[Tensor], Tensor],
        point: Tensor,
        solver: Solver,
        report: Callable[[Solution], None],
    ) -> None:
        self._point = point.detach().requires_grad_()
        self.image = step(self._point)
        self._solver, self._report = solver, report
        self._tangents: tuple[Tensor, Tensor] | None = None

    def record_tangents(self) -> None:
        """Make products with J itself possible, by differentiating the product with Jᵀ."""
        if self._tangents is None:
            dummy = torch.zeros_like(self._point, requires_grad=True)
            self._tangents = _pulled(self.image, self._point, dummy, create_graph=True), dummy

    def solve(self, vector: Tensor, transposed: bool) -> Tensor:
        """u = Jᵀu + v, or u = Ju + v. Leading axes of `vector` hold further right-hand sides."""
        rows = widened(vector).reshape(-1, self._width)
        # A power of two changes no digit, so scaling v by one scales u by exactly that.
        exponent = torch.frexp(rows.abs().amax(1, keepdim=True)).exponent
        scale = torch.exp2(exponent.double() - 1).to(rows.dtype)
        unit = rows / scale
        with torch.autocast(rows.device.type, enabled=False):
            solution = self._solver(lambda u: self._product(u, transposed) + unit, unit)
        self._solver.require(solution, "backward")
        self._report(solution)
        return (solution.image * scale).to(vector.dtype).reshape(vector.shape)

    def spectral_radius(self) -> Tensor:
        """The largest modulus among each sample's eigenvalues.

        Power steps alone never settle on a complex pair. Here they only damp the small eigenvalues,
        and Arnoldi's method then finds the large ones. It is exact for a narrow state.
        """
        size = min(_KRYLOV, self._width)
        vector = self._probe().reshape(-1, self._width)
        for _ in range(_POWER_STEPS if size < self._width else 0):
            vector = self._product(over(vector, row_norms(vector)))
        basis = vector.new_zeros(len(vector), size, self._width)
        hessenberg = vector.new_zeros(len(vector), size + 1, size)
        length = row_norms(vector)
        for column in range(size):
            basis[:, column] = over(vector, length)
            vector = self._product(basis[:, column])
            noise = 4 * self._solver.epsilon * row_norms(vector)
            for _ in range(2):  # the second pass removes what rounding left of the first
                overlap = coordinates(basis, vector)
                vector = vector - combination(basis, overlap)
                hessenberg[:, :size, column] += overlap
            length = row_norms(vector)
            length = length.where(length > noise, 0)
            hessenberg[:, column + 1, column] = length[:, 0]
        square = hessenberg[:, :size].nan_to_num(0, 0, 0).to("cpu", torch.float64)
        return torch.linalg.eigvals(square).abs().amax(1)

    def _product(self, rows: Tensor, transposed: bool = True) -> Tensor:
        ends = (self.image, self._point) if transposed else self._tangents
        assert ends is not None
        vectors = rows.to(self._point.dtype).reshape(-1, *self._point.shape)
        if len(vectors) == 1:
            products = _pulled(*ends, vectors[0])
        else:
            products = torch.vmap(lambda vector: _pulled(*ends, vector))(vectors)
        return products.to(rows.dtype).reshape(rows.shape)

    def _probe(self) -> Tensor:
        """One random state for every sample, drawn without touching the global generator."""
        point = self._point
        generator = torch.Generator(point.device).manual_seed(0)
        row = torch.randn(point[0].numel(), generator=generator, device=point.device)
        return widened(row.to(point.dtype)).repeat(len(point), 1)

    @cached_property
    def _width(self) -> int:
        """The size of one linear system: a row of the state, or all of it if J couples the rows.

        It does under BatchNorm in training mode, or where the first axis is not the batch. Only
        then does J fail to commute with scaling the rows.
        """
        probe = self._probe()
        if len(probe) > 1:
            weights = torch.exp2(-(torch.arange(len(probe), device=probe.device) % 7.0))[:, None]
            expected = self._product(probe) * weights
            error = row_norms(self._product(probe * weights) - expected)
            if (error > 8 * self._solver.epsilon * row_norms(expected)).any():
                return probe.numel()
        return probe.shape[1]
