"""Runs a PyTorch call as it is, or op by op with a label on each NaN and infinity."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch.arguments import invoke, named_leaves, stand_ins
from edgewise._backends.torch.arrays import dtype_of, host, is_finite, is_floating
from edgewise._backends.torch.follower import Follower
from edgewise._backends.torch.modes import uncompiled
from edgewise._backends.torch.sources import graph_leaves
from edgewise._backends.torch.walk import in_this_thread
from edgewise._backends.torch.world import World, protected, short_path, state_after
from edgewise._checks.nonfinite.loss import Grad, pick_loss
from edgewise._checks.nonfinite.tracker import BORN_HERE, Labels, Result, Tracker
from edgewise._core.call import Call, place_name, result_name

_SKIPPED = (
    "GradScaler found an infinity in the scaled gradients and skipped this step, as it is meant "
    "to now and then. If it does so at every step, look for the origin with the scaler disabled."
)


def run_plainly(call: Call, grad: Grad) -> tuple[list[Result], list[str], Grad]:
    """The results that are not finite, notes, and `grad`."""
    return *_run(call, grad, nullcontext(), lambda _: BORN_HERE), grad


def follow_nonfinite(call: Call, grad: Grad) -> tuple[Tracker, list[Result]]:
    follower = Follower(call)
    with uncompiled(), in_this_thread():
        return follower.tracker, _run(call, grad, follower, follower.labels_of_result)[0]


def _run(
    call: Call, grad: Grad, watch: AbstractContextManager[Any], labels_of: Callable[[Any], Labels]
) -> tuple[list[Result], list[str]]:
    scalers = [p.item for p in call.reached if isinstance(p.item, torch.amp.GradScaler)]
    scales, leaves = [scaler.get_scale() for scaler in scalers], stand_ins(call)
    with protected(call) as world:
        with watch, torch.enable_grad() if grad else nullcontext():
            returned = invoke(call, leaves)
            gradients = _gradients(call, world, leaves, grad, returned) if grad else {}
        is_skipped = any(map(_has_skipped, scalers, scales))
        changed, left_in_grad = state_after(call)
        named = {result_name(path): item for path, item in named_leaves(returned)}
        gradients = gradients or ({} if is_skipped else left_in_grad)
        bad = {name: item for name, item in named.items() if not is_finite(item)}
        bad |= {n: t for n, t in changed.items() if not is_finite(t) and world.has_changed(t)}
        bad |= {name: gradient for name, gradient in gradients.items() if not is_finite(gradient)}
        results = [
            Result(name, host(item), dtype_of(item), labels_of(item), name in gradients)
            for name, item in bad.items()
        ]
    return results, [_SKIPPED] * is_skipped


def _gradients(
    call: Call, world: World, leaves: dict[int, Tensor], grad: Grad, returned: Any
) -> dict[str, Tensor]:
    def floating(result: Any) -> list[Tensor]:
        return [x for _, x in named_leaves(result) if isinstance(x, Tensor) and is_floating(x)]

    loss = pick_loss(grad, returned, floating)
    inputs = list(_differentiated(call, leaves, loss))
    call.require_inputs([argnum for argnum, _, _ in inputs], "a tensor with requires_grad=True")
    if not loss.requires_grad:
        raise ValueError("grad needs a result that requires a gradient, and this one does not")
    for tensor in graph_leaves([loss]):
        world.set_grad_aside(tensor)
    # A reentrant checkpoint refuses autograd.grad. Part of the graph may be the caller's.
    loss.backward(retain_graph=any(not tensor.is_leaf for tensor in world.tensors.values()))
    return {
        f"the gradient of {place_name(argnum, path)}": tensor.grad
        for argnum, path, tensor in inputs
        if tensor.grad is not None
    }


def _differentiated(
    call: Call, leaves: dict[int, Tensor], loss: Tensor
) -> Iterator[tuple[int | None, str, Tensor]]:
    named = set()
    for item, argnum, path, _ in call.reached:
        tensor = leaves.get(id(item), item)
        if isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf:
            named.add(id(tensor))
            if call.selects(argnum):
                yield argnum, short_path(path), tensor
    unnamed = [tensor for tensor in graph_leaves([loss]) if id(tensor) not in named]
    for number, tensor in enumerate(unnamed if call.selects(None) else ()):
        yield None, f"captured tensor {number}", tensor


def _has_skipped(scaler: Any, scale_before: float) -> bool:
    # Once update() has run, only the lowered scale shows it.
    states = getattr(scaler, "_per_optimizer_states", {}).values()
    found = [flag.item() for state in states for flag in state["found_inf_per_device"].values()]
    return any(found) or scaler.get_scale() < scale_before
