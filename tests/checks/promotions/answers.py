"""The conversions in a report, as pairs of the dtypes before and after."""

from edgewise import find_promotions

UPCAST = [("bfloat16", "float32")]
DOWNCAST = [("float32", "bfloat16")]
FROM_INT = [("int32", "float32")]


def found(report):
    return [(p.before, p.after) for p in report.promotions]


def found_in(fn, *args):
    return found(find_promotions(fn, *args))
