"""Lets ``pytest --doctest-modules --pyargs edgewise`` run with only one framework installed."""

from importlib.util import find_spec

_NEEDED_BY = {
    "jax": [
        "_backends/jax",
        "recipes/jax.py",
        "_checks/nonfinite/find.py",
        "_checks/perturbation/find.py",
        "_checks/promotions/find.py",
        "_checks/promotions/in_jax.py",
    ],
    "torch": [
        "_backends/torch",
        "recipes/torch.py",
        "_checks/grad/check.py",
        "_checks/promotions/in_torch.py",
    ],
}
collect_ignore = [
    path for name, paths in _NEEDED_BY.items() if not find_spec(name) for path in paths
]
