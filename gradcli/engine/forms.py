"""Per-sample gradients of one matrix, each kept in the cheapest form that its operation allows.

Every tensor here has the sample axis first. A sample with fewer rows than another is padded with
zeros.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradcli.engine.chunks import Picks, pick, spans, step_for
from gradcli.precision import squared_norms


def gram_squares(left: Tensor, right: Tensor) -> Tensor:
    """`Form.squares` from the Gram matrices of both factors: ‖LᵀR‖² = ⟨LLᵀ, RRᵀ⟩."""
    terms = left.mul_(right)
    return torch.stack([terms.sum((1, 2)), terms.diagonal(dim1=1, dim2=2).sum(1)]).double()


def _pooled_rows(rows: Tensor, size: int) -> Tensor:
    return rows.unflatten(0, (-1, size)).flatten(1, 2)


class Form(ABC):
    """The gradients of `count` samples with respect to a matrix of `shape`."""

    @property
    @abstractmethod
    def count(self) -> int: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """Some tensor of the gradients' type, on their device."""

    @property
    def numel(self) -> int:
        return self.shape[0] * self.shape[1]

    @abstractmethod
    def take(self, samples: Picks) -> "Form":
        """The form of these samples only."""

    @abstractmethod
    def double(self) -> "Form":
        """The same gradients, evaluated in float64."""

    @abstractmethod
    def pooled(self, size: int) -> "Form":
        """The mean gradient of each `size` consecutive samples."""

    @abstractmethod
    def dense(self) -> Tensor:
        """All gradients in full: (count, *shape)."""

    @abstractmethod
    def squares(self) -> Tensor:
        """(2, count) in float64: the squared norms, and the size of the terms that summed to them.

        A squared norm far below its terms has lost digits to cancellation.
        """

    @abstractmethod
    def dots(self, matrix: Tensor) -> Tensor:
        """Each gradient's inner product with `matrix`: (count,) in float64."""

    @abstractmethod
    def weighted(self, weights: Tensor) -> Tensor:
        """The sum of the gradients, each times its weight, as a new tensor."""

    def parts(self) -> Iterator["Form"]:
        """The samples in order, as forms that are held in memory."""
        yield self


@dataclass(frozen=True)
class Dense(Form):
    """Gradients held in full, as (count, rows, columns)."""

    values: Tensor

    @staticmethod
    def of(values: Tensor) -> "Dense":
        """From (count, *any shape)."""
        columns = values.shape[-1] if values.ndim > 1 else 1
        return Dense(values.reshape(len(values), -1, columns))

    @property
    def count(self) -> int:
        return len(self.values)

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[2]

    @property
    def like(self) -> Tensor:
        return self.values

    def take(self, samples: Picks) -> "Dense":
        return Dense(pick(self.values, samples))

    def double(self) -> "Dense":
        return Dense(self.values.double())

    def pooled(self, size: int) -> "Dense":
        return Dense(self.values.unflatten(0, (-1, size)).mean(1))

    def dense(self) -> Tensor:
        return self.values

    def squares(self) -> Tensor:
        return squared_norms(self.values).expand(2, -1)

    def dots(self, matrix: Tensor) -> Tensor:
        return (self.values * matrix.to(self.values.dtype)).sum((1, 2)).double()

    def weighted(self, weights: Tensor) -> Tensor:
        return torch.tensordot(weights.to(self.values.dtype), self.values, 1)


@dataclass(frozen=True)
class Outer(Form):
    """Sums of outer products: sample i has `left[i].T @ right[i]`, over the rows that it owns."""

    left: Tensor
    right: Tensor

    @property
    def count(self) -> int:
        return len(self.left)

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[2], self.right.shape[2]

    @property
    def like(self) -> Tensor:
        return self.left

    def take(self, samples: Picks) -> "Outer":
        return Outer(pick(self.left, samples), pick(self.right, samples))

    def double(self) -> "Outer":
        return Outer(self.left.double(), self.right.double())

    def pooled(self, size: int) -> "Outer":
        return Outer(_pooled_rows(self.left / size, size), _pooled_rows(self.right, size))

    def dense(self) -> Tensor:
        return self.left.mT @ self.right

    def squares(self) -> Tensor:
        left, right = self.left, self.right
        rows, (height, width) = left.shape[1], self.shape
        if rows == 1:
            return (squared_norms(left) * squared_norms(right)).expand(2, -1)
        if rows * (height + width) < height * width:
            return gram_squares(left @ left.mT, right @ right.mT)
        step = max(2, step_for(self.numel, left.device, cached=True))
        blocks = zip(left.split(step), right.split(step))
        return torch.cat([squared_norms(a.mT @ b) for a, b in blocks]).expand(2, -1)

    def dots(self, matrix: Tensor) -> Tensor:
        matrix = matrix.to(self.left.dtype)
        if self.shape[0] < self.shape[1]:
            terms = (self.right @ matrix.T).mul_(self.left)
        else:
            terms = (self.left @ matrix).mul_(self.right)
        return terms.sum((1, 2)).double()

    def weighted(self, weights: Tensor) -> Tensor:
        left, right, weights = self.left, self.right, weights.to(self.left.dtype)[:, None, None]
        if self.shape[0] < self.shape[1]:
            left = left * weights
        else:
            right = right * weights
        return left.flatten(0, 1).T @ right.flatten(0, 1)


@dataclass(frozen=True)
class Indexed(Form):
    """Rows of a table of `height` rows: sample i adds `values[i, t]` to row `index[i, t]`."""

    index: Tensor
    values: Tensor
    height: int

    @property
    def count(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.values.shape[2]

    @property
    def like(self) -> Tensor:
        return self.values

    def coalesced(self) -> "Indexed":
        """The same gradients, with all that a sample adds to a row in one entry (others zero)."""
        ordered, order = self.index.sort(1)
        first = order.gather(1, torch.searchsorted(ordered, self.index.contiguous()))
        return replace(self, values=self._spread(first, self.index.shape[1]))

    def _spread(self, index: Tensor, height: int) -> Tensor:
        starts = torch.arange(self.count, device=index.device)[:, None] * height
        table = self.values.new_zeros(self.count * height, self.shape[1])
        table.index_add_(0, (index + starts).flatten(), self.values.flatten(0, 1))
        return table.unflatten(0, (self.count, height))

    def take(self, samples: Picks) -> "Indexed":
        return Indexed(pick(self.index, samples), pick(self.values, samples), self.height)

    def double(self) -> "Indexed":
        return replace(self, values=self.values.double())

    def pooled(self, size: int) -> "Indexed":
        values = _pooled_rows(self.values / size, size)
        return Indexed(_pooled_rows(self.index, size), values, self.height)

    def dense(self) -> Tensor:
        return self._spread(self.index, self.height)

    def squares(self) -> Tensor:
        return squared_norms(self.coalesced().values).expand(2, -1)

    def dots(self, matrix: Tensor) -> Tensor:
        return (matrix[self.index].to(self.values.dtype) * self.values).sum((1, 2)).double()

    def weighted(self, weights: Tensor) -> Tensor:
        return self.added_to(self.values.new_zeros(self.shape), weights)

    def added_to(self, matrix: Tensor, weights: Tensor) -> Tensor:
        """Add the weighted sum of the gradients to `matrix`, in place."""
        values = self.values * weights.to(self.values.dtype)[:, None, None]
        return matrix.index_add_(0, self.index.flatten(), values.flatten(0, 1))


@dataclass(frozen=True)
class Tied(Form):
    """A matrix used both in products and as a lookup table, such as a tied embedding."""

    outer: Outer
    indexed: Indexed

    @property
    def count(self) -> int:
        return self.outer.count

    @property
    def shape(self) -> tuple[int, int]:
        return self.outer.shape

    @property
    def like(self) -> Tensor:
        return self.outer.like

    def take(self, samples: Picks) -> "Tied":
        return Tied(self.outer.take(samples), self.indexed.take(samples))

    def double(self) -> "Tied":
        return Tied(self.outer.double(), self.indexed.double())

    def pooled(self, size: int) -> "Tied":
        return Tied(self.outer.pooled(size), self.indexed.pooled(size))

    def dense(self) -> Tensor:
        values = self.indexed.values
        index = self.indexed.index[..., None].expand_as(values)
        return self.outer.dense().scatter_add_(1, index, values)

    def squares(self) -> Tensor:
        # ⟨Σₜ lₜrₜᵀ, Σₛ e(kₛ)vₛᵀ⟩ = Σₜₛ lₜ[kₛ] (rₜ·vₛ)
        left, right = self.outer.left, self.outer.right
        columns = left.gather(2, self.indexed.index[:, None].expand(-1, left.shape[1], -1))
        cross = columns.mul_(right @ self.indexed.values.mT).sum((1, 2))
        squares = self.outer.squares() + self.indexed.squares()
        squares[0] += 2 * cross
        return squares

    def dots(self, matrix: Tensor) -> Tensor:
        return self.outer.dots(matrix) + self.indexed.dots(matrix)

    def weighted(self, weights: Tensor) -> Tensor:
        return self.indexed.added_to(self.outer.weighted(weights), weights)


@dataclass(frozen=True)
class Lazy(Form):
    """A form too large to hold, which `make` builds for `step` of its `samples` at a time.

    `shortcut` gives the `squares` of some samples without building their form.
    """

    samples: Picks
    matrix: tuple[int, int]
    step: int
    make: Callable[[Picks], Form]
    shortcut: Callable[[Picks], Tensor] | None = None

    @property
    def count(self) -> int:
        return len(self.samples)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix

    @property
    def like(self) -> Tensor:
        return self.make(self.samples[:1]).like

    def _chunks(self) -> Iterator[Picks]:
        balanced = math.ceil(self.count / math.ceil(self.count / self.step))
        step = min(self.step, balanced + balanced % 2)
        return (self.samples[span.start : span.stop] for span in spans(self.count, step))

    def parts(self) -> Iterator[Form]:
        for samples in self._chunks():
            yield from self.make(samples).parts()

    def take(self, samples: Picks) -> "Lazy":
        if isinstance(samples, range):
            return replace(self, samples=self.samples[samples.start : samples.stop])
        return replace(self, samples=[self.samples[i] for i in samples])

    def double(self) -> "Lazy":
        return replace(self, make=lambda samples: self.make(samples).double(), shortcut=None)

    def pooled(self, size: int) -> "Lazy":
        def make(pools: Picks) -> Form:
            own = self.take([pool * size + place for pool in pools for place in range(size)])
            if size <= self.step:
                return own.make(own.samples).pooled(size)
            mean = torch.full([size], 1 / size, dtype=torch.float64, device=device)
            return Dense(own.weighted(mean)[None])

        device = self.like.device if size > self.step else None
        return Lazy(range(self.count // size), self.matrix, max(1, self.step // size), make)

    def dense(self) -> Tensor:
        return torch.cat([part.dense().reshape(-1, *self.shape) for part in self.parts()])

    def squares(self) -> Tensor:
        of = self.shortcut or (lambda samples: self.make(samples).squares())
        return torch.cat([of(samples) for samples in self._chunks()], 1)

    def dots(self, matrix: Tensor) -> Tensor:
        return torch.cat([part.dots(matrix.reshape(part.shape)) for part in self.parts()])

    def weighted(self, weights: Tensor) -> Tensor:
        total, done = None, 0
        for part in self.parts():
            term = part.weighted(weights[done : done + part.count]).reshape(self.shape)
            total = term if total is None else total.add_(term)
            done += part.count
        assert total is not None
        return total


def lazily_dense(count: int, numel: int, step: int, make: Callable[[Picks], Tensor]) -> Lazy:
    """A lazy form whose parts are the tensors (samples, *any shape) that `make` returns."""
    return Lazy(range(count), (1, numel), step, lambda samples: Dense.of(make(samples)))
