"""PyTorch training programs with known answers. `programs.py` describes their form."""

import copy
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checks.training.programs import Programs

PROGRAMS = Programs()
bug, healthy = PROGRAMS.bug, PROGRAMS.healthy
STEPS, BATCH = 7, 12


def mlp(*middle, inputs=6, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 16), *middle, nn.Tanh(), nn.Linear(16, outputs))


def batch(*shape):
    return torch.randn(BATCH, *(shape or [6])), torch.randint(3, (BATCH,))


def classify(model, *shape):
    x, y = batch(*shape)
    return F.cross_entropy(model(x), y)


def fit(model, loss_of=classify, after_step=lambda step: None, optimizer=None, steps=STEPS):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        after_step(step)
    return model


class Model(nn.Module):
    """A module with these layers, whose forward pass is `function(module, *inputs)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Unseen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        # As a Triton kernel would.
        with torch._C._DisableTorchDispatch():
            result.copy_(x)
        return result + x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


def model_with_a_custom_kernel():
    def forward(model, x):
        return model.head(Unseen.apply(model.first(x)))

    return Model(forward, first=nn.Linear(6, 6), head=mlp())


def device_type():
    return torch.zeros(()).device.type


# Gradients and updates


@bug("stale gradients")
def only_one_of_two_optimizers_is_cleared(is_buggy):
    model = mlp()
    first, second = (torch.optim.SGD(layer.parameters(), 0.1) for layer in model[::2])
    for _ in range(STEPS):
        first.zero_grad()
        (first if is_buggy else second).zero_grad(set_to_none=False)
        classify(model).backward()
        first.step()
        second.step()  # here
    return model


@bug("stale gradients")
def update_by_hand(is_buggy):
    weight = torch.zeros(6, 3, requires_grad=True)
    for _ in range(STEPS):
        classify(lambda x: x @ weight).backward()  # here
        weight.data = weight.data - 0.1 * weight.grad
        if not is_buggy:
            weight.grad.zero_()
    return weight


@bug("stale gradients")
def closure_that_does_not_clear(is_buggy):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        if not is_buggy:
            optimizer.zero_grad()
        classify(model).backward()

    for _ in range(STEPS):
        optimizer.step(closure)  # here
    return model


@bug("lost gradients")
def cleared_between_two_losses(is_buggy):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        model.zero_grad()
        classify(model).backward()
        if is_buggy:
            model.zero_grad()  # here
        classify(model).backward()
        torch.stack([weight.grad.norm() for weight in model.parameters()]).norm().item()
        optimizer.step()
    return model


@bug("clipping")
def clipped_after_the_step(is_buggy):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        classify(model).backward()
        if not is_buggy:
            nn.utils.clip_grad_value_(model.parameters(), clip_value=0.01)
        optimizer.step()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)  # here
    return model


@bug("clipping")
def clipped_while_scaled(is_buggy):
    model, scaler = mlp(), torch.amp.GradScaler(device_type())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        optimizer.zero_grad()
        scaler.scale(classify(model)).backward()
        limit = 1.0 if is_buggy else scaler.get_scale()
        nn.utils.clip_grad_norm_(model.parameters(), limit)  # here
        scaler.step(optimizer)
        scaler.update()
    return model


@bug("frozen weights")
def model_rebuilt_after_the_optimizer(is_buggy):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model = copy.deepcopy(model) if is_buggy else model
    return fit(model, optimizer=optimizer)  # here


@bug("frozen weights")
def trained_head_replaced_after_the_next_optimizer(is_buggy):
    model = fit(mlp())
    early = torch.optim.SGD(model.parameters(), 0.1)
    model[-1] = nn.Linear(16, 3)
    optimizer = early if is_buggy else torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        model.zero_grad()
        classify(model).backward()
        optimizer.step()  # here
    return model


@bug("frozen weights")
def layers_in_a_list(is_buggy):
    layers = [nn.Linear(6, 6)] if is_buggy else nn.ModuleList([nn.Linear(6, 6)])
    return fit(Model(lambda m, x: m.head(m.layers[0](x)), layers=layers, head=mlp()))  # here


@bug("frozen weights")
def step_is_never_called(is_buggy):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)  # here
    for _ in range(STEPS):
        optimizer.zero_grad()
        classify(model).backward()
        if not is_buggy:
            optimizer.step()
    return model


@bug("frozen weights")
def loss_wrapped_in_a_new_tensor(is_buggy):
    def loss_of(model):
        loss = classify(model)
        return torch.tensor(loss.item(), requires_grad=True) if is_buggy else loss

    return fit(mlp(), loss_of)  # here


@bug("frozen weights")
def gate_under_no_grad(is_buggy):
    def forward(model, x):
        hidden = model.body(x)
        with torch.set_grad_enabled(not is_buggy):
            gate = model.gate(hidden).sigmoid()  # here
        return hidden * gate

    return fit(Model(forward, body=mlp(), gate=nn.Linear(3, 3)))


@bug("frozen weights", also=["nonfinite"])
def scaler_skips_forever(is_buggy):
    model, scaler = mlp(), torch.amp.GradScaler(device_type())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(40):
        optimizer.zero_grad()
        zero = model[0].bias.sum() * 0 + (0 if is_buggy and step > 8 else 1)
        scaler.scale(classify(model) + zero.sqrt()).backward()
        scaler.step(optimizer)  # here
        scaler.update()
    return model


@bug("nonfinite")
def square_root_of_zero(is_buggy):
    def loss_of(model):
        scores = model(batch()[0])
        distances = ((scores - scores[0]).square() + (0 if is_buggy else 1)).sqrt()  # here
        return distances.mean()

    return fit(mlp(outputs=1), loss_of)


@bug("nonfinite")
def logarithm_of_a_negative_score(is_buggy):
    def loss_of(model):
        scores = model(batch()[0]) + (0 if is_buggy else 100)
        logarithms = scores.log()  # here
        return logarithms.mean()

    return fit(mlp(), loss_of)


@bug("nonfinite")
def nan_long_after_the_close_look(is_buggy):
    model, factors = mlp(), iter([1.0] * 20 + [torch.nan if is_buggy else 1.0] * 3)
    return fit(model, lambda model: classify(model) * next(factors), steps=23)  # here


@bug("frozen weights")
def reentrant_checkpoint_after_a_frozen_layer(is_buggy):
    def forward(model, x):
        return model.head(checkpoint(model.adapter, x, use_reentrant=is_buggy))  # here

    with warnings.catch_warnings(action="ignore"):
        return fit(Model(forward, adapter=nn.Linear(6, 6), head=mlp()))


@healthy
def a_new_model_for_each_fold_with_the_same_seed():
    for _ in range(4):
        torch.manual_seed(0)
        model = fit(mlp(nn.Dropout(), nn.LazyLinear(16)))
    return model


@healthy
def master_weights_with_clipping_and_a_logged_norm():
    model = mlp().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.SGD(masters, 0.1)
    for _ in range(STEPS):
        model.zero_grad()
        classify(lambda x: model(x.bfloat16())).backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        nn.utils.clip_grad_norm_(masters, torch.inf)
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)
    return model


@healthy
def gradients_copied_for_each_of_many_examples():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        copies = []
        for _ in range(12):
            model.zero_grad()
            classify(model).backward()
            copies.append([weight.grad.clamp(-1, 1) for weight in model.parameters()])
        for weight, *parts in zip(model.parameters(), *copies, strict=True):
            weight.grad = sum(parts)
        optimizer.step()
    return model


@healthy
def fisher_information_in_eval_mode():
    model = mlp(nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(2):
        fit(model.train(), optimizer=optimizer)
        model.eval()
        for _ in range(10):
            model.zero_grad()
            classify(model).backward()
            model[0].weight.grad.square()
    return model


@healthy
def weights_perturbed_within_accumulation():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(12):
        classify(model).backward()
        old = model[0].weight.data.clone()
        model[0].weight.data.add_(model[0].weight.grad.sign(), alpha=0.01)
        classify(model).backward()
        model[0].weight.data = old
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


@healthy
def lbfgs():
    model, (x, y) = mlp(), batch()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        return loss

    for _ in range(STEPS):
        optimizer.step(closure)
    return model


@healthy
def adversarial_training():
    def loss_of(model):
        x, y = batch()
        model.eval()
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        model.train().zero_grad()
        return F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), y)

    return fit(mlp(nn.BatchNorm1d(16), nn.Dropout()), loss_of)


@healthy
def gradients_from_autograd_grad():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(STEPS):
        gradients = torch.autograd.grad(classify(model), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


@healthy
def critic_with_a_gradient_penalty_and_more_updates():
    generator, critic = mlp(nn.BatchNorm1d(16), outputs=6), mlp(nn.Dropout(), outputs=1)
    slow, fast = (torch.optim.Adam(x.parameters()) for x in (generator, critic))
    for step in range(25):
        with torch.no_grad():
            fake = generator(batch()[0])
        score = critic(fake.requires_grad_()).sum()
        (gradient,) = torch.autograd.grad(score, fake, create_graph=True)
        fast.zero_grad()
        (critic(fake).mean() - critic(batch()[0]).mean() + gradient.square().mean()).backward()
        fast.step()
        if step % 5 == 4:
            slow.zero_grad()
            critic.eval()
            (-critic(generator(batch()[0])).mean()).backward()
            critic.train()
            slow.step()
    return generator


@healthy
def teacher_in_train_mode_with_pseudo_labels():
    student = mlp(nn.BatchNorm1d(16), nn.Dropout())
    teacher = copy.deepcopy(student)
    both = nn.ModuleList([student, teacher])

    def loss_of(_):
        x, y = batch()
        with torch.no_grad():
            labels = teacher(x).argmax(1)
            (labels == y).float().mean().item()
        return F.cross_entropy(student(x), labels)

    return fit(both, loss_of)


@healthy
def only_the_head_is_optimized():
    model = mlp()
    return fit(model, optimizer=torch.optim.SGD(model[-1].parameters(), 0.1))


@healthy
def warm_up_by_epoch():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def after_step(step):
        optimizer.param_groups[0]["lr"] = 0.1 * (step // 20)

    return fit(model, after_step=after_step, optimizer=optimizer, steps=27)


@healthy
def checkpoints_of_both_kinds():
    def forward(model, x):
        hidden = checkpoint(model.second, model.first(x), use_reentrant=True)
        return checkpoint(model.third, hidden, use_reentrant=False)

    second = nn.Sequential(nn.Linear(6, 6), nn.Dropout())
    return fit(Model(forward, first=nn.Linear(6, 6), second=second, third=mlp(nn.Dropout())))


# The loss


@bug("wrong loss input")
def sigmoid_before_logits(is_buggy):
    def loss_of(model):
        x, y = batch()
        scores = model(x).sigmoid() if is_buggy else model(x)  # here
        return F.binary_cross_entropy_with_logits(scores.squeeze(1), (y > 0).float())

    return fit(mlp(outputs=1), loss_of)


@bug("wrong loss input")
def probabilities_to_kl_div_beside_a_cross_entropy(is_buggy):
    def loss_of(model):
        x, y = batch()
        logits, targets = model(x), torch.rand(BATCH, 3).softmax(1)
        given = logits.softmax(1) if is_buggy else logits.log_softmax(1)
        divergence = F.kl_div(given, targets, reduction="batchmean")  # here
        return divergence + F.cross_entropy(logits, y)

    return fit(mlp(), loss_of)


@bug("wrong loss input")
def probabilities_to_kl_div(is_buggy):
    def loss_of(model):
        scores = model(batch()[0])
        guess = scores.softmax(1) if is_buggy else scores.log_softmax(1)
        return F.kl_div(guess, torch.rand(BATCH, 3).softmax(1), reduction="batchmean")  # here

    return fit(mlp(), loss_of)


@bug("wrong loss input")
def probabilities_as_logits_of_a_policy(is_buggy):
    def loss_of(model):
        x, actions = batch()
        probabilities = model(x).softmax(1)  # here
        policy = torch.distributions.Categorical(
            **{"logits" if is_buggy else "probs": probabilities}
        )
        return -(policy.log_prob(actions) * torch.randn(BATCH)).mean()

    return fit(mlp(), loss_of)


@bug("broadcast")
def rewards_meet_a_column_of_values(is_buggy):
    target = mlp(outputs=1)

    def loss_of(model):
        x, rewards = batch()[0], torch.rand(BATCH) if is_buggy else torch.rand(BATCH, 1)
        with torch.no_grad():
            goal = rewards + 0.9 * target(x)  # here
        return (model(x) - goal).square().mean()

    return fit(mlp(outputs=1), loss_of)


@bug("broadcast")
def masks_without_their_channel(is_buggy):
    def loss_of(model):
        masks = torch.rand(BATCH, 5, 5) if is_buggy else torch.rand(BATCH, 1, 5, 5)
        return (model(batch(2, 5, 5)[0]) - masks).abs().mean()  # here

    return fit(nn.Conv2d(2, 1, 1), loss_of)


@bug("broadcast")
def column_given_to_mse_loss(is_buggy):
    def loss_of(model):
        targets = torch.rand(BATCH) if is_buggy else torch.rand(BATCH, 1)
        with warnings.catch_warnings(action="ignore"):
            return nn.MSELoss()(model(batch()[0]), targets)  # here

    return fit(mlp(outputs=1), loss_of)


@healthy
def distances_between_all_pairs():
    def loss_of(model):
        a, b = model(batch()[0]), model(batch()[0])
        squares = a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T
        return (-squares).exp().mean() + F.softplus(a[:, 0, None] - b[:, 0]).mean()

    return fit(mlp(), loss_of)


@healthy
def cross_entropy_by_hand():
    def loss_of(model):
        x, y = batch()
        logits = model(x)
        plain = F.nll_loss(logits, y) + logits.logsumexp(1).mean()
        return plain + F.nll_loss((logits.softmax(1) + 1e-8).log(), y)

    return fit(mlp(), loss_of)


@healthy
def weighted_and_smoothed_cross_entropy():
    def loss_of(model):
        x, y = batch()
        return (
            F.cross_entropy(model(x), y, torch.rand(3), label_smoothing=0.1)
            + model(x).prod(1).sum()
        )

    return fit(mlp(), loss_of)


# Examples


def last_state(model, x):
    return model.head(model.rnn(x)[0][:, -1])


@bug("mixed examples")
def lstm_without_batch_first(is_buggy):
    model = Model(last_state, rnn=nn.LSTM(6, 6, batch_first=not is_buggy), head=mlp())
    return fit(model, lambda model: classify(model, 5, 6))  # here


@bug("mixed examples")
def gru_without_batch_first_or_a_head(is_buggy):
    rnn = nn.GRU(3, 4, batch_first=not is_buggy)
    model = Model(lambda model, x: model.rnn(x.view(-1, 2, 3))[0][:, -1], rnn=rnn)  # here
    return fit(model, lambda model: F.mse_loss(model(batch()[0]), torch.rand(BATCH, 4)))


@bug("mixed examples")
def two_directions_merged_by_a_reshape(is_buggy):
    def forward(model, x):
        states = model.rnn(x)[1]
        states = states if is_buggy else states.transpose(0, 1)
        merged = states.reshape(BATCH, -1)  # here
        return model.head(merged)

    model = Model(forward, rnn=nn.GRU(6, 3, batch_first=True, bidirectional=True), head=mlp())
    return fit(model, lambda model: classify(model, 5, 6))


@bug("mixed examples")
def log_softmax_over_the_batch_after_batch_norm(is_buggy):
    def loss_of(model):
        x, y = batch()
        return F.nll_loss(model(x).log_softmax(0 if is_buggy else 1), y)  # here

    return fit(mlp(nn.BatchNorm1d(16), nn.ReLU(inplace=True)), loss_of)


@healthy
def time_along_the_first_axis():
    layer = nn.TransformerEncoderLayer(6, 2, 8)
    model = Model(
        lambda m, x: m.head(m.layer(m.rnn(x)[0])), rnn=nn.GRU(6, 6), layer=layer, head=mlp()
    )

    def loss_of(model):
        return F.cross_entropy(model(torch.randn(5, 4, 6)).flatten(0, 1), torch.randint(3, (20,)))

    return fit(model, loss_of)


@healthy
def table_of_positions_that_is_no_buffer_and_is_read_first():
    table = torch.randn(20, 6)

    def forward(model, x):
        positions = table[:BATCH]
        return model.head(model.layer(x + positions).mean(1))

    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return fit(Model(forward, layer=layer, head=mlp()), lambda model: classify(model, BATCH, 6))


@healthy
def packed_sequences():
    def forward(model, x):
        lengths = [5, 2, 4] * (BATCH // 3)
        packed = nn.utils.rnn.pack_padded_sequence(model.first(x), lengths, True, False)
        return model.head(nn.utils.rnn.pad_packed_sequence(model.rnn(packed)[0], True)[0].sum(1))

    model = Model(forward, first=nn.Linear(6, 6), rnn=nn.LSTM(6, 6), head=mlp())
    return fit(model, lambda model: classify(model, 5, 6))


@healthy
def one_sequence_without_a_batch_axis():
    layer = nn.TransformerEncoderLayer(6, 2, 8)
    model = Model(
        lambda m, x: m.head(m.rnn(m.layer(x))[0]), rnn=nn.LSTM(6, 6), layer=layer, head=mlp()
    )
    return fit(model)


@healthy
def batch_statistics_of_many_kinds():
    def forward(model, x):
        x = model.first(x)
        x = (x - x.mean(0)) / (x.var(0) + 1e-5).sqrt()
        x = 0.7 * x + 0.3 * x[torch.randperm(len(x))]
        x = torch.cat([model.norm(x), x.std(0).mean().expand(len(x), 1)], 1)
        return model.head(x)

    norm = nn.BatchNorm1d(5, track_running_stats=False)
    return fit(Model(forward, first=nn.Linear(6, 5), norm=norm, head=mlp()))


@healthy
def experts_with_a_capacity():
    def forward(model, x):
        gates, chosen = model.router(x).softmax(1).max(1)
        result = torch.zeros_like(x)
        for number, expert in enumerate(model.experts):
            rows = (chosen == number).nonzero()[:4, 0]
            result[rows] = expert(x[rows]) * gates[rows, None]
        return model.head(x + result)

    experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
    return fit(Model(forward, router=nn.Linear(6, 2), experts=experts, head=mlp()))


@healthy
def graph_that_is_no_argument():
    edges, adjacency = torch.randint(BATCH, (2, 30)), torch.rand(BATCH, BATCH)

    def forward(model, x):
        x = adjacency @ model.first(x)
        return model.head(torch.zeros_like(x).index_add_(0, edges[0], x[edges[1]]))

    return fit(Model(forward, first=nn.Linear(6, 6), head=mlp()))


@healthy
def contrastive_loss_within_one_batch():
    def loss_of(model):
        z = F.normalize(model(batch()[0]), dim=1)
        similarities = (z @ z.T).masked_fill(torch.eye(BATCH, dtype=torch.bool), -torch.inf)
        return F.cross_entropy(similarities, torch.arange(BATCH).roll(BATCH // 2))

    return fit(mlp(nn.BatchNorm1d(16)), loss_of)


@healthy
def attention_over_a_bag():
    def forward(model, x):
        return model.head((model.score(x).softmax(0) * x).sum(0, keepdim=True))

    model = Model(forward, score=nn.Linear(6, 1), head=mlp())
    return fit(model, lambda model: F.cross_entropy(model(batch()[0]), torch.tensor([1])))


# Language models

VOCABULARY, LENGTH = 20, 10


def tokens():
    return torch.randint(1, VOCABULARY, (4, LENGTH + 2))


def language_model(mix, **layers):
    def forward(model, ids, *others):
        x = model.embed(ids)
        return model.head(x + mix(model, x, *others))

    embed, head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
    return Model(forward, embed=embed, head=head, **layers)


def attend(model, x, allowed=None):
    allowed = torch.ones(x.shape[1], x.shape[1]).tril().bool() if allowed is None else allowed
    scores = (model.query(x) @ x.mT).masked_fill(~allowed, -1e9)
    return scores.softmax(-1) @ x  # here


def next_token_loss(model, *others, ahead=1):
    ids = tokens()
    return F.cross_entropy(model(ids[:, :LENGTH], *others).mT, ids[:, ahead : LENGTH + ahead])


@bug("leaked target")
def mask_that_is_off_by_one(is_buggy):
    allowed = torch.ones(LENGTH, LENGTH).tril(1 if is_buggy else 0).bool()
    model = language_model(attend, query=nn.Linear(8, 8))
    return fit(model, lambda model: next_token_loss(model, allowed))


@bug("leaked target")
def convolution_padded_on_both_sides(is_buggy):
    def mix(model, x):
        padded = F.pad(x.mT, (1, 1) if is_buggy else (2, 0))
        return model.norm(model.conv(padded)).mT  # here

    return fit(
        language_model(mix, conv=nn.Conv1d(8, 8, 3), norm=nn.BatchNorm1d(8)), next_token_loss
    )


@bug("leaked target")
def leak_behind_a_weight_that_starts_at_zero(is_buggy):
    def mix(model, x):
        return model.gate * model.rnn(x)[0]  # here

    rnn = nn.GRU(8, 4 if is_buggy else 8, batch_first=True, bidirectional=is_buggy)
    return fit(language_model(mix, rnn=rnn, gate=nn.Parameter(torch.zeros(()))), next_token_loss)


@bug("leaked target")
def decoder_that_is_given_its_labels_beside_an_encoder_that_is_not(is_buggy):
    def mix(model, x, others):
        return attend(model, x) + model.embed(others)

    def loss_of(model):
        ids = tokens()
        logits = model(ids[:, :-1], ids[:, 1:] if is_buggy else ids[:, :-1])
        return F.cross_entropy(logits.mT, ids[:, 1:])  # here

    return fit(language_model(mix, query=nn.Linear(8, 8)), loss_of)


@bug("leaked target")
def inputs_that_a_collator_has_filled_in_place(is_buggy):
    def mix(model, x):
        return attend(model, x, torch.ones(x.shape[1], x.shape[1]).tril(int(is_buggy)).bool())

    def loss_of(model):
        labels = torch.tensor(tokens().tolist())
        ids = labels.new_zeros(labels.shape)
        ids[:, 1:] = labels[:, :-1]
        return F.cross_entropy(model(ids).mT, labels)

    inner = language_model(mix, query=nn.Linear(8, 8))
    return fit(Model(lambda model, ids: model.inner(ids.view(4, -1)), inner=inner), loss_of)


@healthy
def second_head_that_is_given_the_labels_of_the_first():
    def forward(model, ids):
        x = model.embed(ids[:, :-2])
        return model.head(x), model.head(x + model.embed(ids[:, 1:-1]))

    def loss_of(model):
        first, second = model(ids := tokens())
        return F.cross_entropy(first.mT, ids[:, 1:-1]) + F.cross_entropy(second.mT, ids[:, 2:])

    embed, head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
    return fit(Model(forward, embed=embed, head=head), loss_of)


@healthy
def copy_task_whose_encoder_reads_the_labels():
    def mix(model, x, source):
        memory = model.embed(source)
        return (model.query(x) @ memory.mT).softmax(-1) @ memory

    def loss_of(model):
        ids = tokens()
        return F.cross_entropy(model(ids[:, :-1], ids[:, 1:]).mT, ids[:, 1:])

    return fit(language_model(mix, query=nn.Linear(8, 8)), loss_of)


@bug("shifted labels")
def labels_two_ahead_with_time_first(is_buggy):
    def loss_of(model):
        ids = tokens().T
        labels = ids[2:] if is_buggy else ids[1:-1]
        return F.cross_entropy(model(ids[:-2]).flatten(0, 1), labels.flatten())  # here

    return fit(language_model(lambda model, x: model.rnn(x)[0], rnn=nn.LSTM(8, 8)), loss_of)


@bug("padding in loss")
def mean_over_padding(is_buggy):
    def mix(model, x, is_real):
        return attend(model, x, torch.ones(LENGTH, LENGTH).tril().bool() & is_real[:, None])

    def loss_of(model):
        ids = tokens()[:, 1:] * (torch.arange(LENGTH + 1) < torch.tensor([[5], [7], [9], [11]]))
        logits = model(ids[:, :-1], ids[:, :-1] != 0)
        losses = F.cross_entropy(logits.mT, ids[:, 1:], reduction="none")  # here
        return losses.mean() if is_buggy else (losses * (ids[:, 1:] != 0)).mean()

    return fit(language_model(mix, query=nn.Linear(8, 8)), loss_of)


@bug("padding in loss")
def tags_for_padding(is_buggy):
    def loss_of(model):
        is_real = torch.arange(LENGTH) < torch.tensor([[4], [6], [8], [10]])
        ids = tokens()[:, :LENGTH] * is_real
        tags = (ids % 3).masked_fill(~is_real, 0 if is_buggy else -100)
        return F.cross_entropy(model(ids, is_real).mT, tags)  # here

    def mix(model, x, is_real):
        return attend(model, x, is_real[:, None])

    return fit(language_model(mix, query=nn.Linear(8, 8)), loss_of)


@healthy
def soft_labels_that_are_zero_for_padding():
    def mix(model, x, is_real):
        return attend(model, x, torch.ones(LENGTH, LENGTH).tril().bool() & is_real[:, None])

    def loss_of(model):
        ids = tokens()[:, 1:] * (torch.arange(LENGTH + 1) < torch.tensor([[5], [7], [9], [11]]))
        labels = (F.one_hot(ids[:, 1:], VOCABULARY) + 0.01) * (ids[:, 1:, None] != 0)
        return -(model(ids[:, :-1], ids[:, :-1] != 0).log_softmax(-1) * labels).sum()

    return fit(language_model(mix, query=nn.Linear(8, 8)), loss_of)


@healthy
def heads_that_predict_several_tokens():
    model = language_model(attend, query=nn.Linear(8, 8))
    return fit(model, lambda model: next_token_loss(model) + next_token_loss(model, ahead=2))


@healthy
def loss_on_the_completion_of_a_prefix_that_sees_itself():
    allowed = torch.ones(LENGTH + 2, LENGTH + 2).tril().bool()
    allowed[:, :2] = True

    def loss_of(model):
        ids = tokens()
        return -model(ids, allowed)[:, 1:-1].log_softmax(-1).gather(2, ids[:, 2:, None]).mean()

    return fit(language_model(attend, query=nn.Linear(8, 8)), loss_of)


@healthy
def encoder_that_sees_what_the_decoder_must_copy():
    def mix(model, x, source):
        return attend(model, x) + model.source(source).mean(1, keepdim=True)

    def loss_of(model):
        ids = tokens()
        return F.cross_entropy(model(ids[:, :-1], ids[:, 1:]).mT, ids[:, 1:])

    return fit(
        language_model(mix, query=nn.Linear(8, 8), source=nn.Embedding(VOCABULARY, 8)), loss_of
    )


# Modes and random numbers


def with_evaluation(model, evaluate):
    return fit(model, after_step=lambda step: step % 10 == 9 and evaluate(model), steps=26)


@bug("wrong mode")
def accuracy_in_train_mode_under_inference_mode(is_buggy):
    @torch.inference_mode()
    def evaluate(model):
        model.train(is_buggy)
        model(batch()[0]).argmax(1).cpu().numpy()  # here
        model.train()

    return with_evaluation(mlp(nn.BatchNorm1d(16)), evaluate)


@bug("wrong mode")
def attention_dropout_that_ignores_the_mode(is_buggy):
    def forward(model, x):
        x, rate = model.first(x)[:, None], 0.1 * (model.training or is_buggy)
        x = F.scaled_dot_product_attention(x, x, x, dropout_p=rate)  # here
        return model.head(x.mean((1, 2)))

    def evaluate(model):
        with torch.set_grad_enabled(False):
            model.eval()(batch(5, 6)[0])
        model.train()

    model = Model(forward, first=nn.Linear(6, 8), head=mlp(inputs=8))
    return fit(
        model, lambda x: classify(x, 5, 6), lambda step: step == 9 and evaluate(model), steps=12
    )


@bug("wrong mode")
def left_in_eval_mode_with_gradients_on(is_buggy):
    def evaluate(model):
        classify(model.eval())
        model.train(not is_buggy)

    return with_evaluation(mlp(nn.Dropout()), evaluate)  # here


@bug("wrong mode")
def left_in_eval_mode_before_the_first_step(is_buggy):
    model = mlp(nn.Dropout())
    with torch.no_grad():
        classify(model.eval())
    return fit(model.train(not is_buggy))  # here


@bug("repeated randomness")
def generator_recreated_for_each_batch(is_buggy):
    shared = torch.Generator(device_type()).manual_seed(1)

    def loss_of(model):
        generator = torch.Generator(device_type()).manual_seed(1) if is_buggy else shared
        noise = torch.randn(BATCH, 6, generator=generator)  # here
        return (model(batch()[0] + noise) - noise).square().mean()

    return fit(mlp(outputs=6), loss_of)


@bug("repeated randomness")
def seeded_for_the_samples_of_each_epoch(is_buggy):
    def evaluate(model):
        with torch.no_grad(), torch.random.fork_rng([], not is_buggy):
            torch.default_generator.manual_seed(1)
            model(batch()[0])

    def loss_of(model):
        noise = torch.randn(BATCH, 6, device="cpu").to(device_type())  # here
        return model(noise).square().mean()

    model = mlp()
    return fit(model, loss_of, lambda step: step % 10 == 9 and evaluate(model), steps=26)


@bug("wrong mode")
def dropout_outside_of_any_module(is_buggy):
    first, head = nn.Linear(6, 6), mlp()

    def predict(x):
        return head(F.dropout(first(x), training=is_buggy or torch.is_grad_enabled()))  # here

    model = nn.ModuleList([first, head])
    fit(model, lambda _: classify(predict))
    with torch.no_grad():
        classify(predict)
    return model


@bug("wrong mode")
def thresholded_probabilities_in_train_mode(is_buggy):
    @torch.no_grad()
    def evaluate(model):
        (model.train(is_buggy)(batch()[0]).sigmoid() > 0.5).sum().item()  # here
        model.train()

    return with_evaluation(mlp(nn.Dropout()), evaluate)


@healthy
def actions_chosen_in_train_mode():
    def evaluate(model):
        with torch.no_grad():
            model(batch()[0]).argmax(1).tolist()

    def loss_of(model):
        x, actions = batch()
        return F.mse_loss(model(x).gather(1, actions[:, None]), torch.rand(BATCH, 1))

    model = mlp(nn.Dropout())
    return fit(model, loss_of, lambda _: evaluate(model))


@healthy
def state_carried_from_step_to_step():
    state = [None]

    def loss_of(model):
        hidden, last = model.rnn(torch.randn(5, BATCH, 6), state[0])
        state[0] = last.detach()
        return model.head(hidden).square().mean()

    return fit(nn.ModuleDict({"rnn": nn.GRU(6, 6), "head": mlp()}), loss_of)
