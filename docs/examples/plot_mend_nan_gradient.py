"""
Mend a NaN gradient (JAX)
=========================

Lay out points so that their distances match a table. The loss is finite, and its gradient is NaN
for every point: each is at distance zero from itself, where a square root is infinitely steep.

The guide to :doc:`hunting a NaN </guides/hunt-a-nan>` explains why a mask does not help.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt

import edgewise as ew

COUNT = 16
is_pair = ~jnp.eye(COUNT, dtype=bool)


def distances(points):
    squares = jnp.sum((points[:, None] - points) ** 2, axis=-1)
    return jnp.where(is_pair, jnp.sqrt(squares), 0.0)


angles = jnp.linspace(0, 2 * jnp.pi, COUNT, endpoint=False)
wanted = distances(jnp.stack([jnp.cos(angles), jnp.sin(angles)], axis=1))


def stress(points, distances):
    return jnp.mean((distances(points) - wanted) ** 2)


start = jax.random.normal(jax.random.key(0), (COUNT, 2)) / 3
report = ew.find_nonfinite(stress, start, distances, grad=True)
print(report)

ew.claim(
    "The value is finite. The whole gradient is NaN, from the root of element [0, 0].",
    ew.find_nonfinite(stress, start, distances).ok
    and jnp.isnan(jax.grad(stress)(start, distances)).all()
    and (report.origin.phase, report.origin.index) == ("backward", (0, 0)),
)

# %%
# Keep the zeros away from the root. The values are the same, and ``check_grad`` confirms that the
# gradient is right as well as finite.


def safe_distances(points):
    squares = jnp.sum((points[:, None] - points) ** 2, axis=-1)
    return jnp.where(is_pair, jnp.sqrt(jnp.where(is_pair, squares, 1.0)), 0.0)


ew.claim(
    "The distances have not changed, and their gradient is right.",
    (safe_distances(start) == distances(start)).all()
    and ew.check_grad(stress, start, safe_distances).verdict == "ok",
)


def descend(points, _):
    return points - jax.grad(stress)(points, safe_distances), points


end, path = jax.lax.scan(descend, start, length=300)

# sphinx_gallery_alt_text = "Sixteen points move from a small cloud out to a circle."
figure, axes = plt.subplots(figsize=(5, 4), layout="constrained")
axes.plot(path[..., 0], path[..., 1], color="lightgray")
axes.plot(*start.T, ".", label="start")
axes.plot(*end.T, "o", label="end")
axes.set(aspect="equal", title="With a finite gradient, they find the circle")
axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
plt.show()

ew.claim("The points reach the wanted distances.", stress(end, safe_distances) < 1e-4)
