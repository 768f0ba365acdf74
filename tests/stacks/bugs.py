"""Bugs to plant in a model. Each maps an activation of either framework to one of its shape."""

import jax
import jax.numpy as jnp
import torch


def _namespace(x):
    return torch if isinstance(x, torch.Tensor) else jnp


def no_bug(x):
    return x


def nan_in_forward(x):
    return x + _namespace(x).log(-1 - x * x)  # <- here


def nan_in_backward(x):
    return x + _namespace(x).sqrt(x - x)  # <- here


NANS = {"forward": nan_in_forward, "backward": nan_in_backward}


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


@jax.custom_vjp
def _doubled(x):
    return x


_doubled.defvjp(lambda x: (x, None), lambda _, grad: (2 * grad,))


def wrong_gradient(x):
    return _Doubled.apply(x) if isinstance(x, torch.Tensor) else _doubled(x)


def upcast(x):
    # Autocast excuses float32, and JAX has no float64 by default.
    if isinstance(x, torch.Tensor):
        low, table = x, torch.ones(1, dtype=torch.float64)
    else:
        low, table = x.astype(jnp.bfloat16), jnp.ones(1, jnp.float32)
    promoted = low * table  # <- here
    return promoted.to(x.dtype) if isinstance(x, torch.Tensor) else promoted


def lost_digits(x):
    # In float32 whatever the dtype, so that nothing overflows. One bit is left after the point.
    single = x.float() if isinstance(x, torch.Tensor) else x
    coarse = _namespace(x).abs(single + 2.0**22) - 2.0**22  # <- here
    return coarse.to(x.dtype) if isinstance(x, torch.Tensor) else coarse


def silent_ratio(x):
    return x / jnp.sqrt(1 + jnp.abs(x))


def printed_ratio(x):
    """XLA turns a division by a square root into `rsqrt`, unless something else reads it."""
    root = jnp.sqrt(1 + jnp.abs(x))
    jax.debug.print("{}", root)  # <- here
    return x / root


def plant(bug, module):
    """Apply `bug` to the output of a PyTorch module, and return the hook's handle."""
    return module.register_forward_hook(lambda module, inputs, output: bug(output))
