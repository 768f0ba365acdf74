"""Runs a PyTorch call together with its backward pass, for the argument `grad`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import compat
from edgewise._backends.torch.arrays import is_floating
from edgewise._backends.torch.journal import TorchJournal
from edgewise._backends.torch.stream import graph_nodes, leaves_among
from edgewise._core.call import Misuse
from edgewise._core.loss import Grad, picked, summed
from edgewise._core.ops import Observer
from edgewise._core.outputs import Outputs, collect, results_in


def differentiate(journal: TorchJournal, grad: Grad, observer: Observer | None) -> Outputs:
    with torch.enable_grad():
        return collect(journal, journal.execute(partial(_both_passes, journal, grad), observer))


def _both_passes(journal: TorchJournal, grad: Grad) -> Any:
    returned = journal.invoke()
    found = results_in(journal, picked(grad, returned), [])
    tensors = [item for _, item in found if isinstance(item, Tensor) and is_floating(item)]
    if journal.stream.has_spent(tensors):
        journal.note("fn calls backward itself, so the gradients are those that it computed.")
        return returned
    loss = summed(grad, tensors)
    leaves = leaves_among(graph_nodes([loss]))
    inputs = [*leaves, *(saved.tensor for saved in journal.tensors.values() if saved.requires_grad)]
    argnums = [place and place.argnum for place in map(journal.place_of, inputs)]
    selected = list(filter(journal.call.selects, argnums))
    journal.call.require_inputs(selected, "a tensor with requires_grad=True")
    if not loss.requires_grad:
        raise Misuse("grad needs a result that requires a gradient, and this one does not")
    for leaf in leaves:
        journal.save_tensor(leaf)
        leaf.grad = None
    # A reentrant checkpoint refuses autograd.grad.
    with compat.own_backward():
        loss.backward()
    return returned
