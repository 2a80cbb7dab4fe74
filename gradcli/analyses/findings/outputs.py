"""`softmax_twice`: probabilities given to a loss that makes its own."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gradcli.analyses.findings.finding import Finding
from gradcli.curvature.structure import operation
from gradcli.engine.graph import Node, walk
from gradcli.engine.session import Run, Session
from gradcli.loading.losses.base import main_tensor

# These move or pick values without changing them.
_RESHAPES = {
    *("Alias", "Clone", "Expand", "Index", "Permute", "ReshapeAlias", "Select", "Slice", "Split"),
    *("Squeeze", "T", "ToCopy", "Transpose", "UnsafeView", "Unsqueeze", "View"),
}
_TAKE_LOGITS = {
    *("BinaryCrossEntropyWithLogits", "LogSigmoid", "LogSoftmax", "Logsumexp", "Sigmoid"),
    *("SoftMarginLoss", "Softmax"),
}


def softmax_twice(session: Session, run: Run) -> Iterator[Finding]:
    """Judged on the graph, since an untrained model's logits can all lie between 0 and 1."""
    scores = main_tensor(run.output)
    if scores is None or scores.grad_fn is None or not scores.is_floating_point():
        return
    source = _source(scores.grad_fn)
    takers = {
        operation(node)
        for node, inputs in walk(run.losses.grad_fn).items()
        if inputs and _source(inputs[0][0]) is source
    }
    last = operation(source)
    if last == "LogSoftmax" and operation(_source(source.next_functions[0][0])) == "Softmax":
        problem, remedy = "The model takes a log-softmax of a softmax", "Remove the softmax"
    elif last in ("Sigmoid", "Softmax") or _sum_to_one(scores.detach()):
        name = "sigmoid" if last == "Sigmoid" else "softmax"
        problem = f"The outputs are a {name}'s probabilities, but the loss {session.loss.name} "
        if takers & _TAKE_LOGITS:
            problem += "expects logits and squashes them again"
            remedy = f"Remove the model's last {name}"
        elif session.loss.name == "nll":
            problem += "expects their logarithms"
            remedy = f"Replace the model's last {name} with log_softmax"
        else:
            return
    else:
        return
    largest = float(scores.detach().nan_to_num(0).max())
    advice = f"{problem}, which flattens the gradient. {remedy}."
    yield Finding("error", "softmax_twice", "the model's output", largest, advice)


def _source(node: Node) -> Node:
    """The node that computed the values which `node` gives."""
    while node is not None and operation(node) in _RESHAPES:
        node = node.next_functions[0][0]
    return node


def _sum_to_one(scores: Tensor) -> bool:
    slack = max(1e-4, 4 * torch.finfo(scores.dtype).eps)
    return bool((scores >= 0).all()) and any(
        scores.shape[axis] > 1 and ((scores.sum(axis, dtype=torch.float64) - 1).abs() < slack).all()
        for axis in ((1, -1) if scores.ndim > 1 else ())
    )
