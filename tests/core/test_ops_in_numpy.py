"""A primitive that runs in NumPy gives what JAX gives, bit for bit."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive

from edgewise._backends.jax import numpy_rules, on_host, ops

FLOATS = ["float32", "float64"]
INTEGERS = ["int32", "int64", "uint8", "uint32"]
SHAPE = (12, 67)

UNARY = {
    "abs": lax.abs,
    "neg": lax.neg,
    "sqrt": lax.sqrt,
    "square": lax.square,
    "is_finite": lax.is_finite,
    "integer_pow": lambda x: lax.integer_pow(x, 2),
    "integer_pow of 1": lambda x: lax.integer_pow_p.bind(x, y=1),
}
BINARY = {
    name: getattr(lax, name)
    for name in ("add", "sub", "mul", "div", "eq", "ne", "lt", "le", "gt", "ge")
}
BINARY["add_any"] = jax.extend.core.primitives.add_jaxvals_p.bind
LOGICAL = {"and": lax.bitwise_and, "or": lax.bitwise_or, "not": lambda x, _: lax.bitwise_not(x)}
MOVES = {
    "broadcast_in_dim": lambda x: lax.broadcast_in_dim(x, (2, 12, 3, 67), (1, 3)),
    "concatenate": lambda x: lax.concatenate([x, x], 1),
    "reshape": lambda x: lax.reshape(x, (3, 67, 4)),
    "select_n": lambda x: lax.select_n(np.indices(SHAPE).sum(0) % 3 == 0, x, x[::-1]),
    "slice": lambda x: lax.slice(x, (1, 2), (11, 60), (2, 3)),
    "squeeze": lambda x: lax.squeeze(x[None], (0,)),
    "transpose": lambda x: lax.transpose(x, (1, 0)),
}


@pytest.fixture(autouse=True)
def on_a_cpu_with_x64():
    if jax.default_backend() != "cpu":
        pytest.skip("an accelerator runs every op itself")
    with jax.enable_x64(True):
        yield


def ordinary(dtype, shape=SHAPE, seed=0):
    """With zeros of both signs, infinities and NaNs, but nothing that an op makes subnormal."""
    random = np.random.default_rng(seed)
    if dtype == "bool":
        return random.random(shape) < 0.5
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    values = random.normal(size=shape) * 10.0 ** random.integers(-8, 8, shape)
    special = random.choice([0.0, -0.0, 1.0, np.inf, -np.inf, np.nan], shape)
    return np.where(random.random(shape) < 0.2, special, values).astype(dtype)


def extremes(dtype):
    limits = np.finfo(dtype)
    sqrt_tiny = np.sqrt(limits.tiny)
    sizes = [0, limits.smallest_subnormal, limits.tiny / 2, limits.tiny, 1.5 * limits.tiny]
    sizes += [sqrt_tiny / 2, sqrt_tiny, 1 - limits.epsneg, 1, limits.max]
    return [np.full(2, sign * size, dtype) for size in sizes for sign in (1, -1)]


def facts(array):
    # Neither library promises which NaN comes out.
    values = np.array(array)
    if values.dtype.kind == "f":
        values[np.isnan(values)] = np.nan
    return jax.typeof(array), array.sharding, array.committed, values.tobytes()


def ran_in_numpy(function, *operands):
    """Whether the last primitive of `function` ran in NumPy. Asserts that it agrees with JAX."""
    on_host._uses.cache_clear()
    jaxpr = jax.make_jaxpr(function)(*operands)
    last = jaxpr.eqns[-1]
    values = operands[: len(last.invars)]
    if last.invars != jaxpr.jaxpr.invars[: len(last.invars)]:
        before = jaxpr.jaxpr.replace(eqns=jaxpr.eqns[:-1], outvars=last.invars)
        values = jax.core.eval_jaxpr(before, jaxpr.consts, *operands)
    (result,) = ops.bind(last.primitive, last.params, *values)
    assert facts(result) == facts(last.primitive.bind(*values, **last.params)), values
    return on_host.result_of(last.primitive, last.params, values) is not None


def test_every_rule_is_tested():
    tested = {*UNARY, *BINARY, *LOGICAL, *MOVES, "convert_element_type"}
    assert {*numpy_rules.MOVES, *numpy_rules.ARITHMETIC} <= tested


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", UNARY)
def test_a_function_of_one_float(name, dtype):
    assert ran_in_numpy(UNARY[name], jnp.asarray(ordinary(dtype)))
    for x in extremes(dtype):
        ran_in_numpy(UNARY[name], x)


@pytest.mark.sweep("dtype")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_floats(name, dtype):
    assert ran_in_numpy(BINARY[name], ordinary(dtype), ordinary(dtype, seed=1))
    for x, y in product(extremes(dtype), repeat=2):
        ran_in_numpy(BINARY[name], x, y)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "shapes",
    [
        (SHAPE, ()),
        ((), SHAPE),
        ((), ()),
        (SHAPE, (12, 1)),
        (SHAPE, (1, 67)),
        ((12, 1), (1, 67)),
        ((12, 1), SHAPE),
        ((12, 1), (1, 1)),
        ((3, 1, 67), (1, 1, 67)),
    ],
    ids=str,
)
def test_a_division_that_broadcasts(shapes, dtype):
    for seed in range(20):
        assert ran_in_numpy(
            lax.div, ordinary(dtype, shapes[0], seed), ordinary(dtype, shapes[1], seed + 20)
        )


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_division_by_an_extreme_scalar(dtype):
    for x, y in product(extremes(dtype), repeat=2):
        ran_in_numpy(lax.div, x, y[0])
        ran_in_numpy(lax.div, x[:1], y[0])


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
def test_integers_wrap_around(dtype):
    x, y = ordinary(dtype), ordinary(dtype, seed=1)
    for name in ("add", "sub", "mul", "lt"):
        assert ran_in_numpy(BINARY[name], x, y)
    for name in ("neg", "square", "integer_pow"):
        assert ran_in_numpy(UNARY[name], x)
    assert not ran_in_numpy(lax.div, x, y)


@pytest.mark.parametrize("dtype", ["bool", "int32"])
@pytest.mark.parametrize("name", LOGICAL)
def test_logic(name, dtype):
    assert ran_in_numpy(LOGICAL[name], ordinary(dtype), ordinary(dtype, seed=1))


@pytest.mark.parametrize("old", [*FLOATS, *INTEGERS, "bool"])
def test_a_cast(old):
    for new in sorted({*FLOATS, *INTEGERS, "bool"} - {old}):

        def cast(x, new=new):
            params = {"new_dtype": np.dtype(new), "weak_type": False, "sharding": None}
            return lax.convert_element_type_p.bind(x, **params)

        is_clamped = old in FLOATS and new in INTEGERS
        assert ran_in_numpy(cast, ordinary(old)) != is_clamped
        for x in extremes("float32") + extremes(old) if old in FLOATS else ():
            ran_in_numpy(cast, x.astype(old))


@pytest.mark.parametrize("name", MOVES)
def test_a_move_keeps_subnormal_numbers(name):
    x = ordinary("float32")
    x[::2] = 1e-40
    assert ran_in_numpy(MOVES[name], x)


def test_a_subnormal_number_is_seen_after_a_move():
    (moved,) = ops.bind(lax.transpose_p, {"permutation": (1, 0)}, np.full((2, 2), 1e-40, "f4"))
    assert not ran_in_numpy(lax.mul, moved, np.float32(1e30))


@pytest.mark.parametrize("has_x64", [False, True])
def test_weak_types_and_placement_are_kept(has_x64):
    with jax.enable_x64(has_x64):
        committed = jax.device_put(jnp.ones(3), jax.devices()[0])
        assert ran_in_numpy(lax.add, jnp.asarray(0.1), 0.2)
        assert ran_in_numpy(lax.add, committed, 0.2)
        assert ran_in_numpy(lax.add, np.full(3, 0.1), np.float64(0.2))


def test_the_result_shares_no_memory_with_an_operand():
    x = np.ones((16, 16), "float32")
    (moved,) = ops.bind(lax.transpose_p, {"permutation": (0, 1)}, x)
    x[:] = 0
    assert moved.all()


def test_what_is_left_to_jax():
    x = ordinary("float32")
    assert not ran_in_numpy(lambda x: lax.reshape(x, (67, 12), (1, 0)), x)
    assert not ran_in_numpy(lax.neg, jnp.asarray(x, "bfloat16"))
    assert not ran_in_numpy(lax.neg, np.ones(on_host.MOST_ELEMENTS + 1))
    assert not ran_in_numpy(lax.neg, np.ones(0))
    with jax.default_device(jax.devices()[-1]):
        assert not ran_in_numpy(lax.neg, x)


def test_an_op_in_a_long_loop_is_handed_to_jax():
    x = np.ones((5, 7, 9), "float32")
    results = [on_host.result_of(lax.neg_p, {}, [x]) for _ in range(on_host.MOST_USES + 1)]
    assert results[0] is not None
    assert results[-1] is None


def test_jax_still_raises():
    with pytest.raises(TypeError, match="incompatible shapes"):
        ops.bind(lax.add_p, {}, np.ones(2), np.ones(3))
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        ops.bind(lax.sub_p, {}, np.full(2, np.inf), np.full(2, np.inf))


def test_an_op_on_constants_is_still_traced():
    jaxpr = jax.make_jaxpr(lambda: ops.bind(lax.neg_p, {}, np.ones(2)))()
    assert [equation.primitive for equation in jaxpr.eqns] == [lax.neg_p]


def test_a_primitive_of_the_users_may_have_any_name():
    own = Primitive("neg")
    own.def_impl(lambda x: x + 1)
    own.def_abstract_eval(lambda x: x)
    assert ops.bind(own, {}, jnp.ones(()))[0] == 2
