"""JAX programs whose value or gradient is not finite, and look-alikes where both are."""

import jax
import jax.numpy as jnp

from tests.cases.casebook import case


@case("jax", "forward", source="google-deepmind/optax#1501")
def tree_map_arguments_swapped():
    """Swapped trees put signed gradients under a root; the NaN is born in the mapped function."""

    def fn(grads):
        def rescale(grad, energy):
            root = jnp.sqrt(energy + 1e-8)  # <- here
            return grad / root

        energies = jax.tree.map(jnp.square, grads)
        steps = jax.tree.map(rescale, energies, grads)
        return steps["bias"].sum() + steps["kernel"].sum()

    return fn, ({"bias": jnp.array([0.5, 2.0]), "kernel": jnp.array([1.0, -3.0])},)


@case("jax", "forward", source="google-deepmind/optax#1754")
def epsilon_vanishes_in_half():
    """1e-8 is zero in float16, so a zero moment is divided by zero."""

    def fn(first, second):
        root = jnp.sqrt(second)
        guarded = root + 1e-8
        step = first / guarded  # <- here
        return step.sum()

    return fn, (jnp.array([0.1, 0.0], jnp.float16), jnp.array([0.04, 0.0], jnp.float16))


@case("jax", "forward", source="google/flax#982")
def softmax_of_fully_masked_row():
    """The -inf of the mask is meant; the softmax of a row with nothing else is NaN."""

    def fn(scores, keep):
        masked = jnp.where(keep, scores, -jnp.inf)
        weights = jax.nn.softmax(masked)  # <- here
        mixed = weights @ jnp.array([1.0, 2.0])
        return mixed.sum()

    return fn, (jnp.ones((2, 2)), jnp.array([[True, False], [False, False]]))


@case("jax", "forward")
def while_loop_squares_to_infinity():
    """Repeated squaring overflows in a while loop; the result is inf, and no NaN occurs."""

    def fn(x):
        def body(state):
            count, value = state
            squared = value * value  # <- here
            return count + 1, squared + 1.0

        _, value = jax.lax.while_loop(lambda state: state[0] < 8, body, (0, x))
        return value.sum()

    return fn, (jnp.array([0.1, 10.0]),)


@case("jax", "forward", source="keras-team/keras#18795")
def negative_variance_after_masked_nan():
    """A NaN that where discards comes first; the one that counts is a variance below zero, under
    jit."""

    @jax.jit
    def fn(x, mean_square):
        logs = jnp.log(x)
        safe = jnp.where(x > 0, logs, 0.0)
        variance = mean_square - jnp.mean(x) ** 2
        inverse = jax.lax.rsqrt(variance)  # <- here
        return jnp.sum(safe * inverse)

    return fn, (jnp.array([-1.0, 3.0, 4.0]), jnp.array(3.9))


@case("jax", "forward")
def nan_in_a_lane_that_is_dropped():
    """Two lines put a NaN into one array, in different places; only the second place is read."""

    def fn(x):
        roots = jnp.sqrt(x)
        angles = jnp.arcsin(roots)  # <- here
        tail = angles[1:]
        return tail.sum()

    return fn, (jnp.array([-1.0, 0.25, 4.0]),)


@case("jax", "backward", source="jax-ml/jax#347")
def where_hides_sqrt_of_negative():
    """where drops the NaN from the value but not from the gradient."""

    def fn(x):
        roots = jnp.sqrt(x)  # <- here
        chosen = jnp.where(x > 0, roots, 0.0)
        return chosen.sum()

    return fn, (jnp.array([4.0, -1.0]),)


@case("jax", "backward", source="google-deepmind/optax#1267")
def fractional_power_at_zero_in_remat():
    """A saturated sigmoid puts zero under a power of one half, inside a checkpoint."""

    @jax.checkpoint
    def focus(logits):
        miss = 1.0 - jax.nn.sigmoid(logits)
        weight = miss**0.5  # <- here
        return weight * jax.nn.softplus(-logits)

    def fn(logits):
        losses = focus(logits)
        return losses.mean()

    return fn, (jnp.array([0.5, 40.0]),)


@case("jax", "backward")
def std_of_constant_row_in_scan():
    """The spread of a constant row is zero, and an epsilon added afterwards comes too late."""

    def fn(rows):
        def step(total, row):
            spread = jnp.std(row)  # <- here
            normal = (row - row.mean()) / (spread + 1e-3)
            return total + normal[0], None

        total, _ = jax.lax.scan(step, 0.0, rows)
        return total

    return fn, (jnp.array([[1.0, 2.0], [3.0, 3.0], [0.0, 4.0]]),)


@case("jax", "backward")
def custom_vjp_rule_divides_by_zero():
    """The hand-written rule is at fault, so the marked line is in the rule rather than the
    forward pass."""

    @jax.custom_vjp
    def magnitude(x):
        return jnp.abs(x)

    def forward(x):
        return jnp.abs(x), x

    def backward(x, cotangent):
        direction = x / jnp.abs(x)  # <- here
        return (cotangent * direction,)

    magnitude.defvjp(forward, backward)

    def fn(x):
        sizes = magnitude(x - 1.0)
        return sizes.sum()

    return fn, (jnp.array([3.0, 1.0]),)


@case("jax", "clean")
def causal_mask_of_minus_infinity():
    """Every row keeps a score, so the -inf entries become zero weights."""

    def fn(scores):
        keep = jnp.tril(jnp.ones((3, 3), bool))
        masked = jnp.where(keep, scores, -jnp.inf)
        weights = jax.nn.softmax(masked)
        return jnp.sum(weights * scores)

    return fn, (jnp.arange(9.0).reshape(3, 3),)


@case("jax", "clean", source="jax-ml/jax#5698")
def discarded_log_of_negative():
    """The log of a negative number is NaN, but its slope is finite, so where is enough."""

    def fn(x):
        logs = jnp.log(x)
        chosen = jnp.where(x > 0, logs, 0.0)
        return chosen.sum()

    return fn, (jnp.array([2.0, -1.0]),)


@case("jax", "input")
def batch_holds_a_missing_target():
    """The NaN arrives in a leaf of the second argument."""

    def fn(weights, batch):
        predicted = batch["x"] @ weights
        errors = predicted - batch["y"]
        return jnp.mean(errors**2)

    return fn, (jnp.ones(2), {"x": jnp.ones((2, 2)), "y": jnp.array([1.0, jnp.nan])})


@case("jax", "forward", grad=False)
def step_donates_its_state():
    """A jitted step with a donated state, a typed key and a static argument."""

    def step(state, key, repeats):
        noisy = state["scale"] - repeats * jax.random.uniform(key, (2,), minval=0.5)
        logs = jnp.log(noisy)  # <- here
        return {"scale": state["scale"] + logs}

    fn = jax.jit(step, donate_argnums=0, static_argnums=2)
    return fn, ({"scale": jnp.array([5.0, 0.5])}, jax.random.key(0), 2)
