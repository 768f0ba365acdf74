"""PyTorch programs whose value or gradient is not finite, and look-alikes where both are."""

import math

import torch

from tests.cases.casebook import case


@case("torch", "forward", source="pytorch/pytorch#26098")
def padding_masks_a_whole_row():
    """The -inf of the mask is meant; the softmax of a row with nothing else is NaN."""

    def fn(scores, padding):
        masked = scores.masked_fill(padding, -math.inf)
        weights = masked.softmax(-1)  # <- here
        mixed = weights @ torch.tensor([1.0, 2.0])
        return mixed.sum()

    return fn, (torch.ones(2, 2, requires_grad=True), torch.tensor([[False, True], [True, True]]))


@case("torch", "forward", source="pytorch/pytorch#32137")
def normalize_zero_row_in_half():
    """The default epsilon of normalize is zero in float16."""

    def fn(features):
        active = features.relu()
        unit = torch.nn.functional.normalize(active, dim=-1)  # <- here
        return (unit * 2).sum()

    return fn, (torch.tensor([[3.0, 4.0], [-1.0, -2.0]], dtype=torch.float16, requires_grad=True),)


@case("torch", "forward", source="crowsonkb/k-diffusion#111")
def negative_scale_in_module_after_masked_nan():
    """A NaN that where discards comes first; the one that counts is the root of a negative
    scale."""

    class Scale(torch.nn.Module):
        def forward(self, x, scale):
            root = scale.sqrt()  # <- here
            return x * root

    layer = Scale()

    def fn(x, scale):
        logs = x.log()
        safe = torch.where(x > 0, logs, 0.0)
        scaled = layer(safe, scale)
        return scaled.sum()

    return fn, (
        torch.tensor([-1.0, 2.0], requires_grad=True),
        torch.tensor(-0.01, requires_grad=True),
    )


@case("torch", "forward")
def in_place_division_through_a_view():
    """A row is divided in place by a count of zero, and the NaN is read through the base tensor."""

    def fn(sums, counts):
        means = sums.clone()
        last = means[1]
        last.div_(counts[1])  # <- here
        doubled = means * 2
        return doubled.sum()

    return fn, (torch.tensor([[2.0, 4.0], [0.0, 0.0]], requires_grad=True), torch.tensor([2, 0]))


@case("torch", "backward", source="pytorch/pytorch#68425")
def where_hides_overflowing_exp():
    """The branch not taken overflows, and its zero gradient is multiplied by inf."""

    def fn(x):
        curved = torch.exp(x)  # <- here
        straight = x + 1
        chosen = torch.where(x < 0, curved, straight)
        return chosen.sum()

    return fn, (torch.tensor([-1.0, 95.0], requires_grad=True),)


@case("torch", "backward", source="pytorch/pytorch#4605")
def acos_at_one_becomes_nan_upstream():
    """acos has an infinite slope at 1, which turns into NaN only in the line before it."""

    def fn(direction, axis):
        cosine = (direction * axis).sum()
        angle = torch.acos(cosine)  # <- here
        return angle * 2

    return fn, (
        torch.tensor([1.0, 0.0], requires_grad=True),
        torch.tensor([1.0, 0.0], requires_grad=True),
    )


@case("torch", "backward", source="kornia/kornia#918")
def focal_power_at_zero_after_mask():
    """A harmless -inf comes first; then a certain class puts zero under a power of one half."""

    def fn(logits, banned):
        masked = logits.masked_fill(banned, -math.inf)
        probs = masked.softmax(-1)
        miss = 1 - probs[0]
        weight = miss.pow(0.5)  # <- here
        return weight * 3

    return fn, (
        torch.tensor([50.0, 1.0, 2.0], requires_grad=True),
        torch.tensor([False, False, True]),
    )


@case("torch", "backward", source="pytorch/pytorch#4320")
def root_of_zero_variance_in_checkpoint():
    """The spread of a constant, taken by hand inside a checkpoint."""
    from torch.utils.checkpoint import checkpoint

    def spread(x):
        variance = x.var()
        deviation = variance.sqrt()  # <- here
        return deviation + 1e-3

    def fn(x):
        scale = checkpoint(spread, x, use_reentrant=False)
        return (x / scale).mean()

    return fn, (torch.full((3,), 2.0, requires_grad=True),)


@case("torch", "backward")
def gradient_overflows_on_the_way_back_to_half():
    """A loss scale that suits float32 is infinite when the gradient crosses the cast; no NaN
    occurs."""

    def fn(x):
        shifted = x + 1
        wide = shifted.float()  # <- here
        loss = wide.square().sum()
        return loss * 65536

    return fn, (torch.tensor([1.0, 2.0], dtype=torch.float16, requires_grad=True),)


@case("torch", "clean")
def additive_causal_mask():
    """Every row keeps a score, so the -inf entries become zero weights."""

    def fn(scores):
        mask = torch.full((3, 3), -math.inf).triu(1)
        weights = (scores + mask).softmax(-1)
        return (weights * scores).sum()

    return fn, (torch.arange(9.0).reshape(3, 3).requires_grad_(),)


@case("torch", "clean")
def relu_stops_the_slope_of_sqrt():
    """The infinite slope of the root at zero is discarded by the backward pass of relu."""

    def fn(x):
        active = x.relu()
        roots = active.sqrt()
        return roots.sum()

    return fn, (torch.tensor([4.0, -1.0], requires_grad=True),)


@case("torch", "input")
def features_hold_a_missing_value():
    """The NaN arrives in the second argument."""

    def fn(weights, features):
        hidden = features @ weights
        active = hidden.tanh()
        return active.mean()

    return fn, (
        torch.ones(2, requires_grad=True),
        torch.tensor([[1.0, 2.0], [math.nan, 0.0]], requires_grad=True),
    )


@case("torch", "backward", grad=False)
def step_returns_a_finite_loss_and_ruins_the_weights():
    """The step calls backward itself; the NaN reaches only the parameters."""
    model = torch.nn.Linear(2, 2, bias=False)
    torch.nn.init.eye_(model.weight)

    def step(model, optimizer, batch):
        optimizer.zero_grad()
        squares = (model(batch) - batch).square().sum(-1)
        distances = squares.sqrt()  # <- here
        loss = distances.mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, (model, torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(3, 2))


@case("torch", "backward")
def closure_takes_only_token_ids():
    """Nothing in the arguments is differentiable; the captured table is."""
    table = torch.nn.Embedding.from_pretrained(torch.tensor([[0.0, 0.0], [3.0, 4.0]]), freeze=False)

    def fn(ids):
        energy = table(ids).square().sum(-1)
        lengths = energy**0.5  # <- here
        return lengths.mean()

    return fn, (torch.tensor([1, 0]),)
