"""The second-derivative check: one Hessian-vector product against a difference of gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from gradcli.curvature.factors import signs_like
from gradcli.curvature.products import Autograd, Differences, displaced, hessian_product, shaped
from gradcli.curvature.sessions import SmoothSession
from gradcli.curvature.structure import is_linear
from gradcli.engine.backward import pulled_back
from gradcli.engine.engine import Engine
from gradcli.engine.graph import is_opaque, kind, walk
from gradcli.engine.loop import flat_real, plain_gradients
from gradcli.engine.memory import is_out_of_memory
from gradcli.engine.session import Group, Run
from gradcli.engine.tally import Tally
from gradcli.errors import InputError, RunError, listing

# Relative to each parameter's size. A small step crosses no kink; a large one rises above noise.
_STEPS = (1e-8, 1e-10, 1e-6, 1e-5, 1e-4)
_AGREEMENT = 1e-4
_SKETCH = 64


class Guard(Tally):
    """Checks torch's operations on the first batch that has them, and a user's on every batch.

    A custom function can be in every graph and yet be masked out for most samples.
    """

    MAXIMA = ("_reason",)

    def __init__(self, engine: Engine) -> None:
        assert isinstance(engine.session, SmoothSession)
        self._session, self._batches = engine.session, engine.batches
        self._checked: set[str] = set()
        self._covered: set[int] = set()
        self._reason: str | None = None
        if self._batches.probed is not None:
            self._check(self._session.forward(self._batches.probed))

    def _check(self, run: Run) -> bool:
        """Check the run's new operations, and say whether it had any. That spoils its graph."""
        nodes = walk(run.losses.grad_fn)

        def all_known(known: set[str]) -> bool:
            return all(kind(node) in known or is_linear(node, nodes[node]) for node in nodes)

        group, custom = run.group, sorted({kind(node) for node in nodes if is_opaque(node)})
        known = self._covered.issuperset(group.positions) if custom else all_known(self._checked)
        if self._reason or known or not run.losses.isfinite().all():
            return False
        if custom:
            self._covered.update(group.positions)
        elif not self._batches.behaviour.in_batch:
            first = self._session.forward(group.pick([0]))
            if all_known(self._checked | set(map(kind, walk(first.losses.grad_fn)))):
                group = first.group
        self._reason = self._fault(group, custom)
        self._checked.update(map(kind, nodes))
        return True

    @contextmanager
    def products(self, run: Run) -> Iterator[Autograd | Differences]:
        """A sound source of products for the run's batch. Its `run` replaces the one given."""
        session = self._session
        if self._check(run):
            run = session.forward(run.group)
        if self._reason is None:
            yield Autograd(session, run)
        else:
            with session.in_float64():
                yield Differences(session, run)

    def notes(self) -> list[str]:
        """What to tell the user once a check has failed."""
        how = "Curvature was computed from differences of float64 gradients, which is slower"
        return [f"{how}: {self._reason}."] if self._reason else []

    def _fault(self, group: Group, custom: list[str]) -> str | None:
        """Why autograd's second derivative cannot be used for these samples, if so."""
        with self._session.in_float64():
            try:
                check = _Check(self._session, group)
            except Exception as error:
                if isinstance(error, RunError) or is_out_of_memory(error):
                    raise
                if not custom:
                    return None
                raise _refusal(custom, f"the model does not run in float64 ({error})") from error
            try:
                product, fault = check.product(), "autograd's second derivative disagrees with them"
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                product, fault = (
                    None,
                    f"autograd failed with: {str(error).splitlines()[0].rstrip('.')}",
                )
            if custom:
                fault += f" (the graph has {listing(custom)})"
            differences: list[Tensor] = []
            for step in _STEPS:
                difference = check.difference(step)
                if product is not None and _agree(product, difference):
                    return None
                differences.append(difference)
        # Differences that disagree among themselves say nothing against autograd.
        if any(_agree(a, b) for i, a in enumerate(differences) for b in differences[:i]):
            return fault
        if product is None or (custom and product.isfinite().all()):
            raise _refusal(custom or [fault], "differences of its gradient do not settle")
        return None


def _refusal(operations: list[str], cause: str) -> InputError:
    return InputError(
        f"No second derivative can be verified for {listing(operations)}: {cause}. Write the "
        "operation in ordinary torch calls, or use hessian-diag --kind empirical-fisher."
    )


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether two sketches match for every parameter, however small a part of the whole it is."""
    sizes = second.norm(dim=1)
    return bool(((first - second).norm(dim=1) <= _AGREEMENT * (sizes + 1e-2 * sizes.max())).all())


class _Check:
    """Products along one random direction, kept only as a few sums of each parameter's part."""

    def __init__(self, session: SmoothSession, group: Group) -> None:
        self._session, self._group = session, group
        self._parameters = list(session.parameters.values())
        generator, grads = torch.Generator(session.device).manual_seed(0), self._gradient()
        # Coordinates without gradient stay put, since a padding row's is zero by decree.
        self._signs = {
            name: signs_like(grad, generator).mul_(grad != 0).to(torch.int8)
            for name, grad in grads.items()
        }
        if not any(signs.any() for signs in self._signs.values()):
            self._signs = {name: signs_like(s, generator) for name, s in self._signs.items()}

    def _gradient(self) -> dict[str, Tensor]:
        loss = self._session.forward(self._group, watched=False).losses.sum()
        return plain_gradients(loss, self._session.parameters)

    def _direction(self, step: float) -> Iterator[Tensor]:
        for name, parameter in self._session.parameters.items():
            size = parameter.detach().abs().mean().clamp(min=1e-2)
            signs = self._signs.get(name)
            yield (
                torch.zeros_like(parameter)
                if signs is None
                else shaped(signs * (step * size), [parameter])[0]
            )

    def _sketch(self, parts: Mapping[str, Tensor | None]) -> Tensor:
        sketch = torch.zeros(
            len(self._parameters), _SKETCH, dtype=torch.float64, device=self._session.device
        )
        for row, name in zip(sketch, self._session.parameters):
            if (part := parts.get(name)) is not None:
                flat = flat_real(part)
                row += F.pad(flat, (0, -len(flat) % _SKETCH)).view(-1, _SKETCH).sum(0)
        return sketch

    def product(self) -> Tensor:
        loss = self._session.forward(self._group, watched=False).losses.sum()
        grads = pulled_back([loss], None, self._parameters, differentiable=True)
        parts = hessian_product(grads, list(self._direction(1)), self._parameters)
        return self._sketch(dict(zip(self._session.parameters, parts)))

    def difference(self, step: float) -> Tensor:
        sides = []
        for signed in (step, -step):
            with displaced(self._parameters, self._direction(signed)):
                sides.append(self._sketch(self._gradient()))
        return (sides[0] - sides[1]) / (2 * step)
