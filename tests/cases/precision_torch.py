"""PyTorch programs whose finite result is spoilt by rounding, and look-alikes where it is not."""

import math

import torch
import torch.nn.functional as F

from tests.cases.casebook import case


def normal(seed, *shape, scale=1.0, offset=0.0, dtype=torch.float32):
    draws = torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    # Drawn on the CPU, so that every device gets the same numbers.
    return (offset + scale * draws).to(torch.get_default_device(), dtype)


def integers(seed, low, high, *shape):
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randint(low, high, shape, generator=generator, device="cpu")
    return draws.to(torch.get_default_device())


@case("torch", "lossy", source="huggingface/transformers#29285", grad=False)
def rotary_angles_under_autocast():
    """Both factors are float32, but autocast takes their matrix product in bfloat16."""

    def fn(hidden, weight, positions):
        with torch.autocast(torch.get_default_device().type, dtype=torch.bfloat16):
            normed = F.layer_norm(hidden, (16,))
            first, second = (normed @ weight).chunk(2, -1)
            rates = 10000.0 ** (-torch.arange(8).float() / 8)
            angles = positions[:, None].float() @ rates[None, :]  # <- here
            cos, sin = angles.cos(), angles.sin()  # <- here
            turned = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
            return turned / math.sqrt(16)

    return fn, (normal(0, 48, 16), normal(1, 16, 16, scale=0.25), torch.arange(3000, 3048))


@case("torch", "lossy", source="pytorch/pytorch#42479", grad=False)
def cdist_far_from_the_origin():
    """Above 25 rows cdist expands the square, and the coordinates are much larger than the gaps."""

    def fn(queries, stations, readings, gain):
        calibrated = readings * gain
        levels = F.softplus(calibrated)
        distances = torch.cdist(queries, stations)  # <- here
        closeness = 1 / (1 + distances)
        shares = closeness / closeness.sum(-1, keepdim=True)
        return shares @ levels

    places = normal(0, 30, 3, offset=400.0), normal(1, 40, 3, offset=400.0)
    return fn, (*places, normal(2, 40, 4), normal(3, 4, scale=0.1, offset=1.0))


@case("torch", "lossy", source="d8ahazard/sd_dreambooth_extension#1415", grad=False)
def moving_average_of_weights_stalls():
    """A thousandth of the gap is below half a bfloat16 step, so the average stays put."""

    def fn(start, end, inputs):
        drift = end - start
        average = start.clone()
        for step in range(400):
            progress = 1 - 0.95**step
            current = start + progress * drift
            average.lerp_(current, 1 - 0.999)  # <- here
        hidden = inputs @ average
        return F.silu(hidden)

    start, end = (normal(seed, 8, 8, scale=0.3, dtype=torch.bfloat16) for seed in (0, 1))
    return fn, (start, end, normal(2, 6, 8, dtype=torch.bfloat16))


@case("torch", "lossy", grad=False)
def log_ratio_from_offset_logits():
    """Logits near 100 are half a unit apart in bfloat16; widening them afterwards is too late."""

    def log_prob(hidden, head, bias, tokens):
        logits = F.linear(hidden, head, bias)  # <- here
        table = logits.float().log_softmax(-1)  # <- here
        return table.gather(-1, tokens[:, None])[:, 0]

    def fn(states, policy, reference, bias, tokens, advantages):
        hidden = F.gelu(states)
        new = log_prob(hidden, policy, bias, tokens)
        old = log_prob(hidden, reference, bias, tokens)
        log_ratio = new - old  # <- here
        return -log_ratio * advantages

    reference = normal(1, 20, 16, scale=0.25, dtype=torch.bfloat16)
    policy = reference + normal(2, 20, 16, scale=0.1, dtype=torch.bfloat16)
    bias = normal(3, 20, offset=100.0, dtype=torch.bfloat16)
    states = normal(0, 32, 16, dtype=torch.bfloat16)
    return fn, (states, policy, reference, bias, integers(4, 0, 20, 32), normal(5, 32))


@case("torch", "lossy", grad=False)
def noise_schedule_in_bfloat16():
    """One minus a small beta is one, so the early steps of the diffusion add no noise."""

    def fn(pixels, noise, steps):
        images = pixels / 2
        betas = torch.linspace(1e-4, 0.02, 1000).to(torch.bfloat16)
        alphas = 1 - betas  # <- here
        kept = alphas.cumprod(0)[steps, None]  # <- here
        noise_share = (1 - kept).sqrt()  # <- here
        noised = kept.sqrt() * images + noise_share * noise
        return F.silu(noised)

    pixels, noise = (normal(seed, 8, 24, dtype=torch.bfloat16) for seed in (0, 1))
    return fn, (pixels, noise, integers(2, 40, 110, 8))


@case("torch", "lossy", grad=False)
def squares_underflow_in_a_trust_ratio():
    """The updates fit in float16, but most of their squares are zero."""

    def fn(weights, grads, momentum):
        updates = 0.9 * momentum + grads
        weight_norm = weights.norm(dim=-1, keepdim=True)
        squares = updates * updates  # <- here
        update_norm = squares.sum(-1, keepdim=True).sqrt()  # <- here
        direction = updates / update_norm
        return direction * weight_norm.clamp(max=10.0)

    grads, momentum = (normal(seed, 6, 128, scale=8e-5, dtype=torch.float16) for seed in (1, 2))
    return fn, (normal(0, 6, 128, scale=0.1, dtype=torch.float16), grads, momentum)


@case("torch", "lossy", grad=True)
def unscaled_loss_underflows_on_the_way_back():
    """The loss is right, but without a loss scale its gradient is below the range of float16."""

    def fn(weight, features, targets):
        normed = F.layer_norm(features, (16,))
        hidden = F.gelu(normed)
        outputs = F.linear(hidden, weight.half())  # <- here
        residuals = outputs.float() - targets  # <- here
        per_token = residuals.square().mean(-1)
        return per_token.sum() / 2**23  # <- here

    weight = normal(0, 8, 16, scale=0.25).requires_grad_()
    return fn, (weight, normal(1, 64, 16, dtype=torch.float16), normal(2, 64, 8))


@case("torch", "lossy", grad=False)
def weight_update_rounds_away():
    """The step is far smaller than the gap between bfloat16 weights, so few of them move."""

    def fn(start, inputs, targets):
        weight = start.clone().requires_grad_()
        predictions = torch.tanh(inputs @ weight)
        loss = F.mse_loss(predictions, targets)
        (grad,) = torch.autograd.grad(loss, weight)
        clipped = grad / grad.norm().clamp(min=0.1)
        with torch.no_grad():
            weight.add_(clipped, alpha=-2e-3)  # <- here
            change = weight - start  # <- here
        return change / 2e-3

    inputs, targets = (
        normal(1, 32, 12, dtype=torch.bfloat16),
        normal(2, 32, 6, dtype=torch.bfloat16),
    )
    return fn, (normal(0, 12, 6, scale=0.3, dtype=torch.bfloat16), inputs, targets)


@case("torch", "lossy", grad=False)
def unix_seconds_in_float32():
    """Timestamps are 128 seconds apart in float32, and the events are minutes apart."""

    def fn(stamps, embeddings, weight):
        projected = embeddings @ weight
        values = torch.tanh(projected)
        seconds = stamps.float()  # <- here
        ages = seconds[-1] - seconds  # <- here
        recency = torch.exp(-ages / 900)
        shares = recency / recency.sum()
        return shares[:, None] * values

    stamps = 1_700_000_000 + integers(0, 5, 200, 24).cumsum(0)
    return fn, (stamps, normal(1, 24, 8), normal(2, 8, 4, scale=0.3))


@case("torch", "sound", grad=False)
def attention_with_float32_angles_and_softmax():
    """A bfloat16 block at late positions, with a mask of -inf, that is wide where it has to be."""

    def rotate(x, positions):
        rates = 10000.0 ** (-torch.arange(4).float() / 4)
        angles = positions[:, None].float() * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        first, second = x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    def fn(hidden, w_in, w_out, positions):
        normed = F.rms_norm(hidden, (16,), eps=1e-6)
        queries, keys, values = (normed @ w_in).view(48, 3, 2, 8).permute(1, 2, 0, 3)
        scores = rotate(queries, positions) @ rotate(keys, positions).mT / math.sqrt(8)
        masked = scores.masked_fill(positions[None, :] > positions[:, None], -math.inf)
        weights = masked.float().softmax(-1).to(values.dtype)
        mixed = (weights @ values).transpose(0, 1).reshape(48, 16)
        return mixed @ w_out

    w_in = normal(1, 16, 48, scale=0.25, dtype=torch.bfloat16)
    w_out = normal(2, 16, 16, scale=0.25, dtype=torch.bfloat16)
    return fn, (normal(0, 48, 16, dtype=torch.bfloat16), w_in, w_out, torch.arange(3000, 3048))


@case("torch", "sound", grad=False)
def weights_quantised_on_purpose():
    """Rounding to four bits is what the program is for, and float64 rounds to the same levels."""

    def fn(inputs, weight, bias):
        step = weight.abs().amax(-1, keepdim=True) / 7
        levels = torch.round(weight / step).clamp(-8, 7)
        restored = levels * step
        straight_through = weight + (restored - weight).detach()
        hidden = F.linear(inputs, straight_through, bias)
        return F.gelu(hidden)

    return fn, (normal(0, 10, 12), normal(1, 8, 12, scale=0.3), normal(2, 8, scale=0.1))


@case("torch", "sound", grad=False)
def long_sum_is_accumulated_widely():
    """A bfloat16 loop would stall within a few hundred terms; sum adds 20,000 in float32."""

    def fn(predictions, targets, keep):
        residuals = predictions - targets
        losses = F.softplus(residuals)
        counted = losses * keep
        totals = counted.sum(-1)
        means = totals / keep.sum(-1)
        return means.exp()

    predictions, targets = (normal(seed, 3, 20_000, dtype=torch.bfloat16) for seed in (0, 1))
    return fn, (predictions, targets, integers(2, 0, 10, 3, 20_000) > 0)


@case("torch", "sound", grad=True)
def experts_chosen_away_from_ties():
    """The two best of four experts lead by far, so rounding cannot change the route."""

    def fn(tokens, router, experts, preference):
        scores = tokens @ router + preference
        best, chosen = scores.topk(2, -1)
        gates = best.float().softmax(-1).to(tokens.dtype)
        outputs = torch.einsum("td,tkde->tke", tokens, experts[chosen])
        mixed = (gates[..., None] * F.silu(outputs)).sum(1)
        return mixed.float().square().mean()

    tokens = normal(0, 12, 8, dtype=torch.bfloat16).requires_grad_()
    experts = normal(2, 4, 8, 8, scale=0.35, dtype=torch.bfloat16).requires_grad_()
    preference = (normal(3, 12, 4).argsort(-1) - 2).to(torch.bfloat16)
    return fn, (tokens, normal(1, 8, 4, scale=0.04, dtype=torch.bfloat16), experts, preference)
