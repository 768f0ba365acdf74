"""Finds the decisions in an array of floats, such as a router's gates or logits after a top-k.

What was not chosen is zero or a mask there. If a few choices change, the norm hardly does.
"""

import math

from edgewise._checks.precision import thresholds
from edgewise._core.compare import Comparison, Flat, mask_level, namespace, pieces


def is_kept(flat: Flat, level: float) -> Flat:
    return (flat != 0) & (flat < level) & (flat > -level)


def changed_selection(compared: Comparison) -> float | None:
    """If the two runs keep other elements, the level of their mask, which may be infinity.

    A ReLU also gives zero in only one run, but the other's value is then no more than rounding.
    """
    level = mask_level(compared.reference)
    if level < math.inf and not math.isclose(level, mask_level(compared.other), rel_tol=0.1):
        return None
    xp, jump, rounding = namespace(compared.reference), 0.0, 0.0
    both = pieces(compared.reference), pieces(compared.other, compared.reference)
    for exact, plain in zip(*both, strict=True):
        kept, errors = (is_kept(exact, level), is_kept(plain, level)), abs(exact - plain)
        jump = max(jump, float(xp.where(kept[0] != kept[1], errors, 0.0).max()))
        rounding = max(rounding, float(xp.where(kept[0] & kept[1], errors, 0.0).max()))
    least = max(thresholds.JUMP * rounding, compared.typical / thresholds.MAGNIFIED)
    return level if jump > least else None
