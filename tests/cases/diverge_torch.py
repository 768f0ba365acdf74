"""Pairs of PyTorch programs that should agree: some do, some differ, and one only rounds badly."""

import copy
import math

import torch
import torch.nn.functional as F

from tests.cases.casebook import Pair, case


def sampler(seed):
    # It draws on the CPU, so that every device gets the same numbers.
    generator, device = torch.Generator().manual_seed(seed), torch.get_default_device()
    return lambda *shape: torch.randn(*shape, generator=generator, device="cpu").to(device)


def weights(draw, grad=False, **shapes):
    """Weights laid out as (outputs, inputs), scaled to keep activations near one."""
    return {
        name: (draw(*shape) / math.sqrt(shape[-1])).requires_grad_(grad)
        for name, shape in shapes.items()
    }


def token_ids(seed, vocabulary, *shape):
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randint(vocabulary, shape, generator=generator, device="cpu")
    return draws.to(torch.get_default_device())


@case("torch", "same", grad=True)
def fused_block_against_hand_written():
    """layer_norm, one QKV product and fused causal attention, against each of them written out."""
    draw = sampler(0)
    square = dict.fromkeys(["q", "k", "v", "out"], (16, 16))
    w = weights(draw, grad=True, gain=(16,), bias=(16,), up=(32, 16), down=(16, 32), **square)

    def reference(w, x, target):
        centred = x - x.mean(-1, keepdim=True)
        spread = (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        normed = centred / spread * (1 + w["gain"]) + w["bias"]
        q, k, v = ((normed @ w[name].T).view(2, 6, 2, 8).transpose(1, 2) for name in "qkv")
        scores = q @ k.transpose(-1, -2) / math.sqrt(8)
        probs = (scores + torch.full((6, 6), -math.inf).triu(1)).softmax(-1)
        x = x + (probs @ v).transpose(1, 2).reshape(2, 6, 16) @ w["out"].T
        wide = x @ w["up"].T
        active = 0.5 * wide * (1 + torch.erf(wide / math.sqrt(2)))
        return (x + active @ w["down"].T - target).square().mean()

    def candidate(w, x, target):
        normed = F.layer_norm(x, (16,), 1 + w["gain"], w["bias"])
        packed = F.linear(normed, torch.cat([w["q"], w["k"], w["v"]]))
        q, k, v = packed.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        stream = x + F.linear(mixed.movedim(1, 2).flatten(2), w["out"])
        active = F.gelu(F.linear(stream, w["up"]))
        stream = stream + F.linear(active, w["down"])
        return F.mse_loss(stream, target)

    return Pair(reference, candidate, (w, draw(2, 6, 16).requires_grad_(), draw(2, 6, 16)))


@case("torch", "same", grad=False)
def cached_decode_against_full_forward():
    """One token at a time through a cache written in place, against the whole sequence under a
    causal mask."""
    draw = sampler(1)
    w = weights(draw, q=(16, 16), k=(16, 16), v=(16, 16), out=(16, 16), head=(20, 16))
    table, places = draw(20, 16), draw(7, 16)

    def reference(w, ids):
        x = F.embedding(ids, table) + places
        normed = F.rms_norm(x, (16,), eps=1e-6)
        q, k, v = (F.linear(normed, w[name]).view(7, 2, 8) for name in "qkv")
        scores = torch.einsum("qhd,khd->hqk", q, k) * 8**-0.5
        probs = scores.masked_fill(torch.ones(7, 7, dtype=torch.bool).triu(1), -math.inf).softmax(
            -1
        )
        mixed = torch.einsum("hqk,khd->qhd", probs, v).flatten(1)
        x = x + F.linear(mixed, w["out"])
        return F.linear(x, w["head"]).log_softmax(-1)

    def candidate(w, ids):
        keys, values, rows = table.new_zeros(2, 7, 8), table.new_zeros(2, 7, 8), []
        for t in range(7):
            x = table[ids[t]] + places[t]
            normed = x * (x.square().mean() + 1e-6).rsqrt()
            keys[:, t] = (w["k"] @ normed).view(2, 8)
            values[:, t] = (w["v"] @ normed).view(2, 8)
            query = (w["q"] @ normed).view(2, 8, 1) / math.sqrt(8)
            probs = (keys[:, : t + 1] @ query).softmax(1)
            mixed = (probs * values[:, : t + 1]).sum(1)
            logits = w["head"] @ (x + w["out"] @ mixed.flatten())
            rows.append(logits - logits.logsumexp(0))
        return torch.stack(rows)

    return Pair(reference, candidate, (w, token_ids(1, 20, 7)))


@case("torch", "same", grad=False)
def healthy_bfloat16_copy_of_a_model():
    """Weights and activations are rounded to bfloat16 throughout, and nothing magnifies the
    rounding."""

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.LayerNorm(32), torch.nn.LayerNorm(32)
            self.qkv, self.out = torch.nn.Linear(32, 96), torch.nn.Linear(32, 32)
            self.up, self.down = torch.nn.Linear(32, 64), torch.nn.Linear(64, 32)

        def forward(self, x):
            q, k, v = self.qkv(self.first(x)).chunk(3, -1)
            scores = q @ k.mT / math.sqrt(32)
            mixed = scores.softmax(-1) @ v
            x = x + self.out(mixed)
            wide = self.up(self.second(x))
            return x + self.down(F.silu(wide))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2)
        model = torch.nn.Sequential(
            Block(), Block(), torch.nn.LayerNorm(32), torch.nn.Linear(32, 10)
        ).eval()
    narrow = copy.deepcopy(model).bfloat16()

    def reference(x):
        return model(x)

    def candidate(x):
        return narrow(x.bfloat16()).float()

    return Pair(reference, candidate, (sampler(2)(2, 8, 32),))


@case("torch", "same", grad=True)
def micro_batches_weighted_by_their_tokens():
    """Micro-batches hold unequal numbers of labels, and each mean is weighted by its share of
    them."""
    draw = sampler(3)
    w = weights(draw, grad=True, gate=(24, 12), up=(24, 12), down=(12, 24), head=(15, 12))
    labels = token_ids(3, 15, 6, 8).masked_fill(
        torch.arange(8) >= torch.tensor([8, 7, 2, 1, 5, 3])[:, None], -100
    )

    def reference(w, x, labels):
        normed = F.rms_norm(x, (12,), eps=1e-6)
        gate = F.silu(F.linear(normed, w["gate"]))
        wide = gate * F.linear(normed, w["up"])
        stream = x + F.linear(wide, w["down"])
        logits = F.linear(stream, w["head"])
        log_probs = logits.log_softmax(-1)
        picked = log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return -picked[labels >= 0].mean()

    def candidate(w, x, labels):
        total, tokens = 0.0, (labels != -100).sum()
        for part, wanted in zip(x.split(2), labels.split(2), strict=True):
            rows = part.flatten(0, 1)
            normed = rows / (rows.pow(2).mean(1, keepdim=True) + 1e-6).sqrt()
            gate, up = (normed @ torch.cat([w["gate"], w["up"]]).T).chunk(2, 1)
            stream = torch.addmm(rows, gate * gate.sigmoid() * up, w["down"].T)
            loss = F.cross_entropy(stream @ w["head"].T, wanted.flatten())
            total = total + loss * (wanted != -100).sum() / tokens
        return total

    return Pair(reference, candidate, (w, draw(6, 8, 12), labels))


@case("torch", "different", source="huggingface/transformers#25199", grad=False)
def rotary_halves_against_interleaved_pairs():
    """The same weights are rotated as neighbouring pairs on one side and as two halves on the
    other."""
    draw = sampler(4)
    w = weights(draw, q=(16, 16), k=(16, 16), v=(16, 16), out=(16, 16))

    def reference(w, x):
        normed = F.rms_norm(x, (16,), eps=1e-6)
        q, k, v = (F.linear(normed, w[name]).view(9, 2, 8).transpose(0, 1) for name in "qkv")
        angles = torch.outer(torch.arange(9.0), 100.0 ** (-torch.arange(4.0) / 4))
        cos, sin = angles.cos(), angles.sin()

        def rotate(t):
            a, b = t[..., 0::2], t[..., 1::2]  # <- here
            return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)  # <- here

        mixed = F.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        merged = mixed.transpose(0, 1).reshape(9, 16)
        return x + F.linear(merged, w["out"])

    def candidate(w, x):
        normed = x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        q, k, v = (torch.einsum("ti,hdi->htd", normed, w[name].view(2, 8, 16)) for name in "qkv")
        angles = torch.arange(9.0)[:, None] * torch.exp(
            torch.arange(0.0, 8.0, 2.0) * -math.log(100) / 8
        )
        cos, sin = torch.cos(angles), torch.sin(angles)

        def rotate(t):
            a, b = t.chunk(2, -1)  # <- here
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)  # <- here

        scores = rotate(q) @ rotate(k).mT / math.sqrt(8)
        probs = (scores + torch.full((9, 9), -math.inf).triu(1)).softmax(-1)
        update = torch.einsum("htd,ohd->to", probs @ v, w["out"].view(16, 2, 8))
        return update + x

    return Pair(reference, candidate, (w, draw(9, 16)))


@case("torch", "different", grad=False)
def grouped_heads_tiled_instead_of_repeated():
    """Four query heads share two key heads in the order 0 1 0 1 instead of 0 0 1 1."""
    draw = sampler(5)
    w = weights(draw, q=(24, 20), k=(12, 20), v=(12, 20), out=(20, 24), head=(5, 20))

    def reference(w, x):
        normed = F.layer_norm(x, (20,))
        q = F.linear(normed, w["q"]).view(3, 7, 4, 6).transpose(1, 2)
        k, v = (F.linear(normed, w[name]).view(3, 7, 2, 6).transpose(1, 2) for name in "kv")
        k, v = k.repeat_interleave(2, dim=1), v.repeat_interleave(2, dim=1)  # <- here
        mixed = F.scaled_dot_product_attention(q, k, v)
        stream = x + F.linear(mixed.transpose(1, 2).flatten(2), w["out"])
        pooled = stream.mean(1)
        return F.linear(pooled, w["head"])

    def candidate(w, x):
        variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
        normed = (x - mean) * (variance + 1e-5).rsqrt()
        packed = (normed @ torch.cat([w["q"], w["k"], w["v"]]).T).view(3, 7, 8, 6)
        q, k, v = packed.split([4, 2, 2], dim=2)
        k, v = k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1)  # <- here
        scores = torch.einsum("bqhd,bkhd->bhqk", q * 6**-0.5, k)  # <- here
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        stream = mixed.reshape(3, 7, 24) @ w["out"].T + x
        return (stream @ w["head"].T).sum(1) / 7

    return Pair(reference, candidate, (w, draw(3, 7, 20)))


@case("torch", "different", grad=False)
def left_padding_shifts_positions():
    """The padding is masked rightly but counted as positions, so only the longest prompt is
    unharmed."""
    draw = sampler(6)
    w = weights(draw, mix=(12, 12), q=(12, 12), k=(12, 12), v=(12, 12), head=(18, 12))
    table, places, lengths = draw(18, 12), draw(6, 12) / 2, [6, 4, 3]
    mask = torch.arange(6) >= 6 - torch.tensor(lengths)[:, None]

    def reference(w, ids, mask):
        rows = []
        for row, length in zip(ids, lengths, strict=True):
            words = F.linear(F.embedding(row[-length:], table), w["mix"])
            x = words + places[:length]  # <- here
            normed = F.layer_norm(x, (12,))
            q, k, v = (F.linear(normed, w[name]) for name in "qkv")
            probs = (k @ q[-1] / math.sqrt(12)).softmax(0)
            last = x[-1] + probs @ v
            rows.append(w["head"] @ last)
        return torch.stack(rows).log_softmax(-1)

    def candidate(w, ids, mask):
        words = (table @ w["mix"].T)[ids]
        positions = torch.arange(6).expand(3, 6)  # <- here
        x = words + F.embedding(positions, places)  # <- here
        centred = x - x.mean(-1, keepdim=True)
        normed = centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        q, k, v = (normed @ w[name].T for name in "qkv")
        mixed = F.scaled_dot_product_attention(q[:, -1:], k, v, attn_mask=mask[:, None])
        logits = (x[:, -1] + mixed[:, 0]) @ w["head"].T
        return logits - logits.logsumexp(-1, keepdim=True)

    return Pair(reference, candidate, (w, token_ids(6, 18, 3, 6) * mask, mask))


@case("torch", "different", source="huggingface/transformers#24725", grad=False)
def mean_of_micro_batch_means():
    """Every micro-batch counts alike, although one holds four times the labels of another."""
    draw = sampler(7)
    w = weights(draw, hidden=(20, 10), bias=(20,), head=(14, 20))
    labels = token_ids(7, 14, 6, 8).masked_fill(
        torch.arange(8) >= torch.tensor([8, 8, 1, 3, 6, 2])[:, None], -100
    )

    def reference(w, x, labels):
        hidden = F.gelu(F.linear(x, w["hidden"], w["bias"]))
        normed = F.layer_norm(hidden, (20,))
        logits = F.linear(normed, w["head"])
        losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
        count = (labels != -100).sum()
        loss = losses.sum() / count  # <- here
        decay = w["hidden"].square().sum() + w["head"].square().sum()
        objective = loss + 1e-3 * decay
        return objective / math.log(2)

    def candidate(w, x, labels):
        sums, counts = [], []
        for part, wanted in zip(x.chunk(3), labels.chunk(3), strict=True):
            wide = part @ w["hidden"].T + w["bias"]
            hidden = wide * torch.special.ndtr(wide)
            logits = F.layer_norm(hidden, (20,)) @ w["head"].T
            picked = logits.gather(-1, wanted.clamp(min=0).unsqueeze(-1)).squeeze(-1)
            sums.append(((logits.logsumexp(-1) - picked) * (wanted >= 0)).sum())
            counts.append((wanted >= 0).sum())
        loss = (torch.stack(sums) / torch.stack(counts)).mean()  # <- here
        flat = torch.cat([w["hidden"].flatten(), w["head"].flatten()])
        objective = loss + flat.dot(flat) / 1000
        return objective * math.log2(math.e)

    return Pair(reference, candidate, (w, draw(6, 8, 10), labels))


@case("torch", "different", grad=False)
def tiled_product_drops_the_ragged_block():
    """Tiles of 16 cover 48 of the 50 inner columns."""
    draw = sampler(8)
    w = weights(draw, gate=(50, 12), up=(50, 12), down=(12, 50), head=(6, 12))

    def reference(w, x):
        normed = F.rms_norm(x, (12,), eps=1e-6)
        gate = F.silu(F.linear(normed, w["gate"]))
        wide = gate * F.linear(normed, w["up"])
        update = F.linear(wide, w["down"])  # <- here
        stream = x + update
        final = F.rms_norm(stream, (12,), eps=1e-6)
        logits = F.linear(final, w["head"])
        return logits.softmax(-1)

    def candidate(w, x):
        normed = x / (x.pow(2).sum(-1, keepdim=True) / 12 + 1e-6).sqrt()
        gate, up = (normed @ torch.cat([w["gate"], w["up"]]).T).split(50, -1)
        wide = gate * up / (1 + (-gate).exp())
        update = torch.zeros_like(x)
        for tile in range(wide.shape[1] // 16):  # <- here
            span = slice(16 * tile, 16 * tile + 16)
            update += wide[:, span] @ w["down"][:, span].T  # <- here
        stream = update + x
        logits = stream @ w["head"].T * (stream.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        raised = (logits - logits.amax(-1, keepdim=True)).exp()
        return raised / raised.sum(-1, keepdim=True)

    return Pair(reference, candidate, (w, draw(9, 12)))


@case("torch", "different", grad=True)
def norm_backward_omits_the_variance_term():
    """The values agree; the hand-written backward treats the spread as a constant."""
    draw = sampler(9)
    w = weights(draw, grad=True, first=(16, 8), second=(16, 16), gain=(16,), head=(5, 16))

    class Normalize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            centred = x - x.mean(-1, keepdim=True)
            inverse = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
            unit = centred * inverse
            ctx.save_for_backward(unit, inverse)
            return unit

        @staticmethod
        def backward(ctx, grad):
            _, inverse = ctx.saved_tensors
            projected = grad - grad.mean(-1, keepdim=True)  # <- here
            return projected * inverse  # <- here

    def reference(w, x, labels):
        hidden = F.linear(x, w["first"]).tanh()
        update = F.silu(F.linear(hidden, w["second"]))
        stream = hidden + update
        unit = F.layer_norm(stream, (16,))  # <- here
        scaled = unit * (1 + w["gain"])
        active = F.softplus(scaled)
        logits = F.linear(active, w["head"])
        return F.cross_entropy(logits, labels)

    def candidate(w, x, labels):
        hidden = 2 * torch.sigmoid(2 * x @ w["first"].T) - 1
        wide = hidden @ w["second"].T
        stream = torch.addcmul(hidden, wide, wide.sigmoid())
        unit = Normalize.apply(stream)
        scaled = unit + unit * w["gain"]
        logits = scaled.exp().log1p() @ w["head"].T
        losses = logits.logsumexp(1) - logits[torch.arange(6), labels]
        return losses.mean()

    return Pair(reference, candidate, (w, draw(6, 8).requires_grad_(), token_ids(9, 5, 6)))


@case("torch", "different", grad=False)
def column_of_predictions_broadcasts_in_the_loss():
    """Predictions of shape (n, 1) minus targets of shape (n,) compare every row with every
    target."""
    draw = sampler(10)
    w = weights(draw, hidden=(16, 5), bias=(16,), head=(1, 16))
    features = draw(12, 5)

    def reference(w, x, y):
        standard = (x - x.mean(0)) / x.std(0)
        hidden = F.elu(F.linear(standard, w["hidden"], w["bias"]))
        predicted = F.linear(hidden, w["head"]).squeeze(1)
        targets = y.log1p()
        errors = predicted - targets  # <- here
        fit = errors.square().mean()
        penalty = w["hidden"].abs().mean()
        return fit + 0.1 * penalty

    def candidate(w, x, y):
        spread, mean = torch.std_mean(x, 0)
        wide = torch.addmm(w["bias"], (x - mean) / spread, w["hidden"].T)
        hidden = torch.where(wide > 0, wide, wide.expm1())
        predicted = hidden @ w["head"].T
        targets = torch.log(1 + y)
        errors = predicted - targets  # <- here
        fit = (errors * errors).sum() / errors.numel()
        penalty = torch.linalg.vector_norm(w["hidden"], 1) / w["hidden"].numel()
        return torch.add(fit, penalty, alpha=0.1)

    return Pair(reference, candidate, (w, features, (features[:, 0] + draw(12) / 4).exp()))


@case("torch", "precision", source="EleutherAI/gpt-neox#1003", grad=False)
def rotary_angles_in_bfloat16_at_long_positions():
    """Both models run in bfloat16, but one forms its angles in it too, where positions near 3000
    are 16 apart."""
    draw = sampler(11)
    w = {
        name: value.bfloat16() for name, value in weights(draw, qkv=(48, 16), out=(16, 16)).items()
    }

    def reference(w, x, positions):
        normed = F.rms_norm(x, (16,), eps=1e-6)
        q, k, v = F.linear(normed, w["qkv"]).chunk(3, -1)
        rates = 1000.0 ** (-torch.arange(8.0) / 8)
        angles = torch.outer(positions.float(), rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = (t * cos + torch.cat([-t[:, 8:], t[:, :8]], -1) * sin for t in (q, k))
        mixed = F.scaled_dot_product_attention(q[None], k[None], v[None])[0]
        return x + F.linear(mixed, w["out"])

    def candidate(w, x, positions):
        normed = (x.float() * (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(
            x.dtype
        )
        q, k, v = (normed @ part.T for part in w["qkv"].split(16))
        rates = 1 / 1000.0 ** (torch.arange(0.0, 16.0, 2.0) / 16)
        angles = positions.to(x.dtype)[:, None] * rates.to(x.dtype)  # <- here
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        q, k = (
            torch.cat([a * cos - b * sin, b * cos + a * sin], -1)
            for a, b in (q.chunk(2, -1), k.chunk(2, -1))
        )
        probs = (q @ k.T / 4).softmax(-1, dtype=torch.float32).to(x.dtype)
        return torch.addmm(x, probs @ v, w["out"].T)

    return Pair(reference, candidate, (w, draw(12, 16).bfloat16(), torch.arange(3000, 3012)))


@case("torch", "compiler", grad=False)
def custom_op_hides_that_it_writes():
    """It declares no mutation and returns nothing, so the compiler drops it."""
    draw = sampler(12)
    w = weights(draw, up=(12, 6), down=(3, 12))

    @torch.library.custom_op("cases::cap_", mutates_args=())
    def cap_(x: torch.Tensor) -> None:
        x.clamp_(max=0.5)  # <- here

    cap_.register_fake(lambda x: None)

    def block(w, x):
        hidden = F.linear(x, w["up"])
        gated = F.silu(hidden)
        cap_(gated)  # <- here
        out = F.linear(gated, w["down"])
        return out.log_softmax(-1)

    return Pair(block, torch.compile(block), (w, draw(5, 6)))
