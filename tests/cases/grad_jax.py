"""JAX programs whose derivatives are known to be right, wrong, or a valid choice at a kink."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.cases.casebook import case


@case("jax", "wrong", source="jax-ml/jax#3213", culprit=1, kind="sign")
def decay_rate_sign_flipped():
    """The rate's term in the tangent rule has lost its minus sign."""

    @jax.custom_jvp
    def decay(amount, rate):
        return amount * jnp.exp(-rate)

    @decay.defjvp
    def rule(primals, tangents):
        (amount, rate), (d_amount, d_rate) = primals, tangents
        y = decay(amount, rate)
        return y, d_amount * jnp.exp(-rate) + y * d_rate

    rng = np.random.default_rng(1)
    return decay, tuple(jnp.asarray(rng.uniform(0.5, 1.5, 5), jnp.float32) for _ in range(2))


@case("jax", "wrong", culprit=0, kind="swapped")
def dict_cotangents_swapped():
    """The cotangents of two equally shaped entries of the parameter dict are filed under each
    other's key."""

    @jax.custom_vjp
    def affine(params, x):
        return params["scale"] * x + params["shift"]

    def backward(saved, g):
        params, x = saved
        return {"scale": g.sum(0), "shift": (g * x).sum(0)}, g * params["scale"]

    affine.defvjp(lambda params, x: (affine(params, x), (params, x)), backward)
    rng = np.random.default_rng(3)
    scale, shift, x = (jnp.asarray(rng.normal(size=shape), jnp.float32) for shape in [3, 3, (4, 3)])
    return affine, ({"scale": scale, "shift": shift}, x)


@case("jax", "wrong", source="apache/mxnet#9172", culprit=0, kind="duplicates")
def take_sets_instead_of_adding():
    """The backward scatters with set, so a repeated index keeps one contribution."""

    @jax.custom_vjp
    def take(values, ids):
        return values[ids]

    def backward(saved, g):
        values, ids = saved
        return jnp.zeros_like(values).at[ids].set(g), None

    take.defvjp(lambda values, ids: (take(values, ids), (values, ids)), backward)
    values = jnp.asarray(np.random.default_rng(5).normal(size=7), jnp.float32)
    return take, (values, jnp.array([6, 2, 0, 2, 3], jnp.int32))


@case("jax", "wrong", source="yhtang/FunFact#130", culprit=0, kind="conjugate")
def complex_exp_extra_conjugate():
    """The backward conjugates the derivative, which JAX's convention does not."""

    @jax.custom_vjp
    def exp(z):
        return jnp.exp(z)

    exp.defvjp(lambda z: (exp(z), jnp.exp(z)), lambda y, g: (g * y.conj(),))
    rng = np.random.default_rng(6)
    return exp, (jnp.asarray(rng.normal(size=4) + 1j * rng.normal(size=4), jnp.complex64),)


@case("jax", "wrong", culprit=0, kind="one-element")
def blocked_backward_drops_remainder():
    """The backward covers whole blocks of 101 only, which leaves the last of 10,000 entries at
    zero."""

    @jax.custom_vjp
    def squash(x):
        return jnp.tanh(x)

    def backward(y, g):
        covered = y.size // 101 * 101
        return (jnp.where(jnp.arange(y.size) < covered, g * (1 - y * y), 0),)

    squash.defvjp(lambda x: (squash(x), jnp.tanh(x)), backward)
    return squash, (jnp.asarray(np.random.default_rng(8).uniform(-1, 1, 10_000), jnp.float32),)


@case("jax", "wrong", source="jax-ml/jax#40627", culprit=0, order=2, x64=True, kind="special-point")
def sinc_flat_at_zero():
    """The guard at zero gives the right value and slope but a second derivative of 0, not -1/3."""

    def sinc(x):
        safe = jnp.where(x == 0, 1, x)
        return jnp.where(x == 0, 1, jnp.sin(safe) / safe)

    return sinc, (jnp.array([-1.5, -0.5, 0.0, 0.5, 1.5], jnp.float64),)


@case("jax", "wrong", culprit=0, mode="forward", x64=True, kind="jvp")
def running_sum_tangent_reversed():
    """The transposed rule is right; the forward rule accumulates from the wrong end."""

    @jax.custom_jvp
    def running(x):
        return jnp.cumsum(x)

    def from_the_end(_, t):
        return jnp.cumsum(t[::-1])[::-1]

    running.defjvps(
        lambda t, y, x: jax.custom_derivatives.linear_call(from_the_end, from_the_end, (), t)
    )
    return running, (jnp.asarray(np.random.default_rng(11).normal(size=6), jnp.float64),)


@case("jax", "wrong", culprit=0, kind="one-percent")
def log2_constant_mistyped():
    """The rule has 1.4272 where 1/ln 2 is 1.4427, so the slope is 1% too small."""

    @jax.custom_jvp
    def bits(x):
        return jnp.log2(x)

    bits.defjvps(lambda t, y, x: 1.4272 * t / x)
    return bits, (jnp.asarray(np.random.default_rng(12).uniform(0.5, 2, 32), jnp.float32),)


@case("jax", "wrong", culprit=1, x64=True, kind="small-beside-large")
def regularizer_gradient_halved():
    """The fit's gradient is right and of order 1e3; the weights' is halved and of order 1e-4."""

    @jax.custom_vjp
    def objective(residual, weights):
        return 500 * jnp.sum(residual**2) + 1e-4 * jnp.sum(weights**2)

    objective.defvjp(
        lambda residual, weights: (objective(residual, weights), (residual, weights)),
        lambda saved, g: (g * 1000 * saved[0], g * 1e-4 * saved[1]),
    )
    rng = np.random.default_rng(14)
    return objective, tuple(jnp.asarray(rng.normal(size=5), jnp.float64) for _ in range(2))


@case("jax", "wrong", source="pytorch/pytorch#185831", culprit=(0, 1), kind="bad-subgradient")
def maximum_tie_feeds_neither_side():
    """At a tie both arguments get 0, though raising both together raises the maximum at slope 1."""

    @jax.custom_jvp
    def larger(a, b):
        return jnp.maximum(a, b)

    larger.defjvps(lambda t, y, a, b: t * (a > b), lambda t, y, a, b: t * (b > a))
    return larger, (
        jnp.array([0.5, 1.0, -2.0], jnp.float32),
        jnp.array([1.5, 1.0, -3.0], jnp.float32),
    )


@case("jax", "wrong", source="jax-ml/jax#2107", culprit=0, kind="special-point")
def stable_softplus_at_zero():
    """Softplus is smooth with slope 1/2 at zero, but the corners of its two pieces do not add up
    to that."""

    def softplus(x):
        return jnp.where(x > 0, x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x)))

    return softplus, (jnp.array([-2.0, -0.5, 0.0, 0.5, 2.0], jnp.float32),)


@case("jax", "wrong", source="Dao-AILab/quack#53", culprit=(0, 1), x64=True, kind="outputs")
def fused_add_merges_cotangents_early():
    """The cotangent of the second output is sent through the activation that only the first one
    passed."""

    @jax.custom_vjp
    def fused(x, skip):
        return jnp.tanh(x + skip), x + skip

    def backward(y, cotangents):
        g = (cotangents[0] + cotangents[1]) * (1 - y * y)
        return g, g

    fused.defvjp(lambda x, skip: (fused(x, skip), jnp.tanh(x + skip)), backward)
    rng = np.random.default_rng(18)
    return fused, tuple(jnp.asarray(rng.normal(size=5), jnp.float64) for _ in range(2))


@case("jax", "ok", source="jax-ml/jax#641", kind="pytree")
def mlp_loss_over_nested_parameters():
    """Native derivatives of a float32 network's loss are right, with the layers in a list of
    dicts."""

    def loss(layers, x, target):
        for layer in layers[:-1]:
            x = jnp.tanh(x @ layer["w"] + layer["b"])
        return jnp.sum((x @ layers[-1]["w"] + layers[-1]["b"] - target) ** 2)

    rng = np.random.default_rng(19)

    def draw(*shape):
        return jnp.asarray(0.5 * rng.normal(size=shape), jnp.float32)

    layers = [{"w": draw(n, m), "b": draw(m)} for n, m in [(4, 8), (8, 8), (8, 2)]]
    return loss, (layers, draw(5, 4), draw(5, 2))


@case("jax", "ok", source="jax-ml/jax#39821", kind="bfloat16")
def gated_unit_bfloat16():
    """Native derivatives of a gated unit are right to bfloat16 rounding."""
    rng = np.random.default_rng(21)
    args = tuple(jnp.asarray(rng.normal(size=8), jnp.bfloat16) for _ in range(2))
    return (lambda value, gate: value * jax.nn.sigmoid(gate)), args


@case("jax", "ok", kind="large-scale")
def gas_density_in_si_units():
    """The gradient is right with pressures near 1e5 beside temperatures near 300."""
    rng = np.random.default_rng(23)
    pressure = jnp.asarray(rng.uniform(9e4, 1.1e5, 6), jnp.float32)
    temperature = jnp.asarray(rng.uniform(250, 320, 6), jnp.float32)
    return (lambda p, t: p / (287.0 * t)), (pressure, temperature)


@case("jax", "ok", x64=True, kind="tiny-scale")
def pair_potential_in_metres():
    """The gradient of a pair potential is right at separations of order 1e-10."""
    r = jnp.asarray(np.random.default_rng(24).uniform(3.2e-10, 6e-10, 6), jnp.float64)
    return (lambda r: (3.4e-10 / r) ** 12 - (3.4e-10 / r) ** 6), (r,)


@case("jax", "ok", kind="high-frequency")
def fourier_features_ten_octaves():
    """The gradient of sines and cosines at frequencies up to 512 pi is right."""

    def encode(x):
        phase = x[:, None] * (math.pi * 2 ** jnp.arange(10)).astype(x.dtype)
        return jnp.sin(phase), jnp.cos(phase)

    return encode, (jnp.asarray(np.random.default_rng(26).uniform(-1, 1, 4), jnp.float32),)


@case("jax", "ok", source="pyro-ppl/numpyro#1876", kind="integers")
def label_loss_with_predictions():
    """Native derivatives are right, with integer labels going in and integer predictions coming
    out."""

    def fn(logits, labels):
        picked = jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], -1)
        return -picked.mean(), logits.argmax(-1)

    logits = jnp.asarray(np.random.default_rng(28).normal(size=(4, 5)), jnp.float32)
    return fn, (logits, jnp.array([1, 4, 4, 0], jnp.int32))


@case("jax", "ok", kind="complex")
def power_spectrum_complex64():
    """The native derivative of a real power spectrum of a complex signal is right."""

    def power(z):
        spectrum = jnp.fft.fft(z)
        return spectrum.real**2 + spectrum.imag**2

    rng = np.random.default_rng(29)
    return power, (jnp.asarray(rng.normal(size=8) + 1j * rng.normal(size=8), jnp.complex64),)


@case("jax", "ok", mode="forward", x64=True, kind="jvp")
def newton_root_in_while_loop():
    """The forward derivative through a converged while loop is right; reverse mode is not
    available."""

    def root(a):
        def unfinished(x):
            return jnp.max(jnp.abs(x * x / a - 1)) > 1e-14

        return jax.lax.while_loop(unfinished, lambda x: (x + a / x) / 2, a + 1)

    return root, (jnp.asarray(np.random.default_rng(31).uniform(1, 9, 4), jnp.float64),)


@case("jax", "ok", source="pasteurlabs/tesseract-core#740", x64=True, kind="solver-noise")
def bisection_with_implicit_rule():
    """The implicit rule is right for the cube root, which the bisection resolves only to about
    1e-8."""

    @jax.custom_jvp
    def cube_root(a):
        def halve(_, bounds):
            low, high = bounds
            mid = (low + high) / 2
            return jnp.where(mid**3 < a, mid, low), jnp.where(mid**3 < a, high, mid)

        return jax.lax.fori_loop(0, 28, halve, (jnp.zeros_like(a), jnp.full_like(a, 3)))[0]

    cube_root.defjvps(lambda t, y, a: t / (3 * y * y))
    return cube_root, (jnp.asarray(np.random.default_rng(32).uniform(1, 8, 4), jnp.float64),)


@case("jax", "wrong", culprit=0, x64=True, kind="bad-subgradient")
def hard_sigmoid_corner_unscaled():
    """Exactly on a corner the rule gives slope 1/2, outside the one-sided range of 0 to 1/6."""

    @jax.custom_jvp
    def gate(x):
        return jnp.clip(x / 6 + 0.5, 0, 1)

    gate.defjvps(
        lambda t, y, x: t * jnp.where(jnp.abs(x) == 3, 0.5, jnp.where(jnp.abs(x) < 3, 1 / 6, 0))
    )
    return gate, (jnp.array([-4.0, -1.0, 0.5, 3.0, 5.0], jnp.float64),)


@case("jax", "kink", source="jax-ml/jax#37821", kind="abs")
def l1_penalty_on_sparse_weights():
    """Some weights are exactly zero, where any slope from -1 to 1 is a valid subgradient."""
    return (lambda w: jnp.sum(jnp.abs(w))), (
        jnp.array([0.0, 0.8, 0.0, -0.3, 0.0, 1.1], jnp.float32),
    )


@case("jax", "kink", source="dfm/tinygp#121", kind="norm")
def distance_between_coincident_points():
    """One pair of points coincides, and the guarded distance gives it the valid subgradient 0."""

    def distance(a, b):
        squared = jnp.sum((a - b) ** 2, -1)
        return jnp.where(squared > 0, jnp.sqrt(jnp.where(squared > 0, squared, 1)), 0)

    a = jnp.array([[0.5, 1.0], [2.0, -1.0], [0.3, 0.3]], jnp.float32)
    b = jnp.array([[1.5, 0.2], [2.0, -1.0], [-0.6, 0.9]], jnp.float32)
    return distance, (a, b)


@case("jax", "ok", kind="random")
def noise_from_a_typed_key():
    """With x64 on, the same key draws other numbers."""

    def fn(x, key):
        return jnp.tanh(x + jax.random.normal(key, x.shape))

    return fn, (jnp.linspace(-2, 2, 12), jax.random.key(3))
