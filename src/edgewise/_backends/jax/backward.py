"""Runs a JAX call together with its backward pass, for the argument `grad`."""

from typing import Any

import jax

from edgewise._backends.jax import compat
from edgewise._backends.jax.arguments import is_inexact
from edgewise._backends.jax.journal import JaxJournal
from edgewise._core.loss import Grad, picked, summed
from edgewise._core.ops import Observer
from edgewise._core.outputs import Output, Outputs, results_in


def differentiate(journal: JaxJournal, grad: Grad, observer: Observer | None) -> Outputs:
    arguments, outputs = journal.arguments, Outputs()

    def loss(varied: dict[int, Any]) -> tuple[Any, dict[str, Any]]:
        returned, get_outputs = arguments.invoke(varied)
        # Tracers have their values only on the way out of the transformation.
        vars(outputs).update(vars(get_outputs()))
        traced = {name: x for name, (x, _, _) in outputs.named.items() if is_inexact(x)}
        found = [x for _, x in results_in(journal, picked(grad, returned), []) if is_inexact(x)]
        return summed(grad, found), traced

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
        outputs.add(f"the gradient of {arguments.place(position)}", Output(gradient, "gradient"))
    return outputs
