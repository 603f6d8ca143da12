"""Read the last operations of a loss from the graph that autograd has recorded."""

from __future__ import annotations

import re
from typing import Any

from trainguard.checks.loss.facts import LossGraph

_MAX_NODES = 2000
# The walk ends where the model begins.
_MODEL = re.compile(r"Mm|Addmm|Bmm|Linear|Convolution|Embedding|.*AccumulateGrad|.*CompiledFunction")
_RESHAPING = {"Alias", "Clone", "Permute", "Reshape", "ReshapeAlias", "Slice", "Squeeze", "T", "ToCopy", "Transpose"}
_RESHAPING |= {"UnsafeView", "Unsqueeze", "View"}
_PICKING = {"Index", "IndexSelect", "MaskedSelect", "Select"}
_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid"}
_TAKE_LOGITS = {"LogSoftmax": "cross_entropy or log_softmax", "BinaryCrossEntropyWithLogits": "BCEWithLogitsLoss"}
_LOGARITHMS = {"Log", "Log1P", "LogSigmoid", "LogSoftmax", "Logsumexp"}


def read_loss_graph(loss: Any) -> LossGraph:
    root = getattr(loss, "grad_fn", None)
    nodes = _walk(root, ends_at=())
    activation = activated_loss = nll_input = ""
    for node in nodes:
        source = _name(_source_of(node, _RESHAPING | _PICKING))
        if _name(node) in _TAKE_LOGITS and source in _ACTIVATIONS:
            activation, activated_loss = _ACTIVATIONS[source], _TAKE_LOGITS[_name(node)]
        if _name(node).startswith("NllLoss") and not _LOGARITHMS.intersection(map(_name, nodes)):
            if source in _ACTIVATIONS:
                nll_input = "probabilities"
            elif source in ("Mm", "Addmm", "Linear"):
                nll_input = "logits"
    return LossGraph(activation, activated_loss, nll_input, _is_all_softmax(root))


def _is_all_softmax(root: Any) -> bool:
    nodes = _walk(root, ends_at=("LogSoftmax", "Softmax"))
    softmaxes = [node for node in nodes if _name(node) in ("LogSoftmax", "Softmax")]
    if not softmaxes or any(_MODEL.match(_name(node)) for node in nodes):
        return False
    return all(_name(_source_of(node, _RESHAPING)) in ("Mm", "Addmm", "Linear") for node in softmaxes)


def _walk(root: Any, ends_at: tuple[str, ...]) -> list[Any]:
    nodes = [] if root is None else [root]
    seen = set(nodes)
    for node in nodes:
        if len(nodes) > _MAX_NODES or _MODEL.match(_name(node)) or _name(node) in ends_at:
            continue
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)
    return nodes


def _source_of(node: Any, passed_over: set[str]) -> Any | None:
    """The operation that made this one's first input."""
    source = node.next_functions[0][0] if node.next_functions else None
    return _source_of(source, passed_over) if _name(source) in passed_over else source


def _name(node: Any | None) -> str:
    return "" if node is None else re.sub(r"Backward\d*$", "", node.name())
