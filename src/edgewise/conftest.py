"""Lets ``pytest --doctest-modules --pyargs edgewise`` run with only one framework installed."""

from importlib.util import find_spec

collect_ignore = [f"recipes/{name}.py" for name in ("jax", "torch") if find_spec(name) is None]
