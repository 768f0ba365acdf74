"""Runs a JAX call, and for the argument `grad` its backward pass too."""

from typing import Any

import jax

from edgewise._backends.jax import compat
from edgewise._backends.jax.arguments import is_inexact
from edgewise._backends.jax.journal import JaxJournal
from edgewise._core.loss import Grad, Loss
from edgewise._core.ops import Observer
from edgewise._core.outputs import GRADIENT_OF, Output, Outputs, collect, results_in


def run(journal: JaxJournal, grad: Grad, observer: Observer | None = None) -> Outputs:
    if grad:
        return _differentiate(journal, grad, observer)
    return collect(journal, journal.execute(journal.invoke, observer))


def _differentiate(journal: JaxJournal, grad: Loss, observer: Observer | None) -> Outputs:
    arguments, outputs = journal.arguments, Outputs()

    def loss(varied: dict[int, Any]) -> tuple[Any, dict[str, Any]]:
        returned, get_outputs = arguments.invoke(varied)
        # Tracers have their values only on the way out of the transformation.
        vars(outputs).update(vars(get_outputs()))
        traced = {name: x.item for name, x in outputs.named.items() if is_inexact(x.item)}
        found = [x for _, x in results_in(journal, grad.picked(returned), []) if is_inexact(x)]
        return _weighted_sum(grad, grad.only(found)), traced

    varied = {i: arguments.arrays[i] for i in arguments.differentiated()}

    def both_passes() -> tuple[dict[int, Any], dict[str, Any]]:
        # The seed of jax.grad would be on one device, where the loss may be on a mesh.
        total, pull_back, values = jax.vjp(loss, varied, has_aux=True)
        return pull_back(jax.numpy.ones_like(total))[0], values

    with compat.without_donation():
        gradients, values = journal.execute(both_passes, observer)
    for name, value in values.items():
        outputs.named[name] = outputs.named[name]._replace(item=value)
    for position, gradient in gradients.items():
        output = Output(gradient, "gradient", source=varied[position])
        outputs.add(f"{GRADIENT_OF}{arguments.place(position)}", output)
    return outputs


def _weighted_sum(grad: Loss, result: Any) -> Any:
    weights = grad.cotangent(result.shape, jax.numpy.iscomplexobj(result))
    if weights is not None:
        # PyTorch conjugates a cotangent, and a port should be given the same loss.
        result = result * weights.conj().astype(result.dtype)
    return result.real.sum()
