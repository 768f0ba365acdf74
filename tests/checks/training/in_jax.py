"""JAX training programs with known answers. `programs.py` describes their form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.checks.training.programs import Programs

PROGRAMS = Programs()
bug, healthy = PROGRAMS.bug, PROGRAMS.healthy
STEPS, BATCH = 6, 8


def start(dtype=jnp.float32, **shapes):
    shapes = shapes or {"hidden": (BATCH, BATCH), "out": (BATCH, 3)}
    return {name: jnp.asarray(0.5 * np.random.randn(*x), dtype) for name, x in shapes.items()}


def batch():
    """The inputs have the same shape as a weight, so shape alone cannot tell them apart."""
    return np.random.randn(BATCH, BATCH).astype("float32"), np.random.randint(3, size=BATCH)


def predict(params, x, key=None):
    hidden = jnp.tanh(x @ params["hidden"])
    if key is not None:
        hidden = hidden * jax.random.bernoulli(key, 0.8, hidden.shape) / 0.8  # here
    return hidden @ params["out"]


def classify(params, x, y, key=None):
    return optax.softmax_cross_entropy_with_integer_labels(predict(params, x, key), y).mean()


def descend(params, gradients, rate=0.1):
    return jax.tree.map(lambda p, g: p - rate * g, params, gradients)


def fit(loss=classify, params=None, data=batch, compile=jax.jit, steps=STEPS):
    step = compile(lambda params, *data: descend(params, jax.grad(loss)(params, *data)))
    params = params or start()
    for _ in range(steps):
        params = step(params, *data())
    return params


def stepper(loss, optimizer, params):
    """A newly jitted step that keeps the optimizer's state."""
    state = optimizer.init(params)

    @jax.jit
    def update(params, state, *data):
        updates, state = optimizer.update(jax.grad(loss)(params, *data), state)
        return optax.apply_updates(params, updates), state

    def step(params, *data):
        nonlocal state
        params, state = update(params, state, *data)
        return params

    return step


def eagerly(function):
    return function


@bug("frozen weights")
def update_outside_of_jit_that_is_dropped(is_buggy):
    params, gradient = start(), jax.jit(jax.grad(classify))
    for _ in range(STEPS):
        new = descend(params, gradient(params, *batch()))  # here
        params = params if is_buggy else new
    return params


@bug("frozen weights")
def scale_in_bfloat16(is_buggy):
    def loss(params, x, y):
        return 0.01 * classify(params, x * params["scale"], y)

    params = start() | {"scale": jnp.ones(BATCH, jnp.bfloat16 if is_buggy else jnp.float32)}
    return fit(loss, params)  # here


@bug("clipping")
def clipped_gradients_that_are_not_used(is_buggy):
    @jax.jit
    def step(params, x, y):
        gradients = jax.grad(classify)(params, x, y)
        clipped, _ = optax.clip_by_global_norm(0.1).update(gradients, None)  # here
        return descend(params, gradients if is_buggy else clipped)

    params = start()
    for _ in range(STEPS):
        params = step(params, *batch())
    return params


@bug("wrong loss input")
def sigmoid_before_logits_without_jit(is_buggy):
    def loss(params, x, y):
        scores = predict(params, x)[:, 0]
        scores = jax.nn.sigmoid(scores) if is_buggy else scores  # here
        return optax.sigmoid_binary_cross_entropy(scores, y > 0).mean()

    return fit(loss, compile=eagerly)


@bug("broadcast")
def column_minus_row_with_donation(is_buggy):
    def loss(params, x, y):
        scores = predict(params, x)[:, :1]
        return jnp.square((scores if is_buggy else scores[:, 0]) - y).mean()  # here

    return fit(loss, compile=partial(jax.jit, donate_argnums=0))


@bug("mixed examples")
def softmax_over_the_batch_within_a_scan(is_buggy):
    def loss(params, x, y):
        scores = jax.nn.log_softmax(predict(params, x), 0 if is_buggy else 1)  # here
        return -(scores * jax.nn.one_hot(y, 3)).mean()

    def accumulated(step):
        def body(params, data):
            return step(params, *data), None

        return jax.jit(lambda params, *data: jax.lax.scan(body, params, data)[0])

    return fit(
        loss, data=lambda: map(np.stack, zip(batch(), batch(), strict=True)), compile=accumulated
    )


@bug("leaked target")
def mean_over_all_positions(is_buggy):
    def loss(params, ids):
        x = params["embed"][ids[:, :-1]]
        seen = np.ones((9, 9), "float32") if is_buggy else np.tri(9, dtype="float32")
        x = x + jnp.einsum("ts,bsd->btd", seen / 9, x)  # here
        return optax.softmax_cross_entropy(x @ params["out"], jax.nn.one_hot(ids[:, 1:], 20)).mean()

    params = start(embed=(20, 6), out=(6, 20))
    return fit(loss, params, lambda: [np.random.randint(20, size=(4, 10))])


@bug("repeated randomness")
def key_that_is_closed_over(is_buggy):
    fixed, keys = jax.random.PRNGKey(0), iter(jax.random.split(jax.random.PRNGKey(1), STEPS))

    def loss(params, x, y, key):
        return classify(params, x, y, fixed if is_buggy else key)

    return fit(loss, data=lambda: (*batch(), next(keys)))


@bug("wrong mode")
def dropout_in_an_evaluation_after_the_close_look(is_buggy):
    keys = iter(jax.random.split(jax.random.key(1), 12))
    params = fit(data=lambda: (*batch(), next(keys)), steps=12)
    x, y = batch()
    accuracy = jax.jit(lambda params, key: (predict(params, x, key).argmax(1) == y).mean())
    return params, accuracy(params, jax.random.key(2) if is_buggy else None)


@bug("nonfinite")
def logarithm_of_a_negative_score_under_jit(is_buggy):
    def loss(params, x, y):
        logarithms = jnp.log(predict(params, x) + (0 if is_buggy else 100))  # here
        return jnp.square(logarithms).mean()

    return fit(loss)


@bug("frozen weights")
def loss_that_reads_the_weights_from_outside(is_buggy):
    outside = start()

    def loss(params, x, y):
        return classify(outside if is_buggy else params, x, y)

    return fit(loss, outside)  # here


@bug("repeated randomness")
def noise_from_a_key_that_is_never_split(is_buggy):
    keys = iter(jax.random.split(jax.random.key(1), STEPS))

    def data():
        key = jax.random.key(0) if is_buggy else next(keys)
        noise = jax.random.normal(key, (BATCH, BATCH))  # here
        return noise + batch()[0], batch()[1]

    return fit(data=data)


@bug("repeated randomness")
def one_key_for_a_whole_scanned_epoch(is_buggy):
    @jax.jit
    def epoch(params, key, x, y):
        def body(params, number):
            own = key if is_buggy else jax.random.fold_in(key, number)
            return descend(params, jax.grad(classify)(params, x, y, own)), None

        return jax.lax.scan(body, params, jnp.arange(5))[0]

    params = start()
    for number in range(STEPS):
        params = epoch(params, jax.random.key(number), *batch())
    return params


@bug("nonfinite")
def nan_in_a_batch_long_after_the_close_look(is_buggy):
    factors = iter([1.0] * 10 + [np.nan if is_buggy else 1.0] * 3)
    params = fit(data=lambda: (batch()[0] * next(factors), batch()[1]), steps=13)  # here
    return params, str(float(classify(params, *batch())))


@healthy
def models_side_by_side_that_share_each_key():
    step = jax.jit(lambda params, *data: descend(params, jax.grad(classify)(params, *data)))
    models = [start() for _ in range(5)]
    for number in range(3):
        models = [step(params, *batch(), jax.random.key(number)) for params in models]
    return models


@healthy
def fixed_random_features_after_a_warm_up_of_the_compiler():
    def loss(params, x, y):
        return classify(
            params, jnp.sin(x @ jax.random.normal(jax.random.key(0), (BATCH, BATCH))), y
        )

    step = jax.jit(lambda params, *data: descend(params, jax.grad(loss)(params, *data)))
    params = start()
    for _ in range(5):
        step(params, *batch())
    for _ in range(STEPS):
        params = step(params, *batch())
    return params


@healthy
def accumulation_by_hand_and_by_optax():
    params, gradient = start(), jax.jit(jax.grad(classify))
    optimizer = optax.MultiSteps(optax.adamw(0.01), 3)
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(STEPS):
        total = jax.tree.map(jnp.add, *(gradient(params, *batch()) for _ in range(2)))
        updates, state = update(total, state, params)
        params = optax.apply_updates(params, updates)
    return params


@healthy
def mixup_statistics_and_a_contrastive_loss():
    def loss(params, x, y):
        hidden = (0.7 * x + 0.3 * x[::-1]) @ params["hidden"]
        z = (hidden - hidden.mean(0)) / (hidden.std(0) + 1) @ params["out"]
        pairs = jnp.square(z[:, 0, None] - z[:, 0]).mean()
        return (
            pairs
            + optax.softmax_cross_entropy_with_integer_labels(z @ z.T, jnp.arange(BATCH)).mean()
        )

    return fit(loss)


@healthy
def inner_step_of_meta_learning():
    def loss(params, x, y):
        return classify(descend(params, jax.grad(classify)(params, x, y)), x[::-1], y[::-1])

    return fit(loss)


@healthy
def recurrent_network_in_a_scan():
    def loss(params, x, y):
        def body(state, column):
            return jnp.tanh(state @ params["hidden"] + column[:, None]), None

        return classify(params, jax.lax.scan(body, jnp.zeros_like(x), x.T)[0], y)

    return fit(loss)


@bug("broadcast")
def column_that_meets_a_row_under_vmap(is_buggy):
    def of_task(params, x, y):
        column = predict(params, x)[:, :1]
        return (((column if is_buggy else column[:, 0]) - y) ** 2).mean()  # here

    def tasks():
        return np.random.randn(3, 5, BATCH).astype("float32"), np.ones((3, 5), "float32")

    return fit(lambda params, *data: jax.vmap(partial(of_task, params))(*data).mean(), data=tasks)


@healthy
def sweep_over_dropout_with_the_same_keys():
    for has_dropout in (True, True, False):
        params = start()
        step = stepper(classify if has_dropout else without_key, optax.sgd(0.1), params)
        for number in range(STEPS):
            params = step(params, *batch(), jax.random.key(number))
        jax.jit(lambda *args: classify(*args))(params, *batch())
    return params


def without_key(params, x, y, key):
    return classify(params, x, y)


@healthy
def one_update_in_many_calls():
    params = start()
    step = stepper(classify, optax.MultiSteps(optax.sgd(0.1), 40), params)
    for _ in range(45):
        params = step(params, *batch())
    return params


@healthy
def many_micro_batches_that_are_averaged_by_hand():
    params, gradient = start(), jax.jit(jax.grad(classify))
    for _ in range(2):
        gradients = [gradient(params, *batch()) for _ in range(40)]
        params = descend(params, jax.tree.map(lambda *xs: sum(xs) / 40, *gradients))
    return jax.tree.map(np.array, params)


def federated(compile):
    params = start()
    step = compile(lambda params, *data: descend(params, jax.grad(classify)(params, *data)))
    for _ in range(2):
        clients = [step(params, *batch()) for _ in range(30)]
        params = jax.tree.map(lambda *xs: sum(xs) / 30, *clients)
    return params


@healthy
def many_clients_that_start_from_the_same_weights():
    return federated(jax.jit)


@healthy
def many_clients_without_jit():
    return federated(eagerly)


@healthy
def adapted_to_each_of_many_tasks():
    params = fit()
    step = stepper(classify, optax.sgd(0.1), params)
    return [classify(step(params, *batch()), *batch()) for _ in range(30)]


@bug("repeated randomness")
def same_key_in_a_step_that_is_jitted_again_each_time(is_buggy):
    params = start()
    for number in range(STEPS):
        gradient = jax.jit(jax.grad(classify))
        key = jax.random.key(0 if is_buggy else number)
        params = descend(params, gradient(params, *batch(), key))
    return params
