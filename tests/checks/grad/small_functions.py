"""The functions and helpers that several tests of check_grad share."""

import torch

from tests.frameworks import check, normal

FLOATS = ["bfloat16", "float16", "float32", "float64"]
LAYERS = 8


def weights(fw, dtype="float32", count=LAYERS):
    return [fw.array(normal(6, 6, seed=seed) / 3, dtype) for seed in range(count)]


def network(fw, at, dtype="float32"):
    """`at` maps layers to functions. The residual mixes their errors with correct terms."""
    batch = fw.constant(normal(4, 6, seed=99), dtype)

    def loss(weights):
        h = batch
        for depth, weight in enumerate(weights):
            h = h + fw.xp.tanh(at.get(depth, lambda x: x)(h @ weight))
        return (h * h).mean()

    return loss


def sine(fw, factor=1.0):
    return fw.with_slope(fw.xp.sin, lambda x: factor * fw.xp.cos(x))


def paths(arrays):
    """The positions of these arrays in the list of weights."""
    return [int(array.path.strip("[]")) for array in arrays]


def doubled(fw):
    """The identity, with a backward rule that is wrong by a factor of two."""
    return fw.with_backward(lambda x: x * 1, lambda grad, x: 2 * grad)


def runs_of(capsys, fn, *args):
    """The report, and the runs of `fn`. A print counts them, since a check restores a counter."""

    def counted(*args):
        print(end=".")
        return fn(*args)

    return check(counted, *args), len(capsys.readouterr().out)


def assert_ok_unless_lost(report):
    """Only a derivative that the dtype loses may be left unchecked, and then it must be."""
    assert report.verdict in ("ok", "undecided"), str(report)
    assert all("exact one" in item.reason for item in report.unchecked), str(report)
    assert (report.resolution or 0) < 1


def randn(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)
