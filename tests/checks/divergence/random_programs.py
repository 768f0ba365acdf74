"""Seeded random programs, single changes to them, and an oracle that does not use edgewise."""

import copy
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
import torch

SHAPES = [(), (1,), (5,), (3, 4), (4, 4), (2, 3, 4), (2, 1, 6), (33,), (2, 2, 2, 3)]
FILLERS = [1e4, -1e4, 1e9, -1e9, 3e38, -3e38, math.inf, -math.inf]
SCALES = [1.0, 1.0, 1e-12, 1e-5, 1e6, 1e15]
# Each in two forms, which round differently.
FORMULAS = [
    (lambda xp, x: xp.tanh(x), lambda xp, x: 2 / (1 + xp.exp(-2 * x)) - 1),
    (lambda xp, x: x * x + x, lambda xp, x: x * (x + 1)),
    (
        lambda xp, x: xp.exp(x) / (xp.exp(x).sum() + 1),
        lambda xp, x: xp.exp(x - xp.log1p(xp.exp(x).sum())),
    ),
    (lambda xp, x: xp.sin(2 * x), lambda xp, x: 2 * xp.sin(x) * xp.cos(x)),
]
KINDS = ["floats", "floats", "masked", "masked", "ints", "bools", "float", "int", "bool"]
KINDS += ["tokens", "floats in a list", "text", "key", "wide range"]
EXACT_KINDS = {"ints", "bools", "int", "bool", "text", "key", "tokens"}


@dataclass
class Leaf:
    kind: str
    shape: tuple
    formula: int
    scale: float
    filler: float
    # Which elements are not masked. The first and the last never are.
    kept: np.ndarray
    # How the candidate changes it, and at which element.
    change: str = ""
    place: int = 0


@dataclass
class Program:
    leaves: list
    # Nested lists, tuples and dicts of positions among the leaves.
    structure: object
    is_stored: bool
    box: dict = field(default_factory=dict)


def random_program(rng):
    leaves = []
    for _ in range(rng.integers(1, 5)):
        shape = SHAPES[rng.integers(len(SHAPES))]
        kept = rng.random(math.prod(shape)) < rng.choice([0.1, 0.5, 0.95])
        kept[[0, -1]] = True
        facts = rng.integers(len(FORMULAS)), rng.choice(SCALES), rng.choice(FILLERS)
        leaves.append(
            Leaf(rng.choice(KINDS), shape, *(x.item() for x in facts), kept.reshape(shape))
        )
    return Program(leaves, _structure(rng, list(range(len(leaves)))), rng.random() < 0.25)


def _structure(rng, positions):
    if len(positions) == 1 and rng.random() < 0.6:
        return positions[0]
    cut = rng.integers(1, len(positions) + 1)
    parts = [_structure(rng, part) for part in (positions[:cut], positions[cut:]) if part]
    kind = rng.integers(3)
    return (
        {f"k{i}": part for i, part in enumerate(parts)} if kind == 2 else (list, tuple)[kind](parts)
    )


def with_one_change(program, rng):
    changed = copy.deepcopy(program)
    leaf = changed.leaves[rng.integers(len(changed.leaves))]
    leaf.place = int(rng.choice(np.flatnonzero(leaf.kept)))
    options = ["negated", "doubled", "zeroed", "one percent", "nan", "rolled", "reshaped"]
    if leaf.kind in EXACT_KINDS:
        options = ["next", "rolled", "reshaped"] + ["dropped"] * (leaf.kind == "tokens")
    leaf.change = rng.choice(options + ["unmasked"] * (leaf.kind == "masked"))
    return changed


def random_inputs(rng):
    size = max(map(math.prod, SHAPES))
    return rng.choice([-1, 1], size) * rng.uniform(0.2, 0.9, size)


def function_of(fw, program, form):
    def fn(x):
        values = [_value(fw, leaf, form, x) for leaf in program.leaves]
        result = _filled(program.structure, values)
        if not program.is_stored:
            return result
        program.box["last"] = result
        return x * 2

    return fn


def _filled(structure, values):
    if isinstance(structure, dict):
        return {key: _filled(part, values) for key, part in structure.items()}
    if isinstance(structure, list | tuple):
        return type(structure)(_filled(part, values) for part in structure)
    return values[structure]


def _value(fw, leaf, form, x):
    xp, size = fw.xp, math.prod(leaf.shape)
    is_there = fw.constant(np.arange(size) == leaf.place) > 0
    if leaf.kind in EXACT_KINDS:
        whole = fw.cast(x[:size] * 1000, "int32") + (2**30 if leaf.scale > 1 else 0)
        whole = _moved(fw, leaf, whole + is_there if leaf.change == "next" else whole)
        return _exact(fw, leaf, whole)
    values = FORMULAS[leaf.formula][form](xp, x[:size]) * leaf.scale
    if leaf.kind == "wide range":
        values = values * fw.constant(np.logspace(-9, 0, size))
    factors = {"negated": -1, "doubled": 2, "zeroed": 0, "one percent": 1.01, "nan": math.nan}
    values = _moved(fw, leaf, xp.where(is_there, values * factors.get(leaf.change, 1), values))
    if leaf.kind == "masked":
        kept = np.roll(leaf.kept, 1) if leaf.change == "unmasked" else leaf.kept
        return xp.where(fw.constant(kept) > 0, values, leaf.filler)
    if leaf.kind == "float":
        return values.reshape(-1)[0].item()
    return values.tolist() if leaf.kind == "floats in a list" else values


def _moved(fw, leaf, flat):
    if leaf.change == "reshaped" and len(leaf.shape) > 1:
        # A transpose where a reshape belongs, with the right shape.
        return flat.reshape(leaf.shape[-1], -1).T.reshape(leaf.shape)
    return (fw.xp.roll(flat, 1) if leaf.change == "rolled" else flat).reshape(leaf.shape)


def _exact(fw, leaf, whole):
    items = whole.reshape(-1).tolist()
    total = sum((i + 1) * item for i, item in enumerate(items))
    if leaf.kind == "key":
        return jax.random.key(total % 2**31) if fw.xp is jnp else 2**70 + total
    return {
        "ints": whole,
        "bools": whole % 2 == 0,
        "int": total,
        "bool": sum(items) % 2 == 0,
        "text": " ".join(map(str, items)),
        "tokens": items[:-1] if leaf.change == "dropped" else items,
    }[leaf.kind]


def packed(weights, layout):
    left, right, *rest = weights
    if layout in ("fused", "stacked"):
        return [
            np.concatenate([left, right], 1) if layout == "fused" else np.stack([left, right]),
            *rest,
        ]
    return [right.T, left.T, *rest] if layout == "transposed" else [right, left, *rest]


def unpacked(own, layout):
    first, *rest = own
    if layout in ("fused", "stacked"):
        half = first.shape[1] // 2
        return [*((first[:, :half], first[:, half:]) if layout == "fused" else first), *rest]
    second, *rest = rest
    return [second.T, first.T, *rest] if layout == "transposed" else [second, first, *rest]


# The oracle


def gradient(fw, fn, weights, seed):
    """For a random cotangent, as one vector."""

    def loss(weights):
        result = fn(weights)
        return (result * fw.constant(np.random.default_rng(seed).normal(size=result.shape))).sum()

    parts = jax.grad(loss)(weights) if fw.xp is jnp else torch.autograd.grad(loss(weights), weights)
    return np.concatenate([np.ravel(part.tolist()) for part in parts])


def flattened(value, path=""):
    if isinstance(value, dict):
        return {
            k: x for key, part in value.items() for k, x in flattened(part, f"{path}/{key}").items()
        }
    if isinstance(value, list | tuple):
        return flattened(dict(enumerate(value)), path)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if isinstance(value, torch.Tensor | jax.Array):
        return {path: np.array(value.tolist())}
    return {path: np.array(value if isinstance(value, float) else repr(value))}


def outputs_of(fw, program, form, x):
    result = function_of(fw, program, form)(x)
    return flattened([result, program.box.pop("last", 0)])


def plainly_differ(first, second):
    """Whether some element is off by half a percent of its own size."""
    if first.keys() != second.keys():
        return True
    return not all(
        np.allclose(a, second[path], rtol=5e-3, atol=0)
        if a.dtype.kind == "f"
        else (a == second[path]).all()
        for path, a in first.items()
    )
