"""Lets ``pytest --doctest-modules --pyargs edgewise`` run with only one framework installed."""

from importlib.util import find_spec

_NEEDED_BY = {
    "jax": [
        "_jax",
        "recipes/jax.py",
        "_nonfinite/find.py",
        "_perturbation/find.py",
        "_promotions/find.py",
    ],
    "torch": ["_torch", "recipes/torch.py", "_grad/check.py"],
}
collect_ignore = [
    path for name, paths in _NEEDED_BY.items() if not find_spec(name) for path in paths
]
