"""Products of one batch's curvature with a vector, by autograd or by differences of gradients."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from gradcli.curvature.factors import General
from gradcli.engine.backward import Place, pulled_back
from gradcli.engine.loop import flat_real, plain_gradients
from gradcli.engine.session import Run, Session
from gradcli.loading.items import is_real, leaves
from gradcli.loading.losses.base import logits_of, main_tensor
from gradcli.loading.losses.custom import CustomLoss
from gradcli.precision import working

Operator = Callable[[Tensor], Tensor]
"""A linear map on the flat, joined coordinates of some parameters."""


def real_size(parameter: Tensor) -> int:
    return parameter.numel() * (1 + parameter.is_complex())


def shaped(vector: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """A flat real vector as tensors like the parameters."""
    parts = vector.split([real_size(parameter) for parameter in parameters])
    return [
        (torch.complex(part[::2], part[1::2]) if p.is_complex() else part).view(p.shape).to(p.dtype)
        for part, p in zip(parts, parameters)
    ]


def joined(grads: Sequence[Tensor | None], parameters: Sequence[Tensor]) -> Tensor:
    """The reverse of `shaped`, with zeros for a gradient that is absent."""
    parts = [
        p.new_zeros(real_size(p), dtype=working(p.dtype.to_real())) if g is None else flat_real(g)
        for g, p in zip(grads, parameters)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def used_outputs(session: Session, run: Run) -> list[Tensor]:
    """The model's outputs that carry gradient to the loss."""
    custom = isinstance(session.loss, CustomLoss)
    parts = [
        part
        for output in (*run.earlier, run.output)
        for part in (leaves(logits_of(output)) if custom else [main_tensor(output)])
    ]
    outputs = [part for part in parts if is_real(part) and part.grad_fn is not None]
    grads = pulled_back([run.losses.sum()], None, outputs)
    return [output for output, grad in zip(outputs, grads) if grad is not None]


def hessian_product(
    grads: Sequence[Tensor | None], tangents: Sequence[Tensor], at: Sequence[Place]
) -> Sequence[Tensor | None]:
    """The derivative at `at` of ⟨grads, tangents⟩, where `grads` are differentiable."""
    pairs = [(grad, tangent) for grad, tangent in zip(grads, tangents) if grad is not None]
    return pulled_back([grad for grad, _ in pairs], [tangent for _, tangent in pairs], at)


class Autograd:
    """Products by a second backward pass. They are of the sum of the batch's losses."""

    def __init__(self, session: Session, run: Run) -> None:
        self._session, self.run = session, run

    def _gradients(
        self, tops: Sequence[Place], seeds: Sequence[Tensor] | None
    ) -> dict[str, Tensor | None]:
        parameters = self._session.parameters
        return dict(zip(parameters, pulled_back(tops, seeds, list(parameters.values()), True)))

    @cached_property
    def _of_loss(self) -> dict[str, Tensor | None]:
        return self._gradients([self.run.losses.sum()], None)

    @cached_property
    def _of_outputs(self) -> tuple[General, list[Tensor], dict[str, Tensor | None]]:
        """Jᵀu for a variable u, whose derivative in u gives products with J itself."""
        outputs = used_outputs(self._session, self.run)
        variables = [torch.ones_like(output, requires_grad=True) for output in outputs]
        return (
            General(self.run.losses.sum(), outputs),
            variables,
            self._gradients(outputs, variables),
        )

    def through(self, grads: Mapping[str, Tensor | None], names: Sequence[str]) -> Operator:
        """The Hessian of whatever `grads` are the differentiable gradients of."""
        parameters = [self._session.parameters[name] for name in names]

        def product(vector: Tensor) -> Tensor:
            tangents = shaped(vector, parameters)
            return joined(
                hessian_product([grads[n] for n in names], tangents, parameters), parameters
            )

        return product

    def operator(self, kind: str, names: Sequence[str]) -> Operator:
        """The block of the `hessian` or `ggn` for the named parameters."""
        if kind == "hessian":
            return self.through(self._of_loss, names)
        parameters = [self._session.parameters[name] for name in names]
        loss, variables, grads = self._of_outputs

        def product(vector: Tensor) -> Tensor:
            moves = hessian_product(
                [grads[n] for n in names], shaped(vector, parameters), variables
            )
            tangents = [torch.zeros_like(u) if m is None else m for m, u in zip(moves, variables)]
            return joined(pulled_back(loss.anchors, loss.product(tangents), parameters), parameters)

        return product


@contextmanager
def displaced(parameters: Sequence[Tensor], moves: Iterator[Tensor]) -> Iterator[None]:
    """Add a move to each parameter until the block ends."""
    before = [parameter.data for parameter in parameters]
    try:
        for parameter, move in zip(parameters, moves):
            parameter.data = parameter.data + move
        yield
    finally:
        for parameter, data in zip(parameters, before):
            parameter.data = data


class Differences:
    """Products by central differences of first derivatives, in a session that is in float64."""

    _STEPS = (1e-5, 1e-7, 1e-9)

    def __init__(self, session: Session, run: Run) -> None:
        self._session, self._group, self.run = session, run.group, run

    def operator(self, kind: str, names: Sequence[str]) -> Operator:
        """The block of the `hessian` or `ggn` for the named parameters."""
        session = self._session
        chosen = {name: session.parameters[name] for name in names}
        parameters = list(chosen.values())

        def gradient(of: Callable[[Run], Tensor]) -> Tensor:
            grads = plain_gradients(of(session.forward(self._group, watched=False)), chosen)
            return joined([grads.get(name) for name in names], parameters)

        def of_weights() -> Tensor:
            return gradient(lambda run: run.losses.sum())

        def of_outputs() -> Tensor:
            run = session.forward(self._group, watched=False)
            outputs = used_outputs(session, run)
            return joined(pulled_back([run.losses.sum()], None, outputs), outputs)

        slope = of_weights if kind == "hessian" else of_outputs
        centre = slope()

        def product(vector: Tensor) -> Tensor:
            change = self._change(slope, centre, parameters, vector.double())
            if kind == "ggn":
                return gradient(
                    lambda run: (
                        torch.cat([o.flatten() for o in used_outputs(session, run)]) @ change
                    )
                )
            return change

        return product

    def _change(
        self, slope: Callable[[], Tensor], centre: Tensor, parameters: list[Tensor], vector: Tensor
    ) -> Tensor:
        """The derivative of `slope` along `vector`, by the largest step that crosses no kink."""
        size = float(torch.stack([p.detach().abs().mean() for p in parameters]).mean()) or 1.0
        reach = float(vector.abs().max()) or 1.0
        for relative in self._STEPS:
            step = relative * min(max(size, 1e-2), 1e2) / reach
            sides = []
            for sign in (1, -1):
                with displaced(parameters, iter(shaped(sign * step * vector, parameters))):
                    sides.append(slope() - centre)
            # Where the slope is smooth, its changes on the two sides are equal and opposite.
            if (sides[0] + sides[1]).norm() <= 1e-3 * (
                sides[0] - sides[1]
            ).norm() + 1e-10 * centre.norm():
                break
        return (sides[0] - sides[1]) / (2 * step)
