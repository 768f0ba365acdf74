"""Runs PyTorch code in higher precision than it asks for."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edgewise._backends.torch import compat, kernels
from edgewise._backends.torch.arrays import dtype_of, is_plain, tensors_in, wider_dtypes
from edgewise._backends.torch.attention import dropped
from edgewise._backends.torch.equivalents import equivalent_of
from edgewise._backends.torch.ops import Op
from edgewise._checks.grad.in_torch.sampling import RandomDtypes
from edgewise._checks.grad.masks import MASKED
from edgewise._core.dtypes import FLOAT32, FLOAT64, Precision, narrowest
from edgewise._core.ops import Observer

# An op, and the shape of one of its results or operands.
OpAndShape = tuple[Any, torch.Size]

_FLOAT32_MAX = torch.finfo(torch.float32).max
# Autocast leaves float64 alone, so a shadow lacks its casts. They matter where terms may cancel.
_ACCUMULATING = ("sum", "mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")
# Each of these may add up many thousands of terms, as over a vocabulary or the tokens of a batch.
_LONG_SUMS = {
    *_ACCUMULATING,
    *("dot", "mv", "addmv", "mean", "cumsum", "logsumexp", "linalg_vector_norm"),
    *("softmax", "log_softmax", "softmax_backward_data", "log_softmax_backward_data"),
    *("index_add", "scatter_add", "embedding_dense_backward"),
}
_DOWNCAST = {torch.float64: torch.float32, torch.complex128: torch.complex64}


class Dtypes:
    """An observer that keeps the narrowest dtype of each op's results and operands, by shape."""

    def __init__(self) -> None:
        self.seen: dict[OpAndShape, Precision] = {}
        self.operands: dict[OpAndShape, Precision] = {}

    def __call__(self, op: Op) -> Any:
        result = op.run()
        for known, values in ((self.seen, op.outputs(result)), (self.operands, op.operands)):
            for tensor in tensors_in(values):
                key = op.name, tensor.shape
                known[key] = narrowest([dtype_of(tensor), known.get(key, FLOAT64).name])
        return result


def rounding_to(dtypes: Dtypes, otherwise: Precision, observer: Observer) -> Observer:
    """Rounds what an upcast op gives, as the same op did in the run that `dtypes` saw."""

    def as_cast(op: Op, operand: Any) -> Any:
        if not (isinstance(operand, Tensor) and is_plain(operand) and operand.is_floating_point()):
            return operand
        precision = dtypes.operands.get((op.name, operand.shape), FLOAT64)
        return _rounded(operand, precision) if precision.eps > FLOAT32.eps else operand

    def rounding(op: Op) -> Any:
        if op.name in _ACCUMULATING and not op.written:
            op = op.on(map(partial(as_cast, op), op.operands))
        result = observer(op)
        for tensor in () if op.is_view or op.is_uninitialized else tensors_in(op.outputs(result)):
            if is_plain(tensor) and not compat.overlaps_itself(tensor):
                precision = dtypes.seen.get((op.name, tensor.shape), otherwise)
                parts = torch.view_as_real(tensor) if tensor.is_complex() else tensor
                parts.copy_(_rounded(parts, precision))
        return result

    return rounding


def summing_in_float32(dtypes: Dtypes, observer: Observer) -> Observer:
    """Leaves each sum that was made in float32 to the float32 kernel.

    That rounds at every term, which in a long sum comes to far more than one rounding of the
    result. The kernels for 16 bits add in float32, so one rounding describes them well.
    """

    def was_float32(op: Op, tensor: Tensor) -> bool:
        return tensor.dtype in _DOWNCAST and dtypes.seen.get((op.name, tensor.shape)) is FLOAT32

    def downcast(operand: Any) -> Any:
        if isinstance(operand, torch.dtype):
            return _DOWNCAST.get(operand, operand)
        return _converted(operand, _DOWNCAST | wider_dtypes(FLOAT32))

    def summing(op: Op) -> Any:
        result = observer(op)
        if op.name not in _LONG_SUMS or op.schema.namespace != "aten" or op.written:
            return result
        outputs = list(tensors_in(op.outputs(result)))
        is_dense = all(map(is_plain, [*tensors_in(op.operands), *outputs]))
        if not is_dense or not any(was_float32(op, tensor) for tensor in outputs):
            return result
        low = op.on(map(downcast, op.operands))
        # TF32 has an allowance of its own, and must not raise the limit of a run without it.
        if not low.uses_tf32:
            for tensor, summed in zip(outputs, tensors_in(op.outputs(low.run())), strict=True):
                tensor.copy_(summed.to(tensor.dtype).where(summed.isfinite(), tensor))
        return result

    return summing


def _rounded(tensor: Tensor, precision: Precision) -> Tensor:
    low = tensor.to(getattr(torch, precision.name))
    return low.to(tensor.dtype).where(low.isfinite(), tensor)


def masks_at(value: float, observer: Observer) -> Observer:
    """Puts `value` in place of each finite mask that an op adds."""

    def replaced(term: Any) -> Any:
        if not isinstance(term, Tensor) or not term.is_floating_point():
            return term
        return term.double().masked_fill((term < MASKED) & term.isfinite(), value)

    def replacing(op: Op) -> Any:
        if "scaled_dot_product" in op.name:
            # The backward pass of a fused attention adds the mask again.
            return observer(op.on(map(replaced, op.operands)))
        if op.name not in ("add", "addmm", "baddbmm") or op.is_backward:
            return observer(op)
        # An in-place op must get the very tensor that it was called on.
        kept = op.schema.aliases
        return observer(replace(op, args=(*op.args[:kept], *map(replaced, op.args[kept:]))))

    return replacing


class MaskedRows:
    """An observer. cuDNN's attention gives a fully masked row values, and a shadow gives zeros."""

    def __init__(self) -> None:
        self.are_read = False

    def __call__(self, op: Op) -> Any:
        if op.name.startswith("scaled_dot_product") and op.name.endswith("attention_backward"):
            arguments = kernels.named(op.schema, op.args, op.kwargs)
            if (bias := arguments.get("attn_bias")) is not None:
                is_masked = (bias < MASKED).all(-1)
                is_filled, is_read = arguments["out"].any(-1), op.args[0].any(-1)
                self.are_read |= bool((is_masked & is_filled & is_read).any())
        return op.run()


def without_tf32(op: Op) -> Any:
    """An observer. It goes by way of float64, since PyTorch's switches hold for all threads."""
    if not op.uses_tf32:
        return op.run()
    upcast_dtypes = wider_dtypes(FLOAT64)
    result = op.on(_converted(operand, upcast_dtypes) for operand in op.operands).run()
    if op.written and isinstance(result, Tensor):
        return op.written[0].copy_(result)
    return _converted(result, _DOWNCAST)


def _converted(value: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_converted(item, dtypes) for item in value)
    is_converted = isinstance(value, Tensor) and value.dtype in dtypes
    return value.to(dtypes[value.dtype]) if is_converted else value


class Upcast:
    """An observer that upcasts operands, results and requested dtypes, but keeps random numbers."""

    def __init__(
        self,
        precision: Precision,
        random_dtypes: RandomDtypes,
        rounds_scalars: bool,
        stand_ins: dict[int, Tensor],
    ) -> None:
        self.upcast_dtypes = wider_dtypes(precision)
        self.random_dtypes, self.rounds_scalars = random_dtypes, rounds_scalars
        # For tensors that fn keeps where no other can be put, as TorchScript does. By id.
        self._stand_ins = {key: tensor.detach() for key, tensor in stand_ins.items()}
        self.has_substituted = False

    def __call__(self, op: Op) -> Any:
        if not self._stand_ins.keys().isdisjoint(map(id, op.operands)):
            self.has_substituted = True
            op = op.on(self._stand_ins.get(id(operand), operand) for operand in op.operands)
        args, kwargs, kept = op.args, op.kwargs, op.schema.aliases
        if op.is_random:
            if (result := self._sample(op)) is not None:
                return result
        elif op.schema.takes_tensors and op.func is not torch.ops.aten.view.dtype:
            # A view or an in-place op must get the very tensor that it was called on.
            args = (*args[:kept], *map(self._operand, args[kept:]))
            kwargs = {k: v if k == "out" else self._operand(v) for k, v in kwargs.items()}
        elif any(type(x) is float and _FLOAT32_MAX < abs(x) < math.inf for x in args):
            # As in full(shape, finfo(x.dtype).min), where only the upcast made x float64.
            kwargs = (
                kwargs | {"dtype": torch.float64} if "dtype" in op.schema.parameters else kwargs
            )
        result = Op(equivalent_of(op), args, kwargs, op.schema, op.sites).run()
        return result if kept else _converted(result, self.upcast_dtypes)

    def _sample(self, op: Op) -> Any:
        like = next(tensors_in(op.args), None)
        dtype = None if like is None else self.random_dtypes.of(op, like)
        if like is None or dtype not in self.upcast_dtypes:
            return None
        if op.name == "native_dropout":
            mask = op.func(torch.ones_like(like, dtype=dtype), *op.args[1:])[1]
            return dropped(like, mask, *op.args[1:]), mask
        # Out of place, bernoulli's operand is its probabilities.
        is_sampler = kernels.kernel_of(op.schema).is_sampler
        if not is_sampler or (op.name == "bernoulli" and not op.written):
            return None
        kwargs = op.kwargs | {"dtype": dtype} if "dtype" in op.kwargs else op.kwargs
        args = tuple(a.to(dtype) if isinstance(a, Tensor) else a for a in op.args)
        sample = replace(op, args=args, kwargs=kwargs).run()
        return like.copy_(sample) if op.schema.aliases else sample.to(self.upcast_dtypes[dtype])

    def _operand(self, value: Any) -> Any:
        if type(value) is float:
            # As float32 code does, so that clamp(x, 0.1) has its corner at the same x.
            in_range = self.rounds_scalars and 1e-37 < abs(value) < 1e38
            return float(np.float32(value)) if in_range else value
        if isinstance(value, torch.dtype):
            return self.upcast_dtypes.get(value, value)
        return _converted(value, self.upcast_dtypes)
