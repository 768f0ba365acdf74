"""PyTorch programs whose derivatives are known to be right, wrong, or a valid choice at a kink."""

import math

import torch

from tests.cases.casebook import case


@case("torch", "wrong", source="nntrainer/nntrainer#705", culprit=1, kind="transposed")
def linear_weight_transposed():
    """The weight's gradient is transposed, which a square weight hides from the shape check."""

    class Linear(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return x @ w.T

        @staticmethod
        def backward(ctx, g):
            x, w = ctx.saved_tensors
            return g @ w, x.T @ g

    rng = torch.Generator(torch.get_default_device()).manual_seed(1)
    x = torch.randn(3, 4, generator=rng, requires_grad=True)
    w = torch.randn(4, 4, generator=rng, requires_grad=True)
    return Linear.apply, (x, w)


@case("torch", "wrong", source="SeanNaren/warp-ctc#69", culprit=0, kind="upstream")
def cross_entropy_ignores_upstream():
    """The backward never multiplies by the incoming gradient, so it is right only when that is
    1."""

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits, labels):
            logp = logits.log_softmax(-1)
            hot = torch.nn.functional.one_hot(labels, logits.shape[-1])
            ctx.save_for_backward(logp.exp() - hot)
            return -(logp * hot).sum()

        @staticmethod
        def backward(ctx, g):
            return ctx.saved_tensors[0].clone(), None

    rng = torch.Generator(torch.get_default_device()).manual_seed(2)
    logits = torch.randn(4, 5, generator=rng, dtype=torch.float64, requires_grad=True)
    return Loss.apply, (logits, torch.tensor([0, 3, 3, 1]))


@case("torch", "wrong", source="pytorch/pytorch#1631", culprit=1, kind="duplicates")
def lookup_overwrites_repeated_rows():
    """A row that is looked up twice keeps one of its two contributions."""

    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx, ids, table):
            ctx.ids, ctx.shape = ids, table.shape
            return table[ids]

        @staticmethod
        def backward(ctx, g):
            total = g.new_zeros(ctx.shape)
            total[ctx.ids] += g
            return None, total

    rng = torch.Generator(torch.get_default_device()).manual_seed(4)
    table = torch.randn(6, 3, generator=rng, requires_grad=True)
    return Lookup.apply, (torch.tensor([4, 1, 5, 1, 0]), table)


@case("torch", "wrong", source="pytorch/pytorch#47671", culprit=0, kind="branch")
def elu_branch_read_from_output():
    """The branch is picked by the output's sign, which is wrong for negative inputs when alpha is
    negative."""

    class Elu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, alpha):
            y = torch.where(x > 0, x, alpha * x.expm1())
            ctx.save_for_backward(y)
            ctx.alpha = alpha
            return y

        @staticmethod
        def backward(ctx, g):
            (y,) = ctx.saved_tensors
            return torch.where(y > 0, g, g * (y + ctx.alpha)), None

    x = torch.tensor([0.4, 1.7, 2.2, -0.9, 0.8, 3.1], dtype=torch.float64, requires_grad=True)
    return Elu.apply, (x, -0.5)


@case("torch", "wrong", culprit=0, kind="one-element")
def row_energy_skips_last_element():
    """An off-by-one bound leaves the last of 10,000 gradient entries at zero."""

    class RowEnergy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return (x * x).mean(1)

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            full = (g[:, None] * 2 * x / x.shape[1]).reshape(-1)
            out = torch.zeros_like(full)
            out[: len(full) - 1] = full[: len(full) - 1]
            return out.reshape(x.shape)

    rng = torch.Generator(torch.get_default_device()).manual_seed(7)
    x = torch.rand(100, 100, generator=rng) + 0.5
    return RowEnergy.apply, (x.requires_grad_(),)


@case("torch", "wrong", source="pytorch/pytorch#198017", culprit=0, mode="forward", kind="jvp")
def matrix_square_jvp_commutes():
    """The backward is right; the forward rule treats the matrix and its tangent as commuting."""

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(a):
            return a @ a

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)
            ctx.save_for_forward(*inputs)

        @staticmethod
        def backward(ctx, g):
            (a,) = ctx.saved_tensors
            return g @ a.T + a.T @ g

        @staticmethod
        def jvp(ctx, t):
            (a,) = ctx.saved_tensors
            return 2 * a @ t

    rng = torch.Generator(torch.get_default_device()).manual_seed(9)
    return Square.apply, (
        torch.randn(3, 3, generator=rng, dtype=torch.float64, requires_grad=True),
    )


@case("torch", "wrong", source="linkedin/Liger-Kernel#376", culprit=1, kind="mutation")
def backward_overwrites_shared_gradient():
    """The backward scales its incoming gradient in place, which corrupts the skip branch that
    shares it."""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, g):
            return g.mul_(ctx.saved_tensors[0].cos())

    def fn(x, skip):
        side = skip.tanh()
        return 0.5 * (Sine.apply(x) + side)

    rng = torch.Generator(torch.get_default_device()).manual_seed(10)
    return fn, tuple(torch.randn(5, generator=rng, requires_grad=True) for _ in range(2))


@case("torch", "wrong", source="unslothai/unsloth#10617", culprit=0, kind="cotangent-layout")
def backward_assumes_row_major_gradient():
    """The backward reads its incoming gradient in memory order: wrong whenever that arrives
    column-major."""

    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = x.exp()
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, g):
            as_stored = g.clone().as_strided(g.shape, (g.shape[1], 1))
            return as_stored * ctx.saved_tensors[0]

    rng = torch.Generator(torch.get_default_device()).manual_seed(11)
    return Exp.apply, (torch.randn(3, 4, generator=rng, dtype=torch.float64, requires_grad=True),)


@case("torch", "wrong", culprit=0, kind="one-percent")
def variance_divisor_off_by_one():
    """The float32-only forward divides by 99 and the backward by 100, so the gradient is 1% too
    small."""

    class Variance(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            centred = x.float() - x.float().mean()
            ctx.save_for_backward(centred)
            return (centred.square().sum() / (len(x) - 1)).to(x.dtype)

        @staticmethod
        def backward(ctx, g):
            (centred,) = ctx.saved_tensors
            return g * (2 * centred / len(centred)).to(g.dtype)

    rng = torch.Generator(torch.get_default_device()).manual_seed(13)
    return Variance.apply, (torch.randn(100, generator=rng, requires_grad=True),)


@case("torch", "wrong", culprit=0, kind="tiny-gradient")
def weak_penalty_missing_factor_two():
    """The gradient is half what it should be, and all of it is of order 1e-7."""

    class Penalty(torch.autograd.Function):
        @staticmethod
        def forward(ctx, w):
            ctx.save_for_backward(w)
            return 1e-7 * w.square().sum()

        @staticmethod
        def backward(ctx, g):
            return g * 1e-7 * ctx.saved_tensors[0]

    rng = torch.Generator(torch.get_default_device()).manual_seed(14)
    return Penalty.apply, (torch.randn(8, generator=rng, dtype=torch.float64, requires_grad=True),)


@case("torch", "wrong", culprit=0, kind="bad-subgradient")
def leaky_relu_both_masks_at_zero():
    """Both masks hold at zero, so the slope there is 1.2, outside the one-sided range of 0.2 to
    1."""

    class Leaky(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.where(x > 0, x, 0.2 * x)

        @staticmethod
        def backward(ctx, g):
            (x,) = ctx.saved_tensors
            return g * (x >= 0) + 0.2 * g * (x <= 0)

    return Leaky.apply, (torch.tensor([-1.5, 0.0, 0.7, 0.0, 2.0], requires_grad=True),)


@case("torch", "wrong", culprit=(0, 1), kind="swapped")
def blend_gradients_swapped():
    """The gradients of the two blended tensors are returned in each other's place."""

    class Blend(torch.autograd.Function):
        @staticmethod
        def forward(ctx, start, end, t):
            ctx.save_for_backward(start, end, t)
            return start + t * (end - start)

        @staticmethod
        def backward(ctx, g):
            start, end, t = ctx.saved_tensors
            return g * t, g * (1 - t), g * (end - start)

    rng = torch.Generator(torch.get_default_device()).manual_seed(18)
    return Blend.apply, tuple(torch.rand(5, generator=rng, requires_grad=True) for _ in range(3))


@case("torch", "ok", source="pytorch/pytorch#8659", kind="float32")
def standardize_rows_float32():
    """A hand-written backward for row standardization is right in float32."""

    class Standardize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            inv = (x.var(-1, correction=0, keepdim=True) + 1e-5).rsqrt()
            y = (x - x.mean(-1, keepdim=True)) * inv
            ctx.save_for_backward(y, inv)
            return y

        @staticmethod
        def backward(ctx, g):
            y, inv = ctx.saved_tensors
            return inv * (g - g.mean(-1, keepdim=True) - y * (g * y).mean(-1, keepdim=True))

    rng = torch.Generator(torch.get_default_device()).manual_seed(19)
    return Standardize.apply, (torch.randn(3, 8, generator=rng, requires_grad=True),)


@case("torch", "ok", kind="inner-float32")
def rms_norm_computes_in_float32():
    """The gradient is right; the body computes in float32 whatever dtype it is given."""

    def fn(x, gain):
        h = x.float()
        h = h * (h.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
        return gain * h.to(x.dtype)

    rng = torch.Generator(torch.get_default_device()).manual_seed(21)
    return fn, tuple(
        torch.randn(shape, generator=rng, requires_grad=True) for shape in [(3, 8), (8,)]
    )


@case("torch", "ok", kind="float16")
def log_softmax_float16():
    """The native derivative of log-softmax is right to float16 rounding."""
    rng = torch.Generator(torch.get_default_device()).manual_seed(23)
    return (lambda x: x.log_softmax(-1)), (
        torch.randn(3, 5, generator=rng).half().requires_grad_(),
    )


@case("torch", "ok", kind="large-scale")
def orbit_radius_in_metres():
    """The gradient of a length is right at coordinates of order 1e11."""
    rng = torch.Generator(torch.get_default_device()).manual_seed(24)
    position = 1.5e11 * torch.randn(4, 3, generator=rng, dtype=torch.float64)
    return (lambda p: torch.linalg.vector_norm(p, dim=-1)), (position.requires_grad_(),)


@case("torch", "ok", kind="domain-edge")
def entropy_with_rare_outcome():
    """The gradient is right although one probability is only 3e-8 from the edge of the
    logarithm's domain."""
    p = torch.tensor([0.6, 0.3, 0.0999, 1e-4, 3e-8], dtype=torch.float64, requires_grad=True)
    return (lambda p: -(p * p.log()).sum()), (p,)


@case("torch", "ok", kind="high-frequency")
def ultrasound_tone():
    """The gradient of a 40 kHz tone with respect to time in seconds is right."""
    rng = torch.Generator(torch.get_default_device()).manual_seed(28)
    t = torch.rand(8, generator=rng, dtype=torch.float64, requires_grad=True)
    return (lambda t: (2 * math.pi * 40_000 * t).sin()), (t,)


@case("torch", "ok", source="Aifred-Health/VulcanAI#102", kind="pytree")
def dict_in_dict_out():
    """Native derivatives are right; the parameters arrive in a dict and the results leave in
    one."""

    def fn(params, x):
        hidden = (x @ params["w"] + params["b"]).tanh()
        return {"hidden": hidden, "loss": hidden.square().mean()}

    rng = torch.Generator(torch.get_default_device()).manual_seed(29)
    w, b, x = (
        torch.randn(shape, generator=rng, requires_grad=True) for shape in [(3, 4), (4,), (2, 3)]
    )
    return fn, ({"w": w, "b": b}, x)


@case("torch", "ok", source="pytorch/pytorch#60180", kind="complex")
def complex_product_with_conjugates():
    """A hand-written complex product conjugates as PyTorch's convention requires."""

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.save_for_backward(a, b)
            return a * b

        @staticmethod
        def backward(ctx, g):
            a, b = ctx.saved_tensors
            return g * b.conj(), g * a.conj()

    rng = torch.Generator(torch.get_default_device()).manual_seed(31)
    args = tuple(
        torch.randn(4, generator=rng, dtype=torch.complex128, requires_grad=True) for _ in range(2)
    )
    return Product.apply, args


@case("torch", "ok", mode="forward", kind="jvp")
def matrix_inverse_both_rules():
    """The forward and backward rules of a hand-written matrix inverse are both right."""

    class Inverse(torch.autograd.Function):
        @staticmethod
        def forward(a):
            return torch.linalg.inv(a)

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)
            ctx.save_for_forward(output)

        @staticmethod
        def backward(ctx, g):
            (y,) = ctx.saved_tensors
            return -y.T @ g @ y.T

        @staticmethod
        def jvp(ctx, t):
            (y,) = ctx.saved_tensors
            return -y @ t @ y

    rng = torch.Generator(torch.get_default_device()).manual_seed(33)
    a = torch.randn(3, 3, generator=rng, dtype=torch.float64) + 4 * torch.eye(3)
    return Inverse.apply, (a.requires_grad_(),)


@case("torch", "kink", source="pytorch/pytorch#114234", kind="relu")
def relu_on_zero_padding():
    """The padded entries sit exactly on the corner, where a slope of 0 is a valid subgradient."""
    x = torch.tensor(
        [[1.2, -0.4, 0.0, 0.0], [0.3, 2.0, -1.1, 0.0]], dtype=torch.float64, requires_grad=True
    )
    return (lambda x: x.relu()), (x,)


@case("torch", "kink", source="pytorch/pytorch#184574", kind="clip")
def clamp_on_saturated_pixels():
    """Pixels of exactly 0 and 1 sit on the clamp's corners, where either one-sided slope is
    valid."""
    x = torch.tensor([0.0, 0.35, 1.0, 1.4, -0.2, 0.8], requires_grad=True)
    return (lambda x: x.clamp(0, 1).exp()), (x,)


@case("torch", "ok", kind="random")
def dropout_is_on():
    """Each call draws a new mask unless the random state is replayed."""

    def fn(x):
        return torch.nn.functional.dropout(x.tanh(), 0.3)

    return fn, (torch.linspace(-2, 2, 40, requires_grad=True),)


@case("torch", "wrong", culprit=None, kind="captured")
def captured_gain_is_averaged():
    """The faulty gradient belongs to a parameter that is no argument."""

    class Gain(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.save_for_backward(x, gain)
            return x * gain

        @staticmethod
        def backward(ctx, g):
            x, gain = ctx.saved_tensors
            return g * gain, (g * x).mean(0)

    gain = torch.nn.Parameter(torch.tensor([0.5, 2.0]))
    return lambda x: Gain.apply(x, gain), (torch.arange(1.0, 7.0).reshape(3, 2).requires_grad_(),)
