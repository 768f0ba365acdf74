"""Lets one test be written for both frameworks."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from edgewise import check_grad

check = partial(check_grad, raise_exception=False)


class Torch:
    xp = torch
    stop = staticmethod(torch.detach)
    relu = staticmethod(torch.relu)
    # The default device does not apply inside `backward`, or in another thread.
    device = torch.get_default_device()

    def array(self, values, dtype="float32"):
        options = {"dtype": getattr(torch, dtype), "device": self.device}
        return torch.tensor(np.asarray(values), **options).requires_grad_()

    def constant(self, values, dtype="float32"):
        return self.array(values, dtype).detach()

    def cast(self, x, dtype):
        return x.to(getattr(torch, dtype))

    def sort(self, x):
        return x.sort().values

    def with_backward(self, forward, backward):
        """`backward(cotangent, *inputs)` returns one gradient, or a tuple of them."""

        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(ctx, *inputs):
                ctx.save_for_backward(*inputs)
                return forward(*inputs)

            @staticmethod
            def backward(ctx, grad):
                return backward(grad, *ctx.saved_tensors)

        return Custom.apply

    def with_slope(self, forward, slope):
        """An elementwise function whose derivative is `slope`, in forward and reverse mode."""

        class Custom(torch.autograd.Function):
            @staticmethod
            def forward(x):
                return forward(x)

            @staticmethod
            def setup_context(ctx, inputs, output):
                ctx.save_for_backward(*inputs)
                ctx.save_for_forward(*inputs)

            @staticmethod
            def backward(ctx, grad):
                return (grad * slope(*ctx.saved_tensors)).to(grad.dtype)

            jvp = backward

        return Custom.apply

    def in_numpy(self, function, dtype):
        """A kernel that the framework cannot see into, and that takes one dtype only."""

        def kernel(x):
            assert x.dtype == getattr(torch, dtype), f"the kernel takes {dtype}"
            return torch.as_tensor(function(x.numpy(force=True)), device=x.device)

        return kernel

    def on_host(self, function, *xs):
        """Applies a NumPy function in float64, and casts the result to the first array's dtype."""
        result = function(*(x.double().numpy(force=True) for x in xs))
        return torch.as_tensor(result.astype(float)).to(xs[0])


class Jax:
    xp = jnp
    stop = staticmethod(jax.lax.stop_gradient)
    relu = staticmethod(jax.nn.relu)
    sort = staticmethod(jnp.sort)

    def array(self, values, dtype="float32"):
        if dtype in ("float64", "complex128"):
            jax.config.update("jax_enable_x64", True)
        return jnp.asarray(np.asarray(values), dtype)

    constant = array

    def cast(self, x, dtype):
        return x.astype(dtype)

    def with_backward(self, forward, backward):
        def pull_back(inputs, grad):
            gradients = backward(grad, *inputs)
            return gradients if isinstance(gradients, tuple) else (gradients,)

        custom = jax.custom_vjp(lambda *inputs: forward(*inputs))
        custom.defvjp(lambda *inputs: (forward(*inputs), inputs), pull_back)
        return custom

    def with_slope(self, forward, slope):
        custom = jax.custom_jvp(lambda x: forward(x))
        custom.defjvps(lambda tangent, _, x: (tangent * slope(x)).astype(tangent.dtype))
        return custom

    def in_numpy(self, function, dtype):
        def kernel(x):
            assert x.dtype == dtype, f"the kernel takes {dtype}"
            result = jax.ShapeDtypeStruct(x.shape, dtype)
            return jax.pure_callback(lambda x: function(np.asarray(x)), result, x)

        return kernel

    def on_host(self, function, *xs):
        def run(*xs):
            return function(*(np.asarray(x, float) for x in xs)).astype(like.dtype)

        like = jax.ShapeDtypeStruct(xs[0].shape, xs[0].dtype)
        return jax.pure_callback(run, like, *xs)


FRAMEWORKS = {"torch": Torch(), "jax": Jax()}
both_modes = pytest.mark.parametrize("mode", ["reverse", "forward"])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)
