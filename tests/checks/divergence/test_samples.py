"""A rollout that samples, against the pass that scores its samples."""

import jax
import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

from edgewise import find_divergence, save_trace
from tests.checks.divergence.answers import (
    assert_different,
    assert_diverges_in,
    assert_same,
    mlp,
    normal,
)

STEPS, END = 6, 7


def multinomial(logits):
    return torch.multinomial(logits.softmax(-1), 1)[:, 0]


def gumbel(logits):
    return (logits.softmax(-1) / torch.empty_like(logits).exponential_()).argmax(-1)


class Policy(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head, self.dropout = nn.Embedding(40, 16), nn.Linear(16, 40), dropout

    def forward(self, tokens):
        return 5 * self.head(F.dropout(self.words(tokens).tanh(), self.dropout)).float()

    def rollout(self, choose=multinomial, seed=1, batch=24):
        """It never joins the tokens to the prompt."""
        torch.manual_seed(seed)
        tokens, log_probs = [torch.arange(batch)], []
        for _ in range(STEPS):
            logits = self(tokens[-1])
            tokens.append(choose(logits))
            log_probs.append(logits.log_softmax(-1).gather(1, tokens[-1][:, None]))
        return torch.cat(log_probs, 1), tokens

    def score(self, tokens, temperature=None):
        logits = self(tokens[:, :-1])
        if temperature:
            logits = logits / temperature  # <- here
        return logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]


@pytest.mark.parametrize("batch", [1, 40])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("choose", [multinomial, gumbel])
def test_sampled_tokens_are_no_obstacle(choose, dtype, batch):
    policy = Policy().to(dtype)
    sampled, tokens = policy.rollout(choose, batch=batch)
    tokens = torch.stack(tokens, 1)

    def rollout():
        return policy.rollout(choose, batch=batch)[0]

    assert_same(find_divergence(rollout, lambda: policy.score(tokens)))
    assert_same(find_divergence(lambda: policy.score(tokens), rollout))
    report = find_divergence(rollout, lambda: policy.score(tokens, 0.7))
    assert_diverges_in(report, Policy.score)
    changes = policy.score(tokens, 0.7) - sampled
    assert report.logits.largest_change == pytest.approx(changes.abs().max().item(), 1e-4)
    ratios = changes.min().exp().item(), changes.max().exp().item()
    assert report.logits.ratios == pytest.approx(ratios, 1e-4)


def test_tokens_after_the_end_are_padding_and_a_trace_works_too(tmp_path):
    policy = Policy()

    def rollout():
        log_probs, (prompt, *steps) = policy.rollout()
        tokens = torch.stack(steps, 1)
        is_kept = (tokens == END).cumsum(1) == 0
        return log_probs * is_kept, torch.cat([prompt[:, None], tokens.where(is_kept, END)], 1)

    tokens = rollout()[1]
    assert (tokens[:, 1:] == END).any()
    save_trace(tmp_path / "rollout.trace", lambda: rollout()[0])
    for reference in (lambda: rollout()[0], tmp_path / "rollout.trace"):
        report = find_divergence(
            reference, lambda: policy.score(tokens, 0.7) * (tokens[:, 1:] != END)
        )
        assert_diverges_in(report, Policy.score)


def test_other_samples_are_undecided_with_their_gap_and_no_mention_of_dropout():
    policy = Policy()
    tokens = torch.stack(policy.rollout(seed=2)[1], 1)
    report = find_divergence(lambda: policy.rollout()[0], lambda: policy.score(tokens))
    assert (report.verdict, report.logits.largest_change > 1) == ("undecided", True)
    assert "set the seed inside the function" in report.unchecked[0].reason
    assert "dropout" not in report.unchecked[0].reason


def test_dropout_before_the_samples_is_still_an_obstacle():
    policy, without = Policy(dropout=0.2), Policy()
    tokens = torch.stack(policy.rollout()[1], 1)
    report = find_divergence(lambda: policy.rollout()[0], lambda: without.score(tokens))
    assert (report.verdict, "F.dropout" in report.suspects[0].source) == ("undecided", True)
    assert "If this is dropout, turn it off" in report.unchecked[0].reason


@pytest.mark.parametrize(
    "distribution",
    [
        lambda x: distributions.Categorical(logits=x),
        lambda x: distributions.Bernoulli(logits=x),
        lambda x: distributions.Normal(x, 0.5),
        lambda x: distributions.MultivariateNormal(x, scale_tril=torch.eye(4) / 2),
    ],
    ids=["categorical", "bernoulli", "normal", "multivariate"],
)
def test_sampled_actions_are_no_obstacle(distribution):
    model, states = mlp(width=4), normal(64, 4)

    def rollout():
        torch.manual_seed(1)
        policy = distribution(model(states))
        return policy.log_prob(actions := policy.sample()), actions

    def score(scale):
        return distribution(model(states) * scale).log_prob(actions)

    actions = rollout()[1]
    report = find_divergence(lambda: rollout()[0], lambda: score(1))
    assert_same(report)
    assert "cannot see" not in str(report)
    assert_different(find_divergence(lambda: rollout()[0], lambda: score(3)))


def test_a_scan_that_samples_in_jax():
    words, head = jnp.asarray(normal(2, 30, 8).tolist())
    key, first = jax.random.key(3), jnp.arange(3)

    def rollout():
        def step(token, key):
            log_probs = jax.nn.log_softmax(jnp.tanh(words[token]) @ head.T)
            token = jax.random.categorical(key, log_probs)
            return token, (log_probs[jnp.arange(3), token], token)

        return jax.lax.scan(step, first, jax.random.split(key, 4))[1]

    def score():
        logits = jnp.tanh(words[tokens[:-1]]) @ head.T
        logits = logits / 0.7  # <- here
        return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, :, None], 2)[..., 0]

    tokens = jnp.concatenate([first[None], rollout()[1]])
    assert_diverges_in(find_divergence(lambda: rollout()[0], score), score)


def test_a_correct_row_does_not_clear_a_wrong_one_beside_it():
    """Among so many values, each probe of the wrong row has a near match by chance."""
    words, places = normal(50, 2048), normal(12, 2048, seed=1)
    tokens = torch.arange(24).view(2, 12)

    def hidden(tokens, positions):
        start = words[tokens] + places[positions]  # <- here
        return (start * 0.3).pow(3) * 0.7

    shifted = torch.stack([torch.arange(12), torch.arange(12).roll(1)])
    aligned = torch.arange(12).expand(2, 12)
    report = find_divergence(
        lambda: hidden(tokens[:, :7], aligned[:, :7]).sum(2),
        lambda: hidden(tokens, shifted)[:, :7].sum(2),
    )
    assert_diverges_in(report, hidden, "reference")


@pytest.mark.parametrize(("seed", "std"), [(1, 0.051), (2, 0.05)], ids=["bug", "other samples"])
def test_continuous_samples_of_a_policy_in_16_bits_decide_nothing(seed, std):
    model, states = mlp(width=4).bfloat16(), normal(64, 4).bfloat16()

    def rollout(seed):
        torch.manual_seed(seed)
        policy = distributions.Normal(model(states).float(), 0.05)
        return policy.log_prob(actions := policy.sample()), actions

    def score():
        return distributions.Normal(model(states).float(), std).log_prob(actions)

    actions = rollout(seed)[1]
    report = find_divergence(lambda: rollout(1)[0], score)
    assert report.verdict == "undecided", str(report)
    assert "Compare the programs in float32" in report.unchecked[0].reason


def test_a_layer_that_was_not_dropped_this_time_gets_a_note():
    report = find_divergence(
        torch.sin, lambda x: x if torch.rand(()) < 1e-6 else x.sin(), normal(5)
    )
    assert_same(report)
    assert "Only the candidate uses random numbers" in report.notes[0]


def test_two_tokens_that_flip_in_float64_and_keep_their_sum_are_sampled_as_before():
    large, small = torch.eye(2), torch.tensor([[1e-8, 5e-9], [5e-9, 1e-8]])
    logits = normal(2, 2)

    def score(tokens):
        return logits.log_softmax(-1).gather(1, tokens[:, None])

    def rollout():
        torch.manual_seed(0)
        # The diagonal is rounded away in float32, and is the largest in float64.
        return score((large + small - large + 1e-12 * torch.rand(2, 2)).argmax(-1))

    tokens = torch.tensor([1, 0])
    assert torch.equal(rollout(), score(tokens))
    assert_same(find_divergence(rollout, lambda: score(tokens)))
