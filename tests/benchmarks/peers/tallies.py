"""What a peer does with each batch's output to arrive at the same figures as gradcli.

Gradients come as a list with one tensor per trainable parameter, sample axis first.
Totals stay in the model's precision, which favours the peers.
"""

import numpy as np
import torch

_LARGE_ROW = 1 << 15


class Tally:
    def __init__(self, case, path):
        self._case, self._path = case, path
        self._open()

    def _zeros(self):
        return [torch.zeros_like(parameter) for parameter in self._case.parameters.values()]


def _add_squares(squares, gradients, sums=None):
    """A large row is added alone, which reads it once and makes no temporary tensor."""
    if len(gradients) == 1 or squares.numel() >= _LARGE_ROW:
        for gradient in gradients:
            squares.addcmul_(gradient, gradient)
            if sums is not None:
                sums += gradient
    else:
        squares += gradients.square().sum(0)
        if sums is not None:
            sums += gradients.sum(0)


def _squared_norms(gradients):
    """In two steps, since one float32 norm of millions of entries is imprecise."""
    if gradients.ndim > 2:
        gradients = torch.linalg.vector_norm(gradients, dim=tuple(range(2, gradients.ndim)))
    return gradients.square().sum(1)


class Norms(Tally):
    def _open(self):
        self._squares = torch.zeros(len(self._case), device=self._case.device)

    def add_squares(self, rows, squares):
        self._squares[rows] = torch.stack(squares).sum(0)

    def add_gradients(self, rows, gradients):
        self.add_squares(rows, [_squared_norms(part) for part in gradients])

    def result(self):
        return {"grad_norm": self._squares.sqrt().cpu()}


class Variance(Tally):
    def _open(self):
        self._sums, self._squares = self._zeros(), self._zeros()

    def add_sums(self, sums, squares):
        for total, part in zip(self._sums + self._squares, sums + squares):
            total += part

    def add_gradients(self, rows, gradients):
        for sums, squares, part in zip(self._sums, self._squares, gradients):
            _add_squares(squares, part, sums)

    def result(self):
        count, figures = len(self._case), {}
        for name, sums, squares in zip(self._case.parameters, self._sums, self._squares):
            signal = sums.square_().sum() / count
            figures[f"{name} mean_norm"] = (signal / count).sqrt()
            figures[f"{name} deviation"] = ((squares.sum() - signal) / (count - 1)).abs().sqrt()
        return figures


class Saved(Tally):
    """Writes the `.npy` file that `sample-grads --save` does, straight from the tensors."""

    def _open(self):
        self._width = sum(parameter.numel() for parameter in self._case.parameters.values())
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(self._case), self._width)}
        with self._path.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            self._start = file.tell()
            file.truncate(self._start + 4 * self._width * len(self._case))

    def add_gradients(self, rows, gradients):
        parts = [part.cpu() for part in gradients]
        with self._path.open("r+b") as file:
            for number, row in enumerate(rows.tolist()):
                file.seek(self._start + 4 * self._width * row)
                file.writelines(part[number].contiguous().numpy() for part in parts)

    def result(self):
        return by_parameter(self._case, self._path)


def by_parameter(case, path):
    """Views of a `.npy` file whose last axis joins the parameters."""
    sizes = [parameter.numel() for parameter in case.parameters.values()]
    whole = torch.from_numpy(np.load(path, mmap_mode="c"))
    return dict(zip(case.parameters, whole.split(sizes, -1)))


class Diagonal(Tally):
    def _open(self):
        self._sums = self._zeros()

    def add_sums(self, sums):
        for total, part in zip(self._sums, sums):
            total += part

    def add_last(self, sums):
        self._sums[-1] += sums

    def add_gradients(self, rows, gradients):
        """Add the squares of the gradients of columns of the loss Hessian's factor."""
        for total, part in zip(self._sums, gradients):
            _add_squares(total, part)

    def result(self):
        means = (total.flatten().div_(len(self._case)) for total in self._sums)
        return dict(zip(self._case.parameters, means))


class Jacobians(Tally):
    COLUMNS = ("frobenius_norm", "spectral_norm", "rank")

    def _open(self):
        self._figures = torch.zeros(len(self._case), 3, device=self._case.device)

    def add_jacobians(self, rows, jacobians):
        tall = jacobians.flatten(2).mT  # LAPACK is much faster on these than on wide ones.
        values = torch.linalg.svdvals(tall)
        rank = (values > tall.shape[1] * torch.finfo(tall.dtype).eps * values[:, :1]).sum(1)
        self._figures[rows] = torch.stack([values.norm(dim=1), values[:, 0], rank], 1)

    def result(self):
        return dict(zip(self.COLUMNS, self._figures.cpu().T))
