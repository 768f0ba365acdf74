"""Finds where an optimizer's weights are not those of the model that is being trained."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor, nn

from edgewise._checks.training.events import Learner
from edgewise._checks.training.in_torch.weights import Catalog


def note_misfits(
    learner: Learner,
    own: Sequence[Tensor],
    others: Sequence[Tensor],
    stale: Sequence[Tensor],
    catalog: Catalog,
) -> None:
    """`others` have had a gradient since the last update, and are in no optimizer."""
    strays = [x for x in others if isinstance(x, nn.Parameter)]
    if strays:
        catalog.refresh()
    listed = {key for known in catalog.models for key in known.weights}
    learner.strays = list(map(catalog.weight_of, strays))
    hidden = (catalog.weight_of(x) for x in strays if id(x) not in listed)
    learner.unregistered = [weight for weight in hidden if weight.is_read_by_a_model]
    # `model.zero_grad()` no longer reaches a layer that has been replaced.
    left = {id(x) for x in stale if id(x) not in listed and catalog.weight_of(x).is_read_by_a_model}
    idle = [x for x in own if x.grad is None or id(x) in left]
    learner.orphans = list(map(catalog.weight_of, _replaced(own, idle, strays, listed, catalog)))


def _replaced(
    own: Sequence[Tensor],
    idle: Sequence[Tensor],
    strays: Sequence[Tensor],
    listed: set[int],
    catalog: Catalog,
) -> Sequence[Tensor]:
    # The whole model was built again.
    if len(idle) == len(own) and Counter(x.shape for x in own) == Counter(x.shape for x in strays):
        return own
    unowned = [x for x in idle if id(x) not in listed]
    # A backbone may be left out on purpose, beside a head that these steps do not use.
    keys = set(map(id, own))
    beside = {key for known in catalog.models if known.weights & keys for key in known.weights}
    ranks = {x.ndim for x in strays if id(x) in beside}
    return unowned if len(unowned) == len(own) or ranks >= {x.ndim for x in unowned} else []
