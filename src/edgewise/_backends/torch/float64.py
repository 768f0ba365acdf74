"""Runs a PyTorch call in float64, while its Python code sees the dtypes that it asked for.

Each storage that the run computes has a float64 copy, and holds that copy's values, rounded. So
views, ops in place, autocast and autograd need no rules, and no weight changes its dtype.
"""

import weakref
from dataclasses import dataclass, field, replace
from itertools import chain, islice, repeat, zip_longest
from typing import Any

import torch
from torch import Tensor

from edgewise._backends.torch import attention, compat, kernels, running
from edgewise._backends.torch.arrays import (
    dtype_name,
    dtype_of,
    is_finite,
    is_whole,
    tensors_in,
    wider_dtypes,
)
from edgewise._backends.torch.equivalents import equivalent_of
from edgewise._backends.torch.journal import TorchJournal
from edgewise._backends.torch.ops import Op
from edgewise._core.dtypes import FLOAT64
from edgewise._core.loss import Grad
from edgewise._core.ops import Observer, not_run_in_float64
from edgewise._core.outputs import Outputs
from edgewise._core.report import Unchecked, is_out_of_memory

_WIDER = wider_dtypes(FLOAT64)
# Views that their schemas do not declare.
_UNSAFE_VIEWS = ("unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk")
_KEEP_THE_ORDER = ("alias", "detach", "expand", "squeeze", "unsqueeze")
# These go through the dispatcher, and must answer for the dtypes that the program has.
_ABOUT_DTYPES = ("promote_types", "result_type", "can_cast")
# The zeros of forward mode have no memory, and a kernel that is given a copy of them crashes.
_RUN_AS_THEY_ARE = (*_ABOUT_DTYPES, "efficientzerotensor")
# The dtypes of the results of each op, by the kinds of its operands.
_RETURNS: dict[object, list[torch.dtype]] = {}
_RNN_DROPOUT = Unchecked(
    "a recurrent layer with dropout",
    "cuDNN generates the dropout masks internally, so the float64 run cannot reproduce them. Run "
    "the check under `torch.backends.cudnn.flags(enabled=False)`, or with `dropout=0`",
)


def run_in_float64(journal: TorchJournal, grad: Grad, observer: Observer | None) -> Outputs:
    run = _Run(journal, observer)
    # An LSTM and attention choose a kernel by the dtype, before any op is seen.
    with compat.using_onednn(False), attention.unfused():
        outputs = running.run(journal, grad, run)
    for name, output in outputs.named.items():
        item = output.item
        if isinstance(item, Tensor) and (values := compat.stored_values(item)) is not None:
            # A sparse or a nested tensor is more than its values.
            is_strided = item.layout == torch.strided and not item.is_nested
            copy = run.copies.read((values if is_strided else item).detach())
            outputs.named[name] = output._replace(item=copy, dtype=dtype_of(item))
    outputs.unchecked += run.unchecked
    return outputs


class _Float64Copies:
    """The float64 copy of each storage. One that is only read has none: its values are exact."""

    def __init__(self) -> None:
        # By storage: a flat tensor whose elements are in the same order as the storage's.
        self._copies: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()
        # The size of a real number in each, since memory can be read as another dtype.
        self._itemsizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def read(self, tensor: Tensor, to_write: bool = False) -> Tensor:
        if tensor.dtype not in _WIDER:
            if to_write:
                self.forget(tensor)
            return tensor
        if not _is_dense(tensor):
            return tensor.to(_WIDER[tensor.dtype])
        storage, real = tensor.untyped_storage(), tensor.dtype.to_real()
        size = storage.nbytes() // real.itemsize
        copy = self._copies.get(storage)
        if copy is None or self._itemsizes[storage] != real.itemsize or len(copy) < size:
            if not to_write:
                return tensor.to(_WIDER[tensor.dtype])
            copy = torch.empty(0, dtype=real, device=tensor.device).set_(storage).double()
            self._copies[storage], self._itemsizes[storage] = copy, real.itemsize
        if tensor.is_complex():
            copy = torch.view_as_complex(copy[: size // 2 * 2].view(-1, 2))
        view = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return view.conj() if tensor.is_conj() else view

    def rounded(self, wide: Tensor, dtype: torch.dtype) -> Tensor:
        """A new tensor of that dtype, whose float64 copy is `wide`."""
        tensor = wide.to(dtype)
        if dtype in _WIDER and _is_dense(tensor) and wide.dtype == _WIDER[dtype]:
            if wide.storage_offset() or wide.stride() != tensor.stride() or wide.is_conj():
                wide = torch.empty_like(tensor, dtype=wide.dtype).copy_(wide)
            parts = torch.view_as_real(wide) if wide.is_complex() else wide
            storage = tensor.untyped_storage()
            self._copies[storage] = parts.as_strided((parts.numel(),), (1,))
            self._itemsizes[storage] = dtype.to_real().itemsize
        return tensor

    def write(self, tensor: Tensor, wide: Tensor) -> None:
        """After an op has written to what `read` gave for `tensor`."""
        if wide is not tensor:
            if wide.shape != tensor.shape:
                self.read(tensor.resize_(wide.shape), to_write=True).copy_(wide)
            tensor.copy_(wide)

    def has(self, tensor: Tensor) -> bool:
        return _is_dense(tensor) and tensor.untyped_storage() in self._copies

    def forget(self, tensor: Tensor) -> None:
        if _is_dense(tensor):
            self._copies.pop(tensor.untyped_storage(), None)


def _is_dense(tensor: Tensor) -> bool:
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and not tensor.is_neg() and bool(compat.storage_id(tensor))


@dataclass
class Float64Op(Op):
    """An `edgewise._core.ops.Float64Op`."""

    native_op: Op
    owner: "_Run"
    # Of the tensors that the program's op returns. None where it runs as it is.
    returns: list[torch.dtype] | None
    roundings: list[tuple[Tensor, Tensor] | None] = field(default_factory=list)

    @property
    def dtypes(self) -> list[str]:
        dtypes = [*(self.returns or ()), *(tensor.dtype for tensor in self.native_op.written)]
        return list(map(dtype_name, dtypes))

    @property
    def is_under_autocast(self) -> bool:
        return compat.is_under_autocast()

    def run(self) -> Any:
        if self.returns is not None:
            try:
                return super().run()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                # It has no float64 kernel. If the error is fn's own, it is raised again.
                result = self._run_in_own_dtypes()
                self.owner.leave_unchecked(self.native_op)
                return result
        return self._run_in_own_dtypes()

    def _run_in_own_dtypes(self) -> Any:
        native_op = self.native_op
        result = native_op.run()
        for tensor, wide in zip(native_op.written, self.written, strict=True):
            if self.func is compat.SCALER_TEST and tensor is not native_op.args[1]:
                # The gradients keep their digits as a loss scaler divides them.
                wide *= 1 if wide is tensor else self.args[2].reshape(())
            elif wide is not tensor and _is_dense(wide):
                if wide.shape != tensor.shape:
                    wide.resize_(tensor.shape)
                wide.copy_(tensor)
        self.returns = [x.dtype for x in _new_in(result, native_op)]
        copies = dict(zip(map(id, native_op.written), self.written, strict=True))
        result = _mapped(lambda x: copies[id(x)] if id(x) in copies else _upcast(x), result)
        if self.name == "native_dropout":
            return attention.dropped(self.args[0], result[1], *self.args[1:]), result[1]
        return result

    def run_with_rounding(self, scale: float = 1.0) -> Any:
        if self.returns is None:
            return self.run()
        native_op = self.native_op
        with compat.using_onednn(self.owner.has_onednn):
            native = native_op.rerun(native_op.operands)
        # This op may have one operand more, a dtype.
        pairs = zip_longest(native_op.operands, self.operands)
        operands = [old.to(new.dtype) if isinstance(old, Tensor) else new for old, new in pairs]
        try:
            exact = self.rerun(operands)
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return self.run()
        result = self.run()
        for wide, got, due in zip(self.outputs(result), native, exact, strict=False):
            is_rounded = isinstance(got, Tensor) and got.dtype in _WIDER and _is_dense(wide)
            if is_rounded and got.shape == wide.shape and not compat.overlaps_itself(wide):
                wide.add_(_error_of(got, due, keeps_overflow=scale == 1), alpha=scale)
                self.roundings.append((got, due))
            else:
                self.roundings.append(None)
        return result


def _error_of(got: Tensor, due: Tensor, keeps_overflow: bool) -> Tensor:
    error = got - due
    if is_finite(error):
        return error
    error = error if keeps_overflow else error.where(got.isfinite(), due)
    # Where the exact result is no number, the rounding is not to blame.
    return error.where(due.isfinite(), 0)


class _Run:
    """The observer of the program's own ops."""

    def __init__(self, journal: TorchJournal, observer: Observer | None) -> None:
        self.journal, self.observer, self.copies = journal, observer, _Float64Copies()
        self.asks_for_sites = getattr(observer, "asks_for_sites", False)
        self._meet_view = getattr(observer, "meet_view", None)
        self.unchecked: list[Unchecked] = []
        self.has_onednn = bool(torch.backends.mkldnn.enabled)

    def __call__(self, op: Op) -> Any:
        if op.is_view or op.name in _UNSAFE_VIEWS:
            return self._view(op)
        # A resize keeps the values that the tensor has.
        if op.is_uninitialized and not op.written:
            return _zeroed(op.run())
        if op.is_uninitialized or op.name in _RUN_AS_THEY_ARE:
            return op.run()
        wide = self._wide_op(op)
        result = self.observer(wide) if self.observer else wide.run()
        for tensor, copy in zip(op.written, wide.written, strict=True):
            if op.is_collective:
                # Its result may still be on the way.
                self.copies.forget(tensor)
            elif _is_dense(tensor):
                self.copies.write(tensor, copy)
        given = dict(zip(map(id, wide.written), op.written, strict=True))
        # A list of results has one dtype, and any length.
        dtypes = chain(wide.returns, repeat(wide.returns[-1])) if wide.returns else iter(())

        def downcast(x: Tensor) -> Tensor:
            if id(x) in given:
                return given[id(x)]
            return self.copies.rounded(x, next(dtypes, x.dtype))

        return _mapped(downcast, result)

    def _view(self, op: Op) -> Any:
        result = op.run()
        if self._meet_view and op.name not in _KEEP_THE_ORDER:
            for view in islice(tensors_in(result), 1):
                self._meet_view(op, self.copies.read(view) if self.copies.has(view) else view)
        return result

    def _wide_op(self, op: Op) -> Float64Op:
        written = set(map(id, op.written))
        seen: dict[int, Tensor] = {}
        # Written operands come first, so that a view of one reads the same float64 copy.
        for x in (*op.written, *op.operands):
            if isinstance(x, Tensor) and id(x) not in seen:
                seen[id(x)] = self.copies.read(x, id(x) in written)
        returns = self._returns_of(op)
        operands = [
            _WIDER.get(x, x) if isinstance(x, torch.dtype) else seen.get(id(x), x)
            for x in op.operands
        ]
        wide = op.on(iter(operands))
        if "found_inf" in op.schema.parameters and op.name.startswith("fused_"):
            wide = _with_float32_controls(wide, op)
        args, kwargs = wide.args, wide.kwargs
        if any(dtype in _WIDER for dtype in returns or ()):
            args, kwargs = _asking_for_float64(wide, _WIDER.get(returns[0]))  # type: ignore[index]
        return Float64Op(equivalent_of(op), args, kwargs, op.schema, op.sites, op, self, returns)

    def _returns_of(self, op: Op) -> list[torch.dtype] | None:
        """The op runs as it is once for each choice of dtypes, to show those of its results."""
        if op.is_opaque and _may_round(op):
            self.leave_unchecked(op)
        if op.is_random and kernels.kernel_of(op.schema).tf32 == "rnn":
            self._add_unchecked(_RNN_DROPOUT)
        if op.is_literal and self.journal.has_exported and _is_from_numpy(op.args[0]):
            self.leave_unchecked(op, "NumPy")
        # Random numbers depend on the dtype, and so does the test of a loss scaler.
        is_kept = op.is_random or op.is_literal or op.name.startswith("amp_")
        if is_kept or op.schema.namespace != "aten" or not all(map(_is_dense, op.written)):
            return None
        if op.schema.written and not op.schema.allocates:
            return []
        key = op.func, torch.get_default_dtype(), *map(_kind, op.operands), *op.kwargs
        if key not in _RETURNS:
            with compat.using_onednn(self.has_onednn):
                trial = op.on_copies()
                _RETURNS[key] = [x.dtype for x in _new_in(trial.run(), trial)]
        return _RETURNS[key]

    def leave_unchecked(self, op: Op, name: str = "") -> None:
        site = op.site()
        self._add_unchecked(not_run_in_float64(replace(site, op=name or site.op)))

    def _add_unchecked(self, entry: Unchecked) -> None:
        if entry not in self.unchecked:
            self.unchecked.append(entry)


def _zeroed(tensor: Tensor) -> Tensor:
    """Left as it is, a partly written buffer may hold an earlier result, and be paired with it."""
    return tensor.zero_() if tensor.dtype in _WIDER and _is_dense(tensor) else tensor


def _may_round(kernel: Op) -> bool:
    # Forward mode works out shapes on meta tensors, which have no digits to lose.
    dtypes = {x.dtype for x in tensors_in(kernel.operands) if x.dtype in _WIDER and not x.is_meta}
    if kernel.schema.namespace == compat.FSDP_COPIES:
        return len(dtypes) > 1
    return bool(dtypes)


def _with_float32_controls(wide: Op, native: Op) -> Op:
    """A fused optimizer reads these as float32. CUDA's does not even check the steps' dtype."""
    names = {"state_steps", "grad_scale", "found_inf"}
    if isinstance(rate := native.kwargs.get("lr"), Tensor) and not rate.is_cpu:
        names.add("lr")
    given = zip(native.schema.parameters, native.args, wide.args, strict=False)
    args = tuple(old if name in names else new for name, old, new in given)
    kept = {name: value for name, value in native.kwargs.items() if name in names}
    return replace(wide, args=args, kwargs=wide.kwargs | kept)


def _is_from_numpy(tensor: Tensor) -> bool:
    return tensor.dtype in _WIDER and not tensor.untyped_storage().resizable()


def _kind(operand: Any) -> object:
    """What the dtypes of an op's results can depend on."""
    if isinstance(operand, Tensor):
        return operand.dtype, operand.ndim == 0, operand.is_cpu
    return operand if isinstance(operand, bool | str | torch.dtype) else type(operand)


def _asking_for_float64(op: Op, dtype: torch.dtype | None) -> tuple[Any, dict[str, Any]]:
    """An op on integers alone would give the default dtype."""
    args, kwargs, parameters = op.args, op.kwargs, op.schema.parameters
    if "half_to_float" in parameters:
        return (*args[:-1], False), kwargs
    if any(x.is_floating_point() or x.is_complex() for x in tensors_in(args)):
        return args, kwargs
    if "dtype" in parameters[len(args) :]:
        return args, kwargs | {"dtype": dtype}
    if op.is_pointwise:
        upcast = (x.double() if isinstance(x, Tensor) and is_whole(x) else x for x in args)
        return tuple(upcast), kwargs
    return args, kwargs


def _new_in(result: Any, op: Op) -> list[Tensor]:
    return [x for x in tensors_in(result) if all(x is not old for old in op.written)]


def _upcast(tensor: Tensor) -> Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


def _mapped(change: Any, value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value
