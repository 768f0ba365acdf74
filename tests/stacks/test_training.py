"""`check_training` under trainers, and with JAX's module libraries."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lightning
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
import transformers
from accelerate import Accelerator
from flax import linen
from torch.utils.data import DataLoader, TensorDataset

from tests.checks.training.in_torch import classify, mlp
from tests.checks.training.programs import assert_found
from tests.core.diagnostics import needs_nnx

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("kind", ["shifted labels", "padding in loss"])
def test_the_trainer_of_transformers(tmp_path, fresh_accelerate, kind):
    def program(is_buggy):
        ids = torch.randint(1, 32, (48, 12)) * (torch.arange(12) < torch.randint(5, 13, (48, 1)))
        labels = ids if is_buggy and kind == "padding in loss" else ids.masked_fill(ids == 0, -100)
        if is_buggy and kind == "shifted labels":
            labels = F.pad(labels[:, 1:], (0, 1), value=-100)
        rows = [
            {"input_ids": x, "attention_mask": (x > 0).long(), "labels": y}
            for x, y in zip(ids, labels, strict=True)
        ]
        config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
        model = transformers.GPT2LMHeadModel(config)
        options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        options |= {"eval_strategy": "epoch", "save_strategy": "no", "num_train_epochs": 2}
        options |= {"gradient_checkpointing": True, "report_to": [], "disable_tqdm": True}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        trainer.train()  # here
        return model

    assert_found(program, {kind}, kind)


def test_lightning_with_accumulation_and_clipping():
    def program(is_buggy):
        class Classifier(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = mlp()

            def forward(self, x):
                return self.net(F.dropout(x, 0.1, self.training or is_buggy))  # here

            def training_step(self, batch):
                return F.cross_entropy(self(batch[0]), batch[1])

            validation_step = training_step

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        model = Classifier()
        loader = DataLoader(TensorDataset(torch.randn(96, 6), torch.randint(3, (96,))), 8)
        options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        options |= {"accumulate_grad_batches": 2, "gradient_clip_val": 1, "max_epochs": 2}
        lightning.Trainer(accelerator="cpu", num_sanity_val_steps=0, **options).fit(
            model, loader, loader
        )
        return model

    assert_found(program, {"wrong mode"}, "wrong mode")


def test_accelerate_with_accumulation(fresh_accelerate):
    def program(is_buggy):
        accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision="bf16", cpu=True)
        model = mlp()
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        for _ in range(12):
            with accelerator.accumulate(model):
                # It clears only in a step that will update, which is too late here.
                if is_buggy:
                    optimizer.zero_grad()  # here
                accelerator.backward(classify(model))
                optimizer.step()
                optimizer.zero_grad()
        return model

    assert_found(program, {"lost gradients"}, "lost gradients")


def tokens():
    return np.random.randint(1, 20, size=(4, 9))


@needs_nnx
def test_flax_nnx_whose_variables_stay_usable():
    from flax import nnx

    def program(is_buggy):
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Embed(20, 8, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
            nnx.Linear(8, 20, rngs=rngs),
        )
        model = nnx.Sequential(*layers)
        optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

        def loss(model, ids):
            return optax.softmax_cross_entropy_with_integer_labels(
                model(ids[:, :-1]), ids[:, 1:]
            ).mean()

        @nnx.jit
        def step(model, optimizer, ids):
            optimizer.update(model, nnx.grad(loss)(model, ids))

        for number in range(10):
            step(model, optimizer, tokens())  # here
            if number == 5:
                model.eval()
                loss(model, tokens())
                if not is_buggy:
                    model.train()
        return jax.tree.leaves(nnx.state(model, nnx.Param))

    assert_found(program, {"wrong mode"}, "wrong mode")


def test_flax_linen_with_batch_norm():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            return linen.Dense(1)(linen.BatchNorm(not train)(linen.Dense(8)(x)))  # here

    def program(is_buggy):
        def loss(params, stats, x, train=True):
            variables = {"params": params, "batch_stats": stats}
            y, new = Net().apply(variables, x, train, mutable=["batch_stats"])
            return optax.l2_loss(y, x[:, :1]).mean(), new["batch_stats"]

        @jax.jit
        def step(params, stats, x):
            gradients, stats = jax.grad(loss, has_aux=True)(params, stats, x)
            return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients), stats

        variables = Net().init(jax.random.key(0), jnp.ones((8, 4)), True)
        state = variables["params"], variables["batch_stats"]
        for _ in range(6):
            state = step(*state, np.random.randn(8, 4))
        return state, jax.jit(loss, static_argnums=3)(*state, np.random.randn(8, 4), is_buggy)

    assert_found(program, {"wrong mode"}, "wrong mode")


def test_an_embedding_of_equinox_under_vmap():
    def program(is_buggy):
        key = jax.random.key(0)
        model = eqx.nn.Sequential([eqx.nn.Embedding(20, 8, key=key), eqx.nn.Linear(8, 20, key=key)])

        def loss(model, ids):
            logits = jax.vmap(jax.vmap(model))(ids[:, :-2])
            labels = ids[:, 2:] if is_buggy else ids[:, 1:-1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()  # here

        @eqx.filter_jit
        def step(model, ids):
            return eqx.apply_updates(model, jax.tree.map(jnp.negative, jax.grad(loss)(model, ids)))

        for _ in range(6):
            model = step(model, tokens())
        return jax.tree.leaves(model)

    assert_found(program, {"shifted labels"}, "shifted labels")


def test_equinox():
    def program(is_buggy):
        model, optimizer = eqx.nn.MLP(4, 1, 8, 1, key=jax.random.key(0)), optax.adam(0.01)
        state = optimizer.init(eqx.filter(model, eqx.is_array))

        def loss(model, x):
            return jnp.mean((jax.vmap(model)(x) - (x[:, 0] if is_buggy else x[:, :1])) ** 2)  # here

        @eqx.filter_jit
        def step(model, state, x):
            updates, state = optimizer.update(eqx.filter_grad(loss)(model, x), state)
            return eqx.apply_updates(model, updates), state

        for _ in range(6):
            model, state = step(model, state, np.random.randn(8, 4))
        return jax.tree.leaves(eqx.filter(model, eqx.is_array))

    assert_found(program, {"broadcast"}, "broadcast")
