"""Tells which of a PyTorch program's conversions nobody asked for.

It looks at each call as the user made it, so autocast and what an operation does inside never show.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from edgewise._backends.torch import compat
from edgewise._backends.torch.arrays import dtype_name, host, tensors_in
from edgewise._backends.torch.journal import TorchJournal
from edgewise._backends.torch.stream import CallObserver
from edgewise._checks.promotions.conversion import Conversion, Operand, Reason, observe
from edgewise._checks.promotions.flow import MOST_INTEGERS_READ, Flow, Node, kind_of, source
from edgewise._checks.promotions.intent import judged, worst_rounding
from edgewise._core.guards import TURN, Unprofiled
from edgewise._core.location import Location, Site
from edgewise._core.report import Unchecked, count

_CASTS = {"to", "type_as", "copy", "set", "view_as", "expand_as", "reshape_as", "backward", "grad"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
# Besides the elementwise operations, these take integers as data and not as indices.
_ALSO_ARITHMETIC = {
    *("cat", "concat", "concatenate", "stack", "hstack", "vstack", "dstack"),
    *("floor_divide", "max", "min", "outer", "setitem", "where"),
}
_NOTES_SHOWN = 5
_ALIASES = {"truediv": "div", "true_divide": "div", "floordiv": "floor_divide", "mod": "remainder"}


def conversions(journal: TorchJournal) -> tuple[list[Conversion], list[Unchecked]]:
    watch = _Conversions(journal)
    # The patch is of the whole process, so it must not overlap with that of another thread.
    with TURN, compat.seeing_torchscript(watch.meet_torchscript):
        unchecked = observe(journal, watch, watch.flow.keep)
    notes = list(watch.widened_again.values())
    for note in notes[:_NOTES_SHOWN]:
        journal.note(note)
    if rest := notes[_NOTES_SHOWN:]:
        journal.note(f"Results of autocast are widened again on {count(len(rest), 'more line')}.")
    return list(judged(watch.flow, watch.calls)), [*unchecked, *watch.unchecked]


class _TensorFlow(Flow):
    """Has a node for the present contents of each tensor."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes = WeakIdKeyDictionary()

    def node_of(self, tensor: Tensor) -> Node:
        if tensor not in self._nodes:
            node = source(dtype_name(tensor.dtype), tensor.numel(), _integers_in(tensor))
            if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
                node.origin = "weight"
            self._nodes[tensor] = node
        return self._nodes[tensor]  # type: ignore[no-any-return]

    def record(self, name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        kind = kind_of(name)
        nodes = list(map(self.node_of, _data_among(name, operands)))
        for result in results:
            is_operand = any(result is operand for operand in operands)
            # A cast to the dtype that a tensor has returns that tensor.
            if is_operand and kind == "move" and name not in ("setitem", "copy"):
                continue
            dtype, size = dtype_name(result.dtype), result.numel()
            is_new = not nodes and kind != "ramp"
            node = _created(name, result) if is_new else self.add(kind, nodes, dtype, size)
            # State that is added to in place is still state.
            if is_operand and kind == "add" and nodes[0].origin in ("given", "weight"):
                node.origin = nodes[0].origin
            self._nodes[result] = node
            base = compat.base_of(result)
            if is_operand and base is not result:
                parts = [self.node_of(base), node]
                self._nodes[base] = self.add("move", parts, dtype, base.numel())

    def keep(self, output: Any) -> None:
        if isinstance(output, Tensor) and output in self._nodes:
            self.outputs.append(self._nodes[output])


def _created(name: str, tensor: Tensor) -> Node:
    """The result of a function such as ``zeros``, which reads no other tensor."""
    dtype, size = dtype_name(tensor.dtype), tensor.numel()
    if "empty" in name:
        return Node(dtype, size)
    if tensor.is_floating_point() and "zeros" in name:
        return Node(dtype, size, "zeros")
    # A table that is made anew in each call is no state to add to.
    if tensor.is_floating_point() and size > 1:
        return Node(dtype, size)
    return source(dtype, size, _integers_in(tensor))


def _data_among(name: str, operands: list[Tensor]) -> list[Tensor]:
    """Without those that give only a dtype, a shape or indices."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    if name == "copy":
        return operands[1:]
    if name in ("to", "getitem", "gather", "index_select") or name.endswith("_as"):
        return operands[:1]
    return operands


def _integers_in(tensor: Tensor) -> NDArray[Any] | None:
    if not dtype_name(tensor.dtype).startswith(("int", "uint")):
        return None
    if tensor.numel() > MOST_INTEGERS_READ or compat.stored_values(tensor) is None:
        return None
    with compat.unobserved():
        return host(tensor)


class _Conversions(CallObserver):
    def __init__(self, journal: TorchJournal) -> None:
        super().__init__()
        self.journal = journal
        self.flow = _TensorFlow()
        # The conversions of each call that has any.
        self.calls: list[list[Conversion]] = []
        self.unchecked: dict[Unchecked, None] = {}
        self.widened_again: dict[Location, str] = {}
        self._has_met_autocast = False

    def _here(self, name: str) -> Site:
        return self.journal.stream.sites.here(name)

    def meet_torchscript(self, name: str) -> None:
        what = f"`{name}` at {self._here(name).lines[0]}"
        reason = "TorchScript runs outside of Python: pass the original module"
        self.unchecked[Unchecked(what, reason)] = None

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # This comes first, since the call may overwrite its operands.
        keeps_numbers = _keeps_numbers(func, args, kwargs)
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name.startswith("_foreach_") and args:
            for i, each in enumerate(result or args[0]):
                own = tuple(arg[i] if isinstance(arg, list | tuple) else arg for arg in args)
                self._record(name, own, kwargs, each, keeps_numbers)
        elif name == "__setitem__":
            self._record(name, (args[0], args[2]), kwargs, args[0], keeps_numbers)
        else:
            self._record(name, args, kwargs, result, keeps_numbers)
        return result

    def _record(
        self,
        function_name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Any,
        keeps_numbers: bool,
    ) -> None:
        name, results = _traits(function_name)[0], list(tensors_in(result))
        # An attribute such as `grad` is another tensor, whose node must stay as it is.
        if not results or (name == "get" and not all(map(_is_view, results))):
            return
        operands = list(tensors_in((*args, *kwargs.values())))
        with Unprofiled(), compat.without_function_modes():
            # An operation in place is about to give its target another node.
            nodes = {id(tensor): self.flow.node_of(tensor) for tensor in operands}
            self.flow.record(name, operands, results)
        if isinstance(result, Tensor) and not keeps_numbers:
            found = list(self._conversions(function_name, args, kwargs, result, nodes))
            self.calls += [found] if found else []

    def _conversions(
        self,
        function_name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
        nodes: dict[int, Node],
    ) -> Iterator[Conversion]:
        name, is_in_place, is_reflected, is_arithmetic = _traits(function_name)
        if name == "array_wrap":
            yield from self._through_numpy(args[0], result)
            return
        values = (*args, *kwargs.values())
        tensors = [tensor for tensor in tensors_in(values) if tensor.dtype != torch.bool]
        if not tensors or name in _CASTS or any(isinstance(v, torch.dtype) for v in values):
            return
        if not is_arithmetic:
            tensors = [tensor for tensor in tensors if _is_inexact(tensor.dtype)]
        target = kwargs.get("out", values[0] if is_in_place else None)
        after: torch.dtype | None = result.dtype
        if name in _COMPARISONS:
            after = torch.result_type(*tensors) if len(tensors) == 2 else None
        if after is None or after == torch.bool or all(tensor.dtype == after for tensor in tensors):
            return

        def operand(tensor: Tensor) -> Operand:
            places = [i for i, value in enumerate(args[:2]) if value is tensor]
            position = places[0] ^ is_reflected if places and name != "setitem" else None
            return Operand(
                dtype_name(tensor.dtype), tuple(tensor.shape), nodes[id(tensor)], position
            )

        made, becomes = self.flow.node_of(result), dtype_name(after)

        if not self._has_met_autocast and any(_is_autocasts(t, after) for t in tensors):
            self._has_met_autocast = True
            self.journal.note(
                "Conversions between float32 and the dtype of autocast are left out. The first is "
                f"at {self._here(name).lines[0]}"
            )
        if is_arithmetic and after == torch.float32:
            self._note_widening(name, tensors)
        is_computed = is_arithmetic or is_in_place or name in _COMPARISONS
        for tensor in tensors if is_computed and kwargs.get("out") is None else ():
            vectors = [other for other in tensors if other.ndim and other.dtype == after]
            if vectors and (lost := _lost_value(tensor, after)):
                site, cause = self._here(name), operand(vectors[0])
                yield Conversion(site, "number", operand(tensor), becomes, made, cause, lost)
                return
        numbers = [i for i, value in enumerate(values) if isinstance(value, float)]
        for tensor in tensors:
            others = [other for other in tensors if other.dtype != tensor.dtype]
            reason = _reason(tensor, others, after, is_arithmetic, target is not None)
            if reason is None:
                continue
            other = min(others, key=lambda other: other.dtype != after, default=None)
            culprit = None if other is None else operand(other)
            if reason == "integer" and numbers and name != "div":
                position = numbers[0] ^ is_reflected
                reason, culprit = "mixed", Operand("Python float", (), source(becomes, 1), position)
            yield Conversion(
                self._here(name),
                reason,
                operand(tensor),
                becomes,
                made,
                culprit,
                values=worst_rounding(_integers_in(tensor), becomes),
                is_in_place=target is not None,
            )

    def _note_widening(self, name: str, tensors: list[Tensor]) -> None:
        """It is how autocast is meant to work, and also how its savings are lost."""
        narrow = [tensor for tensor in tensors if _is_autocasts(tensor, torch.float32)]
        wide = [tensor for tensor in tensors if tensor.dtype == torch.float32]
        if narrow and wide:
            line = self._here(name).lines[0]
            self.widened_again.setdefault(
                line,
                f"Under autocast, `{name}` widens a {dtype_name(narrow[0].dtype)} result again, "
                f"because of a float32 operand of shape {tuple(wide[0].shape)}. If that is not "
                f"meant, cast the operand to the result's dtype. It is at {line}",
            )

    def _through_numpy(self, tensor: Tensor, result: Tensor) -> Iterator[Conversion]:
        """``tensor + ndarray`` is computed by NumPy, which hands the result back here."""
        before, after = dtype_name(tensor.dtype), dtype_name(result.dtype)
        if "bool" not in (before, after) and before != after:
            converted = Operand(before, tuple(tensor.shape), self.flow.node_of(tensor))
            made = self.flow.node_of(result)
            yield Conversion(self._here("numpy"), "numpy", converted, after, made)


@cache
def _traits(function_name: str) -> tuple[str, bool, bool, bool]:
    """Its plain name, and whether it is in place, has its operands swapped, and is arithmetic."""
    name = function_name.strip("_").removeprefix("foreach_")
    is_operator = function_name.startswith("__")
    operators = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul")
    prefix = name[0] if is_operator and name[1:] in operators else ""
    name = _ALIASES.get(name[len(prefix) :], name[len(prefix) :])
    is_in_place = (
        prefix == "i" or name == "setitem" or (function_name.endswith("_") and not is_operator)
    )
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    is_pointwise = any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)
    return name, is_in_place, prefix == "r", is_pointwise or name in _ALSO_ARITHMETIC


def _reason(
    tensor: Tensor, others: list[Tensor], after: torch.dtype, is_arithmetic: bool, is_stored: bool
) -> Reason | None:
    """Why `tensor` was converted unasked, if it was. `others` are the operands of other dtypes."""
    if tensor.dtype == after or _is_autocasts(tensor, after):
        return None
    is_from_integer = not _is_inexact(tensor.dtype) and _is_inexact(after)
    if not others:
        return "integer" if is_from_integer else None
    if is_stored and _is_inexact(tensor.dtype) and not _is_inexact(after):
        return "store"
    if is_from_integer or after.to_real().itemsize > tensor.dtype.to_real().itemsize:
        widest = reduce(torch.promote_types, (other.dtype for other in others), tensor.dtype)
        return "mixed" if is_arithmetic or widest == after else None
    # A tensor with no dimensions stands for a number, which takes the other's dtype.
    return "store" if is_stored and tensor.ndim else None


def _lost_value(tensor: Tensor, dtype: torch.dtype) -> tuple[complex, complex] | None:
    """For a tensor with no dimensions, its value and that in `dtype`, if those are far apart."""
    if tensor.ndim or tensor.dtype.itemsize < dtype.itemsize or tensor.dtype == dtype:
        return None
    if _is_inexact(tensor.dtype) != _is_inexact(dtype) or compat.stored_values(tensor) is None:
        return None
    old, new = host(tensor).item(), host(tensor.detach().to(dtype)).item()
    rounding = torch.finfo(dtype).eps * abs(old) if _is_inexact(dtype) else 0
    return (old, new) if abs(new - old) > rounding else None


def _keeps_numbers(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a product is right, though it has a number that its dtype cannot hold.

    Some kernels take the number as it is. That depends on the device and on the order of the
    operands, so the call is tried on copies.
    """
    if _traits(getattr(func, "__name__", ""))[0] not in ("mul", "div") or len(args) != 2:
        return False
    tensors = sorted(tensors_in(args), key=lambda tensor: tensor.ndim)
    if len(tensors) < 2 or not tensors[-1].ndim or not tensors[-1].is_floating_point():
        return False
    if kwargs or not _lost_value(tensors[0], tensors[-1].dtype):
        return False

    def results(copy: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        copies = [copy(x) if isinstance(x, Tensor) else list(map(copy, x)) for x in args]
        result = func(*copies)
        return tensors_in(copies[0] if result is None else result)

    wide, eps = tensors[0].dtype, torch.finfo(tensors[-1].dtype).eps
    with torch.no_grad():
        pairs = zip(results(torch.clone), results(lambda x: x.to(wide, copy=True)), strict=True)
        return all(torch.allclose(own.to(exact), exact, eps, 0, True) for own, exact in pairs)


def _is_view(tensor: Tensor) -> bool:
    return compat.base_of(tensor) is not tensor


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_autocasts(tensor: Tensor, after: torch.dtype) -> bool:
    """Autocast narrows some results, and counts on promotion to widen them again."""
    device = tensor.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return is_on and {tensor.dtype, after} == {torch.get_autocast_dtype(device), torch.float32}
