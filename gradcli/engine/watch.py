"""Watching a forward pass for what its autograd graph does not show.

The graph omits everything that needs no gradient, such as the sorting of a batch of tokens. The
watch tells whether this batch can have been laid out differently from an earlier one, and which
weights were computed without any data.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import _get_sequence_nr as nodes_made

from gradcli.engine.channels import ChannelsLast
from gradcli.engine.graph import Node
from gradcli.engine.rewrites import FOR_SPEED, NEEDED, Plain
from gradcli.precision import coarser

# These hand a tensor's values to Python.
_HOST_READS = {"item", "__bool__", "__int__", "__float__", "__index__", "__contains__", "equal"}
_HOST_READS |= {"allclose", "is_nonzero", "tolist", "numpy", "__array__", "__dlpack__"}
# These find an order or a selection in their input's values.
_ORDERINGS = {"sort", "argsort", "msort", "topk", "kthvalue", "nonzero", "argwhere", "unique"}
_ORDERINGS |= {"unique_consecutive", "one_hot", "_pack_padded_sequence", "_grouped_mm"}
_ORDERINGS |= {"grouped_mm_fallback"}
# These move rows as one of their arguments says.
_MOVES = (
    *("__getitem__", "__setitem__", "index", "gather", "take", "scatter", "put", "embedding"),
    *("masked_select", "masked_scatter", "repeat_interleave", "tensor_split"),
)
# The results of these differ from batch to batch although their tensor arguments may not.
_UNREPEATABLE = ("rand", "bernoulli", "multinomial", "tensor", "as_tensor", "asarray", "new_tensor")


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)
        elif isinstance(value, slice):
            yield from _tensors((value.start, value.stop))


class Watch(Plain):
    """Records one forward pass over `count` samples of a model whose own tensors are `state`.

    Attributes:
        trace: The calls made, and each number that Python read from the data.
        volatile: Whether the data can have moved rows about in a way that `trace` does not show.
        constant: Nodes of the graph that took no data.
        precision: The coarsest type that a gradient passes through.
        footprint: The bytes of all results that depend on the data.
        unseen: Whether code ran that cannot be watched.
    """

    def __init__(
        self,
        count: int,
        state: Iterable[Tensor],
        precision: torch.dtype,
        channels: ChannelsLast | None = None,
    ) -> None:
        super().__init__()
        self.unseen = False
        self._channels = channels
        self.trace: list[str | float] = []
        self.volatile = False
        self.constant: set[Node] = set()
        self.precision = precision
        self.footprint = 0
        self._count = count
        self._fixed = {id(tensor): tensor for tensor in state}
        self._state = set(self._fixed)
        self._nodes = nodes_made()

    @property
    def hooked(self) -> bool:
        """Whether the model hung a hook on a gradient."""
        return "register_hook" in self.trace

    @property
    def converted(self) -> bool:
        """Whether any images were kept channels-last."""
        return self._channels is not None and self._channels.produced > 0

    def __exit__(self, *exception: Any) -> None:
        self._note_unseen_nodes()
        self._fixed.clear()
        super().__exit__(*exception)

    def _note_unseen_nodes(self) -> None:
        """TorchScript and custom functions add nodes without a call that could be watched."""
        if nodes_made() != self._nodes:
            self.volatile = self.unseen = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note_unseen_nodes()
        kwargs = kwargs or {}
        inputs = list(_tensors([*args, *kwargs.values()]))
        varying = [tensor for tensor in inputs if not self._is_fixed(tensor)]
        self.constant.update(tensor.grad_fn for tensor in inputs if self._is_fixed(tensor))
        name = getattr(func, "__name__", "")
        rewrite = FOR_SPEED.get(func) or NEEDED.get(name)
        func = partial(rewrite, func) if rewrite else func
        if self._channels is None:
            result = func(*args, **kwargs)
        else:
            result = self._channels.call(name, func, args, kwargs, inputs)
        outputs = list(_tensors([args[0] if name == "__setitem__" else result]))
        if outputs or name in _HOST_READS or name == "register_hook":
            self.trace.append(name)
            if varying or name.startswith(_UNREPEATABLE) or self._spans_batch(inputs):
                self._saw_data(name, args, varying, result, outputs)
            else:
                self._fixed.update((id(output), output) for output in outputs)
        self._nodes = nodes_made()
        return result

    def _is_fixed(self, tensor: Tensor) -> bool:
        """Whether the tensor is the same whatever the samples hold. Unknown tensors are not."""
        return id(tensor) in self._fixed

    def _spans_batch(self, inputs: list[Tensor]) -> bool:
        """Whether a weight meets a new constant with rows for each sample, such as a zero state."""
        made = (t for t in inputs if not t.requires_grad and id(t) not in self._state)
        return (
            self._count > 1
            and any(t.requires_grad for t in inputs)
            and any(t.ndim > 1 and len(t) % self._count == 0 for t in made)
        )

    def _saw_data(
        self, name: str, args: Any, varying: list[Tensor], result: Any, outputs: list[Tensor]
    ) -> None:
        if name in _HOST_READS:
            if isinstance(result, bool | int | float):
                self.trace.append(result)
            else:
                self.volatile = True
        elif name in _ORDERINGS or _moves_rows(name, args, varying):
            self.volatile = True
        for output in outputs:
            if self._is_fixed(output) and name.endswith("_"):
                self._forget(output)
            if output.is_nested or output.layout != torch.strided:
                self.volatile = True
                continue
            if output._base is None:
                self.footprint += output.nbytes
            if output.requires_grad and output.is_floating_point():
                self.precision = coarser(self.precision, output.dtype)
            if varying and self._mixes_samples(output, varying):
                self.volatile = True

    def _forget(self, written: Tensor) -> None:
        """Data was written into a tensor, and so into all that share its memory."""
        base = written if written._base is None else written._base
        self._fixed = {
            key: tensor
            for key, tensor in self._fixed.items()
            if tensor is not base and tensor._base is not base
        }

    def _mixes_samples(self, output: Tensor, varying: list[Tensor]) -> bool:
        """Whether the shape suggests a reduction over the samples, or all pairs of them."""
        if output.is_floating_point() and output.numel() % self._count:
            return True
        pairs = self._count, self._count
        paired = len(varying) > 1 and output.shape[:2] == pairs
        return paired and not any(tensor.shape[:2] == pairs for tensor in varying)


def _moves_rows(name: str, args: Any, varying: list[Tensor]) -> bool:
    """Whether data is indexed by data, or by a Python list. A lookup in a weight moves nothing."""
    if not name.startswith(_MOVES):
        return name == "where" and len(args) == 1
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        if not all(isinstance(i, Tensor | slice | int | NoneType | EllipsisType) for i in index):
            return True
    return len(varying) > 1 and any(not tensor.is_floating_point() for tensor in varying)
