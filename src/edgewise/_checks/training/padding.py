"""Which of a language model's predictions are padding, and which count in the loss."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgewise._checks.training.events import Pass
from edgewise._checks.training.graph import Graph
from edgewise._checks.training.replay import replay, values_of
from edgewise._checks.training.tokens import Alignment, Mask


def padding_of(step: Pass, tokens: Alignment) -> Mask | None:
    """The predictions of padding from padding, if the model has a mask that tells.

    The first padding token after a sequence is left out, since it may stand for its end.
    """
    graph, shape = Graph([tokens.pick.scores]), tokens.embedded.shape[:-1]
    candidates = [
        value
        for value in graph.values
        if value.from_data and not value.from_weights and value.shape in (shape, shape[::-1])
    ]
    for values in values_of(step.tools, candidates):
        for rows in (values, values.T) if values.ndim == 2 else (values[None],):
            if rows.shape != tokens.ids.shape or len(np.unique(rows)) != 2:
                continue
            for padding in (rows == rows.min(), rows == rows.max()):
                if _is_padding(padding, tokens.ids):
                    return _padded_labels(padding, tokens)
    return None


def _is_padding(mask: Mask, ids: NDArray[Any]) -> bool:
    """One token, in a run at the start or at the end of its row."""
    edges = np.abs(np.diff(mask.astype(np.int8))).sum(1)
    return len(np.unique(ids[_follows_padding(mask)])) == 1 and bool((edges <= 1).all())


def _follows_padding(padding: Mask) -> Mask:
    return np.asarray(padding & np.pad(padding, [(0, 0), (1, 0)], constant_values=True)[:, :-1])


def _padded_labels(padding: Mask, tokens: Alignment) -> Mask | None:
    ahead = _follows_padding(padding)[:, tokens.offset : tokens.offset + tokens.labels.shape[1]]
    padded = np.zeros(tokens.labels.shape, bool)
    padded[:, : ahead.shape[1]] = ahead
    # Labels that differ there are meant, as where a model writes more tokens than it reads.
    return padded if len(np.unique(tokens.labels[padded])) == 1 else None


def counts_in_loss(step: Pass, tokens: Alignment, chosen: Mask) -> bool:
    """Whether the loss depends on any of the chosen predictions."""
    pick, tools, chosen = tokens.pick, step.tools, chosen & tokens.is_counted
    if len(pick.node.inputs) > 2 and pick.node.role == "nll":
        (class_weights,) = values_of(tools, pick.node.inputs[2:3])
        chosen = chosen & (class_weights[tokens.labels * tokens.is_counted] != 0)
    if not chosen.any() or pick.picked.size < chosen.size:
        return bool(chosen.any())
    flat = (chosen if tokens.time_axis_of_labels else chosen.T).reshape(-1, 1)

    def lower(picked: Any) -> Any:
        return (picked.reshape(len(flat), -1) - tools.like(flat, picked)).reshape(picked.shape)

    # In JAX a metric beside the loss may count padding that the loss does not.
    losses = [loss for loss in step.losses if pick.picked in Graph([loss]).values]
    results = replay(tools, losses, pick.picked, [lower])
    return all((tools.host(real) != tools.host(other)).any() for real, other in results)
